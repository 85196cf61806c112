"""The types that a model declares for intermediate tensors in `value_info`.

Exporters record these types for one example input, so the types are often stale if dimensions are
dynamic. A declared type is used only where inference has no result, and only if the type does not
depend on input dimensions.
"""

from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from opt_tool.dialects.core.tensors import get_tensor_spec, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.operators.control import get_yielded_values
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.protos import read_type
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import NONE_TYPE, UNKNOWN_TYPE
from opt_tool.frontends.onnx.scopes import Scope


class DeclaredTypes:
    def __init__(self, facts: ShapeAnalysis):
        self.use_declared_dims = False
        """Whether custom op results use their declared dimensions. Requires static inputs."""
        self._facts = facts
        self._dynamic_rank_values: set[SSAValue] = set()
        """The values whose rank may depend on dimension sizes."""

    def get_custom_result_type(self, name: str, scope: Scope) -> Attribute:
        """Return the type of the result `name` of a custom op."""
        if not name:
            return NONE_TYPE
        return (
            _read_declared_type(name, scope)
            if self.use_declared_dims
            else _erase_dims(_read_declared_type(name, scope))
        )

    def refine_type(self, name: str, value: SSAValue, scope: Scope) -> None:
        """Use the declared element type and rank of `name` where inference has none for `value`."""
        spec = get_tensor_spec(value.type)
        is_incomplete = value.type == UNKNOWN_TYPE if spec is None else spec.shape is None
        if not is_incomplete or not isinstance(value, OpResult):
            return
        declared_type = _erase_dims(_read_declared_type(name, scope))
        has_dynamic_rank = self._has_dynamic_rank(value.op, value.index)
        if has_dynamic_rank:
            self._dynamic_rank_values.add(value)
        if declared_spec := get_tensor_spec(declared_type):
            # ONNX requires ranked outputs, and an incorrect rank has no effect without a consumer.
            shape = None if has_dynamic_rank and scope.has_consumer(name) else declared_spec.shape
            declared_type = make_tensor_type((spec or declared_spec).dtype, shape)
        if (declared_spec or spec is None) and declared_type != value.type:
            set_type(value, declared_type)
            self._facts.declare_value(value)

    def _has_dynamic_rank(self, op: Operation, result_index: int) -> bool:
        if not self._dynamic_rank_values.isdisjoint(op.operands):
            return True
        if not isinstance(op, OnnxOp):
            return False
        if op.op_type == "If":
            yielded_values = [
                get_yielded_values(region.block)[result_index] for region in op.regions
            ]
            ranks = {self._facts.get_rank(value) for value in yielded_values} - {None}
            return len(ranks) > 1 or not self._dynamic_rank_values.isdisjoint(yielded_values)
        if op.op_type == "Reshape":  # the Reshape that `build_loop` emits for a scan output
            return bool(op.get_attribute("allowzero") and producer(op.input, "Loop"))
        return op.op_type == "Squeeze" and op.get_optional_operand("axes") is None


def _read_declared_type(name: str, scope: Scope) -> Attribute:
    proto = scope.get_declared_type(name)
    return UNKNOWN_TYPE if proto is None else read_type(proto)


def _erase_dims(type: Attribute) -> Attribute:
    """Return `type` with all dimensions dynamic."""
    spec = get_tensor_spec(type)
    if spec is None or spec.shape is None:
        return type
    return make_tensor_type(spec.dtype, (None,) * len(spec.shape))
