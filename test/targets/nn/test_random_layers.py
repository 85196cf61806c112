"""`prepare-nn` preserves the results of random layers, and most of them can be saved as .nn."""

import pytest

import opt_tool
from opt_tool.dialects.core.diagnostics import UnsupportedError
from support.nn_files import read_nn_file
from support.random_layers import LAYER_FAMILIES, RandomModelBuilder

SEEDS = range(6)
MIN_COMPILED_COUNT_BY_FAMILY = {
    "resize": 5,
    "data_movement": 3,
    "indexing": 3,
    "scatter": 4,
    "grid_sample": 4,
    "matrix_product": 5,
    "recurrent_op": 4,
}
"""The minimum number of `SEEDS` that compile, for each family that has rejected cases."""
REJECTED_CASES = (("data_movement", 5), ("indexing", 2))
"""The only (family, seed) pairs that are rejected with static shapes."""


@pytest.mark.parametrize("family", LAYER_FAMILIES)
def test_random_layers_are_preserved_and_written(family, tmp_path):
    compiled_count = sum(assert_layer_preserved(family, seed, tmp_path) for seed in SEEDS)
    assert compiled_count >= MIN_COMPILED_COUNT_BY_FAMILY.get(family, len(SEEDS))


def assert_layer_preserved(family, seed, tmp_path):
    """Assert that `prepare-nn` preserves the results. Return whether the .nn file was written."""
    builder, has_dynamic_axis = RandomModelBuilder(seed), seed % 3 == 0
    proto = builder.build_onnx_model(LAYER_FAMILIES[family](builder), has_dynamic_axis)
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,prepare-nn")
    opt_tool.check(model, builder.feeds)
    try:
        opt_tool.save(model, tmp_path / "m.nn")
    except UnsupportedError as error:
        assert "--input-shape" in str(error) or "--pass bind" not in str(error)
        requires_static_shapes = has_dynamic_axis and family in MIN_COMPILED_COUNT_BY_FAMILY
        assert requires_static_shapes or (family, seed) in REJECTED_CASES, error
        return False
    network = read_nn_file(tmp_path / "m.nn")
    defined_names = {*network.inputs, *(name for _, name, _ in network.memories)}
    for layer in network.layers:
        assert defined_names >= set(layer.inputs) and layer.name not in defined_names
        defined_names.add(layer.name)
    assert defined_names >= {port.name for port in proto.graph.output}
    return True
