"""Compiles each model once with each tool, and returns only verified results."""

import hashlib
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import verify
from models import Arrays, Model
from peers import InstallationError
from process import BenchmarkError, ResourceUsage, call_in_subprocess, measure_command, try_call
from runtimes import run_onnx
from tools import ONNX2TF_TOOL, Tool, ToolConfig, read_reported_boundary


@dataclass(frozen=True)
class Build:
    path: Path
    feeds: Arrays  # with the compiled model's input names and axis order
    usage: ResourceUsage


@dataclass
class Builder:
    config: ToolConfig
    scratch_directory: Path
    cache_directory: Path | None
    should_reuse_cache: bool  # whether a cached result may replace running a peer
    repeat_count: int
    _builds: dict[tuple[Model, Tool], Build | BenchmarkError] = field(default_factory=dict)
    _references: dict[Model, verify.Reference] = field(default_factory=dict)

    def build_model(self, model: Model, tool: Tool) -> Build:
        if (model, tool) not in self._builds:
            show_progress(f"{model.name}: {tool.name}")
            self._builds[model, tool] = try_call(self._build_and_verify, model, tool)
        build = self._builds[model, tool]
        if isinstance(build, BenchmarkError):
            raise build
        return build

    def _build_and_verify(self, model: Model, tool: Tool) -> Build:
        reference = self.get_reference(model)
        if tool.is_opt_tool:
            path, usage = self._compile_model(model, tool)
            return Build(path, self._check_opt_tool_output(path, reference), usage)
        if self.cache_directory is None:
            path, usage = self._compile_model(model, tool)
        else:
            path, usage = self._compile_with_cache(
                model, tool, self.cache_directory / model.name / tool.file_name
            )
        check_file = verify.check_any_permutation if tool is ONNX2TF_TOOL else verify.check_model
        return Build(path, call_in_subprocess(check_file, path, reference), usage)

    def get_reference(self, model: Model) -> verify.Reference:
        if model not in self._references:
            feeds = model.make_feeds()
            try:
                expected_outputs = call_in_subprocess(run_onnx, model.path, feeds)
            except BenchmarkError as failure:
                raise BenchmarkError(f"the original model failed: {failure}") from failure
            self._references[model] = verify.Reference(feeds, expected_outputs, model.tolerance)
        return self._references[model]

    def _check_opt_tool_output(self, path: Path, reference: verify.Reference) -> Arrays:
        if path.suffix == ".nn":  # Barracuda runs only in Unity
            return reference.feeds
        runnable_path = path
        if path.suffix == ".mlir":
            runnable_path = path.with_name("exported.onnx")
            measure_command([*self.config.opt_tool_command, path, "-o", runnable_path])
        return call_in_subprocess(
            verify.check_model, runnable_path, reference, read_reported_boundary(path)
        )

    def _compile_model(self, model: Model, tool: Tool) -> tuple[Path, ResourceUsage]:
        path = Path(tempfile.mkdtemp(dir=self.scratch_directory)) / tool.file_name
        usages = [tool.compile_model(self.config, model, path) for _ in range(self.repeat_count)]
        if not path.is_file():
            raise BenchmarkError(f"{tool.name} did not write {path.name}")
        return path, min(usages, key=lambda usage: usage.cpu_seconds)

    def _compile_with_cache(
        self, model: Model, tool: Tool, cached_path: Path
    ) -> tuple[Path, ResourceUsage]:
        """Compile `model` to `cached_path` unless it is current. Failures are cached too."""
        record_path, cache_key = cached_path.with_suffix(".json"), _compute_cache_key(model, tool)
        cache_record = json.loads(record_path.read_bytes()) if record_path.is_file() else {}
        is_cache_valid = cache_record.get("key") == cache_key and (
            "failure" in cache_record or cached_path.is_file()
        )
        if not (self.should_reuse_cache and is_cache_valid):
            cached_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path, usage = self._compile_model(model, tool)
                shutil.move(path, cached_path)
                cache_record = {"key": cache_key, "usage": vars(usage)}
            except InstallationError:
                raise
            except BenchmarkError as failure:
                cached_path.unlink(missing_ok=True)
                cache_record = {"key": cache_key, "failure": str(failure)}
            record_path.write_text(json.dumps(cache_record, indent=2), encoding="utf-8")
        if "failure" in cache_record:
            raise BenchmarkError(cache_record["failure"])
        return cached_path, ResourceUsage(**cache_record["usage"])


def _compute_cache_key(model: Model, tool: Tool) -> str:
    """Hash the contents and input shapes of `model`, and the version of `tool`."""
    assert tool.environment is not None
    digest = hashlib.sha256(model.path.read_bytes())
    digest.update(
        repr((model.format_shape_arguments("=", "x"), tool.environment.pip_arguments)).encode()
    )
    return digest.hexdigest()


def show_progress(progress_text: str) -> None:
    """Overwrite the progress line, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{progress_text}", end="", file=sys.stderr, flush=True)
