"""The page's section on GPU delegation: operator counts, and the undelegated operators."""

from collections import defaultdict

from opt_tool.reporting.markup import Content, Markup, make_table, make_tag, render_wrappable_name
from opt_tool.reporting.summary import Report

_MAX_LISTED_NODE_COUNT = 5


def render_delegation(delegation: Report) -> Content:
    """Render `delegation`, the report's `gpu` object, with one table row for each reason."""
    operators_by_reason = defaultdict[str, list[Report]](list)
    for cpu_operator in delegation["not_delegated"]:
        operators_by_reason[cpu_operator["reason"]].append(cpu_operator)
    counts_text = f"{delegation['delegated']:,} of {delegation['operators']:,}"
    reason_rows = [
        _render_reason_row(reason, operators) for reason, operators in operators_by_reason.items()
    ]
    return [
        make_tag("div.figures", make_tag("div", make_tag("b", counts_text), "operators delegated")),
        make_table(("Operators on the CPU", "Reason", "Nodes"), reason_rows) if reason_rows else [],
    ]


def _render_reason_row(reason: str, cpu_operators: list[Report]) -> Markup:
    opcodes = dict.fromkeys(operator["operator"] for operator in cpu_operators)
    node_names = list(dict.fromkeys(filter(None, (operator["node"] for operator in cpu_operators))))
    omitted_node_count = len(node_names) - _MAX_LISTED_NODE_COUNT
    return make_tag(
        "tr",
        make_tag("td", f"{len(cpu_operators):,}: {', '.join(opcodes)}"),
        make_tag("td", reason),
        make_tag(
            "td",
            (
                make_tag("div", render_wrappable_name(name))
                for name in node_names[:_MAX_LISTED_NODE_COUNT]
            ),
            f"and {omitted_node_count:,} more" if omitted_node_count > 0 else [],
        ),
    )
