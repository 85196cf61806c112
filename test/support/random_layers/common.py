"""The registry of layer families, and the helpers that several families share."""

LAYER_FAMILIES = {}


def register_family(build_function):
    LAYER_FAMILIES[build_function.__name__.removeprefix("build_")] = build_function
    return build_function


def add_image(builder, channel_count, spatial_rank=None, min_size=4, max_size=9):
    spatial_rank = spatial_rank or builder.choose_option(1, 2, 2, 2, 3)
    return builder.add_input(
        [
            builder.sample_int(1, 2),
            channel_count,
            *builder.sample_ints(min_size, max_size, spatial_rank),
        ]
    ), spatial_rank


def add_activation(builder, x):
    op_type = builder.choose_option(None, None, "Relu", "Sigmoid", "Clip")
    bounds = [builder.add_constant(bound, "f4") for bound in (0, 6)] if op_type == "Clip" else []
    return builder.add_node(op_type, x, *bounds) if op_type else x
