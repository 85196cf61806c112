"""An output's tolerance is explicit, or is derived from its producers in the original model."""

from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.passes import ModulePass

import opt_tool
from opt_tool.checking.checker import check_model
from opt_tool.checking.tolerances import derive_tolerances
from opt_tool.cli.arguments import parse_arguments
from support.round_trips import parse_model

INITIALIZERS = """<float k = {2}, float s = {0.01}, int8[8] w = {1, 2, 3, 4, 5, 6, 7, 8},
    float16[1] w16 = {15360}, float epsilon = {1e-9}, int64 n = {3}, bool cond = {1}>"""
FLOAT16_CASTS = "h = Cast <to = 10> (x) f = Cast <to = 1> (h)"
INT8_QDQ_PAIR = "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s)"


def load_graph(body, outputs="float[8] y"):
    return opt_tool.load(
        parse_model(f"graph (float[8] x) => ({outputs}) {INITIALIZERS} {{ {body} }}")
    )


@dataclass(frozen=True)
class ReplaceModel(ModulePass):
    name = "replace-model"

    model: opt_tool.Model

    def apply(self, ctx, op):
        for original_op in list(op.ops):
            op.body.block.detach_op(original_op)
        op.body.block.add_ops(replacement_op.clone() for replacement_op in self.model.module.ops)


def compile_model_with_gain(body, gain, outputs="float[8] y", faulty_body=None):
    """Compile `body`, whose output is `t`, with a pass that multiplies `t` by `gain`."""
    faulty_text = f"{faulty_body or body} g = Constant <value = float {{{gain}}}> () y = Mul(t, g)"
    original_model = load_graph(f"{body} y = Identity(t)", outputs)
    return opt_tool.compile(original_model, ReplaceModel(load_graph(faulty_text, outputs)))


def test_inserted_float16_cast_does_not_increase_tolerance():
    model = compile_model_with_gain("t = Neg(x)", 1.015, faulty_body=f"{FLOAT16_CASTS} t = Neg(f)")
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        opt_tool.check(model)


@pytest.mark.parametrize(
    ("body", "extra_output"),
    [
        ("t = Neg(x) z = QuantizeLinear(x, s)", ", uint8[8] z"),
        (f"t = Neg(x) {FLOAT16_CASTS}", ", float[8] f"),
        (f"t = Neg(x) {INT8_QDQ_PAIR} {FLOAT16_CASTS}", ""),
        ("d = DequantizeLinear(w, s) t = Mul(x, d)", ""),
        ("q = QuantizeLinear(k, s) d = DequantizeLinear(q, s) t = Mul(x, d)", ""),
        ("h = Transpose(w16) f = Cast <to = 1> (h) t = Mul(x, f)", ""),
        (f"{FLOAT16_CASTS} size = Shape(f) t = Reshape(x, size)", ""),
        (f"{FLOAT16_CASTS} t = CastLike(x, f)", ""),
        (f"{FLOAT16_CASTS} c = Less(f, k) t = Where(c, x, k)", ""),
        (f"{INT8_QDQ_PAIR} e = Mul(d, epsilon) t = Add(x, e)", ""),
        (f"{INT8_QDQ_PAIR} t = Neg(d)", ""),
        ("e = Sigmoid(x) t = Mul(e, epsilon)", ""),
        ("z = Sigmoid(x) t = Mul(x, epsilon)", ", float[8] z"),
    ],
)
def test_unrelated_arithmetic_does_not_increase_tolerance(body, extra_output):
    outputs = f"float[8] y{extra_output}"
    assert opt_tool.check(compile_model_with_gain(body, 1.0, outputs)) == []
    with pytest.raises(opt_tool.CheckError, match="output 'y' differs"):
        opt_tool.check(compile_model_with_gain(body, 1.01, outputs))


@pytest.mark.parametrize(
    ("body", "expected_tolerances"),
    [
        (f"{FLOAT16_CASTS} y = Neg(f) z = Neg(x)", [2e-2, 1e-3]),
        ("b = Cast <to = 16> (x) y = Cast <to = 1> (b) z = Neg(y)", [5e-2, 5e-2]),
        (
            f"""y, z = If <
                then_branch = a () => (float[8] f, float[8] u) {{ {FLOAT16_CASTS} u = Neg(x) }},
                else_branch = b () => (float[8] v, float[8] e) {{ v = Abs(x) e = Exp(x) }}> (cond)
            """,
            [2e-2, 1e-3],
        ),
        (
            f"""{FLOAT16_CASTS} y, z, unused = Loop <
                body = b (int64 i, bool c, float[8] p, float[8] r, float[8] u)
                => (bool c2, float[8] p2, float[8] r2, float[8] u2) {{
                    c2 = Identity(c) p2 = Neg(u) r2 = Neg(r) u2 = Neg(f) }}> (n, cond, x, x, x)""",
            [2e-2, 1e-3],
        ),
        (
            f"""{FLOAT16_CASTS} state, y, z = Scan <num_scan_inputs = 2,
                body = b (float p, float u, float v) => (float p2, float y2, float z2) {{
                    p2 = Neg(u) y2 = Neg(p) z2 = Neg(v) }}> (k, f, x)""",
            [2e-2, 1e-3],
        ),
    ],
)
def test_tolerance_is_derived_per_output(body, expected_tolerances):
    tolerances = derive_tolerances(load_graph(body, "float[8] y, float[8] z").module)
    assert [tolerances[name].relative_error for name in "yz"] == expected_tolerances


def test_explicit_tolerance_overrides_derived_tolerance():
    inputs = {"x": np.linspace(-1, 1, 8, dtype=np.float32)}
    model = compile_model_with_gain("t = Neg(x)", 1.01)
    assert check_model(model, inputs, "onnx", tolerance=0.011) == []
    model = compile_model_with_gain("t = Neg(x)", 1.0001)
    assert check_model(model, inputs, "onnx") == []
    with pytest.raises(opt_tool.CheckError, match=r"\(0 is allowed\)"):
        check_model(model, inputs, "onnx", tolerance=0)
    with pytest.raises(opt_tool.UsageError, match="tolerance must be"):
        check_model(model, inputs, "onnx", tolerance=float("nan"))


def test_tolerance_option_implies_check():
    arguments = parse_arguments(["--check-tolerance", "0"])
    assert (arguments.check, arguments.check_tolerance) == (True, 0)


@pytest.mark.parametrize("tolerance_text", ["-0.1", "nan", "inf", "1%", ""])
def test_invalid_tolerance_is_usage_error(tolerance_text, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments([f"--check-tolerance={tolerance_text}"])
    assert "expected a finite, non-negative number" in capsys.readouterr().err
