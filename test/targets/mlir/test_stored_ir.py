"""Tensors round-trip bit-exactly through stored IR, and corrupt files are rejected."""

import errno
import mmap
import shutil
from pathlib import Path

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

import opt_tool
from opt_tool.dialects.core.constants.weights_file import WeightsWriter
from opt_tool.dialects.core.tensors import ELEMENT_TYPES
from opt_tool.dialects.onnx.ops import ConstantOp
from support.directories import read_directory

WEIGHTS = np.arange(600, dtype=np.float32).reshape(20, 30)


def make_constant_model(*arrays):
    return opt_tool.Model(ModuleOp([ConstantOp.create_from_array(array) for array in arrays]))


def get_constant_arrays(model):
    return [op.array for op in model.module.ops]


def get_bit_patterns(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


@pytest.fixture
def mlir_path(tmp_path):
    opt_tool.save(make_constant_model(WEIGHTS), tmp_path / "modèle 1.mlir")
    return tmp_path / "modèle 1.mlir"


@pytest.fixture
def weights_path(mlir_path):
    (path,) = mlir_path.parent.glob("*.weights")
    return path


@pytest.mark.parametrize(
    "element_type",
    [candidate for candidate in ELEMENT_TYPES if candidate.onnx_name != "string"],
    ids=lambda element_type: element_type.onnx_name,
)
def test_random_bits_round_trip(element_type, tmp_path):
    byte_value_count = (
        2 if element_type.onnx_name == "bool" else 1 << min(element_type.bit_width, 8)
    )
    random_bytes = np.random.default_rng(0).integers(
        0, byte_value_count, 2048 * element_type.dtype.itemsize, np.uint8
    )
    flat_array = random_bytes.view(element_type.dtype)
    arrays = [
        *flat_array.reshape(-1, 8, 8),
        flat_array.reshape(32, 64).T,
        flat_array[0, ...],
        flat_array[:0],
    ]
    arrays += [np.broadcast_to(flat_array[1], (9, 9)), np.broadcast_to(flat_array[:9], (9, 9))]
    model = make_constant_model(*arrays)
    opt_tool.save(model, tmp_path / "m.mlir")
    assert get_bit_patterns(
        get_constant_arrays(opt_tool.load(tmp_path / "m.mlir"))
    ) == get_bit_patterns(arrays)
    for is_generic in (False, True):
        ir_text = opt_tool.to_text(model, generic=is_generic)
        assert get_bit_patterns(get_constant_arrays(opt_tool.parse(ir_text))) == get_bit_patterns(
            arrays
        )


def test_large_transposed_view_round_trips(tmp_path):
    view = np.arange(300 * 301, dtype=np.int32).reshape(300, 301).T
    opt_tool.save(make_constant_model(view), tmp_path / "m.mlir")
    assert get_bit_patterns(
        get_constant_arrays(opt_tool.load(tmp_path / "m.mlir"))
    ) == get_bit_patterns([view])


def test_splat_is_not_expanded():
    (array,) = get_constant_arrays(
        opt_tool.parse("%0 = onnx.Constant dense<2.0> : tensor<9999x9999xf32>")
    )
    assert array.strides == (0, 0)


def test_weights_are_memory_mapped_with_mmap_option(mlir_path):
    opt_tool.save(make_constant_model(np.tile(WEIGHTS, (200, 1))), mlir_path)
    (array,) = get_constant_arrays(opt_tool.load(mlir_path, mmap=True))
    while isinstance(array, np.ndarray):
        array = array.base
    assert isinstance(array.obj, mmap.mmap)


def test_model_without_large_tensors_has_no_weights_file(tmp_path):
    opt_tool.save(make_constant_model(WEIGHTS[0], np.zeros(1000)), tmp_path / "m.mlir")
    assert list(read_directory(tmp_path)) == ["m.mlir"]


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:-1] + b"\1", "does not match this IR"),
        (lambda data: b"x" + data[1:], "was not written by opt-tool"),
        (lambda data: data[:16] + b"\2" + data[17:], "has format 2"),
    ],
)
def test_corrupt_weights_file_is_rejected(mlir_path, weights_path, corrupt_bytes, message):
    weights_path.write_bytes(corrupt_bytes(weights_path.read_bytes()))
    with pytest.raises(opt_tool.InputError, match=rf"1\.mlir:3:\d+: weights file .* {message}"):
        opt_tool.load(mlir_path)


def test_missing_weights_file_is_rejected(mlir_path, weights_path):
    weights_path.unlink()
    with pytest.raises(opt_tool.InputError, match="is missing"):
        opt_tool.load(mlir_path)


def test_newer_format_is_rejected(mlir_path):
    mlir_path.write_bytes(mlir_path.read_bytes().replace(b"format 1", b"format 2"))
    with pytest.raises(opt_tool.InputError, match="the IR has format 2"):
        opt_tool.load(mlir_path)


@pytest.mark.parametrize("path_kind", ["parent", "absolute", "link"])
def test_weights_path_outside_directory_is_rejected(mlir_path, weights_path, path_kind):
    subdirectory = mlir_path.parent / "subdirectory"
    subdirectory.mkdir()
    (subdirectory / "link").symlink_to(weights_path)
    reference_path = {
        "parent": f"../{weights_path.name}",
        "absolute": str(weights_path),
        "link": "link",
    }[path_kind]
    (subdirectory / "m.mlir").write_bytes(
        mlir_path.read_bytes().replace(weights_path.name.encode(), reference_path.encode())
    )
    with pytest.raises(opt_tool.InputError, match="outside the directory"):
        opt_tool.load(subdirectory / "m.mlir")


def test_rewriting_in_place_reports_superseded_weights(mlir_path, weights_path):
    loaded_model = opt_tool.load(mlir_path)
    assert opt_tool.save(loaded_model, mlir_path) == []
    assert len(read_directory(mlir_path.parent)) == 2
    [note] = opt_tool.save(make_constant_model(get_constant_arrays(loaded_model)[0].T), mlir_path)
    assert f"no longer uses '{weights_path.name}'" in note.message
    assert get_bit_patterns(get_constant_arrays(opt_tool.load(mlir_path))) == get_bit_patterns(
        [WEIGHTS.T]
    )
    assert get_bit_patterns(get_constant_arrays(loaded_model)) == get_bit_patterns([WEIGHTS])


@pytest.mark.parametrize("backup_name", ["copy.mlir", "m.mlir.orig", "backup/m.mlir"])
def test_weights_of_copied_mlir_file_are_preserved(mlir_path, backup_name):
    (mlir_path.parent / "backup").mkdir()
    moved_path = shutil.move(mlir_path, mlir_path.parent / backup_name)
    opt_tool.save(make_constant_model(WEIGHTS + 1), mlir_path)
    shutil.move(moved_path, mlir_path)
    assert get_bit_patterns(get_constant_arrays(opt_tool.load(mlir_path))) == get_bit_patterns(
        [WEIGHTS]
    )


def test_name_collision_does_not_overwrite_weights(mlir_path, weights_path):
    weights_path.write_bytes(b"other weights with the same fingerprint")
    opt_tool.save(make_constant_model(WEIGHTS), mlir_path)
    assert weights_path.read_bytes() == b"other weights with the same fingerprint"
    assert get_bit_patterns(get_constant_arrays(opt_tool.load(mlir_path))) == get_bit_patterns(
        [WEIGHTS]
    )


def test_full_disk_preserves_previous_files(mlir_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_files = read_directory(mlir_path.parent)
    monkeypatch.setattr(WeightsWriter, "add_tensor", raise_disk_full)
    with pytest.raises(opt_tool.OptToolError, match=r"cannot write .*No space left"):
        opt_tool.save(make_constant_model(WEIGHTS + 1), mlir_path)
    assert read_directory(mlir_path.parent) == original_files


def test_interrupt_between_renames_preserves_previous_files(mlir_path, monkeypatch):
    def replace_only_weights(source_path, target_path):
        if target_path.suffix == ".mlir":
            raise KeyboardInterrupt
        return source_path.rename(target_path)

    original_files = read_directory(mlir_path.parent)
    monkeypatch.setattr(Path, "replace", replace_only_weights)
    with pytest.raises(KeyboardInterrupt):
        opt_tool.save(make_constant_model(WEIGHTS + 1), mlir_path)
    assert read_directory(mlir_path.parent) == original_files


def test_elided_weights_are_rejected():
    ir_text = opt_tool.to_text(make_constant_model(WEIGHTS[0, :2], WEIGHTS), elide_weights=True)
    assert "dense<[0.0, 1.0]>" in ir_text
    with pytest.raises(opt_tool.InputError, match="elided"):
        opt_tool.parse(ir_text)
