"""The value-range and rounding-sensitivity queries."""

from math import inf

import pytest

import opt_tool
from opt_tool.dialects import signature
from opt_tool.transforms.analysis import (
    integer_bounds,
    onnx_bounds,
    rounding_sensitivity,
    value_range,
)
from support.round_trips import build_model


def build_function(input_declarations, body, passes):
    initializers = "<float one = {1}, float six = {6}, int64 zero = {0}, float[4,4] w>"
    model = opt_tool.load(
        build_model(f"g ({input_declarations}) => (y) {initializers} {{ {body} }}")
    )
    return signature.get_main_function(
        (opt_tool.compile(model, passes) if passes else model).module
    )


def build_output_value(input_declarations, body, passes="layout-nhwc"):
    return signature.get_outputs(build_function(input_declarations, body, passes))[0].value


@pytest.mark.parametrize(
    ("body", "expected_bounds"),
    [
        ("y = Neg(x)", (-inf, inf)),
        ("s = Mul(x, x) y = Add(s, one)", (1, inf)),
        ("a = Abs(x) y = Min(a, six)", (0, 6)),
        ("m = ReduceMax(x) y = Sub(x, m)", (-inf, 0)),
        ("y = Exp(x)", (0, inf)),
    ],
)
def test_compute_bounds_propagates_intervals(body, expected_bounds):
    assert (
        value_range.compute_bounds(build_output_value("float[2,4] x", body))[:2] == expected_bounds
    )


def test_only_range_analysis_reads_weights():
    value = build_output_value("float[2,4] x", "s = Sigmoid(x) y = MatMul(s, w)")
    assert value_range.compute_bounds(value).low == -inf
    assert value_range.RangeAnalysis().get_range(value).low == 0


@pytest.mark.parametrize(
    ("body", "is_non_negative", "fits_int32"),
    [
        ("y = Transpose(x)", False, False),
        ("m = Max(x, zero) y = Transpose(m)", True, False),
        ("y = ArgMax(x)", True, True),
        ("c = Cast<to=7>(i) y = Div(c, x)", False, True),
        ("c = Cast<to=7>(i) y = Mul(c, c)", False, False),
    ],
)
def test_integer_queries_match_producers(body, is_non_negative, fits_int32):
    value = build_output_value("int64[2,4] x, int32[2,4] i", body)
    assert integer_bounds.is_non_negative(value) == is_non_negative
    assert integer_bounds.fits_int32(value) == fits_int32


@pytest.mark.parametrize(
    ("node", "expected_lower_bound"),
    [("Relu(x)", 0), ("Clip(x, one, six)", 1), ("Clip(x, six, one)", 1), ("Tanh(x)", -inf)],
)
def test_onnx_lower_bound_follows_activation(node, expected_lower_bound):
    value = build_output_value("float[2,4] x", f"y = {node}", passes=None)
    assert onnx_bounds.get_onnx_lower_bound(value) == expected_lower_bound


@pytest.mark.parametrize("passes", [None, "layout-nhwc"])
@pytest.mark.parametrize(
    ("consumer_nodes", "is_rounding_sensitive"),
    [
        ("b = Add(a, x) y = Floor(b)", True),
        ("y = Cast<to=6>(a)", True),
        ("b = Tanh(a) y = Floor(b)", False),
        ("y = Add(a, x)", False),
    ],
)
def test_rounding_sensitivity_is_equal_in_both_dialects(
    passes, consumer_nodes, is_rounding_sensitive
):
    function = build_function("float[2,4] x", f"a = Sin(x) {consumer_nodes}", passes)
    (sin_op,) = [op for op in function.walk() if op.name in ("onnx.Sin", "barracuda.sin")]
    assert (
        rounding_sensitivity.has_discontinuous_dependent(sin_op.result, {}) == is_rounding_sensitive
    )
