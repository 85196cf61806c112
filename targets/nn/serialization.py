"""The records of a version-20 .nn file, and their binary encoding."""

import re
import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import numpy as np

from opt_tool.dialects.core.constants.mmap import iterate_chunks
from opt_tool.dialects.core.tensors import Array

FORMAT_VERSION = 20
MAX_WEIGHT_BYTES = (1 << 31) - 1
NON_BMP_PATTERN = re.compile("[\ud800-\udfff\U00010000-\U0010ffff]")
"""Matches a character of two UTF-16 code units, for which Unity can read past the string."""


@dataclass(eq=False)
class Tensor:
    """A model input, or the result of a layer."""

    name: str


@dataclass(eq=False)
class LayerRecord(Tensor):
    """A layer and its result. The meaning of the numeric fields depends on `type`."""

    type: int
    inputs: Sequence[Tensor] = ()
    datasets: Sequence[Array] = ()
    activation: int = 0
    pad: Sequence[int] = ()
    stride: Sequence[int] = ()
    pool: Sequence[int] = ()
    axis: int = -1
    alpha: float = 1
    beta: float = 0


class StateRecord(NamedTuple):
    """Barracuda's record of a recurrent state: an output that is copied to an input."""

    shape: Sequence[int]
    input_name: str
    output_name: str


@dataclass
class Network:
    inputs: dict[str, Sequence[int]]
    outputs: list[str]
    states: list[StateRecord]
    layers: list[LayerRecord]
    is_float16: bool = False
    producer: tuple[str, str, str] = ("", "", "")
    """The source format, its version and the name of the converter."""
    warnings: list[tuple[str, str]] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        element_count = sum(array.size for layer in self.layers for array in layer.datasets)
        return element_count * (2 if self.is_float16 else 4)


def escape_non_bmp_characters(text: str) -> str:
    return NON_BMP_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def _encode_int(value: int) -> bytes:
    return struct.pack("<i", value)


def _encode_ints(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values) + 1}i", len(values), *values)


def _encode_string(text: str) -> bytes:
    text = escape_non_bmp_characters(text)
    return _encode_int(len(text)) + text.encode()


def _encode_list[T](items: Collection[T], encode_item: Callable[[T], bytes]) -> bytes:
    return _encode_int(len(items)) + b"".join(map(encode_item, items))


def _encode_string_pairs(pairs: Collection[tuple[str, str]]) -> bytes:
    return _encode_list(
        pairs, lambda string_pair: _encode_string(string_pair[0]) + _encode_string(string_pair[1])
    )


def _encode_state_record(state: StateRecord) -> bytes:
    return (
        _encode_ints(state.shape)
        + _encode_string(state.input_name)
        + _encode_string(state.output_name)
    )


def _encode_header(network: Network) -> bytes:
    element_offset, item_size = 0, 2 if network.is_float16 else 4

    def encode_layer(layer: LayerRecord) -> bytes:
        nonlocal element_offset
        fields = [
            _encode_string(layer.name),
            struct.pack("<4i", layer.type, layer.activation, 0, 0),
            *map(_encode_ints, (layer.pad, layer.stride, layer.pool)),
            struct.pack("<iffi", layer.axis, layer.alpha, layer.beta, 0),
            _encode_list(layer.inputs, lambda tensor: _encode_string(tensor.name)),
            _encode_int(len(layer.datasets)),
        ]
        for index, array in enumerate(layer.datasets):
            dataset_location = struct.pack("<qii", element_offset, item_size, array.size)
            fields += [
                _encode_string(f"{layer.name}/{index}"),
                _encode_ints(array.shape),
                dataset_location,
            ]
            element_offset += array.size
        return b"".join(fields)

    return b"".join(
        [
            struct.pack("<q", FORMAT_VERSION),
            _encode_list(
                network.inputs.items(), lambda port: _encode_string(port[0]) + _encode_ints(port[1])
            ),
            _encode_list(network.outputs, _encode_string),
            _encode_list(network.states, _encode_state_record),
            _encode_list(network.layers, encode_layer),
            _encode_int(network.is_float16),
        ]
    )


def write_network(network: Network, file: BinaryIO) -> None:
    """Write `network` to `file`. Weights are converted in chunks, to bound memory use."""
    header, dtype = _encode_header(network), np.dtype("<f2" if network.is_float16 else "<f4")
    file.write(header + bytes(16 - len(header) % 16))
    for layer in network.layers:
        for array in layer.datasets:
            for chunk in iterate_chunks(array):
                file.write(chunk.astype(dtype, copy=False).data)
    file.write(b"".join(map(_encode_string, network.producer)))
    file.write(
        _encode_string_pairs(network.warnings) + _encode_string_pairs(network.metadata.items())
    )
