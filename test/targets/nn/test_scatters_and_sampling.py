"""Scatters and sampling operators are legalized to layers that Barracuda supports."""

import numpy as np
import pytest

import opt_tool
from support.rewrites import make_signed_inputs
from support.round_trips import build_model


def assert_model_legalizes_and_saves(tmp_path, model_text, **feeds):
    proto = build_model(model_text, opset=21)
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,prepare-nn")
    opt_tool.check(model, make_signed_inputs(proto) | feeds)
    opt_tool.save(model, tmp_path / "model.nn")


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("has_constant_indices", [False, True])
def test_scatter_with_duplicate_indices_matches_reference(
    tmp_path, reduction, has_constant_indices
):
    indices = [4, -1, 4, 0, 4, 4, 2, 4, -3]
    indices_declaration = f"int64[9,1] i = {{{str(indices)[1:-1]}}}"
    signature_suffix = (
        f"u) => (y) <{indices_declaration}>" if has_constant_indices else "u, int64[9,1] i) => (y)"
    )
    assert_model_legalizes_and_saves(
        tmp_path,
        f"""g (float[5,3] x, float[9,3] {signature_suffix}
        {{ y = ScatterND<reduction="{reduction}">(x, i, u) }}""",
        **({} if has_constant_indices else {"i": np.reshape(indices, (9, 1))}),
    )


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample_matches_reference(tmp_path, mode, padding_mode):
    assert_model_legalizes_and_saves(
        tmp_path,
        f"""g (float[2,3,4,5] x, float[2,3,2,2] grid) => (y)
        {{ y = GridSample<mode="{mode}", padding_mode="{padding_mode}">(x, grid) }}""",
        grid=np.random.default_rng(0).uniform(-3, 3, (2, 3, 2, 2)).astype(np.float32),
    )


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_matches_reference(tmp_path, mode):
    assert_model_legalizes_and_saves(
        tmp_path,
        f"""g (float[2,3,6,7] x, float[2,4] r, int64[2] i) => (y) {{
            y = RoiAlign<mode="{mode}", output_height=2, output_width=3, sampling_ratio=2>(x, r, i)
        }}""",
        r=np.float32([[0.5, 1, 4, 5.5], [-3, 2, 9, 4]]),
        i=np.array([1, 0]),
    )


def test_compress_with_constant_condition_matches_reference(tmp_path):
    model_text = "g (float[2,4] x) => (y) <bool[3] c = {1, 0, 1}> { y = Compress<axis=-1>(x, c) }"
    assert_model_legalizes_and_saves(tmp_path, model_text)
