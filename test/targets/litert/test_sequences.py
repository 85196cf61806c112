"""Sequences and optionals, which LiteRT runs only after they are replaced by tensors."""

import numpy as np
import pytest

import opt_tool
from support.litert_runs import assert_litert_matches, make_normal_array
from support.round_trips import build_model

INITIALIZERS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1},
    int64[3] sizes = {2, 1, 2}, int64[1] axes = {0}, float threshold = {0}>"""


def assert_body_matches_reference(body, input_shapes=((3, 5), (5, 5)), sequence_indices=(1, -2)):
    proto = build_model(f"g (float[N,5] x, int64 index) => (y) {INITIALIZERS} {{ {body} }}", 18)
    feed_sets = [
        {"x": make_normal_array(*shape), "index": index}
        for shape, index in zip(input_shapes, sequence_indices)
    ]
    assert_litert_matches(proto, *feed_sets)


@pytest.mark.parametrize(
    "split_arguments",
    [
        "<axis = 1>(x, sizes)",
        "<axis = -1>(x, two)",
        "<axis = 1, keepdims = 0>(x)",
        "(x)",
        "<keepdims = 0>(x)",
        "(x, two)",
    ],
)
def test_split_to_sequence_supports_at_concat_and_length(split_arguments):
    position_operand = "zero" if "sizes" in split_arguments else "index"
    axis = 0 if "keepdims" in split_arguments else int("axis" in split_arguments)
    body = f"""s = SplitToSequence{split_arguments}
        a = SequenceAt(s, last) b = SequenceAt(s, {position_operand})
        c = ConcatFromSequence<axis = {axis}>(s) n = SequenceLength(s) length = Cast<to = 1>(n)
        joined = Concat<axis = {axis}>(a, b, c) y = Add(joined, length)"""
    assert_body_matches_reference(body)


@pytest.mark.parametrize("seed", range(6))
def test_insert_and_erase_at_constant_positions_match_reference(seed):
    rng, sequence_length = np.random.default_rng(seed), 2
    body_lines = ["t = Neg(x) s0 = SequenceConstruct(x, t)"]
    for step in range(6):
        is_erase = sequence_length > 1 and rng.random() < 0.4
        edit_index = rng.integers(-sequence_length, sequence_length + (not is_erase))
        position_operand = f", p{step}" if rng.random() < 0.7 else ""
        body_lines.append(f"""p{step} = Constant<value_int = {edit_index}>()
            k{step} = Constant<value_float = {step}.5>() t{step} = Add(x, k{step})""")
        edit_node = (
            f"Erase(s{step}{position_operand})"
            if is_erase
            else f"Insert(s{step}, t{step}{position_operand})"
        )
        body_lines.append(f"s{step + 1} = Sequence{edit_node}")
        sequence_length += -1 if is_erase else 1
    body_lines.append("""a = SequenceAt(s6, index)
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(s6) y = Mul(stacked, a)""")
    assert_body_matches_reference("\n".join(body_lines), sequence_indices=(0, -1))


def test_sequence_map_is_unrolled():
    assert_body_matches_reference("""s = SplitToSequence<axis = 1>(x, sizes) total = ReduceSum(x)
        t = SequenceMap<body = b (float[?,?] e, float[1,1] k) => (float[?,?] r)
            { r = Mul(e, k) }>(s, total)
        y = ConcatFromSequence<axis = 1>(t)""")


def test_sequence_map_of_dynamic_length_becomes_loop():
    assert_body_matches_reference("""s = SplitToSequence<keepdims = 0>(x)
        t = SequenceMap<body = b (float[?] e, float[?,?] k) => (float[?,?] r)
            { r = Mul(e, k) }>(s, x)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(t)""")


def test_branches_yield_sequences_of_equal_length():
    assert_body_matches_reference("""is_first = Equal(index, one)
        s, k = If(is_first) <
            then_branch = t () => (a, b) { a = SplitToSequence<axis = 1>(x, sizes) b = Neg(x) },
            else_branch = e () => (c, d) { d = Abs(x) c = SequenceConstruct(d, x, d) }>
        joined = ConcatFromSequence<axis = 1>(s) y = Concat<axis = 1>(joined, k)""")


def make_appending_loop(element_nodes, initial_node="SequenceEmpty()"):
    return f"""initial = {initial_node} shape = Shape(x) trip_count = Gather(shape, zero)
        s = Loop<body = b (int64 i, bool c, seq(float[]) items) => (bool d, seq(float[]) next) {{
            d = Identity(c) row = Gather(x, i) {element_nodes} next = SequenceInsert(items, element)
        }}>(trip_count, "", initial)"""


@pytest.mark.parametrize(
    "access_node",
    [
        "ConcatFromSequence<axis = 0>(s)",
        "ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "SequenceAt(s, index)",
        "SequenceLength(s)",
    ],
)
@pytest.mark.parametrize("initial_node", ["SequenceEmpty()", "SequenceConstruct(first)"])
def test_loop_appends_elements_of_equal_shape(initial_node, access_node):
    loop_nodes = make_appending_loop("element = Neg(row)", initial_node)
    assert_body_matches_reference(f"first = Gather(x, zero) {loop_nodes} y = {access_node}")


POSITIVE_INDEX_NODES = "mask = Greater(row, threshold) n = NonZero(mask) element = Cast<to = 1>(n)"


def test_loop_appends_elements_of_varying_size():
    assert_body_matches_reference(
        f"{make_appending_loop(POSITIVE_INDEX_NODES)} y = ConcatFromSequence<axis = 1>(s)"
    )


def test_indexing_elements_of_varying_size_is_rejected():
    with pytest.raises(opt_tool.OptToolError, match="SequenceInsert"):
        assert_body_matches_reference(
            f"{make_appending_loop(POSITIVE_INDEX_NODES)} y = SequenceAt(s, index)"
        )


def test_static_optionals_are_folded():
    assert_body_matches_reference("""present = Optional(x) absent = Optional<type = float[2]>()
        a = OptionalHasElement(present) b = OptionalHasElement(absent) both = And(a, b)
        value = OptionalGetElement(present) negated = Neg(x) y = Where(both, negated, value)""")
