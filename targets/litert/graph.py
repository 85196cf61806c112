"""A LiteRT model in memory: subgraphs of built-in operators on tensors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Operation

from opt_tool.dialects.core.tensors import Array, DType, TypeShape, require_static_dim


class Quantization(NamedTuple):
    """A per-tensor scale and zero point, or one scale and zero point per index of `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @property
    def is_per_tensor(self) -> bool:
        return len(self.scales) == 1


@dataclass(eq=False, slots=True)
class Tensor:
    dtype: DType
    shape: TypeShape
    data: Array | None = None
    """The elements of a constant, in any shape. Views of the same memory share a buffer."""
    quantization: Quantization | None = None
    name: str = ""
    block_scales: Tensor | None = None
    """The float16 scale of each block of each row. Blockwise weights have no `quantization`."""

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape of a tensor that is known to have no dynamic dimension, such as a constant."""
        return tuple(map(require_static_dim, self.shape))


class Operator(NamedTuple):
    opcode: str
    """The name of a member of the schema's BuiltinOperator."""
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: dict[str, Any]
    """The fields of the options table, keyed by their names in the schema's Python classes."""


@dataclass(eq=False)
class Subgraph:
    name: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    signature_key: str | None = None
    """The key of the subgraph's signature, or None if only control flow operators call it."""
    source_ops: dict[Tensor, Operation] = field(default_factory=dict)
    """The op that each operator encodes, keyed by the operator's first output."""
