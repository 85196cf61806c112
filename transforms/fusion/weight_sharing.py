"""Deduplicating tied weights, which lowering stores in a separate layout for each user."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, N, W, make_slot_shape
from opt_tool.dialects.core.constants.attribute import get_constant, get_fingerprint
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.dialects.signature import get_functions
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_activation
from opt_tool.transforms.rewriting.driver import Replacement, Rules

_MIN_SHARED_BYTES = 1 << 16
"""Sharing a smaller matrix saves fewer bytes than the added bias and activation layers."""


@dataclass(frozen=True)
class ShareWeights(ModulePass):
    """Store a matrix once if it is read both transposed and untransposed."""

    name = "share-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_functions(op):
            if transpose_by_constant := _find_transposed_constants(function):
                LayerRewriter(function).run([_create_rules(transpose_by_constant)])


def _find_transposed_constants(function: FuncOp) -> dict[SSAValue, ConstantLayer]:
    """Map each constant that only dense layers read to the constant that is its transpose."""
    constant_by_fingerprint: dict[Hashable, ConstantLayer] = {}
    transpose_by_constant: dict[SSAValue, ConstantLayer] = {}
    constants = [op for op in function.walk() if isinstance(op, ConstantLayer)]
    for constant in sorted(constants, key=_is_dense_weights):
        matrix = _get_constant_array(constant).squeeze()
        if matrix.ndim != 2 or matrix.nbytes < _MIN_SHARED_BYTES:
            continue
        shared_constant = constant_by_fingerprint.get(get_fingerprint(matrix.T))
        if shared_constant is not None and _is_dense_weights(constant):
            transpose_by_constant[constant.result] = shared_constant
            # In the entry block, `shared_constant` dominates the users of both constants.
            assert shared_constant.parent is not None
            shared_constant.parent.detach_op(shared_constant)
            Rewriter.insert_op(shared_constant, InsertPoint.at_start(function.body.block))
        else:
            constant_by_fingerprint.setdefault(get_fingerprint(matrix), constant)
    return transpose_by_constant


def _get_constant_array(constant: ConstantLayer) -> Array:
    array = get_constant(constant.result)
    assert array is not None
    return array


def _is_dense_weights(op: Operation) -> bool:
    """Return whether the result of `op`, or its cast, is read only as dense layer weights."""
    return all(
        _is_dense_weights(use.operation)
        if use.operation.name == "barracuda.cast"
        else isinstance(use.operation, DenseLayer) and use.index == 1
        for use in op.results[0].uses
    )


def _create_rules(transpose_by_constant: dict[SSAValue, ConstantLayer]) -> Rules:
    rules = Rules("barracuda")

    @rules("dense")
    def multiply_by_shared_matrix(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
        """Replace `layer` with a matmul, if the transpose of its constant weights is stored."""
        x, weights, *bias = layer.operands
        producer = get_defining_layer(weights, Layer)
        is_cast = producer is not None and producer.kind == "cast"
        shared_constant = transpose_by_constant.get(
            producer.operands[0] if producer and is_cast else weights
        )
        if shared_constant is None:
            return None
        matrix: SSAValue = shared_constant.result
        if is_cast:
            matrix = rewriter.emit(
                "cast", matrix, types=[make_tensor_type(get_dtype(x), get_ranked_shape(matrix))]
            )
        weight_shape = get_ranked_shape(weights)
        y = rewriter.emit(
            "matmul",
            x,
            rewriter.emit_reshape(
                matrix, make_slot_shape([weight_shape[C], weight_shape[N]], (W, C))
            ),
        )
        return emit_activation(rewriter, layer, rewriter.emit("add", y, *bias) if bias else y)

    return rules
