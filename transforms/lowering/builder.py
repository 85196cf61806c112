"""Emission of layers, and of the scalar layers that compute dynamic dimensions."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.constants.attribute import get_fingerprint
from opt_tool.dialects.core.dims import Atom, Dim, Shape, SymbolicDim, convert_to_type_shape
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.tensors import Array, DType, make_tensor_type
from opt_tool.dialects.onnx.interfaces import SymbolSource
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.block_builder import BlockBuilder
from opt_tool.transforms.target_profile import TargetProfile


def make_slotted_type(dtype: DType, shape: Shape) -> Attribute:
    return make_tensor_type(dtype, convert_to_type_shape(shape))


class LayerBuilder(BlockBuilder):
    def __init__(
        self,
        facts: ShapeAnalysis,
        profile: TargetProfile,
        block: Block,
        read_symbol: Callable[[SymbolSource, SymbolicDim], SSAValue],
    ):
        super().__init__(block)
        self.facts, self.profile = facts, profile
        self.source_op: Operation | None = None
        """The op being lowered, from which new layers derive their location."""
        self._read_symbol = read_symbol

    @property
    def location(self) -> LocationAttr:
        return UnknownLoc() if self.source_op is None else derive_location(self.source_op)

    def emit(self, layer_kind: str, *operands: SSAValue, **parameters: Any) -> OpResult:
        return self.append_op(
            LAYERS[layer_kind].create_from_operands(*operands, location=self.location, **parameters)
        ).result

    def emit_constant(self, array: Array) -> SSAValue:
        cache_key = ("constant", get_fingerprint(array))
        if cache_key not in self.cache:
            self.cache[cache_key] = self.append_op(ConstantLayer.create_from_array(array)).result
        value: SSAValue = self.cache[cache_key]
        return value

    def emit_scalar(self, scalar: object, dtype: DType) -> SSAValue:
        return self.emit_constant(np.full((1,) * RANK, scalar, dtype))

    # Dynamic dimensions

    def register_dims(self, value: SSAValue, shape: Shape) -> None:
        """Record `value` as the run-time source of the symbolic dimensions in `shape`."""
        for slot, dim in enumerate(shape):
            if isinstance(dim, SymbolicDim):
                self.cache["slot", dim] = (value, slot)

    def emit_dynamic_values(
        self, dims: Iterable[Dim]
    ) -> tuple[tuple[int | None, ...], list[SSAValue]]:
        """Return `dims` as a layer parameter, and a scalar operand per symbolic entry."""
        dims = list(dims)
        return convert_to_type_shape(dims), [
            self.emit_dim(dim) for dim in dims if isinstance(dim, SymbolicDim)
        ]

    def emit_dim(self, dim: Dim) -> SSAValue:
        if isinstance(dim, int):
            return self.emit_scalar(dim, np.dtype(np.int64))
        if ("size", dim) not in self.cache:
            self.cache["size", dim] = self.emit_size_layer(dim) or self._emit_dim_product(dim)
        value: SSAValue = self.cache["size", dim]
        return value

    def emit_size_layer(self, dim: SymbolicDim) -> SSAValue | None:
        """Emit a `size` layer that reads `dim` from a registered tensor.

        Return None if no registered tensor has `dim`.
        """
        if ("slot", dim) not in self.cache:
            return None
        value, slot = self.cache["slot", dim]
        return self.emit("size", value, axis=slot)

    def _emit_dim_product(self, dim: SymbolicDim) -> SSAValue:
        if dim.coefficient == 1 and len(dim.atoms) == 1:
            return self._emit_atom(dim.atoms[0])
        factors: list[Dim] = [SymbolicDim(1, (atom,)) for atom in dim.atoms]
        return self._emit_binary_layer_chain(
            "mul", factors if dim.coefficient == 1 else [*factors, dim.coefficient]
        )

    def _emit_atom(self, atom: Atom) -> SSAValue:
        if atom.kind == "symbol":
            return self._read_symbol(self.facts.symbol_sources[atom], SymbolicDim(1, (atom,)))
        if atom.kind != "floordiv":
            return self._emit_binary_layer_chain(
                "add" if atom.kind == "sum" else atom.kind, atom.arguments
            )
        numerator, divisor = map(self.emit_dim, atom.arguments)
        if not atom.is_non_negative:  # div truncates, and mod has the divisor's sign
            numerator = self.emit("sub", numerator, self.emit("mod", numerator, divisor))
        return self.emit("div", numerator, divisor)

    def _emit_binary_layer_chain(self, layer_kind: str, dims: Iterable[Dim]) -> SSAValue:
        return reduce(lambda lhs, rhs: self.emit(layer_kind, lhs, rhs), map(self.emit_dim, dims))
