"""Emitters of the random layers."""

from struct import pack

import numpy as np

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.targets.litert.emitters.encoder import FLOAT32, Encoder, register_emitter
from opt_tool.targets.litert.graph import Tensor


def _get_seed_options(layer: OperatorLayer) -> dict[str, int]:
    """Return the seed options of `layer`. With seed=0 and seed2=0, LiteRT is nondeterministic."""
    seed = layer.get_optional_parameter("seed", float)
    if seed is None:
        return {"seed": 0, "seed2": 0}
    return {"seed": int.from_bytes(pack("<f", seed), "little"), "seed2": 1}


@register_emitter("random_normal", "random_normal_like", "random_uniform", "random_uniform_like")
def emit_random_samples(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    """Emit standard normal or [0, 1) uniform samples. Only the operand's shape is read."""
    shape = get_slot_sizes(layer.result, get_non_unit_slots(get_ranked_shape(layer.result))) or (1,)
    if None in shape:
        shape_source = encoder.get_slot_view(layer.inputs[0], layer.slots[0])
        shape, shape_tensor = shape_source.shape, encoder.emit_shape(shape_source)
    else:
        shape_tensor = encoder.emit_constant(np.array(shape))
    opcode = "RANDOM_STANDARD_NORMAL" if "normal" in layer.kind else "RANDOM_UNIFORM"
    samples = Tensor(FLOAT32, shape)
    encoder.add_operator(opcode, [shape_tensor], samples, **_get_seed_options(layer))
    return encoder.emit_cast(samples, get_dtype(layer.result))


@register_emitter("multinomial")
def emit_multinomial(layer: OperatorLayer, encoder: Encoder) -> Tensor:
    logits = encoder.get_slot_view(layer.inputs[0], layer.slots[0])
    samples = Tensor(get_dtype(layer.result), get_slot_sizes(layer.result, layer.slots[1]))
    sample_count = encoder.emit_constant(layer.get_parameter("sample_size", int))
    encoder.add_operator("MULTINOMIAL", [logits, sample_count], samples, **_get_seed_options(layer))
    return samples
