"""The compact table that combines the main columns of the bytes, time and latency rows."""

from collections.abc import Mapping
from dataclasses import replace

from tables import Table, format_columns

OVERVIEW_COLUMNS = {  # benchmark row: {title in the row's table: title in the overview}
    "bytes": {"opt-tool .mlir": "bytes", "best peer": "best peer"},
    "time": {
        "opt-tool .tflite": "to `.tflite`",
        "onnx2tf": "onnx2tf",
        "opt-tool .mlir": "to `.mlir`",
        "onnxslim": "onnxslim",
        "ONNX Runtime": "ONNX Runtime",
    },
    "latency": {
        "opt-tool .tflite": "latency",
        "opt-tool --fast-math": "`--fast-math`",
        "onnx2tf": "onnx2tf's",
        "ONNX Runtime": "ONNX Runtime's",
        "OpenVINO": "OpenVINO's",
        "at peak": "at peak",
    },
}


def format_overview(tables: Mapping[str, Table]) -> str:
    """Format the overview of `tables`, or return "" if it has no row of OVERVIEW_COLUMNS."""
    columns = []
    for row_name, overview_titles in OVERVIEW_COLUMNS.items():
        for title, overview_title in overview_titles.items() if row_name in tables else ():
            column = tables[row_name].get_column(title)
            format_spec = ".3g" if row_name == "latency" else column.format_spec
            columns.append(replace(column, title=overview_title, format_spec=format_spec))
    return format_columns(columns) if columns else ""
