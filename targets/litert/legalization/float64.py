"""Converting float64 computations to float32 if their result is cast and the error is bounded.

LiteRT has no float64 arithmetic. A model may depend on float64 to avoid cancellation or overflow,
so only operations whose float32 error is bounded are converted. Legality checks reject the rest.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import ScaleBiasLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.dialects.core.traits import DataMovement, has_trait
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.transforms.analysis.rounding_sensitivity import is_value_rounding_sensitive
from opt_tool.transforms.decomposition import select_decompositions
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match

RULES = select_decompositions({"activation": lambda layer: get_dtype(layer.result) == "float64"})

_MAX_LAYER_COUNT = 16
"""The maximum number of layers in one conversion, which bounds the accumulated rounding error."""
_MAX_TOTAL_SCALE = 2.0**24
"""The maximum total factor by which constants may scale an intermediate value."""
_MAX_SAMPLE_COUNT = 1 << 20
_SAMPLE_TOLERANCE = 2.0**-21

_SELECTION_KINDS = (
    "neg",
    "abs",
    "relu",
    "min",
    "max",
    "where",
    "concat",
    "reduce_max",
    "reduce_min",
)
_UNARY_FUNCTION_KINDS = ("exp", "log", "sqrt", "tanh", "sigmoid", "reciprocal")
_ARITHMETIC_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_PREDICATE_KINDS = ("is_inf", "is_nan", "equal", "less", "less_equal", "greater", "greater_equal")


class _Accuracy(IntEnum):
    EXACT = 0
    ROUNDED = 1
    """The relative error is a few ULPs."""
    NON_COMPOSABLE = 2
    """The value may overflow or has only an absolute error bound, so arithmetic cannot use it."""


class _ResultSamples(NamedTuple):
    """The float64 and float32 results for all 256 values of an 8-bit input, along axis 0."""

    float64_results: Array
    float32_results: Array


class _NarrowedValue(NamedTuple):
    expression: Expression
    accuracy: _Accuracy
    samples: _ResultSamples | None = None


class _Float32Converter:
    """Emits the float32 computation of one value, or raises `NotApplicable`."""

    def __init__(self, rewriter: LayerRewriter):
        self.rewriter, self.layer_count, self.total_scale = rewriter, 0, 1.0

    def narrow_value(self, value: SSAValue) -> _NarrowedValue:
        x, layer = Expression(self.rewriter, value), value.owner
        if x.dtype != "float64":
            return _NarrowedValue(x, _Accuracy.EXACT)
        if (array := get_constant(value)) is not None:
            return self._narrow_constant(array)
        self.layer_count += 1
        if not isinstance(layer, Layer) or self.layer_count > _MAX_LAYER_COUNT:
            raise NotApplicable(
                f"the value depends on a float64 input or on more than {_MAX_LAYER_COUNT} layers"
            )
        if layer.kind == "cast":
            return self._narrow_cast(layer.input)
        operands = [self.narrow_value(operand) for operand in layer.operands]
        accuracy = max(operand.accuracy for operand in operands)
        result = self.emit_copy(layer, operands, "float32")
        if has_trait(layer, DataMovement) or layer.kind in _SELECTION_KINDS:
            samples = operands[0].samples
            has_scalar_samples = samples is not None and samples.float64_results.size == 256
            is_view = layer.kind in ("transpose", "reshape", "slice")
            return _NarrowedValue(
                result, accuracy, samples if has_scalar_samples and is_view else None
            )
        if layer.kind in _UNARY_FUNCTION_KINDS and accuracy == _Accuracy.EXACT:
            return _NarrowedValue(
                result, _Accuracy.ROUNDED if layer.kind == "sqrt" else _Accuracy.NON_COMPOSABLE
            )
        require_match(
            layer.kind in _ARITHMETIC_UFUNCS,
            f"{layer.kind} has no bounded float32 error for these operands",
        )
        return self._narrow_arithmetic(layer, operands, result)

    def emit_copy(self, layer: Layer, operands: list[_NarrowedValue], dtype: str) -> Expression:
        types = [make_tensor_type(dtype, get_ranked_shape(layer.result))]
        first_operand, *remaining_operands = (operand.expression for operand in operands)
        return first_operand.emit_op(
            layer.kind, *remaining_operands, types=types, **layer.parameter_values
        )

    def _narrow_constant(self, array: Array) -> _NarrowedValue:
        with np.errstate(all="ignore"):
            float32_array = array.astype(np.float32)
        require_match(
            np.allclose(float32_array, array, rtol=2.0**-23, atol=0, equal_nan=True),
            "a constant is outside the range of float32",
        )
        x = Expression(self.rewriter, self.rewriter.emit_constant(float32_array))
        return _NarrowedValue(
            x, _Accuracy.EXACT if (float32_array == array).all() else _Accuracy.ROUNDED
        )

    def _narrow_cast(self, cast_input: SSAValue) -> _NarrowedValue:
        x = Expression(self.rewriter, cast_input)
        samples = None
        if x.dtype.name in ("int8", "uint8"):
            input_values = np.arange(256).astype(x.dtype).reshape(-1, *[1] * len(x.shape))
            samples = _ResultSamples(
                input_values.astype(np.float64), input_values.astype(np.float32)
            )
        accuracy = _Accuracy.EXACT if np.can_cast(x.dtype, np.float32) else _Accuracy.ROUNDED
        return _NarrowedValue(x.cast("float32"), accuracy, samples)

    def _narrow_arithmetic(
        self, layer: Layer, operands: list[_NarrowedValue], result: Expression
    ) -> _NarrowedValue:
        constants = [get_constant(operand) for operand in layer.operands]
        accuracy, is_add_or_sub = (
            max(operand.accuracy for operand in operands),
            layer.kind in ("add", "sub"),
        )
        if constants[0] is None and constants[1] is None:
            require_match(
                accuracy <= (_Accuracy.EXACT if is_add_or_sub else _Accuracy.ROUNDED),
                f"{layer.kind} would amplify the error of its operands",
            )
            return _NarrowedValue(result, _Accuracy.NON_COMPOSABLE)
        constant_index = int(constants[1] is not None)
        constant, variable_operand = (
            np.asarray(constants[constant_index]),
            operands[1 - constant_index],
        )
        samples = _evaluate_samples(layer.kind, variable_operand.samples, constant, constant_index)
        if accuracy < _Accuracy.NON_COMPOSABLE and not is_add_or_sub:
            exponents = np.log2(np.abs(constant[constant != 0]))
            self.total_scale *= 2 ** np.abs(exponents).max(initial=0)
            is_bounded = self.total_scale <= _MAX_TOTAL_SCALE and (
                layer.kind == "mul" or constant_index == 1
            )
            return _NarrowedValue(
                result, _Accuracy.ROUNDED if is_bounded else _Accuracy.NON_COMPOSABLE, samples
            )
        if accuracy == _Accuracy.EXACT:
            return _NarrowedValue(result, _Accuracy.ROUNDED, samples)
        if is_add_or_sub and variable_operand.accuracy == _Accuracy.EXACT:
            # A sum with cancellation is exact, so the rounding error of the constant dominates.
            residual = np.nan_to_num(constant - constant.astype(np.float32))
            is_subtracted = layer.kind == "sub" and constant_index == 1
            return _NarrowedValue(
                result + (-residual if is_subtracted else residual), _Accuracy.ROUNDED
            )
        require_match(
            samples is not None and _is_error_negligible(samples),
            f"{layer.kind} would amplify the error of its operands",
        )
        return _NarrowedValue(result, _Accuracy.NON_COMPOSABLE, samples)


def _evaluate_samples(
    layer_kind: str, samples: _ResultSamples | None, constant: Array, constant_index: int
) -> _ResultSamples | None:
    if samples is None or np.broadcast(samples.float64_results, constant).size > _MAX_SAMPLE_COUNT:
        return None
    operand_order_step = 1 if constant_index else -1
    with np.errstate(all="ignore"):
        return _ResultSamples(
            *(
                _ARITHMETIC_UFUNCS[layer_kind](*(x, constant.astype(x.dtype))[::operand_order_step])
                for x in samples
            )
        )


def _is_error_negligible(samples: _ResultSamples) -> bool:
    """Return whether each error in `samples` is within `_SAMPLE_TOLERANCE`.

    The tolerance is relative to the largest magnitude of each result element over all samples.
    """
    errors, magnitudes = (
        np.abs(samples.float32_results - samples.float64_results),
        np.abs(samples.float64_results).max(axis=0),
    )
    return bool(np.isfinite(magnitudes).all() and (errors <= magnitudes * _SAMPLE_TOLERANCE).all())


@RULES("scale_bias")
def add_bias_before_scaling(layer: ScaleBiasLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite as (x + bias / scale) * scale. Requires float64 and constant parameters."""
    scale, bias = get_constant(layer.scale), get_constant(layer.bias)
    if get_dtype(layer.result) != "float64" or scale is None or bias is None:
        return None
    with np.errstate(all="ignore"):
        offset = bias / scale
    require_match(
        np.isfinite(offset).all() and np.isfinite(scale).all(),
        "`scale` or `bias / scale` is not finite",
    )
    return ((Expression(rewriter, layer.input) + offset) * scale).value


@RULES("cast")
def narrow_rounded_value(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Compute the float64 input of a cast in float32. Requires no rounding-sensitive user."""
    if get_dtype(layer.input) != "float64" or get_constant(layer.input) is not None:
        return None
    narrowed_input, dtype = (
        _Float32Converter(rewriter).narrow_value(layer.input),
        get_dtype(layer.result),
    )
    if narrowed_input.accuracy != _Accuracy.EXACT:
        require_match(
            dtype.name in ("float32", "float16"),
            f"the result type {dtype} is not float32 or float16",
        )
        samples = narrowed_input.samples
        require_match(
            (samples is not None and (samples.float64_results == samples.float32_results).all())
            or not is_value_rounding_sensitive(layer.result, rewriter),
            "the result is rounding-sensitive",
        )
    return narrowed_input.expression.cast(dtype).value


@RULES(*_PREDICATE_KINDS)
def narrow_predicate(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Evaluate a predicate in float32. Requires operands that float32 represents exactly."""
    if get_dtype(layer.input) != "float64":
        return None
    converter = _Float32Converter(rewriter)
    operands = [converter.narrow_value(operand) for operand in layer.operands]
    require_match(
        all(operand.accuracy == _Accuracy.EXACT for operand in operands),
        f"an operand of {layer.kind} is not exact in float32",
    )
    return converter.emit_copy(layer, operands, "bool").value
