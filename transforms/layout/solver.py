"""Minimum-cost selection of one choice per node, independent of ops and tensors.

A node reads and writes values, and each of its choices assigns a state to each of these values. The
total cost is the cost of the selected choices, plus a value's weight for each distinct state in
which the value is read but was not written. A conversion for which `needs_two_steps` holds costs
twice the weight.

Each connected component is solved as an integer program. The solver is bounded by iteration counts
instead of a timeout, so the solution is deterministic.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from opt_tool.transforms.layout.ilp import IntegerProgram, IterationLimitError

MAX_WINDOW_CHOICE_COUNT = 7000
"""The maximum choice count per program. Larger components use overlapping windows."""

_WINDOW_DIVISOR = 8
"""The divisor of the window size after a window raises `IterationLimitError`."""

_TIE_BREAK_COST = 1 / 1024
"""The cost added per choice index, so that the earlier of two equal-cost choices is selected."""


class SolverNode(NamedTuple):
    """A node with one cost per choice.

    `states[choice]` lists the states of the values in `reads`, then of the values in `writes`.
    """

    reads: Sequence[int]
    writes: Sequence[int]
    costs: Sequence[float]
    states: Sequence[Sequence[Hashable]]


class Solution(NamedTuple):
    selections: list[int]
    is_optimal: bool


type TwoStepPredicate = Callable[[Any, Any], bool]


def solve_selection(
    nodes: Sequence[SolverNode], weights: Sequence[int], needs_two_steps: TwoStepPredicate
) -> Solution:
    """Select the minimum-cost choices. `nodes` must list each value's writer before its readers."""
    return _Solver(nodes, weights, needs_two_steps).solve_components()


class _Solver:
    def __init__(
        self, nodes: Sequence[SolverNode], weights: Sequence[int], needs_two_steps: TwoStepPredicate
    ):
        self.nodes, self.weights, self.needs_two_steps = nodes, weights, needs_two_steps
        self.selections = [0] * len(nodes)
        self.is_optimal = True
        self.written_state_by_value: dict[int, Hashable] = {}
        self.available_states_by_value: list[set[Hashable]] = [set() for _ in weights]
        """For each value, the states in which a node with a fixed selection reads or writes it."""
        self.solution_cache: dict[Hashable, tuple[list[int], bool]] = {}

    def solve_components(self) -> Solution:
        unfixed_node_indices = []
        for node_index, node in enumerate(self.nodes):
            if len(node.costs) == 1:
                self._fix_selection(node_index, 0)
            else:
                unfixed_node_indices.append(node_index)
        for component in self._find_components(unfixed_node_indices):
            self._solve_component(component)
        return Solution(self.selections, self.is_optimal)

    def _solve_component(self, component: list[int]) -> None:
        choice_offsets = list(
            accumulate((len(self.nodes[node_index].costs) for node_index in component), initial=0)
        )
        self.is_optimal &= choice_offsets[-1] <= MAX_WINDOW_CHOICE_COUNT
        window_start, window_size = 0, MAX_WINDOW_CHOICE_COUNT
        while window_start < len(component):
            window_end = max(
                bisect_right(choice_offsets, choice_offsets[window_start] + window_size) - 1,
                window_start + 1,
            )
            try:
                selections = self._solve_window(component[window_start:window_end])
            except IterationLimitError:
                self.is_optimal = False
                if window_end - window_start > 1:
                    window_size = (
                        choice_offsets[window_end] - choice_offsets[window_start]
                    ) // _WINDOW_DIVISOR
                    continue
                selections = [0]  # every selection is valid
            commit_end = (
                window_end
                if window_end == len(component)
                else window_end - (window_end - window_start) // 8
            )
            for node_index, selection in zip(component[window_start:commit_end], selections):
                self._fix_selection(node_index, selection)
            window_start = commit_end

    def _fix_selection(self, node_index: int, selection: int) -> None:
        node = self.nodes[node_index]
        self.selections[node_index] = selection
        self.written_state_by_value.update(
            zip(node.writes, node.states[selection][len(node.reads) :])
        )
        for value, state in zip((*node.reads, *node.writes), node.states[selection]):
            self.available_states_by_value[value].add(state)

    def _find_components(self, unfixed_node_indices: list[int]) -> Iterator[list[int]]:
        """Yield the connected components of `unfixed_node_indices`.

        Two nodes are connected if they share a value whose conversion cost is undetermined.
        """
        node_indices_by_value: dict[int, list[int]] = {}
        for node_index in unfixed_node_indices:
            node = self.nodes[node_index]
            for value_index, value in enumerate((*node.reads, *node.writes)):
                possible_states = {states[value_index] for states in node.states}
                if (
                    value not in self.written_state_by_value
                    or not possible_states <= self.available_states_by_value[value]
                ):
                    node_indices_by_value.setdefault(value, []).append(node_index)
        visited_indices = set()
        for root_index in unfixed_node_indices:
            if root_index not in visited_indices:
                visited_indices.add(root_index)
                component = [root_index]
                for node_index in component:
                    for value in (*self.nodes[node_index].reads, *self.nodes[node_index].writes):
                        neighbor_indices = [
                            neighbor_index
                            for neighbor_index in dict.fromkeys(
                                node_indices_by_value.pop(value, ())
                            )
                            if neighbor_index not in visited_indices
                        ]
                        visited_indices.update(neighbor_indices)
                        component += neighbor_indices
                yield sorted(component)

    def _solve_window(self, window: list[int]) -> list[int]:
        program = IntegerProgram()
        # Indexed by value, then by state.
        write_variables_by_value: dict[int, dict[Hashable, list[int]]] = {}
        conversion_variables: dict[tuple[int, Hashable], int] = {}
        for node in map(self.nodes.__getitem__, window):
            choice_costs = [
                cost + choice_index * _TIE_BREAK_COST
                for choice_index, cost in enumerate(node.costs)
            ]
            for value_index, value in enumerate(node.writes, len(node.reads)):
                for choice_index, states in enumerate(node.states):
                    for state in self.available_states_by_value[value]:  # required by fixed readers
                        choice_costs[choice_index] += (
                            self._count_conversion_steps(states[value_index], state)
                            * self.weights[value]
                        )
            choice_variables = program.add_choice(choice_costs)
            for value_index, value in enumerate(node.writes, len(node.reads)):
                write_variables_by_value[value] = _group_variables_by_state(
                    choice_variables, node, value_index
                )
            for value_index, value in enumerate(node.reads):
                write_variables_by_state = write_variables_by_value.get(value, {})
                for state, read_variables in _group_variables_by_state(
                    choice_variables, node, value_index
                ).items():
                    if state in self.available_states_by_value[value]:
                        continue
                    if (value, state) not in conversion_variables:
                        conversion_variables[value, state] = self._add_conversion(
                            program, value, state, write_variables_by_state
                        )
                    program.add_implication(
                        read_variables,
                        [
                            conversion_variables[value, state],
                            *write_variables_by_state.get(state, ()),
                        ],
                    )
        cache_key = program.get_cache_key()
        # Repeated blocks of a network produce identical programs.
        if cache_key not in self.solution_cache:
            self.solution_cache[cache_key] = program.solve_program()
        selections, is_optimal = self.solution_cache[cache_key]
        self.is_optimal &= is_optimal
        return selections

    def _count_conversion_steps(self, written_state: Hashable, read_state: Hashable) -> int:
        return (
            0
            if written_state == read_state
            else 1 + self.needs_two_steps(written_state, read_state)
        )

    def _add_conversion(
        self,
        program: IntegerProgram,
        value: int,
        state: Hashable,
        write_variables_by_state: dict[Hashable, list[int]],
    ) -> int:
        """Add the variable that is 1 if `value` is converted to `state`."""
        weight = self.weights[value]
        if value in self.written_state_by_value:
            return program.add_variable(
                weight * self._count_conversion_steps(self.written_state_by_value[value], state)
            )
        first_step_variable = program.add_variable(weight)
        one_step_states = [
            written_state
            for written_state in write_variables_by_state
            if self._count_conversion_steps(written_state, state) < 2
        ]
        if len(one_step_states) < len(write_variables_by_state):
            second_step_variable = program.add_variable(weight)
            program.add_implication(
                [first_step_variable],
                [
                    second_step_variable,
                    *(
                        variable
                        for written_state in one_step_states
                        for variable in write_variables_by_state[written_state]
                    ),
                ],
            )
        return first_step_variable


def _group_variables_by_state(
    choice_variables: range, node: SolverNode, value_index: int
) -> dict[Hashable, list[int]]:
    variables_by_state: dict[Hashable, list[int]] = {}
    for variable, states in zip(choice_variables, node.states):
        variables_by_state.setdefault(states[value_index], []).append(variable)
    return variables_by_state
