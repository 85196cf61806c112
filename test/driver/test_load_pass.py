"""`--load-pass` registers the passes of a Python file for one run."""

from pathlib import Path

import pytest

from support.commands import run_command

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugin"
MODEL_PATH = EXAMPLE_DIRECTORY / "square.mlir"
PASS_SOURCE = '''\
from dataclasses import dataclass
from xdsl.dialects.builtin import IntAttr
from xdsl.passes import ModulePass
from opt_tool.transforms.surgery import Cut
@dataclass(frozen=True)
class StoreQuotient(ModulePass):
    """Store 12 // divisor in the module."""
    name = "store-quotient"
    divisor: int = 1
    def apply(self, ctx, op):
        op.attributes["test.quotient"] = IntAttr(12 // self.divisor)
'''


@pytest.fixture
def pass_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-pass.py").write_text(PASS_SOURCE)
    return Path("my-pass.py")


def test_passes_from_several_files_run_with_options(pass_file):
    result = run_command(
        *(MODEL_PATH, "--check", "-p", "store-quotient{divisor=4},square-by-multiplying"),
        *("--load-pass", pass_file, "--load-pass", pass_file.absolute()),
        *("--load-pass", EXAMPLE_DIRECTORY / "square_pass.py"),
    )
    assert result.status == 0, result.stderr
    assert "test.quotient = #builtin.int<3>" in result.stdout and "onnx.Mul" in result.stdout
    assert list(Path().iterdir()) == [pass_file]


def test_loaded_pass_is_listed_and_suggested_only_in_its_run(pass_file):
    lines = run_command("--load-pass", pass_file, "--list-passes").stdout.splitlines()
    assert lines[-2].split(maxsplit=1) == ["store-quotient", "Store 12 // divisor in the module."]
    assert lines[-1] == "    divisor=INTEGER (default: 1)"
    result = run_command(MODEL_PATH, "--load-pass", pass_file, "-p", "store-quotent")
    assert "did you mean 'store-quotient'?" in result.stderr
    assert run_command(MODEL_PATH, "-p", "store-quotient").status == 2


@pytest.mark.parametrize(
    ("old_text", "new_text", "line_number", "message"),
    [
        ("(ModulePass):", "(ModulePass)", 6, "SyntaxError: expected ':'"),
        ("import Cut", "import Missing", 4, "ImportError: cannot import name 'Missing'"),
        ("import Cut", "import Cut; raise SystemExit", 4, "SystemExit"),
        ("= 1", "= 0", 11, "ZeroDivisionError: "),
        ('"store-quotient"', '"cut"', 5, "a pass named 'cut' already exists"),
        ('"store-quotient"', '"a b"', 5, "a pass name must consist of"),
        (": int", ": list[int]", 5, "store-quotient: the type of option 'divisor' must be"),
        (": int", ": Missing", 5, "store-quotient: invalid type annotation: name 'Missing'"),
    ],
)
def test_error_is_one_line_with_source_location(
    pass_file, old_text, new_text, line_number, message
):
    pass_file.write_text(PASS_SOURCE.replace(old_text, new_text))
    result = run_command(MODEL_PATH, "--load-pass", pass_file, "-p", "store-quotient", "-o", "out")
    assert result.status == 1 and result.stderr.count("\n") == 1
    assert (
        result.stderr.startswith(f"my-pass.py:{line_number}:")
        and f"error: {message}" in result.stderr
    )
    assert not Path("out").exists()


def test_missing_file_and_file_without_passes_are_usage_errors(pass_file):
    result = run_command(MODEL_PATH, "--load-pass", "missing.py")
    assert result.status == 2 and "cannot read 'missing.py'" in result.stderr
    pass_file.write_text(PASS_SOURCE.replace("def apply", "def run"))
    result = run_command(MODEL_PATH, "--load-pass", pass_file)
    assert result.status == 2 and "'my-pass.py' defines no concrete subclass" in result.stderr


@pytest.mark.parametrize("option", ["-o", "--report"])
def test_pass_file_is_not_overwritten(pass_file, option):
    Path("link.json").symlink_to(pass_file)
    result = run_command(MODEL_PATH, "--load-pass", pass_file, "-t", "mlir", option, "link.json")
    assert result.status == 2 and "would overwrite an input file" in result.stderr
    assert pass_file.read_text() == PASS_SOURCE
