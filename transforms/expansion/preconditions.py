"""Preconditions that several families of expansions share."""

from opt_tool.dialects.core.windows import Window
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx_expressions import OnnxExpression, Size

_MAX_TABLE_ELEMENT_COUNT = 1 << 24


def require_static_size(size: Size, description: str) -> int:
    if not isinstance(size, int) or size < 1:
        raise NotApplicable(f"{description} must be a positive constant")
    return size


def require_table_size(element_count: int) -> None:
    require_match(
        element_count <= _MAX_TABLE_ELEMENT_COUNT,
        f"the expansion requires a table of {element_count:,} elements;"
        f" the limit is {_MAX_TABLE_ELEMENT_COUNT:,}",
    )


def promote_to_float32(x: OnnxExpression) -> OnnxExpression:
    """Cast `x` to float32. Requires a float type of at most 32 bits."""
    require_match(
        x.dtype.name in ("float32", "float16", "bfloat16"),
        f"the element type {x.dtype.name} is not supported",
    )
    return x.cast("float32")


def read_window(op: OnnxOp, kernel_shape: tuple[int, ...]) -> Window:
    """Return the window of `op`, ignoring `auto_pad`. Requires valid attributes."""
    strides, dilations, pads = (
        op.get_attribute(name) if name in op.schema.attributes else None
        for name in ("strides", "dilations", "pads")
    )
    unit_steps = (1,) * len(kernel_shape)
    window = Window(
        kernel_shape,
        strides or unit_steps,
        dilations or unit_steps,
        pads or (0, 0) * len(kernel_shape),
    )
    if error := window.find_error():
        raise NotApplicable(error)
    require_match(
        min(window.pads, default=0) >= 0, f"'pads' must not be negative, got {list(window.pads)}"
    )
    return window
