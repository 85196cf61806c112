"""Tests each quantization mode from the command line and from Python, against ONNX Runtime."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import opt_tool
from support.commands import run_command
from support.litert_files import get_operator_names
from support.round_trips import build_model, run_model

DYNAMIC_CNN_GRAPH = """g (float[1,16,H,W] x) => (y)
    <float[64,16,3,3] w1, float[64] b1, float[64,1,3,3] w2, float[64,64,1,1] w3, float[64,64] w4> {
  a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = Relu(a)
  c = Conv<pads=[1,1,1,1], group=64>(b, w2)  d = Conv(c, w3)  e = Add(b, d)  f = Relu(e)
  g = GlobalAveragePool(f)  h = Flatten(g)  y = Gemm<transB=1>(h, w4) }"""
STATIC_CNN_GRAPH = DYNAMIC_CNN_GRAPH.replace("H,W", "12,12")
TIED_DECODER_GRAPH = """g (int64[1,T] x) => (y) <float[512,128] table, float[128,128] w1> {
  a = Gather(table, x)  b = MatMul(a, w1)  c = Tanh(b)  t = Transpose(table)  y = MatMul(c, t) }"""
IF_GRAPH = """g (float[4,64] x) => (y) <float[64,64] w1, float[64,64] w2, float zero = {0}> {
  sum = ReduceSum<keepdims=0>(x)  is_positive = Greater(sum, zero)
  y = If(is_positive) <then_branch = t () => (float[4,64] a) { a = MatMul(x, w1) },
                       else_branch = e () => (float[4,64] b) { b = MatMul(x, w2) }> }"""
RESOLVER_TYPES = OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def build_signed_model(graph_text):
    return build_model(graph_text, signed=("w1", "w2", "w3", "w4", "table"))


def make_samples(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=shape).astype(np.float32)} for shape in shapes]


def run_tflite(model_path, x, resolver_type=OpResolverType.AUTO):
    interpreter = Interpreter(str(model_path), experimental_op_resolver_type=resolver_type)
    return interpreter.get_signature_runner()(x=np.moveaxis(x, 1, -1) if x.ndim == 4 else x)["y"]


def compute_snr_db(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def measure_min_snr_db(source_proto, model_path, sample):
    """Return the minimum SNR with XNNPACK enabled and disabled."""
    (expected,) = run_model(source_proto, sample)
    return min(
        compute_snr_db(expected, run_tflite(model_path, sample["x"], resolver_type))
        for resolver_type in RESOLVER_TYPES
    )


def get_precisions(model):
    layer_rows = opt_tool.report(model)["quantization"]["layers"]
    return [row["precision"] for row in layer_rows if "weight_count" in row]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_signed_model(STATIC_CNN_GRAPH), "model.onnx")
    np.savez("samples.npz", x=[sample["x"] for sample in make_samples([(1, 16, 12, 12)] * 16)])
    return tmp_path


@pytest.mark.parametrize(
    ("mode", "min_snr_db", "max_size_ratio"),
    [("fp16", 60, 0.6), ("int8", 35, 0.5), ("int8-full", 28, 0.5), ("int4", 15, 0.5)],
)
def test_file_meets_size_limit_and_reported_snr(
    working_directory, mode, min_snr_db, max_size_ratio
):
    options = "--quantize", mode, "--calibration", "samples.npz", "--min-snr", min_snr_db
    result = run_command("model.onnx", *options, "--check", "--report=r.json", "-o", "q.tflite")
    assert result.status == 0, result.stderr
    summary = json.loads((working_directory / "r.json").read_text())["quantization"]
    file_byte_count = (working_directory / "q.tflite").stat().st_size
    assert f"{file_byte_count:,} bytes; SNR {summary['snr_db']:.1f} dB" in result.stderr
    assert file_byte_count < max_size_ratio * (working_directory / "model.onnx").stat().st_size

    source_proto, held_out_inputs = onnx.load("model.onnx"), np.load("samples.npz")["x"][3::4]
    expected = np.stack([run_model(source_proto, {"x": x})[0] for x in held_out_inputs])
    actual = np.stack([run_tflite("q.tflite", x) for x in held_out_inputs])
    assert compute_snr_db(expected, actual) == pytest.approx(summary["snr_db"], abs=0.1)
    (test_sample,) = make_samples([(1, 16, 12, 12)], seed=1)
    assert measure_min_snr_db(source_proto, "q.tflite", test_sample) > min_snr_db - 4


def test_snr_below_min_snr_writes_no_file(working_directory):
    for mode in ("int8", "int8-full"):
        options = "--quantize", mode, "--calibration", "samples.npz", "--min-snr", 110
        result = run_command("model.onnx", *options, "-o", "q.tflite")
        assert (result.status, (working_directory / "q.tflite").exists()) == (1, False)
        assert (
            f"{mode} reaches an SNR of" in result.stderr
            and "the layers with the lowest SNR are" in result.stderr
        )


def test_without_samples_accuracy_is_reported_as_unmeasured(working_directory):
    result = run_command("model.onnx", "--quantize", "int8", "-o", "q.tflite")
    assert result.status == 0 and "accuracy was not measured" in result.stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--quantize int9", "did you mean 'int8'"),
        ("--quantize int8-full", "int8-full requires --calibration"),
        ("--quantize int8 --min-snr 30", "--min-snr requires --calibration"),
        ("--quantize int8 --min-snr nan --calibration samples.npz", "not nan"),
        ("--quantize int8 --int8-io", "requires --quantize int8-full"),
        ("--calibration samples.npz", "require --quantize"),
        ("--quantize int8 -o q.nn", "must be fp16 for .nn, not int8"),
    ],
)
def test_invalid_options_are_usage_errors(working_directory, options, expected_message):
    result = run_command("model.onnx", *options.split())
    assert result.status == 2 and expected_message in result.stderr


def test_stored_ir_preserves_quantization(working_directory):
    options = "--quantize", "int8", "--calibration", "samples.npz"
    for arguments in (
        ("model.onnx", *options, "-o", "direct.tflite"),
        ("model.onnx", *options, "-o", "q.mlir"),
        ("q.mlir", "--check", "-o", "stored.tflite"),
    ):
        assert run_command(*arguments).status == 0
    assert (working_directory / "stored.tflite").read_bytes() == (
        working_directory / "direct.tflite"
    ).read_bytes()
    assert "already quantized" in run_command("q.mlir", "--quantize", "fp16").stderr


@pytest.mark.parametrize("mode", ["fp16", "int8", "int8-full", "int4"])
def test_onnx_output_meets_size_limit_and_min_snr(working_directory, mode):
    options = "--quantize", mode, "--calibration", "samples.npz"
    assert run_command("model.onnx", *options, "-o", "q.onnx").status == 0
    (sample,) = make_samples([(1, 16, 12, 12)], seed=1)
    assert (
        compute_snr_db(
            *(run_model(model_path, sample)[0] for model_path in ("model.onnx", "q.onnx"))
        )
        > 17
    )
    assert (working_directory / "q.onnx").stat().st_size < 0.6 * (
        working_directory / "model.onnx"
    ).stat().st_size


def test_float16_file_adds_only_dequantize_operators(working_directory):
    assert run_command("model.onnx", "--pass", "layout-nhwc", "-o", "float.tflite").status == 0
    assert run_command("model.onnx", "--quantize", "fp16", "-o", "q.tflite").status == 0
    float_names, float16_names = (
        get_operator_names(working_directory / name) for name in ("float.tflite", "q.tflite")
    )
    assert [name for name in float16_names if name != "DEQUANTIZE"] == float_names


def test_nn_output_stores_float16(working_directory):
    assert run_command("model.onnx", "--quantize", "fp16", "--check", "-o", "q.nn").status == 0
    assert (working_directory / "q.nn").stat().st_size < 0.6 * (
        working_directory / "model.onnx"
    ).stat().st_size


def test_nn_output_warns_if_a_layer_requires_float32(working_directory):
    graph_text = (
        "g (float[1,8] x) => (y) <float[8,8] w1, float[8] k> { a = MatMul(x, w1) y = Max(a, k) }"
    )
    onnx.save(build_signed_model(graph_text), "model.onnx")
    result = run_command("model.onnx", "--quantize", "fp16", "-o", "q.nn")
    assert "warning: the float16 weights are stored as float32" in result.stderr
    assert "the LOAD layer" in result.stderr


@pytest.mark.parametrize(
    ("has_samples", "expected_precision"), [(False, "int4"), (True, "int4-per-row")]
)
def test_int4_has_block_scales_unless_samples_allow_row_scales(has_samples, expected_precision):
    source_proto = build_signed_model(
        "g (float[32,256] x) => (y) <float[256,256] w1> { y = MatMul(x, w1) }"
    )
    options = {"calibration": make_samples([(32, 256)] * 8), "min_snr": 10} if has_samples else {}
    model = opt_tool.quantize(opt_tool.load(source_proto), "int4", **options)
    assert get_precisions(model) == [expected_precision]


def test_int8_io_has_only_integer_tensors(working_directory):
    options = "--quantize", "int8-full", "--calibration", "samples.npz", "--int8-io", "--check"
    assert run_command("model.onnx", *options, "-o", "q.tflite").status == 0
    tensor_details = Interpreter("q.tflite").get_tensor_details()
    assert {np.dtype(tensor["dtype"]).name for tensor in tensor_details} == {"int8", "int32"}


def test_int8_full_error_names_the_op_without_a_kernel():
    model = opt_tool.load(build_model("g (float[1,4] x) => (y) { y = Floor(x) }"))
    with pytest.raises(opt_tool.UnsupportedError, match=r"barracuda.floor.*has no kernel"):
        opt_tool.quantize(model, "int8-full", calibration=make_samples([(1, 4)] * 4))


def quantize_outlier_model(hidden_size):
    """Quantize a model whose input feature 0 is scaled by 1e4 and has zero weights in `w1`."""
    source_proto = build_signed_model(f"""g (float[32,1024] x) => (y)
        <float[1024,{hidden_size}] w1, float[{hidden_size},512] w2, float[512,512] w3>
        {{ a = MatMul(x, w1)  b = Tanh(a)  c = MatMul(b, w2)  d = Tanh(c)  y = MatMul(d, w3) }}""")
    weights = onnx.numpy_helper.to_array(source_proto.graph.initializer[0]).copy()
    weights[0] = 0
    source_proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w1"))
    samples = make_samples([(32, 1024)] * 8)
    for sample in samples:
        sample["x"][:, 0] *= 1e4
    return opt_tool.quantize(opt_tool.load(source_proto), calibration=samples, min_snr=30)


def test_smoothing_allows_int8_arithmetic_with_an_outlier_feature():
    model = quantize_outlier_model(hidden_size=128)
    assert get_precisions(model) == ["dynamic"] * 3
    assert opt_tool.to_text(model).count("barracuda.mul") == 1


def test_layer_snr_includes_the_bias_correction_of_a_layer_without_bias():
    source_proto = build_signed_model(
        "g (float[32,64] x) => (y) <float[64,64] w1> { y = MatMul(x, w1) }"
    )
    samples = [{"x": sample["x"] + 100} for sample in make_samples([(32, 64)] * 8)]
    model = opt_tool.quantize(opt_tool.load(source_proto), calibration=samples, min_snr=70)
    summary = opt_tool.report(model)["quantization"]
    assert summary["layers"][0]["snr_db"] == pytest.approx(summary["snr_db"], abs=3)


def test_only_the_sensitive_layer_has_float_arithmetic():
    model = quantize_outlier_model(hidden_size=80)  # smoothing requires at least 96 outputs
    assert get_precisions(model) == ["weight-only", "dynamic", "dynamic"]
    first_row = opt_tool.report(model)["quantization"]["layers"][0]
    assert first_row["rejected_precision"] == "dynamic" and first_row["rejected_snr_db"] < 10


@pytest.mark.parametrize("mode", ["int8", "int8-full"])
def test_dynamic_model_calibrates_on_differing_sizes(tmp_path, mode):
    source_proto = build_signed_model(DYNAMIC_CNN_GRAPH)
    samples = make_samples((1, 16, size, size + 3) for size in range(8, 20))
    model = opt_tool.quantize(
        opt_tool.load(source_proto), mode, calibration=iter(samples), min_snr=25
    )
    opt_tool.save(model, tmp_path / "q.tflite")
    (test_sample,) = make_samples([(1, 16, 21, 9)], seed=1)
    assert "float" not in get_precisions(model)[::2]
    assert measure_min_snr_db(source_proto, tmp_path / "q.tflite", test_sample) > 22


@pytest.mark.parametrize(("mode", "max_bytes_per_weight"), [("int8", 1.6), ("int4", 0.8)])
def test_tied_embedding_table_is_stored_once(tmp_path, mode, max_bytes_per_weight):
    source_proto, rng = build_signed_model(TIED_DECODER_GRAPH), np.random.default_rng(0)
    test_sample, *samples = [{"x": rng.integers(0, 512, (1, length))} for length in range(20, 29)]
    model = opt_tool.quantize(opt_tool.load(source_proto), mode, calibration=samples, min_snr=12)
    opt_tool.save(model, model_path := tmp_path / "q.tflite")
    assert model_path.stat().st_size < max_bytes_per_weight * (512 + 128) * 128
    assert measure_min_snr_db(source_proto, model_path, test_sample) > 11


def test_calibration_accepts_samples_with_an_empty_batch():
    source_proto = build_signed_model(
        "g (float[N,16,6,6] x) => (y) <float[64,16,3,3] w1> { y = Conv(x, w1) }"
    )
    samples = make_samples((batch_size, 16, 6, 6) for batch_size in (0, 0, 2, 3, 4, 1, 2, 0))
    model = opt_tool.quantize(
        opt_tool.load(source_proto), calibration=samples, min_snr=30, format="onnx"
    )
    assert get_precisions(model) != ["float"]


def test_transposed_convolution_with_one_output_channel_is_not_static():
    source_proto = build_signed_model("""g (float[1,64,32,32] x) => (y)
        <float[64,64,3,3] w1, float[64,1,2,2] w2>
        { a = Conv(x, w1)  y = ConvTranspose<strides=[2,2]>(a, w2) }""")
    model = opt_tool.quantize(
        opt_tool.load(source_proto), calibration=make_samples([(1, 64, 32, 32)] * 4)
    )
    assert get_precisions(model) == ["dynamic", "float"]


def test_lookup_has_no_blockwise_table_because_the_gpu_accelerator_crashes(tmp_path):
    source_proto = build_signed_model(TIED_DECODER_GRAPH)
    opt_tool.save(
        opt_tool.quantize(opt_tool.load(source_proto), "int4"), model_path := tmp_path / "q.tflite"
    )
    interpreter = Interpreter(str(model_path))
    (lookup_op,) = (
        op for op in interpreter._get_ops_details() if op["op_name"] == "EMBEDDING_LOOKUP"
    )
    tensor_details = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    assert tensor_details[lookup_op["inputs"][1]]["quantization_parameters"]["scales"].shape == (
        512,
    )


def test_layers_inside_control_flow_are_quantized(tmp_path):
    source_proto, samples = build_signed_model(IF_GRAPH), make_samples([(4, 64)] * 8)
    model = opt_tool.quantize(opt_tool.load(source_proto), calibration=samples, min_snr=30)
    opt_tool.save(model, tmp_path / "q.tflite")
    assert len(get_precisions(model)) == 2 and "float" not in get_precisions(model)
    for x in (samples[0]["x"], -samples[0]["x"]):
        assert measure_min_snr_db(source_proto, tmp_path / "q.tflite", {"x": x}) > 30


def test_layers_inside_a_loop_are_quantized(tmp_path):
    source_proto = build_signed_model("""g (float[4,64] x) => (y)
        <float[64,64] w1, int64 trip_count = {3}> {
        y = Loop(trip_count, , x) <
          body = b (int64 i, bool c, float[4,64] state) => (bool d, float[4,64] z)
            { d = Identity(c)  a = MatMul(state, w1)  z = Add(state, a) }> }""")
    test_sample, *samples = make_samples([(4, 64)] * 9)
    model = opt_tool.quantize(opt_tool.load(source_proto), calibration=samples, min_snr=30)
    opt_tool.save(model, model_path := tmp_path / "q.tflite")
    assert get_precisions(model) and "float" not in get_precisions(model)
    assert measure_min_snr_db(source_proto, model_path, test_sample) > 30


@pytest.mark.parametrize("mask_value", ["-inf", "-1e30", "-10000"])
def test_additive_mask_does_not_determine_static_ranges(tmp_path, mask_value):
    source_proto = build_signed_model(f"""g (float[32,4] x) => (y)
        <float[4,4] w1, float[4] mask = {{0, {mask_value}, 0, 0}}>
        {{ a = MatMul(x, w1)  b = Add(a, mask)  y = Softmax(b) }}""")
    test_sample, *samples = make_samples([(32, 4)] * 9)
    model = opt_tool.quantize(opt_tool.load(source_proto), "int8-full", calibration=samples)
    opt_tool.save(model, model_path := tmp_path / "q.tflite")
    assert measure_min_snr_db(source_proto, model_path, test_sample) > 28


def test_check_uses_the_declared_snr_and_the_tolerance_of_float_outputs():
    source_proto = build_signed_model("""g (float[32,256] x) => (y, z) <float[256,256] w1>
        { y = MatMul(x, w1) z = Mul(x, x) }""")
    samples = make_samples([(32, 256)] * 8)
    model = opt_tool.quantize(opt_tool.load(source_proto), calibration=samples, min_snr=30)
    assert "'y' has an SNR of" in opt_tool.check(model, format="tflite")[-1]

    def check_modified_model(old_text, new_text):
        model_text = opt_tool.to_text(model)
        assert old_text in model_text
        modified_module = opt_tool.parse(model_text.replace(old_text, new_text)).module
        opt_tool.check(replace(model, module=modified_module), format="tflite")

    with pytest.raises(opt_tool.CheckError, match="below the declared 30"):
        check_modified_model(" quantize_input=true", " activation=relu quantize_input=true")
    with pytest.raises(opt_tool.CheckError, match="after quantization, output 'z' differs"):
        check_modified_model("barracuda.mul", "barracuda.add")
