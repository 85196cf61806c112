"""Converts a float16 model to float32, the only type whose weights are quantized to integers."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_tensor_spec
from opt_tool.dialects.core.traits import HasWeights, has_trait
from opt_tool.dialects.signature import get_functions
from opt_tool.transforms.quantization.emission import LayerInserter
from opt_tool.transforms.rewriting.driver import remove_dead_code


def _is_float16(value: SSAValue) -> bool:
    spec = get_tensor_spec(value.type)
    return spec is not None and spec.dtype == "float16"


def _has_float16_weights(op: Operation) -> bool:
    return (has_trait(op, HasWeights) or isinstance(op, GatherLayer)) and any(
        _is_float16(value) and get_constant(value) is not None for value in op.operands
    )


def _supports_promotion(op: Operation) -> bool:
    """Whether `op` stays valid in float32. An `onnx` op may name its type in an attribute."""
    if isinstance(op, Layer) or op.regions or op.has_trait(IsTerminator):
        return True
    return not any(map(_is_float16, (*op.operands, *op.results)))


@dataclass(frozen=True)
class PromoteFloat16Model(ModulePass):
    """Compute in float32 if a layer has float16 weights. Inputs and outputs keep their type."""

    name = "promote-float16-model"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(map(_has_float16_weights, op.walk())):
            return
        from opt_tool.targets.litert.legalization.float16 import promote_float16

        for function in get_functions(op):
            if all(map(_supports_promotion, function.walk())):
                promote_float16(function)
                for layer in list(function.walk()):
                    _fold_constant_promotion(layer)
                remove_dead_code(function.body.block)


def _fold_constant_promotion(op: Operation) -> None:
    """Replace the result of `op` with a constant, if `op` casts a float16 constant to float32."""
    if not isinstance(op, CastLayer) or get_dtype(op.result) != "float32":
        return
    if _is_float16(op.input) and (array := get_constant(op.input)) is not None:
        op.result.replace_all_uses_with(LayerInserter(op).emit_constant(array, "float32"))
