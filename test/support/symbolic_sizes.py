"""Helpers that compare one .tflite file with ONNX Runtime at several input sizes."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import opt_tool
from opt_tool.dialects import signature
from opt_tool.dialects.onnx.runtime import create_onnx_runner

_OP_RESOLVER_TYPES = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def create_reference_runner(directory, proto):
    (path := directory / "model.onnx").write_bytes(proto.SerializeToString())
    return create_onnx_runner(path)


def assert_outputs_match_at_sizes(directory, proto, cases, io="keep"):
    """Check each (inputs, expected outputs) pair of `cases`, with and without XNNPACK.

    One interpreter runs all cases, which detects stale sizes from an earlier case.
    """
    model = opt_tool.compile(opt_tool.load(proto), f"layout-nhwc{{io={io}}}")
    opt_tool.save(model, path := directory / "model.tflite")
    function = signature.get_main_function(model.module)
    perm_by_input_name = {port.name: port.perm for port in signature.get_inputs(function)}
    perm_by_output_name = {port.name: port.perm for port in signature.get_outputs(function)}
    for resolver_type in _OP_RESOLVER_TYPES:
        interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver_type)
        signature_runner = interpreter.get_signature_runner()
        for feeds, expected_outputs in cases:
            transposed_feeds = {
                name: array.transpose(perm_by_input_name[name]).copy()
                for name, array in feeds.items()
            }
            error_context = (
                f"{resolver_type.name}, shapes {[array.shape for array in feeds.values()]}"
            )
            for name, actual_array in signature_runner(**transposed_feeds).items():
                expected_array = np.transpose(expected_outputs[name], perm_by_output_name[name])
                max_magnitude = np.abs(
                    expected_array[np.isfinite(expected_array)], dtype=float
                ).max(initial=1)
                tolerance = 1e-4 * max_magnitude if expected_array.dtype.kind == "f" else 0
                np.testing.assert_allclose(
                    actual_array,
                    expected_array,
                    rtol=0,
                    atol=tolerance,
                    strict=True,
                    err_msg=error_context,
                )
    return path
