"""Decomposition of Einsum into transposes, reshapes and MatMuls, for the layout solver."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.core.dims import are_dims_known_unequal, get_factors
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    DimSource,
    emit_dim,
    emit_onnx_reshape,
    emit_onnx_transpose,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_TERM_PATTERN = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    value: SSAValue
    labels: list[str]

    def get_dim_source(self, *labels: str) -> DimSource:
        return [(self.value, self.labels.index(label)) for label in labels if label in self.labels]


def _parse_labels(term_text: str, ellipsis_rank: int) -> list[str]:
    """Parse `term_text` to one label per axis. Ellipsis axes are numbered from the last axis."""
    match = _TERM_PATTERN.fullmatch(term_text)
    if match is None or ellipsis_rank < 0:
        raise NotApplicable(
            f"term '{term_text}' is malformed or has more labels than its operand has axes"
        )
    labels = [
        *match[1],
        *(str(index) for index in reversed(range(ellipsis_rank)) if match[2]),
        *match[3],
    ]
    require_match(len(set(labels)) == len(labels), f"term '{term_text}' repeats a label")
    return labels


def _parse_equation(op: OnnxOp, rewriter: OnnxRewriter) -> tuple[list[_Term], list[str]]:
    require_match(
        isinstance(op.get_attribute("equation"), str),
        f"the equation is not a string: {op.get_attribute('equation')!r}",
    )
    inputs_text, arrow, result_text = op.get_attribute("equation").replace(" ", "").partition("->")
    require_match(
        inputs_text.count(",") + 1 == len(op.operands),
        f"the terms '{inputs_text}' do not match the operand count {len(op.operands)}",
    )
    terms = []
    for value, term_text in zip(op.operands, inputs_text.split(",")):
        rank = len(rewriter.facts.require_shape(value))
        terms.append(_Term(value, _parse_labels(term_text, rank - len(term_text.replace(".", "")))))
        require_match(
            len(terms[-1].labels) == rank,
            f"term '{term_text}' has fewer labels than its operand's rank {rank}",
        )
    input_labels = {label for term in terms for label in term.labels}
    if not arrow:
        result_text = "..." + "".join(
            sorted(
                label for label in input_labels if label.isalpha() and inputs_text.count(label) == 1
            )
        )
    result_labels = _parse_labels(result_text, sum(label.isdigit() for label in input_labels))
    require_match(
        input_labels.issuperset(result_labels),
        f"a label of the result '{result_text}' appears in no input",
    )
    return terms, result_labels


def _emit_reduction(rewriter: OnnxRewriter, term: _Term, live_labels: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in live_labels]
    if not axes:
        return term
    reduced_value = rewriter.emit("ReduceSum", term.value, rewriter.emit_ints(*axes), keepdims=0)
    return _Term(reduced_value, [label for label in term.labels if label in live_labels])


def _emit_grouped_axes(
    rewriter: OnnxRewriter, term: _Term, label_groups: Sequence[Sequence[str]]
) -> SSAValue:
    """Transpose and reshape `term` to one axis per entry of `label_groups`.

    A label that `term` does not have counts as size 1.
    """
    perm = [
        term.labels.index(label)
        for label_group in label_groups
        for label in label_group
        if label in term.labels
    ]
    transposed_value = emit_onnx_transpose(rewriter, term.value, perm)
    return emit_onnx_reshape(
        rewriter,
        transposed_value,
        [term.get_dim_source(*label_group) for label_group in label_groups],
    )


def _emit_broadcast_axis(
    rewriter: OnnxRewriter, term: _Term, other_term: _Term, label: str
) -> _Term:
    """Expand the contracted axis `label` of `term` to its size in `other_term`.

    MatMul does not broadcast the contracted axis.
    """
    size, other_size = (
        rewriter.facts.require_shape(operand_term.value)[operand_term.labels.index(label)]
        for operand_term in (term, other_term)
    )
    require_match(
        1 in (size, other_size) or not are_dims_known_unequal(size, other_size),
        f"the dimensions of the contracted label '{label}' differ: {size} and {other_size}",
    )
    if other_size in (1, size) or (size != 1 and get_factors(size).coefficient > 1):
        return term
    trailing_unit_dims = [1] * (len(term.labels) - 1 - term.labels.index(label))
    if isinstance(other_size, int):
        target_shape: SSAValue = rewriter.emit_ints(other_size, *trailing_unit_dims)
    else:
        target_shape = emit_dim(rewriter, other_term.get_dim_source(label))
        if trailing_unit_dims:
            target_shape = rewriter.emit(
                "Concat", target_shape, rewriter.emit_ints(*trailing_unit_dims), axis=0
            )
    return term._replace(value=rewriter.emit("Expand", term.value, target_shape))


def _emit_contraction(
    rewriter: OnnxRewriter, lhs: _Term, rhs: _Term, live_labels: Collection[str]
) -> _Term:
    shared_labels = [label for label in lhs.labels if label in rhs.labels]
    contracted_labels = [label for label in shared_labels if label not in live_labels]
    column_labels = [label for label in rhs.labels if label not in shared_labels]
    if not contracted_labels:
        result_labels = lhs.labels + column_labels
        factors = [
            _emit_grouped_axes(rewriter, term, [[label] for label in result_labels])
            for term in (lhs, rhs)
        ]
        return _Term(rewriter.emit("Mul", *factors), result_labels)
    for label in contracted_labels:
        lhs, rhs = (
            _emit_broadcast_axis(rewriter, lhs, rhs, label),
            _emit_broadcast_axis(rewriter, rhs, lhs, label),
        )
    batch_labels = [label for label in shared_labels if label in live_labels]
    row_labels = [label for label in lhs.labels if label not in shared_labels]
    batch_groups = [[label] for label in batch_labels]
    row_groups = (
        [row_labels] if batch_labels or not row_labels else [[label] for label in row_labels]
    )
    matmul_result = rewriter.emit(
        "MatMul",
        _emit_grouped_axes(rewriter, lhs, [*batch_groups, *row_groups, contracted_labels]),
        _emit_grouped_axes(rewriter, rhs, [*batch_groups, contracted_labels, column_labels]),
    )
    dim_sources: list[DimSource] = [[(matmul_result, axis)] for axis in range(len(batch_labels))]
    dim_sources += [*map(lhs.get_dim_source, row_labels), *map(rhs.get_dim_source, column_labels)]
    return _Term(
        emit_onnx_reshape(rewriter, matmul_result, dim_sources),
        batch_labels + row_labels + column_labels,
    )


@RULES("Einsum")
def expand_einsum(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op`. Requires known ranks, and no repeated label within an operand."""
    dtype = rewriter.facts.require_dtype(op.input)
    require_match(
        dtype in NUMPY_FLOAT_DTYPES or dtype.name in ("int32", "int64"),
        f"the element type {dtype.name} is not a float, int32 or int64",
    )
    (accumulator, *remaining_terms), result_labels = _parse_equation(op, rewriter)
    while remaining_terms:
        # Prefer a term that shares labels with `accumulator`, to avoid outer products.
        has_shared_labels = [
            not set(term.labels).isdisjoint(accumulator.labels) for term in remaining_terms
        ]
        term = remaining_terms.pop(has_shared_labels.index(True) if any(has_shared_labels) else 0)
        live_labels = {
            *result_labels,
            *(label for remaining_term in remaining_terms for label in remaining_term.labels),
        }
        lhs = _emit_reduction(rewriter, accumulator, {*live_labels, *term.labels})
        rhs = _emit_reduction(rewriter, term, {*live_labels, *accumulator.labels})
        accumulator = _emit_contraction(rewriter, lhs, rhs, live_labels)
    accumulator = _emit_reduction(rewriter, accumulator, result_labels)
    return emit_onnx_transpose(
        rewriter, accumulator.value, [accumulator.labels.index(label) for label in result_labels]
    )
