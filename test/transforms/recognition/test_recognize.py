"""Decomposed activations, norms and pixel shuffles are recognized, and similar patterns are not."""

import pytest

from support.rewrites import assert_equivalent_after_passes, format_op_types, get_ir_op_types
from support.round_trips import build_model

UNCHANGED = None

# fmt: off
# Each case is a model text, and the op types that remain after the recognition pass.
COMPOSITE_CASES = [
    ("""g (float[N,3,5,4] x) => (y) <float bound = {-1}, float bound2 = {2}>
        { a = Max(bound, x)  b = Min(a, bound2)  y = Relu(b) }""", "Clip"),
    ("""g (float[N,3,5,4] x) => (y) <float high = {-1}>
        { a = Clip(x, "", high)  y = Relu(a) }""", "Clip"),
    ("""g (float[N,3,5,4] x) => (y) <float low = {2}, float high = {1}, float bound = {3}>
        { a = Clip(x, low, high)  y = Min(a, bound) }""", "Clip"),
    ("""g (float[N,3,5,4] x) => (y) <float bound = {0}>
        { y = Max(x, bound) }""", "Relu"),
    ("""g (float[N,3,5,4] x) => (y) <float[4] bound>
        { a = Relu(x)  y = Min(a, bound) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y) <float[1,1,1,1,1] bound>
        { a = Relu(x)  y = Min(a, bound) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y) <float scale = {1.702}>
        { a = Mul(x, scale)  b = Sigmoid(a)  y = Mul(b, x) }""", "Swish"),
    ("""g (float[N,3,5,4] x) => (y) <float shift = {1}>
        { a = Add(x, shift)  b = Sigmoid(a)  y = Mul(b, x) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        { a = Softplus(x)  b = Tanh(a)  y = Mul(b, x) }""", "Mish"),
    ("""g (float[N,3,5,4] x) => (y)
        { n = Abs(x)  a = Softplus(n)  b = Tanh(a)  y = Mul(b, x) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y) <float scale = {0.1}>
        { a = Mul(scale, x)  y = Max(a, x) }""", "LeakyRelu"),
    ("""g (float[N,3,5,4] x) => (y) <float scale = {2}>
        { a = Mul(x, scale)  y = Max(x, a) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y) <float[3,1,1] scale>
        { a = Relu(x)  n = Neg(x)  b = Relu(n)  c = Mul(scale, b)  y = Add(a, c) }""", "PRelu"),
    ("""g (float[N,3,5,4] x) => (y) <float[2,1,1,1,1] scale>
        { a = Relu(x)  n = Neg(x)  b = Relu(n)  c = Mul(scale, b)  y = Add(a, c) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y) <int64[1] axes = {1}>
        { m = ReduceMax(x, axes)  s = Shape(x)  e = Expand(m, s)  y = Sub(x, e) }""",
     "ReduceMax Sub"),
    ("""g (float[N,3,5,4] x) => (y) <int64[1] axes = {1}>
        { m = ReduceMax(x, axes)  s = Shape(x)  e = Expand(m, s)  y = Sub(m, e) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        <float shift = {3}, float low = {0}, float high = {6}, float divisor = {6}>
        { a = Add(x, shift)  b = Clip(a, low, high)  c = Mul(x, b)  y = Div(c, divisor) }""",
     "HardSwish"),
    ("""g (float[N,3,5,4] x) => (y)
        <float shift = {3}, float low = {0}, float high = {6}, float scale = {0.16666667}>
        { a = Add(x, shift)  b = Clip(a, low, high)  c = Mul(b, scale)  y = Mul(c, x) }""",
     "HardSwish"),
    ("""g (float[N,3,5,4] x) => (y)
        <float shift = {3}, float low = {0}, float high = {6}, float divisor = {6}>
        { a = Add(x, shift)  b = Clip(a, low, high)  c = Div(x, divisor)  y = Mul(c, b) }""",
     "HardSwish"),
    ("""g (float[N,3,5,4] x) => (y)
        <float shift = {3}, float low = {0}, float high = {6}, float divisor = {6}>
        { a = Add(x, shift)  b = Clip(a, low, high)  y = Div(b, divisor) }""", "HardSigmoid"),
    ("""g (float[N,3,5,4] x) => (y)
        <float shift = {3}, float low = {0}, float high = {6}, float divisor = {5}>
        { a = Add(x, shift)  b = Clip(a, low, high)  y = Div(b, divisor) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        <float scale = {0.2}, float shift = {0.5}, float low = {0}, float high = {1}>
        { a = Mul(x, scale)  b = Add(a, shift)  y = Clip(b, low, high) }""", "HardSigmoid"),
    ("""g (float[N,3,5,4] x) => (y)
        { a = HardSigmoid(x)  y = Mul(x, a) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        <float divisor = {1.4142135}, float shift = {1}, float scale = {0.5}>
        { a = Div(x, divisor)  b = Erf(a)  c = Add(b, shift)  d = Mul(x, c)  y = Mul(d, scale) }""",
     "Gelu"),
    ("""g (float[N,3,5,4] x) => (y)
        <float divisor = {1.4142135}, float shift = {1}, float scale = {0.5}>
        { a = Div(x, divisor)  b = Erf(a)  c = Add(b, shift)  d = Mul(scale, c)  y = Mul(x, d) }""",
     "Gelu"),
    ("""g (float[N,3,5,4] x) => (y)
        <float divisor = {1.4142135}, float shift = {1}, float divisor2 = {2}>
        { a = Div(x, divisor)  b = Erf(a)  c = Add(b, shift)  d = Div(x, divisor2)
          y = Mul(c, d) }""", "Gelu"),
    ("""g (float[N,3,5,4] x) => (y) <float divisor = {1.4142135}, float shift = {1}>
        { a = Div(x, divisor)  b = Erf(a)  c = Add(b, shift)  y = Mul(x, c) }""", "Gelu Mul"),
    ("""g (float[N,3,5,4] x) => (y)
        <float scale = {0.70710678}, float scale2 = {0.5}, float shift = {0.5}>
        { a = Mul(x, scale)  b = Erf(a)  c = Mul(b, scale2)  d = Add(c, shift)  y = Mul(x, d) }""",
     "Gelu"),
    ("""g (float[N,3,5,4] x) => (y)
        <float divisor = {1.4142}, float shift = {1}, float scale = {0.5}>
        { a = Div(x, divisor)  b = Erf(a)  c = Add(b, shift)  d = Mul(x, c)  y = Mul(d, scale) }""",
     UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        <float exponent = {3}, float scale = {0.044715}, float scale2 = {0.7978845608},
         float shift = {1}, float scale3 = {0.5}>
        { p = Pow(x, exponent)  q = Mul(p, scale)  r = Add(x, q)  u = Mul(r, scale2)
          t = Tanh(u)  c = Add(shift, t)  h = Mul(x, scale3)  y = Mul(h, c) }""", "Gelu"),
    ("""g (float[N,3,5,4] x) => (y)
        <float scale = {0.044715}, float shift = {1}, float scale2 = {0.7978845608},
         float shift2 = {1}, float scale3 = {0.5}>
        { p = Mul(x, scale)  q = Mul(p, x)  r = Add(q, shift)  s = Mul(x, scale2)
          u = Mul(s, r)  t = Tanh(u)  c = Add(shift2, t)  h = Mul(x, scale3)  y = Mul(h, c) }""",
     "Gelu"),
    ("""g (float[N,3,5,4] x) => (y)
        <float exponent = {3}, float scale = {0.0447}, float scale2 = {0.7978845608},
         float shift = {1}, float scale3 = {0.5}>
        { p = Pow(x, exponent)  q = Mul(p, scale)  r = Add(x, q)  u = Mul(r, scale2)
          t = Tanh(u)  c = Add(shift, t)  h = Mul(x, scale3)  y = Mul(h, c) }""", UNCHANGED),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}, float[4] scale, float[4] shift2>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          g = Mul(scale, n)  y = Add(g, shift2) }""", "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}, float exponent2 = {-0.5}>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Pow(e, exponent2)  y = Mul(s, d) }""",
     "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}, float[4] scale>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  g = Mul(scale, d)
          y = Div(g, s) }""", "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}, float exponent2 = {-0.5}, float[4] scale>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Pow(e, exponent2)
          g = Mul(s, scale)  y = Mul(d, g) }""", "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[2] axes = {2,3}, float exponent = {2}, int64[2] axes2 = {2,3},
         float shift = {1e-3}>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  y = Div(d, s) }""",
     "ReduceMean Sub Mul ReduceMean Add Sqrt Div"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}, float[4] scale, float[4] shift2>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  r = Reciprocal(s)
          k = Mul(r, scale)  a = Mul(x, k)  b = Mul(m, k)  c = Sub(shift2, b)  y = Add(a, c) }""",
     "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[3] axes = {1,2,3}, float exponent = {2}, int64[3] axes2 = {1,2,3},
         float shift = {1e-3}, float[3,5,4] scale>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""", "LayerNormalization"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {1}, float exponent = {2}, int64[1] axes2 = {1},
         float shift = {1e-3}, float[3,1,1] scale, float[3,1,1] shift2>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          g = Mul(n, scale)  y = Add(g, shift2) }""", "Transpose LayerNormalization Transpose"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {1}, float exponent = {2}, int64[1] axes2 = {1},
         float shift = {1e-3}, float[4] scale>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""", "Transpose LayerNormalization Transpose Mul"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {0}, float exponent = {2}, int64[1] axes2 = {0},
         float shift = {1e-3}>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  y = Div(d, s) }""",
     "ReduceMean Sub Mul ReduceMean Add Sqrt Div"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {-1}, float exponent = {2}, int64[1] axes2 = {-1},
         float shift = {1e-3}>
        { m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  y = Div(x, s) }""",
     "ReduceMean Sub Mul ReduceMean Add Sqrt Div"),
    ("""g (float[N,3,5,4] x) => (y)
        <int64[1] axes = {3}, float shift = {1e-6}, float divisor = {1}, float[4] scale>
        { q = Mul(x, x)  v = ReduceMean(q, axes)  e = Add(shift, v)  s = Sqrt(e)
          r = Div(divisor, s)  n = Mul(x, r)  y = Mul(n, scale) }""", "RMSNormalization"),
]

FEATURE_MAP_NORM_CASES = [
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[2] axes = {2,3}, float exponent = {2},
         int64[2] axes2 = {2,3}, float shift = {1e-3}, float[6,1,1] scale>
        { c = Conv(image, signed_weights)  x = Relu(c)  m = ReduceMean(x, axes)  d = Sub(x, m)
          q = Pow(d, exponent)  v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)
          n = Div(d, s)  y = Mul(n, scale) }""", "Conv Relu InstanceNormalization"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[2] axes = {1,2}, float exponent = {2},
         int64[2] axes2 = {1,2}, float shift = {1e-3}, float[6] scale>
        { c = Conv(image, signed_weights)  x = Transpose<perm=[0,2,3,1]>(c)
          m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""", "Conv Transpose Transpose InstanceNormalization Transpose"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[2] axes = {2,3}, float exponent = {2},
         int64[2] axes2 = {2,3}, float shift = {1e-3}, float[1] scale>
        { c = Conv(image, signed_weights)  x = Transpose<perm=[0,2,3,1]>(c)
          m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""", "Conv Transpose ReduceMean Sub Mul ReduceMean Add Sqrt Div Mul"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[3] shape = {0,2,-1}, int64[1] axes = {2},
         float exponent = {2}, int64[1] axes2 = {2}, float shift = {1e-3}, float[2,1] scale>
        { c = Conv(image, signed_weights)  x = Reshape(c, shape)  m = ReduceMean(x, axes)
          d = Sub(x, m)  q = Pow(d, exponent)  v = ReduceMean(q, axes2)  e = Add(v, shift)
          s = Sqrt(e)  n = Div(d, s)  y = Mul(n, scale) }""", "Conv GroupNormalization Reshape"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[5] shape = {0,2,3,5,4}, int64[3] axes = {2,3,4},
         float exponent = {2}, int64[3] axes2 = {2,3,4}, float shift = {1e-3},
         float[2,3,1,1] scale>
        { c = Conv(image, signed_weights)  x = Reshape(c, shape)  m = ReduceMean(x, axes)
          d = Sub(x, m)  q = Pow(d, exponent)  v = ReduceMean(q, axes2)  e = Add(v, shift)
          s = Sqrt(e)  n = Div(d, s)  y = Mul(n, scale) }""", "Conv GroupNormalization Reshape"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[5] shape = {0,5,4,2,3}, int64[3] axes = {1,2,4},
         float exponent = {2}, int64[3] axes2 = {1,2,4}, float shift = {1e-3},
         float[2,3] scale>
        { c = Conv(image, signed_weights)  t = Transpose<perm=[0,2,3,1]>(c)
          x = Reshape(t, shape)  m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""", "Conv Transpose Transpose GroupNormalization Transpose Reshape"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[5] shape = {0,5,4,2,3}, int64[3] axes = {1,2,3},
         float exponent = {2}, int64[3] axes2 = {1,2,3}, float shift = {1e-3}, float[1] scale>
        { c = Conv(image, signed_weights)  t = Transpose<perm=[0,2,3,1]>(c)
          x = Reshape(t, shape)  m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, exponent)
          v = ReduceMean(q, axes2)  e = Add(v, shift)  s = Sqrt(e)  n = Div(d, s)
          y = Mul(n, scale) }""",
     "Conv Transpose Reshape ReduceMean Sub Mul ReduceMean Add Sqrt Div Mul"),
    ("""g (float[N,3,5,4] image) => (y)
        <float[6,3,1,1] signed_weights, int64[4] shape = {0,4,3,10}, int64[2] axes = {2,3},
         float exponent = {2}, int64[2] axes2 = {2,3}, float shift = {1e-3}, float[1] scale>
        { c = Conv(image, signed_weights)  x = Reshape(c, shape)  m = ReduceMean(x, axes)
          d = Sub(x, m)  q = Pow(d, exponent)  v = ReduceMean(q, axes2)  e = Add(v, shift)
          s = Sqrt(e)  n = Div(d, s)  y = Mul(n, scale) }""",
     "Conv Reshape ReduceMean Sub Mul ReduceMean Add Sqrt Div Mul"),
]

SPATIAL_CASES = [
    ("""g (float[N,6,H,W] x) => (y) <int64[3] shape = {0,2,-1}, float[2] scale, float[2] bias>
        { a = Reshape(x, shape)  b = InstanceNormalization<epsilon=0.1>(a, scale, bias)
          s = Shape(x)  y = Reshape(b, s) }""", "GroupNormalization"),
    ("""g (float[N,6,2,5] x) => (y)
        <int64[3] shape = {0,2,-1}, float[2] scale, float[2] bias, int64[3] shape2 = {0,6,10}>
        { a = Reshape(x, shape)  b = InstanceNormalization<epsilon=0.1>(a, scale, bias)
          y = Reshape(b, shape2) }""", "GroupNormalization Reshape"),
    ("""g (float[N,60] x) => (y)
        <int64[3] shape = {0,2,-1}, float[2] scale, float[2] bias, int64[3] shape2 = {0,6,10}>
        { a = Reshape(x, shape)  b = InstanceNormalization<epsilon=0.1>(a, scale, bias)
          y = Reshape(b, shape2) }""", "Reshape GroupNormalization"),
    ("""g (float[2,3,4] x) => (y)
        <int64[3] shape = {0,2,-1}, float[2] scale, float[2] bias, int64[3] shape2 = {2,3,4}>
        { a = Reshape(x, shape)  b = InstanceNormalization<epsilon=0.1>(a, scale, bias)
          y = Reshape(b, shape2) }""", UNCHANGED),
    ("""g (float[N,12,3,5] x) => (y)
        <int64[6] shape = {-1,3,2,2,3,5}, int64[4] shape2 = {-1,3,6,10}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,1,4,2,5,3]>(a)  y = Reshape(b, shape2) }""",
     "DepthToSpace"),
    ("""g (float[N,12,3,5] x) => (y)
        <int64[6] shape = {-1,2,2,3,3,5}, int64[4] shape2 = {-1,3,6,10}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,3,4,1,5,2]>(a)  y = Reshape(b, shape2) }""",
     "DepthToSpace"),
    ("""g (float[N,3,6,10] x) => (y)
        <int64[6] shape = {-1,3,3,2,5,2}, int64[4] shape2 = {-1,12,3,5}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,1,3,5,2,4]>(a)  y = Reshape(b, shape2) }""",
     "SpaceToDepth"),
    ("""g (float[N,3,6,10] x) => (y)
        <int64[6] shape = {-1,3,3,2,5,2}, int64[4] shape2 = {-1,12,3,5}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,3,5,1,2,4]>(a)  y = Reshape(b, shape2) }""",
     "SpaceToDepth"),
    ("""g (float[N,12,3,5] x) => (y)
        <int64[6] shape = {-1,2,2,3,3,5}, int64[4] shape2 = {-1,2,6,15}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,1,4,2,5,3]>(a)  y = Reshape(b, shape2) }""",
     UNCHANGED),
    ("""g (float[N,12,3,5] x) => (y)
        <int64[6] shape = {-1,3,2,2,5,3}, int64[4] shape2 = {-1,3,10,6}>
        { a = Reshape(x, shape)  b = Transpose<perm=[0,1,4,2,5,3]>(a)  y = Reshape(b, shape2) }""",
     UNCHANGED),
]
# fmt: on


def assert_recognized_ops(pass_name, model_text, expected_op_types):
    model = build_model(model_text, opset=21, signed=["signed_weights"])
    assert_equivalent_after_passes(pass_name, model)
    assert get_ir_op_types(pass_name, model) == (expected_op_types or format_op_types(model))


@pytest.mark.parametrize(("model_text", "expected_op_types"), COMPOSITE_CASES)
def test_recognize_composites_finds_exact_patterns(model_text, expected_op_types):
    assert_recognized_ops("recognize-composites", model_text, expected_op_types)


@pytest.mark.parametrize(("model_text", "expected_op_types"), FEATURE_MAP_NORM_CASES)
def test_norm_over_spatial_axes_becomes_instance_or_group_norm(model_text, expected_op_types):
    assert_recognized_ops("recognize-composites", model_text, expected_op_types)


@pytest.mark.parametrize(("model_text", "expected_op_types"), SPATIAL_CASES)
def test_recognize_spatial_finds_group_norms_and_pixel_shuffles(model_text, expected_op_types):
    assert_recognized_ops("recognize-spatial", model_text, expected_op_types)
