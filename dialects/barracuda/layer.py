"""The base classes of all layers, with their syntax and verification.

%y = barracuda.conv %x, %w strides=[2, 2] activation=relu : tensor<1x1x1x1x1x56x56x64xf32>
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    OperandDef,
    ResultDef,
    Variadicity,
    irdl_op_definition,
    opt_prop_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.parameters import (
    REQUIRED,
    Parameter,
    declare_string_parameter,
    parse_literal,
)
from opt_tool.dialects.barracuda.slots import (
    RANK,
    SLOT_NAMES,
    C,
    Slots,
    format_slots,
    get_non_unit_slots,
)
from opt_tool.dialects.core.diagnostics import format_unknown_name
from opt_tool.dialects.core.op_table import ACTIVATIONS
from opt_tool.dialects.core.tensors import (
    DType,
    TypeShape,
    are_shapes_compatible,
    format_shape,
    get_dtype,
    get_ranked_shape,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.core.xdsl_compat import (
    NominalMeta,
    get_operands,
    get_result_at,
    parse_optional_operand,
    set_type,
)
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE


class ResultType(NamedTuple):
    dtype: DType
    shape: TypeShape


class Layer(IRDLOperation, metaclass=NominalMeta):
    """An op on rank-8 tensors. Subclasses declare operands, parameters and `infer_result_types`."""

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if isinstance(member, Parameter):
                setattr(cls, f"{name}_attr", opt_prop_def(prop_name=name))

    def __post_init__(self) -> None:
        """Skip IRDL's insertion of default properties: default values are not stored."""

    @classmethod
    @cache
    def get_parameters(cls) -> dict[str, Parameter[Any]]:
        """Return the parameters by name, in printing order."""
        members = (
            member for base_class in reversed(cls.__mro__) for member in vars(base_class).items()
        )
        return {name: member for name, member in members if isinstance(member, Parameter)}

    @classmethod
    def get_result_count(cls) -> int:
        return len(cls.get_irdl_definition().results)

    @classmethod
    def create_from_operands(
        cls,
        *operands: SSAValue,
        types: Sequence[Attribute] | None = None,
        location: LocationAttr | None = None,
        **parameter_values: Any,
    ) -> Self:
        """Build a layer. The result types are inferred unless `types` is given."""
        result_types = [UNKNOWN_TYPE] * cls.get_result_count() if types is None else types
        op = cls.create(operands=operands, result_types=result_types, location=location)
        parameters = cls.get_parameters()
        for name, value in parameter_values.items():
            parameters[name].__set__(op, value)
        if types is None:
            for result, result_type in zip(op.results, op.infer_result_types()):
                set_type(result, make_tensor_type(*result_type))
        return op

    @property
    def kind(self) -> str:
        return self.name.partition(".")[2]

    @property
    def input(self) -> SSAValue:
        """The first operand, for code that handles layers of several kinds."""
        return get_operands(self)[0]

    @property
    def result(self) -> OpResult:
        """The first result."""
        return get_result_at(self.results, 0)

    @property
    def parameter_values(self) -> dict[str, Any]:
        """The values of the parameters that differ from their defaults."""
        return {
            name: getattr(self, name) for name in self.get_parameters() if name in self.properties
        }

    def get_parameter[T](self, name: str, value_type: type[T]) -> T:
        """Read a parameter that is generated from an ONNX schema, and thus has no static type."""
        value = getattr(self, name)
        assert isinstance(value, value_type), f"{name}={value!r} is not a {value_type.__name__}"
        return value

    def get_optional_parameter[T](self, name: str, value_type: type[T]) -> T | None:
        """Like `get_parameter`, but return None if `name` is unset and has no default."""
        return None if getattr(self, name) is None else self.get_parameter(name, value_type)

    def get_dynamic_operand_count(self) -> int:
        """Return the number of trailing scalar operands, each of which supplies one `?`."""
        return 0

    @property
    def tensor_operands(self) -> Sequence[SSAValue]:
        return get_operands(self)[: len(get_operands(self)) - self.get_dynamic_operand_count()]

    def resolve_dynamic_values(
        self, parameter_elements: Iterable[int | None]
    ) -> list[int | SSAValue]:
        """Return `parameter_elements` with each None (`?`) replaced by its scalar operand."""
        scalar_operands = iter(get_operands(self)[len(self.tensor_operands) :])
        return [
            next(scalar_operands) if element is None else element for element in parameter_elements
        ]

    def infer_result_types(self) -> Sequence[ResultType]:
        """Infer the result types. Raises VerifyException if the layer is invalid."""
        raise NotImplementedError

    def derive_result_type(
        self, slot_sizes: Iterable[tuple[int, int | None]] = ()
    ) -> list[ResultType]:
        """Return the first operand's type, with the (slot, size) pairs of `slot_sizes` applied."""
        shape = list(get_ranked_shape(get_operands(self)[0]))
        for slot, size in slot_sizes:
            shape[slot] = size
        return [ResultType(get_dtype(get_operands(self)[0]), tuple(shape))]

    # Verification

    def verify_(self) -> None:
        self._verify_parameters()
        self.verify_structure()
        for result, (dtype, shape) in zip(self.results, self.infer_result_types()):
            if get_dtype(result) != dtype or not are_shapes_compatible(
                get_ranked_shape(result), shape
            ):
                raise VerifyException(
                    f"result type is {result.type}, expected {make_tensor_type(dtype, shape)}"
                )

    def verify_structure(self) -> None:
        """Verify the preconditions of `infer_result_types`."""
        for value in (*get_operands(self), *self.results):
            require_rank_8(value)
        self._verify_dynamic_operands()

    def require_parameter(self, name: str, condition: object, requirement: str) -> None:
        """Raise VerifyException with the value of parameter `name` if `condition` is false."""
        if not condition:
            value_text = self.get_parameters()[name].format_value(getattr(self, name))
            raise VerifyException(f"parameter '{name}' must {requirement}, got {value_text}")

    def _verify_dynamic_operands(self) -> None:
        operand_definitions = self.get_irdl_definition().operands
        if not operand_definitions or operand_definitions[-1][0] != "dynamic_values":
            return
        scalar_operands = get_operands(self)[len(operand_definitions) - 1 :]
        expected_count = self.get_dynamic_operand_count()
        if len(scalar_operands) != expected_count:
            raise VerifyException(
                f"requires {expected_count} scalar operand(s), one for each `?`,"
                f" got {len(scalar_operands)}"
            )
        require_dynamic_values(scalar_operands)

    def _verify_parameters(self) -> None:
        for name in self.get_parameters():
            try:
                value = getattr(self, name)
            except ValueError as error:
                raise VerifyException(f"parameter '{name}': {error}") from None
            if value is REQUIRED:
                raise VerifyException(f"requires parameter '{name}'")

    # Syntax

    def print(self, printer: Printer) -> None:
        if get_operands(self):
            printer.print_string(" ")
            printer.print_list(get_operands(self), printer.print_operand)
        for name, value in self.parameter_values.items():
            printer.print_string(f" {name}={self.get_parameters()[name].format_value(value)}")
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parse_operand = partial(parse_optional_operand, parser)
        operands = parser.parse_optional_undelimited_comma_separated_list(
            parse_operand, lambda: parser.expect(parse_operand, "expected an operand")
        )
        properties = {}
        while (name := parser.parse_optional_identifier()) is not None:
            if name not in cls.get_parameters():
                parser.raise_error(format_unknown_name("parameter", name, cls.get_parameters()))
            parser.parse_punctuation("=")
            value_offset, parameter = parser.pos, cls.get_parameters()[name]
            try:
                value = parameter.decode(parse_literal(parser))
                if value != parameter.default:
                    properties[name] = parameter.encode(value)
            except ValueError as error:
                parser.raise_error(f"parameter '{name}': {error}", value_offset)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        result_types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls.create(
            operands=operands or (),
            result_types=result_types,
            properties=properties,
            attributes=attributes,
        )


class PureLayer(Layer):
    """A layer without side effects: any layer except the random number generators."""

    traits = traits_def(Pure())


class ActivatedLayer(PureLayer):
    """A layer that supports a fused activation."""

    activation = declare_string_parameter(
        ["none", *(definition.name for definition in ACTIVATIONS)], "none"
    )


def define_layer[T: Layer](cls: type[T]) -> type[T]:
    """Apply `irdl_op_definition` to `cls`, with faster operand and result accessors."""
    definition = irdl_op_definition(cls).get_irdl_definition()
    field_groups: list[
        tuple[Sequence[tuple[str, OperandDef | ResultDef]], Callable[[int], property]]
    ] = [
        (definition.operands, _make_operand_accessor),
        (definition.results, _make_result_accessor),
    ]
    for field_definitions, make_accessor in field_groups:
        for index, (name, field_definition) in enumerate(field_definitions):
            if field_definition.variadicity is not Variadicity.SINGLE:
                break
            setattr(cls, name, make_accessor(index))
    return cls


def _make_operand_accessor(index: int) -> property:
    return property(lambda op: get_operands(op)[index])


def _make_result_accessor(index: int) -> property:
    return property(lambda op: get_result_at(op.results, index))


def create_layer_class[T: Layer](base_class: type[T], layer_kind: str, **members: Any) -> type[T]:
    """Define `barracuda.<layer_kind>` from `base_class`. Uppercase `members` are constants."""
    constant_annotations = {name: ClassVar[Any] for name in members if name.isupper()}
    namespace = {
        "name": f"barracuda.{layer_kind}",
        "__annotations__": constant_annotations,
        **members,
    }
    return define_layer(
        type(f"{layer_kind.title().replace('_', '')}Layer", (base_class,), namespace)
    )


def require_dynamic_values(scalar_operands: Iterable[SSAValue]) -> None:
    for operand in scalar_operands:
        if get_dtype(operand) != "int64" or get_non_unit_slots(get_ranked_shape(operand)):
            raise VerifyException(
                f"the operand for a `?` must be an i64 scalar, got {operand.type}"
            )


def require_rank_8(value: SSAValue) -> None:
    spec = get_tensor_spec(value.type)
    if spec is None or spec.shape is None or len(spec.shape) != RANK:
        raise VerifyException(f"requires tensors of rank {RANK}, got {value.type}")


def require_slots(value: SSAValue, slots: Slots, description: str) -> None:
    if invalid_slots := [
        slot for slot in get_non_unit_slots(get_ranked_shape(value)) if slot not in slots
    ]:
        raise VerifyException(
            f"{description} may use only the slots {format_slots(sorted(slots))},"
            f" but has type {value.type}, which uses {format_slots(invalid_slots)}"
        )


def require_same_dtype(*values: SSAValue) -> None:
    if len(set(map(get_dtype, values))) > 1:
        dtype_names = ", ".join(get_dtype(value).name for value in values)
        raise VerifyException(f"operands must have the same element type, got {dtype_names}")


def require_operand(name: str, value: SSAValue, condition: object, requirement: str) -> None:
    """Raise VerifyException with the type of operand `name` if `condition` is false."""
    if not condition:
        raise VerifyException(f"operand '{name}' must {requirement}, got {value.type}")


def require_channel_vector(name: str, value: SSAValue, channel_count: int | None) -> None:
    require_slots(value, (C,), f"operand '{name}'")
    require_equal_sizes(get_ranked_shape(value)[C], channel_count, f"size of operand '{name}'")


def require_equal_sizes(
    actual_size: int | None, expected_size: int | None, description: str
) -> None:
    """Raise VerifyException if `actual_size` and `expected_size` are static and differ."""
    if actual_size is not None and expected_size is not None and actual_size != expected_size:
        raise VerifyException(f"{description} is {actual_size}, expected {expected_size}")


def broadcast_shapes(shapes: Sequence[TypeShape]) -> TypeShape:
    """Return the broadcast of `shapes`, which must have equal rank."""
    result_shape = shapes[0]
    for shape in shapes[1:]:
        if shape != result_shape:
            for slot_name, lhs_size, rhs_size in zip(SLOT_NAMES, result_shape, shape):
                if lhs_size != rhs_size and lhs_size not in (1, None) and rhs_size not in (1, None):
                    operand_shapes = f"{format_shape(result_shape)} with {format_shape(shape)}"
                    raise VerifyException(f"cannot broadcast {operand_shapes} in slot {slot_name}")
            result_shape = tuple(
                lhs_size if rhs_size == 1 or (rhs_size is None and lhs_size != 1) else rhs_size
                for lhs_size, rhs_size in zip(result_shape, shape)
            )
    return result_shape


def require_broadcast_to_shape(value: SSAValue, shape: TypeShape) -> None:
    if not are_shapes_compatible(broadcast_shapes([shape, get_ranked_shape(value)]), shape):
        raise VerifyException(f"cannot broadcast {value.type} to {format_shape(shape)}")


def get_element_count(shape: TypeShape) -> int | None:
    return None if None in shape else prod(size for size in shape if size is not None)
