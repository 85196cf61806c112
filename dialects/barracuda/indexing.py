"""Layers that select elements by index. `operators.py` defines GatherND and similar layers."""

from xdsl.irdl import (
    operand_def,
    result_def,
    traits_def,
)

from opt_tool.dialects.barracuda.layer import (
    PureLayer,
    ResultType,
    define_layer,
    get_element_count,
    require_operand,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_slot_parameter,
)
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.dialects.core.traits import (
    DataMovement,
)


@define_layer
class GatherLayer(PureLayer):
    """Gathers along slot `axis`. `indices` is flattened; negative indices count from the end."""

    name = "barracuda.gather"

    input = operand_def()
    indices = operand_def()
    result = result_def()

    traits = traits_def(DataMovement())

    axis = declare_slot_parameter()

    def infer_result_types(self) -> list[ResultType]:
        is_index_type = get_dtype(self.indices).name in ("int32", "int64")
        require_operand("indices", self.indices, is_index_type, "have type i32 or i64")
        return self.derive_result_type(
            [(self.axis, get_element_count(get_ranked_shape(self.indices)))]
        )
