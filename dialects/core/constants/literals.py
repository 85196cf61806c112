"""Bit-exact conversion between arrays and the contents of `dense<...>`."""

import re
from binascii import unhexlify
from math import isfinite, prod

import numpy as np

from opt_tool.dialects.core.constants.strings import STRING_PATTERN, quote_string, unquote_string
from opt_tool.dialects.core.tensors import Array, DType, get_element_type, is_float

MAX_LISTED_ELEMENT_COUNT = 64
"""A tensor with more elements is printed in hexadecimal, stored externally or elided."""
MAX_SPLAT_BYTES = 1 << 31
"""The maximum byte size of a splat tensor."""

_ELEMENT_PATTERN = re.compile(rf'{STRING_PATTERN}|[^\s\[\](),"/]++')
_COMMENT_PATTERN = re.compile(rf"({STRING_PATTERN})|//.*")
_DECIMAL_PATTERN = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?")
_INTEGER_PATTERN = re.compile(r"-?(?:0x[0-9a-fA-F]{1,32}|[0-9]{1,40})")


def decode_bytes(data: bytes | memoryview, dtype: DType) -> Array:
    """Decode `data`, clearing the unused bits of sub-byte elements, as NumPy requires."""
    bit_width = 1 if dtype.kind == "b" else get_element_type(dtype).bit_width
    if bit_width < 8:
        raw_bytes = np.frombuffer(data, np.uint8)
        if raw_bytes.max(initial=0) >> bit_width:
            return (raw_bytes & ((1 << bit_width) - 1)).view(dtype)
    return np.frombuffer(data, dtype)


def is_splat(array: Array) -> bool:
    """Whether all elements of `array` are bitwise equal. `==` would mishandle -0.0 and NaN."""
    if array.size == 0 or array.nbytes > MAX_SPLAT_BYTES:
        return False
    array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if array.dtype.kind == "c":
        return is_splat(array.real) and is_splat(array.imag)
    bit_patterns = array if array.dtype.kind == "O" else array.view(f"u{array.itemsize}")
    first_element = bit_patterns.flat[0]
    return bool(
        bit_patterns.flat[-1] == first_element
        and (bit_patterns.flat[:64] == first_element).all()
        and (bit_patterns == first_element).all()
    )


def is_large_array(array: Array) -> bool:
    return array.size > MAX_LISTED_ELEMENT_COUNT and array.dtype.kind != "O" and not is_splat(array)


def format_array(array: Array) -> str:
    if array.size == 0:
        return ""
    if is_splat(array):
        return _format_elements(array.flat[:1])[0]
    # MLIR bit-packs hexadecimal booleans and xDSL does not, so booleans are always listed.
    if array.size > MAX_LISTED_ELEMENT_COUNT and array.dtype.kind not in "Ob":
        return f'"0x{array.tobytes().hex()}"'
    return _format_nested_lists(_format_elements(array.ravel()), array.shape, ", ")


def _format_nested_lists(element_texts: list[str], shape: tuple[int, ...], separator: str) -> str:
    for size in reversed(shape):
        element_texts = [
            f"[{separator.join(element_texts[start_index : start_index + size])}]"
            for start_index in range(0, len(element_texts), size)
        ]
    return element_texts[0]


def _format_elements(vector: Array) -> list[str]:
    if vector.dtype.kind == "O":
        return [quote_string(element) for element in vector]
    if vector.dtype.kind == "b":
        return ["true" if element else "false" for element in vector.tolist()]
    if vector.dtype.kind == "c":
        component_texts = zip(_format_floats(vector.real), _format_floats(vector.imag))
        return [f"({real},{imaginary})" for real, imaginary in component_texts]
    return (
        _format_floats(vector)
        if is_float(vector.dtype)
        else [str(int(element)) for element in vector.tolist()]
    )


def _format_floats(vector: Array) -> list[str]:
    """Format each element as the shortest decimal that round-trips, or as hexadecimal bits."""
    unsigned_dtype = f"u{vector.itemsize}"
    with np.errstate(all="ignore"):
        decimal_values = [float(str(element)) for element in vector]
        round_trip_bits = (
            np.array(decimal_values).astype(vector.dtype).view(unsigned_dtype).tolist()
        )
    return [
        _format_decimal(value)
        if bits == parsed_bits and isfinite(value)
        else f"0x{bits:0{2 * vector.itemsize}X}"
        for value, bits, parsed_bits in zip(
            decimal_values, vector.view(unsigned_dtype).tolist(), round_trip_bits
        )
    ]


def _format_decimal(value: float) -> str:
    text = repr(value)
    return text if "." in text else text.replace("e", ".0e")  # MLIR requires a decimal point


def parse_hex_array(hex_digits: str, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Parse the `hex_digits` of `dense<"0x...">`. Raises ValueError if they are invalid."""
    try:
        raw_bytes = unhexlify(hex_digits)
    except ValueError:
        raise ValueError(
            f"a quoted tensor literal must be pairs of hexadecimal digits, got 0x{hex_digits[:40]}"
        ) from None
    element_count = prod(shape)
    if dtype.kind == "b" and element_count > 1 and len(raw_bytes) == (element_count + 7) // 8:
        packed_bits = np.frombuffer(raw_bytes, np.uint8)
        return (
            np.unpackbits(packed_bits, count=element_count, bitorder="little")
            .view(dtype)
            .reshape(shape)
        )
    if len(raw_bytes) == dtype.itemsize:
        return _make_splat(decode_bytes(raw_bytes, dtype), shape)
    if len(raw_bytes) != element_count * dtype.itemsize:
        raise ValueError(
            f"the type requires {element_count * dtype.itemsize} bytes, got {len(raw_bytes)}"
        )
    return decode_bytes(raw_bytes, dtype).reshape(shape)


def parse_array(literal_text: str, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Parse a splat element or nested lists. Raises ValueError if `literal_text` is invalid."""
    if "//" in literal_text:
        literal_text = _COMMENT_PATTERN.sub(lambda match: match[1] or "", literal_text)
    tokens = _ELEMENT_PATTERN.findall(literal_text)
    bracket_structure = "".join(_ELEMENT_PATTERN.sub("x", literal_text).split())
    element_template = "(x,x)" if dtype.kind == "c" else "x"
    if bracket_structure == element_template:
        return _make_splat(_parse_elements(tokens, dtype), shape)
    element_count = prod(shape)
    if len(tokens) != element_count * element_template.count("x"):
        actual_count = len(tokens) // element_template.count("x")
        raise ValueError(f"the type requires {element_count} elements, got {actual_count}")
    if element_count:
        is_well_nested = bracket_structure == _format_nested_lists(
            [element_template] * element_count, shape, ","
        )
    else:
        is_well_nested = not bracket_structure.strip("[],")
    if not is_well_nested:
        raise ValueError(f"the literal's brackets and commas do not match the shape {list(shape)}")
    return _parse_elements(tokens, dtype).reshape(shape)


def _make_splat(element: Array, shape: tuple[int, ...]) -> Array:
    byte_count = prod(shape) * element.itemsize
    if byte_count > MAX_SPLAT_BYTES:
        raise ValueError(
            f"a constant of {byte_count:,} bytes exceeds the limit of {MAX_SPLAT_BYTES:,}"
        )
    return np.broadcast_to(element.reshape(()), shape)


def _parse_elements(tokens: list[str], dtype: DType) -> Array:
    if dtype.kind == "O":
        for token in tokens:
            if not token.startswith('"'):
                raise ValueError(f"expected a string in quotes, got {token[:40]}")
        return np.array([unquote_string(token) for token in tokens], dtype)
    if dtype.kind == "c":
        return _parse_floats(tokens, np.dtype(f"f{dtype.itemsize // 2}")).view(dtype)
    if is_float(dtype):
        return _parse_floats(tokens, dtype)
    if dtype.kind == "b":
        tokens = [{"true": "1", "false": "0"}.get(token, token) for token in tokens]
        return np.array([_parse_integer(token, 0, 2) for token in tokens], dtype)
    element_type = get_element_type(dtype)
    # As in MLIR, a signless integer may be written as the unsigned number with the same bits.
    lower_bound = (
        0 if element_type.numpy_name.startswith("u") else -(1 << element_type.bit_width - 1)
    )
    upper_bound = 1 << element_type.bit_width
    bit_patterns = [
        _parse_integer(token, lower_bound, upper_bound) % upper_bound for token in tokens
    ]
    return np.array(bit_patterns, f"u{dtype.itemsize}").view(dtype)


def _parse_integer(token: str, lower_bound: int, upper_bound: int) -> int:
    if not _INTEGER_PATTERN.fullmatch(token):
        raise ValueError(f"expected an integer, got {token[:40]}")
    value = int(token, 16 if "x" in token else 10)
    if not lower_bound <= value < upper_bound:
        raise ValueError(
            f"{token} does not fit the element type, whose range is [{lower_bound}, {upper_bound})"
        )
    return value


def _parse_floats(tokens: list[str], dtype: DType) -> Array:
    hex_token_by_index = {
        index: token for index, token in enumerate(tokens) if not _DECIMAL_PATTERN.fullmatch(token)
    }
    float64_values = np.array(
        [0.0 if index in hex_token_by_index else float(token) for index, token in enumerate(tokens)]
    )
    with np.errstate(all="ignore"):
        parsed_values = float64_values.astype(dtype)
    for index, token in hex_token_by_index.items():
        if not token.startswith("0x"):
            raise ValueError(f"expected a number, got {token[:40]}")
        parsed_values.view(f"u{dtype.itemsize}")[index] = _parse_integer(
            token, 0, 1 << get_element_type(dtype).bit_width
        )
    return parsed_values
