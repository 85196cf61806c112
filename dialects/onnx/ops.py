"""The ops of the `onnx` dialect, in onnx-mlir's syntax.

Each standard operator is a class generated from its schema, with the newest opset's semantics.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np
from xdsl.dialects.builtin import LocationAttr, SymbolRefAttr, UnitAttr
from xdsl.ir import (
    Attribute,
    Operation,
    OpResult,
    OpTraits,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.core import attributes as attrs
from opt_tool.dialects.core.constants.attribute import (
    get_array,
    get_array_type,
    is_tensor_attr,
    make_weights_attr,
    parse_tensor,
    print_tensor,
)
from opt_tool.dialects.core.diagnostics import format_unknown_name
from opt_tool.dialects.core.lazy_table import LazyTable
from opt_tool.dialects.core.tensors import (
    Array,
    are_shapes_compatible,
    decode_element_type,
    get_tensor_spec,
)
from opt_tool.dialects.core.xdsl_compat import (
    NominalMeta,
    get_operands,
    get_result_at,
    parse_generic_op,
)
from opt_tool.dialects.onnx.metadata import (
    DOMAIN_NAME,
    FUNCTION_NAME,
    RESERVED_NAMES,
    UNSUPPORTED_REASON,
)
from opt_tool.dialects.onnx.op_traits import make_op_traits
from opt_tool.dialects.onnx.schemas import SCHEMAS, FormalParameter, Schema, get_formal_parameter
from opt_tool.dialects.onnx.types import NONE_TYPE, format_onnx_type, is_omitted

ATTRIBUTE_ENCODERS: dict[str, Callable[[Any], Attribute]] = {
    "int": attrs.make_int_attr,
    "ints": attrs.make_ints_attr,
    "float": attrs.make_float_attr,
    "floats": attrs.make_floats_attr,
    "string": attrs.make_string_attr,
    "strings": attrs.make_strings_attr,
    "tensor": make_weights_attr,
}
_PYTHON_TYPES_BY_ATTRIBUTE_KIND = {"int": (int,), "float": (float,), "string": (str, bytes)}
_NAME_ATTRIBUTES = ("name", "node_name", "onnx_node_name")
# Runtimes differ if one of these attributes is neither 0 nor 1.
_BOOLEAN_ATTRIBUTES = ("keepdims", "noop_with_empty_axes", "ceil_mode")
_DTYPE_BY_ATTRIBUTE_KIND = {"int": "int64", "float": "float32", "string": "object"}


class OnnxOp(Operation, metaclass=NominalMeta):
    """A standard operator. Its ONNX attributes are properties; its subgraphs are regions."""

    op_type: ClassVar[str]
    schema: ClassVar[Schema]
    region_names: ClassVar[tuple[str, ...]] = ()
    traits: ClassVar[OpTraits] = traits_def()

    @classmethod
    def create(cls, *, attributes: Mapping[str, Attribute] = {}, **arguments: Any) -> Self:
        """Create an op.

        ONNX attributes may be in `attributes` (`{...}`) or properties (`<{...}>`).
        """
        if attributes:
            schema_attributes = {
                name: value for name, value in attributes.items() if name in cls.schema.attributes
            }
            arguments["properties"] = {**arguments.get("properties", {}), **schema_attributes}
            attributes = {
                name: value for name, value in attributes.items() if name not in schema_attributes
            }
        op = super().create(attributes=attributes, **arguments)
        op.normalize_attributes()
        return op

    def normalize_attributes(self) -> None:
        """Convert onnx-mlir's alternative attribute encodings to the canonical encoding."""

    @classmethod
    def encode_attributes(cls, value_by_name: Mapping[str, Any]) -> dict[str, Attribute]:
        """Encode the Python values of `value_by_name` as properties, omitting each None."""
        attribute_schemas = cls.schema.attributes
        return {
            name: ATTRIBUTE_ENCODERS[attribute_schemas[name].kind](value)
            for name, value in value_by_name.items()
            if value is not None
        }

    def get_attribute(self, name: str) -> Any:
        """Return the decoded attribute `name`. If it is absent, return its default or None."""
        attribute = self.properties.get(name)
        return (
            self.schema.attributes[name].default
            if attribute is None
            else attrs.decode_attribute(attribute)
        )

    @property
    def input(self) -> SSAValue:
        """The first operand."""
        return get_operands(self)[0]

    lhs = input

    @property
    def rhs(self) -> SSAValue:
        return get_operands(self)[1]

    weights = scale = rhs

    @property
    def bias(self) -> SSAValue | None:
        """The third operand of an op that has weights or a scale."""
        return self.get_optional_operand(2)

    zero_point = bias

    @property
    def result(self) -> OpResult:
        """The first result."""
        return get_result_at(self.results, 0)

    def get_operand(self, name: str) -> SSAValue:
        """Return the required operand `name`, as named in ONNX's schema."""
        return get_operands(self)[self.schema.input_indices[name]]

    def get_optional_operand(self, name_or_index: str | int) -> SSAValue | None:
        """Return the operand with the schema name or index `name_or_index`, or None if omitted."""
        index = (
            name_or_index
            if isinstance(name_or_index, int)
            else self.schema.input_indices[name_or_index]
        )
        operands = get_operands(self)
        return None if index >= len(operands) or is_omitted(value := operands[index]) else value

    def get_optional_result(self, index: int) -> OpResult | None:
        """Return result `index`, or None if it is omitted."""
        if index >= len(self.results) or is_omitted(result := get_result_at(self.results, index)):
            return None
        return result

    def verify_(self) -> None:
        if len(get_operands(self)) < self.schema.min_input_count:
            min_operand_count = self.schema.min_input_count
            raise VerifyException(
                f"requires at least {min_operand_count} operands, got {len(get_operands(self))}"
            )
        if not self.results:
            raise VerifyException("requires at least 1 result, got 0")
        type_name_by_variable: dict[str, str] = {}
        _verify_types("operand", get_operands(self), self.schema.inputs, type_name_by_variable)
        _verify_types("result", self.results, self.schema.outputs, type_name_by_variable)
        self._verify_attributes()
        if len(self.regions) != len(self.region_names):
            raise VerifyException(
                f"requires {len(self.region_names)} regions, got {len(self.regions)}"
            )
        for region in self.regions:
            if len(region.blocks) != 1 or not isinstance(region.block.last_op, YieldOp):
                raise VerifyException("each region must be one block that ends in onnx.Yield")

    def _verify_attributes(self) -> None:
        attribute_schemas = self.schema.attributes
        for name in self.attributes:  # a misspelled attribute would silently use the default
            if "." not in name and name not in _NAME_ATTRIBUTES:
                raise VerifyException(format_unknown_name("attribute", name, attribute_schemas))
        for name, attribute in self.properties.items():
            if name not in attribute_schemas:
                raise VerifyException(format_unknown_name("attribute", name, attribute_schemas))
            attribute_kind = attribute_schemas[name].kind
            if not has_attribute_kind(attribute, attribute_kind):
                raise VerifyException(
                    f"attribute '{name}' must be of type {attribute_kind},"
                    f" got {_format_attribute_value(attribute)}"
                )
            if name in _BOOLEAN_ATTRIBUTES and attrs.decode_attribute(attribute) not in (0, 1):
                raise VerifyException(
                    f"attribute '{name}' must be 0 or 1, got {_format_attribute_value(attribute)}"
                )
        for name, (attribute_kind, is_required, _) in attribute_schemas.items():
            if is_required and attribute_kind != "graph" and name not in self.properties:
                raise VerifyException(f"requires attribute '{name}'")


def _format_attribute_value(attribute: Attribute) -> str:
    return "a tensor" if is_tensor_attr(attribute) else f"{attrs.decode_attribute(attribute)}"[:60]


def _verify_types(
    value_kind: str,
    values: Sequence[SSAValue],
    formal_parameters: tuple[FormalParameter, ...],
    type_name_by_variable: dict[str, str],
) -> None:
    for index, value in enumerate(values):
        formal_parameter = get_formal_parameter(formal_parameters, index)
        if formal_parameter is None:
            raise VerifyException(
                f"takes at most {len(formal_parameters)} {value_kind}s, got {len(values)}"
            )
        if is_omitted(value):
            if not formal_parameter.arity_marker:
                raise VerifyException(f"{value_kind} '{formal_parameter.name}' cannot be omitted")
        elif type_name := format_onnx_type(value.type):
            if type_name not in formal_parameter.allowed_types:
                raise VerifyException(
                    f"{value_kind} '{formal_parameter.name}' does not support type {type_name}"
                )
            if (
                formal_parameter.type_variable
                and type_name_by_variable.setdefault(formal_parameter.type_variable, type_name)
                != type_name
            ):
                expected_type_name = type_name_by_variable[formal_parameter.type_variable]
                raise VerifyException(
                    f"{value_kind} '{formal_parameter.name}' has type {type_name},"
                    f" expected {expected_type_name}"
                )


def has_attribute_kind(attribute: Attribute, attribute_kind: str) -> bool:
    value = attrs.decode_attribute(attribute)
    if attribute_kind in _PYTHON_TYPES_BY_ATTRIBUTE_KIND:
        return isinstance(value, _PYTHON_TYPES_BY_ATTRIBUTE_KIND[attribute_kind])
    if attribute_kind[:-1] in _PYTHON_TYPES_BY_ATTRIBUTE_KIND:
        element_types = _PYTHON_TYPES_BY_ATTRIBUTE_KIND[attribute_kind[:-1]]
        return isinstance(value, tuple) and all(
            isinstance(element, element_types) for element in value
        )
    return attribute_kind != "tensor" or is_tensor_attr(attribute)


class ConstantOp(OnnxOp):
    """`onnx.Constant dense<...> : tensor<...>`."""

    name = "onnx.Constant"
    op_type = "Constant"
    schema = SCHEMAS["Constant"]
    traits = traits_def(Pure())

    @classmethod
    def create_from_array(cls, array: Array) -> Self:
        weights_attribute = make_weights_attr(array)
        return cls(
            result_types=[get_array_type(weights_attribute.data.array)],
            properties={"value": weights_attribute},
        )

    @property
    def array(self) -> Array:
        return get_array(self.properties["value"])

    def verify_(self) -> None:
        # Skips the schema checks: initializers support more types than Constant nodes do.
        if get_operands(self) or self.regions or len(self.results) != 1:
            raise VerifyException(
                "must have one result, and no operands or regions;"
                f" got {len(self.results)}, {len(get_operands(self))} and {len(self.regions)}"
            )
        if self.properties.keys() != {"value"} or not is_tensor_attr(self.properties["value"]):
            raise VerifyException(
                f"requires exactly one attribute, the tensor 'value', got {list(self.properties)}"
            )
        spec, array = get_tensor_spec(self.result.type), self.array
        if (
            spec is None
            or spec.dtype != array.dtype
            or not are_shapes_compatible(spec.shape, array.shape)
        ):
            raise VerifyException(
                f"result type is {self.result.type}, expected {get_array_type(array)}"
            )

    def normalize_attributes(self) -> None:
        if len(self.properties) == 1 and "value" not in self.properties:
            ((name, attribute),) = self.properties.items()
            attribute_kind = name.removeprefix("value_")
            if (
                dtype := _DTYPE_BY_ATTRIBUTE_KIND.get(attribute_kind.rstrip("s"))
            ) and has_attribute_kind(attribute, attribute_kind):
                with np.errstate(over="ignore"):
                    weights_attribute = make_weights_attr(
                        np.array(attrs.decode_attribute(attribute), dtype)
                    )
                self.set_properties({"value": weights_attribute})

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if attributes := parser.parse_optional_attr_dict():
            parser.parse_punctuation(":")
            return cls.create(result_types=[parser.parse_type()], attributes=attributes)
        weights_attribute = parse_tensor(parser)
        return cls(
            result_types=[get_array_type(get_array(weights_attribute))],
            properties={"value": weights_attribute},
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        result_type, array_type = self.result.type, get_array_type(self.array)
        if not self.attributes and (result_type is array_type or result_type == array_type):
            print_tensor(printer, self.properties["value"])
        else:
            printer.print_attr_dict(self.properties | self.attributes)
            printer.print_string(" : ")
            printer.print_attribute(result_type)


class _ConstantOfShapeOp(OnnxOp):
    """Also parses `onnx.ConstantOfShape(%shape) {value = ...} : (...) -> ...`."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cast(Self, parse_generic_op(parser, cls))


class _CastOp(OnnxOp):
    """Also accepts a type for attribute `to`, as in `{to = f32}`."""

    def normalize_attributes(self) -> None:
        target_type = self.properties.get("to")
        if isinstance(target_type, TypeAttribute) and (
            element_type := decode_element_type(target_type)
        ):
            self.properties["to"] = attrs.make_int_attr(element_type.onnx_code)


class _AuxiliaryOp(Operation, metaclass=NominalMeta):
    traits: ClassVar[OpTraits] = traits_def()


class NoValueOp(_AuxiliaryOp):
    """A placeholder for an omitted operand, which keeps the operand indices fixed."""

    name = "onnx.NoValue"
    traits = traits_def(Pure())

    @classmethod
    def create_placeholder(cls) -> Self:
        return cls(result_types=[NONE_TYPE], properties={"value": UnitAttr()})

    def verify_(self) -> None:
        if self.operands or self.result_types != (NONE_TYPE,):
            raise VerifyException("must have type () -> none")


class CustomOp(_AuxiliaryOp):
    """An operator of another domain, named by `domain_name` and `function_name`."""

    name = "onnx.Custom"

    @property
    def function_name(self) -> str:
        name = self.get_attr_or_prop(FUNCTION_NAME)
        assert name is not None
        return str(attrs.decode_attribute(name))

    @property
    def domain_name(self) -> str:
        name = self.get_attr_or_prop(DOMAIN_NAME)
        return "" if name is None else str(attrs.decode_attribute(name))

    @property
    def unsupported_reason(self) -> str | None:
        reason = self.properties.get(UNSUPPORTED_REASON)
        return None if reason is None else str(attrs.decode_attribute(reason))

    def get_onnx_attributes(self) -> dict[str, Attribute]:
        """Return the ONNX attributes, without the reserved names.

        Reserved names are in `{...}` in handwritten IR, and in `<{...}>` after import.
        """
        is_imported = FUNCTION_NAME in self.properties
        return {
            name: attribute
            for name, attribute in self.properties.items()
            if name not in RESERVED_NAMES
        } | {
            name: attribute
            for name, attribute in self.attributes.items()
            if is_imported or name not in RESERVED_NAMES
        }

    def verify_(self) -> None:
        if self.get_attr_or_prop(FUNCTION_NAME) is None:
            raise VerifyException(f"requires attribute '{FUNCTION_NAME}'")


class EntryPointOp(_AuxiliaryOp):
    """Identifies the model's main function."""

    name = "onnx.EntryPoint"

    def verify_(self) -> None:
        if not isinstance(self.get_attr_or_prop("func"), SymbolRefAttr):
            raise VerifyException("requires a symbol reference in attribute 'func'")


class _TerminatorOp(Operation, metaclass=NominalMeta):
    traits: ClassVar[OpTraits] = traits_def(IsTerminator())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start_offset = parser.pos
        unresolved_operands = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        if not unresolved_operands:
            return cls()
        parser.parse_punctuation(":")
        operand_types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls(
            operands=parser.resolve_operands(unresolved_operands, operand_types, start_offset)
        )

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
            printer.print_string(" : ")
            printer.print_list(self.operand_types, printer.print_attribute)


class ReturnOp(_TerminatorOp):
    """Terminates a function. Unlike `func.return`, it requires only compatible shapes."""

    name = "onnx.Return"


class YieldOp(_TerminatorOp):
    """Terminates a region."""

    name = "onnx.Yield"
    traits = traits_def(IsTerminator(), Pure())


_REGION_NAMES_BY_OP_TYPE = {"If": ("then_branch", "else_branch")}
_BASE_CLASS_BY_OP_TYPE: dict[str, type[OnnxOp]] = {
    "Cast": _CastOp,
    "ConstantOfShape": _ConstantOfShapeOp,
}


def _define_op_class(op_type: str) -> type[OnnxOp]:
    if op_type == "Constant":
        return ConstantOp
    schema = SCHEMAS[op_type]
    graph_attribute_names = tuple(
        name for name, attribute in schema.attributes.items() if attribute.kind == "graph"
    )
    class_members = {
        "name": f"onnx.{op_type}",
        "op_type": op_type,
        "schema": schema,
        "traits": make_op_traits(op_type, bool(graph_attribute_names)),
        "region_names": _REGION_NAMES_BY_OP_TYPE.get(op_type, graph_attribute_names),
    }
    return type(f"{op_type}Op", (_BASE_CLASS_BY_OP_TYPE.get(op_type, OnnxOp),), class_members)


OPS = LazyTable(SCHEMAS, _define_op_class)
"""The class of each standard operator, by its ONNX name."""


def create_op(
    op_type: str,
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    attributes: Mapping[str, Any],
    location: LocationAttr | None = None,
) -> OnnxOp:
    """Build an op. `attributes` maps names to Python values; a None value is omitted."""
    op_class = OPS[op_type]
    properties = op_class.encode_attributes(attributes)
    return op_class(
        operands=operands, result_types=result_types, properties=properties, location=location
    )


def producer(value: SSAValue | None, *op_types: str) -> OnnxOp | None:
    """Return the op that defines `value`, if its operator is one of `op_types`."""
    if isinstance(value, OpResult):
        op = value.op
        if isinstance(op, OnnxOp) and op.op_type in op_types:
            return op
    return None


def get_operator_name(op: Operation) -> str:
    """Return the ONNX operator of `op`, with its domain if it is custom, or else `op.name`."""
    if isinstance(op, CustomOp):
        return f"{op.domain_name}.{op.function_name}".removeprefix(".")
    return op.op_type if isinstance(op, OnnxOp) else op.name
