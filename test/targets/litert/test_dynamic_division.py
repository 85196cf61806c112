"""int64 division of a dimension, which LiteRT computes in int32."""

import numpy as np
import onnx
import pytest

import opt_tool


@pytest.mark.parametrize("divisor", [1, -2, 5, 2**31, -(2**40)])
def test_dimension_divided_by_runtime_value_matches_reference(divisor):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[2, N] x, int64[2] divisor) => (int64[2] y) {
            s = Shape<start = 1>(x)
            y = Div(s, divisor)
        }""")
    inputs = {"x": np.zeros((2, 7), np.float32), "divisor": np.full(2, divisor)}
    opt_tool.check(opt_tool.compile(opt_tool.load(model)), inputs, format="tflite")
