"""The ranks at which operators give the same results on the GPU accelerator as on the CPU.

The accelerator accepts some operators that it computes incorrectly. They are emitted at a rank that
avoids the defect, or else at `CPU_ONLY_RANK`, which is rejected, so that they run on the CPU.
Leading unit axes require no copy. Workarounds that need other layers are in `legalization/gpu.py`.
"""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation

from opt_tool.dialects.core.tensors import DType, TypeShape
from opt_tool.targets.litert.graph import Tensor
from opt_tool.transforms.rewriting.expressions import Expression

NATIVE_RANK = 4
"""Below this rank, PAD and CUMSUM misinterpret axis 0, or are rejected."""
MATRIX_RANK = 2
"""Below this rank, an input is read as a batch of scalars by SOFTMAX and FULLY_CONNECTED."""
CPU_ONLY_RANK = 5
CPU_ONLY_ATTRIBUTE = "litert.cpu_only"
"""Marks an elementwise layer that requires float32 precision, which the accelerator may lack."""

MIN_MAX_POOL_RESULT = -10000
"""The accelerator initializes the maximum of each pooling window with this value."""

_MAX_EXACT_INTEGER = 2**24

_REPEATED_INPUT_ABORTING_OPCODES = frozenset(
    (
        "BATCH_MATMUL",
        "FULLY_CONNECTED",
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "TRANSPOSE_CONV",
        "SELECT_V2",
    )
)
"""The operators on which the accelerator aborts if two inputs are the same computed tensor."""
_REPEATED_INPUT_REJECTED_OPCODES = frozenset(
    (
        *("SUB", "MINIMUM", "MAXIMUM", "POW", "FLOOR_MOD", "ATAN2", "BITWISE_XOR", "LOGICAL_AND"),
        *("LOGICAL_OR", "EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    )
)
"""The operators that the accelerator rejects if two inputs are the same computed tensor.

It accepts a repeated input of ADD, MUL, DIV and CONCATENATION.
"""


def needs_distinct_inputs(opcode: str, *, is_gpu_profile: bool) -> bool:
    """Return whether a repeated input of an operator with `opcode` must be replaced with a copy."""
    return opcode in _REPEATED_INPUT_ABORTING_OPCODES or (
        is_gpu_profile and opcode in _REPEATED_INPUT_REJECTED_OPCODES
    )


def mark_cpu_only(expression: Expression) -> Expression:
    assert isinstance(expression.value.owner, Operation)
    expression.value.owner.attributes[CPU_ONLY_ATTRIBUTE] = UnitAttr()
    return expression


def extend_rank(shape: TypeShape, rank: int) -> TypeShape:
    """Prepend unit axes to `shape` until it has at least `rank` axes."""
    return (1,) * (rank - len(shape)) + shape


def get_pad_rank(
    x: Tensor, pads_by_axis: Sequence[Sequence[int]], fill_value: Tensor | None
) -> int:
    """Return the minimum rank for padding `x` by `pads_by_axis` with `fill_value`.

    The accelerator supports only float or quantized types and a finite `fill_value`. If only the
    end of the last axis is padded, it merges the PAD into a following ADD and drops `fill_value`.
    """
    if fill_value is not None and not np.ravel(pads_by_axis)[:-1].any():
        return CPU_ONLY_RANK
    is_float_or_quantized = x.dtype.kind == "f" or x.quantization is not None
    is_finite = fill_value is None or fill_value.data is None or np.isfinite(fill_value.data).all()
    return NATIVE_RANK if is_float_or_quantized and is_finite else CPU_ONLY_RANK


def is_cpu_only_cast(input_dtype: DType, result_dtype: DType) -> bool:
    """Return whether a cast to `result_dtype` can wrap around, which the GPU's CAST does not."""
    is_integer = input_dtype.kind in "iu" and result_dtype.kind in "iu"
    return is_integer and result_dtype.itemsize < 4 and not np.can_cast(input_dtype, result_dtype)


def is_cpu_only_elementwise(opcode: str, operands: list[Tensor]) -> bool:
    if opcode == "POW":  # the accelerator returns NaN for (-2) ** 3 and 0 ** 0
        exponent = operands[1].data
        return exponent is None or bool((exponent == np.floor(exponent)).any())
    first_operand = operands[0]
    if (
        first_operand.dtype == "int32"
        and first_operand.data is not None
        and first_operand.data.size > 1
    ):  # the accelerator misaligns a constant int32 tensor in the first input
        return True
    return any(  # the accelerator converts an int32 scalar to float32
        tensor.dtype == "int32"
        and tensor.data is not None
        and tensor.data.size == 1
        and abs(tensor.data.item()) > _MAX_EXACT_INTEGER
        for tensor in operands
    )


def are_weights_computed(stored_weights: Tensor | None, is_int8_kernel: bool) -> bool:
    """Return whether the accelerator treats weights as computed at run time.

    `stored_weights` is the constant that stores the weights in the file, or None.
    """
    return stored_weights is None or (
        stored_weights.quantization is not None and not is_int8_kernel
    )


def needs_equal_ranks(operands: list[Tensor]) -> bool:
    """Return whether the accelerator rejects a binary operator on `operands` of unequal ranks."""
    computed_ranks = [len(tensor.shape) for tensor in operands if tensor.data is None]
    return len(operands) == 2 and (
        not computed_ranks or (len(computed_ranks) == 2 and 0 in computed_ranks)
    )


def needs_result_rank(opcode: str, input_index: int, operand: Tensor) -> bool:
    """Return whether `operand` is misaligned if its rank is below the rank of the result."""
    is_condition = opcode == "SELECT_V2" and input_index == 0
    is_integer_constant = operand.data is not None and operand.dtype.kind != "f"
    return bool(operand.shape) and (is_condition or is_integer_constant)
