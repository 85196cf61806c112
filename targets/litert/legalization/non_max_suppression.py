"""Rewriting the boxes of `non_max_suppression` into a form that LiteRT's kernel supports."""

import numpy as np

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import C, H, W
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.decomposition.operator_view import reshape_to_slots
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import emit_range, emit_size

RULES = Rules("barracuda")

_BOX_SLOTS = (H, W, C)
_DISJOINT_COORDINATE = 1e37


@RULES("non_max_suppression")
def replace_degenerate_boxes(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert the boxes to corners, and replace non-suppressing boxes with disjoint boxes.

    LiteRT selects a box repeatedly unless the box suppresses itself, which requires a positive,
    finite area and an `iou_threshold` below 1.
    """
    if GUARDED_ATTRIBUTE in layer.attributes:
        return None
    boxes = Expression(rewriter, layer.input).move_slots(layer.slots[0], _BOX_SLOTS)
    start_corner, end_corner = boxes.slice_slot(C, 0, 2), boxes.slice_slot(C, 2, 4)
    if layer.get_parameter("center_point_box", int):
        # The corners hold (center, size). A negative size produces an empty box.
        half_sizes = end_corner.relu() * 0.5
        start_corner, end_corner = start_corner - half_sizes, start_corner + half_sizes
        boxes = start_corner.concat(end_corner, axis=C)
    side_lengths = end_corner - start_corner
    area = (side_lengths.slice_slot(C, 0, 1) * side_lengths.slice_slot(C, 1, 2)).abs()
    can_suppress = (area > 0) & (area < 10 * _DISJOINT_COORDINATE)
    if (iou_threshold := layer.get_optional_operand("iou_threshold")) is not None:
        constant_threshold = get_constant(iou_threshold)
        if constant_threshold is None or constant_threshold.item() >= 1:
            can_suppress &= reshape_to_slots(boxes.wrap_operand(iou_threshold), {}) < 1
    box_indices = emit_range(rewriter, emit_size(rewriter, boxes.value, W), W)
    disjoint_boxes = box_indices.cast(boxes.dtype) * np.array([0, 1, 0, 1]) + np.array(
        [_DISJOINT_COORDINATE, 0, 2 * _DISJOINT_COORDINATE, 1]
    )
    suppression_layer = rewriter.emit_copy(
        layer,
        boxes.select_elements(can_suppress, disjoint_boxes).value,
        *layer.inputs[1:],
        slots=(_BOX_SLOTS, *layer.slots[1:]),
        center_point_box=0,
    )
    return mark_layer_guarded(boxes.wrap_operand(suppression_layer.result)).value
