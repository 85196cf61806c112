"""Removal of weights from a serialized model, so that protobuf never copies them.

The data of each tensor of at least `_MIN_STRIPPED_BYTES` is replaced by an external-data reference
to the data's byte range in the file.
"""

from opt_tool.dialects.onnx.protos import pb
from opt_tool.dialects.onnx.wire import LENGTH_DELIMITED, encode_field_header, read_varint

BYTE_RANGE_KEY = "opt_tool.span"
_MIN_STRIPPED_BYTES = 4096
_MAX_MESSAGE_DEPTH = 100  # protobuf's recursion limit
_BYTE_COUNT_BY_WIRE_TYPE = {1: 8, 5: 4}

# For each message type, the types of the fields that may contain tensors, by field number.
_CHILD_TYPES_BY_MESSAGE_TYPE = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DATA_TYPE_FIELD, _FLOAT_DATA_FIELD, _RAW_DATA_FIELD, _DATA_LOCATION_FIELD = 2, 4, 9, 14
_DATA_FIELDS = {_FLOAT_DATA_FIELD, 5, 6, 7, _RAW_DATA_FIELD, 10, 11, 13, _DATA_LOCATION_FIELD}


def strip_weights(model_data: memoryview) -> bytes:
    """Return the serialized ModelProto `model_data` with references in place of its weights.

    Raises IndexError or ValueError if `model_data` is malformed.
    """
    return b"".join(_strip_message(model_data, 0, len(model_data), "model", 0))


def _scan_fields(
    model_data: memoryview, offset: int, message_end: int, min_payload_size: int
) -> list[tuple[int, int, int, int]]:
    """Return (field number, start, payload start, end) per field.

    Fields whose payload is smaller than `min_payload_size` bytes are omitted.
    """
    fields = []
    while offset < message_end:
        field_start = offset
        tag, offset = (
            (model_data[offset], offset + 1)
            if model_data[offset] < 128
            else read_varint(model_data, offset)
        )
        if tag & 7 == LENGTH_DELIMITED:
            payload_size, offset = (
                (model_data[offset], offset + 1)
                if model_data[offset] < 128
                else read_varint(model_data, offset)
            )
        elif tag & 7 == 0:
            payload_size = read_varint(model_data, offset)[1] - offset
        elif tag & 7 in _BYTE_COUNT_BY_WIRE_TYPE:
            payload_size = _BYTE_COUNT_BY_WIRE_TYPE[tag & 7]
        else:
            raise ValueError(f"unknown wire type {tag & 7}")
        if payload_size >= min_payload_size:
            fields.append((tag >> 3, field_start, offset, offset + payload_size))
        offset += payload_size
    if offset != message_end:
        raise ValueError(f"a field ends at offset {offset}, after the message end {message_end}")
    return fields


def _strip_message(
    model_data: memoryview, offset: int, message_end: int, message_type: str, depth: int
) -> list[bytes | memoryview]:
    if message_type == "tensor":
        return _strip_tensor(model_data, offset, message_end)
    chunks: list[bytes | memoryview] = []
    for field_number, field_start, payload_start, field_end in _scan_fields(
        model_data, offset, message_end, _MIN_STRIPPED_BYTES
    ):
        if (
            field_number in _CHILD_TYPES_BY_MESSAGE_TYPE[message_type]
            and depth < _MAX_MESSAGE_DEPTH
        ):
            child_chunks = _strip_message(
                model_data,
                payload_start,
                field_end,
                _CHILD_TYPES_BY_MESSAGE_TYPE[message_type][field_number],
                depth + 1,
            )
            chunks += (
                model_data[offset:field_start],
                encode_field_header(field_number, sum(map(len, child_chunks))),
                *child_chunks,
            )
            offset = field_end
    chunks.append(model_data[offset:message_end])
    return chunks


def _strip_tensor(
    model_data: memoryview, offset: int, message_end: int
) -> list[bytes | memoryview]:
    fields = _scan_fields(model_data, offset, message_end, 0)
    data_fields = [field for field in fields if field[0] in _DATA_FIELDS]
    if (
        data_fields
        and data_fields[-1][0] == _DATA_LOCATION_FIELD
        and model_data[data_fields[-1][2]] == pb.TensorProto.DEFAULT
    ):
        data_fields.pop()  # `onnx.load` sets data_location=DEFAULT when it loads external data
    if len(data_fields) == 1:
        field_number, field_start, payload_start, field_end = data_fields[0]
        data_types = [model_data[field[2]] for field in fields if field[0] == _DATA_TYPE_FIELD]
        # A packed `float_data` field has the same bytes as `raw_data`.
        if field_number == _RAW_DATA_FIELD or (
            field_number == _FLOAT_DATA_FIELD and data_types == [pb.TensorProto.FLOAT]
        ):
            external_reference = pb.TensorProto(data_location=pb.TensorProto.EXTERNAL)
            external_reference.external_data.add(
                key=BYTE_RANGE_KEY, value=f"{payload_start}:{field_end}"
            )
            return [
                model_data[offset:field_start],
                model_data[field_end:message_end],
                external_reference.SerializeToString(),
            ]
    return [model_data[offset:message_end]]
