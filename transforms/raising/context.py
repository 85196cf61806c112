"""The mapping from rank-8 tensors to ONNX tensors.

A *view* of a rank-8 tensor is an ONNX tensor with one axis per slot in a given slot list. A layer
requests the views that its operator needs and records its result in the operator's axis order, so
a chain of convolutions remains channels-first. Constants, reshapes and transposes are deferred
until a view of them is requested.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Block, OpResult, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer, TransposeLayer
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    N,
    Slots,
    get_covering_slots,
    get_non_unit_slots,
    get_slot_sizes,
    is_data_reordered,
)
from opt_tool.dialects.core.constants.attribute import get_constant, get_fingerprint
from opt_tool.dialects.core.tensors import (
    Array,
    TypeShape,
    get_byte_size,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
)
from opt_tool.dialects.onnx.ops import ConstantOp, NoValueOp, create_op
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis
from opt_tool.transforms.rewriting.barracuda import get_defining_layer
from opt_tool.transforms.rewriting.block_builder import BlockBuilder

type RaisingFunction = Callable[[Any, RaisingContext], None]

RAISING_FUNCTION_BY_LAYER_CLASS: dict[type[Layer], RaisingFunction] = {}
"""The raising function of each layer class. A subclass inherits the function of its base class."""

_MAX_DEFERRED_DEPTH = 16
"""The maximum length of a chain of deferred layers, which bounds the recursion depth."""


def register_raising[FunctionT: RaisingFunction](
    *layer_classes: type[Layer],
) -> Callable[[FunctionT], FunctionT]:
    def register_function(function: FunctionT) -> FunctionT:
        RAISING_FUNCTION_BY_LAYER_CLASS.update(dict.fromkeys(layer_classes, function))
        return function

    return register_function


class RaisedValue(NamedTuple):
    value: SSAValue
    slots: Slots


class RaisingContext(BlockBuilder):
    def __init__(self, block: Block, dim_equality: DimEqualityAnalysis | None = None):
        super().__init__(block)
        self.dim_equality = dim_equality
        """None if a layer is raised in isolation, without the enclosing function."""
        self.location: LocationAttr = UnknownLoc()
        self.unslotted_values: dict[SSAValue, SSAValue] = {}
        """The raised ONNX value of each value that is not a layer's rank-8 tensor."""
        self._raised_values: dict[SSAValue, RaisedValue] = {}
        self._deferred_views: dict[SSAValue, tuple[int, Callable[[Slots], SSAValue]]] = {}

    # Emitting ONNX ops

    def emit(
        self,
        op_type: str,
        operands: Sequence[SSAValue | None],
        shape: TypeShape | None = None,
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> OpResult:
        """Emit an op with one result. `shape` and `dtype` default to those of the first operand."""
        operand_values = [
            self._get_omitted_operand() if operand is None else operand for operand in operands
        ]
        while len(operand_values) > 1 and operands[len(operand_values) - 1] is None:
            operand_values.pop()
        result_type = make_tensor_type(
            get_dtype(operand_values[0]) if dtype is None else dtype,
            get_ranked_shape(operand_values[0]) if shape is None else shape,
        )
        op = create_op(op_type, operand_values, [result_type], attributes, self.location)
        return self.append_op(op).result

    def _get_omitted_operand(self) -> SSAValue:
        if "omitted" not in self.cache:
            self.cache["omitted"] = self.append_op(NoValueOp.create_placeholder()).results[0]
        omitted_operand: SSAValue = self.cache["omitted"]
        return omitted_operand

    def emit_constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> SSAValue:
        typed_array = np.asarray(array, dtype)
        cache_key = get_fingerprint(typed_array)
        if cache_key not in self.cache:
            self.cache[cache_key] = self.append_op(ConstantOp.create_from_array(typed_array)).result
        cached_constant: SSAValue = self.cache[cache_key]
        return cached_constant

    def emit_vector(self, elements: Iterable[int | SSAValue]) -> SSAValue:
        """Emit a 1-D int64 tensor from integers and the results of scalar layers."""
        elements, segments = list(elements), list[SSAValue]()
        for is_integer, run in groupby(elements, lambda element: isinstance(element, int)):
            if is_integer:
                segments.append(self.emit_constant(list(run), np.int64))  # type: ignore[arg-type]
            else:
                segments += [
                    self.get_view(scalar, (N,)) for scalar in run if isinstance(scalar, SSAValue)
                ]
        if len(segments) < 2:
            return segments[0] if segments else self.emit_constant([], np.int64)
        return self.emit("Concat", segments, (len(elements),), axis=0)

    def emit_reshape(
        self, value: SSAValue, shape: TypeShape, sizes: Iterable[SSAValue] = ()
    ) -> SSAValue:
        """Reshape `value` to `shape`.

        If `shape` has several dynamic dimensions, `sizes` has one scalar per dynamic dimension.
        """
        dynamic_sizes = list(sizes)
        if shape == get_ranked_shape(value) and not dynamic_sizes:
            return value
        allow_zero = 1 if dynamic_sizes or 0 in shape else None
        remaining_sizes = iter(dynamic_sizes)
        encoded_shape = [next(remaining_sizes, -1) if size is None else size for size in shape]
        return self.emit(
            "Reshape", [value, self.emit_vector(encoded_shape)], shape, allowzero=allow_zero
        )

    # Views

    def bind_value(self, value: SSAValue, onnx_value: SSAValue, slots: Slots) -> None:
        self._raised_values[value] = RaisedValue(onnx_value, slots)

    def emit_result_op(
        self,
        layer: Layer,
        op_type: str,
        operands: Sequence[SSAValue | None],
        slots: Slots,
        **attributes: Any,
    ) -> None:
        """Emit the op that computes the view `slots` of the result of `layer`."""
        result = layer.result
        onnx_value = self.emit(
            op_type, operands, get_slot_sizes(result, slots), get_dtype(result), **attributes
        )
        self.bind_value(result, onnx_value, slots)

    def defer_layer(self, layer: Layer, emit_view: Callable[[Slots], SSAValue]) -> None:
        """Register `emit_view` to emit each view of the result of `layer` on first request."""
        depth = 1 + max(
            (
                self._deferred_views[operand][0]
                for operand in layer.operands
                if operand in self._deferred_views
            ),
            default=0,
        )
        if depth < _MAX_DEFERRED_DEPTH:
            self._deferred_views[layer.result] = (depth, emit_view)
        else:
            slots = self.get_preferred_slots(layer.result)
            self.bind_value(layer.result, emit_view(slots), slots)

    def get_preferred_slots(self, value: SSAValue) -> Slots:
        """Return the slots of the view of `value` that needs the fewest new ops."""
        raised_value = self._raised_values.get(value)
        return (
            get_covering_slots(get_non_unit_slots(get_ranked_shape(value)))
            if raised_value is None
            else raised_value.slots
        )

    def is_transpose_free(self, value: SSAValue, slots: Slots) -> bool:
        """Whether the view `slots` of `value` needs no transpose."""
        shape, layer = get_ranked_shape(value), value.owner
        if value in self._raised_values:
            return not is_data_reordered(shape, self._raised_values[value].slots, slots)
        if isinstance(layer, TransposeLayer):
            return self.is_transpose_free(layer.input, tuple(layer.perm[slot] for slot in slots))
        return not (isinstance(layer, ReshapeLayer) and is_data_reordered(shape, ALL_SLOTS, slots))

    def select_common_slots(
        self, values: Sequence[SSAValue], required_slots: Iterable[int] = ()
    ) -> Slots:
        """Select slots that cover the non-unit slots of `values`, and `required_slots`.

        The slots of the largest of `values` are reused if possible.
        """
        covered_slots = {
            *required_slots,
            *(
                slot
                for shape in set(map(get_ranked_shape, values))
                for slot in get_non_unit_slots(shape)
            ),
        }
        max_byte_size = max(map(get_byte_size, values))
        for value in values:
            raised_value = self._raised_values.get(value)
            if (
                raised_value is not None
                and get_byte_size(value) == max_byte_size
                and covered_slots.issubset(raised_value.slots)
            ):
                return raised_value.slots
        return get_covering_slots(covered_slots)

    def get_view(self, value: SSAValue, slots: Slots) -> SSAValue:
        raised_value = self._raised_values.get(value)
        if raised_value is not None and raised_value.slots == slots:
            return raised_value.value
        if (value, slots) not in self.cache:
            if raised_value is None:
                self.cache[value, slots] = self._deferred_views[value][1](slots)
            else:
                self.cache[value, slots] = self.convert_view(value, raised_value, slots)
        view: SSAValue = self.cache[value, slots]
        return view

    def get_unslotted_value(self, value: SSAValue) -> SSAValue:
        """Return `value` as an operand of a non-layer op. A layer's result has rank 8."""
        return (
            self.unslotted_values[value]
            if value in self.unslotted_values
            else self.get_view(value, ALL_SLOTS)
        )

    def get_broadcast_view(self, value: SSAValue, slots: Slots) -> SSAValue:
        """Return the view `slots` of `value`. A constant or scalar drops its leading unit axes."""
        shape = get_ranked_shape(value)
        if get_constant(value) is not None or (slots and not get_non_unit_slots(shape)):
            slots = tuple(dropwhile(lambda slot: shape[slot] == 1, slots))
        return self.get_view(value, slots)

    def get_row_major_view(self, value: SSAValue) -> SSAValue:
        """Return an ONNX tensor of any shape with the same element order as `value`."""
        reshape = get_defining_layer(value, ReshapeLayer)
        if reshape is not None and value in self._deferred_views:
            return self.get_row_major_view(reshape.input)
        slots = self.get_preferred_slots(value)
        return self.get_view(
            value,
            tuple(sorted(slots))
            if is_data_reordered(get_ranked_shape(value), slots, ALL_SLOTS)
            else slots,
        )

    def emit_size(self, value: SSAValue, slot: int) -> SSAValue:
        """Emit the size of `slot` of `value` as a 1-D tensor."""
        transpose = get_defining_layer(value, TransposeLayer)
        if transpose is not None and value in self._deferred_views:
            return self.emit_size(transpose.input, transpose.perm[slot])
        if (size := get_ranked_shape(value)[slot]) is not None:
            return self.emit_vector([size])
        slots = self.get_preferred_slots(value)
        axis = slots.index(slot)
        return self.emit(
            "Shape", [self.get_view(value, slots)], (1,), np.int64, start=axis, end=axis + 1
        )

    def convert_view(self, value: SSAValue, raised_value: RaisedValue, slots: Slots) -> SSAValue:
        """Convert `raised_value`, a view of `value`, to the view `slots`."""
        onnx_value, current_slots = raised_value
        shape = get_ranked_shape(value)
        if is_data_reordered(shape, current_slots, slots):
            permuted_slots = tuple(
                sorted(current_slots, key=lambda slot: slots.index(slot) if slot in slots else -1)
            )
            perm = [current_slots.index(slot) for slot in permuted_slots]
            cache_key = (
                "transpose",
                onnx_value,
                *(slot for slot in permuted_slots if shape[slot] != 1),
            )
            if cache_key not in self.cache:
                transposed_value = self.emit(
                    "Transpose", [onnx_value], get_slot_sizes(value, permuted_slots), perm=perm
                )
                self.cache[cache_key] = RaisedValue(transposed_value, permuted_slots)
            onnx_value, current_slots = self.cache[cache_key]
        if current_slots == slots:
            return onnx_value
        if shape.count(None) < 2:
            return self.emit_reshape(onnx_value, get_slot_sizes(value, slots))
        non_unit_slots = [slot for slot in slots if shape[slot] != 1]
        if axes := [axis for axis, slot in enumerate(current_slots) if slot not in non_unit_slots]:
            onnx_value = self.emit(
                "Squeeze",
                [onnx_value, self.emit_vector(axes)],
                get_slot_sizes(value, non_unit_slots),
            )
        if axes := [axis for axis, slot in enumerate(slots) if slot not in non_unit_slots]:
            onnx_value = self.emit(
                "Unsqueeze", [onnx_value, self.emit_vector(axes)], get_slot_sizes(value, slots)
            )
        return onnx_value


def make_array_view(array: Array, slots: Slots) -> Array:
    unit_slots = [slot for slot in ALL_SLOTS if slot not in slots]
    return array.transpose(*unit_slots, *slots).reshape([array.shape[slot] for slot in slots])
