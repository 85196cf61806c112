"""The report's constraints are derived from the axis rules, in both dialects."""

import pytest

import opt_tool
from opt_tool.dialects import signature
from opt_tool.dialects.onnx.axis_rules import AXIS_RULES, make_axis_rule, require_innermost_labels
from opt_tool.reporting.constraints import ConstraintAnalysis
from support.round_trips import build_model

WEIGHT_DECLARATIONS = """<float[4, 4, 3, 3] dense, float[4, 2, 3, 3] grouped,
    float[4, 1, 3, 3] depthwise, float[6, 3] matrix, float[6] scale>"""


def get_input_constraint(node, passes, batch_size=2):
    """Return the constraint of `node` on its input `x`, after a round trip through MLIR text."""
    image_type = f"float[{batch_size}, 4, 5, 6]"
    model_text = (
        f"graph ({image_type} x, {image_type} z) => (y) {WEIGHT_DECLARATIONS} {{ y = {node} }}"
    )
    compiled_model = opt_tool.compile(opt_tool.load(build_model(model_text)), passes)
    model = opt_tool.parse(opt_tool.to_text(compiled_model))
    function, original_text = signature.get_main_function(model.module), opt_tool.to_text(model)
    input_value = signature.get_inputs(function)[0].value
    (use,) = input_value.uses
    constraint = ConstraintAnalysis(function).get_constraint(use.operation, input_value)
    assert opt_tool.to_text(model) == original_text
    if constraint is None:
        return None
    innermost_counts, unsplittable_indices = (
        set(constraint.innermost_counts),
        set(constraint.unsplittable_indices),
    )
    return (
        innermost_counts,
        unsplittable_indices,
        constraint.can_fold_order,
        constraint.is_preference,
    )


@pytest.mark.parametrize("batch_size", [2, "n"])
@pytest.mark.parametrize(
    ("node", "expected_constraint"),
    [
        ("Add(x, z)", None),
        ("Conv(x, dense)", ({1, 2, 3, 6}, {1, 2}, True, False)),
        ("Conv <group = 2> (x, grouped)", ({1, 2, 3, 6}, {0, 1, 2}, False, False)),
        ("Conv <group = 4> (x, depthwise)", ({1, 2, 3, 6}, {1, 2}, False, False)),
        ("MatMul(x, matrix)", ({1}, set(), True, False)),
        ("Softmax(x)", ({1}, {0}, False, True)),
        ("LayerNormalization(x, scale)", ({1}, set(), False, True)),
        ("Concat <axis = 2> (x, z)", (set(), {1}, False, False)),
    ],
)
def test_layer_constraint_matches_axis_rule(node, expected_constraint, batch_size):
    """A feature map has the slots N, T, D, H, W, C, so an innermost count of 6 includes N."""
    assert get_input_constraint(node, "layout-nhwc", batch_size) == expected_constraint


@pytest.mark.parametrize(
    ("node", "expected_constraint"),
    [
        ("Conv(x, dense)", ({1, 2, 3, 4}, {0, 1}, False, False)),
        ("Softmax(x)", (set(), {0}, False, False)),
        ("LayerNormalization(x, scale)", ({1}, set(), False, False)),
    ],
)
def test_onnx_op_uses_onnx_constraints(node, expected_constraint):
    assert get_input_constraint(node, []) == expected_constraint


def test_constraint_is_derived_from_new_axis_rule(monkeypatch):
    def make_det_rule(op, facts):
        labels = ["b0", "b1", "row", "column"]
        rule = make_axis_rule(op, facts, [labels], [labels[:2]], labels)
        return rule._replace(onnx_constraints=(require_innermost_labels("row", "column"),))

    monkeypatch.setitem(AXIS_RULES, "Det", make_det_rule)
    model = build_model("""graph (float[3, 3, 2, 4] x) => (float[2, 4] y) {
        t = Transpose <perm = [2, 3, 0, 1]> (x) y = Det(t) }""")
    (transpose,) = opt_tool.report(opt_tool.compile(opt_tool.load(model), "infer-shapes"))[
        "transposes"
    ]
    assert transpose["after"]["demand"] == "requires its 3x3 axes innermost"
