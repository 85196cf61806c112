"""The dialects that opt-tool parses. Each is imported when the parser first references it."""

from collections.abc import Callable

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.ir import Dialect


def _load_onnx_dialect() -> Dialect:
    from opt_tool.dialects.onnx import create_dialect

    return create_dialect()


def _load_barracuda_dialect() -> Dialect:
    from opt_tool.dialects.barracuda import create_dialect

    return create_dialect()


DIALECT_LOADER_BY_NAME: dict[str, Callable[[], Dialect]] = {
    "onnx": _load_onnx_dialect,
    "barracuda": _load_barracuda_dialect,
}


def create_context() -> Context:
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(Func)
    for dialect_name, load_dialect in DIALECT_LOADER_BY_NAME.items():
        context.register_dialect(dialect_name, load_dialect)
    return context
