"""The Python API prints nothing, has no side effects, and can be called repeatedly."""

import gc
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opt_tool


def test_api_round_trip_has_no_side_effects(conv_file, tmp_path, capfd):
    proto = onnx.load(conv_file)
    process_state = (proto.SerializeToString(), dict(os.environ), gc.isenabled())
    model = opt_tool.load(proto)
    original_text = opt_tool.to_text(model)

    compiled_model = opt_tool.compile(model, input_shapes={"image": [1, 3, None, 6]})
    image = np.random.default_rng(0).normal(size=(1, 3, 8, 6)).astype(np.float32)
    (expected_output,) = opt_tool.run(model, {"image": image}).values()
    actual_output = opt_tool.run(compiled_model, {"image": image.transpose(0, 2, 3, 1)})["features"]
    np.testing.assert_allclose(actual_output, expected_output.transpose(0, 2, 3, 1), atol=1e-5)
    assert opt_tool.check(compiled_model) == []
    opt_tool.save(compiled_model, str(tmp_path / "out.onnx"))
    assert onnx.load(tmp_path / "out.onnx") == opt_tool.to_onnx(compiled_model)

    recompiled_model = opt_tool.compile(model, input_shapes={"image": [1, 3, None, 6]})
    assert opt_tool.to_text(recompiled_model) == opt_tool.to_text(compiled_model) != original_text
    assert opt_tool.to_text(model) == original_text
    assert (proto.SerializeToString(), dict(os.environ), gc.isenabled()) == process_state
    assert capfd.readouterr() == ("", "")


def test_api_raises_opt_tool_errors(conv_file):
    model = opt_tool.load(conv_file)
    with pytest.raises(opt_tool.UsageError, match="source must be a path"):
        opt_tool.load(b"bytes")
    with pytest.raises(opt_tool.UsageError, match="model must be a Model from load"):
        opt_tool.compile(conv_file)
    with pytest.raises(opt_tool.UsageError, match="inputs must be a dict"):
        opt_tool.run(model, np.zeros((1, 3, 2, 2)))
    with pytest.raises(opt_tool.UsageError, match="unknown pass"):
        opt_tool.compile(model, "layout")
    with pytest.raises(opt_tool.UsageError, match="non-negative integers"):
        opt_tool.compile(model, input_shapes={"image": (1, 3, -5, 2.5)})
    with pytest.raises(opt_tool.InputError, match="<text>:1:1: "):
        opt_tool.parse("?")
    with pytest.raises(opt_tool.InputError, match="no value is given for the input 'image'"):
        opt_tool.run(model, {})
    with pytest.raises(opt_tool.UsageError, match="in_place=True"):
        opt_tool.check(opt_tool.compile(model, in_place=True))


def test_api_preserves_process_state(conv_file, tmp_path):
    """Run in a new process, because the first import of a runtime could change process state."""
    script = f"""
import gc, logging, os, random, signal, sys, threading, warnings
import numpy as np

def get_process_state():
    return (
        gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getrecursionlimit(),
        dict(os.environ), os.getcwd(), list(warnings.filters), list(sys.path), sys.excepthook,
        np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist(), random.getstate(),
        signal.getsignal(signal.SIGINT), threading.active_count(), list(logging.root.handlers),
    )

initial_state = get_process_state()
import opt_tool
model = opt_tool.load({str(conv_file)!r})
for passes in ("layout-nhwc", "layout-nhwc{{io=keep}}", "optimize-onnx"):
    compiled_model = opt_tool.compile(model, passes, input_shapes={{"image": (1, 3, 5, 6)}})
    compiled_text = opt_tool.to_text(compiled_model)
    for format in ("mlir", "onnx", "tflite", "nn")[: 4 if "layout" in passes else 2]:
        opt_tool.check(compiled_model, format=format)
        opt_tool.save(compiled_model, {str(tmp_path / "out")!r}, format=format)
    for describe_model in (opt_tool.report, opt_tool.remarks, opt_tool.report_html):
        describe_model(compiled_model)
    assert opt_tool.to_text(compiled_model) == compiled_text
changed_items = [pair for pair in zip(initial_state, get_process_state()) if pair[0] != pair[1]]
assert not changed_items, changed_items
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
