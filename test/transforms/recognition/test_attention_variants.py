"""expand-operators: the optional inputs, outputs and sliding windows of ONNX's Attention."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import opt_tool
from support.rewrites import assert_equivalent_after_passes, make_signed_inputs
from support.round_trips import build_model, run_model


@pytest.mark.parametrize("output_mode", range(4))
@pytest.mark.parametrize(("mask_type", "is_causal"), [("float", 0), ("float", 1), ("bool", 1)])
def test_score_output_matches_reference(output_mode, mask_type, is_causal):
    model = build_model(f"""
        g (float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,8] v, {mask_type}[3,5] m) => (y, z) {{
            y, a, b, z = Attention<
                qk_matmul_output_mode={output_mode}, softcap=2.0, is_causal={is_causal}
            >(q, k, v, m)
        }}""")
    assert "Attention" not in assert_equivalent_after_passes("expand-operators", model)


@pytest.mark.parametrize("sequence_lengths", [(6, 4), ("s", "t")])
@pytest.mark.parametrize(
    "node",
    [
        "Attention(q, k, v, m)",
        "Attention<softmax_precision=11>(q, k, v)",
        "Attention<left_window_size=1, is_causal=1>(q, k, v)",
        "Attention<left_window_size=0, right_window_size=2>(q, k, v)",
        "Attention<right_window_size=1>(q, k, v, , k, v)",
        "Attention(q, k, v, , , , n)",
        "Attention<is_causal=1, left_window_size=2>(q, k, v, m, , , n)",
    ],
)
def test_masks_match_the_reference_evaluator(node, sequence_lengths):
    """ONNX Runtime does not implement every `node`, so the reference is ONNX's evaluator."""
    query_length, key_length = sequence_lengths
    input_declarations = f"""float[2,2,{query_length},8] q, float[2,2,{key_length},8] k,
        float[2,2,{key_length},8] v, int32[{query_length},{key_length}] m"""
    model = build_model(f"g ({input_declarations}, int64[2] n) => (y) {{ y = {node} }}", opset=25)
    feeds = make_signed_inputs(model) | {"n": np.array([4, 2])}
    expanded_model = opt_tool.to_onnx(opt_tool.compile(opt_tool.load(model), "expand-operators"))
    assert all(node.op_type != "Attention" for node in expanded_model.graph.node)
    expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run_model(expanded_model, feeds), expected, atol=1e-4)
