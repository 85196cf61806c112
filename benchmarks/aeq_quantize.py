"""ai-edge-quantizer as a command: aeq_quantize.py INPUT OUTPUT [CALIBRATION.npz]

Applies the static int8 recipe if CALIBRATION.npz is given, otherwise the dynamic-range recipe.
"""

import sys

import numpy as np
from ai_edge_quantizer import quantizer, recipe

if __name__ == "__main__":
    input_path, output_path, *calibration_paths = sys.argv[1:]
    if calibration_paths:
        arrays = dict(np.load(calibration_paths[0]))
        samples = [dict(zip(arrays, sample_arrays)) for sample_arrays in zip(*arrays.values())]
        model_quantizer = quantizer.Quantizer(input_path, recipe.static_wi8_ai8())
        quantization_result = model_quantizer.quantize(
            model_quantizer.calibrate({"serving_default": samples})
        )
    else:
        quantization_result = quantizer.Quantizer(input_path, recipe.dynamic_wi8_afp32()).quantize()
    quantization_result.export_model(output_path)
