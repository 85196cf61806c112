"""Graph steps that append elementwise operators, matrix products, reductions or RNNs."""

from math import prod

from support.random_graphs.builder import MAX_ELEMENT_COUNT, register_step, replace_dim


@register_step(1, 10)
def append_elementwise_op(builder, x):
    compatible_tensors = [
        tensor
        for tensor in builder.tensors
        if tensor.shape == x.shape[len(x.shape) - len(tensor.shape) :]
    ] or [x]
    second_operand = builder.choose_option(
        builder.choose_option(*compatible_tensors).name,
        builder.add_input_or_weights(builder.sample_broadcastable_shape(x.shape)),
    )
    mask = builder.add_input_or_weights(builder.sample_broadcastable_shape(x.shape), "?", 0, 1)
    return builder.choose_option(
        lambda: builder.add_node(
            builder.choose_option("Relu", "Tanh", "Sigmoid", "HardSwish"), x.name
        ),
        lambda: builder.add_node(
            builder.choose_option("Add", "Sub", "Max", "Mean"),
            *[x.name, second_operand][:: builder.choose_option(1, -1)],
        ),
        lambda: builder.add_node("Mul", x.name, builder.add_node("Tanh", second_operand)),
        lambda: builder.add_node(
            "PRelu", x.name, builder.add_weights(builder.sample_broadcastable_shape(x.shape))
        ),
        lambda: builder.add_node("Where", mask, x.name, second_operand),
    )(), x.shape


@register_step()
def append_matmul(builder, x):
    inner_size, column_count = x.shape[-1], builder.choose_option(1, 4, 16, 32)
    if len(x.shape) > 1 and builder.choose_option(0, 0, 1):
        weights = builder.add_scaled_weights([column_count, x.shape[-2]], x.shape[-2])
        return builder.add_node("MatMul", weights, x.name), replace_dim(x.shape, -2, column_count)
    if len(x.shape) == 2 and builder.choose_option(0, 1):
        bias = builder.add_weights(builder.sample_broadcastable_shape([x.shape[0], column_count]))
        weights = builder.add_scaled_weights([column_count, inner_size], inner_size)
        result = builder.add_node(
            "Gemm", x.name, weights, bias, transB=1, beta=builder.choose_option(1.0, 0.5)
        )
        return result, (x.shape[0], column_count)
    batch_shape = builder.choose_option([], [], builder.sample_broadcastable_shape(x.shape[:-2]))
    weights = builder.add_scaled_weights([*batch_shape, inner_size, column_count], inner_size)
    return builder.add_node("MatMul", x.name, weights), replace_dim(x.shape, -1, column_count)


@register_step(2)
def append_gram_matrix(builder, x):
    *batch_axes, row_axis, column_axis = range(len(x.shape))
    bounded_input = builder.add_node("Tanh", x.name)
    operands = [
        bounded_input,
        builder.add_node("Transpose", bounded_input, perm=[*batch_axes, column_axis, row_axis]),
    ]
    slice_step = builder.choose_option(1, -1)
    if (
        prod(x.shape[:-2]) * (gram_size := x.shape[[row_axis, column_axis][::slice_step][0]]) ** 2
        > MAX_ELEMENT_COUNT
    ):
        return bounded_input, x.shape
    scaled_product = builder.add_node(
        "Div",
        builder.add_node("MatMul", *operands[::slice_step]),
        builder.add_constant(max(x.shape[-2:]), "f4"),
    )
    return scaled_product, (*x.shape[:-2], gram_size, gram_size)


@register_step()
def append_reduction(builder, x):
    axis_attr_by_axis, keepdims = (
        dict([builder.sample_axis(x), builder.sample_axis(x)]),
        builder.choose_option(0, 1, 1),
    )
    op_type = builder.choose_option("ReduceMean", "ReduceMax", "ReduceMin")
    shape = [
        1 if axis in axis_attr_by_axis else size
        for axis, size in enumerate(x.shape)
        if keepdims or axis not in axis_attr_by_axis
    ]
    return builder.add_node(
        op_type, x.name, builder.add_ints(*axis_attr_by_axis.values()), keepdims=keepdims
    ), shape


@register_step()
def append_axis_op(builder, x):
    axis, axis_attr = builder.sample_axis(x)
    scale = builder.add_weights(x.shape[axis:])
    return builder.choose_option(
        lambda: builder.add_node(
            builder.choose_option("Softmax", "LogSoftmax"), x.name, axis=axis_attr
        ),
        lambda: builder.add_node(
            "CumSum",
            x.name,
            builder.add_constant(axis_attr, "i8"),
            reverse=builder.choose_option(0, 1),
        ),
        lambda: builder.add_node("LayerNormalization", x.name, scale, axis=axis_attr, epsilon=0.1),
        lambda: builder.add_node(
            "LpNormalization",
            builder.add_node("Cosh", builder.add_node("Tanh", x.name)),
            axis=axis_attr,
        ),
    )(), x.shape


@register_step()
def append_top_k(builder, x):
    """Append a TopK, ArgMax or ArgMin. The indices only feed a gather, so ties do not matter."""
    axis, axis_attr = builder.sample_axis(x)
    selected_count = builder.sample_int(1, x.shape[axis])
    top_values, top_indices = builder.add_node(
        "TopK", x.name, builder.add_ints(selected_count), axis=axis_attr, result_count=2
    )
    if builder.choose_option(0, 1):
        selected_count, top_indices = (
            1,
            builder.add_node(builder.choose_option("ArgMax", "ArgMin"), x.name, axis=axis_attr),
        )
    elif builder.choose_option(0, 1):
        return top_values, replace_dim(x.shape, axis, selected_count)
    return builder.add_node("GatherElements", x.name, top_indices, axis=axis_attr), replace_dim(
        x.shape, axis, selected_count
    )


@register_step()
def append_quantization(builder, x):
    """Append a quantize-dequantize pair with a rounding error below the comparison tolerance."""
    axis, axis_attr = builder.sample_axis(x)
    parameter_shape = builder.choose_option([], [x.shape[axis]])
    scale_and_zero_point = (
        builder.add_weights(parameter_shape, "f4", 4e-5, 8e-5),
        builder.add_weights(parameter_shape, "i2", -9, 9),
    )
    quantized_input = builder.add_node(
        "QuantizeLinear", builder.add_node("Tanh", x.name), *scale_and_zero_point, axis=axis_attr
    )
    return builder.add_node(
        "DequantizeLinear", quantized_input, *scale_and_zero_point, axis=axis_attr
    ), x.shape


@register_step(3, 3)
def append_recurrent_op(builder, x):
    op_type, gate_count = builder.choose_option(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction, direction_count = builder.choose_option(
        ("forward", 1), ("reverse", 1), ("bidirectional", 2)
    )
    weights = [
        builder.add_scaled_weights([direction_count, gate_count * 4, input_size], input_size * 2)
        for input_size in (x.shape[2], 4)
    ]
    result = builder.add_node(op_type, x.name, *weights, hidden_size=4, direction=direction)
    return result, (x.shape[0], direction_count, x.shape[1], 4)
