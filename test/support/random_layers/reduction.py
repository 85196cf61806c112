"""Generators of normalizations, reductions and layers that operate along one axis."""

import numpy as np

from support.random_layers.common import add_activation, add_image, register_family


@register_family
def build_norm(builder):
    x, spatial_rank = add_image(builder, 6)
    shape, axis = builder.feeds[x].shape, builder.sample_int(1, spatial_rank + 1)
    scale_and_bias = builder.add_weights([6]), builder.add_weights([6])
    norm_output = builder.choose_option(
        lambda: builder.add_node("InstanceNormalization", x, *scale_and_bias, epsilon=0.1),
        lambda: builder.add_node(
            "GroupNormalization", x, *scale_and_bias, num_groups=builder.choose_option(1, 2, 3, 6)
        ),
        lambda: builder.add_node(
            "LayerNormalization", x, *(builder.add_weights(shape[axis:]) for _ in "ab"), axis=axis
        ),
        lambda: builder.add_node(
            "BatchNormalization",
            x,
            *scale_and_bias,
            scale_and_bias[0],
            builder.add_weights([6], low=0.5),
        ),
        lambda: builder.add_node("LpNormalization", x, axis=axis, p=builder.choose_option(1, 2)),
        lambda: builder.add_node(
            "LRN", add_image(builder, 6, 2)[0], size=builder.choose_option(3, 5), alpha=0.3
        ),
    )()
    return add_activation(builder, norm_output)


@register_family
def build_reduction(builder):
    shape = builder.sample_shape()
    reduction_name = builder.choose_option(
        *["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
    )
    dtype = (
        builder.choose_option("f4", "i4", "i8") if reduction_name in ("Sum", "Max", "Min") else "f4"
    )
    x = builder.add_input(
        shape, dtype, *((0.5, 1.5) if reduction_name in ("LogSum", "Prod") else (-3, 3))
    )
    axes = builder.rng.permutation(len(shape))[: builder.sample_int(1, len(shape))]
    return builder.add_node(
        f"Reduce{reduction_name}",
        x,
        builder.add_constant(axes),
        keepdims=builder.choose_option(0, 1),
    )


@register_family
def build_masked_softmax(builder):
    shape = builder.sample_ints(2, 5, 4)
    x, mask = (
        builder.add_input(shape),
        builder.sample_array([*builder.sample_broadcastable_shape(shape[:3]), shape[3]], "?", 0, 1),
    )
    mask[..., 0] = unmasked_value = builder.choose_option(True, False)
    where_operands = [x, builder.add_constant(builder.choose_option(-np.inf, -1e9, -1), "f4")][
        :: 1 if unmasked_value else -1
    ]
    y = builder.add_node(
        "Softmax",
        builder.add_node(
            "Where",
            builder.choose_option(builder.add_feed, builder.add_constant)(mask),
            *where_operands,
        ),
    )
    return builder.choose_option(
        y, builder.add_node("Where", builder.add_node("IsNaN", y), builder.add_constant(0, "f4"), y)
    )


@register_family
def build_short_row_softmax(builder):
    x = builder.add_input(shape := [builder.sample_int(1, 2), 40, 30, builder.sample_int(2, 5)])
    y = builder.add_node(
        builder.choose_option("Sub", "Mul"),
        x,
        builder.add_weights(builder.choose_option(shape[3:], [30, 1])),
    )
    return builder.add_node("Softmax", y)


@register_family
def build_axis_op(builder):
    shape = builder.sample_shape()
    x, axis = builder.add_input(shape), builder.sample_int(-len(shape), len(shape) - 1)
    tied_values, boolean_attributes = builder.add_node("Round", x), builder.sample_ints(0, 1, 2)
    k = builder.add_constant([builder.sample_int(1, shape[axis])])
    return builder.choose_option(
        lambda: builder.add_node(
            builder.choose_option("Softmax", "LogSoftmax", "Hardmax"), x, axis=axis
        ),
        lambda: builder.add_node(
            "CumSum",
            x,
            builder.add_constant(axis),
            exclusive=boolean_attributes[0],
            reverse=boolean_attributes[1],
        ),
        lambda: builder.add_node(
            builder.choose_option("ArgMax", "ArgMin"),
            tied_values,
            axis=axis,
            select_last_index=boolean_attributes[0],
        ),
        lambda: builder.add_node(
            "TopK", tied_values, k, axis=axis, largest=boolean_attributes[0], result_count=2
        ),
    )()
