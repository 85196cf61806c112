"""`--dim`, and the `layout-nhwc` that .tflite and .nn output imply."""

import json

import pytest

import opt_tool
from support.commands import run_command
from support.round_trips import parse_model

GRAPH_TEXT = "g (float[n,s] a, float[s,n,k] b) => (y, z) { y = Relu(a) z = Relu(b) }"


def get_input_shapes(**compile_options):
    model = opt_tool.compile(opt_tool.load(parse_model(GRAPH_TEXT)), [], **compile_options)
    return [input_report["shape"] for input_report in opt_tool.report(model)["inputs"].values()]


def test_dim_is_set_in_every_input():
    assert get_input_shapes(dims={"s": 5}) == [["n", 5], [5, "n", "k"]]
    assert get_input_shapes(dims={"s": 0}, input_shapes={"a": (2, None)}) == [[2, 0], [0, 2, "k"]]


@pytest.mark.parametrize(
    ("options", "expected_status", "message"),
    [
        (["--dim", "n"], 2, "expected NAME=SIZE"),
        (["--dim", "n=-1"], 2, "expected NAME=SIZE"),
        (["--dim", "n=1", "--dim", "n=2"], 2, "conflicting sizes"),
        (["--dim", "batch=1"], 1, "unknown dimension 'batch'"),
        (["--dim", "n=1", "--input-shape", "image=2x3x4x4"], 1, "'n' is set to 1, but to 2"),
    ],
)
def test_invalid_dim_is_rejected(conv_file, options, expected_status, message):
    result = run_command(conv_file, *options)
    assert result.status == expected_status and message in result.stderr


@pytest.mark.parametrize("format", ["tflite", "nn"])
def test_runtime_format_implies_lowering(conv_file, tmp_path, format):
    options = [conv_file, "--dim", "h=4", "--dim", "w=5", "-p", "cut{outputs=convolved}"]
    implied_path, explicit_path, report_path = (
        tmp_path / name for name in (f"a.{format}", "b", "r.json")
    )
    result = run_command(*options, "-o", implied_path, "--report", report_path)
    assert result.status == 0 and "is now channels-last" in result.stderr
    assert json.loads(report_path.read_text())["inputs"]["image"]["shape"] == ["n", 4, 5, 3]
    run_command(*options, "-p", "layout-nhwc", "-t", format, "-o", explicit_path)
    assert implied_path.read_bytes() == explicit_path.read_bytes()


def test_explicit_lowering_replaces_implied_lowering(conv_file, tmp_path):
    options = ["--dim", "h=4", "--dim", "w=5", "-p", "layout-nhwc{io=keep}", "--check"]
    result = run_command(conv_file, *options, "-o", tmp_path / "m.tflite")
    assert (result.status, result.stderr) == (0, "")


def test_save_and_check_imply_lowering(conv_file, tmp_path):
    model = opt_tool.compile(opt_tool.load(conv_file), [], dims={"h": 4, "w": 5})
    opt_tool.check(model, format="tflite")
    assert "is now channels-last" in str(opt_tool.save(model, tmp_path / "m.tflite")[0])
    assert "barracuda" not in opt_tool.to_text(model)
