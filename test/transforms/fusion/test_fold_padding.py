"""fold-padding: a Pad or a cropping Slice becomes the padding of a convolution or pool."""

import pytest

from support.rewrites import assert_equivalent_after_passes, format_op_types
from support.round_trips import build_model

UNCHANGED = None

# fmt: off
# Each case is a model text, and the op types that remain after fold-padding.
PADDING_CASES = [
    ("""g (float[N,4,H,W] x) => (y)
        <int64[8] pads = {0,0,1,0,0,0,0,1}, float[4,4,3,3] weights>
        { p = Pad(x, pads)  y = Conv<auto_pad="VALID">(p, weights) }""", "Conv"),
    ("""g (float[2,4,5,4] x) => (y)
        <int64[8] pads = {0,0,1,0,0,0,0,1}, float[4,4,3,3] weights>
        { p = Pad(x, pads)  y = Conv<auto_pad="SAME_LOWER",strides=[2,2]>(p, weights) }""",
     "Conv"),
    ("""g (float[N,4,H,W] x) => (y)
        <int64[8] pads = {0,0,1,0,0,0,0,1}, float[4,4,3,3] weights>
        { p = Pad(x, pads)  y = Conv<auto_pad="SAME_LOWER",strides=[2,2]>(p, weights) }""",
     UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <int64[8] pads = {0,0,1,0,0,0,0,1}, float fill = {1}, float[4,4,3,3] weights>
        { p = Pad(x, pads, fill)  y = Conv(p, weights) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <int64[8] pads = {0,1,1,0,0,0,0,1}, float[4,5,3,3] weights>
        { p = Pad(x, pads)  y = Conv(p, weights) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y)
        <int64[8] pads = {0,0,-1,0,0,0,0,1}, float[4,4,3,3] weights>
        { p = Pad(x, pads)  y = Conv(p, weights) }""", UNCHANGED),
    ("""g (float[N,H,W,4] x) => (y)
        <int64[8] pads = {0,1,0,0,0,2,1,0}, float[4,4,3,3] weights>
        { p = Pad(x, pads)  t = Transpose<perm=[0,3,1,2]>(p)  y = Conv(t, weights) }""",
     "Transpose Conv"),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads = {0,0,1,0,0,0,0,1}>
        { p = Pad(x, pads)  y = AveragePool<kernel_shape=[2,2]>(p) }""", "AveragePool"),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads2 = {0,0,1,0,0,0,0,1}>
        { p = Pad(x, pads2)  y = AveragePool<kernel_shape=[3,3],pads=[1,1,1,1]>(p) }""",
     UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads = {0,0,1,0,0,0,0,1}>
        { p = Pad(x, pads)  y = AveragePool<kernel_shape=[2,2],strides=[2,2],ceil_mode=1>(p) }""",
     UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads = {0,0,1,0,0,0,0,1}>
        { p = Pad(x, pads)  y = AveragePool<kernel_shape=[1,1]>(p) }""", UNCHANGED),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads = {0,0,1,0,0,0,0,1}, float fill = {-inf}>
        { p = Pad(x, pads, fill)  y = MaxPool<kernel_shape=[2,2]>(p) }""", "MaxPool"),
    ("""g (float[N,4,H,W] x) => (y) <int64[8] pads = {0,0,1,0,0,0,0,1}>
        { p = Pad<mode="edge">(x, pads)  y = MaxPool<kernel_shape=[2,2]>(p) }""", "MaxPool"),
    ("""g (float[N,4,T] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {0}, int64[1] ends = {-4},
         int64[1] axes = {2}>
        { a = Conv<pads=[4,4],dilations=[2]>(x, weights)  y = Slice(a, starts, ends, axes) }""",
     "Conv"),
    ("""g (float[N,4,9] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {1}, int64[1] ends = {5},
         int64[1] axes = {2}>
        { a = Conv<pads=[2,2],strides=[2]>(x, weights)  y = Slice(a, starts, ends, axes) }""",
     "Conv"),
    ("""g (float[N,4,9] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {1}, int64[1] ends = {5},
         int64[1] axes = {2}>
        { a = Conv<pads=[1,1],strides=[2]>(x, weights)  y = Slice(a, starts, ends, axes) }""",
     UNCHANGED),
    ("""g (float[N,4,9] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {0}, int64[1] ends = {11},
         int64[1] axes = {2}, int64[1] steps = {2}>
        { a = Conv<pads=[2,2]>(x, weights)  y = Slice(a, starts, ends, axes, steps) }""",
     UNCHANGED),
    ("""g (float[N,4,9] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {0}, int64[1] ends = {3},
         int64[1] axes = {1}>
        { a = Conv<pads=[2,2]>(x, weights)  y = Slice(a, starts, ends, axes) }""", UNCHANGED),
    ("""g (float[N,4,T] x) => (y)
        <float[4,4,3] weights, int64[1] starts = {0}, int64[1] ends = {4},
         int64[1] axes = {2}>
        { a = Conv<pads=[2,2]>(x, weights)  y = Slice(a, starts, ends, axes) }""", UNCHANGED),
    ("""g (float[2,4,5,4] x) => (y)
        <float[4,2,3,3] weights, int64[2] starts = {0,1}, int64[2] ends = {10,9},
         int64[2] axes = {2,3}>
        { a = ConvTranspose<strides=[2,2]>(x, weights)  y = Slice(a, starts, ends, axes) }""",
     "ConvTranspose"),
    ("""g (float[2,4,5,4] x) => (y)
        <float[4,2,3,3] weights, int64[1] starts = {1}, int64[1] ends = {9},
         int64[1] axes = {2}>
        { a = ConvTranspose<strides=[2,2],output_shape=[10,8]>(x, weights)
          y = Slice(a, starts, ends, axes) }""", "ConvTranspose"),
]
# fmt: on


@pytest.mark.parametrize(("model_text", "expected_op_types"), PADDING_CASES)
def test_fold_padding_preserves_results_and_leaves_expected_ops(model_text, expected_op_types):
    model = build_model(model_text)
    assert assert_equivalent_after_passes("fold-padding", model) == (
        expected_op_types or format_op_types(model)
    )
