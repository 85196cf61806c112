"""Promoting float16 arithmetic to float32, the type that LiteRT's kernels compute in.

Weights stay float16, followed by a cast that is encoded as DEQUANTIZE. The inputs and outputs of
the model keep their type.
"""

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import (
    CONSTANT_OP_NAMES,
    get_array,
    make_weights_attr,
)
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_ranked_shape,
    get_tensor_spec,
    is_float,
    make_tensor_type,
)
from opt_tool.dialects.core.traits import HasWeights, has_trait
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.signature import get_terminator
from opt_tool.transforms.analysis.rounding_sensitivity import has_discontinuous_dependent

_MAX_PROMOTED_ELEMENT_COUNT = 1024


def _is_float16(value: SSAValue) -> bool:
    spec = get_tensor_spec(value.type)
    return spec is not None and spec.dtype == "float16" and spec.shape is not None


def _create_cast(value: SSAValue, dtype: str, source_op: Operation) -> CastLayer:
    result_types = [make_tensor_type(dtype, get_ranked_shape(value))]
    return CastLayer.create_from_operands(
        value, types=result_types, location=derive_location(source_op)
    )


def _promote_uses(value: SSAValue, block: Block, insertion_point: Operation) -> None:
    """Make the users of `value` read a cast to float32, unless they are casts to float32."""
    uses = [
        use
        for use in value.uses
        if not isinstance(use.operation, CastLayer) or get_dtype(use.operation.result) != "float32"
    ]
    if not uses:
        return
    cast = _create_cast(value, "float32", insertion_point)
    block.insert_op_before(cast, insertion_point)
    for use in uses:
        use.operation.operands[use.index] = cast.result


def _requires_float16(op: Operation, is_sensitive_by_value: dict[SSAValue, bool]) -> bool:
    """Return whether the result of `op` must stay float16.

    This applies to weights, and to a cast whose rounding or overflow affects a later layer.
    """
    users = [use.operation for result in op.results for use in result.uses]
    if isinstance(op, ConstantLayer):
        casts = [user for user in users if isinstance(user, CastLayer)]
        users += [use.operation for cast in casts for use in cast.result.uses]
        return op.array.size > _MAX_PROMOTED_ELEMENT_COUNT or any(
            isinstance(user, Layer) and has_trait(user, HasWeights) for user in users
        )
    return isinstance(op, CastLayer) and (
        any(isinstance(user, CastLayer) for user in users)
        or has_discontinuous_dependent(op.result, is_sensitive_by_value)
    )


def _round_input(op: Layer) -> None:
    """Round the promoted input of `op` to float16, to preserve float16 overflow."""
    assert op.parent is not None
    narrowing_cast = _create_cast(op.input, "float16", op)
    widening_cast = _create_cast(narrowing_cast.result, "float32", op)
    op.parent.insert_ops_before([narrowing_cast, widening_cast], op)
    op.set_operands([widening_cast.result])


def _depends_on_float16_rounding(op: Layer) -> bool:
    """Return whether `op` tests a computed float16 value for overflow or casts it to an integer."""
    is_truncation = isinstance(op, CastLayer) and not is_float(get_dtype(op.result))
    if not (is_truncation or op.kind == "is_inf") or not _is_float16(op.input):
        return False
    return not isinstance(op.input.owner, Block | CastLayer | ConstantLayer)


def promote_float16(function: FuncOp) -> None:
    block, terminator = function.body.block, get_terminator(function)
    float16_output_indices = [
        index for index, value in enumerate(terminator.operands) if _is_float16(value)
    ]
    sensitive_layers = [
        op for op in block.walk() if isinstance(op, Layer) and _depends_on_float16_rounding(op)
    ]
    is_sensitive_by_value: dict[SSAValue, bool] = {}
    for op in list(block.walk()):
        arguments = [argument for region in op.regions for argument in region.block.args]
        for value in filter(_is_float16, (*op.results, *arguments)):
            if _requires_float16(op, is_sensitive_by_value):
                assert op.parent is not None and op.next_op is not None
                _promote_uses(value, op.parent, op.next_op)
                continue
            set_type(value, make_tensor_type("float32", get_ranked_shape(value)))
            if op.name in CONSTANT_OP_NAMES:
                op.properties["value"] = make_weights_attr(
                    get_array(op.properties["value"]).astype("f4")
                )
    for sensitive_layer in sensitive_layers:
        _round_input(sensitive_layer)
    for argument in filter(_is_float16, block.args):
        _promote_uses(argument, block, block.first_op or terminator)
    for index in float16_output_indices:
        block.insert_op_before(
            cast := _create_cast(terminator.operands[index], "float16", terminator), terminator
        )
        terminator.operands[index] = cast.result
