"""Mapping the values of one block to the tensors of one subgraph.

A value has no fixed rank in the file. It is represented by one or more views: tensors of different
shapes with the same elements in the same order. A RESHAPE is emitted only when an operator can use
none of the existing views.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    RANK,
    C,
    H,
    N,
    Slots,
    W,
    get_non_unit_slots,
    get_slot_sizes,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.locations import get_tensor_name
from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape, get_shape
from opt_tool.targets.litert.constant_folding import fold_operator
from opt_tool.targets.litert.emitters.dims import DimEmitter
from opt_tool.targets.litert.gpu_ranks import (
    CPU_ONLY_RANK,
    extend_rank,
    is_cpu_only_cast,
    needs_distinct_inputs,
)
from opt_tool.targets.litert.graph import Operator, Subgraph, Tensor
from opt_tool.targets.litert.limits import MAX_INT32
from opt_tool.targets.litert.profiles import GPU_PROFILE, XNNPACK_PROFILE
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis
from opt_tool.transforms.target_profile import TargetProfile

NHWC = (N, H, W, C)
INT32, INT64, FLOAT32, BOOL = (np.dtype(name) for name in ("int32", "int64", "float32", "bool"))

type Emitter = Callable[[Any, Encoder], Tensor | Sequence[Tensor] | None]
"""A function that returns a tensor for each result of an op, or None if it binds them itself."""

EMITTERS: dict[str, Emitter] = {}


def register_emitter[EmitterT: Emitter](*layer_kinds: str) -> Callable[[EmitterT], EmitterT]:
    def add_emitter(emitter: EmitterT) -> EmitterT:
        EMITTERS.update(
            {kind if "." in kind else f"barracuda.{kind}": emitter for kind in layer_kinds}
        )
        return emitter

    return add_emitter


class TensorViews(NamedTuple):
    """The views of a value, keyed by shape. `stored_views` are quantized or float16 tensors."""

    views: dict[TypeShape, Tensor]
    stored_views: dict[TypeShape, Tensor]


@lru_cache(maxsize=4096)
def _find_view_slots(
    shape: TypeShape, slot_sizes: TypeShape, required_slots: Slots
) -> Slots | None:
    """Return slots that include `required_slots` and select `shape` from `slot_sizes`."""
    free_slots = [slot for slot in reversed(ALL_SLOTS) if slot not in required_slots]
    if len(shape) >= len(required_slots):
        for extra_slots in combinations(free_slots, len(shape) - len(required_slots)):
            slots = tuple(sorted(required_slots + extra_slots))
            if tuple(slot_sizes[slot] for slot in slots) == shape:
                return slots
    return None


def _is_valid_view(shape: TypeShape, value: SSAValue) -> bool:
    """Return whether `shape` can be a view of `value`.

    If `value` has several dynamic dimensions, `shape` must have the same number of them. They are
    matched in order.
    """
    dynamic_dim_count = (get_shape(value) or ()).count(None)
    return dynamic_dim_count <= 1 or shape.count(None) == dynamic_dim_count


class Encoder:
    def __init__(
        self,
        subgraphs: list[Subgraph],
        name: str,
        profile: TargetProfile = XNNPACK_PROFILE,
        analysis: DimEqualityAnalysis | None = None,
    ):
        """Append a subgraph `name` to `subgraphs`.

        The subgraphs of one function can share `analysis`.
        """
        self.subgraphs, self.profile = subgraphs, profile
        self.graph = Subgraph(name)
        self.subgraph_index = len(subgraphs)
        subgraphs.append(self.graph)
        self.values: dict[SSAValue, TensorViews] = {}
        self.reads_stored_types = False
        """Whether operands are read as their quantized or float16 tensors, not as float32."""
        self._constants_by_content: dict[tuple[object, ...], Tensor] = {}
        self._int32_vectors_by_elements: dict[tuple[Tensor, ...], Tensor] = {}
        self._int32_scalars_by_value: dict[SSAValue, Tensor] = {}
        self.dims = DimEmitter(self, analysis)

    @contextmanager
    def use_stored_types(self, *, enabled: bool) -> Iterator[None]:
        """Set `reads_stored_types` to `enabled` within the context."""
        was_enabled, self.reads_stored_types = self.reads_stored_types, enabled
        try:
            yield
        finally:
            self.reads_stored_types = was_enabled

    # Operators

    def add_operator(
        self, opcode: str, inputs: Sequence[Tensor | None], *outputs: Tensor, **options: Any
    ) -> None:
        if (
            opcode == "RESHAPE"
            and not outputs[0].shape
            and inputs[1]
            and inputs[1].data is not None
        ):
            # Omit the empty shape operand: LiteRT treats it as non-constant, which prevents the
            # GPU accelerator from loading the model.
            inputs = inputs[:1]
        if needs_distinct_inputs(opcode, is_gpu_profile=self.profile is GPU_PROFILE):
            inputs = [
                self.emit_reshape(tensor, tensor.shape)
                if tensor and tensor.data is None and tensor in inputs[:index]
                else tensor
                for index, tensor in enumerate(inputs)
            ]
        self.graph.operators.append(Operator(opcode, tuple(inputs), outputs, options))

    def emit(
        self,
        opcode: str,
        inputs: Sequence[Tensor | None],
        shape: TypeShape | None = None,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """Add an operator with one result. `shape` and `dtype` default to those of the first input.

        If all inputs are integer constants, the result is folded and no operator is added.
        """
        first_input = inputs[0]
        assert first_input is not None
        result = Tensor(first_input.dtype, first_input.shape if shape is None else shape)
        if dtype is None:
            result.quantization = first_input.quantization
        else:
            result.dtype = np.dtype(dtype)
        result.data = fold_operator(opcode, inputs, result, options)
        if result.data is None:
            self.add_operator(opcode, inputs, result, **options)
        return result

    def emit_constant(self, elements: ArrayLike, dtype: DTypeLike = INT32) -> Tensor:
        array = np.asarray(elements, dtype)
        content_key = (array.dtype, array.shape, array.tobytes())
        return self._constants_by_content.setdefault(
            content_key, Tensor(array.dtype, array.shape, array)
        )

    def emit_cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        if is_cpu_only_cast(tensor.dtype, np.dtype(dtype)):
            tensor = self.extend_rank(tensor, CPU_ONLY_RANK)
        return self.emit("CAST", [tensor], dtype=dtype)

    def extend_rank(self, tensor: Tensor, rank: int) -> Tensor:
        """Prepend unit axes to `tensor` until its rank is at least `rank`."""
        return self._get_or_create_view({tensor.shape: tensor}, extend_rank(tensor.shape, rank))

    def emit_int32_vector(self, integers: Sequence[int | SSAValue | Tensor]) -> Tensor:
        """Emit a vector of the static and run-time `integers`, clamped to the int32 range."""
        if all(isinstance(integer, int) for integer in integers):
            return self.emit_constant(np.clip(np.array(integers, INT64), -MAX_INT32, MAX_INT32))
        elements = tuple(map(self._emit_int32_element, integers))
        if len(elements) == 1:
            return elements[0]
        if elements not in self._int32_vectors_by_elements:
            self._int32_vectors_by_elements[elements] = self.emit(
                "CONCATENATION", elements, (len(elements),), axis=0
            )
        return self._int32_vectors_by_elements[elements]

    def _emit_int32_element(self, integer: int | SSAValue | Tensor) -> Tensor:
        if not isinstance(integer, SSAValue):
            return self.emit_int32_vector([integer]) if isinstance(integer, int) else integer
        if integer not in self._int32_scalars_by_value:
            element = self.dims.emit_dim(self.dims.get_scalar(integer))
            self._int32_scalars_by_value[integer] = element or self._emit_saturating_cast(integer)
        return self._int32_scalars_by_value[integer]

    def _emit_saturating_cast(self, scalar: SSAValue) -> Tensor:
        with self.use_stored_types(enabled=False):
            tensor = self.get_tensor(scalar, (1,))
        tensor = self.emit("MINIMUM", [tensor, self.emit_constant(MAX_INT32, INT64)])
        tensor = self.emit("MAXIMUM", [tensor, self.emit_constant(-MAX_INT32, INT64)])
        return self.emit_cast(tensor, INT32)

    def emit_dim(self, tensor: Tensor, axis: int) -> int | Tensor:
        return self.dims.emit_tensor_dim(tensor, axis)

    def emit_slot_size(self, value: SSAValue, slot: int) -> int | Tensor:
        """Emit the size of `value` in `slot`, computed if possible, else read from a view."""
        dim = self.dims.get_shape(value)[slot]
        if isinstance(dim, int):
            return dim
        if (size := self.dims.emit_dim(dim)) is not None:
            return size
        slots = self.choose_slots([value], slot)
        return self.emit_dim(self.get_slot_view(value, slots), slots.index(slot))

    def emit_shape(self, tensor: Tensor) -> Tensor:
        return self.emit_int32_vector(
            [self.emit_dim(tensor, axis) for axis in range(len(tensor.shape))]
        )

    def emit_reshape(self, tensor: Tensor, shape: TypeShape) -> Tensor:
        """Reshape `tensor` to `shape`.

        If `shape` has several dynamic dimensions, they are copied from `tensor` in order.
        """
        if shape.count(None) > 1:
            dynamic_axes = [axis for axis, size in enumerate(tensor.shape) if size is None]
            assert len(dynamic_axes) == shape.count(None)
            dynamic_dims = (self.emit_dim(tensor, axis) for axis in dynamic_axes)
            shape_tensor = self.emit_int32_vector(
                [next(dynamic_dims) if size is None else size for size in shape]
            )
        else:
            shape_tensor = self.emit_constant([-1 if size is None else size for size in shape])
        return self.emit("RESHAPE", [tensor, shape_tensor], shape)

    # Values

    def get_views(self, value: SSAValue) -> TensorViews:
        if value not in self.values:
            array = get_constant(value)
            assert array is not None
            self.bind_value(
                value, Tensor(array.dtype, array.shape, array, name=get_tensor_name(value))
            )
        return self.values[value]

    def bind_value(self, value: SSAValue, tensor: Tensor) -> None:
        if not _is_valid_view(tensor.shape, value):
            tensor = self._emit_reshape_to_type(tensor, value)
        self.dims.register_view(value, tensor)
        views = {tensor.shape: tensor}
        self.values[value] = (
            TensorViews({}, views) if self.reads_stored_types else TensorViews(views, {})
        )

    def _emit_reshape_to_type(self, tensor: Tensor, value: SSAValue) -> Tensor:
        """Reshape `tensor` to the type of `value`, whose dynamic dimension count is different."""
        slots = get_non_unit_slots(get_ranked_shape(value))
        dims = self.dims.get_shape(value)
        result_sizes = [self.dims.emit_dim(dims[slot]) or -1 for slot in slots]
        assert result_sizes.count(-1) <= 1
        inputs = [tensor, self.emit_int32_vector(result_sizes)]
        return self.emit("RESHAPE", inputs, get_slot_sizes(value, slots))

    def bind_alias(self, value: SSAValue, source: SSAValue) -> None:
        """Make `value` share the views of `source`."""
        self.bind_views(value, self.get_views(source))

    def bind_views(self, value: SSAValue, tensor_views: TensorViews) -> None:
        """Bind `value` to `tensor_views`, reshaped if it has different dynamic dimensions."""
        self.values[value] = tensor_views
        if not all(_is_valid_view(shape, value) for views in tensor_views for shape in views):
            self.values[value] = TensorViews({}, {})
            for views, source_views in zip(self.values[value], tensor_views):
                if source_views:
                    view = self._emit_reshape_to_type(next(iter(source_views.values())), value)
                    views[view.shape] = view

    def get_tensor(self, value: SSAValue, shape: TypeShape) -> Tensor:
        """Return the view of `value` with `shape`, creating the view if necessary."""
        views, stored_views = self.get_views(value)
        if self.reads_stored_types:
            views = stored_views
        elif stored_views and shape not in views and (not views or self.get_stored_constant(value)):
            views[shape] = self.emit_dequantize(self._get_or_create_view(stored_views, shape))
        view = self._get_or_create_view(views, shape)
        self.dims.register_view(value, view)
        return view

    def emit_dequantize(self, tensor: Tensor) -> Tensor:
        """Convert `tensor` to float32. An int32 bias is folded, since DEQUANTIZE rejects int32."""
        if tensor.dtype != INT32:
            return self.emit("DEQUANTIZE", [tensor], dtype=FLOAT32)
        assert tensor.data is not None and tensor.quantization is not None  # a bias vector
        scales, zero_points, _ = tensor.quantization
        float_array = (tensor.data.ravel() - zero_points).astype(FLOAT32) * np.array(
            scales, FLOAT32
        )
        return Tensor(FLOAT32, tensor.shape, float_array, name=tensor.name)

    def get_stored_constant(self, value: SSAValue) -> Tensor | None:
        """Return the constant that stores `value` in the file, or None if `value` is computed."""
        views, stored_views = self.get_views(value)
        tensor = next(iter((stored_views or views).values()))
        return None if tensor.data is None else tensor

    def _get_or_create_view(self, views: dict[TypeShape, Tensor], shape: TypeShape) -> Tensor:
        if shape not in views:
            source_view = next(iter(views.values()))
            is_static_constant = source_view.data is not None and None not in shape
            views[shape] = (
                _reshape_constant(source_view, shape)
                if is_static_constant
                else self.emit_reshape(source_view, shape)
            )
        return views[shape]

    def get_slot_view(self, value: SSAValue, slots: Slots, min_rank: int = 0) -> Tensor:
        return self.get_tensor(value, extend_rank(get_slot_sizes(value, slots), min_rank))

    def get_view_shapes(self, value: SSAValue) -> list[TypeShape]:
        """Return the shapes of the existing views of `value`, or an empty list for a constant."""
        views, stored_views = self.get_views(value)
        readable_views = stored_views if self.reads_stored_types else views or stored_views
        return [shape for shape, tensor in readable_views.items() if tensor.data is None]

    def get_any_view(self, value: SSAValue) -> Tensor:
        """Return a view of `value`, preferably an existing view of rank <= `profile.max_rank`."""
        for shape in self.get_view_shapes(value):
            if len(shape) <= self.profile.max_rank:
                return self.get_tensor(value, shape)
        return self.get_slot_view(value, get_non_unit_slots(get_ranked_shape(value)))

    def get_broadcast_view(self, value: SSAValue, slots: Slots) -> Tensor:
        """Return a view of `value` in `slots`, from which leading unit axes may be omitted."""
        shape, view_shapes = get_slot_sizes(value, slots), self.get_view_shapes(value)
        while shape[:1] == (1,) and shape not in view_shapes:
            shape = shape[1:]
        return self.get_tensor(
            value,
            shape if shape in view_shapes or not view_shapes else get_slot_sizes(value, slots),
        )

    def choose_slots(
        self,
        values: Sequence[SSAValue],
        *required_slots: int,
        max_rank: int = RANK,
    ) -> Slots:
        """Choose slots that include `required_slots` and the non-unit slots of `values`.

        The slots of an existing view are preferred, if its rank is at most `max_rank` and
        `profile.max_rank`.
        """
        non_unit_slots = (get_non_unit_slots(get_ranked_shape(value)) for value in values)
        slots = tuple(sorted(set(required_slots).union(*non_unit_slots)))
        for value in values:
            for shape in self.get_view_shapes(value) if value in self.values else ():
                if 0 < len(shape) <= min(max_rank, self.profile.max_rank) and (
                    view_slots := _find_view_slots(shape, get_ranked_shape(value), slots)
                ):
                    return view_slots
        return NHWC if set(slots) <= set(NHWC) and max_rank >= len(NHWC) else slots

    def extend_constant_slots(self, value: SSAValue, slots: Slots) -> Slots:
        """Return `slots`, with unit slots added up to `CPU_ONLY_RANK` if `value` is a constant.

        The GPU accelerator accepts a constant input of CUMSUM, STRIDED_SLICE and TILE, and then
        aborts or computes an incorrect result.
        """
        if self.get_stored_constant(value) is None:
            return slots
        unit_slots = [slot for slot in ALL_SLOTS if slot not in slots]
        return tuple(sorted((*slots, *unit_slots[: max(CPU_ONLY_RANK - len(slots), 0)])))


def _reshape_constant(constant: Tensor, shape: TypeShape) -> Tensor:
    """Return a tensor that shares the buffer of `constant`, with its quantization axis adjusted."""
    result, quantization = replace(constant, shape=shape), constant.quantization
    if quantization is not None and not quantization.is_per_tensor:
        static_shape, outer_element_count = (
            result.static_shape,
            prod(constant.static_shape[: quantization.axis]),
        )
        axis = next(
            axis
            for axis, size in enumerate(static_shape)
            if prod(static_shape[:axis]) == outer_element_count and size == len(quantization.scales)
        )
        result.quantization = quantization._replace(axis=axis)
    return result
