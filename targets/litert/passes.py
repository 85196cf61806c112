"""The passes that legalize a module for LiteRT, so that the writer only encodes the module."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from opt_tool.dialects.barracuda.elementwise import CastLayer, QuantizeLayer
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.dialects.signature import get_functions
from opt_tool.targets.litert.int8_selection import LiteRtInt8
from opt_tool.targets.litert.legality.table import LEGALITY
from opt_tool.targets.litert.legalization import (
    dynamic_sizes,
    empty_tensors,
    gpu,
    integers,
    kernels,
    movement,
    narrow_indexing,
    non_max_suppression,
    ranges,
    scatters,
    shapes,
    weights,
)
from opt_tool.targets.litert.legalization.float16 import promote_float16
from opt_tool.targets.litert.legalization.quantization import legalize_quantization
from opt_tool.targets.litert.profiles import has_gpu_profile
from opt_tool.targets.litert.xnnpack.elementwise import LEGALIZED_RULES
from opt_tool.targets.litert.xnnpack.tuning import apply_exact_tuning, apply_fast_math_tuning
from opt_tool.transforms.analysis.quantization import has_integer_only_attribute, is_integer_only
from opt_tool.transforms.decomposition import loops
from opt_tool.transforms.fast_math import is_fast_math_enabled
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, LayerRulePass
from opt_tool.transforms.rewriting.driver import Rules

_PREPARED_ATTRIBUTE = "litert.prepared"
"""Marks a module that `prepare-litert` has processed, so that it is not tuned a second time."""

_DECOMPOSITION_RULES = LEGALITY.create_decomposition_rules()


def _is_float64_cast(op: Operation) -> bool:
    return isinstance(op, CastLayer) and get_dtype(op.result) == "float64"


@dataclass(frozen=True)
class LiteRtTypes(ModulePass):
    """Convert float16 and float64 to float32, and rewrite quantization for LiteRT."""

    name = "litert-types"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(map(_is_float64_cast, op.walk())):
            from opt_tool.targets.litert.legalization import float64

            LayerRewriter.rewrite_module(op, float64.RULES)
        for function in get_functions(op):
            promote_float16(function)
            dynamic_sizes.narrow_size_divisions(function)
        legalize_quantization(op)


@dataclass(frozen=True)
class LiteRtTune(ModulePass):
    """Rewrite layers into equivalent ones that XNNPACK runs faster."""

    name = "litert-tune"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        tune_function = apply_fast_math_tuning if is_fast_math_enabled(op) else apply_exact_tuning
        for function in get_functions(op):
            is_quantized = any(isinstance(layer, QuantizeLayer) for layer in function.walk())
            if not (is_quantized and is_integer_only(function)):  # tuning adds float layers
                tune_function(function)
            elif has_integer_only_attribute(function):
                from opt_tool.targets.litert.xnnpack import unused_channels, window_packing

                LayerRewriter(function).run([unused_channels.RULES, window_packing.RULES])


@dataclass(frozen=True)
class LiteRtLayers(LayerRulePass):
    """Decompose the layers that LiteRT has no operator for."""

    name = "litert-layers"

    def rules(self) -> Sequence[Rules]:
        return [
            dynamic_sizes.RULES,
            narrow_indexing.RULES,
            shapes.RULES,
            integers.RULES,
            weights.RULES,
            gpu.RULES,
            movement.RULES,
            kernels.RULES,
            empty_tensors.RULES,
            non_max_suppression.RULES,
            ranges.RULES,
            scatters.RULES,
            _DECOMPOSITION_RULES,
            loops.SCAN_RULES,
        ]


@dataclass(frozen=True)
class LiteRtGpu(ModulePass):
    """Rewrite layers into forms that the GPU accelerator supports, within the range of float16."""

    name = "litert-gpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from opt_tool.targets.litert.gpu.pipeline import rewrite_function_for_gpu

        for function in get_functions(op):
            rewrite_function_for_gpu(function, LiteRtLayers().rules())


@dataclass(frozen=True)
class PrepareLiteRt(ModulePass):
    """Run the passes that precede writing a .tflite file. `tune=false` skips litert-tune."""

    name = "prepare-litert"

    tune: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        LiteRtTypes().apply(ctx, op)
        is_prepared = _PREPARED_ATTRIBUTE in op.attributes
        layer_rules = list(LiteRtLayers().rules())
        if has_gpu_profile(op) and not is_prepared:
            LiteRtGpu().apply(ctx, op)
        elif self.tune and not is_prepared:
            LiteRtTune().apply(ctx, op)
            layer_rules.append(LEGALIZED_RULES)
        LayerRewriter.rewrite_module(op, *layer_rules)
        LiteRtInt8().apply(ctx, op)
        op.attributes[_PREPARED_ATTRIBUTE] = UnitAttr()
