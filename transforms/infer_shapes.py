"""The infer-shapes pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.signature import get_functions, update_function_type


@dataclass(frozen=True)
class InferShapes(ModulePass):
    """Infer the most precise type of every value, and verify the declared types."""

    name = "infer-shapes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_functions(op):
            ShapeAnalysis(function, verify_static_types=True)
            update_function_type(function)
