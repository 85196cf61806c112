"""Expansion of convolutions and matrix products with a fused activation, scale or transpose."""

from xdsl.ir import SSAValue

from opt_tool.dialects.onnx.ops import OPS
from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.matchers import emit_onnx_transpose, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_CONV_ATTRIBUTES = {
    "auto_pad": "NOTSET",
    "group": 1,
    "dilations": (),
    "kernel_shape": (),
    "pads": (),
    "strides": (),
}
_PARAMETER_NAMES_BY_CONV_ACTIVATION = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
"""For each activation, the names of the values in `activation_params`."""

_GEMM_ATTRIBUTES = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
_GEMM_ACTIVATIONS = (
    *("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid"),
    *("Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"),
)


@register_expansion(
    "FusedConv",
    inputs="X W B Z",
    attributes={**_CONV_ATTRIBUTES, "activation": "", "activation_params": ()},
)
def expand_fused_conv(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op` to `activation(Conv(X, W, B) + Z)`."""
    x, residual, emit = op.get_operand("X"), op.get_optional_operand("Z"), rewriter.emit
    attributes = {name: op.get_attribute(name) for name in _CONV_ATTRIBUTES}
    attributes = {name: value for name, value in attributes.items() if value != ()}
    result = emit("Conv", x, op.get_operand("W"), op.get_optional_operand("B"), **attributes)
    result = result if residual is None else emit("Add", result, residual)
    if not (activation := op.get_attribute("activation")):
        return result
    require_match(
        activation in _PARAMETER_NAMES_BY_CONV_ACTIVATION,
        f"activation={activation} is not supported",
    )
    parameter_names, parameter_values = (
        _PARAMETER_NAMES_BY_CONV_ACTIVATION[activation],
        op.get_attribute("activation_params"),
    )
    require_match(
        not parameter_names or len(parameter_values) == len(parameter_names),
        f"activation_params must have {len(parameter_names)} values for activation={activation},"
        f" got {len(parameter_values)}",
    )
    if activation == "Clip":
        dtype = rewriter.facts.require_dtype(x)
        return emit(
            "Clip", result, *(rewriter.emit_constant(value, dtype) for value in parameter_values)
        )
    return emit(activation, result, **dict(zip(parameter_names, parameter_values)))


@register_expansion(
    "FusedGemm",
    inputs="A B C",
    attributes={
        **_GEMM_ATTRIBUTES,
        "activation": "",
        **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma")),
    },
)
def expand_fused_gemm(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    activation = op.get_attribute("activation")
    require_match(activation in _GEMM_ACTIVATIONS, f"activation={activation} is not supported")
    activation_attributes = {
        name: op.get_attribute(f"activation_{name}") for name in OPS[activation].schema.attributes
    }
    for name, value in activation_attributes.items():
        require_match(
            isinstance(value, float), f"activation={activation} requires activation_{name}"
        )
    operands = op.get_operand("A"), op.get_operand("B"), op.get_optional_operand("C")
    gemm_attributes = {name: op.get_attribute(name) for name in _GEMM_ATTRIBUTES}
    return rewriter.emit(
        activation, rewriter.emit("Gemm", *operands, **gemm_attributes), **activation_attributes
    )


@register_expansion(
    "FusedMatMul",
    "TransposeMatMul",
    inputs="A B",
    attributes={"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)
def expand_fused_matmul(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op` to Transposes and a MatMul.

    `transBatchA` and `transBatchB` move axis 0 to the row axis, before `transA` and `transB` apply.
    """

    def emit_operand(input_name: str) -> SSAValue:
        value = op.get_operand(input_name)
        perm = list(range(len(rewriter.facts.require_shape(value))))
        if op.get_attribute(f"transBatch{input_name}"):
            require_match(
                len(perm) > 2,
                f"transBatch{input_name} requires a rank of at least 3, got {len(perm)}",
            )
            perm = [*perm[1:-1], 0, perm[-1]]
        if op.get_attribute(f"trans{input_name}"):
            perm[-2:] = reversed(perm[-2:])
        return emit_onnx_transpose(rewriter, value, perm)

    result = rewriter.emit("MatMul", emit_operand("A"), emit_operand("B"))
    if (alpha := op.get_attribute("alpha")) == 1:
        return result
    dtype = rewriter.facts.require_dtype(result)
    return rewriter.emit("Mul", result, rewriter.emit_constant(alpha, dtype))
