"""A .tflite file with symbolic dimensions on any axis matches ONNX Runtime at every size."""

import os
from itertools import product

import numpy as np
import pytest

from support.litert_files import get_operator_names
from support.random_layers import LAYER_FAMILIES, RandomModelBuilder
from support.round_trips import build_model
from support.symbolic_sizes import assert_outputs_match_at_sizes, create_reference_runner

SEEDS = range(int(os.environ.get("OPT_TOOL_SEEDS", "5")))
SYMBOLIC_FAMILIES = (
    *(
        "unary_op",
        "parametric_activation",
        "binary_op",
        "reduction",
        "masked_softmax",
        "axis_op",
        "data_movement",
    ),
    *("conv", "large_depthwise_conv", "conv_transpose", "pool", "resize", "resampled_conv", "norm"),
    "matrix_product",
    "pointwise_conv_after_upsampling",
)
MIN_SIZE_BY_FAMILY = {"pool": 5, "resampled_conv": 2}
"""Below these sizes, ONNX Runtime accepts oversized windows and mismatched empty tensors."""


def make_dims_symbolic(proto, builder):
    """Replace input dimensions of equal size with one symbol. Return the sizes that may vary."""
    dim_sizes = sorted({size for x in builder.feeds.values() for size in x.shape})
    symbolic_sizes = [size for size in dim_sizes if builder.choose_option(0, 1, 1, 1)]
    weight_names = {node.input[1] for node in proto.graph.node if node.op_type == "Conv"}
    for graph_input in proto.graph.input:
        for dim in (
            () if graph_input.name in weight_names else graph_input.type.tensor_type.shape.dim
        ):
            if dim.dim_value in symbolic_sizes:
                dim.dim_param = f"size_{dim.dim_value}"
    return [] if weight_names & builder.feeds.keys() else symbolic_sizes


def find_valid_cases(run_reference, builder, symbolic_sizes, min_size):
    """Return (feeds, expected outputs) pairs, starting with `builder.feeds`.

    Each later pair changes one of `symbolic_sizes` to another size that `run_reference` accepts.
    """
    cases, size_by_symbol = [(builder.feeds, run_reference(builder.feeds))], {}
    size_changes = [(size, size + builder.sample_int(1, 4)) for size in symbolic_sizes]
    for symbol, size in size_changes + [(size, min_size) for size in symbolic_sizes]:
        candidate_size_by_symbol = size_by_symbol | {symbol: size}
        feeds = {
            name: np.resize(x, [candidate_size_by_symbol.get(size, size) for size in x.shape])
            for name, x in builder.feeds.items()
        }
        try:
            expected = run_reference(feeds)
        except Exception:
            continue
        size_by_symbol = candidate_size_by_symbol
        cases.append((feeds, expected))
    return cases


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", SYMBOLIC_FAMILIES)
def test_random_layer_matches_reference_at_several_sizes(tmp_path, family, seed):
    builder = RandomModelBuilder(seed)
    proto = builder.build_onnx_model(LAYER_FAMILIES[family](builder))
    symbolic_sizes = make_dims_symbolic(proto, builder)
    run_reference = create_reference_runner(tmp_path, proto)
    cases = find_valid_cases(
        run_reference, builder, symbolic_sizes, MIN_SIZE_BY_FAMILY.get(family, 1)
    )
    assert_outputs_match_at_sizes(tmp_path, proto, cases, builder.choose_option("nhwc", "keep"))


def make_uniform_array(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def assert_matches_reference(output_directory, model_text, feed_sets, io_layout="keep"):
    """Compare with ONNX Runtime on each of `feed_sets`, and return the file's operator names."""
    proto = build_model(model_text)
    run_reference = create_reference_runner(output_directory, proto)
    cases = [(feeds, run_reference(feeds)) for feeds in feed_sets]
    return get_operator_names(
        assert_outputs_match_at_sizes(output_directory, proto, cases, io_layout)
    )


def make_image_feeds(*spatial_shapes):
    return [{"x": make_uniform_array(2, 2, height, width)} for height, width in spatial_shapes]


@pytest.mark.parametrize("step", [1, 2, -1])
def test_constant_slice_bounds_are_clamped_at_every_size(tmp_path, step):
    bounds = list(product([-99, -3, -1, 0, 2], [-(2**62), -2, 0, 1, 4, 2**62]))
    constants = [
        f"int64[1] s{i} = {{{start}}}, int64[1] e{i} = {{{end}}}"
        for i, (start, end) in enumerate(bounds)
    ]
    nodes = [f"y{i} = Slice(x, s{i}, e{i}, axes, steps)" for i in range(len(bounds))]
    model_text = f"""g (float[n,m] x) => ({", ".join(f"y{i}" for i in range(len(bounds)))})
        <int64[1] axes = {{1}}, int64[1] steps = {{{step}}}, {", ".join(constants)}>
        {{ {" ".join(nodes)} }}"""
    assert_matches_reference(
        tmp_path, model_text, [{"x": make_uniform_array(2, size)} for size in (6, 1, 3, 2)]
    )


@pytest.mark.parametrize("step", [1, -1, -2])
def test_run_time_slice_bounds_are_clamped(tmp_path, step):
    model_text = f"""g (float[n,m] x, int64[1] start, int64[1] end) => (y)
        <int64[1] axes = {{0}}, int64[1] steps = {{{step}}}>
        {{ y = Slice(x, start, end, axes, steps) }}"""
    feed_sets = [
        {"x": make_uniform_array(size, 2), "start": np.array([start]), "end": np.array([end])}
        for size, start, end in product([4, 1], [-(2**40), -2, 0, 9], [-(2**40), -1, 2, 2**40])
    ]
    assert_matches_reference(tmp_path, model_text, feed_sets)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_run_time_pads_match_reference(tmp_path, mode):
    model_text = f"""g (float[n,m] x, int64[4] pads) => (y) <float fill = {{7}}>
        {{ y = Pad<mode="{mode}">(x, pads, fill) }}"""
    pad_cases = [1, 2, 2, 0], [0, 0, 0, 0], [-1, 1, 1, -2], [2, -1, -1, 3]
    feed_sets = [
        {"x": make_uniform_array(*shape), "pads": np.array(pads)}
        for shape, pads in product([(4, 6), (5, 5)], pad_cases)
    ]
    assert_matches_reference(tmp_path, model_text, feed_sets)


@pytest.mark.parametrize(
    "padding_attributes",
    [
        'auto_pad="SAME_UPPER"',
        'auto_pad="SAME_LOWER"',
        "pads=[1,2,1,0]",
        "pads=[1,1,1,1], ceil_mode=1",
    ],
)
@pytest.mark.parametrize(
    "op_prefix", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<"]
)
def test_strided_pool_padding_matches_reference(tmp_path, op_prefix, padding_attributes):
    model_text = f"""g (float[n,2,h,w] x) => (y)
        {{ y = {op_prefix}kernel_shape=[3,3], strides=[2,3], {padding_attributes}>(x) }}"""
    assert_matches_reference(
        tmp_path, model_text, make_image_feeds((6, 7), (1, 1), (7, 8), (4, 9), (2, 2))
    )


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_strided_conv_omits_pad_only_for_same_upper(tmp_path, auto_pad):
    model_text = f"""g (float[n,2,h,w] x) => (y) <float[3,2,3,4] k>
        {{ y = Conv<strides=[2,3], auto_pad="{auto_pad}">(x, k) }}"""
    operator_names = assert_matches_reference(
        tmp_path, model_text, make_image_feeds((6, 7), (1, 1), (7, 8), (4, 9)), "nhwc"
    )
    assert (operator_names == ["CONV_2D"]) == (auto_pad == "SAME_UPPER")


@pytest.mark.parametrize("coordinate_mode", ["half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_to_shape_of_second_input_matches_reference(tmp_path, mode, coordinate_mode):
    model_text = f"""g (float[n,2,h,w] x, float[p,q] skip) => (y) {{
        sizes = Shape(skip)
        y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinate_mode}", axes=[2,3]>(
            x, "", "", sizes) }}"""
    feed_sets = [
        {"x": make_uniform_array(2, 2, *input_shape), "skip": make_uniform_array(*target_shape)}
        for input_shape, target_shape in product([(4, 6), (1, 3)], [(7, 9), (1, 4), (4, 6), (2, 1)])
    ]
    operator_names = assert_matches_reference(tmp_path, model_text, feed_sets, "nhwc")
    assert ("RESIZE_BILINEAR" in operator_names) == (mode == "linear")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_run_time_scales_matches_reference(tmp_path, mode):
    model_text = f"""g (float[n,2,h,w] x, float[4] scales) => (y)
        {{ y = Resize<mode="{mode}">(x, "", scales) }}"""
    feed_sets = [
        image | {"scales": np.array([1, 1, *scales], np.float32)}
        for image, scales in product(
            make_image_feeds((4, 6), (3, 2)), [(2, 1.7), (0.6, 1), (1.1, 1.1)]
        )
    ]
    assert_matches_reference(tmp_path, model_text, feed_sets)


def test_antialiased_downsampling_matches_reference(tmp_path):
    model_text = """g (float[n,2,h,w] x) => (y) <float[4] scales = {1, 1, 0.5, 0.4}>
        { y = Resize<mode="linear", antialias=1>(x, "", scales) }"""
    assert_matches_reference(tmp_path, model_text, make_image_feeds((8, 10), (5, 7)))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("scales", ["1.1, 2", "0.5, 1.1", "1.1, 1.1"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_resize_with_unchanged_axis_size_matches_reference(
    tmp_path, mode, antialias, scales, is_dynamic
):
    """A scale of 1.1 preserves sizes below 10. Only `antialias` then skips that axis."""
    shape = "n,2,h,w" if is_dynamic else "2,2,6,7"
    model_text = f"""g (float[{shape}] x) => (y) <float[4] scales = {{1, 1, {scales}}}>
        {{ y = Resize<mode="{mode}", antialias={antialias}>(x, "", scales) }}"""
    feeds = make_image_feeds((6, 7), (12, 7), (6, 12))
    assert_matches_reference(tmp_path, model_text, feeds if is_dynamic else feeds[:1])


def test_attention_supports_empty_key_cache(tmp_path):
    model_text = """g (float[1,2,s,4] query, float[1,2,p,4] past) => (y, present) {
        present = Concat<axis=2>(past, query)
        keys = Transpose<perm=[0,1,3,2]>(present)
        scores = MatMul(query, keys)
        weights = Softmax(scores)
        y = MatMul(weights, present) }"""
    feed_sets = [
        {
            "query": make_uniform_array(1, 2, length, 4),
            "past": make_uniform_array(1, 2, past_length, 4),
        }
        for length, past_length in [(3, 0), (1, 3), (1, 4), (2, 0)]
    ]
    assert "SHAPE" not in assert_matches_reference(tmp_path, model_text, feed_sets)


def test_sizes_are_computed_once_before_float_operators(tmp_path):
    model_text = """g (float[n,2,h,w] x) => (y) <float[2,2,3,3] k, float[4] scales = {1, 1, 2, 2}> {
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, k)
        b = Tanh(a)
        c = Resize<mode="linear">(a, "", scales)
        d = Resize<mode="linear">(b, "", scales)
        y = Mul(c, d) }"""
    operator_names = assert_matches_reference(
        tmp_path, model_text, make_image_feeds((6, 7), (1, 1)), "nhwc"
    )
    float_operators = ["PAD", "CONV_2D", "TANH", "RESIZE_BILINEAR", "RESIZE_BILINEAR", "MUL"]
    assert operator_names[-len(float_operators) :] == float_operators
    assert operator_names.count("SHAPE") == operator_names.count("CONCATENATION") == 1


@pytest.mark.parametrize(("factor", "divisor"), [(3, 4), (22050, 44101)])
def test_size_arithmetic_does_not_overflow(tmp_path, factor, divisor):
    model_text = f"""g (float[n] x) => (y)
        <int64[1] zero = {{0}}, int64[1] factor = {{{factor}}}, int64[1] divisor = {{{divisor}}}> {{
        size = Shape(x)
        product = Mul(size, factor)
        end = Div(product, divisor)
        y = Slice(x, zero, end) }}"""
    operator_names = assert_matches_reference(
        tmp_path, model_text, [{"x": make_uniform_array(size)} for size in (5, 100_000)]
    )
    assert ("MINIMUM" in operator_names) == (factor == 22050)  # the saturating cast from int64


def test_dynamic_expand_is_encoded_as_tile(tmp_path):
    model_text = """g (float[n,1,m] x, float[p,q,r] shape_source) => (y)
        { sizes = Shape(shape_source)  y = Expand(x, sizes) }"""
    feed_sets = [
        {"x": make_uniform_array(*input_shape), "shape_source": make_uniform_array(*target_shape)}
        for input_shape, target_shape in [
            ((2, 1, 1), (2, 3, 4)),
            ((1, 1, 3), (2, 1, 1)),
            ((1, 1, 2), (0, 2, 2)),
        ]
    ]
    assert "TILE" in assert_matches_reference(tmp_path, model_text, feed_sets)


def test_depthwise_kernel_is_split_into_full_microkernels(tmp_path):
    model_text = """g (float[n,2,h,w] x) => (y) <float[2,1,2,3] k>
        { y = Conv<group=2, pads=[1,1,0,1]>(x, k) }"""
    feed_sets = make_image_feeds((5, 6), (1, 1), (3, 2))
    assert (
        assert_matches_reference(tmp_path, model_text, feed_sets, "nhwc").count("DEPTHWISE_CONV_2D")
        == 2
    )


def test_conv_transpose_is_tuned_into_convolutions(tmp_path):
    model_text = """g (float[n,2,h,w] x) => (y) <float[2,3,4,4] k, float[3] b>
        { y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, k, b) }"""
    assert "TRANSPOSE_CONV" not in assert_matches_reference(
        tmp_path, model_text, make_image_feeds((3, 4), (1, 1)), "nhwc"
    )


def test_concat_with_always_empty_slice_matches_reference(tmp_path):
    model_text = """g (float[n,s,4] x) => (y)
        <int64[1] start = {4}, int64[1] end = {9}, int64[1] axes = {2}> {
        rest = Slice(x, start, end, axes)
        rotated = Neg(x)
        y = Concat<axis=2>(rotated, rest) }"""
    assert_matches_reference(
        tmp_path,
        model_text,
        [{"x": make_uniform_array(*outer_dims, 4)} for outer_dims in [(2, 3), (1, 1)]],
    )


def test_per_channel_scale_determines_symbolic_dimension(tmp_path):
    model_text = """g (int16[n,c,w] x) => (y) <float[2] scale = {0.5, 2}>
        { y = DequantizeLinear<axis=1>(x, scale) }"""
    feed_sets = [
        {"x": (make_uniform_array(n, 2, w) * 99).astype(np.int16)} for n, w in [(2, 3), (1, 1)]
    ]
    assert_matches_reference(tmp_path, model_text, feed_sets)
