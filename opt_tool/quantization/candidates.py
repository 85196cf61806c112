"""The precisions that the search may select for each layer."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import accumulate

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision, WeightGroup
from opt_tool.transforms.quantization.parameters import WeightFormat
from opt_tool.transforms.quantization.plan import is_precision_supported

type Assignment = dict[Layer, Precision]

_XNNPACK_INT8_KINDS = {
    *("conv", "conv_transpose", "dense", "add", "sub", "mul", "sigmoid", "tanh", "max_pool"),
    *("global_avg_pool", "reduce_mean", "concat", "reshape", "transpose", "slice", "pad"),
    *("depth_to_space", "space_to_depth"),
    *("resize", "gather"),  # XNNPACK delegates these in int8 if it does in float32
}
_SMALL_GROUP_FRACTION = 0.04
"""In the mode `int8`, this fraction of the weights is quantized only to reduce latency.

A small layer, depthwise or early in the model, usually has the most error per byte saved, and
`litert-tune` rewrites only float layers.
"""


@dataclass(frozen=True)
class Candidates:
    precisions: dict[Layer, list[Precision]]
    """The layers with several precisions, in program order. The first precision is float."""
    weight_groups: dict[Layer, WeightGroup]
    small_groups: Set[WeightGroup] = frozenset()
    """The groups whose size is excluded from the objective."""

    def get_weight_formats(self) -> dict[WeightGroup, list[WeightFormat]]:
        """Return the integer formats that each group may have."""
        formats_by_group: dict[WeightGroup, dict[WeightFormat, None]] = {}
        for layer, precisions in self.precisions.items():
            if weight_group := self.weight_groups.get(layer):
                weight_formats = (precision.weight_format for precision in precisions[1:])
                formats_by_group.setdefault(weight_group, {}).update(dict.fromkeys(weight_formats))
        return {
            weight_group: list(weight_formats)
            for weight_group, weight_formats in formats_by_group.items()
        }

    def get_layers(self, *precisions: Precision) -> list[Layer]:
        """Return the layers that may have one of `precisions`."""
        return [
            layer
            for layer, layer_precisions in self.precisions.items()
            if any(precision in layer_precisions for precision in precisions)
        ]

    def get_static_values(self) -> list[SSAValue]:
        """Return the activations that static layers would read or write."""
        static_values = (
            value
            for layer in self.get_layers(Precision.STATIC)
            for value in (*layers.get_activation_operands(layer), layer.result)
        )
        return list(dict.fromkeys(static_values))


def find_candidates(function: FuncOp, mode: str, *, has_samples: bool) -> Candidates:
    weight_groups_by_layer = layers.find_weight_groups(function)
    # Values inside control flow are not recorded, so they have no range.
    static_layers = [
        op
        for op in function.body.block.ops
        if isinstance(op, Layer)
        and is_precision_supported(op, Precision.STATIC, weight_groups_by_layer.get(op))
    ]
    if mode == "int8-full":
        return Candidates(
            {layer: [Precision.FLOAT, Precision.STATIC] for layer in static_layers},
            weight_groups_by_layer,
        )
    static_layers = list(filter(_has_xnnpack_int8_kernel, static_layers))
    static_candidates = _select_convolution_paths(static_layers) if has_samples else set()
    mode_precisions = [Precision.FLOAT, Precision.WEIGHT_ONLY, Precision.DYNAMIC]
    if mode == "int4":  # per-row int4 is accurate enough only with error compensation
        mode_precisions += (
            [Precision.INT4, Precision.INT4_PER_ROW] if has_samples else [Precision.INT4]
        )
    small_groups = set() if mode == "int4" else _find_small_groups(weight_groups_by_layer.values())
    precisions_by_layer = {}
    for op in function.walk():
        if isinstance(op, Layer):
            layer_precisions = [
                precision
                for precision in mode_precisions
                if is_precision_supported(op, precision, weight_groups_by_layer.get(op))
            ]
            layer_precisions += [Precision.STATIC] if op in static_candidates else []
            if weight_groups_by_layer.get(op) in small_groups:
                layer_precisions.remove(Precision.WEIGHT_ONLY)
            if len(layer_precisions) > 1:
                precisions_by_layer[op] = layer_precisions
    return Candidates(precisions_by_layer, weight_groups_by_layer, small_groups)


def _has_xnnpack_int8_kernel(layer: Layer) -> bool:
    """Return whether XNNPACK has an int8 kernel for `layer`.

    A built-in kernel is slower than float.
    """
    producer = layer.input.owner
    if isinstance(producer, Layer) and layers.get_clamping_user(producer) is layer:
        return True
    return layer.kind in _XNNPACK_INT8_KINDS and get_constant(layer.input) is None


def _find_small_groups(weight_groups: Iterable[WeightGroup]) -> set[WeightGroup]:
    """Return the `weight_groups` of at most 1/3 of the mean size.

    Their total size is at most `_SMALL_GROUP_FRACTION` of the size of all groups.
    """
    sorted_groups = sorted(
        dict.fromkeys(weight_groups), key=lambda weight_group: weight_group.matrix.size
    )
    cumulative_sizes = list(accumulate(weight_group.matrix.size for weight_group in sorted_groups))
    return {
        weight_group
        for weight_group, cumulative_size in zip(sorted_groups, cumulative_sizes)
        if cumulative_size <= cumulative_sizes[-1] * _SMALL_GROUP_FRACTION
        and weight_group.matrix.size * len(sorted_groups) <= cumulative_sizes[-1] / 3
    }


def _select_convolution_paths(static_layers: list[Layer]) -> set[Layer]:
    """Return the convolutions, and the paths from them to a convolution or a dense layer.

    For other layers, a dynamic range is as fast as a static range and more accurate.
    """
    downstream_layers: dict[Layer, None] = {}
    for layer in static_layers:
        if isinstance(layer, ConvolutionLayer) or any(
            value.owner in downstream_layers for value in layer.operands
        ):
            downstream_layers[layer] = None
    selected_layers: set[Layer] = set()
    for layer in reversed(downstream_layers):
        if isinstance(layer, ConvolutionLayer | DenseLayer) or any(
            use.operation in selected_layers for use in layer.result.uses
        ):
            selected_layers.add(layer)
    return selected_layers
