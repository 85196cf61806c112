"""Refinement of a model's input shapes, and conversion of arrays to the input element types."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import InputError, format_unknown_name
from opt_tool.dialects.core.tensors import (
    DType,
    TypeShape,
    are_shapes_compatible,
    format_shape,
    get_dtype,
    get_tensor_spec,
    is_float,
    make_tensor_type,
)
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.signature import Port

_DIM_PATTERN = re.compile(r"[0-9]{1,18}|\?|-1")


def parse_input_shape(text: str) -> tuple[str, TypeShape]:
    input_name, separator, shape_text = text.rpartition("=")
    size_texts = (
        [size_text.strip() for size_text in re.split("[xX,]", shape_text)] if shape_text else []
    )
    if not (input_name and separator and all(map(_DIM_PATTERN.fullmatch, size_texts))):
        raise ValueError(f"expected NAME=1x3x224x224, with ? for a dynamic dimension, not '{text}'")
    return input_name, tuple(
        int(size_text) if size_text.isdecimal() else None for size_text in size_texts
    )


def parse_dim(text: str) -> tuple[str, int]:
    dim_name, _, size_text = text.rpartition("=")
    if not (dim_name and re.fullmatch("[0-9]{1,18}", size_text.strip())):
        raise ValueError(f"expected NAME=SIZE, such as batch=1, not '{text}'")
    return dim_name, int(size_text)


def apply_dims_to_shapes(
    module: ModuleOp, sizes_by_dim_name: Mapping[str, int], shapes: Mapping[str, TypeShape]
) -> dict[str, TypeShape]:
    """Return `shapes`, with `sizes_by_dim_name` applied to each input's named dimensions."""
    input_ports = signature.get_inputs(signature.get_main_function(module))
    known_dim_names = dict.fromkeys(
        dim_name for port in input_ports for dim_name in port.dynamic_dim_names.values()
    )
    for dim_name in sizes_by_dim_name:
        if not known_dim_names:
            raise InputError(
                f"unknown dimension '{dim_name}': no input has a named dynamic dimension"
            )
        if dim_name not in known_dim_names:
            raise InputError(format_unknown_name("dimension", dim_name, known_dim_names))
    extended_shapes = dict(shapes)
    for port in input_ports:
        dim_names_by_axis = {
            axis: dim_name
            for axis, dim_name in port.dynamic_dim_names.items()
            if dim_name in sizes_by_dim_name
        }
        input_sizes = list(shapes.get(port.name, port.shape or ()))
        if not dim_names_by_axis or len(input_sizes) != len(port.shape or ()):
            continue  # `refine_input_shapes` reports a rank mismatch
        for axis, dim_name in dim_names_by_axis.items():
            if input_sizes[axis] not in (None, sizes_by_dim_name[dim_name]):
                raise InputError(
                    f"dimension '{dim_name}' is set to {sizes_by_dim_name[dim_name]},"
                    f" but to {input_sizes[axis]} in the shape of input '{port.name}'"
                )
            input_sizes[axis] = sizes_by_dim_name[dim_name]
        extended_shapes[port.name] = tuple(input_sizes)
    return extended_shapes


def refine_input_shapes(module: ModuleOp, shapes: Mapping[str, TypeShape]) -> None:
    """Refine the inputs in `shapes`. A named dimension becomes static in every input."""
    function = signature.get_main_function(module)
    ports_by_name = {port.name: port for port in signature.get_inputs(function)}
    sizes_by_dim_name: dict[str, int] = {}
    for input_name, shape in shapes.items():
        if input_name not in ports_by_name:
            raise InputError(format_unknown_name("input", input_name, ports_by_name))
        port = ports_by_name[input_name]
        _refine_input_shape(port, shape)
        for axis, dim_name in port.dim_names.items():
            if axis < len(shape) and (size := shape[axis]) is not None:
                sizes_by_dim_name.setdefault(dim_name, size)
    for port in ports_by_name.values():
        if port.name not in shapes and port.shape is not None and port.slots is None:
            implied_sizes = [
                sizes_by_dim_name.get(port.dim_names.get(axis, ""))
                for axis in range(len(port.shape))
            ]
            _refine_input_shape(
                port,
                tuple(
                    declared_size if implied_size is None else declared_size or implied_size
                    for declared_size, implied_size in zip(port.shape, implied_sizes)
                ),
            )
    ShapeAnalysis(function, verify_static_types=True)
    input_ports, output_ports = (
        [replace(port, dim_names=port.dynamic_dim_names) for port in port_list]
        for port_list in (signature.get_inputs(function), signature.get_outputs(function))
    )
    signature.set_signature(function, input_ports, output_ports)


def _refine_input_shape(port: Port, shape: TypeShape) -> None:
    if get_tensor_spec(port.value.type) is None:
        raise InputError(
            f"cannot set the shape of input '{port.name}': type {port.value.type} is not a tensor"
        )
    if not are_shapes_compatible(port.shape, shape):
        declared_text, requested_text = format_shape(port.shape), format_shape(shape)
        raise InputError(
            f"the requested shape {requested_text} of input '{port.name}'"
            f" is incompatible with its declared shape {declared_text}"
        )
    refined_shape = tuple(
        declared_size if requested_size is None else requested_size
        for declared_size, requested_size in zip(port.shape or shape, shape)
    )
    if refined_shape == port.shape:
        return
    if port.slots is not None:
        raise InputError(f"input '{port.name}' is already lowered; set its shape before lowering")
    set_type(port.value, make_tensor_type(get_dtype(port.value), refined_shape))


def convert_to_input_dtype(array: Any, dtype: DType, input_name: str) -> Any:
    """Convert `array` to `dtype`. Raise InputError if an integer changes or a float overflows."""
    if array.dtype == dtype or (array.dtype.kind == "U" and dtype.kind == "O"):
        return array.astype(dtype, copy=False)
    if array.dtype.kind in "biuf" and dtype.kind != "O":
        with np.errstate(all="ignore"):
            converted_array = array.astype(dtype)
        if is_float(dtype) and (np.isfinite(array) & ~np.isfinite(converted_array)).any():
            raise InputError(f"input '{input_name}' has a value outside the range of {dtype.name}")
        if is_float(dtype) or np.array_equal(converted_array, array):
            return converted_array
    raise InputError(f"input '{input_name}' must be {dtype.name}, not {array.dtype.name}")
