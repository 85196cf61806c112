"""The default tuning preserves each output element's data dependencies, and the weight size."""

import re
from itertools import product

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from support.random_layers import LAYER_FAMILIES, RandomModelBuilder
from support.round_trips import build_model, parse_model, run_model

EXACT_PASSES = "layout-nhwc{io=keep}"
UNTUNED_PASSES = f"{EXACT_PASSES},prepare-litert{{tune=false}}"
FAST_MATH_PASSES = f"enable-fast-math,{EXACT_PASSES}"

# fmt: off
DEFAULT_TUNED_CASES = {
    "transposed":
        """g (float[1,4,6,7] x) => (y) <float[4,5,2,2] w, float[5] bias>
        { y = ConvTranspose<strides=[2,2]>(x, w, bias) }""",
    "transposed_odd_kernel":
        """g (float[2,4,6,7] x) => (y) <float[4,5,3,3] w, float[5] bias>
        { y = ConvTranspose<strides=[2,2], pads=[1,1,0,0]>(x, w, bias) }""",
    "transposed_groups":
        """g (float[1,4,6,7] x) => (y) <float[4,3,3,4] w, float[6] bias>
        { y = ConvTranspose<strides=[2,3], group=2>(x, w, bias) }""",
    "transposed_1d":
        """g (float[1,4,9] x) => (y) <float[4,5,7] w, float[5] bias>
        { y = ConvTranspose<strides=[3], pads=[2,1]>(x, w, bias) }""",
    "transposed_depthwise":
        """g (float[1,4,6,7] x) => (y) <float[4,1,3,3] w, float[4] bias>
        { y = ConvTranspose<strides=[2,2], group=4>(x, w, bias) }""",
    **{
        f"depthwise_{kernel_height}x{kernel_width}_stride_{stride}":
        f"""g (float[1,4,13,14] x) => (y)
            <float[4,1,{kernel_height},{kernel_width}] w, float[4] bias>
            {{ y = Conv<group=4, pads=[1,2,0,1], strides=[1,{stride}]>(x, w, bias) }}"""
        for kernel_height, kernel_width, stride in [
            (1, 1, 2), (1, 2, 1), (1, 5, 2), (7, 1, 1), (4, 4, 2), (6, 5, 1), (7, 7, 1),
            (11, 11, 1)]
    },
    "depthwise_pointwise":
        """g (float[1,4,5,6] x) => (y) <float[4,1,1,1] w, float[4] bias>
        { y = Conv<group=4>(x, w, bias) }""",
    "depthwise_dilated":
        """g (float[1,4,13,14] x) => (y) <float[4,1,7,6] w, float[4] bias>
        { y = Conv<group=4, pads=[9,2,7,3], dilations=[3,2], strides=[1,2]>(x, w, bias) }""",
    "depthwise_dilated_partial_microkernel":
        """g (float[1,4,30] x) => (y) <float[4,1,5] w, float[4] bias>
        { y = Conv<group=4, pads=[8,0], dilations=[2]>(x, w, bias) }""",
    "depth_multiplier":
        """g (float[2,8,7,9] x) => (y) <float[24,1,3,2] w, float[24] bias>
        { y = Conv<group=8, pads=[1,0,1,1], strides=[2,1]>(x, w, bias) }""",
    "nearest_upsampling":
        """g (float[2,5,4,6] x) => (y) <float[4] scales = {1,1,3,2}>
        { y = Resize(x, , scales) }""",
    "single_channel":
        "g (float[1,1,9,9] x) => (y) <float[1,1,2,3] w, float[1] bias> { y = Conv(x, w, bias) }",
    "upsampled":
        """g (float[1,64,12,13] x) => (y)
        <float[64,64,3,3] w, float[64] bias, float[4] scales = {1,1,2,2}>
        { u = Resize(x, , scales) y = Conv<pads=[1,1,1,1]>(u, w, bias) }""",
    "upsampled_reflected":
        """g (float[1,64,12,13] x) => (y)
        <float[64,64,3,3] w, float[64] bias, float[4] scales = {1,1,2,2},
        int64[8] pads = {0,0,1,1,0,0,1,1}>
        { u = Resize(x, , scales) p = Pad<mode="reflect">(u, pads) y = Conv(p, w, bias) }""",
    "upsampled_asymmetric":
        """g (float[2,64,11,12] x) => (y)
        <float[64,64,4,2] w, float[64] bias, float[4] scales = {1,1,3,2}>
        { u = Resize(x, , scales) y = Conv<pads=[4,0,1,2]>(u, w, bias) }""",
    "packed_taps":
        """g (float[2,96,20,21] x) => (y) <float[2,96,3,2] w, float[2] bias>
        { y = Conv<pads=[1,0,2,1]>(x, w, bias) }""",
    "packed_taps_1d":
        """g (float[1,64,900] x) => (y) <float[1,64,7] w, float[1] bias>
        { y = Conv<pads=[3,3]>(x, w, bias) }""",
    "packed_tap_blocks":
        """g (float[1,32,20,54] x) => (y) <float[3,32,9,9] w, float[3] bias>
        { y = Conv<pads=[4,3,2,4]>(x, w, bias) }""",
    "packed_taps_one_output":
        """g (float[2,8,40,50] x) => (y) <float[1,8,5,5] w, float[1] bias>
        { y = Conv<pads=[2,2,2,2]>(x, w, bias) }""",
    "shared_decimation_filter":
        """g (float[1,1,4001] x) => (y) <float[1,1,64] w, float[1] bias>
        { a = Conv<strides=[2], pads=[31,31]>(x, w, bias) b = Abs(a)
        y = Conv<strides=[2], pads=[31,31]>(b, w, bias) }""",
    "stride_folded_into_channels":
        """g (float[2,1,2000] x) => (y) <float[32,1,48] w, float[32] bias>
        { y = Conv<strides=[32], pads=[5,9]>(x, w, bias) }""",
    "dilation_above_input_size":
        """g (float[1,4,5,9] x) => (y) <float[6,4,3,3] w, float[6] bias>
        { y = Conv<dilations=[6,6], pads=[6,6,6,6]>(x, w, bias) }""",
    "depthwise_single_row":
        """g (float[1,4,1,9] x) => (y) <float[4,1,3,3] w, float[4] bias>
        { y = Conv<group=4, pads=[1,1,1,1]>(x, w, bias) }""",
    "padding_taps_split_by_row":
        """g (float[2,128,3,26] x) => (y) <float[128,128,3,3] w, float[128] bias>
        { y = Conv<pads=[1,1,1,1]>(x, w, bias) }""",
    "padding_taps_split_by_tap":
        """g (float[1,256,9,9] x) => (y) <float[256,256,3,3] w, float[256] bias>
        { y = Conv<dilations=[6,6], pads=[6,6,6,6]>(x, w, bias) }""",
    "transposed_few_outputs":
        """g (float[1,24,6,7] x) => (y) <float[24,3,2,2] w, float[3] bias>
        { y = ConvTranspose<strides=[2,2]>(x, w, bias) }""",
    "upsampled_and_concatenated":
        """g (float[1,48,24,28] x) => (y)
        <float[32,144,3,3] w, float[32] bias, float[4] twice = {1,1,2,2},
        float[4] four_times = {1,1,4,4}, int64[2] starts = {0,0}, int64[2] half_size = {12,14},
        int64[2] quarter_size = {6,7}, int64[2] axes = {2,3}>
        { a = Slice(x, starts, half_size, axes) b = Slice(x, starts, quarter_size, axes)
        u = Resize(a, , twice) v = Resize(b, , four_times) c = Concat<axis=1>(u, x, v)
        y = Conv<pads=[1,1,1,1]>(c, w, bias) }""",
    "cubic_upsampling":
        """g (float[2,3,9,12] x) => (y) <float[4] scales = {1,1,2,3}>
        { y = Resize<mode="cubic">(x, , scales) }""",
    "space_to_depth":
        """g (float[1,3,8,10] x) => (y) <float[8,12,3,3] w, float[8] bias>
        { s = SpaceToDepth<blocksize=2>(x) y = Conv<pads=[1,1,1,1]>(s, w, bias) }""",
    "pointwise_conv_after_upsampling":
        """g (float[1,8,8,8] x) => (y)
        <float[64,8,1,1] w, float[64] bias, float[8,64,1,1] w2, float[8] bias2, float[4] scales
        = {1,1,4,4}> { a = Conv(x, w, bias) u = Resize(a, , scales) y = Conv(u, w2, bias2) }""",
    "pointwise_before_average_pool":
        """g (float[1,4,8,8] x) => (y) <float[8,4,1,1] w, float[8] bias>
        { a = Conv(x, w, bias) y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a) }""",
    "full_width_kernel":
        """g (float[2,128,5,7] x) => (y) <float[200,128,1,1] w, float[200] shift>
        { y = Conv(x, w, shift) }""",
    "remainder_channels":
        """g (float[1,32,20,24] x) => (y) <float[40,32,3,3] w, float[40] bias>
        { y = Conv<pads=[1,0,1,1], strides=[1,2]>(x, w, bias) }""",
    "short_concat":
        """g (float[1,40,30,1] x) => (y)
        { a = Neg(x) b = Abs(x) y = Concat<axis=3>(x, a, b, b, a, x, b) }""",
    "short_softmax":
        "g (float[1,40,30,3] x) => (y) { y = Softmax(x) }",
}
DEPENDENCE_CHANGING_CASES = {
    "winograd":
        """g (float[1,64,24,32] x) => (y) <float[64,64,3,3] w, float[64] bias>
        { y = Conv<pads=[1,1,1,1]>(x, w, bias) }""",
    "scale_bias":
        """g (float[2,4,5,9] x) => (y) <float[9] w, float[9] shift>
        { a = Mul(x, w) y = Add(a, shift) }""",
    "few_outputs":
        """g (float[1,8,12,32] x) => (y) <float[2,8,3,3] w, float[2] bias>
        { y = Conv<pads=[1,1,1,1]>(x, w, bias) }""",
    "narrow_groups":
        """g (float[1,16,6,6] x) => (y) <float[16,4,3,3] w, float[16] bias>
        { y = Conv<group=4>(x, w, bias) }""",
    "stride_above_kernel":
        """g (float[1,4,6,7] x) => (y) <float[4,5,2,2] w, float[5] bias>
        { y = ConvTranspose<strides=[3,3]>(x, w, bias) }""",
}
WEIGHT_GROWING_CASES = {
    "expanded":
        "g (float[2,1,5] x) => (y) <int64[3] shape = {2,3,5}> { y = Expand(x, shape) }",
    "short_rows":
        "g (float[1,40,30,3] x) => (y) <float[3] w> { y = Mul(x, w) }",
    "shared_weights":
        """g (float[1,3,8,10] x) => (y) <float[12,12,1,3] w>
        { s = SpaceToDepth<blocksize=2>(x) a = Conv(s, w) b = Abs(a) y = Conv(b, w) }""",
}
# fmt: on
UNTUNED_CASES = {
    f"depthwise_{kernel}": f"""g (float[1,4,9,9] x) => (y) <float[4,1,{kernel}] w, float[4] bias>
        {{ y = Conv<group=4>(x, w, bias) }}"""
    for kernel in ("1,3", "2,2", "3,3", "5,5")
}
NONZERO_AT_ZERO_CASES = ("short_softmax", "full_width_kernel", "scale_bias")
ALL_CASES = DEFAULT_TUNED_CASES | UNTUNED_CASES | DEPENDENCE_CHANGING_CASES | WEIGHT_GROWING_CASES


def build_case(case_name, has_bias):
    """Build the case `case_name`. If `has_bias` is false, `bias` and `bias2` are removed."""
    text = (
        ALL_CASES[case_name]
        if has_bias
        else re.sub(r",\s+(float\[\d+\]\s+)?bias2?", "", ALL_CASES[case_name])
    )
    return build_model(text, signed=("w", "w2"))


def compile_to_bytes(proto, passes, directory):
    path = directory / "model.tflite"
    opt_tool.save(opt_tool.compile(opt_tool.load(proto), passes), path)
    return path.read_bytes()


def create_runner(file_bytes):
    runner = Interpreter(model_content=file_bytes, num_threads=1).get_signature_runner()
    return lambda x: runner(x=x)["y"]


def count_weight_bytes(file_bytes):
    model = schema.ModelT.InitFromPackedBuf(file_bytes, 0)
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
    buffer_indices = {
        tensor.buffer for tensor in tensors if tensor.type == schema.TensorType.FLOAT32
    }
    return sum(len(data) for i in buffer_indices if (data := model.buffers[i].data) is not None)


def create_case_input(case_name):
    (x,) = parse_model(ALL_CASES[case_name]).graph.input
    shape = [dim.dim_value for dim in x.type.tensor_type.shape.dim]
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def count_dependence_mismatches(proto, file_bytes, x):
    """Count the outputs that change on only one runtime when one input element is perturbed."""
    runners = create_runner(file_bytes), lambda x: run_model(proto, {"x": x})[0]
    baseline_outputs = [runner(x) for runner in runners]
    np.testing.assert_allclose(*baseline_outputs, rtol=0, atol=2e-5, strict=True)
    indices = [0, x.size - 1, *np.random.default_rng(1).integers(x.size, size=4)]
    mismatch_count = 0
    for index, value in product(indices, (np.nan, np.inf, -np.inf, 1e12)):
        perturbed_input = x.copy()
        perturbed_input.flat[index] = value
        actual, expected = (
            runner(perturbed_input) != y for runner, y in zip(runners, baseline_outputs)
        )
        mismatch_count += np.count_nonzero(actual != expected)
    return mismatch_count


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("case_name", ALL_CASES)
def test_default_tuning_preserves_dependencies_and_weight_size(case_name, has_bias, tmp_path):
    proto = build_case(case_name, has_bias)
    tuned_bytes, untuned_bytes = (
        compile_to_bytes(proto, passes, tmp_path) for passes in (EXACT_PASSES, UNTUNED_PASSES)
    )
    assert (tuned_bytes != untuned_bytes) == (case_name in DEFAULT_TUNED_CASES)
    # LiteRT requires a bias. Without tuning, the per-group operators share one shorter zero bias.
    zero_bias_bytes = {"transposed_groups": 12, "transposed_depthwise": 12}.get(case_name, 0)
    weight_growth_bytes = count_weight_bytes(tuned_bytes) - count_weight_bytes(untuned_bytes)
    assert weight_growth_bytes <= (0 if has_bias else zero_bias_bytes)
    assert count_dependence_mismatches(proto, tuned_bytes, create_case_input(case_name)) == 0


@pytest.mark.parametrize(
    "case_name", [name for name in ALL_CASES if name not in NONZERO_AT_ZERO_CASES]
)
def test_default_tuning_preserves_zero_regions(case_name, tmp_path):
    proto, x = build_case(case_name, has_bias=False), create_case_input(case_name)
    x[..., 1:] = 0
    if x.ndim == 4:
        x[:, :, 2:] = 0
    is_zero = run_model(proto, {"x": x})[0] == 0
    assert is_zero.any()
    assert not create_runner(compile_to_bytes(proto, EXACT_PASSES, tmp_path))(x)[is_zero].any()


@pytest.mark.parametrize("case_name", DEPENDENCE_CHANGING_CASES)
def test_fast_math_preserves_finite_values_but_not_dependencies(case_name, tmp_path):
    proto = build_case(case_name, has_bias=True)
    file_bytes = compile_to_bytes(proto, FAST_MATH_PASSES, tmp_path)
    assert count_dependence_mismatches(proto, file_bytes, create_case_input(case_name)) > 0


@pytest.mark.parametrize("case_name", WEIGHT_GROWING_CASES)
def test_fast_math_enlarges_weights(case_name, tmp_path):
    proto = build_case(case_name, has_bias=True)
    fast_math_bytes, exact_bytes = (
        compile_to_bytes(proto, passes, tmp_path) for passes in (FAST_MATH_PASSES, EXACT_PASSES)
    )
    assert count_weight_bytes(fast_math_bytes) > count_weight_bytes(exact_bytes)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "layer_family",
    [
        "conv",
        "wide_conv",
        "large_depthwise_conv",
        "conv_transpose",
        "resampled_conv",
        "short_row_softmax",
    ],
)
def test_fast_math_matches_reference_on_random_layers(layer_family, seed):
    builder = RandomModelBuilder(seed)
    model = opt_tool.load(builder.build_onnx_model(LAYER_FAMILIES[layer_family](builder)))
    opt_tool.check(opt_tool.compile(model, FAST_MATH_PASSES), builder.feeds, format="tflite")


@pytest.mark.parametrize("op_type", ["Min", "Max"])
def test_integer_clamp_at_zero_matches_reference(op_type, tmp_path):
    proto = build_model(
        f"g (int32[2048] x) => (y) <int32 zero = {{0}}> {{ y = {op_type}(x, zero) }}"
    )
    x = np.resize(np.array([-(2**31), -1, 0, 1, 2**31 - 1], np.int32), 2048)
    actual = create_runner(compile_to_bytes(proto, EXACT_PASSES, tmp_path))(x)
    np.testing.assert_array_equal(actual, run_model(proto, {"x": x})[0], strict=True)


@pytest.mark.parametrize("batch_size", [0, 3])
def test_full_width_kernel_supports_dynamic_batch(batch_size, tmp_path):
    proto = build_model(ALL_CASES["full_width_kernel"].replace("float[2,", "float[N,"))
    x = np.random.default_rng(0).random((batch_size, 128, 5, 7), np.float32)
    actual = create_runner(compile_to_bytes(proto, EXACT_PASSES, tmp_path))(x)
    np.testing.assert_allclose(actual, run_model(proto, {"x": x})[0], rtol=1e-5, strict=True)
