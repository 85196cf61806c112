"""Each op's constraint on the axis order of its tensors, derived from its `AxisRule`.

A layer uses the rule of the ONNX operator that it is raised to. An inner index is an axis index in
memory order, counted from the innermost axis, which is 0.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import convert_to_type_shape
from opt_tool.dialects.core.tensors import TypeShape, get_shape
from opt_tool.dialects.core.traits import ReshapeLike, ViewLike, has_trait
from opt_tool.dialects.onnx.axis_rules import Axes, AxisRule, Label, LayoutConstraint
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.reporting.descriptions import (
    Layout,
    describe_innermost_axes,
    describe_unsplittable_axis,
)
from opt_tool.reporting.split_points import SplitPoints, crosses_stride, get_strides
from opt_tool.transforms.layout.axis_order import get_axis_rule
from opt_tool.transforms.raising.single_layer import raise_single_layer

type Cause = Literal["layer", "no layer", "unresolved", "control flow", "input", "output"]


class OrderConstraint(NamedTuple):
    description: str
    layout: Layout | None = None
    """The color of the op in the graph diagram."""
    innermost_counts: tuple[int, ...] | None = None
    """For each count k in this tuple, the k innermost axes must remain innermost.

    None means that no axis may be reordered.
    """
    unsplittable_indices: tuple[int, ...] = ()
    """The inner indices of the axes that cannot be split."""
    can_fold_order: bool = False
    """Whether any order within the innermost axis can be folded into the other operand."""
    cause: Cause = "layer"
    is_preference: bool = False
    """Whether the constraint affects only speed, not correctness."""

    def is_violated_by(self, splits: SplitPoints, shape: TypeShape) -> bool:
        if self.innermost_counts is None:
            return True
        strides = get_strides((1,) * RANK + shape)
        return any(
            crosses_stride(splits, strides[count]) for count in self.innermost_counts
        ) or any(
            strides[index] < split_point < strides[index + 1]
            for index in self.unsplittable_indices
            for split_point in splits
        )


_ONNX_ORDER = OrderConstraint("requires ONNX order", "onnx")
_NO_LAYER = OrderConstraint("has no layer, so it requires ONNX order", "onnx", cause="no layer")
_CONTROL_FLOW = OrderConstraint(
    "passes tensors into and out of its body in ONNX order", "onnx", cause="control flow"
)
_UNRESOLVED_RESHAPE = OrderConstraint(
    "has a target shape that is known only at run time, so it requires ONNX order",
    "onnx",
    cause="unresolved",
)


class _OpConstraints(NamedTuple):
    constraints_by_value: Mapping[SSAValue, OrderConstraint | None]
    default_constraint: OrderConstraint | None
    """The constraint on the values that are not in `constraints_by_value`."""


def is_view(op: Operation) -> bool:
    """Whether `op` moves no data. An unresolved Reshape is excluded: it requires ONNX order."""
    return has_trait(op, ReshapeLike) and not isinstance(op, OperatorLayer)


class ConstraintAnalysis:
    """Derives and caches the constraints of the ops in `function`, which is not modified."""

    def __init__(self, function: FuncOp):
        self._function = function
        self._is_lowered = signature.is_lowered(function)
        self._constraints_by_op: dict[Operation, _OpConstraints] = {}

    def get_constraint(self, op: Operation, value: SSAValue) -> OrderConstraint | None:
        """Return the constraint of `op` on its operand or result `value`; None allows any order."""
        if op not in self._constraints_by_op:
            self._constraints_by_op[op] = self._derive_constraints(op)
        constraints_by_value, default_constraint = self._constraints_by_op[op]
        return constraints_by_value.get(value, default_constraint)

    @cached_property
    def _inferred_clone(self) -> tuple[dict[Operation, Operation], ShapeAnalysis]:
        """A map from ops to their clones, and the clone's shape analysis, which modifies types."""
        cloned_function = self._function.clone()
        return dict(zip(self._function.walk(), cloned_function.walk())), ShapeAnalysis(
            cloned_function
        )

    def _derive_constraints(self, op: Operation) -> _OpConstraints:
        if op.regions or op.name == "onnx.Yield":
            return _OpConstraints({}, _CONTROL_FLOW)
        try:
            if isinstance(op, Layer):
                return _derive_layer_constraints(op)
            if self._is_lowered:
                return _OpConstraints({}, _NO_LAYER)
            clones_by_op, facts = self._inferred_clone
            return _derive_onnx_constraints(op, clones_by_op[op], facts)
        except InputError:  # the passes report inconsistent shapes; the report must not fail
            return _OpConstraints({}, _ONNX_ORDER)


def _derive_onnx_constraints(
    op: Operation, cloned_op: Operation, facts: ShapeAnalysis
) -> _OpConstraints:
    rule = get_axis_rule(cloned_op, facts)
    if rule is None or not isinstance(cloned_op, OnnxOp):
        return _OpConstraints({}, _ONNX_ORDER)
    constraints_by_value = {}
    for value, axes in zip((*op.operands, *op.results), rule.tensors):
        if axes is not None and (shape := get_shape(value)) is not None:
            indices_by_label = _map_labels_to_indices(axes, shape, range(len(shape))[::-1])
            constraints_by_value[value] = _derive_tensor_constraint(
                cloned_op, rule, axes, indices_by_label, shape, False
            )
    return _OpConstraints(
        constraints_by_value, _ONNX_ORDER if any(constraints_by_value.values()) else None
    )


def _derive_layer_constraints(layer: Layer) -> _OpConstraints:
    if has_trait(layer, ReshapeLike):
        return _OpConstraints({}, None if is_view(layer) else _UNRESOLVED_RESHAPE)
    result, facts, origins_by_value = raise_single_layer(layer)
    # Skip the ops after the layer's main operator, such as a bias Add or a Reshape.
    while True:
        op = result.owner
        if not isinstance(op, OnnxOp) or not op.operands:
            return _OpConstraints({}, _ONNX_ORDER if isinstance(layer, OperatorLayer) else None)
        if not has_trait(op, ViewLike):
            if (rule := get_axis_rule(op, facts)) is None:
                return _OpConstraints({}, _ONNX_ORDER)
            if rule.unsplittable or rule.constraints[0].innermost:
                break
        result = op.input
    constraints_by_value = {}
    for onnx_value, axes in zip((*op.operands, *op.results), rule.tensors):
        if axes is None or (onnx_shape := get_shape(onnx_value)) is None:
            continue
        if onnx_value in origins_by_value:
            layer_value, slots = origins_by_value[onnx_value]
        elif onnx_value in (op.input, op.result):  # an intermediate value: align the last axes
            layer_value = layer.input if onnx_value is op.input else layer.result
            slots = tuple(range(RANK - len(onnx_shape), RANK))
        else:
            continue
        indices_by_label = _map_labels_to_indices(
            axes, onnx_shape, [RANK - 1 - slot for slot in slots]
        )
        shape = get_shape(layer_value) or ()
        constraints_by_value[layer_value] = _derive_tensor_constraint(
            op, rule, axes, indices_by_label, shape, True
        )
    return _OpConstraints(constraints_by_value, _ONNX_ORDER)


def _map_labels_to_indices(
    axes: Axes, shape: TypeShape, inner_indices: Sequence[int]
) -> dict[Label, list[int]]:
    """Map each label of `axes` to its inner indices. `inner_indices` is parallel to `shape`."""
    if len(axes) == len(shape):
        return {label: [inner_index] for (label, _), inner_index in zip(axes, inner_indices)}
    # `axes` is a reshape of the tensor, so labels and axes match where their strides overlap.
    label_strides = get_strides(convert_to_type_shape([size for _, size in axes]))
    axis_strides = get_strides(shape)
    return {
        label: [
            inner_index
            for axis_index, inner_index in enumerate(reversed(inner_indices))
            if max(axis_strides[axis_index], label_strides[label_index])
            < min(axis_strides[axis_index + 1], label_strides[label_index + 1])
        ]
        for label_index, (label, _) in enumerate(reversed(axes))
    }


def _get_innermost_blocks(
    constraint: LayoutConstraint, indices_by_label: Mapping[Label, list[int]]
) -> list[list[int]]:
    """Return the inner indices of each non-empty block of `constraint`, outermost first."""
    blocks = (
        [inner_index for label in block for inner_index in indices_by_label.get(label, ())]
        for block in constraint.innermost
    )
    return [block for block in blocks if block]


def _are_blocks_innermost(blocks: Sequence[Sequence[int]], shape: TypeShape) -> bool:
    """Whether `blocks` are the innermost axes of `shape`, in order. Unit axes are ignored."""
    non_unit_indices = [index for index, size in enumerate(reversed(shape)) if size != 1]
    ordered_indices = (index for block in reversed(blocks) for index in sorted(block))
    expected_indices = [
        index for index in dict.fromkeys(ordered_indices) if index in non_unit_indices
    ]
    return expected_indices == non_unit_indices[: len(expected_indices)]


def _derive_tensor_constraint(
    op: OnnxOp,
    rule: AxisRule,
    axes: Axes,
    indices_by_label: Mapping[Label, list[int]],
    shape: TypeShape,
    is_layer: bool,
) -> OrderConstraint | None:
    """Derive the constraint of `op` from the first alternative in `rule` that `shape` satisfies."""
    alternatives = rule.constraints if is_layer else rule.onnx_constraints
    blocks_by_alternative = [
        _get_innermost_blocks(constraint, indices_by_label) for constraint in alternatives
    ]
    blocks = next(
        (
            alternative_blocks
            for alternative_blocks in blocks_by_alternative
            if _are_blocks_innermost(alternative_blocks, shape)
        ),
        blocks_by_alternative[0],
    )
    unsplittable_indices = {
        index for label, _ in rule.unsplittable for index in indices_by_label.get(label, ())
    }
    if not blocks:
        if not unsplittable_indices:
            return None
        return OrderConstraint(
            describe_unsplittable_axis(op), None, (), tuple(unsplittable_indices)
        )
    is_preference = any(not constraint.innermost for constraint in alternatives)
    # `shared_labels` excludes the labels that the op contracts or creates.
    shared_labels = dict(rule.tensors[0] or ()).keys() & dict(rule.tensors[len(op.operands)] or ())
    can_fold_order = 0 not in unsplittable_indices and any(
        0 in indices_by_label[label] and label not in shared_labels for label, _ in axes
    )
    description, layout = describe_innermost_axes(
        op,
        rule,
        tuple(shape[-1 - index] for block in blocks for index in block),
        is_layer=is_layer,
        is_preference=is_preference,
        is_last_axis_unsplittable=0 in unsplittable_indices,
    )
    innermost_counts = tuple(max(block) + 1 for block in blocks if _has_non_unit_axis(block, shape))
    return OrderConstraint(
        description,
        layout,
        innermost_counts,
        tuple(unsplittable_indices),
        can_fold_order,
        "layer",
        is_preference,
    )


def _has_non_unit_axis(inner_indices: Sequence[int], shape: TypeShape) -> bool:
    return any(shape[-1 - index] != 1 for index in inner_indices)
