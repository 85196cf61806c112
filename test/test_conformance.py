"""Runs ONNX's node test cases through import, printing, parsing, `layout-nhwc` and export.

Every case must compile to a valid model whose types match the expected outputs. If ONNX Runtime
computes those outputs from the original model, it must also compute them from the compiled model.
Each case also runs with all inputs but the first as constants, and with symbolic dimensions. Run
with `-s` to print the case counts.
"""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper

import opt_tool
from opt_tool.dialects import signature
from opt_tool.dialects.core.tensors import are_shapes_compatible
from support import round_trips
from support.node_cases import bind_constant_inputs, convert_to_array, load_node_cases

SHARD_COUNT = 8


def has_extension_dtype(value):
    """Return whether `value` has an ml_dtypes type, which ONNX Runtime's Python API rejects."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def add_float_casts(model, feeds, expected_outputs):
    """Return a copy of `model` whose inputs and outputs of extension dtypes are float32."""
    wrapped_model = onnx.ModelProto()
    wrapped_model.CopyFrom(model)
    for port in wrapped_model.graph.input:
        if has_extension_dtype(feeds[port.name]):
            tensor_type = port.type.tensor_type
            cast_node = helper.make_node(
                "Cast", [f"float {port.name}"], [port.name], to=tensor_type.elem_type
            )
            if "float8" in feeds[port.name].dtype.name:
                cast_node.attribute.append(helper.make_attribute("saturate", 0))
            wrapped_model.graph.node.insert(0, cast_node)
            port.name, tensor_type.elem_type = cast_node.input[0], onnx.TensorProto.FLOAT
    for port, value in zip(wrapped_model.graph.output, expected_outputs):
        if has_extension_dtype(value):
            cast_node = helper.make_node("Cast", [port.name], [f"float {port.name}"], to=1)
            wrapped_model.graph.node.append(cast_node)
            port.name, port.type.tensor_type.elem_type = cast_node.output[0], onnx.TensorProto.FLOAT
    return wrapped_model


def run_with_float_casts(model, feeds, expected_outputs):
    float_feeds = {
        f"float {name}": value.astype(np.float32)
        for name, value in feeds.items()
        if has_extension_dtype(value)
    }
    builtin_feeds = {name: value for name, value in feeds.items() if not has_extension_dtype(value)}
    return round_trips.run_model(
        add_float_casts(model, feeds, expected_outputs), builtin_feeds | float_feeds
    )


def assert_values_match(actual_value, expected_value, case):
    if isinstance(expected_value, list):
        assert len(actual_value) == len(expected_value)
        for actual_element, expected_element in zip(actual_value, expected_value):
            assert_values_match(actual_element, convert_to_array(expected_element), case)
    elif expected_value is None:
        assert actual_value is None
    elif has_extension_dtype(expected_value):
        assert_values_match(actual_value, expected_value.astype(np.float32), case)
    elif expected_value.dtype.kind in "fc":
        np.testing.assert_allclose(actual_value, expected_value, case.rtol, case.atol, strict=True)
    else:
        np.testing.assert_array_equal(
            actual_value, expected_value, strict=expected_value.dtype.kind not in "OUS"
        )


def make_dims_symbolic(model):
    """Return a copy of `model` with symbolic input and output dimensions, and no `value_info`."""
    symbolic_model = onnx.ModelProto()
    symbolic_model.CopyFrom(model)
    del symbolic_model.graph.value_info[:]
    for port in (*symbolic_model.graph.input, *symbolic_model.graph.output):
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            dim.dim_param = f"{port.name}_{axis}"
    return symbolic_model


def transpose_to_port_layout(value, port):
    return value if port.slots is None else np.transpose(value, port.perm).copy()


def assert_case_compiles_correctly(model, feeds, expected_outputs, case, is_runnable):
    compiled_model = opt_tool.parse(opt_tool.to_text(opt_tool.load(model)))
    compiled_model = opt_tool.parse(
        opt_tool.to_text(opt_tool.compile(compiled_model, "layout-nhwc", in_place=True))
    )
    exported_model = opt_tool.to_onnx(compiled_model)
    onnx.checker.check_model(exported_model)
    function = signature.get_main_function(compiled_model.module)
    for port, value in zip(signature.get_outputs(function), expected_outputs, strict=True):
        if isinstance(value, np.ndarray):
            assert are_shapes_compatible(port.shape, value.shape), (
                f"output '{port.name}' has shape {port.shape}, expected {value.shape}"
            )
    if is_runnable:
        feeds = {
            port.name: transpose_to_port_layout(feeds[port.name], port)
            for port in signature.get_inputs(function)
        }
        expected_outputs = list(
            map(transpose_to_port_layout, expected_outputs, signature.get_outputs(function))
        )
        assert_values_match(
            run_with_float_casts(exported_model, feeds, expected_outputs), expected_outputs, case
        )


def is_case_correct_on_runtime(model, feeds, expected_outputs, case):
    try:
        assert_values_match(
            run_with_float_casts(model, feeds, expected_outputs), expected_outputs, case
        )
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


@pytest.mark.parametrize("shard_index", range(SHARD_COUNT))
def test_node_cases_match_expected_outputs(shard_index):
    case_counts, failures = Counter(), []
    for case in load_node_cases()[shard_index::SHARD_COUNT]:
        inputs, expected_outputs = (
            list(map(convert_to_array, values)) for values in case.data_sets[0]
        )
        feeds = {port.name: value for port, value in zip(case.model.graph.input, inputs)}
        model_and_feeds_by_variant = {
            "original": (case.model, feeds),
            "bound": bind_constant_inputs(case.model, feeds),
        }
        if len(model_and_feeds_by_variant["bound"][1]) == len(feeds):
            del model_and_feeds_by_variant["bound"]
        if len(case.model.graph.node) == 1:
            model_and_feeds_by_variant["symbolic"] = (make_dims_symbolic(case.model), feeds)
        for variant, (model, variant_feeds) in model_and_feeds_by_variant.items():
            # The "bound" variant reuses `is_runnable` of "original". The "symbolic" variant
            # recomputes it, because ONNX Runtime runs some operators only with static shapes.
            if variant != "bound":
                is_runnable = is_case_correct_on_runtime(model, feeds, expected_outputs, case)
            case_counts[variant, "run" if is_runnable else "compiled only"] += 1
            try:
                assert_case_compiles_correctly(
                    model, variant_feeds, expected_outputs, case, is_runnable
                )
            except Exception as error:
                failures.append(f"{case.name}, {variant}: {type(error).__name__}: {error}"[:400])
    print(dict(case_counts))
    assert not failures, "\n".join(failures)
    compared_count, compiled_only_count = (
        case_counts["original", "run"],
        case_counts["original", "compiled only"],
    )
    assert compared_count > 0.7 * (compared_count + compiled_only_count), (
        f"ONNX Runtime ran {compared_count} cases, and failed on {compiled_only_count}"
    )
