"""docs/operators.md is up to date, and matches the operators that the targets support."""

import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import opt_tool
from opt_tool.dialects.core.diagnostics import UnsupportedError
from support.node_cases import bind_constant_inputs, convert_to_array, load_node_cases

GENERATOR_GLOBALS = runpy.run_path(
    str(Path(__file__).parents[1] / "scripts/generate_operator_table.py")
)

# Supported operators whose node cases all violate a requirement in docs/operators.md.
UNTESTABLE_OP_TYPES_BY_SUFFIX = {
    "tflite": {"MelWeightMatrix", "SequenceMap"},
    "nn": {
        "BlackmanWindow",
        "HammingWindow",
        "HannWindow",
        "Loop",
        "MelWeightMatrix",
        "SequenceMap",
    },
}


def test_page_matches_generator_output():
    assert (
        GENERATOR_GLOBALS["PAGE_PATH"].read_text(encoding="utf-8")
        == GENERATOR_GLOBALS["format_page"]()
    )


def has_empty_tensor(case):
    """Return whether `case` has an empty tensor, for which an unsupported op may be folded."""
    inputs, outputs = case.data_sets[0]
    arrays = map(convert_to_array, (*inputs, *outputs))
    return any(isinstance(array, np.ndarray) and not array.size for array in arrays)


def is_case_compilable(case, output_path):
    """Return whether `case` compiles to `output_path`, unchanged or with constant inputs."""
    feeds = {
        graph_input.name: convert_to_array(value)
        for graph_input, value in zip(case.model.graph.input, case.data_sets[0][0])
    }
    for model in (case.model, bind_constant_inputs(case.model, feeds)[0]):
        try:
            opt_tool.save(opt_tool.compile(opt_tool.load(model)), output_path)
        except UnsupportedError:
            continue
        return True
    return False


@pytest.mark.parametrize("suffix", GENERATOR_GLOBALS["LEGALITY_TABLES"])
def test_operator_is_listed_as_supported_iff_a_node_case_compiles(suffix, tmp_path):
    cases_by_op_type = defaultdict(list)
    for case in load_node_cases():
        node, *other_nodes = case.model.graph.node
        if (
            not (other_nodes or node.domain or has_empty_tensor(case))
            and node.op_type in GENERATOR_GLOBALS["OPS"]
        ):
            cases_by_op_type[node.op_type].append(case)
    assert len(cases_by_op_type) > 170
    mismatched_op_types = set()
    for op_type, cases in cases_by_op_type.items():
        support_level = GENERATOR_GLOBALS["get_support"](
            op_type, GENERATOR_GLOBALS["LEGALITY_TABLES"][suffix]
        )
        is_compilable = any(
            is_case_compilable(case, tmp_path / f"model.{suffix}") for case in cases
        )
        if is_compilable == (support_level == GENERATOR_GLOBALS["Support"].UNSUPPORTED):
            mismatched_op_types.add(op_type)
    assert sorted(mismatched_op_types) == sorted(UNTESTABLE_OP_TYPES_BY_SUFFIX[suffix])
