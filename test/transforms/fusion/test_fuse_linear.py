"""fuse-linear: scales, shifts and linear ops merge only where the results are preserved."""

import numpy as np
import pytest

from support.float16_models import convert_to_float16
from support.rewrites import assert_equivalent_after_passes, format_op_types
from support.round_trips import build_model

UNCHANGED = None

# fmt: off
# Each case is a model text, and the op types that remain after fuse-linear.
FUSION_CASES = [
    ("""g (float[N,4,H,W] x) => (y)
        <float[4,4,3,3] weights, float[4] scale, float[4] bias, float[4] mean,
         float[4] variance, float shift = {2}, float[4,1,1] divisor>
        { a = Conv(x, weights)  b = BatchNormalization(a, scale, bias, mean, variance)
          c = Sub(shift, b)  d = Neg(c)  y = Div(d, divisor) }""", "Conv"),
    ("""g (float[N,4,H,W] x) => (y)
        <float[4,2,3,3] weights, float[4] bias, float[4] scale, float[4] bias2, float[4] mean,
         float[4] variance>
        { a = ConvTranspose<group=2,strides=[2,2]>(x, weights, bias)
          y = BatchNormalization(a, scale, bias2, mean, variance) }""", "ConvTranspose"),
    ("""g (float[N,4,H,W] x) => (y) <float[4,1,1] scale, float[4,3,2,2] weights>
        { a = Mul(x, scale)  y = ConvTranspose<group=2>(a, weights) }""", "ConvTranspose"),
    ("""g (float[N,4,H,W] x) => (y) <float[4,1,1] shift, float[4,3,2,2] weights>
        { a = Add(x, shift)  y = ConvTranspose(a, weights) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <float[4] scale, float[4] bias, float[4] mean, float[4] variance,
         float[6,2,3,3] weights>
        { a = BatchNormalization(x, scale, bias, mean, variance)
          y = Conv<group=2>(a, weights) }""", "Conv"),
    ("""g (float[N,4,H,W] x) => (y) <float shift = {1}, float[4,4,3,3] weights>
        { a = Add(x, shift)  y = Conv<auto_pad="SAME_UPPER",strides=[2,2]>(a, weights) }""",
     UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <float[4] scale, float[4] bias, float[4] mean, float[4] variance,
         float[4,4,3,3] weights>
        { a = BatchNormalization(x, scale, bias, mean, variance)
          y = Conv<pads=[1,1,1,1]>(a, weights) }""", "Add Conv"),
    ("""g (float[N,4,H,W] x) => (y)
        <float scale = {0}, float shift = {1}, float[4,4,3,3] weights>
        { a = Mul(x, scale)  b = Add(a, shift)  y = Conv<pads=[1,1,1,1]>(b, weights) }""",
     UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[4,4,1,1] signed_weights, float[4,1,1] scale>
        { a = Conv(x, signed_weights)  b = LeakyRelu(a)  y = Mul(b, scale) }""", "Conv LeakyRelu"),
    ("""g (float[N,4,H,W] x) => (y) <float divisor = {3}, float[4,4,1,1] signed_weights>
        { a = Div(x, divisor)  b = Relu(a)  y = Conv(b, signed_weights) }""", "Relu Conv"),
    ("""g (float[N,4,H,W] x) => (y) <float[4,4,1,1] signed_weights, float scale = {-2}>
        { a = Conv(x, signed_weights)  b = Relu(a)  y = Mul(b, scale) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float shift = {1}, float[4,4,1,1] signed_weights>
        { a = Add(x, shift)  b = Relu(a)  y = Conv(b, signed_weights) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[4,4,1,1] weights, float divisor = {1}>
        { a = Conv(x, weights)  y = Div(divisor, a) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[1,4,1,1] weights, float[3,1,1] scale>
        { a = Conv(x, weights)  y = Mul(a, scale) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[4,4,1,1] weights, float[1,1,1,1,1] scale>
        { a = Conv(x, weights)  y = Mul(a, scale) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[4,4,1,1] weights, float scale = {inf}>
        { a = Conv(x, weights)  y = Mul(a, scale) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <float[4,4,1,1] weights, int64[4] shape = {0,2,2,-1}, float[2,2,1] scale>
        { a = Conv(x, weights)  b = Reshape(a, shape)  y = Mul(b, scale) }""", "Conv Reshape"),
    ("""g (float[N,4,H,W] x) => (y) <float[4] scale, float[4] bias, float[4,1,1] scale2>
        { a = InstanceNormalization(x, scale, bias)  y = Mul(a, scale2) }""",
     "InstanceNormalization"),
    ("""g (float[2,4,5,4] x) => (y) <float[4,4,1,1] weights, float[80] scale>
        { a = Conv(x, weights)  b = Flatten(a)  y = Mul(b, scale) }""", UNCHANGED),
    ("""g (float[2,4,5,4] x) => (y)
        <float[4,4,1,1] weights, int64[4] shape = {2,5,4,4}, float[4] scale>
        { a = Conv(x, weights)  b = Reshape(a, shape)  y = Mul(b, scale) }""", UNCHANGED),
    ("""g (float[2,4,5,4] x) => (y)
        <float[4] scale, float[4] bias, float[4] mean, float[4] variance, float[3,80] weights>
        { a = BatchNormalization(x, scale, bias, mean, variance)  b = Flatten(a)
          y = Gemm<transB=1>(b, weights) }""", "Flatten Gemm"),
    ("""g (float[2,4,5,4] x) => (y)
        <float[4] scale, float[4] bias, float[4] mean, float[4] variance, float[4,1,1] scale2,
         float shift = {1}>
        { a = BatchNormalization(x, scale, bias, mean, variance)  b = Mul(a, scale2)
          y = Add(b, shift) }""", "BatchNormalization"),
    ("""g (float[2,4,5,4] x) => (y) <float[4,1,1] scale, float[5,1] scale2>
        { a = Mul(x, scale)  y = Mul(a, scale2) }""", UNCHANGED),
    ("""g (float[2,4,5,4] x) => (y) <float shift = {12582912}, float shift2 = {12582912}>
        { a = Add(x, shift)  y = Sub(a, shift2) }""", UNCHANGED),
    ("""g (float[N,T,4] x) => (y)
        <float[4] shift, float[4,3] weights, float[3] shift2, float[3] scale>
        { a = Sub(x, shift)  b = MatMul(a, weights)  c = Add(shift2, b)  y = Mul(c, scale) }""",
     "MatMul Add"),
    ("""g (float[N,T,4] x) => (y)
        <float[4,6] weights, int64[1] starts = {1}, int64[1] ends = {3}, int64[1] axes = {1},
         float[6] scale>
        { a = MatMul(x, weights)  b = Slice(a, starts, ends, axes)  y = Mul(b, scale) }""",
     "MatMul Slice"),
    ("""g (float[N,T,4] x) => (y)
        <float[4,4] weights, int64[2] shape = {-1,4}, float[4] scale, float[4] bias,
         float[4] mean, float[4] variance>
        { a = MatMul(x, weights)  b = Reshape(a, shape)
          y = BatchNormalization(b, scale, bias, mean, variance) }""", "MatMul Add Reshape"),
    ("""g (float[N,T,4] x) => (y)
        <float[4,9] weights, float[9] shift, float[9,3] weights2, float[3] shift2>
        { a = MatMul(x, weights)  b = Add(a, shift)  c = MatMul(b, weights2)
          y = Add(c, shift2) }""", "MatMul Add"),
    ("""g (float[N,T,4] x) => (y) <float[4] scale, float[4] scale2, float[4] shift>
        { a = RMSNormalization(x, scale)  b = Mul(a, scale2)  y = Add(b, shift) }""",
     "RMSNormalization Mul Add"),
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights, float divisor = {8}>
        { k = MatMul(x, weights)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, t)
          y = Div(s, divisor) }""", "MatMul Transpose MatMul"),
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights, float shift = {8}>
        { k = MatMul(x, weights)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, t)
          y = Add(s, shift) }""", UNCHANGED),
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights, float divisor = {8}>
        { k = MatMul(x, weights)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(k, t)
          y = Div(s, divisor) }""", UNCHANGED),
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights, float[4,1] scale>
        { k = MatMul(x, weights)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(t, x)
          y = Mul(s, scale) }""", "MatMul Transpose MatMul"),
    ("""g (float[N,T,4] x) => (y) <float[4,4] weights, float[4] scale>
        { k = MatMul(x, weights)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(t, x)
          y = Mul(s, scale) }""", UNCHANGED),
    ("""g (float[N,4,4] x) => (y) <float[4,4] weights, float[4] scale>
        { q = MatMul(x, weights)  s = MatMul(q, x)  y = Mul(s, scale) }""", UNCHANGED),
    ("""g (float[N,4] x) => (y) <float[4,5] weights, float[1,5] bias, float[5] scale>
        { a = Gemm<alpha=2.0,beta=3.0>(x, weights, bias)  y = Mul(a, scale) }""", "Gemm"),
    ("""g (float[N,4] x) => (y) <float[4,5] weights, float[1] bias, float[5] shift>
        { a = Gemm<alpha=2.0,beta=3.0>(x, weights, bias)  y = Add(a, shift) }""", "Gemm"),
    ("""g (float[N,4] x) => (y)
        <float[9,4] weights, float[9] bias, float[9,2] weights2, float[2] bias2>
        { a = Gemm<transB=1>(x, weights, bias)  y = Gemm<alpha=0.5>(a, weights2, bias2) }""",
     "Gemm"),
    ("""g (float[4,4] x) => (y) <float[4,1] scale, float[4,5] weights>
        { a = Mul(x, scale)  y = Gemm<transA=1>(a, weights) }""", "Gemm"),
    ("""g (float[4,4] x) => (y) <float[4] scale, float[4,5] weights>
        { a = Mul(x, scale)  y = Gemm<transA=1>(a, weights) }""", UNCHANGED),
    ("""g (float[4,4] x) => (y) <float[4,4] weights, float[4,4] weights2>
        { a = Gemm(x, weights)  y = Gemm<transA=1>(a, weights2) }""", UNCHANGED),
    ("""g (float[4,4] x) => (y) <float[4,4] weights, float[4,1] bias, float[4] scale>
        { a = Gemm(x, weights, bias)  y = Mul(a, scale) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <float[9,4,3,3] weights, float[9] bias, float[5,9,1,1] weights2>
        { a = Conv<pads=[1,0,2,1],strides=[2,1]>(x, weights, bias)  y = Conv(a, weights2) }""",
     "Conv"),
    ("""g (float[N,4,H,W] x) => (y)
        <float[6,4,1,1] weights, float[5,6,3,3] weights2, float[5] bias>
        { a = Conv(x, weights)  y = Conv<pads=[1,1,1,1]>(a, weights2, bias) }""", "Conv"),
    ("""g (float[N,4,H,W] x) => (y)
        <float[6,4,1,1] weights, float[6] bias, float[5,6,3,3] weights2>
        { a = Conv(x, weights, bias)  y = Conv<pads=[1,1,1,1]>(a, weights2) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <float[4,1,3,3] weights, float[8,4,1,1] weights2>
        { a = Conv<group=4>(x, weights)  y = Conv(a, weights2) }""", UNCHANGED),
    ("""g (float[1,2,19] x) => (y)
        <float[16,1,2] weights, float[16] bias, float[2,8,3] weights2>
        { a = Conv<group=2,strides=[2],dilations=[2]>(x, weights, bias)
          y = Conv<group=2,strides=[3],dilations=[2]>(a, weights2) }""", "Conv"),
    ("""g (float[N,T,4] x) => (y)
        <float[4,12] weights, float[12] shift, int64[5] shape = {0,0,2,3,2},
         float scale = {0.5}>
        { a = MatMul(x, weights)  b = Add(a, shift)  c = Reshape(b, shape)
          d, e, f = Split<axis=3,num_outputs=3>(c)  g = Mul(d, scale)  y = Sum(g, e, f) }""",
     "MatMul Add Reshape MatMul Add Reshape MatMul Add Reshape Sum"),
    ("""g (float[N,T,4] x) => (y)
        <float[4,6] weights, int64[1] starts = {0}, int64[1] ends = {4}, int64[1] axes = {2},
         int64[1] starts2 = {2}, int64[1] ends2 = {6}, int64[1] axes2 = {2}>
        { a = MatMul(x, weights)  b = Slice(a, starts, ends, axes)
          c = Slice(a, starts2, ends2, axes2)  y = Add(b, c) }""", UNCHANGED),
    ("""g (float[N,T,4] x) => (y)
        <float[4,6] weights, int64[1] starts = {5}, int64[1] ends = {-9}, int64[1] axes = {2},
         int64[1] steps = {-2}, int64[3] indices = {0,2,-2}>
        { a = MatMul(x, weights)  b = Slice(a, starts, ends, axes, steps)
          c = Gather<axis=2>(a, indices)  y = Add(b, c) }""", "MatMul MatMul Add"),
    ("""g (float[N,T,4] x) => (y)
        <int64[1] dims = {6}, int64[2] shape = {-1,4}, float[4,6] weights, float[6] bias,
         int64[2] split = {3,3}>
        { s = Shape<end=2>(x)  t = Concat<axis=0>(s, dims)  r = Reshape(x, shape)
          a = Gemm(r, weights, bias)  b = Reshape<allowzero=1>(a, t)
          c, d = Split<axis=2>(b, split)  y = Add(c, d) }""",
     "Shape Concat Reshape Gemm Where Reshape Gemm Where Reshape Add"),
]
# fmt: on


@pytest.mark.parametrize(("model_text", "expected_op_types"), FUSION_CASES)
def test_fuse_linear_preserves_results_and_leaves_expected_ops(model_text, expected_op_types):
    model = build_model(model_text, signed=["signed_weights"])
    assert assert_equivalent_after_passes("fuse-linear", model) == (
        expected_op_types or format_op_types(model)
    )


@pytest.mark.parametrize(
    ("scale", "nodes", "expected_op_types"),
    [
        (0.5, "y = Mul(a, scale)", "MatMul"),
        (1000, "b = Mul(a, scale)  y = Mul(b, scale)", "MatMul Mul Mul"),
        (0.00001, "y = Mul(a, scale)", "MatMul Mul"),
    ],
)
def test_float16_weights_remain_in_range(scale, nodes, expected_op_types):
    model = build_model(f"""
        g (float[2,4] x) => (y) <float[4,4] weights, float scale = {{{scale}}}>
        {{ s = Mul(x, x)  t = Sub(s, s)  a = MatMul(t, weights)  {nodes} }}
    """)
    assert (
        assert_equivalent_after_passes("fuse-linear", convert_to_float16(model))
        == f"Mul Sub {expected_op_types}"
    )


@pytest.mark.parametrize(
    "nodes",
    ["a = MatMul(x, first)  y = Mul(a, scale)", "a = MatMul(x, first)  y = MatMul(a, second)"],
)
def test_overflowing_weights_are_not_folded(nodes):
    model = build_model(f"""
        g (float[1,1] x) => (y)
        <float[1,1] first = {{1e30}}, float[1,1] second = {{2e30}}, float scale = {{1e30}}>
        {{ {nodes} }}
    """)
    remaining_op_types = assert_equivalent_after_passes(
        "fuse-linear", model, x=np.float32([[1e-30]])
    )
    assert remaining_op_types == format_op_types(model)


def test_long_chain_folds_completely():
    nodes = " ".join(f"t{index + 1} = Mul(t{index}, scale)" for index in range(30))
    model = build_model(f"""
        g (float[N,4,H,W] x) => (y) <float[4,4,1,1] weights, float scale = {{1.01}}>
        {{ t0 = Conv(x, weights)  {nodes}  y = Neg(t30) }}
    """)
    assert assert_equivalent_after_passes("fuse-linear", model) == "Conv"


def test_float16_range_is_checked_per_channel():
    model = build_model("""
        g (float[1,2] x) => (y) <float[2] scale = {1, 2e-7}, float[2,2] weights>
        { a = Mul(x, scale)  y = MatMul(a, weights) }
    """)
    x = np.float16([[0, 60000]])
    assert (
        assert_equivalent_after_passes("fuse-linear", convert_to_float16(model), 1e-3, x=x)
        == "Mul MatMul"
    )


@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [("float32", 9000, 1e-6), ("float16", 1000, 1e-3)]
)
@pytest.mark.parametrize("last_node", ["y = MatMul(b, weights)", "y = Relu(b)"])
def test_large_mean_is_subtracted_first(dtype, mean, tolerance, last_node):
    model = build_model(f"""
        g (float[1,4] x) => (y)
        <float mean = {{{mean}}}, float stddev = {{0.7}}, float[4,4] weights>
        {{ a = Sub(x, mean)  b = Div(a, stddev)  {last_node} }}
    """)
    if dtype == "float16":
        convert_to_float16(model)
    x = mean + np.array([[1, 0, -1, 2]], dtype)
    assert assert_equivalent_after_passes("fuse-linear", model, tolerance, x=x).startswith("Sub")


@pytest.mark.parametrize(
    ("divisor", "shift", "nodes"),
    [
        (41, 1, "a = Div(x, divisor)  b = Sub(a, shift)  y = Floor(b)"),
        (
            41,
            1,
            """a = Div(x, divisor)  b = Sub(a, shift)  c = Relu(b)  d = Flatten(c)
               y = Cast<to=7>(d)""",
        ),
        (7, -3, "a = Div(x, divisor)  b = Add(a, shift)  y = Ceil(b)"),
        (
            219,
            16,
            """a = Sub(x, shift)  b = Div(a, divisor)  c = Clip(b, zero, one)
               y = Equal(c, one)""",
        ),
        (41, 0, "a = MatMul(x, identity)  b = Div(a, divisor)  y = Floor(b)"),
        (
            41,
            1,
            """a = Div(x, divisor)  b = Sub(a, shift)  c = Less(zero, one)
               y = If<then_branch = t () => (d) { d = Floor(b) },
                      else_branch = e () => (f) { f = Neg(x) }>(c)""",
        ),
    ],
)
def test_rounding_sensitive_division_is_preserved(divisor, shift, nodes):
    model = build_model(f"""
        g (float[N,1] x) => (y)
        <float divisor = {{{divisor}}}, float shift = {{{shift}}},
         float zero = {{0}}, float one = {{1}}, float[1,1] identity = {{1}}>
        {{ {nodes} }}
    """)
    x = np.arange(500, dtype="f4")[:, None]
    assert "Div" in assert_equivalent_after_passes(
        "recognize-composites,fuse-linear", model, 0, x=x
    )


def test_scale_does_not_fold_into_quantized_weights():
    model = build_model("""
        g (float[N,4,H,W] x) => (y) <float[4,4,1,1] weights, float step = {0.01}, float two = {2}>
        { q = QuantizeLinear(weights, step)  d = DequantizeLinear(q, step)
          a = Conv(x, d)  y = Mul(a, two) }
    """)
    assert (
        assert_equivalent_after_passes("simplify,fuse-linear", model) == "DequantizeLinear Conv Mul"
    )
