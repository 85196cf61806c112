"""ONNX graphs of any node count. Tensor sizes are constant, so only the structure is measured.

Every block also uses the graph input, so that values neither underflow nor overflow. As a result,
the output of a deep graph depends mostly on its last blocks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

CHANNEL_COUNT, IMAGE_HEIGHT, IMAGE_WIDTH = 4, 5, 6
IMAGE_SHAPE = [1, CHANNEL_COUNT, IMAGE_HEIGHT, IMAGE_WIDTH]
TOKEN_COUNT, HEAD_COUNT, HEAD_SIZE = 5, 2, 3
FEATURE_COUNT = HEAD_COUNT * HEAD_SIZE
DENSE_LAYER_COUNT = 16  # per block; one unbounded block would have a quadratic edge count


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def emit_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def emit_constant(self, array: NDArray[Any]) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def emit_weights(self, *shape: int, standard_deviation: float) -> str:
        """Emit random weights, so that CSE cannot merge any nodes."""
        return self.emit_constant(self.rng.normal(0, standard_deviation, shape).astype(np.float32))

    def emit_conv(self, x: str, input_channel_count: int = CHANNEL_COUNT) -> str:
        return self.emit_node(
            "Conv",
            x,
            self.emit_weights(
                CHANNEL_COUNT,
                input_channel_count,
                1,
                1,
                standard_deviation=0.5 / input_channel_count**0.5,
            ),
        )

    def build_model(self, output_name: str, shape: list[int]) -> onnx.ModelProto:
        input_info, output_info = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name in ("x", output_name)
        )
        graph = helper.make_graph(
            self.nodes, "generated", [input_info], [output_info], self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def make_chain_graph(node_count: int) -> onnx.ModelProto:
    graph, x = GraphBuilder(), "x"
    while len(graph.nodes) < node_count:
        x = graph.emit_node("Add", graph.emit_node("Relu", graph.emit_conv(x)), "x")
    return graph.build_model(x, IMAGE_SHAPE)


def make_wide_concat_graph(node_count: int) -> onnx.ModelProto:
    graph = GraphBuilder()
    branches = [graph.emit_node("Relu", graph.emit_conv("x")) for _ in range(node_count // 2)]
    return graph.build_model(
        graph.emit_conv(
            graph.emit_node("Concat", *branches, axis=1), CHANNEL_COUNT * len(branches)
        ),
        IMAGE_SHAPE,
    )


def make_dense_graph(node_count: int) -> onnx.ModelProto:
    graph, x = GraphBuilder(), "x"
    while len(graph.nodes) < node_count:
        feature_maps = [x, "x"]
        for _ in range(DENSE_LAYER_COUNT):
            concatenated_maps = graph.emit_node("Concat", *feature_maps, axis=1)
            feature_maps.append(
                graph.emit_node(
                    "Relu", graph.emit_conv(concatenated_maps, CHANNEL_COUNT * len(feature_maps))
                )
            )
        x = feature_maps[-1]
    return graph.build_model(x, IMAGE_SHAPE)


def make_attention_graph(node_count: int) -> onnx.ModelProto:
    graph, x = GraphBuilder(), "x"
    shape = [1, TOKEN_COUNT, FEATURE_COUNT]
    split_heads_shape, merged_heads_shape = (
        graph.emit_constant(np.array([1, TOKEN_COUNT, HEAD_COUNT, HEAD_SIZE])),
        graph.emit_constant(np.array(shape)),
    )

    def emit_projection(features: str) -> str:
        return graph.emit_node(
            "MatMul",
            features,
            graph.emit_weights(
                FEATURE_COUNT, FEATURE_COUNT, standard_deviation=0.5 / FEATURE_COUNT**0.5
            ),
        )

    while len(graph.nodes) < node_count:
        query, key, value = (
            graph.emit_node(
                "Transpose",
                graph.emit_node("Reshape", emit_projection(x), split_heads_shape),
                perm=perm,
            )
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        attention_output = graph.emit_node(
            "MatMul", graph.emit_node("Softmax", graph.emit_node("MatMul", query, key)), value
        )
        tokens = graph.emit_node(
            "Reshape",
            graph.emit_node("Transpose", attention_output, perm=[0, 2, 1, 3]),
            merged_heads_shape,
        )
        x = graph.emit_node("Add", emit_projection(tokens), "x")
    return graph.build_model(x, shape)


def make_transpose_graph(node_count: int) -> onnx.ModelProto:
    """Make a graph that is half random transposes. Only those around a Conv cannot cancel."""
    graph, x = GraphBuilder(), "x"
    while len(graph.nodes) < node_count:
        input_permutation, activation_permutation = (
            graph.rng.permutation(4),
            graph.rng.permutation(4),
        )
        y = graph.emit_node(
            "Tanh", graph.emit_node("Transpose", x, perm=input_permutation.tolist())
        )
        y = graph.emit_node("Transpose", y, perm=activation_permutation.tolist())
        y = graph.emit_node(
            "Add",
            y,
            graph.emit_node(
                "Transpose", "x", perm=input_permutation[activation_permutation].tolist()
            ),
        )
        y = graph.emit_conv(
            graph.emit_node(
                "Transpose", y, perm=np.argsort(input_permutation[activation_permutation]).tolist()
            )
        )
        transposed_value = graph.emit_node("Transpose", y, perm=[0, 3, 2, 1])
        transposed_value = graph.emit_node(
            "Conv",
            transposed_value,
            graph.emit_weights(
                IMAGE_WIDTH, IMAGE_WIDTH, 1, 1, standard_deviation=0.5 / IMAGE_WIDTH**0.5
            ),
        )
        x = graph.emit_node(
            "Add",
            graph.emit_node(
                "Relu", graph.emit_node("Transpose", transposed_value, perm=[0, 3, 2, 1])
            ),
            y,
        )
    return graph.build_model(x, IMAGE_SHAPE)


def make_random_skip_graph(node_count: int) -> onnx.ModelProto:
    """Make a graph of high treewidth, with transposed skip connections from random nodes."""
    graph, layer_outputs = GraphBuilder(), ["x"]
    while len(graph.nodes) < node_count:
        skip_source = layer_outputs[graph.rng.integers(len(layer_outputs))]
        perm = [0, *(1 + graph.rng.permutation(3)).tolist()]
        x = graph.emit_node(
            "Add", layer_outputs[-1], graph.emit_node("Transpose", skip_source, perm=perm)
        )
        layer_outputs.append(
            graph.emit_node("Tanh", graph.emit_conv(x) if graph.rng.random() < 0.2 else x)
        )
    return graph.build_model(layer_outputs[-1], [1, CHANNEL_COUNT, CHANNEL_COUNT, CHANNEL_COUNT])


GRAPH_GENERATORS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "chain": make_chain_graph,
    "wide_concat": make_wide_concat_graph,
    "dense": make_dense_graph,
    "attention": make_attention_graph,
    "transposes": make_transpose_graph,
    "random_skips": make_random_skip_graph,
}
