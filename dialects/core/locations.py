"""ONNX node and tensor names, stored in op locations.

`loc("node"("result0"("result1")))` names a node and then each of its results. Locations can contain
any text, are preserved by cloning and printing, and do not affect op equivalence. For a parsed op,
the chain ends with its source position.
"""

from xdsl.dialects.builtin import (
    FileLineColLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.utils.lexer import Location

from opt_tool.dialects.core.xdsl_compat import create_unchecked_attribute

_CHAIN_END = NoneAttr()


def make_location(
    node_name: str, *result_names: str, source_location: FileLineColLoc | None = None
) -> LocationAttr:
    """Build the location of the node `node_name`, whose result tensors are `result_names`."""
    location: Attribute = _CHAIN_END if source_location is None else source_location
    for name in reversed(result_names):
        location = create_unchecked_attribute(
            NameLoc, desc=create_unchecked_attribute(StringAttr, data=name), location=location
        )
    if not node_name and not result_names:
        return UnknownLoc() if source_location is None else source_location
    return create_unchecked_attribute(
        NameLoc, desc=create_unchecked_attribute(StringAttr, data=node_name), location=location
    )


def get_location_names(location: Attribute) -> list[str]:
    """Return the node name in `location`, followed by the result names."""
    names = []
    while isinstance(location, NameLoc):
        names.append(location.desc.data)
        location = location.location
    return names


def get_node_name(op: Operation) -> str:
    """Return the node name of `op`, or else its first result name, or else an empty string."""
    location: Attribute = op.location
    while isinstance(location, NameLoc):
        if location.desc.data:
            return location.desc.data
        location = location.location
    return ""


def get_result_names(op: Operation) -> list[str]:
    """Return the tensor name of each result of `op`; empty for an unnamed result."""
    names = get_location_names(op.location)[1 : 1 + len(op.results)]
    return names + [""] * (len(op.results) - len(names))


def get_tensor_name(value: SSAValue) -> str:
    return get_result_names(value.op)[value.index] if isinstance(value, OpResult) else ""


def derive_location(op: Operation) -> LocationAttr:
    """Return a location with the node name of `op` and no result names, for derived ops."""
    location = op.location
    if isinstance(location, NameLoc) and isinstance(location.location, NameLoc):
        return make_location(get_node_name(op), source_location=_get_file_location(op))
    return location


def merge_locations(new_op: Operation, old_op: Operation) -> LocationAttr:
    """Return a location with the node name of `new_op` and the result names of `old_op`."""
    if get_node_name(new_op) in ("", get_node_name(old_op)):
        return old_op.location
    return make_location(
        get_node_name(new_op),
        *get_location_names(old_op.location)[1:],
        source_location=_get_file_location(new_op),
    )


def _get_file_location(op: Operation) -> FileLineColLoc | None:
    location: Attribute = op.location
    while isinstance(location, NameLoc):
        location = location.location
    return location if isinstance(location, FileLineColLoc) else None


def get_source_position(op: Operation) -> Location | None:
    """Return the source position of `op`, or of the op from which `op` was derived."""
    file_location = _get_file_location(op)
    if file_location is None:
        return None
    return Location(file_location.filename.data, file_location.line.data, file_location.column.data)


def describe_op(op: Operation) -> str:
    """Format the node name and op name of `op` for a diagnostic."""
    node_name = get_node_name(op)
    return f"node '{node_name}' ({op.name})" if node_name else f"'{op.name}' op"
