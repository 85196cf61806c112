"""Indexing, sampling and detection operators on LiteRT match ONNX Runtime at any size.

Each case has seeded shapes, of which a seeded subset of the axes is symbolic.
"""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.litert_files import get_operator_names, save_checked_model
from support.litert_runs import assert_litert_matches, open_litert_runner
from support.round_trips import build_model, run_model

SEEDS = range(int(os.environ.get("OPT_TOOL_SEEDS", "12")))
REDUCTIONS = ("none", "add", "mul", "max", "min")


def build_symbolic_model(nodes_text, feeds, dynamic_probability, rng, constants="", static_axes=()):
    """Build a model with the output `y`. `static_axes` has (input name, negative axis) pairs."""
    input_declarations = []
    for name, array in feeds.items():
        dims = [
            f"{name}{axis}"
            if rng.random() * bool(size) < dynamic_probability
            and (name, axis - array.ndim) not in static_axes
            else str(size)
            for axis, size in enumerate(array.shape)
        ]
        element_type = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(array.dtype))
        shape_text = f"[{','.join(dims)}]" if dims else ""
        input_declarations.append(f"{element_type.lower()}{shape_text} {name}")
    return build_model(
        f"g ({', '.join(input_declarations)}) => (y) <{constants}> {{ {nodes_text} }}", opset=21
    )


def run_tflite(model, feeds):
    with open_litert_runner(model) as runner:
        return runner.run_in_original_order(feeds)["y"]


def assert_matches_onnx_runtime(nodes_text, feeds, rng, tolerance=0, **model_options):
    model_options.setdefault("dynamic_probability", rng.choice([0, 0.5, 1]))
    model = build_symbolic_model(nodes_text, feeds, rng=rng, **model_options)
    actual, (expected,) = run_tflite(model, feeds), run_model(model, feeds)
    if tolerance:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def make_small_integers(rng, shape, dtype=np.float32):
    """Sample integers in [-2, 2], whose sums and products are exact in any order."""
    return np.asarray(rng.integers(-2, 3, shape)).astype(dtype)


def make_index_tuples(rng, outer_shape, indexed_sizes):
    return rng.integers(-np.array(indexed_sizes), indexed_sizes, (*outer_shape, len(indexed_sizes)))


def choose_scatter_dtype(rng, reduction):
    dtypes = ["float32", "float32", "int32", "int8"] + ["int64"] * (reduction != "mul")
    return rng.choice(dtypes + ["bool"] * (reduction in ("none", "add", "mul")))


@pytest.mark.parametrize("seed", SEEDS)
def test_gather_elements_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    axis = rng.integers(-len(shape), len(shape))
    index_shape = rng.integers(1, shape + 1)
    index_shape[axis] = rng.integers(0, 7)
    indices = rng.integers(-shape[axis], shape[axis], index_shape, rng.choice(["int32", "int64"]))
    feeds = {"x": make_small_integers(rng, shape), "i": indices}
    assert_matches_onnx_runtime(f"y = GatherElements<axis={axis}>(x, i)", feeds, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_gather_nd_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    batch_dims = rng.integers(len(shape))
    indexed_sizes = shape[batch_dims : rng.integers(batch_dims, len(shape)) + 1]
    outer_shape = (*shape[:batch_dims], *rng.integers(0, 4, rng.integers(3)))
    feeds = {
        "x": make_small_integers(rng, shape),
        "i": make_index_tuples(rng, outer_shape, indexed_sizes),
    }
    nodes_text = f"y = GatherND<batch_dims={batch_dims}>(x, i)"
    assert_matches_onnx_runtime(nodes_text, feeds, rng, static_axes=[("i", -1)])


@pytest.mark.parametrize("seed", SEEDS)
def test_scatter_elements_matches_reference(seed):
    rng, reduction = np.random.default_rng(seed), REDUCTIONS[seed % 5]
    shape, dtype = rng.integers(1, 5, rng.integers(1, 5)), choose_scatter_dtype(rng, reduction)
    axis = rng.integers(-len(shape), len(shape))
    index_shape = rng.integers(1, shape + 1)
    index_shape[axis] = rng.integers(0, 7)
    feeds = {
        "x": make_small_integers(rng, shape, dtype),
        "i": rng.integers(-shape[axis], shape[axis], index_shape, rng.choice(["int32", "int64"])),
        "u": make_small_integers(rng, index_shape, dtype),
    }
    nodes_text = f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, i, u)'
    assert_matches_onnx_runtime(nodes_text, feeds, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_scatter_nd_matches_reference(seed):
    rng, reduction = np.random.default_rng(seed), REDUCTIONS[seed % 5]
    shape, dtype = rng.integers(1, 5, rng.integers(1, 5)), choose_scatter_dtype(rng, reduction)
    index_depth, outer_shape = rng.integers(len(shape)) + 1, rng.integers(0, 5, rng.integers(3))
    feeds = {
        "x": make_small_integers(rng, shape, dtype),
        "i": make_index_tuples(rng, outer_shape, shape[:index_depth]),
        "u": make_small_integers(rng, (*outer_shape, *shape[index_depth:]), dtype),
    }
    nodes_text = f'y = ScatterND<reduction="{reduction}">(x, i, u)'
    assert_matches_onnx_runtime(nodes_text, feeds, rng, static_axes=[("i", -1)])


@pytest.mark.parametrize(
    ("element_count", "expected_operator"), [(500, "TOPK_V2"), (40_000, "UNSORTED_SEGMENT_MAX")]
)
def test_large_scatter_applies_last_update(tmp_path, element_count, expected_operator):
    rng = np.random.default_rng(0)
    feeds = {
        "x": make_small_integers(rng, element_count),
        "i": rng.integers(-element_count, element_count, element_count),
        "u": np.arange(element_count, dtype=np.float32),
    }
    model = build_symbolic_model("y = ScatterElements(x, i, u)", feeds, 0, rng)
    path = save_checked_model(tmp_path, model, **feeds)
    assert expected_operator in get_operator_names(path)
    assert path.stat().st_size < 16_000


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_keeps_non_finite_values(reduction):
    """The reference is NumPy: ONNX Runtime's min and max with NaN depend on the update order."""
    special_values = np.array([np.nan, np.inf, -np.inf, np.finfo(np.float32).min, 0, 2], np.float32)
    x, first_updates, second_updates = (
        grid.ravel() for grid in np.meshgrid(special_values, special_values, special_values)
    )
    indices = np.tile(np.arange(len(x)), 2)
    feeds = {"x": np.r_[x, special_values], "i": indices, "u": np.r_[first_updates, second_updates]}
    if reduction == "add":  # avoids overflow, which depends on the order of the terms
        feeds = {
            name: np.where(array == special_values[3], 1, array) for name, array in feeds.items()
        }
    reduction_function = {
        "none": lambda _, update: update,
        "add": np.add,
        "mul": np.multiply,
        "max": np.maximum,
        "min": np.minimum,
    }[reduction]
    expected = feeds["x"].copy()
    with np.errstate(all="ignore"):
        for updates in np.split(feeds["u"], 2):
            expected[: len(x)] = reduction_function(expected[: len(x)], updates)
    nodes_text = f'y = ScatterElements<reduction="{reduction}">(x, i, u)'
    model = build_symbolic_model(nodes_text, feeds, 0, np.random.default_rng(0))
    np.testing.assert_array_equal(run_tflite(model, feeds), expected, strict=True)


@pytest.mark.parametrize("indexing_node", ["GatherElements(x, e)", "ScatterElements(x, e, u)"])
@pytest.mark.parametrize("broadcast_node", ["Expand(i, shape)", "Tile(i, repeats)"])
def test_broadcast_indices_select_rows(indexing_node, broadcast_node):
    rng = np.random.default_rng(0)
    feeds = {
        "x": make_small_integers(rng, (4, 3, 2)),
        "i": rng.integers(-4, 4, (6, 1, 1)),
        "u": make_small_integers(rng, (6, 3, 2)),
    }
    constants = "int64[3] shape = {6, 3, 2}, int64[3] repeats = {1, 3, 2}"
    nodes_text = f"e = {broadcast_node} y = {indexing_node}"
    assert_matches_onnx_runtime(nodes_text, feeds, rng, constants=constants, dynamic_probability=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_hot_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, rng.integers(1, 4))
    feeds = {"i": rng.integers(-6, 6, shape), "d": np.array(4), "v": np.float32([-1, 3])}
    nodes_text = (
        f"y = OneHot<axis={rng.integers(-len(shape) - 1, len(shape) + 1)}>(i, {'dc'[seed % 2]}, v)"
    )
    assert_matches_onnx_runtime(nodes_text, feeds, rng, constants="int64 c = {3}")


@pytest.mark.parametrize("seed", SEEDS)
def test_trilu_matches_reference(seed):
    rng = np.random.default_rng(seed)
    feeds = {
        "x": make_small_integers(rng, rng.integers(1, 6, rng.integers(2, 5))),
        "k": np.array(rng.choice([-(2**40), -2, -1, 0, 1, 3, 2**40])),
    }
    nodes_text = f"y = Trilu<upper={rng.integers(2)}>(x{['', ', k', ', c'][seed % 3]})"
    assert_matches_onnx_runtime(nodes_text, feeds, rng, constants="int64 c = {-1}")


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float32"])
@pytest.mark.parametrize("range_operands", [(1, 8, 3), (8, 1, -2), (1, 8, -1), (8, 1, 2)])
def test_range_with_computed_delta_matches_reference(dtype, range_operands):
    feeds = {name: np.array(value, dtype) for name, value in zip("abc", range_operands)}
    assert_matches_onnx_runtime("y = Range(a, b, c)", feeds, np.random.default_rng(0))


def test_float_range_has_exact_element_count():
    """Each Range `limit` is `start` plus a multiple of `delta`, up to a rounding error."""
    rng, model = (
        np.random.default_rng(0),
        build_model("g (float a, float b, float c) => (y) { y = Range(a, b, c) }"),
    )
    starts, deltas = rng.integers(-9, 9, 300) / 10, rng.choice([-0.7, 0.1, 0.01, 0.25, 3.3], 300)
    limits = starts + deltas * rng.integers(-2, 200, 300)
    assert_litert_matches(
        model,
        *(
            dict(zip("abc", range_operands))
            for range_operands in np.float32([starts, limits, deltas]).T
        ),
    )


def test_constant_float_range_has_exact_element_count():
    constants = "float a = {0}, float b = {0.3}, float c = {0.1}"
    model = build_model(f"g (float x) => (y) <{constants}> {{ r = Range(a, b, c) y = Add(r, x) }}")
    assert run_tflite(model, {"x": np.zeros((), np.float32)}).shape == (4,)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("indexing_node", ["GatherElements(x, i)", "ScatterElements(x, i, x)"])
def test_unsigned_indexing_matches_reference(dtype, indexing_node):
    rng = np.random.default_rng(0)
    feeds = {"x": make_small_integers(rng, 9, dtype), "i": rng.integers(-9, 9, 9)}
    assert_matches_onnx_runtime(f"y = {indexing_node}", feeds, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_top_k_with_computed_k_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6, rng.integers(1, 4))
    axis = rng.integers(len(shape))
    dtype = rng.choice(["float32", "int64", "uint8", "int16"])
    feeds = {"x": make_small_integers(rng, shape, dtype), "k": rng.integers(0, shape[axis] + 1, 1)}
    nodes_text = (
        f"{('y, i', 'v, y')[seed % 2]} = TopK<axis={axis}, largest={rng.integers(2)}>(x, k)"
    )
    assert_matches_onnx_runtime(nodes_text, feeds, rng, static_axes=[("k", -1)])


@pytest.mark.parametrize("seed", SEEDS)
def test_compress_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 4))
    axis = None if seed % 3 == 0 else rng.integers(-len(shape), len(shape))
    axis_size = np.prod(shape) if axis is None else shape[axis]
    feeds = {
        "x": make_small_integers(rng, shape),
        "c": rng.random(rng.integers(1, axis_size + 3)) < 0.5,
    }
    attributes = "" if axis is None else f"<axis={axis}>"
    assert_matches_onnx_runtime(f"y = Compress{attributes}(x, c)", feeds, rng)


@pytest.mark.parametrize("target_shape", [(4, 3, 2), (0, -1, 2), (-1, 0, 1), (1, 1, 24)])
@pytest.mark.parametrize("dynamic_probability", [0, 1])
def test_reshape_to_computed_sizes_matches_reference(target_shape, dynamic_probability):
    rng = np.random.default_rng(0)
    feeds = {"x": make_small_integers(rng, (4, 6)), "s": np.array(target_shape)}
    model_options = {"dynamic_probability": dynamic_probability, "static_axes": [("s", -1)]}
    assert_matches_onnx_runtime("y = Reshape(x, s)", feeds, rng, **model_options)


@pytest.mark.parametrize("threshold", [-9, 0, 9])
@pytest.mark.parametrize("dynamic_probability", [0, 1])
def test_masked_assignment_matches_reference(threshold, dynamic_probability):
    rng = np.random.default_rng(0)
    nodes_text = """
        mask = Greater(x, t) coordinates = NonZero(mask) i = Transpose(coordinates)
        values = GatherND(x, i) updates = Mul(values, values) y = ScatterND(x, i, updates)
    """
    feeds = {"x": make_small_integers(rng, (2, 3, 4)), "t": np.array(threshold, np.float32)}
    assert_matches_onnx_runtime(nodes_text, feeds, rng, dynamic_probability=dynamic_probability)


@pytest.mark.parametrize("seed", SEEDS)
def test_non_max_suppression_matches_reference(seed):
    """Integer coordinates give degenerate boxes, tied scores and IoUs equal to the threshold."""
    rng = np.random.default_rng(seed)
    batch_size, class_count = (1, 1) if seed % 3 == 0 else rng.integers(1, 4, 2)
    box_count = rng.choice([0, 1, 12, 30, 30])
    optional_operands = {
        "m": np.array([rng.choice([-1, 3, 2**63 - 1, 2**63 - 1])]),
        "o": np.float32([rng.choice([0, 0.25, 0.5, 0.75, 1])]),
        "t": np.float32([rng.choice([-1, 0, 9])]),
    }
    optional_operands = dict(list(optional_operands.items())[: rng.choice([1, 2, 3, 3])])
    feeds = {
        "b": rng.integers(-1, 5, (batch_size, box_count, 4)).astype(np.float32),
        "s": make_small_integers(rng, (batch_size, class_count, box_count)),
    }
    constants = ", ".join(
        f"{'int64' if name == 'm' else 'float'}[1] {name} = {{{array.item()}}}"
        for name, array in optional_operands.items()
    )
    operands = ", ".join(["b", "s", *optional_operands])
    nodes_text = f"y = NonMaxSuppression<center_point_box={rng.integers(2)}>({operands})"
    if seed % 2:
        assert_matches_onnx_runtime(nodes_text, feeds, rng, constants=constants)
    else:
        assert_matches_onnx_runtime(nodes_text, feeds | optional_operands, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_grid_sample_matches_reference(seed):
    rng = np.random.default_rng(seed)
    mode = ("linear", "nearest", "cubic")[seed % 3]
    padding_mode = ("zeros", "border", "reflection")[seed // 3 % 3]
    spatial_rank, batch_size = 2 if mode == "cubic" else rng.integers(2, 4), rng.integers(1, 3)
    feeds = {
        "x": make_small_integers(rng, (batch_size, *rng.integers(1, 6, spatial_rank + 1))),
        "g": np.float32(
            rng.uniform(-3, 3, (batch_size, *rng.integers(1, 5, spatial_rank), spatial_rank))
        ),
    }
    attributes = f'mode="{mode}", padding_mode="{padding_mode}", align_corners={rng.integers(2)}'
    nodes_text = f"t = {rng.choice(['Identity', 'Tanh'])}(x) y = GridSample<{attributes}>(t, g)"
    assert_matches_onnx_runtime(nodes_text, feeds, rng, tolerance=2e-5)


def test_grid_sample_pads_an_infinite_image_with_zeros():
    feeds = {"x": np.full((1, 1, 2, 2), np.inf, np.float32), "g": np.float32([[[[5, 0], [0, 0]]]])}
    assert_matches_onnx_runtime("y = GridSample(x, g)", feeds, np.random.default_rng(0))


@pytest.mark.parametrize("seed", SEEDS)
def test_roi_align_matches_reference(seed):
    rng = np.random.default_rng(seed)
    batch_size, region_count = rng.integers(1, 3), rng.choice([0, 1, 4, 4])
    starts = rng.uniform(-4, 10, (region_count, 2))
    feeds = {
        "x": make_small_integers(rng, (batch_size, *rng.integers(1, 8, 3))),
        "r": np.float32(
            np.c_[
                starts, starts + rng.uniform(0, 12, starts.shape) * (rng.random(starts.shape) < 0.9)
            ]
        ),
        "i": rng.integers(0, batch_size, region_count),
    }
    attributes = (
        f'mode="{rng.choice(["avg", "max"])}", sampling_ratio={seed % 3},'
        f' coordinate_transformation_mode="{rng.choice(["half_pixel", "output_half_pixel"])}",'
        f" output_height={rng.integers(1, 4)}, output_width={rng.integers(1, 4)},"
        f" spatial_scale={rng.choice([0.5, 1.0])}"
    )
    assert_matches_onnx_runtime(f"y = RoiAlign<{attributes}>(x, r, i)", feeds, rng, tolerance=2e-5)
