"""Replacing the mask constant of a softmax, such as -3.4e38, with one in the range of float16.

The softmax input is a tree of additions, selections and data movements. Its leaves are mask
constants and scores. The result is unchanged in float32 if the scores are within +-16,000.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import Block, BlockArgument, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, is_float
from opt_tool.dialects.core.traits import DataMovement, has_trait
from opt_tool.targets.litert.gpu.value_ranges import MAX_FLOAT16, get_float_scalar
from opt_tool.transforms.analysis.magnitude import Magnitude, estimate_magnitude
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.sizes import emit_dynamic_expand, emit_sizes

RULES = Rules("barracuda")

_FLOAT16_MASK_VALUE = -(2.0**15)
_MAX_ABSORBING_MASK_VALUE = -(2.0**29)
"""In float32, a mask value at or below this one absorbs a score: their sum is the mask value."""
_MAX_SCORE_MAGNITUDE = 16_000
_MAX_TREE_SIZE = 64
_MAX_INTEGER_PROOF_DEPTH = 8
_MASK_ARITHMETIC_KINDS = (
    *("sub", "mul", "neg", "min", "max", "clip", "scale_bias", "cast", "pad", "fill_like"),
)
"""The layer kinds that can propagate a mask value, but are leaves of the tree."""


class _Component(Enum):
    """The leaves that a copy of the tree keeps. The other leaves become 0."""

    SCORES = auto()
    MASKS = auto()
    SCORES_AND_MASKS = auto()


type _ComponentKey = tuple[Block | None, SSAValue, _Component]

_COMPONENT_CACHES = WeakKeyDictionary[LayerRewriter, dict[_ComponentKey, SSAValue | None]]()
"""The emitted copies per rewriter. Attention layers that share a mask reuse its copies."""


def _get_children(value: SSAValue) -> list[SSAValue]:
    """Return the operands that `value` adds, selects or moves. A leaf has none."""
    if (layer := get_defining_layer(value, Layer)) is None:
        return []
    if layer.kind in ("add", "concat"):
        return list(layer.operands)
    if layer.kind == "where":
        return list(layer.operands[1:])
    is_table_lookup = layer.kind == "gather" and get_constant(layer.input) is not None
    return [layer.input] if has_trait(layer, DataMovement) and not is_table_lookup else []


def _get_arithmetic_operands(value: SSAValue) -> list[SSAValue]:
    """Return the operands from which `value` can receive a mask value."""
    if (layer := get_defining_layer(value, Layer)) is None:
        return []
    if layer.kind in _MASK_ARITHMETIC_KINDS:
        return list(layer.tensor_operands)
    return [layer.operands[0]] if layer.kind in ("div", "gather") else _get_children(value)


def _is_integer_valued(value: SSAValue, max_depth: int = _MAX_INTEGER_PROOF_DEPTH) -> bool:
    if (array := get_constant(value)) is not None:
        return bool((array == np.round(array)).all())
    if (layer := get_defining_layer(value, Layer)) is None or not max_depth:
        return False
    if layer.kind == "cast":
        return get_dtype(layer.input).kind in "biu"
    operands = layer.operands if layer.kind in ("sub", "mul", "neg") else _get_children(value)
    return bool(operands) and all(_is_integer_valued(x, max_depth - 1) for x in operands)


def _match_scaled_mask(value: SSAValue) -> tuple[SSAValue, float] | None:
    """Match `value` as integers times a mask value, such as `(1 - attention_mask) * -1e9`."""
    if (layer := get_defining_layer(value, Layer)) is None or layer.kind != "mul":
        return None
    for multiplier, constant in (layer.operands, layer.operands[::-1]):
        mask_value = get_float_scalar(constant) or 0
        if mask_value < -MAX_FLOAT16 and _is_integer_valued(multiplier):
            return multiplier, mask_value
    return None


def _get_mask_values(leaf: SSAValue) -> set[float]:
    """Return the constant elements or factors of `leaf` that are below `-MAX_FLOAT16`."""
    if (array := get_constant(leaf)) is not None:
        return set(np.unique(array[array < -MAX_FLOAT16]).tolist())
    scaled_mask = _match_scaled_mask(leaf)
    return {scaled_mask[1]} if scaled_mask else set()


def _collect_tree(
    root: SSAValue, get_children: Callable[[SSAValue], list[SSAValue]] = _get_children
) -> list[SSAValue] | None:
    """Return the values of the tree at `root`, or None if their count exceeds `_MAX_TREE_SIZE`."""
    tree_values = [root]
    for value in tree_values:
        tree_values += [x for x in dict.fromkeys(get_children(value)) if x not in tree_values]
        if len(tree_values) > _MAX_TREE_SIZE:
            return None
    return tree_values


class _TreeCopier:
    """Emits copies of a tree in which the mask value is `_FLOAT16_MASK_VALUE`."""

    def __init__(self, rewriter: LayerRewriter, tree_values: list[SSAValue]):
        self._rewriter = rewriter
        self._cache = _COMPONENT_CACHES.setdefault(rewriter, {})
        self.masked_values = set(filter(_get_mask_values, tree_values))
        """The values of the tree that depend on a mask constant."""
        while dependent_values := {
            value
            for value in set(tree_values) - self.masked_values
            if not self.masked_values.isdisjoint(_get_children(value))
        }:
            self.masked_values |= dependent_values

    def emit_component(self, value: SSAValue, component: _Component) -> SSAValue | None:
        """Return a tensor that broadcasts to the `component` of `value`, or None if that is 0."""
        if value not in self.masked_values:
            is_zero = (array := get_constant(value)) is not None and not array.any()
            return None if is_zero or component is _Component.MASKS else value
        cache_key = self._rewriter.op.parent, value, component
        if cache_key not in self._cache:
            self._cache[cache_key] = self._emit_copy(value, component)
        return self._cache[cache_key]

    def emit_full_shape(
        self,
        copied_value: SSAValue | None,
        original_value: SSAValue,
        *,
        is_expand_required: bool = False,
    ) -> SSAValue:
        """Broadcast `copied_value`, which is None for 0, to the shape of `original_value`."""
        copied_value = self._replace_none_with_zero(copied_value)
        has_same_shape = get_ranked_shape(copied_value) == get_ranked_shape(original_value)
        if has_same_shape and not is_expand_required:
            return copied_value
        return emit_dynamic_expand(
            self._rewriter, copied_value, emit_sizes(self._rewriter, original_value)
        )

    def _omits_dynamic_term(self, root: SSAValue, component: _Component) -> bool:
        """Return whether `component` omits a value with a dynamic size from the tree at `root`.

        A dynamic size of the copy can then be 1 where that of `root` is larger.
        """
        return any(
            None in get_ranked_shape(value) and self.emit_component(value, component) is None
            for value in _collect_tree(root) or []
        )

    def _replace_none_with_zero(self, copied_value: SSAValue | None) -> SSAValue:
        return self._rewriter.emit_constant(0, np.float32) if copied_value is None else copied_value

    def _emit_copy(self, value: SSAValue, component: _Component) -> SSAValue | None:
        rewriter, children = self._rewriter, _get_children(value)
        if not children:
            return self._emit_leaf_copy(value, component)
        layer = value.owner
        assert isinstance(layer, Layer)
        child_copies = [self.emit_component(child, component) for child in children]
        nonzero_copies = [copied_value for copied_value in child_copies if copied_value is not None]
        if not nonzero_copies:
            return None
        if layer.kind == "add":
            has_two_terms = len(nonzero_copies) == 2
            return rewriter.emit("add", *nonzero_copies) if has_two_terms else nonzero_copies[0]
        if layer.kind == "where":
            branch_values = map(self._replace_none_with_zero, child_copies)
            return rewriter.emit("where", layer.operands[0], *branch_values)
        inputs = [
            self.emit_full_shape(
                copied_value, child, is_expand_required=self._omits_dynamic_term(child, component)
            )
            for copied_value, child in zip(child_copies, children)
        ]
        return rewriter.emit_copy(layer, *inputs, *layer.operands[len(inputs) :]).result

    def _emit_leaf_copy(self, leaf: SSAValue, component: _Component) -> SSAValue | None:
        mask_value = 0 if component is _Component.SCORES else _FLOAT16_MASK_VALUE
        if scaled_mask := _match_scaled_mask(leaf):
            multiplier = Expression(self._rewriter, scaled_mask[0])
            return (multiplier * mask_value).value if mask_value else None
        array = get_constant(leaf)
        assert array is not None
        scores = 0 if component is _Component.MASKS else array
        elements = np.where(array < -MAX_FLOAT16, mask_value, scores)
        return self._rewriter.emit_constant(elements, np.float32) if elements.any() else None


def _require_no_other_mask(score_leaves: list[SSAValue], mask_leaves: list[SSAValue]) -> None:
    """Require that no other mask contributes to `score_leaves` or to constant `mask_leaves`.

    Another mask is a constant above `_MAX_SCORE_MAGNITUDE`, or a float input combined with scores.
    """
    source_values = set[SSAValue]()
    for leaf in score_leaves:
        leaf_values = _collect_tree(leaf, _get_arithmetic_operands)
        require_match(leaf_values is not None, f"a score has over {_MAX_TREE_SIZE} producers")
        source_values.update(x for x in leaf_values or [] if not _get_arithmetic_operands(x))
    computed_values = [
        x for x in source_values if get_constant(x) is None and is_float(get_dtype(x))
    ]
    require_match(
        len(computed_values) < 2 or not any(isinstance(x, BlockArgument) for x in computed_values),
        "a model input is combined with the scores, and may be another mask",
    )
    for value in (*source_values, *mask_leaves):
        if (array := get_constant(value)) is not None:
            scores = array if value in source_values else array[array >= -MAX_FLOAT16]
            require_match(
                not (np.abs(scores.astype(np.float32)) > _MAX_SCORE_MAGNITUDE).any(),
                f"the scores depend on a constant of magnitude above {_MAX_SCORE_MAGNITUDE}",
            )


@RULES("softmax")
def rescale_softmax_mask(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Replace the mask value in the input of `layer` with `_FLOAT16_MASK_VALUE`.

    Requires one finite mask value below float16's range, and no other mask among the scores. A mask
    value that absorbs the scores makes a fully masked row uniform. `_FLOAT16_MASK_VALUE` does not
    absorb them, so the masked scores are set to 0.
    """
    if get_dtype(layer.input) != "float32" or not (tree_values := _collect_tree(layer.input)):
        return None
    if not (mask_values := set[float]().union(*map(_get_mask_values, tree_values))):
        return None
    require_match(len(mask_values) == 1, f"the mask values differ: {sorted(mask_values)[:2]}")
    (mask_value,) = mask_values
    require_match(math.isfinite(mask_value), "the mask value is -inf, which float16 represents")
    tree_copier = _TreeCopier(rewriter, tree_values)
    score_leaves = [
        value
        for value in tree_values
        if value not in tree_copier.masked_values and not _get_children(value)
    ]
    _require_no_other_mask(score_leaves, list(filter(_get_mask_values, tree_values)))
    require_match(
        all(estimate_magnitude(leaf, rewriter) < Magnitude.EXTREME for leaf in score_leaves),
        "the scores depend on another constant outside the range of float16",
    )
    has_added_mask = any(
        (producer := get_defining_layer(value, Layer)) and producer.kind == "add"
        for value in tree_copier.masked_values
    )
    if has_added_mask and mask_value <= _MAX_ABSORBING_MASK_VALUE:
        logits = _emit_absorbing_sum(layer.input, tree_copier, rewriter)
    else:
        logits = tree_copier.emit_component(layer.input, _Component.SCORES_AND_MASKS)
    return clone_layer_with(rewriter, layer, tree_copier.emit_full_shape(logits, layer.input))


def _emit_absorbing_sum(
    root: SSAValue, tree_copier: _TreeCopier, rewriter: LayerRewriter
) -> SSAValue | None:
    """Emit the sum of the masks of the tree at `root` and its scores at unmasked elements."""
    scores = tree_copier.emit_component(root, _Component.SCORES)
    masks = tree_copier.emit_component(root, _Component.MASKS)
    if scores is None or masks is None:
        return scores or masks
    is_unmasked = Expression(rewriter, masks).equal(0)
    return (Expression(rewriter, scores).select_elements(is_unmasked, 0) + masks).value
