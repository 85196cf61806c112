"""Execution with ONNX Runtime, the reference implementation of the operators."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.schemas import NEWEST_OPSET

_CANDIDATE_OPSETS = range(NEWEST_OPSET, 20, -1)
_IR_VERSION = 10


def create_onnx_runner(model: Path | bytes) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a function that runs `model` with graph optimization disabled."""
    is_telemetry_configured = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Spin-waiting threads would slow other processes, and the NumPy code between runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    finally:
        if not is_telemetry_configured:
            del os.environ["ORT_DISABLE_TELEMETRY"]
    output_names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(output_names, session.run(None, dict(inputs))))


def evaluate_op(op: OnnxOp, operand_arrays: Sequence[Array | None]) -> list[Array | None]:
    """Evaluate the region-free `op` at the newest opset for which ONNX Runtime has a kernel."""
    from opt_tool.dialects.onnx.protos import pb, write_attribute, write_tensor

    model = pb.ModelProto(ir_version=_IR_VERSION)
    model.graph.name = op.op_type
    node, opset = model.graph.node.add(op_type=op.op_type), model.opset_import.add()
    node.input.extend("" if array is None else f"x{i}" for i, array in enumerate(operand_arrays))
    node.output.extend(f"y{i}" if op.get_optional_result(i) else "" for i in range(len(op.results)))
    for name, attribute in op.properties.items():
        node.attribute.append(write_attribute(name, op.schema.attributes[name].kind, attribute))
    for name, array in zip(node.input, operand_arrays):
        if array is not None:
            write_tensor(model.graph.initializer.add(name=name), array)
    for name in filter(None, node.output):
        model.graph.output.add(name=name)
    last_error_message = ""
    for opset_version in _CANDIDATE_OPSETS:
        opset.version = opset_version
        try:
            result_by_name = create_onnx_runner(model.SerializeToString())({})
            return [result_by_name.get(name) for name in node.output]
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            last_error_message = " ".join(str(error).split())[:200]
    raise UnsupportedError(f"ONNX Runtime cannot evaluate the op ({last_error_message})", op)
