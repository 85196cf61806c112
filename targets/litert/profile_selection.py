"""The pass that implements `--profile`."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.targets.litert.profiles import GPU_PROFILE
from opt_tool.transforms.target_profile import CPU_PROFILE, set_profile


@dataclass(frozen=True)
class SetProfile(ModulePass):
    """Record the processor that later passes optimize for: the CPU, or LiteRT's GPU accelerator."""

    name = "set-profile"

    device: Literal["cpu", "gpu"] = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        set_profile(op, GPU_PROFILE if self.device == "gpu" else CPU_PROFILE)
