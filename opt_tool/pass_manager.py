"""Runs a sequence of passes as stages, expanding nested pipelines."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.context import create_context
from opt_tool.dialects.core.tensors import TypeShape
from opt_tool.pass_registry import get_pass_class

type Observer = Callable[[ModulePass, ModuleOp], AbstractContextManager[object]]
"""Returns a context manager that is entered around each stage."""


@dataclass(frozen=True)
class InputShapeStage(ModulePass):
    """Applies `--input-shape` and `--dim` as a stage, so that they are timed and replayed.

    Unlike the pass fix-input-shapes, this stage does not set `changes_model`.
    """

    name = "input-shape"

    shapes: Mapping[str, TypeShape]
    dims: Mapping[str, int]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from opt_tool.transforms.input_shapes import apply_dims_to_shapes, refine_input_shapes

        shapes_with_dims = apply_dims_to_shapes(op, self.dims, self.shapes)
        if self.shapes:
            refine_input_shapes(op, self.shapes)
        if self.dims:
            refine_input_shapes(op, shapes_with_dims)


def is_module_lowered(module: ModuleOp) -> bool:
    return all(map(signature.is_lowered, signature.get_functions(module)))


@dataclass(frozen=True)
class ImpliedLowering(ModulePass):
    """Runs `layout-nhwc`, unless an earlier pass has lowered the module."""

    name = "implied-lowering"

    def get_passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        if not is_module_lowered(module):
            yield get_pass_class("layout-nhwc")()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_passes([self], op)


def expand_pipelines(passes: Iterable[ModulePass], module: ModuleOp) -> Iterator[ModulePass]:
    """Yield the stages of `passes` lazily, since each depends on the current state of `module`."""
    for module_pass in passes:
        if get_passes := getattr(module_pass, "get_passes", None):
            yield from expand_pipelines(get_passes(module), module)
        else:
            yield module_pass


def run_passes(
    passes: Iterable[ModulePass], module: ModuleOp, observe: Observer | None = None
) -> list[ModulePass]:
    """Apply `passes` to `module` in place, and return the stages that ran."""
    context, completed_stages = create_context(), []
    for stage in expand_pipelines(passes, module):
        with nullcontext() if observe is None else observe(stage, module):
            stage.apply(context, module)
        completed_stages.append(stage)
    return completed_stages
