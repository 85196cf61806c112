"""The decompositions and the kernel layouts of `--quantize int8-full`."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import numpy_helper

import opt_tool
from support.round_trips import build_model, run_model

RESOLVER_TYPES = OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def quantize_model_to_integers(source_proto, input_shape):
    samples = np.random.default_rng(0).uniform(-2, 2, (8, *input_shape)).astype(np.float32)
    model = opt_tool.compile(opt_tool.load(source_proto), "layout-nhwc{io=keep}")
    model = opt_tool.quantize(model, "int8-full", calibration={"x": samples})
    return model, samples[0]


def run_tflite(model_path, x, resolver_type):
    interpreter = Interpreter(str(model_path), experimental_op_resolver_type=resolver_type)
    return interpreter.get_signature_runner()(x=x)["y"]


def get_float_operator_names(model_path):
    interpreter = Interpreter(str(model_path), experimental_op_resolver_type=RESOLVER_TYPES[1])
    dtypes_by_tensor_index = {
        tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()
    }
    operators = interpreter._get_ops_details()
    return [
        op["op_name"] for op in operators if dtypes_by_tensor_index[op["outputs"][0]] == np.float32
    ]


def get_tuned_tensor_shapes(output_directory, source_proto, input_shape):
    """Return the tuned file's tensor shapes, and assert that tuning preserves the outputs."""
    model, x = quantize_model_to_integers(source_proto, input_shape)
    tuned_path, untuned_path = (
        output_directory / "tuned.tflite",
        output_directory / "untuned.tflite",
    )
    opt_tool.save(model, tuned_path)
    opt_tool.save(opt_tool.compile(model, "prepare-litert{tune=false}"), untuned_path)
    assert get_float_operator_names(tuned_path) == ["DEQUANTIZE"]
    for resolver_type in RESOLVER_TYPES:
        expected = run_tflite(untuned_path, x, resolver_type)
        np.testing.assert_array_equal(run_tflite(tuned_path, x, resolver_type), expected)
    return [
        tensor["shape"].tolist() for tensor in Interpreter(str(tuned_path)).get_tensor_details()
    ]


@pytest.mark.parametrize(
    "nodes_text",
    [
        "y = HardSigmoid(x)",
        "y = HardSwish(x)",
        "gate = Sigmoid(x)  y = Mul(x, gate)",
        "y = Gelu(x)",
        "y = Elu(x)",
        "y = PRelu(x, scale)",
        "y = Div(x, scale)",
        "gate = Sigmoid(x)  y = Div(x, gate)",
        "y = Softmax(x)",
        "factor = Constant<value_float=1e4>()  a = Elu(x)  b = Mul(x, factor)  y = Add(a, b)",
        "y = LayerNormalization(x, scale, bias)",
        "y = InstanceNormalization(x, channel_values, channel_values)",
        "y = BatchNormalization(x, channel_values, channel_values, channel_values, channel_values)",
        "y = GlobalMaxPool(x)",
        "axes = Constant<value_ints=[3]>()  y = ReduceMax(x, axes)",
        "axes = Constant<value_ints=[1]>()  y = ReduceMin<keepdims=0>(x, axes)",
        "y = ReduceMax(x)",
        "y = Max(x, scale)",
        "y = Min(scale, x)",
        "gate = Sigmoid(x)  y = Max(x, gate)",
        "gate = Tanh(x)  y = Min(x, gate, bias)",
        "pooled = GlobalAveragePool(x)  y = Max(pooled, x)",
        """factor = Constant<value_float=500.0>()  scaled = Mul(x, factor)
        bounds = Constant<value_floats=[-1e4, -1e4, -1e4, -1e4, 0.0, 0.0, 0.0, 0.0]>()
        y = Max(scaled, bounds)""",
        "y = AveragePool<kernel_shape=[2,2]>(x)",
        "transposed = Transpose<perm=[0,1,3,2]>(x)  y = MatMul(x, transposed)",
    ],
)
def test_operator_runs_on_integer_kernels(tmp_path, nodes_text):
    source_proto = build_model(
        f"""g (float[1,4,6,8] x) => (y) <float[8] scale, float[8] bias, float[4] channel_values>
        {{ {nodes_text} }}""",
        opset=21,
    )
    model, x = quantize_model_to_integers(source_proto, (1, 4, 6, 8))
    opt_tool.save(model, model_path := tmp_path / "q.tflite")
    assert get_float_operator_names(model_path) == ["DEQUANTIZE"]
    (expected,) = run_model(source_proto, {"x": x})
    for resolver_type in RESOLVER_TYPES:
        errors = run_tflite(model_path, x, resolver_type) - expected
        assert np.linalg.norm(errors) < 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("weight_shape", "attributes_text", "packed_shape"),
    [
        ("16,3,7,7", "strides=[2,2], pads=[3,3,3,3]", [16, 7, 1, 24]),
        ("16,3,3,3", "strides=[1,1], pads=[0,1,1,0]", [16, 3, 1, 9]),
        ("16,3,4,4", "strides=[4,4]", [16, 4, 1, 12]),
        ("16,3,1,2", "strides=[1,3]", [16, 1, 1, 9]),
        ("16,3,3,3", "dilations=[1,2]", [16, 3, 3, 3]),
        ("8,3,3,3", "strides=[2,2]", [8, 3, 3, 3]),
    ],
)
def test_packed_window_columns_preserve_outputs(
    tmp_path, weight_shape, attributes_text, packed_shape
):
    source_proto = build_model(
        f"""g (float[N,3,13,18] x) => (y) <float[{weight_shape}] w>
        {{ linear = Conv<{attributes_text}>(x, w)  y = Relu(linear) }}""",
        signed=("w",),
    )
    assert packed_shape in get_tuned_tensor_shapes(tmp_path, source_proto, (2, 3, 13, 18))


@pytest.mark.parametrize(
    ("unused_channel_count", "last_node", "expected_channel_count"),
    [(10, "y = Relu(d)", 16), (7, "y = Relu(d)", 24), (10, "y = Concat<axis=1>(d, b)", 24)],
)
def test_channels_with_zero_weights_are_removed_unless_shared(
    tmp_path, unused_channel_count, last_node, expected_channel_count
):
    source_proto = build_model(
        f"""g (float[1,8,5,5] x) => (y)
        <float[8,24,1,1] w3, float[24,8,1,1] w1, float[24] bias, float[24,1,3,3] w2> {{
        a = Conv(x, w1, bias)  b = Relu(a)  c = Conv<group=24, pads=[1,1,1,1]>(b, w2, bias)
        d = Conv(c, w3)  {last_node} }}""",
        signed=("w1", "w2", "w3"),
    )
    weights = numpy_helper.to_array(source_proto.graph.initializer[0]).copy()
    weights[:, 1 : 2 * unused_channel_count : 2] = 0
    source_proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights, "w3"))
    assert [1, 3, 3, expected_channel_count] in get_tuned_tensor_shapes(
        tmp_path, source_proto, (1, 8, 5, 5)
    )
