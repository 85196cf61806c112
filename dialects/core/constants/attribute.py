"""Constant tensors: read-only NumPy views inside an attribute."""

from collections.abc import Hashable

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Attribute, Data, OpResult, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from opt_tool.dialects.core.constants import literals
from opt_tool.dialects.core.constants.syntax import parse_optional_array
from opt_tool.dialects.core.tensors import Array, get_tensor_spec, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import create_unchecked_attribute

CONSTANT_OP_NAMES = ("onnx.Constant", "barracuda.constant")
_MAX_COMPARED_ELEMENT_COUNT = 1024


def get_fingerprint(array: Array) -> Hashable:
    """Return an equality key for `array`.

    Above `_MAX_COMPARED_ELEMENT_COUNT`, the key has the data address, to avoid reading elements.
    """
    if array.size <= _MAX_COMPARED_ELEMENT_COUNT and array.dtype.kind != "O":
        return array.dtype, array.shape, array.tobytes()
    strides = [stride for stride, size in zip(array.strides, array.shape) if size > 1]
    return array.dtype, array.shape, array.ctypes.data, *strides


class ArrayHandle:
    """A read-only array with the `==` and `hash` that attributes require."""

    __slots__ = ("array",)

    def __init__(self, array: Array):
        self.array = array.view()
        self.array.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArrayHandle):
            return NotImplemented
        return get_fingerprint(self.array) == get_fingerprint(other.array)

    def __hash__(self) -> int:
        return hash(get_fingerprint(self.array))


@irdl_attr_definition
class WeightsAttr(Data[ArrayHandle]):
    """A tensor of any size, whose array may be strided, broadcast or memory-mapped."""

    name = "onnx.weights"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ArrayHandle:
        with parser.in_angle_brackets():
            return ArrayHandle(get_array(parse_tensor(parser)))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_tensor(printer, self)


def make_weights_attr(array: Array) -> WeightsAttr:
    return create_unchecked_attribute(WeightsAttr, data=ArrayHandle(np.asarray(array)))


def is_tensor_attr(attribute: Attribute) -> bool:
    return isinstance(attribute, WeightsAttr | DenseIntOrFPElementsAttr)


def get_array(attribute: Attribute) -> Array:
    if isinstance(attribute, WeightsAttr):
        return attribute.data.array
    assert isinstance(attribute, DenseIntOrFPElementsAttr)
    spec = get_tensor_spec(attribute.get_type())
    assert spec is not None
    return literals.decode_bytes(attribute.data.data, spec.dtype).reshape(attribute.get_shape())


def get_constant(value: SSAValue | None) -> Array | None:
    """Return the elements of the constant `value`; None for cast or dequantized weights."""
    if isinstance(value, OpResult) and value.op.name in CONSTANT_OP_NAMES:
        return get_array(value.op.properties["value"])
    return None


def get_array_type(array: Array) -> Attribute:
    return make_tensor_type(array.dtype, array.shape)


class TensorPrinter(Printer):
    """A printer that can elide or externally store the tensors that satisfy `is_large_array`."""

    def format_large_tensor(self, array: Array) -> str | None:
        """Return the text that replaces `array`, or None to print its elements."""
        return None


def print_tensor(printer: Printer, attribute: Attribute) -> None:
    """Print `dense<...> : type`."""
    array = get_array(attribute)
    replacement_text = None
    if isinstance(printer, TensorPrinter) and literals.is_large_array(array):
        replacement_text = printer.format_large_tensor(array)
    for fragment in (
        (replacement_text,) if replacement_text else ("dense<", literals.format_array(array), ">")
    ):
        printer.print_string(fragment)
    printer.print_string(" : ")
    printer.print_attribute(get_array_type(array))


def parse_tensor(parser: AttrParser) -> Attribute:
    """Parse the syntax that `print_tensor` prints."""
    array = parse_optional_array(parser)
    if array is None:
        parser.raise_error("expected a tensor literal, such as dense<1.0> : tensor<f32>")
    return make_weights_attr(array)
