"""Export decompositions of ops that require a newer opset or have an ONNX Runtime defect."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import divide_dims_exactly, multiply_dims
from opt_tool.dialects.core.tensors import ELEMENT_TYPE_BY_CODE, DType, get_element_type
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.targets.onnx.activations import decompose_activation
from opt_tool.targets.onnx.opsets import (
    DECOMPOSABLE_OP_TYPES,
    OPS_WITHOUT_FLOAT64_KERNEL,
    get_min_opset,
    has_runtime_defect,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import clone_op_with, get_single_user, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


def decompose_ops_for_export(function: FuncOp, opset: int | None) -> None:
    """Decompose the ops that have a runtime defect or require an opset newer than `opset`."""
    rules = Rules("onnx")

    @rules(*_WORKAROUND_BY_OP_TYPE)
    def work_around_runtime_defect(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
        require_match(has_runtime_defect(op), f"ONNX Runtime has no defect for {op.op_type}")
        return _WORKAROUND_BY_OP_TYPE[op.op_type](op, rewriter)

    @rules(*_DECOMPOSITION_BY_OP_TYPE)
    def decompose_newer_op(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
        requires_newer_opset = opset is not None and get_min_opset(op) > opset
        require_match(requires_newer_opset, f"opset={opset} supports {op.op_type}")
        return _DECOMPOSITION_BY_OP_TYPE[op.op_type](op, rewriter)

    OnnxRewriter(function).run([rules])


def _decompose_group_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op` into InstanceNormalization. Requires float32 stash_type, nonempty input."""
    x, scale, bias = op.input, op.get_operand("scale"), op.get_operand("bias")
    emit, group_count = rewriter.emit, op.get_attribute("num_groups")
    input_shape, dtype = rewriter.facts.require_shape(x), rewriter.facts.require_dtype(x)
    stash_type = op.get_attribute("stash_type")
    require_match(stash_type == 1, f"stash_type={stash_type} must be 1 (float32)")
    require_match(0 not in input_shape, "the input X must have no dimension of size 0")
    require_match(group_count > 0, f"num_groups={group_count} must be positive")
    require_match(len(input_shape) > 1, f"the input rank ({len(input_shape)}) must be at least 2")

    def emit_channel_vector(vector: SSAValue) -> SSAValue:
        vector_shape = (-1, *[1] * (len(input_shape) - 2))
        if (array := get_constant(vector)) is not None:
            return rewriter.emit_constant(array.reshape(vector_shape))
        return emit("Reshape", vector, rewriter.emit_ints(*vector_shape))

    identity_scale_and_bias = (
        rewriter.emit_constant(np.full(group_count, fill_value), dtype) for fill_value in (1, 0)
    )
    # Prefer a static size: Reshape cannot infer -1 for an empty batch.
    group_size = divide_dims_exactly(multiply_dims(input_shape[1:]), group_count)
    grouped_input = emit(
        "Reshape",
        x,
        rewriter.emit_ints(0, group_count, group_size if isinstance(group_size, int) else -1),
    )
    normalized_groups = emit(
        "InstanceNormalization",
        grouped_input,
        *identity_scale_and_bias,
        epsilon=op.get_attribute("epsilon"),
    )
    normalized_input = rewriter.try_emit_reshape(normalized_groups, input_shape) or emit(
        "Reshape", normalized_groups, emit("Shape", x)
    )
    return emit(
        "Add", emit("Mul", normalized_input, emit_channel_vector(scale)), emit_channel_vector(bias)
    )


def _restore_conv_transpose_rank(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Append a no-op Reshape to `op`, so that ONNX shape inference infers the result rank."""
    spatial_rank = len(rewriter.facts.require_shape(op.input)) - 2
    target_shape = (0, 0, *op.get_attribute("output_shape")[-spatial_rank:])
    user = get_single_user(op.result)
    if isinstance(user, OnnxOp) and user.op_type == "Reshape":
        user_shape = get_constant(user.get_operand("shape"))
        is_already_reshaped = user_shape is not None and tuple(user_shape.tolist()) == target_shape
        require_match(not is_already_reshaped, f"the result is already reshaped to {target_shape}")
    return rewriter.emit("Reshape", clone_op_with(rewriter, op), rewriter.emit_ints(*target_shape))


def _decompose_prelu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, slope, emit = op.input, op.get_operand("slope"), rewriter.emit
    is_negative = emit("Less", x, rewriter.emit_constant(0, rewriter.facts.require_dtype(x)))
    return emit("Where", is_negative, emit("Mul", x, slope), x)


def _decompose_relu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x = op.input
    return rewriter.emit("Max", x, rewriter.emit_constant(0, rewriter.facts.require_dtype(x)))


def _decompose_space_to_depth(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op` into Reshape and Transpose.

    Requires mode CRD. The shapes are computed at run time unless C, H and W are static.
    """
    x, block_size = op.input, op.get_attribute("blocksize")
    emit, emit_ints = rewriter.emit, rewriter.emit_ints
    chw_dims = (rewriter.facts.get_shape(x) or ())[1:]
    static_dims = [size for size in chw_dims if isinstance(size, int) and size]
    if len(static_dims) == 3:
        channel_count, output_height, output_width = (
            static_dims[0],
            static_dims[1] // block_size,
            static_dims[2] // block_size,
        )
        allowzero = None
        split_shape = emit_ints(
            0, channel_count, output_height, block_size, output_width, block_size
        )
        merged_shape = emit_ints(
            0, channel_count * block_size * block_size, output_height, output_width
        )
    else:
        reduced_shape, allowzero = (
            emit("Div", emit("Shape", x), emit_ints(1, 1, block_size, block_size)),
            1,
        )
        split_shape = emit(
            "Gather",
            emit("Concat", reduced_shape, emit_ints(block_size), axis=0),
            emit_ints(0, 1, 2, 4, 3, 4),
        )
        merged_shape = emit("Mul", reduced_shape, emit_ints(1, block_size * block_size, 1, 1))
    transposed_blocks = emit(
        "Transpose", emit("Reshape", x, split_shape, allowzero=allowzero), perm=[0, 1, 3, 5, 2, 4]
    )
    return emit("Reshape", transposed_blocks, merged_shape, allowzero=allowzero)


def _decompose_rms_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, scale, emit, facts = op.input, op.get_operand("scale"), rewriter.emit, rewriter.facts

    def emit_cast(value: SSAValue, dtype: DType) -> SSAValue:
        has_target_dtype = facts.require_dtype(value) == dtype
        return (
            value if has_target_dtype else emit("Cast", value, to=get_element_type(dtype).onnx_code)
        )

    stash_dtype = ELEMENT_TYPE_BY_CODE[op.get_attribute("stash_type")].dtype
    compute_dtype = max(facts.require_dtype(x), stash_dtype, key=lambda dtype: dtype.itemsize)
    promoted_input, axis = emit_cast(x, compute_dtype), op.get_attribute("axis")
    axes = rewriter.emit_ints(*range(axis, 0 if axis < 0 else len(facts.require_shape(x))))
    mean_square = emit("ReduceMean", emit("Mul", promoted_input, promoted_input), axes)
    rms = emit(
        "Sqrt",
        emit(
            "Add", mean_square, rewriter.emit_constant(op.get_attribute("epsilon"), compute_dtype)
        ),
    )
    return emit(
        "Mul", emit_cast(emit("Div", promoted_input, rms), facts.require_dtype(scale)), scale
    )


def _decompose_swish(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, alpha, emit = op.input, op.get_attribute("alpha"), rewriter.emit
    slope = rewriter.emit_constant(np.float32(alpha), rewriter.facts.require_dtype(x))
    return emit("Mul", x, emit("Sigmoid", x if alpha == 1 else emit("Mul", x, slope)))


_WORKAROUND_BY_OP_TYPE = {
    "ConvTranspose": _restore_conv_transpose_rank,
    "GroupNormalization": _decompose_group_norm,
    "PRelu": _decompose_prelu,
    "Relu": _decompose_relu,
    **dict.fromkeys(OPS_WITHOUT_FLOAT64_KERNEL, decompose_activation),
}
_DECOMPOSITION_BY_OP_TYPE = {
    "SpaceToDepth": _decompose_space_to_depth,
    "RMSNormalization": _decompose_rms_norm,
    "Swish": _decompose_swish,
}
assert _DECOMPOSITION_BY_OP_TYPE.keys() == set(DECOMPOSABLE_OP_TYPES)
