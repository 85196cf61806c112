"""Generators of quantized and float16 layers."""

import numpy as np
from onnx import TensorProto

from support.random_layers.common import add_activation, add_image, register_family


@register_family
def build_quantized_op(builder):
    dtype = builder.choose_option("i1", "u1")

    def add_qdq(x, scale):
        scale_and_zero_point = (
            builder.add_constant(scale, "f4"),
            builder.add_constant(builder.sample_int(-9, 9) + 128 * (dtype == "u1"), dtype),
        )
        return builder.add_node(
            "DequantizeLinear",
            builder.add_node("QuantizeLinear", x, *scale_and_zero_point),
            *scale_and_zero_point,
        )

    group_count, weight_scales = (
        builder.choose_option(1, 4),
        builder.sample_array(builder.choose_option([], [4]), low=0.002, high=0.004),
    )
    weights = builder.add_weights([4, 4 // group_count, 3, 3], "i1", -127, 127)
    weights_and_bias = [
        builder.add_node("DequantizeLinear", weights, builder.add_constant(weight_scales), axis=0)
    ]
    if builder.choose_option(0, 1):
        bias_and_scale = (
            builder.add_weights([4], "i4", -999, 999),
            builder.add_constant(weight_scales * np.float32(builder.choose_option(0.02, 0.03))),
        )
        weights_and_bias.append(builder.add_node("DequantizeLinear", *bias_and_scale, axis=0))
    x = add_qdq(add_image(builder, 4, 2)[0], 0.02)
    window_attributes = {"pads": [1] * 4, "strides": [builder.choose_option(1, 2)] * 2}
    y = add_qdq(
        add_activation(
            builder,
            builder.add_node("Conv", x, *weights_and_bias, group=group_count, **window_attributes),
        ),
        0.03,
    )
    z = builder.choose_option(
        lambda: builder.add_node(
            builder.choose_option("Add", "Mul", "Sub"),
            y,
            add_qdq(builder.add_node("Tanh", y), 0.01),
        ),
        lambda: builder.add_node(
            builder.choose_option("MaxPool", "AveragePool"),
            y,
            kernel_shape=[3, 3],
            **window_attributes,
        ),
        lambda: builder.add_node("Concat", y, builder.choose_option(y, add_qdq(y, 0.04)), axis=1),
        lambda: builder.add_node("Flatten", y),
        lambda: builder.add_node("ReduceMean", y, builder.add_constant([2])),
    )()
    return add_qdq(z, 0.0313)  # With a scale of 0.03, averages would be rounding ties.


@register_family
def build_float16_conv(builder):
    x = builder.add_input([2, 4, 6, 5], "f2")
    group_count = builder.choose_option(1, 2, 4)
    op_type = builder.choose_option("Conv", "Conv", "ConvTranspose")
    weights_and_bias = (
        builder.add_weights([4, 4 // group_count, 3, 3], "f2"),
        builder.add_weights([4], "f2"),
    )
    y = builder.add_node(op_type, x, *weights_and_bias, group=group_count, pads=[1] * 4)
    y = builder.add_node(
        "InstanceNormalization", y, weights_and_bias[1], weights_and_bias[1], epsilon=1e-9
    )
    return builder.choose_option(y, builder.add_node("Cast", y, to=TensorProto.FLOAT))
