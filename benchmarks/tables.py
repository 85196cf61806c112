"""Result tables, and their conversion to Markdown and JSON."""

import math
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from process import BenchmarkError, UnsupportedModelError

Cell = float | BenchmarkError | None  # None if the measurement does not apply
Target = tuple[str, float]  # a key of TARGET_COMPARISONS, and the threshold

TARGET_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt}
MAX_REASON_LENGTH = 160


@dataclass(frozen=True)
class SummaryMetric:
    """A ratio in the summary, and its target."""

    label: str
    ratio: float | None
    target: Target | None
    coverage: str = ""  # the models that the ratio is computed from

    @property
    def target_text(self) -> str:
        return "" if self.target is None else f"{self.target[0]} {self.target[1]:.3g}"


@dataclass(frozen=True)
class Column:
    title: str
    cells: dict[str, Cell]  # by model name
    format_spec: str = ",.2f"
    is_opt_tool: bool = False

    def get_numbers(self) -> dict[str, float]:
        return {name: cell for name, cell in self.cells.items() if isinstance(cell, int | float)}

    def get_failures(self) -> dict[str, BenchmarkError]:
        return {name: cell for name, cell in self.cells.items() if isinstance(cell, BenchmarkError)}

    def format_cell(self, model_name: str) -> str:
        cell = self.cells.get(model_name)
        if isinstance(cell, BenchmarkError):
            return "rejected" if isinstance(cell, UnsupportedModelError) else "fails"
        return "" if cell is None else format(cell, self.format_spec)


def zip_columns(numerator: Column, denominator: Column) -> dict[str, tuple[float, float]]:
    """Return the values of `numerator` and `denominator` for each model that has both."""
    denominator_values = denominator.get_numbers()
    return {
        model_name: (numerator_value, denominator_values[model_name])
        for model_name, numerator_value in numerator.get_numbers().items()
        if model_name in denominator_values
    }


def compute_ratio(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, where 0 / 0 is 1."""
    if denominator:
        return numerator / denominator
    return math.inf if numerator else 1.0


def make_ratio_column(title: str, numerator: Column, denominator: Column) -> Column:
    value_pairs = zip_columns(numerator, denominator)
    return Column(title, {name: x / y for name, (x, y) in value_pairs.items() if y})


def make_worst_metric(label: str, ratios: dict[str, float], target: Target) -> SummaryMetric:
    """Select the maximum of `ratios` if `target` is an upper bound, otherwise the minimum."""
    if not ratios:
        return SummaryMetric(label, None, target)
    select_worst = max if target[0] == "at most" else min
    model_name = select_worst(ratios, key=ratios.__getitem__)
    return SummaryMetric(label, ratios[model_name], target, model_name)


def make_mean_metric(label: str, ratios: dict[str, float], target: Target | None) -> SummaryMetric:
    """Compute the geometric mean of `ratios`."""
    mean_ratio = statistics.geometric_mean(ratios.values()) if ratios else None
    return SummaryMetric(label, mean_ratio, target, f"{len(ratios)} models")


def make_sum_metric(
    label: str, numerator: Column, denominator: Column, target: Target | None
) -> SummaryMetric:
    """Compute the ratio of the columns' sums, over the models that have a value in both."""
    value_pairs = zip_columns(numerator, denominator).values()
    if not value_pairs:
        return SummaryMetric(label, None, target)
    ratio = compute_ratio(*map(sum, zip(*value_pairs, strict=True)))
    return SummaryMetric(label, ratio, target, f"{len(value_pairs)} models")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    metrics: list[SummaryMetric] = field(default_factory=list)

    @property
    def opt_tool_failure_count(self) -> int:
        return sum(
            not isinstance(failure, UnsupportedModelError)
            for column in self.columns
            if column.is_opt_tool
            for failure in column.get_failures().values()
        )

    def get_column(self, title: str) -> Column:
        return {column.title: column for column in self.columns}[title]

    def is_target_met(self, metric: SummaryMetric) -> bool | None:
        """Compare `metric` with its target. Return False if the ratio omits an opt-tool failure."""
        if metric.target is None:
            return None
        if self.opt_tool_failure_count or metric.ratio is None:
            return False
        comparison, threshold = metric.target
        return bool(TARGET_COMPARISONS[comparison](metric.ratio, threshold))

    def format_metric(self, metric: SummaryMetric) -> str:
        ratio_text = "" if metric.ratio is None else f"{metric.ratio:.2f}"
        if self.opt_tool_failure_count:
            ratio_text += " **opt-tool fails**"
        elif self.is_target_met(metric) is False:
            ratio_text += " **missed**"
        return f"{ratio_text} ({metric.coverage})" if metric.coverage else ratio_text

    def format_markdown(self) -> str:
        failure_list = "\n".join(
            f"- {name}, {column.title}: {' '.join(str(failure).split())[:MAX_REASON_LENGTH]}"
            for column in self.columns
            for name, failure in column.get_failures().items()
        )
        sections = [f"## {self.title}", format_columns(self.columns), failure_list]
        return "\n\n".join(filter(None, sections))

    def convert_to_json(self) -> dict[str, Any]:
        columns = {
            column.title: column.get_numbers()
            | {name: {"failure": str(failure)} for name, failure in column.get_failures().items()}
            for column in self.columns
        }
        metrics = [vars(metric) | {"met": self.is_target_met(metric)} for metric in self.metrics]
        for metric in metrics:
            if metric["ratio"] == math.inf:  # JSON cannot represent infinity
                metric["ratio"] = "inf"
        return {"title": self.title, "columns": columns, "headlines": metrics}


Results = Mapping[str, Mapping[str, Table]]  # by model set, then by benchmark row


def format_columns(columns: Sequence[Column]) -> str:
    """Format `columns` as a Markdown table with one row per model."""
    rows = [[name, *(column.format_cell(name) for column in columns)] for name in columns[0].cells]
    return _format_markdown_table(["model", *(column.title for column in columns)], rows)


def format_summary(results: Results) -> str:
    """Format every metric of `results`, with one column per model set."""
    cells_by_metric: dict[tuple[str, str], dict[str, str]] = {}
    for set_name, tables in results.items():
        for table in tables.values():
            for metric in table.metrics:
                cells = cells_by_metric.setdefault((metric.label, metric.target_text), {})
                cells[set_name] = table.format_metric(metric)
    rows = [
        [label, *(cells.get(set_name, "") for set_name in results), target_text]
        for (label, target_text), cells in cells_by_metric.items()
    ]
    return _format_markdown_table(["", *results, "target"], rows)


def _format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *row_lines = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([header_line, "|---|" + "--:|" * (len(header) - 1), *row_lines])
