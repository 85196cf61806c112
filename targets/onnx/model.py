"""Export of a module as an in-memory ModelProto or an `.onnx` file."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from xdsl.dialects.builtin import ModuleOp

from opt_tool.dialects import signature
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import Array, get_element_type
from opt_tool.dialects.onnx import metadata
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.protos import (
    get_stored_byte_count,
    iterate_raw_chunks,
    pb,
    write_tensor,
    write_tensor_header,
)
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.wire import encode_field_header
from opt_tool.targets.files import open_atomic
from opt_tool.targets.onnx import opsets
from opt_tool.targets.onnx.graphs import GraphExporter

type Weights = Sequence[tuple[str, Array]]

MAX_EMBEDDED_BYTES = (1 << 31) - (1 << 20)  # a protobuf message must be smaller than 2 GiB
_EXTERNAL_DATA_ALIGNMENT = 4096  # so that a runtime can memory-map each tensor


def export_model(module: ModuleOp) -> pb.ModelProto:
    model, weights = _export_without_weights(module)
    for name, array in weights:
        write_tensor(model.graph.initializer.add(name=name), array)
    return model


def write_model(module: ModuleOp, path: Path) -> None:
    """Write `module` to `path`. Above MAX_EMBEDDED_BYTES, weights are written to `path`.data."""
    model, weights = _export_without_weights(module)
    if (
        model.ByteSize() + sum(_get_byte_size(array) + len(name) + 64 for name, array in weights)
        <= MAX_EMBEDDED_BYTES
    ):
        with open_atomic(path) as file:
            _write_with_embedded_weights(model, weights, file)
        return
    data_path = path.with_name(f"{path.name}.data")
    with open_atomic(path) as file, open_atomic(data_path) as data_file:
        _write_external_weights(model, weights, data_file, data_path.name)
        file.write(model.SerializeToString())
        file.flush()  # detect a full disk before either file is replaced


def _export_without_weights(module: ModuleOp) -> tuple[pb.ModelProto, Weights]:
    if signature.is_lowered(signature.get_main_function(module)):
        from opt_tool.transforms.raising import raise_module

        module = raise_module(module)
    function = signature.get_main_function(module)
    if any(port.shape is None for port in signature.get_outputs(function)):
        function = function.clone()
        ShapeAnalysis(function)  # ONNX requires ranked outputs, which handwritten IR may omit
    ops = [op for op in function.walk() if isinstance(op, OnnxOp)]
    opset = opsets.select_downgrade_opset(ops)
    if opset is not None or any(map(opsets.has_runtime_defect, ops)):
        from opt_tool.targets.onnx.decompositions import decompose_ops_for_export

        function = function.clone()
        decompose_ops_for_export(function, opset)
    exporter = GraphExporter(function)
    model = pb.ModelProto(producer_name="opt-tool", ir_version=exporter.ir_version)
    model.graph.name = function.sym_name.data
    _write_metadata(module, model)
    exporter.export_main_graph(model.graph)
    for domain, version in {"": exporter.opset, **exporter.domain_versions}.items():
        model.opset_import.add(domain=domain, version=version)
    return model, exporter.weights


def _write_metadata(module: ModuleOp, model: pb.ModelProto) -> None:
    for name, attribute in module.attributes.items():
        try:
            if name == metadata.GRAPH_NAME:
                model.graph.name = decode_attribute(attribute) or model.graph.name
            elif name == metadata.METADATA_PROPS:
                for key, value in decode_attribute(attribute):
                    model.metadata_props.add(key=key, value=value)
            elif name in metadata.MODEL_FIELD_BY_ATTRIBUTE_NAME:
                setattr(
                    model, metadata.MODEL_FIELD_BY_ATTRIBUTE_NAME[name], decode_attribute(attribute)
                )
        except TypeError, ValueError:
            raise InputError(f"the module's attribute '{name}' is malformed") from None


def _get_byte_size(array: Array) -> int:
    return get_stored_byte_count(get_element_type(array.dtype), array.size)


def _write_with_embedded_weights(model: pb.ModelProto, weights: Weights, file: BinaryIO) -> None:
    """Write `model`, then stream `weights` to `file`. Protobuf fields may be in any order."""
    initializer_headers = []
    for name, array in weights:
        tensor = pb.TensorProto(name=name)
        write_tensor_header(tensor, array)
        tensor_prefix = tensor.SerializeToString() + encode_field_header(
            tensor.RAW_DATA_FIELD_NUMBER, _get_byte_size(array)
        )
        tensor_size = len(tensor_prefix) + _get_byte_size(array)
        initializer_headers.append(
            encode_field_header(pb.GraphProto.INITIALIZER_FIELD_NUMBER, tensor_size) + tensor_prefix
        )
    graph_bytes = model.graph.SerializeToString()
    model.ClearField("graph")
    graph_size = (
        len(graph_bytes)
        + sum(map(len, initializer_headers))
        + sum(_get_byte_size(array) for _, array in weights)
    )
    file.writelines(
        (
            model.SerializeToString(),
            encode_field_header(model.GRAPH_FIELD_NUMBER, graph_size),
            graph_bytes,
        )
    )
    for header, (_, array) in zip(initializer_headers, weights):
        file.write(header)
        file.writelines(iterate_raw_chunks(array))


def _write_external_weights(
    model: pb.ModelProto, weights: Weights, file: BinaryIO, file_name: str
) -> None:
    offset = 0
    for name, array in weights:
        offset += file.write(bytes(-offset % _EXTERNAL_DATA_ALIGNMENT))
        tensor = model.graph.initializer.add(name=name, data_location=pb.TensorProto.EXTERNAL)
        write_tensor_header(tensor, array)
        for key, value in (
            ("location", file_name),
            ("offset", offset),
            ("length", _get_byte_size(array)),
        ):
            tensor.external_data.add(key=key, value=str(value))
        file.writelines(iterate_raw_chunks(array))
        offset += _get_byte_size(array)
