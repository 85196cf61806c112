"""The lowering of each operator family. Importing a family registers its functions."""

from opt_tool.transforms.lowering.layers import (
    elementwise,
    indexing,
    linear,
    operators,
    reduction,
    reshaping,
    shape_ops,
    slicing,
    spatial,
)

__all__ = [
    "elementwise",
    "indexing",
    "linear",
    "operators",
    "reduction",
    "reshaping",
    "shape_ops",
    "slicing",
    "spatial",
]
