"""Traversals of the producers of a value, shared by the analyses."""

import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer

VIEW_KINDS = ("reshape", "transpose", "slice")


def evaluate_value_memoized[T](
    value: SSAValue,
    cache: dict[SSAValue, T],
    get_dependencies: Callable[[SSAValue], Sequence[SSAValue]],
    evaluate_value: Callable[[SSAValue, list[T]], T],
) -> T:
    """Evaluate `value` after its transitive dependencies, without recursion, filling `cache`."""
    worklist = [value]
    while worklist:
        current_value = worklist.pop()
        if current_value in cache:
            continue
        dependencies = get_dependencies(current_value)
        if pending_dependencies := [
            dependency for dependency in dependencies if dependency not in cache
        ]:
            worklist += [current_value, *pending_dependencies]
        else:
            cache[current_value] = evaluate_value(
                current_value, [cache[dependency] for dependency in dependencies]
            )
    return cache[value]


def skip_producers(
    value: SSAValue, layer_kinds: Sequence[str], depth: float = math.inf
) -> SSAValue:
    """Follow first operands from `value` through at most `depth` layers of `layer_kinds`."""
    while depth and isinstance(layer := value.owner, Layer) and layer.kind in layer_kinds:
        value, depth = layer.operands[0], depth - 1
    return value
