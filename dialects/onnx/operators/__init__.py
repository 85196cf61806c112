"""Shape, folding and axis rules, in one module per operator family."""

from opt_tool.dialects.onnx.operators import (
    control,
    elementwise,
    indexing,
    linear,
    reduction,
    reshaping,
    signals,
    slicing,
    spatial,
)

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "linear",
    "reduction",
    "reshaping",
    "signals",
    "slicing",
    "spatial",
]
