"""Graph steps that append an operator on feature maps."""

from math import prod

import numpy as np

from support.random_graphs.builder import get_divisors, register_step


@register_step(3, 5)
def append_conv(builder, x):
    batch_size, channel_count, *spatial_sizes = x.shape
    group_count = builder.choose_option(
        1, 1, 1, channel_count, builder.choose_option(*get_divisors(channel_count))
    )
    output_channel_count = group_count * (
        builder.choose_option(2, 4, 6, 8, 32)
        if group_count == 1
        else builder.choose_option(1, 1, 2)
    )
    kernel_shape, stride = (
        [builder.choose_option(1, 3) for _ in spatial_sizes],
        builder.choose_option(1, 1, 1, 2),
    )
    weights = builder.add_scaled_weights(
        [output_channel_count, channel_count // group_count, *kernel_shape],
        channel_count // group_count * prod(kernel_shape),
    )
    operands = [
        x.name,
        weights,
        *[builder.add_weights([output_channel_count])] * builder.choose_option(0, 1),
    ]
    pads, strides = [size // 2 for size in kernel_shape] * 2, [stride] * len(spatial_sizes)
    result = builder.add_node("Conv", *operands, group=group_count, pads=pads, strides=strides)
    return result, (
        batch_size,
        output_channel_count,
        *((size - 1) // stride + 1 for size in spatial_sizes),
    )


@register_step(3, 5)
def append_conv_transpose(builder, x):
    batch_size, channel_count, *spatial_sizes = x.shape
    group_count = builder.choose_option(
        1, channel_count, builder.choose_option(*get_divisors(channel_count))
    )
    outputs_per_group = builder.choose_option(1, 2, 4)
    kernel_shape = [builder.choose_option(1, 2) for _ in spatial_sizes]
    weights = builder.add_scaled_weights(
        [channel_count, outputs_per_group, *kernel_shape], channel_count // group_count
    )
    result = builder.add_node(
        "ConvTranspose", x.name, weights, group=group_count, strides=kernel_shape
    )
    return result, (
        batch_size,
        group_count * outputs_per_group,
        *np.multiply(spatial_sizes, kernel_shape).tolist(),
    )


@register_step(3, 5)
def append_pool(builder, x):
    if builder.choose_option(0, 0, 1):
        op_type = builder.choose_option("GlobalAveragePool", "GlobalMaxPool")
        return builder.add_node(op_type, x.name), (*x.shape[:2], *[1] * len(x.shape[2:]))
    kernel_shape = [builder.sample_int(1, min(size, 2)) for size in x.shape[2:]]
    result = builder.add_node(
        builder.choose_option("MaxPool", "AveragePool"),
        x.name,
        kernel_shape=kernel_shape,
        strides=kernel_shape,
    )
    return result, (
        *x.shape[:2],
        *(size // kernel_size for size, kernel_size in zip(x.shape[2:], kernel_shape)),
    )


@register_step(3, 5)
def append_channel_norm(builder, x):
    def add_channel_vectors(vector_count):
        return [builder.add_weights([x.shape[1]], "f4", 0.5, 1.5) for _ in range(vector_count)]

    group_count = builder.choose_option(*get_divisors(x.shape[1]))
    return builder.choose_option(
        lambda: builder.add_node("BatchNormalization", x.name, *add_channel_vectors(4)),
        lambda: builder.add_node(
            "InstanceNormalization", x.name, *add_channel_vectors(2), epsilon=0.1
        ),
        lambda: builder.add_node(
            "GroupNormalization",
            x.name,
            *add_channel_vectors(2),
            epsilon=0.1,
            num_groups=group_count,
        ),
    )(), x.shape


@register_step(4, 4)
def append_block_op(builder, x):
    batch_size, channel_count, height, width = x.shape
    if channel_count % 4 == 0 and builder.choose_option(0, 1):
        result = builder.add_node(
            "DepthToSpace", x.name, blocksize=2, mode=builder.choose_option("DCR", "CRD")
        )
        return result, (batch_size, channel_count // 4, height * 2, width * 2)
    if height % 2 == width % 2 == 0:
        return builder.add_node("SpaceToDepth", x.name, blocksize=2), (
            batch_size,
            channel_count * 4,
            height // 2,
            width // 2,
        )
    return builder.add_node("LRN", x.name, size=3, alpha=0.5), x.shape


@register_step(4, 4)
def append_resize(builder, x):
    scales = builder.choose_option([1, 1, 2, 2], [1, 1, 1, 3], [1, 2, 2, 1])
    mode = builder.choose_option("nearest", "linear")
    result = builder.add_node("Resize", x.name, "", builder.add_constant(scales, "f4"), mode=mode)
    return result, np.multiply(x.shape, scales).tolist()


@register_step(4, 4)
def append_grid_sample(builder, x):
    grid = builder.add_input_or_weights([x.shape[0], 3, 2, 2], "f4", -1, 1)
    return builder.add_node("GridSample", x.name, grid), (*x.shape[:2], 3, 2)
