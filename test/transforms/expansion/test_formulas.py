"""expand-formulas: each operator expands to layers with equal results, at any input size."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import opt_tool
from support.litert_runs import run_tflite
from support.rewrites import assert_equivalent_after_passes, get_ir_op_types, make_signed_inputs
from support.round_trips import build_model, run_model

# fmt: off
# The symbolic dimensions of a graph are bound to the sizes 4, 6, 8 and so on, in order.
ONNX_RUNTIME_GRAPHS = [
    "(float[N,15,1] x) => (y) { y = DFT<onesided=1>(x) }",
    "(float[2,6,T,2] x) => (y) <int64 n = {9}, int64 a = {1}> { y = DFT<inverse=1>(x, n, a) }",
    "(float[N,9,2] x) => (y) <int64 n = {4}> { y = DFT(x, n) }",
    "(float[N,9,2] x) => (y) { y = DFT<inverse=1, onesided=1>(x) }",
    "(float[N,5,2] x) => (y) <int64 n = {11}> { y = DFT<inverse=1, onesided=1>(x, n) }",
    "(float[N,256,1] x) => (y) { y = DFT<onesided=1>(x) }",
    "(float[N,T,1] x) => (y) <int64 s = {2}, float[5] w> { y = STFT(x, s, w) }",
    """(float[N,40,2] x) => (y) <int64 s = {7}, int64 n = {4}>
        { y = STFT<onesided=0>(x, s, "", n) }""",
    "(float[N,500] x, float[160] w) => (y) <int64 s = {64}> { y = STFT(x, s, w) }",
    "(float[N] x) => (y) <int64 n = {9}> { y = BlackmanWindow<periodic=0>(n) }",
    "(float[N] x) => (y) { n = Size(x)  y = HammingWindow(n) }",
    "(float[N] x) => (y) { n = Size(x)  y = HannWindow<periodic=0>(n) }",
    """(float[N] x) => (y)
        <int64 m = {80}, int64 n = {400}, int64 r = {16000}, float l = {20}, float h = {8000}>
        { y = MelWeightMatrix(m, n, r, l, h) }""",
    "(float[N,2,3] t, float[N,1,H,W] x) => (y) { s = Shape(x)  y = AffineGrid(t, s) }",
    """(float[2,3,4] t) => (y) <int64[5] s = {2,1,1,3,4}>
        { y = AffineGrid<align_corners=1>(t, s) }""",
    """(float[N,2,H,W] x, float[N,18,H,W] o) => (y) <float[3,2,3,3] w>
        { y = DeformConv<pads=[1,1,1,1]>(x, w, o) }""",
    """(float[N,12,7,6] x, float[N,36,4,4] o, float[N,18,4,4] m) => (y)
        <float[4,6,2,3] w, float[4] b>
        { y = DeformConv<group=2, offset_group=3, strides=[2,1], dilations=[1,2], pads=[1,0,0,2]>
            (x, w, o, b, m) }""",
    """(float[N,2,H,W] x) => (y) <float[2,3,1,3] w, float[3] b>
        { y = ConvTranspose<auto_pad="SAME_UPPER", strides=[3,2]>(x, w, b) }""",
    """(float[N,2,3,3] x) => (y) <float[2,3,1,3] w, float[3] b>
        { y = ConvTranspose<output_shape=[9,6], strides=[3,2]>(x, w, b) }""",
    """(float[N,12,20] x) => (y) <int64[2] i = {5,7}, int64[2] b = {2,3}>
        { y = Col2Im(x, i, b) }""",
    """(float[N,20,8] x) => (y) <int64[2] i = {10,6}, int64[2] b = {5,2}>
        { y = Col2Im<strides=[2,3], dilations=[1,2], pads=[2,1,0,0]>(x, i, b) }""",
    "(float[N,9,2] x) => (y) <int64[1] i = {10}, int64[1] b = {9}> { y = Col2Im(x, i, b) }",
    """(float[N,3,T] x) => (y) <int64[1] b = {3}, int64[1] two = {2}>
        { t = Shape<start=2>(x)  i = Add(t, two)  y = Col2Im(x, i, b) }""",
    "(float[N,2,H,W] x) => (y, i) { y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }",
    """(float[N,2,7,9] x) => (y, i) { y, i = MaxPool<kernel_shape=[3,2], strides=[2,3],
        dilations=[2,1], pads=[1,1,2,0], ceil_mode=1, storage_order=1>(x) }""",
    """(float[N,2,T] x) => (y, i)
        { r = Sign(x)  y, i = MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER">(r) }""",
    """(float[N,2,7] x) => (y)
        { y = AveragePool<kernel_shape=[2],strides=[2], auto_pad="SAME_UPPER", ceil_mode=1>(x) }""",
    """(float[N,2,H,W] x) => (y) { p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i) }""",
    """(float[1,2,5] x, int64[1,2,5] i) => (y) <int64[3] s = {1,2,11}>
        { y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, i, s) }""",
    """(float[N,T,5] x) => (y, m, s) <float[5] g>
        { y, m, s = LayerNormalization<epsilon=0.1>(x, g) }""",
    """(float[N,3,T] x) => (y, m, v) <float[3] g, float[3] b, float[3] mean, float[3] variance>
        { y, m, v = BatchNormalization<training_mode=1>(x, g, b, mean, variance) }""",
    "(float[H,W] x) => (y) { y = EyeLike<k=-1, dtype=6>(x) }",
    "(float[H,W,3] x) => (y) <int64[2] s = {7,3}> { y = CenterCropPad<axes=[0,-2]>(x, s) }",
    "(float[N,2,9,3] c, float[N,2,S,3] u, int64[N] i) => (y) { y = TensorScatter(c, u, i) }",
    "(float[N,9,3] c, float[N,S,3] u) => (y) { y = TensorScatter(c, u) }",
    """(float[1,5,3] c, float[1,3,3] u) => (y) <int64[1] i = {4}>
        { y = TensorScatter<mode="circular">(c, u, i) }""",
    "(float[T,3,2] x) => (y) <int64[3] n = {4,1,3}> { y = ReverseSequence(x, n) }",
    "(float[N,3,3] x, float[2,2] z) => (y, w) { y = Det(x)  w = Det(z) }",
    "(float[N,3] x, int64 a) => (y) { y = CumSum<reverse=1>(x, a) }",
]

# ONNX Runtime has no kernel for these operators, so ONNX's reference implementation is used.
REFERENCE_GRAPHS = [
    "(float[N,5] a, float[N,5] b) => (y) { y = SwiGLU<alpha=1.5>(a, b) }",
    '(float[N,5] a, float[N,5] b) => (y) { y = GeGLU<approximate="tanh">(a, b) }',
    "(float[N,5] x) => (y) <int64 a = {1}> { y = CumProd<exclusive=1, reverse=1>(x, a) }",
    "(float[N] x) => (y) <int64 n = {6}> { y = HammingWindow<alpha=0.6, beta=0.3>(n) }",
    "(float[5,N] x) => (y) { y = LogCumSumExp(x) }",
    """(float[N,3,T] x, float[N,3,4] p) => (y, s) <float[3,1,3] w, float[3] b>
        { y, s = CausalConvWithState<dilation=2, activation="silu">(x, w, b, p) }""",
    """(float[4,3,5] x, int64[4,5] t) => (y, p) <float[3] w>
        { y, p = SoftmaxCrossEntropyLoss<ignore_index=0>(x, t, w) }""",
    '(float[4,3] x, int64[4] t) => (y) { y = NegativeLogLikelihoodLoss<reduction="none">(x, t) }',
]

UNEXPANDED_CASES = [
    ("DFT", "(float[2,T,1] x) => (y) { y = DFT(x) }"),
    ("DFT", "(double[2,4,1] x) => (y) { y = DFT(x) }"),
    ("DFT", "(float[1,8388608,1] x) => (y) { y = DFT(x) }"),
    ("Det", "(float[4,4] x) => (y) { y = Det(x) }"),
    ("STFT", "(float[1,40,1] x, int64 s) => (y) <float[4] w> { y = STFT(x, s, w) }"),
    ("MaxPool", """(float[1,2,7] x) => (y, i)
        { y, i = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x) }"""),
]
# fmt: on


def assert_litert_outputs_match(model, feeds, expected_outputs):
    for actual, expected in zip(run_tflite(model, feeds), expected_outputs, strict=True):
        tolerance = 2e-5 * np.abs(expected).max(initial=1) * (expected.dtype.kind == "f")
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("graph_text", ONNX_RUNTIME_GRAPHS)
def test_formula_matches_onnx_runtime(graph_text):
    model = build_model(f"g {graph_text}", 24)
    assert_equivalent_after_passes("simplify,expand-formulas", model)
    feeds = make_signed_inputs(model)
    assert_litert_outputs_match(model, feeds, run_model(model, feeds))


@pytest.mark.parametrize("graph_text", REFERENCE_GRAPHS)
def test_formula_matches_reference_implementation(graph_text):
    model = build_model(f"g {graph_text}", 29)
    feeds = make_signed_inputs(model)
    assert_litert_outputs_match(model, feeds, ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize(("op_type", "graph_text"), UNEXPANDED_CASES)
def test_op_is_kept_if_a_precondition_fails(op_type, graph_text):
    assert get_ir_op_types("expand-formulas", build_model(f"g {graph_text}")) == op_type


@pytest.mark.parametrize("axes", [[0, 1], [-1, 1], [3, 0]])
def test_run_time_axes_of_unsqueeze_become_a_shape(axes):
    model = build_model("g (float[3,2] x, int64[2] a) => (y) { y = Unsqueeze(x, a) }")
    assert assert_equivalent_after_passes("expand-formulas", model, a=np.array(axes)).endswith(
        "Reshape"
    )


@pytest.mark.parametrize("spatial_shape", [[7], [5, 7], [3, 5, 7]])
def test_deform_conv_with_integer_offsets_copies_pixels_exactly(spatial_shape):
    rank = len(spatial_shape)
    model = build_model(f"""
        g (float{[1, 1, *spatial_shape]} x, float{[1, rank, *spatial_shape]} o) => (y)
        <float{[1] * (rank + 2)} w = {{1}}> {{ y = DeformConv(x, w, o) }}""")
    feeds = make_signed_inputs(model)
    feeds["o"][:] = 0
    feeds["o"][:, -1] = 2
    expected = np.concatenate([feeds["x"][..., 2:], 0 * feeds["x"][..., :2]], axis=-1)
    np.testing.assert_array_equal(run_tflite(model, feeds)[0], expected)


def test_error_names_the_failed_precondition():
    model = build_model("g (float[1,40,1] x, int64 s) => (y) <float[4] w> { y = STFT(x, s, w) }")
    with pytest.raises(opt_tool.UnsupportedError, match="frame_step must be a positive constant"):
        run_tflite(model, {})


def test_optimize_onnx_keeps_the_operator():
    model = build_model("g (float[2,16,1] x) => (y) { y = DFT(x) }")
    assert assert_equivalent_after_passes("optimize-onnx", model) == "DFT"


@pytest.mark.parametrize("dft_length", [131, 400, 3 * 257, 2**14, 16000])
def test_long_dft_matches_numpy(dft_length):
    """ONNX Runtime is less accurate than NumPy if `dft_length` is not a power of two."""
    model = build_model(f"g (float[2,{dft_length},2] x) => (y) {{ y = DFT(x) }}")
    feeds = make_signed_inputs(model)
    spectrum = np.fft.fft(feeds["x"] @ np.array([1, 1j]))
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    assert_litert_outputs_match(model, feeds, [expected])


def test_dft_tables_grow_linearly():
    model = opt_tool.load(build_model("g (float[1,65536,1] x) => (y) { y = DFT(x) }"))
    assert opt_tool.to_onnx(opt_tool.compile(model, "expand-formulas")).ByteSize() < 24 * 65536


@pytest.mark.parametrize(
    ("op_type", "reference_function"), [("Expm1", np.expm1), ("Log1p", np.log1p)]
)
def test_expm1_and_log1p_keep_relative_precision_near_zero(op_type, reference_function):
    x = np.concatenate([np.geomspace(1e-20, 50, 150), -np.geomspace(1e-20, 0.99, 150)], dtype="f4")
    model = build_model(f"g (float[300] x) => (y) {{ y = {op_type}(x) }}", 29)
    np.testing.assert_allclose(run_tflite(model, {"x": x})[0], reference_function(x), rtol=2e-6)
