"""ONNX export: opset selection, decompositions, names and weights."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import opt_tool
from opt_tool.dialects.core.constants.attribute import make_weights_attr
from opt_tool.dialects.onnx.ops import ConstantOp
from opt_tool.targets.onnx import model as onnx_writer
from support.round_trips import (
    assert_round_trip_equivalent,
    export_after_round_trip,
    get_op_types,
    make_positive_inputs,
    parse_model,
    run_model,
)


@pytest.mark.parametrize(
    ("element_type", "node", "expected_opset", "expected_ir_version"),
    [
        ("float", "y = Relu(x)", 21, 10),
        ("float", 'y = Cast<to = 1, round_mode = "up">(x)', 21, 10),
        ("float", 'y = SpaceToDepth<blocksize = 2, mode = "DCR">(x)', 21, 10),
        ("float", 'y = SpaceToDepth<blocksize = 2, mode = "CRD">(x)', 21, 10),
        ("float", 't = SpaceToDepth<blocksize = 2, mode = "CRD">(x) y = Mod(t, t)', 28, 14),
        ("float", "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)", 21, 10),
        ("float", "y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x)", 22, 10),
        ("float", "y = MaxPool<kernel_shape = [1, 1], strides = [3, 3], ceil_mode = 1>(x)", 21, 10),
        ("bfloat16", "y = Sin(x)", 22, 10),
        ("float", "y = RMSNormalization(x, x)", 23, 11),
        ("float", "y = Swish(x)", 24, 12),
        ("float", "y = Mod<fmod = 1>(x, x)", 21, 10),
        ("float", "y = Mod(x, x)", 28, 14),
        ("float", "t = Cast<to = 26>(x) y = Cast<to = 1>(t)", 25, 13),
        ("float", "y = MeanVarianceNormalization<axes = [2], epsilon = 1e-9>(x)", 21, 10),
        ("float", "y = MeanVarianceNormalization<epsilon = 1e-5>(x)", 29, 14),
    ],
)
def test_export_selects_lowest_exact_opset(element_type, node, expected_opset, expected_ir_version):
    exported_model = export_after_round_trip(
        parse_model(f"g ({element_type}[1,1,4,4] x) => (y) {{ {node} }}", 29)
    )
    onnx.checker.check_model(exported_model, full_check=True)
    assert (exported_model.opset_import[0].version, exported_model.ir_version) == (
        expected_opset,
        expected_ir_version,
    )


def test_export_prefers_opset_with_runtime_kernels():
    model_text = """
        g (float[1,1,4,4] x) => (float[1,1,1,1] y) {
            p = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x)
            y = GlobalLpPool(p)
        }
    """
    assert assert_round_trip_equivalent(parse_model(model_text, 13)).opset_import[0].version == 21


@pytest.mark.parametrize("input_dims", ["2,3,4,6", "N,3,4,6", "N,C,H,W", "0,3,4,6", "2,3,0,6"])
def test_space_to_depth_is_decomposed_for_older_runtimes(input_dims):
    node = 'y = SpaceToDepth<blocksize = 2, mode = "CRD">(x)'
    exported_model = export_after_round_trip(
        parse_model(f"g (float[{input_dims}] x) => (y) {{ {node} }}", 28)
    )
    assert exported_model.opset_import[0].version == 21
    n, c, h, w = (int(size) if size.isdigit() else 4 for size in input_dims.split(","))
    x = np.arange(n * c * h * w, dtype=np.float32).reshape(n, c, h, w)
    [y] = run_model(exported_model, {"x": x})
    assert y.shape == (n, 4 * c, h // 2, w // 2)
    for block_index in range(4):
        assert np.array_equal(
            y[:, block_index::4], x[:, :, block_index // 2 :: 2, block_index % 2 :: 2]
        )


@pytest.mark.parametrize("element_type", ["float", "float16"])
@pytest.mark.parametrize(
    "node", ["Swish<alpha = 0.5>(x)", "RMSNormalization(x, x)", "RMSNormalization<axis = 1>(x, x)"]
)
def test_newer_op_is_decomposed_if_another_op_limits_opset(element_type, node):
    signature_prefix = f"g ({element_type}[2,3,4] x) => ({element_type}[2,3,4] y"
    reference_model = parse_model(f"{signature_prefix}) {{ y = {node} }}", 24)
    exported_model = export_after_round_trip(
        parse_model(f"{signature_prefix}, z) {{ y = {node} z = Bernoulli(x) }}", 24)
    )
    assert exported_model.opset_import[0].version == 21
    feeds = make_positive_inputs(reference_model)
    np.testing.assert_allclose(
        run_model(exported_model, feeds)[0],
        run_model(reference_model, feeds)[0],
        rtol=2e-3,
        strict=True,
    )


@pytest.mark.parametrize("input_dims", ["2,4,8,8", "N,4,H,W"])
def test_group_norm_is_accurate_with_large_mean(input_dims):
    initializers = "<float[4] s = {1, 2, 3, 4}>"
    node = "y = GroupNormalization<num_groups = 2>(x, s, b)"
    model = parse_model(f"g (float[{input_dims}] x, float[4] b) => (y) {initializers} {{ {node} }}")
    x = np.random.default_rng(0).normal(300, 1, (2, 4, 8, 8)).astype(np.float32)
    grouped_input = x.reshape(2, 2, -1).astype(float)
    normalized_input = (grouped_input - grouped_input.mean(2, keepdims=True)) / grouped_input.std(
        2, keepdims=True
    )
    expected_output = normalized_input.reshape(x.shape) * np.arange(1, 5).reshape(4, 1, 1) + 0.5
    [y] = run_model(export_after_round_trip(model), {"x": x, "b": np.full(4, 0.5, np.float32)})
    np.testing.assert_allclose(y, expected_output, atol=2e-3)


def test_float64_group_norm_is_not_decomposed():
    node = "y = GroupNormalization<num_groups = 2>(x, s, s)"
    model = parse_model(f"g (double[2,4,3] x, double[4] s) => (double[2,4,3] y) {{ {node} }}")
    assert get_op_types(assert_round_trip_equivalent(model)) == ["GroupNormalization"]


def test_export_warns_if_no_opset_has_all_kernels(tmp_path):
    model = parse_model("g (float[1,1,4] x) => (y) { t = Log1p(x) y = GlobalLpPool(t) }", 29)
    [warning] = opt_tool.save(opt_tool.load(model), tmp_path / "m.onnx")
    assert "(onnx.GlobalLpPool): the model requires opset 29" in str(warning)


def test_export_preserves_input_and_output_names():
    model = parse_model(
        "g (float[N,2] x) => (float[N,2] x, float[M,2] y, float[1] w, float[M,2] y) {}"
    )
    model.graph.node.add(op_type="Relu", input=["x"], output=["y"])
    model.graph.initializer.add(name="w", data_type=1, dims=[1], float_data=[2])
    exported_model = assert_round_trip_equivalent(model)
    assert (exported_model.graph.input, exported_model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )


def parse_function(body, result_types):
    return opt_tool.parse(
        f'func.func @f(%x: tensor<2xf32> {{onnx.name = "x"}}) -> ({result_types}) {{ {body} }}'
    )


def test_value_is_exported_under_multiple_output_names():
    result_types = ", ".join(f'tensor<2xf32> {{onnx.name = "{name}"}}' for name in "abc")
    body = """
        %0 = "onnx.Neg"(%x) : (tensor<2xf32>) -> tensor<2xf32> loc("n"("a"))
        %1 = "onnx.Abs"(%0) : (tensor<2xf32>) -> tensor<2xf32> loc("n"("x"))
        onnx.Return %1, %x, %1 : tensor<2xf32>, tensor<2xf32>, tensor<2xf32>
    """
    exported_model = opt_tool.to_onnx(parse_function(body, result_types))
    onnx.checker.check_model(exported_model)
    outputs = run_model(exported_model, {"x": np.float32([-1, 2])})
    assert [value.tolist() for value in outputs] == [[1, 2], [-1, 2], [1, 2]]


def test_unranked_output_is_inferred():
    body = '%0 = "onnx.Neg"(%x) : (tensor<2xf32>) -> tensor<*xf32> onnx.Return %0 : tensor<*xf32>'
    loaded_model = parse_function(body, "tensor<*xf32>")
    onnx.checker.check_model(opt_tool.to_onnx(loaded_model))
    assert "-> tensor<*xf32>" in opt_tool.to_text(loaded_model)


def test_duplicate_port_name_is_rejected():
    body = '%0 = "onnx.Neg"(%x) : (tensor<2xf32>) -> tensor<2xf32> onnx.Return %0 : tensor<2xf32>'
    with pytest.raises(opt_tool.UnsupportedError, match="'x' refers to two different tensors"):
        opt_tool.to_onnx(parse_function(body, 'tensor<2xf32> {onnx.name = "x"}'))


def make_cast_model(array):
    """Build a model that casts the constant `array` to float32, without copying `array`."""
    model = parse_model("g () => (y) { y = Cast<to = 1>(w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros_like(array), "w"))
    loaded_model = opt_tool.load(model)
    [op] = (op for op in loaded_model.module.walk() if isinstance(op, ConstantOp))
    op.properties["value"] = make_weights_attr(array)
    return loaded_model


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_broadcast_constant_is_not_materialized(dtype, tmp_path):
    view = np.broadcast_to(np.arange(3).astype(dtype).reshape(3, 1), (100, 3, 100))
    opt_tool.save(make_cast_model(view), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert (tmp_path / "m.onnx").stat().st_size < 500
    assert np.array_equal(run_model(tmp_path / "m.onnx", {})[0], view.astype(np.float32))


@pytest.mark.parametrize("shape", [(3, 5, 100), (1200, 1000), (2, 1100, 1000)])
def test_strided_constant_is_streamed_in_order(shape, tmp_path):
    view = np.random.default_rng(0).integers(0, 100, shape[::-1], np.int8).T
    opt_tool.save(make_cast_model(view), tmp_path / "m.onnx")
    assert get_op_types(onnx.load(tmp_path / "m.onnx")) == ["Cast"]
    assert np.array_equal(run_model(tmp_path / "m.onnx", {})[0], view)


def test_weights_above_size_limit_become_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_EMBEDDED_BYTES", 2000)
    weights = np.arange(1000, dtype=np.float32)
    opt_tool.save(make_cast_model(weights), tmp_path / "m.onnx")
    opt_tool.save(opt_tool.load(tmp_path / "m.onnx"), tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert np.array_equal(run_model(tmp_path / "m.onnx", {})[0], weights)


def test_export_does_not_modify_module():
    loaded_model = opt_tool.load(
        parse_model("g (float[N] x) => (float[N] x, float[N] y) { y = Relu(x) }")
    )
    original_text = opt_tool.to_text(loaded_model)
    assert opt_tool.to_onnx(loaded_model) == opt_tool.to_onnx(loaded_model)
    assert opt_tool.to_text(loaded_model) == original_text
