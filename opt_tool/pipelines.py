"""The compilation pipelines: passes that run a sequence of other passes."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.pass_manager import is_module_lowered
from opt_tool.pass_registry import get_pass_class
from opt_tool.transforms.layout.boundary import BoundaryOptions

_QUANTIZED_OPS = {
    "onnx.QLinearConv",
    "onnx.QLinearMatMul",
    "onnx.ConvInteger",
    "onnx.MatMulInteger",
}


def _create_pass(pass_name: str, **options: object) -> ModulePass:
    return get_pass_class(pass_name)(**options)


@dataclass(frozen=True)
class _Pipeline(ModulePass):
    optimize: bool = True
    """Whether to fuse and recognize layers. If false, each layer is comparable to its ONNX node."""
    preserve: tuple[str, ...] = ()
    """The names of intermediate tensors to add as outputs."""

    def get_passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for module_pass in self.get_passes(op):
            module_pass.apply(ctx, op)

    def _get_onnx_passes(
        self, module: ModuleOp, *, expand_formulas: bool = True
    ) -> Iterator[ModulePass]:
        if self.preserve:
            yield _create_pass("preserve", names=self.preserve)
        op_names = {op.name for op in module.walk()}
        if "onnx.Custom" in op_names:
            yield _create_pass("expand-contrib")
        if op_names & _QUANTIZED_OPS:
            yield _create_pass("expand-quantized")
        yield _create_pass("simplify")
        if expand_formulas:
            yield _create_pass("expand-formulas")
        yield _create_pass("recognize-spatial")
        if self.optimize:
            fusion_pass_names = (
                "recognize-composites",
                "select-rows-early",
                "fuse-linear",
                "fold-padding",
            )
            yield from map(_create_pass, fusion_pass_names)
        yield _create_pass("validate-nchw", layers=False, verify=False)

    def _get_layer_fusion_passes(self) -> Iterator[ModulePass]:
        yield from map(
            _create_pass, ("fuse-dense-bias", "fuse-activations") if self.optimize else ()
        )
        yield _create_pass("share-weights")


@dataclass(frozen=True)
class LayoutNhwc(BoundaryOptions, _Pipeline):
    """Compile to channels-last layers, with the fewest bytes transposed."""

    name = "layout-nhwc"

    strict: bool = False
    """Whether an op that has no layer is an error instead of a warning."""

    def get_passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        if not (is_input_lowered := is_module_lowered(module)):
            yield from self._get_onnx_passes(module)
            yield _create_pass("carry-channels-last")
            yield _create_pass("assign-layout", io=self.io, keep=self.keep, nhwc=self.nhwc)
            yield _create_pass("convert-onnx-to-barracuda")
            yield _create_pass("fold-transposes")
            yield from self._get_layer_fusion_passes()
        yield _create_pass(
            "validate-nhwc", strict=self.strict, verify=False, signature=is_input_lowered
        )


@dataclass(frozen=True)
class LayoutNchw(_Pipeline):
    """Compile to layers on tensors in ONNX order, with transposes around each spatial layer."""

    name = "layout-nchw"

    strict: bool = False
    """Whether an op that has no layer is an error instead of a warning."""

    def get_passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        if not (is_input_lowered := is_module_lowered(module)):
            yield from self._get_onnx_passes(module)
            yield _create_pass("convert-onnx-to-barracuda")
            yield from self._get_layer_fusion_passes()
        yield _create_pass(
            "validate-nhwc", strict=self.strict, verify=False, signature=is_input_lowered
        )


@dataclass(frozen=True)
class OptimizeOnnx(_Pipeline):
    """Optimize into standard ONNX with the same inputs and outputs, and the fewest transposes."""

    name = "optimize-onnx"

    def get_passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        if not is_module_lowered(module):
            yield from self._get_onnx_passes(module, expand_formulas=False)
            yield _create_pass("assign-layout", io="keep", target="onnx")
            yield _create_pass("convert-onnx-to-barracuda")
        yield _create_pass("convert-barracuda-to-onnx")
