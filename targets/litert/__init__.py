"""The LiteRT target: the `barracuda` dialect as a .tflite file of built-in operators."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from opt_tool.dialects.core.diagnostics import UnsupportedError, emit_diagnostic
from opt_tool.dialects.signature import get_main_function, get_signatures
from opt_tool.targets.files import open_atomic
from opt_tool.targets.litert.profiles import GPU_PROFILE, XNNPACK_PROFILE, has_gpu_profile
from opt_tool.targets.target import Target, WriteOptions

if TYPE_CHECKING:
    from opt_tool.targets.litert.gpu.delegation import Delegation
    from opt_tool.targets.litert.graph import Subgraph

_DEFAULT_SIGNATURE = "serving_default"


def _get_entry_functions(module: ModuleOp) -> dict[str, FuncOp]:
    return get_signatures(module) or {_DEFAULT_SIGNATURE: get_main_function(module)}


class LiteRtTarget(Target):
    profiles = (XNNPACK_PROFILE, GPU_PROFILE)

    def get_passes(self) -> Sequence[ModulePass]:
        from opt_tool.targets.litert.passes import PrepareLiteRt

        return [PrepareLiteRt()]

    def write_module(self, module: ModuleOp, path: Path, options: WriteOptions) -> None:
        subgraphs = self._encode_module(module)
        from opt_tool.targets.litert.flatbuffer import write_model

        if has_gpu_profile(module):
            from opt_tool.targets.litert.gpu.diagnostics import find_gpu_diagnostics

            for diagnostic in find_gpu_diagnostics(
                _get_entry_functions(module).values(), subgraphs
            ):
                emit_diagnostic(diagnostic)
        with open_atomic(path) as file:
            write_model(subgraphs, file)

    def predict_gpu_delegation(self, module: ModuleOp) -> Delegation:
        """Predict which operators of `module` the GPU accelerator does not support."""
        from opt_tool.targets.litert.gpu.delegation import predict_delegation

        return predict_delegation(self._encode_module(module))

    def _encode_module(self, module: ModuleOp) -> list[Subgraph]:
        if not (find_spec("ai_edge_litert") and find_spec("flatbuffers")):
            raise UnsupportedError(
                "writing .tflite requires the litert extra: pip install 'opt-tool[litert]'"
            )
        from opt_tool.targets.litert import validation
        from opt_tool.targets.litert.emitters.model import encode_functions

        for function in _get_entry_functions(module).values():
            validation.validate_signature(function)
            validation.validate_element_counts(function)
        functions_by_signature = _get_entry_functions(self.legalize_module(module))
        for function in functions_by_signature.values():
            validation.validate_ops(function)
        return encode_functions(functions_by_signature)


TARGET = LiteRtTarget()
