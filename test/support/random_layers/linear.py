"""Generators of matrix products and recurrent layers."""

from support.random_layers.common import add_activation, register_family


@register_family
def build_matrix_product(builder):
    batch_shape, (row_count, inner_size, column_count) = (
        builder.sample_shape(0, 3)[:6],
        builder.sample_ints(1, 5, 3),
    )
    if builder.choose_option(0, 0, 1):
        operands = (
            builder.add_input([row_count, inner_size]),
            builder.add_input_or_weights([column_count, inner_size]),
            builder.add_input_or_weights(
                builder.choose_option([column_count], [row_count, column_count])
            ),
        )
        return add_activation(
            builder,
            builder.add_node("Gemm", *operands, transB=1, alpha=builder.choose_option(1.0, 0.5)),
        )
    return builder.add_node(
        "MatMul",
        builder.add_input([*batch_shape, row_count, inner_size]),
        builder.add_input_or_weights(
            [*builder.sample_broadcastable_shape(batch_shape), inner_size, column_count]
        ),
    )


@register_family
def build_recurrent_op(builder):
    op_type, gate_count, activation_count = builder.choose_option(
        ("LSTM", 4, 3), ("GRU", 3, 2), ("RNN", 1, 1)
    )
    (sequence_length, batch_size, feature_count, hidden_size), direction_index = (
        builder.sample_ints(1, 4, 4),
        builder.sample_int(0, 2),
    )
    direction_count, gate_size = 1 + (direction_index == 2), gate_count * hidden_size
    x = builder.add_input([sequence_length, batch_size, feature_count])
    if builder.choose_option(0, 1):
        x = builder.add_node(
            "Transpose",
            builder.add_input([batch_size, sequence_length, feature_count]),
            perm=[1, 0, 2],
        )
    optional_input_factories = [
        lambda: builder.add_weights([direction_count, 2 * gate_size]),
        lambda: builder.add_input_or_weights([batch_size], "i4", 1, sequence_length),
        *[lambda: builder.add_input_or_weights([direction_count, batch_size, hidden_size])]
        * (2 if op_type == "LSTM" else 1),
        *[lambda: builder.add_weights([direction_count, 3 * hidden_size])] * (op_type == "LSTM"),
    ]
    attributes = {"direction": ("forward", "reverse", "bidirectional")[direction_index]}
    if op_type != "RNN":
        attributes["input_forget" if op_type == "LSTM" else "linear_before_reset"] = (
            builder.choose_option(0, 1)
        )
    if builder.choose_option(0, 0, 1):
        attributes["clip"] = 0.7
    if builder.choose_option(0, 0, 1):
        attributes["activations"] = ["HardSigmoid", "Relu", "Softsign"][
            :activation_count
        ] * direction_count
        attributes |= {
            "activation_alpha": [0.3, 0.4][:direction_count],
            "activation_beta": [0.5, 0.6][:direction_count],
        }
    weights = (
        builder.add_weights([direction_count, gate_size, feature_count]),
        builder.add_weights([direction_count, gate_size, hidden_size]),
    )
    optional_inputs = [
        add_optional_input() if builder.choose_option(0, 1) else ""
        for add_optional_input in optional_input_factories
    ]
    return builder.add_node(
        op_type,
        x,
        *weights,
        *optional_inputs,
        hidden_size=hidden_size,
        result_count=2 + (gate_count == 4),
        **attributes,
    )
