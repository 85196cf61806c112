"""Files avoid the operators that the GPU accelerator miscomputes, and are correct on the CPU."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BuiltinOperator, TensorType

from support.litert_files import (
    get_operator_names,
    read_model,
    read_operators,
    save_onnx_text,
)

IMAGE_INPUT = "float[2,4,6,8] x"
STRIDED_MAX_POOL = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"


@pytest.mark.parametrize(
    ("graph_text", "operator_name", "expected_rank"),
    [
        (
            """g (float[2,4,6,8] x) => (y)
            { r = Relu(x) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r) }""",
            "PAD",
            4,
        ),
        ("g (float[2,3] x) => (y) <int64[4] pads = {1,0,2,0}> { y = Pad(x, pads) }", "PAD", 4),
        (
            """g (float[2,3,4] x) => (y) <float value = {7}, int64[6] pads = {0,1,1,0,0,1}>
            { y = Pad(x, pads, value) }""",
            "PADV2",
            4,
        ),
        (
            """g (float[2,3,4] x) => (y) <float value = {-inf}, int64[6] pads = {0,1,1,0,0,1}>
            { y = Pad(x, pads, value) }""",
            "PADV2",
            5,
        ),
        (
            """g (float[n,3,4] x) => (y) <float value = {nan}, int64[6] pads = {0,1,0,0,0,0}>
            { y = Pad(x, pads, value) }""",
            "PADV2",
            5,
        ),
        (
            "g (int32[2,3,4] x) => (y) <int64[6] pads = {1,1,1,0,0,1}> { y = Pad(x, pads) }",
            "PAD",
            5,
        ),
        ("g (float[3,5] x) => (y) <int64 a = {0}> { y = CumSum(x, a) }", "CUMSUM", 4),
        ("g (float[5] x) => (y) { y = Softmax(x) }", "SOFTMAX", 2),
        ("g (float[5] x) => (y) <float[5,3] w> { y = MatMul(x, w) }", "FULLY_CONNECTED", 2),
        ("g (float[3,5] x) => (y) <int64[1] k = {2}> { y, i = TopK(x, k) }", "TOPK_V2", 5),
        (
            "g (bool[5] c, float[3,4,5] x) => (y) <float value = {-9}> { y = Where(c, x, value) }",
            "SELECT_V2",
            3,
        ),
        ("g (float[3,5] x) => (y) <float[5] e = {7,0,-1,9,11}> { y = Pow(x, e) }", "POW", 5),
        (
            "g (float[3,5] x) => (y) <float value = {1.7}> { a = Abs(x) y = Pow(a, value) }",
            "POW",
            2,
        ),
        ("g (int32[3,5] x) => (y) { y = Cast<to=3>(x) }", "CAST", 5),
        ("g (int32[3,5] x) => (y) { y = Cast<to=1>(x) }", "CAST", 2),
        ("g (int32[3,5] x) => (y) <int32 c = {16777217}> { y = Sub(x, c) }", "SUB", 5),
        ("g (int32[3,5] x) => (y) <int32 c = {16777216}> { y = Sub(x, c) }", "SUB", 2),
        ("g (int32[3,2] x) => (y) <int32[2] c = {3, 4}> { y = Sub(c, x) }", "SUB", 5),
        (
            """g (float[2,3,4] x) => (y) <float value = {7}, int64[6] pads = {0,0,0,0,0,4}>
            { y = Pad(x, pads, value) }""",
            "PADV2",
            5,
        ),
    ],
)
def test_operator_input_has_gpu_safe_rank(tmp_path, graph_text, operator_name, expected_rank):
    (op,) = read_operators(save_onnx_text(tmp_path, graph_text), operator_name)
    assert len(op.inputs[0].shape) == expected_rank


@pytest.mark.parametrize(
    "max_pool_text", [STRIDED_MAX_POOL, "MaxPool<kernel_shape=[2,5], pads=[1,4,1,3]>"]
)
def test_max_pool_pads_with_edge_elements(tmp_path, max_pool_text):
    x = -1 - np.arange(384, dtype="f4").reshape(2, 4, 6, 8)
    path = save_onnx_text(tmp_path, f"g ({IMAGE_INPUT}) => (y) {{ y = {max_pool_text}(x) }}", x=x)
    assert set(get_operator_names(path)) == {"SLICE", "CONCATENATION", "MAX_POOL_2D"}


def test_max_pool_of_negative_infinity_is_negative_infinity(tmp_path):
    path = save_onnx_text(tmp_path, f"g ({IMAGE_INPUT}) => (y) {{ y = {STRIDED_MAX_POOL}(x) }}")
    signature_runner = Interpreter(str(path)).get_signature_runner()
    assert np.isneginf(signature_runner(x=np.full((2, 6, 8, 4), -np.inf, "f4"))["y"]).all()


def test_max_pool_with_same_padding_is_one_operator(tmp_path):
    path = save_onnx_text(tmp_path, f"g (float[2,4,7,7] x) => (y) {{ y = {STRIDED_MAX_POOL}(x) }}")
    assert get_operator_names(path) == ["MAX_POOL_2D"]


@pytest.mark.parametrize("shape", ["3,5", "n,5"])
@pytest.mark.parametrize("attributes_text", ["exclusive=1", "reverse=1", "exclusive=1, reverse=1"])
def test_cumsum_has_no_options(tmp_path, shape, attributes_text):
    graph_text = f"""g (float[{shape}] x) => (y) <int64 axis = {{0}}>
        {{ y = CumSum<{attributes_text}>(x, axis) }}"""
    (op,) = read_operators(save_onnx_text(tmp_path, graph_text), "CUMSUM")
    assert not op.options.exclusive and not op.options.reverse


@pytest.mark.parametrize(
    ("graph_text", "expected_operators"),
    [
        (
            """g (float[2,4,6,8] x) => (y) <float[4,3,2,2] w>
            { c = ConvTranspose(x, w) y = Relu(c) }""",
            "TRANSPOSE_CONV RELU",
        ),
        (
            """g (float[2,4,6,8] x) => (y) <float[3,4,2,2] w, float[3] bias>
            { c = Conv(x, w, bias) y = Relu(c) }""",
            "CONV_2D",
        ),
        (
            """g (float[2,4,6,8] x, float[3] b) => (y) <float[3,4,2,2] w>
            { c = Conv(x, w, b) y = Relu(c) }""",
            "CONV_2D ADD",
        ),
        (
            "g (float[2,4,6,8] x) => (y) <float[8,1,1,1] w> { y = Conv<group=4>(x, w) }",
            "GATHER DEPTHWISE_CONV_2D",
        ),
        (
            "g (float[2,4,6,8] x) => (y) <float[8,1,2,2] w> { y = Conv<group=4>(x, w) }",
            "DEPTHWISE_CONV_2D",
        ),
        ("g (float[2,4,6,8] x) => (y) <float[4,2,2,2] w> { y = Conv<group=2>(x, w) }", "CONV_2D"),
        ("g (float[2,4,6,8] x) => (y) { y = LeakyRelu<alpha=0.5>(x) }", "LEAKY_RELU"),
    ],
)
def test_layer_is_encoded_as_gpu_safe_operators(tmp_path, graph_text, expected_operators):
    assert get_operator_names(save_onnx_text(tmp_path, graph_text)) == expected_operators.split()


@pytest.mark.parametrize("alpha", [-0.5, 1.5])
def test_leaky_relu_outside_the_unit_interval_is_decomposed(tmp_path, alpha):
    path = save_onnx_text(
        tmp_path, f"g ({IMAGE_INPUT}) => (y) {{ y = LeakyRelu<alpha={alpha}>(x) }}"
    )
    assert "LEAKY_RELU" not in get_operator_names(path)


def test_computed_grouped_weights_are_split_by_group(tmp_path):
    path = save_onnx_text(
        tmp_path, "g (float[2,4,6,8] x, float[4,2,2,2] k) => (y) { y = Conv<group=2>(x, k) }"
    )
    assert [op.inputs[0].shape[3] for op in read_operators(path, "CONV_2D")] == [2, 2]


def make_requantization(input_name, output_name):
    """Return ONNX text that quantizes `input_name` to int8 and dequantizes it as `output_name`."""
    return f"""z{output_name} = Constant<value = int8 {{ 3 }}>()
        s{output_name} = Constant<value_float = 0.37>()
        q{output_name} = QuantizeLinear({input_name}, s{output_name}, z{output_name})
        {output_name} = DequantizeLinear(q{output_name}, s{output_name}, z{output_name})
    """


def make_dequantized_weights(shape):
    """Return ONNX text for `f`: int8 weights, dequantized with one scale per output channel."""
    weights_text = ", ".join(map(str, range(-3, np.prod(shape) - 3)))
    constant_node = f"Constant<value = int8{list(shape)} {{ {weights_text} }}>()"
    return f"""k = {constant_node}
        scales = Constant<value_floats = [0.1013, 0.2027, 0.3041, 0.4057]>()
        f = DequantizeLinear<axis=0>(k, scales)
    """


@pytest.mark.parametrize(
    ("kernel_size", "is_int8", "conv_count"),
    [(1, True, 2), (2, True, 1), (1, False, 2), (2, False, 2)],
)
def test_quantized_grouped_conv_is_split_where_gpu_ignores_groups(
    tmp_path, kernel_size, is_int8, conv_count
):
    nodes_text = make_dequantized_weights((4, 2, kernel_size, kernel_size))
    if is_int8:
        nodes_text += (
            make_requantization("x", "a")
            + "c = Conv<group=2>(a, f) "
            + make_requantization("c", "y")
        )
    else:
        nodes_text += "y = Conv<group=2>(x, f, bias)"
    graph_text = f"g ({IMAGE_INPUT}) => (y) <float[4] bias> {{ {nodes_text} }}"
    conv_operators = read_operators(save_onnx_text(tmp_path, graph_text), "CONV_2D")
    assert [op.constants[1] is not None for op in conv_operators] == [is_int8] * conv_count


def test_int8_pointwise_conv_has_no_strides(tmp_path):
    nodes_text = make_dequantized_weights((4, 4, 1, 1)) + make_requantization("x", "a")
    nodes_text += "c = Conv<strides=[2,3]>(a, f) " + make_requantization("c", "y")
    path = save_onnx_text(tmp_path, f"g ({IMAGE_INPUT}) => (y) {{ {nodes_text} }}")
    _, subsampling_operator, conv_operator, _ = read_operators(path)
    assert (subsampling_operator.options.strideH, subsampling_operator.options.strideW) == (2, 3)
    assert (conv_operator.name, conv_operator.options.strideH, conv_operator.options.strideW) == (
        "CONV_2D",
        1,
        1,
    )


def test_dequantized_dense_weights_have_a_separate_bias(tmp_path):
    nodes_text = make_dequantized_weights((4, 3)) + "g = Gemm<transB=1>(x, f, bias) y = Relu(g)"
    path = save_onnx_text(tmp_path, f"g (float[2,3] x) => (y) <float[4] bias> {{ {nodes_text} }}")
    assert get_operator_names(path) == ["DEQUANTIZE", "FULLY_CONNECTED", "ADD"]


def test_strided_slice_ends_within_each_axis(tmp_path):
    graph_text = """g (float[2,4,6,8] x) => (y)
        <int64[1] starts = {1}, int64[1] ends = {99}, int64[1] axes = {2}, int64[1] steps = {2}>
        { y = Slice(x, starts, ends, axes, steps) }"""
    path = save_onnx_text(tmp_path, graph_text)
    (op,) = read_operators(path, "STRIDED_SLICE")
    assert op.constants[2].view("i4").tolist() == op.inputs[0].shape.tolist()


def test_slice_masks_the_end_of_a_dynamic_batch(tmp_path):
    graph_text = """g (float[n,4,6] x) => (y)
        <int64[1] starts = {1}, int64[1] ends = {3}, int64[1] axes = {2}>
        { y = Slice(x, starts, ends, axes) }"""
    (op,) = read_operators(save_onnx_text(tmp_path, graph_text))
    assert (op.name, op.options.endMask) == ("STRIDED_SLICE", 1)


@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape"),
    [
        ("2,1,2,1,2,1,2", "1,2,1,2,1,2,1"),
        ("2,1,2,1,2,1,2,1", "1,2,1,2,1,2,1,2"),
        ("n,2,2,2,2,2,2", "2,1"),
        ("2,1,1,1,1,1,3", "3"),
    ],
)
def test_broadcast_has_at_most_rank_6(tmp_path, lhs_shape, rhs_shape):
    path = save_onnx_text(
        tmp_path, f"g (float[{lhs_shape}] a, float[{rhs_shape}] b) => (y) {{ y = Add(a, b) }}"
    )
    (op,) = read_operators(path, "ADD")
    assert max(len(tensor.shape) for tensor in op.inputs) <= 6


def test_no_operator_reads_an_output(tmp_path):
    graph_text = """g (float[2,4,6,8] x) => (c, y) <float[3,4,1,1] w, float[3,1,1] scale>
        { c = Conv(x, w) y = Mul(c, scale) }"""
    graph = read_model(save_onnx_text(tmp_path, graph_text)).subgraphs[0]
    assert set(graph.outputs).isdisjoint(
        tensor_index for op in graph.operators for tensor_index in op.inputs
    )
    assert [graph.tensors[tensor_index].name for tensor_index in graph.outputs] == [b"c", b"y"]


@pytest.mark.parametrize(
    ("graph_text", "operator_name"),
    [
        ("g (float[1,3,3] x) => (y) { y = MatMul(x, x) }", "BATCH_MATMUL"),
        ("g (float[3,1,1,3] x) => (y) { y = Conv(x, x) }", "CONV_2D"),
        ("g (float[1,1,3,3] x) => (y) { y = ConvTranspose(x, x) }", "TRANSPOSE_CONV"),
        ("g (bool[2,3] c, float[2,3] x) => (y) { y = Where(c, x, x) }", "SELECT_V2"),
    ],
)
def test_repeated_operand_is_copied(tmp_path, graph_text, operator_name):
    (op,) = read_operators(save_onnx_text(tmp_path, graph_text), operator_name)
    assert len({tensor.name for tensor in op.inputs}) == len(op.inputs)


def test_repeated_operand_of_mul_is_not_copied(tmp_path):
    path = save_onnx_text(tmp_path, "g (float[2,3] x) => (y) { y = Mul(x, x) }")
    assert get_operator_names(path) == ["MUL"]


def test_reshape_to_scalar_has_no_empty_shape_input(tmp_path):
    path = save_onnx_text(tmp_path, "g (float[2,3] x) => (y) { y = ReduceSum<keepdims=0>(x) }")
    (op,) = read_operators(path, "RESHAPE")
    assert len(op.inputs) == 1


@pytest.mark.parametrize(("expanded_name", "expected_rank"), [("w", 5), ("x", 3)])
def test_tile_of_constant_has_cpu_only_rank(tmp_path, expanded_name, expected_rank):
    graph_text = f"""g (float[1,1,4] x, float[n,3,4] z) => (y) <float[1,1,4] w>
        {{ shape = Shape(z) y = Expand({expanded_name}, shape) }}"""
    (op,) = read_operators(save_onnx_text(tmp_path, graph_text), "TILE")
    assert len(op.inputs[0].shape) == expected_rank


def test_static_expand_is_encoded_as_tile(tmp_path):
    graph_text = "g (float[2,1,4] x) => (y) <int64[3] shape = {2,3,4}> { y = Expand(x, shape) }"
    assert get_operator_names(save_onnx_text(tmp_path, graph_text)) == ["TILE"]


def test_scan_output_is_updated_at_int64_offset(tmp_path):
    graph_text = """g (float[2,3] x) => (y) <int64 trip_count = {3}>
        { z, y = Loop(trip_count, , x) <body = b (int64 i, bool c, float[2,3] state)
            => (bool next_c, float[2,3] next_state, float[2,3] element)
            { next_c = Identity(c) next_state = Cos(state) element = Neg(state) }> }"""
    model = read_model(save_onnx_text(tmp_path, graph_text))
    offset_types = [
        graph.tensors[op.inputs[2]].type
        for graph in model.subgraphs
        for op in graph.operators
        if model.operatorCodes[op.opcodeIndex].builtinCode == BuiltinOperator.DYNAMIC_UPDATE_SLICE
    ]
    assert offset_types == [TensorType.INT64]
