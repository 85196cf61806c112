"""Runs the lit suite, so that pytest alone runs every test."""

import subprocess
import sys
from pathlib import Path


def test_lit_suite_passes():
    command = [
        sys.executable,
        "-c",
        "from lit.main import main; main()",
        "-sv",
        "--no-progress-bar",
    ]
    process = subprocess.run([*command, Path(__file__).parent], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
