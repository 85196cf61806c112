"""Legality of reshaping and slicing layers."""

from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_dtype_check, make_rank_check
from opt_tool.targets.litert.legality.rows import (
    DATA_MOVEMENT_TYPES,
    HAS_DATA_MOVEMENT_TYPE,
    make_native_row,
)
from opt_tool.targets.litert.limits import MAX_COMMON_RANK
from opt_tool.transforms.decomposition import is_always_applicable
from opt_tool.transforms.target_profile import TargetProfile


def _exceeds_pad_rank(layer: PadLayer) -> bool:
    return len({*layer.axes, *get_non_unit_slots(get_ranked_shape(layer.result))}) > MAX_COMMON_RANK


def create_movement_legality_rows(profile: TargetProfile) -> dict[str, OpLegality]:
    check_rank = make_rank_check(MAX_COMMON_RANK, lambda layer: layer.axes)
    return {
        **dict.fromkeys(("reshape", "to_onnx", "from_onnx"), make_native_row()),
        **dict.fromkeys(("transpose", "expand", "fill_like", "size"), make_native_row()),
        **dict.fromkeys(("tile", "gather"), make_native_row(HAS_DATA_MOVEMENT_TYPE)),
        "concat": make_native_row(
            make_dtype_check(*DATA_MOVEMENT_TYPES, "uint32"),
            make_rank_check(profile.max_rank, lambda layer: (layer.axis,)),
        ),
        "slice": make_native_row(check_rank),
        "pad": make_native_row(
            HAS_DATA_MOVEMENT_TYPE,
            checks.check_pad_amounts,
            check_rank,
            pad_crop=is_always_applicable,
            dynamic_pad_crop=is_always_applicable,
            dynamic_pad_gather=is_always_applicable,
            pad_slots=_exceeds_pad_rank,
        ),
    }
