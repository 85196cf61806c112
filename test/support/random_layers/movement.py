"""Generators of data movement, indexing and box selection."""

from support.random_layers.common import register_family


@register_family
def build_data_movement(builder):
    shape, dtype = builder.sample_shape(), builder.choose_option("f4", "f4", "i4", "i8", "u1")
    rank, x = len(shape), builder.add_input(shape, dtype, 0, 99)
    axis = builder.sample_int(0, rank - 1)
    pad_mode = builder.choose_option("constant", "reflect", "edge", "wrap")
    pads = [builder.sample_int(0, size - 1) for size in shape * 2]
    all_axes_bounds = (
        builder.sample_ints(-3, 1, rank),
        builder.sample_ints(-6, 9, rank),
        range(rank),
    )
    single_axis_bounds = (
        builder.add_constant([builder.choose_option(0, 1, -1)]),
        builder.add_constant([builder.choose_option(99, -99)]),
        builder.add_constant([axis]),
    )
    indices = builder.add_input_or_weights(
        builder.sample_shape(0, 2)[:2], "i8", -shape[axis], shape[axis] - 1
    )
    return builder.choose_option(
        lambda: builder.add_node("Transpose", x, perm=builder.rng.permutation(rank).tolist()),
        lambda: builder.add_node(
            "Pad",
            x,
            builder.add_constant(pads),
            builder.add_constant(builder.choose_option(0, 7), dtype),
            mode=pad_mode,
        ),
        lambda: builder.add_node("Slice", x, *map(builder.add_constant, all_axes_bounds)),
        lambda: builder.add_node(
            "Slice",
            x,
            *single_axis_bounds,
            builder.add_constant([builder.choose_option(1, 2, -1, -2)]),
        ),
        lambda: builder.add_node(
            "Concat", x, builder.add_input_or_weights(shape, dtype), x, axis=axis
        ),
        lambda: builder.add_node("Tile", x, builder.add_constant(builder.sample_ints(1, 2, rank))),
        lambda: builder.add_node(
            "Expand", x, builder.add_constant([3 if size == 1 else 1 for size in shape])
        ),
        lambda: builder.add_node("Gather", x, indices, axis=axis),
        lambda: builder.add_node("Flatten", x, axis=axis),
    )()


@register_family
def build_indexing(builder):
    shape = builder.sample_ints(2, 4, builder.sample_int(2, 4))
    x, axis, rank = builder.add_input(shape), builder.sample_int(0, len(shape) - 1), len(shape)
    index_shape = [builder.sample_int(1, size) for size in shape]
    batch_dim_count = builder.choose_option(0, 0, 1)
    index_tuple_shape = [*shape[:batch_dim_count], 3, builder.sample_int(1, rank - batch_dim_count)]
    depth_and_values = builder.add_constant(3), builder.add_constant([-1, 5], "f4")
    return builder.choose_option(
        lambda: builder.add_node(
            "GatherElements", x, builder.add_input_or_weights(index_shape, "i8", -2, 1), axis=axis
        ),
        lambda: builder.add_node(
            "GatherND",
            x,
            builder.add_input_or_weights(index_tuple_shape, "i8", -2, 1),
            batch_dims=batch_dim_count,
        ),
        lambda: builder.add_node(
            "OneHot", builder.add_input(shape, "i8", -4, 4), *depth_and_values, axis=axis
        ),
        lambda: builder.add_node(
            "Trilu",
            x,
            builder.add_constant(builder.sample_int(-2, 2)),
            upper=builder.choose_option(0, 1),
        ),
        lambda: builder.add_node("NonZero", builder.add_node("Relu", x)),
        lambda: builder.add_node(
            "Range",
            builder.add_constant(1),
            builder.add_input([], "i8", -3, 9),
            builder.add_constant(builder.choose_option(2, -1)),
        ),
    )()


@register_family
def build_scatter(builder):
    shape = builder.sample_ints(2, 4, builder.sample_int(1, 4))
    x, axis, index_depth = (
        builder.add_input(shape),
        builder.sample_int(0, len(shape) - 1),
        builder.sample_int(1, len(shape)),
    )
    index_shape = [builder.sample_int(1, size) for size in shape]
    if builder.choose_option(0, 1):
        return builder.add_node(
            "ScatterElements",
            x,
            builder.add_input_or_weights(index_shape, "i8", -2, 1),
            builder.add_input(index_shape),
            axis=axis,
        )
    return builder.add_node(
        "ScatterND",
        x,
        builder.add_input_or_weights([3, index_depth], "i8", -2, 1),
        builder.add_input([3, *shape[index_depth:]]),
    )


@register_family
def build_non_max_suppression(builder):
    (batch_size, class_count), box_count = builder.sample_ints(1, 2, 2), builder.sample_int(1, 12)
    boxes = builder.add_feed(
        builder.sample_array([batch_size, box_count, 4], "i4", 1, 5).astype("f4")
    )
    scores = builder.add_feed(
        builder.sample_array([batch_size, class_count, box_count], "i4", -2, 4).astype("f4")
    )
    optional_inputs = [
        builder.add_constant([builder.sample_int(1, 14)]),
        builder.add_constant([builder.choose_option(0, 0.25, 0.5)], "f4"),
    ]
    optional_inputs += [
        builder.add_constant([builder.choose_option(0, 1, 9)], "f4")
    ] * builder.choose_option(0, 1)
    return builder.add_node(
        "NonMaxSuppression",
        boxes,
        scores,
        *optional_inputs,
        center_point_box=builder.choose_option(0, 1),
    )
