"""With the GPU profile, intermediate tensors stay within float16's range, and results are exact."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import opt_tool
from support.litert_files import get_operator_names
from support.round_trips import build_model

MAX_FLOAT16 = 65504
MIN_NORMAL_FLOAT16 = 2.0**-14


def save_gpu_model(directory, graph_text, **feeds):
    """Save `graph_text` for the GPU, after comparing the result with ONNX Runtime on `feeds`."""
    proto, path = build_model(graph_text), directory / "model.tflite"
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc{io=keep}", profile="gpu")
    opt_tool.check(model, feeds, format="tflite")
    opt_tool.save(model, path)
    return path


def compute_float_tensors(path, **feeds):
    """Run the model at `path` on `feeds`, and return all its float tensors, including constants."""
    interpreter = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for input_details in interpreter.get_input_details():
        interpreter.set_tensor(input_details["index"], feeds[input_details["name"]])
    interpreter.invoke()
    return [
        interpreter.get_tensor(tensor_details["index"])
        for tensor_details in interpreter.get_tensor_details()
        if tensor_details["name"] and tensor_details["dtype"] == np.float32
    ]


def get_max_magnitude(tensors):
    return max(np.abs(tensor).max() for tensor in tensors)


SQUARE_SUM_NODES = [
    "y = LayerNormalization<epsilon=1e-12>(x, scale, bias)",
    "y = RMSNormalization(x, scale)",
    "y = InstanceNormalization(x, scale, bias)",
    "y = GroupNormalization<num_groups=2>(x, scale, bias)",
    "y = ReduceL2(x, axes)",
    "square = Mul(x, x) mean = ReduceMean<keepdims=0>(square, axes) y = Sqrt(mean)",
]


def make_norm_graph(nodes_text):
    return f"""g (float[2,4,4] x) => (y) <float[4] scale, float[4] bias, int64[1] axes = {{2}}>
        {{ {nodes_text} }}"""


@pytest.mark.parametrize("nodes_text", SQUARE_SUM_NODES)
def test_sum_of_squares_does_not_overflow(tmp_path, nodes_text):
    x = np.random.default_rng(0).uniform(-5000, 5000, (2, 4, 4)).astype(np.float32)
    path = save_gpu_model(tmp_path, make_norm_graph(nodes_text), x=x)
    assert get_max_magnitude(compute_float_tensors(path, x=x)) <= MAX_FLOAT16


@pytest.mark.parametrize("magnitude", [0, 1e-7, 1e-3, 1e12])
@pytest.mark.parametrize("nodes_text", [*SQUARE_SUM_NODES[::2], "y = LpNormalization(x)"])
def test_scaled_norm_matches_reference_at_any_magnitude(tmp_path, nodes_text, magnitude):
    x = np.random.default_rng(0).uniform(-magnitude, magnitude, (2, 4, 4)).astype(np.float32)
    path = save_gpu_model(tmp_path, make_norm_graph(nodes_text), x=x)
    assert "REDUCE_MAX" in get_operator_names(path)


def test_norm_of_constant_row_has_no_subnormal_tensor(tmp_path):
    x = np.ones((2, 4, 4), np.float32)
    path = save_gpu_model(tmp_path, make_norm_graph(SQUARE_SUM_NODES[0]), x=x)
    magnitudes = np.abs(
        np.concatenate([tensor.ravel() for tensor in compute_float_tensors(path, x=x)])
    )
    assert magnitudes[magnitudes > 0].min() >= MIN_NORMAL_FLOAT16


def test_rounded_l2_norm_is_not_scaled(tmp_path):
    graph_text = "g (float[2] x) => (y) { norm = ReduceL2(x) y = Floor(norm) }"
    path = save_gpu_model(tmp_path, graph_text, x=np.float32([5, 12]))
    assert "REDUCE_MAX" not in get_operator_names(path)


def make_attention_graph(nodes_text, mask_value="-3.4028235e38"):
    return f"""g (float[2,3,3] x, int32[2,1,3] mask) => (y)
        <float one = {{1}}, float zero = {{0}}, float mask_value = {{{mask_value}}},
         bool[3,3] causal = {{1,0,0, 1,1,0, 1,1,1}}>
        {{ scores = Sin(x) float_mask = Cast<to=1>(mask) inverted_mask = Sub(one, float_mask)
           padding = Mul(inverted_mask, mask_value) {nodes_text} y = Softmax(logits) }}"""


ATTENTION_FEEDS = {
    "x": np.random.default_rng(0).uniform(-2, 2, (2, 3, 3)).astype(np.float32),
    "mask": np.int32([[[0, 1, 1]], [[0, 0, 0]]]),  # includes fully masked rows
}


@pytest.mark.parametrize("mask_value", ["-3.4028235e38", "-1e9"])
@pytest.mark.parametrize(
    "nodes_text",
    [
        "logits = Add(scores, padding)",
        "logits = Where(causal, scores, mask_value)",
        "bias = Where(causal, padding, mask_value) logits = Add(scores, bias)",
    ],
)
def test_softmax_mask_is_within_float16_range(tmp_path, nodes_text, mask_value):
    path = save_gpu_model(tmp_path, make_attention_graph(nodes_text, mask_value), **ATTENTION_FEEDS)
    assert get_max_magnitude(compute_float_tensors(path, **ATTENTION_FEEDS)) <= MAX_FLOAT16


def test_sum_of_two_masks_matches_reference(tmp_path):
    graph_text = make_attention_graph(
        "masked = Where(causal, scores, mask_value) logits = Add(masked, padding)"
    )
    path = save_gpu_model(tmp_path, graph_text, **ATTENTION_FEEDS)
    assert get_max_magnitude(compute_float_tensors(path, **ATTENTION_FEEDS)) <= 2.0**16


def test_mask_is_not_rescaled_if_added_to_input_mask(tmp_path):
    graph_text = """g (float[3,3] x, float[3] mask) => (y)
        <float mask_value = {-3.4028235e38}, bool[3,3] causal = {1,0,0, 1,1,0, 1,1,1}>
        { scores = Sin(x) a = Add(scores, mask) b = Where(causal, a, mask_value) y = Softmax(b) }"""
    feeds = {"x": ATTENTION_FEEDS["x"][0], "mask": np.float32([-1e9, 0, 0])}
    path = save_gpu_model(tmp_path, graph_text, **feeds)
    assert get_max_magnitude(compute_float_tensors(path, **feeds)) > 1e38


@pytest.mark.parametrize(
    ("nodes_text", "constant", "expected_operators"),
    [
        ("y = Mul(x, c)", 1e6, "MUL MUL"),
        ("y = Div(x, c)", 3e-6, "DIV DIV"),
        ("y = Mul(x, c)", 1e4, "MUL"),
        ("y = Mul(x, c)", -1e30, "EQUAL MUL SELECT_V2"),
        ("y = Clip(x, c)", 1e-12, "MAXIMUM MUL EQUAL MAXIMUM SELECT_V2"),
        ("a = Abs(x) y = Add(a, c)", 1e-12, "ABS ADD MUL EQUAL MAXIMUM SELECT_V2"),
        ("y = Add(x, c)", 1e-12, "ADD"),
        ("y = Clip(x, c)", 1e-3, "MAXIMUM"),
    ],
)
def test_scalar_outside_normal_range_is_rewritten(
    tmp_path, nodes_text, constant, expected_operators
):
    graph_text = f"g (float[4] x) => (y) <float c = {{{constant}}}> {{ {nodes_text} }}"
    path = save_gpu_model(tmp_path, graph_text, x=np.float32([0, 1e-13, -2e-9, 1e-6]))
    assert sorted(get_operator_names(path)) == sorted(expected_operators.split())


def test_epsilon_of_logarithm_replaces_only_zero(tmp_path):
    graph_text = """g (float[3] x) => (y) <float epsilon = {1e-10}>
        { magnitude = Abs(x) positive = Add(magnitude, epsilon) y = Log(positive) }"""
    path = save_gpu_model(tmp_path, graph_text, x=np.float32([0, 1e-9, 1e-6]))
    assert get_operator_names(path).count("SELECT_V2") == 2
