"""A run never modifies its input files, and a loaded model is independent of its files."""

import numpy as np
import onnx
import pytest

import opt_tool
from opt_tool.targets.onnx import model as onnx_writer
from support.commands import run_command
from support.directories import read_directory

WEIGHTS = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)
INPUTS = {"x": np.ones((1, 300), np.float32), "b": np.ones((1, 300), np.float32)}


def save_model(path, weights=WEIGHTS, **save_options):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[1, 300] x, float[1, 300] b) => (float[1, 300] y) { y = Gemm(x, w, b) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path, **save_options)


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("m.onnx", save_as_external_data=True, location="out.onnx.data")
    assert run_command("m.onnx", "-o", "m.mlir").status == 0
    (tmp_path / "weights-link.json").symlink_to(next(tmp_path.glob("*.weights")))
    np.savez("inputs.npz", **INPUTS)
    np.save("b.npy", INPUTS["b"])
    return tmp_path


@pytest.mark.parametrize("format", ["mlir", "onnx", "tflite", "nn"])
@pytest.mark.parametrize(
    "arguments",
    [
        "m.onnx -o out.onnx.data",
        "m.mlir -o weights-link.json",
        "m.mlir -o out --report weights-link.json",
        "m.onnx --check-inputs inputs.npz -o inputs.npz",
        "m.onnx -p bind{inputs=b=b.npy} -o b.npy",
    ],
)
def test_output_cannot_overwrite_input_file(model_directory, arguments, format):
    original_files = read_directory(model_directory)
    status, _, stderr = run_command(*arguments.split(), "-p", "layout-nhwc", "-t", format)
    assert status == 2
    assert "would overwrite an input file" in stderr
    assert read_directory(model_directory) == original_files


def test_external_data_of_output_cannot_overwrite_input_file(model_directory, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_EMBEDDED_BYTES", 0)
    original_files = read_directory(model_directory)
    assert run_command("m.onnx", "-o", "out.onnx").status == 2
    assert read_directory(model_directory) == original_files


def test_recompilation_keeps_weights_of_renamed_mlir(model_directory):
    (model_directory / "m.mlir").rename("m.mlir.orig")
    assert run_command("m.mlir.orig", "-p", "layout-nhwc", "-o", "m.mlir").status == 0
    assert run_command("m.mlir.orig", "--elide-weights").status == 0


def test_save_replaces_source_but_not_its_external_data(model_directory):
    model = opt_tool.load("m.onnx")
    with pytest.raises(opt_tool.UsageError, match="would overwrite an input file"):
        opt_tool.save(model, "out.onnx.data")
    opt_tool.save(model, "m.onnx")
    assert (model_directory / "m.onnx").stat().st_size > WEIGHTS.nbytes


@pytest.mark.parametrize("model_path", ["embedded.onnx", "m.onnx", "m.mlir"])
def test_loaded_model_is_independent_of_its_files(model_directory, model_path):
    save_model("embedded.onnx")
    model = opt_tool.load(model_path)
    expected_output = opt_tool.run(model, INPUTS)["y"]
    for file_path in model_directory.iterdir():
        file_path.write_bytes(bytes(file_path.stat().st_size))
    np.testing.assert_array_equal(opt_tool.run(model, INPUTS)["y"], expected_output)


def test_check_does_not_use_modified_source_as_reference(model_directory):
    save_model("embedded.onnx")
    model = opt_tool.compile(opt_tool.load("embedded.onnx"))
    save_model("embedded.onnx", WEIGHTS.astype(np.float16))
    assert "was modified" in opt_tool.check(model)[0]
