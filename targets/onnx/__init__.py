"""The ONNX target: standard ONNX, from either dialect."""

from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from opt_tool.targets.onnx.model import export_model, write_model
from opt_tool.targets.target import Target, WriteOptions

__all__ = ["TARGET", "export_model"]


class OnnxTarget(Target):
    def write_module(self, module: ModuleOp, path: Path, options: WriteOptions) -> None:
        write_model(module, path)


TARGET = OnnxTarget()
