"""The contents and results of the .tflite files of small models."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import opt_tool
from opt_tool.targets.litert import flatbuffer
from support.commands import run_command
from support.litert_files import get_operator_names, read_model
from support.random_layers import RandomModelBuilder
from support.round_trips import parse_model

MODEL_HEADER = '<ir_version: 10, opset_import: ["" : 21]>\n'

CONV_MODEL_TEXT = """
model (float[batch,2,3,4] "in/put") => (float[batch,2,3,4] "résultat", float[batch,2,3,4] "in/put")
<float[2,2,1,1] w = {1, 2, 3, -4}, float[2] b = {0.5, -0.5}>
{
  c = Conv ("in/put", w, b)
  s = Add (c, "in/put")
  "résultat" = Relu (s)
}"""


@pytest.fixture
def save_onnx_text(tmp_path):
    def compile_and_save(onnx_text):
        model = opt_tool.compile(opt_tool.load(parse_model(onnx_text)))
        original_ir = opt_tool.to_text(model)
        opt_tool.save(model, path := tmp_path / "model.tflite")
        assert opt_tool.to_text(model) == original_ir
        return path

    return compile_and_save


def run_tflite_file(path, **inputs):
    return Interpreter(str(path)).get_signature_runner()(**inputs)


@pytest.mark.parametrize("max_flatbuffer_bytes", [flatbuffer._MAX_FLATBUFFER_BYTES, 16])
def test_signature_keeps_names_and_dynamic_batch(save_onnx_text, monkeypatch, max_flatbuffer_bytes):
    monkeypatch.setattr(flatbuffer, "_MAX_FLATBUFFER_BYTES", max_flatbuffer_bytes)
    path = save_onnx_text(CONV_MODEL_TEXT)
    assert any(buffer.offset for buffer in read_model(path).buffers) == (max_flatbuffer_bytes == 16)
    assert get_operator_names(path) == ["CONV_2D", "ADD", "RESHAPE"]
    for batch_size in (1, 3):
        x = np.full((batch_size, 3, 4, 2), [1, 2], np.float32)
        outputs = run_tflite_file(path, **{"in/put": x})
        np.testing.assert_array_equal(outputs["résultat"], np.full(x.shape, [6.5, 0]))
        np.testing.assert_array_equal(outputs["in/put"], x)


@pytest.mark.parametrize(
    ("input_length", "expected_operators"), [(7, ["CONV_2D"]), (8, ["PAD", "CONV_2D"])]
)
def test_pad_is_emitted_only_if_same_padding_differs(
    save_onnx_text, input_length, expected_operators
):
    onnx_text = f"""model (float[1,8,{input_length}] x, float[8,8,3] w) => (float[1,8,4] y)
    {{ y = Conv <strides=[2], pads=[1,1]> (x, w) }}"""
    assert [
        name for name in get_operator_names(save_onnx_text(onnx_text)) if name in ("PAD", "CONV_2D")
    ] == expected_operators


def test_float16_weights_are_read_through_dequantize(save_onnx_text):
    path = save_onnx_text("""model (float16[1,2] x) => (float16[1,2] y)
    <float16[2,2] w = {15360, 16384, 16896, 17408}> { y = MatMul (x, w) }""")
    assert get_operator_names(path) == ["CAST", "DEQUANTIZE", "FULLY_CONNECTED", "CAST"]
    y = run_tflite_file(path, x=np.array([[1, 10]], np.float16))["y"]
    np.testing.assert_array_equal(y, np.array([[31, 42]], np.float16), strict=True)


def test_quantized_layers_use_int8_kernels(save_onnx_text):
    path = save_onnx_text("""model (uint8[1,2,1,2] x) => (float[1,2,1,2] y)
    <float s = {0.5}, uint8 z = {128}, int8[2,2,1,1] w = {1, 2, 3, -4}, float[2] ws = {1, 0.5}>
    {
      dequantized = DequantizeLinear (x, s, z)
      qa = QuantizeLinear (dequantized, s, z)
      a = DequantizeLinear (qa, s, z)
      k = DequantizeLinear <axis=0> (w, ws)
      c = Conv (a, k)
      qc = QuantizeLinear (c, s, z)
      b = DequantizeLinear (qc, s, z)
      sum = Add (a, b)
      qs = QuantizeLinear (sum, s, z)
      y = DequantizeLinear (qs, s, z)
    }""")
    assert get_operator_names(path)[-4:] == ["QUANTIZE", "CONV_2D", "ADD", "DEQUANTIZE"]
    y = run_tflite_file(path, x=np.array([[[[132, 130], [124, 128]]]], np.uint8))["y"]
    np.testing.assert_array_equal(y, [[[[6, 2], [-4, -3]]]])


def test_if_runs_selected_branch(save_onnx_text):
    path = save_onnx_text("""model (bool c, float[2] x, float[2] addend)
    => (float[2] y, float[2] z) {
      y, z = If (c) <
        then_branch = then_graph () => (float[2] a, float[2] b) { a = Neg (x) b = Identity (x) },
        else_branch = else_graph () => (float[2] d, float[2] e) {
          d = Add (x, addend) e = Constant <value = float[2] {7, 8}> ()
        }>
    }""")
    x, addend = np.array([[1, 2], [10, 20]], np.float32)
    for condition, expected in ((True, [[-1, -2], [1, 2]]), (False, [[11, 22], [7, 8]])):
        outputs = run_tflite_file(path, c=np.array(condition), x=x, addend=addend)
        assert [outputs[name].tolist() for name in "yz"] == expected


@pytest.mark.parametrize(("trip_count", "iteration_count"), [(0, 0), (1, 1), (2, 2), (9, 3)])
def test_loop_stops_at_trip_count_or_condition(save_onnx_text, trip_count, iteration_count):
    path = save_onnx_text("""model (int64 n, float[2] x)
    => (float[2] y, float[iterations,2] stacked)
    <bool condition = {1}, float threshold = {4}>
    {
      y, stacked = Loop (n, condition, x) <body = iteration (int64 i, bool c, float[2] v)
          => (bool next_condition, float[2] next, float[2] scan) {
        next = Add (v, x)
        minimum = ReduceMin <keepdims=0> (next)
        next_condition = Less (minimum, threshold)
        scan = Neg (v)
      }>
    }""")
    x = np.array([1, 2], np.float32)
    outputs = run_tflite_file(path, n=np.array(trip_count), x=x)
    np.testing.assert_array_equal(outputs["y"], x * (iteration_count + 1))
    np.testing.assert_array_equal(outputs["stacked"], -np.outer(np.arange(iteration_count) + 1, x))


def test_nms_selects_zero_area_boxes_once(save_onnx_text):
    path = save_onnx_text("""model (float[1,4,4] boxes, float[1,1,4] scores) => (int64[n,3] y)
    <int64[1] max_count = {9}, float[1] iou_threshold = {0}>
    { y = NonMaxSuppression (boxes, scores, max_count, iou_threshold) }""")
    boxes = np.array([[[1, 1, 1, 3], [0, 0, 4, 4], [1, 1, 1, 3], [1, 1, 2, 2]]], np.float32)
    outputs = run_tflite_file(path, boxes=boxes, scores=np.array([[[4, 3, 2, 1]]], np.float32))
    assert outputs["y"][:, 2].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_products_are_exact_beyond_float32(tmp_path, dtype, is_constant):
    builder = RandomModelBuilder(0)
    lhs, zero_points = (
        builder.sample_array([2, 3, 2001], "u1", 200, 255),
        builder.sample_array([4], dtype, 0, 9),
    )
    rhs = builder.sample_array([2001, 4], dtype, 100, 127)
    operands = (
        builder.add_feed(lhs),
        (builder.add_constant if is_constant else builder.add_feed)(rhs),
        builder.add_constant(3, "u1"),
    )
    model = builder.build_onnx_model(
        y := builder.add_node("MatMulInteger", *operands, builder.add_constant(zero_points))
    )
    opt_tool.save(opt_tool.compile(opt_tool.load(model)), path := tmp_path / "model.tflite")
    expected = (lhs.astype("i4") - 3) @ (rhs.astype("i4") - zero_points)
    np.testing.assert_array_equal(run_tflite_file(path, **builder.feeds)[y], expected, strict=True)


@pytest.mark.parametrize(
    ("x", "expected"),
    [([-51, 0.9, 76.5], ([0, 104, 255], 0.5, 102)), ([0, 0, 0], ([0, 0, 0], 1, 0))],
)
def test_dynamic_quantization_uses_input_range(save_onnx_text, x, expected):
    path = save_onnx_text("""model (float[3] x) => (uint8[3] y, float scale, uint8 zero_point)
    { y, scale, zero_point = DynamicQuantizeLinear (x) }""")
    outputs = run_tflite_file(path, x=np.array(x, np.float32))
    assert tuple(outputs[name].tolist() for name in ("y", "scale", "zero_point")) == expected


def test_signature_marks_every_dynamic_dimension(save_onnx_text):
    path = save_onnx_text("model (float[n,3,w] x) => (float[n,3,w] y) { y = Relu (x) }")
    tensors = read_model(path).subgraphs[0].tensors
    assert [tensor.shapeSignature.tolist() for tensor in tensors] == [[-1, 3, -1]] * 2
    x = np.arange(-15, 15, dtype=np.float32).reshape(2, 3, 5)
    np.testing.assert_array_equal(run_tflite_file(path, x=x)["y"], x.clip(0))


def test_rejection_names_every_op_and_keeps_existing_file(tmp_path):
    input_path, output_path = tmp_path / "model.onnxtxt", tmp_path / "model.tflite"
    input_path.write_text(
        MODEL_HEADER
        + """model (double[2] x, float[4,4] m) => (double[2] y, float d)
        { [first] a = Exp (x)  [second] y = Sin (a)  [third] d = Det (m) }"""
    )
    output_path.write_text("old")
    status, _, stderr = run_command(input_path, "-p", "layout-nhwc", "-o", output_path)
    assert status == 1 and output_path.read_text() == "old"
    assert all(
        expected_text in stderr
        for expected_text in ("'first'", "'second'", "float64", "'third'", "write .onnx")
    )


def test_check_runs_the_file_on_litert(tmp_path, monkeypatch):
    input_path, output_path = tmp_path / "model.onnxtxt", tmp_path / "model.tflite"
    input_path.write_text(MODEL_HEADER + CONV_MODEL_TEXT, encoding="utf-8")
    arguments = input_path, "-p", "layout-nhwc", "-o", output_path, "--check"
    with monkeypatch.context() as patch:
        patch.setattr(schema.BuiltinOperator, "CONV_2D", schema.BuiltinOperator.TANH)
        status, _, stderr = run_command(*arguments)
    assert (
        status == 1
        and "the difference is in the .tflite file" in stderr
        and not output_path.exists()
    )
    assert run_command(*arguments).status == 0 and output_path.exists()
