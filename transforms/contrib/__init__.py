"""Expansion of ONNX Runtime's contrib operators into standard operators."""

from dataclasses import dataclass

from opt_tool.transforms.contrib import (
    activations,
    attention,
    blockwise,
    group_query_attention,
    linear,
    norms,
    quantized,
    registry,
    rotary,
)
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxRulePass

_REGISTERING_MODULES = (
    activations,
    blockwise,
    quantized,
    attention,
    group_query_attention,
    linear,
    norms,
    rotary,
)


@dataclass(frozen=True)
class ExpandContrib(OnnxRulePass):
    """Expand ONNX Runtime's contrib operators (com.microsoft) into standard operators."""

    name = "expand-contrib"

    def rules(self) -> list[Rules]:
        return [registry.RULES]
