"""Counts the bytes that a compiled model moves in transposes."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from kernel_profile import profile_kernels
from models import Arrays
from runtimes import LiteRTModel

TRANSPOSE_RESULT_PATTERN = re.compile(
    r'"(?:barracuda\.transpose|onnx\.Transpose)"\(.*-> \(?tensor<([^>,]*)'
)
SPATIAL_OP_PATTERN = re.compile(
    r"Conv|Pool|Resize|Upsample|(Instance|Group)Norm|Depth|LRN|GridSample|Roi"
)


def count_ir_bytes(generic_text: str) -> int:
    """Count the transposed bytes in `generic_text`. A dynamic dimension counts as 1."""
    byte_count = 0
    for type_text in TRANSPOSE_RESULT_PATTERN.findall(generic_text):
        *dim_sizes, element_type = type_text.split("x")
        width_match = re.search(r"\d+", element_type)
        item_size = max(int(width_match[0]) // 8, 1) if width_match else 8
        byte_count += item_size * math.prod(int(size) for size in dim_sizes if size.isdigit())
    return byte_count


def count_onnx_bytes(path: Path, feeds: Arrays) -> int:
    """Count the transposed bytes in a profiled run on `feeds`."""
    kernels = profile_kernels(path, feeds)
    return sum(kernel.output_bytes for kernel in kernels if kernel.op_type == "Transpose")


def count_tflite_bytes(path: Path, feeds: Arrays) -> int:
    """Count the bytes of TRANSPOSE, BATCH_MATMUL with adjX, and GATHER with permuting indices."""
    # The file's shapes can be placeholders, and a delegate does not update the actual shapes.
    runtime = LiteRTModel(path, use_xnnpack=False)
    runtime.run_inference(feeds)
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    opcodes = [
        max(opcode.builtinCode, opcode.deprecatedBuiltinCode) for opcode in model.operatorCodes
    ]
    byte_count = 0
    for graph_index, graph in enumerate(model.subgraphs):
        tensor_bytes = {
            tensor["index"]: math.prod(map(int, tensor["shape"]))
            * np.dtype(tensor["dtype"]).itemsize
            for tensor in runtime.interpreter.get_tensor_details(graph_index)
        }
        for op in graph.operators or []:
            match opcodes[op.opcodeIndex]:
                case schema.BuiltinOperator.TRANSPOSE:
                    is_transpose = True
                case schema.BuiltinOperator.BATCH_MATMUL:
                    is_transpose = op.builtinOptions is not None and op.builtinOptions.adjX
                case schema.BuiltinOperator.GATHER:
                    is_size_unchanged = tensor_bytes[op.inputs[0]] == tensor_bytes[op.outputs[0]]
                    indices_tensor = graph.tensors[op.inputs[1]]
                    is_transpose = is_size_unchanged and _is_permutation(model, indices_tensor)
                case _:
                    is_transpose = False
            if is_transpose:
                byte_count += tensor_bytes[op.inputs[0]]
    return byte_count


def _is_permutation(model: schema.ModelT, indices_tensor: schema.TensorT) -> bool:
    """Return whether `indices_tensor` is a constant permutation other than the identity."""
    buffer_data = model.buffers[indices_tensor.buffer].data
    if buffer_data is None:
        return False
    is_int64 = indices_tensor.type == schema.TensorType.INT64
    indices = np.frombuffer(bytes(buffer_data), np.int64 if is_int64 else np.int32)
    identity_indices = np.arange(indices.size)
    return np.array_equal(np.sort(indices), identity_indices) and not np.array_equal(
        indices, identity_indices
    )


def has_spatial_layers(path: Path) -> bool:
    """Return whether the model at `path` has an operator that matches SPATIAL_OP_PATTERN."""
    graphs = [onnx.load(path, load_external_data=False).graph]
    for graph in graphs:
        for node in graph.node:
            if SPATIAL_OP_PATTERN.search(node.op_type):
                return True
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return False
