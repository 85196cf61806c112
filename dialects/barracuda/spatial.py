"""Layers on feature maps: the batch in N, the spatial axes in W, HW or DHW, and the channels in C.

List parameters have one element per spatial slot, outermost first. `pads` lists starts, then ends.
"""

from typing import ClassVar

from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.layer import (
    ActivatedLayer,
    PureLayer,
    ResultType,
    define_layer,
    require_channel_vector,
    require_equal_sizes,
    require_operand,
    require_same_dtype,
    require_slots,
)
from opt_tool.dialects.barracuda.parameters import (
    declare_bool_parameter,
    declare_dynamic_ints_parameter,
    declare_float_parameter,
    declare_floats_parameter,
    declare_int_parameter,
    declare_ints_parameter,
    declare_string_parameter,
)
from opt_tool.dialects.barracuda.slots import (
    SLOT_NAMES,
    C,
    D,
    H,
    N,
    Slots,
    W,
    get_slot_sizes,
    get_spatial_slots,
)
from opt_tool.dialects.core.tensors import get_ranked_shape, get_static_shape, require_static_shape
from opt_tool.dialects.core.traits import (
    DataMovement,
    FeatureMapOp,
    HasWeights,
)
from opt_tool.dialects.core.windows import COORDINATE_MODES, Window, scale_size_in_float32


class SpatialLayer(PureLayer):
    def get_spatial_rank(self) -> int:
        raise NotImplementedError

    @property
    def spatial_slots(self) -> Slots:
        return get_spatial_slots(self.get_spatial_rank())

    def verify_structure(self) -> None:
        super().verify_structure()
        if not 1 <= (spatial_rank := self.get_spatial_rank()) <= 3:
            raise VerifyException(
                f"strides, scales or sizes must have 1 to 3 elements, got {spatial_rank}"
            )
        require_slots(self.input, (N, *self.spatial_slots, C), "operand 'input'")


class WindowLayer(SpatialLayer):
    strides = declare_ints_parameter()
    dilations = declare_ints_parameter(())
    pads = declare_ints_parameter(())
    auto_pad = declare_string_parameter(["NOTSET", "SAME_UPPER", "SAME_LOWER"], "NOTSET")

    def get_spatial_rank(self) -> int:
        return len(self.strides)

    def get_kernel_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def window(self) -> Window:
        """The window geometry, with defaults applied."""
        spatial_rank = self.get_spatial_rank()
        dilations, pads = self.dilations or (1,) * spatial_rank, self.pads or (0, 0) * spatial_rank
        ceil_mode = isinstance(self, PoolLayer) and self.ceil_mode
        return Window(
            self.get_kernel_shape(), self.strides, dilations, pads, self.auto_pad, ceil_mode
        )

    @property
    def is_dilated(self) -> bool:
        return max(self.dilations, default=1) > 1

    def infer_output_sizes(self) -> list[tuple[int, int | None]]:
        window, shape = self.window, get_ranked_shape(self.input)
        if error_message := window.find_error():
            raise VerifyException(error_message)
        output_sizes: list[tuple[int, int | None]] = []
        for axis, slot in enumerate(self.spatial_slots):
            input_size = shape[slot]
            output_size = input_size and self.infer_output_size(window, axis, input_size)
            output_sizes.append(
                (slot, output_size if isinstance(output_size, int) and output_size > 0 else None)
            )
        return output_sizes

    def infer_output_size(self, window: Window, axis: int, input_size: int) -> object:
        return window.infer_output_size(axis, input_size)


class ConvolutionLayer(WindowLayer, ActivatedLayer):
    """The base class of `conv` and `conv_transpose`.

    `weights` has the output channels in N, the kernel in the spatial slots, and the input channels
    of one group in C.
    """

    input = operand_def()
    weights = operand_def()
    bias = opt_operand_def()
    result = result_def()

    traits = traits_def(HasWeights(), FeatureMapOp())

    groups = declare_int_parameter(1)

    @property
    def is_depthwise(self) -> bool:
        """Whether this is a `conv` with several groups, each of one input and output channel."""
        return False

    def get_kernel_shape(self) -> tuple[int, ...]:
        shape = get_static_shape(self.weights) or ()
        require_operand("weights", self.weights, shape, "have a static shape")
        return tuple(shape[slot] for slot in self.spatial_slots)

    def infer_result_types(self) -> list[ResultType]:
        output_sizes, weight_shape = self.infer_output_sizes(), require_static_shape(self.weights)
        group_count, output_channel_count = self.groups, weight_shape[N]
        require_same_dtype(*self.operands)
        require_slots(self.weights, (N, *self.spatial_slots, C), "operand 'weights'")
        self.require_parameter(
            "groups",
            group_count > 0 and output_channel_count % group_count == 0,
            f"be positive and divide the output channel count ({output_channel_count})",
        )
        input_channel_count = get_ranked_shape(self.input)[C]
        require_equal_sizes(
            input_channel_count, weight_shape[C] * group_count, "input channel count"
        )
        if (bias := self.bias) is not None:
            require_channel_vector("bias", bias, output_channel_count)
        return self.derive_result_type([*output_sizes, (C, output_channel_count)])


@define_layer
class ConvLayer(ConvolutionLayer):
    name = "barracuda.conv"

    quantize_input = declare_bool_parameter()
    """Permits a runtime to quantize `input` dynamically; see `DenseLayer`."""

    @property
    def is_depthwise(self) -> bool:
        shape = get_ranked_shape(self.weights)
        return 1 < self.groups == shape[N] and shape[C] == 1


@define_layer
class ConvTransposeLayer(ConvolutionLayer):
    """`weights` has the same layout as for `conv`, and the kernel is not flipped."""

    name = "barracuda.conv_transpose"

    output_padding = declare_ints_parameter(())

    def infer_output_size(self, window: Window, axis: int, input_size: int) -> object:
        self.require_parameter("auto_pad", self.auto_pad == "NOTSET", "be NOTSET")
        output_padding = self.output_padding or (0,) * self.get_spatial_rank()
        self.require_parameter(
            "output_padding",
            len(output_padding) == self.get_spatial_rank(),
            "have one element per stride",
        )
        return window.infer_transposed_size(axis, input_size, output_padding[axis])


class PoolLayer(WindowLayer):
    input = operand_def()
    result = result_def()

    traits = traits_def(FeatureMapOp())

    OP_TYPE: ClassVar[str]
    """The equivalent ONNX operator."""

    kernel = declare_ints_parameter()
    ceil_mode = declare_bool_parameter()

    def get_kernel_shape(self) -> tuple[int, ...]:
        return self.kernel

    def infer_result_types(self) -> list[ResultType]:
        return self.derive_result_type(self.infer_output_sizes())


@define_layer
class MaxPoolLayer(PoolLayer):
    name = "barracuda.max_pool"
    OP_TYPE: ClassVar[str] = "MaxPool"


@define_layer
class AvgPoolLayer(PoolLayer):
    name = "barracuda.avg_pool"
    OP_TYPE: ClassVar[str] = "AveragePool"

    count_include_pad = declare_bool_parameter()


@define_layer
class LpPoolLayer(PoolLayer):
    name = "barracuda.lp_pool"
    OP_TYPE: ClassVar[str] = "LpPool"

    p = declare_int_parameter(2)


@define_layer
class ResizeLayer(SpatialLayer):
    """Resamples by `scales` or to `sizes`. The other parameters match ONNX's Resize."""

    name = "barracuda.resize"

    input = operand_def()
    dynamic_values = var_operand_def()
    result = result_def()

    scales = declare_floats_parameter(())
    sizes = declare_dynamic_ints_parameter(())
    mode = declare_string_parameter(["nearest", "linear", "cubic"], "nearest")
    coordinates = declare_string_parameter(COORDINATE_MODES, "half_pixel")
    rounding = declare_string_parameter(
        ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"], "round_prefer_floor"
    )
    cubic_coeff_a = declare_float_parameter(-0.75)
    exclude_outside = declare_bool_parameter()
    antialias = declare_bool_parameter()

    def get_spatial_rank(self) -> int:
        return len(self.scales or self.sizes)

    def get_dynamic_operand_count(self) -> int:
        return self.sizes.count(None)

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter(
            "sizes", not (self.scales and self.sizes), "be omitted with 'scales'"
        )
        self.require_parameter(
            "scales", all(0 < scale < 2**31 for scale in self.scales), "be positive and below 2^31"
        )
        scaled_sizes = [
            size and scale_size_in_float32(size, scale)
            for size, scale in zip(get_slot_sizes(self.input, self.spatial_slots), self.scales)
        ]
        return self.derive_result_type(zip(self.spatial_slots, self.sizes or scaled_sizes))


class BlockLayer(SpatialLayer):
    """Moves square blocks of elements between slot C and the slots H and W.

    The offset within a block is the outer factor of C in mode DCR, and the inner factor in CRD.
    """

    input = operand_def()
    result = result_def()

    traits = traits_def(DataMovement(), FeatureMapOp())

    DIVIDED_SLOTS: ClassVar[Slots]
    """The slots whose size the layer divides. The remaining sizes of H, W and C are multiplied."""

    block = declare_int_parameter()
    mode = declare_string_parameter(["DCR", "CRD"], "DCR")

    def get_spatial_rank(self) -> int:
        return 2

    def infer_result_types(self) -> list[ResultType]:
        self.require_parameter("block", self.block > 0, "be positive")
        output_sizes, shape = [], get_ranked_shape(self.input)
        for slot, factor in ((H, self.block), (W, self.block), (C, self.block**2)):
            input_size = shape[slot]
            if slot in self.DIVIDED_SLOTS:
                if input_size and input_size % factor:
                    raise VerifyException(
                        f"block={self.block} requires the size of slot {SLOT_NAMES[slot]}"
                        f" to be a multiple of {factor}, got {input_size}"
                    )
                output_sizes.append((slot, input_size and input_size // factor))
            else:
                output_sizes.append((slot, input_size and input_size * factor))
        return self.derive_result_type(output_sizes)


@define_layer
class DepthToSpaceLayer(BlockLayer):
    name = "barracuda.depth_to_space"
    DIVIDED_SLOTS: ClassVar[Slots] = (C,)


@define_layer
class SpaceToDepthLayer(BlockLayer):
    name = "barracuda.space_to_depth"
    DIVIDED_SLOTS: ClassVar[Slots] = (H, W)


class SpatialNormLayer(SpatialLayer, ActivatedLayer):
    """Normalizes over the spatial slots of each image, then applies a scale and a bias in C."""

    input = operand_def()
    scale = operand_def()
    bias = operand_def()
    result = result_def()

    traits = traits_def(FeatureMapOp())

    epsilon = declare_float_parameter()

    def get_spatial_rank(self) -> int:
        shape = get_ranked_shape(self.input)
        return 3 if shape[D] != 1 else 2 if shape[H] != 1 else 1

    def infer_result_types(self) -> list[ResultType]:
        require_same_dtype(*self.operands)
        channel_count = get_ranked_shape(self.input)[C]
        require_channel_vector("scale", self.scale, channel_count)
        require_channel_vector("bias", self.bias, channel_count)
        return self.derive_result_type()


@define_layer
class InstanceNormLayer(SpatialNormLayer):
    """Normalizes each channel separately."""

    name = "barracuda.instance_norm"


@define_layer
class GroupNormLayer(SpatialNormLayer):
    """Normalizes each group of adjacent channels together."""

    name = "barracuda.group_norm"

    groups = declare_int_parameter()

    def infer_result_types(self) -> list[ResultType]:
        channel_count = get_ranked_shape(self.input)[C]
        self.require_parameter(
            "groups",
            self.groups > 0 and (channel_count is None or channel_count % self.groups == 0),
            f"be positive and divide the channel count ({channel_count})",
        )
        return super().infer_result_types()


@define_layer
class LrnLayer(SpatialLayer):
    name = "barracuda.lrn"

    input = operand_def()
    result = result_def()

    size = declare_int_parameter()
    alpha = declare_float_parameter()
    beta = declare_float_parameter()
    bias = declare_float_parameter()

    def get_spatial_rank(self) -> int:
        return 2 if get_ranked_shape(self.input)[D] == 1 else 3

    def infer_result_types(self) -> list[ResultType]:
        return self.derive_result_type()
