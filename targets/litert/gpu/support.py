"""The operators that the GPU accelerator of LiteRT 2.5 accepts."""

from opt_tool.targets.litert.graph import Operator, Tensor
from opt_tool.targets.litert.profiles import GPU_PROFILE

_COMPARISON_OPCODES = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_INT32_OPCODES = frozenset(
    (
        *("ABS", "ADD", "ARG_MAX", "ATAN2", "CAST", "CONCATENATION", "COS", "DIV", "FLOOR_DIV"),
        *("DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "FLOOR_MOD", "GATHER", "MAXIMUM", "MINIMUM"),
        *("MUL", "NEG", "PACK", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SIGN"),
        *("RESHAPE", "REVERSE_V2", "SELECT_V2", "SIN", "SLICE", "STRIDED_SLICE", "SUB", "SUM"),
        *("TILE", "TOPK_V2", "TRANSPOSE", "BITWISE_XOR", *_COMPARISON_OPCODES),
    )
)
"""The operators that also accept int32 tensors."""
_SUPPORTED_OPCODES = _INT32_OPCODES | {
    *("AVERAGE_POOL_2D", "BATCH_MATMUL", "CEIL", "CONV_2D", "CUMSUM", "DEPTHWISE_CONV_2D", "ELU"),
    *("DEPTH_TO_SPACE", "DEQUANTIZE", "EXP", "FLOOR", "FULLY_CONNECTED", "GELU", "HARD_SWISH"),
    *("LEAKY_RELU", "LOG", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "LOGISTIC", "MAX_POOL_2D"),
    *("MEAN", "MIRROR_PAD", "POW", "PRELU", "QUANTIZE", "REDUCE_ALL", "REDUCE_ANY", "RELU"),
    *("RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("ROUND", "RSQRT", "SOFTMAX", "SPACE_TO_DEPTH", "SPLIT", "SQRT", "SQUARE", "TANH"),
    *("SQUARED_DIFFERENCE", "TRANSPOSE_CONV"),
}
_REDUCTION_OPCODES = ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
_CONSTANT_PARAMETER_OPCODES = frozenset(
    (
        *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "RESIZE_BILINEAR", "TILE"),
        *("RESIZE_NEAREST_NEIGHBOR", "PAD", "PADV2", *_REDUCTION_OPCODES),
    )
)
"""The operators whose inputs after the first must be constants."""
_CONSTANT_INPUT_OPCODES = frozenset(
    (
        *("ADD", "SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "POW", "FLOOR_MOD", "ATAN2"),
        *("LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR", "CONCATENATION", "SELECT_V2", "GATHER"),
        *("PAD", "PADV2", "DEQUANTIZE", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE"),
        *_COMPARISON_OPCODES,
        *_REDUCTION_OPCODES,
    )
)
"""The operators whose data input may be a constant."""


def get_rejection_reason(operator: Operator, inputs: list[Tensor]) -> str | None:
    """Return why the accelerator rejects `operator`, or None.

    In `inputs`, float16 constants replace the results of their DEQUANTIZE operators.
    """
    opcode = operator.opcode
    if opcode not in _SUPPORTED_OPCODES:
        return "the accelerator does not implement this opcode"
    for tensor in (*inputs, *operator.outputs):
        if (rank := len(tensor.shape)) > GPU_PROFILE.max_rank:
            return f"a tensor has rank {rank}, and the limit is {GPU_PROFILE.max_rank}"
        if not _is_supported_dtype(tensor, opcode):
            return f"the element type {tensor.dtype.name} is not supported"
    is_computed = [tensor.data is None for tensor in inputs]
    data_input_index = 2 if opcode == "TRANSPOSE_CONV" else 0
    if opcode not in _CONSTANT_INPUT_OPCODES and not is_computed[data_input_index]:
        return f"input {data_input_index} is a constant"
    if opcode == "GATHER" and not any(is_computed):
        return "both inputs are constants"
    if opcode in _CONSTANT_PARAMETER_OPCODES and any(is_computed[1:]):
        return "an input after the first is computed at run time"
    return _check_operand_shapes(operator, inputs)


def _is_supported_dtype(tensor: Tensor, opcode: str) -> bool:
    if tensor.dtype.name in ("int64", "uint64", "float64"):
        return False
    if tensor.data is None and tensor.dtype == "int32":
        return opcode in _INT32_OPCODES
    return tensor.dtype != "bool" or opcode != "TILE"


def _check_operand_shapes(operator: Operator, inputs: list[Tensor]) -> str | None:
    result_shape = operator.outputs[0].shape
    match operator.opcode, inputs:
        case "BATCH_MATMUL", [lhs, rhs]:
            is_constant_matrix = rhs.data is not None and len(rhs.shape) == 2
            if (
                not is_constant_matrix
                and _get_stored_shape(lhs)[:-2] != _get_stored_shape(rhs)[:-2]
            ):
                return f"it broadcasts a batch axis of the input shapes {lhs.shape} and {rhs.shape}"
        case "STRIDED_SLICE", [*_, strides] if strides.data is not None and strides.data.min() < 0:
            return "it has a negative stride"
        case "GATHER", [_, indices] if indices.dtype != "int32" or len(indices.shape) != 1:
            return "its indices are not an int32 vector"
        case "SELECT_V2", [_, *branch_tensors]:
            if any(tensor.shape not in ((), (1,), result_shape) for tensor in branch_tensors):
                return f"it broadcasts a non-scalar value input to the shape {result_shape}"
    return None


def _get_stored_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of `tensor` in the file, in which each dynamic dimension is 1."""
    return tuple(1 if size is None else size for size in tensor.shape)
