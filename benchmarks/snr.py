"""The signal-to-noise ratio of a .tflite file, against the original on ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
from models import Arrays
from numpy.typing import NDArray
from process import BenchmarkError
from runtimes import LiteRTModel, create_onnx_session
from verify import Boundary

MAX_SNR_DB = 200.0

Samples = list[tuple[Arrays, Arrays]]  # the inputs and the expected outputs, in ONNX order


def compute_expected_outputs(model_path: Path) -> Samples:
    session = create_onnx_session(model_path)
    output_names = [output.name for output in session.get_outputs()]
    arrays = dict(np.load(model_path.with_suffix(".evaluation.npz")))
    sample_feeds = (
        dict(zip(arrays, sample_arrays)) for sample_arrays in zip(*arrays.values(), strict=True)
    )
    return [(feeds, dict(zip(output_names, session.run(None, feeds)))) for feeds in sample_feeds]


def measure_snr(tflite_path: Path, boundary: Boundary, samples: Samples) -> tuple[float, Arrays]:
    """Return the minimum SNR in dB over the outputs of `tflite_path`, evaluated on `samples`.

    Also returns the last sample's inputs, converted to the file's layout and dtype.
    """
    model = LiteRTModel(tflite_path)
    energies_by_output = {
        name: np.zeros(2) for name in boundary.output_permutations
    }  # signal, noise
    for inputs, expected_outputs in samples:
        feeds = {
            name: _quantize_input(
                array.transpose(boundary.input_permutations[name]), model.inputs[name]
            )
            for name, array in inputs.items()
        }
        actual_outputs = model.run_inference(feeds)
        for name, array in expected_outputs.items():
            expected_array = array.transpose(boundary.output_permutations[name]).astype(np.float64)
            actual_array = _dequantize_output(actual_outputs[name], model.outputs[name])
            if actual_array.shape != expected_array.shape:
                raise BenchmarkError(
                    f"{name} has shape {actual_array.shape}, expected {expected_array.shape}"
                )
            energies_by_output[name] += (
                np.square(expected_array).sum(),
                np.square(actual_array - expected_array).sum(),
            )
    if not np.isfinite(list(energies_by_output.values())).all():
        raise BenchmarkError(f"an output of {tflite_path.name} contains NaN or infinity")
    snrs_db = [
        10 * np.log10(signal_energy / noise_energy)
        for signal_energy, noise_energy in energies_by_output.values()
        if noise_energy
    ]
    return float(min([*snrs_db, MAX_SNR_DB])), feeds


def _quantize_input(array: NDArray[Any], tensor_details: dict[str, Any]) -> NDArray[Any]:
    scale, zero_point = tensor_details["quantization"]
    if scale and array.dtype.kind == "f":
        integer_info = np.iinfo(tensor_details["dtype"])
        array = np.clip(np.rint(array / scale) + zero_point, integer_info.min, integer_info.max)
    return array.astype(tensor_details["dtype"], order="C")


def _dequantize_output(array: NDArray[Any], tensor_details: dict[str, Any]) -> NDArray[Any]:
    scale, zero_point = tensor_details["quantization"]
    return (array.astype(np.float64) - zero_point) * (scale or 1)
