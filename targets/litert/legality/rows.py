"""Row constructors and checks that several op families share."""

from opt_tool.dialects.barracuda.layer import ActivatedLayer
from opt_tool.targets.legality import LegalityCheck, OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.activations import FUSABLE_ACTIVATIONS
from opt_tool.targets.litert.checks import make_dtype_check, make_parameter_check
from opt_tool.transforms.decomposition import Condition

FLOAT_TYPES = ("float32",)
TYPES_32_BIT = ("float32", "int32")
NUMERIC_TYPES = ("float32", "int32", "int64")
DATA_MOVEMENT_TYPES = (*NUMERIC_TYPES, "bool", "int8", "uint8", "int16")

IS_FLOAT = make_dtype_check(*FLOAT_TYPES)
IS_NUMERIC = make_dtype_check(*NUMERIC_TYPES)
HAS_DATA_MOVEMENT_TYPE = make_dtype_check(*DATA_MOVEMENT_TYPES)
HAS_FUSABLE_ACTIVATION = make_parameter_check("activation", *FUSABLE_ACTIVATIONS)


def make_native_row(
    *op_checks: LegalityCheck, requirements: str = "", **decompositions: Condition
) -> OpLegality:
    return OpLegality(True, op_checks, decompositions, requirements)


def make_decomposed_row(requirements: str = "", /, **decompositions: Condition) -> OpLegality:
    return OpLegality(False, (checks.check_static_operands,), decompositions, requirements)


def has_unfusable_activation(layer: ActivatedLayer) -> bool:
    return layer.activation not in ("relu", "relu6")
