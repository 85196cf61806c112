"""Reading and emitting the `quantize` and `dequantize` layers of activations."""

from xdsl.ir import OpResult, SSAValue

from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.targets.litert.graph import Quantization
from opt_tool.targets.litert.quantization import (
    QuantizationLayer,
    get_quantization,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter


def get_per_tensor_quantization(layer: QuantizationLayer) -> Quantization | None:
    quantization = get_quantization(layer)
    return quantization if quantization and quantization.is_per_tensor else None


def emit_dequantize(rewriter: LayerRewriter, x: SSAValue, *parameters: SSAValue) -> SSAValue:
    result_types = [make_tensor_type("float32", get_ranked_shape(x))]
    return rewriter.emit("dequantize", x, *parameters, types=result_types)


def emit_quantize(
    rewriter: LayerRewriter, x: SSAValue, scale: SSAValue, zero_point: SSAValue
) -> OpResult:
    result_types = [make_tensor_type(get_dtype(zero_point), get_ranked_shape(x))]
    return rewriter.emit("quantize", x, scale, zero_point, types=result_types)
