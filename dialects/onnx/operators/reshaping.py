"""Operators that reshape, transpose, repeat or fill a tensor, or read its shape."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_array
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import (
    Atom,
    Dim,
    Shape,
    are_dims_known_unequal,
    get_factors,
    make_max_dim,
    multiply_dims,
)
from opt_tool.dialects.core.tensors import (
    MAX_EXACT_FLOAT32_INTEGER,
    Array,
    DType,
    format_shape,
    get_static_shape,
)
from opt_tool.dialects.core.traits import ReshapeLike
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    AxisRule,
    make_axis_labels,
    make_axis_rule,
    normalize_axes,
)
from opt_tool.dialects.onnx.interfaces import (
    DTYPE_RULES,
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.op_traits import get_op_types
from opt_tool.dialects.onnx.operators.elementwise import broadcast_shapes
from opt_tool.dialects.onnx.ops import OnnxOp, producer


def get_optional_ints(op: OnnxOp, facts: ShapeContext, operand_name: str) -> tuple[int, ...] | None:
    """Return the elements of the constant operand `operand_name`, or None if it is omitted."""
    operand = op.get_optional_operand(operand_name)
    return None if operand is None else facts.require_ints(operand)


def _require_result_shape(op: OnnxOp) -> tuple[int, ...]:
    shape = get_static_shape(op.result)
    if shape is None:
        raise NotApplicable
    return shape


# Reshapes


def _is_reshape_resolved(op: OnnxOp, facts: ShapeContext) -> bool:
    """Whether the result shape is known without resolving 0 and -1 elements at run time."""
    return not any(
        facts.introduces_symbol(op.result, size) for size in facts.require_shape(op.result)
    )


def _resolve_symbolic_target_size(
    op: OnnxOp, facts: ShapeContext, target_shape: Shape, axis: int
) -> Dim | None:
    """Return the result size for the symbolic `target_shape[axis]`; 0 copies the input size."""
    input_shape, size = facts.get_shape(op.input), target_shape[axis]
    if input_shape is None:
        return None
    if axis >= len(input_shape):
        return size
    # A `size` of 0 copies `input_shape[axis]`, so `size` is the result if `size == 0` implies
    # `input_shape[axis] == 0`. If all other target sizes are positive, it suffices that `size == 0`
    # implies an empty input.
    other_monomials = (get_factors(dim) for index, dim in enumerate(target_shape) if index != axis)
    are_other_dims_positive = all(
        monomial.coefficient > 0
        and all(_is_atom_positive(atom, op, facts) for atom in monomial.atoms)
        for monomial in other_monomials
    )
    zeroing_atoms = _find_zeroing_atoms(
        multiply_dims(input_shape) if are_other_dims_positive else input_shape[axis]
    )
    if all(
        atom in zeroing_atoms or _is_atom_positive(atom, op, facts)
        for atom in get_factors(size).atoms
    ):
        return size
    return make_max_dim(size, input_shape[axis] - input_shape[axis] * size)


def _find_zeroing_atoms(size: Dim) -> set[Atom]:
    """Return the factors and broadcast arguments of `size`; `size` is 0 if any of them is 0."""
    zeroing_atoms, worklist = set[Atom](), [size]
    while worklist:
        for atom in set(get_factors(worklist.pop()).atoms) - zeroing_atoms:
            zeroing_atoms.add(atom)
            if atom.kind == "symbol" and atom.arguments[0] == "broadcast":
                worklist += atom.arguments[1:]
    return zeroing_atoms


def _is_atom_positive(atom: Atom, op: OnnxOp, facts: ShapeContext) -> bool:
    """Whether `atom` is positive, structurally or as a spatial size of a Conv before `op`."""
    has_lower_bound = atom.kind == "max" or (atom.kind == "sum" and atom.is_non_negative)
    if has_lower_bound and any(
        isinstance(argument, int) and argument > 0 for argument in atom.arguments
    ):
        return True
    symbol_source = facts.symbol_sources.get(atom)
    if symbol_source is None or symbol_source.is_element or symbol_source.source_index < 2:
        return False
    conv = producer(symbol_source.value, "Conv")
    return conv is not None and conv.parent is not None and conv.parent.is_ancestor(op)


@SHAPE_RULES("Reshape")
def _infer_reshape_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    input_shape, target_shape = (
        facts.get_shape(op.input),
        facts.require_dims(op.get_operand("shape")),
    )
    reshape_error = InputError(
        f"cannot reshape {format_shape(input_shape)} to {format_shape(target_shape)}", op
    )
    result_shape: list[Dim | None] = []
    for axis, size in enumerate(target_shape):
        if size == 0 and not op.get_attribute("allowzero"):
            if input_shape is not None and axis >= len(input_shape):
                raise reshape_error
            result_shape.append(input_shape and input_shape[axis])  # type: ignore[arg-type]
        elif isinstance(size, int) and (size < -1 or (size == -1 and target_shape.count(-1) > 1)):
            raise reshape_error
        elif not facts.is_non_negative(size):
            result_shape.append(None)
        elif isinstance(size, int) or op.get_attribute("allowzero"):
            result_shape.append(size)
        else:
            result_shape.append(_resolve_symbolic_target_size(op, facts, target_shape, axis))
    known_dims = [size for size in result_shape if size is not None]
    if input_shape is not None and len(known_dims) == len(result_shape) - 1 and -1 in target_shape:
        if multiply_dims(known_dims) == 0:
            return [result_shape]
        result_shape[target_shape.index(-1)] = multiply_dims(input_shape) // multiply_dims(
            known_dims
        )
        known_dims = [size for size in result_shape if size is not None]
    if (
        input_shape is not None
        and len(known_dims) == len(result_shape)
        and are_dims_known_unequal(multiply_dims(input_shape), multiply_dims(known_dims))
    ):
        raise reshape_error
    return [result_shape]


@SHAPE_RULES("Flatten")
def _infer_flatten_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape, axis = facts.get_shape(op.input), op.get_attribute("axis")
    if shape is None:
        return [(None, None)]
    if abs(axis) > len(shape):
        raise InputError(f"axis {axis} is out of range for rank {len(shape)}", op)
    return [(multiply_dims(shape[:axis]), multiply_dims(shape[axis:]))]


@SHAPE_RULES("Squeeze")
def _infer_squeeze_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    axes = get_optional_ints(op, facts, "axes")
    if not axes:
        if get_static_shape(op.input) is None:
            raise NotApplicable
        return [[size for size in shape if size != 1]]
    squeezed_axes = normalize_axes(op, dict.fromkeys(axes), len(shape))
    if any(are_dims_known_unequal(shape[axis], 1) for axis in squeezed_axes):
        raise InputError(
            f"cannot squeeze axes {list(axes)} of input shape {format_shape(shape)}", op
        )
    return [[size for axis, size in enumerate(shape) if axis not in squeezed_axes]]


@SHAPE_RULES("Unsqueeze")
def _infer_unsqueeze_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape, axes = list(facts.require_shape(op.input)), facts.require_ints(op.get_operand("axes"))
    for axis in sorted(normalize_axes(op, axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return [shape]


@FOLD_RULES(*get_op_types(ReshapeLike))
@SIZE_RULES(*get_op_types(ReshapeLike))
def _fold_reshape(op: OnnxOp, facts: ShapeContext, x: Array, *_: Array) -> Any:
    return x.reshape(_require_result_shape(op))


@AXIS_RULES(*(op_type for op_type in get_op_types(ReshapeLike) if op_type != "Identity"))
def _make_reshape_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    input_shape, result_shape = facts.require_shape(op.input), facts.require_shape(op.result)
    if not _is_reshape_resolved(op, facts):
        return None
    if multiply_dims(input_shape) == multiply_dims(result_shape):
        flat_axes = (("flat", multiply_dims(input_shape)),)
        return make_axis_rule(op, facts, [flat_axes], [flat_axes], ["flat"])
    # The element counts are not provably equal, so only a common prefix and suffix correspond.
    prefix_length = _get_common_prefix_length(input_shape, result_shape)
    suffix_length = _get_common_prefix_length(
        input_shape[prefix_length:][::-1], result_shape[prefix_length:][::-1]
    )
    labels = ["prefix", "middle", "suffix"]

    def make_axes(shape: Shape) -> tuple[tuple[str, Dim], ...]:
        suffix_start = len(shape) - suffix_length
        return tuple(
            zip(
                labels,
                map(
                    multiply_dims,
                    (
                        shape[:prefix_length],
                        shape[prefix_length:suffix_start],
                        shape[suffix_start:],
                    ),
                ),
            )
        )

    return make_axis_rule(
        op,
        facts,
        [make_axes(input_shape)],
        [make_axes(result_shape)],
        labels,
        unsplittable=["middle"],
    )


def _get_common_prefix_length(lhs_shape: Shape, rhs_shape: Shape) -> int:
    mismatch_indices = (
        index
        for index, (lhs_size, rhs_size) in enumerate(zip(lhs_shape, rhs_shape))
        if lhs_size != rhs_size
    )
    return next(mismatch_indices, min(len(lhs_shape), len(rhs_shape)))


# Transpose


def get_permutation(op: OnnxOp, rank: int) -> tuple[int, ...]:
    perm: tuple[int, ...] | None = op.get_attribute("perm")
    if perm is None:
        return tuple(reversed(range(rank)))
    if sorted(perm) != list(range(rank)):
        raise InputError(f"perm {list(perm)} is not a permutation of {rank} axes", op)
    return perm


@SHAPE_RULES("Transpose")
def _infer_transpose_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.get_shape(op.input)
    if shape is None:
        return [op.get_attribute("perm") and [None] * len(op.get_attribute("perm"))]
    return [[shape[axis] for axis in get_permutation(op, len(shape))]]


@FOLD_RULES("Transpose")
@SIZE_RULES("Transpose")
def _fold_transpose(op: OnnxOp, facts: ShapeContext, x: Array) -> Any:
    return x.transpose(get_permutation(op, x.ndim))


@AXIS_RULES("Transpose")
def _make_transpose_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    return make_axis_rule(
        op, facts, [labels], [[labels[axis] for axis in get_permutation(op, len(labels))]], labels
    )


# Repetition


def _require_size_operand(op: OnnxOp, facts: ShapeContext, operand_name: str) -> Shape:
    """Return the elements of operand `operand_name`, a vector of non-negative integers."""
    operand = op.get_operand(operand_name)
    sizes = facts.require_dims(operand)
    if facts.get_rank(operand) not in (None, 0, 1):
        raise InputError(f"operand '{operand_name}' must have rank 1, got {operand.type}", op)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InputError(
            f"operand '{operand_name}' must not be negative, got {format_shape(sizes)}", op
        )
    return sizes


@SHAPE_RULES("Expand")
def _infer_expand_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [
        broadcast_shapes(
            op, (facts.require_shape(op.input), _require_size_operand(op, facts, "shape"))
        )
    ]


@FOLD_RULES("Expand")
@SIZE_RULES("Expand")
def _fold_expand(op: OnnxOp, facts: ShapeContext, x: Array, shape: Array) -> Any:
    return np.broadcast_to(x, _require_result_shape(op))


@AXIS_RULES("Expand")
def _make_expand_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_shape(op.result)))
    facts.require_dims(op.get_operand("shape"))  # raises NotApplicable if the rank is unknown
    return make_axis_rule(op, facts, [labels], [labels], labels)


@SHAPE_RULES("Tile")
def _infer_tile_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape, repeats = facts.require_shape(op.input), _require_size_operand(op, facts, "repeats")
    if len(repeats) != len(shape):
        raise InputError(
            f"operand 'repeats' has {len(repeats)} elements, expected {len(shape)}", op
        )
    return [[size * repeat_count for size, repeat_count in zip(shape, repeats)]]


@FOLD_RULES("Tile")
def _fold_tile(op: OnnxOp, facts: ShapeContext, x: Array, repeats: Array) -> Any:
    return np.tile(x, repeats)


@AXIS_RULES("Tile")
def _make_tile_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    repeats = facts.require_dims(op.get_operand("repeats"))
    labels = make_axis_labels(len(repeats))
    tiled_labels = [label for label, repeat_count in zip(labels, repeats) if repeat_count != 1]
    return make_axis_rule(op, facts, [labels], [labels], labels, unsplittable=tiled_labels)


def get_fill_value(op: OnnxOp) -> Array:
    """Return the scalar fill value of the ConstantOfShape `op`."""
    value = op.properties.get("value")
    if value is not None and get_array(value).size != 1:
        raise InputError(
            f"attribute 'value' must have one element, got {get_array(value).size}", op
        )
    return np.zeros((), np.float32) if value is None else get_array(value).reshape(())


@DTYPE_RULES("ConstantOfShape")
def _infer_fill_dtype(op: OnnxOp, facts: ShapeContext) -> DType:
    return get_fill_value(op).dtype


@SHAPE_RULES("ConstantOfShape")
def _infer_fill_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [_require_size_operand(op, facts, "input")]


@FOLD_RULES("ConstantOfShape")
def _fold_fill(op: OnnxOp, facts: ShapeContext, shape: Array) -> Any:
    return np.broadcast_to(get_fill_value(op), _require_result_shape(op))


@AXIS_RULES("ConstantOfShape")
def _make_fill_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_dims(op.input)))
    return make_axis_rule(op, facts, [], [labels], labels)


# Shape, Size and Range


def _get_selected_dims(op: OnnxOp, facts: ShapeContext) -> Shape:
    return facts.require_shape(op.input)[op.get_attribute("start") : op.get_attribute("end")]


@SHAPE_RULES("Shape")
def _infer_shape_op_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [(None if facts.get_rank(op.input) is None else len(_get_selected_dims(op, facts)),)]


@FOLD_RULES("Shape")
@SIZE_RULES("Shape")
def _fold_shape(op: OnnxOp, facts: ShapeContext, x: Array | None) -> Any:
    return np.array(_get_selected_dims(op, facts), object)


@SHAPE_RULES("Size")
def _infer_size_op_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [()]


@FOLD_RULES("Size")
@SIZE_RULES("Size")
def _fold_size(op: OnnxOp, facts: ShapeContext, x: Array | None) -> Any:
    return np.array(multiply_dims(facts.require_shape(op.input)), object)


def _require_integer(value: SSAValue, facts: ShapeContext) -> int:
    array = facts.get_constant(value)
    if array is None or not float(array.flat[0]).is_integer():
        raise NotApplicable
    return int(array.flat[0])


@SHAPE_RULES("Range")
def _infer_range_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    try:
        if facts.require_dtype(op.input).kind == "f":
            start, limit, delta = (_require_integer(operand, facts) for operand in op.operands)
            return [(len(range(start, limit, delta)),)]
        (start_dim,), (limit_dim,), (step,) = map(facts.require_dims, op.operands)
    except NotApplicable, ValueError:
        return [(None,)]
    if not isinstance(step, int) or step == 0:
        return [(None,)]
    span = (limit_dim - start_dim) * (1 if step > 0 else -1)
    if isinstance(span, int):
        span = max(span, 0)
    return [((span + abs(step) - 1) // abs(step) if facts.is_non_negative(span) else None,)]


@FOLD_RULES("Range")
def _fold_range(op: OnnxOp, facts: ShapeContext, start: Array, limit: Array, delta: Array) -> Any:
    (element_count,) = _require_result_shape(op)
    range_elements = start.item() + np.arange(element_count) * delta.item()
    is_exact = start.dtype.kind == "i" or (
        start.dtype.itemsize >= 4 and np.all(abs(range_elements) < MAX_EXACT_FLOAT32_INTEGER)
    )
    if not is_exact:
        raise NotApplicable  # runtimes accumulate `delta`, which rounds differently
    return range_elements
