"""Import of Loops whose scan outputs have a different rank after zero iterations."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.onnx.operators.control import get_yielded_values
from opt_tool.dialects.onnx.protos import pb, read_type
from opt_tool.frontends.onnx.node_builder import NodeBuilder

_RANK_UPPER_BOUND = 1 << 16


def build_loop(node: NodeBuilder, body: pb.GraphProto) -> Sequence[SSAValue]:
    """Build the Loop `node`.

    A scan output that is unranked in `body` has shape [0] after zero iterations.
    """
    first_scan_index = len(node.inputs) - 2
    state_specs = [get_tensor_spec(read_type(value_info.type)) for value_info in body.input[2:]]
    has_ranked_state = all(spec and spec.shape is not None for spec in state_specs)
    if has_ranked_state or _is_first_iteration_guaranteed(node):
        return node.build_op()
    body_outputs = get_yielded_values(node.regions[0].block)[1 : 1 + len(node.outputs)]
    unranked_indices = [
        index
        for index, value in enumerate(body_outputs)
        if index >= first_scan_index and node.facts.get_rank(value) is None and node.outputs[index]
    ]
    output_names = [
        f"{name}/stacked" if i in unranked_indices else name for i, name in enumerate(node.outputs)
    ]
    results = list(replace(node, outputs=output_names).build_op())
    for index in unranked_indices:
        output_builder = replace(
            node, name="", outputs=[node.outputs[index]], properties={}, regions=[]
        )
        results[index] = _flatten_empty_scan_output(output_builder, results[index])
    return results


def _is_first_iteration_guaranteed(node: NodeBuilder) -> bool:
    """Whether the trip count and the initial condition are each omitted or a positive constant."""
    control_constants = [
        node.facts.get_constant(value) for index in (0, 1) if (value := node.get_input(index))
    ]
    return all(array is not None and (array > 0).all() for array in control_constants)


def _flatten_empty_scan_output(node: NodeBuilder, scan_output: SSAValue) -> SSAValue:
    """Reshape `scan_output` to [0] if its first dimension is 0; otherwise keep its shape."""
    constant_one = node.emit_constant([1])
    nonempty_flag = node.emit("Min", node.emit("Shape", scan_output, end=1), constant_one)
    rank_bound = node.emit("Mul", nonempty_flag, node.emit_constant([_RANK_UPPER_BOUND]))
    slice_end = node.emit("Add", rank_bound, constant_one)
    target_shape = node.emit(
        "Slice", node.emit("Shape", scan_output), node.emit_constant([0]), slice_end
    )
    return node.replace_with_op("Reshape", scan_output, target_shape, allowzero=1)[0]
