"""Operator versions, tensor names, constant folding, the int8 weight range and size limits."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import opt_tool
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.targets.litert.emitters.encoder import Encoder
from support.litert_files import (
    get_operator_names,
    read_model,
    read_operators,
    save_onnx_text,
)
from support.random_layers import LAYER_FAMILIES, RandomModelBuilder
from support.round_trips import build_model


def make_quantized_conv(first_weight):
    return f"""g (float[1,2,3,3] x) => (y)
    <int8 zero = {{0}}, int8[1,2,1,1] k = {{{first_weight}, 5}},
     float x_scale = {{0.5}}, float k_scale = {{0.25}}, float y_scale = {{3.1}}>
    {{
        q = QuantizeLinear(x, x_scale, zero)
        a = DequantizeLinear(q, x_scale, zero)
        f = DequantizeLinear(k, k_scale, zero)
        c = Conv(a, f)
        r = QuantizeLinear(c, y_scale, zero)
        y = DequantizeLinear(r, y_scale, zero)
    }}"""


@pytest.mark.parametrize(
    ("onnx_text", "operator_name", "operator_version", "runtime_version"),
    [
        (
            "g (float[1,4,6,8] x) => (y) <float[4,4,2,2] w> { y = Conv(x, w) }",
            "CONV_2D",
            1,
            "1.5.0",
        ),
        (
            "g (float[1,4,6,8] x) => (y) <float[4,2,2,2] w> { y = Conv<group=2>(x, w) }",
            "CONV_2D",
            6,
            "2.9.0",
        ),
        (make_quantized_conv(-127), "CONV_2D", 3, "1.14.0"),
        (
            """g (float[1,4,6,8] x) => (y) <float[4,1,2,2] w>
            { y = Conv<group=4, dilations=[1,2]>(x, w) }""",
            "DEPTHWISE_CONV_2D",
            2,
            "1.12.0",
        ),
        (
            "g (float[1,4,6,8] x) => (y) <float[4,3,2,2] w> { y = ConvTranspose(x, w) }",
            "TRANSPOSE_CONV",
            3,
            "2.3.0",
        ),
        (
            """g (float[1,4,6,8] x) => (y) <float[4] scales = {1,1,2,2}>
            { y = Resize<mode="linear">(x, , scales) }""",
            "RESIZE_BILINEAR",
            3,
            "2.2.0",
        ),
        (
            "g (float[2,3] x) => (y) <float[3,4] w, float[4] bias> { y = Gemm(x, w, bias) }",
            "FULLY_CONNECTED",
            1,
            "1.5.0",
        ),
        (
            "g (float[2,3] x) => (y) <float[3,4] w> { y = MatMul(x, w) }",
            "FULLY_CONNECTED",
            6,
            "2.1.0",
        ),
        ("g (float[2,3,2,3,2] x) => (y) { y = Transpose(x) }", "TRANSPOSE", 4, "2.3.0"),
        ("g (float[2,3,2,3,2,3] x) => (y) { y = Transpose(x) }", "TRANSPOSE", 6, "2.12.0"),
        ("g (float[2,3,2,3,2,3,2] x) => (y) { y = Transpose(x) }", "TRANSPOSE", 8, "2.22.0"),
        ("g (float[2,3,2,3,2] x) => (y) <float[3,1] w> { y = Sub(x, w) }", "SUB", 3, "2.3.0"),
        ("g (int64[2] x) => (y) { y = Mul(x, x) }", "MUL", 5, "2.6.0"),
        ("g (float16[2] x) => (y) { y = Cast<to=1>(x) }", "CAST", 5, "2.12.0"),
    ],
)
def test_file_records_operator_and_runtime_versions(
    tmp_path, onnx_text, operator_name, operator_version, runtime_version
):
    path = save_onnx_text(tmp_path, onnx_text)
    assert [op.version for op in read_operators(path, operator_name)] == [operator_version]
    model = read_model(path)
    metadata_by_name = {
        metadata_entry.name: bytes(model.buffers[metadata_entry.buffer].data)
        for metadata_entry in model.metadata
    }
    assert metadata_by_name == {b"min_runtime_version": runtime_version.encode().ljust(16, b"\0")}


@pytest.mark.parametrize("weight", [-127, -128])
def test_int8_kernel_weights_exclude_minus_128(tmp_path, weight):
    path = save_onnx_text(tmp_path, make_quantized_conv(weight))
    (op,) = read_operators(path, "CONV_2D")
    assert op.inputs[1].type == schema.TensorType.INT8
    assert op.constants[1].view("int8").min() == -127


def test_tensors_keep_model_names(tmp_path):
    onnx_text = "g (float[3] x) => (y) { sum = Add(x, x) t_0 = Relu(sum) y = Softmax(t_0) }"
    tensors = read_model(save_onnx_text(tmp_path, onnx_text)).subgraphs[0].tensors
    tensor_names = [tensor.name.decode() for tensor in tensors]
    assert (
        tensor_names[:2] == ["x", "t_0"]
        and tensor_names[-1] == "y"
        and len(set(tensor_names)) == len(tensor_names) > 3
    )


@pytest.mark.parametrize("family", LAYER_FAMILIES)
def test_names_are_unique_and_no_operator_reads_only_constant_integers(tmp_path, family):
    integer_types = {
        getattr(schema.TensorType, type_name) for type_name in ("INT32", "INT64", "BOOL")
    }
    for seed in range(4):
        builder, path = RandomModelBuilder(seed), tmp_path / f"{seed}.tflite"
        opt_tool.save(
            opt_tool.compile(
                opt_tool.load(builder.build_onnx_model(LAYER_FAMILIES[family](builder)))
            ),
            path,
        )
        tensor_names = [tensor.name for tensor in read_model(path).subgraphs[0].tensors]
        assert all(tensor_names) and len(set(tensor_names)) == len(tensor_names)
        for op in read_operators(path):
            has_only_constant_inputs = all(data is not None for data in op.constants)
            assert not (
                has_only_constant_inputs and {tensor.type for tensor in op.inputs} <= integer_types
            ), op.name


def test_constant_negative_indices_are_normalized_at_compile_time(tmp_path):
    onnx_text = "g (float[3,4,5] x) => (y) <int64[2,2] i = {-1,0,1,-2}> { y = GatherND(x, i) }"
    assert get_operator_names(save_onnx_text(tmp_path, onnx_text)) == ["GATHER_ND"]


@pytest.mark.parametrize(
    ("opcode", "operands", "result_shape", "expected"),
    [
        ("DIV", ([7, -7], [2, 2]), (2,), [3, -3]),
        ("FLOOR_MOD", ([7, -7], [-2, 2]), (2,), [-1, 1]),
        ("SUM", ([[1, 2], [3, 4]], [0]), (1, 2), [[4, 6]]),
        ("SLICE", ([5, 6, 7], [1], [2]), (2,), [6, 7]),
        ("STRIDED_SLICE", ([5, 6, 7], [2], [-(2**31) + 1], [-2]), (2,), [7, 5]),
        ("GATHER_ND", ([[1, 2], [3, 4]], [[1, 0]]), (1,), [3]),
        ("DIV", ([7], [0]), (1,), None),
        ("GATHER_ND", ([1, 2], [[-1]]), (1,), None),
        ("BROADCAST_TO", ([1], [10**6]), (10**6,), None),
    ],
)
def test_constant_folding_skips_failures_and_large_results(
    opcode, operands, result_shape, expected
):
    encoder = Encoder([], "main")
    result = encoder.emit(
        opcode, [encoder.emit_constant(operand) for operand in operands], result_shape
    )
    assert len(encoder.graph.operators) == (expected is None)
    np.testing.assert_array_equal(result.data, expected)


@pytest.mark.parametrize(
    "onnx_text",
    [
        "g (float[3000000000] x) => (y) { y = Relu(x) }",
        "g (float[70000,70000] x) => (y) { y = Trilu(x) }",
        """g (float[1] x) => (y) <int64[1] shape = {3000000000}>
            { e = Expand(x, shape) y = ReduceMax(e) }""",
        """g (float[2] x) => (y) <int64[2] pads = {1000000000,0}>
            { y = Pad<mode="edge">(x, pads) }""",
        """g (float[1,4,6,8] x) => (y)
            { y = MaxPool<kernel_shape=[2,2], strides=[1,3000000000]>(x) }""",
    ],
)
def test_oversized_models_are_rejected(tmp_path, onnx_text):
    model = opt_tool.compile(opt_tool.load(build_model(onnx_text)))
    with pytest.raises(UnsupportedError, match="limit"):
        opt_tool.save(model, tmp_path / "model.tflite")
