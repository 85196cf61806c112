"""Stored IR of format 1 still loads completely and computes the same results.

Release 0.1.0 wrote the files in Inputs/. Do not regenerate them. The expected values are those
of the source ONNX models on ONNX Runtime.
"""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from support.round_trips import run_model

INPUT_DIRECTORY = Path(__file__).with_name("Inputs")
NCHW_IMAGE = np.sin(np.arange(144)).astype(np.float32).reshape(1, 4, 6, 6)
NHWC_IMAGE = NCHW_IMAGE.transpose(0, 2, 3, 1).copy()
EXPECTED_NETWORK_OUTPUTS = {
    "logits": np.float32([[3.4338608, 4.6480336, 2.3052692]]),
    "scores": np.float32([[0.21317436, 0.7178662, 0.06895946]]),
    "largest": np.float32([[4.6480336, 3.4338608]]),
    "indices": np.int64([[1, 0]]),
}


def load_stored_ir(file_stem):
    return opt_tool.load(INPUT_DIRECTORY / f"{file_stem}.mlir")


def assert_network_outputs(outputs):
    assert outputs.keys() == EXPECTED_NETWORK_OUTPUTS.keys()
    for name, expected_output in EXPECTED_NETWORK_OUTPUTS.items():
        np.testing.assert_allclose(outputs[name], expected_output, rtol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("file_stem", "op_count"),
    [
        ("network_onnx", 48),
        ("network_barracuda", 39),
        ("network_litert", 73),
        ("control_flow_onnx", 19),
        ("control_flow_barracuda", 23),
    ],
)
def test_load_preserves_every_op_attribute_name_and_weight(file_stem, op_count, tmp_path):
    model = load_stored_ir(file_stem)
    assert len(list(model.module.walk())) == op_count
    opt_tool.save(model, tmp_path / f"{file_stem}.mlir")
    expected_bytes_by_name = {
        path.name: path.read_bytes() for path in INPUT_DIRECTORY.glob(f"{file_stem}.*")
    }
    assert len(expected_bytes_by_name) == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected_bytes_by_name


@pytest.mark.parametrize(
    ("file_stem", "image"),
    [
        ("network_onnx", NCHW_IMAGE),
        ("network_barracuda", NHWC_IMAGE),
        ("network_litert", NHWC_IMAGE),
    ],
)
def test_network_computes_expected_outputs(file_stem, image):
    exported_model = opt_tool.to_onnx(load_stored_ir(file_stem))
    output_names = [output.name for output in exported_model.graph.output]
    assert_network_outputs(dict(zip(output_names, run_model(exported_model, {"image": image}))))


def test_prepared_module_computes_expected_outputs_on_litert(tmp_path):
    model = load_stored_ir("network_litert")
    assert "litert.prepared" in model.module.attributes
    opt_tool.save(model, tmp_path / "m.tflite")
    run_signature = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    assert_network_outputs(run_signature(image=NHWC_IMAGE))


@pytest.mark.parametrize("file_stem", ["control_flow_onnx", "control_flow_barracuda"])
@pytest.mark.parametrize(
    ("flag", "expected_output"),
    [(True, [0.6002264, -0.14541054]), (False, [-0.9504349, 0.67521346])],
)
def test_regions_compute_expected_outputs(file_stem, flag, expected_output):
    x = np.sin(np.arange(18)).astype(np.float32).reshape(2, 9)
    feeds = {"x": x, "flag": np.array(flag), "trip_count": np.array(2, np.int64)}
    [y] = run_model(opt_tool.to_onnx(load_stored_ir(file_stem)), feeds)
    np.testing.assert_allclose(y, np.float32(expected_output), rtol=1e-4, strict=True)
