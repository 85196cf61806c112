"""Legality of the layers that are an ONNX operator: indexing, sampling and detection."""

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.targets.check_failure import CheckFailure, CheckResult
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_parameter_check
from opt_tool.targets.litert.legality.rows import (
    HAS_DATA_MOVEMENT_TYPE,
    IS_FLOAT,
    IS_NUMERIC,
    make_native_row,
)
from opt_tool.targets.litert.limits import MAX_COMMON_RANK
from opt_tool.transforms.decomposition import Condition, is_always_applicable
from opt_tool.transforms.decomposition.scatters import SCATTER_REDUCTIONS, is_row_scatter

_MIN_COMPARISON_LIMIT = 1 << 14
_MAX_ROI_ALIGN_SAMPLE_COUNT = 1 << 24
"""The maximum sample count of a vectorized `roi_align`. A larger layer is emitted as a loop."""


def _is_int64_product(layer: OperatorLayer) -> bool:
    return layer.get_parameter("reduction", str) == "mul" and get_dtype(layer.input) == "int64"


def _is_within_comparison_limit(layer: OperatorLayer) -> bool:
    """Return whether the index comparison count is at most the element count of the data.

    A count of at most `_MIN_COMPARISON_LIMIT` is always within the limit.
    """
    data_slots, index_slots, *_ = layer.slots
    data_shape, index_shape = map(get_slot_sizes, layer.inputs[:2], (data_slots, index_slots))
    element_count = get_element_count(data_shape)
    if layer.kind == "scatter_nd":
        data_shape, index_shape = data_shape[: index_shape[-1]], index_shape[:-1]
    comparison_count = get_element_count(data_shape + index_shape)
    if comparison_count is None or element_count is None:
        return False
    return comparison_count <= max(element_count, _MIN_COMPARISON_LIMIT)


def _is_encodable_scatter(layer: OperatorLayer) -> bool:
    reduction = layer.get_parameter("reduction", str)
    has_wide_dtype = get_dtype(layer.input).itemsize >= 4
    return is_row_scatter(layer) and reduction != "none" and has_wide_dtype


def _should_use_gather(layer: OperatorLayer) -> bool:
    if layer.get_parameter("reduction", str) != "none":
        return _is_int64_product(layer)
    return get_constant(layer.get_operand("indices")) is not None or _is_within_comparison_limit(
        layer
    )


def _get_scatter_decompositions(layer_kind: str) -> dict[str, Condition]:
    return {
        layer_kind: _should_use_gather,
        "scatter_rows": lambda layer: not _is_encodable_scatter(layer),
    }


def _check_reduction(layer: OperatorLayer) -> str | None:
    reduction = layer.get_parameter("reduction", str)
    is_supported = reduction in SCATTER_REDUCTIONS
    return None if is_supported else f"LiteRT does not support reduction={reduction}"


def _check_scatter(layer: OperatorLayer) -> CheckResult:
    if _is_int64_product(layer):
        return "LiteRT supports reduction=mul on int64 only with constant indices or small tensors"
    if not _is_encodable_scatter(layer):
        reason = "LiteRT requires the last dimension of indices to be static and non-zero"
        return CheckFailure(reason, requires_static_sizes=True)
    return None


def _needs_flat_indices(layer: OperatorLayer) -> bool:
    batch_dims = layer.get_parameter("batch_dims", int)
    _, index_slots, _ = layer.slots
    return bool(batch_dims or len(index_slots) > MAX_COMMON_RANK or checks.check_onnx_order(layer))


def _is_within_sample_limit(layer: OperatorLayer) -> bool:
    sampling_ratio = layer.get_parameter("sampling_ratio", int)
    bin_count = get_element_count(get_ranked_shape(layer.result))
    return bin_count is not None and bin_count * sampling_ratio**2 <= _MAX_ROI_ALIGN_SAMPLE_COUNT


def create_operator_legality_rows() -> dict[str, OpLegality]:
    scatter_requirements = (
        "no reduction=mean; with reduction=mul on int64, constant indices or small static tensors"
    )
    return {
        **{
            layer_kind: OpLegality(
                is_native=False, decompositions={layer_kind: is_always_applicable}
            )
            for layer_kind in ("gather_elements", "one_hot", "trilu")
        },
        "scatter_nd": make_native_row(
            _check_reduction,
            _check_scatter,
            IS_NUMERIC,
            requirements=scatter_requirements,
            **_get_scatter_decompositions("scatter_nd"),
        ),
        "scatter_elements": OpLegality(
            False,
            (_check_reduction,),
            _get_scatter_decompositions("scatter_elements"),
            scatter_requirements,
            requires_static_sizes=True,
        ),
        "grid_sample": OpLegality(
            is_native=False,
            decompositions={"grid_sample": is_always_applicable},
            requirements="1 to 3 spatial dimensions, and one float type for the image and the grid",
        ),
        "roi_align": OpLegality(
            is_native=False,
            decompositions={
                "roi_align": _is_within_sample_limit,
                "roi_align_loop": is_always_applicable,
            },
        ),
        "reshape_to": make_native_row(checks.check_onnx_order),
        "range": make_native_row(IS_NUMERIC),
        "gather_nd": make_native_row(
            HAS_DATA_MOVEMENT_TYPE,
            checks.check_index_depth,
            make_parameter_check("batch_dims", 0),
            checks.check_onnx_order,
            gather_nd=_needs_flat_indices,
        ),
        "non_zero": make_native_row(
            checks.check_onnx_order,
            checks.check_non_scalar_input,
            requirements="an input of rank 1 or more",
        ),
        "non_max_suppression": make_native_row(IS_FLOAT, checks.check_onnx_order),
    }
