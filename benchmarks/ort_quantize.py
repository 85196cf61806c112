"""ONNX Runtime's static quantizer as a command: ort_quantize.py INPUT OUTPUT CALIBRATION.npz

Writes a QDQ model with int8 activations and per-channel int8 weights, after the recommended
preprocessing.
"""

import sys

import numpy as np
import onnx
from onnxruntime import quantization

MIN_OPSET_VERSION = 13  # for per-channel scales


class SampleReader(quantization.CalibrationDataReader):
    def __init__(self, calibration_path: str) -> None:
        arrays = dict(np.load(calibration_path))
        self._samples = (
            dict(zip(arrays, sample_arrays)) for sample_arrays in zip(*arrays.values())
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


if __name__ == "__main__":
    input_path, output_path, calibration_path = sys.argv[1:]
    model = onnx.load(input_path)
    if any(not opset.domain and opset.version < MIN_OPSET_VERSION for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, MIN_OPSET_VERSION)
    onnx.save(model, output_path)
    quantization.quant_pre_process(output_path, output_path, skip_symbolic_shape=True)
    quantization.quantize_static(
        output_path, output_path, SampleReader(calibration_path), per_channel=True
    )
