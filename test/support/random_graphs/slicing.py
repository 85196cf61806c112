"""Graph steps that append slicing, concatenation or indexing."""

from support.random_graphs.builder import Tensor, register_step, replace_dim


@register_step(1, 10)
def append_slice(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    axis_size = x.shape[axis]
    if axis_size > 1 and builder.choose_option(0, 1):
        split_index = builder.choose_option(axis_size // 2, builder.sample_int(1, axis_size - 1))
        split_sizes = [split_index, axis_size - split_index]
        output_names = builder.add_node(
            "Split", x.name, builder.add_ints(*split_sizes), axis=axis_attr, result_count=2
        )
        outputs = [
            Tensor(name, replace_dim(x.shape, axis, length))
            for name, length in zip(output_names, split_sizes)
        ]
        builder.tensors += outputs
        return builder.choose_option(*outputs)
    start = builder.choose_option(0, axis_size // 2, builder.sample_int(0, axis_size - 1))
    start, end, stride = builder.choose_option(
        (start, axis_size, 1), (start, 2**63 - 1, 2), (-1, -axis_size - 1, -1)
    )
    result = builder.add_node(
        "Slice", x.name, *map(builder.add_ints, (start, end, axis_attr, stride))
    )
    return result, replace_dim(x.shape, axis, len(range(axis_size)[start:end:stride]))


@register_step(1, 10)
def append_concat(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    other_dims = replace_dim(x.shape, axis, 0)
    compatible_tensors = [
        tensor
        for tensor in builder.tensors
        if len(tensor.shape) > axis and replace_dim(tensor.shape, axis, 0) == other_dims
    ]
    new_operand_shape = replace_dim(x.shape, axis, builder.choose_option(1, 4))
    inputs = [
        x,
        builder.choose_option(
            x,
            *compatible_tensors,
            *compatible_tensors,
            Tensor(builder.add_input_or_weights(new_operand_shape), new_operand_shape),
        ),
    ][:: builder.choose_option(1, -1)]
    result = builder.add_node("Concat", *(tensor.name for tensor in inputs), axis=axis_attr)
    return result, replace_dim(x.shape, axis, sum(tensor.shape[axis] for tensor in inputs))


@register_step()
def append_pad(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    pads = builder.sample_ints(0, min(x.shape[axis] - 1, 2), 2)
    mode, fill_value = (
        builder.choose_option("constant", "reflect", "edge"),
        builder.choose_option("", builder.add_constant(0.5, "f4")),
    )
    result = builder.add_node(
        "Pad", x.name, builder.add_ints(*pads), fill_value, builder.add_ints(axis_attr), mode=mode
    )
    return result, replace_dim(x.shape, axis, x.shape[axis] + sum(pads))


@register_step()
def append_repeat(builder, x):
    axis, _ = builder.sample_axis(x)
    repeats = builder.add_ints(*replace_dim((1,) * len(x.shape), axis, 2))
    op_type = "Expand" if x.shape[axis] == 1 else "Tile"
    return builder.add_node(op_type, x.name, repeats), replace_dim(x.shape, axis, x.shape[axis] * 2)


@register_step()
def append_gather(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    index_shape = builder.choose_option([], [1], [3], [2, 2])
    indices = builder.add_input_or_weights(index_shape, "i8", -x.shape[axis], x.shape[axis] - 1)
    result = builder.add_node("Gather", x.name, indices, axis=axis_attr)
    return result, (*x.shape[:axis], *index_shape, *x.shape[axis + 1 :])


@register_step()
def append_scatter(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    index_shape = replace_dim(x.shape, axis, 1)
    indices = builder.add_input_or_weights(index_shape, "i8", 0, x.shape[axis] - 1)
    return builder.add_node(
        "ScatterElements",
        x.name,
        indices,
        builder.add_input_or_weights(index_shape),
        axis=axis_attr,
    ), x.shape


@register_step(2)
def append_trilu(builder, x):
    return builder.add_node("Trilu", x.name, upper=builder.choose_option(0, 1)), x.shape
