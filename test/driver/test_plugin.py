"""Registration with xDSL, and discovery of an external pass."""

import subprocess
import sys
import tomllib
from pathlib import Path

from xdsl.universe import XDSL_UNIVERSE

from opt_tool.dialects.context import DIALECT_LOADER_BY_NAME
from opt_tool.plugin import UNIVERSE
from support.commands import run_command

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/plugin"


def test_registered_names_do_not_conflict_with_xdsl():
    assert UNIVERSE.all_dialects.keys() == DIALECT_LOADER_BY_NAME.keys()
    assert not UNIVERSE.all_dialects.keys() & XDSL_UNIVERSE.all_dialects.keys()
    assert not UNIVERSE.all_passes.keys() & XDSL_UNIVERSE.all_passes.keys()


def test_example_plugin_passes_filecheck(tmp_path, monkeypatch):
    # Simulate an installation: add the plugin module and its entry point metadata to sys.path.
    project = tomllib.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    ((entry_name, object_path),) = project["entry-points"]["xdsl.universe"].items()
    dist_info = tmp_path / "square_pass-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: square-pass\n")
    (dist_info / "entry_points.txt").write_text(f"[xdsl.universe]\n{entry_name} = {object_path}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)

    test_path = EXAMPLE_DIRECTORY / "square.mlir"
    status, stdout, stderr = run_command(test_path, "--pass", "square-by-multiplying", "--check")
    assert (status, stderr) == (0, "")
    filecheck_command = [sys.executable, "-m", "filecheck", test_path]
    assert subprocess.run(filecheck_command, input=stdout, text=True).returncode == 0
