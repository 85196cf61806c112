"""Layers that reshape, transpose, repeat or fill a tensor, or read its shape."""

import numpy as np
from xdsl.irdl import (
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.layer import (
    PureLayer,
    ResultType,
    define_layer,
    get_element_count,
    require_broadcast_to_shape,
    require_equal_sizes,
    require_rank_8,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_dynamic_ints_parameter,
    declare_slot_parameter,
    declare_slots_parameter,
)
from opt_tool.dialects.barracuda.slots import RANK, SLOT_NAMES, make_slot_shape
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, get_tensor_spec
from opt_tool.dialects.core.traits import (
    DataMovement,
    ReadsShapeOnly,
    ReshapeLike,
    ViewLike,
)


@define_layer
class TransposeLayer(PureLayer):
    """The only layer that permutes axes in memory. `perm` has each result slot's input slot."""

    name = "barracuda.transpose"

    input = operand_def()
    result = result_def()

    traits = traits_def(ViewLike())

    perm = declare_slots_parameter()

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter("perm", len(self.perm) == RANK, f"contain all of {SLOT_NAMES}")
        shape = get_ranked_shape(self.input)
        return self.derive_result_type(enumerate(shape[input_slot] for input_slot in self.perm))


@define_layer
class ReshapeLayer(PureLayer):
    """Reshapes to the result shape without moving data.

    If the result has several dynamic dimensions, `dynamic_values` has a scalar for each.
    """

    name = "barracuda.reshape"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()

    traits = traits_def(ReshapeLike())

    def get_dynamic_operand_count(self) -> int:
        dynamic_dim_count = get_ranked_shape(self.result).count(None)
        return dynamic_dim_count if dynamic_dim_count > 1 else 0

    def infer_result_types(self) -> list[ResultType]:
        input_shape, result_shape = get_ranked_shape(self.input), get_ranked_shape(self.result)
        require_equal_sizes(
            get_element_count(result_shape), get_element_count(input_shape), "result element count"
        )
        return self.derive_result_type(enumerate(result_shape))


@define_layer
class ExpandLayer(PureLayer):
    """Broadcasts to the result shape. `dynamic_values` has a scalar per dynamic dimension."""

    name = "barracuda.expand"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()

    traits = traits_def(DataMovement())

    def get_dynamic_operand_count(self) -> int:
        return get_ranked_shape(self.result).count(None)

    def infer_result_types(self) -> list[ResultType]:
        require_broadcast_to_shape(self.input, get_ranked_shape(self.result))
        return self.derive_result_type(enumerate(get_ranked_shape(self.result)))


@define_layer
class TileLayer(PureLayer):
    name = "barracuda.tile"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()

    traits = traits_def(DataMovement())

    axes = declare_slots_parameter()
    repeats = declare_dynamic_ints_parameter()

    def get_dynamic_operand_count(self) -> int:
        return self.repeats.count(None)

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter(
            "repeats", len(self.repeats) == len(self.axes), "have one element per axis"
        )
        shape = get_ranked_shape(self.input)
        axis_repeat_pairs = zip(self.axes, self.repeats)
        return self.derive_result_type(
            (axis, get_element_count((shape[axis], repeat_count)))
            for axis, repeat_count in axis_repeat_pairs
        )


@define_layer
class FillLikeLayer(PureLayer):
    """Returns a tensor with the shape of `input`, filled with the scalar `fill_value`."""

    name = "barracuda.fill_like"

    input = operand_def()
    fill_value = operand_def()
    result = result_def()

    def infer_result_types(self) -> list[ResultType]:
        require_slots(self.fill_value, (), "operand 'fill_value'")
        return [ResultType(get_dtype(self.fill_value), get_ranked_shape(self.input))]


@define_layer
class SizeLayer(PureLayer):
    """Returns the size of slot `axis`, as a scalar."""

    name = "barracuda.size"

    input = operand_def()
    result = result_def()

    traits = traits_def(ReadsShapeOnly())

    axis = declare_slot_parameter()

    def infer_result_types(self) -> list[ResultType]:
        return [ResultType(np.dtype(np.int64), (1,) * RANK)]


class _RankConversionLayer(PureLayer):
    """Converts between rank 8 and the ONNX rank, for ops that have no layer. Moves no data."""

    input = operand_def()
    result = result_def()

    traits = traits_def(ReshapeLike())

    slots = declare_slots_parameter()

    def verify_structure(self) -> None:
        self.require_parameter(
            "slots", list(self.slots) == sorted(self.slots), f"be in the order {SLOT_NAMES}"
        )
        input_and_result = (self.input, self.result)
        rank_8_value, onnx_value = (
            input_and_result if isinstance(self, ToOnnxLayer) else input_and_result[::-1]
        )
        require_rank_8(rank_8_value)
        require_slots(rank_8_value, self.slots, "the rank-8 tensor")
        spec = get_tensor_spec(onnx_value.type)
        if spec is None or spec.shape is None or len(spec.shape) != len(self.slots):
            raise VerifyException(
                f"the ONNX tensor must have rank {len(self.slots)} to match parameter 'slots',"
                f" got {onnx_value.type}"
            )


@define_layer
class ToOnnxLayer(_RankConversionLayer):
    name = "barracuda.to_onnx"

    def infer_result_types(self) -> list[ResultType]:
        shape = get_ranked_shape(self.input)
        return [ResultType(get_dtype(self.input), tuple(shape[slot] for slot in self.slots))]


@define_layer
class FromOnnxLayer(_RankConversionLayer):
    name = "barracuda.from_onnx"

    def infer_result_types(self) -> list[ResultType]:
        return [
            ResultType(
                get_dtype(self.input),
                make_slot_shape(get_ranked_shape(self.input), self.slots),
            )
        ]
