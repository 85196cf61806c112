"""Expansion of Det for matrices of at most `_MAX_MATRIX_SIZE` columns."""

from functools import reduce
from operator import add

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import promote_to_float32, require_static_size
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import OnnxExpression

RULES = Rules("onnx")

_MAX_MATRIX_SIZE = 3
"""Larger matrices require pivoting for accuracy."""


def _emit_minor(x: OnnxExpression, column_indices: list[int]) -> OnnxExpression:
    """Emit the minor of `x` for `column_indices` and the last `len(column_indices)` rows."""
    row = x.slice(-2, -len(column_indices)).slice(-2, 0, 1)
    elements = [row.slice(-1, column_index, column_index + 1) for column_index in column_indices]
    if len(column_indices) == 1:
        return elements[0]
    laplace_terms = [
        element * _emit_minor(x, column_indices[:index] + column_indices[index + 1 :])
        for index, element in enumerate(elements)
    ]
    return reduce(add, laplace_terms[::2]) - reduce(add, laplace_terms[1::2])


@RULES("Det")
def expand_determinant(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x = promote_to_float32(OnnxExpression(rewriter, op.input))
    column_count = require_static_size(x.get_size(-1), "the number of columns of X")
    require_match(
        column_count <= _MAX_MATRIX_SIZE,
        f"the matrix X has {column_count} columns; the limit is {_MAX_MATRIX_SIZE}",
    )
    result = _emit_minor(x, list(range(column_count))).reshape(*x.get_sizes()[:-2])
    return result.cast(rewriter.facts.require_dtype(op.input)).value
