"""The report as a self-contained HTML page without scripts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from xdsl.ir import Operation

from opt_tool.dialects import signature
from opt_tool.dialects.core.permutations import is_identity
from opt_tool.dialects.core.tensors import format_shape
from opt_tool.model import Model
from opt_tool.reporting.explanations import ConflictSide, Explanation
from opt_tool.reporting.gpu_section import render_delegation
from opt_tool.reporting.graph_rows import Row, build_rows
from opt_tool.reporting.graph_svg import render_graph, render_overview
from opt_tool.reporting.markup import (
    TIMES_SIGN,
    Content,
    Markup,
    format_times_signs,
    make_table,
    make_tag,
    render_wrappable_name,
)
from opt_tool.reporting.quantization_section import render_quantization
from opt_tool.reporting.summary import Report, build_report, get_explanations

_META_TAGS = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)

_NOT_OPTIMAL_NOTE = "The layout is not proved optimal: the graph exceeds the solver's work limits."


def render_page(model: Model, title: str) -> str:
    articles: list[Content] = [
        _prefix_ids(
            make_tag(
                "article",
                _render_model(signature_model, f"{title}: {signature_name}", is_signature=True),
            ),
            signature_index,
        )
        for signature_index, (signature_name, signature_model) in enumerate(
            model.signatures.items()
        )
    ]
    stylesheet = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = make_tag("head", _META_TAGS, make_tag("title", title), make_tag("style", stylesheet))
    body = make_tag("body", articles or _render_model(model, title))
    return f"<!DOCTYPE html>\n{make_tag('html', head, body, lang='en')}\n"


def _prefix_ids(markup: Markup, signature_index: int) -> Markup:
    """Prefix the ids and links in `markup` with `signature_index`.

    Text content cannot match the pattern, because its quotes are escaped.
    """
    return Markup(re.sub(r'( id="| href="#)', rf"\g<1>s{signature_index}-", markup))


def _render_model(model: Model, title: str, *, is_signature: bool = False) -> Content:
    explanations = get_explanations(model)
    report = build_report(model, explanations)
    graph_rows = build_rows(signature.get_main_function(model.module))
    numbers_by_transpose = {
        explanation.op: transpose_number
        for transpose_number, explanation in enumerate(explanations, 1)
    }
    quantization_summary = report.get("quantization")
    sections_by_heading: dict[str, Content] = {
        "Inputs and outputs": _render_port_table(report),
        "Warnings": [make_tag("p.warning", warning["message"]) for warning in report["warnings"]],
        "Transposes": _render_transposes(explanations, _RowLinks(graph_rows))
        if explanations
        else [],
        "Quantization": render_quantization(quantization_summary, has_signatures=is_signature)
        if quantization_summary
        else [],
        "GPU": render_delegation(report["gpu"]) if "gpu" in report else [],
        "Layers": make_tag("div.columns", _render_layer_counts(report["layers"])),
        "Graph": [
            make_tag("p.aside", "Constants, reshapes, size arithmetic and unit axes are omitted."),
            render_graph(graph_rows, numbers_by_transpose),
        ],
    }
    visible_sections = {
        heading: content for heading, content in sections_by_heading.items() if content
    }
    section_ids_by_heading = {heading: heading.split()[0].lower() for heading in visible_sections}
    return [
        make_tag("h1", title, make_tag("small", f"opt-tool {report['version']}")),
        make_tag("div.figures", _render_statistics(report, explanations)),
        make_tag("p.aside", _NOT_OPTIMAL_NOTE) if report["optimal"] is False else [],
        render_overview(graph_rows),
        make_tag(
            "nav",
            (
                make_tag("a", heading, href=f"#{section_ids_by_heading[heading]}")
                for heading in visible_sections
            ),
        ),
        (
            make_tag(
                "section",
                make_tag("h2", section_heading),
                content,
                id=section_ids_by_heading[section_heading],
            )
            for section_heading, content in visible_sections.items()
        ),
    ]


def _render_statistics(report: Report, explanations: Sequence[Explanation]) -> Iterator[Markup]:
    original_counts, compiled_counts = report["layers"]["before"], report["layers"]["after"]
    original_transpose_count = sum(
        op_count
        for op_name, op_count in original_counts.items()
        if op_name.lower().endswith(".transpose")
    )
    is_dynamic = any(
        explanation.is_dynamic or explanation.byte_count is None for explanation in explanations
    )
    bytes_caption = (
        "bytes transposed, with dynamic dimensions at 1" if is_dynamic else "bytes transposed"
    )
    for caption, statistic in {
        "layers": f"{sum(original_counts.values()):,} → {sum(compiled_counts.values()):,}",
        "transposes": f"{original_transpose_count:,} → {len(explanations):,}",
        bytes_caption: f"{report['transposed_bytes']:,}",
        "warnings": f"{len(report['warnings']):,}",
    }.items():
        yield make_tag("div", make_tag("b", statistic), caption)


def _render_port_table(report: Report) -> Markup:
    def render_row(port_direction: str, port_name: str, port: Report) -> Markup:
        shapes = (port["original_shape"], port["shape"])
        original_shape_text, compiled_shape_text = (
            format_shape(None) if shape is None else _format_dims(shape) for shape in shapes
        )
        is_permuted = not is_identity(port["perm"])
        transpose_expression = f"numpy.transpose(original, {port['perm']})"
        return make_tag(
            "tr",
            make_tag("td.aside", port_direction),
            make_tag("td", make_tag("code", port_name)),
            make_tag("td", port["type"]),
            make_tag("td", original_shape_text),
            make_tag(
                "td", make_tag("b", compiled_shape_text) if is_permuted else compiled_shape_text
            ),
            make_tag("td", make_tag("code", transpose_expression))
            if is_permuted
            else make_tag("td.aside", "unchanged"),
        )

    port_rows = (
        render_row(port_direction, *named_port)
        for port_direction in ("input", "output")
        for named_port in report[f"{port_direction}s"].items()
    )
    return make_table(("", "name", "type", "original shape", "compiled shape", "axes"), port_rows)


def _format_dims(shape: Sequence[object]) -> str:
    return f" {TIMES_SIGN} ".join("?" if dim is None else str(dim) for dim in shape) or "scalar"


class _RowLinks:
    """Links to the rows of the graph diagram."""

    def __init__(self, rows: Sequence[Row]):
        self._row_index_by_node = {
            row.node if isinstance(row.node, Operation) else (row.node_type, row.name): index
            for index, row in reversed(list(enumerate(rows)))
        }

    def make_link(self, row_key: Operation | tuple[str, str], *content: Content) -> Markup:
        row_index = self._row_index_by_node.get(row_key)
        return make_tag("a", content, href=None if row_index is None else f"#n{row_index}")


def _render_transposes(explanations: Sequence[Explanation], row_links: _RowLinks) -> Markup:
    def render_side(conflict_side: ConflictSide | None) -> Markup:
        if conflict_side is None:
            return make_tag("td.aside", "No node on this side constrains the order.")
        row_key = (
            conflict_side.node
            if isinstance(conflict_side.node, Operation)
            else (conflict_side.node_type, conflict_side.name)
        )
        name_link = row_links.make_link(row_key, render_wrappable_name(conflict_side.name))
        return make_tag(
            "td",
            make_tag("div", name_link),
            make_tag("b", conflict_side.node_type),
            " ",
            format_times_signs(conflict_side.description),
        )

    def render_row(transpose_number: int, explanation: Explanation) -> Markup:
        return make_tag(
            "tr",
            make_tag(
                "td",
                row_links.make_link(explanation.op, make_tag("b.badge", str(transpose_number))),
            ),
            make_tag(
                "td",
                make_tag("b", explanation.size_text),
                (
                    make_tag("div.aside.shape", format_times_signs(shape_text))
                    for shape_text in explanation.shape_texts
                ),
            ),
            render_side(explanation.upstream),
            render_side(explanation.downstream),
            make_tag(
                "td.suggestion"
                if explanation.suggestion.option or explanation.suggestion.is_certain
                else "td.aside",
                explanation.suggestion.text,
            ),
            id=f"t{transpose_number}",
        )

    headings = ("", "size", "upstream constraint", "downstream constraint", "suggested fix")
    rows = (
        render_row(*numbered_explanation) for numbered_explanation in enumerate(explanations, 1)
    )
    return make_table(headings, rows)


def _render_layer_counts(counts_by_phase: Mapping[str, Mapping[str, int]]) -> Iterator[Markup]:
    max_op_count = max(
        (op_count for op_counts in counts_by_phase.values() for op_count in op_counts.values()),
        default=1,
    )

    def render_row(op_name: str, op_count: int) -> Markup:
        bar = make_tag("i", style=f"width:{op_count / max_op_count:.0%}")
        return make_tag(
            "tr", make_tag("td", op_name), make_tag("td", f"{op_count:,}"), make_tag("td", bar)
        )

    for phase, op_counts in counts_by_phase.items():
        rows = (
            render_row(*name_and_count)
            for name_and_count in sorted(
                op_counts.items(), key=lambda name_and_count: -name_and_count[1]
            )
        )
        yield make_table((phase, f"{sum(op_counts.values()):,}", ""), rows)
