"""Quantize trained models to int8 with opt-tool, ai-edge-quantizer (AEQ) and ONNX Runtime (ORT).

Prints each file's SNR, and its size and latency relative to the float file, as Markdown.
The exit status is 1 if any opt-tool run failed.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when a process imports onnxruntime

from builds import show_progress
from latency import measure_latencies
from process import BenchmarkError, call_in_subprocess, try_call
from quantizers import BENCHMARKED_QUANTIZERS, QuantizationJob, compile_model
from run import add_common_arguments
from snr import compute_expected_outputs, measure_snr
from tables import Cell, Column, Table
from tools import ToolConfig

TABLE_FORMATS = {  # table key: (title, format specification)
    "snr": ("SNR of the worst output, dB", ".1f"),
    "size": ("Size over the float file", ".2f"),
    "latency": ("Latency over the float file", ".2f"),
}
MIN_FLOAT_SNR_DB = 60

ModelCells = dict[tuple[str, str], Cell]  # by table key and quantizer name


def measure_model(job: QuantizationJob) -> ModelCells:
    samples = call_in_subprocess(compute_expected_outputs, job.model_path)
    boundary = compile_model(job, job.model_path, job.float_model_path)
    snr_db, float_feeds = call_in_subprocess(measure_snr, job.float_model_path, boundary, samples)
    if snr_db < MIN_FLOAT_SNR_DB:
        raise BenchmarkError(
            f"the float model's SNR is {snr_db:.1f} dB, expected at least {MIN_FLOAT_SNR_DB} dB"
        )
    cells: ModelCells = {}
    for quantizer in BENCHMARKED_QUANTIZERS:
        show_progress(f"{job.model_path.stem}: {quantizer.name}")
        quantized_path = Path(tempfile.mkdtemp(dir=job.float_model_path.parent), "quantized.tflite")
        try:
            boundary = quantizer.quantize_model(job, quantized_path)
            snr_db, quantized_feeds = call_in_subprocess(
                measure_snr, quantized_path, boundary, samples
            )
            cells["snr", quantizer.name] = snr_db
            cells["size", quantizer.name] = (
                quantized_path.stat().st_size / job.float_model_path.stat().st_size
            )
            quantized_seconds, float_seconds = call_in_subprocess(
                measure_latencies,
                [(quantized_path, quantized_feeds), (job.float_model_path, float_feeds)],
            )
            cells["latency", quantizer.name] = quantized_seconds / float_seconds
        except BenchmarkError as failure:
            for table_key in TABLE_FORMATS:
                cells.setdefault((table_key, quantizer.name), failure)
    return cells


def build_table(table_key: str, cells_by_model: dict[str, ModelCells | BenchmarkError]) -> Table:
    title, format_spec = TABLE_FORMATS[table_key]
    table = Table(
        title,
        [
            Column(quantizer.name, {}, format_spec, quantizer.is_opt_tool)
            for quantizer in BENCHMARKED_QUANTIZERS
        ],
    )
    for model_name, cells in cells_by_model.items():
        for column in table.columns:
            is_failure = isinstance(cells, BenchmarkError)
            column.cells[model_name] = cells if is_failure else cells[table_key, column.title]
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, "contains NAME.onnx, NAME.calibration.npz, NAME.evaluation.npz")
    parser.add_argument("--min-snr", type=float, metavar="DB", help="passed to opt-tool")
    args = parser.parse_intermixed_args()
    model_names = args.names or sorted(
        model_path.stem for model_path in args.directory.glob("*.onnx")
    )
    if not model_names:
        parser.error(f"{args.directory} contains no .onnx files")
    for model_name in model_names:
        for suffix in (".onnx", ".calibration.npz", ".evaluation.npz"):
            if not (args.directory / f"{model_name}{suffix}").is_file():
                parser.error(f"{args.directory} has no {model_name}{suffix}")

    config = ToolConfig(shlex.split(args.command), args.peers.resolve())
    cells_by_model = {}
    for model_name in model_names:
        with tempfile.TemporaryDirectory() as scratch_directory:
            float_model_path = Path(scratch_directory, "float.tflite")
            job = QuantizationJob(
                config, args.directory / f"{model_name}.onnx", float_model_path, args.min_snr
            )
            cells_by_model[model_name] = try_call(measure_model, job)
    show_progress("")
    tables = {table_key: build_table(table_key, cells_by_model) for table_key in TABLE_FORMATS}
    print("\n\n".join(table.format_markdown() for table in tables.values()))
    if args.json:
        json_tables = {table_key: table.convert_to_json() for table_key, table in tables.items()}
        args.json.write_text(json.dumps(json_tables, indent=2) + "\n", encoding="utf-8")
    return int(any(table.opt_tool_failure_count for table in tables.values()))


if __name__ == "__main__":
    sys.exit(main())
