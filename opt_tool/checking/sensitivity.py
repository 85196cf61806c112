"""Input sensitivity of the outputs.

A trained network may return a constant output for random inputs, such as zero boxes. A comparison
on such inputs detects few errors, so samples that affect the outputs are added.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from xdsl.dialects.func import FuncOp

from opt_tool.checking.comparison import find_differences
from opt_tool.checking.data import Sample, count_non_finite_elements
from opt_tool.checking.runners import ModelRunner, NamedValues, RunError
from opt_tool.checking.tolerances import Tolerances
from opt_tool.dialects import signature
from opt_tool.dialects.core.tensors import Array, is_float
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait

_VARIANT_CONFIGS = ((1, 4), (1, 16), (8, 8), (255, 8))
"""(gain, patch width) pairs. A variant scales the input by the gain, and is constant per patch."""
_MAX_PERTURBED_INPUT_COUNT = 4


def add_sensitive_samples(
    reference_runner: ModelRunner,
    function: FuncOp,
    samples: Sequence[Sample],
    tolerances: Tolerances,
) -> tuple[list[Sample], list[str]]:
    """Return `samples` plus sensitive variants, and the names of the still insensitive outputs."""
    extended_samples, insensitive_outputs = list(samples), list[str]()
    for input_name, output_names in _group_outputs_by_largest_input(function, samples[0].inputs):
        insensitive_in_all_samples = set(output_names)
        for sample in samples:
            insensitive_in_sample = output_names - _find_sensitive_outputs(
                reference_runner, sample, input_name, tolerances
            )
            for variant in (
                _generate_variants(reference_runner, sample, input_name)
                if insensitive_in_sample
                else ()
            ):
                if sensitive_outputs := insensitive_in_sample & _find_sensitive_outputs(
                    reference_runner, variant, input_name, tolerances
                ):
                    extended_samples.append(variant)
                    if not (insensitive_in_sample := insensitive_in_sample - sensitive_outputs):
                        break
            insensitive_in_all_samples &= insensitive_in_sample
        insensitive_outputs += sorted(insensitive_in_all_samples)
    return extended_samples, insensitive_outputs


def _get_float_inputs(inputs: NamedValues) -> dict[str, Array]:
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, np.ndarray) and is_float(value.dtype)
    }


def _group_outputs_by_largest_input(
    function: FuncOp, inputs: NamedValues
) -> list[tuple[str, set[str]]]:
    """Group the outputs of `function` by the largest of the float `inputs` that they depend on."""
    float_inputs = _get_float_inputs(inputs)
    largest_input_by_value = {
        port.value: (float_inputs[port.name].size, port.name)
        for port in signature.get_inputs(function)
        if port.name in float_inputs
    }
    for op in function.body.block.ops:
        data_ops = (
            nested_op for nested_op in op.walk() if not has_trait(nested_op, ReadsShapeOnly)
        )
        if candidate_inputs := [
            largest_input_by_value[operand]
            for data_op in data_ops
            for operand in data_op.operands
            if operand in largest_input_by_value
        ]:
            largest_input_by_value.update(dict.fromkeys(op.results, max(candidate_inputs)))
    outputs_by_input = defaultdict[tuple[int, str], set[str]](set)
    for port in signature.get_outputs(function):
        if port.value in largest_input_by_value and 0 not in (port.shape or ()):
            outputs_by_input[largest_input_by_value[port.value]].add(port.name)
    return [
        (size_and_name[1], outputs_by_input[size_and_name])
        for size_and_name in sorted(outputs_by_input, reverse=True)[:_MAX_PERTURBED_INPUT_COUNT]
    ]


def _find_sensitive_outputs(
    reference_runner: ModelRunner, sample: Sample, input_name: str, tolerances: Tolerances
) -> set[str]:
    """Return the outputs that change beyond their tolerance when the input `input_name` changes."""
    x = sample.inputs[input_name]
    perturbed_input = (
        (np.random.default_rng(1).permutation(x.ravel()) / 2).astype(x.dtype).reshape(x.shape)
    )
    try:
        outputs = reference_runner.run_in_original_order(
            {**sample.inputs, input_name: perturbed_input}
        )
    except RunError:
        return set(sample.outputs)
    return set(find_differences(sample.outputs, outputs, tolerances))


def _generate_variants(
    reference_runner: ModelRunner, sample: Sample, input_name: str
) -> Iterator[Sample]:
    float_inputs = _get_float_inputs(sample.inputs)
    x = float_inputs.pop(input_name)
    # The other float inputs may be masks; an all-ones mask has no effect.
    input_overrides = (
        [{other_name: np.ones_like(float_inputs[other_name]) for other_name in float_inputs}]
        if float_inputs
        else []
    )
    for gain, patch_width in _VARIANT_CONFIGS:
        patch_indices = np.ix_(
            *(
                np.arange(size) // (patch_width if size >= 4 * patch_width else 1)
                for size in x.shape
            )
        )
        input_overrides.append({input_name: np.asarray(x[patch_indices] * gain).astype(x.dtype)})
    for input_override in input_overrides:
        inputs = {**sample.inputs, **input_override}
        with suppress(RunError):
            variant = Sample(inputs, reference_runner.run_in_original_order(inputs))
            if count_non_finite_elements(variant) <= count_non_finite_elements(sample):
                yield variant


def is_output_unstable(
    reference_runner: ModelRunner, sample: Sample, output_name: str, tolerances: Tolerances
) -> bool:
    """Whether a 1 ULP change of `sample.inputs` makes `output_name` exceed its tolerance."""
    perturbed_inputs = {
        name: np.asarray(np.nextafter(value, 2 * value))
        for name, value in sample.inputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    try:
        outputs = reference_runner.run_in_original_order({**sample.inputs, **perturbed_inputs})
    except RunError:
        return False
    return output_name in find_differences(sample.outputs, outputs, tolerances)
