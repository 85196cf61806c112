"""The table that `--list-tensors` prints."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import escape_control_characters
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.signature import Port
from opt_tool.pipeline_syntax import format_option_value
from opt_tool.transforms.surgery.tensors import get_tensor_names, require_not_lowered, resolve_ports


def format_tensor_table(module: ModuleOp) -> str:
    """Return one line per tensor of `module`: its producer, element type, shape and name."""
    function = signature.get_main_function(module)
    require_not_lowered(function, "--list-tensors")
    output_names = {port.name for port in signature.get_outputs(function)}
    rows = [
        (
            _format_producer(port) + (" (output)" if port.name in output_names else ""),
            *_format_type(port),
            format_option_value(port.name),
        )
        for port in resolve_ports(function, get_tensor_names(function))
    ]
    column_widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join([*map(str.ljust, cells, column_widths), name]) for *cells, name in rows)
    return "".join(f"{escape_control_characters(line)}\n" for line in lines)


def _format_producer(port: Port) -> str:
    return port.value.op.name.removeprefix("onnx.") if isinstance(port.value, OpResult) else "input"


def _format_type(port: Port) -> tuple[str, str]:
    """Return the element type and shape of `port`, or its MLIR type if it is not a tensor."""
    spec = get_tensor_spec(port.value.type)
    if spec is None:
        return str(port.value.type), "-"
    dtype_name = "string" if spec.dtype.kind == "O" else spec.dtype.name
    if spec.shape is None:
        return dtype_name, "unranked"
    dim_texts = (
        port.dynamic_dim_names.get(axis, "?") if size is None else str(size)
        for axis, size in enumerate(spec.shape)
    )
    return dtype_name, f"[{','.join(dim_texts)}]"
