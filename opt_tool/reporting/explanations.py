"""Determines the cause of each remaining transpose, and suggests a fix."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.reshaping import TransposeLayer
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.permutations import invert_permutation, make_channels_last_perm
from opt_tool.dialects.core.tensors import get_byte_size, get_shape
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.ops import CustomOp, OnnxOp
from opt_tool.dialects.signature import Port
from opt_tool.model import Model, is_transpose
from opt_tool.pipeline_syntax import format_option_value
from opt_tool.reporting.conflicts import ConstraintSearch, ConstraintSource
from opt_tool.reporting.constraints import ConstraintAnalysis, OrderConstraint, is_view
from opt_tool.reporting.descriptions import format_non_unit_dims
from opt_tool.reporting.split_points import (
    DYNAMIC_SIZE,
    SplitPoints,
    are_splits_exact,
    get_split_points,
    get_strides,
)


class ConflictSide(NamedTuple):
    node: Operation | Port
    name: str
    node_type: str
    """`input`, `output`, or the name of the layer type or operator."""
    description: str

    def __str__(self) -> str:
        node_text = (
            f"{self.node_type} '{self.name}'" if self.name else f"an unnamed {self.node_type}"
        )
        return f"{node_text} {self.description}"


class Suggestion(NamedTuple):
    text: str
    option: str | None = None
    """An option of layout-nhwc, or a command-line option if it starts with `--`."""
    is_certain: bool = False
    """Whether the suggestion is guaranteed to remove the transpose rather than move it."""


class Explanation(NamedTuple):
    op: Operation
    upstream: ConflictSide | None
    downstream: ConflictSide | None
    suggestion: Suggestion

    @property
    def byte_count(self) -> int | None:
        """The transposed size in bytes, with each dynamic dimension counted as 1.

        A preceding reshape's input is also measured, since it may have more static dimensions.
        """
        measured_values = [self.op.operands[0]]
        if isinstance(measured_values[0], OpResult) and is_view(measured_values[0].op):
            measured_values.append(measured_values[0].op.operands[0])
        return max(
            (get_byte_size(value) for value in measured_values if get_shape(value) is not None),
            default=None,
        )

    @property
    def size_text(self) -> str:
        if self.byte_count is None:
            return "a tensor of unknown rank"
        return f"{self.byte_count:,} bytes" + (
            " times the dynamic dimensions" if self.is_dynamic else ""
        )

    @property
    def is_dynamic(self) -> bool:
        return None in (get_shape(self.op.results[0]) or ())

    @property
    def shape_texts(self) -> tuple[str, str]:
        input_shape, result_shape = get_shape(self.op.operands[0]), get_shape(self.op.results[0])
        return format_non_unit_dims(input_shape), f"to {format_non_unit_dims(result_shape)}"

    def __str__(self) -> str:
        upstream, downstream = (
            self.upstream or "no upstream node constrains the order",
            self.downstream,
        )
        reason = (
            f"{upstream}, but {downstream}"
            if downstream
            else f"{upstream}, and no downstream node does"
        )
        shapes_text = " ".join(self.shape_texts)
        return f"transposes {self.size_text} ({shapes_text}): {reason}. {self.suggestion.text}"


def explain_transposes(model: Model) -> list[Explanation]:
    function = signature.get_main_function(model.module)
    preserve_stages = (stage for stage in model.stages if stage.name == "preserve")
    explainer = _Explainer(
        function, {name for stage in preserve_stages for name in vars(stage)["names"]}
    )
    return [explainer.explain_transpose(op) for op in function.walk() if is_transpose(op)]


def get_op_type_name(op: Operation) -> str:
    return op.function_name if isinstance(op, CustomOp) else re.sub(r"^\w+\.", "", op.name)


def _have_same_description(upstream: OrderConstraint, downstream: OrderConstraint) -> bool:
    """Whether the descriptions of `upstream` and `downstream` are equivalent.

    The conflict is then caused by a Transpose or Reshape between the two nodes.
    """
    return (
        upstream.description == downstream.description
        or upstream.innermost_counts == downstream.innermost_counts == ()
    )


def _get_side_splits(op: Operation) -> tuple[SplitPoints, SplitPoints]:
    input_shape, result_shape = get_shape(op.operands[0]), get_shape(op.results[0])
    if input_shape is None or result_shape is None:
        return (), ()
    assert isinstance(op, TransposeLayer | OnnxOp)
    perm = op.perm if isinstance(op, TransposeLayer) else get_permutation(op, len(input_shape))
    input_splits = get_split_points(input_shape, perm)
    return input_splits, get_split_points(result_shape, invert_permutation(perm))


class _Explainer:
    def __init__(self, function: FuncOp, preserved_names: Collection[str]):
        constraint_analysis = ConstraintAnalysis(function)
        self.search, self.preserved_names = (
            ConstraintSearch(function, constraint_analysis),
            preserved_names,
        )
        self.is_lowered = signature.is_lowered(function)
        self.hard_constraint_search = ConstraintSearch(
            function, constraint_analysis, includes_preferences=False
        )
        self.has_optimal_layout = signature.has_optimal_layout(function)
        inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
        self.has_dynamic_input = any(port.shape is None or None in port.shape for port in inputs)
        self.shared_port_names = {port.name for port in inputs} & {port.name for port in outputs}

    def explain_transpose(self, op: Operation) -> Explanation:
        endpoints = list(zip((op.operands[0], op.results[0]), _get_side_splits(op)))
        upstream, downstream = (
            self.search.find_source(*endpoints[0], True),
            self.search.find_source(*endpoints[1], False),
        )
        if (
            upstream
            and downstream
            and _have_same_description(upstream.constraint, downstream.constraint)
        ):
            description = f"{downstream.constraint.description} after a Transpose or Reshape"
            downstream = downstream._replace(
                constraint=downstream.constraint._replace(description=description)
            )
        if self.has_optimal_layout is None:
            suggestion_text = (
                "No layouts were assigned; run the pass layout-nhwc on the ONNX model."
            )
            suggestion = Suggestion(suggestion_text)
        else:
            port_sources_by_side = (
                self.search.find_port_sources(op, value, splits)
                for value, splits in endpoints
                if splits
            )
            suggestions = filter(
                None, map(self._suggest_certain_fix, filter(None, port_sources_by_side))
            )
            hard_constraint_sources = [
                self.hard_constraint_search.find_source(*endpoint, is_upstream)
                for endpoint, is_upstream in zip(endpoints, (True, False))
            ]
            suggestion = next(suggestions, None) or self._suggest_possible_fix(
                [*filter(None, hard_constraint_sources)], endpoints[0][1]
            )
            if (
                suggestion.option == "io=any"
                and suggestion.is_certain
                and self._has_adjacent_transpose(op)
            ):
                suggestion = Suggestion("The option io=any may remove it.", suggestion.option)
        return Explanation(
            op,
            upstream and self._describe_source(upstream),
            downstream and self._describe_source(downstream),
            suggestion,
        )

    @staticmethod
    def _has_adjacent_transpose(op: Operation) -> bool:
        """Whether `op` is adjacent to a transpose, directly or through one reshape.

        The solver treats two such transposes as one conversion.
        """
        worklist = [op]
        for current_op in worklist:
            neighbors = [
                current_op.operands[0].owner,
                *(use.operation for use in current_op.results[0].uses),
            ]
            for neighbor in neighbors:
                if (
                    isinstance(neighbor, Operation)
                    and neighbor is not op
                    and is_transpose(neighbor)
                ):
                    return True
                if current_op is op and isinstance(neighbor, Operation) and is_view(neighbor):
                    worklist.append(neighbor)
        return False

    def _describe_source(self, source: ConstraintSource) -> ConflictSide:
        node, constraint = source.node, source.constraint
        if isinstance(node, Operation):
            return ConflictSide(
                node, get_node_name(node), get_op_type_name(node), constraint.description
            )
        return ConflictSide(node, node.name, constraint.cause, constraint.description)

    def _suggest_certain_fix(self, sources: Sequence[ConstraintSource]) -> Suggestion | None:
        """Suggest reordering the ports in `sources`, the only constraints on a transpose side."""
        port_names = list(
            dict.fromkeys(source.node.name for source in sources if isinstance(source.node, Port))
        )
        quoted_names = ", ".join(f"'{name}'" for name in port_names)
        option_names = set(map(self._get_port_option, sources))
        if self.is_lowered and option_names in ({"nhwc"}, {"keep"}):
            option_name = option_names.pop()
            option = f"{option_name}={','.join(map(format_option_value, port_names))}"
            effect_template = (
                "making {} channels-last" if option_name == "nhwc" else "keeping {} in ONNX order"
            )
            return Suggestion(
                f"The option {option} removes it, by {effect_template.format(quoted_names)}.",
                option,
                True,
            )
        are_all_outputs = all(source.constraint.cause == "output" for source in sources)
        if are_all_outputs and set(port_names) <= set(self.preserved_names):
            return Suggestion(f"Not preserving {quoted_names} removes it.", None, True)
        if (
            self.is_lowered
            and option_names == {"any"}
            and self.shared_port_names.isdisjoint(port_names)
        ):
            suggestion_text = (
                f"The option io=any removes it, by reordering the axes of {quoted_names}."
            )
            return Suggestion(suggestion_text, "io=any", True)
        return None

    @staticmethod
    def _get_port_option(source: ConstraintSource) -> str | None:
        """Return the option that applies the transpose's permutation to the port of `source`."""
        port, splits = source.node, source.splits
        if not isinstance(port, Port) or port.shape is None or not splits:
            return None
        channels_last_perm, rank = make_channels_last_perm(len(port.shape)), len(port.shape)
        stored_shape = tuple(port.shape[axis] for axis in port.perm)
        if port.perm == tuple(range(rank)):
            if rank > 2 and splits == get_split_points(stored_shape, channels_last_perm):
                return "nhwc"
            return "any" if set(splits) <= set(get_strides(stored_shape)) else None
        return (
            "keep"
            if port.perm == channels_last_perm
            and splits == get_split_points(stored_shape, invert_permutation(channels_last_perm))
            else None
        )

    def _suggest_possible_fix(
        self, sources: Sequence[ConstraintSource], splits: SplitPoints
    ) -> Suggestion:
        sources_by_cause = {source.constraint.cause: source for source in sources}
        port_sources = [source for source in sources if isinstance(source.node, Port)]
        port_sources.sort(key=lambda source: self._get_port_option(source) is None)
        if self.has_dynamic_input and "unresolved" in sources_by_cause:
            suggestion_text = (
                "--input-shape may remove it, if the Reshape depends only on the inputs' sizes."
            )
            return Suggestion(suggestion_text, "--input-shape")
        if "unresolved" in sources_by_cause:
            return Suggestion("No option removes it; a constant target shape for the Reshape may.")
        if "no layer" in sources_by_cause:
            node_type = self._describe_source(sources_by_cause["no layer"]).node_type
            return Suggestion(f"No option removes it; replacing or removing the {node_type} may.")
        if self.has_dynamic_input and not all(
            are_splits_exact(source.splits) for source in sources
        ):
            suggestion_text = (
                "--input-shape may remove it, by resolving a Reshape of dynamic dimensions."
            )
            return Suggestion(suggestion_text, "--input-shape")
        if port_sources and not self.is_lowered:
            return Suggestion("A standard ONNX result keeps the order of its inputs and outputs.")
        if port_sources and isinstance(node := port_sources[0].node, Port):
            option_name = self._get_port_option(port_sources[0]) or "any"
            option = (
                "io=any"
                if option_name == "any"
                else f"{option_name}={format_option_value(node.name)}"
            )
            suggestion_text = f"The option {option} may remove it, or only move it."
            return Suggestion(suggestion_text, option)
        if "control flow" in sources_by_cause:
            node_type = self._describe_source(sources_by_cause["control flow"]).node_type
            return Suggestion(f"No option removes it; removing the {node_type} may.")
        if (
            self.has_dynamic_input
            and len(splits) == 3
            and splits[1] // splits[0] == splits[2] // splits[1] == DYNAMIC_SIZE
        ):
            return Suggestion("--input-shape removes it if either dimension is 1.", "--input-shape")
        if not self.has_optimal_layout:
            return Suggestion("No option removes it, but the solver did not prove optimality.")
        return Suggestion("No option removes it: no axis order satisfies both constraints.")
