"""Finding the tensors that LiteRT allocates at run time, which the GPU accelerator cannot load.

A dynamic input dimension alone causes no run-time allocation: most sizes are known at prepare time.
"""

from opt_tool.targets.litert.graph import Operator, Subgraph, Tensor

_PREPARE_TIME_OPCODES = frozenset(
    ("CONCATENATION", "GATHER", "MUL", "RANGE", "REDUCE_PROD", "RESHAPE", "STRIDED_SLICE", "TILE")
)
"""The operators that LiteRT evaluates at prepare time if all their input values are known."""
_SIZE_INPUT_INDICES = {
    **dict.fromkeys(("RESHAPE", "TILE", "BROADCAST_TO", "PAD", "PADV2", "TOPK_V2"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MULTINOMIAL"), (1,)),
    **dict.fromkeys(("FILL", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "WHERE"), (0,)),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), (1, 2)),
    "RANGE": (0, 1, 2),
    "SCATTER_ND": (2,),
    "NON_MAX_SUPPRESSION_V4": (2,),
}
"""For each opcode, the indices of the inputs whose values determine the size of the result."""


def find_dynamic_operator(graph: Subgraph) -> Operator | None:
    """Return the first operator of `graph` whose result is allocated at run time."""
    prepared_tensors = set[Tensor]()
    for operator in graph.operators:
        is_input_known = [
            tensor is None or tensor.data is not None or tensor in prepared_tensors
            for tensor in operator.inputs
        ]
        size_input_indices = _SIZE_INPUT_INDICES.get(operator.opcode, ())
        has_unknown_size = any(
            index in size_input_indices
            for index, is_known in enumerate(is_input_known)
            if not is_known
        )
        if has_unknown_size or _is_always_dynamic(operator):
            return operator
        if operator.opcode == "SHAPE" or (
            operator.opcode in _PREPARE_TIME_OPCODES and all(is_input_known)
        ):
            prepared_tensors.update(operator.outputs)
    return None


def _is_always_dynamic(operator: Operator) -> bool:
    """Return whether `operator` allocates its result at run time even if its sizes are known."""
    match operator.opcode, operator.inputs:
        case "SLICE" | "TOPK_V2", [Tensor(shape=input_shape), *_]:
            return None in input_shape
        case "TRANSPOSE_CONV", [Tensor(data=result_sizes), *_]:
            return result_sizes is None
        case "WHILE" | "IF", _:
            return any(None in tensor.shape for tensor in operator.outputs)
    return False
