"""Simplification of symbolic dimensions preserves their value."""

import operator
import random

import pytest

from opt_tool.dialects.core.dims import (
    SymbolicDim,
    divide_dims_exactly,
    make_max_dim,
    make_min_dim,
    make_symbol,
)

N, H = make_symbol("N"), make_symbol("H")


def evaluate_dim(dim, values_by_symbol):
    if not isinstance(dim, SymbolicDim):
        return dim
    dim_value = dim.coefficient
    for atom in dim.atoms:
        if atom.kind == "symbol":
            dim_value *= values_by_symbol[atom.arguments[0]]
        else:
            evaluators_by_kind = {
                "sum": sum,
                "min": min,
                "max": max,
                "floordiv": lambda operands: operands[0] // operands[1],
            }
            dim_value *= evaluators_by_kind[atom.kind](
                [evaluate_dim(argument, values_by_symbol) for argument in atom.arguments]
            )
    return dim_value


def test_equivalent_dims_compare_equal():
    assert (H + 2 - 3) // 1 + 1 == H
    assert H // 2 // 2 == H // 4
    assert (N * H * 6) // (H * 2) == N * 3
    assert make_min_dim(H, H + 1) == H


def test_divide_dims_exactly_requires_divisibility_for_all_values():
    assert divide_dims_exactly(N * H * 4, H * 2) == N * 2
    assert divide_dims_exactly(H, 2) is None
    assert H // 2 * 2 != H


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_matches_integer_arithmetic(seed):
    rng = random.Random(seed)
    values_by_symbol = {"N": rng.randint(0, 5), "H": rng.randint(0, 40)}
    dim_value_pairs = [
        (N, values_by_symbol["N"]),
        (H, values_by_symbol["H"]),
        *((constant, constant) for constant in (1, 2, 3, 8)),
    ]
    operation_pairs = [
        (operation, operation)
        for operation in (operator.add, operator.sub, operator.mul, operator.floordiv)
    ]
    for _ in range(60):
        (lhs, lhs_value), (rhs, rhs_value) = (
            rng.choice(dim_value_pairs),
            rng.choice(dim_value_pairs),
        )
        symbolic_operation, integer_operation = rng.choice(
            [*operation_pairs, (make_min_dim, min), (make_max_dim, max)]
        )
        if integer_operation is not operator.floordiv or rhs_value > 0:
            dim_value_pairs.append(
                (symbolic_operation(lhs, rhs), integer_operation(lhs_value, rhs_value))
            )
            assert evaluate_dim(dim_value_pairs[-1][0], values_by_symbol) == dim_value_pairs[-1][1]
