"""If-conversion: Barracuda has no control flow, so both branches run, followed by a `where`."""

from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import FromOnnxLayer, ToOnnxLayer
from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK
from opt_tool.dialects.core.tensors import get_ranked_shape, get_static_shape, get_tensor_spec
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp
from opt_tool.targets.nn.kernel_support import are_constants
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_reshape, is_reshapable
from opt_tool.transforms.rewriting.driver import Replacement, Rules

_GATHER_KINDS = ("gather", "gather_elements", "gather_nd")

ONNX_RULES, RULES = Rules("onnx"), Rules("barracuda")


def _is_speculatable(op: Operation) -> bool:
    """Return whether `op` cannot fail on inputs that the branch condition would have excluded."""
    if isinstance(op, Layer) and op.kind in _GATHER_KINDS:
        _, indices = op.operands
        if not are_constants(indices):
            return False
    tensors = (value for value in (*op.operands, *op.results) if get_tensor_spec(value.type))
    return all(get_static_shape(value) is not None for value in tensors)


@ONNX_RULES("If")
def convert_if_to_where(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Inline both branches of `op`, and select between their results with `where`.

    Requires static shapes, equal result types in both branches, and no computed indices.
    """
    branch_op_lists = [list(region.block.ops) for region in op.regions]
    result_pairs = list(zip(*(branch_ops[-1].operands for branch_ops in branch_op_lists)))
    if not all(map(_is_speculatable, op.walk())):
        return None
    if any(
        then_value.type != else_value.type
        or not get_tensor_spec(then_value.type)
        or len(get_ranked_shape(then_value)) > RANK
        for then_value, else_value in result_pairs
    ):
        return None
    for region, branch_ops in zip(op.regions, branch_op_lists):
        for nested_op in branch_ops[:-1]:
            rewriter.insert_op(region.block.detach_op(nested_op))

    def emit_from_onnx(value: SSAValue) -> SSAValue:
        return rewriter.emit("from_onnx", value, slots=DEFAULT_SLOTS[len(get_ranked_shape(value))])

    def emit_selection(then_value: SSAValue, else_value: SSAValue) -> SSAValue:
        selection = rewriter.emit(
            "where", *map(emit_from_onnx, (op.get_operand("cond"), then_value, else_value))
        )
        return rewriter.emit(
            "to_onnx", selection, slots=DEFAULT_SLOTS[len(get_ranked_shape(then_value))]
        )

    return [emit_selection(*branch_results) for branch_results in result_pairs]


@RULES("from_onnx")
def fold_from_onnx(layer: FromOnnxLayer, rewriter: LayerRewriter) -> Replacement:
    """Fold `layer` into a reshape if its input is a `to_onnx` result or an ONNX constant."""
    producer_op, result_shape = layer.input.owner, get_ranked_shape(layer.result)
    if isinstance(producer_op, ToOnnxLayer) and is_reshapable(layer.result):
        return rewriter.emit_reshape(producer_op.input, result_shape)
    if isinstance(producer_op, ConstantOp):
        return emit_reshape(rewriter, rewriter.emit_constant(producer_op.array), result_shape)
    return None
