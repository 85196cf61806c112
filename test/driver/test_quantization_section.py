"""The HTML report shows each layer's precision and error, and why a layer is not quantized."""

import re

import numpy as np
import pytest

import opt_tool
from opt_tool.reporting.markup import make_tag
from opt_tool.reporting.quantization_section import render_quantization
from support.round_trips import parse_model

LAYER_SUMMARIES = [
    {
        "node": "stem",
        "kind": "conv",
        "precision": "float",
        "reason": "static would reduce the SNR below --min-snr",
        "rejected_precision": "static",
        "rejected_snr_db": 10.0,
    },
    {"node": "body", "kind": "conv", "precision": "static", "snr_db": 30.0, "weight_snr_db": 45.0},
    {"node": "head", "kind": "dense", "precision": "dynamic", "snr_db": 45.0, "weight_count": 4096},
]
ACCURACY_SUMMARY = {
    "snr_db": 28.5,
    "outputs": [{"name": "y", "snr_db": 28.5}],
    "sample_count": 16,
    "held_out_count": 4,
    "runtime": "LiteRT",
}


def render_section(layers, **accuracy_summary):
    summary = {"mode": "int8", "min_snr_db": 20.0, "layers": layers, **accuracy_summary}
    return make_tag("section", render_quantization(summary))


def get_bar_heights(html):
    return [float(height) for height in re.findall(r"height:([-\d.]+)%", html)]


def get_row_cells(html, row_index):
    row_html = re.search(rf'<tr id="q{row_index}">(.*?)</tr>', html)[1]
    return [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?>(.*?)</td>", row_html)]


def test_table_has_precision_error_and_reason():
    html = render_section(LAYER_SUMMARIES, **ACCURACY_SUMMARY)
    reason = "static would reduce the SNR below --min-snr (10.0 dB in this layer alone)"
    assert get_row_cells(html, 0) == ["stem", "conv", "float", "", "", "", reason]
    assert get_row_cells(html, 1) == ["body", "conv", "static int8", "", "30.0 dB", "45.0 dB", ""]
    assert get_row_cells(html, 2)[2:4] == ["dynamic-range int8", "4,096"]
    for expected_html in ("<b>28.5 dB</b>", "<b>2 of 3</b>", "4 held-out samples of 16"):
        assert expected_html in html


def test_bar_height_is_linear_in_db():
    html = render_section(LAYER_SUMMARIES, **ACCURACY_SUMMARY)  # the axis is from 10 to 50 dB
    assert get_bar_heights(html) == [100, 0, 50, 12.5]
    assert '<div style="bottom:75.0%" class="threshold">' in html
    assert re.findall('href="#(.*?)"', html) == re.findall(' id="(.*?)"', html)


@pytest.mark.parametrize(
    ("snrs_db", "expected_heights"), [([-60, 200], [100, 0]), ([20], [100]), ([200], [100])]
)
def test_extreme_snrs_are_clamped_to_chart_range(snrs_db, expected_heights):
    layers = [LAYER_SUMMARIES[1] | {"snr_db": snr_db} for snr_db in snrs_db]
    assert get_bar_heights(render_section(layers, **ACCURACY_SUMMARY)) == expected_heights


def test_chart_without_samples_shows_weight_errors():
    html = render_section([{"kind": "dense", "precision": "fp16", "weight_snr_db": 72.0}])
    assert "Accuracy was not measured" in html
    assert get_bar_heights(html) == [80]
    assert "threshold" not in html


@pytest.mark.parametrize("layers", [[], [{"kind": "lstm", "precision": "float"}]])
def test_chart_is_omitted_without_errors(layers):
    assert "chart" not in render_section(layers)


def test_page_of_quantized_model_escapes_names():
    rng = np.random.default_rng(0)
    weights_text = ", ".join(f"{value:.3f}" for value in rng.normal(size=64 * 64))
    model = parse_model(f"""
        net (float[1, 64] x) => (float[1, 64] y) <float[64, 64] w = {{{weights_text}}}> {{
            y = MatMul(x, w)
        }}""")
    model.graph.node[0].name = '"><em>'
    model.graph.node[0].output[0] = model.graph.output[0].name = "<em>"
    loaded_model = opt_tool.load(model)
    samples = {"x": rng.normal(size=(8, 1, 64)).astype("f4")}
    html = opt_tool.report_html(opt_tool.quantize(loaded_model, "int8", calibration=samples))
    assert "<em>" not in html
    node_name, layer_type, precision, weight_count, *_ = get_row_cells(html, 0)
    assert (node_name, layer_type, weight_count) == ("&quot;&gt;&lt;em&gt;", "dense", "4,096")
    assert precision.endswith("int8")
    assert 'id="quantization"' in html
    assert 'id="quantization"' not in opt_tool.report_html(loaded_model)
