"""Writing subgraphs as a .tflite file.

Constants are not copied into the flatbuffer builder. A flatbuffer's offsets point forward, so the
constants' vectors can follow the tables, and are streamed to the file without a copy.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from struct import pack
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated

from opt_tool.dialects.core.constants.mmap import iterate_chunks
from opt_tool.dialects.core.tensors import Array, get_dtype_name
from opt_tool.targets.litert.graph import Operator, Quantization, Subgraph, Tensor
from opt_tool.targets.litert.operator_versions import get_min_runtime_version, get_operator_version

schema: Any = schema_py_generated  # generated without annotations

_BUFFER_ALIGNMENT = 16
_TRAILING_PADDING_BYTES = 16  # XNNPACK's kernels may read this many bytes past a tensor
_MAX_FLATBUFFER_BYTES = (1 << 31) - (1 << 27)  # reserves 128 MiB for the tables
_MAX_DEPRECATED_BUILTIN_CODE = 127
_RUNTIME_VERSION_BYTES = 16

_OPTIONS_TABLE_NAMES = {
    "ARG_MAX": "ArgMax",
    "ARG_MIN": "ArgMin",
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "MAX_POOL_2D": "Pool2D",
    **dict.fromkeys(("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL"), "Random"),
    **dict.fromkeys(
        ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"),
        "Reducer",
    ),
}
"""The options tables that are not named after their operators."""


def write_model(subgraphs: Sequence[Subgraph], file: BinaryIO) -> None:
    """Write `subgraphs` to `file`. Each subgraph with a `signature_key` gets a signature."""
    writer = _ModelWriter(subgraphs)
    file.write(writer.build_tables())
    end_offset = 0
    for array, array_offset in zip(writer.buffer_arrays, writer.array_offsets):
        byte_count = _get_buffer_byte_count(array)
        file.write(
            bytes(array_offset - end_offset - 4)
            + pack("<I", min(byte_count, _MAX_FLATBUFFER_BYTES))
        )
        chunks = (
            [_pack_int4(array)] if get_dtype_name(array.dtype) == "int4" else iterate_chunks(array)
        )
        file.writelines(chunk.view(np.uint8).data for chunk in chunks)
        end_offset = array_offset + byte_count
    file.write(bytes(_TRAILING_PADDING_BYTES))


def _get_buffer_byte_count(array: Array) -> int:
    return -(-array.size // 2) if get_dtype_name(array.dtype) == "int4" else array.nbytes


def _get_memory_key(array: Array) -> Hashable:
    """Return a key that is equal for views with the same memory and element order."""
    view = array.reshape(-1) if array.flags.c_contiguous else array.squeeze()
    return view.ctypes.data, view.dtype, view.shape, view.strides


def _get_content_key(array: Array) -> Hashable:
    """Return a key that is equal for arrays with the same dtype and elements."""
    from hashlib import sha256

    digest = sha256()
    for chunk in iterate_chunks(array):
        digest.update(chunk.view(np.uint8).data)
    return array.dtype, digest.digest()


def _pack_int4(array: Array) -> Array:
    """Pack `array` into two elements per byte, with the even-indexed element in the low 4 bits."""
    elements = array.view(np.uint8).ravel()
    packed_bytes: Array = elements[::2] & 0xF
    packed_bytes[: array.size // 2] |= elements[1::2] << 4
    return packed_bytes


def _index_tensors(graph: Subgraph) -> dict[Tensor, int]:
    used_tensors = (
        tensor
        for op in graph.operators
        for operand in (*op.inputs, *op.outputs)
        if operand is not None
        for tensor in (operand, operand.block_scales)
        if tensor is not None
    )
    return {
        tensor: index
        for index, tensor in enumerate(
            dict.fromkeys((*graph.inputs, *used_tensors, *graph.outputs))
        )
    }


def _make_unique_names(tensors: Sequence[Tensor]) -> dict[Tensor, str]:
    """Assign unique names to `tensors`. Duplicate and empty names get a numeric suffix."""
    tensors_by_name = {tensor.name: tensor for tensor in reversed(tensors) if tensor.name}
    names_by_tensor = {tensor: name for name, tensor in tensors_by_name.items()}
    suffixes = count()
    for tensor in tensors:
        while tensor not in names_by_tensor:
            name = f"{tensor.name or 't'}_{next(suffixes)}"
            if name not in tensors_by_name:
                names_by_tensor[tensor] = name
    return names_by_tensor


class _ModelWriter:
    def __init__(self, subgraphs: Sequence[Subgraph]):
        self.builder = flatbuffers.Builder(1 << 16)
        self.tensor_indices_by_graph = {graph: _index_tensors(graph) for graph in subgraphs}
        self.signature_graphs_by_index = {
            i: graph for i, graph in enumerate(subgraphs) if graph.signature_key
        }
        ports = [
            port
            for graph in self.signature_graphs_by_index.values()
            for port in (*graph.inputs, *graph.outputs)
        ]
        self.names_by_tensor = _make_unique_names(
            [
                *ports,
                *(
                    tensor
                    for tensors in self.tensor_indices_by_graph.values()
                    for tensor in tensors
                ),
            ]
        )
        # Port names must be unique only within one signature.
        for graph in self.signature_graphs_by_index.values():
            self.names_by_tensor |= _make_unique_names([*graph.inputs, *graph.outputs])
        self.indices_by_operator_code: dict[tuple[str, int], int] = {}
        self.offsets_by_key: dict[Hashable, int] = {}
        self.buffer_arrays: list[Array] = []
        self.buffer_indices_by_tensor: dict[Tensor, int] = {}
        buffer_indices_by_key: dict[Hashable, int] = {}
        for tensor in (
            tensor for tensors in self.tensor_indices_by_graph.values() for tensor in tensors
        ):
            if tensor.data is not None and tensor.data.size:
                if (memory_key := _get_memory_key(tensor.data)) not in buffer_indices_by_key:
                    content_key = (
                        _get_content_key(tensor.data)
                        if len(self.signature_graphs_by_index) > 1
                        else memory_key
                    )
                    if content_key not in buffer_indices_by_key:
                        self.buffer_arrays.append(tensor.data)
                    buffer_indices_by_key[memory_key] = buffer_indices_by_key.setdefault(
                        content_key, len(self.buffer_arrays)
                    )
                self.buffer_indices_by_tensor[tensor] = buffer_indices_by_key[memory_key]
        self.array_offsets: list[int] = []
        """The offset of each of `buffer_arrays` from the end of the tables."""
        self.data_byte_count = 0
        for array in self.buffer_arrays:
            self.array_offsets.append(
                -(-(self.data_byte_count + 4) // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT
            )
            self.data_byte_count = self.array_offsets[-1] + _get_buffer_byte_count(array)

    def build_tables(self) -> bytearray:
        builder = self.builder
        builder.Prep(_BUFFER_ALIGNMENT, 0)
        external_buffers: list[tuple[int, int]] = []
        buffers = [self._build_table("Buffer")]
        for array, array_offset in zip(self.buffer_arrays, self.array_offsets):
            schema.BufferStart(builder)
            if array_offset + _get_buffer_byte_count(array) <= _MAX_FLATBUFFER_BYTES:
                builder.Prep(4, 0)
                # Field 0 is `data`, whose vector follows the tables.
                builder.PrependUint32Slot(0, builder.Offset() + array_offset, 0)
            else:
                # The array is beyond the range of a 32-bit offset, so store its file offset.
                schema.BufferAddSize(builder, _get_buffer_byte_count(array))
                schema.BufferAddOffset(builder, 1)
                external_buffers.append((builder.Offset(), array_offset))
            buffers.append(schema.BufferEnd(builder))
        subgraphs = [self._build_subgraph(graph) for graph in self.tensor_indices_by_graph]
        runtime_version = (
            get_min_runtime_version(self.indices_by_operator_code)
            .encode()
            .ljust(_RUNTIME_VERSION_BYTES, b"\0")
        )
        metadata = self._build_table(
            "Metadata", Name=builder.CreateString("min_runtime_version"), Buffer=len(buffers)
        )
        builder.Prep(_BUFFER_ALIGNMENT, _RUNTIME_VERSION_BYTES)
        buffers.append(self._build_table("Buffer", Data=builder.CreateByteVector(runtime_version)))
        model = self._build_table(
            "Model",
            Version=3,
            OperatorCodes=self._build_offset_vector(
                [
                    self._build_operator_code(*operator_code)
                    for operator_code in self.indices_by_operator_code
                ]
            ),
            Subgraphs=self._build_offset_vector(subgraphs),
            Description=builder.CreateString("opt-tool"),
            Buffers=self._build_offset_vector(buffers),
            Metadata=self._build_offset_vector([metadata]),
            SignatureDefs=self._build_offset_vector(
                [
                    self._build_signature(*signature)
                    for signature in self.signature_graphs_by_index.items()
                ]
            ),
        )
        builder.Finish(model, b"TFL3")
        table_bytes = bytearray(builder.Output())
        for field_offset, array_offset in external_buffers:
            table_bytes[len(table_bytes) - field_offset : len(table_bytes) - field_offset + 8] = (
                pack("<Q", len(table_bytes) + array_offset)
            )
        return table_bytes

    def _build_table(self, table_name: str, **fields: Any) -> int:
        getattr(schema, f"{table_name}Start")(self.builder)
        for field_name, value in fields.items():
            if value:
                getattr(schema, f"{table_name}Add{field_name}")(self.builder, value)
        return int(self.builder.EndObject())

    def _get_or_build_object(self, key: Hashable, build_object: Callable[[], int]) -> int:
        if key not in self.offsets_by_key:
            self.offsets_by_key[key] = build_object()
        return self.offsets_by_key[key]

    def _build_vector(self, elements: Sequence[float], dtype: str = "<i4") -> int:
        key = (dtype, *elements)
        return self._get_or_build_object(
            key, lambda: self.builder.CreateNumpyVector(np.array(elements, dtype))
        )

    def _build_offset_vector(self, table_offsets: Sequence[int]) -> int:
        self.builder.Prep(4, 0)
        first_element_offset = self.builder.Offset() + 4 * len(table_offsets)
        relative_offsets = (
            first_element_offset
            - 4 * np.arange(len(table_offsets))
            - np.array(table_offsets, np.int64)
        )
        return int(self.builder.CreateNumpyVector(relative_offsets.astype("<u4")))

    def _build_operator_code(self, opcode: str, version: int) -> int:
        builtin_code = getattr(schema.BuiltinOperator, opcode)
        return self._build_table(
            "OperatorCode",
            BuiltinCode=builtin_code,
            DeprecatedBuiltinCode=min(builtin_code, _MAX_DEPRECATED_BUILTIN_CODE),
            Version=version,
        )

    def _build_subgraph(self, graph: Subgraph) -> int:
        tensor_indices = self.tensor_indices_by_graph[graph]
        return self._build_table(
            "SubGraph",
            Tensors=self._build_offset_vector(
                [self._build_tensor(tensor, tensor_indices) for tensor in tensor_indices]
            ),
            Inputs=self._build_vector([tensor_indices[tensor] for tensor in graph.inputs]),
            Outputs=self._build_vector([tensor_indices[tensor] for tensor in graph.outputs]),
            Operators=self._build_offset_vector(
                [self._build_operator(op, tensor_indices) for op in graph.operators]
            ),
            Name=self.builder.CreateString(graph.name),
        )

    def _build_tensor(self, tensor: Tensor, tensor_indices: dict[Tensor, int]) -> int:
        shape, quantization = tensor.shape, tensor.quantization
        return self._build_table(
            "Tensor",
            Shape=self._build_vector([1 if size is None else size for size in shape]),
            ShapeSignature=None in shape
            and self._build_vector([-1 if size is None else size for size in shape]),
            Buffer=self.buffer_indices_by_tensor.get(tensor, 0),
            Name=self.builder.CreateString(self.names_by_tensor[tensor]),
            Quantization=self._build_block_quantization(tensor, tensor_indices)
            or (
                quantization
                and self._get_or_build_object(
                    quantization, lambda: self._build_quantization(quantization)
                )
            ),
            Type=getattr(schema.TensorType, get_dtype_name(tensor.dtype).upper()),
            HasRank=not shape,
        )

    def _build_quantization(self, quantization: Quantization) -> int:
        return self._build_table(
            "QuantizationParameters",
            Scale=self._build_vector(quantization.scales, "<f4"),
            ZeroPoint=self._build_vector(quantization.zero_points, "<i8"),
            QuantizedDimension=quantization.axis,
        )

    def _build_block_quantization(self, tensor: Tensor, tensor_indices: dict[Tensor, int]) -> int:
        """Build the quantization table of a blockwise `tensor`. Returns 0 for any other tensor."""
        if (scales := tensor.block_scales) is None:
            return 0
        blockwise_table = self._build_table(
            "BlockwiseQuantization",
            Scales=tensor_indices[scales],
            ZeroPoints=-1,
            BlockSize=tensor.static_shape[-1] // scales.static_shape[-1],
        )
        return self._build_table(
            "QuantizationParameters",
            DetailsType=schema.QuantizationDetails.BlockwiseQuantization,
            Details=blockwise_table,
        )

    def _build_operator(self, op: Operator, tensor_indices: dict[Tensor, int]) -> int:
        option_fields = {}
        if op.options:
            table_prefix = _OPTIONS_TABLE_NAMES.get(op.opcode) or op.opcode.title().replace("_", "")
            table_name = f"{table_prefix}Options"
            options_table = self._get_or_build_object(
                (table_name, *op.options.items()),
                lambda: self._build_options(table_name, op.options),
            )
            option_fields = {
                "BuiltinOptions": options_table,
                "BuiltinOptionsType": getattr(schema.BuiltinOptions, table_name),
            }
        return self._build_table(
            "Operator",
            OpcodeIndex=self.indices_by_operator_code.setdefault(
                (op.opcode, get_operator_version(op)), len(self.indices_by_operator_code)
            ),
            Inputs=self._build_vector(
                [-1 if tensor is None else tensor_indices[tensor] for tensor in op.inputs]
            ),
            Outputs=self._build_vector([tensor_indices[tensor] for tensor in op.outputs]),
            **option_fields,
        )

    def _build_options(self, table_name: str, fields: dict[str, Any]) -> int:
        return int(getattr(schema, f"{table_name}T")(**fields).Pack(self.builder))

    def _build_signature(self, subgraph_index: int, graph: Subgraph) -> int:
        def build_tensor_maps(tensors: list[Tensor]) -> int:
            tensor_indices, create_string = (
                self.tensor_indices_by_graph[graph],
                self.builder.CreateString,
            )
            return self._build_offset_vector(
                [
                    self._build_table(
                        "TensorMap",
                        Name=create_string(tensor.name),
                        TensorIndex=tensor_indices[tensor],
                    )
                    for tensor in tensors
                ]
            )

        return self._build_table(
            "SignatureDef",
            Inputs=build_tensor_maps(graph.inputs),
            Outputs=build_tensor_maps(graph.outputs),
            SignatureKey=self.builder.CreateString(graph.signature_key),
            SubgraphIndex=subgraph_index,
        )
