"""Helpers that run passes on small ONNX models, with ONNX Runtime as the numeric reference."""

import re

import numpy as np
from onnx import helper

import opt_tool
from support.round_trips import get_op_types, run_model


def make_signed_inputs(model):
    """Return seeded inputs with both signs. Each symbolic dimension has a distinct size."""
    rng, size_by_symbol, feeds = np.random.default_rng(2), {}, {}
    for graph_input in model.graph.input:
        tensor_type = graph_input.type.tensor_type
        shape = [
            dim.dim_value or size_by_symbol.setdefault(dim.dim_param, 2 * len(size_by_symbol) + 4)
            for dim in tensor_type.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        elements = rng.normal(0, 2, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[graph_input.name] = np.asarray(elements, dtype)
    return feeds


def compile_to_onnx(model, passes):
    return opt_tool.to_onnx(opt_tool.compile(opt_tool.load(model), passes))


def assert_equivalent_after_passes(passes, model, tolerance=2e-5, **feed_overrides):
    """Assert that `passes` preserve the outputs of `model`, and return the remaining op types."""
    exported_model = compile_to_onnx(model, passes)
    feeds = make_signed_inputs(model) | feed_overrides
    for actual_array, expected_array in zip(
        run_model(exported_model, feeds), run_model(model, feeds), strict=True
    ):
        max_magnitude = float(np.abs(expected_array[np.isfinite(expected_array)]).max(initial=1))
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=0, atol=tolerance * max_magnitude, strict=True
        )
    return " ".join(op_type for op_type in get_op_types(exported_model) if op_type != "Constant")


def get_ir_op_types(passes, model):
    """Return the op types in the IR after `passes`, before export decomposes any op."""
    ir_text = opt_tool.to_text(opt_tool.compile(opt_tool.load(model), passes))
    return " ".join(re.findall(r'= "onnx\.(?!NoValue)(\w+)', ir_text))


def format_op_types(model):
    return " ".join(get_op_types(model))
