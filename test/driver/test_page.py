"""The HTML report is self-contained, and escapes every name."""

import json
from html.parser import HTMLParser

import onnx
import pytest

import opt_tool
from support.commands import run_command
from support.round_trips import parse_model


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


def build_named_model(name_suffix):
    model = parse_model("""
        net (float[n, 2, 5, 5] x) => (float[n, 2] y) {
            pooled = MaxPool <kernel_shape = [2, 2]> (x)
            y = Det(pooled)
        }""")
    (graph_input,), (pool_node, det_node) = model.graph.input, model.graph.node
    graph_input.name = pool_node.input[0] = f"input {name_suffix}"
    graph_input.type.tensor_type.shape.dim[0].dim_param = f"size {name_suffix}"
    pool_node.name, det_node.name = f"pool {name_suffix}", f"det {name_suffix}"
    return model


def render_page(name_suffix):
    compiled_model = opt_tool.compile(
        opt_tool.load(build_named_model(name_suffix)), "layout-nhwc{io=keep}"
    )
    return ParsedPage(opt_tool.report_html(compiled_model, f"title {name_suffix}"))


def test_page_has_all_sections_and_is_self_contained():
    page = render_page("plain")
    for expected_text in (
        "Inputs and outputs",
        "has no layer",
        "onnx.MaxPool",
        "barracuda.max_pool",
    ):
        assert expected_text in page.text
    assert {"row transpose", "row channels-last", "row onnx"} <= set(
        page.get_attribute_values("class")
    )
    assert (
        {"#t1", "#t2", "#n0"}
        <= set(page.get_attribute_values("href"))
        <= {f"#{element_id}" for element_id in page.get_attribute_values("id")}
    )
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert "url(" not in page.text


@pytest.mark.parametrize(
    ("name_suffix", "expected_text"),
    [
        ("<script>alert(1)<b>", "<script>alert(1)<b>"),
        ('" id="x\' &amp; <!--', '" id="x\' &amp; <!--'),
        ("größe 画像 🙂", "größe 画像 🙂"),
        ("two\nlines\x1b[2J\u202e", "two\\nlines\\x1b[2J\\u202e"),
    ],
)
def test_page_escapes_names(name_suffix, expected_text, tmp_path):
    page, baseline_page = render_page(name_suffix), render_page("plain")
    assert [(tag, [*attributes]) for tag, attributes in page.tags] == [
        (baseline_tag, [*baseline_attributes])
        for baseline_tag, baseline_attributes in baseline_page.tags
    ]
    for name_prefix in ("title", "input", "size", "pool", "det"):
        assert f"{name_prefix} {expected_text}" in page.text
    assert f"pool {expected_text}" in page.get_attribute_values("title")

    onnx.save(build_named_model(name_suffix), tmp_path / "m.onnx")
    options = ["-p", "layout-nhwc{io=keep}", "--remarks", "--report", tmp_path / "r.json"]
    stderr_lines = run_command(tmp_path / "m.onnx", *options).stderr.splitlines()
    assert [f"pool {expected_text}" in line for line in stderr_lines if ": remark: " in line] == [
        True,
        True,
    ]
    report = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))
    assert report["transposes"][0]["after"]["node"] == f"pool {name_suffix}"


def test_diagram_shows_fused_activation(conv_file):
    compiled_model = opt_tool.compile(opt_tool.load(conv_file))
    assert "conv + relu" in ParsedPage(opt_tool.report_html(compiled_model)).text


def test_diagram_width_is_bounded():
    nodes = " ".join(f"v{i} = Relu(x)" for i in range(1000))
    operands = ", ".join(f"v{i}" for i in range(1000))
    graph_text = f"net (float[2] x) => (float[2] y) {{ {nodes} y = Sum({operands}) }}"
    model = parse_model(graph_text)
    page = ParsedPage(opt_tool.report_html(opt_tool.load(model)))
    (svg,) = (attributes for tag, attributes in page.tags if tag == "svg")
    assert int(svg["width"]) < 250
    assert (
        sum(class_name.startswith("row ") for class_name in page.get_attribute_values("class"))
        == 1003
    )
