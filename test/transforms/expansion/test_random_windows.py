"""expand-formulas on seeded random window geometries, at static and symbolic sizes."""

import os

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.litert_runs import assert_litert_matches, make_normal_array, run_tflite
from support.round_trips import build_model

SEEDS = range(int(os.environ.get("OPT_TOOL_SEEDS", 4)))


def make_random_window(rng, spatial_rank):
    """Return a random (kernel shape, attribute text, input sizes, window count per axis)."""
    kernel_shape, strides, dilations = (
        rng.integers(1, upper_bound, spatial_rank) for upper_bound in (5, 4, 3)
    )
    pads, dilated_kernel_shape = (
        rng.integers(0, np.tile(kernel_shape, 2)),
        (kernel_shape - 1) * dilations + 1,
    )
    input_sizes = dilated_kernel_shape + rng.integers(0, 6, spatial_rank)
    window_counts = (
        input_sizes + pads[:spatial_rank] + pads[spatial_rank:] - dilated_kernel_shape
    ) // strides + 1
    attributes = f"strides={strides.tolist()}, dilations={dilations.tolist()}, pads={pads.tolist()}"
    return kernel_shape.tolist(), attributes, input_sizes.tolist(), window_counts.tolist()


def build_symbolic_model(rng, body, feeds, output_names="y"):
    """Build a model in which each input dimension above 1 is symbolic with probability 1/3."""
    input_declarations = []
    for name, array in feeds.items():
        dims = [
            f"{name}{axis}" if size > 1 and rng.random() < 1 / 3 else str(size)
            for axis, size in enumerate(array.shape)
        ]
        input_declarations.append(f"float[{','.join(dims)}] {name}")
    return build_model(f"g ({', '.join(input_declarations)}) => ({output_names}) {body}")


def assert_model_matches_with_symbolic_dims(rng, body, output_names="y", **feeds):
    assert_litert_matches(build_symbolic_model(rng, body, feeds, output_names), feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_col2im_matches_reference_implementation(seed):
    """ONNX Runtime differs from the reference implementation on some padded 3D images."""
    rng = np.random.default_rng(seed)
    kernel_shape, attributes, input_sizes, window_counts = make_random_window(
        rng, spatial_rank := 1 + seed % 3
    )
    body = f"""{{ i = Constant<value_ints={input_sizes}>()
        b = Constant<value_ints={kernel_shape}>()
        y = Col2Im<{attributes}>(x, i, b) }}"""
    feeds = {
        "x": make_normal_array(2, spatial_rank * np.prod(kernel_shape), np.prod(window_counts))
    }
    model = build_symbolic_model(rng, body, feeds)
    expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run_tflite(model, feeds), expected, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_max_pool_indices_match_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    kernel_shape, attributes, input_sizes, _ = make_random_window(rng, 1 + seed % 2)
    pool_attributes = f"ceil_mode={rng.integers(2)}, storage_order={rng.integers(2)}"
    body = f"{{ y, i = MaxPool<kernel_shape={kernel_shape}, {attributes}, {pool_attributes}>(x) }}"
    x = make_normal_array(2, 3, *input_sizes).round()  # rounding produces equal maxima
    assert_model_matches_with_symbolic_dims(rng, body, "i", x=x)


@pytest.mark.parametrize("seed", SEEDS)
def test_deform_conv_matches_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    kernel_shape, attributes, input_sizes, window_counts = make_random_window(rng, 2)
    group_count, offset_group_count = rng.integers(1, 3, 2).tolist()
    body = f"""<float{[2, 4 // group_count, *kernel_shape]} w> {{ y = DeformConv<{attributes},
        group={group_count}, offset_group={offset_group_count}>(x, w, o) }}"""
    offsets = 2 * make_normal_array(
        2, 2 * offset_group_count * np.prod(kernel_shape), *window_counts
    )
    assert_model_matches_with_symbolic_dims(
        rng, body, x=make_normal_array(2, 4, *input_sizes), o=offsets
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_stft_matches_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    frame_length, frame_step = 2 ** int(rng.integers(1, 5)), rng.integers(1, 20)
    body = f"<int64 s = {{{frame_step}}}, float[{frame_length}] w> {{ y = STFT(x, s, w) }}"
    x = make_normal_array(2, frame_length + rng.integers(0, 40), 1)
    assert_model_matches_with_symbolic_dims(rng, body, x=x)
