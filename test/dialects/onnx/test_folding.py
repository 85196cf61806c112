"""Constant folding matches ONNX Runtime."""

import pytest

from support.random_layers import LAYER_FAMILIES, RandomModelBuilder
from support.rewrites import assert_equivalent_after_passes


class ConstantModelBuilder(RandomModelBuilder):
    def add_feed(self, array):
        return self.add_constant(array)


@pytest.mark.parametrize(
    "family", sorted(LAYER_FAMILIES.keys() - {"resize", "norm", "grid_sample"})
)
def test_folding_random_layers_preserves_results(family):
    for seed in range(6):
        builder = ConstantModelBuilder(seed)
        assert_equivalent_after_passes(
            "fold-constants", builder.build_onnx_model(LAYER_FAMILIES[family](builder))
        )
