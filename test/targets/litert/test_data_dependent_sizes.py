"""Layers after a score filter support a box count that varies between runs, including 0."""

import numpy as np
import pytest

from support.litert_runs import assert_litert_matches, make_normal_array
from support.round_trips import build_model

INITIALIZERS = """
    int64[1] axis0 = {0}, int64[1] axis1 = {1}, int64[1] max_count = {3}, float[1] iou = {0.3},
    int64[2] matrix_shape = {-1, 48}, int64[2] outer_axes = {0, 1}, float[4] scales = {1, 1, 2, 2},
    int64 zero = {0}, int64 one = {1}, int64[3] repeats = {1, 2, 1}, float[2] off_on = {0, 1},
    float[5,3,3,3] w, float[3,2,2,2] w_transposed, float[48,5] dense, float[3] gamma, float[3] beta
"""
SCORE_FILTER_NODES = """
    mask = Greater(scores, threshold) coordinates = NonZero(mask) i = Squeeze(coordinates, axis0)
    x = Gather(images, i) b = Gather(boxes, i) s = Gather(scores, i) count = Shape(i)
"""
CONSUMER_NODES_BY_NAME = {
    "conv": "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)",
    "space_to_depth": "y = SpaceToDepth<blocksize=2>(x)",
    "covariance": "t = Transpose(b) y = MatMul(t, b)",
    "conv_transpose": "y = ConvTranspose<strides=[2,2]>(x, w_transposed)",
    "resize_linear": 'y = Resize<mode="linear">(x, , scales)',
    "resize_nearest": "y = Resize(x, , scales)",
    "pool": "p = MaxPool<kernel_shape=[2,2]>(x) y = GlobalAveragePool(p)",
    "instance_norm": "y = InstanceNormalization(x, gamma, beta)",
    "dense": "r = Reshape(x, matrix_shape) d = MatMul(r, dense) y = Softmax(d)",
    "pairwise": "t = Transpose(b) p = MatMul(b, t) y = Trilu(p)",
    "sum": "y = ReduceSum(b, axis0)",
    "maximum": "y = ReduceMax(b, axis0)",
    "arg_max": "y = ArgMax<axis=1>(b)",
    "softmax": "y = Softmax(s)",
    "cumsum": "y = CumSum(s, zero)",
    "concat": "y = Concat<axis=0>(b, boxes, b)",
    "split": "l, r = Split<axis=1, num_outputs=2>(b) y = Max(l, r)",
    "top_k": "k = Min(count, max_count) v, order = TopK(s, k) y = Gather(b, order)",
    "range": "n = Squeeze(count) r = Range(zero, n, one) y = Add(r, i)",
    "one_hot": "y = OneHot(i, max_count, off_on)",
    "scatter": 'y = ScatterElements<reduction="max">(scores, i, s)',
    "scatter_rows": "j = Unsqueeze(i, axis1) u = Neg(x) y = ScatterND(images, j, u)",
    "gather_elements": "j = ArgMax<axis=1>(b) y = GatherElements<axis=1>(b, j)",
    "second_filter": "m = Less(s, iou) y = Compress<axis=0>(b, m)",
    "grid_sample": """l, r = Split<axis=1, num_outputs=2>(b) g = Unsqueeze(l, outer_axes)
        first_image = Gather(images, axis0) y = GridSample(first_image, g)""",
    "roi_align": "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(images, r, i)",
    "roi_align_adaptive": "y = RoiAlign<output_height=2, output_width=2>(images, r, i)",
    "nms": """box_batch = Unsqueeze(b, axis0) class_scores = Unsqueeze(s, outer_axes)
        y = NonMaxSuppression(box_batch, class_scores, max_count, iou)""",
    "nms_per_class": """box_batch = Unsqueeze(b, axis0) score_row = Unsqueeze(s, outer_axes)
        class_scores = Tile(score_row, repeats)
        y = NonMaxSuppression(box_batch, class_scores, max_count, iou)""",
}


@pytest.mark.parametrize("consumer_name", CONSUMER_NODES_BY_NAME)
def test_consumer_supports_varying_box_count(consumer_name):
    region_nodes = "a = Abs(b) r = CumSum(a, one)" if consumer_name.startswith("roi_align") else ""
    model = build_model(
        f"""g (float[6,3,4,4] images, float[6,4] boxes, float[6] scores, float threshold) => (y)
        <{INITIALIZERS}>
        {{ {SCORE_FILTER_NODES} {region_nodes} {CONSUMER_NODES_BY_NAME[consumer_name]} }}""",
        opset=21,
    )
    feeds = {
        "images": make_normal_array(6, 3, 4, 4),
        "boxes": make_normal_array(6, 4),
        "scores": np.float32([0.5, 0.1, 0.9, 0.3, 0.7, 0.2]),
    }
    thresholds = np.float32([1, 0.4, 1, 0.8, 0, 0.4])
    assert_litert_matches(model, *(feeds | {"threshold": threshold} for threshold in thresholds))
