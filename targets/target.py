"""The interface of an output format. Each package in `targets` exports one as `TARGET`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.dialects.context import create_context
from opt_tool.dialects.core.diagnostics import Diagnostic
from opt_tool.transforms.target_profile import CPU_PROFILE, TargetProfile


class WriteOptions(NamedTuple):
    generic: bool = False
    """MLIR only: whether to print every op in the generic syntax."""
    elide_weights: bool = False
    """MLIR only: whether to omit large tensors."""
    diagnostics: Sequence[Diagnostic] = ()
    """The diagnostics of earlier passes, for a format that stores warnings."""


class Target(ABC):
    profiles: ClassVar[tuple[TargetProfile, ...]] = (CPU_PROFILE,)
    """The runtimes that read this format. The first is the default."""

    def get_passes(self) -> Sequence[ModulePass]:
        """Return the passes that make a module legal for this target."""
        return ()

    def legalize_module(self, module: ModuleOp) -> ModuleOp:
        """Return a clone of `module` after running the passes of `get_passes` on it."""
        legalized_module, context = module.clone(), create_context()
        for module_pass in self.get_passes():
            module_pass.apply(context, legalized_module)
        return legalized_module

    @abstractmethod
    def write_module(self, module: ModuleOp, path: Path, options: WriteOptions) -> None:
        """Write `module`, which is not modified. `path` is replaced atomically."""
