"""Size limits on the output of one decomposition, checked before any memory is allocated."""

from xdsl.ir import Operation

from opt_tool.dialects.core.diagnostics import UnsupportedError

MAX_TABLE_SIZE = 1 << 24
"""The maximum number of elements in a generated table of indices or coefficients."""

MAX_UNROLL_COUNT = 4096
"""The maximum number of taps, groups or time steps that are unrolled into separate layers."""

SMALL_TABLE_SIZE = 1 << 18
"""The element count above which a table is computed at run time, if layers can compute it."""


def require_table_size(layer: Operation, element_count: int) -> None:
    if element_count > MAX_TABLE_SIZE:
        raise UnsupportedError(
            f"{layer.name} requires a table of {element_count:,} elements in this format;"
            f" the limit is {MAX_TABLE_SIZE:,}",
            layer,
        )


def require_unroll_count(layer: Operation, unroll_count: int, unit_name: str) -> None:
    if unroll_count > MAX_UNROLL_COUNT:
        raise UnsupportedError(
            f"{layer.name} must be unrolled over {unroll_count:,} {unit_name} in this format;"
            f" the limit is {MAX_UNROLL_COUNT:,}",
            layer,
        )
