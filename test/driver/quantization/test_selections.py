"""Quantization of models whose output rows are selected by TopK or NonMaxSuppression."""

import numpy as np
import onnx
import pytest

import opt_tool
from opt_tool.dialects.signature import get_main_function, get_outputs
from opt_tool.quantization.selections import (
    RowMatcher,
    convert_selections_to_inputs,
    has_selected_outputs,
)
from opt_tool.transforms.analysis.filtered_sizes import FilteredSizeAnalysis
from support.commands import run_command
from support.round_trips import build_model

DETECTOR_TEMPLATE = """g (float[1,200,256] x) => (boxes, scores)
    <float[256,256] w1, float[256,4] w2, float[256,1] w3, int64[1] k = {{50}}, int64 two = {{2}},
     float large = {{100}},
     int64[1] zero = {{0}}, float[1] iou = {{0.5}}, float[1] threshold = {{{threshold}}}> {{
  hidden = MatMul(x, w1)  all_boxes = MatMul(hidden, w2)  logits = MatMul(hidden, w3)
  probabilities = Sigmoid(logits)  all_scores = Transpose<perm=[0,2,1]>(probabilities)
  flat_scores = Squeeze(all_scores)  flat_boxes = Squeeze(all_boxes, zero)
  {selection}
  boxes = Gather(flat_boxes, indices)  scores = Gather(flat_scores, indices) }}"""
TOP_K_NODES = "top_scores, indices = TopK(flat_scores, k)"
NMS_NODES = """selected = NonMaxSuppression(all_boxes, all_scores, k, iou, threshold)
  indices = Gather<axis=1>(selected, two)"""
NON_ZERO_NODES = """is_kept = Greater(flat_scores, threshold)  coordinates = NonZero(is_kept)
  indices = Squeeze(coordinates, zero)"""
CONDITIONAL_NMS_NODES = f"""x_max = ReduceMax<keepdims=0>(x)  is_empty = Greater(x_max, large)
  indices = If(is_empty) <
    then_branch = t () => (int64[?] first_index) {{ first_index = Identity(zero) }},
    else_branch = e () => (int64[?] kept) {{ {NMS_NODES.replace("indices", "kept")} }}>"""
EXPERT_ROUTING_GRAPH = """g (float[8,16] x) => (y)
    <float[16,4] w1, float[4,16] experts, float[16,16] w2, int64[1] k = {2}, int64[1] one = {1}> {
  logits = MatMul(x, w1)  top_logits, indices = TopK(logits, k)  rows = Gather(experts, indices)
  mixture = ReduceSum<keepdims=0>(rows, one)  y = MatMul(mixture, w2) }"""
SAMPLES = np.random.default_rng(0).normal(0, 0.2, (8, 1, 200, 256)).astype(np.float32)


def build_detector(selection_nodes, score_threshold=0.5):
    graph_text = DETECTOR_TEMPLATE.format(selection=selection_nodes, threshold=score_threshold)
    return build_model(graph_text, signed=("w1", "w2", "w3"))


def lower_main_function(source_proto):
    return get_main_function(opt_tool.compile(opt_tool.load(source_proto)).module)


@pytest.mark.parametrize(
    "selection_nodes", [TOP_K_NODES, NMS_NODES, NON_ZERO_NODES, CONDITIONAL_NMS_NODES]
)
def test_reordered_rows_do_not_count_as_noise(selection_nodes):
    float_model = opt_tool.load(build_detector(selection_nodes))
    model = opt_tool.quantize(float_model, calibration={"x": SAMPLES}, min_snr=30, format="tflite")
    summary = opt_tool.report(model)["quantization"]
    assert summary["layers"][0]["precision"] == "dynamic"
    assert 30 <= summary["snr_db"] < 60 and summary["row_agreement"] > 0.8
    assert any("selection operand" in output["name"] for output in summary["outputs"])
    assert "30 is declared" in opt_tool.check(model, {"x": SAMPLES[3]}, format="tflite")[-1]


@pytest.mark.parametrize("output_name", ["q.tflite", "q.onnx"])
def test_scores_are_measured_when_no_row_is_selected(tmp_path, monkeypatch, output_name):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_detector(NMS_NODES, score_threshold=2), "model.onnx")
    np.savez("samples.npz", x=SAMPLES)
    arguments = "model.onnx", "--quantize=int8", "--calibration=samples.npz", "-o", output_name
    assert "row agreement 100%" in run_command(*arguments).stderr
    assert "selection operand" in run_command(*arguments, "--min-snr=110").stderr


def test_rows_from_index_inputs_may_be_empty():
    """The LiteRT target guards only the convolutions whose batch is known to be filtered."""
    function = lower_main_function(build_detector(NMS_NODES))
    convert_selections_to_inputs(function)
    assert FilteredSizeAnalysis(lambda _: False).may_be_empty(get_outputs(function)[0].value)


def test_routing_between_layers_is_measured_end_to_end():
    assert not has_selected_outputs(lower_main_function(build_model(EXPERT_ROUTING_GRAPH)))


def test_row_agreement_ignores_order_and_counts_missing_and_changed_rows():
    row_matcher = RowMatcher(lower_main_function(build_detector(NMS_NODES)))
    boxes, scores = np.eye(4, dtype=np.float32), np.array([0.9, 0.8, 0.7, 0.6], np.float32)
    actual = {"boxes": boxes[[2, 0, 1]] * 1.01, "scores": np.array([0.7, 0.9, 0.4], np.float32)}
    row_matcher.add_outputs({"boxes": boxes, "scores": scores}, actual)
    assert row_matcher.row_agreement == 2 / 4
