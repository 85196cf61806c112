"""Parsing of binary and textual ONNX files."""

import re
from codecs import BOM_UTF8
from pathlib import Path

from google.protobuf.message import DecodeError
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.lexer import Location

from opt_tool.dialects.core.diagnostics import InputError, TextError
from opt_tool.dialects.core.input_files import read_file
from opt_tool.dialects.onnx.protos import pb
from opt_tool.frontends.onnx.model import import_model
from opt_tool.frontends.onnx.nodes import decode_name
from opt_tool.frontends.onnx.storage import TensorStorage
from opt_tool.frontends.onnx.wire import strip_weights

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_SYNTAX_ERROR_PATTERN = re.compile(
    r"\[ParseError at position \(line: (?P<line>\d+) column: (?P<column>\d+)\)\]\n"
    r"Error context: [^\n]*\n(?P<message>.*)",
    re.DOTALL,
)


def read_model(path: Path) -> ModuleOp:
    """Import `path` as ONNX text if its suffix is `.onnxtxt`, and as binary ONNX otherwise."""
    try:
        file_data = read_file(path)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error
    if not file_data:
        raise InputError("the file is empty")
    if file_data[: len(_LFS_POINTER_PREFIX)] == _LFS_POINTER_PREFIX:
        raise InputError("the file is a Git LFS pointer, not a model; run 'git lfs pull'")
    if path.suffix.lower() == ".onnxtxt":
        return import_model(_parse_text_model(file_data, path), TensorStorage(path))
    return import_model(_parse_binary_model(file_data), TensorStorage(path, file_data))


def _parse_binary_model(file_data: memoryview) -> pb.ModelProto:
    try:
        return pb.ModelProto.FromString(strip_weights(file_data))
    except (DecodeError, IndexError, ValueError) as error:
        raise InputError("the file is truncated, or is not an ONNX model") from error


def _parse_text_model(file_data: memoryview, path: Path) -> pb.ModelProto:
    from onnx import parser

    try:
        return parser.parse_model(str(file_data, "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"the file is not UTF-8 text (byte {error.start})") from error
    except DecodeError as error:
        raise InputError(
            "the nesting of graphs or types exceeds protobuf's recursion limit"
        ) from error
    except (parser.ParseError, ValueError) as error:
        error_text = decode_name(error.args[0])
        if (match := _SYNTAX_ERROR_PATTERN.match(error_text)) is None:
            raise InputError(error_text) from error
        message = match["message"].strip().rstrip(".")[:200]
        line_number, column_number = int(match["line"]), int(match["column"])
        lines = bytes(file_data).removeprefix(BOM_UTF8).split(b"\n")
        line_bytes = b"".join(lines[line_number - 1 : line_number])  # ONNX counts columns in bytes
        text_before_error, text_from_error = (
            str(segment, "utf-8", "ignore")
            for segment in (line_bytes[: column_number - 1], line_bytes[column_number - 1 :])
        )
        if text_from_error and not (
            " " <= text_from_error[0] <= "~" or text_from_error[0] in "\t\r"
        ):
            message = f"unexpected character {text_from_error[0]!r}"
        location = Location(str(path), line_number, len(text_before_error) + 1)
        raise TextError(message[:1].lower() + message[1:], location) from error
