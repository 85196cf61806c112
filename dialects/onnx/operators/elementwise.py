"""Elementwise operators, with broadcasting."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from opt_tool.dialects.core import dims
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Dim, Shape, SymbolicDim, are_dims_known_unequal
from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS
from opt_tool.dialects.core.tensors import (
    ELEMENT_TYPE_BY_CODE,
    MAX_EXACT_FLOAT32_INTEGER,
    Array,
    DType,
    format_shape,
)
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    AxisRule,
    make_axis_labels,
    make_axis_rule,
    normalize_axis,
)
from opt_tool.dialects.onnx.interfaces import (
    DTYPE_RULES,
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.ops import OnnxOp

_UNARY_OR_BROADCASTING_OPS = dict.fromkeys(
    [
        *(definition.op_type for definition in ELEMENTWISE_OPS if definition.op_type),
        "Sum",
        "Mean",
        "Clip",
        "Cast",
    ]
)
_PER_CHANNEL_OPS = ("BatchNormalization", "QuantizeLinear", "DequantizeLinear")
ELEMENTWISE_OP_TYPES = frozenset(
    (*_UNARY_OR_BROADCASTING_OPS, *_PER_CHANNEL_OPS, "Identity", "Dropout", "CastLike")
)


def broadcast_shapes(op: OnnxOp, shapes: Iterable[Shape]) -> Shape:
    def broadcast_shape_pair(lhs_shape: Shape, rhs_shape: Shape) -> Shape:
        if lhs_shape == rhs_shape:
            return lhs_shape
        rank = max(len(lhs_shape), len(rhs_shape))
        result_shape = []
        for lhs_size, rhs_size in zip(
            (1,) * (rank - len(lhs_shape)) + lhs_shape, (1,) * (rank - len(rhs_shape)) + rhs_shape
        ):
            if (
                isinstance(lhs_size, int)
                and isinstance(rhs_size, int)
                and lhs_size != rhs_size
                and 1 not in (lhs_size, rhs_size)
            ):
                raise InputError(
                    f"cannot broadcast {format_shape(lhs_shape)} with {format_shape(rhs_shape)}", op
                )
            result_shape.append(_broadcast_dims(lhs_size, rhs_size))
        return tuple(result_shape)

    return reduce(broadcast_shape_pair, shapes)


def _broadcast_dims(lhs: Dim, rhs: Dim) -> Dim:
    if lhs == rhs or rhs == 1:
        return lhs
    if lhs == 1 or isinstance(rhs, int):
        return rhs
    if isinstance(lhs, int):
        return lhs
    for candidate_dim, other_dim in ((lhs, rhs), (rhs, lhs)):
        atom = other_dim.atoms[0]
        # The result is `candidate_dim` if its coefficient exceeds 1 (so its value is never 1), or
        # if `other_dim` is min(`candidate_dim`, a positive constant).
        is_clamped = (
            other_dim == SymbolicDim(1, (atom,))
            and atom.kind == "min"
            and candidate_dim in atom.arguments
        )
        if candidate_dim.coefficient > 1 or (
            is_clamped
            and any(type(argument) is int and argument > 0 for argument in atom.arguments)
        ):
            return candidate_dim
        if (
            atom.kind == "symbol"
            and other_dim == SymbolicDim(1, (atom,))
            and candidate_dim in atom.arguments
        ):
            return other_dim  # already the result of broadcasting with `candidate_dim`
    return dims.make_symbol("broadcast", *sorted((lhs, rhs), key=lambda size: size.atoms))


@SHAPE_RULES(
    *(op_type for op_type in _UNARY_OR_BROADCASTING_OPS if op_type not in ("Clip", "PRelu"))
)
def _infer_broadcast_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [broadcast_shapes(op, map(facts.require_shape, op.operands))]


@SHAPE_RULES(
    "Clip", "PRelu", "Identity", "Dropout", "CastLike", "QuantizeLinear", "DequantizeLinear"
)
def _infer_unchanged_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    if op.op_type == "PRelu":
        slope_shape = facts.get_shape(op.get_operand("slope")) or ()
        broadcast_shape = broadcast_shapes(op, (shape, slope_shape))
        if len(broadcast_shape) != len(shape) or any(
            map(are_dims_known_unequal, broadcast_shape, shape)
        ):
            raise InputError(
                f"cannot broadcast 'slope' of shape {format_shape(slope_shape)}"
                f" to the input shape {format_shape(shape)}",
                op,
            )
    return [shape] * len(op.results)


@SHAPE_RULES("BatchNormalization")
def _infer_batch_norm_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    check_per_channel_operands(op, facts, shape[1] if len(shape) > 1 else 1, range(1, 5))
    return [
        shape,
        facts.get_shape(op.get_operand("input_mean")),
        facts.get_shape(op.get_operand("input_var")),
    ]


def check_per_channel_operands(
    op: OnnxOp, facts: ShapeContext, channel_count: Dim, operand_indices: Iterable[int]
) -> None:
    """Raise InputError unless the operands at `operand_indices` have shape [channel_count]."""
    for index in operand_indices:
        value = op.get_optional_operand(index)
        shape = None if value is None else facts.get_shape(value)
        if shape is not None and (
            len(shape) != 1 or are_dims_known_unequal(shape[0], channel_count)
        ):
            operand_name = op.schema.inputs[index].name
            raise InputError(
                f"operand '{operand_name}' has shape {format_shape(shape)},"
                f" expected {channel_count} (the channel count)",
                op,
            )


def decode_dtype(op: OnnxOp, type_code: int) -> DType:
    if type_code not in ELEMENT_TYPE_BY_CODE:
        raise InputError(f"type code {type_code} is not an ONNX element type", op)
    return ELEMENT_TYPE_BY_CODE[type_code].dtype


@DTYPE_RULES("Cast")
def _infer_cast_dtype(op: OnnxOp, facts: ShapeContext) -> DType:
    return decode_dtype(op, op.get_attribute("to"))


@DTYPE_RULES("QuantizeLinear")
def _infer_quantize_dtype(op: OnnxOp, facts: ShapeContext) -> DType:
    zero_point = op.zero_point
    return (
        facts.require_dtype(zero_point)
        if zero_point
        else decode_dtype(op, op.get_attribute("output_dtype") or 2)
    )


@DTYPE_RULES("DequantizeLinear")
def _infer_dequantize_dtype(op: OnnxOp, facts: ShapeContext) -> DType:
    type_code = op.get_attribute("output_dtype")
    return decode_dtype(op, type_code) if type_code else facts.require_dtype(op.scale)


# Axis rules


@AXIS_RULES(*_UNARY_OR_BROADCASTING_OPS, "Identity")
def _make_elementwise_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_shape(op.result)))
    return make_axis_rule(op, facts, [labels] * len(op.operands), [labels], labels)


@AXIS_RULES("BatchNormalization")
def _make_batch_norm_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    if (
        op.get_attribute("training_mode")
        or len(labels) < 2
        or op.get_optional_result(1)
        or op.get_optional_result(2)
    ):
        return None
    return make_axis_rule(op, facts, [labels, *[["1"]] * 4], [labels], labels)


def _get_quantization_axis(op: OnnxOp, facts: ShapeContext) -> int | None:
    """Return the axis of a per-axis scale, or None for a per-tensor scale."""
    if all(size == 1 for size in facts.require_shape(op.scale)):
        return None
    return normalize_axis(op, op.get_attribute("axis"), len(facts.require_shape(op.input)))


@AXIS_RULES("DynamicQuantizeLinear")
def _make_dynamic_quantization_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    return make_axis_rule(op, facts, [labels], [labels, [], []], labels)


@AXIS_RULES("QuantizeLinear", "DequantizeLinear")
def _make_quantization_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    if op.get_attribute("block_size") or (
        "precision" in op.properties and op.get_attribute("precision")
    ):
        return None
    labels, axis = (
        make_axis_labels(len(facts.require_shape(op.input))),
        _get_quantization_axis(op, facts),
    )
    scale_labels = [] if axis is None else [labels[axis]]
    return make_axis_rule(
        op, facts, [labels, scale_labels, scale_labels], [labels], labels, unsplittable=scale_labels
    )


# Folding


def _compute_quotient(dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    if not divisor.all():
        raise NotApplicable
    return (dividend - np.fmod(dividend, divisor)) // divisor  # ONNX truncates where NumPy floors


def _compute_power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "f":
        raise NotApplicable
    return np.power(base, exponent.astype(base.dtype))


_NUMPY_FUNCTION_BY_OP_TYPE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _compute_quotient,
    "Equal": np.equal,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _compute_power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x.astype(float))),
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *arrays: reduce(np.add, arrays),
    "Tanh": np.tanh,
    "Where": np.where,
    "Xor": np.logical_xor,
}


def require_numpy_dtypes(*arrays: Array | None) -> None:
    """Raise NotApplicable unless `arrays` have built-in dtypes, on which NumPy matches ONNX."""
    for array in arrays:
        if array is not None and (array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1):
            raise NotApplicable


@FOLD_RULES(*_NUMPY_FUNCTION_BY_OP_TYPE)
def _fold_elementwise_op(op: OnnxOp, facts: ShapeContext, *operand_arrays: Array) -> Any:
    require_numpy_dtypes(*operand_arrays)
    return _NUMPY_FUNCTION_BY_OP_TYPE[op.op_type](*operand_arrays)


@FOLD_RULES("Mod")
def _fold_mod(op: OnnxOp, facts: ShapeContext, dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind not in "iu" or not divisor.all():
        raise NotApplicable
    return np.fmod(dividend, divisor) if op.get_attribute("fmod") else np.mod(dividend, divisor)


@FOLD_RULES("Clip")
def _fold_clip(
    op: OnnxOp,
    facts: ShapeContext,
    x: Array,
    lower_bound: Array | None = None,
    upper_bound: Array | None = None,
) -> Any:
    require_numpy_dtypes(x)
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise NotApplicable  # an omitted bound is the largest finite number
    x = x if lower_bound is None else np.maximum(x, lower_bound.reshape(()))
    return x if upper_bound is None else np.minimum(x, upper_bound.reshape(()))


@FOLD_RULES("Cast")
def _fold_cast(op: OnnxOp, facts: ShapeContext, x: Array) -> Any:
    dtype = facts.require_dtype(op.result)
    require_numpy_dtypes(x, np.empty(0, dtype))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        integer_limits, truncated_input = np.iinfo(dtype), np.trunc(x.astype(float))
        if not np.all(
            (truncated_input >= integer_limits.min) & (truncated_input < integer_limits.max + 1)
        ):
            raise NotApplicable  # the result is undefined in ONNX
    return x.astype(dtype)


@FOLD_RULES("QuantizeLinear")
def _fold_quantize(
    op: OnnxOp, facts: ShapeContext, x: Array, scale: Array, zero_point: Array | None = None
) -> Any:
    dtype = facts.require_dtype(op.result)
    if dtype.kind not in "iu" or {x.dtype.name, scale.dtype.name} != {"float32"}:
        raise NotApplicable
    if _make_quantization_rule(op, facts) is None or np.isnan(x).any():
        raise NotApplicable
    axis = _get_quantization_axis(op, facts)
    parameter_shape = [-1 if index == axis else 1 for index in range(x.ndim)]
    quantized_values = np.rint(x / scale.reshape(parameter_shape)) + (
        0 if zero_point is None else zero_point.reshape(parameter_shape)
    )
    return np.clip(quantized_values, np.iinfo(dtype).min, np.iinfo(dtype).max)


# Arithmetic on symbolic dimensions


def _divide_dims(facts: ShapeContext, dividend: Dim, divisor: Dim) -> Dim | None:
    return (
        dividend // divisor
        if divisor != 0 and facts.is_non_negative(dividend) and facts.is_non_negative(divisor)
        else dims.divide_dims_exactly(dividend, divisor)
    )


def _compute_dim_remainder(facts: ShapeContext, dividend: Dim, divisor: Dim) -> Dim | None:
    return (
        dividend - dividend // divisor * divisor
        if divisor != 0 and facts.is_non_negative(dividend) and facts.is_non_negative(divisor)
        else None
    )


def _are_dims_equal(facts: ShapeContext, lhs: Dim, rhs: Dim) -> bool | None:
    if lhs == rhs or isinstance(lhs - rhs, int):
        return lhs == rhs
    has_opposite_signs = any(
        isinstance(negative_dim, int) and negative_dim < 0 and facts.is_non_negative(other_dim)
        for negative_dim, other_dim in ((lhs, rhs), (rhs, lhs))
    )
    return False if has_opposite_signs else None


def _ignore_context(dim_function: Callable[..., Dim | None]) -> Callable[..., Dim | None]:
    return lambda facts, *operands: dim_function(*operands)


_DIM_FUNCTION_BY_OP_TYPE: dict[str, Callable[..., Dim | None]] = {
    "Add": _ignore_context(operator.add),
    "Sub": _ignore_context(operator.sub),
    "Mul": _ignore_context(operator.mul),
    "Neg": _ignore_context(operator.neg),
    "Min": _ignore_context(lambda *operands: reduce(dims.make_min_dim, operands)),
    "Max": _ignore_context(lambda *operands: reduce(dims.make_max_dim, operands)),
    "Where": _ignore_context(lambda condition, x, y: x if condition else y),
    "Div": _divide_dims,
    "Mod": _compute_dim_remainder,
    "Equal": _are_dims_equal,
}
# A float quotient is a dimension only if the division is exact.
_FLOAT_DIM_FUNCTION_BY_OP_TYPE = _DIM_FUNCTION_BY_OP_TYPE | {
    "Div": _ignore_context(dims.divide_dims_exactly),
    "Mod": lambda *_: None,
}


@SIZE_RULES(*_DIM_FUNCTION_BY_OP_TYPE)
def _fold_elementwise_dims(op: OnnxOp, facts: ShapeContext, *operand_arrays: Array) -> Any:
    dtype = facts.require_dtype(op.operands[-1])
    if not _is_dim_dtype(dtype):
        raise NotApplicable
    dim_function = (
        _FLOAT_DIM_FUNCTION_BY_OP_TYPE if dtype.kind == "f" else _DIM_FUNCTION_BY_OP_TYPE
    )[op.op_type]
    operand_dims = [
        map(_convert_to_dim, operand.flat) for operand in np.broadcast_arrays(*operand_arrays)
    ]
    result_dims = [
        None if None in arguments else dim_function(facts, *arguments)
        for arguments in zip(*operand_dims)
    ]
    return np.array(result_dims, object).reshape(
        np.broadcast_shapes(*(array.shape for array in operand_arrays))
    )


def _is_dim_dtype(dtype: DType) -> bool:
    """Whether `dtype` can represent dimensions. Some exporters compute dimensions as floats."""
    return dtype.name in ("int32", "int64", "float32", "float64")


def _convert_to_dim(element: Any) -> Dim | None:
    """Convert `element` to a dimension; None for a non-integer or inexactly represented float."""
    if isinstance(element, float | np.floating):
        float_value = float(element)
        return (
            int(float_value)
            if float_value.is_integer() and abs(float_value) < MAX_EXACT_FLOAT32_INTEGER
            else None
        )
    return element.item() if isinstance(element, np.generic) else element  # type: ignore[no-any-return]


@SIZE_RULES("Floor", "Ceil")
def _fold_rounding_dims(op: OnnxOp, facts: ShapeContext, x: Array) -> Any:
    return np.array(list(map(_convert_to_dim, x.flat)), object).reshape(x.shape)


@SIZE_RULES("Cast")
def _fold_cast_dims(op: OnnxOp, facts: ShapeContext, x: Array) -> Any:
    dtype = facts.require_dtype(op.result)
    if not _is_dim_dtype(dtype):
        raise NotApplicable
    is_lossless = dtype.name == "int64" or dtype == facts.require_dtype(op.input)

    def cast_dim(element: Dim | None) -> Dim | None:
        if element is None or is_lossless:
            return element
        is_exact = (
            abs(element) < MAX_EXACT_FLOAT32_INTEGER
            if isinstance(element, int)
            else facts.is_non_negative(element)
        )
        return element if is_exact else None

    return np.array([cast_dim(_convert_to_dim(element)) for element in x.flat], object).reshape(
        x.shape
    )
