"""The commands that convert a trained model to a quantized .tflite file, for each tool."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
from process import measure_command
from tools import ToolConfig, read_reported_boundary
from verify import Boundary


@dataclass(frozen=True)
class QuantizationJob:
    config: ToolConfig
    model_path: Path
    float_model_path: Path  # opt-tool's float .tflite file, which is the input of ai-edge-quantizer
    min_snr_db: float | None

    @property
    def calibration_path(self) -> Path:
        return self.model_path.with_suffix(".calibration.npz")


@dataclass(frozen=True)
class Quantizer:
    name: str
    quantize_model: Callable[
        [QuantizationJob, Path], Boundary
    ]  # writes the quantized model to its Path argument
    is_opt_tool: bool = False


def compile_model(
    job: QuantizationJob, source_path: Path, output_path: Path, *options: object
) -> Boundary:
    command = [
        *job.config.opt_tool_command,
        source_path,
        "--pass",
        "layout-nhwc",
        "-o",
        output_path,
    ]
    measure_command([*command, *options, "--report", output_path.with_name("report.json")])
    return read_reported_boundary(output_path)


def _quantize_with_calibration(job: QuantizationJob, output_path: Path) -> Boundary:
    options = ["--quantize", "int8", "--calibration", job.calibration_path]
    if job.min_snr_db is not None:
        options.append(f"--min-snr={job.min_snr_db}")
    return compile_model(job, job.model_path, output_path, *options)


def _quantize_without_calibration(job: QuantizationJob, output_path: Path) -> Boundary:
    return compile_model(job, job.model_path, output_path, "--quantize", "int8")


def _run_aeq(job: QuantizationJob, output_path: Path, *calibration_paths: Path) -> Boundary:
    python_path = peers.get_program_path(
        job.config.peers_directory, peers.AI_EDGE_QUANTIZER_ENVIRONMENT, "python"
    )
    script_path = Path(__file__).with_name("aeq_quantize.py")
    measure_command(
        [python_path, script_path, job.float_model_path, output_path, *calibration_paths]
    )
    return read_reported_boundary(job.float_model_path)


def _run_aeq_static(job: QuantizationJob, output_path: Path) -> Boundary:
    input_permutations = read_reported_boundary(job.float_model_path).input_permutations
    permuted_arrays = {
        name: np.ascontiguousarray(
            array.transpose(0, *(axis + 1 for axis in input_permutations[name]))
        )
        for name, array in np.load(job.calibration_path).items()
    }
    permuted_calibration_path = output_path.with_name("calibration.npz")
    np.savez(permuted_calibration_path, **permuted_arrays)
    return _run_aeq(job, output_path, permuted_calibration_path)


def _run_ort_static(job: QuantizationJob, output_path: Path) -> Boundary:
    python_path = peers.get_program_path(
        job.config.peers_directory, peers.ONNXSLIM_ENVIRONMENT, "python"
    )
    script_path, qdq_path = (
        Path(__file__).with_name("ort_quantize.py"),
        output_path.with_suffix(".onnx"),
    )
    measure_command([python_path, script_path, job.model_path, qdq_path, job.calibration_path])
    return compile_model(job, qdq_path, output_path)


BENCHMARKED_QUANTIZERS = [
    Quantizer("opt-tool", _quantize_with_calibration, is_opt_tool=True),
    Quantizer("opt-tool, no samples", _quantize_without_calibration, is_opt_tool=True),
    Quantizer("AEQ dynamic", _run_aeq),
    Quantizer("AEQ static", _run_aeq_static),
    Quantizer("ORT static", _run_ort_static),
]
