"""Each decomposition rewrites a matching layer, and preserves the results on ONNX Runtime."""

import pytest

import opt_tool
from support.round_trips import build_model

IMAGE_INPUT, VOLUME_INPUT = "float[2,4,7,8] x", "float[2,2,5,4,6] x"
UPSAMPLING_ATTRIBUTES = "strides=[2,3], pads=[1,0,2,1], output_padding=[1,2]"
WINDOW_ATTRIBUTES = "kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1]"

# Each case is a decomposition name, and the inputs, initializers and nodes of a model.
# fmt: off
DECOMPOSITION_CASES = [
    ("window_1d", "float[2,4,7] x", "float[4,3,3] w",
     "y = ConvTranspose<strides=[2], output_padding=[1]>(x, w)"),
    ("conv_pads", IMAGE_INPUT, "float[3,4,2,4] w", "y = Conv<pads=[0,1,2,3]>(x, w)"),
    ("conv_bias", IMAGE_INPUT, "float[3,4,2,4] w, float[3] b", "y = Conv(x, w, b)"),
    ("conv_groups", IMAGE_INPUT, "float[4,3,3,3] w, float[6] b",
     f"y = ConvTranspose<group=2, {UPSAMPLING_ATTRIBUTES}>(x, w, b)"),
    ("depthwise_multiplier", IMAGE_INPUT, "float[12,1,2,3] w, float[12] b",
     "y = Conv<group=4>(x, w, b)"),
    ("dilation_zeros", IMAGE_INPUT, "float[3,4,3,2] w", "y = Conv<dilations=[2,3]>(x, w)"),
    ("dilation_taps", IMAGE_INPUT, "float[3,4,3,2] w, float[3] b",
     f"y = Conv<dilations=[3,1], {WINDOW_ATTRIBUTES}>(x, w, b)"),
    ("conv_products", f"{IMAGE_INPUT}, float[3,4,3,2] k", "float[3] b",
     f"y = Conv<dilations=[1,2], {WINDOW_ATTRIBUTES}>(x, k, b)"),
    ("conv_products", f"{IMAGE_INPUT}, float[4,1,3,2] k", "float[4] b",
     f"y = Conv<group=4, {WINDOW_ATTRIBUTES}>(x, k, b)"),
    ("conv_3d", VOLUME_INPUT, "float[3,2,3,2,2] w, float[3] b",
     "y = Conv<strides=[2,1,2], pads=[1,0,1,2,1,0]>(x, w, b)"),
    ("conv_transpose_pads", IMAGE_INPUT, "float[4,3,3,3] w, float[3] b",
     f"y = ConvTranspose<{UPSAMPLING_ATTRIBUTES}>(x, w, b)"),
    ("conv_transpose", IMAGE_INPUT, "float[4,3,2,3] w",
     f"y = ConvTranspose<group=2, dilations=[1,2], {UPSAMPLING_ATTRIBUTES}>(x, w)"),
    ("count_include_pad", IMAGE_INPUT, "",
     f"y = AveragePool<count_include_pad=1, ceil_mode=1, {WINDOW_ATTRIBUTES}>(x)"),
    ("ceil_mode", IMAGE_INPUT, "",
     "y = AveragePool<ceil_mode=1, kernel_shape=[2,3], strides=[2,2]>(x)"),
    ("pool_pads", IMAGE_INPUT, "", f"y = AveragePool<{WINDOW_ATTRIBUTES}>(x)"),
    ("pool_pads", IMAGE_INPUT, "", f"y = MaxPool<{WINDOW_ATTRIBUTES}>(x)"),
    ("pool_taps", IMAGE_INPUT, "",
     "y = AveragePool<kernel_shape=[2,3], strides=[2,1], dilations=[3,2]>(x)"),
    ("pool_3d", VOLUME_INPUT, "", "y = AveragePool<kernel_shape=[2,3,2], pads=[1,0,1,0,2,1]>(x)"),
    ("lp_pool", IMAGE_INPUT, "", f"y = LpPool<p=3, {WINDOW_ATTRIBUTES}>(x)"),
    ("resize", IMAGE_INPUT, "int64[4] sizes = {2,4,4,13}",
     'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",'
     ' nearest_mode="ceil">(x, , , sizes)'),
    ("resize", IMAGE_INPUT, "int64[4] sizes = {2,4,4,13}",
     'y = Resize<mode="linear", antialias=1>(x, , , sizes)'),
    ("resize", IMAGE_INPUT, "int64[4] sizes = {2,4,4,13}",
     'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , , sizes)'),
    ("resize", IMAGE_INPUT, "int64[4] sizes = {2,4,4,13}",
     'y = Resize<mode="cubic", exclude_outside=1>(x, , , sizes)'),
    ("pad_crop", IMAGE_INPUT, "int64[8] pads = {0,1,-2,0,0,-1,3,0}, float fill = {7}",
     "y = Pad(x, pads, fill)"),
    ("pad_slots", VOLUME_INPUT, "int64[10] pads = {1,0,2,0,0,0,0,1,0,3}",
     'y = Pad<mode="edge">(x, pads)'),
    ("pad_concat", IMAGE_INPUT, "int64[8] pads = {1,0,0,2,0,0,0,1}, float fill = {7}",
     "y = Pad(x, pads, fill)"),
    ("pad_gather", IMAGE_INPUT, "int64[8] pads = {0,2,0,3,0,1,4,0}",
     'y = Pad<mode="reflect">(x, pads)'),
    ("slice_steps", IMAGE_INPUT,
     "int64[3] starts = {1,-1,0}, int64[3] ends = {3,-99,99}, int64[3] axes = {1,2,3},"
     " int64[3] steps = {1,-2,3}",
     "y = Slice(x, starts, ends, axes, steps)"),
    ("depth_space", IMAGE_INPUT, "", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    ("depth_space", "float[2,3,4,6] x", "", "y = SpaceToDepth<blocksize=2>(x)"),
    ("negative_indices", f"{IMAGE_INPUT}, int64[5] i", "", "t = Neg(i) y = Gather<axis=2>(x, t)"),
    ("gather_elements", f"{IMAGE_INPUT}, int64[2,3,5,2] i", "",
     "t = Neg(i) y = GatherElements<axis=1>(x, t)"),
    ("gather_nd", f"{IMAGE_INPUT}, int64[2,5,2] i", "",
     "t = Neg(i) y = GatherND<batch_dims=1>(x, t)"),
    ("scatter_elements", "float[5] x, float[2] u", "int64[2] indices = {-1,1}",
     "y = ScatterElements(x, indices, u)"),
    ("scatter_nd", f"{IMAGE_INPUT}, float[7,8] u", "int64[2] indices = {1,-2}",
     "y = ScatterND(x, indices, u)"),
    ("one_hot", "int64[2,5] i", "int64[1] depth = {3}, float[2] values",
     "t = Neg(i) y = OneHot<axis=1>(t, depth, values)"),
    ("trilu", IMAGE_INPUT, "", "y = Trilu<upper=0>(x)"),
    ("cumsum", "float[7,3] x", "int64 axis = {0}", "y = CumSum<exclusive=1, reverse=1>(x, axis)"),
    ("top_k", IMAGE_INPUT, "int64[1] k = {5}", "t = Round(x) y, i = TopK<axis=2>(t, k)"),
    ("grid_sample", f"{IMAGE_INPUT}, float[2,5,6,2] g", "", "t = Sin(g) y = GridSample(x, t)"),
    ("quantize", IMAGE_INPUT, "float scale = {0.01}", "y = QuantizeLinear(x, scale)"),
]
# fmt: on


@pytest.mark.parametrize(
    ("decomposition_name", "inputs", "initializers", "body"),
    DECOMPOSITION_CASES,
    ids=[case[0] for case in DECOMPOSITION_CASES],
)
def test_decomposition_preserves_results(decomposition_name, inputs, initializers, body):
    outputs = "y, i" if "y, i =" in body else "y"
    model = build_model(f"g ({inputs}) => ({outputs}) <{initializers}> {{ {body} }}", opset=21)
    lowered_model = opt_tool.compile(opt_tool.load(model))
    decomposed_model = opt_tool.compile(lowered_model, f"decompose{{layers={decomposition_name}}}")
    assert opt_tool.to_text(decomposed_model) != opt_tool.to_text(lowered_model)
    opt_tool.check(decomposed_model)
