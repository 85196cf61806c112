"""Check a compiled model against the original's results.

A check of a file returns the feeds that passed, with the compiled model's names and axis order.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from models import Arrays
from numpy.typing import NDArray
from process import BenchmarkError
from runtimes import LiteRTModel, LoadedModel, run_onnx

Permutations = dict[str, tuple[int, ...]]

MAX_PERMUTATION_COUNT = 64  # combinations of input permutations to try


@dataclass(frozen=True)
class Boundary:
    input_permutations: Permutations
    output_permutations: Permutations


@dataclass(frozen=True)
class Reference:
    feeds: Arrays
    expected_outputs: Arrays
    tolerance: float


def check_model(path: Path, reference: Reference, boundary: Boundary | None = None) -> Arrays:
    """Check the file `path`, which has the original names and the axis orders of `boundary`."""
    feeds, expected_outputs = reference.feeds, reference.expected_outputs
    if boundary is not None:
        feeds, expected_outputs = (
            _permute_arrays(feeds, boundary.input_permutations),
            _permute_arrays(expected_outputs, boundary.output_permutations),
        )
    actual_outputs = (
        LiteRTModel(path).run_inference(feeds)
        if path.suffix == ".tflite"
        else run_onnx(path, feeds)
    )
    _compare_outputs(actual_outputs, expected_outputs, reference.tolerance)
    return feeds


def check_runtime(load_model: Callable[[], LoadedModel], reference: Reference) -> None:
    """Check the outputs of the model that `load_model` returns against `reference`."""
    actual_outputs = load_model().run_inference(reference.feeds)
    _compare_outputs(actual_outputs, reference.expected_outputs, reference.tolerance)


def _compare_outputs(actual_outputs: Arrays, expected_outputs: Arrays, tolerance: float) -> None:
    if actual_outputs.keys() != expected_outputs.keys():
        raise BenchmarkError(
            f"outputs are {sorted(actual_outputs)}, expected {sorted(expected_outputs)}"
        )
    for name, expected_array in expected_outputs.items():
        actual_array = actual_outputs[name]
        if (actual_array.shape, actual_array.dtype) != (expected_array.shape, expected_array.dtype):
            raise BenchmarkError(
                f"output {name} is {actual_array.dtype}{actual_array.shape}, "
                f"expected {expected_array.dtype}{expected_array.shape}"
            )
        if not _are_arrays_close(actual_array, expected_array, tolerance):
            raise BenchmarkError(f"output {name} exceeds the tolerance {tolerance}")


def check_any_permutation(path: Path, reference: Reference) -> Arrays:
    """Check a .tflite file with unknown changes to its names, types and axis orders.

    It passes if any permutation of its input and output axes gives the expected values.
    """
    model = LiteRTModel(path)
    output_name_mapping = _match_names(model.outputs, reference.expected_outputs)
    if missing_names := reference.expected_outputs.keys() - output_name_mapping.values():
        raise BenchmarkError(
            f"the compiled model has no output for {', '.join(sorted(missing_names))}"
        )
    candidates_by_input = {}
    for compiled_name, original_name in _match_names(model.inputs, reference.feeds).items():
        input_details = model.inputs[compiled_name]
        array = reference.feeds[original_name].astype(input_details["dtype"])
        candidates_by_input[compiled_name] = list(
            _iterate_permutations(array, tuple(input_details["shape"]))
        )

    failure_reason = "no permutation of the feeds has the compiled model's input shapes"
    for arrays in itertools.islice(
        itertools.product(*candidates_by_input.values()), MAX_PERMUTATION_COUNT
    ):
        feeds = {
            name: array.copy() for name, array in zip(candidates_by_input, arrays, strict=True)
        }
        actual_outputs = model.run_inference(feeds)
        for compiled_name, original_name in output_name_mapping.items():
            actual_array, expected_array = (
                actual_outputs[compiled_name],
                reference.expected_outputs[original_name],
            )
            candidate_arrays = _iterate_permutations(expected_array, actual_array.shape)
            if not any(
                _are_arrays_close(actual_array, candidate_array, reference.tolerance)
                for candidate_array in candidate_arrays
            ):
                mismatch_kind = "values" if actual_array.size == expected_array.size else "shape"
                failure_reason = f"incorrect {mismatch_kind} in output {original_name}"
                break
        else:
            return feeds
    raise BenchmarkError(failure_reason)


def _permute_arrays(arrays: Arrays, permutations: Permutations) -> Arrays:
    return {name: array.transpose(permutations[name]).copy() for name, array in arrays.items()}


def _are_arrays_close(
    actual_array: NDArray[Any], expected_array: NDArray[Any], tolerance: float
) -> bool:
    if expected_array.dtype.kind != "f":
        return np.array_equal(actual_array, expected_array)
    max_magnitude = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0)
    return np.allclose(
        actual_array, expected_array, rtol=0, atol=tolerance * max_magnitude, equal_nan=True
    )


def _match_names(
    compiled_names: Collection[str], original_names: Collection[str]
) -> dict[str, str]:
    """Map `compiled_names` to `original_names`: ignoring punctuation, and otherwise by index."""

    def strip_punctuation(name: str) -> str:
        return re.sub(r"[\W_]", "", name)

    original_names_by_key = {strip_punctuation(name): name for name in original_names}
    name_mapping = {
        name: original_names_by_key[strip_punctuation(name)]
        for name in compiled_names
        if strip_punctuation(name) in original_names_by_key
    }
    unmatched_compiled_names = [name for name in compiled_names if name not in name_mapping]
    unmatched_original_names = [
        name for name in original_names if name not in name_mapping.values()
    ]
    return name_mapping | dict(
        zip(unmatched_compiled_names, unmatched_original_names, strict=False)
    )


def _iterate_permutations(array: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """Yield each transpose of `array` that has `shape`, ignoring unit axes."""
    squeezed_array, squeezed_shape = array.squeeze(), tuple(size for size in shape if size != 1)
    for permutation in itertools.permutations(range(squeezed_array.ndim)):
        if (candidate_array := squeezed_array.transpose(permutation)).shape == squeezed_shape:
            yield candidate_array.reshape(shape)
