"""The graph diagram: an overview with one cell per layer, and a list with one row per layer.

Edges run in vertical lanes, as in a commit graph, so the diagram grows only in height.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush

from xdsl.ir import Operation

from opt_tool.dialects.core.tensors import get_shape
from opt_tool.reporting.descriptions import format_non_unit_dims
from opt_tool.reporting.graph_rows import Color, Row
from opt_tool.reporting.markup import Markup, format_times_signs, make_tag

_ROW_HEIGHT = 22  # as in page.css
_LANE_WIDTH = 13
_MAX_LANE_COUNT = 16
_LEGEND_LABELS_BY_COLOR: dict[Color, str] = {
    "channels-last": "channels-last map",
    "channels-first": "channels-first map",
    "features-last": "features innermost",
    "matrices": "stack of matrices",
    "onnx": "ONNX order",
    "any": "any order",
    "transpose": "transpose",
}


def render_overview(rows: Sequence[Row]) -> Markup:
    used_colors = {row.color for row in rows}
    legend = (
        make_tag(f"span.{color}", make_tag("i"), description)
        for color, description in _LEGEND_LABELS_BY_COLOR.items()
        if color in used_colors
    )
    cells = (
        make_tag(
            f"a.{row.color}", href=f"#n{index}", title=f"{row.node_type} {row.name}", tabindex=-1
        )
        for index, row in enumerate(rows)
    )
    return make_tag(
        "div",
        make_tag("p.legend", make_tag("span.aside", "A cell for each layer:"), legend),
        make_tag("div.map", cells),
    )


def render_graph(rows: Sequence[Row], numbers_by_transpose: Mapping[Operation, int]) -> Markup:
    """Render `rows`. `numbers_by_transpose` maps each transpose to its explanation number."""

    def render_row(row_index: int, row: Row) -> Markup:
        label: str = row.node_type
        if isinstance(row.node, Operation) and (
            transpose_number := numbers_by_transpose.get(row.node)
        ):
            label = make_tag("a", f"{label} {transpose_number}", href=f"#t{transpose_number}")
        return make_tag(
            f"div.row.{row.color}.{'' if isinstance(row.node, Operation) else 'port'}",
            make_tag("b", (make_tag("u") for _ in range(row.depth)), label),
            make_tag(
                "span",
                format_times_signs(format_non_unit_dims(get_shape(row.value))) if row.value else "",
            ),
            make_tag("code", row.name, title=row.name),
            id=f"n{row_index}",
        )

    return make_tag(
        "div.graph", _render_svg(rows), make_tag("div", map(render_row, range(len(rows)), rows))
    )


def _assign_lanes(rows: Sequence[Row], last_user_by_row: Mapping[int, int]) -> list[int]:
    """Return a lane index for each of `rows`.

    `last_user_by_row` maps a row index to the index of its last user, which releases the lane.
    """
    lanes, free_lanes, lane_count = list[int](), list[int](), 0
    for row_index, row in enumerate(rows):
        released_lanes = sorted(
            {
                lanes[source_index]
                for source_index in row.source_indices
                if last_user_by_row[source_index] == row_index
            }
        )
        if not released_lanes and not free_lanes:
            released_lanes, lane_count = [lane_count], lane_count + 1
        lanes.append(released_lanes.pop(0) if released_lanes else heappop(free_lanes))
        if row_index not in last_user_by_row:
            released_lanes.append(lanes[row_index])
        for lane in released_lanes:
            heappush(free_lanes, lane)
    return [min(lane, _MAX_LANE_COUNT - 1) for lane in lanes]


def _render_svg(rows: Sequence[Row]) -> Markup:
    last_user_by_row = {
        source_index: index for index, row in enumerate(rows) for source_index in row.source_indices
    }
    x_coordinates = [(lane + 1) * _LANE_WIDTH for lane in _assign_lanes(rows, last_user_by_row)]
    y_coordinates = [index * _ROW_HEIGHT + _ROW_HEIGHT // 2 for index in range(len(rows))]
    segments_by_color: dict[Color, list[str]] = defaultdict(list)

    def get_edge_color(source_index: int, user_index: int) -> Color:
        return rows[user_index if rows[source_index].color == "transpose" else source_index].color

    for source_index, user_index in last_user_by_row.items():
        x, y = x_coordinates[source_index], y_coordinates[source_index]
        vertical_segment = f"M{x} {y}V{y_coordinates[user_index - 1]}"
        segments_by_color[get_edge_color(source_index, user_index)].append(vertical_segment)
    for index, row in enumerate(rows):
        x, y = x_coordinates[index], y_coordinates[index]
        middle_y = y - _ROW_HEIGHT // 2
        for source_index in row.source_indices:
            source_x = x_coordinates[source_index]
            curve_segment = (
                f"M{source_x} {y - _ROW_HEIGHT}C{source_x} {middle_y} {x} {middle_y} {x} {y}"
            )
            segments_by_color[get_edge_color(source_index, index)].append(curve_segment)

    def render_markers() -> Iterator[Markup]:
        for row, x, y in zip(rows, x_coordinates, y_coordinates):
            if row.color == "transpose":
                yield make_tag(
                    "polygon.transpose", points=f"{x - 7},{y} {x},{y - 7} {x + 7},{y} {x},{y + 7}"
                )
            elif isinstance(row.node, Operation):
                yield make_tag(f"circle.{row.color}", cx=x, cy=y, r=4.5)
            else:
                yield make_tag(f"rect.{row.color}", x=x - 5, y=y - 5, width=10, height=10)

    return make_tag(
        "svg",
        (
            make_tag(f"path.{color}", d="".join(segments))
            for color, segments in segments_by_color.items()
        ),
        render_markers(),
        width=max(x_coordinates, default=0) + _LANE_WIDTH,
        height=len(rows) * _ROW_HEIGHT,
        aria_hidden="true",
    )
