"""The file formats. Each is named after its extension, and imported only when it is used."""

from importlib import import_module
from pathlib import Path

from opt_tool.dialects.core.diagnostics import UsageError, format_unknown_name
from opt_tool.targets.target import Target

_TARGET_PACKAGES_BY_FORMAT = {"mlir": "mlir", "onnx": "onnx", "tflite": "litert", "nn": "nn"}
RUNTIME_FORMATS = ("tflite", "nn")
"""The formats that are written from the `barracuda` dialect."""
_ONNX_EXTENSIONS = ("onnx", "onnxtxt")


def get_extension(path: Path) -> str:
    return path.suffix[1:].lower()


def is_onnx(path: Path) -> bool:
    return get_extension(path) in _ONNX_EXTENSIONS


def resolve_output_format(path: Path | None, requested_format: str | None) -> str:
    """Return `requested_format` if given, else the format for the suffix of `path`, else "mlir"."""
    format_name = requested_format or (path and get_extension(path)) or "mlir"
    if format_name not in _TARGET_PACKAGES_BY_FORMAT:
        if requested_format:
            raise UsageError(format_unknown_name("format", format_name, _TARGET_PACKAGES_BY_FORMAT))
        if format_name in _ONNX_EXTENSIONS:
            raise UsageError(f"cannot write '{path}': .onnxtxt is an input-only format; use .onnx")
        return "mlir"
    return format_name


def get_target(format: str) -> Target:
    target: Target = import_module(f"opt_tool.targets.{_TARGET_PACKAGES_BY_FORMAT[format]}").TARGET
    return target
