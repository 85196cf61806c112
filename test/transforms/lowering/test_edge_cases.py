import numpy as np
import pytest

import opt_tool
from support.rewrites import assert_equivalent_after_passes
from support.round_trips import build_model, parse_model


def test_clip_distinguishes_infinite_bound_from_omitted_bound():
    model = build_model("""g (float[2] x) => (y, z) <float low = {1}, float high = {inf}> {
        y = Clip(x, low, high)
        z = Clip(x, low)
    }""")
    output_by_name = opt_tool.run(
        opt_tool.compile(opt_tool.load(model)), {"x": np.array([0, np.inf], np.float32)}
    )
    assert output_by_name["y"].tolist() == [1, np.inf]
    assert output_by_name["z"].tolist() == [1, np.finfo(np.float32).max]


def test_pool_with_window_larger_than_input_is_not_lowered():
    model = build_model(
        "g (float[1,2,2] x) => (y) { y = MaxPool<kernel_shape=[3], ceil_mode=1>(x) }"
    )
    assert "onnx.MaxPool" in opt_tool.to_text(opt_tool.compile(opt_tool.load(model)))


def test_dimensions_with_same_name_are_not_assumed_equal():
    model = build_model("""g (float[1,1,H,H] x, float[1,1,H,H] shape_source) => (y) {
        s = Shape(shape_source)
        y = Resize(x, , , s)
    }""")
    compiled_model = opt_tool.compile(opt_tool.load(model), "layout-nhwc{io=keep}")
    feeds = {
        "x": np.zeros((1, 1, 2, 2), np.float32),
        "shape_source": np.zeros((1, 1, 3, 4), np.float32),
    }
    assert opt_tool.run(compiled_model, feeds)["y"].shape == (1, 1, 3, 4)


@pytest.mark.parametrize("dim", ["8", "H"])
def test_dilated_pool_shape_matches_onnx_runtime(dim):
    model = build_model(f"""g (float[1,2,{dim}] x) => (y) {{
        p = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)
        y = Shape(p)
    }}""")
    assert_equivalent_after_passes("layout-nhwc{io=keep}", model)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_reverse_slice_with_int_max_end_includes_first_element(end):
    model = build_model(f"""g (float[N,3] x) => (y)
        <int64[1] minus_one = {{-1}}, int64[1] ends = {{{end}}}, int64[1] axes = {{0}}> {{
        y = Slice(x, minus_one, ends, axes, minus_one)
    }}""")
    opt_tool.check(opt_tool.compile(opt_tool.load(model)), format="tflite")


@pytest.mark.parametrize("passes", [[], "layout-nhwc"])
def test_activations_run_in_dtypes_without_runtime_kernel(passes):
    relu_text = "g (int64[2,3] x) => (y) <int64[1] one = {1}> { a = Sub(x, one) y = Relu(a) }"
    prelu_text = "g (double[2,3] x) => (y) <double[3] slope> { y = PRelu(x, slope) }"
    assert_equivalent_after_passes(passes, build_model(relu_text, opset=18))
    assert_equivalent_after_passes(passes, build_model(prelu_text, opset=17))


@pytest.mark.parametrize(
    ("value_info", "body"),
    [
        ("float[4] q", "p = GlobalAveragePool(x) q = Squeeze(p) y = Softmax<axis=-1>(q)"),
        ("float[1,4,2,2] g", "g = com.microsoft.Trilu(x) y = Flatten(g)"),
    ],
)
def test_value_info_with_batch_one_does_not_fix_dynamic_batch(value_info, body):
    model = parse_model(
        f"g (float[N,4,2,2] x) => (y) <{value_info}> {{ {body} }}", **{"com.microsoft": 1}
    )
    compiled_model = opt_tool.compile(opt_tool.load(model), "layout-nhwc{io=keep}")
    opt_tool.check(compiled_model, {"x": np.arange(32, dtype=np.float32).reshape(2, 4, 2, 2)})
