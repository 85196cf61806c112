"""Raising of one layer in isolation, so that the rules of its ONNX operator can be queried."""

from typing import NamedTuple, override

import numpy as np
from xdsl.ir import Block, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import Slots, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import make_symbol
from opt_tool.dialects.core.tensors import get_dtype, get_static_shape, make_tensor_type
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.ops import ConstantOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.raising.context import RaisingContext, make_array_view
from opt_tool.transforms.raising.convert import get_raising_function


class RaisedLayer(NamedTuple):
    result: SSAValue
    """The ONNX value that corresponds to the layer's first result."""
    facts: ShapeAnalysis
    origins: dict[SSAValue, tuple[SSAValue, Slots]]
    """For each ONNX input and result, the layer's value and the slot of each ONNX axis."""


class _IsolatedContext(RaisingContext):
    """Represents each view of an operand of `layer` by a block argument or a constant."""

    def __init__(self, layer: Layer):
        super().__init__(Block())
        self.operands = set(layer.operands)
        self.facts = ShapeAnalysis()
        self.origins: dict[SSAValue, tuple[SSAValue, Slots]] = {}
        for operand in filter(is_omitted, self.operands):
            self.unslotted_values[operand] = self.block.insert_arg(
                operand.type, len(self.block.args)
            )

    @override
    def get_view(self, value: SSAValue, slots: Slots) -> SSAValue:
        if value in self.operands:
            view = self._create_placeholder(value, slots)
        else:
            view = super().get_view(value, slots)
        self.origins[view] = (value, slots)
        return view

    def _create_placeholder(self, operand: SSAValue, slots: Slots) -> SSAValue:
        dtype, array = get_dtype(operand), get_constant(operand)
        if array is None and is_weight(operand) and (shape := get_static_shape(operand)):
            array = np.broadcast_to(np.zeros((), dtype), shape)
        if array is not None:
            self.block.add_op(
                constant := ConstantOp.create_from_array(make_array_view(array, slots))
            )
            return constant.result
        view_shape = get_slot_sizes(operand, slots)
        argument = self.block.insert_arg(make_tensor_type(dtype, view_shape), len(self.block.args))
        # Operands align slot by slot, so dynamic dimensions in one slot share a symbol.
        dims = [
            make_symbol("slot", slot) if size is None else size
            for slot, size in zip(slots, view_shape)
        ]
        self.facts.refine_tensor_type(argument, dtype, dims)
        return argument


def raise_single_layer(layer: Layer) -> RaisedLayer:
    """Raise `layer`, without its fused activation, into a detached block. The IR is unchanged."""
    context = _IsolatedContext(layer)
    get_raising_function(type(layer))(layer, context)
    results = [
        context.get_view(result, context.get_preferred_slots(result))
        for result in layer.results
        if not is_omitted(result)
    ]
    context.facts.infer_block(context.block)
    return RaisedLayer(results[0], context.facts, context.origins)
