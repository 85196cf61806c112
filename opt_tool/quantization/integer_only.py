"""Verifies for `int8-full` that only the conversions of inputs and outputs use floats."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from opt_tool import formats
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.tensors import get_tensor_spec, is_float
from opt_tool.quantization.candidates import Candidates

_FALLBACK_HINT = "--quantize int8 can keep the op in float"
_CONVERSION_KINDS = ("quantize", "dequantize")


def require_static_layers(function: FuncOp, candidates: Candidates) -> None:
    """Raise an UnsupportedError if a float op of `function` is not among `candidates`."""
    # Report an op with regions before the layout conversions of its operands.
    for op in sorted(function.body.block.ops, key=lambda op: not op.regions):
        if _has_computed_float_result(op) and op not in candidates.precisions:
            raise UnsupportedError(f"int8-full {_describe_failure(op)}; {_FALLBACK_HINT}", op)


def _has_computed_float_result(op: Operation) -> bool:
    """Return whether `op` or a nested op has a float result, except constants and conversions."""
    result_specs = (
        get_tensor_spec(result.type)
        for nested_op in op.walk()
        if not (isinstance(nested_op, Layer) and nested_op.kind in _CONVERSION_KINDS)
        for result in nested_op.results
        if get_constant(result) is None
    )
    return any(spec and is_float(spec.dtype) for spec in result_specs)


def _describe_failure(op: Operation) -> str:
    """Return the reason why `op` cannot be a static int8 layer."""
    if op.regions:
        return "does not support control flow"
    for value in (*op.operands, *op.results):
        spec = get_tensor_spec(value.type)
        if spec and is_float(spec.dtype) and spec.dtype != "float32":
            return f"supports only float32 tensors, not {spec.dtype}"
    if isinstance(op, DenseLayer | ConvolutionLayer):
        constant_arrays = [get_constant(value) for value in op.operands[1:]]
        if any(array is None or not np.isfinite(array).all() for array in constant_arrays):
            return "requires the weights and the bias to be finite, unquantized constants"
    return "has no kernel for this op"


def require_integer_kernels(module: ModuleOp) -> None:
    """Raise an UnsupportedError if the .tflite file of `module` would have a float kernel."""
    from opt_tool.targets.litert.emitters.model import encode_functions

    legalized_module = formats.get_target("tflite").legalize_module(module)
    for subgraph in encode_functions({"main": signature.get_main_function(legalized_module)}):
        for operator in subgraph.operators:
            has_float_output = any(is_float(tensor.dtype) for tensor in operator.outputs)
            if has_float_output and operator.opcode != "DEQUANTIZE":
                raise UnsupportedError(
                    f"int8-full would need a float {operator.opcode} operator; {_FALLBACK_HINT}",
                    subgraph.source_ops.get(operator.outputs[0]),
                )
