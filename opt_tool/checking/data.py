"""Inputs for the check: user-provided arrays, or seeded data that the original model accepts."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Attribute

from opt_tool.checking.runners import ModelRunner, NamedValues, RunError
from opt_tool.dialects.core.diagnostics import (
    CheckError,
    InputError,
    UsageError,
    format_unknown_name,
)
from opt_tool.dialects.core.tensors import (
    TensorSpec,
    are_shapes_compatible,
    format_shape,
    get_tensor_spec,
    is_float,
)
from opt_tool.dialects.onnx.types import OptType, SeqType
from opt_tool.dialects.signature import Port
from opt_tool.transforms.input_shapes import convert_to_input_dtype

type Shapes = dict[str, tuple[int, ...]]

_INPUTS_HINT = "specify inputs with --check-inputs FILE.npz, or sizes with --input-shape"
_MAX_INPUT_ELEMENTS = 1 << 23


class _DynamicSizes(NamedTuple):
    batch_size: int
    base_size: int
    size_step: int  # the size difference between consecutive symbols


# Odd and unequal sizes detect the most errors, so they are tried first. Later entries are for
# networks with strides, windows or audio frames, and the last entries for dimensions that must be
# equal to the batch size or at most 4.
_SIZE_CANDIDATES = (
    _DynamicSizes(2, 33, 6),
    _DynamicSizes(1, 64, 32),
    _DynamicSizes(2, 32, 32),
    _DynamicSizes(1, 48, 16),
    _DynamicSizes(3, 32, 0),
    *(
        _DynamicSizes(batch_size, size, 0)
        for size in (64, 128, 224, 256, 512)
        for batch_size in (1, 2)
    ),
    *(_DynamicSizes(1, size, 0) for size in (16, 8, 4096, 16000)),
    *(_DynamicSizes(size, size, 0) for size in (3, 2, 4, 1)),
    _DynamicSizes(1, 3, 0),
)


class _ValueRanges(NamedTuple):
    min_float: float
    integer_range: range
    uses_full_byte_range: bool  # 8-bit inputs are mostly pixels or quantized values


# Ordered by decreasing width. The narrower ranges are valid inputs for square roots, indices, masks
# and divisors.
_RANGE_CANDIDATES = (
    _ValueRanges(-1.0, range(10), True),
    _ValueRanges(-1.0, range(2), True),
    _ValueRanges(0.05, range(2), False),
    _ValueRanges(0.05, range(1, 3), False),
    _ValueRanges(0.05, range(1, 2), False),
    _ValueRanges(0.05, range(1), False),
)


class Sample(NamedTuple):
    inputs: NamedValues
    outputs: NamedValues


def read_npz(path: Path) -> NamedValues:
    from zipfile import BadZipFile
    from zlib import error as ZlibError

    try:
        archive = np.load(path)
        if not isinstance(archive, np.lib.npyio.NpzFile):
            raise ValueError
        with archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from error
    except (ValueError, EOFError, BadZipFile, ZlibError) as error:
        raise InputError(f"'{path}' is not an .npz file of named, non-object arrays") from error


def validate_inputs(
    inputs: NamedValues, ports: Sequence[Port], *, is_permuted: bool = False
) -> NamedValues:
    """Validate the names and shapes of `inputs`, and convert them to the dtypes of `ports`.

    If `is_permuted`, `inputs` are in the compiled axis order, otherwise in the original order.
    """
    port_names = [port.name for port in ports]
    if not isinstance(inputs, Mapping):
        raise UsageError(f"inputs must be a dict of arrays by name, got {type(inputs).__name__}")
    if unknown_names := inputs.keys() - port_names:
        raise InputError(format_unknown_name("input", min(unknown_names, key=str), port_names))
    converted_inputs = {}
    for port in ports:
        if port.name not in inputs:
            raise InputError(f"no value is given for the input '{port.name}'")
        value, spec, shape = inputs[port.name], get_tensor_spec(port.value.type), port.shape
        if spec is not None:
            try:
                value = convert_to_input_dtype(np.asarray(value), spec.dtype, port.name)
            except ValueError:
                raise InputError(f"input '{port.name}' is not an array") from None
            if shape is not None:
                shape = (
                    tuple(shape[axis] for axis in port.perm)
                    if is_permuted
                    else port.permute_to_original_order(shape)
                )
            if not are_shapes_compatible(shape, value.shape):
                expected_shape, actual_shape = format_shape(shape), format_shape(value.shape)
                raise InputError(
                    f"input '{port.name}' must have shape {expected_shape}, not {actual_shape}"
                )
        converted_inputs[port.name] = value
    return converted_inputs


def generate_samples(
    reference_runner: ModelRunner, ports: Sequence[Port], fixed_inputs: NamedValues
) -> tuple[list[Sample], bool]:
    """Return samples that `reference_runner` accepts, and `has_single_shape`.

    `has_single_shape` is true if `ports` are dynamic but `reference_runner` accepts only one of the
    candidate shapes. `fixed_inputs` overrides the seeded data.
    """
    shape_candidates: list[Shapes] = []
    for dynamic_sizes in _SIZE_CANDIDATES:
        if (shapes := _choose_shapes(ports, dynamic_sizes)) not in shape_candidates:
            shape_candidates.append(shapes)
    expected_sample_count = min(len(shape_candidates), 2)
    max_element_count = max(
        _MAX_INPUT_ELEMENTS, 2 * _count_elements(_choose_shapes(ports, _DynamicSizes(1, 1, 0)))
    )
    samples: list[Sample] = []
    run_errors: list[RunError] = []
    for shapes in shape_candidates:
        if len(samples) < expected_sample_count and _count_elements(shapes) <= max_element_count:
            try:
                samples.append(_select_sample(reference_runner, ports, shapes, fixed_inputs))
            except RunError as error:
                run_errors.append(error)
    if not samples:
        raise CheckError(
            f"the original fails to run on seeded data ({run_errors[0]}); {_INPUTS_HINT}"
        )
    has_single_shape = len(samples) < expected_sample_count
    negated_samples = _run_with_negated_booleans(reference_runner, samples[0].inputs)
    return samples + negated_samples, has_single_shape


def _run_with_negated_booleans(reference_runner: ModelRunner, inputs: NamedValues) -> list[Sample]:
    """Run `reference_runner` with the boolean `inputs` negated, to cover both branches of an If."""
    negated_booleans = {
        name: np.asarray(~value)
        for name, value in inputs.items()
        if getattr(value, "dtype", None) == np.bool_
    }
    negated_inputs = {**inputs, **negated_booleans}
    try:
        return (
            [Sample(negated_inputs, reference_runner.run_in_original_order(negated_inputs))]
            if negated_booleans
            else []
        )
    except RunError:
        return []


def _count_elements(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _get_element_spec(value_type: Attribute) -> TensorSpec | None:
    while isinstance(value_type, SeqType | OptType):
        value_type = value_type.element
    return get_tensor_spec(value_type)


def _choose_shapes(ports: Sequence[Port], dynamic_sizes: _DynamicSizes) -> Shapes:
    """Return a static shape for each of `ports`, with dynamic dimensions from `dynamic_sizes`.

    Dimensions with the same name get the same size, as do unnamed dimensions on the same axis.
    """
    size_by_symbol: dict[str | int, int] = {}
    shape_by_input_name, symbol_count = {}, 0
    for port in ports:
        spec = _get_element_spec(port.value.type)
        declared_shape = port.shape if port.shape is not None else spec and spec.shape
        if declared_shape is None and isinstance(port.value.type, SeqType):
            declared_shape = (None,)
        if declared_shape is None:
            raise CheckError(f"cannot generate a value for the input '{port.name}'; {_INPUTS_HINT}")
        symbols = [port.dim_names.get(axis, axis) for axis in range(len(declared_shape))]
        for axis, symbol in enumerate(symbols):
            if declared_shape[axis] is None and symbol not in size_by_symbol:
                size_by_symbol[symbol] = (
                    dynamic_sizes.base_size + symbol_count % 3 * dynamic_sizes.size_step
                    if axis
                    else dynamic_sizes.batch_size
                )
                symbol_count += axis > 0
        shape = [
            size_by_symbol[dim_symbol] if dim is None else dim
            for dim, dim_symbol in zip(declared_shape, symbols)
        ]
        shape_by_input_name[port.name] = port.permute_to_original_order(shape)
    return shape_by_input_name


def _select_sample(
    reference_runner: ModelRunner, ports: Sequence[Port], shapes: Shapes, fixed_inputs: NamedValues
) -> Sample:
    """Return the generated sample with the fewest non-finite elements, since NaNs hide errors."""
    samples, run_errors = [], []
    for generated_inputs in _generate_inputs(ports, shapes):
        inputs = {**generated_inputs, **fixed_inputs}
        try:
            samples.append(Sample(inputs, reference_runner.run_in_original_order(inputs)))
        except RunError as error:
            run_errors.append(error)
            continue
        if not count_non_finite_elements(samples[-1]):
            break
    if not samples:
        raise run_errors[0]
    return min(samples, key=count_non_finite_elements)


def count_non_finite_elements(sample: Sample) -> int:
    output_arrays = (value for value in sample.outputs.values() if isinstance(value, np.ndarray))
    return sum(
        int((~np.isfinite(array)).sum()) for array in output_arrays if array.dtype.kind == "f"
    )


def _generate_inputs(ports: Sequence[Port], shapes: Shapes) -> Iterator[NamedValues]:
    specs = [_get_element_spec(port.value.type) for port in ports]
    has_integers = any(spec and spec.dtype.kind in "iu" for spec in specs)
    for value_ranges in _RANGE_CANDIDATES if has_integers else _RANGE_CANDIDATES[1:3]:
        rng = np.random.default_rng(0)
        yield {
            port.name: _generate_value(port.value.type, shapes[port.name], value_ranges, rng)
            for port in ports
        }


def _generate_value(
    value_type: Attribute,
    shape: tuple[int, ...],
    value_ranges: _ValueRanges,
    rng: np.random.Generator,
) -> Any:
    if isinstance(value_type, OptType):
        return _generate_value(value_type.element, shape, value_ranges, rng)
    if isinstance(value_type, SeqType):
        return [_generate_value(value_type.element, shape, value_ranges, rng) for _ in range(3)]
    spec = get_tensor_spec(value_type)
    if spec is None:
        raise CheckError(f"cannot generate a value of type {value_type}")
    dtype = spec.dtype
    if is_float(dtype) or dtype.kind == "c":
        return np.asarray(rng.uniform(value_ranges.min_float, 1.0, shape)).astype(dtype)
    integer_range = range(2) if dtype.kind == "b" else value_ranges.integer_range
    if dtype.kind in "iu" and dtype.itemsize == 1 and value_ranges.uses_full_byte_range:
        integer_range = range(256)
    random_integers = np.asarray(rng.integers(integer_range.start, integer_range.stop, shape))
    return (random_integers.astype(str) if dtype.kind == "O" else random_integers).astype(dtype)
