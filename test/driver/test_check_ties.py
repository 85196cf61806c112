"""In a quantized model, the check accepts rounding ties and still rejects small errors."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import numpy_helper
from xdsl.passes import ModulePass

import opt_tool
from opt_tool import formats
from opt_tool.checking.checker import check_model
from opt_tool.dialects.core.constants.attribute import make_weights_attr
from opt_tool.frontends import onnx as onnx_frontend
from support.round_trips import parse_model

LAYER_COUNT, CHANNEL_COUNT = 10, 16


def build_deep_qdq_model():
    """Build convolutions and pools between QDQ pairs. A quarter of the pool outputs are ties."""
    rng = np.random.default_rng(0)
    initializers_by_name = {"s": np.float32(0.03), "zero": np.int8(0)}
    nodes_text = "q0 = QuantizeLinear(x, s, zero) x0 = DequantizeLinear(q0, s, zero)"
    for index in range(LAYER_COUNT):
        initializers_by_name[f"w{index}"] = rng.integers(
            -127, 128, (CHANNEL_COUNT, CHANNEL_COUNT, 3, 3), np.int8
        )
        initializers_by_name[f"s{index}"] = np.float32(0.0012 if index % 5 else 0.002)
        nodes_text += f"""
            d{index} = DequantizeLinear(w{index}, s{index}, zero)
            c{index} = Conv <pads = [1, 1, 1, 1]> (x{index}, d{index})
            q{index + 1} = QuantizeLinear(c{index}, s, zero)
            {"x" if index % 5 else "t"}{index + 1} = DequantizeLinear(q{index + 1}, s, zero)"""
        if index % 5 == 0:
            nodes_text += f"""
                p{index} = AveragePool <kernel_shape = [2, 2]> (t{index + 1})
                r{index} = QuantizeLinear(p{index}, s, zero)
                x{index + 1} = DequantizeLinear(r{index}, s, zero)"""
    nodes_text += f" y = Identity(x{LAYER_COUNT})"
    model = parse_model(f"graph (float[1, {CHANNEL_COUNT}, 18, 18] x) => (y) {{ {nodes_text} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name)
        for name, array in initializers_by_name.items()
    )
    return model


@dataclass(frozen=True)
class ScaleWeights(ModulePass):
    name = "scale-weights"

    gain: float

    def apply(self, ctx, op):
        convolutions = [nested_op for nested_op in op.walk() if nested_op.name == "onnx.Conv"]
        scale_op = convolutions[3].weights.op.get_operand("x_scale").op
        scale_op.properties["value"] = make_weights_attr(
            np.asarray(scale_op.array * np.float32(self.gain))
        )


@pytest.mark.parametrize(
    ("format", "passes"),
    [("tflite", "layout-nhwc"), ("onnx", [ScaleWeights(1.0001), "layout-nhwc"])],
)
def test_rounding_ties_pass_with_note(format, passes):
    model = opt_tool.compile(opt_tool.load(build_deep_qdq_model()), passes)
    (note,) = opt_tool.check(model, format=format)
    assert "the difference in 'y' is within the error caused by rounding ties" in note
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        check_model(model, None, format, tolerance=0.005)


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_error_smaller_than_rounding_tie_error_is_detected(format):
    model = opt_tool.compile(
        opt_tool.load(build_deep_qdq_model()), [ScaleWeights(1.003), "layout-nhwc"]
    )
    with pytest.raises(opt_tool.CheckError, match=r"without rounding it .* is 'scale-weights'"):
        opt_tool.check(model, format=format)


def test_small_error_in_written_file_is_detected(monkeypatch):
    proto = build_deep_qdq_model()
    faulty_model = opt_tool.compile(opt_tool.load(proto), [ScaleWeights(1.02), "layout-nhwc"])

    target = formats.get_target("tflite")

    def write_faulty_model(module, path, options, write_model=target.write_module):
        write_model(faulty_model.module, path, options)

    monkeypatch.setattr(target, "write_module", write_faulty_model)
    with pytest.raises(opt_tool.CheckError, match=r"rounding ties explain .* the \.tflite file"):
        opt_tool.check(opt_tool.compile(opt_tool.load(proto)), format="tflite")


def test_importer_error_is_not_attributed_to_rounding_ties(monkeypatch):
    def import_with_error(model, import_model=onnx_frontend.import_model):
        module = import_model(model)
        ScaleWeights(1.04).apply(None, module)
        return module

    monkeypatch.setattr(onnx_frontend, "import_model", import_with_error)
    with pytest.raises(opt_tool.CheckError, match="on import and export alone"):
        opt_tool.check(opt_tool.load(build_deep_qdq_model()))
