"""Collects the layer records of a .nn file, and maps SSA values to their tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.locations import get_node_name, get_tensor_name
from opt_tool.dialects.core.tensors import Array, TypeShape, get_ranked_shape
from opt_tool.targets.names import NameAllocator
from opt_tool.targets.nn.layer_types import LayerType
from opt_tool.targets.nn.serialization import LayerRecord, Tensor, escape_non_bmp_characters


class TensorBinding(NamedTuple):
    """A tensor with a value's elements in row-major order. `shape` may differ from the value's."""

    tensor: Tensor
    shape: TypeShape


def encode_shape(shape: TypeShape) -> list[int]:
    """Return `shape` with each dynamic dimension encoded as -1."""
    return [-1 if size is None else size for size in shape]


def require_constant(value: SSAValue) -> Array:
    array = get_constant(value)
    assert array is not None, f"expected a constant, got a value of type {value.type}"
    return array


class NetworkBuilder:
    """Collects layer records. A Reshape copies its input, so it is added only when required."""

    def __init__(self) -> None:
        self.bindings: dict[SSAValue, TensorBinding] = {}
        self._load_layers: list[LayerRecord] = []
        self._compute_layers: list[LayerRecord] = []
        self._view_by_source_and_shape: dict[tuple[Tensor | SSAValue, TypeShape], Tensor] = {}

    @property
    def layers(self) -> list[LayerRecord]:
        """All records, with the constants first so that no constant separates two computed layers.

        A tensor that only the next layer reads needs no buffer.
        """
        return self._load_layers + self._compute_layers

    def add_layer(
        self, name: str, layer_type: int, inputs: Sequence[Tensor], **fields: Any
    ) -> LayerRecord:
        record = LayerRecord(name, layer_type, inputs, **fields)
        (self._load_layers if layer_type == LayerType.LOAD else self._compute_layers).append(record)
        return record

    def define_value(
        self,
        value: SSAValue,
        layer_type: int,
        inputs: Sequence[Tensor],
        shape: TypeShape | None = None,
        **fields: Any,
    ) -> None:
        """Add the layer that computes `value` in `shape`, by default the shape of `value`."""
        record = self.add_layer(_get_layer_name(value), layer_type, inputs, **fields)
        self.bindings[value] = TensorBinding(record, shape or get_ranked_shape(value))

    def get_binding(self, value: SSAValue) -> TensorBinding:
        """Return the tensor of `value` in its current shape, without adding a Reshape."""
        binding = self.bindings.get(value)
        return binding or TensorBinding(self.get_tensor(value), get_ranked_shape(value))

    def get_tensor(self, value: SSAValue, shape: TypeShape | None = None) -> Tensor:
        """Return the tensor of `value` in `shape`, which has at most one dynamic dimension."""
        shape, binding = shape or get_ranked_shape(value), self.bindings.get(value)
        if binding and binding.shape == shape:
            return binding.tensor
        cache_key = binding.tensor if binding else value, shape
        if cache_key not in self._view_by_source_and_shape:
            encoded_shape = encode_shape(shape)
            if binding:
                name = f"{binding.tensor.name}/reshaped"
                view = self.add_layer(name, LayerType.RESHAPE, [binding.tensor], pool=encoded_shape)
            else:
                datasets = [require_constant(value).reshape(encoded_shape)]
                view = self.add_layer(_get_layer_name(value), LayerType.LOAD, [], datasets=datasets)
            self._view_by_source_and_shape[cache_key] = view
        return self._view_by_source_and_shape[cache_key]

    def get_tensors(self, values: Iterable[SSAValue]) -> list[Tensor]:
        return [self.get_tensor(value) for value in values]

    def assign_names(
        self, input_names: Iterable[str], output_value_by_name: dict[str, SSAValue]
    ) -> None:
        """Name a layer after each output, and assign a unique name to every other layer."""
        reserved_names, output_layers = set(input_names), set[Tensor]()
        for name, value in output_value_by_name.items():
            tensor = self.get_tensor(value)
            if name in reserved_names:
                continue
            is_computed = isinstance(tensor, LayerRecord) and tensor.type != LayerType.LOAD
            if tensor in output_layers or not is_computed:
                tensor = self.add_layer(name, LayerType.RESHAPE, [tensor], pool=[0] * RANK)
            tensor.name = name
            output_layers.add(tensor)
        allocator = NameAllocator([*reserved_names, *output_value_by_name])
        for layer in self.layers:
            if layer not in output_layers:
                layer.name = allocator.allocate_name(escape_non_bmp_characters(layer.name))


def _get_layer_name(value: SSAValue) -> str:
    layer = value.owner
    assert isinstance(layer, Layer)
    node_name = get_node_name(layer)
    return get_tensor_name(value) or (f"{node_name}/{layer.kind}" if node_name else layer.kind)
