"""The runtimes that a .tflite file is compiled for."""

from dataclasses import replace

from xdsl.ir import Operation

from opt_tool.dialects.onnx.axis_rules import Penalty
from opt_tool.transforms.target_profile import CPU_PROFILE, TargetProfile, get_profile

_INTEGER_TYPES = (f"{sign}int{bit_width}" for sign in ("", "u") for bit_width in (8, 16, 32, 64))

XNNPACK_PROFILE = replace(
    CPU_PROFILE,
    name="xnnpack",
    max_rank=6,
    dtypes=frozenset(("bool", "float16", "float32", "float64", *_INTEGER_TYPES)),
)
"""LiteRT's default CPU delegate. Its layout costs and tile width are those of `CPU_PROFILE`.

Above `max_rank`, older runtimes abort on a broadcast or a transpose, or return incorrect values.
"""

GPU_PROFILE = TargetProfile(
    "gpu",
    {
        penalty: cost
        for penalty, cost in CPU_PROFILE.layout_costs.items()
        if penalty not in (Penalty.PER_HEAD_MATMUL, Penalty.WEIGHTS_AS_LHS)
    },
    max_rank=4,
)
"""LiteRT's GPU accelerator, whose BATCH_MATMUL does not broadcast.

An operator that exceeds the limits of this profile is still legal, and runs on the CPU.
"""


def has_gpu_profile(op: Operation) -> bool:
    """Return whether the module of `op` is compiled for the GPU accelerator."""
    return get_profile(op).name == GPU_PROFILE.name


def get_runtime_profile(op: Operation) -> TargetProfile:
    """Return the profile of the LiteRT delegate that the module of `op` is compiled for."""
    return GPU_PROFILE if has_gpu_profile(op) else XNNPACK_PROFILE
