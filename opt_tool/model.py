"""A model's IR and its provenance."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from opt_tool.dialects.core.diagnostics import Diagnostic
from opt_tool.dialects.core.input_files import InputFile
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.traits import ReshapeLike, ViewLike, has_trait
from opt_tool.dialects.onnx.ops import get_operator_name

QUANTIZATION_ATTRIBUTE = "opt_tool.quantization"
"""Module attribute, set by `quantize`, that records the accuracy and each layer's precision."""

_NON_COMPUTE_OPS = {
    "builtin.module",
    "func.func",
    "func.return",
    "onnx.Constant",
    "onnx.EntryPoint",
    "onnx.NoValue",
    "onnx.Return",
    "onnx.Yield",
    "barracuda.constant",
}


@dataclass(frozen=True, eq=False)
class Model:
    """The result of `load` and `compile`. API functions mutate a model only with `in_place`."""

    module: ModuleOp = field(repr=False)
    """The IR, as an xDSL module."""
    diagnostics: tuple[Diagnostic, ...] = ()
    """The warnings and notes emitted during loading and compilation."""
    source: Path | bytes | None = field(default=None, repr=False)
    """The ONNX file or serialized ModelProto from which the model was imported."""
    original: ModuleOp | None = field(default=None, repr=False)
    """The IR before any pass; None if the model was compiled with `in_place`."""
    stages: tuple[ModulePass, ...] = field(default=(), repr=False)
    """The passes that have run since loading, with pipelines expanded."""
    original_layer_counts: dict[str, int] = field(default_factory=dict, repr=False)
    input_files: tuple[InputFile, ...] = field(default=(), repr=False)
    """The files that were read: the ONNX file, external data, weights files and `bind` files."""
    signatures: Mapping[str, Model] = field(default_factory=dict, repr=False)
    """Maps each signature name to a single-function model. Empty without signatures."""
    source_operators: dict[str, str] = field(default_factory=dict, repr=False)
    """Maps each node name to its operator name before any pass."""


def is_transpose(op: Operation) -> bool:
    return has_trait(op, ViewLike) and not has_trait(op, ReshapeLike)


def get_operators_by_node(module: ModuleOp) -> dict[str, str]:
    compute_ops = (op for op in module.walk() if op.name not in _NON_COMPUTE_OPS)
    return {
        node_name: get_operator_name(op) for op in compute_ops if (node_name := get_node_name(op))
    }


def count_layers(module: ModuleOp) -> dict[str, int]:
    """Count the ops of `module` by name, excluding constants, terminators and containers."""
    op_counts = Counter(op.name for op in module.walk())
    return {name: op_counts[name] for name in sorted(op_counts.keys() - _NON_COMPUTE_OPS)}
