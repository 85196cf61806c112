"""Shape inference: the symbolic shape of each value, and the elements of shape-like tensors.

Element propagation, for tensors of up to `_MAX_PROPAGATED_ELEMENTS` elements, resolves a Reshape
whose target shape is computed from a Shape op.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from opt_tool.dialects.core.diagnostics import InputError, emit_warning
from opt_tool.dialects.core.dims import (
    Atom,
    Dim,
    Shape,
    SymbolicDim,
    convert_to_type_shape,
    get_expression_depth,
    get_factors,
    make_symbol,
)
from opt_tool.dialects.core.tensors import (
    ELEMENT_TYPES,
    Array,
    DType,
    are_shapes_compatible,
    format_shape,
    get_static_shape,
    get_tensor_spec,
    is_valid_shape,
    make_tensor_type,
)
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.core.xdsl_compat import get_operands, set_type
from opt_tool.dialects.onnx import operators
from opt_tool.dialects.onnx.interfaces import (
    DTYPE_RULES,
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    SymbolSource,
)
from opt_tool.dialects.onnx.operators.spatial import CONVOLUTIONS
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp
from opt_tool.dialects.onnx.schemas import get_formal_parameter
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, UnknownType, is_omitted

_MAX_PROPAGATED_ELEMENTS = 64
"""The element count of the largest tensor whose elements are propagated."""


_MAX_DIM_COMPLEXITY = 24
_SCALAR_OPERAND_NAMES_BY_OP_TYPE = {
    "Clip": ("min", "max"),
    "CumSum": ("axis",),
    "Range": ("start", "limit", "delta"),
    "TopK": ("K",),
    "Trilu": ("k",),
}


class ShapeAnalysis:
    """Implements `ShapeContext`. The constructor runs inference on `function`, if one is given.

    With `verify_static_types`, static result types are inferred again and verified.
    """

    def __init__(self, function: FuncOp | None = None, *, verify_static_types: bool = False):
        self.verify_static_types = verify_static_types
        self.symbol_sources: dict[Atom, SymbolSource] = {}
        self._shape_by_value: dict[SSAValue, Shape] = {}  # only for values with a dynamic shape
        self._constant_by_value: dict[SSAValue, Array] = {}
        self._symbolic_array_by_value: dict[SSAValue, Array] = {}
        self._dimension_atoms: dict[Atom, None] = {}
        self._symbol_count = 0
        self.region_depth = 0
        if function is not None:
            self.declare_inputs(function)
            self.infer_block(function.body.block)

    # Queries

    def get_shape(self, value: SSAValue) -> Shape | None:
        spec = get_tensor_spec(value.type)
        if spec is None or spec.shape is None:
            return None
        if None not in spec.shape:
            return spec.shape  # type: ignore[return-value]
        if value not in self._shape_by_value:
            self._record_shape(value, spec.shape)
        return self._shape_by_value[value]

    def require_shape(self, value: SSAValue | None) -> Shape:
        """Return the shape of `value`. Raises NotApplicable if its rank is unknown."""
        shape = None if value is None else self.get_shape(value)
        if shape is None:
            raise NotApplicable
        return shape

    def get_rank(self, value: SSAValue) -> int | None:
        spec = get_tensor_spec(value.type)
        return None if spec is None or spec.shape is None else len(spec.shape)

    def require_dtype(self, value: SSAValue) -> DType:
        spec = get_tensor_spec(value.type)
        if spec is None:
            raise NotApplicable
        return spec.dtype

    def get_constant(self, value: SSAValue | None) -> Array | None:
        """Return the elements of `value`, if they are constant."""
        if isinstance(value, OpResult):
            op = value.op
            return op.array if isinstance(op, ConstantOp) else self._constant_by_value.get(value)
        return None

    def get_symbolic_value(self, value: SSAValue) -> Array | None:
        """Return `value` as an object array of dimensions, with None for an unknown element."""
        return self._symbolic_array_by_value.get(value)

    def require_ints(self, value: SSAValue | None) -> tuple[int, ...]:
        """Return the flattened `value`. Raises NotApplicable if it is not constant."""
        array = self.get_constant(value)
        if array is None:
            raise NotApplicable
        return tuple(array.ravel().tolist())

    def require_dims(self, value: SSAValue | None) -> Shape:
        """Return the elements of the integer tensor `value`, with symbols for unknown elements.

        Raises NotApplicable if `value` is not constant and its element count is unknown or exceeds
        `_MAX_PROPAGATED_ELEMENTS`.
        """
        if value is None:
            raise NotApplicable
        array = self._get_elements(value)
        if array is None:
            shape = get_static_shape(value)
            if (
                shape is None
                or prod(shape) > _MAX_PROPAGATED_ELEMENTS
                or self.require_dtype(value).kind != "i"
            ):
                raise NotApplicable
            array = self._record_elements(value, np.full(shape, None))
        return tuple(array.ravel().tolist())

    def is_non_negative(self, size: Dim) -> bool:
        """Whether `size` is non-negative, structurally or as a product of tensor dimensions."""
        coefficient, atoms = get_factors(size)
        return coefficient >= 0 and all(
            atom.is_non_negative or atom in self._dimension_atoms for atom in atoms
        )

    def introduces_symbol(self, value: SSAValue, size: Dim) -> bool:
        """Whether `size` has a factor that is a symbol whose source is `value`."""
        symbols = (atom for atom in get_factors(size).atoms if atom.kind == "symbol")
        return any(
            atom in self.symbol_sources and self.symbol_sources[atom].value is value
            for atom in symbols
        )

    # Inference

    def declare_inputs(self, function: FuncOp) -> None:
        for argument in function.body.block.args:
            self.declare_value(argument)

    def declare_value(self, value: SSAValue) -> None:
        """Create a symbol per dynamic dimension of `value`, even if dimensions share a name."""
        spec = get_tensor_spec(value.type)
        if spec is not None and spec.shape is not None:
            self._record_shape(value, spec.shape)

    def infer_block(self, block: Block) -> None:
        for op in block.ops:
            self.infer_op(op, trust_static_types=not self.verify_static_types)

    @contextmanager
    def enter_region(self) -> Iterator[None]:
        """Enter a region. On exit, discard the non-negativity facts derived from its shapes."""
        outer_atom_count = len(self._dimension_atoms)
        self.region_depth += 1
        try:
            yield
        finally:
            self.region_depth -= 1
            while len(self._dimension_atoms) > outer_atom_count:
                self._dimension_atoms.popitem()

    def infer_op(self, op: Operation, *, trust_static_types: bool = False) -> None:
        """Refine the result types of `op`. Raises InputError if they are inconsistent."""
        if op.regions:
            operators.control.infer_regions(op, self)
        elif isinstance(op, OnnxOp) and not isinstance(op, ConstantOp):
            if not trust_static_types or get_static_shape(op.result) is None or len(op.results) > 1:
                self._infer_types(op)
            if op.op_type in FOLD_RULES:
                self._infer_elements(op)

    def _infer_types(self, op: OnnxOp) -> None:
        for operand_name in _SCALAR_OPERAND_NAMES_BY_OP_TYPE.get(op.op_type, ()):
            scalar_operand = op.get_optional_operand(operand_name)
            if scalar_operand and prod(get_static_shape(scalar_operand) or ()) != 1:
                raise InputError(
                    f"operand '{operand_name}' must have one element, got {scalar_operand.type}", op
                )
        if any(isinstance(operand.type, UnknownType) for operand in get_operands(op)):
            self._infer_untyped_operands(op)
        shape_rule = SHAPE_RULES.get(op.op_type)
        if shape_rule is None:
            self._infer_types_with_fallback(op)
            return
        try:
            result_shapes = shape_rule(op, self)
        except NotApplicable:
            result_shapes = [None] * len(op.results)
        except InputError:
            if not is_conditional_op(op):
                raise
            result_shapes = [None] * len(op.results)
        for result, shape in zip(op.results, result_shapes):
            if is_omitted(result):
                continue
            try:
                self.refine_tensor_type(result, self._infer_result_dtype(op, result.index), shape)
            except NotApplicable:  # an operand is a sequence, or of unknown type
                if op.op_type == "Identity" and isinstance(result.type, UnknownType):
                    set_type(result, op.input.type)

    def _infer_untyped_operands(self, op: OnnxOp) -> None:
        """Infer the types of custom ops' results from the type constraints of their user `op`."""
        formal_parameters = [
            get_formal_parameter(op.schema.inputs, index) for index in range(len(op.operands))
        ]
        type_variables = [
            formal_parameter and formal_parameter.type_variable
            for formal_parameter in formal_parameters
        ]
        specs_by_type_variable = {
            type_variable: spec
            for type_variable, type in zip(type_variables, op.operand_types)
            if type_variable and (spec := get_tensor_spec(type))
        }
        for type_variable, operand in zip(type_variables, op.operands):
            is_in_same_block = isinstance(operand, OpResult) and operand.op.parent is op.parent
            if (
                type_variable
                and type_variable in specs_by_type_variable
                and is_in_same_block
                and operand.type == UNKNOWN_TYPE
            ):
                is_conv_input = op.op_type in CONVOLUTIONS and operand is op.input
                # The weights and the input of a convolution have the same rank.
                rank = self.get_rank(op.weights) if is_conv_input else None
                self.refine_tensor_type(
                    operand,
                    specs_by_type_variable[type_variable].dtype,
                    [None] * rank if rank else None,
                )

    def _infer_result_dtype(self, op: OnnxOp, result_index: int) -> DType:
        if result_index == 0 and op.op_type in DTYPE_RULES:
            return DTYPE_RULES[op.op_type](op, self)
        dtype_source = _get_dtype_source(type(op), result_index)
        return (
            self.require_dtype(get_operands(op)[dtype_source])
            if isinstance(dtype_source, int)
            else dtype_source
        )

    def _infer_types_with_fallback(self, op: OnnxOp) -> None:
        from opt_tool.dialects.onnx import fallback_inference

        operand_shapes = [self.get_shape(operand) for operand in op.operands]
        symbolic_dims = dict.fromkeys(
            dim for shape in operand_shapes for dim in shape or () if isinstance(dim, SymbolicDim)
        )
        names_by_dim = {dim: f"s{index}" for index, dim in enumerate(symbolic_dims)}
        named_shapes = [
            None
            if shape is None
            else tuple(dim if isinstance(dim, int) else names_by_dim[dim] for dim in shape)
            for shape in operand_shapes
        ]
        operand_arrays = [self.get_constant(operand) for operand in op.operands]
        propagated_arrays = [
            array if array is not None and array.size <= _MAX_PROPAGATED_ELEMENTS else None
            for array in operand_arrays
        ]
        dims_by_name = {name: dim for dim, name in names_by_dim.items()}
        try:
            result_types = (
                fallback_inference.infer_types(
                    op, op.operand_types, named_shapes, propagated_arrays
                )
                or []
            )
        except InputError as error:
            result_types = [] if is_conditional_op(op) else _infer_types_without_shapes(op, error)
        for result, (type, shape) in zip(op.results, result_types):
            result_dims = [
                dims_by_name.get(dim) if isinstance(dim, str) else dim for dim in shape or ()
            ]
            self.refine_type(result, type, None if shape is None else result_dims)

    def refine_type(self, value: SSAValue, type: Attribute, shape: InferredShape) -> None:
        """Like `refine_tensor_type`, for a type that need not be a tensor."""
        if is_omitted(value):
            return
        if spec := get_tensor_spec(type):
            self.refine_tensor_type(value, spec.dtype, shape)
        elif isinstance(value.type, UnknownType):
            set_type(value, type)

    def refine_tensor_type(self, value: SSAValue, dtype: DType, shape: InferredShape) -> None:
        """Merge the inferred `dtype` and `shape` into the declared type of `value`."""
        declared_spec = get_tensor_spec(value.type)
        type_shape = None if shape is None else convert_to_type_shape(shape)
        op = value.op if isinstance(value, OpResult) else None
        if type_shape and not is_valid_shape(type_shape):
            if op is None or not is_conditional_op(op):
                raise InputError(f"inferred result shape {format_shape(type_shape)} is invalid", op)
            shape = type_shape = None
        if declared_spec is not None:
            if declared_spec.dtype != dtype or not are_shapes_compatible(
                declared_spec.shape, type_shape
            ):
                raise InputError(
                    f"result type is {value.type}, expected {make_tensor_type(dtype, type_shape)}",
                    op,
                )
            if shape is None:
                shape = type_shape = declared_spec.shape
            elif declared_spec.shape is not None and declared_spec.shape != type_shape:
                shape = [
                    inferred_size if declared_size is None else declared_size
                    for declared_size, inferred_size in zip(declared_spec.shape, shape)
                ]
                type_shape = convert_to_type_shape(shape)
        if declared_spec is None or declared_spec.shape != type_shape:
            set_type(value, make_tensor_type(dtype, type_shape))
        if shape is not None and type_shape is not None and None in type_shape:
            self._record_shape(value, shape)

    def invalidate_value(self, value: SSAValue) -> None:
        for value_cache in (
            self._shape_by_value,
            self._constant_by_value,
            self._symbolic_array_by_value,
        ):
            value_cache.pop(value, None)

    def _record_shape(self, value: SSAValue, shape: Sequence[Dim | None]) -> None:
        previous_shape, shape = (
            self._shape_by_value.get(value, ()),
            list(map(_limit_complexity, shape)),
        )
        if len(previous_shape) == len(shape):  # inferring an op again must not rename its symbols
            shape = [
                previous_size if inferred_size is None else inferred_size
                for previous_size, inferred_size in zip(previous_shape, shape)
            ]
        symbolic_shape = tuple(
            [self._create_symbol(True) if size is None else size for size in shape]
        )
        self._shape_by_value[value] = symbolic_shape
        for axis, size in enumerate(symbolic_shape):
            if isinstance(size, SymbolicDim) and len(size.atoms) == 1 and size.coefficient > 0:
                self._dimension_atoms[size.atoms[0]] = None
                if size.coefficient == 1:
                    self.symbol_sources.setdefault(size.atoms[0], SymbolSource(value, axis, False))

    def _create_symbol(self, is_non_negative: bool) -> SymbolicDim:
        self._symbol_count += 1
        return make_symbol(self._symbol_count, is_non_negative=is_non_negative)

    # Element propagation

    def _get_elements(self, value: SSAValue) -> Array | None:
        array = self.get_constant(value)
        return self._symbolic_array_by_value.get(value) if array is None else array

    def _infer_elements(self, op: OnnxOp) -> None:
        for result in op.results:
            shape = get_static_shape(result)
            if shape is None or prod(shape) > _MAX_PROPAGATED_ELEMENTS:
                return
        operands = [operand for operand in get_operands(op) if not is_omitted(operand)]
        if all(self.get_constant(operand) is not None for operand in operands):
            if all(
                prod(get_static_shape(operand) or ()) <= _MAX_PROPAGATED_ELEMENTS
                for operand in operands
            ):
                self._constant_by_value.update(zip(op.results, self.fold_op(op) or ()))
        elif has_trait(op, ReadsShapeOnly) or (
            op.op_type in SIZE_RULES and self._has_symbolic_operands(op, operands)
        ):
            self._infer_symbolic_elements(op, operands)

    def _has_symbolic_operands(self, op: OnnxOp, operands: list[SSAValue]) -> bool:
        # A Concat of vectors may be a shape with only some known elements.
        if op.op_type == "Concat" and self.get_rank(op.result) == 1:
            return any(self._get_elements(operand) is not None for operand in operands)
        return any(operand in self._symbolic_array_by_value for operand in operands)

    def fold_op(self, op: OnnxOp) -> list[Array] | None:
        """Evaluate `op` on constant operands. Returns None if the results would be inexact."""
        try:
            with np.errstate(all="ignore"):
                fold_output = FOLD_RULES[op.op_type](
                    op, self, *map(self.get_constant, get_operands(op))
                )
            result_arrays = fold_output if isinstance(fold_output, list) else [fold_output]
            return [
                np.asarray(array, self.require_dtype(result))
                for array, result in zip(result_arrays, op.results)
            ]
        except NotApplicable:
            return None

    def _infer_symbolic_elements(self, op: OnnxOp, operands: list[SSAValue]) -> None:
        try:
            if not has_trait(op, ReadsShapeOnly):
                for operand in operands:
                    if self._get_elements(operand) is None:
                        self.require_dims(operand)
            rule_output = SIZE_RULES[op.op_type](op, self, *map(self._get_elements, op.operands))
        except NotApplicable:
            return
        for result, array in zip(
            op.results, rule_output if isinstance(rule_output, list) else [rule_output]
        ):
            self._record_elements(result, np.array(array, object))

    def _record_elements(self, value: SSAValue, array: Array) -> Array:
        elements = list(map(_limit_complexity, array.ravel().tolist()))
        if not any(element is None or isinstance(element, SymbolicDim) for element in elements):
            self._constant_by_value[value] = array.astype(self.require_dtype(value))
            return array
        # Symbols are integers, so an unknown element of another dtype stays None.
        if self.require_dtype(value).kind != "i":
            self._symbolic_array_by_value[value] = array
            return array
        previous_array = self._symbolic_array_by_value.get(value)
        for index, element in enumerate(elements):
            if element is None and previous_array is not None:
                array.flat[index] = previous_array.flat[index]
            elif element is None:
                array.flat[index] = symbol = self._create_symbol(False)
                self.symbol_sources[symbol.atoms[0]] = SymbolSource(value, index, True)
        self._symbolic_array_by_value[value] = array
        return array


def _infer_types_without_shapes(op: OnnxOp, error: InputError) -> list[tuple[Attribute, Any]]:
    """Downgrade `error` to a warning: ONNX rejects some shapes that runtimes accept."""
    from opt_tool.dialects.onnx import fallback_inference

    unknown_operands = [None] * len(op.operands)
    result_types = fallback_inference.infer_types(
        op, op.operand_types, unknown_operands, unknown_operands
    )
    if result_types is None:
        raise error
    if isinstance(op.result.type, UnknownType):  # warn only on the first inference
        emit_warning(f"ONNX shape inference rejects the operands: {error.message}", op)
    return [(type, None) for type, _ in result_types]


def _limit_complexity(size: Dim | None) -> Dim | None:
    """Return `size`, or None if its depth or atom count exceeds `_MAX_DIM_COMPLEXITY`."""
    is_too_complex = isinstance(size, SymbolicDim) and (
        max(get_expression_depth(size), len(size.atoms)) > _MAX_DIM_COMPLEXITY
    )
    return None if is_too_complex else size


def is_conditional_op(op: Operation) -> bool:
    """Whether `op` is in an If branch, where shapes may be invalid if the branch never runs."""
    parent = op.parent_op()
    while parent is not None and parent.name != "onnx.If":
        parent = parent.parent_op()
    return parent is not None


@cache
def _get_dtype_source(op_class: type[OnnxOp], result_index: int) -> int | DType:
    """Return the index of the operand that determines the dtype of result `result_index`.

    If the schema fixes the dtype, return the dtype instead.
    """
    formal_output = get_formal_parameter(op_class.schema.outputs, result_index)
    assert formal_output is not None
    for operand_index, formal_input in enumerate(op_class.schema.inputs):
        if (
            formal_input.type_variable == formal_output.type_variable
            and formal_input.arity_marker != "?"
        ):
            return operand_index
    if len(formal_output.allowed_types) > 1:
        raise NotApplicable
    (type_name,) = formal_output.allowed_types
    return next(
        element_type.dtype
        for element_type in ELEMENT_TYPES
        if type_name == f"tensor({element_type.onnx_name})"
    )
