"""Decomposition of random layers into standard normal or standard uniform random layers."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.expressions import Expression

DISTRIBUTION_KINDS = (
    "random_normal",
    "random_normal_like",
    "random_uniform",
    "random_uniform_like",
)


@register_decomposition("distribution", *DISTRIBUTION_KINDS)
def decompose_distribution(layer: OperatorLayer, rewriter: LayerRewriter) -> SSAValue | None:
    """Scale and shift samples of the standard normal distribution, or uniform samples in [0, 1)."""
    if "normal" in layer.kind:
        scale, offset = layer.get_parameter("scale", float), layer.get_parameter("mean", float)
        standard_parameters = {"scale": 1.0, "mean": 0.0}
    else:
        offset = layer.get_parameter("low", float)
        scale = layer.get_parameter("high", float) - offset
        standard_parameters = {"low": 0.0, "high": 1.0}
    if (scale, offset) == (1, 0):
        return None
    samples = Expression(
        rewriter, rewriter.emit_copy(layer, *layer.operands, **standard_parameters).result
    )
    if scale != 1:
        samples *= scale
    return (samples + offset if offset else samples).value


@register_decomposition("bernoulli")
def decompose_bernoulli(layer: OperatorLayer, rewriter: LayerRewriter) -> SSAValue:
    """Compare uniform samples with the input, which holds the probability that each result is 1."""
    seed = layer.get_optional_parameter("seed", float)
    (input_slots, result_slots), x = layer.slots, Expression(rewriter, layer.input)
    seed_parameters = {} if seed is None else {"seed": seed}
    samples = x.random_uniform_like(
        types=[x.value.type], slots=(input_slots, input_slots), **seed_parameters
    )
    return (samples < x).cast(get_dtype(layer.result)).move_slots(input_slots, result_slots).value
