"""Legality of elementwise layers."""

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, CastLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import C, get_non_unit_slots
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, is_float
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.checks import make_dtype_check, make_parameter_check
from opt_tool.targets.litert.legality.rows import (
    DATA_MOVEMENT_TYPES,
    FLOAT_TYPES,
    IS_FLOAT,
    IS_NUMERIC,
    NUMERIC_TYPES,
    TYPES_32_BIT,
    make_decomposed_row,
    make_native_row,
)
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE
from opt_tool.transforms.decomposition import is_always_applicable


def _is_int64(layer: Layer) -> bool:
    return get_dtype(layer.result) == "int64"


def _check_cast_types(layer: CastLayer) -> str | None:
    input_dtype, result_dtype = get_dtype(layer.input), get_dtype(layer.result)
    if "uint64" in (input_dtype.name, result_dtype.name) and (
        is_float(input_dtype) or is_float(result_dtype)
    ):
        return f"LiteRT does not support a cast from {input_dtype.name} to {result_dtype.name}"
    return None


def _has_unsupported_slope(layer: BinaryLayer) -> bool:
    """Return whether `layer` is not float32, or `layer.rhs` is not a per-channel constant."""
    return not (
        get_ranked_shape(layer.lhs) == get_ranked_shape(layer.result)
        and get_dtype(layer.lhs) == "float32"
        and get_constant(layer.rhs) is not None
        and get_non_unit_slots(get_ranked_shape(layer.rhs)) == (C,)
    )


def create_elementwise_legality_rows() -> dict[str, OpLegality]:
    dtypes_by_kinds = {
        "relu6 sigmoid tanh hard_swish gelu sqrt exp log sin cos atan": FLOAT_TYPES,
        "ceil floor round reciprocal": FLOAT_TYPES,
        "div": TYPES_32_BIT,
        "neg add sub mul min max less greater less_equal greater_equal": NUMERIC_TYPES,
        "equal": (*NUMERIC_TYPES, "bool"),
        "not and or": ("bool",),
        "bitwise_xor": ("int8", "uint8", "int16", "uint16", "int32", "uint32"),
    }
    decomposed_kinds = (
        *("scale_bias", "swish", "hard_sigmoid", "erf", "mish", "softplus", "softsign", "selu"),
        *("celu", "thresholded_relu", "shrink", "tan", "asin", "acos", "sinh", "cosh", "asinh"),
        *("acosh", "atanh", "is_nan", "is_inf", "xor", "bitwise_not"),
    )
    return {
        **{
            layer_kind: make_native_row(make_dtype_check(*dtypes))
            for layer_kinds, dtypes in dtypes_by_kinds.items()
            for layer_kind in layer_kinds.split()
        },
        **{
            layer_kind: make_decomposed_row(**{layer_kind: is_always_applicable})
            for layer_kind in decomposed_kinds
        },
        **dict.fromkeys(
            ("bitwise_and", "bitwise_or", "bit_shift"),
            OpLegality(is_native=False, requirements="integer operands"),
        ),
        "relu": make_native_row(IS_FLOAT, relu=lambda layer: not is_float(get_dtype(layer.result))),
        "abs": make_native_row(make_dtype_check(*TYPES_32_BIT), abs=_is_int64),
        "sign": make_native_row(make_dtype_check(*TYPES_32_BIT), sign=_is_int64),
        "elu": make_native_row(
            IS_FLOAT, make_parameter_check("alpha", 1), elu=lambda layer: layer.alpha != 1
        ),
        # The GPU accelerator computes max(x, alpha * x).
        "leaky_relu": make_native_row(IS_FLOAT, leaky_relu=lambda layer: not 0 < layer.alpha <= 1),
        "prelu": make_native_row(IS_FLOAT, prelu=_has_unsupported_slope),
        "clip": make_native_row(IS_FLOAT, checks.check_clip_bounds, clip=checks.check_clip_bounds),
        "pow": make_native_row(
            make_dtype_check(*TYPES_32_BIT),
            checks.check_same_dtypes,
            small_power=lambda layer: GUARDED_ATTRIBUTE not in layer.attributes,
        ),
        "mod": make_native_row(
            IS_NUMERIC, make_parameter_check("fmod", 0), truncated_mod=is_always_applicable
        ),
        "where": make_native_row(
            make_dtype_check(*DATA_MOVEMENT_TYPES, "float64", "uint32", operand="result")
        ),
        "cast": make_native_row(
            _check_cast_types, requirements="no cast between uint64 and a float type"
        ),
    }
