"""Graph steps that append a reshape or a transpose."""

from math import prod

from support.random_graphs.builder import get_divisors, register_step


@register_step(2)
def append_transpose(builder, x):
    perm = builder.rng.permutation(len(x.shape)).tolist()
    return builder.add_node("Transpose", x.name, perm=perm), [x.shape[axis] for axis in perm]


@register_step(2, 10)
def append_axis_merge(builder, x):
    start_axis = builder.sample_int(0, len(x.shape) - 2)
    end_axis = builder.sample_int(start_axis + 2, len(x.shape))
    boundaries = [*range(start_axis + 1), *range(end_axis, len(x.shape) + 1)]
    dim_groups = [slice(start, stop) for start, stop in zip(boundaries, boundaries[1:])]  # noqa: RUF007
    return builder.add_node("Reshape", x.name, builder.add_shape(x, dim_groups)), [
        prod(x.shape[dim_group]) for dim_group in dim_groups
    ]


@register_step(1, 9)
def append_axis_split(builder, x):
    axis, _ = builder.sample_axis(x)
    factor = builder.choose_option(*get_divisors(x.shape[axis]))
    slice_step = builder.choose_option(1, -1)
    dim_groups = [slice(index, index + 1) for index in range(len(x.shape))]
    dim_groups[axis : axis + 1] = [factor, -1][::slice_step]
    shape = (
        *x.shape[:axis],
        *[factor, x.shape[axis] // factor][::slice_step],
        *x.shape[axis + 1 :],
    )
    return builder.add_node("Reshape", x.name, builder.add_shape(x, dim_groups)), shape


@register_step()
def append_reshape(builder, x):
    remaining_element_count, shape = prod(x.shape), []
    for _ in range(builder.sample_int(1, 3)):
        shape.append(builder.choose_option(*get_divisors(remaining_element_count)[:6]))
        remaining_element_count //= shape[-1]
    return builder.add_node("Reshape", x.name, builder.add_ints(*shape, -1)), (
        *shape,
        remaining_element_count,
    )


@register_step()
def append_rank_change(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    outer_dims, inner_dims = x.shape[:axis], x.shape[axis:]
    if x.shape[axis] == 1:
        return builder.add_node("Squeeze", x.name, builder.add_ints(axis_attr)), (
            *outer_dims,
            *inner_dims[1:],
        )
    if builder.choose_option(0, 1):
        return builder.add_node("Flatten", x.name, axis=axis_attr), (
            prod(outer_dims),
            prod(inner_dims),
        )
    return builder.add_node("Unsqueeze", x.name, builder.add_ints(axis)), (
        *outer_dims,
        1,
        *inner_dims,
    )
