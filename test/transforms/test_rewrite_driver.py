"""The rewrite driver: which exceptions it catches, and how it reports failed matches."""

import pytest

import opt_tool
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.tracing import trace_match_failures
from support.round_trips import build_model

RELU_MODEL_TEXT = "g (float[2] x) => (y) { y = Relu(x) }"


def apply_failing_rule(error):
    """Apply a rule that emits an op and then raises `error`. Return the resulting IR."""
    rules, model = Rules("onnx"), opt_tool.load(build_model(RELU_MODEL_TEXT))

    @rules("Relu")
    def emit_and_raise(op, rewriter):
        rewriter.emit("Abs", op.input)
        raise error

    OnnxRewriter.rewrite_module(model.module, rules)
    return opt_tool.to_text(model)


def test_failed_match_erases_inserted_ops():
    ir_text = apply_failing_rule(NotApplicable("reason"))
    assert "onnx.Relu" in ir_text
    assert "onnx.Abs" not in ir_text


@pytest.mark.parametrize("error", [InputError("malformed"), FloatingPointError()])
def test_driver_propagates_errors_other_than_not_applicable(error):
    with pytest.raises(type(error)):
        apply_failing_rule(error)


def test_listener_receives_rule_op_and_reason():
    model = build_model("""
        g (float[1,1,4,4] x) => (y) <int64[8] pads = {0,0,-1,0,0,0,0,0}, float[1,1,1,1] weights>
        { p = Pad(x, pads)  y = Conv(p, weights) }
    """)
    match_failures = []
    with trace_match_failures(match_failures.append):
        opt_tool.compile(opt_tool.load(model), "fold-padding")
    # The listener does not receive failures from outside the context manager.
    opt_tool.compile(opt_tool.load(model), "fold-padding")
    assert [(failure.rule_name, failure.op.name, failure.reason) for failure in match_failures] == [
        (
            "fold_pad_into_window",
            "onnx.Conv",
            "the Pad's pads {2: (-1, 0)} are dynamic, negative or not spatial",
        )
    ]


def test_failure_without_reason_names_raising_function():
    match_failures = []
    with trace_match_failures(match_failures.append):
        apply_failing_rule(NotApplicable())
    assert [failure.reason for failure in match_failures] == ["emit_and_raise failed"]


@pytest.mark.parametrize(
    ("op_type", "nodes"),
    [
        ("Pad", "p = Pad(x, pads)  a = Conv(p, weights)"),
        ("Slice", "p = Slice(x, pads, pads)  a = Relu(p)"),
    ],
)
def test_inconsistent_branch_that_never_runs_is_not_an_error(op_type, nodes):
    """`pads` has more elements than the rank of `x` allows."""
    model = build_model(f"""
        g (float[1,1,4] x, bool flag) => (y)
        <int64[8] pads = {{0,0,1,1,0,0,1,1}}, float[1,1,1] weights>
        {{ y = If<then_branch = t () => (a) {{ {nodes} }},
                  else_branch = e () => (b) {{ b = Abs(x) }}>(flag) }}
    """)
    compiled_model = opt_tool.compile(opt_tool.load(model), "simplify,fuse-linear,fold-padding")
    assert f"onnx.{op_type}" in opt_tool.to_text(compiled_model)
