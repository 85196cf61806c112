"""The legality table of Barracuda, and the errors and warnings for models outside its limits."""

import pytest

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.targets.nn.emitters import EMITTERS
from opt_tool.targets.nn.legality import LEGALITY
from opt_tool.transforms.decomposition import DECOMPOSITIONS
from support.commands import run_command
from support.nn_codes import LayerType
from support.round_trips import build_model

INT32_MAX = 2**31 - 1


def test_native_rows_are_exactly_the_layers_with_emitters():
    native_op_names = {name for name, row in LEGALITY.rows.items() if row.is_native}
    assert native_op_names == {LAYERS[layer_kind].name for layer_kind in EMITTERS}


def test_rows_list_only_decompositions_of_their_layer_kind():
    for op_name, row in LEGALITY.rows.items():
        for decomposition_name in row.decompositions:
            assert (
                op_name.removeprefix("barracuda.") in DECOMPOSITIONS[decomposition_name].layer_kinds
            )


def make_slice_model_text(input_dims, start, end, consumer_nodes):
    """Return the text of a model with `s = x[:, start:end]`, followed by `consumer_nodes`."""
    return f"""g (float[{input_dims}] x) => (y) <
        int64[1] start = {{{start}}}, int64[1] end = {{{end}}},
        int64[1] axis0 = {{0}}, int64[1] axis1 = {{1}}, int64[4] pads = {{0,1,0,0}}
    > {{
        s = Slice(x, start, end, axis1)
        {consumer_nodes}
    }}"""


@pytest.mark.parametrize(("start", "end", "minimum_size"), [(2, 9, 3), (0, -1, 2), (1, -2, 4)])
def test_slice_that_can_be_empty_warns_with_minimum_size(compile_to_nn, start, end, minimum_size):
    warnings = compile_to_nn(make_slice_model_text("2,n", start, end, "y = Exp(s)")).warnings
    assert f"at least {minimum_size};" in warnings[-1][1]
    assert compile_to_nn(make_slice_model_text("n,4", start, end, "y = Exp(s)")).warnings == []


@pytest.mark.parametrize(
    "consumer_nodes",
    [
        "y = ReduceSum(e, axis1)",
        "y = Concat<axis=1>(e, x)",
        "y = Pad(e, pads)",
        "t = Transpose(e) y = MatMul(e, t)",
        "t = Transpose(e) y = ReduceSum(t, axis0)",
    ],
)
def test_empty_slice_with_non_empty_consumer_is_rejected(compile_to_nn, consumer_nodes):
    with pytest.raises(UnsupportedError, match=r"node 's'.* empty .* node 'y'.*--input-shape"):
        compile_to_nn(make_slice_model_text("2,n", 2, 9, f"e = Exp(s) {consumer_nodes}"))


def test_empty_slice_is_accepted_while_consumers_stay_empty(compile_to_nn):
    model_text = make_slice_model_text(
        "2,n", 2, 9, "c = Concat<axis=0>(s, s) y = ReduceSum(c, axis0)"
    )
    assert compile_to_nn(model_text).types == [
        LayerType.STRIDED_SLICE,
        LayerType.TILE,
        LayerType.REDUCE_SUM,
    ]


@pytest.mark.parametrize(
    "model_text",
    [
        make_slice_model_text("2,n", 0, 9, "y = ReduceSum(s, axis1)"),
        """g (float[1,5,4] b, float[1,2,5] s) => (y) <int64[1] count = {3}, float iou = {0.5}> {
            y = NonMaxSuppression(b, s, count, iou)
        }""",
        "g (float[2,5] x) => (y) { y = ArgMax<axis=1>(x) }",
        "g (int64[3] tokens) => (y) <float[7,4] table> { y = Gather(table, tokens) }",
        "g (bool[3] x) => (y) <int64[1] k = {5}> { c = Cast<to=7>(x) y = Add(c, k) }",
    ],
)
def test_representable_model_has_no_warning(compile_to_nn, model_text):
    assert compile_to_nn(model_text).warnings == []


def test_file_stores_warnings_of_passes_and_of_the_writer(compile_to_nn):
    warnings = compile_to_nn("g (int64[2] x, float[1] unused) => (y) { y = Abs(x) }").warnings
    assert any("'unused'" in message for _, message in warnings)
    assert (
        "",
        "'x', 'y': integers are stored as float32, which is exact up to 16777216",
    ) in warnings


@pytest.mark.parametrize(
    "model_text",
    [
        "g (float[3000000000] x) => (y) { y = Exp(x) }",
        "g (float[n,3000000000] x) => (y) { y = Exp(x) }",
        "g (float[n,2] x) => (y) <int64[4] pads = {0,0,0,3000000000}> { y = Pad(x, pads) }",
        "g (float[2,n] x) => (y) <int64[4] pads = {0,0,0,3000000000}> { y = Pad(x, pads) }",
        "g (float[n] x) => (y) <int64[1] repeats = {3000000000}> { y = Tile(x, repeats) }",
        "g (float[1] x) => (y) <int64[1] shape = {3000000000}> { y = Expand(x, shape) }",
        "g (float[70000,70000] x) => (y) { y = Trilu(x) }",
        """g (float[1,2,8,9] x) => (y) <int64[4] sizes = {1,2,8,3000000000}> {
            y = Resize<mode="cubic">(x, , , sizes)
        }""",
        """g (float[1,2,8,9] x) => (y) {
            y = MaxPool<kernel_shape=[1,1], strides=[1,3000000000]>(x)
        }""",
    ],
)
def test_size_above_int32_is_rejected(compile_to_nn, model_text):
    with pytest.raises(UnsupportedError, match=f"(300000000[02]|70000).*at most {INT32_MAX}"):
        compile_to_nn(model_text)


MODEL_TEXT_BY_ERROR_PATTERN = {
    "'a'.*no such layer; cut": """g (float[1,2,8,9] x) => (z) <float[4,4] w> {
        a = NonZero(x)
        y = Det(w)
        z = Neg(a)
    }""",
    r"expand with shape=.*\?.* only at run time; make .* --pass bind": (
        "g (float[1] x, int64[1] s) => (z) { z = Expand(x, s) }"
    ),
    "--input-shape, or else cut the model": "g (float[n,4,4] x) => (z) { z = Det(x) }",
    "input 'x': the rank is 9, .* at most 8 axes": (
        "g (float[1,1,1,1,1,1,1,2,2] x) => (z) { z = Identity(x) }"
    ),
    "input 'x': .* element type string": "g (string[2] x) => (z) { z = Identity(x) }",
    "mode=cubic.*--input-shape": """g (float[1,2,h,w] x) => (z) <int64[4] sizes = {1,2,5,5}> {
        z = Resize<mode="cubic">(x, , , sizes)
    }""",
    "auto_pad=SAME_UPPER.*--input-shape": """g (float[1,2,h,w] x) => (z) <float[2,2,3,3] k> {
        z = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, k)
    }""",
    r"steps=\[3\].*--input-shape": """g (float[n] x) => (z)
        <int64[1] zero = {0}, int64[1] end = {99}, int64[1] step = {3}> {
        z = Slice(x, zero, end, zero, step)
    }""",
    "static sequence length.*--input-shape": """g (float[t,1,3] x) => (z)
        <float[1,2,3] w, float[1,2,2] r> {
        z = RNN<hidden_size=2>(x, w, r)
    }""",
    "node 'z'.* cannot represent the constant 16777217": (
        "g (int64[1] x) => (z) <int64[1] k = {16777217}> { z = Add(x, k) }"
    ),
    "do not round or wrap as int8": "g (int8[2] x) => (z) { z = Mul(x, x) }",
    "float32.*exact only on integers; cut": (
        "g (float[n] x) => (z) <float k = {0.1}> { z = Mod<fmod=1>(x, k) }"
    ),
    "equal sizes.*--pass bind": """g (bool c, float[2] x) => (z) <int64[1] k = {2}> {
        z = If<
            then_branch=t () => (a) { a = Exp(x) }, else_branch=e () => (b) { b = Tile(x, k) }
        >(c)
    }""",
    "computed indices": """g (bool c, float[2] x, int64[2] i) => (z) {
        z = If<
            then_branch=t () => (a) { a = Gather(x, i) }, else_branch=e () => (b) { b = Exp(x) }
        >(c)
    }""",
    "input 'x': Barracuda has no empty tensors": "g (float[0,2] x) => (z) { z = Relu(x) }",
    "selects no box": """g (float[1,5,4] b, float[1,2,5] s) => (z)
        <int64[1] count = {3}, float iou = {0.5}, float threshold = {0.2}> {
        a = NonMaxSuppression(b, s, count, iou, threshold)
        z = Neg(a)
    }""",
    r"output '\\U0001f600'.*rename": 'g (float[2] x) => ("\U0001f600") { "\U0001f600" = Exp(x) }',
}


@pytest.mark.parametrize("error_pattern", MODEL_TEXT_BY_ERROR_PATTERN)
def test_illegal_model_is_rejected_with_reason(compile_to_nn, error_pattern):
    with pytest.raises(UnsupportedError, match=error_pattern):
        compile_to_nn(MODEL_TEXT_BY_ERROR_PATTERN[error_pattern])


def test_error_names_every_node_and_preserves_existing_file(tmp_path):
    input_path, output_path = tmp_path / "m.onnx", tmp_path / "m.nn"
    proto = build_model(
        "g (float[4,4] x) => (first, second) { first = Det(x) second = NonZero(x) }"
    )
    input_path.write_bytes(proto.SerializeToString())
    output_path.write_text("old")
    status, _, stderr = run_command(input_path, "-p", "layout-nhwc", "-o", output_path)
    assert status == 1 and "  node 'first'" in stderr and "  node 'second'" in stderr
    assert output_path.read_text() == "old"
