"""The command that each tool runs to compile a model."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import peers
from models import Model
from process import BenchmarkError, ResourceUsage, UnsupportedModelError, measure_command
from verify import Boundary

BARRACUDA_REJECTION_PREFIX = "error: Barracuda cannot run this model:"


@dataclass(frozen=True)
class ToolConfig:
    opt_tool_command: list[str]
    peers_directory: Path


@dataclass(frozen=True)
class Tool:
    name: str
    file_name: str  # of the compiled model
    compile_model: Callable[[ToolConfig, Model, Path], ResourceUsage]
    environment: peers.Environment | None = None  # None for opt-tool

    @property
    def is_opt_tool(self) -> bool:
        return self.environment is None

    @property
    def extension(self) -> str:
        return Path(self.file_name).suffix


def _run_opt_tool(
    config: ToolConfig,
    model: Model,
    output_path: Path,
    pipeline: str = "layout-nhwc",
    options: tuple[str, ...] = (),
) -> ResourceUsage:
    command = [
        *config.opt_tool_command,
        model.path,
        *options,
        "--pass",
        pipeline,
        "-o",
        output_path,
    ]
    for shape_argument in model.format_shape_arguments("=", "x"):
        command += ["--input-shape", shape_argument]
    return measure_command([*command, "--report", output_path.with_name("report.json")])[0]


def _run_opt_tool_for_barracuda(
    config: ToolConfig, model: Model, output_path: Path
) -> ResourceUsage:
    try:
        return _run_opt_tool(config, model, output_path)
    except BenchmarkError as failure:
        _, is_rejected, reason = str(failure).partition(BARRACUDA_REJECTION_PREFIX)
        if is_rejected:
            raise UnsupportedModelError(reason) from failure
        raise


def read_reported_boundary(output_path: Path) -> Boundary:
    """Read the permutations that opt-tool reported when it wrote `output_path`."""
    try:
        report = json.loads(output_path.with_name("report.json").read_bytes())
        input_permutations, output_permutations = (
            {name: tuple(tensor["perm"]) for name, tensor in report[report_key].items()}
            for report_key in ("inputs", "outputs")
        )
    except (OSError, ValueError, KeyError) as error:
        raise BenchmarkError(f"invalid report for {output_path.name}: {error!r}") from error
    return Boundary(input_permutations, output_permutations)


def _run_onnx2tf(config: ToolConfig, model: Model, output_path: Path) -> ResourceUsage:
    program_path = peers.get_program_path(
        config.peers_directory, peers.ONNX2TF_ENVIRONMENT, "onnx2tf"
    )
    work_directory = output_path.with_name("work")
    work_directory.mkdir()
    model_copy_path = work_directory / "model.onnx"  # onnx2tf overwrites its input
    onnx.save(onnx.load(model.path), model_copy_path)
    command = [
        program_path,
        "-i",
        model_copy_path,
        "-o",
        work_directory,
        "-tb",
        "flatbuffer_direct",
    ]
    if shape_arguments := model.format_shape_arguments(":", ","):
        command += ["-ois", *shape_arguments]
    try:
        usage, _ = measure_command(command)
        for tflite_path in work_directory.glob("*_float32.tflite"):
            tflite_path.rename(output_path)
    finally:
        shutil.rmtree(work_directory)
    return usage


def _run_onnxslim(config: ToolConfig, model: Model, output_path: Path) -> ResourceUsage:
    program_path = peers.get_program_path(
        config.peers_directory, peers.ONNXSLIM_ENVIRONMENT, "onnxslim"
    )
    shape_arguments = model.format_shape_arguments(":", ",")
    options = ["--input-shapes", *shape_arguments] if shape_arguments else []
    return measure_command([program_path, model.path, output_path, *options])[0]


def _run_onnxruntime(config: ToolConfig, model: Model, output_path: Path) -> ResourceUsage:
    python_path = peers.get_program_path(
        config.peers_directory, peers.ONNXSLIM_ENVIRONMENT, "python"
    )
    script_path = Path(__file__).with_name("ort_optimize.py")
    size_arguments = [f"{symbol}={size}" for symbol, size in model.read_symbol_sizes().items()]
    return measure_command([python_path, script_path, model.path, output_path, *size_arguments])[0]


OPT_TOOL_MLIR = Tool("opt-tool .mlir", "opt-tool.mlir", _run_opt_tool)
OPT_TOOL_ONNX = Tool(
    "opt-tool .onnx", "opt-tool.onnx", partial(_run_opt_tool, pipeline="optimize-onnx")
)
OPT_TOOL_TFLITE = Tool("opt-tool .tflite", "opt-tool.tflite", _run_opt_tool)
OPT_TOOL_NN = Tool("opt-tool .nn", "opt-tool.nn", _run_opt_tool_for_barracuda)
OPT_TOOL_FAST_MATH = Tool(
    "opt-tool --fast-math",
    "opt-tool-fast-math.tflite",
    partial(_run_opt_tool, options=("--fast-math",)),
)
ONNX2TF_TOOL = Tool("onnx2tf", "onnx2tf.tflite", _run_onnx2tf, peers.ONNX2TF_ENVIRONMENT)
ONNXSLIM_TOOL = Tool("onnxslim", "onnxslim.onnx", _run_onnxslim, peers.ONNXSLIM_ENVIRONMENT)
ONNXRUNTIME_TOOL = Tool(
    "ONNX Runtime", "onnxruntime.onnx", _run_onnxruntime, peers.ONNXSLIM_ENVIRONMENT
)
