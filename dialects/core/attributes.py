"""Conversion between Python values and xDSL attributes.

Constructors are cached because xDSL does not intern attributes and verifies each instance.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import (
    ArrayAttr,
    BytesAttr,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    Signedness,
    StringAttr,
    f32,
    i64,
)
from xdsl.ir import Attribute

si64 = IntegerType(64, Signedness.SIGNED)


@lru_cache(maxsize=4096)
def make_int_attr(value: int) -> Attribute:
    return IntegerAttr(int(value), si64)


def make_ints_attr(values: Iterable[int]) -> Attribute:
    return _make_cached_ints_attr(tuple(values))


@lru_cache(maxsize=4096)
def _make_cached_ints_attr(values: tuple[int, ...]) -> Attribute:
    return ArrayAttr([IntegerAttr(int(value), i64) for value in values])


def make_float_attr(value: float) -> Attribute:
    return _make_cached_float_attr(float(value).hex())  # a float key would make -0.0 equal 0.0


@lru_cache(maxsize=4096)
def _make_cached_float_attr(hex_text: str) -> Attribute:
    return FloatAttr(float.fromhex(hex_text), f32)


def make_floats_attr(values: Iterable[float]) -> Attribute:
    return ArrayAttr([make_float_attr(value) for value in values])


@lru_cache(maxsize=4096)
def make_string_attr(value: str | bytes) -> Attribute:
    """Create a string attribute. `value` is bytes for an ONNX string that is not valid UTF-8."""
    return StringAttr(value) if isinstance(value, str) else BytesAttr(value)


def make_strings_attr(values: Iterable[str | bytes]) -> Attribute:
    return ArrayAttr([make_string_attr(value) for value in values])


_DECODER_BY_ATTRIBUTE_CLASS: dict[type, Callable[[Any], Any]] = {
    IntegerAttr: lambda attribute: attribute.value.data,
    FloatAttr: lambda attribute: attribute.value.data,
    StringAttr: lambda attribute: attribute.data,
    BytesAttr: lambda attribute: attribute.data,
    ArrayAttr: lambda attribute: tuple(map(decode_attribute, attribute.data)),
}


def decode_attribute(attribute: Attribute) -> Any:
    """Return the number, string or tuple in `attribute`, or else `attribute` itself."""
    decoder = _DECODER_BY_ATTRIBUTE_CLASS.get(type(attribute))
    return attribute if decoder is None else decoder(attribute)
