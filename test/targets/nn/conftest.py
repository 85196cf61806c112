import pytest

import opt_tool
from support.nn_files import read_nn_file
from support.round_trips import build_model


@pytest.fixture
def compile_to_nn(tmp_path):
    """A function that compiles ONNX text or a ModelProto to `m.nn`, and decodes that file."""

    def compile_model(model, signed_names=()):
        proto = (
            build_model(model, opset=21, signed=signed_names) if isinstance(model, str) else model
        )
        opt_tool.save(opt_tool.compile(opt_tool.load(proto)), tmp_path / "m.nn")
        return read_nn_file(tmp_path / "m.nn")

    return compile_model
