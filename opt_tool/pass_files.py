"""Passes that are defined in Python files, for `--load-pass`."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import isabstract
from pathlib import Path
from types import ModuleType

from xdsl.passes import ModulePass
from xdsl.utils.lexer import Location

from opt_tool.dialects.core.diagnostics import OptToolError, TextError, UsageError
from opt_tool.pass_registry import PASS_NAMES
from opt_tool.pipeline_syntax import validate_pass_class

_MAX_MESSAGE_LENGTH = 300


def load_pass_files(paths: Sequence[Path]) -> dict[str, type[ModulePass]]:
    """Execute each file in `paths` once, and return the pass classes in these files by name."""
    pass_classes_by_name: dict[str, type[ModulePass]] = {}
    for index, path in enumerate({os.path.realpath(path): path for path in paths}.values()):
        module = _execute_file(path, f"_opt_tool_pass_file_{index}")
        pass_classes = _find_pass_classes(module)
        if not pass_classes:
            raise UsageError(f"'{path}' defines no concrete subclass of ModulePass with a `name`")
        for pass_class in pass_classes:
            location = Location(str(path), getattr(pass_class, "__firstlineno__", 1), 1)
            try:
                validate_pass_class(pass_class)
            except UsageError as error:
                raise TextError(error.message, location) from None
            if pass_class.name in PASS_NAMES or pass_class.name in pass_classes_by_name:
                raise TextError(f"a pass named '{pass_class.name}' already exists", location)
            pass_classes_by_name[pass_class.name] = pass_class
    return pass_classes_by_name


def _execute_file(path: Path, module_name: str) -> ModuleType:
    """Execute `path` as module `module_name`, ignoring its extension and the bytecode cache."""
    try:
        bytecode = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"cannot read '{path}': {error.strerror or error}") from None
    except SyntaxError as error:
        location = Location(str(path), error.lineno or 1, max(error.offset or 1, 1))
        raise TextError(f"{type(error).__name__}: {error.msg}", location) from None
    module = sys.modules[module_name] = ModuleType(module_name)  # dataclasses reads sys.modules
    module.__file__ = str(path)
    with locate_pass_errors([path]):
        exec(bytecode, vars(module))
    return module


def _find_pass_classes(module: ModuleType) -> list[type[ModulePass]]:
    """Return the named, concrete pass classes defined in `module`, excluding its imports."""
    module_classes = dict.fromkeys(
        value for value in vars(module).values() if isinstance(value, type)
    )
    return [
        module_class
        for module_class in module_classes
        if issubclass(module_class, ModulePass)
        and module_class.__module__ == module.__name__
        and "name" in vars(module_class)
        and not isabstract(module_class)
    ]


@contextmanager
def locate_pass_errors(paths: Sequence[Path]) -> Iterator[None]:
    """Convert an exception to a TextError located at its innermost frame in one of `paths`."""
    try:
        yield
    except OptToolError, BrokenPipeError:
        raise
    except (Exception, SystemExit) as error:
        file_names = set(map(str, paths))
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if frame.filename in file_names), None)
        if frame is None:
            raise
        if os.environ.get("OPT_TOOL_TRACEBACK"):
            traceback.print_exception(error)
        error_summary = str(error).strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]
        location = Location(frame.filename, frame.lineno or 1, (frame.colno or 0) + 1)
        raise TextError(
            f"{type(error).__name__}: {error_summary}".removesuffix(": "), location
        ) from None
