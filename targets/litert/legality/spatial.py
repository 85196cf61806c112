"""Legality of layers on feature maps."""

from opt_tool.dialects.barracuda.slots import N
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    ConvLayer,
    PoolLayer,
    ResizeLayer,
    SpatialLayer,
)
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_dtype_check, make_parameter_check
from opt_tool.targets.litert.legality.rows import (
    HAS_FUSABLE_ACTIVATION,
    IS_FLOAT,
    NUMERIC_TYPES,
    has_unfusable_activation,
    make_decomposed_row,
    make_native_row,
)
from opt_tool.targets.litert.legalization.gpu import is_gpu_constant
from opt_tool.targets.litert.window_support import is_legal_average_padding
from opt_tool.transforms.decomposition import is_always_applicable

_POOL_REQUIREMENTS = "static spatial dimensions with both auto_pad and dilations"


def _is_3d(layer: SpatialLayer) -> bool:
    return layer.get_spatial_rank() == 3


def _is_unsupported_resize(layer: ResizeLayer) -> bool:
    return bool(IS_FLOAT(layer) or checks.check_resize_mode(layer))


def _has_unsupported_window(layer: PoolLayer) -> bool:
    if layer.is_dilated or layer.auto_pad == "SAME_LOWER":
        return True
    if layer.auto_pad != "NOTSET" and _is_3d(layer):
        return True
    return isinstance(layer, AvgPoolLayer) and not is_legal_average_padding(layer)


def _has_unsupported_depth_multiplier(layer: ConvLayer) -> bool:
    """Return whether the GPU accelerator computes a depth multiplier in `layer` incorrectly."""
    is_pointwise = set(get_ranked_shape(layer.weights)[N + 1 :]) == {1}
    return is_pointwise or not is_gpu_constant(layer.weights)


def create_spatial_legality_rows() -> dict[str, OpLegality]:
    window_checks = (IS_FLOAT, checks.check_feature_map, checks.check_window_options)
    pool_checks = (
        *window_checks,
        checks.check_no_dilation,
        checks.check_pool_padding,
        checks.check_window_padding,
    )
    window_decompositions = dict.fromkeys(
        ("ceil_mode", "pool_pads", "dynamic_pool_pads", "pool_taps"), _has_unsupported_window
    )
    block_row = make_native_row(
        make_dtype_check(*NUMERIC_TYPES, "int8", "uint8"),
        make_parameter_check("mode", "DCR"),
        depth_space=lambda layer: layer.mode != "DCR",
    )
    return {
        "conv": make_native_row(
            *window_checks,
            HAS_FUSABLE_ACTIVATION,
            checks.check_window_padding,
            checks.check_grouped_channels,
            requirements="constant weights in 3D",
            depthwise_multiplier=_has_unsupported_depth_multiplier,
            activation=has_unfusable_activation,
            auto_pad=is_always_applicable,
            dynamic_auto_pad=lambda layer: layer.auto_pad == "SAME_LOWER" or _is_3d(layer),
            conv_3d=is_always_applicable,
            conv_pads=lambda layer: min(layer.window.pads) < 0,
        ),
        "conv_transpose": make_native_row(
            *window_checks,
            HAS_FUSABLE_ACTIVATION,
            checks.check_conv_transpose,
            requirements="constant weights with groups or dilations",
            activation=is_always_applicable,  # the GPU accelerator rejects a fused activation
            conv_transpose=lambda layer: layer.get_spatial_rank() > 2 or layer.is_dilated,
            conv_groups=is_always_applicable,
        ),
        "max_pool": make_native_row(
            *pool_checks,
            requirements=_POOL_REQUIREMENTS,
            auto_pad=is_always_applicable,
            pool_3d=is_always_applicable,
            **window_decompositions,
        ),
        "avg_pool": make_native_row(
            *pool_checks,
            requirements=_POOL_REQUIREMENTS,
            auto_pad=is_always_applicable,
            pool_3d=is_always_applicable,
            count_include_pad=_has_unsupported_window,
            **window_decompositions,
        ),
        "lp_pool": make_decomposed_row(
            auto_pad=is_always_applicable,
            dynamic_auto_pad=is_always_applicable,
            lp_pool=is_always_applicable,
        ),
        "resize": make_native_row(
            IS_FLOAT,
            checks.check_feature_map,
            checks.check_resize_mode,
            requirements="with antialias, static sizes or constant scales",
            resize=_is_unsupported_resize,
            pytorch_half_pixel=_is_unsupported_resize,
            dynamic_resize=_is_unsupported_resize,
        ),
        "depth_to_space": block_row,
        "space_to_depth": block_row,
    }
