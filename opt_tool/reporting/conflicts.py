"""Searches each side of a transpose for the nearest node that prevents removing the transpose.

The search continues through every op that commutes with the transpose. Results are cached for each
visited step, so the total time of all searches is linear.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.core.permutations import is_identity, make_channels_last_perm
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.signature import Port
from opt_tool.model import is_transpose
from opt_tool.reporting.constraints import Cause, ConstraintAnalysis, OrderConstraint, is_view
from opt_tool.reporting.split_points import (
    SplitPoints,
    get_strides,
    map_splits_through_op,
    map_splits_through_reshape,
)

_MAX_PORT_SEARCH_STEPS = 200
"""The maximum number of steps in `find_port_sources`."""


class ConstraintSource(NamedTuple):
    """A node, input or output that constrains the axis order of the tensor `value`."""

    node: Operation | Port
    constraint: OrderConstraint
    value: SSAValue
    splits: SplitPoints


class _TensorStep(NamedTuple):
    value: SSAValue
    splits: SplitPoints
    """Empty if the split points could not be mapped. Every constraint then counts as violated."""


class _OpStep(NamedTuple):
    """A search step at an op. Keyed by shape, so that an op with many operands is visited once."""

    op: Operation
    shape: tuple[int | None, ...]
    splits: SplitPoints


type _Step = ConstraintSource | _TensorStep | _OpStep


class ConstraintSearch:
    def __init__(
        self,
        function: FuncOp,
        constraints: ConstraintAnalysis,
        *,
        includes_preferences: bool = True,
    ):
        """If `includes_preferences` is false, constraints that only affect speed are ignored."""
        self._includes_preferences = includes_preferences
        self._constraint_analysis = constraints
        self._terminator = signature.get_terminator(function)
        self._input_ports_by_value = {port.value: port for port in signature.get_inputs(function)}
        self._output_ports = signature.get_outputs(function)
        self._nearest_source_cache: dict[
            tuple[_TensorStep | _OpStep, bool], ConstraintSource | None
        ] = {}

    def find_source(
        self, value: SSAValue, splits: SplitPoints, is_upstream: bool
    ) -> ConstraintSource | None:
        """Return the source nearest to `value` whose constraint is violated by `splits`.

        If no constraint is violated, return the nearest source of any constraint.
        """
        violated_source = self._find_nearest_source(_TensorStep(value, splits), is_upstream)
        return violated_source or self._find_nearest_source(_TensorStep(value, ()), is_upstream)

    def _find_nearest_source(
        self, start_step: _TensorStep, is_upstream: bool
    ) -> ConstraintSource | None:
        """Search breadth-first from `start_step` in direction `is_upstream`, then in reverse."""
        forward_queue, branch_queue = deque[_Step]([start_step]), deque[_Step]()
        visited_steps, nearest_source = dict[object, _TensorStep | _OpStep](), None
        while nearest_source is None and (forward_queue or branch_queue):
            step = (forward_queue or branch_queue).popleft()
            if isinstance(step, ConstraintSource):
                nearest_source = step
            elif (step, is_upstream) in self._nearest_source_cache:
                nearest_source = self._nearest_source_cache[step, is_upstream]
            elif step[:-1] not in visited_steps:  # ignores the splits, so that cycles terminate
                visited_steps[step[:-1]] = step
                forward_queue.extend(self._get_successors(step, is_upstream))
                if step.splits:
                    branch_queue.extend(self._get_successors(step, not is_upstream))
        self._nearest_source_cache.update(
            ((step, is_upstream), nearest_source) for step in visited_steps.values()
        )
        return nearest_source

    def find_port_sources(
        self, transpose: Operation, value: SSAValue, splits: SplitPoints
    ) -> list[ConstraintSource]:
        """Return the ports that constrain the `value` side of `transpose`, or [] if any op does."""
        sources, worklist, visited_steps = (
            list[ConstraintSource](),
            list[_Step]([_TensorStep(value, splits)]),
            set[_Step](),
        )
        for step in worklist:
            if isinstance(step, ConstraintSource):
                if not isinstance(step.node, Port):
                    return []
                sources.append(step)
            elif step not in visited_steps:
                visited_steps.add(step)
                for successor in chain(
                    *(
                        self._get_successors(step, is_upstream, transpose)
                        for is_upstream in (True, False)
                    )
                ):
                    worklist.append(successor)
                    if len(worklist) > _MAX_PORT_SEARCH_STEPS:
                        return []
        return sources

    def _get_successors(
        self,
        step: _TensorStep | _OpStep,
        is_upstream: bool,
        start_transpose: Operation | None = None,
    ) -> Iterator[_Step]:
        """Yield the successors of `step`.

        If `start_transpose` is given, every other transpose is yielded as a `ConstraintSource`.
        """
        if isinstance(step, _OpStep):
            yield from _get_steps_out_of_op(step, is_upstream)
            return
        value, owner = step.value, step.value.owner
        if not is_upstream:
            for use in value.uses:
                if use.operation is self._terminator:
                    yield _make_port_source(self._output_ports[use.index], "output", step)
                else:
                    yield from self._get_steps_into_op(use.operation, step, start_transpose)
        elif value in self._input_ports_by_value:
            yield _make_port_source(self._input_ports_by_value[value], "input", step)
        elif (op := owner if isinstance(owner, Operation) else owner.parent_op()) is not None:
            yield from self._get_steps_into_op(op, step, start_transpose)

    def _get_steps_into_op(
        self, op: Operation, tensor_step: _TensorStep, start_transpose: Operation | None
    ) -> Iterator[_Step]:
        value, splits = tensor_step
        shape = get_shape(value) or ()
        if has_trait(op, ReadsShapeOnly) or op is start_transpose:
            return
        if is_transpose(op):
            if start_transpose is not None:
                yield ConstraintSource(op, OrderConstraint("transposes it"), *tensor_step)
            elif not splits:
                yield _OpStep(op, shape, ())
        elif is_view(op) and get_shape(op.results[0]) is not None:
            if value in (op.operands[0], op.results[0]):
                yield _OpStep(op, shape, splits)
        elif (constraint := self._get_constraint(op, value)) is None:
            yield _OpStep(op, shape, splits)
        elif not splits or constraint.is_violated_by(splits, shape):
            source_op = (op.parent_op() or op) if op.name == "onnx.Yield" else op
            yield ConstraintSource(source_op, constraint, *tensor_step)
        elif not (constraint.can_fold_order and splits[-1] <= get_strides(shape)[1]):
            yield _OpStep(op, shape, splits)

    def _get_constraint(self, op: Operation, value: SSAValue) -> OrderConstraint | None:
        """Return the constraint of `op` on `value`, or None if it is an ignored preference."""
        constraint = self._constraint_analysis.get_constraint(op, value)
        return (
            None
            if constraint and constraint.is_preference and not self._includes_preferences
            else constraint
        )


def _get_steps_out_of_op(step: _OpStep, is_upstream: bool) -> Iterator[_TensorStep]:
    op, shape, splits = step
    operands = op.operands[:1] if is_view(op) else op.operands
    for value in operands if is_upstream else op.results:
        value_shape = get_shape(value)
        if value_shape is None or is_weight(value) or _is_shape_value(value):
            continue
        mapped_splits = splits and (
            map_splits_through_reshape if is_view(op) else map_splits_through_op
        )(splits, shape, value_shape)
        if mapped_splits or not splits:
            yield _TensorStep(value, mapped_splits)


def _is_shape_value(value: SSAValue) -> bool:
    return isinstance(value, OpResult) and has_trait(value.op, ReadsShapeOnly)


def _make_port_source(port: Port, cause: Cause, tensor_step: _TensorStep) -> ConstraintSource:
    return ConstraintSource(
        port, OrderConstraint(f"is {describe_port_order(port)}", cause=cause), *tensor_step
    )


def describe_port_order(port: Port) -> str:
    perm = port.total_perm
    if is_identity(perm):
        return "in ONNX order"
    return (
        "channels-last"
        if perm == make_channels_last_perm(len(perm))
        else f"in the order {list(perm)}"
    )
