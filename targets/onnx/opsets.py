"""Selection of the lowest opset that has the exact semantics of an op.

scripts/generate_opsets.py generates the table of additions per opset. This module adds the
semantic changes between opsets.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from xdsl.ir import Attribute

from opt_tool.dialects.core.diagnostics import emit_warning
from opt_tool.dialects.core.tensors import get_element_type, get_tensor_spec, is_float
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.types import OptType, SeqType, format_onnx_type

_table_header, *_table_rows = map(
    json.loads, Path(__file__).with_suffix(".txt").read_bytes().splitlines()
)
MIN_EXPORT_OPSET: int = _table_header["oldest"]
_ADDITIONS_BY_OP_TYPE: dict[str, dict[str, int]] = dict(_table_rows)

# The effective value of an attribute in the opsets that lack it, if not the attribute's default.
_IMPLICIT_ATTRIBUTE_VALUES = {
    ("HammingWindow", "alpha"): 25 / 46,
    ("HammingWindow", "beta"): 21 / 46,
}
_LAST_OPSET_WITH_KERNEL = {
    **dict.fromkeys(("GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"), 21),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 21),
    "Bernoulli": 21,
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), 27),
    **dict.fromkeys(("Optional", "OptionalGetElement", "OptionalHasElement"), 27),
}
_MAX_PORTABLE_OPSET = 24
DECOMPOSABLE_OP_TYPES = ("SpaceToDepth", "RMSNormalization", "Swish")
OPS_WITHOUT_FLOAT64_KERNEL = (
    *("Elu", "Selu", "LeakyRelu", "ThresholdedRelu"),
    *("Softplus", "Softsign", "HardSigmoid", "HardSwish", "Mish"),
)
_DEFECTIVE_DTYPES_BY_OP_TYPE = {
    "GroupNormalization": ("float16", "float32"),  # loses precision if the mean is large
    "PRelu": ("float64", "int32", "int64"),  # no kernel, except at older opsets
    "Relu": ("int64",),
    **dict.fromkeys(OPS_WITHOUT_FLOAT64_KERNEL, ("float64",)),
}
_IR_VERSION_BY_ELEMENT_CODE = {23: 11, 24: 12, 25: 13, 26: 13, 27: 14, 28: 14}


def get_ir_version(opset: int, types: Iterable[Attribute]) -> int:
    return max(
        [
            int(_table_header["ir_versions"][opset - MIN_EXPORT_OPSET]),
            *map(_get_type_ir_version, types),
        ]
    )


def _get_type_ir_version(value_type: Attribute) -> int:
    if isinstance(value_type, SeqType | OptType):
        return _get_type_ir_version(value_type.element)
    if (spec := get_tensor_spec(value_type)) is None:
        return 0
    return _IR_VERSION_BY_ELEMENT_CODE.get(get_element_type(spec.dtype).onnx_code, 0)


def get_attribute_opset(op_type: str, name: str) -> int:
    return (
        _ADDITIONS_BY_OP_TYPE[op_type].get(name, MIN_EXPORT_OPSET)
        if op_type in _ADDITIONS_BY_OP_TYPE
        else MIN_EXPORT_OPSET
    )


def get_min_opset_for_types(
    op_type: str, direction: str, types: Iterable[Attribute], formal_parameter_count: int
) -> int:
    opset_by_addition = _ADDITIONS_BY_OP_TYPE.get(op_type, {})
    addition_keys = (
        f"{direction}{min(i, formal_parameter_count - 1)} {format_onnx_type(value_type)}"
        for i, value_type in enumerate(types)
    )
    return max(
        (opset_by_addition.get(key, MIN_EXPORT_OPSET) for key in addition_keys),
        default=MIN_EXPORT_OPSET,
    )


def select_downgrade_opset(ops: Sequence[OnnxOp]) -> int | None:
    """Return the lower opset that `ops` allow if DECOMPOSABLE_OP_TYPES are decomposed, or None."""
    required_opset = max(
        (get_min_opset(op) for op in ops if op.op_type in DECOMPOSABLE_OP_TYPES),
        default=MIN_EXPORT_OPSET,
    )
    if required_opset == MIN_EXPORT_OPSET:
        return None
    max_opset = min(
        _MAX_PORTABLE_OPSET,
        *(_LAST_OPSET_WITH_KERNEL.get(op.op_type, required_opset) for op in ops),
    )
    opset = max(
        [max_opset, *(get_min_opset(op) for op in ops if op.op_type not in DECOMPOSABLE_OP_TYPES)]
    )
    return opset if opset < required_opset else None


def has_runtime_defect(op: OnnxOp) -> bool:
    """Return whether ONNX Runtime's kernel for `op` is missing or incorrect when exported."""
    if op.op_type == "ConvTranspose":
        return _is_output_smaller_than_input(op)
    spec = get_tensor_spec(op.result.type) if op.op_type in _DEFECTIVE_DTYPES_BY_OP_TYPE else None
    return spec is not None and spec.dtype.name in _DEFECTIVE_DTYPES_BY_OP_TYPE[op.op_type]


def _is_output_smaller_than_input(op: OnnxOp) -> bool:
    """Return whether `output_shape` of `op` shrinks an axis. ONNX then infers an incorrect rank."""
    spec = get_tensor_spec(op.input.type)
    size_pairs = zip(
        (op.get_attribute("output_shape") or ())[::-1], ((spec and spec.shape) or ())[:1:-1]
    )
    return any(
        input_size is not None and output_size < input_size
        for output_size, input_size in size_pairs
    )


def select_opset(ops: Sequence[OnnxOp], min_opset: int) -> int:
    """Return the opset for a model that consists of `ops`, at least `min_opset`."""
    required_opset = max([min_opset, *map(get_min_opset, ops)])
    exact_opset = max(
        [
            required_opset,
            *(
                _SPEC_CLARIFICATIONS[op.op_type](op)
                for op in ops
                if op.op_type in _SPEC_CLARIFICATIONS
            ),
        ]
    )
    opset_limited_op_by_type = {
        op.op_type: op for op in ops if op.op_type in _LAST_OPSET_WITH_KERNEL
    }
    opset = max(
        required_opset,
        min([exact_opset, *map(_LAST_OPSET_WITH_KERNEL.__getitem__, opset_limited_op_by_type)]),
    )
    for op_type, op in opset_limited_op_by_type.items():
        if opset > _LAST_OPSET_WITH_KERNEL[op_type]:
            emit_warning(
                f"the model requires opset {opset}, at which ONNX Runtime lacks this operator", op
            )
    return opset


def get_min_opset(op: OnnxOp) -> int:
    opset_by_addition = _ADDITIONS_BY_OP_TYPE.get(op.op_type)
    opset = (
        _SEMANTIC_CHANGES[op.op_type](op) if op.op_type in _SEMANTIC_CHANGES else MIN_EXPORT_OPSET
    )
    if opset_by_addition is None:
        return opset
    for name, attribute in op.schema.attributes.items():
        if name in opset_by_addition:
            value = op.get_attribute(name)
            implicit_value = _IMPLICIT_ATTRIBUTE_VALUES.get((op.op_type, name), attribute.default)
            if value != implicit_value and not (
                attribute.kind == "float" and value == np.float32(implicit_value)
            ):
                opset = max(opset, opset_by_addition[name])
    return max(
        opset,
        opset_by_addition.get("", MIN_EXPORT_OPSET),
        get_min_opset_for_types(op.op_type, "in", op.operand_types, len(op.schema.inputs)),
        get_min_opset_for_types(op.op_type, "out", op.result_types, len(op.schema.outputs)),
    )


def _get_pool_opset(op: OnnxOp) -> int:
    """Return 22 if `ceil_mode` of `op` can drop a window that starts in the padding."""
    if not op.get_attribute("ceil_mode"):
        return MIN_EXPORT_OPSET
    kernel_shape, spec = op.get_attribute("kernel_shape"), get_tensor_spec(op.input.type)
    spatial_rank = len(kernel_shape)
    input_sizes = spec.shape[2:] if spec and spec.shape else (None,) * spatial_rank
    strides, dilations = (
        op.get_attribute(name) or (1,) * spatial_rank for name in ("strides", "dilations")
    )
    pads = op.get_attribute("pads") or (0, 0) * spatial_rank
    for input_size, kernel_size, stride, dilation, leading_pad, trailing_pad in zip(
        input_sizes, kernel_shape, strides, dilations, pads, pads[spatial_rank:]
    ):
        window_size = (kernel_size - 1) * dilation + 1
        excess_size = (
            stride - 1
            if input_size is None
            else (window_size - input_size - leading_pad - trailing_pad) % max(stride, 1)
        )
        if trailing_pad + excess_size >= window_size:
            return 22
    return MIN_EXPORT_OPSET


def _get_cast_opset(op: OnnxOp) -> int:
    """Return 24 if `op` saturates to an FNUZ float8 type: infinity saturates since opset 24."""
    spec = get_tensor_spec(op.result.type)
    return (
        24
        if spec and spec.dtype.name.endswith("fnuz") and op.get_attribute("saturate")
        else MIN_EXPORT_OPSET
    )


def _get_quantize_opset(op: OnnxOp) -> int:
    """Return 23 if the scale and the input of `op` differ in type, which requires opset 23."""
    input_type, scale_type = (format_onnx_type(value.type) for value in op.operands[:2])
    return 23 if input_type and scale_type and input_type != scale_type else MIN_EXPORT_OPSET


def _get_mod_opset(op: OnnxOp) -> int:
    spec = get_tensor_spec(op.result.type)
    return (
        28 if spec and is_float(spec.dtype) and not op.get_attribute("fmod") else MIN_EXPORT_OPSET
    )


_SEMANTIC_CHANGES: dict[str, Callable[[OnnxOp], int]] = {
    "QuantizeLinear": _get_quantize_opset,
    "Mod": _get_mod_opset,
}

# ONNX Runtime uses the newer semantics at every opset, so kernel availability takes precedence.
_SPEC_CLARIFICATIONS: dict[str, Callable[[OnnxOp], int]] = {
    "AveragePool": _get_pool_opset,
    "MaxPool": _get_pool_opset,
    "LpPool": _get_pool_opset,
    "Cast": _get_cast_opset,
    "CastLike": _get_cast_opset,
}
