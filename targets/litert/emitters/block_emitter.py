"""Encoding the ops of a block, and setting the outputs of its subgraph."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.locations import get_tensor_name
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.targets.litert.activations import get_fused_activation
from opt_tool.targets.litert.aliasing import is_alias
from opt_tool.targets.litert.emitters.encoder import EMITTERS, Encoder
from opt_tool.targets.litert.emitters.quantization import emit_embedding_lookup
from opt_tool.targets.litert.gpu_ranks import CPU_ONLY_RANK
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.int8_selection import get_int8_quantization
from opt_tool.targets.litert.profiles import GPU_PROFILE
from opt_tool.targets.litert.scheduling import find_live_operators, schedule_shape_operators
from opt_tool.targets.litert.weight_kernels import reads_quantized_weights


def create_tensor(value: SSAValue) -> Tensor:
    return Tensor(get_dtype(value), get_ranked_shape(value))


def encode_block(block: Block, encoder: Encoder) -> None:
    """Encode the ops of `block` except the terminator. Constants are encoded on first use."""
    for op in block.ops:
        results = [result for result in op.results if not is_omitted(result)]
        if not results or get_constant(results[0]) is not None:
            continue
        first_operator_index = len(encoder.graph.operators)
        if isinstance(op, Layer) and is_alias(op):
            encoder.bind_alias(op.result, op.input)
        elif isinstance(op, GatherLayer) and reads_quantized_weights(op):
            encoder.bind_value(op.result, emit_embedding_lookup(op, encoder))
        else:
            _encode_op(op, encoder)
        for operator in encoder.graph.operators[first_operator_index:]:
            encoder.graph.source_ops[operator.outputs[0]] = op


def _encode_op(op: Operation, encoder: Encoder) -> None:
    quantization, first_operator_index = get_int8_quantization(op), len(encoder.graph.operators)
    with encoder.use_stored_types(enabled=quantization is not None):
        emitter_result = EMITTERS[op.name](op, encoder)
        result_tensors = (
            [emitter_result] if isinstance(emitter_result, Tensor) else emitter_result or ()
        )
        named_results = (get_fused_activation(op) or op).results
        for result, named_result, tensor in zip(op.results, named_results, result_tensors):
            tensor.quantization = quantization or tensor.quantization
            if tensor.data is None:
                tensor.name = tensor.name or get_tensor_name(named_result)
            encoder.bind_value(result, tensor)
    for operator in encoder.graph.operators[first_operator_index:] if quantization else ():
        # Intermediate tensors, such as a result before cropping, use the result's quantization.
        if (output := operator.outputs[0]).dtype == "int8":
            output.quantization = output.quantization or quantization


def _emit_copy(tensor: Tensor, encoder: Encoder) -> Tensor:
    """Copy `tensor` with a RESHAPE, which is not folded even if `tensor` is a constant.

    The GPU accelerator accepts the copy of an empty constant, and then fails to load the model.
    """
    if tensor.data is None:
        return encoder.emit_reshape(tensor, tensor.shape)
    output_tensor = Tensor(tensor.dtype, tensor.shape, None, tensor.quantization)
    input_tensor = encoder.extend_rank(tensor, 0 if tensor.data.size else CPU_ONLY_RANK)
    encoder.add_operator(
        "RESHAPE", [input_tensor, encoder.emit_constant(tensor.static_shape)], output_tensor
    )
    return output_tensor


def set_outputs(encoder: Encoder, outputs: Sequence[Tensor]) -> None:
    """Set the outputs of the subgraph, each to a distinct tensor that an operator writes.

    No operator may read a model output: the GPU accelerator may fuse that operator with the
    output's producer, and then not write the output.
    """
    used_tensors = set(encoder.graph.inputs)
    if encoder.graph.signature_key is not None:
        live_operators = find_live_operators(encoder.graph, outputs)
        used_tensors.update(
            tensor for operator in live_operators for tensor in operator.inputs if tensor
        )
    for tensor in outputs:
        if tensor in used_tensors or tensor.data is not None:
            tensor = _emit_copy(tensor, encoder)
        used_tensors.add(tensor)
        encoder.graph.outputs.append(tensor)
    schedule_shape_operators(encoder.graph)
    if encoder.profile is GPU_PROFILE:
        from opt_tool.targets.litert.gpu.delegation import schedule_cpu_operators

        schedule_cpu_operators(encoder.graph)
