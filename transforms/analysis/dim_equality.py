"""Symbolic dimensions of the values in a lowered function.

A lowered type writes every dynamic dimension as `?`. This analysis recovers an expression for each
such dimension, over symbols that denote input dimensions and data-dependent sizes. Equal
expressions are equal in every run that succeeds; different expressions may still be equal. In a
loop body, an expression refers to the current iteration.

The function is traversed once, on the first query that types cannot answer. The IR is not modified,
and the results are invalid after the IR changes.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.elementwise import (
    CastLayer,
    ClipLayer,
    DequantizeLayer,
    ElementwiseLayer,
    QuantizeLayer,
)
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import (
    ArgLayer,
    AxesNormLayer,
    AxisLayer,
    ReductionLayer,
    TopKLayer,
)
from opt_tool.dialects.barracuda.reshaping import (
    ExpandLayer,
    FillLikeLayer,
    FromOnnxLayer,
    ReshapeLayer,
    SizeLayer,
    TileLayer,
    ToOnnxLayer,
    TransposeLayer,
)
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, RANK, C, H, N, W, make_slot_shape
from opt_tool.dialects.barracuda.spatial import (
    BlockLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
    LrnLayer,
    PoolLayer,
    ResizeLayer,
    SpatialNormLayer,
    WindowLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import (
    Dim,
    Shape,
    SymbolicDim,
    add_dims,
    divide_dims_exactly,
    estimate_size,
    get_expression_depth,
    get_factors,
    is_non_negative_dim,
    make_max_dim,
    make_min_dim,
    make_symbol,
    multiply_dims,
)
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, get_shape, get_static_shape
from opt_tool.dialects.core.traits import ViewLike, has_trait
from opt_tool.dialects.onnx.operators.control import get_yielded_values
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.analysis.dim_bounds import Int32DimBounds
from opt_tool.transforms.analysis.loop_state import LOOP_OP_TYPES, get_carried_range

_UNBOUNDED_INDEX = 2**31 - 1
"""A slice bound of this magnitude is assumed to exceed every dimension."""
_MAX_EXPRESSION_SIZE = 32
"""The maximum depth and length of an expression.

A larger expression is replaced by a symbol, which keeps the analysis linear.
"""
_SCALAR_OPERATOR_BY_KIND: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": make_min_dim,
    "max": make_max_dim,
}
_SHAPE_OPERAND_INDEX_BY_OP_TYPE = {
    "GatherElements": 1,
    **dict.fromkeys(("ScatterElements", "ScatterND", "Trilu", "LpNormalization"), 0),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), 0),
}
"""For an `OperatorLayer`, the index of the operand that has the shape of the result."""

type _PartialShape = Sequence[Dim | None]


class DimSource(NamedTuple):
    """A tensor from which a dimension can be read at run time."""

    value: SSAValue
    slot: int
    """The slot index, or the axis index if `value` is not a rank-8 tensor."""


class DimEqualityAnalysis:
    """Symbolic dimension queries on one function.

    With `trust_dim_names`, input dimensions that have the same name are assumed equal.
    """

    def __init__(self, function: FuncOp, *, trust_dim_names: bool = False):
        self._function, self._trust_dim_names = function, trust_dim_names
        self._propagation: _DimPropagation | None = None

    def get_shape(self, value: SSAValue) -> Shape:
        """Return the dimensions of the ranked tensor `value`."""
        static_shape = get_static_shape(value)
        return self._get_propagation().get_shape(value) if static_shape is None else static_shape

    def get_scalar(self, value: SSAValue) -> Dim:
        """Return the expression that the int64 scalar `value` computes, or else a new symbol."""
        return self._get_propagation().get_scalar(value)

    def get_representative(self, dim: Dim) -> Dim:
        """Return the expression that `get_shape` uses for every dimension known to equal `dim`."""
        return self._get_propagation().get_representative(dim)

    def fits_int32(self, dim: Dim) -> bool:
        """Whether `dim` and its subexpressions fit int32, assuming that all element counts fit."""
        return self._get_propagation().int32_bounds.fits_int32(dim)

    def find_source(self, dim: SymbolicDim, user: Operation) -> DimSource | None:
        """Find the earliest tensor that has the dimension `dim` and dominates `user`."""
        propagation, dim_source = self._get_propagation(), None
        ancestor: Operation | None = user
        while ancestor is not None and (block := ancestor.parent) is not None:
            candidate_source = propagation.source_by_block_and_dim.get(
                (block, propagation.get_representative(dim))
            )
            if candidate_source is not None:
                owner, index_by_op = candidate_source.value.owner, propagation.index_by_op
                if isinstance(owner, Block) or index_by_op[owner] < index_by_op[ancestor]:
                    dim_source = candidate_source
            ancestor = ancestor.parent_op()
        return dim_source

    def _get_propagation(self) -> _DimPropagation:
        if self._propagation is None:
            self._propagation = _DimPropagation(self._function, self._trust_dim_names)
        return self._propagation


class _DimPropagation:
    """One forward traversal, with a union-find structure for the equalities that ops imply."""

    def __init__(self, function: FuncOp, trust_dim_names: bool):
        self.index_by_op: dict[Operation, int] = {}
        self.source_by_block_and_dim: dict[tuple[Block | None, Dim], DimSource] = {}
        self.int32_bounds = Int32DimBounds()
        self._function = function
        self._shape_by_value: dict[SSAValue, Shape] = {}
        self._scalar_by_value: dict[SSAValue, Dim] = {}
        self._parent_by_dim: dict[Dim, Dim] = {}
        self._symbol_by_key: dict[Hashable, SymbolicDim] = {}
        self._symbol_ids = count()
        self._broadcast_operands_by_dim: dict[Dim, frozenset[Dim]] = {}
        self._tensor_dims: set[Dim] = set()

        for port in signature.get_inputs(function):
            dim_names = port.dynamic_dim_names if trust_dim_names else {}
            dims_by_slot = {
                axis if port.slots is None else port.slots[axis]: self._get_symbol(name)
                for axis, name in dim_names.items()
            }
            self._set_shape(
                port.value,
                [dims_by_slot.get(slot) for slot in range(len(get_shape(port.value) or ()))],
            )
        self._visit_block(function.body.block)
        for value in self._shape_by_value:
            block = value.owner if isinstance(value.owner, Block) else value.owner.parent
            for slot, dim in enumerate(self.get_shape(value)):
                if isinstance(dim, SymbolicDim):
                    self.source_by_block_and_dim.setdefault((block, dim), DimSource(value, slot))

    # Symbols and equivalence classes

    def _get_symbol(self, key: Hashable, is_non_negative: bool = True) -> SymbolicDim:
        """Return the symbol for `key`, creating it on first use."""
        if key not in self._symbol_by_key:
            # `is_non_negative` is part of the identity, since all analyses share the caches of the
            # `dims` module.
            identity = ("lowered", next(self._symbol_ids), is_non_negative)
            self._symbol_by_key[key] = make_symbol(*identity, is_non_negative=is_non_negative)
        return self._symbol_by_key[key]

    def _limit_complexity(self, dim: Dim) -> Dim:
        atoms = get_factors(dim).atoms
        expression_size = len(atoms) + sum(len(atom.arguments) for atom in atoms)
        depth = get_expression_depth(dim) if isinstance(dim, SymbolicDim) else 0
        if max(expression_size, depth) <= _MAX_EXPRESSION_SIZE and abs(estimate_size(dim)) < 2**63:
            return dim
        return self._get_symbol(dim, is_non_negative_dim(dim))

    def get_representative(self, dim: Dim) -> Dim:
        while dim in self._parent_by_dim:
            parent = self._parent_by_dim[dim]
            self._parent_by_dim[dim] = self._parent_by_dim.get(parent, parent)  # path splitting
            dim = parent
        return dim

    def _merge_dims(self, lhs: Dim, rhs: Dim) -> None:
        lhs, rhs = self.get_representative(lhs), self.get_representative(rhs)
        if lhs != rhs and isinstance(rhs, SymbolicDim):
            self._parent_by_dim[rhs] = lhs
        elif lhs != rhs and isinstance(lhs, SymbolicDim):
            self._parent_by_dim[lhs] = rhs

    def _record_precondition(self, layer: Layer, lhs: Dim, rhs: Dim) -> None:
        """Merge `lhs` and `rhs`, which `layer` requires to be equal.

        A layer in a region may never run, so it implies no equality.
        """
        if layer.parent_op() is self._function:
            self._merge_dims(lhs, rhs)

    def _is_non_negative(self, dim: Dim) -> bool:
        return is_non_negative_dim(dim) or dim in self._tensor_dims

    # Values

    def get_shape(self, value: SSAValue) -> Shape:
        static_shape = get_static_shape(value)
        if static_shape is not None:
            return static_shape
        return tuple(map(self.get_representative, self._shape_by_value[value]))

    def _find_shape(self, value: SSAValue) -> Shape:
        """Return the shape of `value`, or () for an unranked tensor or a non-tensor."""
        return () if get_shape(value) is None else self.get_shape(value)

    def _set_shape(self, value: SSAValue, inferred_shape: _PartialShape = ()) -> None:
        """Record the shape of `value`.

        Each dimension is the static size from the type, else the entry of `inferred_shape`, else a
        new symbol.
        """
        type_shape = get_shape(value)
        if type_shape is None or None not in type_shape:
            return
        if len(inferred_shape) != len(type_shape):
            inferred_shape = [None] * len(type_shape)
        shape: list[Dim] = []
        for slot, (size, dim) in enumerate(zip(type_shape, inferred_shape)):
            if size is not None:
                shape.append(size)
            else:
                shape.append(
                    self._get_symbol((value, slot)) if dim is None else self._limit_complexity(dim)
                )
        self._shape_by_value[value] = tuple(shape)
        self.int32_bounds.record_shape(self._shape_by_value[value])
        if (
            value.owner is self._function.body.block
            or value.owner.parent is self._function.body.block
        ):
            self._tensor_dims.update(shape)

    def get_scalar(self, value: SSAValue) -> Dim:
        if value in self._scalar_by_value:
            return self.get_representative(self._scalar_by_value[value])
        array = get_constant(value)
        return self._get_symbol(value, False) if array is None else int(array.item())

    def _resolve_dims(self, layer: Layer, parameter: Iterable[int | None]) -> list[Dim]:
        sizes = layer.resolve_dynamic_values(parameter)
        return [size if isinstance(size, int) else self.get_scalar(size) for size in sizes]

    # Traversal

    def _visit_block(self, block: Block) -> None:
        for index, op in enumerate(block.ops):
            self.index_by_op[op] = index
            if isinstance(op, Layer):
                self._visit_layer(op)
            elif isinstance(op, OnnxOp) and op.op_type in LOOP_OP_TYPES:
                self._visit_loop(op)
            else:
                self._visit_other_op(op)

    def _visit_layer(self, layer: Layer) -> None:
        result_shape = self._infer_shape(layer) if layer.operands else ()
        for result in layer.results:
            self._set_shape(result, result_shape)
        is_scalar = get_shape(layer.result) == (1,) * RANK and get_dtype(layer.result) in (
            ("int32", "int64") if layer.kind in ("cast", "div") else ("int64",)
        )
        if is_scalar and (scalar := self._infer_scalar(layer)) is not None:
            self._scalar_by_value[layer.result] = self._limit_complexity(scalar)

    def _visit_other_op(self, op: Operation) -> None:
        for region in op.regions:
            for argument in region.block.args:
                self._set_shape(argument)
            self._visit_block(region.block)
        for index, result in enumerate(op.results):
            result_shape: _PartialShape = ()
            if isinstance(op, OnnxOp) and op.op_type == "If":
                then_shape, else_shape = (
                    self._find_shape(get_yielded_values(region.block)[index])
                    for region in op.regions
                )
                if len(then_shape) == len(else_shape):
                    result_shape = [
                        then_dim if then_dim == else_dim else None
                        for then_dim, else_dim in zip(then_shape, else_shape)
                    ]
            self._set_shape(result, result_shape)

    def _visit_loop(self, op: OnnxOp) -> None:
        body = op.regions[0].block
        operand_offset, yield_offset, carried_count = get_carried_range(op)
        scan_start = operand_offset + carried_count
        scan_count = len(op.operands) - scan_start
        scan_axes = (scan_count and op.get_attribute("scan_input_axes")) or (0,) * scan_count
        for index, argument in enumerate(body.args):
            element_shape = []
            if index >= scan_start and (
                element_shape := list(self._find_shape(op.operands[index]))
            ):
                del element_shape[scan_axes[index - scan_start]]
            self._set_shape(argument, element_shape)
        self._visit_block(body)
        for index, result in enumerate(op.results):
            result_shape: _PartialShape = ()
            if index < carried_count:
                result_shape = self._infer_carried_shape(
                    op.operands[operand_offset + index],
                    body.args[operand_offset + index],
                    get_yielded_values(body)[yield_offset + index],
                )
            self._set_shape(result, result_shape)

    def _infer_carried_shape(
        self, initial_value: SSAValue, argument: SSAValue, yielded_value: SSAValue
    ) -> _PartialShape:
        """Return the shape of `initial_value`, with None for each non-invariant dimension."""
        shapes = [self._find_shape(value) for value in (initial_value, argument, yielded_value)]
        if len(set(map(len, shapes))) > 1:
            return ()
        result_dims: list[Dim | None] = []
        for initial_dim, argument_dim, yielded_dim in zip(*shapes):
            broadcast_operands = self._broadcast_operands_by_dim.get(yielded_dim, {yielded_dim})
            is_invariant = broadcast_operands <= {initial_dim, argument_dim}
            if is_invariant and isinstance(argument_dim, SymbolicDim):
                self._merge_dims(initial_dim, argument_dim)
                self._merge_dims(initial_dim, yielded_dim)
            result_dims.append(initial_dim if is_invariant else None)
        return result_dims

    # Transfer functions

    def _infer_scalar(self, layer: Layer) -> Dim | None:
        if isinstance(layer, SizeLayer):
            return self.get_shape(layer.input)[layer.axis]
        if has_trait(layer, ViewLike):
            return self.get_scalar(layer.input)
        if isinstance(layer, CastLayer):
            if get_dtype(layer.input) not in ("int32", "int64"):
                return None
            scalar = self.get_scalar(layer.input)
            is_exact = get_dtype(layer.result) == "int64" or self.int32_bounds.fits_int32(scalar)
            return scalar if is_exact else None
        is_modulo = layer.kind == "mod" and not layer.parameter_values  # fmod=0
        if not (layer.kind in _SCALAR_OPERATOR_BY_KIND or layer.kind == "div" or is_modulo):
            return None
        lhs, rhs = map(self.get_scalar, layer.operands)
        if layer.kind in _SCALAR_OPERATOR_BY_KIND:
            return _SCALAR_OPERATOR_BY_KIND[layer.kind](lhs, rhs)
        if rhs == 0 or not self._is_non_negative(rhs):
            return None
        if is_modulo:
            return lhs - lhs // rhs * rhs
        # div truncates, which equals floor division for a non-negative or exact quotient.
        return lhs // rhs if self._is_non_negative(lhs) else divide_dims_exactly(lhs, rhs)

    def _infer_shape(self, layer: Layer) -> _PartialShape:
        if isinstance(layer, OperatorLayer):
            if (operand_index := _SHAPE_OPERAND_INDEX_BY_OP_TYPE.get(layer.OP_TYPE)) is None:
                return ()
            operand_shape = self.get_shape(layer.inputs[operand_index])
            return make_slot_shape(
                [operand_shape[slot] for slot in layer.slots[operand_index]], layer.slots[-1]
            )
        input_shape = self.get_shape(layer.input)
        match layer:
            case ElementwiseLayer():
                return self._broadcast_shapes(map(self.get_shape, layer.operands))
            case TransposeLayer():
                return [input_shape[slot] for slot in layer.perm]
            case ToOnnxLayer():
                return [input_shape[slot] for slot in layer.slots]
            case FromOnnxLayer():
                return make_slot_shape(input_shape, layer.slots)
            case ReshapeLayer() | ExpandLayer() if layer.dynamic_values:
                target_dims = tuple(self._resolve_dims(layer, get_ranked_shape(layer.result)))
                return (
                    target_dims
                    if isinstance(layer, ReshapeLayer)
                    else self._broadcast_shapes([target_dims, input_shape])
                )
            case ReshapeLayer():
                static_element_count = multiply_dims(
                    size for size in get_ranked_shape(layer.result) if size is not None
                )
                return (
                    [multiply_dims(input_shape) // static_element_count] * RANK
                    if static_element_count
                    else ()
                )
            case MatMulLayer():
                rhs_shape = self.get_shape(layer.rhs)
                contraction_dim, column_dim = (
                    (rhs_shape[C], rhs_shape[W])
                    if layer.transpose_right
                    else (rhs_shape[W], rhs_shape[C])
                )
                self._record_precondition(layer, input_shape[C], contraction_dim)
                return [
                    *self._broadcast_shapes([input_shape[:W], rhs_shape[:W]]),
                    input_shape[W],
                    column_dim,
                ]
        changed_dim_by_slot = self._infer_changed_dims(layer, input_shape)
        return (
            ()
            if changed_dim_by_slot is None
            else [changed_dim_by_slot.get(slot, input_shape[slot]) for slot in ALL_SLOTS]
        )

    def _infer_changed_dims(self, layer: Layer, input_shape: Shape) -> dict[int, Dim] | None:
        """Infer the result dimensions that differ from `input_shape`, by slot.

        Return None if `layer` has no inference rule.
        """
        match layer:
            case ConcatLayer():
                operand_shapes = [self.get_shape(value) for value in layer.inputs]
                for operand_shape in dict.fromkeys(operand_shapes):
                    for slot in set(ALL_SLOTS) - {layer.axis}:
                        self._record_precondition(layer, input_shape[slot], operand_shape[slot])
                return {
                    layer.axis: add_dims(
                        operand_shape[layer.axis] for operand_shape in operand_shapes
                    )
                }
            case SliceLayer():
                bounds = self._resolve_dims(layer, layer.starts + layer.ends)
                slot_slices = zip(
                    layer.axes, bounds, bounds[len(layer.axes) :], layer.effective_steps
                )
                return {
                    slot: self._infer_slice_length(input_shape[slot], start, end, step)
                    for slot, start, end, step in slot_slices
                }
            case PadLayer():
                pads = self._resolve_dims(layer, layer.pads)
                slot_pads = zip(layer.axes, pads, pads[len(layer.axes) :])
                return {
                    slot: input_shape[slot] + leading_pad + trailing_pad
                    for slot, leading_pad, trailing_pad in slot_pads
                }
            case TileLayer():
                repeats = zip(layer.axes, self._resolve_dims(layer, layer.repeats))
                return {slot: input_shape[slot] * repeat_count for slot, repeat_count in repeats}
            case GatherLayer():
                return {layer.axis: multiply_dims(self.get_shape(layer.indices))}
            case DenseLayer():
                return {C: self.get_shape(layer.weights)[N]}
            case ConvolutionLayer():
                return self._infer_window_dims(layer, input_shape) | {
                    C: self.get_shape(layer.weights)[N]
                }
            case PoolLayer():
                return self._infer_window_dims(layer, input_shape)
            case ResizeLayer() if layer.sizes:
                return dict(zip(layer.spatial_slots, self._resolve_dims(layer, layer.sizes)))
            case ResizeLayer():
                return {
                    slot: input_shape[slot] * int(scale)
                    if scale.is_integer()
                    else self._get_symbol(("resize", input_shape[slot], scale))
                    for slot, scale in zip(layer.spatial_slots, layer.scales)
                }
            case BlockLayer():
                return {
                    slot: input_shape[slot] // factor
                    if slot in layer.DIVIDED_SLOTS
                    else input_shape[slot] * factor
                    for slot, factor in ((H, layer.block), (W, layer.block), (C, layer.block**2))
                }
            case ReductionLayer():
                return dict.fromkeys(layer.reduced_slots, 1)
            case TopKLayer():
                return {layer.axis: self._resolve_dims(layer, layer.k)[0]}
            case ArgLayer():
                return {layer.axis: 1}
            case AxisLayer() | AxesNormLayer() | SpatialNormLayer() | LrnLayer() | FillLikeLayer():
                return {}
            case CastLayer() | ClipLayer() | QuantizeLayer() | DequantizeLayer():
                return {}
        return None

    def _broadcast_shapes(self, shapes: Iterable[Shape]) -> list[Dim]:
        return [self._broadcast_dims(dims) for dims in zip(*shapes)]

    def _broadcast_dims(self, dims: Sequence[Dim]) -> Dim:
        """Broadcast `dims`. Two distinct symbols give a new symbol, since either may be 1."""
        non_unit_dims = [dim for dim in dict.fromkeys(dims) if dim != 1]
        if len(non_unit_dims) < 2:
            return non_unit_dims[0] if non_unit_dims else 1
        for dim in non_unit_dims:
            if abs(get_factors(dim).coefficient) != 1:  # `dim` cannot be 1
                return dim
        operand_dims = frozenset(
            operand
            for dim in non_unit_dims
            for operand in self._broadcast_operands_by_dim.get(dim, (dim,))
        )
        symbol = self._get_symbol(operand_dims)
        if len(operand_dims) <= _MAX_EXPRESSION_SIZE:
            self._broadcast_operands_by_dim[symbol] = operand_dims
        return symbol

    def _infer_slice_length(self, axis_size: Dim, start: Dim, end: Dim, step: int) -> Dim:
        def clamp_index(index: Dim) -> Dim | None:
            if isinstance(index, int) and index < 0:
                return 0 if index <= -_UNBOUNDED_INDEX else make_max_dim(axis_size + index, 0)
            if isinstance(index, int) and not 0 < index < _UNBOUNDED_INDEX:
                return axis_size if index else 0
            return make_min_dim(index, axis_size) if self._is_non_negative(index) else None

        if step > 0:
            start_index, end_index = clamp_index(start), clamp_index(end)
            if start_index is not None and end_index is not None:
                length = end_index if start_index == 0 else make_max_dim(end_index - start_index, 0)
                return (length + step - 1) // step
        elif start == -1 and isinstance(end, int) and end <= -_UNBOUNDED_INDEX:
            return (axis_size - step - 1) // -step
        return self._get_symbol(("slice", axis_size, start, end, step))

    def _infer_window_dims(self, layer: WindowLayer, input_shape: Shape) -> dict[int, Dim]:
        window, dim_by_slot = layer.window, dict[int, Dim]()
        for axis, slot in enumerate(layer.spatial_slots):
            if isinstance(layer, ConvTransposeLayer):
                output_padding = layer.output_padding[axis] if layer.output_padding else 0
                dim_by_slot[slot] = window.infer_transposed_size(
                    axis, input_shape[slot], output_padding
                )
            elif isinstance(layer, PoolLayer) and layer.is_dilated and layer.auto_pad != "NOTSET":
                # ONNX Runtime and the ONNX specification disagree on this size.
                dim_by_slot[slot] = self._get_symbol((layer.kind, window, axis, input_shape[slot]))
            else:
                dim_by_slot[slot] = window.infer_output_size(axis, input_shape[slot])
        return dim_by_slot
