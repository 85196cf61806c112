"""Emitters of relu and relu6, which are fused into their producer's operator where possible."""

from typing import Any

from ai_edge_litert.schema_py_generated import ActivationFunctionType
from xdsl.ir import Operation

from opt_tool.dialects.barracuda.elementwise import UnaryLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.targets.litert.activations import get_fused_activation
from opt_tool.targets.litert.emitters.encoder import Encoder, register_emitter
from opt_tool.targets.litert.graph import Tensor


def get_activation_options(layer: Layer) -> dict[str, Any]:
    """Return the options that apply the activation of `layer` or of its fused user."""
    activation_name = layer.activation if isinstance(layer, ActivatedLayer) else "none"
    if user := get_fused_activation(layer):
        activation_name = user.kind
    return {"fusedActivationFunction": getattr(ActivationFunctionType, activation_name.upper())}


@register_emitter("relu", "relu6")
def emit_relu(layer: UnaryLayer, encoder: Encoder) -> Tensor | None:
    producer = layer.input.owner
    if isinstance(producer, Operation) and get_fused_activation(producer):
        encoder.bind_alias(layer.result, layer.input)
        return None
    return encoder.emit(layer.kind.upper(), [encoder.get_any_view(layer.input)])
