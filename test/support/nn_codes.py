"""Barracuda's layer type and activation codes, independent of the table that the writer uses."""

from enum import IntEnum


class LayerType(IntEnum):
    DENSE = 1
    MAT_MUL = 2
    CONV_2D = 20
    DEPTHWISE_CONV_2D = 21
    CONV_2D_TRANS = 22
    UPSAMPLE_2D = 23
    MAX_POOL_2D = 25
    AVG_POOL_2D = 26
    GLOBAL_AVG_POOL_2D = 28
    BORDER_2D = 29
    ACTIVATION = 50
    NORMALIZATION = 52
    LRN = 53
    RANDOM_UNIFORM = 65
    MUL = 102
    DIV = 103
    MAX = 111
    REDUCE_MAX = 124
    REDUCE_SUM = 128
    WHERE = 149
    SIGN = 150
    ARG_MIN = 164
    RESHAPE = 201
    TRANSPOSE = 202
    RESAMPLE_2D = 209
    CONCAT = 210
    STRIDED_SLICE = 211
    TILE = 212
    NON_MAX_SUPPRESSION = 214
    LOAD = 255


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SOFTMAX = 2
    TANH = 3
    RELU6 = 6
    LEAKY_RELU = 7
    SELU = 8
    HARD_SIGMOID = 21
    CLIP = 103
    EXP = 113
    ACOSH = 201
    ASINH = 203
    ATANH = 205
    SIN = 208
