"""Quantization of models and samples with unusual types, shapes and magnitudes."""

import numpy as np
import pytest

import opt_tool
from opt_tool.checking.runners import open_runner
from support.quantized_models import build_quantized_model
from support.round_trips import run_model

DENSE_GRAPH = "g (float[N,64] x) => (y) { y = MatMul(x, w) }"
WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32)
SAMPLES = np.random.default_rng(1).normal(size=(8, 16, 64)).astype(np.float32)


def assert_output_matches_float_model(model, source_proto, x, output_format="tflite"):
    """Assert that the relative error of `model` on `x` is below 5%."""
    (expected,) = run_model(source_proto, {"x": x})
    with open_runner(model.module, output_format) as runner:
        actual = runner.run_in_original_order({"x": x})["y"]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    expected = expected.astype(np.float64)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("output_format", ["tflite", "onnx"])
def test_float16_model_is_quantized_to_int8_weights(output_format, tmp_path):
    proto = build_quantized_model(DENSE_GRAPH.replace("float", "float16"), w=WEIGHTS.astype("f2"))
    samples = SAMPLES.astype(np.float16)
    model = opt_tool.quantize(
        opt_tool.load(proto), "int8", calibration={"x": samples}, format=output_format
    )
    opt_tool.save(model, path := tmp_path / f"model.{output_format}")
    assert path.stat().st_size < 2 * WEIGHTS.size
    assert_output_matches_float_model(model, proto, samples[0], output_format)
    opt_tool.check(model, format=output_format)


@pytest.mark.parametrize("weight_factor", [1e-9, 1e9])
def test_int4_uses_int8_if_scales_exceed_float16_range(weight_factor):
    proto = build_quantized_model(DENSE_GRAPH, w=WEIGHTS * weight_factor)
    assert_output_matches_float_model(
        opt_tool.quantize(opt_tool.load(proto), "int4"), proto, SAMPLES[0]
    )


def test_per_axis_quantization_of_dynamic_dimension_is_encoded():
    proto = build_quantized_model(
        """g (float[N,2,H,W] x) => (y) {
            a = Conv(x, w) b = Tanh(a)
            q = QuantizeLinear<axis=3>(b, scale) d = DequantizeLinear<axis=3>(q, scale)
            y = Conv(d, w)
        }""",
        w=np.float32([[0.5, 0.2], [0.3, 0.6]]).reshape(2, 2, 1, 1),
        scale=np.linspace(0.005, 0.01, 64, dtype=np.float32),
    )
    samples = np.abs(SAMPLES).reshape(8, 1, 2, 8, 64)
    model = opt_tool.quantize(
        opt_tool.load(proto), "int8-full", calibration={"x": samples}, format="onnx"
    )
    assert_output_matches_float_model(model, proto, samples[0])


@pytest.mark.filterwarnings("error")
def test_float32_min_mask_emits_no_overflow_warning():
    proto = build_quantized_model(
        "g (float[16,64] x, float[16,64] mask) => (y) { a = Add(x, mask) y = Softmax(a) }"
    )
    masks = np.where(SAMPLES[::-1] > 0, np.finfo(np.float32).min, np.float32(0))
    model = opt_tool.quantize(
        opt_tool.load(proto), "int8-full", calibration={"x": SAMPLES, "mask": masks}
    )
    assert opt_tool.report(model)["quantization"]["snr_db"] > 20


@pytest.mark.parametrize(
    ("calibration", "expected_message"),
    [
        ({"x": SAMPLES[:, :0]}, "accuracy cannot be measured"),
        ({"x": SAMPLES - np.inf}, "accuracy cannot be measured"),
        (SAMPLES, "sample 0 must be a dict of arrays by input name, not ndarray"),
    ],
)
def test_empty_infinite_or_non_dict_samples_are_rejected(calibration, expected_message):
    model = opt_tool.load(build_quantized_model(DENSE_GRAPH, w=WEIGHTS))
    with pytest.raises(opt_tool.OptToolError, match=expected_message):
        opt_tool.quantize(model, "int8", calibration=calibration)


@pytest.mark.parametrize(
    ("nodes_text", "expected_message"),
    [
        ("h = Cast<to=10>(x) n = Exp(h) y = Cast<to=1>(n)", "only float32 tensors, not float16"),
        ("y = Gemm(x, w, infinite_bias)", "the bias to be finite"),
        (
            """a = MatMul(x, w)
            y = Loop<body = b (int64 i, bool c, float[N,64] h) => (bool d, float[N,64] r) {
                d = Identity(c) r = Tanh(h)
            }>(trip_count, "", a)""",
            "does not support control flow",
        ),
    ],
)
def test_integer_only_error_names_cause(nodes_text, expected_message):
    proto = build_quantized_model(
        f"g (float[N,64] x) => (y) {{ {nodes_text} }}",
        w=WEIGHTS,
        infinite_bias=np.full(64, np.inf, np.float32),
        trip_count=np.int64(100),
    )
    with pytest.raises(opt_tool.UnsupportedError, match=expected_message):
        opt_tool.quantize(opt_tool.load(proto), "int8-full", calibration={"x": SAMPLES})


def test_float_operator_error_names_node():
    proto = build_quantized_model(
        'g (float[1,1,16,64] x) => (y) { [upsample] y = Resize<mode="cubic">(x, , scales) }',
        scales=np.float32([1, 1, 2, 2]),
    )
    with pytest.raises(opt_tool.UnsupportedError, match=r"node 'upsample'.*would need a float"):
        opt_tool.quantize(
            opt_tool.load(proto), "int8-full", calibration={"x": SAMPLES[:, None, None]}
        )
