"""Graph steps that append an If or a Loop."""

from onnx import TensorProto, helper

from support.random_graphs.builder import Tensor, register_step


def _build_subgraph(builder, inputs, build_body):
    outer_nodes, builder.nodes, outer_tensor_count = builder.nodes, [], len(builder.tensors)
    outputs = [builder.add_node("Identity", name) for name in build_body()]
    body_nodes, builder.nodes = builder.nodes, outer_nodes
    del builder.tensors[outer_tensor_count:]
    return helper.make_graph(
        body_nodes, "body", inputs, map(helper.make_empty_tensor_value_info, outputs)
    )


def _append_shape_preserving_ops(builder, x):
    """Append ops that preserve the shape of `x` and, for a feature map, constrain its layout."""
    if 3 <= len(x.shape) <= 5:
        kernel_shape = [1] * len(x.shape[2:])
        return builder.add_node(
            "Conv",
            x.name,
            builder.add_scaled_weights([x.shape[1], x.shape[1], *kernel_shape], x.shape[1] * 2),
        )
    return builder.append_step(x, "append_elementwise_op").name


@register_step()
def append_if(builder, x):
    then_branch, else_branch = (
        _build_subgraph(builder, [], lambda: [_append_shape_preserving_ops(builder, x)])
        for _ in range(2)
    )
    return builder.add_node(
        "If", builder.add_input([], "?", 0, 1), then_branch=then_branch, else_branch=else_branch
    ), x.shape


@register_step()
def append_loop(builder, x):
    iteration_name, condition_name, state = (
        builder.create_name(),
        builder.create_name(),
        Tensor(builder.create_name(), x.shape),
    )
    inputs = [
        helper.make_tensor_value_info(iteration_name, TensorProto.INT64, []),
        helper.make_tensor_value_info(condition_name, TensorProto.BOOL, []),
        helper.make_tensor_value_info(state.name, TensorProto.FLOAT, None),
    ]
    body = _build_subgraph(
        builder,
        inputs,
        lambda: [
            condition_name,
            builder.add_node("Sub", _append_shape_preserving_ops(builder, state), x.name),
            state.name,
        ],
    )
    final_state, scan_output = builder.add_node(
        "Loop", builder.add_ints(2), builder.add_constant(True), x.name, body=body, result_count=2
    )
    return builder.choose_option(
        (final_state, x.shape), (final_state, x.shape), (scan_output, (2, *x.shape))
    )
