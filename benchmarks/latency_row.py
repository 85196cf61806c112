"""The benchmark row for the latency of compiled models, against onnx2tf and two other runtimes."""

from functools import partial
from pathlib import Path

import peers
from builds import Builder, show_progress
from kernel_profile import count_multiply_adds
from latency import ModelLoader, measure_latencies
from machine import measure_peak_multiply_add_rate
from models import Arrays, Model
from process import BenchmarkError, call_in_subprocess, try_call
from runtimes import OnnxRuntimeModel, OpenVinoModel
from tables import Cell, Column, Table, make_mean_metric, make_ratio_column, make_worst_metric
from tools import ONNX2TF_TOOL, OPT_TOOL_FAST_MATH, OPT_TOOL_TFLITE
from verify import check_runtime

MIN_MEAN_SPEEDUPS = {OPT_TOOL_TFLITE: 1.25, OPT_TOOL_FAST_MATH: 1.6}  # over onnx2tf's file
TFLITE_TOOLS = *MIN_MEAN_SPEEDUPS, ONNX2TF_TOOL
PEAK_COLUMN_TITLE = "at peak"


def _create_onnxruntime_loader(_builder: Builder, model: Model) -> ModelLoader:
    return partial(OnnxRuntimeModel, model)


def _create_openvino_loader(builder: Builder, model: Model) -> ModelLoader:
    peers_directory = builder.config.peers_directory
    package_directory = peers.get_package_directory(peers_directory, peers.OPENVINO_ENVIRONMENT)
    return partial(OpenVinoModel, model, package_directory)


LOADER_FACTORIES = {"ONNX Runtime": _create_onnxruntime_loader, "OpenVINO": _create_openvino_loader}


def measure_latency(builder: Builder, models: list[Model]) -> Table:
    columns = {tool.name: Column(tool.name, {}, ",.3f", tool.is_opt_tool) for tool in TFLITE_TOOLS}
    columns |= {
        title: Column(title, {}, ",.3f") for title in (*LOADER_FACTORIES, PEAK_COLUMN_TITLE)
    }
    for model in models:
        for title, cell in _measure_model_latencies(builder, model).items():
            columns[title].cells[model.name] = cell
        columns[PEAK_COLUMN_TITLE].cells[model.name] = try_call(_compute_peak_milliseconds, model)

    table = Table("Latency on one thread, milliseconds", list(columns.values()))
    for tool, min_mean_speedup in MIN_MEAN_SPEEDUPS.items():
        speedup_column = make_ratio_column(
            f"onnx2tf / {tool.name}", columns[ONNX2TF_TOOL.name], columns[tool.name]
        )
        table.columns.append(speedup_column)
        speedups = speedup_column.get_numbers()
        label = "Inference speed" if tool is OPT_TOOL_TFLITE else "With `--fast-math`"
        mean_target = "at least", min_mean_speedup
        table.metrics.extend(
            [
                make_mean_metric(f"{label}, over onnx2tf's file", speedups, mean_target),
                make_worst_metric(
                    f"{label}, over onnx2tf's file, worst model", speedups, ("at least", 1)
                ),
            ]
        )
        for title in (*LOADER_FACTORIES, PEAK_COLUMN_TITLE):
            ratios = make_ratio_column(title, columns[title], columns[tool.name]).get_numbers()
            baseline_name = "the float32 peak" if title == PEAK_COLUMN_TITLE else f"{title}'s"
            table.metrics.append(make_mean_metric(f"{label}, over {baseline_name}", ratios, None))
    return table


def _measure_model_latencies(builder: Builder, model: Model) -> dict[str, Cell]:
    """Return the milliseconds or the failure of each tool and runtime, by column title."""
    cells: dict[str, Cell] = {}
    tflite_files: dict[str, tuple[Path, Arrays]] = {}
    peer_runtimes: dict[str, tuple[ModelLoader, Arrays]] = {}
    for tool in TFLITE_TOOLS:
        try:
            build = builder.build_model(model, tool)
            tflite_files[tool.name] = build.path, build.feeds
        except BenchmarkError as failure:
            cells[tool.name] = failure
    show_progress(f"{model.name}: latency")
    for title, create_loader in LOADER_FACTORIES.items():
        try:
            loader, reference = create_loader(builder, model), builder.get_reference(model)
            call_in_subprocess(check_runtime, loader, reference)
            peer_runtimes[title] = loader, reference.feeds
        except BenchmarkError as failure:
            cells[title] = failure
    if not (titles := [*tflite_files, *peer_runtimes]):
        return cells
    try:
        latency_seconds = call_in_subprocess(
            measure_latencies, list(tflite_files.values()), list(peer_runtimes.values())
        )
    except BenchmarkError as failure:
        return cells | dict.fromkeys(titles, failure)
    return cells | {title: seconds * 1e3 for title, seconds in zip(titles, latency_seconds)}


def _compute_peak_milliseconds(model: Model) -> float | None:
    """Return the duration of the multiply-adds of `model` at peak rate, or None if it has none."""
    multiply_add_count = call_in_subprocess(count_multiply_adds, model.path, model.make_feeds())
    return multiply_add_count / measure_peak_multiply_add_rate() * 1e3 or None
