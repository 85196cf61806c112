"""Emitters of reductions and of the layers that operate along one axis."""

from ai_edge_litert.schema_py_generated import TensorType

from opt_tool.dialects.barracuda.reduction import (
    ArgLayer,
    AxisLayer,
    CumSumLayer,
    ReduceLayer,
    TopKLayer,
)
from opt_tool.dialects.barracuda.slots import Slots, get_slot_sizes
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.litert.emitters.encoder import INT32, INT64, Encoder, register_emitter
from opt_tool.targets.litert.gpu_ranks import CPU_ONLY_RANK, MATRIX_RANK, NATIVE_RANK, extend_rank
from opt_tool.targets.litert.graph import Tensor

_REDUCTION_OPCODES = {
    "reduce_sum": "SUM",
    "reduce_mean": "MEAN",
    "reduce_max": "REDUCE_MAX",
    "reduce_min": "REDUCE_MIN",
    "reduce_prod": "REDUCE_PROD",
}
_BOOL_REDUCTION_OPCODES = {"reduce_max": "REDUCE_ANY", "reduce_min": "REDUCE_ALL"}


@register_emitter(*_REDUCTION_OPCODES)
def emit_reduction(layer: ReduceLayer, encoder: Encoder) -> Tensor | None:
    x = layer.input
    bool_opcode = _BOOL_REDUCTION_OPCODES.get(layer.kind) if get_dtype(x) == "bool" else None
    slots = encoder.choose_slots([x])
    axes = [axis for axis, slot in enumerate(slots) if slot in layer.axes]
    if not axes and not encoder.reads_stored_types:
        encoder.bind_alias(layer.result, x)
        return None
    inputs = [encoder.get_slot_view(x, slots), encoder.emit_constant(sorted(axes))]
    return encoder.emit(
        bool_opcode or _REDUCTION_OPCODES[layer.kind],
        inputs,
        get_slot_sizes(layer.result, slots),
        keepDims=True,
    )


def _choose_slots_up_to_axis(layer: AxisLayer, encoder: Encoder) -> Slots:
    """Choose slots that end with `layer.axis`. Requires that all later slots have size 1."""
    slots = encoder.choose_slots([layer.input], layer.axis)
    return slots[: slots.index(layer.axis) + 1]


@register_emitter("softmax")
def emit_softmax(layer: AxisLayer, encoder: Encoder) -> Tensor:
    x = encoder.get_slot_view(layer.input, _choose_slots_up_to_axis(layer, encoder), MATRIX_RANK)
    return encoder.emit("SOFTMAX", [x], beta=1.0)


@register_emitter("cumsum")
def emit_cumsum(layer: CumSumLayer, encoder: Encoder) -> Tensor:
    slots = encoder.choose_slots(layer.operands, layer.axis)
    slots = encoder.extend_constant_slots(layer.input, slots)
    x = encoder.get_slot_view(layer.input, slots, NATIVE_RANK)
    axis = encoder.emit_constant(len(x.shape) - len(slots) + slots.index(layer.axis))
    return encoder.emit("CUMSUM", [x, axis], exclusive=layer.exclusive, reverse=layer.reverse)


@register_emitter("arg_max", "arg_min")
def emit_arg_extremum(layer: ArgLayer, encoder: Encoder) -> Tensor:
    slots = encoder.choose_slots(layer.operands, layer.axis)
    inputs = [
        encoder.get_slot_view(layer.input, slots),
        encoder.emit_constant(slots.index(layer.axis)),
    ]
    shape = get_slot_sizes(layer.result, (slot for slot in slots if slot != layer.axis))
    return encoder.emit(layer.kind.upper(), inputs, shape, INT64, outputType=TensorType.INT64)


@register_emitter("top_k")
def emit_top_k(layer: TopKLayer, encoder: Encoder) -> list[Tensor]:
    """Emit a CPU-only TOPK_V2: the GPU kernel orders ties differently and fails on most shapes."""
    slots = _choose_slots_up_to_axis(layer, encoder)
    x = encoder.get_slot_view(layer.input, slots, CPU_ONLY_RANK)
    shape = extend_rank(get_slot_sizes(layer.result, slots), CPU_ONLY_RANK)
    top_values, top_indices = Tensor(x.dtype, shape), Tensor(INT32, shape)
    encoder.add_operator(
        "TOPK_V2",
        [x, encoder.emit_int32_vector(layer.resolve_dynamic_values(layer.k))],
        top_values,
        top_indices,
    )
    return [top_values, encoder.emit_cast(top_indices, INT64)]
