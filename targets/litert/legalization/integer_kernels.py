"""Rewriting the layers between `dequantize` and `quantize` into forms that have int8 kernels."""

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    ClipLayer,
    DequantizeLayer,
    QuantizeLayer,
    UnaryLayer,
)
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer
from opt_tool.dialects.barracuda.slots import C, N, make_slot_shape
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    ConvLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape
from opt_tool.dialects.onnx.ops import ConstantOp, create_op
from opt_tool.dialects.onnx.runtime import evaluate_op
from opt_tool.targets.litert.activations import get_fused_activation
from opt_tool.targets.litert.graph import Quantization
from opt_tool.targets.litert.int8_selection import get_user_quantization, has_unary_kernel
from opt_tool.targets.litert.legalization.qdq import (
    emit_dequantize,
    emit_quantize,
    get_per_tensor_quantization,
)
from opt_tool.targets.litert.quantization import (
    TABLE_INDEX_ATTRIBUTE,
    get_parameter_operands,
    get_quantization,
)
from opt_tool.transforms.analysis.quantization import (
    find_source,
    has_integer_only_attribute,
    is_integer_only,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match, require_value
from opt_tool.transforms.rewriting.sizes import emit_dynamic_reshape, emit_sizes

RULES = Rules("barracuda")


def _require_integer_only_model(rewriter: LayerRewriter) -> None:
    require_match(is_integer_only(rewriter.function), "the model is not integer-only")


@RULES("quantize")
def quantize_before_clipping(layer: QuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Insert rounding before a clip that no kernel fuses, or remove a redundant clip.

    A clip is redundant if the saturation of `layer` applies the same or tighter bounds.
    """
    producer, result_quantization = (
        get_defining_layer(layer.input, Layer),
        get_per_tensor_quantization(layer),
    )
    if producer is None or result_quantization is None or get_dtype(layer.result) != "int8":
        return None
    activation_kind = (
        producer.activation if isinstance(producer, ConvTransposeLayer) else producer.kind
    )
    clip_bounds = {"relu": (0.0, np.inf), "relu6": (0.0, 6.0)}.get(activation_kind)
    if isinstance(producer, ClipLayer):
        clip_bounds = producer.min, producer.max
    if clip_bounds is None:
        return None
    x = producer.input
    if isinstance(producer, ConvTransposeLayer):
        require_match(producer.result.has_one_use(), "the convolution has other users")
        x = rewriter.emit_copy(producer, *producer.operands, activation="none").result
    elif isinstance(x.owner, Layer) and get_fused_activation(x.owner) is producer:
        return None
    quantized_min, quantized_max = (
        np.rint(np.divide(clip_bounds, result_quantization.scales[0]))
        + result_quantization.zero_points[0]
    )
    if quantized_min > -128 or quantized_max < 127:
        require_match(
            _get_source_quantization(x) != result_quantization
            and (is_integer_only(rewriter.function) or producer.kind == "conv_transpose"),
            "the clip's input already has the result's quantization, "
            "or the model allows a float clip",
        )
        x = rewriter.emit(
            "clip",
            _emit_rounding(rewriter, x, result_quantization),
            min=clip_bounds[0],
            max=clip_bounds[1],
        )
    return rewriter.emit_copy(layer, x, *get_parameter_operands(layer)).result


@RULES("quantize")
def requantize_by_addition(layer: QuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, requantize with an ADD.

    QUANTIZE rounds the ratio of the scales to 8 bits.
    """
    input_quantization, result_quantization = (
        _get_source_quantization(layer.input),
        get_per_tensor_quantization(layer),
    )
    if (
        input_quantization is None
        or result_quantization is None
        or input_quantization.scales == result_quantization.scales
    ):
        return None
    _require_integer_only_model(rewriter)
    zero = emit_dequantize(
        rewriter,
        rewriter.emit_constant(0, np.int8),
        rewriter.emit_constant(input_quantization.scales, np.float32),
    )
    x = rewriter.emit("add", layer.input, zero)
    return rewriter.emit_copy(layer, x, *get_parameter_operands(layer)).result


@RULES("quantize")
def tabulate_function(layer: QuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, use a lookup table for a function with no exact int8 kernel."""
    unary_layer = get_defining_layer(layer.input, Layer)
    if not isinstance(unary_layer, UnaryLayer | ClipLayer) or get_dtype(layer.result) != "int8":
        return None
    input_quantization, result_quantization = (
        _get_source_quantization(unary_layer.input),
        get_per_tensor_quantization(layer),
    )
    if (
        input_quantization is None
        or result_quantization is None
        or not is_integer_only(rewriter.function)
    ):
        return None
    require_match(
        not has_unary_kernel(
            unary_layer,
            result_quantization,
            exact=not has_integer_only_attribute(rewriter.function),
        ),
        f"{unary_layer.kind} has an int8 kernel",
    )
    centered_inputs = np.arange(-128, 128, dtype=np.float32) - np.float32(
        input_quantization.zero_points[0]
    )
    float_outputs = _evaluate_unary_layer(
        unary_layer, centered_inputs * np.float32(input_quantization.scales[0])
    )
    quantized_outputs = (
        np.rint(np.nan_to_num(float_outputs / np.float32(result_quantization.scales[0])))
        + result_quantization.zero_points[0]
    )
    lookup_table = emit_dequantize(
        rewriter,
        rewriter.emit_constant(quantized_outputs.clip(-128, 127), np.int8),
        *get_parameter_operands(layer),
    )
    x = emit_quantize(
        rewriter, unary_layer.input, *_emit_quantization_parameters(rewriter, input_quantization)
    )
    x.op.attributes[TABLE_INDEX_ATTRIBUTE] = UnitAttr()
    indices = Expression(rewriter, x).cast("int32") + 128
    gathered_values = rewriter.emit("gather", lookup_table, indices.value, axis=C)
    y = emit_dynamic_reshape(rewriter, gathered_values, emit_sizes(rewriter, x))
    return rewriter.emit_copy(layer, y, *get_parameter_operands(layer)).result


def _evaluate_unary_layer(layer: UnaryLayer | ClipLayer, inputs: Array) -> Array:
    if isinstance(layer, ClipLayer):
        return inputs.clip(layer.min, layer.max)
    op_type = require_value(layer.DEFINITION.op_type, f"{layer.kind} has no ONNX operator")
    x = ConstantOp.create_from_array(inputs).result
    (outputs,) = evaluate_op(create_op(op_type, [x], [x.type], layer.parameter_values), [inputs])
    return require_value(outputs, f"ONNX Runtime returned no result for {op_type}")


def _emit_rounding(rewriter: LayerRewriter, x: SSAValue, quantization: Quantization) -> SSAValue:
    parameters = _emit_quantization_parameters(rewriter, quantization)
    return emit_dequantize(rewriter, emit_quantize(rewriter, x, *parameters), *parameters)


def _emit_quantization_parameters(
    rewriter: LayerRewriter, quantization: Quantization
) -> list[SSAValue]:
    return [
        rewriter.emit_constant(quantization.scales, np.float32),
        rewriter.emit_constant(quantization.zero_points, np.int8),
    ]


def _get_source_quantization(value: SSAValue) -> Quantization | None:
    layer = get_defining_layer(find_source(value), DequantizeLayer)
    return get_per_tensor_quantization(layer) if layer else None


@RULES("concat")
def requantize_inputs(layer: ConcatLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, requantize the inputs of `layer` to its result's quantization."""
    result_quantization = get_user_quantization(layer)
    if result_quantization is None or all(
        _get_source_quantization(x) == result_quantization for x in layer.inputs
    ):
        return None
    _require_integer_only_model(rewriter)
    inputs = [
        x
        if _get_source_quantization(x) == result_quantization
        else _emit_rounding(rewriter, x, result_quantization)
        for x in layer.inputs
    ]
    return rewriter.emit_copy(layer, *inputs).result


@RULES("avg_pool")
def convert_pool_to_conv(layer: AvgPoolLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, replace `layer` with a depthwise convolution.

    The int8 pool kernel cannot change the scale, and XNNPACK does not support it.
    """
    if not (_get_source_quantization(layer.input) and get_user_quantization(layer)):
        return None
    _require_integer_only_model(rewriter)
    window = layer.window
    channel_count = require_value(
        get_ranked_shape(layer.input)[C], "slot C of the input is dynamic"
    )
    require_match(
        window.auto_pad == "NOTSET"
        and not layer.ceil_mode
        and (layer.count_include_pad or not any(window.pads)),
        "auto_pad, ceil_mode or count_include_pad=0 makes the averaged element count vary",
    )
    weights_shape = make_slot_shape([channel_count, *window.kernel], (N, *layer.spatial_slots))
    weights = emit_dequantize(
        rewriter,
        rewriter.emit_constant(np.ones(weights_shape, np.int8)),
        rewriter.emit_constant(1 / np.prod(window.kernel), np.float32),
    )
    conv_parameters = {
        name: value
        for name, value in layer.parameter_values.items()
        if name in ConvLayer.get_parameters()
    }
    return rewriter.emit("conv", layer.input, weights, groups=channel_count, **conv_parameters)


@RULES("conv", "conv_transpose", "dense")
def quantize_bias(layer: ConvolutionLayer | DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, round a float bias to the scale of the int32 accumulator."""
    bias, weights_dequantize = (
        get_constant(layer.bias),
        get_defining_layer(layer.weights, DequantizeLayer),
    )
    if bias is None or weights_dequantize is None or not get_user_quantization(layer):
        return None
    _require_integer_only_model(rewriter)
    input_quantization, weight_quantization = (
        _get_source_quantization(layer.input),
        get_quantization(weights_dequantize),
    )
    if input_quantization is None or weight_quantization is None:
        return None
    require_match(
        weight_quantization.is_per_tensor or weight_quantization.axis == N,
        f"the weight scales are along slot {weight_quantization.axis}, "
        "not per tensor or per output channel",
    )
    accumulator_scale = np.array(weight_quantization.scales, np.float32) * np.float32(
        input_quantization.scales[0]
    )
    quantized_bias = np.rint(bias.astype(np.float64) / accumulator_scale)
    require_match(
        (abs(quantized_bias) < 2**30).all(),
        "the quantized bias has a magnitude of at least 2**30, "
        "so it could overflow the accumulator",
    )
    bias_and_scale = (
        rewriter.emit_constant(quantized_bias, np.int32),
        rewriter.emit_constant(accumulator_scale),
    )
    operands = layer.input, layer.weights, emit_dequantize(rewriter, *bias_and_scale)
    return rewriter.emit_copy(layer, *operands).result
