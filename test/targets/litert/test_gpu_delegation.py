"""With the GPU profile, layers are rewritten into exact forms that the accelerator supports."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType

import opt_tool
from support.litert_files import get_operator_names, read_operators
from support.rewrites import make_signed_inputs
from support.round_trips import build_model


def compile_checked_model(graph_text, **feeds):
    """Compile `graph_text` for the GPU, and compare the result with ONNX Runtime on `feeds`."""
    proto = build_model(graph_text, signed=("w",))
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc{io=keep}", profile="gpu")
    opt_tool.check(model, make_signed_inputs(proto) | feeds, format="tflite")
    return model


def get_cpu_opcodes(model):
    return [operator["operator"] for operator in opt_tool.report(model)["gpu"]["not_delegated"]]


def make_rank_5_graph(nodes_text, initializers_text):
    """Return a graph of rank-2 input and output whose `nodes_text` computes `b` from rank-5 `a`."""
    return f"""g (float[6,24] x) => (y)
        <int64[5] shape = {{2,3,2,3,4}}, int64[2] row_shape = {{1,-1}}, {initializers_text}>
        {{ a = Reshape(x, shape) {nodes_text} y = Reshape(b, row_shape) }}"""


DELEGATED_GRAPH_BY_NAME = {
    "rank_5_broadcast": make_rank_5_graph("c = Mul(a, w) b = Sin(c)", "float[2,1,2,1,4] w"),
    "rank_5_reduction": make_rank_5_graph("b = ReduceSum(a, axes)", "int64[2] axes = {1,3}"),
    "rank_5_pad": make_rank_5_graph("b = Pad(a, pads)", "int64[10] pads = {0,1,0,1,0,0,1,1,0,0}"),
    "rank_5_tile": make_rank_5_graph("b = Tile(a, repeats)", "int64[5] repeats = {1,2,1,2,1}"),
    "conv_3d": make_rank_5_graph("b = Conv<pads=[1,1,1,1,1,1]>(a, w)", "float[2,3,3,3,3] w"),
    "bool_expand": "g (bool[2,1,4] x) => (y) <int64[3] shape = {2,3,4}> { y = Expand(x, shape) }",
    "fill": """g (float[n,6] x) => (y)
        { shape = Shape(x) c = ConstantOfShape<value=float[1]{2}>(shape)
          y = Concat<axis=1>(x, c) }""",
    "atan": "g (float[2,4] x) => (y) { y = Atan(x) }",
    "reversed_slice": """g (float[2,5] x) => (y)
        <int64[1] start = {-1}, int64[1] end = {-9}, int64[1] axis = {1}, int64[1] step = {-2}>
        { y = Slice(x, start, end, axis, step) }""",
    "infinite_pad": """g (float[2,3] x) => (y) <float value = {-inf}, int64[4] pads = {1,0,0,2}>
        { y = Pad(x, pads, value) }""",
    "broadcast_where": """g (float[2,3,4] x, float[3,1] z) => (y)
        { c = Less(x, z) y = Where(c, x, z) }""",
    "is_nan": "g (float[2,3] x) => (y) { y = IsNaN(x) }",
    "scalar_operand": "g (float[2,3] x, float factor) => (y) { y = Mul(x, factor) }",
    "gather_nd": "g (float[3,4,5] x) => (y) <int64[2,2] i = {0,1,2,-1}> { y = GatherND(x, i) }",
    "constant_lhs": "g (float[2,4,3] x) => (y) <float[2,5,4] w> { y = MatMul(w, x) }",
    "constant_batch": "g (float[2,3,4,3] x) => (y) <float[3,3,5] w> { y = MatMul(x, w) }",
    "position_ids": """g (bool[1,5] mask) => (y) <float[9,4] w, int64 one = {1}>
        { a = Cast<to=7>(mask) b = CumSum(a, one) c = Mul(a, b)
          i = Add(c, one) y = Gather(w, i) }""",
    "long_cumsum": """g (bool[1,2100] mask) => (y) <int64 axis = {1}>
        { a = Cast<to=7>(mask) b = CumSum(a, axis) y = Cast<to=6>(b) }""",
    "constant_int32_lhs": """g (int32[2,1] x) => (y) <int32[3] c = {-1,0,2}>
        { a = Sub(c, x) y = Less(c, a) }""",
    "long_rnn": """g (float[129,1,1] x) => (y) <float[1,1,1] w, float[1,1,1] r>
        { y = RNN<hidden_size=1>(x, w, r) }""",
}


@pytest.mark.parametrize("graph_name", DELEGATED_GRAPH_BY_NAME)
def test_layer_is_fully_delegated(graph_name):
    assert get_cpu_opcodes(compile_checked_model(DELEGATED_GRAPH_BY_NAME[graph_name])) == []


@pytest.mark.parametrize("seed", range(6))
def test_high_rank_transpose_layer_is_split(seed):
    perm = np.random.default_rng(seed).permutation(6).tolist()
    proto = build_model(
        f"""g (float[6,48] x) => (y)
        <int64[6] shape = {{2,3,2,3,4,2}}, int64[1] flat_shape = {{-1}}>
        {{ a = Reshape(x, shape) b = Transpose<perm={perm}>(a) y = Reshape(b, flat_shape) }}"""
    )
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,set-profile{device=gpu}")
    opt_tool.check(model, format="tflite")
    assert get_cpu_opcodes(model) == []


def test_float16_table_is_gathered_before_conversion(tmp_path):
    graph_text = """g (int32[3] ids) => (y) <float16[90,16] w>
        { rows = Gather(w, ids) y = Cast<to=1>(rows) }"""
    model = compile_checked_model(graph_text, ids=np.int32([0, 89, -2]))
    opt_tool.save(model, path := tmp_path / "model.tflite")
    (op,) = read_operators(path, "GATHER")
    assert op.inputs[0].type == TensorType.FLOAT16


def test_int64_sum_that_may_overflow_is_not_narrowed():
    graph_text = "g (int32[2] x) => (y) { a = Cast<to=7>(x) b = Add(a, a) y = Cast<to=1>(b) }"
    model = compile_checked_model(graph_text, x=np.int32([2**31 - 1, -(2**31)]))
    assert "ADD" in get_cpu_opcodes(model)


@pytest.mark.parametrize("select_last_index", [0, 1])
@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_arg_extremum_with_ties_is_delegated(op_type, select_last_index):
    graph_text = f"""g (float[3,4] x) => (y)
        {{ i = {op_type}<axis=1, select_last_index={select_last_index}>(x) y = Cast<to=6>(i) }}"""
    x = np.float32([[1, 3, 3, 1], [2, 2, 2, 2], [-np.inf, -3e38, -np.inf, -3e38]])
    assert get_cpu_opcodes(compile_checked_model(graph_text, x=x)) == []


@pytest.mark.parametrize(
    "attributes_text",
    ["kernel_shape=[2,2], strides=[2,2], ceil_mode=1", "kernel_shape=[3,2], pads=[1,1,2,0]"],
)
@pytest.mark.parametrize(("activation", "pool_count"), [("Neg", 0), ("Relu", 1), ("Gelu", 1)])
def test_max_pool_requires_bounded_input(tmp_path, attributes_text, activation, pool_count):
    graph_text = f"""g (float[1,2,5,4] x) => (y)
        {{ a = {activation}(x) y = MaxPool<{attributes_text}>(a) }}"""
    x = np.random.default_rng(0).uniform(1e4, 1e6, (1, 2, 5, 4)).astype(np.float32)
    opt_tool.save(compile_checked_model(graph_text, x=x), path := tmp_path / "model.tflite")
    assert get_operator_names(path).count("MAX_POOL_2D") == pool_count


def test_pad_by_halved_dynamic_size_is_compiled():
    graph_text = """g (float[n] x, float[m] z) => (y) <int64[1] two = {2}>
        { x_size = Shape(x) z_size = Shape(z) difference = Sub(z_size, x_size)
          half = Div(difference, two) pads = Concat<axis=0>(half, half) y = Pad(x, pads) }"""
    feeds = {"x": np.float32([1, 2, 3]), "z": np.zeros(7, np.float32)}
    assert "PAD" in get_cpu_opcodes(compile_checked_model(graph_text, **feeds))
