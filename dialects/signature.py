"""Model inputs and outputs, which are recorded in the attributes of the function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from opt_tool.dialects.barracuda.slots import Slots, format_slots, parse_slots
from opt_tool.dialects.core.attributes import decode_attribute, make_string_attr, make_strings_attr
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.permutations import invert_permutation
from opt_tool.dialects.core.tensors import TypeShape, get_tensor_spec

NAME_ATTRIBUTE = "onnx.name"
DIM_PARAMS_ATTRIBUTE = "onnx.dim_params"
SLOTS_ATTRIBUTE = "barracuda.slots"
PERM_ATTRIBUTE = "onnx.perm"
"""Port attribute: after raising, the port's permutation relative to the original model."""
OPTIMAL_LAYOUT_ATTRIBUTE = "layout.optimal"
SIGNATURE_ATTRIBUTE = "model.signature"
"""Function attribute: marks an entry point of the model, named by the function's symbol."""


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    value: SSAValue
    dim_names: dict[int, str] = field(default_factory=dict)
    """The names of dynamic dimensions, by axis of the original tensor."""
    slots: Slots | None = None
    """After lowering, the slot of each axis of the original tensor."""
    extra_attributes: dict[str, Attribute] = field(default_factory=dict)

    @property
    def shape(self) -> TypeShape | None:
        """The shape in the original axis order."""
        spec = get_tensor_spec(self.value.type)
        if spec is None or spec.shape is None:
            return None
        return spec.shape if self.slots is None else tuple(spec.shape[slot] for slot in self.slots)

    @property
    def dynamic_dim_names(self) -> dict[int, str]:
        """The entries of `dim_names` whose dimension is still dynamic."""
        size_by_axis = dict(enumerate(self.shape or ()))
        return {
            axis: name for axis, name in self.dim_names.items() if size_by_axis.get(axis, 0) is None
        }

    @property
    def perm(self) -> tuple[int, ...]:
        """The permutation such that the compiled tensor is `numpy.transpose(original, perm)`."""
        if self.slots is None:
            return tuple(range(len(self.shape or ())))
        return tuple(sorted(range(len(self.slots)), key=self.slots.__getitem__))

    @property
    def previous_perm(self) -> tuple[int, ...]:
        """The permutation that earlier compilations applied to the original model's shape."""
        attribute = self.extra_attributes.get(PERM_ATTRIBUTE)
        return (
            tuple(range(len(self.shape or ())))
            if attribute is None
            else decode_attribute(attribute)
        )

    @property
    def total_perm(self) -> tuple[int, ...]:
        """`perm` composed with `previous_perm`."""
        return tuple(self.previous_perm[axis] for axis in self.perm)

    def permute_to_original_order[T](self, sizes: Sequence[T]) -> tuple[T, ...]:
        """Permute `sizes` from the axis order of `shape` to that of the original model."""
        return tuple(sizes[axis] for axis in invert_permutation(self.previous_perm)) or tuple(sizes)


def get_functions(module: ModuleOp) -> Iterator[FuncOp]:
    """Return the functions of `module` that have a body."""
    return (op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks)


def get_signatures(module: ModuleOp) -> dict[str, FuncOp]:
    """Return the named signatures of `module`. A single-signature model has none."""
    return {
        function.sym_name.data: function
        for function in get_functions(module)
        if SIGNATURE_ATTRIBUTE in function.attributes
    }


def get_main_function(module: ModuleOp) -> FuncOp:
    """Return the function that `onnx.EntryPoint` refers to, or else the only function."""
    if len(signatures := get_signatures(module)) > 1:
        raise InputError(
            f"the model has several signatures ({', '.join(signatures)}), which only .tflite and"
            " .mlir files can contain; compile or select one signature"
        )
    functions = list(get_functions(module))
    for op in module.ops:
        if op.name == "onnx.EntryPoint":
            entry_symbol = op.get_attr_or_prop("func")
            assert isinstance(entry_symbol, SymbolRefAttr)
            functions = [
                function
                for function in functions
                if function.sym_name == entry_symbol.root_reference
            ]
    if len(functions) != 1:
        raise InputError(f"expected one main function, found {len(functions)}")
    return functions[0]


def get_terminator(function: FuncOp) -> Operation:
    terminator = function.body.block.last_op
    assert terminator is not None
    return terminator


def get_inputs(function: FuncOp) -> list[Port]:
    return _read_ports(function.body.block.args, function.arg_attrs, "input")


def get_outputs(function: FuncOp) -> list[Port]:
    return _read_ports(get_terminator(function).operands, function.res_attrs, "output")


def _read_ports(
    values: Sequence[SSAValue], port_attributes: ArrayAttr[DictionaryAttr] | None, port_kind: str
) -> list[Port]:
    ports = []
    for index, value in enumerate(values):
        extra_attributes = dict(port_attributes.data[index].data) if port_attributes else {}
        name, dim_params, slots = (
            extra_attributes.pop(NAME_ATTRIBUTE, None),
            extra_attributes.pop(DIM_PARAMS_ATTRIBUTE, None),
            extra_attributes.pop(SLOTS_ATTRIBUTE, None),
        )
        ports.append(
            Port(
                f"{port_kind}_{index}" if name is None else decode_attribute(name),
                value,
                {} if dim_params is None else _parse_dim_names(decode_attribute(dim_params)),
                None if slots is None else parse_slots(decode_attribute(slots)),
                extra_attributes,
            )
        )
    return ports


def _parse_dim_names(attribute_value: str | tuple[str, ...]) -> dict[int, str]:
    dim_params = [
        dim_param.partition(":")
        for dim_param in (
            attribute_value.split(",") if isinstance(attribute_value, str) else attribute_value
        )
    ]
    return {int(axis): name for axis, _, name in dim_params if axis.isdecimal()}


def _encode_port(port: Port) -> DictionaryAttr:
    attributes = {NAME_ATTRIBUTE: make_string_attr(port.name)}
    if dim_params := [f"{axis}:{name}" for axis, name in sorted(port.dim_names.items())]:
        # onnx-mlir joins the pairs with commas, which is ambiguous for a name such as `max(a,b)`.
        has_comma = any("," in dim_param for dim_param in dim_params)
        attributes[DIM_PARAMS_ATTRIBUTE] = (
            make_strings_attr(dim_params) if has_comma else make_string_attr(",".join(dim_params))
        )
    if port.slots is not None:
        attributes[SLOTS_ATTRIBUTE] = make_string_attr(format_slots(port.slots))
    return DictionaryAttr(attributes | port.extra_attributes)


def set_signature(function: FuncOp, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Record the ports and make `function` return `outputs`.

    Requires the values of `inputs` to be the block arguments.
    """
    get_terminator(function).set_operands([port.value for port in outputs])
    function.arg_attrs = ArrayAttr([_encode_port(port) for port in inputs])
    function.res_attrs = ArrayAttr([_encode_port(port) for port in outputs])
    update_function_type(function)


def update_function_type(function: FuncOp) -> None:
    function.function_type = FunctionType.from_lists(
        function.body.block.arg_types, get_terminator(function).operand_types
    )


def is_lowered(function: FuncOp) -> bool:
    ports = (*get_inputs(function), *get_outputs(function))
    return any(port.slots is not None for port in ports) or any(
        op.name.startswith("barracuda.") for op in function.walk()
    )


def has_optimal_layout(function: FuncOp) -> bool | None:
    """Whether the layout of `function` is proven optimal. None if no layout was assigned."""
    attribute = function.attributes.get(OPTIMAL_LAYOUT_ATTRIBUTE)
    return None if attribute is None else bool(decode_attribute(attribute))
