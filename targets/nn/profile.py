"""The limits of Barracuda's tensors."""

from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.transforms.target_profile import CPU_PROFILE, TargetProfile

INT32_MAX = 2**31 - 1
"""The limit on element counts, and on every integer field of a .nn file."""

BARRACUDA_PROFILE = TargetProfile(
    "barracuda",
    CPU_PROFILE.layout_costs,
    max_rank=RANK,
    dtypes=frozenset(
        (
            *("bool", "bfloat16", "float16", "float32", "float64"),
            *(
                f"{prefix}{bit_width}"
                for prefix in ("int", "uint")
                for bit_width in (2, 4, 8, 16, 32, 64)
            ),
        )
    ),
)
"""Barracuda's runtime, which computes in float32. Legalization emulates the other types."""
