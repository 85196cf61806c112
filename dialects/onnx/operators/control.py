"""Shape inference through If, Loop and Scan."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Atom, Dim, SymbolicDim
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.axis_rules import normalize_axis
from opt_tool.dialects.onnx.interfaces import InferredShape, ShapeContext
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.types import OptType

CONTROL_FLOW_OPS = ("If", "Loop", "Scan")

_MAX_SPECULATION_DEPTH = 3
"""The maximum loop nesting depth at which carried shapes are inferred speculatively.

A loop body may be inferred several times, so inference time is exponential in the depth.
"""


def get_yielded_values(block: Block) -> Sequence[SSAValue]:
    assert block.last_op is not None
    return block.last_op.operands


def infer_regions(op: Operation, facts: ShapeContext) -> None:
    if not isinstance(op, OnnxOp) or op.op_type not in CONTROL_FLOW_OPS:
        for region in op.regions:
            _infer_body_types(region.block, facts)
    elif op.op_type == "If":
        _infer_if_types(op, facts)
    else:
        (_infer_loop_types if op.op_type == "Loop" else _infer_scan_types)(op, facts)


def _infer_body_types(block: Block, facts: ShapeContext) -> None:
    with facts.enter_region():
        facts.infer_block(block)


def _join_shapes(lhs_shape: InferredShape, rhs_shape: InferredShape) -> InferredShape:
    if lhs_shape is None or rhs_shape is None or len(lhs_shape) != len(rhs_shape):
        return None
    return tuple(
        lhs_size if lhs_size == rhs_size else None
        for lhs_size, rhs_size in zip(lhs_shape, rhs_shape)
    )


def drop_local_dims(shape: InferredShape, block: Block, facts: ShapeContext) -> InferredShape:
    """Return `shape` with None for each dimension whose source is defined inside `block`."""

    def is_visible_outside(size: Dim | None) -> bool:
        worklist, visited_atoms = [size], set[Atom]()
        while worklist:
            dim = worklist.pop()
            for atom in set(dim.atoms) - visited_atoms if isinstance(dim, SymbolicDim) else ():
                visited_atoms.add(atom)
                symbol_source = facts.symbol_sources.get(atom)
                if symbol_source is not None and not block.is_ancestor(symbol_source.value.owner):
                    continue
                if atom.kind == "symbol":
                    return False
                worklist += atom.arguments
        return True

    return shape and tuple(size if is_visible_outside(size) else None for size in shape)


def _infer_if_types(op: OnnxOp, facts: ShapeContext) -> None:
    blocks = [region.block for region in op.regions]
    if any(block.args or len(get_yielded_values(block)) != len(op.results) for block in blocks):
        raise InputError(
            f"each branch must have no arguments and yield {len(op.results)} values,"
            f" got argument counts {[len(block.args) for block in blocks]}"
            f" and yield counts {[len(get_yielded_values(block)) for block in blocks]}",
            op,
        )
    for block in blocks:
        _infer_body_types(block, facts)
    for index, result in enumerate(op.results):
        yielded_values = [get_yielded_values(block)[index] for block in blocks]
        then_shape, else_shape = (
            drop_local_dims(facts.get_shape(value), block, facts)
            for value, block in zip(yielded_values, blocks)
        )
        for value in yielded_values:
            facts.refine_type(result, value.type, _join_shapes(then_shape, else_shape))


def _infer_carried_shapes(
    op: OnnxOp, facts: ShapeContext, initial_values: Sequence[SSAValue], first_carried_index: int
) -> list[InferredShape]:
    """Infer a loop body to a fixed point, and return the invariant shapes of the carried values.

    `first_carried_index` indexes the first carried block argument: 2 for Loop and 0 for Scan.
    """
    body = op.regions[0].block
    carried_arguments = body.args[first_carried_index : first_carried_index + len(initial_values)]
    assumed_shapes: list[InferredShape] = [
        facts.get_shape(value) if facts.region_depth < _MAX_SPECULATION_DEPTH else None
        for value in initial_values
    ]
    body_values = [
        *carried_arguments,
        *(value for nested_op in body.walk() for value in _get_defined_values(nested_op)),
    ]
    declared_types = [value.type for value in body_values]
    while True:
        for argument, value, shape in zip(carried_arguments, initial_values, assumed_shapes):
            facts.refine_type(argument, value.type, shape)
        try:
            _infer_body_types(body, facts)
            yielded_shapes: list[InferredShape] = [
                facts.get_shape(value)
                for value in get_yielded_values(body)[max(first_carried_index - 1, 0) :]
            ]
        except InputError:
            if all(shape is None for shape in assumed_shapes):
                raise
            yielded_shapes = [None] * len(assumed_shapes)
        invariant_shapes = [
            _keep_invariant_dims(assumed_shape, facts.get_shape(argument), yielded_shape)
            for assumed_shape, argument, yielded_shape in zip(
                assumed_shapes, carried_arguments, yielded_shapes
            )
        ]
        if invariant_shapes == assumed_shapes:
            return assumed_shapes
        assumed_shapes = invariant_shapes
        for value, type in zip(body_values, declared_types):  # roll back the speculative inference
            set_type(value, type)
            facts.invalidate_value(value)


def _keep_invariant_dims(
    assumed_shape: InferredShape, argument_shape: InferredShape, yielded_shape: InferredShape
) -> InferredShape:
    joined_shape = _join_shapes(argument_shape, yielded_shape)
    if assumed_shape is None or joined_shape is None:
        return None
    return tuple(
        None if joined_size is None else size
        for size, joined_size in zip(assumed_shape, joined_shape)
    )


def _get_defined_values(op: Operation) -> list[SSAValue]:
    return [*op.results, *(argument for region in op.regions for argument in region.block.args)]


def _make_body_error(op: OnnxOp) -> InputError:
    body = op.regions[0].block
    return InputError(
        f"a body with {len(body.args)} arguments and {len(get_yielded_values(body))} yielded values"
        f" does not match {len(op.operands)} operands and {len(op.results)} results",
        op,
    )


def _infer_loop_types(op: OnnxOp, facts: ShapeContext) -> None:
    body, initial_values = op.regions[0].block, op.operands[2:]
    if len(body.args) != 2 + len(initial_values) or len(get_yielded_values(body)) != 1 + len(
        op.results
    ):
        raise _make_body_error(op)
    carried_shapes = _infer_carried_shapes(op, facts, initial_values, 2)
    for result, value, yielded_value, shape in zip(
        op.results, initial_values, get_yielded_values(body)[1:], carried_shapes
    ):
        # The initial value may be an optional while the body yields its element type.
        facts.refine_type(
            result, (yielded_value if isinstance(value.type, OptType) else value).type, shape
        )
    trip_count = get_trip_count(op, facts)
    for result, value in zip(
        op.results[len(initial_values) :], get_yielded_values(body)[1 + len(initial_values) :]
    ):
        # After zero iterations, a runtime may return any empty shape for this result.
        shape = drop_local_dims(facts.get_shape(value), body, facts)
        facts.refine_type(result, value.type, None if shape is None else (trip_count, *shape))


def get_trip_count(op: OnnxOp, facts: ShapeContext) -> int | None:
    """Return the iteration count of the Loop `op`; None if dynamic or `op` may exit early."""
    body, max_trip_count = op.regions[0].block, facts.get_constant(op.get_optional_operand("M"))
    next_condition = get_yielded_values(body)[0]
    if identity := producer(next_condition, "Identity"):
        next_condition = identity.input

    def is_constant_true(value: SSAValue | None) -> bool:
        array = facts.get_constant(value)
        return array is not None and array.size == 1 and bool(array.item())

    is_initially_true = (condition := op.get_optional_operand("cond")) is None or is_constant_true(
        condition
    )
    if max_trip_count is None or max_trip_count.size != 1 or not is_initially_true:
        return None
    return (
        int(max_trip_count.item())
        if max_trip_count > 0
        and (next_condition is body.args[1] or is_constant_true(next_condition))
        else None
    )


def _infer_scan_types(op: OnnxOp, facts: ShapeContext) -> None:
    body, state_count = op.regions[0].block, len(op.operands) - op.get_attribute("num_scan_inputs")
    has_valid_body = len(body.args) == len(op.operands) and len(get_yielded_values(body)) == len(
        op.results
    )
    if not has_valid_body or not 0 <= state_count <= len(op.results):
        raise _make_body_error(op)
    sequence_length: Dim | None = None
    input_axes = op.get_attribute("scan_input_axes") or [0] * len(op.operands)
    for argument, value, axis in zip(
        body.args[state_count:], op.operands[state_count:], input_axes
    ):
        slice_shape = list(facts.get_shape(value) or ())
        if slice_shape:
            sequence_length = slice_shape.pop(normalize_axis(op, axis, len(slice_shape)))
        facts.refine_type(
            argument, value.type, None if facts.get_rank(value) is None else slice_shape
        )
    state_shapes = _infer_carried_shapes(op, facts, op.operands[:state_count], 0)
    for result, value, shape in zip(op.results, op.operands, state_shapes):
        facts.refine_type(result, value.type, shape)
    output_axes = op.get_attribute("scan_output_axes") or [0] * len(op.results)
    for result, value, axis in zip(
        op.results[state_count:], get_yielded_values(body)[state_count:], output_axes
    ):
        shape = drop_local_dims(facts.get_shape(value), body, facts)
        if shape is not None and get_tensor_spec(value.type):
            axis = normalize_axis(op, axis, len(shape) + 1)
            shape = (*shape[:axis], sequence_length, *shape[axis:])
        facts.refine_type(result, value.type, shape)
