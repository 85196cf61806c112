"""The subset of the protobuf wire format needed to read and write weights without copying."""

LENGTH_DELIMITED = 2


def read_varint(buffer: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset of the byte after the varint."""
    value = 0
    for shift in range(0, 70, 7):
        byte = buffer[offset]
        offset += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("varint is longer than 10 bytes")


def encode_field_header(field_number: int, byte_count: int) -> bytes:
    """Encode the tag and length prefix of a length-delimited field of `byte_count` bytes."""
    header = bytearray()
    for value in (field_number << 3 | LENGTH_DELIMITED, byte_count):
        while value >= 128:
            header.append(value & 127 | 128)
            value >>= 7
        header.append(value)
    return bytes(header)
