"""The peers' virtual environments, which are created on first use."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from process import BenchmarkError, get_last_line

# ml_dtypes 0.7.0 takes 0.5 s to import. opt-tool excludes it, so the peers do too.
ML_DTYPES_REQUIREMENT = "ml_dtypes!=0.7.0"


class InstallationError(BenchmarkError):
    """A peer cannot be installed on this machine. It is not a failure of the peer."""


@dataclass(frozen=True)
class Environment:
    name: str
    python_command: str
    pip_arguments: tuple[str, ...]


ONNX2TF_ENVIRONMENT = Environment(
    "onnx2tf", "python3.12", ("onnx2tf==2.6.9", ML_DTYPES_REQUIREMENT)
)
ONNXSLIM_ENVIRONMENT = Environment(
    "onnxslim",
    sys.executable,
    ("onnxslim==0.1.99", f"onnxruntime=={version('onnxruntime')}", ML_DTYPES_REQUIREMENT),
)
AI_EDGE_QUANTIZER_ENVIRONMENT = Environment(
    "ai-edge-quantizer", "python3.12", ("ai-edge-quantizer==0.10.0",)
)
# --no-deps omits openvino-telemetry. The benchmark process imports OpenVINO and provides NumPy.
OPENVINO_ENVIRONMENT = Environment("openvino", sys.executable, ("--no-deps", "openvino==2026.5.1"))
# In opt-tool's environment, xdsl-opt would load the opt-tool plugin.
XDSL_ENVIRONMENT = Environment("xdsl", sys.executable, (f"xdsl=={version('xdsl')}",))


def get_program_path(peers_directory: Path, environment: Environment, program_name: str) -> Path:
    """Return the path of `program_name` in `environment`, which is installed if necessary."""
    return _ensure_environment(peers_directory, environment) / "bin" / program_name


def get_package_directory(peers_directory: Path, environment: Environment) -> Path:
    """Return the site-packages directory of `environment`, which is installed if necessary."""
    return next(_ensure_environment(peers_directory, environment).glob("lib/*/site-packages"))


def _ensure_environment(peers_directory: Path, environment: Environment) -> Path:
    environment_directory = peers_directory / environment.name
    if not (environment_directory / "installed").exists():
        _install_environment(environment_directory, environment)
    return environment_directory


def _install_environment(environment_directory: Path, environment: Environment) -> None:
    python_path = shutil.which(environment.python_command)
    if python_path is None:
        raise InstallationError(f"{environment.name} requires {environment.python_command} on PATH")
    print(f"Installing {environment.name} in {environment_directory}", file=sys.stderr)
    # pyenv's shim for a version runs only while that version is selected.
    pyenv_variables = {"PYENV_VERSION": Path(python_path).name.removeprefix("python")}
    install_commands: list[list[str | Path]] = [
        [python_path, "-m", "venv", environment_directory],
        [
            environment_directory / "bin" / "python",
            "-m",
            "pip",
            "install",
            *environment.pip_arguments,
        ],
    ]
    for command in install_commands:
        process = subprocess.run(
            command, check=False, capture_output=True, text=True, env=os.environ | pyenv_variables
        )
        if process.returncode:
            raise InstallationError(
                f"cannot install {environment.name}: {get_last_line(process.stderr)}"
            )
    (environment_directory / "installed").touch()
