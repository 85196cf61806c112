"""Registers the dialects and passes with `xdsl-opt`, and discovers other packages' passes."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points

from xdsl.ir import Dialect
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from opt_tool.pass_registry import PASS_NAMES, get_pass_class


def _load_dialect(dialect_name: str) -> Dialect:
    from opt_tool.dialects.context import DIALECT_LOADER_BY_NAME

    return DIALECT_LOADER_BY_NAME[dialect_name]()


UNIVERSE = Universe(
    all_dialects={name: partial(_load_dialect, name) for name in ("onnx", "barracuda")},
    all_passes={name: partial(get_pass_class, name) for name in PASS_NAMES},
)


def get_external_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    return {
        name: factory
        for plugin in entry_points(group="xdsl.universe")
        if plugin.module.partition(".")[0] not in ("xdsl", "opt_tool")
        for name, factory in plugin.load().all_passes.items()
    }
