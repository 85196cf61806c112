"""Generators of elementwise layers."""

import numpy as np

from support.random_layers.common import add_activation, register_family

_EXPONENTS = (0.25, 0.5, -0.5, -0.75, -1, 1.5, 1.7, 2, 3, 4)


@register_family
def build_unary_op(builder):
    input_range_by_op_type = {"Sqrt": (0, 3), "Log": (0.1, 3), "Acosh": (1, 3), "Tan": (-1.4, 1.4)}
    input_range_by_op_type |= dict.fromkeys(("Asin", "Acos", "Atanh"), (-0.99, 0.99))
    input_range_by_op_type |= dict.fromkeys(
        "Relu Sigmoid Tanh HardSwish Mish Softplus Softsign Abs Neg Exp Erf Sin Cos Atan Sinh Cosh"  # noqa: SIM905
        " Asinh Ceil Floor Round Sign Reciprocal Gelu Elu Selu".split(),
        (-4, 4),
    )
    op_type = builder.choose_option(*input_range_by_op_type)
    return builder.add_node(
        op_type, builder.add_input(builder.sample_shape(0), "f4", *input_range_by_op_type[op_type])
    )


@register_family
def build_parametric_activation(builder):
    alpha, beta = map(float, builder.sample_array(2, low=0.1, high=1.5))
    x = builder.add_input(shape := builder.sample_shape(0))
    non_finite_values = builder.rng.choice(np.array([np.nan, np.inf, -np.inf, 1], "f4"), shape)
    return builder.choose_option(
        lambda: builder.add_node(
            builder.choose_option("Elu", "Celu", "ThresholdedRelu"), x, alpha=alpha
        ),
        lambda: builder.add_node("LeakyRelu", x, alpha=builder.choose_option(alpha, -alpha, 0.0)),
        lambda: builder.add_node("Selu", x, alpha=alpha, gamma=beta),
        lambda: builder.add_node("HardSigmoid", x, alpha=alpha, beta=beta),
        lambda: builder.add_node("Shrink", x, bias=alpha, lambd=beta),
        lambda: builder.add_node("Gelu", x, approximate="tanh"),
        lambda: builder.add_node(
            "Clip",
            x,
            *(
                builder.add_constant(bound, "f4")
                for bound in builder.choose_option((-alpha, beta), (-1, 1), (0, 1))
            ),
        ),
        lambda: builder.add_node(
            "PRelu", x, builder.add_input_or_weights(builder.sample_broadcastable_shape(shape))
        ),
        lambda: builder.add_node(
            "Pow",
            builder.add_node("Abs", x),
            builder.add_constant(builder.choose_option(*_EXPONENTS), "f4"),
        ),
        lambda: builder.add_node("Pow", x, builder.add_constant(builder.choose_option(2, 5), "i8")),
        lambda: builder.add_node("IsNaN", builder.add_feed(np.asarray(non_finite_values))),
        lambda: builder.add_node(
            "IsInf",
            builder.add_feed(np.asarray(non_finite_values)),
            detect_negative=builder.choose_option(0, 1),
        ),
        lambda: builder.add_node("Cast", x, to=builder.choose_option(6, 7, 9, 10, 3)),
    )()


@register_family
def build_binary_op(builder):
    shape, dtype = builder.sample_shape(0), builder.choose_option("f4", "f4", "i4", "i8")
    x, rhs_shape = (
        builder.add_input(
            builder.choose_option(shape, builder.sample_broadcastable_shape(shape)), dtype, -9, 9
        ),
        builder.sample_broadcastable_shape(shape),
    )
    arithmetic_op_types = ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
    op_type = builder.choose_option(
        *arithmetic_op_types, "Equal", "Less", "GreaterOrEqual", "Where", "Xor", "And"
    )
    y = builder.sample_array(rhs_shape, dtype, 1, 5) * builder.choose_option(1, -1)
    y = builder.choose_option(builder.add_feed, builder.add_constant)(np.asarray(y, dtype))
    if op_type == "Where":
        return builder.add_node(
            op_type, builder.add_input(builder.sample_broadcastable_shape(shape), "?", 0, 1), x, y
        )
    if op_type in ("Xor", "And"):
        return builder.add_node(
            op_type, builder.add_node("Less", x, y), builder.add_input(rhs_shape, "?", 0, 1)
        )
    if op_type == "Mod":
        return builder.add_node(
            op_type, x, y, fmod=1 if dtype == "f4" else builder.choose_option(0, 1)
        )
    if op_type == "Div" and dtype == "i8":
        op_type = "Sub"
    result = builder.add_node(op_type, x, y)
    return (
        add_activation(builder, result)
        if dtype == "f4" and op_type in ("Add", "Sub", "Mul")
        else result
    )
