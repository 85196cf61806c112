"""Compilation preserves the results of random graphs, under any layout assignment."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass

import opt_tool
from opt_tool.dialects import signature
from opt_tool.dialects.onnx.axis_rules import Penalty
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.layout.axis_order import (
    LAYOUT_ATTR,
    AxisFactor,
    format_order,
    get_axis_rule,
    get_label_sizes,
)
from opt_tool.transforms.target_profile import CPU_PROFILE, set_profile
from support.random_graphs import GRAPH_STEPS, make_graph_between_convs, make_random_graph
from support.round_trips import run_model


@dataclass(frozen=True)
class AssignRandomLayouts(ModulePass):
    name = "assign-random-layouts"
    seed: int

    def apply(self, ctx, op):
        rng, function = random.Random(self.seed), signature.get_main_function(op)
        facts = ShapeAnalysis(function)
        for nested_op in function.walk():
            if rule := get_axis_rule(nested_op, facts):
                size_by_label = get_label_sizes(rule)
                factors = [
                    factor
                    for label in rule.label_order
                    for factor in split_label(label, size_by_label[label], rng)
                ]
                rng.shuffle(factors)
                nested_op.attributes[LAYOUT_ATTR] = StringAttr(
                    format_order(tuple(factors), size_by_label)
                )

        def permute_port(port):
            rank = len(port.shape or ())
            axis_order = StringAttr(" ".join(map(str, rng.sample(range(rank), rank))))
            return (
                replace(port, extra_attributes={LAYOUT_ATTR: axis_order}) if 1 < rank <= 8 else port
            )

        port_lists = signature.get_inputs(function), signature.get_outputs(function)
        signature.set_signature(
            function, *([permute_port(port) for port in port_list] for port_list in port_lists)
        )


def split_label(label, size, rng):
    divisors = (
        [divisor for divisor in range(2, size) if size % divisor == 0]
        if isinstance(size, int)
        else []
    )
    if not divisors or rng.random() < 0.6:
        return [AxisFactor(label)]
    inner_size = rng.choice(divisors)
    return [AxisFactor(label, inner_size), AxisFactor(label, 1, inner_size)]


def assert_equivalent_outputs(model, feeds, passes):
    compiled_model = opt_tool.compile(opt_tool.load(model), passes)
    report = opt_tool.report(compiled_model)
    exported_model = opt_tool.to_onnx(opt_tool.parse(opt_tool.to_text(compiled_model)))
    permuted_feeds = {
        name: array.transpose(report["inputs"][name]["perm"]).copy()
        for name, array in feeds.items()
    }
    for port, expected, actual in zip(
        model.graph.output, run_model(model, feeds), run_model(exported_model, permuted_feeds)
    ):
        if perm := report["outputs"][port.name]["perm"]:
            expected = expected.transpose(perm)
        tolerance = 1e-3 * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)
    return report


@pytest.mark.parametrize("has_dynamic_dims", [False, True])
@pytest.mark.parametrize("seed", [*range(40), 246, 1433, 2067, 2923])
def test_random_layout_assignment_preserves_results(seed, has_dynamic_dims):
    passes = ["simplify", AssignRandomLayouts(seed), "convert-onnx-to-barracuda,fold-transposes"]
    assert_equivalent_outputs(*make_random_graph(seed, has_dynamic_dims), passes)


RANK_4_PROFILE = replace(
    CPU_PROFILE,
    name="rank4",
    max_rank=4,
    tile_width=4,
    layout_costs={**CPU_PROFILE.layout_costs, Penalty.STRIDED_AXIS: np.inf},
)


@dataclass(frozen=True)
class SetRank4Profile(ModulePass):
    name = "set-rank-4-profile"

    def apply(self, ctx, op):
        set_profile(op, RANK_4_PROFILE)


@pytest.mark.parametrize("has_dynamic_dims", [False, True])
@pytest.mark.parametrize("seed", range(300, 312))
def test_rank_4_profile_preserves_results(seed, has_dynamic_dims):
    random_layout_passes = ["simplify", AssignRandomLayouts(seed), "convert-onnx-to-barracuda"]
    for passes in (["layout-nhwc"], random_layout_passes):
        assert_equivalent_outputs(
            *make_random_graph(seed, has_dynamic_dims), [SetRank4Profile(), *passes]
        )


PIPELINES = ["layout-nhwc", "layout-nhwc{io=any}", "layout-nchw", "optimize-onnx"]


@pytest.mark.parametrize("has_dynamic_dims", [False, True])
@pytest.mark.parametrize("seed", range(100, 140))
def test_pipeline_preserves_results(seed, has_dynamic_dims):
    assert_equivalent_outputs(
        *make_random_graph(seed, has_dynamic_dims), PIPELINES[seed % len(PIPELINES)]
    )


@pytest.mark.parametrize("seed", range(200, 230))
def test_layout_assignment_does_not_increase_transposed_bytes(seed):
    """The graphs exclude Loop, If, MatMul and Resize.

    For those ops the solver may prefer a larger transpose that is faster or runs less often.
    """
    model = opt_tool.load(
        make_random_graph(
            seed, excluded_steps=["append_loop", "append_if", "append_matmul", "append_resize"]
        )[0]
    )

    def get_transposed_bytes(passes):
        return opt_tool.report(opt_tool.compile(model, passes))["transposed_bytes"]

    assert get_transposed_bytes("layout-nhwc{io=keep}") <= get_transposed_bytes("layout-nchw")
    assert get_transposed_bytes("optimize-onnx") <= get_transposed_bytes("simplify")


@pytest.mark.parametrize("step_name", GRAPH_STEPS)
def test_operator_between_convs_lowers_to_layers(step_name):
    for seed in range(8):
        report = assert_equivalent_outputs(
            *make_graph_between_convs(step_name, seed, seed >= 6), "layout-nhwc"
        )
        assert not [warning for warning in report["warnings"] if "no layer" in warning["message"]]
