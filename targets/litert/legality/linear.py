"""Legality of matrix products."""

from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_rank_check
from opt_tool.targets.litert.legality.rows import (
    HAS_FUSABLE_ACTIVATION,
    IS_FLOAT,
    has_unfusable_activation,
    make_native_row,
)
from opt_tool.targets.litert.limits import MAX_COMMON_RANK
from opt_tool.transforms.target_profile import TargetProfile


def create_linear_legality_rows(profile: TargetProfile) -> dict[str, OpLegality]:
    return {
        "dense": make_native_row(
            IS_FLOAT,
            HAS_FUSABLE_ACTIVATION,
            make_rank_check(profile.max_rank, lambda _: (C,)),
            checks.check_output_features,
            activation=has_unfusable_activation,
        ),
        "matmul": make_native_row(IS_FLOAT, make_rank_check(MAX_COMMON_RANK, lambda _: (W, C))),
    }
