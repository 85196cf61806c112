"""Emitters of the layers that change, create or read shapes."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import (
    ExpandLayer,
    FillLikeLayer,
    SizeLayer,
    TransposeLayer,
)
from opt_tool.dialects.barracuda.slots import get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.litert.emitters.encoder import INT64, Encoder, register_emitter
from opt_tool.targets.litert.graph import Tensor

_TILE_DTYPES = ("float32", "bool", "int32", "int64", "int8", "uint8")


@register_emitter("reshape", "to_onnx", "from_onnx")
def emit_reshape(layer: Layer, encoder: Encoder) -> Tensor | None:
    """Emit a reshape for which `is_alias` is false, as a RESHAPE or, if possible, as a view."""
    shape = get_slot_sizes(layer.result, get_non_unit_slots(get_ranked_shape(layer.result)))
    if shape.count(None) <= 1:
        return encoder.emit_reshape(encoder.get_any_view(layer.input), shape)
    if not layer.get_dynamic_operand_count():
        # The layer only converts between types that have different static dimensions.
        return encoder.get_any_view(layer.input)
    input_dims, result_dims = map(encoder.dims.get_dynamic_dims, (layer.input, layer.result))
    if input_dims == result_dims and not encoder.reads_stored_types:
        encoder.bind_alias(layer.result, layer.input)
        return None
    result_sizes = encoder.emit_int32_vector(layer.resolve_dynamic_values(shape))
    return encoder.emit("RESHAPE", [encoder.get_any_view(layer.input), result_sizes], shape)


@register_emitter("transpose")
def emit_transpose(layer: TransposeLayer, encoder: Encoder) -> Tensor:
    x = layer.input
    slots = encoder.choose_slots([x])
    result_slots = [slot for slot in layer.perm if slot in slots]
    perm = encoder.emit_constant([slots.index(slot) for slot in result_slots])
    return encoder.emit(
        "TRANSPOSE", [encoder.get_slot_view(x, slots), perm], get_slot_sizes(x, result_slots)
    )


@register_emitter("expand")
def emit_expand(layer: ExpandLayer, encoder: Encoder) -> Tensor:
    x = layer.input
    slots = encoder.extend_constant_slots(x, encoder.choose_slots([x, layer.result]))
    shape = get_slot_sizes(layer.result, slots)
    tensor, result_sizes = encoder.get_slot_view(x, slots), layer.resolve_dynamic_values(shape)
    if tensor.dtype.name not in _TILE_DTYPES:
        return encoder.emit(
            "BROADCAST_TO", [tensor, encoder.emit_int32_vector(result_sizes)], shape
        )
    # BROADCAST_TO is up to 100 times slower than TILE.
    repeat_counts = [
        _emit_repeat_count(layer, slot, size, encoder) for slot, size in zip(slots, result_sizes)
    ]
    return encoder.emit("TILE", [tensor, encoder.emit_int32_vector(repeat_counts)], shape)


def _emit_repeat_count(
    layer: ExpandLayer, slot: int, size: int | SSAValue, encoder: Encoder
) -> int | SSAValue | Tensor:
    """Return 1 if the input already has `size` in `slot`, and otherwise `size`."""
    dims = encoder.dims
    input_dim = dims.get_shape(layer.input)[slot]
    if input_dim == 1:
        return size
    if isinstance(input_dim, int) or input_dim == dims.get_shape(layer.result)[slot]:
        return 1
    divisor = dims.emit_binary_op("MAXIMUM", encoder.emit_slot_size(layer.input, slot), 1)
    return dims.emit_binary_op("DIV", encoder.emit_int32_vector([size]), divisor)


@register_emitter("fill_like")
def emit_fill_like(layer: FillLikeLayer, encoder: Encoder) -> Tensor:
    x, fill_value = encoder.get_any_view(layer.input), encoder.get_tensor(layer.fill_value, ())
    shape_tensor = encoder.emit_shape(x)
    return encoder.emit("FILL", [shape_tensor, fill_value], x.shape, fill_value.dtype)


@register_emitter("size")
def emit_size(layer: SizeLayer, encoder: Encoder) -> Tensor:
    size = encoder.emit_slot_size(layer.input, layer.axis)
    return (
        encoder.emit_constant([size], INT64)
        if isinstance(size, int)
        else encoder.emit_cast(size, INT64)
    )
