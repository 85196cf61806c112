"""Run opt-tool and its peers on a directory of ONNX models, and print ratios as Markdown.

A result counts only if it matches the original on ONNX Runtime with optimization off.
The exit status is 1 if opt-tool failed on any model, whether or not the targets are met.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when a process imports onnxruntime
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the peak throughput is measured on one thread

import model_rows
import text_rows
from builds import Builder, show_progress
from chart import render_bar_chart
from graphs import GRAPH_GENERATORS
from growth_row import measure_growth
from latency_row import measure_latency
from machine import describe_machine
from models import Model, find_models
from overview import format_overview
from tables import Results, Table, format_summary
from tools import ToolConfig

MODEL_ROWS = {  # `time` is first, because it runs all tools on a model consecutively
    "time": model_rows.measure_compile_time,
    "bytes": model_rows.measure_transposed_bytes,
    "latency": measure_latency,
    "memory": model_rows.measure_peak_memory,
    "text": text_rows.measure_model_text,
}
ROW_NAMES = [*MODEL_ROWS, "small", "growth"]
TIMED_ROW_NAMES = {"time", "memory"}  # these run the peers again, even with --keep


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(f"expected a positive integer, got {text}")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser, directory_help: str) -> None:
    default_peers_directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opt-tool" / "peers"
    )
    script_path = Path(sys.executable).with_name("opt-tool")
    command = shlex.quote(str(script_path)) if script_path.exists() else "opt-tool"

    add_argument = parser.add_argument
    add_argument("directory", type=Path, help=directory_help)
    add_argument("names", nargs="*", metavar="NAME", help="models to run (default: all)")
    add_argument("--command", default=command, help="the command that runs opt-tool")
    add_argument(
        "--peers",
        type=Path,
        default=default_peers_directory,
        metavar="DIR",
        help="the directory of the peers' environments",
    )
    add_argument("--json", type=Path, metavar="FILE", help="write all results as JSON")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, "contains .onnx files, and optionally a manifest.json")
    add_argument = parser.add_argument
    add_argument(
        "--heldout",
        type=Path,
        metavar="DIR",
        help="a second model set, summarized in its own column",
    )
    add_argument(
        "--rows",
        nargs="+",
        choices=ROW_NAMES,
        default=ROW_NAMES,
        help="the rows to measure (default: all)",
    )
    add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="cache the peers' files for the bytes and latency rows",
    )
    add_argument(
        "--repeat",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="use the minimum time of N compilations",
    )
    add_argument(
        "--size",
        type=parse_positive_int,
        default=64,
        metavar="N",
        help="the size of dynamic non-batch dimensions",
    )
    add_argument(
        "--graphs",
        nargs="+",
        choices=list(GRAPH_GENERATORS),
        default=list(GRAPH_GENERATORS),
        help="the graph families of the growth row",
    )
    add_argument(
        "--nodes",
        type=parse_positive_int,
        default=5000,
        metavar="N",
        help="the growth row compares N and 10 N nodes",
    )
    add_argument("--chart", type=Path, metavar="FILE", help="draw each model's ratios as SVG")
    return parser


def find_model_sets(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> dict[str, list[Model]]:
    """Return the selected models by set name. A set without selected models is omitted."""
    model_sets = {}
    for set_name, directory in {"tuning set": args.directory, "held out": args.heldout}.items():
        if directory is None:
            continue
        if not any(directory.glob("*.onnx")) and not (directory / "manifest.json").is_file():
            parser.error(f"{directory} contains no .onnx files")
        if models := find_models(directory, args.names, args.size):
            model_sets[set_name] = models
    found_names = {model.name for models in model_sets.values() for model in models}
    if unknown_names := [name for name in args.names if name not in found_names]:
        parser.error(f"no model is named {', '.join(unknown_names)}")
    return model_sets


def measure_rows(args: argparse.Namespace, model_sets: dict[str, list[Model]]) -> Results:
    """Measure the rows in `args.rows` on each of `model_sets`, and print each table."""
    config = ToolConfig(shlex.split(args.command), args.peers.resolve())
    should_reuse_cache = TIMED_ROW_NAMES.isdisjoint(args.rows)
    synthetic_rows = {
        "small": text_rows.measure_small_text,
        "growth": partial(measure_growth, family_names=args.graphs, node_count=args.nodes),
    }
    rows_by_set = {
        set_name: {name: partial(row, models=models) for name, row in MODEL_ROWS.items()}
        for set_name, models in model_sets.items()
    } | {"synthetic": synthetic_rows}

    results: dict[str, dict[str, Table]] = {}
    for set_name, rows in rows_by_set.items():
        with tempfile.TemporaryDirectory() as scratch_directory:
            builder = Builder(
                config, Path(scratch_directory), args.keep, should_reuse_cache, args.repeat
            )
            for row_name in filter(args.rows.__contains__, rows):
                table = results.setdefault(set_name, {})[row_name] = rows[row_name](builder)
                show_progress("")
                titled_table = replace(table, title=f"{table.title}: {set_name}")
                print(titled_table.format_markdown(), end="\n\n", flush=True)
    return results


def main() -> int:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    model_sets = find_model_sets(parser, args)
    machine_description = describe_machine()
    results = measure_rows(args, model_sets)

    for set_name, tables in results.items():
        if overview := format_overview(tables):
            print(f"## Model by model: {set_name}\n\n{overview}\n")
    print(f"## Summary\n\n{format_summary(results)}\n")
    print("\n".join(f"- {name}: {value}" for name, value in machine_description.items()))
    if args.json:
        json_results = {"machine": machine_description} | {
            set_name: {row_name: table.convert_to_json() for row_name, table in tables.items()}
            for set_name, tables in results.items()
        }
        args.json.write_text(json.dumps(json_results, indent=2) + "\n", encoding="utf-8")
    if args.chart:
        args.chart.write_text(render_bar_chart(results), encoding="utf-8")
    all_tables = (table for tables in results.values() for table in tables.values())
    return int(any(table.opt_tool_failure_count for table in all_tables))


if __name__ == "__main__":
    sys.exit(main())
