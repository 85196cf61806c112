"""Emitters of elementwise layers."""

from typing import Any

from opt_tool.dialects.barracuda.elementwise import CastLayer, ClipLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import TypeShape, get_dtype, get_ranked_shape
from opt_tool.targets.litert import gpu_ranks
from opt_tool.targets.litert.activations import CLIP_OPCODES_BY_BOUNDS
from opt_tool.targets.litert.emitters.activations import get_activation_options
from opt_tool.targets.litert.emitters.encoder import Encoder, TensorViews, register_emitter
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.profiles import GPU_PROFILE

_OPCODES_BY_LAYER_KIND = {
    **{
        kind: kind.upper()
        for kind in (
            *("tanh", "hard_swish", "elu", "prelu", "gelu", "leaky_relu", "sqrt", "exp", "log"),
            *("sin", "cos", "ceil", "floor", "round", "abs", "sign", "neg", "add", "sub", "mul"),
            *("div", "pow", "equal", "less", "greater", "less_equal", "greater_equal"),
        )
    },
    **{kind: f"LOGICAL_{kind.upper()}" for kind in ("not", "and", "or")},
    "sigmoid": "LOGISTIC",
    "min": "MINIMUM",
    "max": "MAXIMUM",
    "mod": "FLOOR_MOD",
    "bitwise_xor": "BITWISE_XOR",
    "where": "SELECT_V2",
}


def _get_operand_views(layer: Layer, encoder: Encoder) -> tuple[list[Tensor], TypeShape]:
    """Return mutually broadcastable views of the operands of `layer`, and the result shape."""
    result_shape = get_ranked_shape(layer.result)
    full_shape_operands = [
        value for value in layer.operands if get_ranked_shape(value) == result_shape
    ]
    broadcast_operands = [value for value in layer.operands if value not in full_shape_operands]
    if all(
        get_constant(value) is not None and not get_non_unit_slots(get_ranked_shape(value))
        for value in broadcast_operands
    ):
        view_shapes = [
            shape for value in full_shape_operands for shape in encoder.get_view_shapes(value)
        ]
        view_shapes = [shape for shape in view_shapes if len(shape) <= encoder.profile.max_rank]
        accepts_any_view = None not in result_shape or len(set(full_shape_operands)) == 1
        if view_shapes and accepts_any_view:
            operand_views = [
                encoder.get_tensor(value, view_shapes[0] if value in full_shape_operands else ())
                for value in layer.operands
            ]
            return operand_views, view_shapes[0]
    slots = encoder.choose_slots([*full_shape_operands, *broadcast_operands, layer.result])
    operand_views = [encoder.get_broadcast_view(value, slots) for value in layer.operands]
    rank = max(len(tensor.shape) for tensor in operand_views)
    return operand_views, get_slot_sizes(layer.result, slots[len(slots) - rank :])


def _get_operator_options(layer: Layer) -> dict[str, Any]:
    if layer.kind in ("add", "sub", "mul"):
        return get_activation_options(layer)
    if layer.kind == "div":
        return {"fusedActivationFunction": 0}
    if layer.kind == "gelu":
        return {"approximate": layer.parameter_values.get("approximate") == "tanh"}
    if layer.kind == "leaky_relu":
        return {"alpha": getattr(layer, "alpha")}  # noqa: B009 (a generated class)
    return {}


@register_emitter(*_OPCODES_BY_LAYER_KIND)
def emit_elementwise_op(layer: Layer, encoder: Encoder) -> Tensor:
    opcode = _OPCODES_BY_LAYER_KIND[layer.kind]
    operand_views, result_shape = _get_operand_views(layer, encoder)
    is_cpu_only = gpu_ranks.is_cpu_only_elementwise(opcode, operand_views)
    is_cpu_only |= gpu_ranks.CPU_ONLY_ATTRIBUTE in layer.attributes
    result_shape = gpu_ranks.extend_rank(
        result_shape, gpu_ranks.CPU_ONLY_RANK if is_cpu_only else 0
    )
    needs_equal_ranks = is_cpu_only or (
        encoder.profile is GPU_PROFILE and gpu_ranks.needs_equal_ranks(operand_views)
    )
    for operand_index, (value, tensor) in enumerate(zip(layer.operands, operand_views)):
        if len(tensor.shape) < len(result_shape) and (
            needs_equal_ranks or gpu_ranks.needs_result_rank(opcode, operand_index, tensor)
        ):
            operand_views[operand_index] = encoder.get_tensor(
                value, gpu_ranks.extend_rank(tensor.shape, len(result_shape))
            )
    dtype = None if encoder.reads_stored_types else get_dtype(layer.result)
    return encoder.emit(opcode, operand_views, result_shape, dtype, **_get_operator_options(layer))


@register_emitter("clip")
def emit_clip(layer: ClipLayer, encoder: Encoder) -> Tensor:
    return encoder.emit(
        CLIP_OPCODES_BY_BOUNDS[layer.min, layer.max], [encoder.get_any_view(layer.input)]
    )


@register_emitter("atan")
def emit_atan(layer: Layer, encoder: Encoder) -> Tensor:
    """Emit ATAN2(x, y), where x is the input of `layer`, and y is x clamped to [1, 1].

    ATAN2 does not broadcast, and no delegate supports FILL.
    """
    x = encoder.get_any_view(layer.input)
    scalar_one = encoder.emit_constant(1, x.dtype)
    denominator = encoder.emit("MINIMUM", [encoder.emit("MAXIMUM", [x, scalar_one]), scalar_one])
    return encoder.emit("ATAN2", [x, denominator])


@register_emitter("reciprocal")
def emit_reciprocal(layer: Layer, encoder: Encoder) -> Tensor:
    x = encoder.get_any_view(layer.input)
    return encoder.emit(
        "DIV", [encoder.emit_constant(1, x.dtype), x], x.shape, fusedActivationFunction=0
    )


@register_emitter("cast")
def emit_cast(layer: CastLayer, encoder: Encoder) -> Tensor | None:
    """Emit `layer` as a CAST.

    Float16 weights are instead stored unconverted, and read through a DEQUANTIZE.
    """
    x, result_dtype = layer.input, get_dtype(layer.result)
    if get_dtype(x) == "float16" and result_dtype == "float32" and get_constant(x) is not None:
        encoder.values[layer.result] = TensorViews(
            views={}, stored_views=encoder.get_views(x).views
        )
        return None
    tensor = encoder.get_any_view(x)
    # CAST does not support uint64.
    if tensor.dtype != result_dtype and "uint64" in (tensor.dtype, result_dtype):
        if result_dtype == "uint64":
            return encoder.emit("BITCAST", [encoder.emit_cast(tensor, "int64")], dtype=result_dtype)
        tensor = encoder.emit("BITCAST", [tensor], dtype="int64")
    return encoder.emit_cast(tensor, result_dtype)
