"""The .nn target: the `barracuda` dialect as a model file for Unity's Barracuda 3."""

from collections.abc import Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.targets.nn.passes import PrepareNn
from opt_tool.targets.nn.profile import BARRACUDA_PROFILE
from opt_tool.targets.nn.writer import write_nn_file
from opt_tool.targets.target import Target, WriteOptions


class NnTarget(Target):
    profiles = (BARRACUDA_PROFILE,)

    def get_passes(self) -> Sequence[ModulePass]:
        return [PrepareNn()]

    def write_module(self, module: ModuleOp, path: Path, options: WriteOptions) -> None:
        write_nn_file(module, path, self.legalize_module, options.diagnostics)


TARGET = NnTarget()
