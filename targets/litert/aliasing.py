"""The layers that need no operator, because their result shares the tensors of their input."""

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import TransposeLayer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, is_data_reordered
from opt_tool.dialects.core.tensors import get_dtype, get_shape
from opt_tool.dialects.core.traits import ViewLike, has_trait


def is_alias(layer: Layer) -> bool:
    """Return whether `layer` preserves the elements and the dynamic dimensions of its input."""
    if isinstance(layer, CastLayer):
        return get_dtype(layer.input) == get_dtype(layer.result)
    if not has_trait(layer, ViewLike) or layer.get_dynamic_operand_count():
        return False
    input_shape, result_shape = get_shape(layer.input), get_shape(layer.result)
    if input_shape is None or result_shape is None:
        return False
    if isinstance(layer, TransposeLayer) and is_data_reordered(input_shape, ALL_SLOTS, layer.perm):
        return False
    return input_shape.count(None) == result_shape.count(None)
