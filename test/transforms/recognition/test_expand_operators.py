"""expand-operators: ops that have no layer are decomposed, with the same results."""

import pytest

from support.rewrites import assert_equivalent_after_passes
from support.round_trips import build_model

# fmt: off
# Each case is an equation, and the shape of each operand.
EINSUM_CASES = [
    ("bhqd,bhkd->bhqk", "N,2,T,3", "N,2,S,3"),
    ("bqhd,bkhd->bhqk", "N,T,2,3", "N,S,2,3"),
    ("bchw,bkc->bkhw", "N,3,H,W", "N,K,3"),
    ("abc,cde->abde", "N,T,3", "3,2,5"),
    ("...ij,...jk", "N,1,2,3", "N,5,3,4"),
    ("ba", "2,3"),
    ("aB->Ba", "2,3"),
    ("i...j->j...", "2,3,4,5"),
    ("i,i", "N", "N"),
    ("i,j->ji", "N", "3"),
    ("ij,j->i", "N,3", "3"),
    ("ij, ij -> ij", "N,3", "N,3"),
    ("ij,kl,jk->li", "2,3", "4,5", "3,4"),
    ("abx,ybc->", "2,3,4", "5,3,2"),
    (",i->i", "", "3"),
    ("bhw,bhw->b", "N,H,W", "N,H,W"),
]

EXPANSION_MODEL_TEXTS = [
    """g (float[N,4,S,6] q, float[N,2,T,6] k, float[N,2,T,3] v) => (y)
        { y = Attention(q, k, v) }""",
    """g (float[N,4,S,6] q, float[N,2,T,6] k, float[N,2,T,3] v) => (y)
        { y = Attention<is_causal=1,scale=0.3,softcap=2.0>(q, k, v) }""",
    """g (float[N,4,S,6] q, float[N,2,T,6] k, float[N,2,T,3] v, float[S,T] m) => (y)
        { y = Attention<softcap=2.0>(q, k, v, m) }""",
    """g (float[N,4,S,6] q, float[N,2,T,6] k, float[N,2,T,3] v, bool[N,1,S,T] m) => (y)
        { y = Attention(q, k, v, m) }""",
    """g (float[N,4,S,6] q, float[N,2,T,6] k, float[N,2,T,3] v, bool[N,1,S,T] m) => (y)
        { y = Attention<is_causal=1>(q, k, v, m) }""",
    """g (float[2,3,8] q, float[2,5,4] k, float[2,5,6] v) => (y)
        { y = Attention<q_num_heads=4,kv_num_heads=2,is_causal=1>(q, k, v) }""",
    """g (float[N,4,S,6] q, float[N,2,S,6] k, float[N,2,S,3] v,
           float[N,2,P,6] a, float[N,2,P,3] b) => (y)
        { o, c, d = Attention<is_causal=1>(q, k, v, "", a, b)  e = Concat<axis=3>(c, d)
          f = ReduceSum(e)  y = Add(o, f) }""",
    """g (float[N,2,S,6] x, float[N,S,3] c, float[N,S,3] s) => (y)
        { y = RotaryEmbedding(x, c, s) }""",
    """g (float[N,2,S,6] x, float[N,S,2] c, float[N,S,2] s) => (y)
        { y = RotaryEmbedding<interleaved=1,rotary_embedding_dim=4>(x, c, s) }""",
    """g (float[N,S,12] x, int64[N,S] p) => (y) <float[9,3] cos_cache, float[9,3] sin_cache>
        { y = RotaryEmbedding<num_heads=2>(x, cos_cache, sin_cache, p) }""",
    """g (float[N,3,H,W] x, float[3] g) => (y) <float[3] bias, float[3] variance>
        { y = BatchNormalization(x, g, bias, g, variance) }""",
    """g (float[N,3,H,W] x) => (y)
        { y = MeanVarianceNormalization(x) }""",
    """g (float[N,3,H,W] x) => (y)
        { y = GlobalLpPool<p=1>(x) }""",
    """g (float[N,3,H,W] x) => (y)
        { y = GlobalLpPool<p=2>(x) }""",
    """g (float[N,3,H,W] x) => (y)
        { y = GlobalLpPool<p=3>(x) }""",
]
# fmt: on


@pytest.mark.parametrize(
    ("equation", "operand_shapes"), [(case[0], case[1:]) for case in EINSUM_CASES]
)
def test_einsum_is_decomposed(equation, operand_shapes):
    input_names = "abc"[: len(operand_shapes)]
    input_types = [f"float[{shape}]" if shape else "float" for shape in operand_shapes]
    input_declarations = ", ".join(
        f"{input_type} {name}" for input_type, name in zip(input_types, input_names)
    )
    model = build_model(
        f"""g ({input_declarations}) => (y)
        {{ y = Einsum<equation="{equation}">({", ".join(input_names)}) }}"""
    )
    assert "Einsum" not in assert_equivalent_after_passes("expand-operators", model)


@pytest.mark.parametrize("model_text", EXPANSION_MODEL_TEXTS)
def test_operator_is_decomposed(model_text):
    model = build_model(model_text, opset=21 if "LpPool" in model_text else 23)
    assert model.graph.node[0].op_type not in assert_equivalent_after_passes(
        "expand-operators", model
    )
