"""The limit on the bytes that tuning adds to the weights: none, unless fast math is enabled."""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.slots import C
from opt_tool.dialects.barracuda.spatial import ConvLayer, ConvolutionLayer
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rule, Rules

OPERATOR_BYTES = 200

_FAST_MATH_GROWTH_FRACTION = 0.4
_FAST_MATH_BASE_BYTES = 1 << 18


class RewriteVariant(NamedTuple):
    """A `rule` for one layer, with the cost that it saves and the bytes that it adds."""

    saved_cost: int
    added_bytes: int
    rule: Rule


type _MemoryKey = tuple[int, int]
"""The address and size of a contiguous array. The file stores arrays with equal keys once."""


def _count_constant_bytes(ops: Iterable[object]) -> int:
    return sum(op.array.nbytes for op in ops if isinstance(op, ConstantLayer))


def count_freed_bytes(layer: Operation) -> int:
    """Return the bytes of the constants that only `layer` uses, directly or after a cast."""
    operands = [value for value in layer.operands if value.has_one_use()]
    cast_layers = filter(None, (get_defining_layer(value, CastLayer) for value in operands))
    operands += [cast_layer.input for cast_layer in cast_layers if cast_layer.input.has_one_use()]
    return _count_constant_bytes(value.owner for value in operands)


def _get_memory_key(op: object) -> _MemoryKey | None:
    if isinstance(op, ConstantLayer) and op.array.flags.c_contiguous:
        return op.array.ctypes.data, op.array.nbytes
    return None


def _is_size_constant(op: Operation) -> bool:
    return isinstance(op, ConstantLayer) and op.array.size == 1 and op.array.dtype == "int64"


def _count_weight_bytes(ops: list[Operation]) -> int:
    """Count the constant bytes, plus one zero bias per size for convolutions without a bias."""
    zero_bias_sizes = {
        estimate_shape(op.result)[C] * get_dtype(op.result).itemsize
        for op in ops
        if isinstance(op, ConvolutionLayer) and op.bias is None
    }
    weight_ops = [op for op in ops if not _is_size_constant(op)]
    return _count_constant_bytes(weight_ops) + sum(zero_bias_sizes)


def _find_dead_ops(layer: Operation) -> list[Operation]:
    """Return `layer` and the producers that become dead when `layer` is erased."""
    dead_ops = [layer]
    for op in dead_ops:
        dead_ops.extend(
            value.op
            for value in op.operands
            if isinstance(value, OpResult) and value.has_one_use() and len(value.op.results) == 1
        )
    return dead_ops


def _iterate_convex_hull(variants: list[RewriteVariant]) -> Iterator[tuple[float, RewriteVariant]]:
    """Yield the upper convex hull of saving over size, with each step's saving per added byte."""
    saved_cost = added_bytes = 0
    while variant_steps := [
        ((variant.saved_cost - saved_cost) / max(variant.added_bytes - added_bytes, 1), variant)
        for variant in variants
        if variant.saved_cost > saved_cost
    ]:
        saving_per_byte, variant = max(variant_steps, key=itemgetter(0))
        saved_cost, added_bytes, _ = variant
        yield saving_per_byte, variant


def _select_variants(
    variants_by_layer: dict[Operation, list[RewriteVariant]], remaining_bytes: int
) -> dict[Operation, RewriteVariant]:
    """Choose at most one variant per layer: a greedy solution of the multiple-choice knapsack."""
    variant_steps = [
        (saving_per_byte, layer, variant)
        for layer, variants in variants_by_layer.items()
        for saving_per_byte, variant in _iterate_convex_hull(variants)
    ]
    variant_steps.sort(key=itemgetter(0), reverse=True)
    # A variant below the hull may fit the budget when the next variant on the hull does not.
    variant_steps += [
        (0, layer, variant) for layer, variants in variants_by_layer.items() for variant in variants
    ]
    selected_variants: dict[Operation, RewriteVariant] = {}
    for _, layer, variant in variant_steps:
        saved_cost, added_bytes, *_ = selected_variants.get(layer, (0, 0))
        if variant.saved_cost > saved_cost and variant.added_bytes - added_bytes <= remaining_bytes:
            selected_variants[layer] = variant
            remaining_bytes -= variant.added_bytes - added_bytes
    return selected_variants


class SizeBudget:
    """The bytes that rewrites may still add to a function.

    `remaining_bytes` starts at 0, or with `is_fast_math` at `_FAST_MATH_BASE_BYTES` plus a fraction
    of the weight size. Rewrites that free bytes increase `remaining_bytes`.
    """

    def __init__(self, function: FuncOp, *, is_fast_math: bool):
        self.function, self.is_fast_math = function, is_fast_math
        self._shared_memory_keys = set[_MemoryKey | None]()
        self.remaining_bytes = (
            int(_FAST_MATH_GROWTH_FRACTION * _count_constant_bytes(function.walk()))
            + _FAST_MATH_BASE_BYTES
            if is_fast_math
            else 0
        )

    def apply_rules_within_budget(self, *rule_sets: Rules) -> None:
        """Apply `rule_sets` once, rejecting each rewrite that adds more than `remaining_bytes`."""
        limited_rules = Rules("barracuda")
        limited_rules.registered_rules = [
            (name, self._limit_added_bytes(rule))
            for rules in rule_sets
            for name, rule in rules.registered_rules
        ]
        LayerRewriter(self.function).run([limited_rules])

    def apply_best_variants(
        self, find_variants: Callable[[ConvLayer], list[RewriteVariant]]
    ) -> None:
        """Rewrite convolutions with the variants of maximum saved cost per added byte."""
        conv_layers = (op for op in self.function.walk() if isinstance(op, ConvLayer))
        selected_variants = _select_variants(
            {layer: find_variants(layer) for layer in conv_layers}, self.remaining_bytes
        )
        rules = Rules("barracuda")

        @rules("conv")
        def apply_selected_variant(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
            return (
                selected_variants[layer].rule(layer, rewriter)
                if layer in selected_variants
                else None
            )

        if selected_variants:
            self.apply_rules_within_budget(rules)

    def _count_added_bytes(self, layer: Operation, added_ops: list[Operation]) -> int:
        if self.is_fast_math:  # fast-math rules add enough operators to affect the file size
            return (
                _count_constant_bytes(added_ops)
                + OPERATOR_BYTES * len(added_ops)
                - count_freed_bytes(layer)
            )
        # A reshaped view of weights that other layers read neither adds nor frees bytes.
        shared_keys = {
            _get_memory_key(value.owner) for value in layer.operands if not value.has_one_use()
        }
        self._shared_memory_keys |= shared_keys.intersection(map(_get_memory_key, added_ops)) - {
            None
        }
        added_bytes, freed_bytes = (
            _count_weight_bytes(
                [op for op in ops if _get_memory_key(op) not in self._shared_memory_keys]
            )
            for ops in (added_ops, _find_dead_ops(layer))
        )
        return added_bytes - freed_bytes

    def _limit_added_bytes(self, rule: Rule) -> Rule:
        def apply_rule_within_budget(layer: Operation, rewriter: LayerRewriter) -> Replacement:
            previous_op = layer.prev_op
            if (replacement := rule(layer, rewriter)) is None:
                return None
            added_ops, op = [], layer.prev_op
            while op is not None and op is not previous_op:
                added_ops.append(op)
                op = op.prev_op
            added_bytes = self._count_added_bytes(layer, added_ops)
            if added_bytes > self.remaining_bytes:
                return None
            self.remaining_bytes -= added_bytes
            return replacement

        return apply_rule_within_budget
