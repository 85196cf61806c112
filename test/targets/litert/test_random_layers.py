"""Random layers on LiteRT match ONNX Runtime."""

import os

import pytest

import opt_tool
from support.random_layers import LAYER_FAMILIES, RandomModelBuilder

SEEDS = range(int(os.environ.get("OPT_TOOL_SEEDS", "12")))


def assert_matches_reference(family, seed, has_dynamic_axis):
    builder = RandomModelBuilder(seed)
    proto = builder.build_onnx_model(LAYER_FAMILIES[family](builder), has_dynamic_axis)
    model = opt_tool.compile(
        opt_tool.load(proto), f"layout-nhwc{{io={builder.choose_option('nhwc', 'keep')}}}"
    )
    opt_tool.check(model, builder.feeds, format="tflite")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", LAYER_FAMILIES)
def test_static_shapes_match_reference(family, seed):
    assert_matches_reference(family, seed, has_dynamic_axis=False)


@pytest.mark.parametrize("family", LAYER_FAMILIES)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_dynamic_first_axis_matches_reference(family, seed):
    assert_matches_reference(family, seed, has_dynamic_axis=True)
