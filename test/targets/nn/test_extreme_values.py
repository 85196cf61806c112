"""Barracuda kernels that are incorrect for extreme values are used only on inputs without them."""

import numpy as np
import pytest

import opt_tool
from support.nn_codes import Activation, LayerType
from support.rewrites import assert_equivalent_after_passes
from support.round_trips import build_model

PASSES = "layout-nhwc,prepare-nn"
EXTREME_VALUES = np.float32([-np.inf, -3e38, -1e9, -0.3, 0, 2, 1e9, 3e38, np.inf])


def compile_conv_relu(compile_to_nn, producer_nodes):
    """Compile a Conv and a Relu on the tensor `a`, which the nodes in `producer_nodes` define."""
    model_text = f"""g (float[1,2,6,6] x) => (y) <
        float[2,2,3,3] w, float[2,2,1,1] pointwise, float[6] scale, float[6] bias,
        float zero = {{0}}, float epsilon = {{1e-6}}, float divisor = {{255}},
        float exponent = {{-2.5}}, float mask = {{-inf}}, float fill = {{-3e38}},
        int64[8] pads = {{0,0,1,1,0,0,1,1}}
    > {{
        {producer_nodes}
        c = Conv(a, w)
        y = Relu(c)
    }}"""
    return compile_to_nn(model_text, signed_names=("w", "pointwise"))


@pytest.mark.parametrize(
    "producer_nodes",
    [
        "a = Identity(x)",
        "b = Conv(x, pointwise) r = Relu(b) a = Add(r, x)",
        "a = Div(x, divisor)",
        "a = Mish(x)",
        "a = Softplus(x)",
        "m = Mul(x, x) s = Add(m, epsilon) a = Log(s)",
        "m = Abs(x) n = Neg(m) a = Exp(n)",
        "e = Exp(x) a = Tanh(e)",
        "m = Less(x, zero) masked = Where(m, mask, x) a = Softmax(masked)",
        "a = LayerNormalization(x, scale, bias)",
    ],
)
def test_relu_of_bounded_values_remains_fused(compile_to_nn, producer_nodes):
    layer = compile_conv_relu(compile_to_nn, producer_nodes).layers[-1]
    assert (layer.type, layer.activation) == (LayerType.CONV_2D, Activation.RELU)


@pytest.mark.parametrize(
    "producer_nodes",
    [
        "a = Log(x)",
        "a = Exp(x)",
        "a = Reciprocal(x)",
        "s = Sin(x) a = Div(x, s)",
        "a = Pow(x, exponent)",
        "m = Less(x, zero) a = Where(m, mask, x)",
        "a = Pad(x, pads, fill)",
        "b = Conv(x, pointwise) a = Exp(b)",
    ],
)
def test_relu_of_extreme_values_becomes_max(compile_to_nn, producer_nodes):
    *_, conv_layer, max_layer = compile_conv_relu(compile_to_nn, producer_nodes).layers
    assert (conv_layer.type, conv_layer.activation) == (LayerType.CONV_2D, Activation.NONE)
    assert (max_layer.type, max_layer.inputs[0]) == (LayerType.MAX, conv_layer.name)


def make_vector_model_text(body):
    return f"""g (float[9] x) => (y)
        <float zero = {{0}}, float six = {{6}}, int64[2] shape = {{1,9}}, float[9,2] w> {{
        {body}
    }}"""


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        ("y = Relu(x)", Activation.RELU),
        ("y = LeakyRelu(x)", Activation.LEAKY_RELU),
        ("t = Tanh(x) y = LeakyRelu<alpha=1e-6>(t)", Activation.LEAKY_RELU),
        ("y = Clip(x, zero, six)", Activation.RELU6),
        ("r = Reshape(x, shape) m = MatMul(r, w) y = Clip(m, zero, six)", Activation.RELU6),
        ("y = Acosh(x)", Activation.ACOSH),
        ("y = Asinh(x)", Activation.ASINH),
        ("y = Atanh(x)", Activation.ATANH),
    ],
)
def test_inaccurate_activation_is_replaced(compile_to_nn, body, activation):
    model = compile_to_nn(make_vector_model_text(body), signed_names=("w",))
    assert activation not in [layer.activation for layer in model.layers]


@pytest.mark.parametrize("node", ["Relu(x)", "LeakyRelu(x)", "Clip(x, zero, six)", "ReduceMin(x)"])
def test_replacement_preserves_extreme_values(node):
    model = opt_tool.compile(
        opt_tool.load(build_model(make_vector_model_text(f"y = {node}"))), PASSES
    )
    opt_tool.check(model, {"x": EXTREME_VALUES})


def test_leaky_relu_of_bounded_values_is_not_replaced(compile_to_nn):
    model_text = (
        "g (float[1,2,6,6] x) => (y) <float[2,2,3,3] w> { c = Conv(x, w) y = LeakyRelu(c) }"
    )
    model = compile_to_nn(model_text, signed_names=("w",))
    assert [layer.activation for layer in model.layers] == [Activation.NONE, Activation.LEAKY_RELU]


def test_reduce_max_is_rescaled_only_if_input_can_be_negative_infinity(compile_to_nn):
    bounded_model = compile_to_nn("g (float[4] x) => (y) { e = Abs(x) y = ReduceMax(e) }")
    assert bounded_model.types == [LayerType.ACTIVATION, LayerType.REDUCE_MAX]
    unbounded_model = compile_to_nn("g (float[4] x) => (y) { y = ReduceMax(x) }")
    assert unbounded_model.types == [
        LayerType.LOAD,
        LayerType.LOAD,
        LayerType.MUL,
        LayerType.REDUCE_MAX,
        LayerType.MUL,
    ]
    assert [layer.datasets[0].array.item() for layer in unbounded_model.layers[:2]] == [0.5, 2]


@pytest.mark.parametrize(("producer_op_type", "expected_zero_count"), [("Sin", 20), ("Log", 0)])
def test_dilated_kernel_has_zero_taps_only_on_finite_input(
    compile_to_nn, producer_op_type, expected_zero_count
):
    model = compile_to_nn(
        f"""g (float[1,2,6,6] x) => (y) <float[2,2,2,2] w> {{
            a = {producer_op_type}(x)
            y = Conv<dilations=[2,2]>(a, w)
        }}"""
    )
    kernels = [layer.datasets[0].array for layer in model.layers if layer.type == LayerType.CONV_2D]
    assert sum(np.count_nonzero(kernel == 0) for kernel in kernels) == expected_zero_count


@pytest.mark.parametrize(
    ("exponent_name", "expected_op_types"),
    [
        ("minus_five", "Pow Div"),
        ("minus_six", "Pow"),
        ("five", "Pow"),
        ("e", "Abs Pow Div Less Where"),
    ],
)
def test_negative_odd_exponent_is_inverted(exponent_name, expected_op_types):
    model = build_model(
        f"""g (float[3] x, float[3] e) => (y)
            <float minus_five = {{-5}}, float minus_six = {{-6}}, float five = {{5}}> {{
            y = Pow(x, {exponent_name})
        }}"""
    )
    assert (
        assert_equivalent_after_passes(PASSES, model, e=np.float32([-3, 2, 3])) == expected_op_types
    )


@pytest.mark.parametrize("clamp_node", ["Relu(x)", "Clip(x, low, high)", "Max(x, high)", "Sign(x)"])
def test_nan_is_restored_only_before_is_nan(compile_to_nn, clamp_node):
    signature_text = "g (float[3] x) => (y) <float low = {-1}, float high = {1}>"
    is_nan_model = compile_to_nn(f"{signature_text} {{ c = {clamp_node} n = Neg(c) y = IsNaN(n) }}")
    (where_layer,) = [layer for layer in is_nan_model.layers if layer.type == LayerType.WHERE]
    assert where_layer.inputs[2] == "x"
    assert (
        LayerType.WHERE
        not in compile_to_nn(f"{signature_text} {{ c = {clamp_node} y = Neg(c) }}").types
    )


@pytest.mark.parametrize(
    ("threshold_operands", "has_max_layer"), [("count, iou", True), ("count, iou, score", False)]
)
def test_scores_are_clamped_only_without_threshold(
    compile_to_nn, threshold_operands, has_max_layer
):
    model = compile_to_nn(
        f"""g (float[1,5,4] b, float[1,2,5] s) => (y)
            <int64[1] count = {{3}}, float iou = {{0.5}}, float score = {{0.1}}> {{
            y = NonMaxSuppression(b, s, {threshold_operands})
        }}"""
    )
    assert (LayerType.MAX in model.types) == has_max_layer
