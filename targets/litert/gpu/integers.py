"""Computing int64 layers in int32 where their value ranges fit. The accelerator has no int64."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, CastLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reduction import CumSumLayer, ReduceLayer, TopKLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.targets.litert.gpu.value_ranges import MAX_FLOAT16_INTEGER, get_value_range
from opt_tool.targets.litert.gpu_ranks import CPU_ONLY_ATTRIBUTE
from opt_tool.targets.litert.limits import MAX_INT32
from opt_tool.transforms.analysis.integer_bounds import is_non_negative
from opt_tool.transforms.decomposition.reductions import decompose_cumsum
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match

RULES = Rules("barracuda")

_INT32_LAYER_KINDS = (
    *("add", "sub", "mul", "div", "mod", "min", "max", "abs", "neg", "sign", "clip", "where"),
    *("equal", "less", "greater", "less_equal", "greater_equal"),
    *("reduce_sum", "reduce_max", "reduce_min", "cumsum", "arg_max", "arg_min"),
    *("reshape", "transpose", "slice", "concat", "pad", "tile", "expand", "gather"),
)
_SWAPPED_LAYER_KINDS = {
    **{layer_kind: layer_kind for layer_kind in ("add", "mul", "min", "max", "equal")},
    "less": "greater",
    "greater": "less",
    "less_equal": "greater_equal",
    "greater_equal": "less_equal",
}
"""For each binary layer kind, the kind that computes the same result from swapped operands."""


def _get_widened_source(value: SSAValue) -> SSAValue | None:
    """Return the operand of the cast that produces the int64 `value`, if it fits int32."""
    cast_layer = get_defining_layer(value, CastLayer)
    if cast_layer is None or get_dtype(value) != "int64":
        return None
    return cast_layer.input if np.can_cast(get_dtype(cast_layer.input), np.int32) else None


def _emit_int32(value: SSAValue, rewriter: LayerRewriter) -> SSAValue:
    """Convert `value` to int32 if it is int64."""
    if get_dtype(value) != "int64":
        return value
    if (array := get_constant(value)) is not None:
        return rewriter.emit_constant(array.clip(-MAX_INT32 - 1, MAX_INT32), np.int32)
    return Expression(rewriter, _get_widened_source(value) or value).cast("int32").value


def _is_within_int32(value: SSAValue, rewriter: LayerRewriter) -> bool:
    low, high, _ = get_value_range(value, rewriter)
    return low >= -MAX_INT32 - 1 and high <= MAX_INT32


@RULES("cast")
def bypass_int64_cast(layer: CastLayer, rewriter: LayerRewriter) -> Replacement:
    """Remove an int64 intermediate between two casts, or cast a bounded float through int32."""
    result_dtype = get_dtype(layer.result)
    if source := _get_widened_source(layer.input):
        return Expression(rewriter, source).cast(result_dtype).value
    x = Expression(rewriter, layer.input)
    if (
        x.dtype == "float32"
        and result_dtype == "int64"
        and _is_within_int32(layer.result, rewriter)
    ):
        return x.cast("int32").cast("int64").value
    return None


@RULES("gather")
def narrow_gather_indices(layer: GatherLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert int64 indices to int32. A valid index fits int32, because every dimension does."""
    if get_dtype(layer.indices) != "int64" or get_constant(layer.indices) is not None:
        return None
    indices = Expression(rewriter, _emit_int32(layer.indices, rewriter))
    if get_value_range(layer.indices, rewriter).low >= 0 and not is_non_negative(indices.value):
        indices = indices.max(0)  # replaces the three operators that normalize negative indices
    return rewriter.emit_copy(layer, layer.input, indices.value).result


@RULES("gather_nd", "gather_elements")
def narrow_operator_indices(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Convert int64 indices to int32.

    The decompositions compute flat indices in the same type, and those also fit int32.
    """
    x, indices = layer.operands
    if get_dtype(indices) != "int64":
        return None
    return rewriter.emit_copy(layer, x, _emit_int32(indices, rewriter)).result


@RULES(*_INT32_LAYER_KINDS)
def narrow_int64_layer(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Compute `layer` in int32.

    Requires that every int64 operand and the result fit int32. One operand must be a widening cast
    or a `top_k` result, so that size arithmetic and model inputs are not narrowed.
    """
    if not isinstance(layer, ReduceLayer) and not get_non_unit_slots(
        get_ranked_shape(layer.result)
    ):
        return None  # possibly a size, whose int64 form the decompositions match to terminate
    operands = layer.tensor_operands
    if CPU_ONLY_ATTRIBUTE in layer.attributes or not any(
        _get_widened_source(x) or (get_dtype(x) == "int64" and isinstance(x.owner, TopKLayer))
        for x in operands
    ):
        return None
    if isinstance(layer, ReduceLayer) and layer.kind != "reduce_sum":
        # The extremum of no elements is a limit of the element type.
        reduced_sizes = get_slot_sizes(layer.input, layer.axes)
        require_match(all(reduced_sizes), f"a reduced size in {reduced_sizes} may be 0")
    result_dtype = get_dtype(layer.result)
    for value in (*operands, layer.result):
        if get_dtype(value) == "int64" and not _is_within_int32(value, rewriter):
            low, high, _ = get_value_range(value, rewriter)
            require_match(False, f"the range of an operand or the result is [{low:g}, {high:g}]")
    is_result_narrowed = result_dtype == "int64" and layer.kind not in ("arg_max", "arg_min")
    result_type = make_tensor_type(
        "int32" if is_result_narrowed else result_dtype, get_ranked_shape(layer.result)
    )
    int32_layer = layer.create_from_operands(
        *(_emit_int32(x, rewriter) for x in operands),
        *layer.operands[len(operands) :],
        types=[result_type],
        **layer.parameter_values,
    )
    return (
        Expression(rewriter, rewriter.insert_derived_op(int32_layer).result)
        .cast(result_dtype)
        .value
    )


@RULES(*_SWAPPED_LAYER_KINDS, "sub")
def swap_constant_int32_lhs(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Make a constant int32 tensor the second operand, because it is misaligned as the first."""
    array = get_constant(layer.lhs)
    if array is None or array.dtype != "int32" or array.size == 1:
        return None
    if get_constant(layer.rhs) is not None:
        return None
    x = Expression(rewriter, layer.rhs)
    if layer.kind == "sub":
        return (-x + layer.lhs).value
    return x.emit_op(_SWAPPED_LAYER_KINDS[layer.kind], layer.lhs).value


@RULES("cumsum")
def replace_int32_cumsum(layer: CumSumLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute an int32 `cumsum` in float32, which the accelerator's CUMSUM requires.

    If a sum may exceed `MAX_FLOAT16_INTEGER`, the layer is decomposed into additions instead.
    """
    if get_dtype(layer.result) != "int32":
        return None
    if get_value_range(layer.result, rewriter).magnitude > MAX_FLOAT16_INTEGER:
        return decompose_cumsum(layer, rewriter)
    x = Expression(rewriter, layer.input).cast("float32")
    return x.wrap_operand(clone_layer_with(rewriter, layer, x.value)).cast("int32").value
