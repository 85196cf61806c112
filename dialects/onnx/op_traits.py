"""The traits of the standard operators, which are attached when the op classes are created."""

from xdsl.ir import OpTraits
from xdsl.traits import OpTrait, Pure, RecursiveMemoryEffect

from opt_tool.dialects.core.traits import (
    DataMovement,
    FeatureMapOp,
    HasWeights,
    ReadsShapeOnly,
    ReshapeLike,
    ViewLike,
)

_RANDOM_OP_TYPES = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial", "Dropout"),
)

_OP_TYPES_BY_TRAIT: dict[type[OpTrait], tuple[str, ...]] = {
    ReadsShapeOnly: ("Shape", "Size"),
    ReshapeLike: ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
    ViewLike: ("Transpose",),
    DataMovement: (
        *("Slice", "Split", "Concat", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
        *("Gather", "GatherElements", "GatherND"),
    ),
    HasWeights: ("Conv", "ConvTranspose", "Gemm", "MatMul"),
    FeatureMapOp: (
        *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv"),
        *("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"),
        *("InstanceNormalization", "GroupNormalization", "DepthToSpace", "SpaceToDepth"),
    ),
}
"""The operators that have each trait.

Resize, LRN, GridSample and RoiAlign lack `FeatureMapOp`, because they must not cause a model input
to become channels-last.
"""


def get_op_types(trait: type[OpTrait]) -> tuple[str, ...]:
    """Return the operators that have `trait` or a subclass of `trait`."""
    op_type_groups = (
        op_types
        for declared_trait, op_types in _OP_TYPES_BY_TRAIT.items()
        if issubclass(declared_trait, trait)
    )
    return tuple(op_type for op_types in op_type_groups for op_type in op_types)


def make_op_traits(op_type: str, has_regions: bool) -> OpTraits:
    def create_traits() -> tuple[OpTrait, ...]:
        traits = [trait() for trait, op_types in _OP_TYPES_BY_TRAIT.items() if op_type in op_types]
        if op_type not in _RANDOM_OP_TYPES:
            traits.append(RecursiveMemoryEffect() if has_regions else Pure())
        return tuple(traits)

    return OpTraits(create_traits)
