"""The version of each operator, and the oldest runtime that supports it.

CPU kernels accept a version below the required version, but delegates and older runtimes then
ignore the features that they do not implement. The tables cover the emitted operators and types.
"""

from collections.abc import Iterable, Iterator

from opt_tool.dialects.core.tensors import get_dtype_name
from opt_tool.targets.litert.graph import Operator, Tensor

_DTYPE_VERSIONS_BY_OPCODE: dict[str, dict[str, int]] = {
    opcode: {"int8": 2, **version_by_dtype}
    for opcodes, version_by_dtype in (
        ("ADD", {"int64": 4, "float16": 6}),
        ("ARG_MAX ARG_MIN", {"bool": 3}),
        ("AVERAGE_POOL_2D MAX_POOL_2D MEAN REDUCE_MAX REDUCE_MIN", {"int16": 3}),
        ("BROADCAST_TO", {"int8": 3, "int16": 3, "float16": 5}),
        ("CONCATENATION", {"int16": 3, "uint32": 4, "float16": 6}),
        ("CONV_2D DEPTHWISE_CONV_2D", {"int8": 3}),
        ("BATCH_MATMUL DEPTH_TO_SPACE GELU LOGISTIC MAXIMUM MINIMUM RELU RELU6", {}),
        ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SOFTMAX SPACE_TO_DEPTH SUM TANH", {}),
        ("DEQUANTIZE", {"int16": 3, "float16": 3, "int4": 6}),
        ("FILL", {"bool": 2, "int8": 3, "int16": 3, "float16": 4}),
        ("FULLY_CONNECTED", {"int8": 4}),
        ("GATHER", {"bool": 3, "int16": 4}),
        ("MUL", {"int64": 5, "float16": 8}),
        ("PAD PADV2", {"int16": 3, "bool": 5}),
        ("SLICE", {"int16": 4, "uint32": 6, "float16": 8}),
        ("STRIDED_SLICE", {"bool": 3, "uint32": 7}),
        ("SUB", {"int64": 4}),
        ("TILE", {"int8": 3}),
        ("TRANSPOSE", {"bool": 3, "int16": 5, "float16": 9}),
    )
    for opcode in opcodes.split()
} | {
    "ABS": {"int32": 5},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "RANGE": {"int64": 2},
    "SELECT_V2": {"uint32": 2},
    "SIGN": {"int32": 2},
}
_CAST_VERSION_BY_DTYPE = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5}
_DATA_INPUT_INDEX_BY_OPCODE = {"FILL": 1, "SELECT_V2": 1}

_ABOVE_RANK_4_VERSION_BY_OPCODE = {
    "PAD": 4,
    "PADV2": 4,
    "SLICE": 5,
    "STRIDED_SLICE": 4,
    "TRANSPOSE": 4,
}
_ABOVE_RANK_4_BROADCAST_VERSION_BY_OPCODE = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}

_RELEASES_BY_OPCODE = {
    opcode: releases.split()
    for opcodes, releases in (
        ("RELU_N1_TO_1 RESHAPE", "1.5"),
        ("EXP TOPK_V2", "1.7"),
        ("PRELU", "1.8"),
        ("FLOOR NEG SIN", "1.9"),
        ("POW SHAPE SQRT", "1.10"),
        ("LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ANY REDUCE_PROD", "1.11"),
        ("FLOOR_MOD", "1.13"),
        ("LEAKY_RELU", "1.13.1"),
        ("CEIL COS ELU LOG QUANTIZE ROUND WHERE", "1.14"),
        ("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", "1.14"),
        ("HARD_SWISH IF WHILE", "1.15"),
        ("NON_MAX_SUPPRESSION_V4 SCATTER_ND", "2.1"),
        ("CUMSUM", "2.4"),
        ("REDUCE_ALL", "2.6"),
        ("ATAN2 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD", "2.10"),
        ("UNSORTED_SEGMENT_MIN", "2.11"),
        ("BITCAST BITWISE_XOR", "2.13"),
        ("ABS", "1.13 2.4 2.5 2.6 2.12"),
        ("ADD", "1.5 1.14 2.4 2.6 2.13 2.23"),
        ("ARG_MAX ARG_MIN", "1.9 1.14 2.9"),
        ("AVERAGE_POOL_2D MAX_POOL_2D", "1.5 1.14 2.3"),
        ("BATCH_MATMUL", "2.3 2.3 2.4 2.5"),
        ("BROADCAST_TO", "2.5 2.5 2.5 2.23 2.23"),
        ("CAST", "1.5 2.7 2.8 2.9 2.12"),
        ("CONCATENATION", "1.5 1.14 2.3 2.14 2.21 2.23"),
        ("CONV_2D", "1.5 1.14 1.14 2.3 2.4 2.9"),
        ("DEPTH_TO_SPACE", "2.1 2.5"),
        ("DEPTHWISE_CONV_2D", "1.5 1.12 1.14"),
        ("DEQUANTIZE", "1.13.1 1.14 1.15 2.2 2.7 2.18"),
        ("DIV", "1.6 2.3"),
        ("EMBEDDING_LOOKUP", "1.13 1.14 1.14 2.18 2.21 2.23"),
        ("FILL", "1.13 2.3 2.5 2.12"),
        (
            "FULLY_CONNECTED",
            "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21 2.23 2.23 2.23",
        ),
        ("GATHER", "1.6 1.14 1.15 2.4"),
        ("GATHER_ND", "1.14 2.3 2.5 2.13 2.16"),
        ("MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM", "2.8"),
        ("DYNAMIC_UPDATE_SLICE", "2.9 2.17"),
        ("GELU", "2.9 2.9"),
        ("LOGISTIC TANH", "1.14 1.14"),
        ("MAXIMUM MINIMUM", "1.14 1.14 2.3"),
        ("MEAN", "1.6 1.14 2.4"),
        ("MUL", "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23"),
        ("PAD", "1.5 1.14 2.4 2.6 2.20"),
        ("PADV2", "1.9 1.14 2.4 2.6 2.20"),
        ("RANGE", "1.13 2.14"),
        ("REDUCE_MAX REDUCE_MIN", "1.11 1.14 2.5"),
        ("RELU", "1.5 2.1"),
        ("RELU6 SOFTMAX", "1.5 1.14"),
        ("RESIZE_BILINEAR", "1.7 1.14 2.2"),
        ("RESIZE_NEAREST_NEIGHBOR", "1.13.1 1.14 2.3"),
        ("SELECT_V2", "2.2 2.14"),
        ("SIGN", "2.11 2.12"),
        ("SLICE", "1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23"),
        ("SPACE_TO_DEPTH", "1.5 1.14"),
        ("STRIDED_SLICE", "1.6 1.14 2.1 2.2 2.5 2.6 2.14"),
        ("SUB", "1.6 1.14 2.3 2.4"),
        ("SUM", "1.10 1.15"),
        ("TILE", "1.10.1 2.2 2.8"),
        ("TRANSPOSE", "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23"),
        ("TRANSPOSE_CONV", "1.9 2.2 2.3 2.13"),
    )
    for opcode in opcodes.split()
}
"""For each opcode, the TensorFlow Lite releases that added versions 1, 2, and so on."""

_OLDEST_RUNTIME_VERSION = (1, 5, 0)


def get_operator_version(op: Operator) -> int:
    """Return the highest version that any of the types, ranks and options of `op` requires."""
    inputs = [tensor for tensor in op.inputs if tensor is not None]
    data_input = inputs[_DATA_INPUT_INDEX_BY_OPCODE.get(op.opcode, 0)]
    version = (
        _DTYPE_VERSIONS_BY_OPCODE[op.opcode].get(get_dtype_name(data_input.dtype), 1)
        if op.opcode in _DTYPE_VERSIONS_BY_OPCODE
        else 1
    )
    if len(data_input.shape) > 4:
        version = max(version, _ABOVE_RANK_4_VERSION_BY_OPCODE.get(op.opcode, 1))
    if op.opcode in _ABOVE_RANK_4_BROADCAST_VERSION_BY_OPCODE and len(op.outputs[0].shape) > 4:
        may_broadcast = data_input.shape != inputs[1].shape or None in data_input.shape
        version = max(
            version, _ABOVE_RANK_4_BROADCAST_VERSION_BY_OPCODE[op.opcode] if may_broadcast else 1
        )
    return max((version, *_get_feature_versions(op, inputs), _get_weights_version(op, inputs)))


def _get_weights_version(op: Operator, inputs: list[Tensor]) -> int:
    """Return the version that `op` requires for a float32 result from quantized `inputs[1]`."""
    if len(inputs) < 2 or op.outputs[0].dtype != "float32":
        return 1
    weights = inputs[1]
    if weights.block_scales is not None:
        return 17 if op.opcode == "FULLY_CONNECTED" else 6
    if weights.quantization is None:
        return 1
    is_per_channel, is_int8 = not weights.quantization.is_per_tensor, weights.dtype == "int8"
    return {
        "BATCH_MATMUL": 4,
        "CONV_2D": 5 if is_per_channel else 2,
        "EMBEDDING_LOOKUP": 4 if is_per_channel or not is_int8 else 1,
        "FULLY_CONNECTED": 12 if is_per_channel else 9 if is_int8 else 10,
    }.get(op.opcode, 1)


def _get_feature_versions(op: Operator, inputs: list[Tensor]) -> Iterator[int]:
    x, result, get_option = inputs[0], op.outputs[0], op.options.get
    match op.opcode:
        case "BROADCAST_TO":  # version 1 was withdrawn
            yield 2
        case "CAST":
            yield from (
                _CAST_VERSION_BY_DTYPE.get(get_dtype_name(tensor.dtype), 1)
                for tensor in (x, result)
            )
        case "CONV_2D" if x.shape[3] != inputs[1].shape[3]:  # grouped
            yield 6
        case "DEPTHWISE_CONV_2D":
            yield 1 if get_option("dilationHFactor") == get_option("dilationWFactor") == 1 else 2
        case "DEQUANTIZE" if x.quantization and len(x.quantization.scales) > 1:
            yield 5
        case "DYNAMIC_UPDATE_SLICE" if inputs[2].dtype == "int64":
            yield 2
        case "FULLY_CONNECTED":
            yield 6 if len(inputs) == 2 else 5 if get_option("keepNumDims") else 1
        case "MUL" if x.quantization and inputs[1].quantization and result.quantization:
            scale_product = x.quantization.scales[0] * inputs[1].quantization.scales[0]
            yield 3 if scale_product >= result.quantization.scales[0] else 1
        case "RESIZE_BILINEAR" if get_option("halfPixelCenters"):
            yield 3
        case "RESIZE_NEAREST_NEIGHBOR" if any(op.options.values()):
            yield 3
        case "TRANSPOSE" if len(x.shape) > 5:
            yield 6 if len(x.shape) == 6 else 8
        case "TRANSPOSE_CONV":  # always has a bias
            yield 4 if get_option("fusedActivationFunction") else 3


def get_min_runtime_version(operator_codes: Iterable[tuple[str, int]]) -> str:
    """Return the oldest release, such as "2.3.0", that supports all `operator_codes`."""
    releases = (
        f"{_RELEASES_BY_OPCODE[opcode][version - 1]}.0" for opcode, version in operator_codes
    )
    version_tuples = (tuple(map(int, release.split(".")[:3])) for release in releases)
    return ".".join(map(str, max(version_tuples, default=_OLDEST_RUNTIME_VERSION)))
