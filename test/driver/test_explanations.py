"""Explanations name the conflicting nodes, and applying a suggestion removes the transpose."""

import random

import pytest

import opt_tool
from opt_tool.reporting.constraints import ConstraintAnalysis
from opt_tool.reporting.split_points import (
    DYNAMIC_SIZE,
    are_splits_exact,
    get_split_points,
    map_splits_through_op,
    map_splits_through_reshape,
)
from support.round_trips import build_model

MAX_POOL = "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
IMAGE_TYPE = "float[1, 2, 4, 6]"


def load_graph(graph_text):
    return opt_tool.load(build_model(f"graph {graph_text}"))


def get_transposes(model, pass_options="", passes="layout-nhwc", **compile_options):
    compiled_model = opt_tool.compile(model, f"{passes}{{{pass_options}}}", **compile_options)
    return opt_tool.report(compiled_model)["transposes"]


def get_conflict_nodes(transpose):
    return transpose["before"]["node"], transpose["after"]["node"]


def test_split_points_map_across_shapes():
    assert get_split_points((1, 3, 4, 5), (0, 2, 3, 1)) == (1, 20, 60)
    assert get_split_points((2, 3, 4, 5), (0, 2, 1, 3)) == (5, 20, 60)
    assert get_split_points((1, 3, 1, 5), (2, 1, 0, 3)) == ()
    assert map_splits_through_op((5, 20, 60), (2, 12, 5), (2, 12, 7)) == (7, 28, 84)
    assert map_splits_through_op((5, 20, 60), (2, 12, 5), (5,)) == ()
    assert map_splits_through_reshape((1, 4, 12), (None, 9, 12), (None, 12)) == (1, 4, 12)
    assert not are_splits_exact(
        map_splits_through_reshape(
            (1, DYNAMIC_SIZE, 3 * DYNAMIC_SIZE), (None, 3, None), (None, 400)
        )
    )


@pytest.mark.parametrize(
    ("graph_text", "pass_options", "conflict_nodes", "suggested_option"),
    [
        (f"({IMAGE_TYPE} x) => ({IMAGE_TYPE} y) {{ r = Relu(x) [p] y = {MAX_POOL} (r) }}",
         "io=keep nhwc=y", ("x", "p"), "nhwc=x"),
        (f"(float[n, 2, h, w] x) => (float[n, 2, h, w] y) {{ [p] r = {MAX_POOL} (x) y = Exp(r) }}",
         "io=keep", ("p", "y"), "nhwc=y"),
        (f"({IMAGE_TYPE} a, {IMAGE_TYPE} b) => ({IMAGE_TYPE} y)"
         f" {{ s = Add(a, b) [p] y = {MAX_POOL} (s) }}",
         "io=keep nhwc=y", ("a", "p"), "nhwc=a,b"),
        (f'({IMAGE_TYPE} "my x,1") => ({IMAGE_TYPE} y) {{ [p] y = {MAX_POOL} ("my x,1") }}',
         "io=keep nhwc=y", ("my x,1", "p"), 'nhwc="my x,1"'),
        ("(float[1, 2, 4, 4] x) => (float[1, 2] y) { [det] y = Det(x) }",
         "nhwc=x", ("x", "det"), "keep=x"),
        (f"({IMAGE_TYPE} x) => (float[1, 6, 2, 4] y) {{ [p] r = {MAX_POOL} (x)"
         " y = Transpose <perm = [0, 3, 1, 2]> (r) }", "", ("p", "y"), "io=any"),
    ],
)  # fmt: skip
def test_certain_suggestion_removes_transpose(
    graph_text, pass_options, conflict_nodes, suggested_option
):
    model = load_graph(graph_text)
    transposes = get_transposes(model, pass_options)
    (transpose,) = filter(
        lambda transpose: get_conflict_nodes(transpose) == conflict_nodes, transposes
    )
    assert (transpose["remedy"]["option"], transpose["remedy"]["certain"]) == (
        suggested_option,
        True,
    )
    remaining_transposes = get_transposes(model, apply_suggestion(pass_options, suggested_option))
    assert len(remaining_transposes) == len(get_transposes(model, pass_options)) - 1
    assert conflict_nodes not in map(get_conflict_nodes, remaining_transposes)


def apply_suggestion(pass_options, suggested_option):
    """Return `pass_options` with `suggested_option` added and conflicting entries removed."""
    value_by_option, (suggested_key, suggested_value) = (
        dict(assignment.split("=") for assignment in pass_options.split()),
        suggested_option.split("="),
    )
    if suggested_key != "io":
        opposite_key = {"keep": "nhwc", "nhwc": "keep"}[suggested_key]
        value_by_option[opposite_key] = ",".join(
            name
            for name in value_by_option.get(opposite_key, "").split(",")
            if name not in suggested_value
        )
        suggested_value = ",".join(
            filter(None, [value_by_option.get(suggested_key), suggested_value])
        )
    return " ".join(
        f"{name}={option_value}"
        for name, option_value in (value_by_option | {suggested_key: suggested_value}).items()
        if option_value
    )


def test_suggestion_that_moves_transpose_is_not_certain():
    image_type = "float[1, 2, 4, 4]"
    model = load_graph(
        f"({image_type} x) => ({image_type} y, float[1, 2] d) {{ y = {MAX_POOL} (x) d = Det(x) }}"
    )
    (transpose,) = get_transposes(model, "keep=x")
    assert (transpose["remedy"]["option"], transpose["remedy"]["certain"]) == ("nhwc=x", False)
    assert len(get_transposes(model, "nhwc=x")) == 1


def test_preserved_tensor_is_reported():
    model = load_graph(f"""({IMAGE_TYPE} x) => (float[1, 48] y) <float[48, 48] w> {{
        [p] r = {MAX_POOL} (x) flat = Flatten(r) y = MatMul(flat, w) }}""")
    (transpose,) = get_transposes(model, "preserve=flat")
    assert get_conflict_nodes(transpose) == ("p", "flat")
    assert transpose["remedy"]["text"] == "Not preserving 'flat' removes it."
    assert get_transposes(model) == []


@pytest.mark.parametrize(
    "reshape_nodes",
    [
        "flat = Reshape(r, flat_shape)",
        "s = Shape <start = 2> (r) a = Abs(s) f = Cast <to = 1> (a) q = Sqrt(f) m = Mul(q, q)"
        " o = Round(m) i = Cast <to = 7> (o) k = ReduceProd(i) c = Mul(k, two)"
        " t = Concat <axis = 0> (minus_one, c) flat = Reshape(r, t)",
    ],
)
def test_input_shapes_resolve_a_reshape(reshape_nodes):
    constants = (
        "<int64[2] flat_shape = {-1, 48}, int64[1] two = {2}, int64[1] minus_one = {-1},"
        " float[48, 5] w>"
    )
    model = load_graph(f"""(float[n, 2, h, w] x) => (float[m, 5] y) {constants} {{
        [p] r = {MAX_POOL} (x) {reshape_nodes} y = MatMul(flat, w) }}""")
    (transpose,) = get_transposes(model)
    assert transpose["remedy"]["option"] == "--input-shape"
    assert get_transposes(model, input_shapes={"x": (1, 2, 4, 6)}) == []


def test_search_skips_commuting_layers():
    """The window partition permutes rows, so it commutes with LayerNormalization and MatMul."""
    constants = """<int64[6] grid_shape = {1, 4, 4, 6, 4, 32},
        int64[3] window_shape = {24, 16, 32}, float[32] scale, float[32, 32] w>"""
    graph_text = f"""(float[1, 32, 16, 24] x) => (float[24, 16, 16] y) {constants} {{
        [p] r = {MAX_POOL} (x) t = Transpose <perm = [0, 2, 3, 1]> (r)
        n = LayerNormalization(t, scale) d = MatMul(n, w) c = Reshape(d, grid_shape)
        s = Transpose <perm = [0, 1, 3, 2, 4, 5]> (c) q = Reshape(s, window_shape)
        k = Transpose <perm = [0, 2, 1]> (q) [scores] y = MatMul(q, k) }}"""
    (transpose,) = get_transposes(load_graph(graph_text))
    assert get_conflict_nodes(transpose) == ("p", "scores")
    assert transpose["remedy"]["text"].startswith("No option removes it")


def test_equal_constraints_attribute_conflict_to_transpose():
    graph_text = f"""({IMAGE_TYPE} x) => (float[1, 2, 6, 4] y) {{
        [p] r = {MAX_POOL} (x) t = Transpose <perm = [0, 1, 3, 2]> (r) [q] y = {MAX_POOL} (t) }}"""
    (transpose,) = get_transposes(load_graph(graph_text))
    assert get_conflict_nodes(transpose) == ("p", "q")
    assert transpose["after"]["demand"].endswith("after a Transpose or Reshape")


def test_branch_is_reported_as_constraint_source():
    branch = f"g () => ({IMAGE_TYPE} t) {{ [p] t = {MAX_POOL} (x) }}"
    graph_text = f"""({IMAGE_TYPE} x, bool c) => ({IMAGE_TYPE} y) {{
        [if] y = If <then_branch = {branch},
            else_branch = h () => ({IMAGE_TYPE} e) {{ e = Neg(x) }}> (c)
    }}"""
    assert ("p", "if") in map(get_conflict_nodes, get_transposes(load_graph(graph_text), "io=keep"))


def test_report_explains_onnx_dialect_models():
    model = load_graph(f"""(float[1, 4, 6, 2] x) => ({IMAGE_TYPE} y) {{
        t = Transpose <perm = [0, 3, 1, 2]> (x) r = Relu(t) [p] y = {MAX_POOL} (r) }}""")
    (transpose,) = get_transposes(model, passes="optimize-onnx")
    assert get_conflict_nodes(transpose) == ("x", "p")
    assert "channels-first" in transpose["after"]["demand"]
    assert transpose["remedy"]["option"] is None
    assert "layout-nhwc" in opt_tool.report(model)["transposes"][0]["remedy"]["text"]
    assert get_transposes(model) == []


def build_random_model(seed):
    """Build a random graph in which every dimension is 3, so that all ops compose."""
    rng, value_names, nodes = random.Random(seed), ["a", "b"], []
    for index in range(rng.randint(2, 7)):
        lhs, rhs = rng.choice(value_names[-3:]), rng.choice(value_names)
        perm, axis = rng.sample(range(4), 4), rng.randrange(4)
        node_choices = (
            *(f"{MAX_POOL} ({lhs})", f"Conv({lhs}, kernel)", f"Tanh({lhs})", f"Add({lhs}, {rhs})"),
            *(f"Transpose <perm = {perm}> ({lhs})", f"Transpose <perm = [0, 2, 3, 1]> ({lhs})"),
            *(f"MatMul({lhs}, w)", f"MatMul({lhs}, {rhs})", f"Softmax <axis = {axis}> ({lhs})"),
        )
        nodes.append(f"v{index} = {rng.choice(node_choices)}")
        value_names.append(f"v{index}")
    tensor_type, weight_declarations = (
        "float[3, 3, 3, 3]",
        "<float[3, 3, 1, 1] kernel, float[3, 3] w>",
    )
    outputs = ", ".join(
        f"{tensor_type} {name}"
        for name in dict.fromkeys([value_names[-1], rng.choice(value_names[2:])])
    )
    inputs = f"{tensor_type} a, {tensor_type} b"
    graph_text = f"({inputs}) => ({outputs}) {weight_declarations} {{ {' '.join(nodes)} }}"
    return load_graph(graph_text)


def test_certain_suggestions_remove_transposes_in_random_graphs():
    checked_count = 0
    for seed in range(60):
        model, pass_options = build_random_model(seed), ["io=keep", "io=nhwc"][seed % 2]
        transposes = get_transposes(model, pass_options)
        assert all(transpose["before"] and transpose["after"] for transpose in transposes), seed
        suggestions = [transpose["remedy"] for transpose in transposes]
        for suggested_option in {
            suggestion["option"] for suggestion in suggestions if suggestion["certain"]
        }:
            assert len(
                get_transposes(model, apply_suggestion(pass_options, suggested_option))
            ) < len(transposes), (
                seed,
                suggested_option,
            )
            checked_count += 1
    assert checked_count > 30


def test_search_query_count_is_linear(monkeypatch):
    """In the graph, `transpose_count` transposes read one chain of ops after a MaxPool."""

    def count_queries(transpose_count):
        nodes = [f"c0 = {MAX_POOL} (x)"]
        for i in range(transpose_count):
            nodes += [f"c{i + 1} = Tanh(c{i})", f"y{i} = Transpose <perm = [0, 1, 3, 2]> (c{i})"]
        outputs = ", ".join(f"float[1, 2, 6, 4] y{i}" for i in range(transpose_count))
        model, constraint_queries = (
            load_graph(f"({IMAGE_TYPE} x) => ({outputs}) {{ {' '.join(nodes)} }}"),
            [],
        )
        with monkeypatch.context() as patch:
            original_get_constraint = ConstraintAnalysis.get_constraint
            patch.setattr(
                ConstraintAnalysis,
                "get_constraint",
                lambda *arguments: (
                    constraint_queries.append(1) or original_get_constraint(*arguments)
                ),
            )
            transposes = opt_tool.report(model)["transposes"]
        assert {transpose["before"]["kind"] for transpose in transposes} == {"MaxPool"}
        return len(constraint_queries)

    assert count_queries(200) <= 2.1 * count_queries(100)
