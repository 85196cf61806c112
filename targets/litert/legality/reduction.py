"""Legality of reductions, normalizations and layers that operate along one slot."""

from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_dtype_check, make_parameter_check, make_rank_check
from opt_tool.targets.litert.legality.rows import (
    IS_FLOAT,
    IS_NUMERIC,
    NUMERIC_TYPES,
    TYPES_32_BIT,
    has_unfusable_activation,
    make_decomposed_row,
    make_native_row,
)
from opt_tool.transforms.decomposition import is_always_applicable
from opt_tool.transforms.target_profile import TargetProfile


def create_reduction_legality_rows(profile: TargetProfile) -> dict[str, OpLegality]:
    check_rank = make_rank_check(profile.max_rank, lambda _: ())
    check_axis_rank = make_rank_check(profile.max_rank, lambda layer: (layer.axis,))
    arithmetic_row = make_native_row(IS_NUMERIC, check_rank)
    extremum_row = make_native_row(make_dtype_check(*NUMERIC_TYPES, "bool"), check_rank)
    arg_extremum_row = make_native_row(
        make_dtype_check(*TYPES_32_BIT, "int8", "uint8"),
        make_parameter_check("select_last_index", False),
        check_axis_rank,
        last_index=is_always_applicable,
    )
    decomposed_kinds = (
        *("reduce_l1", "reduce_l2", "reduce_sum_square", "reduce_log_sum", "reduce_log_sum_exp"),
        *("log_softmax", "hardmax", "lp_norm", "lrn"),
    )
    return {
        **dict.fromkeys(("reduce_sum", "reduce_mean", "reduce_prod"), arithmetic_row),
        **dict.fromkeys(("reduce_max", "reduce_min"), extremum_row),
        **dict.fromkeys(("arg_max", "arg_min"), arg_extremum_row),
        **{
            layer_kind: make_decomposed_row(**{layer_kind: is_always_applicable})
            for layer_kind in decomposed_kinds
        },
        **{
            layer_kind: make_decomposed_row(
                activation=has_unfusable_activation, **{layer_kind: is_always_applicable}
            )
            for layer_kind in ("layer_norm", "rms_norm", "instance_norm", "group_norm")
        },
        "global_avg_pool": make_decomposed_row(global_pool=is_always_applicable),
        "global_max_pool": make_decomposed_row(global_pool=is_always_applicable),
        "softmax": make_native_row(
            IS_FLOAT,
            check_axis_rank,
            checks.check_innermost_axis,
            softmax=checks.check_innermost_axis,
        ),
        "cumsum": make_native_row(IS_NUMERIC, check_axis_rank),
        "top_k": make_native_row(
            IS_NUMERIC,
            make_parameter_check("largest", True),
            check_axis_rank,
            checks.check_innermost_axis,
        ),
    }
