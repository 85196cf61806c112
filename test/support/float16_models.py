"""Conversion of test models to float16, which ONNX text can only express as bit patterns."""

import numpy as np
from onnx import TensorProto, numpy_helper


def convert_to_float16(model):
    """Convert the float32 inputs and initializers of `model` to float16, in place."""
    for graph_input in model.graph.input:
        if graph_input.type.tensor_type.elem_type == TensorProto.FLOAT:
            graph_input.type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model
