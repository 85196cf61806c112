"""Tuning folds the scale and bias of a norm into its users, without enlarging the file."""

import numpy as np
import pytest

import opt_tool
from support.round_trips import build_model

# fmt: off
GRAPH_TEXT_BY_CASE = {
    "two_dense_users":
        """g (float[2,5,16] x) => (y) <float[16] scale, float[16] shift,
        float[16,8] w, float[8] bias, float[16,8] w2, float[8] bias2> {
        n = LayerNormalization(x, scale, shift)
        p = MatMul(n, w) a = Add(p, bias) q = MatMul(n, w2) b = Add(q, bias2) y = Mul(a, b) }""",
    "strided_conv":
        """g (float[1,6,8,16] x) => (y)
        <float[16] scale, float[16] shift, float[4,16,2,2] w, float[4] bias> {
        n = LayerNormalization(x, scale, shift)
        t = Transpose<perm=[0,3,1,2]>(n) y = Conv<strides=[2,2]>(t, w, bias) }""",
    **{
        f"dilated_tiles_{case_name}":
        f"""g (float[{input_shape}] x) => (y) <float[8,1,7,7] w, float[8] bias,
        float[8] scale, float[8] shift, float[8,12] w2, float[12] bias2> {{
        c = Conv<group=8, {attributes}>(x, w, bias) t = Transpose<perm=[0,2,3,1]>(c)
        n = LayerNormalization(t, scale, shift) p = MatMul(n, w2) y = Add(p, bias2) }}"""
        for case_name, input_shape, attributes in [
            ("centered", "2,8,9,11", "pads=[3,3,3,3]"),
            ("strided", "1,8,12,9", "pads=[2,3,4,2], strides=[2,3]"),
            ("dynamic", "N,8,H,W", "pads=[3,3,3,3]"),
        ]
    },
}
# fmt: on


@pytest.mark.parametrize("case_name", GRAPH_TEXT_BY_CASE)
def test_folded_norm_matches_reference(case_name):
    proto = build_model(GRAPH_TEXT_BY_CASE[case_name], signed=("w", "w2", "scale", "shift"))
    shape = [dim.dim_value or 5 for dim in proto.graph.input[0].type.tensor_type.shape.dim]
    feeds = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    compiled_model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,litert-tune")
    ir_text = opt_tool.to_text(compiled_model)
    (norm_line,) = (line for line in ir_text.splitlines() if "barracuda.layer_norm" in line)
    assert norm_line.count(", %") == 1
    assert ("dilations=[3, 3]" in ir_text) == case_name.startswith("dilated_tiles")
    opt_tool.check(compiled_model, feeds, format="tflite")
