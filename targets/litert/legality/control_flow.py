"""Legality of control flow, recurrent layers and random layers."""

from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS, OperatorLayer
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.targets.legality import OpLegality
from opt_tool.targets.litert import checks
from opt_tool.targets.litert.legality.rows import make_native_row
from opt_tool.transforms.decomposition import is_always_applicable
from opt_tool.transforms.decomposition.random import DISTRIBUTION_KINDS
from opt_tool.transforms.decomposition.recurrent import get_step_count

_MAX_UNROLLED_STEP_COUNT = 128
"""Unrolled steps can run on the GPU accelerator, but each adds several operators to the file."""


def _is_sequence_short(layer: OperatorLayer) -> bool:
    step_count = get_step_count(layer)
    return step_count is not None and step_count <= _MAX_UNROLLED_STEP_COUNT


def create_recurrent_legality_rows() -> dict[str, OpLegality]:
    recurrent_row = OpLegality(
        is_native=False,
        decompositions={"recurrent": _is_sequence_short, "recurrent_loop": is_always_applicable},
        requirements="decomposition requires standard activations with explicit parameters",
    )
    return dict.fromkeys(RECURRENT_KINDS, recurrent_row)


def _check_seed(layer: OperatorLayer) -> str | None:
    """Reject a `seed` inside a loop: LiteRT reseeds the generator whenever it prepares the body."""
    seed = layer.get_optional_parameter("seed", float)
    parent = layer.parent_op()
    while parent is not None and parent.name != "onnx.Loop":
        parent = parent.parent_op()
    if parent is None or seed is None:
        return None
    return f"with seed={seed:g}, LiteRT would repeat samples in a loop; remove the seed attribute"


def create_random_legality_rows() -> dict[str, OpLegality]:
    row_checks, requirements = (checks.check_onnx_order, _check_seed), "no seed inside a loop"
    distribution_row = make_native_row(
        *row_checks, requirements=requirements, distribution=is_always_applicable
    )
    return dict.fromkeys(DISTRIBUTION_KINDS, distribution_row) | {
        "multinomial": make_native_row(*row_checks, requirements=requirements),
        "bernoulli": OpLegality(False, decompositions={"bernoulli": is_always_applicable}),
    }


def create_control_flow_legality_rows() -> dict[str, OpLegality]:
    scan_row = OpLegality(False, requirements=f"decomposition requires ranks of at most {RANK}")
    return dict.fromkeys(("onnx.If", "onnx.Loop"), make_native_row()) | {"onnx.Scan": scan_row}
