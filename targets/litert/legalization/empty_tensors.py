"""Workarounds for XNNPACK operators that fail on empty tensors of data-dependent size.

With an empty batch, a convolution leaves the height and width of its result undefined. Softmax and
matrix products reject an empty axis.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import MatMulLayer
from opt_tool.dialects.barracuda.reduction import AxisLayer
from opt_tool.dialects.barracuda.slots import C, N, W
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.analysis.filtered_sizes import FilteredSizeAnalysis
from opt_tool.transforms.decomposition.reductions import decompose_softmax
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import Size, emit_dynamic_pad, emit_dynamic_slice

RULES = Rules("barracuda")

_ANALYSES_BY_REWRITER = WeakKeyDictionary[LayerRewriter, FilteredSizeAnalysis]()


def _is_guard_pad(op: Operation) -> bool:
    return op.name == "barracuda.pad" and GUARDED_ATTRIBUTE in op.attributes


def _may_be_empty(value: SSAValue, slot: int, rewriter: LayerRewriter) -> bool:
    if get_ranked_shape(value)[slot] is not None:
        return False
    return _ANALYSES_BY_REWRITER.setdefault(
        rewriter, FilteredSizeAnalysis(_is_guard_pad)
    ).may_be_empty(value)


def _pad_empty_slots(x: Expression, slots: list[int]) -> SSAValue:
    """Zero-pad `x` to size 1 in each of `slots` whose size is 0."""
    if not slots:
        return x.value
    pads: list[Size] = [0] * len(slots)
    pads += [(1 - x.size(axis=slot)).max(0) for slot in slots]
    padded_input = emit_dynamic_pad(x.rewriter, x.value, tuple(slots), pads)
    return mark_layer_guarded(x.wrap_operand(padded_input)).value


def _crop_result(
    rewriter: LayerRewriter, result: SSAValue, sizes_by_slot: Mapping[int, Size]
) -> SSAValue:
    bounds_by_slot: dict[int, tuple[Size, Size]] = {
        slot: (0, size) for slot, size in sizes_by_slot.items()
    }
    return emit_dynamic_slice(rewriter, result, bounds_by_slot) if bounds_by_slot else result


@RULES("conv", "space_to_depth", "depth_to_space")
def pad_empty_batch(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    if not _may_be_empty(layer.input, N, rewriter):
        return None
    x = Expression(rewriter, layer.input)
    padded_layer = rewriter.emit_copy(layer, _pad_empty_slots(x, [N]), *layer.operands[1:])
    return _crop_result(rewriter, padded_layer.result, {N: x.size(axis=N)})


@RULES("matmul")
def pad_empty_matrices(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Zero-pad empty axes and crop the result. Padding the contracted axis adds only zeros."""
    if not any(_may_be_empty(x, slot, rewriter) for x in layer.operands for slot in (W, C)):
        return None
    lhs, rhs = Expression(rewriter, layer.lhs), Expression(rewriter, layer.rhs)
    contracted_slot, column_slot = (C, W) if layer.transpose_right else (W, C)
    lhs_slots, rhs_slots, result_sizes_by_slot = [], [], dict[int, Size]()
    if lhs.shape[W] is None:
        lhs_slots.append(W)
        result_sizes_by_slot[W] = lhs.size(axis=W)
    if lhs.shape[C] is None and rhs.shape[contracted_slot] is None:
        lhs_slots.append(C)
        rhs_slots.append(contracted_slot)
    if rhs.shape[column_slot] is None:
        rhs_slots.append(column_slot)
        result_sizes_by_slot[C] = rhs.size(axis=column_slot)
    if GUARDED_ATTRIBUTE in layer.attributes or not (lhs_slots or rhs_slots):
        return None
    operands = _pad_empty_slots(lhs, lhs_slots), _pad_empty_slots(rhs, sorted(rhs_slots))
    matrix_product = mark_layer_guarded(
        lhs.wrap_operand(rewriter.emit_copy(layer, *operands).result)
    )
    return _crop_result(rewriter, matrix_product.value, result_sizes_by_slot)


@RULES("softmax")
def decompose_empty_softmax(layer: AxisLayer, rewriter: LayerRewriter) -> Replacement:
    may_be_empty = _may_be_empty(layer.input, layer.axis, rewriter)
    return decompose_softmax(layer, rewriter) if may_be_empty else None
