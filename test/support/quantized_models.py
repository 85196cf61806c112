"""Helpers that build quantized models from ONNX text and arrays."""

import numpy as np
import onnx

from support.round_trips import build_model


def build_quantized_model(model_text, opset=21, **array_by_name):
    """Parse `model_text`, and add each array that a node reads as an initializer."""
    model = build_model(model_text, opset)
    if not any(opset_import.domain == "com.microsoft" for opset_import in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    used_names = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name)
        for name, array in array_by_name.items()
        if name in used_names
    )
    return model


def make_integers(shape, dtype, low, high, seed=0):
    """Return seeded integers that are uniform in [`low`, `high`]."""
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def make_scales(shape, low=0.002, high=0.01, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)
