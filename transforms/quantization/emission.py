"""Inserts the layers that quantization adds."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.tensors import get_ranked_shape, make_tensor_type


class LayerInserter:
    """Inserts layers before `next_op`, with a location derived from that of `source_op`."""

    def __init__(self, next_op: Operation, source_op: Operation | None = None):
        self._insertion_point = InsertPoint.before(next_op)
        self._location = derive_location(source_op or next_op)

    @classmethod
    def create_after_definition(cls, value: SSAValue) -> LayerInserter:
        """Return an inserter for the position that follows the definition of `value`."""
        owner = value.owner
        next_op = owner.next_op if isinstance(owner, Operation) else owner.first_op
        assert next_op is not None
        return cls(next_op, owner if isinstance(owner, Operation) else None)

    def insert_layer(self, layer: Layer) -> SSAValue:
        Rewriter.insert_op(layer, self._insertion_point)
        return layer.result

    def emit_constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> SSAValue:
        """Insert a constant layer. The shape of `values` is left-padded with 1 to `RANK`."""
        array = np.asarray(values, dtype)
        shape = (1,) * (RANK - array.ndim) + array.shape
        return self.insert_layer(ConstantLayer.create_from_array(array.reshape(shape)))

    def emit_elementwise_layer(
        self, layer_class: type[Layer], dtype: str, *operands: SSAValue, **parameters: object
    ) -> SSAValue:
        """Insert a layer whose result has `dtype`, and the shape of its first operand."""
        types = [make_tensor_type(dtype, get_ranked_shape(operands[0]))]
        return self.insert_layer(
            layer_class.create_from_operands(
                *operands, types=types, location=self._location, **parameters
            )
        )
