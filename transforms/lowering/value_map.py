"""The mapping from ONNX values to the values of the lowered block.

Each value has one primary representation: a rank-8 tensor, or the *unslotted* tensor that an `onnx`
op produces. Other layouts and shapes are emitted on first use, and cached for later users.
"""

import numpy as np
from xdsl.ir import Block, OpResult, SSAValue

from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, C, N, make_slot_shape
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Shape, SymbolicDim, convert_to_type_shape, multiply_dims
from opt_tool.dialects.core.locations import get_tensor_name
from opt_tool.dialects.core.tensors import Array, make_tensor_type
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.interfaces import SymbolSource
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp, create_op
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.layout.axis_order import is_slottable
from opt_tool.transforms.layout.layouts import ONNX_ORDER, Layout
from opt_tool.transforms.lowering.builder import LayerBuilder, make_slotted_type
from opt_tool.transforms.lowering.conversions import LoweredValue, convert_layout, emit_reshape
from opt_tool.transforms.lowering.weights import (
    permute_axis_parameter,
    permute_block_parameters,
    permute_constant,
)
from opt_tool.transforms.target_profile import TargetProfile

_INT64 = np.dtype(np.int64)


def get_default_slot_shape(shape: Shape) -> Shape:
    """Return the rank-8 shape for `shape` in ONNX order. A `shape` above rank 8 is flattened."""
    shape = shape if len(shape) <= RANK else (multiply_dims(shape),)
    return make_slot_shape(shape, DEFAULT_SLOTS[len(shape)])


def _inherit_name(constant: SSAValue, source_value: OpResult) -> None:
    """Copy the location of `source_value` to `constant`, unless `constant` already has a name."""
    if isinstance(constant, OpResult) and not get_tensor_name(constant):
        constant.op.location = source_value.op.location


class ValueMap:
    def __init__(self, facts: ShapeAnalysis, profile: TargetProfile, block: Block):
        self.facts = facts
        self.builder = LayerBuilder(facts, profile, block, self._read_symbol)
        self._lowered_values: dict[SSAValue, LoweredValue] = {}
        self._unslotted_values: dict[SSAValue, SSAValue] = {}

    def bind_lowered_value(self, value: SSAValue, lowered_value: LoweredValue) -> None:
        self._lowered_values[value] = lowered_value
        self.builder.register_dims(lowered_value.value, lowered_value.shape)

    def bind_unslotted_value(self, value: SSAValue, unslotted_value: SSAValue) -> None:
        self._unslotted_values[value] = unslotted_value

    def get_primary_value(self, value: SSAValue) -> LoweredValue:
        """Return the rank-8 tensor from which other layouts of the non-weight `value` derive."""
        if value in self._lowered_values:
            return self._lowered_values[value]
        cache = self.builder.cache
        if ("primary", value) not in cache:
            cache["primary", value] = lowered_value = self._emit_from_onnx(
                self._unslotted_values[value], self.facts.require_shape(value)
            )
            self.builder.register_dims(lowered_value.value, lowered_value.shape)
        primary_value: LoweredValue = cache["primary", value]
        return primary_value

    def find_value_in_layout(self, value: SSAValue, layout: Layout) -> LoweredValue | None:
        """Return `value` in `layout`, or None if the conversion requires a new transpose."""
        primary_value = self.get_primary_value(value)
        return (
            primary_value
            if primary_value.layout == layout
            else self.builder.cache.get(("layout", value, layout))
        )

    def get_value_in_layout(self, value: SSAValue, layout: Layout, shape: Shape) -> LoweredValue:
        """Return `value` in `layout`, with `shape` unless `shape` requires an extra reshape."""
        if is_weight(value):
            return LoweredValue(self._emit_weight(value, layout, shape), shape, layout)
        lowered_value = self.find_value_in_layout(value, layout)
        if lowered_value is None:
            lowered_value = convert_layout(
                self.builder, self.get_primary_value(value), layout, shape
            )
            self.builder.cache["layout", value, layout] = lowered_value
        return lowered_value

    def get_value_in_shape(self, value: SSAValue, layout: Layout, shape: Shape) -> LoweredValue:
        return emit_reshape(self.builder, self.get_value_in_layout(value, layout, shape), shape)

    def get_value_in_onnx_order(self, value: SSAValue) -> LoweredValue:
        return self.get_value_in_shape(
            value, ONNX_ORDER, get_default_slot_shape(self.facts.require_shape(value))
        )

    def _emit_weight(self, value: SSAValue, layout: Layout, shape: Shape) -> SSAValue:
        assert isinstance(value, OpResult) and isinstance(value.op, OnnxOp)
        op, builder = value.op, self.builder
        static_shape: tuple[int, ...] = shape  # type: ignore[assignment]
        if ("weight", value, layout, shape) not in builder.cache:
            if isinstance(op, ConstantOp):
                weight = builder.emit_constant(permute_constant(op.array, layout, static_shape))
                _inherit_name(weight, value)
            else:
                weight_array, *quantization_parameters = (
                    array
                    for array in map(self.facts.get_constant, op.operands)
                    if array is not None
                )
                permuted_weight = permute_constant(weight_array, layout, static_shape)
                layer_parameters = {}
                if quantization_parameters and (block_size := op.get_attribute("block_size")):
                    _verify_block_parameters(op, weight_array, quantization_parameters)
                    quantization_parameters, layer_parameters["block_size"] = (
                        permute_block_parameters(
                            quantization_parameters,
                            op.get_attribute("axis"),
                            block_size,
                            weight_array,
                            layout,
                            static_shape,
                        )
                    )
                else:
                    quantization_parameters = [
                        permute_axis_parameter(
                            parameter, op.get_attribute("axis"), weight_array, layout, static_shape
                        )
                        for parameter in quantization_parameters
                    ]
                layer_kind = "dequantize" if quantization_parameters else "cast"
                result_types = [make_slotted_type(self.facts.require_dtype(value), shape)]
                operands = map(builder.emit_constant, [permuted_weight, *quantization_parameters])
                weight = builder.emit(layer_kind, *operands, types=result_types, **layer_parameters)
            builder.cache["weight", value, layout, shape] = weight
        cached_weight: SSAValue = builder.cache["weight", value, layout, shape]
        return cached_weight

    # Conversion between the dialects

    def get_unslotted_value(self, value: SSAValue) -> SSAValue:
        """Return `value` with its original rank and in ONNX order, for an op without a layer."""
        if value in self._unslotted_values:
            return self._unslotted_values[value]
        cache = self.builder.cache
        if ("unslotted", value) not in cache:
            if value in self._lowered_values:
                cache["unslotted", value] = self._emit_to_onnx(value)
            else:  # a weight or an omitted operand, which is cloned at its use
                assert isinstance(value, OpResult)
                operand_mapping = {
                    operand: self.get_unslotted_value(operand) for operand in value.op.operands
                }
                cache["unslotted", value] = self.builder.append_op(
                    value.op.clone(operand_mapping)
                ).results[0]
        unslotted_value: SSAValue = cache["unslotted", value]
        return unslotted_value

    def _emit_to_onnx(self, value: SSAValue) -> SSAValue:
        shape, lowered_value = self.facts.require_shape(value), self.get_value_in_onnx_order(value)
        if len(shape) <= RANK:
            return self.builder.emit(
                "to_onnx", lowered_value.value, slots=DEFAULT_SLOTS[len(shape)]
            )
        flat_value = self.builder.emit("to_onnx", lowered_value.value, slots=(N,))
        shape_operand = self.builder.emit(
            "to_onnx", self.emit_shape_vector(shape).value, slots=(N,)
        )
        return self._emit_onnx_op(
            "Reshape", [flat_value, shape_operand], convert_to_type_shape(shape), allowzero=1
        )

    def _emit_from_onnx(self, unslotted_value: SSAValue, shape: Shape) -> LoweredValue:
        if len(shape) > RANK:
            shape = (multiply_dims(shape),)
            unslotted_value = self._emit_onnx_op(
                "Reshape",
                [unslotted_value, self._emit_onnx_constant(np.array([-1]))],
                convert_to_type_shape(shape),
            )
        value = self.builder.emit("from_onnx", unslotted_value, slots=DEFAULT_SLOTS[len(shape)])
        return LoweredValue(value, get_default_slot_shape(shape), ONNX_ORDER)

    def _emit_onnx_constant(self, array: Array) -> SSAValue:
        return self.builder.append_op(ConstantOp.create_from_array(array)).result

    def _emit_onnx_op(
        self,
        op_type: str,
        operands: list[SSAValue],
        shape: tuple[int | None, ...],
        **attributes: int,
    ) -> SSAValue:
        dtype = _INT64 if op_type == "Shape" else self.facts.require_dtype(operands[0])
        result_types = [make_tensor_type(dtype, shape)]
        op = create_op(op_type, operands, result_types, attributes, self.builder.location)
        return self.builder.append_op(op).result

    # Dynamic dimensions

    def emit_shape_vector(self, sizes: Shape) -> LoweredValue:
        """Emit a 1-D tensor whose elements are `sizes`."""
        scalars = [self.builder.emit_dim(size) for size in sizes]
        value = scalars[0] if len(scalars) == 1 else self.builder.emit("concat", *scalars, axis=N)
        return LoweredValue(value, get_default_slot_shape((len(sizes),)), ONNX_ORDER)

    def _read_symbol(self, symbol_source: SymbolSource, symbol: SymbolicDim) -> SSAValue:
        value, index, is_element = symbol_source
        builder = self.builder
        if is_element:
            element_count = multiply_dims(self.facts.require_shape(value))
            element = self.get_value_in_shape(
                value, ONNX_ORDER, make_slot_shape([element_count], (C,))
            ).value
            if element_count != 1:
                element = builder.emit(
                    "slice", element, axes=(C,), starts=(index,), ends=(index + 1,)
                )
            if self.facts.require_dtype(value) != _INT64:
                element = builder.emit(
                    "cast", element, types=[make_tensor_type(_INT64, (1,) * RANK)]
                )
            return element
        if is_slottable(value) and len(self.facts.require_shape(value)) <= RANK:
            self.get_primary_value(value)
            if layer_size := builder.emit_size_layer(symbol):
                return layer_size
        onnx_size = self._emit_onnx_op(
            "Shape", [self.get_unslotted_value(value)], (1,), start=index, end=index + 1
        )
        return self._emit_from_onnx(onnx_size, (1,)).value


def _verify_block_parameters(
    op: OnnxOp, weight_array: Array, quantization_parameters: list[Array]
) -> None:
    axis, block_size = op.get_attribute("axis"), op.get_attribute("block_size")
    if block_size < 0 or not -weight_array.ndim <= axis < weight_array.ndim:
        raise InputError(
            f"block_size={block_size} must be non-negative,"
            f" and axis={axis} must be valid for rank {weight_array.ndim}",
            op,
        )
    expected_shape = list(weight_array.shape)
    expected_shape[axis] = -(-expected_shape[axis] // block_size)
    for parameter in quantization_parameters:
        if list(parameter.shape) != expected_shape:
            raise InputError(
                f"a scale or zero point has shape {list(parameter.shape)},"
                f" expected {expected_shape}",
                op,
            )
