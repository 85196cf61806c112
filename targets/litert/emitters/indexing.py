"""Emitters of the layers that read or produce indices."""

import numpy as np

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import RANK, get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape, require_static_dim
from opt_tool.targets.litert.emitters.encoder import INT32, INT64, Encoder, register_emitter
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.profiles import GPU_PROFILE
from opt_tool.transforms.analysis.integer_bounds import is_non_negative

_SEGMENT_OPCODES = {
    "mul": "UNSORTED_SEGMENT_PROD",
    "max": "UNSORTED_SEGMENT_MAX",
    "min": "UNSORTED_SEGMENT_MIN",
}


@register_emitter("gather")
def emit_gather(layer: GatherLayer, encoder: Encoder) -> Tensor:
    """Emit a GATHER. Negative indices are normalized first, since GATHER does not support them."""
    x, indices = layer.input, layer.indices
    slots = encoder.choose_slots([x], layer.axis, max_rank=RANK)
    if not encoder.get_view_shapes(x):
        slots = tuple(sorted({layer.axis, *get_non_unit_slots(get_ranked_shape(x))}))
    # The GPU accelerator rejects a GATHER from the DEQUANTIZE of a float16 constant.
    stored_constant = encoder.get_stored_constant(x) if encoder.profile is GPU_PROFILE else None
    is_float16_table = stored_constant is not None and stored_constant.dtype == "float16"
    with encoder.use_stored_types(enabled=encoder.reads_stored_types or is_float16_table):
        input_tensor, axis = encoder.get_slot_view(x, slots), slots.index(layer.axis)
    axis_size, constant_indices = encoder.emit_dim(input_tensor, axis), get_constant(indices)
    if constant_indices is not None and isinstance(axis_size, int):
        index_tensor = encoder.emit_constant(
            np.where(constant_indices < 0, constant_indices + axis_size, constant_indices).ravel()
        )
    else:
        with encoder.use_stored_types(enabled=False):
            index_tensor = encoder.get_tensor(indices, get_slot_sizes(layer.result, (layer.axis,)))
        if not is_non_negative(indices):
            index_tensor = emit_normalized_indices(
                index_tensor, encoder.emit_int32_vector([axis_size]), encoder
            )
    result = encoder.emit(
        "GATHER", [input_tensor, index_tensor], get_slot_sizes(layer.result, slots), axis=axis
    )
    return encoder.emit_cast(result, "float32") if is_float16_table else result


def emit_normalized_indices(indices: Tensor, axis_sizes: Tensor, encoder: Encoder) -> Tensor:
    """Add `axis_sizes` to negative `indices`. The indexing kernel reports out-of-range indices."""
    indices = encoder.emit_cast(indices, INT32)
    is_negative = encoder.emit("LESS", [indices, encoder.emit_constant(0)], dtype=bool)
    wrapped_indices = encoder.emit("ADD", [indices, axis_sizes], fusedActivationFunction=0)
    return encoder.emit("SELECT_V2", [is_negative, wrapped_indices, indices], dtype=INT32)


def get_onnx_view(layer: OperatorLayer, operand_index: int, encoder: Encoder) -> Tensor:
    """Return the view of operand `operand_index` that has its ONNX shape."""
    return encoder.get_slot_view(layer.inputs[operand_index], layer.slots[operand_index])


def emit_scalar_dim(tensor: Tensor, axis: int, encoder: Encoder) -> Tensor:
    """Emit the size of `tensor` on `axis` as an int32 tensor of rank 0."""
    return encoder.emit_reshape(encoder.emit_int32_vector([encoder.emit_dim(tensor, axis)]), ())


def _get_result_shape(layer: OperatorLayer) -> TypeShape:
    return get_slot_sizes(layer.result, layer.slots[len(layer.operands)])


@register_emitter("range")
def emit_range(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    """Emit a RANGE.

    `limit` is clamped to `start`, since RANGE fails if (`limit` - `start`) * `step` < 0.
    """
    start, limit, step = (encoder.get_tensor(value, ()) for value in layer.operands)
    if step.data is not None:
        limit = encoder.emit("MAXIMUM" if step.data.item() > 0 else "MINIMUM", [limit, start])
    else:
        is_ascending = encoder.emit(
            "GREATER", [step, encoder.emit_constant(0, step.dtype)], dtype=bool
        )
        clamped_limits = [encoder.emit(opcode, [limit, start]) for opcode in ("MAXIMUM", "MINIMUM")]
        limit = encoder.emit("SELECT_V2", [is_ascending, *clamped_limits], dtype=step.dtype)
    return encoder.emit("RANGE", [start, limit, step], _get_result_shape(layer))


@register_emitter("reshape_to")
def emit_reshape_to(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    """Emit a RESHAPE. Unless `allowzero` is set, a size of 0 is replaced by the input size."""
    x, result_shape = get_onnx_view(layer, 0, encoder), _get_result_shape(layer)
    result_sizes = encoder.emit_cast(get_onnx_view(layer, 1, encoder), INT32)
    if not layer.parameter_values.get("allowzero"):
        input_sizes = encoder.emit_int32_vector(
            [
                encoder.emit_dim(x, axis) if axis < len(x.shape) else 0
                for axis in range(len(result_shape))
            ]
        )
        is_zero_size = encoder.emit("EQUAL", [result_sizes, encoder.emit_constant(0)], dtype=bool)
        result_sizes = encoder.emit(
            "SELECT_V2", [is_zero_size, input_sizes, result_sizes], dtype=INT32
        )
    return encoder.emit("RESHAPE", [x, result_sizes], result_shape)


@register_emitter("gather_nd")
def emit_gather_nd(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    x = get_onnx_view(layer, 0, encoder)
    indices = _emit_index_tuples(layer, x, encoder)
    return encoder.emit("GATHER_ND", [x, indices], _get_result_shape(layer))


def _emit_index_tuples(layer: OperatorLayer, x: Tensor, encoder: Encoder) -> Tensor:
    """Emit the `indices` operand of `layer` as non-negative int32 indices into `x`."""
    indices = get_onnx_view(layer, 1, encoder)
    if is_non_negative(layer.get_operand("indices")):
        return encoder.emit_cast(indices, INT32)
    index_depth = require_static_dim(indices.shape[-1])
    axis_sizes = encoder.emit_int32_vector(
        [encoder.emit_dim(x, axis) for axis in range(index_depth)]
    )
    return emit_normalized_indices(indices, axis_sizes, encoder)


@register_emitter("scatter_nd")
def emit_scatter_nd(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    """Emit reduction="add" as SCATTER_ND and ADD, and other reductions as UNSORTED_SEGMENT_*."""
    x, updates = get_onnx_view(layer, 0, encoder), get_onnx_view(layer, 2, encoder)
    indices, reduction = _emit_index_tuples(layer, x, encoder), layer.parameter_values["reduction"]
    if reduction == "add":
        inputs = [indices, updates, encoder.emit_shape(x)]
        summed_updates = encoder.emit("SCATTER_ND", inputs, x.shape, x.dtype)
        return encoder.emit("ADD", [x, summed_updates], fusedActivationFunction=0)
    row_count = emit_scalar_dim(x, 0, encoder)
    start, step = encoder.emit_constant(0), encoder.emit_constant(1)
    row_indices = Tensor(INT32, x.shape[:1])  # not constant-folded, to reduce the file size
    encoder.add_operator("RANGE", [start, row_count, step], row_indices)
    index_vector = encoder.emit_reshape(indices, indices.shape[:1])
    total_row_count = (
        None
        if None in (row_counts := (x.shape[0], updates.shape[0]))
        else sum(filter(None, row_counts))
    )
    inputs = [
        encoder.emit("CONCATENATION", [x, updates], (total_row_count, x.shape[1]), axis=0),
        encoder.emit("CONCATENATION", [row_indices, index_vector], (total_row_count,), axis=0),
        row_count,
    ]
    return encoder.emit(_SEGMENT_OPCODES[reduction], inputs, x.shape)


@register_emitter("non_zero")
def emit_non_zero(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    x = encoder.emit_cast(get_onnx_view(layer, 0, encoder), bool)
    coordinates = encoder.emit("WHERE", [x], (None, len(x.shape)), INT64)
    return encoder.emit(
        "TRANSPOSE", [coordinates, encoder.emit_constant([1, 0])], (len(x.shape), None)
    )
