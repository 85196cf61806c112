"""The elementwise and reduction layers, and their equivalent ONNX operators.

A table entry suffices for shape inference, layout assignment, lowering and raising. The parameters
of a layer are the attributes of its operator.
"""

from typing import NamedTuple


class ElementwiseOpDef(NamedTuple):
    name: str
    op_type: str | None
    arity: int = 1
    returns_bool: bool = False


def _make_definitions(
    arity: int, returns_bool: bool = False, **op_type_by_kind: str | None
) -> list[ElementwiseOpDef]:
    return [
        ElementwiseOpDef(layer_kind.rstrip("_"), op_type, arity, returns_bool)
        for layer_kind, op_type in op_type_by_kind.items()
    ]


ACTIVATIONS = _make_definitions(
    1,
    relu="Relu",
    relu6=None,
    sigmoid="Sigmoid",
    tanh="Tanh",
    swish="Swish",
    hard_swish="HardSwish",
    gelu="Gelu",
    mish="Mish",
    softplus="Softplus",
    softsign="Softsign",
    elu="Elu",
    selu="Selu",
    celu="Celu",
    leaky_relu="LeakyRelu",
    hard_sigmoid="HardSigmoid",
    thresholded_relu="ThresholdedRelu",
    shrink="Shrink",
    abs="Abs",
    neg="Neg",
    sqrt="Sqrt",
    exp="Exp",
    log="Log",
    erf="Erf",
    sin="Sin",
    cos="Cos",
    tan="Tan",
    asin="Asin",
    acos="Acos",
    atan="Atan",
    sinh="Sinh",
    cosh="Cosh",
    asinh="Asinh",
    acosh="Acosh",
    atanh="Atanh",
)
"""Ops that can be fused into their producer if their parameters have default values."""

ELEMENTWISE_OPS = (
    *ACTIVATIONS,
    *_make_definitions(
        1, ceil="Ceil", floor="Floor", round="Round", sign="Sign", reciprocal="Reciprocal"
    ),
    *_make_definitions(1, not_="Not", bitwise_not="BitwiseNot"),
    *_make_definitions(1, True, is_nan="IsNaN", is_inf="IsInf"),
    *_make_definitions(2, add="Add", sub="Sub", mul="Mul", div="Div", pow="Pow", mod="Mod"),
    *_make_definitions(2, min="Min", max="Max", prelu="PRelu", and_="And", or_="Or", xor="Xor"),
    *_make_definitions(
        2, bitwise_and="BitwiseAnd", bitwise_or="BitwiseOr", bitwise_xor="BitwiseXor"
    ),
    *_make_definitions(2, bit_shift="BitShift"),
    *_make_definitions(2, True, equal="Equal", less="Less", greater="Greater"),
    *_make_definitions(2, True, less_equal="LessOrEqual", greater_equal="GreaterOrEqual"),
    *_make_definitions(3, where="Where", scale_bias=None),
)

REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_mean": "ReduceMean",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd",
    "reduce_l1": "ReduceL1",
    "reduce_l2": "ReduceL2",
    "reduce_sum_square": "ReduceSumSquare",
    "reduce_log_sum": "ReduceLogSum",
    "reduce_log_sum_exp": "ReduceLogSumExp",
}
