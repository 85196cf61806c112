"""The emitter of `non_max_suppression`. LiteRT's operator processes one class of one image."""

from typing import NamedTuple

import numpy as np

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.targets.litert.emitters.block_emitter import set_outputs
from opt_tool.targets.litert.emitters.control_flow import create_subgraph
from opt_tool.targets.litert.emitters.encoder import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Encoder,
    register_emitter,
)
from opt_tool.targets.litert.emitters.indexing import emit_scalar_dim, get_onnx_view
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.limits import MAX_INT32

_ULP_FACTOR = 0.625 * 2.0**-23
"""For a normal float32 x, x + x * `_ULP_FACTOR` rounds to the next larger float32."""


class _SuppressionParameters(NamedTuple):
    """The scalar operands. If `score_threshold` is None, every box is a candidate."""

    max_output_count: Tensor
    iou_threshold: Tensor
    score_threshold: Tensor | None = None


@register_emitter("non_max_suppression")
def emit_non_max_suppression(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    boxes, scores = get_onnx_view(layer, 0, encoder), get_onnx_view(layer, 1, encoder)
    parameters = _emit_parameters(layer, encoder)
    if scores.shape[:2] == (1, 1):
        boxes = encoder.emit_reshape(boxes, (scores.shape[2], 4))
        scores = encoder.emit_reshape(scores, scores.shape[2:])
        selected_indices = encoder.emit_reshape(
            _emit_suppression(boxes, scores, parameters, encoder), (None, 1)
        )
        index_triples = encoder.emit(
            "MUL", [selected_indices, encoder.emit_constant([0, 0, 1])], (None, 3)
        )
        return encoder.emit_cast(index_triples, INT64)
    selected_indices = encoder.emit_reshape(
        _emit_class_loop(boxes, scores, parameters, encoder), (None, 1)
    )
    # The divisors, which are derived from this shape, must not be 0 even if `scores` is empty.
    scores_shape = encoder.emit("MAXIMUM", [encoder.emit_shape(scores), encoder.emit_constant(1)])
    class_count, box_count = (
        encoder.emit("GATHER", [scores_shape, encoder.emit_constant([axis])], (1,), axis=0)
        for axis in (1, 2)
    )
    strides = encoder.emit_int32_vector(
        [encoder.emit("MUL", [class_count, box_count]), box_count, 1]
    )
    index_triples = encoder.emit(
        "FLOOR_MOD", [encoder.emit("DIV", [selected_indices, strides], (None, 3)), scores_shape]
    )
    return encoder.emit_cast(index_triples, INT64)


def _emit_parameters(layer: OperatorLayer, encoder: Encoder) -> _SuppressionParameters:
    """Emit the scalar operands of `layer`.

    `iou_threshold` is increased by 1 ULP, because LiteRT also suppresses a box whose IoU equals the
    threshold.
    """
    max_output_count, iou_threshold, score_threshold = (
        None
        if (value := layer.get_optional_operand(name)) is None
        else encoder.get_tensor(value, ())
        for name in ("max_output_boxes_per_class", "iou_threshold", "score_threshold")
    )

    def emit_clamp(x: Tensor, lower_bound: float, upper_bound: float) -> Tensor:
        x = encoder.emit("MAXIMUM", [x, encoder.emit_constant(lower_bound, x.dtype)])
        return encoder.emit("MINIMUM", [x, encoder.emit_constant(upper_bound, x.dtype)])

    max_output_count = emit_clamp(max_output_count or encoder.emit_constant(0, INT64), 0, MAX_INT32)
    iou_threshold = iou_threshold or encoder.emit_constant(0, FLOAT32)
    smallest_normal = float(np.finfo(FLOAT32).smallest_normal)  # kernels flush subnormals to 0
    if iou_threshold.data is None:
        ulp = encoder.emit("MUL", [iou_threshold, encoder.emit_constant(_ULP_FACTOR, FLOAT32)])
        iou_threshold = emit_clamp(encoder.emit("ADD", [iou_threshold, ulp]), smallest_normal, 1)
    else:
        next_threshold = np.nextafter(np.float32(iou_threshold.data.item()), np.float32(1))
        iou_threshold = encoder.emit_constant(np.clip(next_threshold, smallest_normal, 1), FLOAT32)
    return _SuppressionParameters(
        encoder.emit_cast(max_output_count, INT32), iou_threshold, score_threshold
    )


def _emit_class_loop(
    boxes: Tensor, scores: Tensor, parameters: _SuppressionParameters, encoder: Encoder
) -> Tensor:
    """Emit a WHILE over each class of each image. Returns indices into the flattened `scores`."""
    batch_size, class_count, box_count = (
        emit_scalar_dim(scores, axis, encoder) for axis in range(3)
    )
    trip_count = encoder.emit("MUL", [batch_size, class_count])
    matrix_sizes = [encoder.emit_reshape(size, (1,)) for size in (trip_count, box_count)]
    matrix_shape = (get_element_count(scores.shape[:2]), scores.shape[2])
    scores = encoder.emit(
        "RESHAPE", [scores, encoder.emit_int32_vector(matrix_sizes)], matrix_shape
    )
    initial_state = [
        encoder.emit_constant(0),
        encoder.emit_constant(np.zeros(0)),
        trip_count,
        class_count,
        box_count,
        boxes,
        scores,
        *filter(None, parameters),
    ]
    loop_state = [Tensor(tensor.dtype, tensor.shape) for tensor in initial_state]
    loop_state[1] = Tensor(INT32, (None,))

    condition_encoder = create_subgraph(encoder, "condition", loop_state)
    iteration, _, trip_count, *_ = condition_encoder.graph.inputs
    set_outputs(
        condition_encoder, [condition_encoder.emit("LESS", [iteration, trip_count], dtype=BOOL)]
    )

    body_encoder = create_subgraph(encoder, "body", loop_state)
    iteration, selected_indices, *invariants = body_encoder.graph.inputs
    _, class_count, box_count, boxes, scores, *parameter_tensors = invariants
    image_index = body_encoder.emit("DIV", [iteration, class_count])
    box_indices = _emit_suppression(
        body_encoder.emit("GATHER", [boxes, image_index], boxes.shape[1:], axis=0),
        body_encoder.emit("GATHER", [scores, iteration], scores.shape[1:], axis=0),
        _SuppressionParameters(*parameter_tensors),
        body_encoder,
    )
    flat_indices = body_encoder.emit(
        "ADD", [box_indices, body_encoder.emit("MUL", [iteration, box_count])]
    )
    next_iteration = body_encoder.emit("ADD", [iteration, body_encoder.emit_constant(1)])
    selected_indices = body_encoder.emit("CONCATENATION", [selected_indices, flat_indices], axis=0)
    set_outputs(body_encoder, [next_iteration, selected_indices])
    body_encoder.graph.outputs += invariants  # WHILE does not copy an input that is an output
    encoder.add_operator(
        "WHILE",
        initial_state,
        *loop_state,
        condSubgraphIndex=condition_encoder.subgraph_index,
        bodySubgraphIndex=body_encoder.subgraph_index,
    )
    return loop_state[1]


def _emit_suppression(
    boxes: Tensor, scores: Tensor, parameters: _SuppressionParameters, encoder: Encoder
) -> Tensor:
    """Emit the indices of the selected `boxes` of one class.

    ONNX breaks ties by index and LiteRT does not, so the scores are replaced by their ranks in
    sorted order. Only the boxes whose score exceeds `parameters.score_threshold` are sorted.
    """
    candidate_indices = None
    if parameters.score_threshold is not None:
        is_candidate = encoder.emit("GREATER", [scores, parameters.score_threshold], dtype=BOOL)
        candidate_indices = encoder.emit_reshape(
            encoder.emit("WHERE", [is_candidate], (None, 1), INT64), (None,)
        )
        candidate_indices = encoder.emit_cast(candidate_indices, INT32)
        scores = encoder.emit("GATHER", [scores, candidate_indices], (None,), axis=0)
    candidate_count, sorted_indices = (
        emit_scalar_dim(scores, 0, encoder),
        Tensor(INT32, scores.shape),
    )
    encoder.add_operator(
        "TOPK_V2", [scores, candidate_count], Tensor(FLOAT32, scores.shape), sorted_indices
    )
    if candidate_indices is not None:
        sorted_indices = encoder.emit("GATHER", [candidate_indices, sorted_indices], axis=0)
    score_ranks = encoder.emit(
        "RANGE", [candidate_count, *map(encoder.emit_constant, (0, -1))], scores.shape
    )
    max_output_count = encoder.emit("MINIMUM", [parameters.max_output_count, candidate_count])
    inputs = [
        encoder.emit("GATHER", [boxes, sorted_indices], (*scores.shape, 4), axis=0),
        encoder.emit_cast(score_ranks, FLOAT32),
        max_output_count,
        parameters.iou_threshold,
        encoder.emit_constant(0, FLOAT32),
    ]
    selected_indices, selected_count = Tensor(INT32, (None,)), Tensor(INT32, ())
    encoder.add_operator("NON_MAX_SUPPRESSION_V4", inputs, selected_indices, selected_count)
    slice_sizes = encoder.emit_reshape(selected_count, (1,))
    selected_indices = encoder.emit(
        "SLICE", [selected_indices, encoder.emit_constant([0]), slice_sizes]
    )
    return encoder.emit("GATHER", [sorted_indices, selected_indices], (None,), axis=0)
