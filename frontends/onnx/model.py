"""Import of a ModelProto: the main function, its signature and the metadata."""

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Region

from opt_tool.dialects import signature
from opt_tool.dialects.core.attributes import make_int_attr, make_string_attr, make_strings_attr
from opt_tool.dialects.core.diagnostics import Diagnostic, InputError, emit_diagnostic
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.onnx import metadata
from opt_tool.dialects.onnx.ops import EntryPointOp, ReturnOp
from opt_tool.dialects.onnx.protos import pb, read_dim_names, read_type
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, format_onnx_type
from opt_tool.dialects.signature import Port
from opt_tool.frontends.onnx.graphs import GraphImporter, get_runtime_inputs
from opt_tool.frontends.onnx.nodes import add_error_location, decode_name, get_initializer_names
from opt_tool.frontends.onnx.storage import TensorStorage

MAIN_FUNCTION_NAME = "main_graph"
_MIN_IR_VERSION_WITH_DEFAULT_INPUTS = 4
"""Before this IR version, every initializer had to be listed as an input."""
_MAX_LISTED_NAMES = 3


def import_model(model: pb.ModelProto, storage: TensorStorage | None = None) -> ModuleOp:
    """Convert `model` to a module. Without `storage`, `model` must not have external data."""
    if not model.HasField("graph"):
        raise InputError("not an ONNX model: it has no graph")
    graph = model.graph
    inputs = get_runtime_inputs(graph)
    for value_info in (*inputs, *graph.output):
        if not isinstance(value_info.name, str):
            raise InputError(
                f"the input or output name '{decode_name(value_info.name)}' is not UTF-8"
            )
    for value_info in inputs:
        with add_error_location(f"input '{value_info.name}'"):
            if read_type(value_info.type) == UNKNOWN_TYPE:
                raise InputError("has no type")

    block, output_values = GraphImporter(model, storage or TensorStorage()).import_main_graph()
    if model.ir_version >= _MIN_IR_VERSION_WITH_DEFAULT_INPUTS:
        _report_constant_inputs(graph)
    block.add_op(ReturnOp(operands=output_values))
    input_ports = [
        Port(input_info.name, argument, read_dim_names(input_info.type))
        for input_info, argument in zip(inputs, block.args)
    ]
    output_ports = [
        _add_dim_names(value_info, Port(value_info.name, value))
        for value_info, value in zip(graph.output, output_values)
    ]
    function = FuncOp(
        MAIN_FUNCTION_NAME,
        (block.arg_types, [value.type for value in output_values]),
        Region(block),
    )
    signature.set_signature(function, input_ports, output_ports)
    entry_point = EntryPointOp(properties={"func": SymbolRefAttr(MAIN_FUNCTION_NAME)})
    return ModuleOp([function, entry_point], _read_metadata(model))


def _report_constant_inputs(graph: pb.GraphProto) -> None:
    initializer_names = get_initializer_names(graph)
    quoted_names = [
        f"'{decode_name(value_info.name)}'"
        for value_info in graph.input
        if value_info.name in initializer_names
    ]
    if len(quoted_names) == 1:
        emit_diagnostic(
            Diagnostic(
                "note", f"input {quoted_names[0]} has an initializer, so it becomes a constant"
            )
        )
    elif quoted_names:
        names_text = ", ".join(quoted_names[:_MAX_LISTED_NAMES]) + ", ..." * (
            len(quoted_names) > _MAX_LISTED_NAMES
        )
        message = (
            f"{len(quoted_names)} inputs have initializers, so they become constants: {names_text}"
        )
        emit_diagnostic(Diagnostic("note", message))


def _add_dim_names(value_info: pb.ValueInfoProto, port: Port) -> Port:
    """Check `port` against `value_info`, and return `port` with its dynamic dimension names."""
    with add_error_location(f"output '{value_info.name}'"):
        declared_type = read_type(value_info.type)
        expected_type_name, actual_type_name = (
            format_onnx_type(declared_type),
            format_onnx_type(port.value.type),
        )
        if (
            expected_type_name
            and actual_type_name
            and expected_type_name != actual_type_name
            and "optional" not in expected_type_name + actual_type_name
        ):
            raise InputError(f"is declared as {expected_type_name}, but is {actual_type_name}")
    spec, shape = get_tensor_spec(declared_type), port.shape
    if spec is None or spec.shape is None or shape is None or len(spec.shape) != len(shape):
        return port
    dim_names = {
        axis: name for axis, name in read_dim_names(value_info.type).items() if shape[axis] is None
    }
    return Port(port.name, port.value, dim_names)


def _read_metadata(model: pb.ModelProto) -> dict[str, Attribute]:
    attributes: dict[str, Attribute] = {}
    if model.graph.name not in ("", MAIN_FUNCTION_NAME):
        attributes[metadata.GRAPH_NAME] = make_string_attr(decode_name(model.graph.name))
    for attribute_name, field_name in metadata.MODEL_FIELD_BY_ATTRIBUTE_NAME.items():
        if field_value := getattr(model, field_name):
            is_integer = isinstance(field_value, int)
            attributes[attribute_name] = (
                make_int_attr(field_value)
                if is_integer
                else make_string_attr(decode_name(field_value))
            )
    if model.metadata_props:
        key_value_attributes = [
            make_strings_attr(map(decode_name, (metadata_property.key, metadata_property.value)))
            for metadata_property in model.metadata_props
        ]
        attributes[metadata.METADATA_PROPS] = ArrayAttr(key_value_attributes)
    return attributes
