"""The traits that passes query on ops of either dialect, besides xDSL's `Pure`."""

from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.traits import OpTrait

_HAS_TRAIT_BY_CLASS_AND_TRAIT: dict[tuple[type[Operation], type[OpTrait]], bool] = {}


@dataclass(frozen=True)
class ReadsShapeOnly(OpTrait):
    """The op reads the shape of its input, and none of its elements."""


@dataclass(frozen=True)
class DataMovement(OpTrait):
    """Each element of the result is a copy of an element of a data operand."""


@dataclass(frozen=True)
class ViewLike(DataMovement):
    """The result contains each element of the input exactly once: a transpose or a reshape."""


@dataclass(frozen=True)
class ReshapeLike(ViewLike):
    """The result contains the elements of the input in the same row-major order."""


@dataclass(frozen=True)
class HasWeights(OpTrait):
    """The op multiplies its input by a matrix or kernel, which is its second operand."""


@dataclass(frozen=True)
class FeatureMapOp(OpTrait):
    """The op's input has a batch axis, a channel axis and spatial axes."""


def has_trait(op: Operation, trait: type[OpTrait]) -> bool:
    """Return `op.has_trait(trait)`, cached by op class because passes query every op."""
    key = (type(op), trait)
    if key not in _HAS_TRAIT_BY_CLASS_AND_TRAIT:
        _HAS_TRAIT_BY_CLASS_AND_TRAIT[key] = op.has_trait(trait, value_if_unregistered=False)
    return _HAS_TRAIT_BY_CLASS_AND_TRAIT[key]
