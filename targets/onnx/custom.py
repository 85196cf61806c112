"""Export of `onnx.Custom` ops: operators of other domains."""

from typing import Any

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Attribute

from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.constants.attribute import is_tensor_attr
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.onnx import metadata
from opt_tool.dialects.onnx.ops import CustomOp
from opt_tool.dialects.onnx.protos import pb, write_attribute

_ATTRIBUTE_TYPE_BY_PYTHON_TYPE = {int: "int", float: "float", str: "string", bytes: "string"}


def _get_reserved_attribute(op: CustomOp, name: str, default: Any) -> Any:
    """Read attribute `name` of `op`: from `{...}` in handwritten IR, `<{...}>` after import."""
    attributes = op.properties if metadata.FUNCTION_NAME in op.properties else op.attributes
    value = decode_attribute(attributes[name]) if name in attributes else default
    if not isinstance(value, type(default)):
        raise UnsupportedError(f"attribute '{name}' has the invalid value {value!r}", op)
    return value


def get_operator_id(op: CustomOp) -> tuple[str, str, int]:
    """Return the op type, domain and opset version of `op`."""
    domain = _get_reserved_attribute(op, metadata.DOMAIN_NAME, "")
    if domain in ("", "ai.onnx"):
        raise UnsupportedError(f"domain_name must be a custom domain, not '{domain}'", op)
    return (
        _get_reserved_attribute(op, metadata.FUNCTION_NAME, ""),
        domain,
        _get_reserved_attribute(op, metadata.DOMAIN_VERSION, 1),
    )


def write_attributes(op: CustomOp, node: pb.NodeProto) -> list[pb.GraphProto]:
    """Write the attributes of `op` to `node`, and return an empty GraphProto for each region."""
    declared_types = _get_reserved_attribute(op, metadata.ATTRIBUTE_KINDS, DictionaryAttr({}))
    attribute_type_by_name = {
        name: decode_attribute(type_name) for name, type_name in declared_types.data.items()
    }
    for name, attribute in op.get_onnx_attributes().items():
        try:
            node.attribute.append(
                write_attribute(
                    name,
                    attribute_type_by_name.get(name) or _infer_attribute_type(attribute),
                    attribute,
                )
            )
        except KeyError, TypeError, ValueError, AssertionError:
            raise UnsupportedError(f"attribute '{name}' has no ONNX attribute type", op) from None

    region_names = _get_reserved_attribute(op, metadata.REGION_NAMES, ())
    if len(region_names) != len(op.regions) or not all(
        isinstance(name, str) for name in region_names
    ):
        raise UnsupportedError(
            f"'{metadata.REGION_NAMES}' must have {len(op.regions)} names, got {region_names}", op
        )
    graphs_attribute_by_name = {
        name: node.attribute.add(name=name, type=pb.AttributeProto.GRAPHS)
        for name, type_name in attribute_type_by_name.items()
        if type_name == "graphs"
    }
    return [
        graphs_attribute_by_name[name].graphs.add()
        if name in graphs_attribute_by_name
        else node.attribute.add(name=name, type=pb.AttributeProto.GRAPH).g
        for name in region_names
    ]


def _infer_attribute_type(attribute: Attribute) -> str:
    if is_tensor_attr(attribute):
        return "tensor"
    value = decode_attribute(attribute)
    if isinstance(value, tuple):
        return _ATTRIBUTE_TYPE_BY_PYTHON_TYPE[type(value[0])] + "s" if value else "ints"
    return _ATTRIBUTE_TYPE_BY_PYTHON_TYPE[type(value)]
