"""The size limits of LiteRT's file format and built-in kernels, which hold for every profile."""

MAX_INT32 = 2**31 - 1
"""Dimensions, element counts and operator options are stored in 32 bits."""
MAX_COMMON_RANK = 5
"""The highest rank that every kernel supports: the limit of BATCH_MATMUL, PAD and SLICE."""
MAX_COPIED_PADDING = 1 << 20
"""The maximum number of reflect, edge or wrap padding elements on one side of an axis."""
