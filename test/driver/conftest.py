import numpy as np
import onnx
import pytest

from support.round_trips import parse_model


@pytest.fixture
def conv_file(tmp_path):
    """The path of a dynamic model whose input and output are channels-first feature maps."""
    model = parse_model("""
        net (float[n, 3, h, w] image) => (float[n, 4, h, w] features) {
            convolved = Conv <pads = [1, 1, 1, 1]> (image, weights)
            features = Relu(convolved)
        }""")
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, tmp_path / "my modèle.onnx")
    return tmp_path / "my modèle.onnx"
