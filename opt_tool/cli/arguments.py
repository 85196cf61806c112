"""Definition and validation of the command-line options."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from opt_tool.version import __version__


class _ArgumentParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parse_input_shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    from opt_tool.transforms.input_shapes import parse_input_shape

    try:
        return parse_input_shape(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _parse_dim(text: str) -> tuple[str, int]:
    from opt_tool.transforms.input_shapes import parse_dim

    try:
        return parse_dim(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _parse_signature(text: str) -> tuple[str, dict[str, int]]:
    signature_name, _, dims_text = text.partition(":")
    dim_assignments = (
        [_parse_dim(dim_text) for dim_text in dims_text.split(",")] if dims_text else []
    )
    if len(sizes_by_dim := dict(dim_assignments)) < len(set(dim_assignments)):
        raise ArgumentTypeError(f"'{text}' specifies conflicting sizes for a dimension")
    return signature_name, sizes_by_dim


def _parse_tolerance(text: str) -> float:
    try:
        tolerance = float(text)
    except ValueError:
        tolerance = math.nan
    if not 0 <= tolerance < math.inf:
        raise ArgumentTypeError(f"expected a finite, non-negative number, got '{text}'")
    return tolerance


def _parse_path(text: str) -> Path | None:
    return None if text == "-" else Path(text)


def _create_parser() -> ArgumentParser:
    parser = _ArgumentParser(
        prog="opt-tool",
        usage="opt-tool [INPUT] [--pass PIPELINE]... [-o OUTPUT] [options]",
        description="Compile ONNX models for channels-last runtimes.",
        epilog="example: opt-tool model.onnx --check -o model.tflite",
        allow_abbrev=False,
        add_help=False,
    )
    # Add arguments through groups: ArgumentParser.add_argument creates a help formatter, whose
    # imports are slow.
    parser.add_argument_group("positional arguments").add_argument(
        "input",
        metavar="INPUT",
        nargs="?",
        type=_parse_path,
        help="the .onnx, .onnxtxt or .mlir file; - or no argument reads MLIR from standard input",
    )
    add_argument = parser.add_argument_group("options").add_argument
    add_argument("-h", "--help", action="help", help="show this help message and exit")
    add_argument(
        *("-p", "--pass", "--passes"),
        dest="passes",
        metavar="PIPELINE",
        action="append",
        default=[],
        help="passes to run, such as 'layout-nhwc{io=keep}'; may be repeated",
    )
    add_argument(
        "-o", "--output", type=_parse_path, help="the output path (default: standard output)"
    )
    add_argument(
        *("-t", "--target"),
        metavar="mlir|onnx|tflite|nn",
        help="the output format (default: the extension of OUTPUT, else mlir)",
    )
    add_argument(
        "--input-shape",
        metavar="NAME=1x3x224x224",
        type=_parse_input_shape,
        action="append",
        default=[],
        help="set an input's shape, in ONNX order; ? keeps a dimension dynamic; may be repeated",
    )
    add_argument(
        "--dim",
        metavar="NAME=SIZE",
        type=_parse_dim,
        action="append",
        default=[],
        help="set the size of the symbolic dimension NAME in all inputs; may be repeated",
    )
    add_argument(
        "--signature",
        metavar="NAME:DIM=SIZE,...",
        type=_parse_signature,
        action="append",
        default=[],
        help="add the signature NAME, with static dimensions, to a .tflite file; may be repeated",
    )
    add_argument(
        "--profile",
        choices=("cpu", "gpu"),
        help="optimize a .tflite file for the CPU (default) or for LiteRT's GPU accelerator",
    )
    add_argument(
        "--fast-math",
        action="store_true",
        help="allow faster rewrites that change floating-point results or increase weight size",
    )
    add_argument(
        "--check", action="store_true", help="fail unless the outputs match those of INPUT"
    )
    add_argument(
        "--check-inputs",
        metavar="FILE.npz",
        type=Path,
        help="run --check on the input arrays in FILE.npz",
    )
    add_argument(
        "--check-tolerance",
        metavar="FRACTION",
        type=_parse_tolerance,
        help="run --check with a tolerance relative to each output's maximum absolute value",
    )
    add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="write a compilation report to FILE (.json or .html)",
    )
    add_argument(
        "--remarks",
        action="store_true",
        help="print the cause of each remaining transpose and undelegated operator on stderr",
    )
    add_argument(
        "--load-pass",
        metavar="FILE.py",
        type=Path,
        action="append",
        default=[],
        help="execute FILE.py and register the passes that it defines; may be repeated",
    )
    add_argument(
        "--list-tensors",
        action="store_true",
        help="list the type, shape and name of each tensor, instead of writing the model",
    )
    add_argument("--list-passes", action="store_true", help="list the passes with their options")
    add_argument("--version", action="version", version=f"opt-tool {__version__}")
    add_argument = parser.add_argument_group("quantization").add_argument
    add_argument(
        "--quantize",
        metavar="fp16|int8|int8-full|int4",
        help="fp16: float16 weights; int8: lowest latency; int8-full: integer operators only; "
        "int4: smallest file size",
    )
    add_argument(
        "--calibration",
        metavar="FILE.npz",
        type=Path,
        help="samples of each input, stacked on a new leading axis, in ONNX order",
    )
    add_argument(
        "--min-snr",
        metavar="DB",
        type=float,
        help="the minimum signal-to-noise ratio of every output (default: 20)",
    )
    add_argument(
        "--int8-io", action="store_true", help="with int8-full, also quantize inputs and outputs"
    )
    add_argument = parser.add_argument_group("IR debugging and testing").add_argument
    for flag, help_text in {
        "--print-op-generic": "print every op in MLIR's generic syntax",
        "--elide-weights": "omit large tensors; the printed IR cannot be parsed",
        "--print-between-passes": "print the IR after each stage, on standard error",
        "--debug-rules": "print why each rewrite rule did not match, on standard error",
        "--time-passes": "print the duration of each stage, on standard error",
        "--split-input-file": "process each chunk between // ----- lines separately",
        "--verify-diagnostics": "verify errors and warnings against expected-error comments",
    }.items():
        add_argument(flag, action="store_true", help=help_text)
    return parser


def parse_arguments(argv: Sequence[str]) -> Namespace:
    parser = _create_parser()
    arguments, unknown_arguments = parser.parse_known_args(argv)
    for argument in unknown_arguments:
        if argument.startswith("-"):
            from opt_tool.dialects.core.diagnostics import format_unknown_name

            known_options = parser._option_string_actions
            parser.error(format_unknown_name("option", argument.partition("=")[0], known_options))
    if unknown_arguments:
        parser.error(f"expected only one input, got the extra argument '{unknown_arguments[0]}'")
    has_output_options = arguments.output or arguments.target or arguments.report
    if arguments.list_tensors and (has_output_options or arguments.quantize is not None):
        parser.error("--list-tensors cannot be combined with -o, -t, --report or --quantize")
    shapes_by_input = dict(arguments.input_shape)
    for name, shape in arguments.input_shape:
        if shapes_by_input[name] != shape:
            parser.error(f"--input-shape specifies conflicting shapes for '{name}'")
    arguments.input_shape = shapes_by_input
    sizes_by_dim = dict(arguments.dim)
    for name, size in arguments.dim:
        if sizes_by_dim[name] != size:
            parser.error(
                f"--dim specifies conflicting sizes {size} and {sizes_by_dim[name]} for '{name}'"
            )
    arguments.dim = sizes_by_dim
    dims_by_signature = dict(arguments.signature)
    if len(dims_by_signature) < len(arguments.signature):
        signature_names_text = ", ".join(name for name, _ in arguments.signature)
        parser.error(f"--signature names must be unique, got {signature_names_text}")
    arguments.signature = dims_by_signature
    has_quantization_options = (
        arguments.calibration or arguments.min_snr is not None or arguments.int8_io
    )
    if has_quantization_options and arguments.quantize is None:
        parser.error("--calibration, --min-snr and --int8-io require --quantize")
    arguments.check |= arguments.check_inputs is not None or arguments.check_tolerance is not None
    return arguments
