"""The legality table of Barracuda: its native layers, their limits and the decompositions."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS, OperatorLayer
from opt_tool.dialects.barracuda.slots import D
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.tensors import (
    MAX_EXACT_FLOAT32_INTEGER,
    format_shape,
    get_dtype,
    get_element_type,
    get_ranked_shape,
    get_shape,
    get_static_shape,
    get_tensor_spec,
    is_float,
)
from opt_tool.targets.check_failure import CheckFailure, CheckResult, convert_to_check_failure
from opt_tool.targets.legality import LegalityCheck, LegalityTable, OpLegality
from opt_tool.targets.nn import kernel_support as kernels
from opt_tool.targets.nn import layer_types
from opt_tool.targets.nn.empty_tensors import can_select_no_box
from opt_tool.targets.nn.legalization.float_emulation import find_consumers, is_integer
from opt_tool.targets.nn.profile import BARRACUDA_PROFILE, INT32_MAX
from opt_tool.transforms.analysis.value_range import RangeAnalysis
from opt_tool.transforms.decomposition import DECOMPOSITIONS, Condition, is_always_applicable
from opt_tool.transforms.decomposition.indexing import MAX_COMPARISON_COUNT
from opt_tool.transforms.decomposition.recurrent import MAX_SEQUENCE_LENGTH
from opt_tool.transforms.rewriting.driver import Rules

_BIND_HINT = "make the inputs that the op depends on constant with --pass bind"
_CUT_HINT = "cut the model before the op with --pass cut, and compute the remainder in C#"
_UNROLL_REQUIREMENTS = "static shapes, a constant iteration count and no early exit"


def check_element_count(value: SSAValue) -> str | None:
    """Check the product of the static dimensions of `value`, a lower bound on its element count."""
    shape = get_shape(value) or ()
    if prod(filter(None, shape)) <= INT32_MAX:
        return None
    return f"the shape is {format_shape(shape)}, but a tensor has at most {INT32_MAX} elements"


def check_tensor_type(value: SSAValue) -> str | None:
    spec, profile = get_tensor_spec(value.type), BARRACUDA_PROFILE
    if spec is None or spec.shape is None:
        return f"the type is {value.type}, but Barracuda supports only ranked tensors"
    if len(spec.shape) > profile.max_rank:
        return f"the rank is {len(spec.shape)}, but a tensor has at most {profile.max_rank} axes"
    element_type = get_element_type(spec.dtype)
    if profile.dtypes is not None and element_type.numpy_name not in profile.dtypes:
        return f"Barracuda does not support the element type {element_type.onnx_name}"
    if 0 in spec.shape:
        return f"Barracuda has no empty tensors, but the shape is {format_shape(spec.shape)}"
    return check_element_count(value)


def _has_dynamic_shape(values: Iterable[SSAValue]) -> bool:
    return any(get_tensor_spec(value.type) and get_static_shape(value) is None for value in values)


def _add_hints(op: Operation, failure: CheckFailure | str, hint: str) -> CheckFailure:
    """Add `hint` to `failure`, and the shape hint if `op` and a model input are both dynamic."""
    failure = convert_to_check_failure(failure)._replace(hint=hint)
    operands_and_results = (
        value for nested_op in op.walk() for value in (*nested_op.operands, *nested_op.results)
    )
    is_dynamic = (isinstance(op, Layer) and op.get_dynamic_operand_count()) or _has_dynamic_shape(
        operands_and_results
    )
    if is_dynamic and op.parent and _has_dynamic_shape(op.parent.args):
        return failure.add_shape_hint()
    return failure


def _add_bind_hint(check: LegalityCheck) -> LegalityCheck:
    """Wrap `check` so that its failures include `_BIND_HINT`."""
    return lambda op: (failure := check(op)) and _add_hints(op, failure, _BIND_HINT)


def _check_result_type(op: Operation) -> CheckResult:
    reason = check_tensor_type(op.result) if isinstance(op, Layer) else None
    return reason and CheckFailure(reason, _CUT_HINT)


def _check_control_flow(op: Operation) -> CheckResult:
    if op.name == "onnx.If":
        reason = "both branches must run, which requires equal sizes and no computed indices"
        return _add_hints(op, reason, _BIND_HINT)
    reason = "Barracuda has no control flow"
    if op.name in ("onnx.Loop", "onnx.Scan"):
        reason += f", and unrolling requires {_UNROLL_REQUIREMENTS}"
    return _add_hints(op, reason, _CUT_HINT) if op.regions else None


def _check_constant_precision(layer: ConstantLayer) -> CheckResult:
    array = layer.array
    if array.dtype.itemsize < 4 or array.dtype == np.float32:
        return None
    with np.errstate(all="ignore"):
        float32_array = array.astype(np.float32)
        if is_float(array.dtype):
            is_preserved = np.isfinite(float32_array) == np.isfinite(array)
        else:
            is_preserved = (float32_array < 2.0**63) & (float32_array.astype(array.dtype) == array)
    if is_preserved.all():
        return None
    return CheckFailure(
        f"float32 cannot represent the constant {array[~is_preserved][0]}", _CUT_HINT
    )


def _check_index_precision(layer: GatherLayer) -> CheckResult:
    axis_size = get_ranked_shape(layer.input)[layer.axis]
    if axis_size is None or axis_size <= MAX_EXACT_FLOAT32_INTEGER:
        return None
    return CheckFailure(
        f"the indexed dimension has size {axis_size}, but indices are floats, which are exact"
        f" only up to {MAX_EXACT_FLOAT32_INTEGER}",
        _CUT_HINT,
    )


def _check_float_result(layer: Layer) -> CheckResult:
    dtype = get_dtype(layer.result)
    if not is_integer(dtype):
        return None
    reason = f"Barracuda computes in floats, which do not round or wrap as {dtype} does"
    return CheckFailure(reason, _CUT_HINT)


def _check_wraparound(layer: Layer) -> CheckResult:
    """Reject integer arithmetic in `layer` that can wrap around below 2^24."""
    dtype = get_dtype(layer.result)
    can_wrap = dtype.itemsize < 4 or (dtype.kind == "u" and layer.kind in ("sub", "neg"))
    return _check_float_result(layer) if can_wrap else None


def _reject_float_mod(layer: Layer) -> CheckFailure:
    """Return the failure of a float `mod`. Legalization has replaced every integer `mod`."""
    return CheckFailure(
        f"the element type is {get_dtype(layer.result)}, but Barracuda has no remainder layer,"
        f" and its decomposition is exact only on integers",
        _CUT_HINT,
    )


def _check_empty_selection(layer: OperatorLayer) -> CheckResult:
    if not can_select_no_box(layer) or not any(op.results for op in find_consumers(layer.result)):
        return None
    return CheckFailure(
        "when it selects no box, Barracuda returns one row of -1, which its consumers would use as"
        " indices",
        "output its result and the boxes with --pass cut, and gather in C#",
    )


def _has_unfusable_activation(layer: ActivatedLayer) -> bool:
    return layer.activation not in kernels.FUSABLE_ACTIVATIONS


def _has_computed_bias(layer: ConvolutionLayer | DenseLayer) -> bool:
    return layer.bias is not None and not kernels.are_constants(layer.bias)


def _make_native_legality(
    *kernel_checks: LegalityCheck,
    numeric_checks: tuple[LegalityCheck, ...] = (),
    requirements: str = "",
    **decompositions: Condition,
) -> OpLegality:
    checks = (*numeric_checks, *map(_add_bind_hint, kernel_checks))
    return OpLegality(checks=checks, decompositions=decompositions, requirements=requirements)


def _make_decomposed_legality(**decompositions: Condition) -> OpLegality:
    return OpLegality(is_native=False, decompositions=decompositions)


_NATIVE_LAYER_KINDS = (
    *layer_types.PARAMETERLESS_TYPES,
    *layer_types.REDUCTION_TYPES,
    *layer_types.SOFTMAX_ACTIVATIONS,
    *(layer_kind for layer_kind in layer_types.ACTIVATIONS if layer_kind != "none"),
    *("cast", "concat", "depth_to_space", "fill_like", "lrn", "transpose"),
    *("random_normal", "random_normal_like", "random_uniform", "random_uniform_like"),
)
"""The layers without preconditions, unless `_LEGALITY_BY_KIND` overrides their entry."""
_DECOMPOSED_LAYER_KINDS = (
    *("gelu", "mish", "softplus", "softsign", "celu", "hard_swish", "thresholded_relu", "shrink"),
    *("prelu", "is_nan", "is_inf", "lp_norm", "hardmax", "dequantize", "gather_nd"),
    *("reduce_l1", "reduce_l2", "reduce_sum_square", "reduce_log_sum", "reduce_log_sum_exp"),
)
_INACCURATE_LAYER_KINDS = ("sinh", "cosh", "asinh", "acosh", "atanh")
"""Layers whose kernels overflow in intermediate values, or lose precision near zero."""
_STATIC_SIZE_REQUIREMENTS_BY_KIND = {
    "cumsum": "a static size along the axis",
    "gather_elements": "static shapes",
    "grid_sample": "static shapes",
    "one_hot": "static shapes",
    "roi_align": "static shapes and a sampling_ratio above 0",
    **dict.fromkeys(
        ("scatter_elements", "scatter_nd"),
        f"static shapes, and constant indices or at most {MAX_COMPARISON_COUNT} pairs to compare",
    ),
    "top_k": f"a constant k and static shapes, up to {MAX_COMPARISON_COUNT} pairs to compare",
    "trilu": "a constant k and static matrix dimensions",
}
"""The requirements of the decompositions that need a static size."""

_WRAPAROUND_REQUIREMENT = "floats, or integers of at least 32 bits"
_POOL_CONDITION_BY_DECOMPOSITION: dict[str, Condition] = {
    "auto_pad": is_always_applicable,
    "window_1d": is_always_applicable,
    "pool_3d": is_always_applicable,
    "count_include_pad": kernels.is_padding_averaged,
    "ceil_mode": is_always_applicable,
    "pool_pads": kernels.check_pool,
    "pool_taps": lambda layer: layer.is_dilated,
}

_LEGALITY_BY_KIND: dict[str, OpLegality] = {
    **dict.fromkeys(_NATIVE_LAYER_KINDS, OpLegality()),
    **{
        layer_kind: OpLegality(decompositions={layer_kind: is_always_applicable})
        for layer_kind in _INACCURATE_LAYER_KINDS
    },
    **{
        layer_kind: OpLegality(
            is_native=False,
            decompositions={layer_kind: is_always_applicable},
            requirements=_STATIC_SIZE_REQUIREMENTS_BY_KIND.get(layer_kind, ""),
            requires_static_sizes=layer_kind in _STATIC_SIZE_REQUIREMENTS_BY_KIND,
        )
        for layer_kind in (*_DECOMPOSED_LAYER_KINDS, *_STATIC_SIZE_REQUIREMENTS_BY_KIND)
    },
    "quantize": OpLegality(
        is_native=False,
        decompositions={"quantize": is_always_applicable},
        requirements="a float32 scale and an integer result",
    ),
    "dynamic_quantize": OpLegality(is_native=False),
    "constant": OpLegality(checks=(_check_constant_precision,)),
    # Arithmetic
    **dict.fromkeys(
        ("add", "mul", "reduce_sum", "reduce_prod"),
        OpLegality(checks=(_check_wraparound,), requirements=_WRAPAROUND_REQUIREMENT),
    ),
    **dict.fromkeys(
        ("sub", "neg"),
        OpLegality(
            checks=(_check_wraparound,),
            requirements="floats, or signed integers of at least 32 bits",
        ),
    ),
    "reduce_mean": OpLegality(checks=(_check_float_result,), requirements="floats"),
    "pow": _make_native_legality(
        numeric_checks=(_check_float_result,),
        requirements="a float base",
        small_power=is_always_applicable,
    ),
    "mod": OpLegality(is_native=False, checks=(_reject_float_mod,), requirements="integers"),
    "swish": _make_native_legality(swish=lambda layer: layer.alpha != 1),
    "leaky_relu": _make_native_legality(leaky_relu=lambda layer: not 0 <= layer.alpha <= 1),
    "scale_bias": _make_native_legality(scale_bias=kernels.check_channel_constants),
    # Normalization and reduction
    **{
        layer_kind: OpLegality(
            is_native=False,
            decompositions={
                layer_kind: is_always_applicable,
                "activation": _has_unfusable_activation,
            },
        )
        for layer_kind in ("layer_norm", "rms_norm", "group_norm")
    },
    "instance_norm": _make_native_legality(
        kernels.check_channel_constants,
        activation=_has_unfusable_activation,
        instance_norm=kernels.check_channel_constants,
    ),
    **dict.fromkeys(
        ("global_avg_pool", "global_max_pool"),
        _make_native_legality(global_pool=lambda layer: get_ranked_shape(layer.input)[D] != 1),
    ),
    **dict.fromkeys(
        ("arg_max", "arg_min"),
        _make_native_legality(kernels.check_first_index, last_index=is_always_applicable),
    ),
    # Matrix products and convolutions
    "matmul": _make_native_legality(
        kernels.check_matmul,
        numeric_checks=(_check_wraparound,),
        requirements=f"at most one dynamic dimension per tensor; {_WRAPAROUND_REQUIREMENT}",
    ),
    "dense": _make_native_legality(
        kernels.check_dense,
        numeric_checks=(_check_wraparound,),
        requirements=_WRAPAROUND_REQUIREMENT,
        activation=_has_unfusable_activation,
        conv_bias=_has_computed_bias,
    ),
    "conv": _make_native_legality(
        kernels.check_conv,
        requirements="static spatial sizes for SAME padding with a stride",
        auto_pad=is_always_applicable,
        window_1d=is_always_applicable,
        activation=_has_unfusable_activation,
        conv_bias=_has_computed_bias,
        conv_3d=is_always_applicable,  # on the CPU, Conv3D has only the slow reference kernel
        dilation_zeros=lambda layer: layer.is_dilated,
        dilation_taps=is_always_applicable,
        depthwise_multiplier=is_always_applicable,
        conv_groups=lambda layer: not layer.is_depthwise,
        conv_products=lambda layer: not kernels.are_constants(layer.weights),
        conv_pads=kernels.check_conv,
    ),
    "conv_transpose": _make_native_legality(
        kernels.check_conv_transpose,
        window_1d=is_always_applicable,
        activation=_has_unfusable_activation,
        conv_bias=_has_computed_bias,
        dilation_zeros=lambda layer: layer.is_dilated,
        conv_transpose=kernels.check_conv_transpose,
        conv_transpose_pads=lambda layer: not kernels.has_symmetric_pads(layer),
        conv_groups=lambda layer: not layer.is_depthwise,
    ),
    **dict.fromkeys(
        RECURRENT_KINDS,
        OpLegality(
            is_native=False,
            decompositions={"recurrent": is_always_applicable},
            requirements=f"a static sequence length of at most {MAX_SEQUENCE_LENGTH}",
            requires_static_sizes=True,
        ),
    ),
    # Pooling and resampling
    **{
        layer_kind: OpLegality(
            checks=(_add_bind_hint(kernels.check_pool),),
            decompositions={
                name: condition
                for name, condition in _POOL_CONDITION_BY_DECOMPOSITION.items()
                if layer_kind in DECOMPOSITIONS[name].layer_kinds
            },
            requirements="static spatial sizes for SAME padding with a stride",
        )
        for layer_kind in ("max_pool", "avg_pool")
    },
    "lp_pool": _make_decomposed_legality(
        auto_pad=is_always_applicable,
        window_1d=is_always_applicable,
        lp_pool=is_always_applicable,
        ceil_mode=is_always_applicable,
    ),
    "resize": _make_native_legality(
        kernels.check_static_parameters,
        kernels.check_resize,
        requirements="constant scales or sizes; static spatial sizes, except for 2D nearest or"
        " half-pixel linear upsampling by integer factors",
        resize=kernels.check_resize,
    ),
    # Data movement
    "space_to_depth": _make_native_legality(
        kernels.check_dcr_mode, depth_space=kernels.check_dcr_mode
    ),
    "reshape": _make_native_legality(
        kernels.check_static_parameters, requirements="at most one dynamic result dimension"
    ),
    "expand": _make_native_legality(
        kernels.check_static_parameters,
        requirements="sizes that are constant or a dimension of another tensor",
    ),
    "tile": _make_native_legality(kernels.check_static_parameters, requirements="constant repeats"),
    "size": _make_native_legality(kernels.check_size),
    "slice": _make_native_legality(
        kernels.check_static_parameters,
        kernels.check_slice,
        requirements="constant bounds; along a dynamic dimension, start >= 0 and step 1 or 2",
        slice_steps=kernels.check_slice,
    ),
    "pad": _make_native_legality(
        kernels.check_static_parameters,
        kernels.check_pad,
        requirements="constant pads",
        pad_crop=is_always_applicable,
        pad_gather=kernels.check_pad,
        pad_concat=kernels.has_computed_fill_value,
        pad_slots=kernels.check_pad,
    ),
    "gather": _make_native_legality(
        kernels.check_gather,
        numeric_checks=(_check_index_precision,),
        requirements=f"at most {MAX_EXACT_FLOAT32_INTEGER} elements along the axis; a static size"
        " along it if an index can be negative",
        negative_indices=is_always_applicable,
    ),
    # Detection and sampling
    "non_max_suppression": OpLegality(
        checks=(_add_bind_hint(kernels.check_suppression_limits), _check_empty_selection),
        requirements="constant limits; with a score threshold, no consumer of the result",
    ),
    "multinomial": _make_native_legality(kernels.check_multinomial),
    "bernoulli": _make_decomposed_legality(bernoulli=is_always_applicable),
}

_LEGALITY_BY_ONNX_OP = {
    "onnx.If": OpLegality(
        is_native=False,
        requirements="static shapes, equal result types in both branches, no computed indices",
    ),
    **dict.fromkeys(
        ("onnx.Loop", "onnx.Scan"), OpLegality(is_native=False, requirements=_UNROLL_REQUIREMENTS)
    ),
    "onnx.MatMulInteger": OpLegality(is_native=False),
}
"""Ops that stay in the `onnx` dialect until `prepare-nn` converts them."""


class BarracudaLegalityTable(LegalityTable):
    def create_decomposition_rules(self) -> Rules:
        """Create the rules. `dilation_zeros` also requires a finite input, since 0 * inf is NaN."""
        range_analysis, legality_by_op_name = RangeAnalysis(), dict(self.rows)

        def can_insert_zero_taps(layer: ConvolutionLayer) -> bool:
            return layer.is_dilated and not range_analysis.get_range(layer.input).has_extreme

        for op_name, legality in self.rows.items():
            if "dilation_zeros" in legality.decompositions:
                condition_by_decomposition = {
                    **legality.decompositions,
                    "dilation_zeros": can_insert_zero_taps,
                }
                legality_by_op_name[op_name] = replace(
                    legality, decompositions=condition_by_decomposition
                )
        return LegalityTable(self.runtime_name, legality_by_op_name).create_decomposition_rules()

    def describe_missing_emitter(self, op: Operation, row: OpLegality) -> CheckFailure:
        reason = "Barracuda has no such layer"
        if row.requirements:
            reason += f", and its decomposition requires {row.requirements}"
        failure = CheckFailure(reason, requires_static_sizes=row.requires_static_sizes)
        return _add_hints(op, failure, _CUT_HINT)


LEGALITY = BarracudaLegalityTable(
    "Barracuda",
    {f"barracuda.{layer_kind}": legality for layer_kind, legality in _LEGALITY_BY_KIND.items()}
    | _LEGALITY_BY_ONNX_OP,
    common_checks=(_check_result_type, _check_control_flow),
)
