"""Import of embedded and external weights of every element type."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opt_tool
from opt_tool.dialects.core.constants.mmap import (
    get_mmap,
    iterate_chunks,
    multiply_in_chunks,
    release_pages,
    reshape_in_chunks,
)
from opt_tool.dialects.core.tensors import ELEMENT_TYPES
from opt_tool.dialects.onnx.ops import ConstantOp
from support.round_trips import export_after_round_trip, parse_model


def make_model_with_initializer(tensor):
    model = parse_model("g () => (w) {}")
    model.graph.initializer.append(tensor)
    return model


def load_single_constant(source):
    module = opt_tool.load(source, mmap=True).module
    [array] = (op.array for op in module.walk() if isinstance(op, ConstantOp))
    return array


@pytest.mark.parametrize(
    "element_type", ELEMENT_TYPES, ids=lambda element_type: element_type.onnx_name
)
@pytest.mark.parametrize("element_count", [0, 7, 20001])
def test_every_element_type_round_trips(element_type, element_count, tmp_path):
    float_values = np.arange(element_count) % 3 * 0.5 + 0.5
    is_string = element_type.onnx_name == "string"
    array = (
        float_values.astype(str).astype(object)
        if is_string
        else float_values.astype(element_type.dtype)
    )
    raw_tensor = numpy_helper.from_array(array, "w")
    for tensor in (
        raw_tensor,
        helper.make_tensor("w", element_type.onnx_code, [element_count], array),
    ):
        onnx.save(make_model_with_initializer(tensor), tmp_path / "in.onnx")
        np.testing.assert_array_equal(
            load_single_constant(tmp_path / "in.onnx"), array, strict=True
        )
        opt_tool.save(opt_tool.load(tmp_path / "in.onnx"), tmp_path / "out.onnx")
        assert list(onnx.load(tmp_path / "out.onnx").graph.initializer) == [raw_tensor]


WEIGHTS = np.arange(100_000, dtype=np.float32)


@pytest.mark.parametrize("uses_raw_data", [True, False])
@pytest.mark.parametrize("is_constant_node", [True, False])
def test_large_weights_are_memory_mapped(uses_raw_data, is_constant_node, tmp_path):
    tensor = helper.make_tensor("w", 1, WEIGHTS.shape, WEIGHTS, raw=uses_raw_data)
    model = make_model_with_initializer(tensor)
    if is_constant_node:
        del model.graph.initializer[:]
        model.graph.node.append(helper.make_node("Constant", [], ["w"], value=tensor))
    onnx.save(model, tmp_path / "m.onnx")
    array = load_single_constant(tmp_path / "m.onnx")
    assert get_mmap(array) is not None
    release_pages(array[1:])
    assert not array.flags.writeable
    assert np.array_equal(array, WEIGHTS)


@pytest.mark.parametrize("perm", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_mapped_tensor_is_processed_in_chunks(perm, tmp_path):
    expected = np.arange(2 * 1100 * 1000, dtype=np.float32).reshape(2, 1100, 1000)
    onnx.save(
        make_model_with_initializer(onnx.numpy_helper.from_array(expected, "w")),
        tmp_path / "m.onnx",
    )
    mapped_view, expected = (
        load_single_constant(tmp_path / "m.onnx").transpose(perm),
        expected.transpose(perm),
    )
    factors = np.arange(mapped_view.shape[1], dtype=np.float32).reshape(-1, 1)
    np.testing.assert_array_equal(
        multiply_in_chunks(mapped_view, factors), expected * factors, strict=True
    )
    flat_array = reshape_in_chunks(mapped_view, (mapped_view.size,))
    assert np.array_equal(flat_array, expected.ravel())
    assert (get_mmap(flat_array) is not None) == (perm == (0, 1, 2))
    chunks = list(iterate_chunks(mapped_view))
    assert len(chunks) > 1
    assert np.array_equal(np.concatenate(chunks), expected.ravel())


def write_external_data_model(directory, **external_data):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=WEIGHTS.shape, data_location="EXTERNAL")
    for key, value in external_data.items():
        tensor.external_data.add(key=key, value=str(value))
    directory.mkdir(exist_ok=True)
    (directory / "m.onnx").write_bytes(make_model_with_initializer(tensor).SerializeToString())
    return directory / "m.onnx"


def test_external_data_is_mapped_at_offset(tmp_path):
    (tmp_path / "poids é").mkdir()
    (tmp_path / "poids é" / "w.bin").write_bytes(b"abc" + WEIGHTS.tobytes() + b"rest")
    array = load_single_constant(
        write_external_data_model(tmp_path, location="poids é/w.bin", offset=3)
    )
    assert get_mmap(array) is not None
    release_pages(array[1:])
    assert np.array_equal(array, WEIGHTS)


def test_model_and_data_may_be_symlinks_into_same_directory(tmp_path):
    model_path = write_external_data_model(tmp_path / "blobs", location="w.bin")
    (tmp_path / "blobs" / "0123").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "view").mkdir()
    (tmp_path / "view" / "m.onnx").symlink_to(model_path)
    (tmp_path / "view" / "w.bin").symlink_to("../blobs/0123")
    assert np.array_equal(load_single_constant(tmp_path / "view" / "m.onnx"), WEIGHTS)


@pytest.mark.parametrize(
    ("external_data", "message"),
    [
        ({"location": "../secret.bin"}, "outside the model's directory"),
        ({"location": "link.bin"}, "outside the model's directory"),
        ({"location": "{tmp}/secret.bin"}, "outside the model's directory"),
        ({"location": "missing.bin"}, "'missing.bin' is missing"),
        ({"location": "."}, "is missing"),
        ({}, "no valid location"),
        ({"location": "w.bin", "offset": "4"}, "truncated: it has 400,000 bytes, .* 400,004"),
        ({"location": "w.bin", "offset": "-4"}, "invalid offset"),
        ({"location": "w.bin", "length": "8"}, "has 8 bytes"),
    ],
)
def test_invalid_external_data_is_rejected(external_data, message, tmp_path):
    model_directory = tmp_path / "model"
    model_path = write_external_data_model(
        model_directory, **{key: value.format(tmp=tmp_path) for key, value in external_data.items()}
    )
    for data_path in (tmp_path / "secret.bin", model_directory / "w.bin"):
        data_path.write_bytes(WEIGHTS.tobytes())
    (model_directory / "link.bin").symlink_to(tmp_path / "secret.bin")
    with pytest.raises(opt_tool.InputError, match=f"initializer 'w': .*{message}"):
        opt_tool.load(model_path)


def test_non_utf8_strings_round_trip():
    tensor = onnx.TensorProto(name="w", data_type=8, dims=[2], string_data=[b"\xff\0", b"a\0"])
    assert list(export_after_round_trip(make_model_with_initializer(tensor)).graph.initializer) == [
        tensor
    ]


def test_in_memory_model_with_external_data_is_rejected(tmp_path):
    model = onnx.load(
        write_external_data_model(tmp_path, location="w.bin"), load_external_data=False
    )
    with pytest.raises(opt_tool.InputError, match="load the model from its path"):
        opt_tool.load(model)


def test_proto_classes_match_onnx_package_without_importing_it(tmp_path):
    onnx.save(parse_model("g (float[1] x) => (float[1] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    script = """
import sys, opt_tool
model = opt_tool.to_onnx(opt_tool.load(sys.argv[1]))
assert "onnx" not in sys.modules
import onnx
assert type(model) is onnx.ModelProto
onnx.checker.check_model(model)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)
