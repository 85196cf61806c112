"""Raising of `gather`."""

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.slots import N, get_non_unit_slots
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.transforms.analysis.quantization import get_quantized_constant
from opt_tool.transforms.raising.context import RaisingContext, register_raising
from opt_tool.transforms.raising.layers.quantization import raise_quantized_gather


@register_raising(GatherLayer)
def raise_gather(layer: GatherLayer, context: RaisingContext) -> None:
    x, indices = layer.input, layer.indices
    slots = context.select_common_slots([x], [layer.axis])
    index_slots = get_non_unit_slots(get_ranked_shape(indices))
    if len(index_slots) < 2:
        flat_indices = context.get_view(indices, index_slots or (N,))
    else:
        flat_indices = context.emit_reshape(
            context.get_row_major_view(indices), (get_element_count(get_ranked_shape(indices)),)
        )
    if context.dim_equality is not None and get_quantized_constant(x):
        return raise_quantized_gather(layer, flat_indices, slots, context)
    context.emit_result_op(
        layer,
        "Gather",
        [context.get_view(x, slots), flat_indices],
        slots,
        axis=slots.index(layer.axis),
    )
