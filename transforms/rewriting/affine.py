"""Matching and composition of ops that compute `x * scale + shift` with constant operands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, Array, DType, get_tensor_spec
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.matchers import require_match

AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
_MAX_SHIFT = 1e4
"""The maximum shift magnitude.

A larger addend implements rounding or an additive mask, so it must not be reassociated.
"""


@contextmanager
def require_no_overflow(reason: str) -> Iterator[None]:
    """Fail the current rule if NumPy arithmetic in the block overflows or produces a NaN."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            yield
    except FloatingPointError:
        raise NotApplicable(reason) from None


class Affine(NamedTuple):
    """The function `x * scale + shift`.

    `scale` and `shift` are float64 arrays of the same shape, with the rank of `x`.
    """

    x: SSAValue
    scale: Array
    shift: Array

    def compose_affine(self, inner_affine: Affine) -> Affine:
        with require_no_overflow("the composed scale or shift overflows"):
            return Affine(
                inner_affine.x,
                inner_affine.scale * self.scale,
                inner_affine.shift * self.scale + self.shift,
            )

    def is_numerically_stable(self, dtype: DType) -> bool:
        """Whether over half of the significant digits remain if `x * scale` and `shift` cancel.

        `(x - mean) / stddev` has no cancellation error, but its distributed form `x * scale +
        shift` does.
        """
        gain = min(1.0, float(np.abs(self.scale).max()) or 1.0)
        return bool(np.abs(self.shift).max() <= gain * get_max_stable_shift(dtype))


def get_max_stable_shift(dtype: DType) -> float:
    return float(float(np.finfo(dtype).eps) ** -0.5 / 4)


def match_affine(op: Operation | None, facts: ShapeAnalysis) -> Affine | None:
    """Match `op` as an affine function of its only non-constant operand, or return None.

    Requires a float operand, and finite constants that do not broadcast the operand.
    """
    if not isinstance(op, OnnxOp) or op.op_type not in AFFINE_OPS:
        return None
    operand_arrays = [get_constant(operand) for operand in op.operands]
    variable_operands = [
        value for value, array in zip(op.operands, operand_arrays) if array is None
    ]
    if len(variable_operands) != 1:
        return None
    x = variable_operands[0]
    shape, spec = facts.get_shape(x), get_tensor_spec(x.type)
    if shape is None or spec is None or spec.dtype not in NUMPY_FLOAT_DTYPES:
        return None
    constants = [array for array in operand_arrays if array is not None]
    if op.op_type == "BatchNormalization":
        if (
            operand_arrays[0] is not None
            or op.get_attribute("training_mode")
            or op.get_optional_result(1)
            or op.get_optional_result(2)
        ):
            return None
        constants = [array.reshape(-1, *[1] * (len(shape) - 2)) for array in constants]
    for array in constants:
        is_broadcastable = all(
            constant_dim in (1, input_dim)
            for constant_dim, input_dim in zip(array.shape[::-1], shape[::-1])
        )
        if array.ndim > len(shape) or not is_broadcastable or not array.size:
            return None
    with np.errstate(all="ignore"):
        scale, shift = _compute_scale_and_shift(
            op, operand_arrays[0] is None, [array.astype(float) for array in constants]
        )
    if not (np.isfinite(scale).all() and np.abs(shift).max() <= _MAX_SHIFT):
        return None
    padded_shape = (1,) * (len(shape) - scale.ndim) + scale.shape
    return Affine(x, scale.reshape(padded_shape), shift.reshape(padded_shape))


def _compute_scale_and_shift(
    op: OnnxOp, is_x_lhs: bool, constants: list[Array]
) -> tuple[Array, Array]:
    if op.op_type == "BatchNormalization":
        gain, bias, mean, variance = constants
        scale = gain / np.sqrt(variance + op.get_attribute("epsilon"))
        return scale, bias - mean * scale
    if op.op_type == "Neg":
        return np.array(-1.0), np.array(0.0)
    (constant,) = constants
    ones = np.ones_like(constant)
    match op.op_type:
        case "Add":
            return ones, constant
        case "Sub":
            return (ones, -constant) if is_x_lhs else (-ones, constant)
        case "Mul":
            return constant, ones * 0
    return (1 / constant if is_x_lhs else ones * np.nan), ones * 0


def cast_array_checked(array: Array, dtype: DType) -> Array:
    """Cast `array` to `dtype`.

    Requires no overflow, and a maximum magnitude that is 0 or a normal number in `dtype`.
    """
    if array.dtype == dtype:
        return array
    with require_no_overflow(f"a folded constant overflows {dtype}"):
        converted_array = array.astype(dtype)
    max_magnitude = np.abs(array).max(initial=0)
    require_match(
        max_magnitude == 0 or max_magnitude >= np.finfo(dtype).smallest_normal,
        f"the maximum magnitude {max_magnitude} of a folded constant underflows {dtype}",
    )
    return converted_array
