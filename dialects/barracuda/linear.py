"""Matrix multiplication layers."""

from xdsl.irdl import operand_def, opt_operand_def, result_def, traits_def

from opt_tool.dialects.barracuda.layer import (
    ActivatedLayer,
    PureLayer,
    ResultType,
    broadcast_shapes,
    define_layer,
    require_channel_vector,
    require_equal_sizes,
    require_same_dtype,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import declare_bool_parameter
from opt_tool.dialects.barracuda.slots import C, N, W
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.dialects.core.traits import (
    HasWeights,
)


@define_layer
class DenseLayer(ActivatedLayer):
    """A linear map of slot C, applied at every index of the other slots.

    `weights` has the output features in N and the input features in C. `bias` is in C.
    `quantize_input` permits a runtime to round `input` to 8 bits, with a scale and a zero point
    computed at run time. The flag applies only if `weights` is the result of a dequantization.
    """

    name = "barracuda.dense"

    input = operand_def()
    weights = operand_def()
    bias = opt_operand_def()
    result = result_def()

    traits = traits_def(HasWeights())

    quantize_input = declare_bool_parameter()

    def infer_result_types(self) -> list[ResultType]:
        weight_shape = get_ranked_shape(self.weights)
        require_same_dtype(*self.operands)
        require_slots(self.weights, (N, C), "operand 'weights'")
        require_equal_sizes(get_ranked_shape(self.input)[C], weight_shape[C], "input feature count")
        if (bias := self.bias) is not None:
            require_channel_vector("bias", bias, weight_shape[N])
        return self.derive_result_type([(C, weight_shape[N])])


@define_layer
class MatMulLayer(PureLayer):
    """Multiplies matrices with rows in W and columns in C. The other slots broadcast."""

    name = "barracuda.matmul"

    lhs = operand_def()
    rhs = operand_def()
    result = result_def()

    traits = traits_def(HasWeights())

    transpose_right = declare_bool_parameter()
    quantize_input = declare_bool_parameter()
    """Permits a runtime to quantize `lhs` dynamically; see `DenseLayer`."""

    def infer_result_types(self) -> list[ResultType]:
        lhs_shape, rhs_shape = map(get_ranked_shape, self.operands)
        inner_size, column_count = (
            (rhs_shape[C], rhs_shape[W]) if self.transpose_right else (rhs_shape[W], rhs_shape[C])
        )
        require_same_dtype(*self.operands)
        require_equal_sizes(inner_size, lhs_shape[C], "inner dimension of operand 'rhs'")
        batch_shape = broadcast_shapes([lhs_shape[:W], rhs_shape[:W]])
        return [ResultType(get_dtype(self.lhs), (*batch_shape, lhs_shape[W], column_count))]
