"""Conversion of non-graph AttributeProtos to IR attributes."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute

from opt_tool.dialects.core.constants.attribute import make_weights_attr
from opt_tool.dialects.core.constants.strings import decode_text
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx.ops import ATTRIBUTE_ENCODERS
from opt_tool.dialects.onnx.protos import (
    DataLocator,
    pb,
    read_sparse_tensor,
    read_tensor,
    read_type,
)

_READER_BY_ATTRIBUTE_KIND: dict[str, Callable[[pb.AttributeProto], Any]] = {
    "int": lambda proto: proto.i,
    "ints": lambda proto: proto.ints[:],
    "float": lambda proto: proto.f,
    "floats": lambda proto: proto.floats[:],
    "string": lambda proto: decode_text(proto.s),
    "strings": lambda proto: map(decode_text, proto.strings),
}


def read_attribute(
    proto: pb.AttributeProto, attribute_kind: str, locate_data: DataLocator
) -> Attribute:
    if attribute_kind in _READER_BY_ATTRIBUTE_KIND:
        return ATTRIBUTE_ENCODERS[attribute_kind](_READER_BY_ATTRIBUTE_KIND[attribute_kind](proto))
    match attribute_kind:
        case "tensor":
            return make_weights_attr(read_tensor(proto.t, locate_data))
        case "tensors":
            return ArrayAttr(
                [make_weights_attr(read_tensor(tensor, locate_data)) for tensor in proto.tensors]
            )
        case "sparse_tensor":
            return make_weights_attr(read_sparse_tensor(proto.sparse_tensor, locate_data))
        case "sparse_tensors":
            dense_arrays = (
                read_sparse_tensor(tensor, locate_data) for tensor in proto.sparse_tensors
            )
            return ArrayAttr(list(map(make_weights_attr, dense_arrays)))
        case "type_proto":
            return read_type(proto.tp)
        case "type_protos":
            return ArrayAttr(list(map(read_type, proto.type_protos)))
    raise InputError("has no type")
