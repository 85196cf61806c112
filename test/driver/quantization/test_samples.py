"""Calibration samples, and the errors for invalid samples."""

import numpy as np
import pytest

import opt_tool
from opt_tool.quantization.statistics import Histogram
from support.commands import run_command
from support.round_trips import build_model

TWO_INPUT_GRAPH = (
    "g (float[1,8] x, float[1,8] z) => (y) <float[8,8] w> { a = MatMul(x, w) y = Add(a, z) }"
)
SAMPLES = np.random.default_rng(0).normal(size=(8, 1, 8)).astype(np.float32)


@pytest.fixture
def model_path(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(build_model(TWO_INPUT_GRAPH).SerializeToString())
    return path


@pytest.mark.parametrize(
    ("arrays_by_name", "expected_message"),
    [
        ({"x": SAMPLES}, "no value is given for the input 'z'"),
        ({"x": SAMPLES, "z": SAMPLES, "zz": SAMPLES}, "unknown input 'zz'"),
        ({"x": SAMPLES, "z": SAMPLES[:, 0]}, "must have shape 1x8, not 8; samples are stacked"),
        ({"x": SAMPLES, "z": SAMPLES[:5]}, "differing sample counts: 8 for 'x', 5 for 'z'"),
        ({"x": SAMPLES, "z": np.float32(1)}, "'z' has no leading axis"),
        ({"x": SAMPLES, "z": SAMPLES.astype(str)}, "input 'z' must be float32"),
        ({"x": SAMPLES, "z": (SAMPLES > 0).astype("u1")}, "must be float32, not uint8"),
        ({"x": SAMPLES, "z": SAMPLES * np.nan}, "sample 0: input 'z' has NaN"),
        ({"x": SAMPLES[:3], "z": SAMPLES[:3]}, "at least 4 samples"),
        ({"x": SAMPLES, "z": SAMPLES.astype(object)}, "is pickled"),
        (None, "is not a valid .npz file"),
    ],
)
def test_invalid_samples_are_rejected(model_path, arrays_by_name, expected_message):
    samples_path, output_path = model_path.with_suffix(".npz"), model_path.with_suffix(".tflite")
    if arrays_by_name is None:
        samples_path.write_text("text")
    else:
        np.savez(samples_path, **arrays_by_name)
    result = run_command(
        model_path, "--quantize=fp16", "--calibration", samples_path, "-o", output_path
    )
    assert (result.status, output_path.exists()) == (1, False)
    assert expected_message in result.stderr


def test_all_sample_formats_produce_same_model(model_path):
    np.savez_compressed(model_path.with_suffix(".npz"), x=SAMPLES, z=np.asfortranarray(SAMPLES))

    def generate_samples_in_one_buffer():
        buffer = np.empty((1, 8), np.float32)
        for buffer[:] in SAMPLES:
            yield {"x": buffer, "z": buffer}

    model = opt_tool.load(model_path)
    sample_sources = (
        model_path.with_suffix(".npz"),
        {"x": SAMPLES, "z": SAMPLES},
        generate_samples_in_one_buffer(),
    )
    model_texts = {
        opt_tool.to_text(opt_tool.quantize(model, "int8-full", calibration=sample_source))
        for sample_source in sample_sources
    }
    assert len(model_texts) == 1


@pytest.mark.parametrize("mask_value", [-1e4, -1e30, -np.inf])
def test_range_excludes_mask_values(mask_value):
    scores = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    scores[::3] = mask_value
    (histogram := Histogram()).add_array(scores)
    min_value, max_value = histogram.select_range()
    assert -140 < min_value < -20 and 1 < max_value < 5


def test_range_includes_uniformly_distributed_values_below_mask_threshold():
    (histogram := Histogram()).add_array(np.linspace(-1e5, 1e5, 1000, dtype=np.float32))
    assert histogram.select_range() == pytest.approx((-1e5, 1e5), rel=0.05)
