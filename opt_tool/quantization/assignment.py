"""The 0/1 program that selects each layer's precision, minimizing cost within a noise budget."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.quantization.candidates import Assignment, Candidates
from opt_tool.quantization.cost_model import AVX2_COSTS, VNNI_COSTS, CostModel
from opt_tool.quantization.sensitivity import Sensitivities
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision, WeightGroup
from opt_tool.transforms.quantization.parameters import INT4_BLOCK_SIZE, WeightFormat

_SOLVER_OPTIONS = {"output_flag": False, "mip_max_nodes": 200, "mip_rel_gap": 0.005}
_OBJECTIVE_SCALE = 1000
"""Scales the objective coefficients of small layers above the solver's tolerances."""
_LATENCY_AND_SIZE_WEIGHTS = {"int8": (1, 4), "int4": (0.05, 1)}
"""The objective weights by mode. Latency and size are relative to those of the float model.

All int8 precisions have the same size, so in that mode the size term only penalizes float weights.
"""
_AVX2_LATENCY_WEIGHT = 0.4
"""The weight of AVX2 in the latency objective. The weights of AVX2 and VNNI sum to 1."""
_MIN_INT4_LATENCY_LIMIT = 0.8
"""The lower bound of the latency limit in the mode `int4`, relative to the float model."""
_ROW_PARAMETER_BYTES = 4
"""The size of a row's float32 scale. Tensors with the same row count share their zero points."""
_TENSOR_OVERHEAD_BYTES = 256


class _Constraint(NamedTuple):
    coefficients: Mapping[int, float]
    """Keyed by variable index."""
    lower_bound: float
    upper_bound: float


def _estimate_weight_bytes(weight_group: WeightGroup, weight_format: WeightFormat) -> float:
    element_bytes = weight_group.matrix.size * weight_format.bit_width / 8
    if weight_format == WeightFormat.FLOAT32:
        return element_bytes
    if weight_format == WeightFormat.INT4_BLOCKWISE:
        return (
            element_bytes + weight_group.matrix.size / INT4_BLOCK_SIZE * 2 + _TENSOR_OVERHEAD_BYTES
        )
    return element_bytes + len(weight_group.matrix) * _ROW_PARAMETER_BYTES + _TENSOR_OVERHEAD_BYTES


class AssignmentProgram:
    """Has a variable for each layer precision, each weight format and each value conversion.

    The AVX2 latency is limited to that of the float model. In the mode `int4` with `sensitivities`,
    the limit is the int8 latency, because the blockwise kernel is slower than float on AVX2.
    """

    def __init__(
        self,
        function: FuncOp,
        mode: str,
        candidates: Candidates,
        element_counts: Mapping[SSAValue, int],
        sensitivities: Sensitivities | None,
    ):
        self._sensitivities = sensitivities or Sensitivities()
        self._cost_models = [CostModel(costs, element_counts) for costs in (AVX2_COSTS, VNNI_COSTS)]
        self._float_costs = [model.estimate_function_cost(function) for model in self._cost_models]
        self._latency_ratios: list[list[float]] = []
        self._byte_counts: list[float] = []
        self._noise_ratios: list[float] = []
        self._constraints: list[_Constraint] = []
        self._variables_by_layer = {
            layer: {
                precision: self._add_layer_variable(layer, precision) for precision in precisions
            }
            for layer, precisions in candidates.precisions.items()
        }
        for layer, variables_by_precision in self._variables_by_layer.items():
            self._constraints.append(
                _Constraint(dict.fromkeys(variables_by_precision.values(), 1), 1, 1)
            )
            if clamping_user := layers.get_clamping_user(layer):
                self._add_lower_bound(
                    self._get_static_variable(clamping_user),
                    self._get_static_variable(layer),
                    is_equality=True,
                )
        weight_groups = dict.fromkeys(candidates.weight_groups.values())
        for weight_group in weight_groups:
            self._add_weight_group(
                weight_group, is_size_ignored=weight_group in candidates.small_groups
            )
        for value in candidates.get_static_values():
            self._add_conversions(value)
        avx2_latencies, vnni_latencies = np.transpose(self._latency_ratios)
        if mode == "int8" or sensitivities is not None:
            self._add_latency_limit(avx2_latencies, mode)
        latency_weight, size_weight = _LATENCY_AND_SIZE_WEIGHTS[mode]
        float_bytes = sum(
            _estimate_weight_bytes(weight_group, WeightFormat.FLOAT32)
            for weight_group in weight_groups
        )
        weighted_latencies = (
            _AVX2_LATENCY_WEIGHT * avx2_latencies + (1 - _AVX2_LATENCY_WEIGHT) * vnni_latencies
        )
        size_ratios = np.array(self._byte_counts) / max(float_bytes, 1)
        self._objective = _OBJECTIVE_SCALE * (
            latency_weight * weighted_latencies + size_weight * size_ratios
        )

    def _add_variable(
        self,
        estimate_cost: Callable[[CostModel], float] = lambda _: 0,
        byte_count: float = 0,
        noise_ratio: float = 0,
    ) -> int:
        """Add a variable with `estimate_cost`, `byte_count` and `noise_ratio`. Return its index."""
        self._latency_ratios.append(
            [
                estimate_cost(cost_model) / float_cost
                for cost_model, float_cost in zip(self._cost_models, self._float_costs)
            ]
        )
        self._byte_counts.append(byte_count)
        self._noise_ratios.append(noise_ratio)
        return len(self._noise_ratios) - 1

    def _add_layer_variable(self, layer: Layer, precision: Precision) -> int:
        producer = layer.input.owner
        is_fused = isinstance(producer, Layer) and layers.get_clamping_user(producer) is layer
        return self._add_variable(
            lambda cost_model: 0 if is_fused else cost_model.estimate_layer_cost(layer, precision),
            noise_ratio=self._sensitivities.get_activation_noise(layer, precision),
        )

    def _get_static_variable(self, op: object) -> int | None:
        """Return the variable that is 1 if `op` is static. None represents the constant 0."""
        if not isinstance(op, Layer):
            return None
        return self._variables_by_layer.get(op, {}).get(Precision.STATIC)

    def _add_lower_bound(
        self, bound_variable: int | None, *summed_variables: int | None, is_equality: bool = False
    ) -> None:
        """Require `sum(summed_variables) >= bound_variable`, or equality if `is_equality`."""
        coefficients = {variable: 1.0 for variable in summed_variables if variable is not None}
        if bound_variable is not None:
            coefficients[bound_variable] = -1
        if coefficients:
            self._constraints.append(_Constraint(coefficients, 0, 0 if is_equality else math.inf))

    def _add_weight_group(self, weight_group: WeightGroup, *, is_size_ignored: bool) -> None:
        """Require one format for all layers of `weight_group`, to store the weights once."""
        layer_variable_maps = [
            self._variables_by_layer[layer]
            for layer in weight_group.layers
            if layer in self._variables_by_layer
        ]
        weight_formats = dict.fromkeys(
            precision.weight_format
            for variables_by_precision in layer_variable_maps
            for precision in variables_by_precision
        )
        for weight_format in weight_formats:
            format_variable = self._add_variable(
                byte_count=0
                if is_size_ignored
                else _estimate_weight_bytes(weight_group, weight_format),
                noise_ratio=self._sensitivities.noise_by_weight_format.get(
                    (weight_group, weight_format), 0
                ),
            )
            for variables_by_precision in layer_variable_maps:
                precision_variables = [
                    variable
                    for precision, variable in variables_by_precision.items()
                    if precision.weight_format == weight_format
                ]
                self._add_lower_bound(format_variable, *precision_variables, is_equality=True)

    def _add_conversions(self, value: SSAValue) -> None:
        """Require a conversion of `value` between a static and a float producer or user."""
        quantize_variable, dequantize_variable = (
            self._add_variable(
                lambda cost_model: cost_model.estimate_conversion_cost(value),
                _TENSOR_OVERHEAD_BYTES,
                noise_ratio,
            )
            for noise_ratio in (self._sensitivities.noise_by_static_value.get(value, 0), 0)
        )
        producer_variable = self._get_static_variable(value.owner)
        user_variables = (self._get_static_variable(use.operation) for use in value.uses)
        for user_variable in dict.fromkeys(user_variables):
            self._add_lower_bound(user_variable, quantize_variable, producer_variable)
            self._add_lower_bound(producer_variable, dequantize_variable, user_variable)

    def _add_latency_limit(self, latency_ratios: Any, mode: str) -> None:
        """Limit the sum of `latency_ratios`, which has an element for each variable."""
        float_latency = int8_latency = 0.0
        for variables_by_precision in self._variables_by_layer.values():
            latencies_by_precision = {
                precision: latency_ratios[index]
                for precision, index in variables_by_precision.items()
            }
            float_latency += latencies_by_precision[Precision.FLOAT]
            int8_latency += min(
                latencies_by_precision.get(precision, math.inf)
                for precision in (Precision.FLOAT, Precision.DYNAMIC)
            )
        max_latency = float_latency
        if mode == "int4":  # layers without variables contribute 1 - float_latency
            max_latency = max(int8_latency, _MIN_INT4_LATENCY_LIMIT - (1 - float_latency))
        coefficients = {
            index: _OBJECTIVE_SCALE * ratio for index, ratio in enumerate(latency_ratios) if ratio
        }
        self._constraints.append(_Constraint(coefficients, 0, _OBJECTIVE_SCALE * max_latency + 1))

    def select_assignment(self, noise_budget: float) -> tuple[Assignment, float]:
        """Return the minimum-cost assignment within `noise_budget`, and its predicted noise."""
        import highspy

        solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in _SOLVER_OPTIONS.items():
            solver.setOptionValue(option, value)
        variable_count, noise_ratios = len(self._objective), np.array(self._noise_ratios)
        variable_indices = np.arange(variable_count, dtype=np.int32)
        budget_fractions = noise_ratios / max(noise_budget, 1e-300)
        upper_bounds = (budget_fractions <= 1).astype(float)
        solver.addVars(variable_count, np.zeros(variable_count), upper_bounds)
        solver.changeColsCost(variable_count, variable_indices, self._objective)
        is_integer = np.ones(variable_count, np.uint8)
        solver.changeColsIntegrality(variable_count, variable_indices, is_integer)
        budget_coefficients = {
            index: fraction
            for index, fraction in enumerate(budget_fractions)
            if 1e-7 < fraction <= 1
        }
        for coefficients, *bounds in (*self._constraints, _Constraint(budget_coefficients, 0, 1)):
            constraint_indices = np.array(list(coefficients), np.int32)
            solver.addRow(
                *bounds,
                len(constraint_indices),
                constraint_indices,
                np.array([*coefficients.values()], float),
            )
        solver.run()
        solution = solver.getSolution()
        if not solution.value_valid:
            return dict.fromkeys(self._variables_by_layer, Precision.FLOAT), 0.0
        is_selected = np.array(solution.col_value) > 0.5
        assignment = {
            layer: next(
                precision
                for precision, index in variables_by_precision.items()
                if is_selected[index]
            )
            for layer, variables_by_precision in self._variables_by_layer.items()
        }
        return assignment, float(noise_ratios[is_selected].sum())
