"""If, Loop and Scan on LiteRT."""

import numpy as np
import pytest

import opt_tool
from support.litert_runs import assert_litert_matches, make_normal_array
from support.round_trips import build_model


def assert_loop_matches_reference(body_nodes):
    proto = build_model(f"""g (float[2,3,2,2] x) => (y, z)
    <int64 trip_count = {{4}}, int64 last_index = {{1}}, float step = {{1}},
     int64[2] axes = {{0, 1}}>
    {{
        y, z = Loop<body = b (int64 i, bool condition, v) => (next_condition, next, scan) {{
            next = Add(v, step)
            {body_nodes}
        }}>(trip_count, , x)
    }}""")
    compiled_model = opt_tool.compile(opt_tool.load(proto))
    opt_tool.check(compiled_model, {"x": np.zeros((2, 3, 2, 2), np.float32)}, format="tflite")


def test_body_condition_stops_loop_without_condition_operand():
    assert_loop_matches_reference("next_condition = Less(i, last_index) scan = Identity(v)")


def test_scan_output_supports_rank_7():
    assert_loop_matches_reference("next_condition = Identity(condition) scan = Unsqueeze(v, axes)")


@pytest.mark.parametrize("batch_dim", ["2", "N"])
def test_scan_outputs_cross_block_boundaries(batch_dim):
    proto = build_model(f"""g (float[{batch_dim},3] x, int64 trip_count, int64 last_index)
        => (y, z, indices) {{
        y, z, indices = Loop<body = b (int64 i, bool c, float[{batch_dim},3] v)
                => (bool next_c, float[{batch_dim},3] next, float[{batch_dim},3] row,
                    int64 index) {{
            next = Add(v, x) next_c = Less(i, last_index) row = Neg(v) index = Identity(i)
        }}>(trip_count, , x)
    }}""")
    loop_bounds = [
        (3, 9),
        (0, 9),
        (1, 9),
        (16, 99),
        (17, 99),
        (2100, 2047),
        (16500, 10**6),
        (40, 15),
    ]
    feed_sets = [
        {
            "x": make_normal_array(2 if batch_dim == "2" else 1 + i % 3, 3),
            "trip_count": trip_count,
            "last_index": last_index,
        }
        for i, (trip_count, last_index) in enumerate(loop_bounds)
        if trip_count or batch_dim == "2"
    ]
    assert_litert_matches(proto, *feed_sets)


def test_scan_output_has_data_dependent_element_shape():
    proto = build_model("""g (float[6] x, int64 trip_count) => (z) <float zero = {0}> {
        z = Loop<body = b (int64 i, bool c) => (bool next_c, int64[1,?] row) {
            next_c = Identity(c) mask = Greater(x, zero) indices = NonZero(mask)
            row = Add(indices, i)
        }>(trip_count, "")
    }""")
    x = make_normal_array(6)
    assert_litert_matches(proto, {"x": x, "trip_count": 20}, {"x": -abs(x), "trip_count": 2})


def test_carried_tensor_grows_from_empty():
    proto = build_model("""g (float[1,3] x, int64 trip_count) => (y) <float[0,3] empty = {}> {
        y = Loop<body = b (int64 i, bool c, float[?,3] v) => (bool next_c, float[?,3] next) {
            next_c = Identity(c) next = Concat<axis = 0>(v, x)
        }>(trip_count, , empty)
    }""")
    x = make_normal_array(1, 3)
    assert_litert_matches(
        proto, *({"x": x, "trip_count": trip_count} for trip_count in (3, 0, 1, 5))
    )


def test_unselected_branch_is_not_prepared():
    proto = build_model("""g (float[N] x) => (y) <int64 six = {6}, int64[2] shape = {2, 3}> {
        size = Size(x)
        is_six = Equal(size, six)
        y = If(is_six) <
            then_branch = t () => (float[2] sums) <int64[1] axes = {1}> {
                rows = Reshape(x, shape) sums = ReduceSum<keepdims = 0>(rows, axes) },
            else_branch = e () => (float[?] negated) { negated = Neg(x) }>
    }""")
    assert_litert_matches(proto, *({"x": make_normal_array(size)} for size in (5, 6, 0, 6, 1)))


def build_random_scan(seed, dims):
    """Return the scan input axis, and a Scan model with seeded axes and directions.

    `dims` is (sequence length, *element shape).
    """
    rng = np.random.default_rng(seed)
    input_axis, output_axis = rng.integers(-3, 3, 2)
    input_direction, output_direction = rng.integers(0, 2, 2)
    input_dims = list(dims[1:])
    input_dims.insert(input_axis % 3, dims[0])
    element_type = f"float[{dims[1]},{dims[2]}]"
    return input_axis % 3, build_model(f"""g (float[{",".join(input_dims)}] x, {element_type} s)
        => (y, z) {{
        y, z = Scan<num_scan_inputs = 1,
            scan_input_axes = [{input_axis}], scan_input_directions = [{input_direction}],
            scan_output_axes = [{output_axis}], scan_output_directions = [{output_direction}],
            body = b ({element_type} v, {element_type} e)
                => ({element_type} next, {element_type} row) {{
                next = Sub(e, v) row = Mul(next, s)
        }}>(s, x)
    }}""")


@pytest.mark.parametrize("seed", range(8))
def test_scan_follows_axes_and_directions(seed):
    dims = ("T" if seed & 1 else "19", "N" if seed & 2 else "2", "3")
    scan_axis, proto = build_random_scan(seed, dims)
    shapes = [(19, 2, 3), (1 if seed & 1 else 19, 4 if seed & 2 else 2, 3)]
    feed_sets = [
        {
            "x": np.moveaxis(make_normal_array(*shape), 0, scan_axis),
            "s": make_normal_array(*shape[1:]),
        }
        for shape in shapes
    ]
    assert_litert_matches(proto, *feed_sets)


@pytest.mark.parametrize("seed", range(3))
def test_static_scan_is_unrolled_for_barracuda(seed, tmp_path):
    _, proto = build_random_scan(seed, ("4", "2", "3"))
    compiled_model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,prepare-nn")
    assert "onnx.Loop" not in opt_tool.to_text(compiled_model)
    opt_tool.check(compiled_model)
    opt_tool.save(compiled_model, tmp_path / "model.nn")


def build_untyped_loop(output_declaration, consumer_nodes):
    return build_model(f"""g (float[2,3] x, int64 trip_count) => ({output_declaration})
    <int64[2] flat_shape = {{-1, 3}}> {{
        final_state, z = Loop<body = b (int64 i, bool c, v) => (next_c, next, row) {{
            next_c = Identity(c) next = Neg(v) row = Abs(v)
        }}>(trip_count, "", x)
        {consumer_nodes} }}""")


@pytest.mark.parametrize(
    ("output_declaration", "consumer_nodes", "trip_counts"),
    [
        ("z", "", (3, 0)),
        ("float[?,?,?] z", "", (3, 0)),
        ("y", "y = Shape(z)", (3, 0)),
        ("y", "t = Sqrt(z) y = Mul(t, t)", (3, 0)),
        ("y", "y = ReduceSum<keepdims = 0>(z)", (3, 0)),
        ("y", "y = Reshape(z, flat_shape)", (3, 0)),
        ("y", "t = Sqrt(z) y = Transpose<perm = [1, 0, 2]>(t)", (3, 1)),
        ("y", "y = Add(z, x)", (3, 1)),
    ],
)
def test_untyped_body_matches_after_zero_iterations(
    output_declaration, consumer_nodes, trip_counts
):
    """`trip_counts` omits 0 where ONNX Runtime fails after zero iterations."""
    feed_sets = [
        {"x": make_normal_array(2, 3), "trip_count": trip_count} for trip_count in trip_counts
    ]
    assert_litert_matches(build_untyped_loop(output_declaration, consumer_nodes), *feed_sets)


def test_untyped_body_is_rejected_if_result_depends_on_rank():
    proto = build_untyped_loop("y", "y = ReduceSum(z)")
    with pytest.raises(opt_tool.OptToolError, match="LiteRT"):
        assert_litert_matches(proto)
