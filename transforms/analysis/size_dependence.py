"""Detection of data-dependent shapes, which remain dynamic when the input shapes are static."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.core.tensors import get_static_shape
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.onnx.types import is_omitted

_OPS_SIZED_BY_ANY_OPERAND = {
    *("compress", "constantofshape", "custom", "if", "loop"),
    *("nonmaxsuppression", "nonzero", "range", "unique"),
}
_OPS_SIZED_BY_TRAILING_OPERANDS = {
    *("affinegrid", "centercroppad", "col2im", "expand", "onehot", "pad", "reshape"),
    *("resize", "slice", "split", "squeeze", "tile", "topk", "unsqueeze"),
}
"""Ops of either dialect for which the operands after the first determine the result shape."""


def has_dynamic_shape(value: SSAValue) -> bool:
    return not is_omitted(value) and get_static_shape(value) is None


def _get_size_operands(op: Operation) -> list[SSAValue]:
    normalized_name = op.name.partition(".")[2].replace("_", "").lower()
    if normalized_name in _OPS_SIZED_BY_ANY_OPERAND or not any(map(has_dynamic_shape, op.operands)):
        return list(op.operands)
    return list(op.operands[1:]) if normalized_name in _OPS_SIZED_BY_TRAILING_OPERANDS else []


class SizeDependence:
    """Estimates which shapes depend on input data. For diagnostics only, never for rewrites."""

    def __init__(self, function: FuncOp):
        self.data_dependent_shapes: set[SSAValue] = set()
        self.data_dependent_elements: set[SSAValue] = set(function.body.block.args)
        for op in function.body.walk():
            for region in op.regions:
                self.data_dependent_elements.update(region.block.args)
                self.data_dependent_shapes.update(filter(has_dynamic_shape, region.block.args))
            has_data_dependent_shape = not self.data_dependent_shapes.isdisjoint(op.operands)
            if has_data_dependent_shape or self._has_data_dependent_size_operand(op):
                self.data_dependent_shapes.update(filter(has_dynamic_shape, op.results))
            has_data_dependent_elements = not self.data_dependent_elements.isdisjoint(op.operands)
            if has_data_dependent_shape or (
                has_data_dependent_elements and not has_trait(op, ReadsShapeOnly)
            ):
                self.data_dependent_elements.update(op.results)

    def _has_data_dependent_size_operand(self, op: Operation) -> bool:
        return not self.data_dependent_elements.isdisjoint(_get_size_operands(op))

    def has_data_dependent_shape(self, op: Operation) -> bool:
        return not self.data_dependent_shapes.isdisjoint((*op.operands, *op.results))
