"""select-rows-early: a row selection is hoisted above row-wise ops."""

import pytest

from support.rewrites import assert_equivalent_after_passes, format_op_types
from support.round_trips import build_model

UNCHANGED = None

# fmt: off
# Each case is a model text, and the op types that remain after select-rows-early.
SELECTION_CASES = [
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights>
        { i = Constant<value_int=-1>()  a = MatMul(x, weights)  b = Tanh(a)  c = Add(x, b)
          y = Gather<axis=1>(c, i) }""", "Gather Gather MatMul Tanh Add Reshape"),
    ("""g (float[N,6,4] x) => (y)
        <float[4] scale, int64[1] starts = {1}, int64[1] ends = {3}, int64[1] axes = {1}>
        { a = LayerNormalization(x, scale)  y = Slice(a, starts, ends, axes) }""",
     "Slice LayerNormalization"),
    ("""g (float[N,6,4] x) => (y)
        <float[6,4] scale, int64[1] starts = {1}, int64[1] ends = {3}, int64[1] axes = {1}>
        { a = LayerNormalization<axis=1>(x, scale)  y = Slice(a, starts, ends, axes) }""",
     UNCHANGED),
    ("""g (float[N,6,4] x) => (y)
        <float[4,4] weights, float[6,4] shift, int64[1] starts = {1}, int64[1] ends = {3},
         int64[1] axes = {1}>
        { a = MatMul(x, weights)  b = Add(a, shift)  y = Slice(b, starts, ends, axes) }""",
     UNCHANGED),
    ("""g (float[N,6,4] x) => (y)
        <float[4,4] weights, int64[1] starts = {1}, int64[1] ends = {3}, int64[1] axes = {2}>
        { a = MatMul(x, weights)  y = Slice(a, starts, ends, axes) }""", UNCHANGED),
]
# fmt: on


@pytest.mark.parametrize(("model_text", "expected_op_types"), SELECTION_CASES)
def test_hoisting_preserves_results_and_leaves_expected_ops(model_text, expected_op_types):
    model = build_model(model_text)
    assert assert_equivalent_after_passes("select-rows-early", model) == (
        expected_op_types or format_op_types(model)
    )
