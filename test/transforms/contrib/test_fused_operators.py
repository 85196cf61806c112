"""expand-contrib: each fused operator and variant matches ONNX Runtime's CPU kernel."""

import numpy as np
import onnx
import pytest

import opt_tool
from support.round_trips import parse_model, run_model


def make_floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def make_int32_array(*values):
    return np.array(values, np.int32)


# fmt: off
ARRAY_BY_NAME = {
    "x": make_floats(2, 3, 16), "skip": make_floats(2, 3, 16)[::-1].copy(),
    "shared_skip": make_floats(3, 16), "gamma": make_floats(16), "beta": make_floats(17)[1:],
    "bias": make_floats(18)[2:], "matrix": make_floats(3, 16), "weights": make_floats(16, 48) / 4,
    "qkv_bias": make_floats(48), "image": make_floats(2, 4, 5, 5),
    "kernel": make_floats(16, 4, 3, 3), "residual": make_floats(2, 16, 3, 3),
    "batch_axis_1": make_floats(16, 2, 3), "heads": make_floats(2, 2, 3, 8),
    "ids": make_int32_array([1, 5, 2], [0, 3, 3]),
    "segments": make_int32_array([0, 1, 1], [2, 0, 0]),
    "shared_ids": make_int32_array([2, 0, 1]), "table": make_floats(6, 16),
    "mask": make_int32_array([1, 1, 0], [0, 1, 2]),
    "zero_mask": make_int32_array([0, 0, 0], [1, 0, 1]),
    "mask_3d": np.int32(make_floats(2, 3, 3) > -0.5), "ends": make_int32_array(2, 3),
    "ends_starts": make_int32_array(2, 3, 0, 1), "past_mask": np.int32(make_floats(2, 7) > -0.5),
    "score_bias": make_floats(1, 2, 3, 3), "packed_past": make_floats(2, 2, 2, 4, 8),
    "past_key": make_floats(2, 2, 4, 8), "past_value": make_floats(2, 2, 5, 8)[:, :, 1:].copy(),
    "memory": make_floats(2, 5, 16), "narrow_memory": make_floats(2, 5, 8),
    "cos": make_floats(12, 4), "sin": make_floats(13, 4)[1:], "narrow_cos": make_floats(12, 2),
    "positions": np.array([[4, 1, 2], [0, 7, 3]]), "offset": np.array([3]),
}
INITIALIZER_NAMES = {"gamma", "beta", "bias", "weights", "qkv_bias", "kernel", "table", "cos",
                     "sin", "narrow_cos", "sink"}

CONTRIB_NODES = [
    "y = Gelu(x)", "y = BiasGelu(x, bias)", "y = FastGelu(x)", "y = FastGelu(x, bias)",
    "y = QuickGelu(x)", "y = QuickGelu<alpha=1.0>(x)",
    "y = FusedConv<strides=[2,1], pads=[1,0,1,2]>(image, kernel)",
    'y = FusedConv<activation="Relu">(image, kernel, bias, residual)',
    'y = FusedConv<activation="Clip", activation_params=[-1.0,2.0]>(image, kernel, bias)',
    'y = FusedConv<activation="LeakyRelu", activation_params=[0.3]>(image, kernel)',
    'y = FusedConv<activation="HardSigmoid", activation_params=[0.3,0.4]>(image, kernel)',
    'y = FusedGemm<activation="Tanh", alpha=0.5, beta=2.0>(matrix, weights, qkv_bias)',
    'y = FusedGemm<activation="Selu", activation_alpha=1.5, activation_gamma=0.5, transB=1>'
    "(matrix, table)",
    "y = FusedMatMul<alpha=0.5, transB=1>(x, skip)", "y = TransposeMatMul<transA=1>(x, skip)",
    "y = FusedMatMul<transA=1>(gamma, weights)", "y = FusedMatMul<transBatchB=1>(x, batch_axis_1)",
    "y = FusedMatMul<transBatchA=1, transA=1, transB=1>(batch_axis_1, x)",
    "y = SimplifiedLayerNormalization<epsilon=0.1>(x, gamma)",
    "y = SkipLayerNormalization(x, shared_skip, gamma)",
    'y, "", "", z = SkipLayerNormalization<epsilon=0.1>(x, skip, gamma, beta, bias)',
    'y, "", "", z = SkipSimplifiedLayerNormalization(x, skip, gamma, bias)',
    "y, z, w = EmbedLayerNormalization(ids, segments, table, table, table, gamma, beta, mask)",
    'y, z = EmbedLayerNormalization(ids, "", table, table, "", gamma, beta, "", shared_ids)',
    'y, z = EmbedLayerNormalization<mask_index_type=0>'
    '(ids, "", table, table, "", gamma, beta, mask)',
    "y = RotaryEmbedding(x, positions, cos, sin)",
    "y = RotaryEmbedding<interleaved=1, scale=2.0>(heads, offset, cos, sin)",
    "y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, offset, narrow_cos, narrow_cos)",
    "y = Attention<num_heads=2>(x, weights, qkv_bias)",
    "y = Attention<num_heads=2, qkv_hidden_sizes=[12,12,24], scale=0.2>"
    "(x, weights, qkv_bias, ends)",
    "y = Attention<num_heads=2>(x, weights, qkv_bias, ends_starts)",
    "y = Attention<num_heads=2, mask_filter_value=-3e38>(x, weights, qkv_bias, zero_mask)",
    'y = Attention<num_heads=2>(x, weights, qkv_bias, mask_3d, "", score_bias)',
    "y = Attention<num_heads=2, unidirectional=1, mask_filter_value=-2.0>"
    "(x, weights, qkv_bias, mask)",
    "y = Attention<num_heads=2, unidirectional=1, mask_filter_value=-2.0>"
    "(x, weights, qkv_bias, mask_3d)",
    "y = Attention<num_heads=2, unidirectional=1, mask_filter_value=-2.0>(x, weights, qkv_bias)",
    "y, z = Attention<num_heads=2, unidirectional=1>(x, weights, qkv_bias, past_mask, packed_past)",
    "y = MultiHeadAttention<num_heads=2>(x, memory, narrow_memory)",
    "y = MultiHeadAttention<num_heads=2, unidirectional=1>(x, memory, memory)",
    "y = MultiHeadAttention<num_heads=2, scale=0.5>(x, skip, x, qkv_bias, mask, score_bias)",
    'y = MultiHeadAttention<num_heads=2>(x, memory, memory, "", ends)',
    "y = MultiHeadAttention<num_heads=2>(x, past_key, past_value, qkv_bias)",
    "y, z, w = MultiHeadAttention<num_heads=2, unidirectional=1>"
    '(x, skip, x, qkv_bias, past_mask, "", past_key, past_value)',
]
# fmt: on


def build_node_model(node, array_by_name, *, is_symbolic=False):
    """Return a model of `node` and its feeds. `is_symbolic` makes non-feature axes dynamic."""
    outputs_text, op_text = node.split(" = ")
    domain = "" if op_text.startswith("Simplified") else "com.microsoft."
    output_names = ", ".join(name for name in outputs_text.split(", ") if name != '""')
    model = parse_model(
        f"g () => ({output_names}) {{ {outputs_text} = {domain}{op_text} }}", **{"com.microsoft": 1}
    )
    feeds = {}
    for name in filter(None, dict.fromkeys(model.graph.node[0].input)):
        array = array_by_name[name]
        if name in INITIALIZER_NAMES:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        is_float = array.dtype.kind == "f"
        static_axes = {3: (2,), 4: (1, 3), 5: (0, 2, 4)}.get(array.ndim, (1,)) if is_float else ()
        shape = [
            None if is_symbolic and axis not in static_axes else size
            for axis, size in enumerate(array.shape)
        ]
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
        feeds[name] = array
    return model, feeds


def assert_expansion_matches_kernel(model, feeds, tolerance=2e-5):
    expanded_model = opt_tool.to_onnx(
        opt_tool.compile(opt_tool.load(model), "expand-contrib,simplify")
    )
    assert not any(
        node.domain or "Simplified" in node.op_type for node in expanded_model.graph.node
    )
    for actual, expected in zip(
        run_model(expanded_model, feeds), run_model(model, feeds), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("node", CONTRIB_NODES)
def test_expansion_matches_kernel(node, is_symbolic):
    assert_expansion_matches_kernel(*build_node_model(node, ARRAY_BY_NAME, is_symbolic=is_symbolic))


def make_decoder_arrays(query_count, cache_length, sequence_lengths):
    batch_size, total_length = len(sequence_lengths), max(*sequence_lengths, query_count)
    packed_qkv = make_floats(batch_size, query_count, 128)
    caches = make_floats(2, batch_size, 2, cache_length, 16)
    return {
        "packed": packed_qkv,
        **dict(zip("qkv", map(np.ascontiguousarray, np.split(packed_qkv, [64, 96], -1)))),
        **dict(zip(("past_key", "past_value"), caches)),
        **dict(zip(("cos", "sin"), make_floats(2, 16, 8))),
        "last_key_indices": make_int32_array(*sequence_lengths) - 1,
        "total_length": np.array(total_length, np.int32),
        "positions": np.arange(batch_size * query_count, 0, -1).reshape(batch_size, -1),
        "score_bias": make_floats(batch_size, 1, query_count, total_length),
        "sink": make_floats(4),
    }


def format_group_query_attention(attributes, operands):
    head_attributes = "num_heads=4, kv_num_heads=2"
    return f"y, z, w = GroupQueryAttention<{head_attributes}{attributes}>({operands})"


CACHE_OPERANDS = "past_key, past_value, last_key_indices, total_length"


@pytest.mark.parametrize(
    ("query_count", "cache_length", "sequence_lengths", "is_symbolic"),
    [
        (4, 0, (4, 4), True),
        (4, 6, (4, 2), False),
        (1, 5, (6, 3), True),
        (1, 8, (6, 3), False),
        (3, 4, (7,), False),
    ],
)
@pytest.mark.parametrize(
    ("attributes", "operands"),
    [
        ("", f"q, k, v, {CACHE_OPERANDS}"),
        (", local_window_size=2, scale=0.1", f'packed, "", "", {CACHE_OPERANDS}'),
        (", do_rotary=1, smooth_softmax=1", f"q, k, v, {CACHE_OPERANDS}, cos, sin"),
        (", do_rotary=1, rotary_interleaved=1", f"q, k, v, {CACHE_OPERANDS}, cos, sin, positions"),
        (", softcap=1.5", f'q, k, v, {CACHE_OPERANDS}, "", "", "", score_bias, sink'),
        (", causal=0", f"q, k, v, {CACHE_OPERANDS}"),
    ],
)
def test_group_query_attention_matches_kernel(
    attributes, operands, query_count, cache_length, sequence_lengths, is_symbolic
):
    node = format_group_query_attention(attributes, operands)
    array_by_name = make_decoder_arrays(query_count, cache_length, sequence_lengths)
    assert_expansion_matches_kernel(*build_node_model(node, array_by_name, is_symbolic=is_symbolic))


def test_group_query_attention_without_past_matches_kernel():
    node = format_group_query_attention("", 'q, k, v, "", "", last_key_indices, total_length')
    assert_expansion_matches_kernel(*build_node_model(node, make_decoder_arrays(4, 0, (4, 3))))


def test_float16_mask_value_does_not_overflow():
    node = "y = Attention<num_heads=2, mask_filter_value=-3e38>(x, weights, qkv_bias, zero_mask)"
    array_by_name = {
        name: np.float16(array) if array.dtype.kind == "f" else array
        for name, array in ARRAY_BY_NAME.items()
    }
    assert_expansion_matches_kernel(*build_node_model(node, array_by_name), tolerance=2e-2)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("y = Gelu<mode=1>(x)", "attribute 'mode' is not supported"),
        ("y = Gelu(x, skip)", "input 1 is not supported"),
        ("y = QuickGelu<alpha=1>(x)", "attribute 'alpha' must have type float"),
        ("y = Attention<num_heads=2, do_rotary=1>(x, weights)", "do_rotary=1"),
        ("y = Attention<num_heads=5>(x, weights)", "hidden size divisible by 5 heads"),
        ("y, z = SkipLayerNormalization(x, skip, gamma)", "output 'mean' is not supported"),
        ('y = FusedConv<activation="Elu">(image, kernel)', "activation=Elu"),
    ],
)
def test_unsupported_variant_is_not_expanded_and_reports_reason(node, reason):
    compiled_model = opt_tool.compile(opt_tool.load(build_node_model(node, ARRAY_BY_NAME)[0]))
    assert any(reason in str(diagnostic) for diagnostic in compiled_model.diagnostics)
    assert "com.microsoft" in [node.domain for node in opt_tool.to_onnx(compiled_model).graph.node]


def test_conversion_without_passes_keeps_the_operator():
    node = "y = Attention<num_heads=2, scale=0.5>(x, weights, qkv_bias)"
    model, feeds = build_node_model(node, ARRAY_BY_NAME)
    exported_model = opt_tool.to_onnx(opt_tool.parse(opt_tool.to_text(opt_tool.load(model))))
    assert [node.op_type for node in exported_model.graph.node] == [model.graph.node[0].op_type]
    np.testing.assert_array_equal(run_model(exported_model, feeds), run_model(model, feeds))


@pytest.mark.parametrize(("query_count", "sequence_lengths"), [(1, (6, 3)), (3, (8,))])
def test_decoder_step_runs_on_litert(query_count, sequence_lengths):
    node = format_group_query_attention(", do_rotary=1", f"q, k, v, {CACHE_OPERANDS}, cos, sin")
    model, feeds = build_node_model(node, make_decoder_arrays(query_count, 5, sequence_lengths))
    total_length = onnx.numpy_helper.from_array(feeds.pop("total_length"), "total_length")
    model.graph.initializer.append(total_length)
    model.graph.input.remove(
        next(port for port in model.graph.input if port.name == "total_length")
    )
    assert opt_tool.check(opt_tool.load(model), feeds, format="tflite") == []
