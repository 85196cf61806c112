"""The axis order of an op, which determines the memory layouts of all its tensors.

An order lists factors of the labels of the op's axis rule, outermost first, and prints as index
arithmetic. `n h w c` is channels-last; `n h w c%2 c/2` also stores the even channels first.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.core.dims import (
    Dim,
    divide_dims_exactly,
    estimate_size,
    get_factors,
    make_monomial,
    multiply_dims,
)
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.core.xdsl_compat import get_operands
from opt_tool.dialects.onnx.axis_rules import AXIS_RULES, Axes, AxisRule, Label, LayoutConstraint
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.layout.layouts import Layout, get_strides, make_layout, refine_layout

LAYOUT_ATTR = "onnx.layout"
"""The attribute that records an op's order, or the axis order of an input or output."""

MIN_RUN_LENGTH = 16
"""The minimum length of the contiguous runs that a slice or concat interleaves.

With shorter runs, the op is as slow as a transpose.
"""


class AxisFactor(NamedTuple):
    """The index term `label // stride % size`. A label's most significant factor has size None."""

    label: Label
    stride: Dim = 1
    size: Dim | None = None

    def get_size(self, axis_size: Dim) -> Dim:
        if axis_size == 1:
            return 1
        size = divide_dims_exactly(axis_size, self.stride) if self.size is None else self.size
        assert size is not None
        return size


type Order = tuple[AxisFactor, ...]


def is_slottable(value: SSAValue) -> bool:
    """Return whether `value` can be a layer operand.

    A layer operand is a ranked, non-empty tensor of a NumPy numeric type, bool or bfloat16.
    """
    spec = get_tensor_spec(value.type)
    if spec is None or spec.shape is None or 0 in spec.shape:
        return False
    return (
        spec.dtype.isbuiltin == 1 and spec.dtype.kind in "biuf"
    ) or spec.dtype.name == "bfloat16"


def has_layout(value: SSAValue) -> bool:
    """Return whether the solver assigns `value` a layout. Weights are permuted at compile time."""
    return is_slottable(value) and not is_weight(value)


def get_axis_rule(op: Operation, facts: ShapeAnalysis) -> AxisRule | None:
    if not isinstance(op, OnnxOp) or op.op_type not in AXIS_RULES:
        return None
    try:
        rule = AXIS_RULES[op.op_type](op, facts)
    except NotApplicable:
        return None
    if rule is not None:
        for value, axes in zip((*get_operands(op), *op.results), rule.tensors):
            if axes is not None and not is_slottable(value):
                return None
    return rule


def get_onnx_order(rule: AxisRule) -> Order:
    return tuple(map(AxisFactor, rule.label_order))


def get_label_sizes(rule: AxisRule) -> dict[Label, Dim]:
    """Return the size of each label of `rule`.

    If the size of a label differs between tensors, use the last non-unit size.
    """
    label_sizes: dict[Label, Dim] = dict.fromkeys(rule.label_order, 1)
    for axes in dict.fromkeys(rule.tensors):
        label_sizes.update((label, size) for label, size in axes or () if size != 1)
    return label_sizes


@lru_cache(maxsize=1 << 14)
def get_layout(axes: Axes, axis_order: Order) -> Layout:
    """Return the layout of a tensor with `axes` under `axis_order`."""
    strides = get_strides([size for _, size in axes])
    size_and_stride_by_label = {
        label: (size, stride) for (label, size), stride in zip(axes, strides) if size != 1
    }
    return make_layout(
        (
            factor.get_size(size_and_stride_by_label[factor.label][0]),
            factor.stride * size_and_stride_by_label[factor.label][1],
        )
        for factor in axis_order
        if factor.label in size_and_stride_by_label
    )


@lru_cache(maxsize=1 << 14)
def get_axis_factors(axes: Axes, layout: Layout) -> Order | None:
    """Invert `get_layout`. Return None if `layout` cannot be split at the boundaries of `axes`."""
    axes = tuple((label, size) for label, size in axes if size != 1)
    strides = get_strides([size for _, size in axes])
    layout_factors = refine_layout(layout, multiply_dims(size for _, size in axes), strides)
    if layout_factors is None:
        return None
    axis_factors = []
    for size, stride in layout_factors if axes else ():
        for (label, axis_size), axis_stride in zip(axes, strides):
            if (relative_stride := divide_dims_exactly(stride, axis_stride)) is not None:
                axis_factors.append(
                    AxisFactor(
                        label,
                        relative_stride,
                        None if relative_stride * size == axis_size else size,
                    )
                )
                break
    return tuple(axis_factors)


@lru_cache(maxsize=1 << 14)
def complete_order(partial_order: Order, base_order: Order) -> Order:
    """Insert each label missing from `partial_order` after its predecessor in `base_order`."""
    present_labels = {factor.label for factor in partial_order}
    factors = list(partial_order)
    insert_index = 0
    for factor in base_order:
        if factor.label not in present_labels:
            factors.insert(insert_index, factor)
            insert_index += 1
        elif factor in factors:
            insert_index = factors.index(factor) + 1
        else:
            insert_index = (
                max(
                    factor_index
                    for factor_index, other_factor in enumerate(factors)
                    if other_factor.label == factor.label
                )
                + 1
            )
    return tuple(factors)


def apply_constraint(
    axis_order: Order,
    rule: AxisRule,
    constraint: LayoutConstraint,
    label_sizes: dict[Label, Dim],
    tile_width: int,
) -> Order:
    """Minimally permute `axis_order` to satisfy `constraint` and `rule.unsplittable`."""
    hoisted_factors = _get_hoisted_factors(axis_order, constraint, label_sizes, tile_width)
    factors = list(_sort_factors(axis_order, tuple(hoisted_factors), constraint.innermost))
    for label, granularity in rule.unsplittable:
        label_factors = [factor for factor in factors if factor.label == label]
        if len(label_factors) > 1 and not _is_split_allowed(
            factors, label_factors, granularity, label_sizes
        ):
            factors = [
                AxisFactor(label) if factor is label_factors[-1] else factor
                for factor in factors
                if factor not in label_factors[:-1]
            ]
    return tuple(factors)


@lru_cache(maxsize=1 << 14)
def _sort_factors(
    axis_order: Order, outermost_factors: Order, innermost_groups: tuple[tuple[Label, ...], ...]
) -> Order:
    """Move `outermost_factors` to the start of `axis_order`, and `innermost_groups` to its end."""
    group_index_by_label = {
        label: index + 1
        for index, label_group in enumerate(innermost_groups)
        for label in label_group
    }
    sorted_factors = sorted(
        axis_order,
        key=lambda factor: (
            -1 if factor in outermost_factors else group_index_by_label.get(factor.label, 0)
        ),
    )
    return tuple(_merge_factors(sorted_factors))


def _get_hoisted_factors(
    axis_order: Order, constraint: LayoutConstraint, label_sizes: dict[Label, Dim], tile_width: int
) -> list[AxisFactor]:
    """Return the outer factors of `constraint.hoisted_label`.

    Return no factors unless the product of the sizes of the label's innermost factors is a multiple
    of `tile_width`.
    """
    if constraint.hoisted_label is None:
        return []
    innermost_labels = {label for label_group in constraint.innermost for label in label_group} - {
        constraint.hoisted_label
    }
    factors = [
        factor
        for factor in axis_order
        if factor.label not in innermost_labels and label_sizes[factor.label] != 1
    ]
    column_count = 1
    while factors and factors[-1].label == constraint.hoisted_label:
        column_count *= estimate_size(factors.pop().get_size(label_sizes[constraint.hoisted_label]))
    if column_count % tile_width:
        return []
    return [factor for factor in factors if factor.label == constraint.hoisted_label]


def _merge_factors(factors: Sequence[AxisFactor]) -> list[AxisFactor]:
    merged_factors: list[AxisFactor] = []
    for factor in factors:
        outer_factor = (
            merged_factors[-1]
            if merged_factors and merged_factors[-1].label == factor.label
            else None
        )
        if (
            outer_factor is not None
            and factor.size is not None
            and outer_factor.stride == factor.stride * factor.size
        ):
            merged_factors[-1] = factor._replace(
                size=outer_factor.size and outer_factor.size * factor.size
            )
        else:
            merged_factors.append(factor)
    return merged_factors


def _is_split_allowed(
    factors: list[AxisFactor],
    label_factors: list[AxisFactor],
    granularity: int,
    label_sizes: dict[Label, Dim],
) -> bool:
    """Return whether `label_factors` split their label at a multiple of `granularity`.

    The contiguous runs must also have at least `MIN_RUN_LENGTH` elements.
    """
    outermost_factor = next(factor for factor in label_factors if factor.size is None)
    block_count = divide_dims_exactly(granularity, outermost_factor.stride)
    if block_count is None:
        return False
    inner_factors = factors[factors.index(outermost_factor) + 1 :]
    run_length = multiply_dims(
        [block_count, *(factor.get_size(label_sizes[factor.label]) for factor in inner_factors)]
    )
    return estimate_size(run_length) >= MIN_RUN_LENGTH


# Text format. The symbolic factor `?i` is the atom at index i in the size of the label.

_PRODUCT_PATTERN = r"((?:\??\d{1,18})(?:\*\??\d{1,18})*)"
_FACTOR_PATTERN = re.compile(rf"(\w+)(?:/{_PRODUCT_PATTERN})?(?:%{_PRODUCT_PATTERN})?", re.ASCII)


def format_order(axis_order: Order, label_sizes: dict[Label, Dim]) -> str:
    def format_product(dim: Dim, label: Label) -> str:
        coefficient, atoms = get_factors(dim)
        symbols = [f"?{get_factors(label_sizes[label]).atoms.index(atom)}" for atom in atoms]
        return "*".join(symbols if coefficient == 1 else [str(coefficient), *symbols])

    return " ".join(
        label
        + (f"/{format_product(stride, label)}" if stride != 1 else "")
        + ("" if size is None else f"%{format_product(size, label)}")
        for label, stride, size in axis_order
    )


def parse_order(order_text: str, rule: AxisRule) -> Order:
    """Parse `order_text`. Raise ValueError unless it covers each label of `rule` exactly once."""
    label_sizes = get_label_sizes(rule)

    def parse_product(product_text: str, label: Label) -> Dim:
        dim_by_symbol = {
            f"?{atom_index}": make_monomial(1, (atom,))
            for atom_index, atom in enumerate(get_factors(label_sizes[label]).atoms)
        }
        return multiply_dims(
            dim_by_symbol[token] if token in dim_by_symbol else int(token)
            for token in product_text.split("*")
        )

    factors = []
    for token in order_text.split():
        match = _FACTOR_PATTERN.fullmatch(token)
        if match is None or match[1] not in label_sizes:
            raise ValueError(
                f"'{token}' is not a factor of one of the labels {' '.join(rule.label_order)}"
            )
        label, stride, size = match.groups()
        factors.append(
            AxisFactor(
                label,
                parse_product(stride or "1", label),
                parse_product(size, label) if size else None,
            )
        )
    for label in rule.label_order:
        factor_by_stride = {factor.stride: factor for factor in factors if factor.label == label}
        stride = 1
        while stride in factor_by_stride and (size := factor_by_stride[stride].size) not in (
            None,
            0,
            1,
        ):
            stride = factor_by_stride.pop(stride).stride * size
        factor_count = sum(factor.label == label for factor in factors)
        are_strides_distinct = factor_count == len(
            {factor.stride for factor in factors if factor.label == label}
        )
        is_label_covered = list(factor_by_stride.values()) == [
            AxisFactor(label, stride)
        ] and divide_dims_exactly(label_sizes[label], stride)
        if not (are_strides_distinct and is_label_covered):
            raise ValueError(
                f"the factors of '{order_text}' do not cover label '{label}' exactly once"
            )
    return tuple(factors)
