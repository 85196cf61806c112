"""The legality table agrees with the emitters, and its errors name the parameter and the value."""

import re

import pytest

import opt_tool
import opt_tool.targets.litert.emitters.model
from opt_tool.dialects.core.constants.attribute import CONSTANT_OP_NAMES
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.targets.litert.emitters.encoder import EMITTERS
from opt_tool.targets.litert.legality.table import LEGALITY
from opt_tool.transforms.decomposition import DECOMPOSITIONS
from support.round_trips import build_model


def test_native_rows_have_emitters():
    native_op_names = {op_name for op_name, row in LEGALITY.rows.items() if row.is_native}
    assert native_op_names - {*CONSTANT_OP_NAMES, "onnx.NoValue"} == set(EMITTERS)


def test_decompositions_apply_to_their_rows():
    for op_name, row in LEGALITY.rows.items():
        for decomposition_name in row.decompositions:
            assert (
                op_name.removeprefix("barracuda.") in DECOMPOSITIONS[decomposition_name].layer_kinds
            )


@pytest.mark.parametrize(
    ("graph_text", "expected_message"),
    [
        ("g (double[2] x) => (y) { y = Exp(x) }", "input type to be float32, not float64"),
        ("g (uint64[2] x) => (y) { y = Cast<to=1>(x) }", "cast from uint64 to float32"),
        ("g (float[5,5] x) => (y) { y = Det(x) }", "LiteRT has no operator for it"),
        (
            """g (float[1,2,4,4] x) => (y)
            { y = MaxPool<kernel_shape=[2,2], strides=[1,3000000000]>(x) }""",
            "strides=[1, 3000000000]",
        ),
        (
            """g (float[1,1,4,4] x) => (y) <float[1,1,2,2] w>
            { y = Conv<pads=[70000,70000,0,0], strides=[9000,9000]>(x, w) }""",
            "elements, and LiteRT's limit",
        ),
        (
            "g (float[n] x) => (y) <int64[2] pads = {3000000000,0}> { y = Pad(x, pads) }",
            "pads=[3000000000, 0]",
        ),
        (
            """g (int64[n] x, int64[m,1] indices, int64[m] updates) => (y)
            { y = ScatterND<reduction="mul">(x, indices, updates) }""",
            "reduction=mul on int64",
        ),
    ],
)
def test_rejection_names_parameter_and_value(tmp_path, graph_text, expected_message):
    model = opt_tool.compile(opt_tool.load(build_model(graph_text)))
    with pytest.raises(UnsupportedError, match=re.escape(expected_message)):
        opt_tool.save(model, tmp_path / "model.tflite")
