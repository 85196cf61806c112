"""The kernels that ONNX Runtime executes for a model, and their number of multiply-adds."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import Arrays
from runtimes import create_onnx_session


@dataclass(frozen=True)
class KernelCall:
    op_type: str
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    output_bytes: int


def profile_kernels(onnx_path: Path, feeds: Arrays) -> list[KernelCall]:
    """Run the unoptimized model on `feeds`, which resolves dynamic shapes and control flow."""
    with tempfile.TemporaryDirectory() as profile_directory:
        session = create_onnx_session(onnx_path, Path(profile_directory, "profile"))
        session.run(None, feeds)
        trace_events = json.loads(Path(session.end_profiling()).read_bytes())
    return [
        _parse_kernel_call(event["args"])
        for event in trace_events
        if event["name"].endswith("_kernel_time")
    ]


def _parse_kernel_call(event_arguments: dict[str, Any]) -> KernelCall:
    input_shapes, output_shapes = (
        [shape for shape_by_dtype in event_arguments[key] for shape in shape_by_dtype.values()]
        for key in ("input_type_shape", "output_type_shape")
    )
    output_bytes = int(event_arguments["output_size"])
    return KernelCall(event_arguments["op_name"], input_shapes, output_shapes, output_bytes)


def count_multiply_adds(onnx_path: Path, feeds: Arrays) -> int:
    """Count the multiply-adds of the convolutions, matrix products and recurrent layers."""
    return sum(map(_count_kernel_multiply_adds, profile_kernels(onnx_path, feeds)))


def _count_kernel_multiply_adds(kernel: KernelCall) -> int:
    match kernel.op_type, kernel.input_shapes, kernel.output_shapes:
        case "Conv", [_, weights_shape, *_], [output_shape]:
            return math.prod(output_shape) * math.prod(weights_shape[1:])
        case "ConvTranspose", [input_shape, weights_shape, *_], _:
            return math.prod(input_shape) * math.prod(weights_shape[1:])
        case "MatMul", [lhs_shape, _], [output_shape]:
            return math.prod(output_shape) * lhs_shape[-1]
        case "Gemm", [lhs_shape, *_], [output_shape]:
            return math.prod(lhs_shape) * output_shape[-1]
        case "Attention", [query_shape, key_shape, *_], [output_shape, *_]:
            return (math.prod(query_shape) + math.prod(output_shape)) * key_shape[-2]
        case "LSTM" | "GRU" | "RNN", [input_shape, weights_shape, recurrence_shape, *_], _:
            weight_count = math.prod(weights_shape) + math.prod(recurrence_shape)
            return math.prod(input_shape[:-1]) * weight_count
        case _:
            return 0
