"""The MLIR frontend. The parser is imported lazily, because ONNX input does not use it."""

import re
from io import BytesIO, TextIOWrapper
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Location

from opt_tool.dialects.core.constants.weights_file import FORMAT_VERSION
from opt_tool.dialects.core.diagnostics import InputError, TextError

_FORMAT_HEADER_PATTERN = re.compile(r"\s*// opt-tool format ([0-9]{1,9})\b")


def decode_text(data: bytes) -> str:
    try:
        return TextIOWrapper(BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(
            f"not MLIR text: byte {error.start} is not UTF-8 (ONNX input requires the suffix .onnx)"
        ) from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error


def is_blank_text(text: str) -> bool:
    """Whether `text` contains only whitespace and comments."""
    from opt_tool.frontends.mlir.lexer import WHITESPACE_PATTERN

    return re.fullmatch(WHITESPACE_PATTERN, text) is not None


def parse_module(text: str, name: str = "<text>", first_line: int = 1) -> ModuleOp:
    """Parse `text` without verifying it. Weights files are resolved relative to the path `name`."""
    from opt_tool.frontends.mlir.line_cache import LineCachingParser
    from opt_tool.frontends.mlir.parser import NESTING_ERROR_MESSAGE

    start_location = Location(name, first_line, 1)
    if (header_match := _FORMAT_HEADER_PATTERN.match(text)) and int(
        header_match[1]
    ) != FORMAT_VERSION:
        message = f"the IR has format {header_match[1]}, but opt-tool reads format {FORMAT_VERSION}"
        raise TextError(message, start_location)
    if text.startswith("version https://git-lfs"):
        raise TextError("the file is a Git LFS pointer; run `git lfs pull`", start_location)
    parser = LineCachingParser(text, name, first_line)
    try:
        return parser.parse_file()
    except ParseError as error:
        message, offset = error.msg, error.span.start
    except RecursionError:  # in syntax that bypasses the depth counter, such as affine maps
        message, offset = NESTING_ERROR_MESSAGE, parser.pos
    except (VerifyException, ValueError, ArithmeticError, NotImplementedError) as error:
        # xDSL's attributes validate their parameters on construction.
        message, offset = str(error).strip().partition("\n")[0] or "not supported", parser.pos
    raise TextError(message[:300], parser.get_position(offset))
