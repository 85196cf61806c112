"""Import of functions, subgraphs, initializers and custom operators."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opt_tool
from support.round_trips import (
    assert_round_trip_equivalent,
    export_after_round_trip,
    get_op_types,
    parse_model,
    run_model,
)

LOCAL_FUNCTION_HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_inlining_resolves_attribute_references_and_defaults():
    model = parse_model(
        f"""
        g (float[4] x) => (float[4] y, float[4] z) {{
            y = local.outer<slope = 0.5>(x)
            z = local.outer(y)
        }}
        {LOCAL_FUNCTION_HEADER} outer <slope> (a) => (b) {{
            n = Neg(a)
            b = local.inner<alpha: float = @slope>(n)
        }}
        {LOCAL_FUNCTION_HEADER} inner <alpha: float = 0.25> (a, unused) => (b) {{
            n = LeakyRelu<alpha: float = @alpha>(a)
            b = Neg(n)
        }}
        """,
        local=1,
    )
    y, z = run_model(export_after_round_trip(model), {"x": np.float32([8, 16, -1, 0])})
    assert (y.tolist(), z.tolist()) == ([4, 8, -1, 0], [1, 2, -1, 0])


def test_function_uses_its_opset_import():
    model_text = """
        g (float[1,2,2] x) => (float[1,2,2] y) { y = local.softmax_11(x) }
        <domain: "local", opset_import: ["": 11]> softmax_11 (a) => (b) { b = Softmax(a) }
    """
    [y] = run_model(
        export_after_round_trip(parse_model(model_text, local=1)),
        {"x": np.zeros((1, 2, 2), np.float32)},
    )
    assert y.ravel().tolist() == [0.25] * 4


def test_graph_attribute_resolves_names_in_defining_scope():
    model_text = f"""
        g (float[1] x, bool c) => (float[1] y) {{
            y = local.choose_branch<branch = b () => (float[1] r) {{ r = Neg(x) }}>(c)
        }}
        {LOCAL_FUNCTION_HEADER} choose_branch <branch> (x) => (y) {{
            y = If<then_branch: graph = @branch, else_branch: graph = @branch>(x)
        }}
    """
    feeds = {"x": np.float32([3]), "c": np.array(True)}
    assert run_model(export_after_round_trip(parse_model(model_text, local=1)), feeds)[
        0
    ].tolist() == [-3]


LOOP_MODEL = """
g (float[N] x, int64 n) => (float[M] y, float[?,?] z) {
    captured = Neg(x)
    y, z = Loop<body = b (int64 i, bool c, float[1] v) => (bool c, float[?] w, float[?] o) {
        w = Concat<axis = 0>(v, captured)
        o = If<then_branch = t () => (float[?] p) { p = Abs(captured) },
               else_branch = e () => (float[?] q) { q = Identity(x) }>(c)
    }>(n, "", x)
}
"""


def test_loop_captures_outer_values_and_allows_varying_carried_shapes():
    assert_round_trip_equivalent(parse_model(LOOP_MODEL.replace("float[1] v", "float[?] v")), n=3)
    assert "tensor<1xf32>" not in opt_tool.to_text(opt_tool.load(parse_model(LOOP_MODEL)))


def test_nodes_are_sorted_topologically():
    model = parse_model(LOOP_MODEL)
    model.graph.node.reverse()
    assert get_op_types(export_after_round_trip(model)) == ["Neg", "Loop"]


def test_long_chain_in_reverse_order_does_not_recurse():
    model = parse_model("g (float[1] v0) => (float[1] v3000) {}")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000))
    )
    assert len(opt_tool.to_onnx(opt_tool.load(model)).graph.node) == 3000


def test_stale_declared_shapes_are_ignored():
    model_text = "g (float[N,3] x) => (float[1,3] y) <float[1,3] t> { t = Relu(x) y = Neg(t) }"
    assert "tensor<1x3" not in opt_tool.to_text(opt_tool.load(parse_model(model_text)))


def test_declared_rank_is_preserved_by_simplify():
    model_text = (
        "g (float[2] x, int64[?] s) => (float[A,B] y) { t = Reshape(x, s) y = Identity(t) }"
    )
    onnx.checker.check_model(
        opt_tool.to_onnx(opt_tool.compile(opt_tool.load(parse_model(model_text)), "simplify"))
    )


def test_minus_one_and_question_mark_dims_are_dynamic():
    model = parse_model("g (float[-1,N,0,Q] x) => (float[-1,N,0,R] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "?"
    dims = export_after_round_trip(model).graph.input[0].type.tensor_type.shape.dim
    assert [dim.WhichOneof("value") for dim in dims] == [None, "dim_param", "dim_value", None]


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("value_int = 3", np.int64(3)),
        ("value_ints = [1, 2]", np.int64([1, 2])),
        ("value_float = 0.5", np.float32(0.5)),
        ("value_floats = [0.5]", np.float32([0.5])),
        ('value_string = "é"', np.array("é", object)),
        ('value_strings = ["a", ""]', np.array(["a", ""], object)),
    ],
)
def test_constant_value_attributes_become_tensors(attribute, expected):
    model = parse_model(f"g () => (y) {{ y = Constant<{attribute}>() }}")
    [tensor] = export_after_round_trip(model).graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), expected, strict=True)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer_becomes_dense(indices):
    model = parse_model("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values_and_indices = (
        numpy_helper.from_array(np.float32([7, 9]), "w"),
        numpy_helper.from_array(np.int64(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*values_and_indices, [2, 3]))
    [y] = run_model(export_after_round_trip(model), {"x": np.zeros((2, 3), np.float32)})
    assert y.tolist() == [[0, 7, 0], [0, 0, 9]]


def test_custom_op_round_trips_with_every_attribute_type():
    model = parse_model(
        """
        g (float[N] x) => (float[N] y) {
            t, "", u = vendor.Op<function_name = "other", i = 1, f = 0.5, fs = [0.5], ss = ["a"],
                                 none: floats = [], t = int8[2] {1, 2}>(x, "", x)
            y = Relu(t)
        }
        """,
        vendor=3,
    )
    body = onnx.parser.parse_graph("body () => (float[?] r) { r = Neg(x) }")
    dense_tensor = numpy_helper.from_array(np.int64([1]))
    extra_attributes = {
        "bytes": b"\xff",
        "tensors": [dense_tensor, dense_tensor],
        "sparse": helper.make_sparse_tensor(dense_tensor, dense_tensor, [3]),
        "type": helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, [2])),
    }
    node = model.graph.node[0]
    node.attribute.extend(
        helper.make_attribute(*name_and_value) for name_and_value in extra_attributes.items()
    )
    node.attribute.extend(
        [helper.make_attribute("g", body), helper.make_attribute("gs", [body] * 2)]
    )
    original_bytes = model.SerializeToString()

    exported_model = export_after_round_trip(model)
    assert model.SerializeToString() == original_bytes
    assert ("vendor", 3) in [(opset.domain, opset.version) for opset in exported_model.opset_import]
    exported_node = exported_model.graph.node[0]
    assert (exported_node.domain, exported_node.input, exported_node.output) == (
        node.domain,
        node.input,
        node.output,
    )
    exported_attribute_by_name = {
        attribute.name: attribute for attribute in exported_node.attribute
    }
    assert exported_attribute_by_name.keys() == {attribute.name for attribute in node.attribute}
    for attribute in node.attribute:
        if attribute.name not in ("g", "gs", "t"):
            assert exported_attribute_by_name[attribute.name] == attribute
    assert numpy_helper.to_array(exported_attribute_by_name["t"].t).tolist() == [1, 2]
    graphs = [exported_attribute_by_name["g"].g, *exported_attribute_by_name["gs"].graphs]
    assert [graph.node[0].input for graph in graphs] == [["x"]] * 3


def test_map_and_sequence_types_round_trip():
    model_text = """
        g (float[1,2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x)
        }
    """
    exported_model = export_after_round_trip(parse_model(model_text, **{"ai.onnx.ml": 1}))
    assert run_model(exported_model, {"x": np.float32([[1, 2]])}) == [[{3: 1, 4: 2}]]


def test_standard_ops_accept_untyped_custom_op_result():
    model_text = """
        g (float[2,3] x) => (float[2,3] y) {
            t = com.microsoft.Gelu(x)
            u = Clip<min = 2.0>(t)
            v = Softmax(u)
            y = Add(v, x)
        }
    """
    assert_round_trip_equivalent(
        parse_model(model_text.replace("Clip<min = 2.0>", "Relu"), 13, **{"com.microsoft": 1})
    )
    assert_round_trip_equivalent(parse_model(model_text, 10, **{"com.microsoft": 1}))


def test_metadata_round_trips():
    model = parse_model("network (float[1] x) => (float[1] y) { [relu] y = Relu(x) }")
    model.doc_string, model.domain, model.model_version = "dôc\n", "org.example", 7
    helper.set_model_props(model, {"labels": "a,b", "": "€"})
    exported_model = export_after_round_trip(model)
    for field_name in ("doc_string", "domain", "model_version", "metadata_props"):
        assert getattr(exported_model, field_name) == getattr(model, field_name)
    assert (exported_model.graph.name, exported_model.graph.node[0].name) == ("network", "relu")
