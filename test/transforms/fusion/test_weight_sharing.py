"""Tied weight matrices are stored once in every output format."""

import numpy as np
import onnx
import pytest

import opt_tool

WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (512, 128)).astype(np.float32)
TIED_GRAPHS = [
    "g (float[1, 512] x) => (y) { h = MatMul(x, w)  a = Tanh(h)  y = Gemm<transB = 1>(a, w) }",
    "g (float[N, 5, 512] x) => (y) { h = MatMul(x, w)  t = Transpose(w)  a = Relu(h)"
    "  y = MatMul(a, t) }",
    "g (int64[1, 5] x) => (y) { h = Gather(w, x)  t = Transpose(w)  y = MatMul(h, t) }",
]


def compile_graph(graph_text, **weights_by_name):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph_text}')
    for name, array in weights_by_name.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return opt_tool.compile(opt_tool.load(model))


@pytest.mark.parametrize("output_format", ["mlir", "onnx", "tflite", "nn"])
@pytest.mark.parametrize("graph_text", TIED_GRAPHS)
def test_tied_matrix_is_stored_once(graph_text, output_format, tmp_path):
    model = compile_graph(graph_text, w=WEIGHTS)
    opt_tool.check(model, format=output_format)
    opt_tool.check(opt_tool.compile(model, "prepare-nn"))
    opt_tool.save(model, tmp_path / f"m.{output_format}")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.05 * WEIGHTS.nbytes


def test_distinct_matrices_remain_dense_layers():
    model = compile_graph(TIED_GRAPHS[0].replace("(a, w)", "(a, v)"), w=WEIGHTS, v=WEIGHTS + 1)
    assert opt_tool.to_text(model, elide_weights=True).count("barracuda.dense") == 2
