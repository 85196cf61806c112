"""Generators of small random single-layer ONNX models, for testing a target on its runtime."""

from support.random_builder import RandomModelBuilder
from support.random_layers import elementwise, linear, movement, precision, reduction, spatial
from support.random_layers.common import LAYER_FAMILIES

__all__ = ["LAYER_FAMILIES", "RandomModelBuilder"]

_REGISTERING_MODULES = (elementwise, linear, movement, precision, reduction, spatial)
