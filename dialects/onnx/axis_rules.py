"""Axis rules: how the axes of an op's operands and results correspond, as in an einsum.

Axes with the same label are iterated together. An op computes the same result in any order of its
labels, provided that all of its tensors use that order. An axis may also be split into factors that
are reordered, unless its label is unsplittable. Layout constraints list the orders that a layer
supports.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from math import gcd
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Dim, get_factors
from opt_tool.dialects.onnx.interfaces import NotApplicable, RuleRegistry, ShapeContext
from opt_tool.dialects.onnx.ops import OnnxOp

type Label = str
type Axes = tuple[tuple[Label, Dim], ...]
"""The label and size of each axis, outermost first. May describe a reshape of the tensor."""


class Penalty(Enum):
    """The reason that a layout is suboptimal. The target profile sets each penalty's cost."""

    NONE = auto()
    SWAPPED_OPERANDS = auto()
    TRANSPOSED_RHS = auto()
    SWAPPED_AND_TRANSPOSED = auto()
    PER_HEAD_MATMUL = auto()
    WEIGHTS_AS_LHS = auto()
    CONV_AS_DENSE = auto()
    STRIDED_AXIS = auto()
    """A softmax or norm along an axis that is not the innermost."""
    CRD_MODE = auto()
    HIDDEN_TRANSPOSE = auto()
    """The operator transposes internally, and costs as much as a transpose."""


class LayoutConstraint(NamedTuple):
    """Matches the orders that end with the label groups `innermost`, after any other labels."""

    innermost: tuple[tuple[Label, ...], ...] = ()
    penalty: Penalty = Penalty.NONE
    name: str = ""
    """Selects the layer, or its mode, in lowering."""
    hoisted_label: Label | None = None
    """A label whose last contiguous factors are innermost, and whose other factors are outermost.
    """


def require_innermost_labels(
    *labels: Label, penalty: Penalty = Penalty.NONE, name: str = ""
) -> LayoutConstraint:
    return LayoutConstraint(tuple((label,) for label in labels), penalty, name)


ANY_ORDER = (LayoutConstraint(),)


def prefer_innermost_labels(*labels: Label) -> tuple[LayoutConstraint, ...]:
    """Return constraints that allow any order, with a penalty unless `labels` are innermost."""
    return (LayoutConstraint((labels,)), LayoutConstraint(penalty=Penalty.STRIDED_AXIS))


class AxisRule(NamedTuple):
    tensors: tuple[Axes | None, ...]
    """The axes of the operands, then of the results. None for a parameter or omitted operand."""
    label_order: tuple[Label, ...]
    """The label order of the original ONNX op."""
    unsplittable: tuple[tuple[Label, int], ...]
    """(label, granularity) pairs.

    An axis may be split only at an inner size that divides the granularity.
    """
    constraints: tuple[LayoutConstraint, ...]
    onnx_constraints: tuple[LayoutConstraint, ...]
    """The layouts that a standard ONNX operator supports."""


AXIS_RULES: RuleRegistry[Callable[[OnnxOp, ShapeContext], AxisRule | None]] = RuleRegistry()
"""Relates the axes of operands and results. A rule returns None if no layer supports the op."""


def make_axis_labels(rank: int) -> list[Label]:
    return [str(axis) for axis in range(rank)]


def make_axis_rule(
    op: OnnxOp,
    facts: ShapeContext,
    operand_labels: Sequence[Sequence[Label] | Axes | None],
    result_labels: Sequence[Sequence[Label] | Axes | None],
    label_order: Sequence[Label],
    *,
    unsplittable: Iterable[Label] = (),
    granularities: Mapping[Label, int] = {},
    constraints: tuple[LayoutConstraint, ...] = ANY_ORDER,
    onnx_constraints: tuple[LayoutConstraint, ...] | None = None,
) -> AxisRule:
    """Build the rule of `op`. As in broadcasting, a lower-rank tensor has the trailing labels."""
    tensor_axes = [
        *(
            _make_axes(facts, op.get_optional_operand(index), _get_labels(operand_labels, index))
            for index in range(len(op.operands))
        ),
        *(
            _make_axes(facts, op.get_optional_result(index), _get_labels(result_labels, index))
            for index in range(len(op.results))
        ),
    ]
    granularity_by_label = dict.fromkeys(unsplittable, 1) | dict(granularities)
    size_by_label: dict[Label, Dim] = {}
    for axes in tensor_axes:
        for label, size in axes or ():
            # Sizes that are not provably equal have no common factors, and may broadcast.
            if size != 1 and size_by_label.setdefault(label, size) != size:
                granularity_by_label.setdefault(label, 1)
            if label in granularities:
                granularity_by_label[label] = gcd(
                    granularity_by_label[label], get_factors(size).coefficient
                )
    return AxisRule(
        tuple(tensor_axes),
        tuple(label_order),
        tuple(granularity_by_label.items()),
        constraints,
        onnx_constraints or constraints,
    )


def make_unconstrained_rule(op: OnnxOp, facts: ShapeContext, operand_count: int) -> AxisRule:
    """Build a rule that allows any axis order in a layer, and only the original order in ONNX."""
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    operand_labels, onnx_constraints = (
        [labels] * operand_count,
        (require_innermost_labels(*labels),),
    )
    return make_axis_rule(
        op,
        facts,
        operand_labels,
        [labels],
        labels,
        unsplittable=labels,
        onnx_constraints=onnx_constraints,
    )


def _get_labels(
    labels_per_tensor: Sequence[Sequence[Label] | Axes | None], index: int
) -> Sequence[Label] | Axes | None:
    return labels_per_tensor[index] if index < len(labels_per_tensor) else None


def _make_axes(
    facts: ShapeContext, value: SSAValue | None, labels: Sequence[Label] | Axes | None
) -> Axes | None:
    if value is None or labels is None:
        return None
    if labels and isinstance(labels[0], tuple):
        return tuple(labels)  # type: ignore[arg-type]
    shape = facts.require_shape(value)
    if len(shape) > len(labels):
        if any(size != 1 for size in shape[: len(shape) - len(labels)]):
            raise NotApplicable
        shape = shape[len(shape) - len(labels) :]
    return tuple(zip(labels[len(labels) - len(shape) :], shape))  # type: ignore[arg-type]


def normalize_axis(op: OnnxOp, axis: int, rank: int) -> int:
    """Convert `axis` in [-rank, rank) to a non-negative index."""
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for rank {rank}", op)
    return axis % rank


def normalize_axes(op: OnnxOp, axes: Iterable[int], rank: int) -> list[int]:
    normalized_axes = [normalize_axis(op, axis, rank) for axis in axes]
    if len(set(normalized_axes)) != len(normalized_axes):
        raise InputError(f"axes {normalized_axes} contain a duplicate", op)
    return normalized_axes
