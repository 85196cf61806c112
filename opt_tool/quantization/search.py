"""The search for the minimum-cost assignment of precisions whose file meets the required SNR."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opt_tool.quantization.accuracy import Accuracy
from opt_tool.quantization.assignment import AssignmentProgram
from opt_tool.quantization.candidates import Assignment
from opt_tool.quantization.progress import ProgressFactory
from opt_tool.transforms.quantization.layers import Precision

_TARGET_TRIAL_COUNT = 6
_MAX_TRIAL_COUNT = 12
"""The search continues beyond `_TARGET_TRIAL_COUNT` only while no trial has been accepted."""
_CONVERGENCE_RATIO = 0.9
"""The search stops once measured / allowed noise or accepted / rejected budget is in [0.9, 1]."""
_ALL_FLOAT_BUDGET_FACTOR = 4.0
"""Multiplies a noise budget that is too small to quantize any layer."""


class Trial(NamedTuple):
    assignment: Assignment
    held_out_accuracy: Accuracy
    tuning_accuracy: Accuracy

    @property
    def noise_ratio(self) -> float:
        """The maximum over both sample sets, since the held-out set can underestimate the noise."""
        return max(self.held_out_accuracy.noise_ratio, self.tuning_accuracy.noise_ratio)


def search_assignment(
    program: AssignmentProgram,
    max_noise_ratio: float,
    measure_assignment: Callable[[Assignment], Trial],
    create_progress: ProgressFactory,
) -> Trial:
    """Return the lowest-cost trial within `max_noise_ratio`, or else the most accurate trial.

    Each measurement corrects the noise budget by the ratio of the allowed to the measured noise.
    """
    trials_by_precisions: dict[tuple[Precision, ...], Trial] = {}
    accepted_trial: Trial | None = None
    noise_budget, accepted_budget, rejected_budget = max_noise_ratio, 0.0, math.inf
    unconstrained_assignment, unconstrained_noise = program.select_assignment(math.inf)
    with create_progress("searching", _TARGET_TRIAL_COUNT) as progress_bar:
        for trial_count in range(1, _MAX_TRIAL_COUNT + 1):
            assignment, predicted_noise = program.select_assignment(noise_budget)
            precisions = tuple(assignment.values())
            if all(precision == Precision.FLOAT for precision in precisions):
                accepted_budget, budget_factor = noise_budget, _ALL_FLOAT_BUDGET_FACTOR
            else:
                trial = trials_by_precisions[precisions] = trials_by_precisions.get(
                    precisions
                ) or measure_assignment(assignment)
                budget_factor = max_noise_ratio / max(trial.noise_ratio, 1e-30)
                if budget_factor >= 1:
                    accepted_trial, accepted_budget = trial, noise_budget
                else:
                    noise_budget = rejected_budget = predicted_noise
            progress_bar.update()
            is_converged = (
                accepted_budget >= min(_CONVERGENCE_RATIO * rejected_budget, unconstrained_noise)
                or 1 <= budget_factor <= 1 / _CONVERGENCE_RATIO
            )
            is_trial_limit_reached = accepted_trial and trial_count >= _TARGET_TRIAL_COUNT
            if is_converged or noise_budget == 0 or is_trial_limit_reached:
                break
            noise_budget *= min(max(budget_factor * math.sqrt(_CONVERGENCE_RATIO), 0.1), 10)
            if not accepted_budget < noise_budget < rejected_budget:
                noise_budget = math.sqrt(accepted_budget * rejected_budget)
    if not trials_by_precisions:
        return measure_assignment(unconstrained_assignment)
    return accepted_trial or min(
        trials_by_precisions.values(), key=lambda trial: trial.held_out_accuracy.noise_ratio
    )
