"""Conversion of types, tensors and attributes to and from ONNX protobuf messages."""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from math import prod
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.ir import Attribute

from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.constants.attribute import get_array
from opt_tool.dialects.core.constants.mmap import iterate_chunks
from opt_tool.dialects.core.constants.strings import decode_text
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.dialects.core.tensors import (
    ELEMENT_TYPE_BY_CODE,
    MAX_RANK,
    Array,
    ElementType,
    decode_element_type,
    format_shape,
    get_element_type,
    get_tensor_spec,
    is_valid_shape,
    make_tensor_type,
)
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, MapType, OpaqueType, OptType, SeqType


def _import_protobuf_module() -> ModuleType:
    """Import ONNX's message classes without the `onnx` package, which is slow to import.

    Protobuf keeps one class per message type, so `import onnx` yields the same classes.
    """
    module_name = "onnx.onnx_ml_pb2"
    if module_name in sys.modules:
        return sys.modules[module_name]
    package_spec = find_spec("onnx")
    module_spec = package_spec and PathFinder.find_spec(
        module_name, package_spec.submodule_search_locations
    )
    if module_spec is None or module_spec.loader is None:
        raise ModuleNotFoundError(f"No module named '{module_name}'", name=module_name)
    module = module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _import_protobuf_module()

__all__ = ["pb"]

type DataLocator = Callable[[pb.TensorProto, int], memoryview]
"""Returns the external data of a tensor, given its expected size in bytes."""

MAX_NESTING_DEPTH = 30  # the maximum subgraph depth, from protobuf's recursion limit
MAX_DENSIFIED_BYTES = 1 << 30
_CHUNK_ELEMENT_COUNT = 1 << 20

ATTRIBUTE_KINDS = {
    kind_code: name.lower() for name, kind_code in pb.AttributeProto.AttributeType.items()
}
_TYPED_FIELD_BY_TYPE_NAME = {
    "float": ("float_data", "f4"),
    "complex64": ("float_data", "f4"),
    "double": ("double_data", "f8"),
    "complex128": ("double_data", "f8"),
    "int64": ("int64_data", "i8"),
    "uint32": ("uint64_data", "u8"),
    "uint64": ("uint64_data", "u8"),
}


def _encode_text(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _get_element_type_by_code(type_code: int) -> ElementType:
    if type_code not in ELEMENT_TYPE_BY_CODE:
        raise InputError(f"unknown element type {type_code}")
    return ELEMENT_TYPE_BY_CODE[type_code]


def read_type(proto: pb.TypeProto) -> Attribute:
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            tensor_type = proto.tensor_type
            shape = (
                tuple(map(_read_dim, tensor_type.shape.dim))
                if tensor_type.HasField("shape")
                else None
            )
            if shape and not is_valid_shape(shape):  # some tools write INT64_MAX for "dynamic"
                shape = tuple(None if size and size >> 24 else size for size in shape)
            return make_tensor_type(_get_element_type_by_code(tensor_type.elem_type).dtype, shape)
        case "sequence_type":
            return SeqType(read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return OptType(read_type(proto.optional_type.elem_type))
        case "map_type":
            key_type = _get_element_type_by_code(proto.map_type.key_type).type
            return MapType(key_type, read_type(proto.map_type.value_type))
        case "opaque_type":
            return OpaqueType.create_from_names(proto.opaque_type.domain, proto.opaque_type.name)
        case "sparse_tensor_type":
            raise UnsupportedError("sparse tensors are supported only as constants")
    return UNKNOWN_TYPE


def _read_dim(dim: pb.TensorShapeProto.Dimension) -> int | None:
    size = dim.dim_value
    return size if size > 0 or (size == 0 and dim.HasField("dim_value")) else None


def read_dim_names(proto: pb.TypeProto) -> dict[int, str]:
    dim_params = (dim.dim_param for dim in proto.tensor_type.shape.dim)
    return {
        axis: name
        for axis, name in enumerate(dim_params)
        if isinstance(name, str) and name not in ("", "?", "-1")
    }


def write_type(proto: pb.TypeProto, type: Attribute, dim_names: Mapping[int, str] = {}) -> None:
    if spec := get_tensor_spec(type):
        proto.tensor_type.elem_type = get_element_type(spec.dtype).onnx_code
        if spec.shape is not None:
            proto.tensor_type.shape.SetInParent()
            add_dim = proto.tensor_type.shape.dim.add
            for axis, size in enumerate(spec.shape):
                add_dim(dim_value=size, dim_param=dim_names.get(axis) if size is None else None)
    elif isinstance(type, SeqType):
        proto.sequence_type.SetInParent()
        write_type(proto.sequence_type.elem_type, type.element)
    elif isinstance(type, OptType):
        proto.optional_type.SetInParent()
        write_type(proto.optional_type.elem_type, type.element)
    elif isinstance(type, MapType) and (key_type := decode_element_type(type.key)):
        proto.map_type.key_type = key_type.onnx_code
        write_type(proto.map_type.value_type, type.value)
    elif isinstance(type, OpaqueType):
        proto.opaque_type.domain, proto.opaque_type.name = (
            decode_attribute(type.domain),
            decode_attribute(type.type_name),
        )
    elif type != UNKNOWN_TYPE:
        raise UnsupportedError(f"type {type} has no ONNX equivalent")


def get_stored_byte_count(element_type: ElementType, element_count: int) -> int:
    return (element_count * element_type.bit_width + 7) // 8


def read_tensor(proto: pb.TensorProto, locate_data: DataLocator) -> Array:
    element_type, shape = _get_element_type_by_code(proto.data_type), _read_shape(proto.dims)
    element_count = prod(shape)
    if proto.HasField("segment"):
        raise UnsupportedError("tensors stored in segments are not supported")
    if element_type.onnx_name == "string":
        if len(proto.string_data) != element_count:
            raise InputError(f"has {len(proto.string_data)} strings, expected {element_count}")
        return np.array(list(map(decode_text, proto.string_data)), object).reshape(shape)
    byte_count = get_stored_byte_count(element_type, element_count)
    raw_data: bytes | memoryview
    if proto.data_location == pb.TensorProto.EXTERNAL:
        raw_data = locate_data(proto, byte_count)
    else:
        raw_data = proto.raw_data or _read_typed_data(proto, element_type)
    if len(raw_data) != byte_count:
        requirement_text = (
            f"{element_type.onnx_name} of shape {format_shape(shape)} requires {byte_count:,}"
        )
        raise InputError(f"has {len(raw_data):,} bytes, but {requirement_text}")
    if element_type.bit_width < 8:
        return _unpack_bits(np.frombuffer(raw_data, np.uint8), element_type, element_count).reshape(
            shape
        )
    return np.ndarray(shape, element_type.dtype, raw_data)


def _read_shape(dims: Any) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise InputError(f"has rank {len(shape)}; the limit is {MAX_RANK}")
    if not is_valid_shape(shape):
        raise InputError(f"has the invalid shape {format_shape(shape)}")
    return shape


def _read_typed_data(proto: pb.TensorProto, element_type: ElementType) -> bytes:
    """Return the `raw_data` equivalent of the typed field of `proto`, such as `float_data`."""
    field_name, field_dtype = _TYPED_FIELD_BY_TYPE_NAME.get(
        element_type.onnx_name, ("int32_data", "i4")
    )
    field_values = np.array(getattr(proto, field_name), field_dtype)
    if field_values.dtype.kind == "f":
        return field_values.tobytes()
    if element_type.onnx_name == "bool":
        return field_values.astype(np.bool_).tobytes()
    bit_patterns = field_values.astype(f"u{max(element_type.bit_width // 8, 1)}")
    return (_pack_bits(bit_patterns, 6) if element_type.bit_width == 6 else bit_patterns).tobytes()


def _unpack_bits(packed_bytes: Array, element_type: ElementType, element_count: int) -> Array:
    """Unpack sub-byte elements from `packed_bytes`, a little-endian bit stream."""
    bit_patterns = np.empty(element_count, np.uint8)
    for start_index in range(0, element_count, _CHUNK_ELEMENT_COUNT):
        chunk = bit_patterns[start_index : start_index + _CHUNK_ELEMENT_COUNT]
        byte_offset, bit_count = (
            start_index * element_type.bit_width // 8,
            chunk.size * element_type.bit_width,
        )
        bits = np.unpackbits(packed_bytes[byte_offset:], count=bit_count, bitorder="little")
        chunk[:] = bits[:: element_type.bit_width]
        for bit_index in range(1, element_type.bit_width):
            chunk |= bits[bit_index :: element_type.bit_width] << bit_index
    return bit_patterns.view(element_type.dtype)


def _pack_bits(bit_patterns: Array, bit_width: int) -> Array:
    bits = np.unpackbits(bit_patterns.view(np.uint8), bitorder="little").reshape(-1, 8)
    return np.packbits(bits[:, :bit_width], bitorder="little")


def read_sparse_tensor(proto: pb.SparseTensorProto, locate_data: DataLocator) -> Array:
    nonzero_values, indices = (
        read_tensor(proto.values, locate_data),
        read_tensor(proto.indices, locate_data),
    )
    shape = _read_shape(proto.dims)
    if prod(shape) * nonzero_values.itemsize > MAX_DENSIFIED_BYTES:
        limit_text = f"the limit for a sparse tensor is {MAX_DENSIFIED_BYTES:,} bytes"
        raise InputError(f"expands to shape {format_shape(shape)}; {limit_text}")
    dense_array = (
        np.full(shape, "", object)
        if nonzero_values.dtype == object
        else np.zeros(shape, nonzero_values.dtype)
    )
    indexed_view = dense_array if indices.ndim == 2 else dense_array.reshape(-1)
    coordinates = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    if indices.dtype.kind != "i" or coordinates.shape != (*nonzero_values.shape, indexed_view.ndim):
        raise InputError(
            f"sparse indices of shape {format_shape(indices.shape)} and type {indices.dtype}"
            f" do not match values of shape {format_shape(nonzero_values.shape)}"
        )
    if ((coordinates < 0) | (coordinates >= indexed_view.shape)).any():
        raise InputError(f"a sparse index is out of range for shape {format_shape(shape)}")
    indexed_view[tuple(coordinates.T)] = nonzero_values
    return dense_array


def iterate_raw_chunks(array: Array) -> Iterator[memoryview]:
    """Yield the `raw_data` of `array` in chunks, to avoid a full copy of a strided view."""
    bit_width = get_element_type(array.dtype).bit_width
    # Chunks of a contiguous array end on a byte boundary when packed.
    for chunk in iterate_chunks(array.ravel() if bit_width < 8 else array):
        yield (_pack_bits(chunk, bit_width) if bit_width < 8 else chunk.view(np.uint8)).data


def write_tensor_header(proto: pb.TensorProto, array: Array) -> None:
    proto.dims.extend(array.shape)
    proto.data_type = get_element_type(array.dtype).onnx_code


def write_tensor(proto: pb.TensorProto, array: Array) -> None:
    write_tensor_header(proto, array)
    if array.dtype == object:
        proto.string_data.extend(map(_encode_text, array.flat))
    else:
        proto.raw_data = b"".join(iterate_raw_chunks(array))


def _write_sparse_tensor(proto: pb.SparseTensorProto, array: Array) -> None:
    flat_array = array.ravel()
    nonzero_mask = (
        flat_array
        if array.dtype == object
        else flat_array.view(np.uint8).reshape(flat_array.size, -1).any(1)
    )
    indices = np.flatnonzero(nonzero_mask).astype(np.int64)
    proto.dims.extend(array.shape)
    write_tensor(proto.values, flat_array[indices])
    write_tensor(proto.indices, indices)


def write_attribute(
    name: str, attribute_kind: str, attribute: Attribute | None
) -> pb.AttributeProto:
    """Build an AttributeProto. For a graph attribute, the caller sets the graph."""
    proto = pb.AttributeProto(name=name, type=attribute_kind.upper())
    value: Any = None if attribute is None else decode_attribute(attribute)
    match attribute_kind:
        case "int":
            proto.i = value
        case "ints":
            proto.ints.extend(value)
        case "float":
            proto.f = value
        case "floats":
            proto.floats.extend(value)
        case "string":
            proto.s = _encode_text(value)
        case "strings":
            proto.strings.extend(map(_encode_text, value))
        case "tensor":
            write_tensor(proto.t, get_array(value))
        case "tensors":
            for element in value:
                write_tensor(proto.tensors.add(), get_array(element))
        case "sparse_tensor":
            _write_sparse_tensor(proto.sparse_tensor, get_array(value))
        case "sparse_tensors":
            for element in value:
                _write_sparse_tensor(proto.sparse_tensors.add(), get_array(element))
        case "type_proto":
            write_type(proto.tp, value)
        case "type_protos":
            for element in value:
                write_type(proto.type_protos.add(), element)
    return proto
