"""The capabilities and costs of the target runtime, for the target-independent passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    f64,
)
from xdsl.ir import Attribute, Operation

from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.attributes import (
    decode_attribute,
    make_int_attr,
    make_string_attr,
    make_strings_attr,
)
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx.axis_rules import LayoutConstraint, Penalty

PROFILE_ATTR = "target.profile"
SHARED_WEIGHTS_ATTR = "target.shared_weights"
"""A module attribute, set if other signatures share the weights.

Matrices then keep the layout of `dense` weights.
"""

_MIN_RANK_LIMIT = 4
"""A transpose of any rank can be split into transposes of this rank."""
_MAX_LAYOUT_FACTORS = 6
"""The maximum factor count of a layout for any profile, which bounds the candidate count."""


@dataclass(frozen=True, eq=False)
class TargetProfile:
    name: str
    layout_costs: Mapping[Penalty, float]
    """The extra time of a slower layout, as a multiple of the time to transpose the result.

    A penalty that is absent or infinite marks a layout that the target does not support."""
    max_rank: int = RANK
    """The maximum rank of a tensor."""
    dtypes: frozenset[str] | None = None
    """The NumPy names of the element types that a tensor may have. None allows every type."""
    tile_width: int = 32
    """The number of output columns that a matrix kernel computes per tile."""

    @property
    def max_layout_factors(self) -> int:
        """The maximum factor count of a layout: the rank of its transpose from ONNX order."""
        return min(self.max_rank, _MAX_LAYOUT_FACTORS)

    def get_constraint_costs(
        self, constraints: Sequence[LayoutConstraint]
    ) -> dict[LayoutConstraint, float]:
        """Return the costs of the supported `constraints`.

        If no constraint is supported, return `constraints[0]` with cost 0.
        """
        costs_by_constraint = {
            constraint: self.layout_costs.get(constraint.penalty, inf) for constraint in constraints
        }
        return {
            constraint: cost for constraint, cost in costs_by_constraint.items() if cost != inf
        } or {constraints[0]: 0}


CPU_PROFILE = TargetProfile(
    "cpu",
    {
        Penalty.NONE: 0,
        Penalty.SWAPPED_OPERANDS: 1 / 64,
        Penalty.TRANSPOSED_RHS: 1 / 64,  # the kernel packs its right operand in either layout
        Penalty.SWAPPED_AND_TRANSPOSED: 1 / 32,
        Penalty.PER_HEAD_MATMUL: 0.9,
        Penalty.WEIGHTS_AS_LHS: 1.9,
        Penalty.CONV_AS_DENSE: 1 / 16,
        Penalty.STRIDED_AXIS: 0.5,
        Penalty.CRD_MODE: 0.5,
        Penalty.HIDDEN_TRANSPOSE: 1,
    },
)
"""The default profile, for a module without `PROFILE_ATTR`. Its costs were measured on XNNPACK."""


def set_profile(module: ModuleOp, profile: TargetProfile) -> None:
    """Record every field of `profile` on `module`. For `CPU_PROFILE`, remove the attribute."""
    if profile is CPU_PROFILE:
        module.attributes.pop(PROFILE_ATTR, None)
        return
    costs_by_name = {
        penalty.name.lower(): FloatAttr(float(cost), f64)
        for penalty, cost in profile.layout_costs.items()
        if cost != inf
    }
    fields_by_name = {
        "name": make_string_attr(profile.name),
        "layout_costs": DictionaryAttr(costs_by_name),
        "max_rank": make_int_attr(profile.max_rank),
        "tile_width": make_int_attr(profile.tile_width),
    }
    if profile.dtypes is not None:
        fields_by_name["dtypes"] = make_strings_attr(sorted(profile.dtypes))
    module.attributes[PROFILE_ATTR] = DictionaryAttr(fields_by_name)


def get_profile(op: Operation) -> TargetProfile:
    """Return the profile of the module that is or contains `op`."""
    while (parent := op.parent_op()) is not None:
        op = parent
    attribute = op.attributes.get(PROFILE_ATTR)
    try:
        profile = CPU_PROFILE if attribute is None else _decode_profile(attribute)
    except ValueError as error:
        raise InputError(f"invalid {PROFILE_ATTR}: {error}", op) from None
    return _exclude_matmul_weights(profile) if SHARED_WEIGHTS_ATTR in op.attributes else profile


@lru_cache(maxsize=16)
def _exclude_matmul_weights(profile: TargetProfile) -> TargetProfile:
    excluded_costs = dict.fromkeys((Penalty.PER_HEAD_MATMUL, Penalty.WEIGHTS_AS_LHS), inf)
    return replace(profile, layout_costs={**profile.layout_costs, **excluded_costs})


@lru_cache(maxsize=16)
def _decode_profile(attribute: Attribute) -> TargetProfile:
    """Decode `attribute`. Cached, because profiles are hashed by identity."""
    if not isinstance(attribute, DictionaryAttr):
        raise ValueError(f"expected a dictionary, not {attribute}")
    fields_by_name = dict(attribute.data)

    def pop_field[AttrT](name: str, attribute_class: type[AttrT]) -> AttrT:
        field = fields_by_name.pop(name, None)
        if not isinstance(field, attribute_class):
            raise ValueError(f"field '{name}' must be a {attribute_class.__name__}, not {field}")
        return field

    costs_by_penalty = {}
    for name, cost in pop_field("layout_costs", DictionaryAttr).data.items():
        if name.upper() not in Penalty.__members__:
            raise ValueError(f"unknown layout cost '{name}'")
        if not isinstance(cost, FloatAttr) or not cost.value.data >= 0:
            raise ValueError(f"layout cost '{name}' must be a non-negative float, not {cost}")
        costs_by_penalty[Penalty[name.upper()]] = cost.value.data
    profile = TargetProfile(
        pop_field("name", StringAttr).data,
        costs_by_penalty,
        pop_field("max_rank", IntegerAttr).value.data,
        frozenset(decode_attribute(pop_field("dtypes", ArrayAttr)))
        if "dtypes" in fields_by_name
        else None,
        pop_field("tile_width", IntegerAttr).value.data,
    )
    if fields_by_name:
        raise ValueError(f"unknown field '{min(fields_by_name)}'")
    if not _MIN_RANK_LIMIT <= profile.max_rank <= RANK:
        raise ValueError(f"max_rank ({profile.max_rank}) must be from {_MIN_RANK_LIMIT} to {RANK}")
    if profile.tile_width < 1:
        raise ValueError(f"tile_width ({profile.tile_width}) must be positive")
    return profile
