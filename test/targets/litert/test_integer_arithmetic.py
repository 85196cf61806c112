"""Integer operators that LiteRT has no kernel for match Python's arbitrary-precision integers."""

import operator

import numpy as np
import pytest
from onnx import numpy_helper

from support.litert_runs import run_tflite
from support.round_trips import parse_model


def make_operands(dtype):
    """Return the bounds of `dtype`, values near powers of two, and values of every bit length."""
    dtype_info, rng = np.iinfo(dtype), np.random.default_rng(0)
    values = {dtype_info.min, dtype_info.min + 1, dtype_info.max, dtype_info.max - 1, *range(-3, 4)}
    values |= {
        sign * 2**exponent + offset
        for sign in (1, -1)
        for exponent in (24, 31, 32)
        for offset in (-1, 0)
    }
    values |= {
        int(rng.integers(-(2**exponent), 2**exponent)) for exponent in range(64) for _ in range(2)
    }
    return sorted(value for value in values if dtype_info.min <= value <= dtype_info.max)


def run_node_on_litert(node, **inputs):
    """Run the ONNX text `z = {node}`. Each of `inputs` with rank 0 becomes a constant."""
    feeds = {name: array for name, array in inputs.items() if array.ndim}
    input_declarations = ", ".join(
        f"{array.dtype}{list(array.shape)} {name}" for name, array in feeds.items()
    )
    model = parse_model(f"g ({input_declarations}) => (z) {{ z = {node} }}", 28)
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in inputs.items() if not array.ndim
    )
    return run_tflite(model, feeds)[0]


def assert_node_matches_function(
    node, reference_function, dtype, lhs_values, rhs_values, rhs_constants
):
    """Assert that `node` matches `reference_function` on `lhs_values` x `rhs_values`.

    Each of `rhs_constants` is also tested as a constant second operand.
    """
    x = np.array(lhs_values, dtype)[:, None]
    for y in (np.array([rhs_values], dtype), *(np.array(value, dtype) for value in rhs_constants)):
        exact_results = [
            [reference_function(lhs, rhs) % 2**64 for rhs in y.ravel().tolist()]
            for lhs in lhs_values
        ]
        expected = np.array(exact_results, np.uint64).astype(dtype)
        np.testing.assert_array_equal(run_node_on_litert(node, x=x, y=y), expected, strict=True)


def divide_with_truncation(lhs, rhs):
    return abs(lhs) // abs(rhs) * (1 if (lhs < 0) == (rhs < 0) else -1)


@pytest.mark.parametrize("dtype", ["int64", "uint32"])
@pytest.mark.parametrize(
    ("node", "reference_function"),
    [
        ("Div(x, y)", divide_with_truncation),
        ("Mod(x, y)", operator.mod),
        ("Mod<fmod=1>(x, y)", lambda x, y: x - y * divide_with_truncation(x, y)),
    ],
)
def test_division_is_exact_over_the_full_range(node, reference_function, dtype):
    dividends = make_operands(dtype)
    # Exclude -1, because the minimum value divided by -1 overflows.
    divisors = [value for value in dividends if value not in (0, -1)]
    constant_divisors = [2, 7, 80, 2**31] + (
        [-6, 3 * 2**32, 5 * 2**40, -(2**63)] * (dtype == "int64")
    )
    assert_node_matches_function(
        node, reference_function, dtype, dividends, divisors, constant_divisors
    )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    ("op_suffix", "reference_function"),
    [("And", operator.and_), ("Or", operator.or_), ("Xor", operator.xor)],
)
def test_bitwise_operators_are_exact_over_the_full_range(op_suffix, reference_function, dtype):
    operands = make_operands(dtype)
    assert_node_matches_function(
        f"Bitwise{op_suffix}(x, y)",
        reference_function,
        dtype,
        operands,
        operands,
        [15, operands[1]],
    )


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    ("direction", "shift_function"), [("LEFT", operator.lshift), ("RIGHT", operator.rshift)]
)
def test_bit_shift_is_exact_for_every_shift_count(direction, shift_function, dtype):
    dtype_info = np.iinfo(dtype)
    assert_node_matches_function(
        f'BitShift<direction="{direction}">(x, y)',
        lambda lhs, shift_count: shift_function(
            lhs, shift_count if 0 <= shift_count < dtype_info.bits else 64
        ),
        dtype,
        make_operands(dtype),
        list(range(max(dtype_info.min, -1), 66)),
        [3, dtype_info.bits - 1, dtype_info.bits],
    )


def test_int64_power_is_exact():
    def compute_power(base, exponent):
        return base**exponent if exponent >= 0 else base**-exponent * (abs(base) == 1)

    bases = [-7, -2, -1, 1, 2, 3, 2**31 + 1]
    assert_node_matches_function(
        "Pow(x, y)", compute_power, "int64", bases, range(-3, 64), [0, 5, 39]
    )
    assert_node_matches_function("Pow(x, y)", compute_power, "int64", [-1, 0, 1], [64, 1001], [])


def test_int64_arg_extremum_distinguishes_neighboring_values():
    x = np.array([[2**62, 2**62 + 1, 2**62 + 1, 5], [-(2**63), 0, -(2**63), -1]])
    assert run_node_on_litert("ArgMax<axis=1, keepdims=0>(x)", x=x).tolist() == [1, 1]
    node = "ArgMin<axis=1, keepdims=0, select_last_index=1>(x)"
    assert run_node_on_litert(node, x=x).tolist() == [3, 2]
