"""Generates values for the inputs that select an If branch, such as a sampling rate."""

from collections.abc import Iterator

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.checking.runners import NamedValues
from opt_tool.dialects import signature
from opt_tool.dialects.core.constants.attribute import CONSTANT_OP_NAMES, get_array
from opt_tool.dialects.core.tensors import get_dtype, get_static_shape
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait

_MAX_CONSTANT_COUNT = 4


def generate_branch_inputs(function: FuncOp) -> Iterator[NamedValues]:
    """Yield values for each scalar integer input of `function` that an If condition depends on.

    The values are `constant` and `constant + 1`, for each of up to `_MAX_CONSTANT_COUNT` integer
    constants that a condition depends on.
    """
    condition_dependencies: set[SSAValue] = set()
    condition_constants: dict[int, None] = {}
    for op in reversed(list(function.walk())):
        if op.name == "onnx.If":
            condition_dependencies.add(op.operands[0])
        if not has_trait(op, ReadsShapeOnly) and not condition_dependencies.isdisjoint(op.results):
            condition_dependencies.update(op.operands)
            if op.name in CONSTANT_OP_NAMES and _is_integer_scalar(op.results[0]):
                condition_constants[int(get_array(op.properties["value"]).item())] = None
    candidate_values = dict.fromkeys(
        constant + increment
        for constant in list(condition_constants)[-_MAX_CONSTANT_COUNT:]
        for increment in (0, 1)
    )
    for port in signature.get_inputs(function):
        if port.value in condition_dependencies and _is_integer_scalar(port.value):
            dtype = get_dtype(port.value)
            for candidate_value in candidate_values:
                if np.iinfo(dtype).min <= candidate_value <= np.iinfo(dtype).max:
                    yield {port.name: np.full([1] * len(port.perm), candidate_value, dtype)}


def _is_integer_scalar(value: SSAValue) -> bool:
    shape = get_static_shape(value)
    return shape is not None and set(shape) <= {1} and get_dtype(value).kind in "iu"
