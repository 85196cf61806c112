"""Upgrades of operators whose semantics changed between opsets."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from xdsl.ir import Block, Region

from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.dialects.core.tensors import (
    get_element_type,
    get_shape,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.onnx.ops import YieldOp
from opt_tool.frontends.onnx.node_builder import NodeBuilder
from opt_tool.frontends.onnx.nodes import check_nesting_depth
from opt_tool.frontends.onnx.scopes import InsertionBlock
from opt_tool.frontends.onnx.upgrades.registry import UpgradeResults, register_upgrade

_FLOAT32_CODE, _FLOAT64_CODE = (
    get_element_type(np.dtype(name)).onnx_code for name in ("float32", "float64")
)


@register_upgrade("Softmax", "LogSoftmax", "Hardmax", before_opset=13)
def upgrade_flattening_softmax(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    axis, shape = node.pop_attribute("axis", "int", 1), get_shape(data)
    if shape is not None:
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"axis {axis} is out of range for rank {len(shape)}")
        axis %= len(shape)
        non_unit_axes = [index for index in range(axis, len(shape)) if shape[index] != 1]
        if len(non_unit_axes) <= 1:
            return node.replace_with_op(
                node.op_type, data, axis=non_unit_axes[0] if non_unit_axes else axis
            )
    elif axis == -1:
        return None
    flat_result = node.emit(node.op_type, node.emit("Flatten", data, axis=axis), axis=1)
    is_static = shape is not None and None not in shape
    target_shape = node.emit_constant(shape) if is_static else node.emit("Shape", data)
    return node.replace_with_op(
        "Reshape",
        flat_result,
        target_shape,
        allowzero=None if is_static and all(shape or ()) else 1,
    )


@register_upgrade("BatchNormalization", before_opset=14)
def upgrade_batch_normalization(node: NodeBuilder) -> UpgradeResults:
    """Convert extra outputs to `training_mode`, and expand `spatial=0` to elementwise ops."""
    is_spatial, is_training = node.pop_attribute("spatial", "int", 1), any(node.outputs[1:])
    if any(map(node.scope.is_used, node.outputs[3:])):
        raise UnsupportedError(
            "the saved mean and variance outputs have no equivalent since opset 14"
        )
    if is_training:
        if not is_spatial:
            raise UnsupportedError("training mode with spatial=0 has no equivalent since opset 9")
        node.outputs = [name or f"{node.outputs[0]}/unused" for name in [*node.outputs, ""][:3]]
        node.set_attributes(training_mode=1)
    if is_spatial:
        return None
    data, scale, bias, mean, variance = node.require_inputs(5)
    node.pop_attribute("momentum", "float")
    epsilon = node.emit_constant_like(node.pop_attribute("epsilon", "float", 1e-5), data)
    scale_factor = node.emit("Div", scale, node.emit("Sqrt", node.emit("Add", variance, epsilon)))
    return node.replace_with_op(
        "Add", node.emit("Mul", node.emit("Sub", data, mean), scale_factor), bias
    )


@register_upgrade("Dropout", before_opset=12)
def upgrade_dropout(node: NodeBuilder) -> UpgradeResults:
    """Upgrade Dropout to inference mode, with an all-zero mask as in ONNX Runtime."""
    [data] = node.require_inputs(1)
    node.pop_attribute("ratio", "float")
    output_names = node.outputs
    node.outputs = output_names[:1]
    results = node.replace_with_op("Dropout", data)
    if len(output_names) > 1 and node.scope.is_used(output_names[1]):
        mask_value = (
            node.emit_constant_like(0, data)
            if node.opset < 10
            else node.emit_constant(False, np.bool_)
        )
        node.outputs = output_names[1:]
        results += node.replace_with_op("Expand", mask_value, node.emit("Shape", data))
    return results


@register_upgrade("Gemm")
def upgrade_non_matrix_gemm(node: NodeBuilder) -> UpgradeResults:
    """Convert a Gemm whose lhs is not of rank 2, which opset 29 allows, to MatMul."""
    lhs, rhs, bias = map(node.get_input, range(3))
    if node.opset < 29 or lhs is None or rhs is None or node.facts.get_rank(lhs) == 2:
        return None
    alpha, beta = (
        node.pop_attribute("alpha", "float", 1.0),
        node.pop_attribute("beta", "float", 1.0),
    )
    if (alpha % 1 or beta % 1) and node.require_dtype(lhs).kind in "iu":
        raise UnsupportedError(
            f"fractional alpha ({alpha}) or beta ({beta}) on integers requires rank-2 operands"
        )
    if node.pop_attribute("transA", "int") and (rank := node.facts.get_rank(lhs)) != 1:
        if rank is None:
            lhs = node.emit("Einsum", lhs, equation="...km->...mk")
        else:
            lhs = node.emit("Transpose", lhs, perm=(*range(rank - 2), rank - 1, rank - 2))
    if node.pop_attribute("transB", "int"):
        rhs = node.emit("Transpose", rhs, perm=(1, 0))
    pending_op = ("MatMul", lhs, rhs)
    if alpha != 1:
        pending_op = ("Mul", node.emit(*pending_op), node.emit_constant_like(alpha, lhs))
    if bias is not None and beta:
        bias = bias if beta == 1 else node.emit("Mul", bias, node.emit_constant_like(beta, bias))
        pending_op = ("Add", node.emit(*pending_op), bias)
    return node.replace_with_op(*pending_op)


@register_upgrade("GroupNormalization", before_opset=21)
def upgrade_group_normalization(node: NodeBuilder) -> None:
    """Expand the per-group scale and bias to channels, and keep float64 statistics."""
    data, *scale_and_bias = node.require_inputs(3)
    group_count = node.pop_attribute("num_groups", "int", is_required=True)
    if group_count < 1:
        raise InputError(f"num_groups ({group_count}) must be positive")
    is_float64 = (spec := get_tensor_spec(data.type)) is not None and spec.dtype == np.float64
    node.set_attributes(
        num_groups=group_count,
        stash_type=get_element_type(node.require_dtype(data)).onnx_code if is_float64 else None,
    )
    channel_count = node.emit("Shape", data, start=1, end=2)
    group_size = node.emit("Div", channel_count, node.emit_constant([group_count]))
    for index, parameter in enumerate(scale_and_bias, 1):
        column_vector = node.emit("Reshape", parameter, node.emit_constant([group_count, 1]))
        repeated_parameter = node.emit("Expand", column_vector, group_size)
        node.set_input(index, node.emit("Reshape", repeated_parameter, node.emit_constant([-1])))


@register_upgrade("AveragePool", before_opset=19)
def upgrade_average_pool(node: NodeBuilder) -> UpgradeResults:
    """With `count_include_pad`, divide by the full kernel size even if the kernel is clipped."""
    attributes = {name: decode_attribute(attribute) for name, attribute in node.properties.items()}
    has_explicit_pads = attributes.get("auto_pad", "NOTSET") in ("", "NOTSET", "VALID")
    if (
        not attributes.get("count_include_pad")
        or attributes.get("ceil_mode")
        or not has_explicit_pads
    ):
        return None
    [data] = node.require_inputs(1)
    kernel_shape = node.pop_attribute("kernel_shape", "ints", is_required=True)
    strides, pads = node.pop_attribute("strides", "ints"), node.pop_attribute("pads", "ints")
    node.set_attributes(kernel_shape=kernel_shape, strides=strides, pads=pads)
    spatial_rank = len(kernel_shape)
    if not pads or attributes.get("auto_pad") == "VALID":
        pads = (0, 0) * spatial_rank
    total_pads = [
        leading_pad + trailing_pad for leading_pad, trailing_pad in zip(pads, pads[spatial_rank:])
    ]
    spatial_sizes = (get_shape(data) or (None,) * (spatial_rank + 2))[2:]
    min_input_sizes = [1 if size is None else max(size, 1) for size in spatial_sizes]
    axis_parameters = zip(min_input_sizes, total_pads, kernel_shape, strides or ())
    if not any(
        stride > 1 and size + total_pad < kernel_size
        for size, total_pad, kernel_size, stride in axis_parameters
    ):
        return None
    clipped_average = replace(node, outputs=[f"{node.outputs[0]}/clipped"]).build_op()[0]
    padded_sizes = node.emit(
        "Add", node.emit("Shape", data, start=2), node.emit_constant(total_pads)
    )
    clipped_kernel_shape = node.emit("Min", padded_sizes, node.emit_constant(kernel_shape))
    clipped_element_count = node.emit(
        "Cast", node.emit("ReduceProd", clipped_kernel_shape, keepdims=0), to=_FLOAT32_CODE
    )
    divisor_ratio = node.emit(
        "Div", clipped_element_count, node.emit_constant(prod(kernel_shape), np.float32)
    )
    node.properties = {}
    return node.replace_with_op("Mul", clipped_average, node.emit("CastLike", divisor_ratio, data))


@register_upgrade("ReduceLogSumExp", before_opset=28)
def upgrade_integer_reduce_log_sum_exp(node: NodeBuilder) -> UpgradeResults:
    """Match ONNX Runtime on integers: `exp(data - max(data))` is 1 at a maximum, else 0."""
    data, axes = node.get_input(0), node.get_input(1)
    spec = None if data is None else get_tensor_spec(data.type)
    if spec is None or spec.dtype.kind not in "iu":
        return None
    keepdims, noop_with_empty_axes = (
        node.pop_attribute("keepdims", "int"),
        node.pop_attribute("noop_with_empty_axes", "int"),
    )
    emit_reduction = partial(
        node.emit, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes
    )
    is_maximum = node.emit("Equal", data, emit_reduction("ReduceMax", data, axes, keepdims=1))
    maximum_count = emit_reduction(
        "ReduceSum", node.emit("Cast", is_maximum, to=_FLOAT64_CODE), axes
    )
    maximum = node.emit("Cast", emit_reduction("ReduceMax", data, axes), to=_FLOAT64_CODE)
    float_result = node.emit("Add", maximum, node.emit("Log", maximum_count))
    return node.replace_with_op("Cast", float_result, to=get_element_type(spec.dtype).onnx_code)


@register_upgrade("Erf", before_opset=13)
@register_upgrade("ReduceLogSum", before_opset=28)
def upgrade_integer_input(node: NodeBuilder) -> UpgradeResults:
    data = node.get_input(0)
    spec = None if data is None else get_tensor_spec(data.type)
    if spec is None or spec.dtype.kind not in "iu":
        return None
    node.inputs[0] = node.emit("Cast", data, to=_FLOAT64_CODE)
    float_result = replace(node, outputs=[f"{node.outputs[0]}/real"]).build_op()[0]
    node.properties = {}
    return node.replace_with_op("Cast", float_result, to=get_element_type(spec.dtype).onnx_code)


@register_upgrade("Scan", before_opset=9)
def upgrade_batched_scan(node: NodeBuilder) -> UpgradeResults:
    """Convert Scan-8, which has a batch axis, to nested Scans over batch and sequence."""
    if not node.inputs or node.get_input(0) is not None:
        raise UnsupportedError("input sequence_lens has no equivalent since opset 9")
    node.set_attributes(scan_input_directions=node.pop_attribute("directions", "ints"))
    inputs = node.inputs[1:]
    body = Block(arg_types=[make_tensor_type(node.require_dtype(value), None) for value in inputs])
    for argument in body.args:
        node.facts.declare_value(argument)
    insertion_block = InsertionBlock(body, node.scope.insertion_block.nesting_depth + 1)
    check_nesting_depth(insertion_block.nesting_depth)
    empty_names = [""] * len(node.outputs)
    scope = replace(node.scope, insertion_block=insertion_block)
    sequence_scan = replace(node, inputs=list(body.args), outputs=empty_names, scope=scope)
    body.add_op(YieldOp(operands=sequence_scan.build_op()))
    node.properties, node.regions = {}, [Region(body)]
    return node.replace_with_op("Scan", *inputs, num_scan_inputs=len(inputs))
