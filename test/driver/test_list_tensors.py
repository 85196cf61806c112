"""`--list-tensors` prints the names that the surgery passes accept."""

import onnx
import pytest

from support.commands import run_command
from support.round_trips import parse_model


def list_tensors(*arguments):
    result = run_command(*arguments, "--list-tensors")
    assert result.status == 0, result.stderr
    return result.stdout.splitlines()


def test_table_has_producers_types_and_named_dimensions(conv_file):
    assert list_tensors(conv_file) == [
        "input          float32  [n,3,h,w]  image",
        "Constant       float32  [4,3,3,3]  weights",
        "Conv           float32  [n,4,h,w]  convolved",
        "Relu (output)  float32  [n,4,h,w]  features",
    ]


def test_table_reflects_input_shapes_and_passes(conv_file):
    lines = list_tensors(conv_file, "--input-shape", "image=1x3x8x9", "-p", "cut{inputs=convolved}")
    assert [line.split()[-2:] for line in lines] == [
        ["[1,4,8,9]", "convolved"],
        ["[1,4,8,9]", "features"],
    ]


def test_cut_accepts_every_listed_name(tmp_path):
    model = parse_model("""
        net (float[4] x) => (int64[1, ?] y) {
            "a, {b}" = Relu(x)
            sequence = SequenceConstruct("a, {b}")
            "007" = ConcatFromSequence <axis = 0> (sequence)
            y = NonZero("007")
        }""")
    onnx.save(model, model_path := tmp_path / "model.onnx")
    tensor_names = [line.rpartition("  ")[2] for line in list_tensors(model_path)]
    assert tensor_names == ["x", '"a, {b}"', "sequence", "007", "y"]
    for name in tensor_names:
        last_line = list_tensors(model_path, "-p", f"cut{{outputs={name}}}")[-1]
        assert "(output)" in last_line and last_line.endswith(name)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [(["-t", "onnx"], 2, "cannot be combined"), (["-p", "layout-nhwc"], 1, "already lowered")],
)
def test_output_options_and_lowered_models_are_rejected(
    conv_file, arguments, expected_status, message
):
    result = run_command(conv_file, "--list-tensors", *arguments)
    assert (result.status, result.stdout) == (expected_status, "") and message in result.stderr
