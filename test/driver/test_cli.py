"""The command line: options, messages, exit statuses and file handling."""

import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from opt_tool import __version__, api
from opt_tool.cli import entry_point, progress
from opt_tool.cli.messages import Message
from opt_tool.pass_registry import PASS_NAMES
from support.commands import run_command

OPT_TOOL_COMMAND = [sys.executable, "-m", "opt_tool"]
VALID_MLIR = "func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {\n  return %x : tensor<2xf32>\n}\n"
INVALID_MLIR = VALID_MLIR.replace("return %x", "return %y")


@pytest.fixture
def write_mlir(tmp_path):
    def write_file(mlir_text):
        (tmp_path / "in.mlir").write_text(mlir_text)
        return tmp_path / "in.mlir"

    return write_file


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "infer-shape"], "unknown pass 'infer-shape'; did you mean 'infer-shapes'?"),
        (["-p", "layout-nhwc{optimise=false}"], "did you mean 'optimize'?"),
        (["-p", "layout-nhwc{"], "expected a pass"),
        (["--chek"], "unknown option '--chek'; did you mean '--check'?"),
        (["-t", "tflit"], "did you mean 'tflite'?"),
        (["--input-shape", "x=1xtwo"], "expected NAME=1x3x224x224"),
        (["--input-shape", "x=1", "--input-shape", "x=2"], "conflicting shapes"),
        (["--report", "r.txt"], "must end in .json"),
        (["-o", "r.json", "--report", "r.json"], "cannot be the same file"),
        (["--split-input-file", "-t", "onnx"], "requires MLIR input and output"),
        (["second.mlir"], "only one input"),
    ],
)
def test_usage_error_exits_with_status_2(write_mlir, arguments, message):
    status, stdout, stderr = run_command(write_mlir(VALID_MLIR), *arguments)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert stderr.startswith("opt-tool: error: ")
    assert message in stderr


def test_cli_prints_version_and_passes():
    assert run_command("--version").stdout == f"opt-tool {__version__}\n"
    pass_listing = run_command("--list-passes").stdout
    assert {line.split()[0] for line in pass_listing.splitlines() if line[0] != " "} == set(
        PASS_NAMES
    )
    assert "    optimize=true|false (default: true)" in pass_listing


def test_invalid_input_reports_location_and_writes_nothing(write_mlir, tmp_path):
    source_path, output_path = write_mlir(INVALID_MLIR), tmp_path / "out.mlir"
    output_path.write_text("previous")
    result = run_command(source_path, "-o", output_path, "--report", tmp_path / "r.json")
    assert result == (1, "", f"{source_path}:2:10: error: %y is used before it is defined\n")
    assert output_path.read_text() == "previous"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mlir", "out.mlir"]


@pytest.mark.parametrize("file_name", ["none.mlir", "none.onnx"])
def test_missing_input_is_an_error(tmp_path, file_name):
    status, _, stderr = run_command(tmp_path / file_name)
    assert status == 1
    assert (
        stderr
        == f"{tmp_path / file_name}: error: cannot read the file: No such file or directory\n"
    )


@pytest.mark.parametrize(
    ("output_path", "report_path"), [("no/out.onnx", "r.json"), ("out.onnx", "no/r.json")]
)
def test_write_failure_leaves_neither_output_nor_report(
    conv_file, tmp_path, output_path, report_path
):
    status, _, stderr = run_command(
        conv_file, "-o", tmp_path / output_path, "--report", tmp_path / report_path
    )
    assert (status, "cannot write" in stderr) == (1, True)
    assert list(tmp_path.iterdir()) == [conv_file]


def test_onnx_input_is_never_overwritten(conv_file, tmp_path):
    (tmp_path / "link.onnx").symlink_to(conv_file)
    original_bytes = conv_file.read_bytes()
    status, _, stderr = run_command(conv_file, "-o", tmp_path / "link.onnx")
    assert (status, "would overwrite an input file" in stderr) == (2, True)
    assert conv_file.read_bytes() == original_bytes


def test_mlir_input_can_be_overwritten(conv_file, tmp_path):
    mlir_path = tmp_path / "m.mlir"
    assert run_command(conv_file, "-o", mlir_path).status == 0
    assert run_command(mlir_path, "-p", "layout-nhwc", "-o", mlir_path).status == 0
    assert "barracuda.conv" in mlir_path.read_text()
    assert run_command(mlir_path, "--check", "-o", tmp_path / "out.onnx").status == 0


def test_target_option_overrides_extension(conv_file, tmp_path):
    run_command(conv_file, "-o", tmp_path / "a.ONNX")
    run_command(conv_file, "-o", tmp_path / "b.mlir", "-t", "onnx")
    assert (tmp_path / "a.ONNX").read_bytes() == (tmp_path / "b.mlir").read_bytes()
    assert len(onnx.load(tmp_path / "b.mlir").graph.node) == 2


def test_json_report_describes_result(conv_file, tmp_path):
    options = ["--input-shape", "image=?x3x8x6", "--report", tmp_path / "r.json"]
    assert run_command(conv_file, "-p", "layout-nhwc", *options).status == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["inputs"] == {
        "image": {
            "perm": [0, 2, 3, 1],
            "shape": ["n", 8, 6, 3],
            "original_shape": ["n", 3, 8, 6],
            "type": "float32",
        }
    }
    assert report["layers"] == {
        "before": {"onnx.Conv": 1, "onnx.Relu": 1},
        "after": {"barracuda.conv": 1},
    }
    assert (report["transposes"], report["optimal"], report["warnings"]) == ([], True, [])

    options[1] = "image=1x3x8x6"
    run_command(conv_file, "-p", "layout-nhwc{io=keep}", *options)
    report = json.loads((tmp_path / "r.json").read_text())
    assert [transpose["bytes"] for transpose in report["transposes"]] == [576, 768]
    assert report["transposed_bytes"] == 1344


def test_pipeline_stages_are_printed_and_timed(conv_file):
    stderr = run_command(
        conv_file, "-p", "layout-nhwc", "--print-between-passes", "--time-passes"
    ).stderr
    assert "// IR after assign-layout\n" in stderr
    assert " s  assign-layout\n" in stderr
    assert "layout-nhwc" not in stderr.replace("io=keep", "")


def test_check_inputs_are_validated(conv_file, tmp_path):
    def run_check_with_inputs(**array_by_input_name):
        np.savez(tmp_path / "in.npz", **array_by_input_name)
        return run_command(conv_file, "-p", "layout-nhwc", "--check-inputs", tmp_path / "in.npz")

    assert run_check_with_inputs(image=np.ones((1, 3, 5, 7))).status == 0
    assert (
        "unknown input 'imag'; did you mean 'image'?"
        in run_check_with_inputs(imag=np.ones(1)).stderr
    )
    assert (
        "must have shape ?x3x?x?, not 1x5x7x3"
        in run_check_with_inputs(image=np.ones((1, 5, 7, 3))).stderr
    )
    assert "not an .npz file" in run_command(conv_file, "--check-inputs", conv_file).stderr


def test_split_input_continues_after_error_with_file_line_numbers(write_mlir):
    source_path = write_mlir(
        f"{INVALID_MLIR}// -----\n{VALID_MLIR}// ---------- not a separator\n"
        f"// -----\n{INVALID_MLIR}"
    )
    status, stdout, stderr = run_command(source_path, "--split-input-file")
    assert (status, stdout) == (1, "")
    assert [line.split(":")[1] for line in stderr.splitlines()] == ["2", "11"]
    stdout = run_command(
        write_mlir(f"{VALID_MLIR}// -----\n{VALID_MLIR}"), "--split-input-file"
    ).stdout
    assert (stdout.count("func.func"), stdout.count("// -----\n")) == (2, 1)


@pytest.mark.parametrize(
    ("mlir_text", "expected_errors"),
    [
        ("// expected-error @+2 {{%y is used}}\n" + INVALID_MLIR, []),
        (
            "// expected-error @+1 {{%y is used}}\n" + INVALID_MLIR,
            ["unexpected error", "not produced"],
        ),
        (
            "// expected-error @+2 {{%z is used}}\n" + INVALID_MLIR,
            ["unexpected error", "not produced"],
        ),
        (
            "// expected-warning @+2 {{%y is used}}\n" + INVALID_MLIR,
            ["unexpected error", "not produced"],
        ),
        ("// expected-error @+2 {{%y is used}}\n" + VALID_MLIR, ["not produced"]),
        ("// expected-error no braces\n" + VALID_MLIR, ["requires a message"]),
        (INVALID_MLIR, ["unexpected error"]),
    ],
)
def test_verify_diagnostics_reports_mismatches(write_mlir, mlir_text, expected_errors):
    status, _, stderr = run_command(write_mlir(mlir_text), "--verify-diagnostics")
    assert (status, len(stderr.splitlines())) == (bool(expected_errors), len(expected_errors))
    assert all(
        expected_error in line for expected_error, line in zip(expected_errors, stderr.splitlines())
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_requires_terminal(monkeypatch, is_terminal):
    class FakeStderr(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", FakeStderr())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    with progress.Progress().track_step("assign-layout"):
        pass
    assert ("opt-tool: assign-layout (0 s)" in sys.stderr.getvalue()) == is_terminal


def test_message_escapes_newlines_in_names():
    message = Message("m.onnx", "error", "cannot run:\n  node 'a\nb'")
    assert str(message) == "m.onnx: error: cannot run:\n  node 'a\\nb'"


def test_internal_error_prints_one_line(write_mlir, monkeypatch, capsys):
    monkeypatch.delenv("OPT_TOOL_TRACEBACK", raising=False)
    monkeypatch.setattr(api, "compile", lambda *_, **__: {}["missing"])
    assert entry_point.run_without_traceback([str(write_mlir(VALID_MLIR))]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("opt-tool: error: internal error at test_cli.py:")
    assert "KeyError: 'missing'" in line


def test_closed_pipe_prints_nothing(write_mlir):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*OPT_TOOL_COMMAND, write_mlir(VALID_MLIR)], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_sigint_prints_nothing():
    def restore_sigint_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(OPT_TOOL_COMMAND, **pipes, preexec_fn=restore_sigint_handler) as process:
        # The data exceeds the pipe buffer, so `write` returns only after the child starts reading.
        process.stdin.write(b" " * (1 << 21))
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_mlir_input_does_not_import_runtimes(write_mlir):
    script = f"""
import sys, opt_tool
assert "numpy" not in sys.modules
from opt_tool.cli import run
assert run([{str(write_mlir(VALID_MLIR))!r}, "-p", "layout-nhwc"]) == 0
slow_imports = {{"onnx", "onnxruntime", "highspy", "google.protobuf", "opt_tool.reporting"}}
assert not slow_imports & sys.modules.keys()
assert "_colorize" not in sys.modules  # argparse's help formatter imports _colorize
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_manual_lists_every_option():
    manual_text = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    assert set(re.findall(r"--[a-z0-9-]+", run_command("--help").stdout)) <= set(
        re.findall(r"--[a-z0-9-]+", manual_text)
    )
