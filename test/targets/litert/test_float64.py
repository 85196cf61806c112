"""float64 arithmetic runs in float32 only where the result differs by no more than rounding."""

import numpy as np
import pytest

from opt_tool import UnsupportedError
from support.litert_runs import run_tflite
from support.round_trips import build_model, run_model

INPUTS_BY_TYPE = {
    "float": np.linspace(1e6, 1e6 + 16, 256, dtype=np.float32),
    "uint8": np.arange(256, dtype=np.uint8),
    "int64": 2**40 + np.arange(256),
}


def build_float64_model(input_type, float64_nodes, output_nodes="y = Cast<to=1>(r)"):
    return build_model(f"""g ({input_type}[256] x) => (y)
        <double max_uint8 = {{255}}, double mean = {{0.485}}, double stddev = {{0.229}},
         double offset = {{1000000.3}}, double above_float32_max = {{1e300}}>
        {{ d = Cast<to=11>(x)  {float64_nodes}  {output_nodes} }}""")


@pytest.mark.parametrize(
    ("input_type", "float64_nodes"),
    [
        ("uint8", "a = Div(d, max_uint8)  b = Sub(a, mean)  r = Div(b, stddev)"),
        ("float", "a = Sub(d, offset)  r = Div(a, stddev)"),
        ("float", "a = Sub(offset, d)  r = Abs(a)"),
        ("float", "a = Sqrt(d)  r = Mul(a, d)"),
        ("float", "a = Mul(d, mean)  b = Sub(a, max_uint8)  r = Relu(b)"),
        ("uint8", "a = Div(d, max_uint8)  b = Sub(a, mean)  r = Abs(b)"),
        ("int64", "r = Mul(d, mean)"),
    ],
)
def test_rounded_result_is_computed_in_float32(input_type, float64_nodes):
    model, feeds = build_float64_model(input_type, float64_nodes), {"x": INPUTS_BY_TYPE[input_type]}
    np.testing.assert_allclose(run_tflite(model, feeds), run_model(model, feeds), 1e-6, 1e-6)


def test_predicate_on_widened_value_is_exact():
    model = build_float64_model("float", "", "y = IsInf(d)")
    x = np.resize(np.array([np.inf, 3e38, np.nan, -np.inf], np.float32), 256)
    np.testing.assert_array_equal(run_tflite(model, {"x": x})[0], np.isinf(x))


@pytest.mark.parametrize(
    "model_arguments",
    [
        ("int64", "r = Sub(d, offset)"),
        ("float", "a = Sqrt(d)  r = Sub(a, offset)"),
        ("float", "a = Mul(d, d)  r = Sqrt(a)"),
        ("float", "a = Add(d, above_float32_max)  r = Sqrt(a)"),
        ("float", "r = ReduceSum(d)"),
        ("uint8", "a = Add(d, offset)  b = Div(a, max_uint8)  c = Neg(b)  r = Add(b, c)"),
        ("float", "r = Mul(d, mean)", "y = Cast<to=7>(r)"),
        ("float", "r = Mul(d, mean)", "f = Cast<to=1>(r)  y = Floor(f)"),
        ("float", "", "y = Mul(d, mean)"),
        ("float", "", "y = Less(d, offset)"),
    ],
)
def test_arithmetic_that_depends_on_float64_is_rejected(model_arguments):
    with pytest.raises(UnsupportedError, match="float64"):
        run_tflite(build_float64_model(*model_arguments), {})
