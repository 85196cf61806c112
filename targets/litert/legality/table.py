"""The ops that LiteRT can encode, their preconditions, and the decompositions of other ops."""

from dataclasses import replace
from functools import partial

from opt_tool.dialects.core.constants.attribute import CONSTANT_OP_NAMES
from opt_tool.targets.legality import LegalityTable, OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.legality.control_flow import (
    create_control_flow_legality_rows,
    create_random_legality_rows,
    create_recurrent_legality_rows,
)
from opt_tool.targets.litert.legality.elementwise import create_elementwise_legality_rows
from opt_tool.targets.litert.legality.linear import create_linear_legality_rows
from opt_tool.targets.litert.legality.movement import create_movement_legality_rows
from opt_tool.targets.litert.legality.operators import create_operator_legality_rows
from opt_tool.targets.litert.legality.quantization import create_quantization_legality_rows
from opt_tool.targets.litert.legality.reduction import create_reduction_legality_rows
from opt_tool.targets.litert.legality.rows import (
    make_decomposed_row,
)
from opt_tool.targets.litert.legality.spatial import create_spatial_legality_rows
from opt_tool.targets.litert.profiles import XNNPACK_PROFILE
from opt_tool.transforms.target_profile import TargetProfile


def create_legality_table(profile: TargetProfile) -> LegalityTable:
    rows_by_layer_kind = (
        create_elementwise_legality_rows()
        | create_spatial_legality_rows()
        | create_linear_legality_rows(profile)
        | create_reduction_legality_rows(profile)
        | create_movement_legality_rows(profile)
        | create_operator_legality_rows()
        | create_recurrent_legality_rows()
        | create_random_legality_rows()
        | create_quantization_legality_rows()
    )
    rows_by_op_name = {f"barracuda.{kind}": row for kind, row in rows_by_layer_kind.items()}
    rows_by_op_name |= create_control_flow_legality_rows()
    rows_by_op_name |= {
        f"onnx.{op_name}": make_decomposed_row() for op_name in ("Resize", "Reshape", "Slice")
    }
    # For an op without an emitter, the missing emitter is reported instead of a type violation.
    check_types = partial(checks.check_tensor_types, profile=profile)
    for op_name, row in rows_by_op_name.items():
        if row.is_native:
            rows_by_op_name[op_name] = replace(row, checks=(check_types, *row.checks))
    # The type of a constant is checked at its users.
    rows_by_op_name |= dict.fromkeys((*CONSTANT_OP_NAMES, "onnx.NoValue"), OpLegality())
    return LegalityTable("LiteRT", rows_by_op_name)


LEGALITY = create_legality_table(XNNPACK_PROFILE)
