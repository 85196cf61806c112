"""Exporter idioms between two convolutions need no transpose, with static or dynamic shapes."""

import pytest

import opt_tool
from support.round_trips import build_model

# Each idiom computes `r` from the convolution result `c`.
IDIOM_NODES_BY_NAME = {
    "unused indices": "r, i = MaxPool<kernel_shape=[2,2]>(c)",
    "sizes multiplied by floats": """
        s = Shape(c)
        f = Cast<to=1>(s)
        k = Cast<to=1>(factors)
        m = Mul(f, k)
        i = Cast<to=7>(m)
        r = Resize(c, , , i)""",
    "sizes divided by floats": """
        s = Shape(c)
        f = Cast<to=1>(s)
        k = Cast<to=1>(factors)
        m = Div(f, k)
        n = Floor(m)
        i = Cast<to=7>(n)
        r = Resize(c, , , i)""",
    "sizes from another input": """
        s = Shape<end=2>(c)
        z = Add(sizes, offsets)
        t = Concat<axis=0>(s, z)
        r = Resize(c, , , t)""",
    "split to a sequence": """
        l = SplitToSequence<axis=1>(c, split)
        a = SequenceAt(l, one)
        b = SequenceAt(l, zero)
        j = SequenceConstruct(a)
        k = SequenceInsert(j, b)
        r = ConcatFromSequence<axis=1>(k)""",
    "unbind and stack": """
        l = SplitToSequence<axis=1, keepdims=0>(c)
        a = SequenceAt(l, two)
        b = Neg(a)
        j = SequenceConstruct(a, b, b, a)
        r = ConcatFromSequence<axis=1, new_axis=1>(j)""",
}


def compile_idiom(input_dims, idiom_nodes):
    model = build_model(f"""
        g (float[{input_dims}] x, int64[2] sizes) => (y)
        <float[4,4,1,2] w1, float[4,4,1,1] w2, int64[4] factors = {{1,1,2,2}},
         int64[2] offsets = {{3,5}}, int64[2] split = {{1,3}},
         int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}>
        {{
            c = Conv(x, w1)
            {idiom_nodes}
            y = Conv(r, w2)
        }}""")
    return opt_tool.compile(opt_tool.load(model))


@pytest.mark.parametrize("input_dims", ["1,4,6,8", "N,4,H,W"])
@pytest.mark.parametrize("idiom_name", IDIOM_NODES_BY_NAME)
def test_idiom_compiles_without_transposes(idiom_name, input_dims):
    model = compile_idiom(input_dims, IDIOM_NODES_BY_NAME[idiom_name])
    opt_tool.check(model)
    report = opt_tool.report(model)
    assert report["transposes"] == []
    assert all(layer.startswith("barracuda.") for layer in report["layers"]["after"])


def test_sequence_with_dynamic_index_becomes_gather():
    idiom_nodes = (
        "i = ReduceMax<keepdims=0>(sizes) l = SequenceConstruct(c, c) r = SequenceAt(l, i)"
    )
    assert (
        "barracuda.gather"
        in opt_tool.report(compile_idiom("1,4,6,8", idiom_nodes))["layers"]["after"]
    )
