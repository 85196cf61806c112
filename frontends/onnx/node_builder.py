"""A mutable description of an ONNX node, which upgrades edit before the op is built."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.dialects.core.locations import make_location
from opt_tool.dialects.core.tensors import Array, DType, get_tensor_spec
from opt_tool.dialects.core.verification_cache import VerificationCache
from opt_tool.dialects.onnx.ops import OPS, ConstantOp, OnnxOp, create_op, has_attribute_kind
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import NONE_TYPE, UNKNOWN_TYPE, is_omitted
from opt_tool.frontends.onnx.scopes import Scope


def append_op(op: Operation, scope: Scope, facts: ShapeAnalysis) -> None:
    scope.insertion_block.block.add_op(op)
    if not scope.insertion_block.nesting_depth:
        facts.infer_op(op)
        return
    # A branch that never runs may have inconsistent shapes: the parent op reports errors.
    with suppress(InputError):
        facts.infer_op(op)


@dataclass(slots=True)
class NodeBuilder:
    op_type: str
    opset: int
    name: str
    inputs: list[SSAValue]
    outputs: list[str]
    properties: dict[str, Attribute]
    regions: list[Region]
    scope: Scope
    facts: ShapeAnalysis
    verification_cache: VerificationCache

    def build_op(self) -> Sequence[SSAValue]:
        """Append the op that the fields describe, with `outputs` as its result names."""
        inputs, outputs = self.inputs, self.outputs
        op_class = OPS[self.op_type]
        while len(inputs) > op_class.schema.min_input_count and is_omitted(inputs[-1]):
            inputs.pop()
        if op_class.schema.outputs[-1].arity_marker == "*":
            # Unnamed variadic results are computed too.
            result_types: list[Attribute] = [UNKNOWN_TYPE] * len(outputs)
        else:
            while len(outputs) > 1 and not outputs[-1]:
                outputs = outputs[:-1]
            result_types = [UNKNOWN_TYPE if name else NONE_TYPE for name in outputs]
        op = op_class(
            operands=inputs,
            result_types=result_types,
            properties=self.properties,
            regions=self.regions,
        )
        op.location = make_location(self.name, *map(self.scope.get_ir_name, outputs))
        self._verify_op(op)
        append_op(op, self.scope, self.facts)
        return op.results

    def _verify_op(self, op: OnnxOp) -> None:
        try:
            self.verification_cache.verify_op(op)
        except VerifyException as error:
            raise InputError(str(error)) from None

    def replace_with_op(
        self, op_type: str, *inputs: SSAValue | None, **attributes: Any
    ) -> list[SSAValue]:
        """Build `op_type` instead of the node. Requires `properties` to be empty."""
        self.require_no_attributes()
        self.op_type, self.properties = op_type, OPS[op_type].encode_attributes(attributes)
        self.inputs = self._make_operands(inputs)
        return list(self.build_op())

    def require_no_attributes(self) -> None:
        if self.properties:
            raise InputError(f"unknown attribute '{next(iter(self.properties))}'")

    def emit(self, op_type: str, *inputs: SSAValue | None, **attributes: Any) -> SSAValue:
        """Append an intermediate op, and return its result."""
        return self._append_auxiliary_op(
            create_op(op_type, self._make_operands(inputs), [UNKNOWN_TYPE], attributes)
        )

    def emit_constant(self, values: Any, dtype: DTypeLike = np.int64) -> SSAValue:
        with np.errstate(all="ignore"):
            return self._append_auxiliary_op(
                ConstantOp.create_from_array(np.asarray(values).astype(dtype))
            )

    def _append_auxiliary_op(self, op: OnnxOp) -> SSAValue:
        op.location = make_location(self.name or self.scope.get_ir_name(self.outputs[0]))
        self._verify_op(op)
        append_op(op, self.scope, self.facts)
        return op.result

    def _make_operands(self, inputs: Sequence[SSAValue | None]) -> list[SSAValue]:
        return [self.scope.insertion_block.no_value if value is None else value for value in inputs]

    def get_input(self, index: int) -> SSAValue | None:
        if index >= len(self.inputs) or is_omitted(self.inputs[index]):
            return None
        return self.inputs[index]

    def require_inputs(self, input_count: int) -> list[SSAValue]:
        if len(self.inputs) != input_count or any(
            self.get_input(i) is None for i in range(input_count)
        ):
            raise InputError(
                f"requires {input_count} input{'s' * (input_count != 1)} at opset {self.opset},"
                f" got {sum(not is_omitted(value) for value in self.inputs)}"
            )
        return list(self.inputs)

    def set_input(self, index: int, value: SSAValue | None) -> None:
        omitted_inputs = [None] * (index - len(self.inputs))
        self.inputs[min(index, len(self.inputs)) : index + 1] = self._make_operands(
            [*omitted_inputs, value]
        )

    def pop_attribute(
        self, name: str, attribute_kind: str, default: Any = None, *, is_required: bool = False
    ) -> Any:
        """Remove attribute `name` of type `attribute_kind`, and return its Python value."""
        attribute = self.properties.pop(name, None)
        if attribute is None:
            if is_required:
                raise InputError(f"requires attribute '{name}'")
            return default
        if not has_attribute_kind(attribute, attribute_kind):
            raise InputError(
                f"attribute '{name}' must be of type {attribute_kind}, got {attribute.name}"
            )
        return decode_attribute(attribute)

    def set_attributes(self, **attributes: Any) -> None:
        self.properties.update(OPS[self.op_type].encode_attributes(attributes))

    def require_dtype(self, value: SSAValue) -> DType:
        spec = get_tensor_spec(value.type)
        if spec is None:
            raise UnsupportedError(
                f"the element type of an input is unknown: its type is {value.type}"
            )
        return spec.dtype

    def emit_constant_like(self, values: Any, reference: SSAValue) -> SSAValue:
        """Emit `values` as a constant with the element type of `reference`."""
        if spec := get_tensor_spec(reference.type):
            return self.emit_constant(values, spec.dtype)
        return self.emit("CastLike", self.emit_constant(values, np.float32), reference)


def append_constant(array: Array, node_name: str, result_name: str, scope: Scope) -> SSAValue:
    op = ConstantOp.create_from_array(array)
    op.location = make_location(node_name, scope.get_ir_name(result_name))
    scope.insertion_block.block.add_op(op)
    return op.result
