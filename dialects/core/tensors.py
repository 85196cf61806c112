"""Builtin tensor types, decoded as a NumPy dtype and a shape."""

from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xdsl.dialects import builtin
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ComplexType,
    IntegerType,
    Signedness,
    TensorType,
    UnrankedTensorType,
)
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from opt_tool.dialects.core.xdsl_compat import get_attribute_cache

type Array = NDArray[Any]
type DType = np.dtype[Any]
type TypeShape = tuple[int | None, ...]
"""The shape in a tensor type. None is a dynamic dimension."""

MAX_RANK = 64  # NumPy's limit


@irdl_attr_definition
class StringType(ParametrizedAttribute, TypeAttribute):
    name = "onnx.String"


class ElementType(NamedTuple):
    onnx_code: int  # in TensorProto.DataType
    onnx_name: str
    numpy_name: str
    bit_width: int
    type: Attribute

    @property
    def dtype(self) -> DType:
        return _get_dtype_by_name(self.numpy_name)

    @property
    def integer_range(self) -> tuple[int, int]:
        """The minimum value of an integer type, and the number of representable values."""
        value_count = 1 << self.bit_width
        return 0 if self.numpy_name.startswith("u") else -value_count // 2, value_count


def _make_unsigned_type(bit_width: int) -> IntegerType:
    return IntegerType(bit_width, Signedness.UNSIGNED)


ELEMENT_TYPES = (
    ElementType(1, "float", "float32", 32, builtin.f32),
    ElementType(2, "uint8", "uint8", 8, _make_unsigned_type(8)),
    ElementType(3, "int8", "int8", 8, builtin.i8),
    ElementType(4, "uint16", "uint16", 16, _make_unsigned_type(16)),
    ElementType(5, "int16", "int16", 16, builtin.i16),
    ElementType(6, "int32", "int32", 32, builtin.i32),
    ElementType(7, "int64", "int64", 64, builtin.i64),
    ElementType(8, "string", "object", 64, StringType()),
    ElementType(9, "bool", "bool", 8, builtin.i1),
    ElementType(10, "float16", "float16", 16, builtin.f16),
    ElementType(11, "double", "float64", 64, builtin.f64),
    ElementType(12, "uint32", "uint32", 32, _make_unsigned_type(32)),
    ElementType(13, "uint64", "uint64", 64, _make_unsigned_type(64)),
    ElementType(14, "complex64", "complex64", 64, ComplexType(builtin.f32)),
    ElementType(15, "complex128", "complex128", 128, ComplexType(builtin.f64)),
    ElementType(16, "bfloat16", "bfloat16", 16, builtin.bf16),
    ElementType(17, "float8e4m3fn", "float8_e4m3fn", 8, builtin.f8E4M3FN),
    ElementType(18, "float8e4m3fnuz", "float8_e4m3fnuz", 8, builtin.f8E4M3FNUZ),
    ElementType(19, "float8e5m2", "float8_e5m2", 8, builtin.f8E5M2),
    ElementType(20, "float8e5m2fnuz", "float8_e5m2fnuz", 8, builtin.f8E5M2FNUZ),
    ElementType(21, "uint4", "uint4", 4, _make_unsigned_type(4)),
    ElementType(22, "int4", "int4", 4, IntegerType(4)),
    ElementType(23, "float4e2m1", "float4_e2m1fn", 4, builtin.f4E2M1FN),
    ElementType(24, "float8e8m0", "float8_e8m0fnu", 8, builtin.f8E8M0FNU),
    ElementType(25, "uint2", "uint2", 2, _make_unsigned_type(2)),
    ElementType(26, "int2", "int2", 2, IntegerType(2)),
    ElementType(27, "float6e2m3", "float6_e2m3fn", 6, builtin.f6E2M3FN),
    ElementType(28, "float6e3m2", "float6_e3m2fn", 6, builtin.f6E3M2FN),
)
ELEMENT_TYPE_BY_CODE = {element_type.onnx_code: element_type for element_type in ELEMENT_TYPES}
_ELEMENT_TYPE_BY_NAME = {element_type.numpy_name: element_type for element_type in ELEMENT_TYPES}
_ELEMENT_TYPE_BY_ATTRIBUTE = {element_type.type: element_type for element_type in ELEMENT_TYPES}


@cache
def _get_dtype_by_name(numpy_name: str) -> DType:
    if numpy_name == "object" or hasattr(np, numpy_name):
        return np.dtype(numpy_name)
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, numpy_name))
    return dtype


@cache
def get_element_type(dtype: DType) -> ElementType:
    return _ELEMENT_TYPE_BY_NAME[dtype.name]


@cache
def get_dtype_name(dtype: DType) -> str:
    """Return `dtype.name`, which NumPy recomputes in Python on each access."""
    return dtype.name


def decode_element_type(element_type: Attribute) -> ElementType | None:
    if isinstance(element_type, IntegerType) and element_type.signedness.data is Signedness.SIGNED:
        element_type = IntegerType(element_type.width.data)
    return _ELEMENT_TYPE_BY_ATTRIBUTE.get(element_type)


NUMPY_FLOAT_DTYPES = frozenset(map(np.dtype, ("float16", "float32", "float64")))
"""The float types that NumPy supports natively."""

MAX_EXACT_FLOAT32_INTEGER = 1 << 24
"""float32 represents every integer up to this magnitude exactly."""


def is_float(dtype: DType) -> bool:
    return "float" in get_element_type(dtype).numpy_name


class TensorSpec(NamedTuple):
    """A decoded tensor type. `shape` is None for an unranked tensor."""

    dtype: DType
    shape: TypeShape | None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape


def make_tensor_type(dtype: DTypeLike, shape: TypeShape | None) -> Attribute:
    return _make_cached_tensor_type(np.dtype(dtype), shape)


@lru_cache(maxsize=1 << 16)
def _make_cached_tensor_type(dtype: DType, shape: TypeShape | None) -> Attribute:
    element_attribute = get_element_type(dtype).type
    if shape is None:
        return UnrankedTensorType(element_attribute)
    return TensorType(
        element_attribute, [DYNAMIC_INDEX if size is None else int(size) for size in shape]
    )


def get_tensor_spec(type: Attribute) -> TensorSpec | None:
    """Decode `type`, or return None unless `type` is a tensor with an ONNX element type."""
    try:
        spec: TensorSpec | None = get_attribute_cache(type)["_spec"]
    except KeyError:
        spec = get_attribute_cache(type)["_spec"] = _decode_tensor_type(type)
    return spec


def _decode_tensor_type(type: Attribute) -> TensorSpec | None:
    if not isinstance(type, TensorType | UnrankedTensorType):
        return None
    element_type = decode_element_type(type.element_type)
    if element_type is None:
        return None
    if isinstance(type, UnrankedTensorType):
        return TensorSpec(element_type.dtype, None)
    return TensorSpec(
        element_type.dtype, tuple(None if size < 0 else size for size in type.get_shape())
    )


def get_dtype(value: SSAValue) -> DType:
    spec = get_tensor_spec(value.type)
    assert spec is not None
    return spec.dtype


def get_ranked_shape(value: SSAValue) -> TypeShape:
    """Return the shape of `value`, which must be a ranked tensor."""
    spec = get_tensor_spec(value.type)
    assert spec is not None and spec.shape is not None
    return spec.shape


def get_shape(value: SSAValue) -> TypeShape | None:
    """Return the shape of `value`, or None if `value` is unranked or is not a tensor."""
    spec = get_tensor_spec(value.type)
    return None if spec is None else spec.shape


def get_static_shape(value: SSAValue) -> tuple[int, ...] | None:
    spec = get_tensor_spec(value.type)
    if spec is None or spec.shape is None or None in spec.shape:
        return None
    return spec.shape  # type: ignore[return-value]


def require_static_dim(size: int | None) -> int:
    """Assert that `size` is static, and return it."""
    assert size is not None, "expected a static dimension, got None"
    return size


def require_static_shape(value: SSAValue) -> tuple[int, ...]:
    """Return the shape of `value`, which is asserted to be static."""
    shape = get_static_shape(value)
    assert shape is not None, f"expected a static shape, got {value.type}"
    return shape


def get_byte_size(value: SSAValue) -> int:
    """Return the byte size of the ranked tensor `value`. Dynamic dimensions count as 1."""
    return get_dtype(value).itemsize * prod(
        size for size in get_ranked_shape(value) if size is not None
    )


def is_valid_shape(shape: TypeShape) -> bool:
    """Whether `shape` has no negative dimension and its size in bytes fits in 64 bits."""
    nonzero_sizes = [size for size in shape if size]
    return not nonzero_sizes or (min(nonzero_sizes) > 0 and prod(nonzero_sizes) < 1 << 58)


def are_shapes_compatible(lhs_shape: TypeShape | None, rhs_shape: TypeShape | None) -> bool:
    """Whether `lhs_shape` and `rhs_shape` are equal in each dimension where both are static."""
    if lhs_shape is None or rhs_shape is None or lhs_shape == rhs_shape:
        return True
    return len(lhs_shape) == len(rhs_shape) and all(
        lhs_size is None or rhs_size is None or lhs_size == rhs_size
        for lhs_size, rhs_size in zip(lhs_shape, rhs_shape)
    )


def format_shape(shape: tuple[object, ...] | None) -> str:
    if shape is None:
        return "*"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
