"""The range of float16, and the ranges of values during a rewrite for the GPU accelerator."""

from weakref import WeakKeyDictionary

from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.transforms.analysis.value_range import RangeAnalysis, ValueRange
from opt_tool.transforms.rewriting.driver import Rewriter

MAX_FLOAT16 = 65504.0
MIN_NORMAL_FLOAT16 = 2.0**-14
"""GPUs may flush smaller magnitudes to zero."""
MAX_FLOAT16_INTEGER = 2048
"""Every integer up to this magnitude is exact in float16."""

_RANGE_ANALYSES_BY_REWRITER = WeakKeyDictionary[Rewriter, RangeAnalysis]()


def get_value_range(value: SSAValue, rewriter: Rewriter) -> ValueRange:
    """Return bounds on the elements of `value`. Memoized per `rewriter`."""
    return _RANGE_ANALYSES_BY_REWRITER.setdefault(rewriter, RangeAnalysis()).get_range(value)


def get_float_scalar(value: SSAValue) -> float | None:
    """Return the element of `value` if it is a float32 constant with one element."""
    array = get_constant(value)
    if array is None or array.size != 1 or array.dtype != "float32":
        return None
    return float(array.item())
