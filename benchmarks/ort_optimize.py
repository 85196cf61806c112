"""ONNX Runtime's optimizer as a command: ort_optimize.py INPUT OUTPUT [SYMBOL=SIZE...]

Its channels-last transformer runs only for providers that are not in the CPU package. The basic
level has the same transpose optimizer, and is the highest that writes standard ONNX.
"""

import sys

import onnxruntime as ort

if __name__ == "__main__":
    input_path, output_path, *size_arguments = sys.argv[1:]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = output_path
    options.intra_op_num_threads = 1
    # Packing weights for the kernels is not part of optimizing the graph.
    options.add_session_config_entry("session.disable_prepacking", "1")
    for size_argument in size_arguments:
        symbol, _, size = size_argument.rpartition("=")
        options.add_free_dimension_override_by_name(symbol, int(size))
    ort.InferenceSession(input_path, options, providers=["CPUExecutionProvider"])
