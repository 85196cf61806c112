"""The activations that have LiteRT operators, and their fusion into their producers."""

import math

from xdsl.ir import Operation

from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.core.tensors import get_dtype

FUSABLE_ACTIVATIONS = ("none", "relu", "relu6")

CLIP_OPCODES_BY_BOUNDS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}
"""Maps the (min, max) bounds of a clip to the equivalent operator that XNNPACK supports."""

_KINDS_WITH_FUSED_ACTIVATION = {"add", "sub", "mul", "conv", "dense", "max_pool", "avg_pool"}


def get_fused_activation(op: Operation) -> Layer | None:
    """Return the relu or relu6 user of `op` that is fused into the operator of `op`, or None."""
    if not isinstance(op, Layer) or op.kind not in _KINDS_WITH_FUSED_ACTIVATION:
        return None
    has_activation = isinstance(op, ActivatedLayer) and op.activation != "none"
    if has_activation or get_dtype(op.result) != "float32":
        return None
    user = op.result.get_user_of_unique_use()
    if isinstance(user, Layer) and user.kind in FUSABLE_ACTIVATIONS and user.parent is op.parent:
        return user
    return None
