"""The `barracuda` dialect: channels-last layers on rank-8 tensors."""

from collections.abc import Mapping
from typing import TypeGuard

from xdsl.ir import Dialect

from opt_tool.dialects.barracuda import (
    constant,
    elementwise,
    indexing,
    linear,
    operators,
    reduction,
    reshaping,
    slicing,
    spatial,
)
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.core.lazy_table import LazyTable


def _is_subclass[T: Layer](candidate: object, base_class: type[T]) -> TypeGuard[type[T]]:
    """Like `issubclass`, but without searching all subclasses of an abstract `base_class`."""
    return isinstance(candidate, type) and base_class in candidate.__mro__


_DECLARED_LAYER_BY_KIND = {
    member.name.partition(".")[2]: member
    for module in (constant, elementwise, indexing, linear, reduction, reshaping, slicing, spatial)
    for member in vars(module).values()
    if _is_subclass(member, Layer) and "name" in vars(member)
}
_LAYER_TABLES: tuple[Mapping[str, type[Layer]], ...] = (
    _DECLARED_LAYER_BY_KIND,
    elementwise.ELEMENTWISE_LAYER_BY_KIND,
    reduction.REDUCE_LAYER_BY_KIND,
    operators.OPERATOR_LAYERS_BY_KIND,
)
_TABLE_BY_KIND = {
    layer_kind: layer_table for layer_table in _LAYER_TABLES for layer_kind in layer_table
}

LAYERS = LazyTable(_TABLE_BY_KIND, lambda layer_kind: _TABLE_BY_KIND[layer_kind][layer_kind])
"""The class of each layer, by kind: `conv`, `relu`, `transpose`, ..."""

ACTIVATED_KINDS = tuple(
    layer_kind
    for layer_kind, layer_class in _DECLARED_LAYER_BY_KIND.items()
    if _is_subclass(layer_class, ActivatedLayer)
)
"""The layer kinds that support a fused activation.

Not derived from `LAYERS`, because iterating over that table's values would create every lazy class.
"""


def create_dialect() -> Dialect:
    return Dialect("barracuda", list(LAYERS.values()), [])


def get_kinds_by_operator(
    base_class: type[reduction.AxisLayer | spatial.PoolLayer],
) -> dict[str, str]:
    """Map each ONNX operator name to the kind of the equivalent subclass of `base_class`."""
    declared_layers = _DECLARED_LAYER_BY_KIND.items()
    return {
        layer_class.OP_TYPE: layer_kind
        for layer_kind, layer_class in declared_layers
        if _is_subclass(layer_class, base_class)
    }
