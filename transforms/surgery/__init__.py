"""Passes that change the signature or the results of a model. They run only on request."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.dialects.core.diagnostics import UsageError
from opt_tool.dialects.signature import get_main_function
from opt_tool.transforms.input_shapes import parse_input_shape, refine_input_shapes
from opt_tool.transforms.rewriting.onnx import OnnxPassRewriter
from opt_tool.transforms.surgery import approximations, binding, extract_subgraph
from opt_tool.transforms.surgery.tensors import require_not_lowered


@dataclass(frozen=True)
class _SurgeryPass(ModulePass):
    changes_model: ClassVar[bool] = True


@dataclass(frozen=True)
class Preserve(_SurgeryPass):
    """Add the named tensors to the outputs, so that no later pass removes or alters them."""

    name = "preserve"

    names: tuple[str, ...]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.names:
            extract_subgraph.preserve_tensors(get_main_function(op), self.names)


@dataclass(frozen=True)
class Cut(_SurgeryPass):
    """Extract the subgraph between the named tensors, with the inputs that it depends on."""

    name = "cut"

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not self.inputs and not self.outputs:
            raise UsageError("cut: expected inputs=NAME,... or outputs=NAME,...")
        extract_subgraph.extract_subgraph(get_main_function(op), self.inputs, self.outputs)


@dataclass(frozen=True)
class Bind(_SurgeryPass):
    """Replace inputs by constants, each as NAME=FILE.npy or NAME=NUMBER, and fold their users."""

    name = "bind"

    inputs: tuple[str, ...]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        binding.bind_inputs(op, self.inputs)


@dataclass(frozen=True)
class FixInputShapes(_SurgeryPass):
    """Set input shapes, each as NAME=1x3x224x224, with ? for a dynamic dimension."""

    name = "fix-input-shapes"

    shapes: tuple[str, ...]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        try:
            shapes_by_name = dict(map(parse_input_shape, self.shapes))
        except ValueError as error:
            raise UsageError(f"{self.name}: {error}") from None
        refine_input_shapes(op, shapes_by_name)


@dataclass(frozen=True)
class Approximate(_SurgeryPass):
    """Replace reflect padding with zero padding, or nearest resizing with linear, for speed."""

    name = "approximate"

    reflect_padding: bool = False
    nearest_resize: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rule_sets = []
        if self.reflect_padding:
            rule_sets.append(approximations.REFLECT_PADDING_RULES)
        if self.nearest_resize:
            rule_sets.append(approximations.NEAREST_RESIZE_RULES)
        if not rule_sets:
            raise UsageError("approximate: expected reflect-padding=true or nearest-resize=true")
        require_not_lowered(get_main_function(op), "approximate")
        OnnxPassRewriter.rewrite_module(op, *rule_sets)
