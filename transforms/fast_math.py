"""The module attribute that enables rewrites which are not exact."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

_FAST_MATH_ATTR = "opt_tool.fast_math"


def is_fast_math_enabled(module: ModuleOp) -> bool:
    return _FAST_MATH_ATTR in module.attributes


@dataclass(frozen=True)
class EnableFastMath(ModulePass):
    """Allow later passes to mix neighboring elements, multiply by zeros and enlarge weights."""

    name = "enable-fast-math"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        op.attributes[_FAST_MATH_ATTR] = UnitAttr()
