"""Benchmark rows for parsing and printing MLIR text, against stock xDSL."""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import peers
from builds import Builder, show_progress
from models import Model
from process import BenchmarkError, measure_command, try_call
from tables import Column, SummaryMetric, Table, make_ratio_column, make_sum_metric

SMALL_ROW_RUN_COUNT = 10
ROUND_TRIP_SCRIPT = Path(__file__).with_name("text_round_trip.py")
GENERIC_OP_PATTERN = re.compile(r'"(onnx\.\w+)"\(')

TRIVIAL_FUNCTION = "func.func @main(%x: f32) -> f32 {\n  func.return %x : f32\n}\n"
IMAGE_TYPE, KERNEL_TYPE = "tensor<1x8x12x16xf32>", "tensor<8x8x3x3xf32>"
RESIDUAL_BLOCK_FUNCTION = f"""
func.func @main_graph(%x: {IMAGE_TYPE}) -> {IMAGE_TYPE} {{
  %w = "onnx.Constant"() {{value = dense<0.125> : {KERNEL_TYPE}}} : () -> {KERNEL_TYPE}
  %none = "onnx.NoValue"() {{value}} : () -> none
  %conv = "onnx.Conv"(%x, %w, %none)
      {{group = 1 : si64, kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [1, 1]}}
      : ({IMAGE_TYPE}, {KERNEL_TYPE}, none) -> {IMAGE_TYPE}
  %relu = "onnx.Relu"(%conv) : ({IMAGE_TYPE}) -> {IMAGE_TYPE}
  %sum = "onnx.Add"(%relu, %x) : ({IMAGE_TYPE}, {IMAGE_TYPE}) -> {IMAGE_TYPE}
  func.return %sum : {IMAGE_TYPE}
}}
"""


def measure_small_text(builder: Builder) -> Table:
    """Compile three ops, as a lit test does, against xdsl-opt on a trivial function."""

    def time_opt_tool() -> float:
        input_path = _write_file(builder, "small.mlir", RESIDUAL_BLOCK_FUNCTION)
        command = [*builder.config.opt_tool_command, input_path, "--pass", "layout-nhwc"]
        return _measure_min_time(command, expected_text="barracuda.")

    def time_xdsl_opt() -> float:
        input_path = _write_file(builder, "trivial.mlir", TRIVIAL_FUNCTION)
        command = [_get_xdsl_program(builder, "xdsl-opt"), input_path]
        return _measure_min_time(command, expected_text="func.return")

    opt_tool_column = Column("opt-tool", {"small": try_call(time_opt_tool)}, ".3f", True)
    xdsl_column = Column("xdsl-opt", {"small": try_call(time_xdsl_opt)}, ".3f")
    ratio_column = make_ratio_column("opt-tool / xdsl-opt", opt_tool_column, xdsl_column)
    ratio = ratio_column.get_numbers().get("small")
    metric = SummaryMetric(f"Small .mlir, {ratio_column.title}", ratio, ("at most", 1.5))
    return Table("Small .mlir, CPU seconds", [opt_tool_column, xdsl_column, ratio_column], [metric])


def measure_model_text(builder: Builder, models: list[Model]) -> Table:
    """Time opt-tool and stock xDSL on the generic `onnx` IR of each of `models`."""
    op_count_column = Column("ops", {}, ",")
    opt_tool_column = Column("opt-tool", {}, ",.1f", is_opt_tool=True)
    xdsl_column = Column("xDSL", {}, ",.1f")
    for model in models:
        show_progress(f"{model.name}: text")
        with tempfile.TemporaryDirectory(dir=builder.scratch_directory) as ir_directory:
            ir_path = Path(ir_directory, "model.mlir")
            op_count = op_count_column.cells[model.name] = try_call(
                _write_generic_ir, builder, model, ir_path
            )
            for column in (opt_tool_column, xdsl_column):
                column.cells[model.name] = (
                    op_count
                    if isinstance(op_count, BenchmarkError)
                    else try_call(_measure_round_trip, builder, ir_path, column.is_opt_tool)
                )
    ratio_column = make_ratio_column("xDSL / opt-tool", xdsl_column, opt_tool_column)
    metric = make_sum_metric(
        "Speed of parsing and printing, over stock xDSL's",
        xdsl_column,
        opt_tool_column,
        ("at least", 2),
    )
    columns = [op_count_column, opt_tool_column, xdsl_column, ratio_column]
    return Table("Parsing and printing, CPU milliseconds", columns, [metric])


def _write_generic_ir(builder: Builder, model: Model, ir_path: Path) -> int:
    """Import `model`, write it to `ir_path`, and return its number of ops."""
    command = [*builder.config.opt_tool_command, model.path, "--print-op-generic", "-o", ir_path]
    measure_command(command)
    return len(GENERIC_OP_PATTERN.findall(ir_path.read_text(encoding="utf-8")))


def _measure_round_trip(builder: Builder, ir_path: Path, is_opt_tool: bool) -> float:
    """Return the minimum CPU milliseconds to parse and print `ir_path`, which must keep its ops."""
    python_path = sys.executable if is_opt_tool else _get_xdsl_program(builder, "python")
    command = [python_path, ROUND_TRIP_SCRIPT, "opt-tool" if is_opt_tool else "xdsl", ir_path]
    expected_ops = GENERIC_OP_PATTERN.findall(ir_path.read_text(encoding="utf-8"))
    run_seconds = []
    for _ in range(builder.repeat_count):
        seconds_text, _, printed_ir = measure_command(command)[1].partition("\n")
        if (printed_ops := GENERIC_OP_PATTERN.findall(printed_ir)) != expected_ops:
            raise BenchmarkError(
                f"the {len(printed_ops)} printed ops differ from the {len(expected_ops)} input ops"
            )
        run_seconds.append(float(seconds_text))
    return min(run_seconds) * 1e3


def _write_file(builder: Builder, file_name: str, mlir_text: str) -> Path:
    path = builder.scratch_directory / file_name
    path.write_text(mlir_text, encoding="utf-8")
    return path


def _get_xdsl_program(builder: Builder, program_name: str) -> Path:
    peers_directory = builder.config.peers_directory
    return peers.get_program_path(peers_directory, peers.XDSL_ENVIRONMENT, program_name)


def _measure_min_time(command: Sequence[object], expected_text: str) -> float:
    """Return the minimum CPU seconds of `command`, which must print `expected_text`."""
    show_progress(f"timing {command[0]}")
    run_seconds = []
    for _ in range(SMALL_ROW_RUN_COUNT):
        usage, stdout = measure_command(command)
        if expected_text not in stdout:
            raise BenchmarkError(f"the output of {command[0]} does not contain {expected_text!r}")
        run_seconds.append(usage.cpu_seconds)
    return min(run_seconds)
