"""The ONNX frontend: imports `.onnx` and `.onnxtxt` files, and in-memory ModelProtos."""

from opt_tool.frontends.onnx.files import read_model
from opt_tool.frontends.onnx.model import import_model

__all__ = ["import_model", "read_model"]
