"""Generators of convolutions, pooling and resampling."""

from support.random_layers.common import add_activation, add_image, register_family


def _sample_window_attributes(builder, spatial_rank, max_kernel_size=3):
    kernel_shape = builder.sample_ints(1, max_kernel_size, spatial_rank)
    window_attributes = {
        "kernel_shape": kernel_shape,
        "strides": builder.sample_ints(1, 3, spatial_rank),
    }
    if builder.choose_option(0, 0, 0, 1):
        return window_attributes | {
            "auto_pad": builder.choose_option("SAME_UPPER", "SAME_LOWER"),
            "strides": [1] * spatial_rank,
        }
    pads = builder.choose_option(
        [builder.sample_int(0, kernel_size - 1) for kernel_size in kernel_shape * 2],
        [kernel_size // 2 for kernel_size in kernel_shape * 2],
    )
    return window_attributes | {
        "pads": pads,
        "dilations": builder.sample_ints(1, builder.choose_option(1, 2), spatial_rank),
    }


@register_family
def build_conv(builder):
    group_count, inputs_per_group, outputs_per_group = (
        builder.choose_option(1, 1, 2, 3),
        builder.choose_option(1, 1, 2, 5),
        builder.choose_option(1, 1, 2, 9),
    )
    max_kernel_size = builder.choose_option(3, 3, 7)
    x, spatial_rank = add_image(
        builder,
        group_count * inputs_per_group,
        min_size=2 * max_kernel_size,
        max_size=2 * max_kernel_size + 4,
    )
    window_attributes = _sample_window_attributes(builder, spatial_rank, max_kernel_size)
    weights = builder.choose_option(
        builder.add_weights, builder.add_weights, builder.add_input_or_weights
    )([group_count * outputs_per_group, inputs_per_group, *window_attributes["kernel_shape"]])
    bias = [builder.add_weights([group_count * outputs_per_group])] * builder.choose_option(0, 1)
    return add_activation(
        builder, builder.add_node("Conv", x, weights, *bias, group=group_count, **window_attributes)
    )


@register_family
def build_wide_conv(builder):
    """Build a convolution that is large enough for `litert-tune` to rewrite."""
    spatial_rank, input_channel_count, output_channel_count = (
        builder.choose_option(1, 2, 2),
        builder.choose_option(48, 64),
        builder.choose_option(7, 32, 40),
    )
    x = builder.add_input(
        [
            builder.sample_int(1, 2),
            input_channel_count,
            *builder.sample_ints(*{1: (700, 720), 2: (24, 30)}[spatial_rank], spatial_rank),
        ]
    )
    kernel_shape = builder.sample_ints(2, 5, spatial_rank)
    window_attributes = {
        "pads": [builder.sample_int(0, kernel_size) for kernel_size in kernel_shape * 2],
        "strides": [1, builder.choose_option(1, 2)][:spatial_rank],
    }
    weights_and_bias = (
        builder.add_weights(
            [output_channel_count, input_channel_count, *kernel_shape], low=-0.1, high=0.1
        ),
        builder.add_weights([output_channel_count]),
    )
    return add_activation(
        builder,
        builder.add_node(
            "Conv", x, *weights_and_bias[: builder.sample_int(1, 2)], **window_attributes
        ),
    )


@register_family
def build_pointwise_conv_after_upsampling(builder):
    batch_size, channel_counts = (
        builder.sample_int(1, 2),
        builder.sample_ints(20, 30, builder.sample_int(1, 3)),
    )

    def add_branch(channel_count):
        scale_factor = builder.choose_option(1, 2, 4)
        y = builder.add_input([batch_size, 5, 8 // scale_factor, 4 // scale_factor])
        y = builder.choose_option(lambda y: y, lambda y: builder.add_node("Relu", y))(
            builder.add_node(
                "Conv",
                y,
                builder.add_weights([channel_count, 5, 1, 1]),
                builder.add_weights([channel_count]),
            )
        )
        scales = builder.add_constant([1, 1, scale_factor, scale_factor], "f4")
        return builder.add_node(
            "Resize", y, "", scales, mode=builder.choose_option("nearest", "linear")
        )

    x = builder.add_node("Concat", *map(add_branch, channel_counts), axis=1)
    return add_activation(
        builder,
        builder.add_node(
            "Conv", x, builder.add_weights([9, sum(channel_counts), 1, 1]), builder.add_weights([9])
        ),
    )


@register_family
def build_large_depthwise_conv(builder):
    x, spatial_rank = add_image(builder, 4, builder.choose_option(1, 2, 2), 1, 12)
    kernel_shape = (
        builder.sample_ints(5, 9, 2) if spatial_rank == 2 else [builder.sample_int(26, 60)]
    )
    window_attributes = {
        "pads": [kernel_size // 2 for kernel_size in kernel_shape * 2],
        "strides": builder.sample_ints(1, 2, spatial_rank),
    }
    weights_and_bias = builder.add_weights([4, 1, *kernel_shape]), builder.add_weights([4])
    return add_activation(
        builder, builder.add_node("Conv", x, *weights_and_bias, group=4, **window_attributes)
    )


@register_family
def build_conv_transpose(builder):
    group_count, inputs_per_group, outputs_per_group = (
        builder.choose_option(1, 1, 2),
        builder.sample_int(1, 3),
        builder.sample_int(1, 3),
    )
    x, spatial_rank = add_image(builder, group_count * inputs_per_group, min_size=5, max_size=7)
    window_attributes = _sample_window_attributes(builder, spatial_rank, 4)
    if "pads" in window_attributes:
        window_attributes["output_padding"] = [
            builder.sample_int(0, stride - 1) for stride in window_attributes["strides"]
        ]
    weights = builder.add_weights(
        [group_count * inputs_per_group, outputs_per_group, *window_attributes["kernel_shape"]]
    )
    bias = [builder.add_weights([group_count * outputs_per_group])] * builder.choose_option(0, 1)
    return add_activation(
        builder,
        builder.add_node(
            "ConvTranspose", x, weights, *bias, group=group_count, **window_attributes
        ),
    )


@register_family
def build_pool(builder):
    x, spatial_rank = add_image(builder, 3, min_size=5)
    op_type, window_attributes = (
        builder.choose_option("MaxPool", "AveragePool", "LpPool"),
        _sample_window_attributes(builder, spatial_rank),
    )
    if op_type == "AveragePool":
        window_attributes["count_include_pad"] = builder.choose_option(0, 1)
    conv_output = builder.add_node(
        "Conv", x, builder.add_weights([4, 3, *[1] * spatial_rank]), builder.add_weights([4])
    )
    x = builder.choose_option(x, builder.add_node("Relu", x), conv_output)
    if builder.choose_option(0, 0, 0, 0, 1):
        return builder.add_node(builder.choose_option("GlobalMaxPool", "GlobalAveragePool"), x)
    return builder.add_node(
        op_type,
        x,
        ceil_mode=builder.choose_option(0, 1) if "pads" in window_attributes else 0,
        **window_attributes,
    )


@register_family
def build_resize(builder):
    x, spatial_rank = add_image(builder, 2, min_size=1, max_size=6)
    coordinate_modes = (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "half_pixel_symmetric",
    )
    scales = builder.add_constant(
        [1, 1, *(builder.choose_option(1, 2, 2, 3, 1.5, 1.7) for _ in range(spatial_rank))], "f4"
    )
    output_sizes = builder.add_constant(
        [*builder.feeds[x].shape[:2], *builder.sample_ints(1, 12, spatial_rank)]
    )
    return builder.add_node(
        "Resize",
        x,
        *builder.choose_option(("", scales), ("", "", output_sizes)),
        mode=builder.choose_option("nearest", "linear", *["cubic"] * (spatial_rank == 2))
        if spatial_rank > 1
        else "nearest",
        coordinate_transformation_mode=builder.choose_option(*coordinate_modes),
        nearest_mode=builder.choose_option("floor", "round_prefer_floor", "ceil"),
    )


@register_family
def build_resampled_conv(builder):
    """Build a convolution that can be fused with an adjacent resampling op."""
    x = builder.add_input(
        [builder.sample_int(1, 2), 8, 2 * builder.sample_int(3, 5), 2 * builder.sample_int(3, 5)]
    )
    kernel_shape = builder.sample_ints(1, 4, 2)

    def add_conv(y, input_channel_count, output_channel_count=8):
        pads = builder.choose_option(
            [builder.sample_int(0, kernel_size - 1) for kernel_size in kernel_shape * 2],
            [kernel_size // 2 for kernel_size in kernel_shape * 2],
        )
        window_attributes = {"pads": pads, "strides": builder.choose_option([1, 1], [1, 1], [2, 1])}
        y = builder.add_node(
            "Conv",
            y,
            builder.add_weights([output_channel_count, input_channel_count, *kernel_shape]),
            builder.add_weights([output_channel_count]),
            **window_attributes,
        )
        return add_activation(builder, y)

    def add_phase_slice(phase_index):
        slice_operands = [phase_index % 2, phase_index // 2], [99, 99], [2, 3], [2, 2]
        return builder.add_node("Slice", x, *map(builder.add_constant, slice_operands))

    def add_upsampling():
        y = builder.add_node(
            "Resize",
            x,
            "",
            builder.add_constant([1, 1, *builder.choose_option((2, 2), (2, 2), (3, 2))], "f4"),
        )
        pads = builder.add_constant([0, 0, *builder.choose_option((1, 1), (2, 1))] * 2)
        return builder.choose_option(
            y, builder.add_node("Pad", y, pads, mode=builder.choose_option("reflect", "edge"))
        )

    kernel_shape = (
        [min(kernel_size, 2) for kernel_size in kernel_shape]
        if builder.choose_option(0, 1)
        else [3, 3]
    )
    return builder.choose_option(
        lambda: add_conv(
            builder.add_node("Concat", *map(add_phase_slice, builder.rng.permutation(4)), axis=1),
            32,
        ),
        lambda: add_conv(builder.add_node("SpaceToDepth", x, blocksize=2), 32),
        lambda: add_conv(add_upsampling(), 8),
        lambda: add_conv(add_upsampling(), 8),
        lambda: builder.add_node(
            "DepthToSpace", add_conv(x, 8), blocksize=2, mode=builder.choose_option("DCR", "CRD")
        ),
        lambda: builder.add_node(
            "DepthToSpace", x, blocksize=2, mode=builder.choose_option("DCR", "CRD")
        ),
    )()


@register_family
def build_grid_sample(builder):
    x, _ = add_image(builder, 3, 2, 2, 6)
    grid = builder.add_input([len(builder.feeds[x]), 3, 4, 2], low=-1.4, high=1.4)
    mode_attributes = {
        "mode": builder.choose_option("linear", "nearest"),
        "padding_mode": builder.choose_option("zeros", "border"),
    }
    return builder.add_node(
        "GridSample", x, grid, align_corners=builder.choose_option(0, 1), **mode_attributes
    )
