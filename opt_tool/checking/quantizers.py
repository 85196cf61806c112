"""Variants of a quantized model that isolate the error caused by rounding."""

from itertools import filterfalse

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opt_tool.checking.tolerances import (
    QUANTIZED_OPERAND_INDICES,
    find_input_dependent_values,
    may_quantize_input,
)
from opt_tool.dialects import signature
from opt_tool.dialects.context import create_context
from opt_tool.dialects.core.tensors import (
    DType,
    get_dtype,
    get_element_type,
    get_shape,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.core.traits import DataMovement
from opt_tool.dialects.onnx.op_traits import get_op_types
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp, create_op, producer
from opt_tool.pass_registry import get_pass_class
from opt_tool.transforms.raising.convert import raise_module

_FLOAT32 = np.dtype(np.float32)
_FLOAT16_JITTER_GAIN = 8  # unscaled, a jitter factor near 1 rounds to 1 in float16
_OPS_COMMUTING_WITH_ROUNDING = frozenset((*get_op_types(DataMovement), "MaxPool"))


class _UnsupportedQuantizationError(Exception):
    """The model computes on quantized integers, or its quantization is not constant per tensor."""


def _clone_as_onnx(module: ModuleOp) -> tuple[ModuleOp, FuncOp, list[OnnxOp]]:
    """Return an `onnx` dialect clone of `module`, its function and its activation quantizers."""
    cloned_module = raise_module(module).clone()
    if any(op.name == "onnx.Custom" for op in cloned_module.walk()):
        get_pass_class("expand-contrib")().apply(create_context(), cloned_module)
    function = signature.get_main_function(cloned_module)
    input_dependent_values = find_input_dependent_values(function)
    onnx_ops = (op for op in function.walk() if isinstance(op, OnnxOp))
    quantizers = [
        op
        for op in onnx_ops
        if (op.name in QUANTIZED_OPERAND_INDICES or may_quantize_input(op))
        and op.result in input_dependent_values
    ]
    return cloned_module, function, quantizers


def _insert_op_before(user: Operation, op: Operation) -> SSAValue:
    Rewriter.insert_op(op, InsertPoint.before(user))
    return op.results[0]


def _emit_cast(user: Operation, x: SSAValue, dtype: DType) -> SSAValue:
    if get_dtype(x) == dtype:
        return x
    result_type = make_tensor_type(dtype, get_shape(x))
    return _insert_op_before(
        user, create_op("Cast", [x], [result_type], {"to": get_element_type(dtype).onnx_code})
    )


def _emit_arithmetic(user: Operation, x: SSAValue, *scalar_ops: tuple[str, float]) -> SSAValue:
    """Apply each (op_type, scalar) of `scalar_ops` to `x` in float32, inserting before `user`."""
    x = _emit_cast(user, x, _FLOAT32)
    for op_type, scalar in scalar_ops:
        constant = _insert_op_before(user, ConstantOp.create_from_array(np.array(scalar, _FLOAT32)))
        x = _insert_op_before(user, create_op(op_type, [x, constant], [x.type], {}))
    return x


def jitter_quantizers(module: ModuleOp, low: float, high: float) -> ModuleOp:
    """Clone `module`, scaling each quantizer's input by 1 + uniform(`low`, `high`).

    The factors are seeded, and differ between the runs of an inference session.
    """
    cloned_module, _, quantizers = _clone_as_onnx(module)
    for seed, op in enumerate(quantizers, start=1):
        if (operand_index := QUANTIZED_OPERAND_INDICES.get(op.name)) is None:
            continue
        operand = op.operands[operand_index]
        if get_tensor_spec(operand.type) is None or get_dtype(operand).kind in "iu":
            continue
        gain = _FLOAT16_JITTER_GAIN if get_dtype(operand).itemsize < 4 else 1
        attributes = {"low": 1 + low * gain, "high": 1 + high * gain, "seed": float(seed)}
        x = _emit_cast(op, operand, _FLOAT32)
        jitter_factors = _insert_op_before(
            op, create_op("RandomUniformLike", [x], [x.type], attributes)
        )
        jittered_input = _insert_op_before(op, create_op("Mul", [x, jitter_factors], [x.type], {}))
        op.operands[operand_index] = _emit_cast(op, jittered_input, get_dtype(operand))
    return cloned_module


def dither_dynamic_quantizers(module: ModuleOp) -> ModuleOp | None:
    """Clone `module`, adding uniform noise of up to scale / 2 to each dynamically quantized value.

    This simulates a kernel that computes its own scale. Returns None if there is no such value.
    """
    cloned_module, _, quantizers = _clone_as_onnx(module)
    dynamic_quantizers = [
        op for op in quantizers if op.op_type == "DynamicQuantizeLinear" or may_quantize_input(op)
    ]
    scalar_type = make_tensor_type(_FLOAT32, ())
    for seed, op in enumerate(dynamic_quantizers, start=1):
        x = _emit_cast(op, op.operands[0], _FLOAT32)
        result_types = [
            make_tensor_type("uint8", get_shape(x)),
            scalar_type,
            make_tensor_type("uint8", ()),
        ]
        _insert_op_before(op, scale_op := create_op("DynamicQuantizeLinear", [x], result_types, {}))
        attributes = {"low": -0.5, "high": 0.5, "seed": float(seed)}
        dither_noise = _insert_op_before(
            op, create_op("RandomUniformLike", [x], [x.type], attributes)
        )
        dither_noise = _insert_op_before(
            op, create_op("Mul", [dither_noise, scale_op.results[1]], [x.type], {})
        )
        x = _insert_op_before(op, create_op("Add", [x, dither_noise], [x.type], {}))
        op.operands[0] = _emit_cast(op, x, get_dtype(op.operands[0]))
    return cloned_module if dynamic_quantizers else None


def remove_rounding(module: ModuleOp) -> ModuleOp | None:
    """Clone `module` with quantizers that scale and saturate, but do not round.

    Returns None if `module` computes on quantized integers or its quantization is not per tensor.
    """
    cloned_module, function, quantizers = _clone_as_onnx(module)
    try:
        for op in filterfalse(may_quantize_input, quantizers):
            if op.op_type != "QuantizeLinear" or get_dtype(op.result).kind not in "iu":
                raise _UnsupportedQuantizationError
            scale, zero_point = _get_scale_and_zero_point(op)
            integer_info = np.iinfo(get_dtype(op.result))
            scalar_ops = (
                ("Div", scale),
                ("Add", zero_point),
                ("Max", integer_info.min),
                ("Min", integer_info.max),
            )
            unrounded_value = _emit_arithmetic(op, op.input, *scalar_ops)
            Rewriter.replace_op(op, [], [unrounded_value])
            _convert_users_to_float(unrounded_value)
    except _UnsupportedQuantizationError:
        return None
    signature.update_function_type(function)
    return cloned_module


def _convert_users_to_float(unrounded_value: SSAValue) -> None:
    worklist = [unrounded_value]
    while worklist:
        value = worklist.pop()
        for op in dict.fromkeys(use.operation for use in value.uses):
            if isinstance(op, OnnxOp) and op.op_type == "DequantizeLinear":
                scale, zero_point = _get_scale_and_zero_point(op)
                x = _emit_arithmetic(op, value, ("Sub", zero_point), ("Mul", scale))
                Rewriter.replace_op(op, [], [_emit_cast(op, x, get_dtype(op.result))])
            elif isinstance(op, OnnxOp) and op.op_type in _OPS_COMMUTING_WITH_ROUNDING:
                for result in op.results[: 1 if op.op_type == "MaxPool" else None]:
                    if get_dtype(result) != _FLOAT32:
                        float_type = make_tensor_type(_FLOAT32, get_shape(result))
                        worklist.append(Rewriter.replace_value_with_new_type(result, float_type))
            elif not isinstance(op, ReturnOp) and op.name not in ("onnx.Shape", "onnx.Return"):
                raise _UnsupportedQuantizationError


def _get_scale_and_zero_point(op: OnnxOp) -> tuple[float, float]:
    prefix = "y" if op.op_type == "QuantizeLinear" else "x"
    scale = _get_scalar(op.get_operand(f"{prefix}_scale"))
    zero_point = op.get_optional_operand(f"{prefix}_zero_point")
    return scale, 0.0 if zero_point is None else _get_scalar(zero_point)


def _get_scalar(value: SSAValue) -> float:
    constant = producer(value, "Constant")
    if not isinstance(constant, ConstantOp) or constant.array.size != 1:
        raise _UnsupportedQuantizationError
    return float(constant.array.item())
