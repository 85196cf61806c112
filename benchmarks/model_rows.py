"""The benchmark rows that are measured on compiled models: bytes, compile time and memory."""

from collections.abc import Callable, Sequence

import transposed_bytes
from builds import Build, Builder
from models import Model
from process import call_in_subprocess, measure_command, try_call
from tables import (
    Column,
    Table,
    compute_ratio,
    make_ratio_column,
    make_sum_metric,
    make_worst_metric,
    zip_columns,
)
from tools import (
    ONNX2TF_TOOL,
    ONNXRUNTIME_TOOL,
    ONNXSLIM_TOOL,
    OPT_TOOL_MLIR,
    OPT_TOOL_NN,
    OPT_TOOL_ONNX,
    OPT_TOOL_TFLITE,
    Tool,
)

MAX_TRANSPOSED_BYTES_RATIO = 0.18
MIN_COMPILE_SPEEDUPS = {ONNX2TF_TOOL: 10, ONNXSLIM_TOOL: 3, ONNXRUNTIME_TOOL: 0.5}
OUTPUT_FORMAT_TOOLS = OPT_TOOL_MLIR, OPT_TOOL_ONNX, OPT_TOOL_TFLITE, OPT_TOOL_NN


def measure_transposed_bytes(builder: Builder, models: list[Model]) -> Table:
    def count_bytes(build: Build) -> int:
        match build.path.suffix:
            case ".mlir":
                options = "--print-op-generic", "--elide-weights"
                command = [*builder.config.opt_tool_command, build.path, *options]
                return transposed_bytes.count_ir_bytes(measure_command(command)[1])
            case ".tflite":
                count_file_bytes = transposed_bytes.count_tflite_bytes
            case _:
                count_file_bytes = transposed_bytes.count_onnx_bytes
        return call_in_subprocess(count_file_bytes, build.path, build.feeds)

    tools = OPT_TOOL_MLIR, OPT_TOOL_TFLITE, ONNX2TF_TOOL, ONNXSLIM_TOOL, ONNXRUNTIME_TOOL
    columns = _measure_columns(builder, models, tools, count_bytes, ",")
    manifest_column = Column(
        "manifest", {model.name: model.best_peer_bytes for model in models}, ","
    )
    best_peer_column = Column("best peer", {}, ",")
    for model in models:
        peer_columns = [columns[ONNX2TF_TOOL], manifest_column]
        # Channels-first tools are comparable only on models without spatial layers.
        if not transposed_bytes.has_spatial_layers(model.path):
            peer_columns += [columns[ONNXSLIM_TOOL], columns[ONNXRUNTIME_TOOL]]
        byte_counts = [column.get_numbers().get(model.name) for column in peer_columns]
        best_peer_column.cells[model.name] = min(
            (byte_count for byte_count in byte_counts if byte_count is not None), default=None
        )

    metrics = []
    for tool in (OPT_TOOL_MLIR, OPT_TOOL_TFLITE):
        label = f"Bytes transposed in `{tool.extension}`, over the best peer's"
        value_pairs = zip_columns(columns[tool], best_peer_column)
        ratios = {name: compute_ratio(*value_pair) for name, value_pair in value_pairs.items()}
        target = "at most", MAX_TRANSPOSED_BYTES_RATIO
        metrics += [
            make_sum_metric(label, columns[tool], best_peer_column, target),
            make_worst_metric(f"{label}, worst model", ratios, ("at most", 1)),
        ]
    ratio_column = make_ratio_column("ratio", columns[OPT_TOOL_MLIR], best_peer_column)
    return Table(
        "Bytes moved by transposes (onnxslim and ONNX Runtime stay channels-first)",
        [*columns.values(), manifest_column, best_peer_column, ratio_column],
        metrics,
    )


def measure_compile_time(builder: Builder, models: list[Model]) -> Table:
    tools = *OUTPUT_FORMAT_TOOLS, *MIN_COMPILE_SPEEDUPS
    columns = _measure_columns(builder, models, tools, lambda build: build.usage.cpu_seconds)
    metrics = [
        make_sum_metric(
            f"Compile speed to `{tool.extension}`, over {peer.name}'s",
            columns[peer],
            columns[tool],
            ("at least", min_speedup),
        )
        for peer, min_speedup in MIN_COMPILE_SPEEDUPS.items()
        for tool in OUTPUT_FORMAT_TOOLS
    ]
    speedup_column = make_ratio_column(
        "onnx2tf / opt-tool .tflite", columns[ONNX2TF_TOOL], columns[OPT_TOOL_TFLITE]
    )
    return Table("Compile time, CPU seconds", [*columns.values(), speedup_column], metrics)


def measure_peak_memory(builder: Builder, models: list[Model]) -> Table:
    tools = OPT_TOOL_MLIR, OPT_TOOL_TFLITE, ONNXSLIM_TOOL
    columns = _measure_columns(
        builder, models, tools, lambda build: build.usage.peak_bytes / 1e6, ",.0f"
    )
    table = Table("Peak memory, MB", list(columns.values()))
    for tool in (OPT_TOOL_MLIR, OPT_TOOL_TFLITE):
        ratio_column = make_ratio_column(
            f"onnxslim / {tool.name}", columns[ONNXSLIM_TOOL], columns[tool]
        )
        table.columns.append(ratio_column)
        label = f"onnxslim's peak memory over ours, to `{tool.extension}`, worst model"
        table.metrics.append(make_worst_metric(label, ratio_column.get_numbers(), ("above", 1)))
    return table


def _measure_columns(
    builder: Builder,
    models: list[Model],
    tools: Sequence[Tool],
    measure_build: Callable[[Build], float],
    format_spec: str = ",.2f",
) -> dict[Tool, Column]:
    """Run all `tools` on one model before the next, so that system load affects them equally."""

    def measure_cell(model: Model, tool: Tool) -> float:
        return measure_build(builder.build_model(model, tool))

    columns = {tool: Column(tool.name, {}, format_spec, tool.is_opt_tool) for tool in tools}
    for model in models:
        for tool, column in columns.items():
            column.cells[model.name] = try_call(measure_cell, model, tool)
    return columns
