"""An invalid model raises an OptToolError that names the location and the cause."""

import contextlib
import random

import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper

import opt_tool
from support.round_trips import parse_model

RELU_MODEL = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
LOCAL_FUNCTION_HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(z)", r"node 'y' \(Relu\): the name 'z' is not defined"),
        ("t = Relu(x)", "graph output: the name 'y' is not defined"),
        ("y = Relu(x) y = Neg(x)", r"\(Neg\): the name 'y' is defined twice"),
        ("x = Relu(x) y = Neg(x)", "the name 'x' is defined twice"),
        ("t = Add(x, y) y = Neg(t)", "has a cycle: 't' depends on itself"),
        ("y = Rellu(x)", "unknown operator 'Rellu'; did you mean 'Relu'"),
        ("y = vendor.Op(x)", "no opset is imported for its domain 'vendor'"),
        ("y = Relu<alpha = 1.0>(x)", "unknown attribute 'alpha'"),
        ("y = Elu<alpha = 1>(x)", "attribute 'alpha' must be of type float"),
        ("y = Elu<alpha = 1.0, alpha = 2.0>(x)", "'alpha' is empty or duplicated"),
        (
            "y = Elu<alpha: float = @a>(x)",
            "references the function attribute 'a' outside a function",
        ),
        ("y = ReduceSum<keepdims = 2>(x)", "'keepdims' must be 0 or 1"),
        ("y = Clip(x, x)", "operand 'min' must have one element"),
        ("y = Concat(x)", "requires attribute 'axis'"),
        ("y = If(x)", "requires the graph attribute 'then_branch'"),
        ("y = Add(x)", "requires at least 2 operands"),
        ('y = Add(x, "")', "cannot be omitted"),
        (
            "y = Cast<to = 7>(x)",
            r"output 'y': is declared as tensor\(float\), but is tensor\(int64",
        ),
        ("y = Constant<value = float[2] {1}>()", "has 4 bytes, but float of shape 2 requires 8"),
        ("c = Constant<value = float[3] {1, 2, 3}>() y = Add(x, c)", r"node 'y' \(Add\): "),
    ],
)
def test_invalid_graph_is_rejected(nodes, message):
    with pytest.raises(opt_tool.InputError, match=message):
        opt_tool.load(parse_model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def make_call_chain(*function_bodies):
    model_text = "g (float[2] x) => (float[2] y) { y = local.f0(x) }"
    for index, body in enumerate(function_bodies):
        model_text += f"\n{LOCAL_FUNCTION_HEADER} f{index} (x) => (y) {{ {body} }}"
    return parse_model(model_text, local=1)


@pytest.mark.parametrize(
    ("function_bodies", "message"),
    [
        (["y = local.f1(x)", "y = local.f0(x)"], "the function 'f0' is recursive"),
        ([f"t = local.f{i + 1}(x) y = local.f{i + 1}(t)" for i in range(40)], "1,000,000 nodes"),
        ([f"y = local.f{i + 1}(x)" for i in range(2000)], "nesting depth .* exceeds 64"),
    ],
)
def test_inlining_limits_are_enforced(function_bodies, message):
    with pytest.raises(opt_tool.InputError, match=message):
        opt_tool.load(make_call_chain(*function_bodies, "y = Relu(x)"))


def make_nested_ifs(depth):
    model = parse_model("g (bool c) => (bool y) {}")
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        node.attribute.add(name="else_branch", type="GRAPH").g.output.add(name="c")
        graph = node.attribute.add(name="then_branch", type="GRAPH").g
        graph.output.add(name="y")
    graph.node.add(op_type="Not", input=["c"], output=["y"])
    return model


def test_subgraph_nesting_limit_is_enforced():
    exported_model = opt_tool.to_onnx(opt_tool.load(make_nested_ifs(30)))
    onnx.checker.check_model(exported_model)
    with pytest.raises(opt_tool.InputError, match=r"nesting depth .* exceeds 30") as error_info:
        opt_tool.load(make_nested_ifs(31))
    assert len(str(error_info.value)) < 200


def test_sparse_tensor_size_limit_is_enforced():
    model = parse_model(RELU_MODEL)
    values, indices = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 40]))
    with pytest.raises(opt_tool.InputError, match=r"initializer 'w': expands to .* the limit"):
        opt_tool.load(model)


@pytest.mark.parametrize(
    ("file_name", "file_content", "message"),
    [
        ("m.onnx", b"", "the file is empty"),
        (
            "m.onnx",
            parse_model(RELU_MODEL).SerializeToString()[:30],
            "truncated, or is not an ONNX model",
        ),
        ("m.onnx", b"<html></html>", "truncated, or is not an ONNX model"),
        ("m.onnx", b"\x08\x07", "it has no graph"),
        ("m.ONNX", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.onnxtxt", b"g () => () {\r\n y = Relu(x\r\n}", r"m.onnxtxt:3:1: expected character \)"),
        ("m.onnxtxt", b"g \xff", "not UTF-8"),
        ("m.onnxtxt", 'g (float "é",\xa0x)'.encode(), r"1:14: unexpected character .\\xa0"),
    ],
)
def test_invalid_file_is_rejected(file_name, file_content, message, tmp_path):
    (tmp_path / file_name).write_bytes(file_content)
    with pytest.raises(opt_tool.InputError, match=message):
        opt_tool.load(tmp_path / file_name)


def test_onnx_text_accepts_crlf_and_bom(tmp_path):
    text = onnx.printer.to_text(parse_model(RELU_MODEL)).replace("\n", "\r\n")
    (tmp_path / "mon modèle.OnnxTxt").write_bytes(text.encode("utf-8-sig"))
    assert '"onnx.Relu"' in opt_tool.to_text(opt_tool.load(tmp_path / "mon modèle.OnnxTxt"))


def test_non_utf8_name_is_rejected_only_for_inputs_and_outputs():
    model_bytes = parse_model(
        "g (float[2] in) => (float[2] y) { mid = Relu(in) y = Neg(mid) }"
    ).SerializeToString()
    loaded_model = opt_tool.load(onnx.load_from_string(model_bytes.replace(b"mid", b"m\xe9d")))
    assert opt_tool.to_onnx(loaded_model).graph.node[0].output == [r"m\xe9d"]
    with pytest.raises(opt_tool.InputError, match=r"name 'i\\xe9' is not UTF-8"):
        opt_tool.load(onnx.load_from_string(model_bytes.replace(b"\x02in", b"\x02i\xe9")))


FUZZ_SEED_MODEL = """
g (float[N,2,4,4] x, bool c) => (float[?,?] y, float[?,?,?,?] z)
<float[2,2,1,1] w = {1, 2, 3, 4}, float[4] s = {1, 1, 2, 0.5}> {
    a = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, w)
    b = Resize<mode = "nearest">(a, s)
    p, q = Split<axis = 1, split = [1, 1]>(b)
    d = local.f<low = 0.5>(p)
    e = Softmax<axis = 1>(d)
    y = Flatten(e)
    k = vendor.Op<sizes = [1]>(q)
    z = If<then_branch = t () => (u) { u = MaxPool<kernel_shape = [2, 2]>(q) },
           else_branch = f () => (v) { v = Transpose<perm = [0, 1, 3, 2]>(k) }>(c)
}
<domain: "local", opset_import: ["": 10]> f <low> (x) => (y) { y = Clip<min: float = @low>(x) }
"""


def test_mutated_model_loads_or_raises_opt_tool_error():
    model_bytes = parse_model(FUZZ_SEED_MODEL, 10, local=1, vendor=1).SerializeToString()
    rng, loaded_count = random.Random(0), 0
    for _ in range(1500):
        mutant = bytearray(model_bytes)
        mutant[rng.randrange(len(model_bytes))] = rng.choice(
            [0, 1, 2, 7, 127, 255, rng.randrange(256)]
        )
        with contextlib.suppress(opt_tool.OptToolError, DecodeError):
            opt_tool.to_onnx(opt_tool.load(onnx.load_from_string(bytes(mutant))))
            loaded_count += 1
    assert 50 < loaded_count < 1000
