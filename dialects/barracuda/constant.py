"""The layer that defines a constant tensor."""

from typing import Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.irdl import (
    prop_def,
    result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects.barracuda.layer import (
    PureLayer,
    define_layer,
    require_rank_8,
)
from opt_tool.dialects.core.constants.attribute import (
    get_array,
    get_array_type,
    is_tensor_attr,
    make_weights_attr,
    parse_tensor,
    print_tensor,
)
from opt_tool.dialects.core.tensors import Array, get_tensor_spec


@define_layer
class ConstantLayer(PureLayer):
    name = "barracuda.constant"

    value = prop_def()
    result = result_def()

    @classmethod
    def create_from_array(cls, array: Array, location: LocationAttr | None = None) -> Self:
        properties = {"value": make_weights_attr(array)}
        return cls.create(
            result_types=[get_array_type(array)], properties=properties, location=location
        )

    @property
    def array(self) -> Array:
        return get_array(self.properties["value"])

    def verify_(self) -> None:
        if not is_tensor_attr(self.value):
            raise VerifyException(f"property 'value' must be a tensor, got {self.value.name}")
        array_type = get_array_type(self.array)
        if list(map(get_tensor_spec, self.result_types)) != [get_tensor_spec(array_type)]:
            raise VerifyException(f"result type is {self.result.type}, expected {array_type}")
        require_rank_8(self.result)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        tensor_attribute = parse_tensor(parser)
        return cls.create(
            result_types=[get_array_type(get_array(tensor_attribute))],
            properties={"value": tensor_attribute},
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_tensor(printer, self.properties["value"])
