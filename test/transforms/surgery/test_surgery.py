import numpy as np
import pytest

import opt_tool
from support.rewrites import compile_to_onnx, format_op_types, make_signed_inputs
from support.round_trips import build_model, run_model

STYLE_MODEL_TEXT = """
    g (float[N,3,H,W] x, float[N,2,A,B] s) => (y)
    <float[3,2,3,3] weights, float scale = {0.01}, float scale2 = {0.01}>
    { q = QuantizeLinear(weights, scale)  d = DequantizeLinear(q, scale2)  a = Conv(s, d)
      b = MaxPool<kernel_shape=[2,2]>(a)  c = GlobalAveragePool(b)  m = Mul(x, c)
      y = Relu(m) }
"""


def test_bind_folds_convolutions_and_pools(tmp_path):
    model, npy_path = build_model(STYLE_MODEL_TEXT), tmp_path / "é=1.npy"
    feeds = make_signed_inputs(model)
    np.save(npy_path, feeds["s"].astype(float))
    compiled_model = compile_to_onnx(model, f'bind{{inputs=s="{npy_path.as_posix()}"}}')
    assert format_op_types(compiled_model) == "Mul Relu"
    assert compiled_model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == len(feeds["s"])
    np.testing.assert_allclose(
        run_model(compiled_model, {"x": feeds["x"]})[0], run_model(model, feeds)[0], rtol=1e-5
    )


def test_bind_inlines_selected_branch():
    model = build_model("""
        g (float[2] x, int64 sr) => (y) <int64 rate = {16000}>
        { c = Equal(sr, rate)
          y = If<then_branch = t () => (a) { a = Neg(x) },
                 else_branch = e () => (b) { b = Abs(x) }>(c) }
    """)
    assert format_op_types(compile_to_onnx(model, "bind{inputs=sr=16000}")) == "Neg"
    assert format_op_types(compile_to_onnx(model, "bind{inputs=sr=8000}")) == "Abs"


def test_bind_does_not_fold_random_ops_or_large_tiles():
    model = build_model("""
        g (float[1] x, float[1] s) => (y) <int64[1] repeats = {1000000}>
        { a = RandomUniformLike(s)  t = Tile(s, repeats)  b = Add(x, t)  y = Add(a, b) }
    """)
    compiled_model = compile_to_onnx(model, "bind{inputs=s=0.5}")
    assert format_op_types(compiled_model) == "RandomUniformLike Tile Add Add"


def test_cut_subgraphs_compose_to_original_model():
    model = build_model(STYLE_MODEL_TEXT)
    feeds = make_signed_inputs(model)
    first_subgraph, second_subgraph = (
        compile_to_onnx(model, "cut{outputs=b}"),
        compile_to_onnx(model, "cut{inputs=b}"),
    )
    assert [port.name for port in first_subgraph.graph.input] == ["s"]
    (intermediate_array,) = run_model(first_subgraph, {"s": feeds["s"]})
    np.testing.assert_array_equal(
        run_model(second_subgraph, {"x": feeds["x"], "b": intermediate_array}),
        run_model(model, feeds),
    )


def test_preserved_tensors_keep_their_values():
    model_text = """
        g (float[1,3,2,2] x) => (y)
        <float[3,3,1,1] weights, float scale = {2}, float shift = {1}>
        { a = Conv(x, weights)  alias = Identity(a)  b = Mul(alias, scale)  y = Add(b, shift) }
    """
    model, expected_model = (
        build_model(model_text),
        build_model(model_text.replace("(y)", "(y, alias, b)")),
    )
    compiled_model = compile_to_onnx(model, "preserve{names=alias,b,y,b},simplify,fuse-linear")
    assert [port.name for port in compiled_model.graph.output] == ["y", "alias", "b"]
    np.testing.assert_allclose(
        run_model(compiled_model, make_signed_inputs(model)),
        run_model(expected_model, make_signed_inputs(model)),
    )


@pytest.mark.parametrize(
    "pipeline_prefix", ["layout-nhwc{io=keep ", "layout-nchw{", "optimize-onnx{"]
)
def test_pipelines_keep_state_and_preserved_outputs(pipeline_prefix):
    model_text = """
        g (float[N,3,2,4] x, float[N,3,2,4] state) => (y, next, alias, previous)
        <float[3,3,1,1] weights, float scale = {2}, float[3,3,1,1] weights2>
        { a = Conv(x, weights)  b = Mul(a, scale)  c = Add(b, state)  next = Relu(c)
          alias = Identity(next)  previous = Identity(state)  y = Conv(next, weights2) }
    """
    model, expected_model = (
        build_model(model_text),
        build_model(model_text.replace("previous)", "previous, a)")),
    )
    compiled_model, feeds = (
        compile_to_onnx(model, pipeline_prefix + "preserve=a}"),
        make_signed_inputs(model),
    )
    assert [port.name for port in compiled_model.graph.output] == [
        "y",
        "next",
        "alias",
        "previous",
        "a",
    ]
    np.testing.assert_allclose(
        run_model(compiled_model, feeds), run_model(expected_model, feeds), rtol=1e-5, atol=1e-5
    )


def test_approximate_preserves_interior_mean():
    model = build_model("""
        g (float[1,1,8,8] x) => (y)
        <int64[8] pads = {0,0,1,1,0,0,1,1}, float[1,1,3,3] weights, int64[4] sizes = {1,1,16,16}>
        { p = Pad<mode="reflect">(x, pads)  a = Conv(p, weights)
          y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
              a, "", "", sizes) }
    """)
    feeds = {"x": np.arange(64, dtype="f4").reshape(1, 1, 8, 8)}
    compiled_model = compile_to_onnx(model, "approximate{reflect-padding=true nearest-resize=true}")
    (exact_output,), (approximate_output,) = (
        run_model(model, feeds),
        run_model(compiled_model, feeds),
    )
    assert not np.allclose(exact_output[..., 4:12, 4:12], approximate_output[..., 4:12, 4:12])
    assert approximate_output[..., 4:12, 4:12].mean() == pytest.approx(
        exact_output[..., 4:12, 4:12].mean()
    )


@pytest.mark.parametrize(
    ("passes", "error_pattern"),
    [
        ("preserve{names=featurs}", "unknown tensor 'featurs'; did you mean 'features'"),
        ("layout-nhwc{preserve=featurs}", "did you mean 'features'"),
        ("layout-nhwc{keep=imag}", "did you mean 'image'"),
        ("fix-input-shapes{shapes=imag=1x3}", "did you mean 'image'"),
        ("cut{outputs=featurs}", "did you mean 'features'"),
        ("cut{outputs=branch_result}", "only inside a branch or loop"),
        ("cut", "expected inputs="),
        ("bind{inputs=imag=1}", "did you mean 'image'"),
        ("bind{inputs=image}", "expected NAME=FILE.npy"),
        ("bind{inputs=image=1}", "has dynamic dimensions"),
        ("bind{inputs=flag=0.5}", "must be bool"),
        ("bind{inputs=flag=true,flag=false}", "given twice"),
        ("bind{inputs=image=missing.npy}", "cannot read 'missing.npy'"),
        ("bind{inputs=image=text.npy}", "not a valid .npy file"),
        ("bind{inputs=image=objects.npy}", "not a valid .npy file"),
        ("bind{inputs=image=wide.npy}", r"shape 2x4 .* is incompatible with .* shape \?x3"),
        ("fix-input-shapes{shapes=image=big}", "expected NAME=1x3x224x224"),
        ("approximate", "expected reflect-padding=true"),
    ],
)
def test_invalid_option_error_names_cause(passes, error_pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.npy").write_text("1 2 3")
    np.save("objects.npy", np.array([None]))
    np.save("wide.npy", np.zeros((2, 4)))
    model = build_model("""
        g (float[N,3] image, bool flag) => (y)
        { features = Relu(image)
          y = If<then_branch = t () => (branch_result) { branch_result = Neg(features) },
                 else_branch = e () => (b) { b = Abs(image) }>(flag) }
    """)
    with pytest.raises(opt_tool.OptToolError, match=error_pattern):
        compile_to_onnx(model, passes)
