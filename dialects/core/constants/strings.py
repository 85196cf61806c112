"""MLIR string literals, which can contain arbitrary bytes."""

import re

STRING_PATTERN = r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
"""The quantifiers are possessive, to avoid exponential backtracking on an unterminated string."""

_ESCAPE_PATTERN = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BYTE_BY_NAMED_ESCAPE = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}


def quote_string(value: str | bytes) -> str:
    """Quote `value`, escaping only quotes, backslashes and non-printable characters."""
    escaped_text = value if isinstance(value, str) else value.decode(errors="surrogateescape")
    escaped_text = escaped_text.replace("\\", "\\\\").replace('"', "\\22")
    if not escaped_text.isprintable():
        escaped_text = "".join(
            character if character.isprintable() else _escape_character(character)
            for character in escaped_text
        )
    return f'"{escaped_text}"'


def _escape_character(character: str) -> str:
    return "".join(f"\\{byte:02X}" for byte in character.encode(errors="surrogateescape"))


def decode_text(data: bytes) -> str | bytes:
    """Decode UTF-8. Invalid `data` is returned unchanged."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def unquote_string(literal: str) -> str | bytes:
    """Decode `literal`, a match of `STRING_PATTERN`. Returns bytes for invalid UTF-8."""
    if "\\" not in literal:
        return literal[1:-1]
    unescaped_bytes = _ESCAPE_PATTERN.sub(
        lambda match: _BYTE_BY_NAMED_ESCAPE.get(match[1]) or bytes([int(match[1], 16)]),
        literal[1:-1].encode(),
    )
    return decode_text(unescaped_bytes)
