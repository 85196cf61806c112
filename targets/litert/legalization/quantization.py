"""Quantization as LiteRT represents it: a scale and a zero point are properties of a tensor."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    DequantizeLayer,
    DynamicQuantizeLayer,
    QuantizeLayer,
)
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer
from opt_tool.dialects.barracuda.slots import C, N, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import (
    ConvolutionLayer,
    ResizeLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.dialects.signature import get_terminator
from opt_tool.targets.litert.legalization import integer_kernels, quantized_weights
from opt_tool.targets.litert.legalization.qdq import (
    emit_dequantize,
    emit_quantize,
    get_per_tensor_quantization,
)
from opt_tool.targets.litert.quantization import (
    TABLE_INDEX_ATTRIBUTE,
    QuantizationLayer,
    get_parameter_operands,
    get_quantization,
    get_zero_point,
)
from opt_tool.targets.litert.weight_kernels import reads_quantized_weights
from opt_tool.transforms.analysis.quantization import (
    is_integer_only,
)
from opt_tool.transforms.decomposition import integer_matmul
from opt_tool.transforms.decomposition.registry import guard_rule, select_decompositions
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match, require_value

_HOISTING_RULES, _SINKING_RULES, _SIGNEDNESS_RULES, _RESCALING_RULES = (
    Rules("barracuda") for _ in range(4)
)

_VIEW_KINDS = ("reshape", "transpose", "slice")
_SELECTING_KINDS = (
    *_VIEW_KINDS,
    *("gather", "concat", "pad", "tile", "expand"),
    *("max_pool", "resize", "depth_to_space", "space_to_depth"),
)
"""The layers whose result can consist of elements of their input, regardless of the scale."""


def legalize_quantization(module: ModuleOp) -> None:
    LayerRewriter.rewrite_module(module, integer_matmul.RULES)
    layer_classes = (QuantizeLayer, DequantizeLayer, DynamicQuantizeLayer)
    if not any(isinstance(op, layer_classes) for op in module.walk()):
        return
    for rule_sets in (
        [_HOISTING_RULES],
        [_SINKING_RULES],
        [_SIGNEDNESS_RULES, quantized_weights.CONSTANT_RULES],
        [integer_kernels.RULES],
        [quantized_weights.KERNEL_RULES],
        [quantized_weights.ROUNDING_RULES],
        [_RESCALING_RULES, _ARITHMETIC_RULES, integer_matmul.DYNAMIC_QUANTIZE_RULES],
    ):
        LayerRewriter.rewrite_module(module, *rule_sets)


def _get_scales(layer: QuantizationLayer) -> tuple[float, ...]:
    quantization = get_quantization(layer)
    return quantization.scales if quantization else ()


def _has_single_quantization(value: SSAValue, layer: QuantizationLayer) -> bool:
    """Return whether `value` is 8-bit and only returned or dequantized.

    Each `dequantize` must have the parameters of `layer`.
    """
    quantization = get_per_tensor_quantization(layer)
    if quantization is None or get_dtype(value).name not in ("int8", "uint8"):
        return False
    return all(
        (isinstance(function := user.parent_op(), FuncOp) and user is get_terminator(function))
        or (isinstance(user, DequantizeLayer) and get_quantization(user) == quantization)
        for user in (use.operation for use in value.uses)
    )


def _is_legal_quantize(layer: QuantizeLayer) -> bool:
    if TABLE_INDEX_ATTRIBUTE in layer.attributes:
        return True
    return get_dtype(layer.input) == "float32" and _has_single_quantization(layer.result, layer)


def _is_model_input(value: SSAValue) -> bool:
    return isinstance(value, BlockArgument) and isinstance(value.block.parent_op(), FuncOp)


def _is_legal_dequantize(layer: DequantizeLayer) -> bool:
    x, quantization = layer.input, get_quantization(layer)
    users = [use.operation for use in layer.result.uses]
    if get_dtype(layer.result) != "float32":
        return False
    if all(reads_quantized_weights(user) and _is_weights_use(user, layer) for user in users):
        return True
    if quantization is None:
        return False
    if get_constant(x) is None:
        is_quantized = _is_model_input(x) or get_defining_layer(x, QuantizeLayer) is not None
        return is_quantized and _has_single_quantization(x, layer)
    is_symmetric = not any(quantization.zero_points)
    if get_dtype(x) == "int32":
        is_bias = all(isinstance(user, ConvolutionLayer | DenseLayer) for user in users)
        return is_symmetric and is_bias and set(get_non_unit_slots(get_ranked_shape(x))) <= {C}
    supports_per_channel = is_symmetric and all(
        isinstance(user, MatMulLayer)
        or reads_quantized_weights(user)
        or (isinstance(user, ConvolutionLayer | DenseLayer) and quantization.axis == N)
        for user in users
    )
    return get_dtype(x).name in ("int8", "int4") and (
        supports_per_channel or quantization.is_per_tensor
    )


def _is_weights_use(user: Operation, layer: DequantizeLayer) -> bool:
    weights_index = 0 if isinstance(user, GatherLayer) else 1
    return [i for i, operand in enumerate(user.operands) if operand is layer.result] == [
        weights_index
    ]


_RESCALING_RULES("dequantize")(
    guard_rule(
        quantized_weights.rescale_weights_at_run_time, lambda layer: not _is_legal_dequantize(layer)
    )
)
_ARITHMETIC_RULES = select_decompositions(
    {
        "quantize": lambda layer: not _is_legal_quantize(layer),
        "dequantize": lambda layer: not _is_legal_dequantize(layer),
    }
)


def _emit_layer_on_dequantized_input(
    rewriter: LayerRewriter, layer: Layer, parameter_layer: QuantizationLayer
) -> SSAValue:
    """Emit `layer` on its input, dequantized with the parameters of `parameter_layer`."""
    quantization = get_per_tensor_quantization(parameter_layer)
    parameters = get_parameter_operands(parameter_layer)
    has_scalar_parameters = not any(get_non_unit_slots(get_ranked_shape(x)) for x in parameters)
    require_match(
        quantization or (has_scalar_parameters and layer.kind in _VIEW_KINDS),
        f"the scale of the `{parameter_layer.kind}` is not a positive, constant scalar",
    )
    require_match(
        getattr(layer, "activation", "none") == "none"
        and (not isinstance(layer, ResizeLayer) or layer.mode == "nearest")
        and getattr(layer, "coordinates", "") != "tf_crop_and_resize",
        f"{layer.kind} does not only copy input elements",
    )
    data_operand_count = len(layer.operands) if isinstance(layer, ConcatLayer) else 1
    operands = [
        emit_dequantize(rewriter, x, *parameters) for x in layer.operands[:data_operand_count]
    ]
    if isinstance(layer, PadLayer):
        assert quantization is not None
        _, *fill_operands = layer.tensor_operands
        fill_array = (
            require_value(get_constant(fill_operands[0]), "the fill value is not constant")
            if fill_operands
            else 0
        )
        fill_value = (np.float32(fill_array) - quantization.zero_points[0]) * quantization.scales[0]
        require_match(
            not layer.get_dynamic_operand_count() or fill_operands or not fill_value,
            "the pads are dynamic, and the default fill value dequantizes to a non-zero value",
        )
        operands += (
            [rewriter.emit_constant(fill_value, np.float32)] if fill_operands or fill_value else []
        )
        data_operand_count += len(fill_operands)
    result_types = [make_tensor_type("float32", get_ranked_shape(layer.result))]
    return rewriter.emit(
        layer.kind,
        *operands,
        *layer.operands[data_operand_count:],
        types=result_types,
        **layer.parameter_values,
    )


@_HOISTING_RULES("dequantize")
def hoist_dequantize(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Hoist a per-tensor `dequantize` above a data movement layer, so that it can run in int8."""
    producer = get_defining_layer(layer.input, Layer)
    if producer is None or producer.kind not in _SELECTING_KINDS or layer.block_size:
        return None
    require_match(
        get_dtype(layer.result) == "float32" and get_dtype(layer.input).itemsize == 1,
        f"the layer converts {get_dtype(layer.input)} to {get_dtype(layer.result)}, "
        "not 8-bit integers to float32",
    )
    return _emit_layer_on_dequantized_input(rewriter, producer, layer)


@_SINKING_RULES(*_SELECTING_KINDS)
def sink_quantize(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Sink the `quantize` that produces `layer.input` below `layer`, and dequantize that input."""
    producer = get_defining_layer(layer.input, QuantizeLayer)
    if producer is None or get_dtype(layer.result).name not in ("int8", "uint8"):
        return None
    require_match(
        get_per_tensor_quantization(producer),
        "the scale of the `quantize` is not a constant scalar",
    )
    y = _emit_layer_on_dequantized_input(rewriter, layer, producer)
    return rewriter.emit("quantize", y, *get_parameter_operands(producer), types=layer.result_types)


def _emit_signed_constant(array: Array | None, rewriter: LayerRewriter) -> SSAValue:
    """Emit `array - 128` as an int8 constant."""
    assert array is not None
    return rewriter.emit_constant((array.astype(np.uint8) ^ 0x80).view(np.int8))


@_SIGNEDNESS_RULES("dequantize")
def convert_input_to_int8(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """In an integer-only model, requantize a uint8 input to int8 with the same scale."""
    if get_dtype(layer.input) != "uint8" or not _is_model_input(layer.input):
        return None
    users = [use.operation for use in layer.result.uses]
    require_match(
        is_integer_only(rewriter.function) and _is_legal_dequantize(layer),
        "the model is not integer-only, or the `dequantize` is illegal",
    )
    require_match(
        not all(
            isinstance(user, QuantizeLayer) and _get_scales(user) == _get_scales(layer)
            for user in users
        ),
        "the input is already requantized to int8",
    )
    x = rewriter.emit_copy(layer, *layer.operands).result
    return _emit_signed_rounding(rewriter, x, layer)


def _emit_signed_rounding(
    rewriter: LayerRewriter, x: SSAValue, uint8_layer: QuantizationLayer
) -> SSAValue:
    """Quantize `x` to int8 and dequantize it, with the representable values of `uint8_layer`."""
    parameters = uint8_layer.scale, _emit_signed_constant(get_zero_point(uint8_layer), rewriter)
    return emit_dequantize(rewriter, emit_quantize(rewriter, x, *parameters), *parameters)


@_SIGNEDNESS_RULES("quantize")
def convert_activations_to_int8(layer: QuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert a uint8 result to int8 by subtracting 128. A model output keeps its type."""
    if get_dtype(layer.result) != "uint8" or not _is_legal_quantize(layer):
        return None
    users = [use.operation for use in layer.result.uses]
    dequantize_users = [user for user in users if isinstance(user, DequantizeLayer)]
    if len(dequantize_users) < len(users):
        producer = get_defining_layer(layer.input, DequantizeLayer)
        is_signed_copy = (
            producer is not None
            and get_dtype(producer.input) == "int8"
            and _get_scales(producer) == _get_scales(layer)
        )
        require_match(
            is_integer_only(rewriter.function) and not is_signed_copy,
            "the model is not integer-only, or the input is already rounded to int8",
        )
        x = _emit_signed_rounding(rewriter, layer.input, layer)
        for user in dequantize_users:
            rewriter.replace_uses(user.result, x)
        return rewriter.emit_copy(layer, x, *get_parameter_operands(layer)).result
    zero_point = _emit_signed_constant(get_zero_point(layer), rewriter)
    for user in dequantize_users:
        user.set_operands([user.input, user.scale, zero_point])
    return emit_quantize(rewriter, layer.input, layer.scale, zero_point)
