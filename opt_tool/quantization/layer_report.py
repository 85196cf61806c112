"""Describes each layer's precision, its error, and the reason if it is not quantized."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.traits import HasWeights, has_trait
from opt_tool.quantization.accuracy import convert_noise_ratio_to_db
from opt_tool.quantization.calibration import CalibrationResult
from opt_tool.quantization.candidates import Assignment, Candidates
from opt_tool.quantization.sensitivity import Sensitivities, compute_relative_error
from opt_tool.quantization.summary import Summary
from opt_tool.transforms.quantization import float16, layers
from opt_tool.transforms.quantization.layers import Precision

_NO_COST_REDUCTION_REASON = "quantizing it would not significantly reduce the latency or the size"


def _create_layer_row(layer: Layer, precision: str) -> Summary:
    layer_row: Summary = {"node": get_node_name(layer), "kind": layer.kind, "precision": precision}
    if (weights := get_constant(next(float16.get_weights(layer), None))) is not None:
        layer_row["weight_count"] = weights.size
    return layer_row


def describe_float16_layers(function: FuncOp) -> list[Summary]:
    layer_rows = []
    for op in function.walk():
        weights = get_constant(next(float16.get_weights(op), None))
        if isinstance(op, Layer) and weights is not None:
            if float16.is_in_float16_range(weights):
                noise_ratio = compute_relative_error(weights, weights.astype("f2") - weights)
                layer_rows.append(
                    _create_layer_row(op, "fp16")
                    | {"weight_snr_db": convert_noise_ratio_to_db(noise_ratio)}
                )
            else:
                reason = "its weights are outside the range of float16"
                layer_rows.append(_create_layer_row(op, "float") | {"reason": reason})
    return layer_rows


def _get_unsupported_reason(op: Operation, candidates: Candidates) -> str | None:
    """Return why `op` has no quantized precision, or None if it has no matrix product."""
    if isinstance(op, Layer) and op.kind in RECURRENT_KINDS:
        return "recurrent layers are not quantized"
    if not has_trait(op, HasWeights):
        return None
    if op in candidates.weight_groups:
        return _NO_COST_REDUCTION_REASON
    if layers.get_weight_constant(op) is None:
        return "it has no float32 constant weights"
    return "its weights are not finite"


def describe_layers(
    function: FuncOp,
    candidates: Candidates,
    calibration: CalibrationResult,
    sensitivities: Sensitivities | None,
    assignment: Assignment,
    unconstrained_assignment: Assignment,
) -> list[Summary]:
    """Return a row for each layer. `unconstrained_assignment` is selected without `min_snr`."""

    def estimate_snr_db(layer: Layer, precision: Precision) -> float | None:
        """Return the lowest output SNR if only `layer` had `precision`."""
        if sensitivities is None or precision == Precision.FLOAT:
            return None
        noise_ratio = sensitivities.get_activation_noise(layer, precision)
        if weight_group := candidates.weight_groups.get(layer):
            noise_ratio += sensitivities.noise_by_weight_format[
                weight_group, precision.weight_format
            ]
        return convert_noise_ratio_to_db(noise_ratio)

    layer_rows = []
    for op in function.walk():
        if not isinstance(op, Layer):
            continue
        if op not in assignment:
            if reason := _get_unsupported_reason(op, candidates):
                layer_rows.append(_create_layer_row(op, "float") | {"reason": reason})
            continue
        precision, preferred_precision = assignment[op], unconstrained_assignment[op]
        layer_row = _create_layer_row(op, precision) | {"snr_db": estimate_snr_db(op, precision)}
        if (weight_group := candidates.weight_groups.get(op)) and precision != Precision.FLOAT:
            dequantized_matrix = calibration.weights[
                weight_group, precision.weight_format
            ].dequantize_matrix()
            noise_ratio = compute_relative_error(
                weight_group.matrix, dequantized_matrix - weight_group.matrix
            )
            layer_row["weight_snr_db"] = convert_noise_ratio_to_db(noise_ratio)
        if preferred_precision not in (precision, Precision.FLOAT):
            layer_row["rejected_precision"] = preferred_precision
            layer_row["rejected_snr_db"] = estimate_snr_db(op, preferred_precision)
            layer_row["reason"] = (
                f"{preferred_precision} in this or adjacent layers would reduce the SNR"
                " below --min-snr"
            )
        elif precision == Precision.FLOAT:
            layer_row["reason"] = _NO_COST_REDUCTION_REASON
        layer_rows.append(layer_row)
    return layer_rows
