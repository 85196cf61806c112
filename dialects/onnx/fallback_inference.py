"""ONNX's type and shape inference, for operators that have no shape rule."""

import re
from collections.abc import Sequence
from itertools import repeat

from onnx import checker, defs, shape_inference
from xdsl.dialects.builtin import NoneType
from xdsl.ir import Attribute

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import Array, get_tensor_spec, make_tensor_type
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.protos import (
    pb,
    read_dim_names,
    read_type,
    write_attribute,
    write_tensor,
    write_type,
)
from opt_tool.dialects.onnx.schemas import NEWEST_OPSET
from opt_tool.dialects.onnx.types import NONE_TYPE, UNKNOWN_TYPE

type InferredType = tuple[Attribute, tuple[int | str | None, ...] | None]
type SymbolicShapes = Sequence[tuple[int | str, ...] | None]

_HIGHLY_COMPOSITE_SIZE = 5040


def infer_types(
    op: OnnxOp,
    operand_types: Sequence[Attribute],
    operand_shapes: SymbolicShapes,
    operand_arrays: Sequence[Array | None],
) -> list[InferredType] | None:
    """Infer the type and shape of each result of `op`, or return None if all types are unknown.

    A string in a shape is a symbolic size.
    """
    if UNKNOWN_TYPE in operand_types:
        return None
    if not any(isinstance(size, str) for shape in operand_shapes for size in shape or ()):
        return _run_inference(op, operand_types, operand_shapes, operand_arrays)
    # Some ONNX rules treat a symbolic dimension as 0, so cross-check with concrete sizes.
    try:
        inferred_types = _run_inference(op, operand_types, operand_shapes, operand_arrays)
    except InputError:
        concrete_types = _run_inference(
            op, operand_types, _substitute_symbols(operand_shapes, 1), operand_arrays
        )
        return concrete_types and [
            _keep_common_sizes(inferred_type, (UNKNOWN_TYPE, None))
            for inferred_type in concrete_types
        ]
    try:
        concrete_types = _run_inference(
            op,
            operand_types,
            _substitute_symbols(operand_shapes, _HIGHLY_COMPOSITE_SIZE),
            operand_arrays,
        )
    except InputError:
        concrete_types = None
    return inferred_types and list(
        map(_keep_common_sizes, inferred_types, concrete_types or repeat((UNKNOWN_TYPE, None)))
    )


def _substitute_symbols(shapes: SymbolicShapes, concrete_size: int) -> SymbolicShapes:
    return [
        shape and tuple(concrete_size if isinstance(size, str) else size for size in shape)
        for shape in shapes
    ]


def _keep_common_sizes(inferred_type: InferredType, concrete_type: InferredType) -> InferredType:
    """Return `inferred_type` with None for each static size that differs in `concrete_type`."""
    (type, shape), concrete_shape = inferred_type, concrete_type[1] or repeat(None)
    if shape is None:
        return inferred_type
    return type, tuple(
        size if isinstance(size, str) or size == concrete_size else None
        for size, concrete_size in zip(shape, concrete_shape)
    )


def _run_inference(
    op: OnnxOp,
    operand_types: Sequence[Attribute],
    operand_shapes: SymbolicShapes,
    operand_arrays: Sequence[Array | None],
) -> list[InferredType] | None:
    input_names = [
        "" if isinstance(type, NoneType) else f"x{index}"
        for index, type in enumerate(operand_types)
    ]
    output_names = [
        "" if op.get_optional_result(index) is None else f"y{index}"
        for index in range(len(op.results))
    ]
    attributes = [
        write_attribute(name, op.schema.attributes[name].kind, attribute)
        for name, attribute in op.properties.items()
    ]
    node = pb.NodeProto(
        op_type=op.op_type, input=input_names, output=output_names, attribute=attributes
    )
    input_type_by_name, input_data_by_name = {}, {}
    for name, type, shape, array in zip(
        input_names, operand_types, operand_shapes, operand_arrays, strict=True
    ):
        input_type_by_name[name] = _make_type_proto(type, shape) if name else pb.TypeProto()
        if name and array is not None:
            input_data_by_name[name] = pb.TensorProto(name=name)
            write_tensor(input_data_by_name[name], array)
    schema = defs.get_schema(op.op_type, NEWEST_OPSET)
    try:
        output_type_by_name = shape_inference.infer_node_outputs(
            schema, node, input_type_by_name, input_data_by_name
        )
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        raise InputError(re.sub(r"^\[\w+\] ", "", str(error).strip()), op) from None
    except IndexError, RuntimeError:  # an internal failure, not a validation error
        return None
    inferred_types = [
        _read_inferred_type(output_type_by_name.get(name)) if name else (NONE_TYPE, None)
        for name in output_names
    ]
    return (
        None
        if all(type in (UNKNOWN_TYPE, NONE_TYPE) for type, _ in inferred_types)
        else inferred_types
    )


def _make_type_proto(type: Attribute, shape: tuple[int | str, ...] | None) -> pb.TypeProto:
    symbol_by_axis = {axis: size for axis, size in enumerate(shape or ()) if isinstance(size, str)}
    if shape is not None and (spec := get_tensor_spec(type)):
        type = make_tensor_type(
            spec.dtype, tuple(None if isinstance(size, str) else size for size in shape)
        )
    proto = pb.TypeProto()
    write_type(proto, type, symbol_by_axis)
    return proto


def _read_inferred_type(proto: pb.TypeProto | None) -> InferredType:
    if proto is None:
        return UNKNOWN_TYPE, None
    type, symbol_by_axis = read_type(proto), read_dim_names(proto)
    spec = get_tensor_spec(type)
    if spec is None or spec.shape is None:
        return type, None
    return type, tuple(symbol_by_axis.get(axis, size) for axis, size in enumerate(spec.shape))
