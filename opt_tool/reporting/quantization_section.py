"""The page's section on quantization: the accuracy, a chart of errors, and a table of layers."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from opt_tool.quantization.summary import Summary, describe_unmeasured_accuracy
from opt_tool.reporting.markup import Content, Markup, make_table, make_tag, render_wrappable_name

_LABELS_BY_PRECISION = {
    "static": "static int8",
    "dynamic": "dynamic-range int8",
    "weight-only": "weight-only int8",
    "int4": "blockwise int4",
    "int4-per-row": "per-row int4",
}
_CHART_CAPTIONS_BY_SNR_KEY = {
    "snr_db": "The lowest output SNR if only the bar's layer were quantized.",
    "weight_snr_db": "The SNR of each layer's rounded weights, not of the model's outputs.",
}
_TICK_INTERVAL_DB = 10
_MAX_TICK_COUNT = 8
_MAX_THRESHOLD_DISTANCE_DB = 40
"""The `--min-snr` line is drawn only if it is within this distance of the lowest SNR."""


def render_quantization(summary: Summary, *, has_signatures: bool = False) -> Content:
    layers = summary["layers"]
    return [
        make_tag("div.figures", _render_statistics(summary)),
        _render_accuracy(summary, has_signatures=has_signatures),
        _render_chart(layers, summary["min_snr_db"]),
        make_tag("div.precisions", _render_layer_table(layers)) if layers else [],
    ]


def _get_precision_label(precision: str) -> str:
    return _LABELS_BY_PRECISION.get(precision, precision)


def _format_db(snr_db: float | None) -> str:
    return "" if snr_db is None else f"{snr_db:.1f} dB"


def _render_statistics(summary: Summary) -> Iterator[Markup]:
    layers = summary["layers"]
    quantized_layer_count = sum(layer["precision"] != "float" for layer in layers)
    statistics_by_caption = {
        "mode": summary["mode"],
        "layers quantized": f"{quantized_layer_count:,} of {len(layers):,}",
        "lowest output SNR": _format_db(summary.get("snr_db")) or "not measured",
    }
    if "top1_agreement" in summary:
        statistics_by_caption["top-1 agreement"] = f"{summary['top1_agreement']:.0%}"
    if "row_agreement" in summary:
        statistics_by_caption["row agreement"] = f"{summary['row_agreement']:.0%}"
    return (
        make_tag("div", make_tag("b", statistic), caption)
        for caption, statistic in statistics_by_caption.items()
    )


def _render_accuracy(summary: Summary, *, has_signatures: bool) -> Markup:
    if "snr_db" not in summary:
        warning_text = describe_unmeasured_accuracy(has_signatures=has_signatures)
        return make_tag("p.warning", f"{warning_text.capitalize()}.")
    return make_tag(
        "p.aside",
        f"Measured on {summary['runtime']}, on {summary['held_out_count']:,} held-out samples of"
        f" {summary['sample_count']:,}, with --min-snr {summary['min_snr_db']:g}.",
        " The SNR uses the indices that the float model selects."
        if "row_agreement" in summary
        else [],
        (
            [" Output ", make_tag("code", output["name"]), f": {_format_db(output['snr_db'])}."]
            for output in summary["outputs"]
        ),
    )


def _compute_ticks(snrs_db: Sequence[float]) -> range:
    """Return the axis ticks, top to bottom. The maximum of `snrs_db` may be out of range."""
    first_tick_index = math.floor(min(snrs_db) / _TICK_INTERVAL_DB)
    last_tick_index = int(max(snrs_db) // _TICK_INTERVAL_DB)
    tick_count = min(last_tick_index - first_tick_index + 2, _MAX_TICK_COUNT)
    first_tick_db = first_tick_index * _TICK_INTERVAL_DB
    return range(first_tick_db, first_tick_db + tick_count * _TICK_INTERVAL_DB, _TICK_INTERVAL_DB)


def _render_chart(layers: Sequence[Summary], min_snr_db: float) -> Content:
    """Render a bar for each of `layers`. The SNR axis is inverted, so height indicates error."""
    is_measured = any("snr_db" in layer or "rejected_snr_db" in layer for layer in layers)
    snr_key = "snr_db" if is_measured else "weight_snr_db"
    snrs_db = [
        layer[key] for layer in layers for key in (snr_key, "rejected_snr_db") if key in layer
    ]
    if not snrs_db:
        return []
    has_threshold = is_measured and abs(min(snrs_db) - min_snr_db) <= _MAX_THRESHOLD_DISTANCE_DB
    ticks = _compute_ticks([*snrs_db, min_snr_db] if has_threshold else snrs_db)

    def format_height(snr_db: float) -> str:
        return f"{max(ticks[-1] - snr_db, 0) / (ticks[-1] - ticks[0]):.1%}"

    def render_bar(layer_index: int, layer: Summary) -> Markup:
        snr_db, rejected_snr_db = layer.get(snr_key), layer.get("rejected_snr_db")
        title_parts = layer["kind"], layer.get("node"), _get_precision_label(layer["precision"])
        return make_tag(
            f"a.{layer['precision']}",
            []
            if rejected_snr_db is None
            else make_tag("i.rejected", style=f"height:{format_height(rejected_snr_db)}"),
            make_tag("i", style=f"height:{format_height(math.inf if snr_db is None else snr_db)}"),
            href=f"#q{layer_index}",
            title=", ".join(filter(None, (*title_parts, _format_db(snr_db)))),
            tabindex=-1,
        )

    def render_gridline(tag_name: str, snr_db: float, label: str) -> Markup:
        return make_tag(tag_name, make_tag("span", label), style=f"bottom:{format_height(snr_db)}")

    legend = [
        make_tag(
            f"span.{precision}",
            make_tag("i"),
            f"{_get_precision_label(precision)}: {layer_count:,}",
        )
        for precision, layer_count in Counter(layer["precision"] for layer in layers).most_common()
    ]
    if any("rejected_snr_db" in layer for layer in layers):
        legend.append(make_tag("span", make_tag("i.rejected"), "the rejected precision"))
    return [
        make_tag("p.legend", legend),
        make_tag(
            "div.chart",
            (render_gridline("div.gridline", tick, f"{tick} dB") for tick in ticks),
            render_gridline("div.threshold", min_snr_db, "--min-snr") if has_threshold else [],
            make_tag(
                "div.bars",
                (render_bar(layer_index, layer) for layer_index, layer in enumerate(layers)),
            ),
        ),
        make_tag(
            "p.aside", _CHART_CAPTIONS_BY_SNR_KEY[snr_key], " Bar height increases with the error."
        ),
    ]


def _render_layer_table(layers: Sequence[Summary]) -> Markup:
    def render_row(layer_index: int, layer: Summary) -> Markup:
        precision, reason = layer["precision"], layer.get("reason", "")
        if "rejected_snr_db" in layer:
            reason += f" ({_format_db(layer['rejected_snr_db'])} in this layer alone)"
        return make_tag(
            "tr",
            make_tag("td", render_wrappable_name(layer["node"]) if layer.get("node") else ""),
            make_tag("td", layer["kind"]),
            make_tag(f"td.shape.{precision}", make_tag("i"), _get_precision_label(precision)),
            make_tag("td.shape", f"{layer['weight_count']:,}" if "weight_count" in layer else ""),
            make_tag("td.shape", _format_db(layer.get("snr_db"))),
            make_tag("td.shape", _format_db(layer.get("weight_snr_db"))),
            make_tag("td.aside", reason),
            id=f"q{layer_index}",
        )

    headings = ("layer", "kind", "precision", "weights", "output SNR", "weight SNR", "reason")
    return make_table(
        headings, (render_row(layer_index, layer) for layer_index, layer in enumerate(layers))
    )
