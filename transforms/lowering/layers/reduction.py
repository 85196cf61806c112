"""Lowering of reductions, softmax and layer norms."""

from opt_tool.dialects.barracuda import get_kinds_by_operator
from opt_tool.dialects.barracuda.reduction import AxisLayer
from opt_tool.dialects.barracuda.slots import C, D, H, N, Slots, W, get_non_unit_slots
from opt_tool.dialects.core.op_table import REDUCTIONS
from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape
from opt_tool.dialects.onnx.operators.reduction import (
    LAYER_NORMS,
    REDUCTION_BY_GLOBAL_POOL,
    get_operation_axis,
    get_reduced_axes,
)
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering

_KIND_BY_OP_TYPE = {op_type: layer_kind for layer_kind, op_type in REDUCTIONS.items()}
_GLOBAL_POOL_KIND_BY_REDUCE_KIND = {
    "reduce_mean": "global_avg_pool",
    "reduce_max": "global_max_pool",
}
_AXIS_LAYER_KIND_BY_OP_TYPE = get_kinds_by_operator(AxisLayer)


@register_lowering(*_KIND_BY_OP_TYPE, *REDUCTION_BY_GLOBAL_POOL)
def lower_reduction(context: LoweringContext) -> None:
    reduced_labels = [str(axis) for axis in get_reduced_axes(context.op, context.facts)]
    assignment = context.assign_slots(required_labels=reduced_labels)
    x, reduced_slots = context.get_input(assignment), context.get_slots(assignment, reduced_labels)
    layer_kind = _KIND_BY_OP_TYPE[
        REDUCTION_BY_GLOBAL_POOL.get(context.op.op_type, context.op.op_type)
    ]
    if layer_kind in _GLOBAL_POOL_KIND_BY_REDUCE_KIND and _is_global_pool(
        reduced_slots, get_ranked_shape(x)
    ):
        return context.emit_result_layer(
            _GLOBAL_POOL_KIND_BY_REDUCE_KIND[layer_kind], [x], assignment
        )
    context.emit_result_layer(layer_kind, [x], assignment, axes=reduced_slots)


def _is_global_pool(reduced_slots: Slots, shape: TypeShape) -> bool:
    return reduced_slots in ((H, W), (D, H, W)) and set(get_non_unit_slots(shape)) <= {
        N,
        *reduced_slots,
        C,
    }


@register_lowering(*_AXIS_LAYER_KIND_BY_OP_TYPE)
def lower_axis_op(context: LoweringContext) -> None:
    op, assignment = context.op, context.assign_slots()
    operands = context.get_operands(assignment)
    axis_slot = context.get_slot(assignment, str(get_operation_axis(op, context.facts)))
    parameters = {
        name: op.get_attribute(name) for name in op.properties.keys() - {"axis", "keepdims"}
    }
    if op.op_type == "TopK":
        parameters["k"], dynamic_values = context.builder.emit_dynamic_values(
            context.facts.require_dims(op.get_operand("K"))
        )
        operands += dynamic_values
    context.emit_result_layer(
        _AXIS_LAYER_KIND_BY_OP_TYPE[op.op_type], operands, assignment, axis=axis_slot, **parameters
    )


@register_lowering(*LAYER_NORMS)
def lower_layer_norm(context: LoweringContext) -> None:
    op = context.op
    normalized_labels = context.rule.label_order[op.get_attribute("axis") :]
    assignment = context.assign_slots(required_labels=normalized_labels)
    layer_kind = "layer_norm" if op.op_type == "LayerNormalization" else "rms_norm"
    context.emit_result_layer(
        layer_kind,
        context.get_operands(assignment),
        assignment,
        axes=context.get_slots(assignment, normalized_labels),
        epsilon=op.get_attribute("epsilon"),
    )
