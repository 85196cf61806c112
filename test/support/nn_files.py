"""A reader for version-20 .nn files that shares no code with the writer."""

import codecs
import io
import struct
from types import SimpleNamespace

import numpy as np


class _BinaryReader(io.BytesIO):
    def read_number(self, format_code="i"):
        return struct.unpack(f"<{format_code}", self.read(struct.calcsize(format_code)))[0]

    def read_list(self, read_element):
        return [read_element() for _ in range(self.read_number())]

    def read_ints(self):
        return self.read_list(self.read_number)

    def read_string(self):
        utf16_length, decoder, decoded_text = (
            self.read_number(),
            codecs.getincrementaldecoder("utf-8")(),
            "",
        )
        while len(decoded_text.encode("utf-16-le")) < 2 * utf16_length:
            decoded_text += decoder.decode(self.read(1))
        return decoded_text

    def read_string_pair(self):
        return self.read_string(), self.read_string()

    def read_dataset(self):
        return SimpleNamespace(
            name=self.read_string(),
            shape=self.read_ints(),
            offset=self.read_number("q"),
            item_size=self.read_number(),
            length=self.read_number(),
        )

    def read_layer(self):
        layer = SimpleNamespace(
            name=self.read_string(), type=self.read_number(), activation=self.read_number()
        )
        assert self.read_ints() == self.read_ints() == []
        layer.pad, layer.stride, layer.pool = self.read_ints(), self.read_ints(), self.read_ints()
        layer.axis, layer.alpha, layer.beta = (
            self.read_number(),
            self.read_number("f"),
            self.read_number("f"),
        )
        assert self.read_ints() == []
        layer.inputs, layer.datasets = (
            self.read_list(self.read_string),
            self.read_list(self.read_dataset),
        )
        return layer


def read_nn_file(path):
    reader = _BinaryReader(path.read_bytes())
    model = SimpleNamespace(
        version=reader.read_number("q"),
        inputs=dict(reader.read_list(lambda: (reader.read_string(), reader.read_ints()))),
        outputs=reader.read_list(reader.read_string),
        memories=reader.read_list(lambda: (reader.read_ints(), *reader.read_string_pair())),
        layers=reader.read_list(reader.read_layer),
        dtype=np.dtype(["<f4", "<f2"][reader.read_number()]),
    )
    assert not any(reader.read(16 - reader.tell() % 16))
    datasets = [dataset for layer in model.layers for dataset in layer.datasets]
    weight_data = reader.read(sum(dataset.length for dataset in datasets) * model.dtype.itemsize)
    for dataset in datasets:
        elements = np.frombuffer(weight_data, model.dtype)[dataset.offset :][: dataset.length]
        dataset.array = elements.reshape(dataset.shape)
    model.producer = reader.read_string(), *reader.read_string_pair()
    model.warnings, model.metadata = (
        reader.read_list(reader.read_string_pair),
        dict(reader.read_list(reader.read_string_pair)),
    )
    assert not reader.read()
    model.types = [layer.type for layer in model.layers]
    return model
