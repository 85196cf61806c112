"""Outputs of .tflite files match ONNX Runtime elementwise, over the full float32 range."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from support.round_trips import parse_model, run_model

MAGNITUDES = np.concatenate(
    [
        np.geomspace(2e-38, 3.4e38, 300),
        np.geomspace(1e-4, 200, 200),
        np.arange(0, 20, 0.5),
        [np.inf, 1 - 6e-8, 1 + 1.2e-7, 88.5, 89.4, 2**23 - 0.5, 2**31, 2**63],
    ]
)
FLOAT32_SAMPLES = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]]).astype(np.float32)
SPECIAL_VALUES = np.float32([0, 1e-30, 1e-5, 0.5, 1, 2, 7.3, 1e5, 1e20, 1e38, np.inf])
SPECIAL_VALUES = np.concatenate([SPECIAL_VALUES, -SPECIAL_VALUES, np.float32([np.nan])])
SPECIAL_VALUE_PAIRS = np.stack(
    [grid.ravel() for grid in np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)], axis=1
)

UNDERFLOW_ATOL = 1e-36
"""XNNPACK flushes subnormal intermediate results to zero."""
CANCELLATION_ATOL = 5e-7
"""The absolute error of kernels that compute `1 + x`, which rounds a small operand `x`."""


def compile_onnx_text(onnx_text):
    return opt_tool.compile(opt_tool.load(parse_model(onnx_text)), "layout-nhwc{io=keep}")


def get_prepared_ir(onnx_text):
    return opt_tool.to_text(opt_tool.compile(compile_onnx_text(onnx_text), "prepare-litert"))


@pytest.fixture
def assert_outputs_match(tmp_path):
    def assert_outputs_close(onnx_text, rtol=0.0, atol=0.0, **feeds):
        opt_tool.save(compile_onnx_text(onnx_text), path := tmp_path / "model.tflite")
        actual = Interpreter(str(path)).get_signature_runner()(**feeds)["y"]
        (expected,) = run_model(parse_model(onnx_text), feeds)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, strict=True)

    return assert_outputs_close


def make_unary_model(nodes_text, element_count, output_type="float"):
    return f"g (float[{element_count}] x) => ({output_type}[{element_count}] y) {{ {nodes_text} }}"


@pytest.mark.parametrize(
    ("operator", "atol"),
    [
        *(
            (operator, UNDERFLOW_ATOL)
            for operator in """
            Relu Tanh HardSwish Mish Softplus Softsign LeakyRelu LeakyRelu<alpha=0.0> HardSigmoid
            ThresholdedRelu Shrink Abs Neg Sqrt Exp Erf Asin Acos Atan Sinh Cosh Asinh Acosh Atanh
            Ceil Floor Round Sign Reciprocal Sin Cos Tan
            """.split()  # noqa: SIM905
        ),
        *(
            (operator, CANCELLATION_ATOL)
            for operator in ("Sigmoid", "Gelu", "Elu", "Selu", "Celu<alpha=2.0>", "Log")
        ),
    ],
)
def test_unary_operator_matches_over_float32_range(assert_outputs_match, operator, atol):
    x = (
        FLOAT32_SAMPLES[~(np.abs(FLOAT32_SAMPLES) > 1e4) | np.isinf(FLOAT32_SAMPLES)]
        if operator in ("Sin", "Cos", "Tan")
        else FLOAT32_SAMPLES
    )
    assert_outputs_match(make_unary_model(f"y = {operator}(x)", x.size), 2e-5, atol, x=x)


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75, 1.5, 2.0, 2.5, 3.0, -0.5, -1.0, -1.5, -4.0])
def test_constant_power_matches_over_float32_range(assert_outputs_match, exponent):
    nodes_text = f"e = Constant<value_float={exponent}>() y = Pow(x, e)"
    assert_outputs_match(
        make_unary_model(nodes_text, FLOAT32_SAMPLES.size), 1e-5, UNDERFLOW_ATOL, x=FLOAT32_SAMPLES
    )


@pytest.mark.parametrize(
    "operator", ["Add", "Sub", "Mul", "Div", "Pow", "Mod<fmod=1>", "Min", "Max"]
)
def test_binary_operator_matches_over_float32_range(assert_outputs_match, operator):
    element_count = len(SPECIAL_VALUE_PAIRS)
    onnx_text = f"""g (float[{element_count}] x, float[{element_count}] z)
        => (float[{element_count}] y) {{ y = {operator}(x, z) }}"""
    assert_outputs_match(
        onnx_text,
        1e-5,
        UNDERFLOW_ATOL,
        x=SPECIAL_VALUE_PAIRS[:, 0].copy(),
        z=SPECIAL_VALUE_PAIRS[:, 1].copy(),
    )


@pytest.mark.parametrize(
    "node",
    [
        *(f"Reduce{name}(x, axes)" for name in ("Sum", "Mean", "Prod", "L1", "L2", "LogSum")),
        *("Softmax(x)", "LogSoftmax(x)", "LpNormalization<p=1>(x)", "LpNormalization(x)"),
    ],
)
def test_reduction_matches_over_float32_range(assert_outputs_match, node):
    element_count, column_count = len(SPECIAL_VALUE_PAIRS), 1 if node.startswith("Reduce") else 2
    onnx_text = f"""g (float[{element_count},2] x) => (float[{element_count},{column_count}] y)
        <int64[1] axes = {{1}}> {{ y = {node} }}"""
    assert_outputs_match(
        onnx_text,
        1e-5,
        CANCELLATION_ATOL if "Log" in node else UNDERFLOW_ATOL,
        x=SPECIAL_VALUE_PAIRS,
    )


@pytest.mark.parametrize("root_node", ["Sqrt(s)", "Pow(s, half)"])
@pytest.mark.parametrize("element_count", [4000, 100_000])
def test_root_of_perfect_square_is_exact_before_floor(
    assert_outputs_match, root_node, element_count
):
    nodes_text = f"half = Constant<value_float=0.5>() s = Mul(x, x) r = {root_node} y = Floor(r)"
    x = np.arange(element_count, dtype=np.float32) % 4096
    x[1:4] = np.inf, np.nan, 2.0**63
    assert_outputs_match(make_unary_model(nodes_text, element_count), x=x)


@pytest.mark.parametrize(
    "mean_node",
    [
        "AveragePool<kernel_shape=[41,1]>(x)",
        "AveragePool<kernel_shape=[7,3], pads=[3,1,2,0], strides=[2,1]>(x)",
        "AveragePool<kernel_shape=[7,3], pads=[3,1,3,1], count_include_pad=1>(x)",
        "AveragePool<kernel_shape=[5,3], strides=[5,3], ceil_mode=1, dilations=[2,1]>(x)",
        "AveragePool<kernel_shape=[6,3], strides=[4,3], pads=[1,1,1,1], ceil_mode=1,"
        " count_include_pad=1>(x)",
        "GlobalAveragePool(x)",
        "ReduceMean(x, axes)",
    ],
)
def test_mean_of_integers_is_exact_before_floor(assert_outputs_match, mean_node):
    onnx_text = f"""g (float[n,200,41,5] x) => (float[?,?,?,?] y) <int64[1] axes = {{2}}>
        {{ m = {mean_node} y = Floor(m) }}"""
    x = np.broadcast_to(np.arange(200, dtype=np.float32)[:, None, None], (2, 200, 41, 5))
    assert_outputs_match(onnx_text, x=x.copy())


def test_division_by_constant_is_exact_before_floor(assert_outputs_match):
    nodes_text = "c = Constant<value_float=41.0>() q = Div(x, c) y = Floor(q)"
    assert_outputs_match(
        make_unary_model(nodes_text, 4000), x=np.arange(4000, dtype=np.float32) * 41
    )


@pytest.mark.parametrize(
    ("nodes_text", "output_type"),
    [
        ("h = Cast<to=10>(x) y = IsInf(h)", "bool"),
        ("h = Cast<to=10>(x) s = Mul(h, h) y = IsInf(s)", "bool"),
        ("h = Cast<to=10>(x) r = Identity(h) f = Cast<to=1>(r) y = Floor(f)", "float"),
    ],
)
def test_float16_rounding_is_kept_where_observable(assert_outputs_match, nodes_text, output_type):
    x = np.float32([1, 2.9999, 255, 257, 2049, 65519, 65520, -70000])
    assert_outputs_match(make_unary_model(nodes_text, x.size, output_type=output_type), x=x)


def test_int32_power_truncates_negative_exponent(assert_outputs_match):
    x, z = (grid.ravel() for grid in np.meshgrid([-3, -2, -1, 1, 2, 3], [-(2**31), -3, -2, 0, 3]))
    onnx_text = "g (int32[30] x, int32[30] z) => (int32[30] y) { y = Pow(x, z) }"
    assert_outputs_match(onnx_text, x=x.astype(np.int32), z=z.astype(np.int32))


def test_center_point_box_of_negative_size_is_never_suppressed(assert_outputs_match):
    onnx_text = """g (float[1,30,4] boxes, float[1,1,30] scores) => (int64[?,3] y)
        <int64[1] max_count = {30}, float[1] iou_threshold = {0.1}>
        { y = NonMaxSuppression<center_point_box=1>(boxes, scores, max_count, iou_threshold) }"""
    rng = np.random.default_rng(0)
    boxes = rng.uniform(-1, 1, (1, 30, 4)).astype(np.float32)
    assert_outputs_match(onnx_text, boxes=boxes, scores=rng.random((1, 1, 30), np.float32))


def test_dilated_transposed_convolution_keeps_nan_in_its_receptive_field(assert_outputs_match):
    onnx_text = """g (float[1,1,5,5] x) => (float[1,1,7,7] y) <float[1,1,2,2] w = {1, 2, 3, 4}>
        { y = ConvTranspose<dilations=[2,2]>(x, w) }"""
    x = np.ones((1, 1, 5, 5), np.float32)
    x[0, 0, 2, 2] = np.nan
    assert_outputs_match(onnx_text, x=x)


@pytest.mark.parametrize(
    ("nodes_text", "guard_count"),
    [
        ("y = Sigmoid(x)", 1),
        ("c = MatMul(x, w) m = Add(c, mask) y = Sigmoid(m)", 1),
        ("m = Add(x, mask) c = MatMul(m, w) y = Sigmoid(c)", 1),
        ("c = MatMul(x, w) y = Sigmoid(c)", 0),
        ("c = MatMul(x, w) s = Sigmoid(c) y = Mul(c, s)", 0),
        ("c = MatMul(x, w) y = Mish(c)", 0),
        ("c = MatMul(x, w) y = Sqrt(c)", 0),
        ("l = Log(x) c = MatMul(l, w) y = Sigmoid(c)", 2),
        ("m = Add(x, mask) s = Softmax<axis=0>(m) c = MatMul(s, w) y = Sigmoid(c)", 0),
        ("t = Tanh(x) y = Sigmoid(t)", 0),
        ("y = Softmax<axis=0>(x)", 0),
    ],
)
def test_guards_are_added_only_for_extreme_operands(nodes_text, guard_count):
    onnx_text = f"""g (float[2,2] x) => (float[2,2] y)
        <float[2,2] w = {{1, 2, 3, 4}}, float[2,2] mask = {{0, 0, 0, -1e30}}> {{ {nodes_text} }}"""
    prepared_ir = get_prepared_ir(onnx_text)
    assert prepared_ir.count("litert.guarded") == guard_count
    assert (
        opt_tool.to_text(opt_tool.compile(opt_tool.parse(prepared_ir), "prepare-litert"))
        == prepared_ir
    )


def test_silu_after_group_norm_has_no_guard():
    onnx_text = """g (float[1,1,3,3] x) => (float[1,4,3,3] y)
        <float[4,1,1,1] w = {1, 2, 3, 4}, float[4] scale = {1, 2, 3, 4}> {
        c = Conv(x, w)
        n = GroupNormalization<num_groups=2>(c, scale, scale)
        s = Sigmoid(n)
        y = Mul(n, s) }"""
    prepared_ir = get_prepared_ir(onnx_text)
    assert "barracuda.sigmoid" in prepared_ir and "litert.guarded" not in prepared_ir
