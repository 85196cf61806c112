"""The check accepts a correct model, and reports the output, error and pass of a mismatch."""

from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import opt_tool
from opt_tool.checking.comparison import find_differences
from opt_tool.checking.tolerances import Tolerance
from opt_tool.dialects.core.constants.attribute import make_weights_attr
from opt_tool.dialects.onnx.ops import OPS, ConstantOp
from opt_tool.frontends import onnx as onnx_frontend
from opt_tool.transforms.input_shapes import refine_input_shapes
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from support.round_trips import parse_model

FLOAT32_TOLERANCES = {"y": Tolerance(1e-3)}
SCALE_GRAPH = "(float[n, 3] x) => (float[n, 3] y) <float k = {2}> { y = Mul(x, k) }"


def load_graph(graph_text):
    return opt_tool.load(parse_model(f"graph {graph_text}"))


@dataclass(frozen=True)
class IncrementConstants(ModulePass):
    name = "increment"

    def apply(self, ctx, op):
        for constant in op.walk():
            if isinstance(constant, ConstantOp):
                constant.properties["value"] = make_weights_attr(
                    self.transform_array(constant.array)
                )

    def transform_array(self, array):
        return array + 1


@dataclass(frozen=True)
class NegateConstants(IncrementConstants):
    name = "negate"

    def transform_array(self, array):
        return np.asarray(-array)


@dataclass(frozen=True)
class ChangeModel(IncrementConstants):
    name = "change"
    changes_model = True


@dataclass(frozen=True)
class DeclareModelChange(ChangeModel):
    def apply(self, ctx, op):
        pass


@dataclass(frozen=True)
class IncrementPipeline(ModulePass):
    name = "pipeline"

    def get_passes(self, module):
        yield IncrementConstants()

    def apply(self, ctx, op):
        raise AssertionError("the pass manager expands pipelines")


@dataclass(frozen=True)
class ReplaceExpWithAbs(ModulePass):
    name = "exp-to-abs"

    def apply(self, ctx, op):
        for exp_op in [nested_op for nested_op in op.walk() if nested_op.name == "onnx.Exp"]:
            abs_op = OPS["Abs"].create(operands=exp_op.operands, result_types=exp_op.result_types)
            Rewriter.replace_op(exp_op, abs_op)


def compile_and_check(graph_text, *passes):
    return opt_tool.check(opt_tool.compile(load_graph(graph_text), passes))


def test_mismatch_reports_output_error_and_stage():
    with pytest.raises(opt_tool.CheckError) as error:
        compile_and_check(SCALE_GRAPH, "infer-shapes", IncrementPipeline(), "infer-shapes")
    assert str(error.value) == (
        "check failed: output 'y' differs by up to 0.967 in 6 of 6 values (0.00193 is allowed)"
        " with x=2x3; the first pass that changes the result is 'increment'"
    )


def test_check_detects_importer_error(monkeypatch):
    def import_with_error(model, import_model=onnx_frontend.import_model):
        module = import_model(model)
        IncrementConstants().apply(None, module)
        return module

    monkeypatch.setattr(onnx_frontend, "import_model", import_with_error)
    with pytest.raises(opt_tool.CheckError, match="on import and export alone"):
        compile_and_check(SCALE_GRAPH, "infer-shapes")


def test_check_uses_second_input_shape():
    graph_text = "(float[n] x) => (int64 y) <int64 k = {1}> { n = Size(x) y = Max(n, k) }"
    with pytest.raises(opt_tool.CheckError, match=r"up to 1 in 1 of 1 values with x=1;"):
        compile_and_check(graph_text, IncrementConstants())


def test_check_rejects_narrowed_input_shape():
    class NarrowInputShape(IncrementConstants):
        def apply(self, ctx, op):
            refine_input_shapes(op, {"x": (2, 3)})

    with pytest.raises(opt_tool.CheckError, match=r"fails to run .* with x=1x3; .* is 'increment'"):
        compile_and_check(SCALE_GRAPH, NarrowInputShape())
    assert (
        opt_tool.check(opt_tool.compile(load_graph(SCALE_GRAPH), [], input_shapes={"x": (2, 3)}))
        == []
    )


def test_model_change_replaces_reference():
    (note,) = compile_and_check(SCALE_GRAPH, ChangeModel(), "infer-shapes")
    assert "'change' changes the model, so 'y' can no longer be compared" in note
    assert compile_and_check(SCALE_GRAPH, DeclareModelChange()) == []


@pytest.mark.parametrize(
    "passes",
    [
        (IncrementConstants(), ChangeModel()),
        (ChangeModel(), IncrementConstants()),
        (ChangeModel(), IncrementConstants(), ChangeModel()),
    ],
)
def test_model_change_does_not_mask_errors(passes):
    with pytest.raises(opt_tool.CheckError, match="changes the result is 'increment'"):
        compile_and_check(SCALE_GRAPH, *passes)


@pytest.mark.parametrize(
    "graph_text",
    [
        "(int64[n] i) => (float[n] y) <float[2] table = {1, 2}> { y = Gather(table, i) }",
        "(float[4] x) => (float[4] y) <float k = {2}> { r = Log(x) y = Mul(r, k) }",
        """(float[a, 2] x, float[b, 2] z) => (float[a, 2] y) <float k = {2}> {
            s = Concat <axis = 1> (x, z) m = ReduceMax(s) t = Mul(m, k) y = Add(x, t) }""",
        """(float[1, 1, h, w] x) => (float[1, c, u, v] y) <float k = {2}> {
            s = SpaceToDepth <blocksize = 64> (x) y = Mul(s, k) }""",
        """(bool c, uint8[3] x) => (uint8[3] y) <uint8 k = {2}> { y = Where(c, x, k) }""",
        "(bool c, uint8[3] x) => (uint8[3] y) <uint8 k = {2}> { y = Where(c, k, x) }",
        """(seq(float[2]) s) => (float[2] y) <int64 i = {0}> { y = SequenceAt(s, i) }""",
    ],
)
def test_seeded_data_is_valid_and_detects_errors(graph_text):
    assert compile_and_check(graph_text, "infer-shapes") == []
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        compile_and_check(graph_text, IncrementConstants())


def test_check_covers_branch_selected_by_integer():
    graph_text = """(float[2] x, int64 rate) => (float[2] y) <int64 sample_rate = {16000}> {
        c = Equal(rate, sample_rate)
        y = If <then_branch = a () => (float[2] t) { t = Exp(x) },
                else_branch = b () => (float[2] e) { e = Neg(x) }> (c) }"""
    assert compile_and_check(graph_text, "layout-nhwc") == []
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        compile_and_check(graph_text, ReplaceExpWithAbs())


@pytest.mark.parametrize(
    "graph_text",
    [
        "(float[64] x) => (float[64] y) <float k = {5}> { e = Exp(x) s = Sub(e, k) y = Relu(s) }",
        """(float[8] x, float[8] mask) => (float[8] y) <float one = {1}, float penalty = {1e8}> {
            e = Exp(x) m = Sub(mask, one) b = Mul(m, penalty) s = Add(e, b) y = Softmax(s) }""",
    ],
)
def test_check_adds_samples_for_insensitive_output(graph_text):
    assert compile_and_check(graph_text, "layout-nhwc") == []
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        compile_and_check(graph_text, ReplaceExpWithAbs())


def test_check_reports_insensitive_output():
    graph_text = """(float[8] x) => (float[8] y, int64[1] z) <float k = {1e6}> {
        s = Sub(x, k) y = Relu(s) z = Shape(x) }"""
    (note,) = compile_and_check(graph_text, "layout-nhwc")
    assert note.startswith("'y' is insensitive to seeded data")


def test_check_uses_per_channel_tolerance():
    expected_output = np.random.default_rng(0).uniform(size=(100, 2)) * [640, 1]
    assert not find_differences(
        {"y": expected_output}, {"y": expected_output + np.array([0.2, 0])}, FLOAT32_TOLERANCES
    )
    assert find_differences(
        {"y": expected_output}, {"y": expected_output + np.array([0, 0.2])}, FLOAT32_TOLERANCES
    )


def test_check_finds_failing_pipeline_stage(conv_file, monkeypatch):
    monkeypatch.setattr(LayerRewriter, "emit_copy", lambda rewriter, layer, *_, **__: layer)
    with pytest.raises(opt_tool.CheckError, match=r"'features' differs .* is 'fuse-activations'"):
        opt_tool.check(opt_tool.compile(opt_tool.load(conv_file)))


def test_raised_model_is_compared_in_original_order(conv_file):
    raised_model = opt_tool.compile(
        opt_tool.load(conv_file), "layout-nhwc,convert-barracuda-to-onnx"
    )
    recompiled_model = opt_tool.compile(opt_tool.parse(opt_tool.to_text(raised_model)))
    for model in (raised_model, recompiled_model):
        assert opt_tool.check(model) == []
        port = opt_tool.report(model)["inputs"]["image"]
        assert (port["perm"], port["original_shape"]) == ([0, 2, 3, 1], ["n", 3, "h", "w"])


def test_check_suggests_check_inputs_option_if_seeded_data_fails():
    model = load_graph("(float[7, 11, 2] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    with pytest.raises(opt_tool.CheckError, match="--check-inputs"):
        opt_tool.check(model)
    assert opt_tool.check(model, {"x": np.ones((7, 11, 2)), "s": [14, 11]}) == []


def test_check_compares_scalar_output_on_litert():
    model = load_graph("(float[3] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }")
    assert opt_tool.check(opt_tool.compile(model), format="tflite") == []


def test_check_returns_note_for_format_without_runtime():
    (note,) = opt_tool.check(load_graph(SCALE_GRAPH), format="nn")
    assert "raised to ONNX" in note


@pytest.mark.parametrize(
    ("expected_output", "actual_output", "is_within_tolerance"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0001], True),
        ([1.0, 1.0], [np.nan, 1.0], False),
        ([np.inf], [-np.inf], False),
        ([-3e38, 1.0], [-3e38, 1.1], False),
        ([-1e9, -1e9, 1.0], [-1e9, -1e9, 1.1], False),
        ([-1e4, 1.0], [-1.0001e4, 1.0001], True),
        ([-1e4, -5e3, 1.0], [-1e4, -5e3, 1.1], True),
        ([1e-9], [2e-9], False),
        ([2**62], [2**62 + 1], False),
        ([1.0], [[1.0]], False),
        ([1.0], [1], False),
    ],
)
def test_comparison_handles_special_values(expected_output, actual_output, is_within_tolerance):
    mismatches = find_differences(
        {"y": np.array(expected_output)}, {"y": np.array(actual_output)}, FLOAT32_TOLERANCES
    )
    assert (not mismatches) == is_within_tolerance


@pytest.mark.parametrize(("input_scale", "is_output_unstable"), [(1, False), (1e9, True)])
def test_mismatch_reports_unstable_original(input_scale, is_output_unstable):
    model = load_graph(
        f"(float[9] x) => (y) <float k = {{{input_scale}}}> {{ a = Mul(x, k) y = Sin(a) }}"
    )
    inputs = {"x": np.linspace(1, 2, 9, dtype=np.float32)}
    with pytest.raises(opt_tool.CheckError) as error:
        opt_tool.check(opt_tool.compile(model, NegateConstants()), inputs)
    assert ("by 1 ULP" in str(error.value)) == is_output_unstable
