#!/usr/bin/env python3
"""Build the wheel from the tracked files, and check that it contains exactly the source files."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
SUBPACKAGES = ("dialects/", "frontends/", "transforms/", "targets/")


def main() -> None:
    git_output = subprocess.check_output(
        ["git", "ls-files", "-z"], cwd=PROJECT_DIRECTORY, encoding="utf-8"
    )
    tracked_paths = [
        path for path in git_output.split("\0") if (PROJECT_DIRECTORY / path).is_file()
    ]
    with tempfile.TemporaryDirectory() as build_directory:
        for path in tracked_paths:  # copied, or setuptools would reuse stale build files
            Path(build_directory, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_DIRECTORY / path, Path(build_directory, path))
        build_command = [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "-q",
            "--no-deps",
            "-w",
            build_directory,
            build_directory,
        ]
        subprocess.run(build_command, check=True)
        with zipfile.ZipFile(next(Path(build_directory).glob("*.whl"))) as wheel:
            actual_paths = {path for path in wheel.namelist() if ".dist-info/" not in path}
    expected_paths = {path for path in tracked_paths if path.startswith("opt_tool/")}
    expected_paths |= {f"opt_tool/{path}" for path in tracked_paths if path.startswith(SUBPACKAGES)}
    if actual_paths != expected_paths:
        sys.exit(
            f"wheel: missing {sorted(expected_paths - actual_paths)},"
            f" unexpected {sorted(actual_paths - expected_paths)}"
        )
    print(f"the wheel contains all {len(actual_paths)} source files")


if __name__ == "__main__":
    main()
