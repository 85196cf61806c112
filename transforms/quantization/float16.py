"""The pass that stores weights as float16."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS
from opt_tool.dialects.core.constants.attribute import get_constant, get_fingerprint
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.signature import get_functions
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.emission import LayerInserter
from opt_tool.transforms.rewriting.driver import remove_dead_code

_MIN_NORMAL_FLOAT16 = 2.0**-14
"""The smallest normal float16. A tensor with only subnormal elements would lose precision."""


@dataclass(frozen=True)
class QuantizeFloat16(ModulePass):
    """Store the weights, biases and embedding tables as float16, if they are within its range."""

    name = "quantize-fp16"
    changes_model = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_functions(op):
            arrays_by_fingerprint: dict[Hashable, Array] = {}  # tied constants share one buffer
            weight_constants = [value for user in function.walk() for value in get_weights(user)]
            for value in dict.fromkeys(weight_constants):
                array = get_constant(value)
                if array is not None and is_in_float16_range(array):
                    fingerprint = get_fingerprint(array.squeeze())
                    if fingerprint not in arrays_by_fingerprint:
                        arrays_by_fingerprint[fingerprint] = array.astype(np.float16)
                    _replace_constant(
                        value, arrays_by_fingerprint[fingerprint].reshape(array.shape)
                    )
            remove_dead_code(function.body.block)


def get_weights(op: Operation) -> Iterator[SSAValue]:
    """Yield the float32 constants that are the weights or the bias of `op`."""
    if not isinstance(op, Layer):
        return
    weight_operands = [layers.get_weight_constant(op), layers.get_bias(op)]
    for value in op.operands[1:4] if op.kind in RECURRENT_KINDS else weight_operands:
        if value is not None and get_constant(value) is not None and layers.is_float32(value):
            yield value


def is_in_float16_range(array: Array) -> bool:
    max_magnitude = max(array.max(initial=0), -array.min(initial=0))
    return bool(
        max_magnitude == 0 or _MIN_NORMAL_FLOAT16 <= max_magnitude <= np.finfo(np.float16).max
    )


def _replace_constant(value: SSAValue, array: Array) -> None:
    """Replace `value` with a cast of `array`, only where `value` is a weight or a bias."""
    inserter, uses = LayerInserter.create_after_definition(value), list(value.uses)
    cast_result = inserter.emit_elementwise_layer(
        CastLayer, "float32", inserter.emit_constant(array)
    )
    for use in [use for use in uses if _is_weights_user(use.operation, value)]:
        use.operation.operands[use.index] = cast_result


def _is_weights_user(op: Operation, value: SSAValue) -> bool:
    """Return whether `op`, or each user of the reshape `op`, has `value` as its weights or bias."""
    is_reshape = op.name == "barracuda.reshape"
    users = [use.operation for use in op.results[0].uses] if is_reshape else [op]
    return all(value in get_weights(user) for user in users)
