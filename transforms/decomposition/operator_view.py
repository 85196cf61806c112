"""Access to the tensors of an operator layer in ONNX axis order, at static or dynamic sizes."""

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, get_last_slots
from opt_tool.dialects.core.tensors import DType, get_ranked_shape
from opt_tool.transforms.decomposition.limits import require_table_size
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import (
    Size,
    emit_dynamic_reshape,
    emit_index_vector,
    emit_size,
)


class OperatorView:
    """The operands and results of an operator layer, in ONNX axis order."""

    def __init__(self, layer: OperatorLayer, rewriter: LayerRewriter):
        self.layer, self.rewriter = layer, rewriter

    def emit_sizes(self, operand_index: int) -> list[Size]:
        """Emit the size of each ONNX axis of operand `operand_index`."""
        operand = self.layer.inputs[operand_index]
        return [emit_size(self.rewriter, operand, slot) for slot in self.layer.slots[operand_index]]

    def emit_operand(self, operand_index: int, *sizes: Size) -> Expression:
        """Emit operand `operand_index` in ONNX order, reshaped to `sizes` in the trailing slots."""
        slots = self.layer.slots[operand_index]
        operand = Expression(self.rewriter, self.layer.inputs[operand_index])
        return reshape_to_trailing_slots(operand.move_slots(slots, tuple(sorted(slots))), *sizes)

    def emit_result(self, elements: Expression, sizes: Sequence[Size]) -> SSAValue:
        """Convert `elements`, in ONNX order, to the layer's result, whose ONNX shape is `sizes`."""
        slots, result_shape = self.layer.slots[-1], get_ranked_shape(self.layer.result)
        sorted_slots = tuple(sorted(slots))
        sizes_by_slot = {
            target_slot: size if (static_size := result_shape[slot]) is None else static_size
            for target_slot, slot, size in zip(sorted_slots, slots, sizes, strict=True)
        }
        return reshape_to_slots(elements, sizes_by_slot).move_slots(sorted_slots, slots).value


def reshape_to_slots(x: Expression, sizes_by_slot: Mapping[int, Size]) -> Expression:
    """Reshape `x` to `sizes_by_slot`. The other slots have size 1."""
    sizes = [sizes_by_slot.get(slot, 1) for slot in ALL_SLOTS]
    return x.wrap_operand(emit_dynamic_reshape(x.rewriter, x.value, sizes))


def reshape_to_trailing_slots(x: Expression, *sizes: Size) -> Expression:
    return reshape_to_slots(x, dict(zip(get_last_slots(len(sizes)), sizes)))


def cast_size(size: Size, dtype: DType | str) -> Size:
    """Convert `size` to an operand for an expression of type `dtype`."""
    return size if isinstance(size, int) else size.cast(dtype)


def emit_iota(rewriter: LayerRewriter, size: Size, slot: int, dtype: DType | str) -> Expression:
    """Call `emit_index_vector`, after checking a static `size` against `MAX_TABLE_SIZE`."""
    if isinstance(size, int):
        require_table_size(rewriter.op, size)
    return emit_index_vector(rewriter, size, slot, str(dtype))
