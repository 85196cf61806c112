"""Renders each model's ratios as an SVG bar chart, with one panel per benchmark row."""

from html import escape

from tables import Results

PANELS_BY_ROW = {
    "bytes": ("ratio", "Bytes moved, over the best peer's", "shorter is better"),
    "time": ("onnx2tf / opt-tool .tflite", "Compile speed, over onnx2tf's", "longer is better"),
    "latency": (
        "onnx2tf / opt-tool .tflite",
        "Speed on LiteRT, over onnx2tf's",
        "longer is better",
    ),
}
"""For each benchmark row: the title of its ratio column, the panel title and a subtitle."""

LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH = 190, 250, 195
HEADER_HEIGHT, ROW_HEIGHT, BAR_HEIGHT = 46, 18, 12
BETTER_COLOR, EQUAL_COLOR, WORSE_COLOR = "#2a7f62", "#9aa0a8", "#c8553d"
EQUALITY_TOLERANCE = 0.05


def render_bar_chart(results: Results) -> str:
    """Render `results`. Bars within EQUALITY_TOLERANCE of 1 are gray; worse ones are red."""
    ratios_by_row: dict[str, dict[str, float]] = {}
    model_names: dict[str, None] = {}
    for set_index, (set_name, tables) in enumerate(results.items()):
        name_suffix = f" ({set_name})" if set_index else ""
        for row_name, (column_title, _, _) in PANELS_BY_ROW.items():
            if table := tables.get(row_name):
                model_names |= dict.fromkeys(name + name_suffix for name in table.columns[0].cells)
                ratios_by_row.setdefault(row_name, {}).update(
                    (name + name_suffix, ratio)
                    for name, ratio in table.get_column(column_title).get_numbers().items()
                )
    width, height = (
        LABEL_WIDTH + PANEL_WIDTH * len(ratios_by_row),
        HEADER_HEIGHT + ROW_HEIGHT * len(model_names) + 8,
    )
    svg_elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    y_offsets = {
        model_name: HEADER_HEIGHT + ROW_HEIGHT * model_index
        for model_index, model_name in enumerate(model_names)
    }
    svg_elements += [
        _render_text(LABEL_WIDTH - 10, top_y, model_name, 'text-anchor="end"')
        for model_name, top_y in y_offsets.items()
    ]
    for panel_index, (row_name, ratios) in enumerate(ratios_by_row.items()):
        left_x, (_, title, subtitle) = (
            LABEL_WIDTH + PANEL_WIDTH * panel_index,
            PANELS_BY_ROW[row_name],
        )
        pixels_per_unit = BAR_WIDTH / max([1, *ratios.values()])
        svg_elements += [
            _render_text(left_x, 6, title, 'font-weight="bold"'),
            _render_text(left_x, 22, subtitle),
        ]
        unit_ratio_x = left_x + pixels_per_unit
        svg_elements.append(
            f'<path d="M{unit_ratio_x:.1f} {HEADER_HEIGHT - 4}V{height - 6}" stroke="#bbb"/>'
        )
        for model_name, ratio in ratios.items():
            color = _get_color(ratio, is_lower_better=row_name == "bytes")
            size_attributes = f'width="{max(ratio * pixels_per_unit, 1):.1f}" height="{BAR_HEIGHT}"'
            svg_elements.append(
                f'<rect x="{left_x}" y="{y_offsets[model_name]}" {size_attributes} fill="{color}"/>'
            )
            svg_elements.append(
                _render_text(
                    left_x + ratio * pixels_per_unit + 5, y_offsets[model_name], f"{ratio:.2f}"
                )
            )
    return "\n".join([*svg_elements, "</svg>", ""])


def _get_color(ratio: float, *, is_lower_better: bool) -> str:
    if abs(ratio - 1) <= EQUALITY_TOLERANCE:
        return EQUAL_COLOR
    return BETTER_COLOR if (ratio < 1) == is_lower_better else WORSE_COLOR


def _render_text(x: float, top_y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{top_y + 10}" {attributes}>{escape(text)}</text>'
