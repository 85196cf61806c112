"""Quantized ONNX models keep their values and bit width, and run on integer kernels."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.schema_py_generated import TensorType
from ml_dtypes import int4, uint4

import opt_tool
from opt_tool.checking.unsigned_weights import convert_weights_to_uint8
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Rules
from support.litert_files import get_operator_names, read_model, read_operators
from support.quantized_models import build_quantized_model, make_integers, make_scales
from support.round_trips import run_model

ACTIVATION_PARAMETERS = {
    "xs": np.float32(0.0213),
    "xz": np.uint8(120),
    "ys": np.float32(0.0437),
    "yz": np.uint8(131),
    "int8_x_scale": np.float32(0.0213),
    "int8_x_zero_point": np.int8(-8),
    "int8_y_scale": np.float32(0.0437),
    "int8_y_zero_point": np.int8(3),
}
"""The scales and zero points of the input `x` and the output `y`: uint8 first, then int8."""


def compile_checked_tflite(directory, onnx_text, **array_by_name):
    """Check ONNX and .tflite output, with and without XNNPACK. Return the .tflite path."""
    proto = build_quantized_model(onnx_text, **(ACTIVATION_PARAMETERS | array_by_name))
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc{io=keep}")
    opt_tool.check(model, format="onnx")
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, path := directory / "model.tflite")
    actual_outputs = []
    for resolver_type in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver_type)
        runner, rng = interpreter.get_signature_runner(), np.random.default_rng(0)
        feeds = {
            name: (
                rng.uniform(-2, 2, input_details["shape"])
                if input_details["dtype"] == np.float32
                else rng.integers(0, 8 if name == "ids" else 256, input_details["shape"])
            ).astype(input_details["dtype"])
            for name, input_details in runner.get_input_details().items()
        }
        actual_outputs.append(runner(**feeds)["y"].astype(np.float64))
    convert_weights_to_uint8(proto)
    (expected,) = run_model(proto, feeds)
    quantization_step = 1.01 * ACTIVATION_PARAMETERS["ys"] * ("ys" in onnx_text)
    tolerance = (
        max(quantization_step, 0.03 * abs(expected).max()) if expected.dtype.kind == "f" else 1
    )
    np.testing.assert_allclose(actual_outputs, [expected] * 2, rtol=0, atol=tolerance)
    return path


def get_input_types(path, operator_name):
    return [[tensor.type for tensor in op.inputs[:2]] for op in read_operators(path, operator_name)]


def get_undelegated_operator_names(path):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    *_, last_operator = operators = interpreter._get_ops_details()
    delegate_operators = [op for op in operators if op["op_name"] == "DELEGATE"]
    assert last_operator in delegate_operators
    undelegated_tensor_indices = {
        tensor_index for op in delegate_operators for tensor_index in op["inputs"]
    }
    undelegated_tensor_indices |= {
        output_details["index"] for output_details in interpreter.get_output_details()
    }
    undelegated_tensor_indices -= {
        tensor_index for op in delegate_operators for tensor_index in op["outputs"]
    }
    return [op["op_name"] for op in operators if undelegated_tensor_indices & set(op["outputs"])]


STATIC_INPUT_TYPES, DYNAMIC_RANGE_INPUT_TYPES = (
    [TensorType.INT8] * 2,
    [TensorType.FLOAT32, TensorType.INT8],
)

# Static quantization


@pytest.mark.parametrize(
    ("node", "operator_name"),
    [
        ("QLinearConv<pads=[1,1,1,1]>(q, xs, xz, w, ws, wz, ys, yz, b)", "CONV_2D"),
        ("QLinearConv<group=4>(q, xs, xz, depthwise, ws, wz, ys, yz)", "DEPTHWISE_CONV_2D"),
        ("QLinearMatMul(q, xs, xz, matrix, ws, wz, ys, yz)", "FULLY_CONNECTED"),
        ("com.microsoft.QLinearAdd(q, xs, xz, q, xs, xz, ys, yz)", "ADD"),
        ("com.microsoft.QLinearMul(q, xs, xz, factor, xs, xz, ys, yz)", "MUL"),
        (
            "com.microsoft.QLinearAveragePool<kernel_shape=[3,3]>(q, xs, xz, ys, yz)",
            None,
        ),
        (
            "com.microsoft.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1], channels_last=1>"
            "(q, xs, xz, ys, yz)",
            None,
        ),
        ("com.microsoft.QLinearGlobalAveragePool<channels_last=1>(q, xs, xz, ys, yz)", None),
        ("com.microsoft.QLinearSigmoid(q, xs, xz, ys, yz)", None),
        ("com.microsoft.QLinearLeakyRelu<alpha=0.3>(q, xs, xz, ys, yz)", None),
        ("com.microsoft.QLinearConcat<axis=1>(ys, yz, q, xs, xz, q, xs, xz)", None),
        ("com.microsoft.QLinearWhere(mask, q, xs, xz, factor, ys, yz, ys, yz)", None),
    ],
)
def test_qoperator_matches_onnx_runtime(tmp_path, node, operator_name):
    path = compile_checked_tflite(
        tmp_path,
        f"""g (float[1,4,5,6] x) => (y)
        {{ q = QuantizeLinear(x, xs, xz) r = {node} y = DequantizeLinear(r, ys, yz) }}""",
        w=make_integers((4, 4, 3, 3), np.int8, -127, 127),
        depthwise=make_integers((4, 1, 3, 3), np.int8, -127, 127),
        matrix=make_integers((6, 4), np.int8, -127, 127),
        factor=make_integers((4, 1, 1), np.uint8, 0, 255),
        mask=make_integers(6, bool, 0, 1),
        ws=make_scales(4),
        wz=np.zeros(4, np.int8),
        b=make_integers(4, np.int32, -3000, 3000),
    )
    assert operator_name is None or get_input_types(path, operator_name) == [STATIC_INPUT_TYPES]


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax_uses_opset_attribute(tmp_path, opset):
    compile_checked_tflite(
        tmp_path,
        f"""g (float[2,3,2] x) => (y) {{ q = QuantizeLinear(x, xs, xz)
        r = com.microsoft.QLinearSoftmax<axis=1, opset={opset}>(q, xs, xz, ys, yz)
        y = DequantizeLinear(r, ys, yz) }}""",
        ys=np.float32(1 / 256),
        yz=np.uint8(0),
    )


@pytest.mark.parametrize("trans_b", [0, 1])
def test_qgemm_scales_its_bias_by_alpha(tmp_path, trans_b):
    path = compile_checked_tflite(
        tmp_path,
        f"""g (float[3,4] x) => (y) {{ q = QuantizeLinear(x, xs, xz)
        r = com.microsoft.QGemm<alpha=0.5, transB={trans_b}>(q, xs, xz, w, ws, wz, b, ys, yz)
        y = DequantizeLinear(r, ys, yz) }}""",
        w=make_integers((4, 4), np.int8, -127, 127),
        ws=make_scales(4),
        wz=np.zeros(4, np.int8),
        b=make_integers(4, np.int32, -9000, 9000),
    )
    assert get_input_types(path, "FULLY_CONNECTED") == [STATIC_INPUT_TYPES]


@pytest.mark.parametrize("zero_point", [0, 101, 128, 255])
def test_asymmetric_weights_run_on_int8(tmp_path, zero_point):
    weights = make_integers((4, 3, 3, 3), np.uint8, 0, 255)
    weights[0, 0, 0, :2] = 0, 255
    path = compile_checked_tflite(
        tmp_path,
        """g (float[1,3,5,5] x) => (y) { q = QuantizeLinear(x, xs, xz)
        r = QLinearConv<pads=[1,1,1,1]>(q, xs, xz, w, ws, wz, ys, yz)
        y = DequantizeLinear(r, ys, yz) }""",
        w=weights,
        ws=np.float32(0.0031),
        wz=np.uint8(zero_point),
    )
    assert get_input_types(path, "CONV_2D") == [STATIC_INPUT_TYPES]
    assert read_operators(path, "CONV_2D")[0].constants[1].view(np.int8).min() >= -127


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Conv<pads=[1,1,1,1]>(a, weights, bias)",
        "c = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, transposed) r = Relu(c)",
        "r = Conv<group=4>(a, depthwise)",
        "r = MaxPool<kernel_shape=[2,2]>(a)",
        "r = AveragePool<kernel_shape=[3,3]>(a)",
        "r = GlobalAveragePool(a)",
        "r = Pad(a, pads)",
        "r = Concat<axis=1>(a, a)",
        'r = Resize<mode="nearest">(a, , scales)',
        "r = Relu(a)",
        "r = LeakyRelu(a)",
        "r = HardSwish(a)",
        "r = Gelu(a)",
        "r = Sigmoid(a)",
        "r = Tanh(a)",
        "r = HardSigmoid(a)",
        "r = Identity(a)",
        "r = MatMul(a, a)",
        "r = Add(a, offset)",
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_interface_has_no_float_tensor(tmp_path, nodes, dtype):
    input_parameters, output_parameters = (
        ("int8_x_scale, int8_x_zero_point", "int8_y_scale, int8_y_zero_point")
        if dtype == "int8"
        else ("xs, xz", "ys, yz")
    )
    path = compile_checked_tflite(
        tmp_path,
        f"""g ({dtype}[1,4,6,6] x) => (y)
        <int64[8] pads = {{0,0,1,2,0,0,2,1}}, float[4] scales = {{1,1,2,2}}> {{
        a = DequantizeLinear(x, {input_parameters})
        weights = DequantizeLinear<axis=0>(w, ws)
        transposed = DequantizeLinear<axis=1>(w, ws)
        depthwise = DequantizeLinear(depthwise_integers, shared_scale, shared_zero_point)
        offset = DequantizeLinear(offset_integers, shared_scale, shared_zero_point)
        {nodes} y = QuantizeLinear(r, {output_parameters}) }}""",
        w=make_integers((4, 4, 3, 3), np.int8, -127, 127),
        ws=make_scales(4),
        bias=make_scales(4, -1, 1),
        depthwise_integers=make_integers((4, 1, 3, 3), np.uint8, 0, 255),
        offset_integers=make_integers((4, 1, 1), np.uint8, 0, 255),
        shared_scale=np.float32(0.0041),
        shared_zero_point=np.uint8(90),
    )
    assert TensorType.FLOAT32 not in {
        tensor.type for tensor in read_model(path).subgraphs[0].tensors
    }


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[2,2]>(q)",
        "Pad(q, pads, xz)",
        "Pad(q, pads)",
        "Concat<axis=2>(q, q)",
        'Resize<mode="nearest">(q, , scales)',
    ],
)
def test_data_movement_on_quantized_integers_adds_no_rounding(tmp_path, node):
    path = compile_checked_tflite(
        tmp_path,
        f"""g (float[1,2,4,4] x) => (y)
        <int64[8] pads = {{0,0,1,2,0,0,2,1}}, float[4] scales = {{1,1,2,2}}>
        {{ q = QuantizeLinear(x, xs, xz) r = {node} y = DequantizeLinear(r, xs, xz) }}""",
    )
    assert "ROUND" not in get_operator_names(path)


# Dynamic quantization

DYNAMIC_QUANTIZATION_TEMPLATE = """g (float{shape} x) => (y) {{
    q, scale, zero_point = DynamicQuantizeLinear(x)
    sums = {op_type}(q, w, zero_point, wz) float_sums = Cast<to=1>(sums) factor = Mul(scale, ws)
    y = Mul(float_sums, factor) }}"""


@pytest.mark.parametrize(
    ("dtype", "min_weight", "max_weight"), [(np.int8, -128, 127), (np.uint8, 0, 255)]
)
@pytest.mark.parametrize("input_shape", ["[2,5,16]", "[batch,length,16]"])
def test_matmul_integer_uses_dynamic_range_kernel(
    tmp_path, dtype, min_weight, max_weight, input_shape
):
    path = compile_checked_tflite(
        tmp_path,
        DYNAMIC_QUANTIZATION_TEMPLATE.format(shape=input_shape, op_type="MatMulInteger"),
        w=make_integers((16, 40), dtype, min_weight, max_weight),
        ws=make_scales(40),
        wz=make_integers(40, dtype, min_weight + 120, min_weight + 135),
    )
    assert get_input_types(path, "FULLY_CONNECTED") == [DYNAMIC_RANGE_INPUT_TYPES]
    assert read_operators(path, "FULLY_CONNECTED")[0].version == 12
    assert "ROUND" not in get_operator_names(path)


@pytest.mark.parametrize("group_count", [1, 4])
def test_conv_integer_keeps_rounding_without_a_kernel(tmp_path, group_count):
    path = compile_checked_tflite(
        tmp_path,
        DYNAMIC_QUANTIZATION_TEMPLATE.format(
            shape="[2,4,5,5]", op_type=f"ConvInteger<group={group_count}>"
        ),
        w=make_integers((32, 4, 3, 3) if group_count == 1 else (4, 1, 3, 3), np.uint8, 0, 255),
        ws=np.float32(0.01),
        wz=np.uint8(117),
    )
    assert get_input_types(path, "CONV_2D") == [DYNAMIC_RANGE_INPUT_TYPES] * (group_count == 1)
    assert ("ROUND" in get_operator_names(path)) == (group_count > 1)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        """q, scale, zero_point = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, w, scale, ws, zero_point, wz, b)""",
    ],
)
def test_fused_dynamic_matmul_is_one_delegated_operator(tmp_path, nodes):
    path = compile_checked_tflite(
        tmp_path,
        f"g (float[2,5,16] x) => (y) {{ {nodes} }}",
        w=make_integers((16, 8), np.int8, -127, 127),
        ws=make_scales(8),
        wz=np.zeros(8, np.int8),
        b=make_scales(8, -1, 1),
    )
    assert get_operator_names(path) == ["FULLY_CONNECTED"] and not get_undelegated_operator_names(
        path
    )


@pytest.mark.parametrize("channel_count", [2, 96])
def test_conv_integer_sums_are_exact(tmp_path, channel_count):
    """With 96 channels, the sums exceed 2 ** 24."""
    compile_checked_tflite(
        tmp_path,
        f"g (uint8[1,{channel_count},4,4] x) => (y)"
        " { y = ConvInteger<pads=[1,0,0,1]>(x, w, xz) }",
        w=make_integers((3, channel_count, 3, 3), np.uint8, 200, 255),
        xz=np.uint8(3),
    )


@pytest.mark.parametrize(
    ("lhs_shape", "rhs_shape"), [("[6]", (6, 3)), ("[2,6]", (6,)), ("[6]", (6,))]
)
def test_matmul_integer_accepts_vectors(tmp_path, lhs_shape, rhs_shape):
    onnx_text = f"g (uint8{lhs_shape} x) => (y) {{ y = MatMulInteger(x, w, xz) }}"
    compile_checked_tflite(tmp_path, onnx_text, w=make_integers(rhs_shape, np.uint8, 0, 255))


# 4-bit and blockwise weights


def compile_matmul_nbits(
    directory,
    input_feature_count,
    bit_width,
    block_size,
    zero_point_format,
    accuracy_level,
    output_feature_count=64,
):
    block_count = -(-input_feature_count // block_size)
    zero_point_array = {
        "none": None,
        "packed": make_integers(
            (output_feature_count, -(-block_count * bit_width // 8)), np.uint8, 0, 255, seed=1
        ),
        "float": make_scales((output_feature_count, block_count), 0, 15),
    }[zero_point_format]
    return compile_checked_tflite(
        directory,
        f"""g (float[2,3,{input_feature_count}] x) => (y) {{ y = com.microsoft.MatMulNBits
        <K={input_feature_count}, N={output_feature_count}, bits={bit_width},
         block_size={block_size}, accuracy_level={accuracy_level}>
        (x, w, ws, {"" if zero_point_array is None else "wz"}, , b) }}""",
        w=make_integers(
            (output_feature_count, block_count, block_size * bit_width // 8), np.uint8, 0, 255
        ),
        ws=make_scales((output_feature_count, block_count), -0.1, 0.1),
        wz=zero_point_array,
        b=make_scales(output_feature_count, -1, 1),
    )


@pytest.mark.parametrize("zero_point_format", ["none", "packed", "float"])
@pytest.mark.parametrize(("input_feature_count", "block_size"), [(128, 32), (128, 64), (80, 32)])
def test_matmul_nbits_uses_blockwise_kernel(
    tmp_path, input_feature_count, block_size, zero_point_format
):
    path = compile_matmul_nbits(
        tmp_path, input_feature_count, 4, block_size, zero_point_format, accuracy_level=0
    )
    assert 17 in [op.version for op in read_operators(path, "FULLY_CONNECTED")]
    assert "FULLY_CONNECTED" not in get_undelegated_operator_names(path)


@pytest.mark.parametrize(
    ("bit_width", "block_size", "accuracy_level"), [(4, 32, 1), (4, 16, 0), (8, 32, 0)]
)
def test_matmul_nbits_keeps_bit_width_on_float_kernel(
    tmp_path, bit_width, block_size, accuracy_level
):
    path = compile_matmul_nbits(tmp_path, 256, bit_width, block_size, "packed", accuracy_level)
    assert get_input_types(path, "FULLY_CONNECTED") == [[TensorType.FLOAT32] * 2]
    assert path.stat().st_size < 256 * 64 * (bit_width / 8 + 8 / block_size) + 3000


@pytest.mark.parametrize("seed", range(12))
def test_blocked_dequantize_matches_reference_on_any_axis(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, min_weight, max_weight = [(int4, -8, 7), (uint4, 0, 15), (np.int8, -128, 127)][seed % 3]
    op_type, weight_shape = [("MatMul", [72, 70]), ("Conv", [20, 24, 3, 3])][seed % 2]
    axis, block_size = int(rng.integers(2)), int(rng.choice([4, 16, 32]))
    scale_shape = [
        -(-size // block_size) if i == axis else size for i, size in enumerate(weight_shape)
    ]
    compile_checked_tflite(
        tmp_path,
        f"""g (float[1,24,4,72] x) => (y) {{
        f = DequantizeLinear<axis={axis}, block_size={block_size}>(w, ws, wz)
        y = {op_type}(x, f) }}""",
        w=make_integers(weight_shape, dtype, min_weight, max_weight, seed),
        ws=make_scales(scale_shape, seed=seed),
        wz=make_integers(scale_shape, dtype, min_weight, max_weight, seed + 1),
    )


@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
def test_per_channel_int4_is_packed(tmp_path, op_type):
    weight_shape, axis = ((63, 65), 1) if op_type == "MatMul" else ((65, 7, 3, 3), 0)
    path = compile_checked_tflite(
        tmp_path,
        f"""g (float[1,7,4,63] x) => (y)
        {{ f = DequantizeLinear<axis={axis}>(w, ws) y = {op_type}(x, f) }}""",
        w=make_integers(weight_shape, int4, -8, 7),
        ws=make_scales(65),
    )
    (dequantize_operator,) = read_operators(path, "DEQUANTIZE")
    assert (dequantize_operator.version, len(dequantize_operator.constants[0])) == (6, 2048)


# Embedding tables


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("block_size", [0, 32])
@pytest.mark.parametrize(("dtype", "max_weight", "bit_width"), [(np.int8, 127, 8), (int4, 7, 4)])
def test_embedding_table_is_gathered_before_it_is_dequantized(
    tmp_path, dtype, max_weight, bit_width, block_size, is_symmetric
):
    scale_shape = (300, 4) if block_size else (300,)
    path = compile_checked_tflite(
        tmp_path,
        f"""g (int64[2,length] ids) => (y) {{
        table = DequantizeLinear<axis={int(block_size > 0)}, block_size={block_size}>(w, ws, wz)
        y = Gather(table, ids) }}""",
        w=make_integers((300, 128), dtype, -max_weight, max_weight),
        ws=make_scales(scale_shape).astype(np.float16).astype(np.float32),
        wz=make_integers(scale_shape, dtype, *((0, 0) if is_symmetric else (-3, 3))),
    )
    for op in read_operators(path, "DEQUANTIZE"):  # Only block scales may be dequantized in full.
        assert op.constants[0] is None or tuple(op.inputs[0].shape) == scale_shape
    assert path.stat().st_size < 300 * (128 * bit_width / 8 + 40) + 3000


def test_tied_embedding_table_is_stored_once(tmp_path):
    path = compile_checked_tflite(
        tmp_path,
        """g (int64[2,5] ids) => (y) { table = DequantizeLinear<axis=0>(w, ws)
        rows = Gather(table, ids) columns = Transpose(table) y = MatMul(rows, columns) }""",
        w=make_integers((300, 256), np.int8, -127, 127),
        ws=make_scales(300),
    )
    assert path.stat().st_size < 1.2 * 300 * 256 and "TRANSPOSE" not in get_operator_names(path)


@pytest.mark.parametrize("is_packed", [True, False])
def test_gather_block_quantized_matches_onnx_runtime(tmp_path, is_packed):
    def make_table(column_count):
        if is_packed:
            return make_integers((40, column_count // 2), np.uint8, 0, 255)
        return make_integers((40, column_count), int4, -8, 7)

    path = compile_checked_tflite(
        tmp_path,
        """g (int64[2,5] ids) => (y)
        { y = com.microsoft.GatherBlockQuantized<block_size=16>(w, ids, ws, wz) }""",
        w=make_table(64),
        ws=make_scales((40, 4)),
        wz=make_table(4),
    )
    assert "EMBEDDING_LOOKUP" in get_operator_names(path)


# IR that only a pass can produce, and float16 models


def test_matmul_with_quantize_input_reads_int8_weights(tmp_path):
    proto = build_quantized_model(
        "g (float[3,8] x) => (y) { f = DequantizeLinear<axis=1>(w, ws) y = MatMul(x, f) }",
        w=make_integers((8, 8), np.int8, -127, 127),
        ws=make_scales(8),
    )
    model = opt_tool.compile(opt_tool.load(proto))
    rules = Rules("barracuda")

    @rules("dense")
    def convert_to_matmul(layer, rewriter):
        x = layer.input
        weights = rewriter.emit_reshape(layer.weights, (1, 1, 1, 1, 1, 1, 8, 8))
        return rewriter.emit("matmul", x, weights, transpose_right=True, quantize_input=True)

    LayerRewriter.rewrite_module(model.module, rules)
    opt_tool.save(model, path := tmp_path / "model.tflite")
    feeds = {"x": make_scales((3, 8), -1, 1)}
    actual = Interpreter(str(path)).get_signature_runner()(**feeds)["y"]
    np.testing.assert_allclose(actual, run_model(proto, feeds)[0], atol=0.02)
    assert get_input_types(path, "BATCH_MATMUL") == [DYNAMIC_RANGE_INPUT_TYPES]
    assert read_operators(path, "BATCH_MATMUL")[0].version == 4


def test_float16_matmul_nbits_uses_blockwise_kernel(tmp_path):
    proto = build_quantized_model(
        """g (float16[3,512] x) => (y)
        { y = com.microsoft.MatMulNBits<K=512, N=80, bits=4, block_size=32>(x, w, ws) }""",
        w=make_integers((80, 16, 16), np.uint8, 0, 255),
        ws=make_scales((80, 16), -0.1, 0.1).astype(np.float16),
    )
    model = opt_tool.compile(opt_tool.load(proto))
    opt_tool.check(model, format="tflite")
    opt_tool.save(model, path := tmp_path / "model.tflite")
    assert 17 in [op.version for op in read_operators(path, "FULLY_CONNECTED")]


@pytest.mark.parametrize(("level_count", "has_float_tensors"), [(256, False), (255, True)])
def test_softmax_is_not_rounded_twice(tmp_path, level_count, has_float_tensors):
    path = compile_checked_tflite(
        tmp_path,
        """g (int8[24,6] x) => (y)
        { a = DequantizeLinear(x, int8_x_scale, int8_x_zero_point) r = Softmax(a)
        y = QuantizeLinear(r, int8_y_scale, int8_y_zero_point) }""",
        int8_y_scale=np.float32(1 / level_count),
        int8_y_zero_point=np.int8(-128),
    )
    assert ("DEQUANTIZE" in get_operator_names(path)) == has_float_tensors
