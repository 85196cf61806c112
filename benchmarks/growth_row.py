"""The benchmark row for the growth of opt-tool's time and memory with the node count."""

import onnx
from builds import Builder, show_progress
from graphs import GRAPH_GENERATORS
from models import read_model_description
from process import BenchmarkError, try_call
from tables import Column, Table, make_ratio_column, make_worst_metric
from tools import OPT_TOOL_MLIR

SIZE_FACTOR = 10
MAX_GROWTH_FACTOR = 12


def measure_growth(builder: Builder, family_names: list[str], node_count: int) -> Table:
    """Compile each of `family_names` with `node_count` nodes, and SIZE_FACTOR times as many."""
    time_columns, memory_columns = [], []
    for graph_node_count in (node_count, SIZE_FACTOR * node_count):
        time_columns.append(Column(f"seconds at {graph_node_count:,}", {}, is_opt_tool=True))
        memory_columns.append(Column(f"MB at {graph_node_count:,}", {}, ",.0f"))
        for family_name in family_names:
            show_progress(f"generating {family_name} of {graph_node_count:,} nodes")
            path = builder.scratch_directory / f"{family_name}_{graph_node_count}.onnx"
            onnx.save(GRAPH_GENERATORS[family_name](graph_node_count), path)
            build = try_call(
                builder.build_model, read_model_description(path, default_size=1), OPT_TOOL_MLIR
            )
            if isinstance(build, BenchmarkError):
                time_columns[-1].cells[family_name] = build
            else:
                time_columns[-1].cells[family_name] = build.usage.cpu_seconds
                memory_columns[-1].cells[family_name] = build.usage.peak_bytes / 1e6

    table = Table(f"Growth from {node_count:,} to {SIZE_FACTOR * node_count:,} nodes", [])
    for quantity_name, (small_graph_column, large_graph_column) in (
        ("time", time_columns),
        ("memory", memory_columns),
    ):
        factor_column = make_ratio_column(
            f"{quantity_name} factor", large_graph_column, small_graph_column
        )
        table.columns.extend([small_graph_column, large_graph_column, factor_column])
        label = f"Growth in {quantity_name}, worst graph"
        table.metrics.append(
            make_worst_metric(label, factor_column.get_numbers(), ("at most", MAX_GROWTH_FACTOR))
        )
    return table
