"""The raising of each layer family. Importing a family registers its functions."""

from opt_tool.transforms.raising.layers import (
    elementwise,
    indexing,
    linear,
    operators,
    reduction,
    reshaping,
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
    "slicing",
    "spatial",
]
