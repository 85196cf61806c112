"""A compiler from ONNX to channels-last runtimes. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from opt_tool.version import __version__ as __version__

if TYPE_CHECKING:
    from opt_tool.api import (
        check,
        compile,
        load,
        parse,
        quantize,
        remarks,
        report,
        report_html,
        run,
        save,
        to_onnx,
        to_text,
    )
    from opt_tool.dialects.core.diagnostics import (
        CheckError,
        InputError,
        OptToolError,
        UnsupportedError,
        UsageError,
    )
    from opt_tool.model import Model

__all__ = [
    "CheckError",
    "InputError",
    "Model",
    "OptToolError",
    "UnsupportedError",
    "UsageError",
    "check",
    "compile",
    "load",
    "parse",
    "quantize",
    "remarks",
    "report",
    "report_html",
    "run",
    "save",
    "to_onnx",
    "to_text",
]


def __getattr__(name: str) -> object:
    """Import `name` lazily: the command line must configure the process before NumPy loads."""
    if name not in __all__:
        raise AttributeError(f"module 'opt_tool' has no attribute '{name}'")
    module_name = "dialects.core.diagnostics" if name.endswith("Error") else "api"
    return getattr(import_module(f"opt_tool.{module_name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
