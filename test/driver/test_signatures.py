"""Compilation, checking and reporting of a model with several signatures."""

import json
import re

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from support.commands import run_command
from support.litert_runs import make_normal_array
from support.round_trips import build_model, run_model

SIGNATURES = {"prefill": {"T": 8}, "decode": {"T": 1}}
WEIGHT_BYTES = 128 * 128 * 4


@pytest.fixture
def proto():
    """A model with an If. Each signature folds `scale` into a separate copy of `w`."""
    return build_model(
        """g (float[N,T,128] x, bool flag) => (y) <float[128,128] w, float[128] scale> {
        product = MatMul(x, w) scaled = Mul(product, scale)
        y = If(flag) <then_branch = t () => (a) { a = Neg(scaled) },
            else_branch = e () => (b) { b = Abs(scaled) }> }"""
    )


def compile_signatures(proto):
    return opt_tool.compile(opt_tool.load(proto), dims={"N": 2}, signatures=SIGNATURES)


@pytest.mark.parametrize("round_trips_through_mlir", [False, True])
def test_signatures_have_distinct_sizes_and_share_weights(
    proto, round_trips_through_mlir, tmp_path
):
    model, tflite_path = compile_signatures(proto), tmp_path / "model.tflite"
    if round_trips_through_mlir:
        opt_tool.save(model, tmp_path / "model.mlir")
        model = opt_tool.load(tmp_path / "model.mlir")
    opt_tool.save(model, tflite_path)
    assert WEIGHT_BYTES < tflite_path.stat().st_size < 1.2 * WEIGHT_BYTES
    interpreter = Interpreter(str(tflite_path))
    assert interpreter.get_signature_list().keys() == SIGNATURES.keys()
    for signature_name, dims in SIGNATURES.items():
        runner, shape = interpreter.get_signature_runner(signature_name), (2, dims["T"], 128)
        assert tuple(runner.get_input_details()["x"]["shape_signature"]) == shape
        feeds = {"x": make_normal_array(*shape), "flag": np.array(signature_name == "decode")}
        np.testing.assert_allclose(runner(**feeds)["y"], run_model(proto, feeds)[0], atol=1e-4)


def test_check_names_signature_that_differs(proto):
    model = compile_signatures(proto)
    *_, decode_function = model.module.ops
    constant = next(op for op in decode_function.walk() if op.name == "barracuda.constant")
    constant.properties.update(type(constant).create_from_array(-constant.array).properties)
    with pytest.raises(opt_tool.CheckError, match="signature 'decode': check failed"):
        opt_tool.check(model, format="tflite")


def test_check_inputs_apply_to_matching_signatures(proto):
    model, flag = compile_signatures(proto), np.array(True)
    (note,) = opt_tool.check(model, {"x": make_normal_array(2, 1, 128), "flag": flag})
    assert note.startswith("signature 'prefill': the inputs do not match")
    with pytest.raises(opt_tool.InputError, match="no signature accepts"):
        opt_tool.check(model, {"x": make_normal_array(2, 3, 128), "flag": flag})


def test_report_covers_each_signature(proto):
    model = compile_signatures(proto)
    report_by_signature = json.loads(json.dumps(opt_tool.report(model)))["signatures"]
    assert [report["outputs"]["y"]["shape"][1] for report in report_by_signature.values()] == [8, 1]
    html = opt_tool.report_html(model)
    element_ids = re.findall(r' id="(.*?)"', html)
    assert "model: decode" in html and len(element_ids) == len(set(element_ids))
    assert set(re.findall(r'href="#(.*?)"', html)) <= set(element_ids)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        ("--signature a:T=1 --signature b:T=2,N=1 --check -t tflite", 0, ""),
        ("--signature a:T=1 -t onnx", 0, ""),
        ("--signature a:T=1 --signature b:T=2 -t onnx", 1, "several signatures (a, b)"),
        ("--signature a:T=1 --signature b:T=2 -t nn", 1, "several signatures (a, b)"),
        ("--signature a:S=1", 1, "signature 'a': unknown dimension 'S'"),
        ("--signature a:T=1 --signature a:T=2", 2, "names must be unique"),
        ("--signature a:T=1,T=2", 2, "conflicting sizes"),
        ("--signature a:T=1 --dim T=2", 2, "conflicts with the size 2"),
        ("--signature T=1", 2, "must be an identifier"),
        ("--signature a:T", 2, "expected NAME=SIZE"),
    ],
)
def test_command_line_validates_signatures(proto, arguments, expected_status, message, tmp_path):
    onnx.save(proto, source_path := tmp_path / "model.onnx")
    result = run_command(source_path, *arguments.split(), "-o", tmp_path / "output")
    assert (result.status, (tmp_path / "output").exists()) == (
        expected_status,
        expected_status == 0,
    )
    assert message in result.stderr


def test_shared_weights_have_one_layout_across_signatures(tmp_path):
    proto = build_model("""g (float[1,T,128] x) => (y)
        <float[128,128] w, int64[4] head_shape = {1, -1, 4, 32}> {
        product = MatMul(x, w) split = Reshape(product, head_shape)
        y = Transpose<perm = [0, 2, 1, 3]>(split) }""")
    single_signature_model = opt_tool.compile(opt_tool.load(proto), dims={"T": 8})
    assert "barracuda.matmul" in opt_tool.to_text(single_signature_model)
    model = opt_tool.compile(opt_tool.load(proto), signatures=SIGNATURES)
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, path := tmp_path / "model.tflite")
    assert path.stat().st_size < 1.2 * WEIGHT_BYTES


def test_quantization_messages_do_not_suggest_calibration(tmp_path):
    graph_text = """g (float[T,128] x) => (y) <float[128,128] w> {
        a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) d = Relu(c) y = MatMul(d, w) }"""
    onnx.save(build_model(graph_text, signed=("w",)), model_path := tmp_path / "model.onnx")
    options = (
        "--signature=a:T=8",
        "--signature=b:T=2",
        "--quantize=int4",
        "-o",
        tmp_path / "q.tflite",
    )
    result = run_command(model_path, *options, "--report", report_path := tmp_path / "report.html")
    for message_text in (result.stderr, report_path.read_text()):
        assert "calibration is not supported for a model with signatures" in message_text
        assert "--calibration" not in message_text
    assert (
        "give real data with --check-inputs" in run_command(model_path, *options, "--check").stderr
    )


@pytest.mark.parametrize(
    "options",
    [("int8-full",), ("int8", "--min-snr=20"), ("int8", "--calibration=samples.npz")],
)
def test_calibrated_quantization_rejects_signatures(tmp_path, options):
    model_path = tmp_path / "model.onnx"
    onnx.save(build_model("g (float[T,2] x) => (y) { y = Relu(x) }"), model_path)
    result = run_command(
        model_path, "--signature=a:T=8", "-o", tmp_path / "q.tflite", "--quantize", *options
    )
    assert result.status == 2
    assert "not supported for a model with signatures" in result.stderr
