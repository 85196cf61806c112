"""Parsing of constant tensors, with opt-tool's parser or xDSL's.

xDSL misparses some floats and expands splats, so the literal is read from the source text.
"""

import os
import re
from pathlib import Path

from xdsl.parser import AttrParser

from opt_tool.dialects.core.constants import literals
from opt_tool.dialects.core.constants.strings import STRING_PATTERN, unquote_string
from opt_tool.dialects.core.constants.weights_file import WeightsReader
from opt_tool.dialects.core.tensors import (
    MAX_RANK,
    Array,
    DType,
    get_tensor_spec,
    require_static_dim,
)
from opt_tool.dialects.core.xdsl_compat import get_token_text, resume_parsing

ELIDED_LITERAL = "dense_resource<__elided__>"
STORED_PREFIX = "#onnx.stored"

_HEX_START_PATTERN = re.compile(r'dense\s*<\s*"0x')
_HEX_END_PATTERN = re.compile(r'(?<!\\)"\s*>')
_DENSE_PATTERN = re.compile(rf'dense\s*<((?:[^">/]++|{STRING_PATTERN}|//.*+)*+)>')
_STORED_PATTERN = re.compile(
    rf"{STORED_PREFIX}<({STRING_PATTERN}), ([0-9]{{1,20}}), 0x([0-9A-Fa-f]{{1,8}})>"
)


def parse_optional_array(parser: AttrParser) -> Array | None:
    """Parse `dense<...> : type` or `#onnx.stored<...> : type`."""
    start_offset, keyword = parser.pos, get_token_text(parser)
    try:
        if keyword == "dense":
            return _parse_dense_tensor(parser)
        if keyword == STORED_PREFIX:
            return _parse_stored_tensor(parser)
    except ValueError as error:
        parser.raise_error(str(error), start_offset)
    if keyword in ("dense_resource", "sparse"):
        if parser.lexer.input.content.startswith(ELIDED_LITERAL, start_offset):
            parser.raise_error("these weights were elided, so the IR cannot be parsed")
        parser.raise_error(f"{keyword}<...> is not supported; write the tensor as dense<...>")
    return None


def _parse_dense_tensor(parser: AttrParser) -> Array:
    source_text, start_offset = parser.lexer.input.content, parser.pos
    if start_match := _HEX_START_PATTERN.match(source_text, start_offset):
        end_offset = source_text.find('"', start_match.end())  # faster than a regex
        if end_offset > 0 and (end_match := _HEX_END_PATTERN.match(source_text, end_offset)):
            dtype, shape = _parse_type(parser, end_match.end())
            if dtype.kind != "O":
                return literals.parse_hex_array(
                    source_text[start_match.end() : end_offset], dtype, shape
                )
    match = _DENSE_PATTERN.match(source_text, start_offset)
    if match is None:
        raise ValueError("malformed or unterminated dense<...>")
    return literals.parse_array(match[1], *_parse_type(parser, match.end()))


def _parse_stored_tensor(parser: AttrParser) -> Array:
    lexer_input = parser.lexer.input
    match = _STORED_PATTERN.match(lexer_input.content, parser.pos)
    if match is None:
        raise ValueError(f'expected {STORED_PREFIX}<"FILE", OFFSET, 0xCHECKSUM>')
    file_name = os.fsdecode(unquote_string(match[1]))
    dtype, shape = _parse_type(parser, match.end())
    if dtype.kind == "O":
        raise ValueError(f"a string tensor cannot be stored in weights file '{file_name}'")
    # Cached on the parser, which may be xDSL's, so that each file is read once.
    reader_by_file_name: dict[str, WeightsReader] = vars(parser).setdefault("weights_readers", {})
    if file_name not in reader_by_file_name:
        reader_by_file_name[file_name] = WeightsReader(
            Path(lexer_input.name).resolve().parent, file_name
        )
    return reader_by_file_name[file_name].read_tensor(
        int(match[2]), int(match[3], 16), dtype, shape
    )


def _parse_type(parser: AttrParser, text_offset: int) -> tuple[DType, tuple[int, ...]]:
    resume_parsing(parser, text_offset)
    parser.parse_punctuation(":", " and the type of the tensor")
    parsed_type = parser.parse_type()
    spec = get_tensor_spec(parsed_type)
    if spec is None or spec.shape is None or not spec.is_static:
        raise ValueError(
            "a constant requires a tensor type with a static shape and an ONNX element type,"
            f" got {parsed_type}"
        )
    if len(spec.shape) > MAX_RANK:
        raise ValueError(f"a constant of rank {len(spec.shape)} exceeds the limit of {MAX_RANK}")
    return spec.dtype, tuple(map(require_static_dim, spec.shape))
