"""Layers that apply an ONNX operator to rank-8 tensors: recurrence, detection, indexing, etc.

Operands, parameters and axis indices match the ONNX operator. `slots` lists the slot of each ONNX
axis, for each operand and then each result. Each item of `_OP_TYPE_BY_KIND` defines a layer.
"""

from typing import ClassVar

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import (
    var_operand_def,
    var_result_def,
)
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.layer import (
    Layer,
    ResultType,
    create_layer_class,
    require_rank_8,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_onnx_attribute_parameter,
    declare_slot_lists_parameter,
)
from opt_tool.dialects.barracuda.slots import Slots, get_slot_sizes
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.lazy_table import LazyTable
from opt_tool.dialects.core.tensors import get_dtype, make_tensor_type
from opt_tool.dialects.onnx.ops import OPS, OnnxOp
from opt_tool.dialects.onnx.types import is_omitted

RECURRENT_KINDS = ("lstm", "gru", "rnn")

_OP_TYPE_BY_KIND = {
    "lstm": "LSTM",
    "gru": "GRU",
    "rnn": "RNN",
    "non_max_suppression": "NonMaxSuppression",
    "roi_align": "RoiAlign",
    "grid_sample": "GridSample",
    "gather_elements": "GatherElements",
    "gather_nd": "GatherND",
    "scatter_elements": "ScatterElements",
    "scatter_nd": "ScatterND",
    "one_hot": "OneHot",
    "non_zero": "NonZero",
    "range": "Range",
    "trilu": "Trilu",
    "lp_norm": "LpNormalization",
    "random_normal": "RandomNormal",
    "random_normal_like": "RandomNormalLike",
    "random_uniform": "RandomUniform",
    "random_uniform_like": "RandomUniformLike",
    "multinomial": "Multinomial",
    "bernoulli": "Bernoulli",
    "reshape_to": "Reshape",
}


class OperatorLayer(Layer):
    OP_TYPE: ClassVar[str]

    inputs = var_operand_def()
    outputs = var_result_def()

    slots = declare_slot_lists_parameter()

    def get_operand(self, name: str) -> SSAValue:
        """Return the required operand `name`, as named in ONNX's schema."""
        return self.inputs[OPS[self.OP_TYPE].schema.input_indices[name]]

    def get_optional_operand(self, name: str) -> SSAValue | None:
        index = OPS[self.OP_TYPE].schema.input_indices[name]
        is_present = index < len(self.inputs) and not is_omitted(self.inputs[index])
        return self.inputs[index] if is_present else None

    def convert_to_onnx_op(self, operands: list[SSAValue]) -> OnnxOp:
        """Build the equivalent ONNX op on `operands`, which are in ONNX axis order."""
        result_types = list(
            map(get_onnx_order_type, self.results, self.slots[len(self.operands) :])
        )
        properties = {
            name: attribute for name, attribute in self.properties.items() if name != "slots"
        }
        return OPS[self.OP_TYPE](
            operands=operands, result_types=result_types, properties=properties
        )

    def verify_structure(self) -> None:
        operands_and_results = (*self.operands, *self.results)
        self.require_parameter(
            "slots",
            len(self.slots) == len(operands_and_results),
            "have an entry for each operand and result",
        )
        for index, (value, slots) in enumerate(zip(operands_and_results, self.slots)):
            if not is_omitted(value):
                require_rank_8(value)
                require_slots(value, slots, f"the tensor for slots[{index}]")

    def infer_result_types(self) -> list[ResultType]:
        """Verify the result types against the equivalent ONNX op, and return an empty list."""
        # Imported here because most barracuda modules do not need the slow-to-import shape rules.
        from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis

        block = Block(arg_types=map(get_onnx_order_type, self.operands, self.slots))
        op = self.convert_to_onnx_op(list(block.args))
        op.verify_()
        try:
            ShapeAnalysis().infer_op(op)
        except InputError as error:
            raise VerifyException(error.message) from None
        return []


def get_onnx_order_type(value: SSAValue, slots: Slots) -> Attribute:
    if is_omitted(value):
        return value.type
    return make_tensor_type(get_dtype(value), get_slot_sizes(value, slots))


def _define_operator_layer(layer_kind: str) -> type[OperatorLayer]:
    op_type = _OP_TYPE_BY_KIND[layer_kind]
    schema_attributes = OPS[op_type].schema.attributes
    parameters = {
        attribute_name: declare_onnx_attribute_parameter(attribute_kind, default)
        for attribute_name, (attribute_kind, _, default) in schema_attributes.items()
    }
    traits = OPS[op_type].traits
    return create_layer_class(
        OperatorLayer, layer_kind, OP_TYPE=op_type, traits=traits, **parameters
    )


_KIND_BY_OP_TYPE = {op_type: layer_kind for layer_kind, op_type in _OP_TYPE_BY_KIND.items()}

OPERATOR_LAYERS_BY_KIND = LazyTable(_OP_TYPE_BY_KIND, _define_operator_layer)
OPERATOR_LAYERS_BY_OP_TYPE = LazyTable(
    _KIND_BY_OP_TYPE, lambda op_type: OPERATOR_LAYERS_BY_KIND[_KIND_BY_OP_TYPE[op_type]]
)
"""The class of each operator layer, by ONNX operator name."""
