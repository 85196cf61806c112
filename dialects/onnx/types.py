"""ONNX's types other than tensors."""

from xdsl.dialects.builtin import NoneType, StringAttr
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from opt_tool.dialects.core.tensors import get_element_type, get_tensor_spec
from opt_tool.dialects.core.xdsl_compat import NominalMeta

NONE_TYPE = NoneType()
"""The type of an omitted input or output."""


def is_omitted(value: SSAValue) -> bool:
    return type(value.type) is NoneType


@irdl_attr_definition
class SeqType(ParametrizedAttribute, TypeAttribute):
    """A sequence of values of type `element`."""

    name = "onnx.Seq"

    element: Attribute


@irdl_attr_definition
class OptType(ParametrizedAttribute, TypeAttribute):
    """An optional value of type `element`."""

    name = "onnx.Opt"

    element: Attribute


@irdl_attr_definition
class MapType(ParametrizedAttribute, TypeAttribute):
    """The map type, which only the operators of `ai.onnx.ml` use."""

    name = "onnx.Map"

    key: Attribute
    value: Attribute


@irdl_attr_definition
class OpaqueType(ParametrizedAttribute, TypeAttribute):
    """A type that is defined by a custom operator domain."""

    name = "onnx.Opaque"

    domain: StringAttr
    type_name: StringAttr

    @classmethod
    def create_from_names(cls, domain: str, type_name: str) -> OpaqueType:
        return cls(StringAttr(domain), StringAttr(type_name))


@irdl_attr_definition
class UnknownType(ParametrizedAttribute, TypeAttribute, metaclass=NominalMeta):
    """The type of a value that has no type information, such as a custom operator's result."""

    name = "onnx.Unknown"


UNKNOWN_TYPE = UnknownType()


def format_onnx_type(type: Attribute) -> str | None:
    """Format `type` in schema notation. Returns None if no schema can constrain it."""
    if spec := get_tensor_spec(type):
        return f"tensor({get_element_type(spec.dtype).onnx_name})"
    if isinstance(type, SeqType | OptType):
        element_name = format_onnx_type(type.element)
        return (
            element_name and f"{'seq' if isinstance(type, SeqType) else 'optional'}({element_name})"
        )
    return None if isinstance(type, UnknownType | MapType) else str(type)
