"""The codes of layer types and activations in a .nn file."""

from enum import IntEnum


class LayerType(IntEnum):
    DENSE = 1
    MAT_MUL = 2
    CONV_2D = 20
    DEPTHWISE_CONV_2D = 21
    CONV_2D_TRANS = 22
    UPSAMPLE_2D = 23
    CONV_3D = 30
    ACTIVATION = 50
    SCALE_BIAS = 51
    NORMALIZATION = 52
    LRN = 53
    RANDOM_NORMAL = 64
    RANDOM_UNIFORM = 65
    MULTINOMIAL = 66
    CONSTANT_OF_SHAPE = 199
    RESHAPE = 201
    TRANSPOSE = 202
    GATHER = 205
    DEPTH_TO_SPACE = 206
    SPACE_TO_DEPTH = 207
    EXPAND = 208
    RESAMPLE_2D = 209
    STRIDED_SLICE = 211
    TILE = 212
    SHAPE = 213
    NON_MAX_SUPPRESSION = 214
    LOAD = 255


def _assign_codes(first_code: int, layer_kinds: str) -> dict[str, int]:
    """Assign consecutive codes from `first_code` to the space-separated `layer_kinds`."""
    return {layer_kind: first_code + index for index, layer_kind in enumerate(layer_kinds.split())}


POOL_TYPES = _assign_codes(25, "max_pool avg_pool")
PAD_TYPES = {"constant": 29, "reflect": 160, "edge": 162}
REDUCTION_TYPES = _assign_codes(124, "reduce_max reduce_mean reduce_min reduce_prod reduce_sum")
AXIS_TYPES = _assign_codes(163, "arg_max arg_min") | {"concat": 210}
PARAMETERLESS_TYPES = {
    **_assign_codes(27, "global_max_pool global_avg_pool"),
    **_assign_codes(100, "add sub mul div pow"),
    **_assign_codes(110, "min max"),
    **_assign_codes(140, "greater greater_equal less less_equal equal or and not xor where sign"),
}
"""The layers whose records have only input tensors."""

SOFTMAX_ACTIVATIONS = {"softmax": 2, "log_softmax": 10}
ACTIVATIONS = {
    **_assign_codes(0, "none relu"),
    **_assign_codes(3, "tanh sigmoid elu relu6 leaky_relu selu swish"),
    "hard_sigmoid": 21,
    **_assign_codes(100, "abs neg ceil clip floor round"),
    **_assign_codes(110, "reciprocal sqrt"),
    **_assign_codes(113, "exp log"),
    **_assign_codes(200, "acos acosh asin asinh atan atanh cos cosh sin sinh tan erf"),
}
