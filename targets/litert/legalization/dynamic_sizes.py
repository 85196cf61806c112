"""Rewriting divisions of sizes, and the `onnx` ops whose run-time sizes prevent lowering."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, RANK, C, H, N, W
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_shape
from opt_tool.dialects.core.windows import COORDINATE_MODES
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis
from opt_tool.transforms.decomposition.dynamic_resampling import (
    DynamicAxisResize,
    ResizeParameters,
    emit_dynamic_resize,
    emit_scaled_size,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import emit_size

RULES = Rules("onnx")

_SAMPLING_ATTRIBUTES = (
    *("mode", "coordinate_transformation_mode", "nearest_mode"),
    *("cubic_coeff_a", "exclude_outside", "antialias"),
)


def narrow_size_divisions(function: FuncOp) -> None:
    """Convert int64 divisions of sizes to int32, since LiteRT must emulate int64 division."""
    analysis = DimEqualityAnalysis(function)
    size_divisions = {
        op
        for op in function.walk()
        if isinstance(op, Layer)
        and op.kind == "div"
        and get_dtype(op.result) == "int64"
        and get_shape(op.result) == (1,) * RANK
        and all(analysis.fits_int32(analysis.get_scalar(value)) for value in op.operands)
    }

    def narrow_division(layer: Layer, rewriter: LayerRewriter) -> Replacement:
        if layer not in size_divisions:
            return None
        lhs, rhs = (Expression(rewriter, value).cast("int32") for value in layer.operands)
        return (lhs / rhs).cast("int64").value

    if size_divisions:
        rules = Rules("barracuda")
        rules("div")(narrow_division)
        LayerRewriter(function).run([rules])


def _emit_vector_element(rewriter: LayerRewriter, vector: SSAValue, index: int) -> Expression:
    slot_vector = Expression(rewriter, rewriter.emit("from_onnx", vector, slots=(C,)))
    return slot_vector.slice_slot(C, index, index + 1)


@RULES("Resize")
def decompose_onnx_resize(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Decompose a Resize that was not lowered: its scales are computed or may affect any axis."""
    shape, parameters = (
        get_shape(op.input),
        ResizeParameters(*map(op.get_attribute, _SAMPLING_ATTRIBUTES)),
    )
    if shape is None or len(shape) > RANK or parameters.coordinates not in COORDINATE_MODES:
        return None
    slots = ALL_SLOTS[RANK - len(shape) :]
    axes = op.get_attribute("axes") or range(len(shape))
    sizes, scales = op.get_optional_operand("sizes"), op.get_optional_operand("scales")
    has_sizes = sizes is not None and get_shape(sizes) != (0,)
    sizes_or_scales = sizes if has_sizes else scales
    if sizes_or_scales is None or len(get_shape(sizes_or_scales) or ()) != 1:
        return None
    if has_sizes and op.get_attribute("keep_aspect_ratio_policy") != "stretch":
        return None
    x, constant_vector, axis_resizes = (
        rewriter.emit("from_onnx", op.input, slots=slots),
        get_constant(sizes_or_scales),
        [],
    )
    for index, slot in enumerate(slots[axis] for axis in axes):
        input_size = emit_size(rewriter, x, slot)
        size_or_scale = (
            _emit_vector_element(rewriter, sizes_or_scales, index)
            if constant_vector is None
            else constant_vector[index].item()
        )
        if has_sizes:
            axis_resizes.append(DynamicAxisResize(slot, input_size, size_or_scale, None))
        else:
            axis_resizes.append(
                DynamicAxisResize(
                    slot, input_size, emit_scaled_size(input_size, size_or_scale), size_or_scale
                )
            )
    y = emit_dynamic_resize(Expression(rewriter, x), parameters, axis_resizes)
    return None if y is None else rewriter.emit("to_onnx", y, slots=slots)


@RULES("DepthToSpace")
def lower_onnx_depth_to_space(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Lower a DepthToSpace with a dynamic channel count, which layout assignment cannot factor."""
    if get_shape(op.input) is None:
        return None
    onnx_slots, layer_slots = (N, H, W, C), (N, C, H, W)
    x = Expression(rewriter, rewriter.emit("from_onnx", op.input, slots=onnx_slots))
    y = x.move_slots(onnx_slots, layer_slots).depth_to_space(
        block=op.get_attribute("blocksize"), mode=op.get_attribute("mode")
    )
    return y.move_slots(layer_slots, onnx_slots).to_onnx(slots=onnx_slots).value


@RULES("Slice")
def lower_onnx_slice(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Lower an always-empty Slice, which layout assignment skips. Requires constant bounds."""
    shape, parameters = get_shape(op.input), {}
    if shape is None or len(shape) > RANK:
        return None
    for operand_name in ("starts", "ends", "axes", "steps"):
        if (operand := op.get_optional_operand(operand_name)) is not None:
            if (array := get_constant(operand)) is None:
                return None
            parameters[operand_name] = tuple(array.tolist())
    slots = ALL_SLOTS[RANK - len(shape) :]
    axes = parameters.get("axes", range(len(parameters["starts"])))
    parameters["axes"] = tuple(slots[axis] for axis in axes)
    x = rewriter.emit("from_onnx", op.input, slots=slots)
    return rewriter.emit("to_onnx", rewriter.emit("slice", x, **parameters), slots=slots)
