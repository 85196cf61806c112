"""An upgraded operator computes the same results as the original on ONNX Runtime."""

import itertools

import numpy as np
import pytest

import opt_tool
from support.round_trips import (
    assert_round_trip_equivalent,
    export_after_round_trip,
    get_op_types,
    parse_model,
    run_model,
)

IMAGE_INPUT = "float[2,4,5,7] x"


def make_model(opset, node, inputs=IMAGE_INPUT, outputs="float[?,?,?,?] y", constants=""):
    return parse_model(f"g ({inputs}) => ({outputs}) <{constants}> {{ {node} }}", opset)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "y = Clip<min=2.0, max=6.0>(x)"),
        (10, "y = Clip<max=6.0>(x)"),
        (10, "y = Clip(x)"),
        (10, "y = Pad<pads=[0,0,1,2,0,0,-1,1], value=1.5>(x)"),
        (7, 'y = Pad<pads=[0,0,1,2,0,0,2,1], mode="reflect">(x)'),
        (9, "y = Slice<starts=[1,-3], ends=[4,1000], axes=[2,3]>(x)"),
        (9, "y = Slice<starts=[1], ends=[2]>(x)"),
        (9, "y, i = TopK<k=2, axis=2>(x)"),
        (11, "a, y = Split<axis=3, split=[3,4]>(x)"),
        (11, "a, y = Split<axis=1>(x)"),
        (13, "a, y = Split<axis=1>(x)"),
        (11, "u = Unsqueeze<axes=[4,0]>(x) y = Squeeze<axes=[-2,0]>(u)"),
        (11, "u = Unsqueeze<axes=[1]>(x) y = Squeeze(u)"),
        (12, "y = ReduceSum<axes=[1,-1]>(x)"),
        (17, "y = ReduceMean<axes=[2]>(x)"),
        (17, "y = ReduceL2(x)"),
        (17, "y = ReduceMax<axes: ints=[]>(x)"),
        (7, "y = Dropout<ratio=0.3>(x)"),
        (7, "a, y = Dropout(x)"),
        (10, "a, m = Dropout(x) y = Cast<to=1>(m)"),
        (12, "a, m = Dropout(x) y = Cast<to=1>(m)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.7]>(x)"),
        (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.5,3.0]>(x)'),
        (7, "y = Scale<scale=1.5>(x)"),
        (7, "y = Affine<alpha=2.0, beta=-1.0>(x)"),
        (7, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0,4.0]>(x)"),
        (7, "y = ScaledTanh<alpha=2.0, beta=0.1>(x)"),
        (7, "y = ParametricSoftplus<alpha=2.0, beta=-0.5>(x)"),
        (7, "y = Crop<border=[1,2,0,1]>(x)"),
        (7, "y = Crop<border=[1,2,0,0], scale=[2,3]>(x)"),
        (7, "y = MeanVarianceNormalization(x)"),
        (7, "y = MeanVarianceNormalization<across_channels=1>(x)"),
        (8, "y = MeanVarianceNormalization<normalize_variance=0>(x)"),
        (9, "y = MeanVarianceNormalization<axes=[2,3]>(x)"),
        (9, "y = ThresholdedRelu<alpha=4.0>(x)"),
        (10, "y = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[0,0,1,1], ceil_mode=1>(x)"),
        (7, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"),
        (7, "y = LpPool<kernel_shape=[2,2]>(x)"),
        (7, "y = DepthToSpace<blocksize=2>(x)"),
    ],
)
def test_upgraded_attributes_preserve_results(opset, node):
    assert_round_trip_equivalent(make_model(opset, node))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(
    ("shape", "axis_attribute", "expects_reshape"),
    [
        ("2,3,4,5", "", True),
        ("N,3,H,5", "<axis=-2>", True),
        ("2,3,4,5", "<axis=3>", False),
        ("2,3,1,1", "", False),
        ("2,1,W,1", "", False),
        ("2,1,1,1", "", False),
    ],
)
def test_softmax_is_flattened_only_over_multiple_non_unit_axes(
    op_type, shape, axis_attribute, expects_reshape
):
    exported_model = assert_round_trip_equivalent(
        make_model(11, f"y = {op_type}{axis_attribute}(x)", f"float[{shape}] x")
    )
    assert ("Reshape" in get_op_types(exported_model)) == expects_reshape


SCALES = [0.3, 0.5, 0.6, 1.0, 1.1, 1.5, 2.0, 3.3]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("shape", ["1,1,5,7", "1,1,H,W"])
def test_resize_10_with_constant_scales_preserves_results(mode, shape):
    node = f'y = Resize<mode="{mode}">(x, s)'
    for height_scale, width_scale in itertools.product(SCALES, repeat=2):
        scales_declaration = f"float[4] s = {{1.0, 1.0, {height_scale}, {width_scale}}}"
        assert_round_trip_equivalent(
            make_model(10, node, f"float[{shape}] x", constants=scales_declaration)
        )


@pytest.mark.parametrize("scales", [(0.6, 1.5), (2, 2), (0.6, 0.5), (1.1, 0.6)])
def test_resize_10_with_runtime_scales_preserves_results(scales):
    assert_round_trip_equivalent(
        make_model(10, "y = Resize(x, s)", f"{IMAGE_INPUT}, float[4] s"), s=[1, 1, *scales]
    )


@pytest.mark.parametrize("nearest_mode", ["floor", "round_prefer_floor"])
def test_tf_half_pixel_for_nn_preserves_results(nearest_mode):
    mode_attributes = (
        f'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{nearest_mode}"'
    )
    for input_size, output_size in itertools.product(range(1, 12), repeat=2):
        constants = f"float[0] e = {{}}, int64[4] s = {{1, 1, 2, {output_size}}}"
        node = f"y = Resize<{mode_attributes}>(x, e, e, s)"
        assert_round_trip_equivalent(
            make_model(11, node, f"float[1,1,2,{input_size}] x", constants=constants)
        )


def format_batch_norm_inputs(shape):
    return ", ".join(f"float[{shape}] {name}" for name in "sbmv")


@pytest.mark.parametrize(
    ("opset", "inputs", "node"),
    [
        (7, format_batch_norm_inputs("4"), "y = BatchNormalization<spatial=1>(x, s, b, m, v)"),
        (
            7,
            format_batch_norm_inputs("4,5,7"),
            "y = BatchNormalization<spatial=0, epsilon=0.1>(x, s, b, m, v)",
        ),
        (9, format_batch_norm_inputs("4"), "y, p, q, r, t = BatchNormalization(x, s, b, m, v)"),
        (13, "float[7] s", "y = SimplifiedLayerNormalization<epsilon=0.1>(x, s)"),
        (13, "float[7] s", "y = LayerNormalization(x, s)"),
        (16, "float[2,3,3,2] p", 'g = Sin(p) y = GridSample<mode="bicubic">(x, g)'),
        (16, "float[2,3,3,2] p", 'g = Sin(p) y = GridSample<mode="bilinear">(x, g)'),
    ],
)
def test_multi_input_upgrades_preserve_results(opset, inputs, node):
    assert_round_trip_equivalent(make_model(opset, node, f"{IMAGE_INPUT}, {inputs}"))


def test_group_normalization_18_has_parameters_per_group():
    inputs = "float[1,4,2] x, float[2] s, float[2] b"
    model = make_model(
        18, "y = GroupNormalization<num_groups=2>(x, s, b)", inputs, "float[1,4,2] y"
    )
    feeds = {"x": np.float32([0, 2] * 4).reshape(1, 4, 2), "s": np.float32([1, 10])}
    [result] = run_model(export_after_round_trip(model), feeds | {"b": np.float32([0, 100])})
    np.testing.assert_allclose(result.ravel(), [-1, 1, -1, 1, 90, 110, 90, 110], rtol=1e-4)


def test_roi_align_10_preserves_results():
    constants = "float[1,4] r = {0.5, 1.0, 4.0, 3.5}, int64[1] i = {1}"
    node = "y = RoiAlign<output_height=2, output_width=3>(x, r, i)"
    assert_round_trip_equivalent(make_model(10, node, constants=constants))


def test_scatter_and_dynamic_slice_preserve_results():
    constants = "int64[1,1,1,2] i = {3, 1}, float[1,1,1,2] u = {0, 0}, int64[1] n = {2}"
    assert_round_trip_equivalent(make_model(9, "y = Scatter<axis=3>(x, i, u)", constants=constants))
    node = "e = Add(n, n) y = DynamicSlice(x, n, e, n)"
    assert_round_trip_equivalent(make_model(9, node, constants=constants))


@pytest.mark.parametrize("axis_attribute", ["", "<axis=2>"])
def test_dft_17_preserves_results(axis_attribute):
    assert_round_trip_equivalent(make_model(17, f"y = DFT{axis_attribute}(x)", "float[1,4,6,1] x"))


def test_hamming_window_17_preserves_coefficients():
    exported_model = assert_round_trip_equivalent(
        make_model(17, "y = HammingWindow(n)", "int64 n", "float[?] y"), n=8
    )
    assert exported_model.opset_import[0].version == 21


@pytest.mark.parametrize("op_type", ["ReduceLogSum", "ReduceLogSumExp"])
@pytest.mark.parametrize("element_type", ["int32", "int64"])
def test_integer_log_reductions_preserve_results(op_type, element_type):
    node = f"y = {op_type}<axes=[1]>(x)"
    assert_round_trip_equivalent(
        make_model(13, node, f"{element_type}[40,3] x", f"{element_type}[40,1] y")
    )


def test_scan_8_iterates_over_batch_axis():
    body = "b (float[3] s, float[3] e) => (float[3] t, float[3] o) { t = Add(s, e) o = Mul(t, e) }"
    node = f'z, y = Scan<num_scan_inputs=1, directions=[1], body={body}>("", s0, x)'
    assert_round_trip_equivalent(
        make_model(8, node, "float[2,3] s0, float[2,4,3] x", "float[2,3] z, float[2,4,3] y")
    )


def test_gemm_29_supports_batched_lhs():
    node = "y = Gemm<transA=1, transB=1, alpha=2.0, beta=0.5>(a, b, c)"
    model = make_model(29, node, "float[2,3,4] a, float[5,3] b, float[5] c", "float[2,4,5] y")
    a, b, c = (
        np.random.default_rng(0).random(shape, np.float32) for shape in ((2, 3, 4), (5, 3), 5)
    )
    [result] = run_model(export_after_round_trip(model), {"a": a, "b": b, "c": c})
    np.testing.assert_allclose(result, 2 * a.swapaxes(1, 2) @ b.T + c / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("opset", "node", "reason"),
    [
        (6, "y = Add(x, x)", "opset 6 is not supported"),
        (99, "y = Relu(x)", "opset 99 is not supported"),
        (9, "a, p, q, y, t = BatchNormalization(x, x, x, x, x)", "saved mean and variance"),
        (
            11,
            'y = Resize<mode="linear", coordinate_transformation_mode="tf_half_pixel_for_nn">(x)',
            "tf_half_pixel_for_nn with mode 'linear'",
        ),
    ],
)
def test_unsupported_operator_is_rejected_with_reason(opset, node, reason):
    with pytest.raises(opt_tool.UnsupportedError, match=reason):
        opt_tool.load(make_model(opset, node))
