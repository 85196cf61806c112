"""Avoids the saturation of ONNX Runtime's uint8 by int8 kernels.

On x86 processors without VNNI, these kernels add pairs of products in 16 bits, which deviates from
the ONNX specification. The kernels for uint8 weights are exact.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnx

_WEIGHT_INDICES_BY_OP_TYPE = {
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "QGemm": (3, 5),
    "MatMulInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
}
"""Maps each operator to the input indices of its weights and of their zero point."""


_UINT8, _INT8 = 2, 3  # in TensorProto.DataType
_MAX_MODEL_BYTES = 1 << 30  # above this size, the converted model may not be serializable


def avoid_saturation(source: Path | bytes) -> Path | bytes:
    """Return `source`, or a copy with uint8 weights if it may use a saturating kernel."""
    if isinstance(source, Path) and source.stat().st_size > _MAX_MODEL_BYTES:
        return source
    model_bytes = source.read_bytes() if isinstance(source, Path) else source
    if not any(
        name_fragment in model_bytes
        for name_fragment in (b"QLinear", b"QGemm", b"MatMulInt", b"QuantizeMatMul")
    ):
        return source
    import onnx

    model = onnx.load_model_from_string(model_bytes)
    if any(tensor.external_data for tensor in model.graph.initializer):
        return source
    convert_weights_to_uint8(model)
    return model.SerializeToString()


def convert_weights_to_uint8(model: onnx.ModelProto) -> None:
    """Add 128 to the int8 weights in the main graph of `model`, where the activation is uint8."""
    from onnx import numpy_helper

    graph = model.graph
    initializers_by_name = {tensor.name: tensor for tensor in graph.initializer}
    signed_names = {
        name for name, tensor in initializers_by_name.items() if tensor.data_type == _INT8
    }
    unsigned_names = _find_unsigned_values(graph, initializers_by_name)
    converted_names = set[str]()
    for node in graph.node:
        if node.op_type not in _WEIGHT_INDICES_BY_OP_TYPE:
            continue
        input_indices = _WEIGHT_INDICES_BY_OP_TYPE[node.op_type]
        input_names = [*node.input, *[""] * max(input_indices)]
        weights_name, zero_point_name = (input_names[index] for index in input_indices)
        input_zero_point_name = input_names[4 if node.op_type == "MatMulIntegerToFloat" else 2]
        is_activation_unsigned = node.op_type == "DynamicQuantizeMatMul" or bool(
            {input_names[0], input_zero_point_name} & unsigned_names
        )
        if (
            not is_activation_unsigned
            or not {weights_name, zero_point_name or weights_name} <= signed_names
        ):
            continue
        node.input.extend([""] * (max(input_indices) + 1 - len(node.input)))
        for index, name in zip(input_indices, (weights_name, zero_point_name)):
            node.input[index] = unsigned_name = f"{name}:uint8"
            if unsigned_name not in converted_names:
                converted_names.add(unsigned_name)
                signed_array = (
                    numpy_helper.to_array(initializers_by_name[name]) if name else np.int8(0)
                )
                unsigned_array = np.asarray(signed_array.view(np.uint8) ^ 0x80)
                graph.initializer.append(numpy_helper.from_array(unsigned_array, unsigned_name))


def _find_unsigned_values(
    graph: onnx.GraphProto, initializers_by_name: dict[str, onnx.TensorProto]
) -> set[str]:
    """Return the names of the uint8 inputs, initializers and DynamicQuantizeLinear results."""
    return {
        *(name for name, tensor in initializers_by_name.items() if tensor.data_type == _UINT8),
        *(value.name for value in graph.input if value.type.tensor_type.elem_type == _UINT8),
        *(node.output[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"),
    }
