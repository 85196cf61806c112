"""Legality of quantization layers."""

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_dtype_check
from opt_tool.targets.litert.legality.rows import make_native_row
from opt_tool.targets.litert.quantization import get_quantization
from opt_tool.targets.litert.weight_kernels import reads_quantized_weights


def _check_dequantize(layer: DequantizeLayer) -> str | None:
    if all(reads_quantized_weights(use.operation) for use in layer.result.uses):
        return None
    is_weights = get_dtype(layer.input) != "int32" and get_constant(layer.input) is not None
    # Constant weights may be quantized per channel along any slot.
    if is_weights and get_quantization(layer):
        return None
    return checks.check_quantization(layer)


def create_quantization_legality_rows() -> dict[str, OpLegality]:
    return {
        "quantize": make_native_row(
            checks.check_quantization, make_dtype_check("int8", "uint8", operand="result")
        ),
        "dequantize": make_native_row(
            _check_dequantize,
            make_dtype_check("int4", "int8", "uint8", "int32"),
            make_dtype_check("float32", operand="result"),
        ),
        "dynamic_quantize": OpLegality(is_native=False),
    }
