"""Expanding float16 and quantized weights to float32, for decompositions that slice them."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import CastLayer, DequantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer, ConvTransposeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.transforms.decomposition import DECOMPOSITIONS
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_cast
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")


def _expand_to_float32(value: SSAValue, rewriter: LayerRewriter) -> SSAValue:
    layer = get_defining_layer(value, Layer)
    if not isinstance(layer, CastLayer | DequantizeLayer):
        return value
    if any(get_constant(operand) is None for operand in layer.operands):
        return value
    if isinstance(layer, CastLayer):
        return emit_cast(rewriter, layer.input, get_dtype(value))
    float_weights = DECOMPOSITIONS["dequantize"].rule(layer, rewriter)
    assert isinstance(float_weights, SSAValue)
    return float_weights


@RULES("conv", "conv_transpose", *RECURRENT_KINDS)
def expand_weights(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Expand the weights of a recurrent, 3D, or grouped or dilated transposed convolution layer."""
    if isinstance(layer, ConvolutionLayer) and layer.get_spatial_rank() <= 2:
        is_transposed = isinstance(layer, ConvTransposeLayer)
        if not (is_transposed and (layer.groups > 1 or layer.is_dilated)):
            return None
    operands = [_expand_to_float32(value, rewriter) for value in layer.operands]
    if operands == list(layer.operands):
        return None
    return rewriter.emit_copy(layer, *operands).results
