"""The rewriter for the `barracuda` dialect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.tensors import (
    TypeShape,
    are_shapes_compatible,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
)
from opt_tool.dialects.signature import get_functions
from opt_tool.transforms.rewriting.driver import Rewriter, Rules


def get_defining_layer[LayerT: Layer](value: SSAValue, layer_class: type[LayerT]) -> LayerT | None:
    return value.op if isinstance(value, OpResult) and isinstance(value.op, layer_class) else None


class LayerRewriter(Rewriter):
    def emit(self, layer_kind: str, *operands: SSAValue, **parameters: Any) -> OpResult:
        """Insert a `layer_kind` layer. See `Layer.create_from_operands` for `parameters`."""
        return self.insert_derived_op(
            LAYERS[layer_kind].create_from_operands(*operands, **parameters)
        ).result

    def emit_copy[LayerT: Layer](
        self, layer: LayerT, *operands: SSAValue, **parameter_overrides: Any
    ) -> LayerT:
        """Insert a copy of `layer` that reads `operands` and has the same result types."""
        result_types, parameters = layer.result_types, layer.parameter_values | parameter_overrides
        return self.insert_op(
            layer.create_from_operands(
                *operands, types=result_types, location=derive_location(layer), **parameters
            )
        )

    def emit_constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> OpResult:
        """Insert a constant. An `array` below rank 8 occupies the last slots: a vector is in C."""
        typed_array = np.asarray(array, dtype)
        rank8_array = typed_array.reshape((1,) * (RANK - typed_array.ndim) + typed_array.shape)
        return self.insert_op(ConstantLayer.create_from_array(rank8_array)).result

    def emit_reshape(self, value: SSAValue, shape: TypeShape, *sizes: SSAValue) -> SSAValue:
        """Reshape `value` to `shape`.

        If `shape` has several dynamic dimensions, `sizes` has one scalar per dynamic dimension.
        """
        if get_ranked_shape(value) == shape and not sizes:
            return value
        if shape.count(None) > 1 and not sizes:  # `value` may have a more precise type
            assert are_shapes_compatible(get_ranked_shape(value), shape)
            return value
        result_types = [make_tensor_type(get_dtype(value), shape)]
        return self.insert_derived_op(
            ReshapeLayer.create_from_operands(value, *sizes, types=result_types)
        ).result


@dataclass(frozen=True)
class LayerRulePass(ModulePass):
    """A pass that applies its rule sets in one sweep over each function."""

    def rules(self) -> Sequence[Rules]:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_functions(op):
            LayerRewriter(function).run(self.rules())
