"""Layers that combine elements along slots. A reduced slot has size 1 in the result."""

from typing import ClassVar

import numpy as np
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
)

from opt_tool.dialects.barracuda.layer import (
    ActivatedLayer,
    PureLayer,
    ResultType,
    create_layer_class,
    define_layer,
    require_broadcast_to_shape,
    require_same_dtype,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_bool_parameter,
    declare_dynamic_ints_parameter,
    declare_float_parameter,
    declare_slot_parameter,
    declare_slots_parameter,
)
from opt_tool.dialects.barracuda.slots import C, D, H, N, Slots, W
from opt_tool.dialects.core.lazy_table import LazyTable
from opt_tool.dialects.core.op_table import REDUCTIONS
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.dialects.core.traits import (
    FeatureMapOp,
)


class ReductionLayer(PureLayer):
    input = operand_def()
    result = result_def()

    OP_TYPE: ClassVar[str]
    """The equivalent ONNX reduction."""

    @property
    def reduced_slots(self) -> Slots:
        raise NotImplementedError

    def infer_result_types(self) -> list[ResultType]:
        return self.derive_result_type((slot, 1) for slot in self.reduced_slots)


class ReduceLayer(ReductionLayer):
    axes = declare_slots_parameter()

    @property
    def reduced_slots(self) -> Slots:
        return self.axes

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter("axes", self.axes, "not be empty")
        return super().infer_result_types()


REDUCE_LAYER_BY_KIND = LazyTable(
    REDUCTIONS,
    lambda layer_kind: create_layer_class(ReduceLayer, layer_kind, OP_TYPE=REDUCTIONS[layer_kind]),
)
"""The class of each reduction layer, by kind."""


class GlobalPoolLayer(ReductionLayer):
    traits = traits_def(FeatureMapOp())

    @property
    def reduced_slots(self) -> Slots:
        return (H, W) if get_ranked_shape(self.input)[D] == 1 else (D, H, W)

    def infer_result_types(self) -> list[ResultType]:
        require_slots(self.input, (N, D, H, W, C), "operand 'input'")
        return super().infer_result_types()


@define_layer
class GlobalAvgPoolLayer(GlobalPoolLayer):
    name = "barracuda.global_avg_pool"
    OP_TYPE: ClassVar[str] = "ReduceMean"


@define_layer
class GlobalMaxPoolLayer(GlobalPoolLayer):
    name = "barracuda.global_max_pool"
    OP_TYPE: ClassVar[str] = "ReduceMax"


class AxisLayer(PureLayer):
    """Operates along slot `axis`. The other parameters are the ONNX operator's attributes."""

    OP_TYPE: ClassVar[str]

    axis = declare_slot_parameter()

    def infer_result_types(self) -> list[ResultType]:
        return self.derive_result_type()


class UnaryAxisLayer(AxisLayer):
    input = operand_def()
    result = result_def()


@define_layer
class SoftmaxLayer(UnaryAxisLayer):
    name = "barracuda.softmax"
    OP_TYPE: ClassVar[str] = "Softmax"


@define_layer
class LogSoftmaxLayer(UnaryAxisLayer):
    name = "barracuda.log_softmax"
    OP_TYPE: ClassVar[str] = "LogSoftmax"


@define_layer
class HardmaxLayer(UnaryAxisLayer):
    name = "barracuda.hardmax"
    OP_TYPE: ClassVar[str] = "Hardmax"


@define_layer
class CumSumLayer(UnaryAxisLayer):
    name = "barracuda.cumsum"
    OP_TYPE: ClassVar[str] = "CumSum"

    exclusive = declare_bool_parameter()
    reverse = declare_bool_parameter()


class ArgLayer(UnaryAxisLayer):
    """Returns the index of the maximum or minimum along `axis`."""

    select_last_index = declare_bool_parameter()

    def infer_result_types(self) -> list[ResultType]:
        return [self.derive_result_type([(self.axis, 1)])[0]._replace(dtype=np.dtype(np.int64))]


@define_layer
class ArgMaxLayer(ArgLayer):
    name = "barracuda.arg_max"
    OP_TYPE: ClassVar[str] = "ArgMax"


@define_layer
class ArgMinLayer(ArgLayer):
    name = "barracuda.arg_min"
    OP_TYPE: ClassVar[str] = "ArgMin"


@define_layer
class TopKLayer(AxisLayer):
    """Returns the `k` largest or smallest values along `axis`, and their indices."""

    name = "barracuda.top_k"
    OP_TYPE: ClassVar[str] = "TopK"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()
    indices = result_def()

    k = declare_dynamic_ints_parameter()
    largest = declare_bool_parameter(True)
    sorted = declare_bool_parameter(True)

    def get_dynamic_operand_count(self) -> int:
        return self.k.count(None)

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter("k", len(self.k) == 1, "have one element")
        (values_type,) = self.derive_result_type([(self.axis, self.k[0])])
        return [values_type, values_type._replace(dtype=np.dtype(np.int64))]


class AxesNormLayer(ActivatedLayer):
    """Normalizes over `axes`, then applies `scale` and an optional `bias`, which broadcast."""

    axes = declare_slots_parameter()
    epsilon = declare_float_parameter()

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter("axes", self.axes, "not be empty")
        require_same_dtype(*self.operands)
        for operand in self.operands[1:]:
            require_broadcast_to_shape(operand, get_ranked_shape(self.input))
        return self.derive_result_type()


@define_layer
class LayerNormLayer(AxesNormLayer):
    name = "barracuda.layer_norm"

    input = operand_def()
    scale = operand_def()
    bias = opt_operand_def()
    result = result_def()


@define_layer
class RmsNormLayer(AxesNormLayer):
    """Like layer_norm, but without subtracting the mean."""

    name = "barracuda.rms_norm"

    input = operand_def()
    scale = operand_def()
    result = result_def()
