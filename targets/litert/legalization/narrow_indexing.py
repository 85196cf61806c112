"""Promoting indexing layers to a wider integer type if their kernels reject the element type."""

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

RULES = Rules("barracuda")

_WIDE_TYPES = {"uint16": "int32", "uint32": "int64"}
_WIDE_NUMERIC_TYPES = _WIDE_TYPES | dict.fromkeys(("int8", "uint8", "int16"), "int32")


@RULES("range", "top_k", "gather", "gather_nd", "scatter_nd", "scatter_elements")
def promote_element_type(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Cast the data operands of `layer` to a wider type. Index operands are int32 or int64."""
    dtype = get_dtype(layer.result)
    promoted_types_by_dtype = (
        _WIDE_NUMERIC_TYPES if layer.kind in ("range", "top_k") else _WIDE_TYPES
    )
    if (wide_type := promoted_types_by_dtype.get(dtype.name)) is None:
        return None
    operands = [
        Expression(rewriter, x).cast(wide_type).value if get_dtype(x) == dtype else x
        for x in layer.operands
    ]
    result_types = [
        make_tensor_type(wide_type, get_ranked_shape(layer.result)),
        *layer.result_types[1:],
    ]
    promoted_layer = rewriter.insert_derived_op(
        layer.create_from_operands(*operands, types=result_types, **layer.parameter_values)
    )
    return [
        Expression(rewriter, promoted_layer.result).cast(dtype).value,
        *promoted_layer.results[1:],
    ]
