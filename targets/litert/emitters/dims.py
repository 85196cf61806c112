"""Emitting the int32 operators that compute the dynamic dimensions of one subgraph.

Each dimension is computed once. Where possible it is computed from the shapes of the subgraph's
inputs, since a SHAPE operator on an intermediate tensor would end an XNNPACK partition.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import ArrayLike, DTypeLike
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from opt_tool.dialects.core.dims import (
    Atom,
    Dim,
    Shape,
    SymbolicDim,
    divide_dims_exactly,
    get_factors,
    multiply_dims,
)
from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape, get_static_shape
from opt_tool.targets.litert.graph import Subgraph, Tensor
from opt_tool.targets.litert.limits import MAX_INT32
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis

_OPCODES_BY_ATOM_KIND = {"sum": "ADD", "min": "MINIMUM", "max": "MAXIMUM"}
_OPCODES_WITH_FUSED_ACTIVATION = ("ADD", "SUB", "MUL", "DIV")


class OperatorSink(Protocol):
    """The part of `Encoder` that adds operators."""

    graph: Subgraph

    def emit(
        self,
        opcode: str,
        inputs: Sequence[Tensor | None],
        shape: TypeShape | None = None,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor: ...

    def emit_constant(self, values: ArrayLike) -> Tensor: ...


class DimEmitter:
    """Emits and caches the dimensions of a subgraph, each as an int32 tensor of shape [1]."""

    def __init__(self, sink: OperatorSink, analysis: DimEqualityAnalysis | None):
        self.analysis = analysis
        self._sink = sink
        self._dims_by_tensor: dict[Tensor, tuple[Dim, ...]] = {}
        self._sources_by_dim: dict[Dim, tuple[Tensor, int]] = {}
        self._tensors_by_dim: dict[Dim, Tensor] = {}
        self._shapes_by_tensor: dict[Tensor, Tensor] = {}
        self._binary_op_cache: dict[tuple[object, ...], Tensor] = {}
        self._dim_read_cache: dict[tuple[Tensor, int], Tensor] = {}

    def _get_analysis(self, value: SSAValue) -> DimEqualityAnalysis:
        if self.analysis is None:
            op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
            while not isinstance(op, FuncOp):
                assert op is not None
                op = op.parent_op()
            self.analysis = DimEqualityAnalysis(op)
        return self.analysis

    def get_shape(self, value: SSAValue) -> Shape:
        static_shape = get_static_shape(value)
        return self._get_analysis(value).get_shape(value) if static_shape is None else static_shape

    def get_dynamic_dims(self, value: SSAValue) -> tuple[Dim, ...]:
        """Return the expression for each `?` in the type of `value`."""
        sizes_and_dims = zip(get_ranked_shape(value), self.get_shape(value))
        return tuple(dim for size, dim in sizes_and_dims if size is None)

    def get_scalar(self, value: SSAValue) -> Dim:
        return self._get_analysis(value).get_scalar(value)

    def register_view(self, value: SSAValue, tensor: Tensor) -> None:
        """Record the dynamic dimensions of `tensor`, which has the elements of `value`."""
        dynamic_axes = [axis for axis, size in enumerate(tensor.shape) if size is None]
        if (
            not dynamic_axes
            or tensor in self._dims_by_tensor
            or get_static_shape(value) is not None
        ):
            return
        dynamic_dims = self.get_dynamic_dims(value)
        if len(dynamic_axes) == 1:
            static_element_count = multiply_dims(size for size in tensor.shape if size is not None)
            quotient = divide_dims_exactly(
                multiply_dims(self.get_shape(value)), static_element_count
            )
            dynamic_dims = () if quotient is None else (quotient,)
        if len(dynamic_dims) == len(dynamic_axes):
            self._dims_by_tensor[tensor] = dynamic_dims
            for dim, axis in zip(dynamic_dims, dynamic_axes):
                self._sources_by_dim.setdefault(dim, (tensor, axis))

    def emit_tensor_dim(self, tensor: Tensor, axis: int) -> int | Tensor:
        if (size := tensor.shape[axis]) is not None:
            return size
        dynamic_dims = self._dims_by_tensor.get(tensor)
        dim_tensor = (
            self.emit_dim(dynamic_dims[tensor.shape[:axis].count(None)]) if dynamic_dims else None
        )
        return dim_tensor or self._emit_dim_read(tensor, axis)

    def emit_dim(self, dim: Dim) -> Tensor | None:
        """Emit `dim`.

        Returns None if no registered tensor has `dim` and `dim` cannot be computed in int32.
        """
        if isinstance(dim, int):
            return self._sink.emit_constant([dim]) if abs(dim) <= MAX_INT32 else None
        if dim not in self._tensors_by_dim:
            assert self.analysis is not None
            representative = self.analysis.get_representative(dim)
            if isinstance(representative, int):
                return self.emit_dim(representative)
            tensor_and_axis = self._sources_by_dim.get(representative)
            is_input_dim = (
                tensor_and_axis is not None and tensor_and_axis[0] in self._sink.graph.inputs
            )
            should_compute = not is_input_dim and self.analysis.fits_int32(dim)
            dim_tensor = self._emit_dim_product(dim) if should_compute else None
            if dim_tensor is None:
                if tensor_and_axis is None:
                    return None
                dim_tensor = self._emit_dim_read(*tensor_and_axis)
            self._tensors_by_dim[dim] = dim_tensor
        return self._tensors_by_dim[dim]

    def _emit_dim_read(self, tensor: Tensor, axis: int) -> Tensor:
        """Read `axis` from the SHAPE of `tensor`, which LiteRT evaluates only on allocation."""
        sink = self._sink
        if tensor not in self._shapes_by_tensor:
            self._shapes_by_tensor[tensor] = sink.emit(
                "SHAPE", [tensor], (len(tensor.shape),), np.int32, outType=TensorType.INT32
            )
        if len(tensor.shape) == 1:
            return self._shapes_by_tensor[tensor]
        if (tensor, axis) not in self._dim_read_cache:
            slice_bounds = (sink.emit_constant([bound]) for bound in (axis, axis + 1, 1))
            self._dim_read_cache[tensor, axis] = sink.emit(
                "STRIDED_SLICE", [self._shapes_by_tensor[tensor], *slice_bounds], (1,), endMask=0
            )
        return self._dim_read_cache[tensor, axis]

    def _emit_dim_product(self, dim: SymbolicDim) -> Tensor | None:
        coefficient, atoms = get_factors(dim)
        if coefficient == 1 and len(atoms) == 1:
            return self._emit_atom(atoms[0])
        factors: list[Dim] = [SymbolicDim(1, (atom,)) for atom in atoms]
        return self._emit_op_chain("MUL", factors if coefficient == 1 else [*factors, coefficient])

    def _emit_atom(self, atom: Atom) -> Tensor | None:
        if atom.kind == "symbol":
            return None
        if atom.kind != "floordiv":
            return self._emit_op_chain(_OPCODES_BY_ATOM_KIND[atom.kind], atom.arguments)
        numerator, divisor = map(self.emit_dim, atom.arguments)
        if numerator is None or divisor is None:
            return None
        if not atom.is_non_negative:  # DIV truncates
            remainder = self.emit_binary_op("FLOOR_MOD", numerator, divisor)
            numerator = self.emit_binary_op("SUB", numerator, remainder)
        return self.emit_binary_op("DIV", numerator, divisor)

    def _emit_op_chain(self, opcode: str, dims: Sequence[Dim]) -> Tensor | None:
        operands = []
        for dim in dims:
            if (operand := self.emit_dim(dim)) is None:
                return None
            operands.append(operand)
        return reduce(lambda lhs, rhs: self.emit_binary_op(opcode, lhs, rhs), operands)

    def emit_binary_op(self, opcode: str, *operands: int | Tensor) -> Tensor:
        """Emit the int32 operator `opcode` on `operands`, which are two dimension sizes."""
        operand_tensors = [
            self._sink.emit_constant([operand]) if isinstance(operand, int) else operand
            for operand in operands
        ]
        options = {"fusedActivationFunction": 0} if opcode in _OPCODES_WITH_FUSED_ACTIVATION else {}
        if (cache_key := (opcode, *operand_tensors)) not in self._binary_op_cache:
            self._binary_op_cache[cache_key] = self._sink.emit(
                opcode, operand_tensors, (1,), np.int32, **options
            )
        return self._binary_op_cache[cache_key]
