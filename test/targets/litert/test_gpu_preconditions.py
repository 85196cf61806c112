"""The GPU profile preserves results at the boundaries of its rewrites' preconditions."""

import numpy as np
import pytest

import opt_tool
from support.round_trips import build_model

MAX_INT32 = 2**31 - 1


def assert_gpu_profile_matches_reference(graph_text, **feeds):
    model = opt_tool.compile(opt_tool.load(build_model(graph_text)), profile="gpu")
    opt_tool.check(model, feeds, format="tflite")


@pytest.mark.parametrize(
    ("constant_text", "nodes_text", "mask_values"),
    [
        ("float c = {-1e9}", "padding = Mul(mask, c)", [1, 0, 0]),
        ("float c = {-65504}", "padding = Mul(mask, c)", [1, 0, 0]),
        ("float c = {-50000}", "bounded = Sign(mask) padding = Mul(bounded, c)", [1, 0, 0]),
        ("float c = {0.5}", "padding = Mul(mask, c)", [-1e9, 0, 0]),
        ("float[3] c = {-65504, 0, 0}", "padding = Identity(c)", [0, 0, 0]),
    ],
)
def test_softmax_with_second_mask_matches_reference(constant_text, nodes_text, mask_values):
    graph_text = f"""g (float[3,3] x, float[3] mask) => (y)
        <{constant_text}, float lowest = {{-3.4e38}}, bool[3,3] causal = {{1,0,0, 1,1,0, 1,1,1}}>
        {{ scores = Sin(x) masked = Where(causal, scores, lowest) {nodes_text}
           logits = Add(masked, padding) y = Softmax(logits) }}"""
    assert_gpu_profile_matches_reference(
        graph_text, x=np.eye(3, dtype=np.float32), mask=np.float32(mask_values)
    )


def test_softmax_with_two_masks_in_one_constant_matches_reference():
    graph_text = """g (float[2] x) => (y) <float[2] mask = {-65504, -1e9}>
        { scores = Sin(x) logits = Add(scores, mask) y = Softmax(logits) }"""
    assert_gpu_profile_matches_reference(graph_text, x=np.float32([1, 2]))


def test_softmax_mask_broadcasts_along_dynamic_axis():
    graph_text = """g (float[n,3] x, bool[m,3] is_masked) => (y)
        <float lowest = {-1e9}, float zero = {0}>
        { mask = Where(is_masked, lowest, zero) masked = Add(x, mask)
          logits = Concat<axis=0>(masked, x) y = Softmax(logits) }"""
    assert_gpu_profile_matches_reference(
        graph_text, x=np.eye(3, dtype=np.float32), is_masked=np.array([[True, False, False]])
    )


def test_negative_index_from_truncating_division_matches_reference():
    graph_text = """g (float[4] table, uint8[3] x) => (y) <int64 one = {1}, int64 two = {2}>
        { x_int64 = Cast<to=7>(x) positive = Add(x_int64, one) quotient = Div(positive, two)
          even = Mul(quotient, two) indices = Sub(even, one) y = Gather(table, indices) }"""
    assert_gpu_profile_matches_reference(
        graph_text, table=np.float32([1, 2, 3, 4]), x=np.uint8([0, 1, 3])
    )


def test_float_rounded_above_int32_range_casts_exactly():
    graph_text = "g (int32[2] x) => (y) { f = Cast<to=1>(x) r = Floor(f) y = Cast<to=7>(r) }"
    assert_gpu_profile_matches_reference(graph_text, x=np.int32([MAX_INT32, 3]))


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin"])
def test_extremum_of_empty_axis_is_int64_limit(op_type):
    graph_text = f"""g (int32[2,n] x) => (y) <int64[1] axes = {{1}}>
        {{ x_int64 = Cast<to=7>(x) y = {op_type}(x_int64, axes) }}"""
    assert_gpu_profile_matches_reference(graph_text, x=np.zeros((2, 0), np.int32))


@pytest.mark.parametrize(
    "nodes_text",
    ["y = ArgMax<axis=2>(x)", "is_positive = Greater(x, zero) y = Cast<to=7>(is_positive)"],
)
def test_int64_result_above_rank_4_compiles(nodes_text):
    graph_text = f"g (float[2,2,3,2,2,2] x) => (y) <float zero = {{0}}> {{ {nodes_text} }}"
    x = np.random.default_rng(0).normal(size=(2, 2, 3, 2, 2, 2)).astype(np.float32)
    assert_gpu_profile_matches_reference(graph_text, x=x)


@pytest.mark.parametrize(("op_type", "sign"), [("ArgMin", 1), ("ArgMax", -1)])
def test_index_of_subnormal_extremum_matches_reference(op_type, sign):
    x = sign * np.float32([[0.9, 1e-42, 0.1], [0.9, -1e-42, 0.1]])
    graph_text = f"g (float[2,3] x) => (y) {{ y = {op_type}<axis=1>(x) }}"
    assert_gpu_profile_matches_reference(graph_text, x=x)
