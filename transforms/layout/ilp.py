"""A 0/1 integer linear program, solved by HiGHS.

Its linear relaxation is nearly always integral. Otherwise, a program of at most
`_MAX_EXACT_VARIABLES` variables is solved exactly. A larger program is rounded iteratively, because
no HiGHS option bounds the time of branch and bound reliably. The relaxation and the rounding share
one budget of simplex iterations.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_HIGHS_OPTIONS = {
    "output_flag": False,
    "mip_max_nodes": 100,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-4,
}
_MAX_EXACT_VARIABLES = 400
"""The maximum variable count of a program that is solved by branch and bound."""
_ROUNDING_STEP_COUNT = 12
_INTEGRAL_THRESHOLD = 1 - 1e-6
_MAX_ITERATIONS = 30_000
_MAX_ROW_ITERATIONS = 80_000_000
"""The limit on iteration count * row count, since iteration time grows with the row count."""


class IterationLimitError(Exception):
    """The linear programs were not solved within the budget of simplex iterations."""


class IntegerProgram:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.choices: list[range] = []
        self.implications: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
        self._remaining_iterations = 0

    def add_variable(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def add_choice(self, costs: Sequence[float]) -> range:
        """Add one variable for each of `costs`, and constrain exactly one of them to be 1."""
        self.choices.append(range(len(self.costs), len(self.costs) + len(costs)))
        self.costs += costs
        return self.choices[-1]

    def add_implication(self, antecedents: Sequence[int], consequents: Sequence[int]) -> None:
        """Add the constraint that if one of `antecedents` is 1, one of `consequents` is 1.

        For feasibility, `consequents[0]` must be a result of `add_variable`.
        """
        self.implications.append((tuple(antecedents), tuple(consequents)))

    def get_cache_key(self) -> Hashable:
        return tuple(self.costs), tuple(self.choices), tuple(self.implications)

    def solve_program(self) -> tuple[list[int], bool]:
        """Return the selected index of each choice, and whether the solution is proved optimal.

        Raise IterationLimitError if HiGHS exceeds `_MAX_ITERATIONS` or `_MAX_ROW_ITERATIONS`.
        """
        if (selections := self._solve_choices_independently()) is not None:
            return selections, True
        import highspy

        highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        for option_name, option_value in _HIGHS_OPTIONS.items():
            highs.setOptionValue(option_name, option_value)
        self._load_model(highs)
        self._remaining_iterations = min(_MAX_ITERATIONS, _MAX_ROW_ITERATIONS // highs.getNumRow())
        variable_values, is_optimal = self._solve_relaxation(highs), True
        if self._get_fractional_variables(variable_values):
            solve_integer_program = (
                self._solve_program_exactly
                if len(self.costs) <= _MAX_EXACT_VARIABLES
                else self._solve_program_by_rounding
            )
            variable_values, is_optimal = solve_integer_program(highs, variable_values)
        return [
            int(variable_values[choice.start : choice.stop].argmax()) for choice in self.choices
        ], is_optimal

    def _solve_relaxation(self, highs: Any) -> Any:
        highs.setOptionValue("simplex_iteration_limit", max(self._remaining_iterations, 0))
        highs.run()
        self._remaining_iterations -= highs.getInfo().simplex_iteration_count
        if not _is_solved(highs):  # the current solution is infeasible and cannot be rounded
            raise IterationLimitError
        return np.array(highs.getSolution().col_value)

    def _get_fractional_variables(self, variable_values: Any) -> list[int]:
        """Return the highest-valued variable of each fractional choice, by descending value."""
        highest_valued_variables = [
            choice.start + int(variable_values[choice.start : choice.stop].argmax())
            for choice in self.choices
        ]
        return sorted(
            (
                variable
                for variable in highest_valued_variables
                if variable_values[variable] < _INTEGRAL_THRESHOLD
            ),
            key=lambda variable: -variable_values[variable],
        )

    def _solve_program_exactly(self, highs: Any, relaxed_values: Any) -> tuple[Any, bool]:
        choice_variables = np.array(
            [variable for choice in self.choices for variable in choice], np.int32
        )
        highs.changeColsIntegrality(
            len(choice_variables), choice_variables, np.ones(len(choice_variables), np.uint8)
        )
        highs.setOptionValue("simplex_iteration_limit", _MAX_ITERATIONS)
        highs.run()
        if not (solution := highs.getSolution()).value_valid:
            return relaxed_values, False
        return np.array(solution.col_value), _is_solved(highs)

    def _solve_program_by_rounding(self, highs: Any, variable_values: Any) -> tuple[Any, bool]:
        """Repeatedly fix a growing fraction of the fractional variables to 1, and solve again."""
        lower_bound = highs.getObjectiveValue()
        for remaining_step_count in range(_ROUNDING_STEP_COUNT, 0, -1):
            if not (fractional_variables := self._get_fractional_variables(variable_values)):
                break
            fixed_variables = np.array(
                fractional_variables[: len(fractional_variables) // remaining_step_count + 1],
                np.int32,
            )
            highs.changeColsBounds(
                len(fixed_variables),
                fixed_variables,
                np.ones(len(fixed_variables)),
                np.ones(len(fixed_variables)),
            )
            variable_values = self._solve_relaxation(highs)
        is_integral = not self._get_fractional_variables(variable_values)
        return variable_values, is_integral and (
            highs.getObjectiveValue() - lower_bound
        ) * self._cost_scale < 1

    def _solve_choices_independently(self) -> list[int] | None:
        """Select the minimum-cost variable of each choice, without HiGHS.

        Return None if that selection violates an implication.
        """
        min_cost_variables = [min(choice, key=self.costs.__getitem__) for choice in self.choices]
        selected_variables = set(min_cost_variables)
        if all(
            selected_variables.isdisjoint(antecedents)
            or not selected_variables.isdisjoint(consequents)
            for antecedents, consequents in self.implications
        ):
            return [
                variable - choice.start
                for variable, choice in zip(min_cost_variables, self.choices)
            ]
        return None

    @property
    def _cost_scale(self) -> float:
        """The divisor of the costs passed to HiGHS, which treats a cost >= 1e20 as infinite."""
        return max(1, max(map(abs, self.costs)) / 2**32)

    def _load_model(self, highs: Any) -> None:
        variable_count, empty_indices = len(self.costs), np.zeros(0, np.int32)
        scaled_costs = np.array(self.costs, float) / self._cost_scale
        highs.addCols(
            variable_count,
            scaled_costs,
            np.zeros(variable_count),
            np.ones(variable_count),
            0,
            empty_indices,
            empty_indices,
            np.zeros(0),
        )
        constraint_rows = [*(((), tuple(choice)) for choice in self.choices), *self.implications]
        row_starts = np.cumsum(
            [
                0,
                *(
                    len(negative_terms) + len(positive_terms)
                    for negative_terms, positive_terms in constraint_rows[:-1]
                ),
            ]
        )
        column_indices = np.array(
            [
                variable
                for negative_terms, positive_terms in constraint_rows
                for variable in (*negative_terms, *positive_terms)
            ],
            np.int32,
        )
        coefficients = np.array(
            [
                sign
                for negative_terms, positive_terms in constraint_rows
                for sign in [-1.0] * len(negative_terms) + [1.0] * len(positive_terms)
            ]
        )
        lower_bounds = np.array([1.0] * len(self.choices) + [0.0] * len(self.implications))
        upper_bounds = np.where(lower_bounds == 1, 1, np.inf)
        highs.addRows(
            len(constraint_rows),
            lower_bounds,
            upper_bounds,
            len(column_indices),
            row_starts.astype(np.int32),
            column_indices,
            coefficients,
        )


def _is_solved(highs: Any) -> bool:
    return bool(highs.getSolution().value_valid and highs.getModelStatus().name == "kOptimal")
