"""The functions of `opt_tool`. They print nothing, and raise subclasses of OptToolError."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool import formats
from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import (
    Diagnostic,
    InputError,
    LoweringWarning,
    UsageError,
    collect_diagnostics,
)
from opt_tool.dialects.core.input_files import InputFile, record_input_files
from opt_tool.dialects.core.tensors import TypeShape
from opt_tool.dialects.verifier import verify_module
from opt_tool.frontends import mlir as mlir_frontend
from opt_tool.model import QUANTIZATION_ATTRIBUTE, count_layers, get_operators_by_node
from opt_tool.model import Model as Model
from opt_tool.pass_manager import (
    ImpliedLowering,
    InputShapeStage,
    Observer,
    is_module_lowered,
    run_passes,
)
from opt_tool.pass_registry import get_pass_class
from opt_tool.pipeline_syntax import parse_pipeline
from opt_tool.signatures import compile_signatures, split_signatures
from opt_tool.targets import mlir as mlir_target
from opt_tool.targets.files import is_same_file, protect_files
from opt_tool.targets.target import WriteOptions
from opt_tool.targets.violations import IllegalModelError

if TYPE_CHECKING:
    from onnx import ModelProto

    from opt_tool.quantization.samples import Calibration

_MAX_PROTO_BYTES = (1 << 31) - 1


def _require_type(
    parameter_name: str, value: object, expected_type: Any, type_description: str
) -> None:
    if not isinstance(value, expected_type):
        raise UsageError(f"{parameter_name} must be {type_description}, got {type(value).__name__}")


def _require_model(model: object) -> None:
    _require_type("model", model, Model, "a Model from load, parse or compile")


def load(source: str | PathLike[str] | ModelProto, *, mmap: bool = False) -> Model:
    """Read a `.onnx`, `.onnxtxt` or `.mlir` file, or import an `onnx.ModelProto`.

    `mmap` maps weights instead of copying them. The mapped files must not be modified in place.
    """
    if isinstance(source, str | PathLike) and not formats.is_onnx(Path(source)):
        return parse(mlir_frontend.read_text(Path(source)), name=str(source), mmap=mmap)
    from opt_tool.frontends import onnx as onnx_frontend

    with collect_diagnostics() as diagnostics, record_input_files(use_mmap=mmap) as input_files:
        if isinstance(source, str | PathLike):
            return _create_model(
                onnx_frontend.read_model(Path(source)),
                diagnostics,
                Path(source).absolute(),
                input_files,
            )
        if type(source).__name__ != "ModelProto":
            raise UsageError(f"source must be a path or a ModelProto, got {type(source).__name__}")
        is_serializable = source.ByteSize() <= _MAX_PROTO_BYTES
        module = onnx_frontend.import_model(source)
        return _create_model(
            module,
            diagnostics,
            source.SerializeToString() if is_serializable else None,
            input_files,
        )


def parse(text: str, *, name: str = "<text>", first_line: int = 1, mmap: bool = False) -> Model:
    """Parse MLIR text.

    Error locations refer to the file `name`, starting at `first_line`. See `load` for `mmap`.
    """
    _require_type("text", text, str, "a str")
    with record_input_files(use_mmap=mmap) as input_files:
        return _create_model(
            mlir_frontend.parse_module(text, name, first_line), (), None, input_files
        )


def _create_model(
    module: ModuleOp,
    diagnostics: Iterable[Diagnostic],
    source: Path | bytes | None,
    input_files: Iterable[InputFile],
) -> Model:
    verify_module(module)
    layer_counts = count_layers(module)
    model = Model(
        module,
        tuple(diagnostics),
        source,
        module,
        (),
        layer_counts,
        tuple(input_files),
        source_operators=get_operators_by_node(module),
    )
    return replace(model, signatures=split_signatures(model))


def compile(
    model: Model,
    passes: str | ModulePass | Iterable[str | ModulePass] = "layout-nhwc",
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dims: Mapping[str, int] | None = None,
    signatures: Mapping[str, Mapping[str, int]] | None = None,
    format: str | None = None,
    profile: str | None = None,
    fast_math: bool = False,
    observe: Observer | None = None,
    in_place: bool = False,
) -> Model:
    """Run `passes`, given as objects or in the syntax of `--pass`, and return the new model.

    `input_shapes` and `dims` are applied first; None keeps a dimension dynamic. The `format`
    `tflite` or `nn` implies `layout-nhwc` after `passes`. `profile`, which is `cpu` or `gpu`, runs
    `set-profile` first, and `fast_math` runs `enable-fast-math`.
    `signatures` maps names to additional `dims`; the model is compiled once per name.

    `observe(stage, module)` returns a context manager that is entered around each stage.
    `in_place` avoids copying the IR, but invalidates `model` and makes `check` unavailable.
    """
    _require_model(model)
    shape_by_input_name = {
        name: _validate_shape(shape) for name, shape in (input_shapes or {}).items()
    }
    dims = _validate_dims("dims", dims or {})
    pipeline: list[ModulePass] = []
    if profile is not None:
        if profile not in ("cpu", "gpu"):
            raise UsageError(f"profile must be 'cpu' or 'gpu', not {profile!r}")
        pipeline += parse_pipeline(f"set-profile{{device={profile}}}")
    if fast_math:
        pipeline.append(get_pass_class("enable-fast-math")())
    for pass_or_text in (
        passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    ):
        _require_type("passes", pass_or_text, str | ModulePass, "a pipeline as a str, or a pass")
        pipeline += (
            parse_pipeline(pass_or_text) if isinstance(pass_or_text, str) else [pass_or_text]
        )

    def compile_signature(
        source_model: Model, dim_sizes: Mapping[str, int], *, in_place: bool
    ) -> Model:
        stages = (
            [InputShapeStage(shape_by_input_name, dim_sizes)]
            if shape_by_input_name or dim_sizes
            else []
        )
        return _run_pipeline(source_model, [*stages, *pipeline], format, observe, in_place=in_place)

    if not signatures and not model.signatures:
        return compile_signature(model, dims, in_place=in_place)
    _require_type("signatures", signatures or {}, Mapping, "a mapping from names to dims")
    dims_by_signature = {
        name: _validate_dims(f"signatures[{name!r}]", dim_sizes)
        for name, dim_sizes in (signatures or {}).items()
    }
    return compile_signatures(
        model, dims, dims_by_signature, partial(compile_signature, in_place=False)
    )


def _run_pipeline(
    model: Model,
    pipeline: list[ModulePass],
    format: str | None,
    observe: Observer | None,
    *,
    in_place: bool,
) -> Model:
    if _is_runtime_format(format) and (pipeline or not is_module_lowered(model.module)):
        pipeline = _insert_implied_lowering(pipeline)
    if not pipeline:
        return _filter_diagnostics(model, format)
    module = model.module if in_place else model.module.clone()
    with collect_diagnostics() as diagnostics, record_input_files() as input_files:
        stages = run_passes(pipeline, module, observe)
    try:
        verify_module(module)
    except InputError as error:
        raise InputError(f"invalid IR after the passes: {error.message}", error.op) from None
    compiled_model = replace(
        model,
        module=module,
        diagnostics=(*model.diagnostics, *diagnostics),
        original=None if in_place else model.original,
        stages=(*model.stages, *stages),
        input_files=(*model.input_files, *input_files),
    )
    return _filter_diagnostics(compiled_model, format)


def _filter_diagnostics(model: Model, format: str | None) -> Model:
    if not _is_runtime_format(format):
        return model
    diagnostics = (
        diagnostic
        for diagnostic in model.diagnostics
        if not isinstance(diagnostic, LoweringWarning)
    )
    return replace(model, diagnostics=tuple(diagnostics))


@contextmanager
def _add_source_operators_to_errors(model: Model) -> Iterator[None]:
    try:
        yield
    except IllegalModelError as error:
        error.set_source_operators(model.source_operators)
        raise


def _validate_shape(shape: Sequence[int | None]) -> TypeShape:
    _require_type("each value of input_shapes", shape, Iterable, "a sequence")
    if not all(size is None or (isinstance(size, Integral) and size >= 0) for size in shape):
        raise UsageError(f"input_shapes must contain non-negative integers or None, not {shape}")
    return tuple(None if size is None else int(size) for size in shape)


def _validate_dims(parameter_name: str, dims: Mapping[str, int]) -> dict[str, int]:
    _require_type(parameter_name, dims, Mapping, "a mapping from names to sizes")
    if not all(
        isinstance(name, str) and isinstance(size, Integral) and size >= 0
        for name, size in dims.items()
    ):
        raise UsageError(f"{parameter_name} must map names to non-negative integers, not {dims}")
    return {name: int(size) for name, size in dims.items()}


def _is_runtime_format(format: str | None) -> bool:
    return formats.resolve_output_format(None, format) in formats.RUNTIME_FORMATS


def _insert_implied_lowering(pipeline: list[ModulePass]) -> list[ModulePass]:
    """Insert the lowering before the first target pass of `pipeline`, or else append it."""
    target_pass_flags = [
        type(module_pass).__module__.startswith("opt_tool.targets.")
        and module_pass.name != "set-profile"
        for module_pass in pipeline
    ]
    insertion_index = [*target_pass_flags, True].index(True)
    return [*pipeline[:insertion_index], ImpliedLowering(), *pipeline[insertion_index:]]


def quantize(
    model: Model,
    mode: str = "int8",
    *,
    calibration: Calibration | None = None,
    min_snr: float | None = None,
    int8_io: bool = False,
    format: str | None = None,
    progress: bool = False,
) -> Model:
    """Return `model` quantized as `fp16`, `int8`, `int8-full` or `int4`.

    `calibration` is an .npz file or a dict of stacked samples, or any iterable of dicts, in the
    original axis order. With `calibration`, a CheckError is raised unless the model written as
    `format` has an SNR of at least `min_snr` dB on held-out samples. `progress` shows progress bars
    on stderr.

    A model in the `onnx` dialect is compiled with `layout-nhwc` first; for the format `onnx`, with
    `io=keep`.
    """
    from opt_tool.quantization.options import QuantizationOptions
    from opt_tool.quantization.progress import make_progress_factory
    from opt_tool.quantization.quantizer import Quantizer

    _require_model(model)
    format = formats.resolve_output_format(None, format)
    options = QuantizationOptions(
        mode, calibration, min_snr, int8_io, format, has_signatures=bool(model.signatures)
    )
    if QUANTIZATION_ATTRIBUTE in model.module.attributes:
        raise UsageError(
            "the model is already quantized; quantize the floating-point model instead"
        )

    def quantize_signature(source_model: Model, _: object = None) -> Model:
        prepared_model = compile(
            source_model, options.get_preparation_passes(is_module_lowered(source_model.module))
        )
        with collect_diagnostics(), _add_source_operators_to_errors(model):
            progress_factory = make_progress_factory(is_visible=progress)
            stage = Quantizer(prepared_model.module, options, progress_factory).create_stage()
        return compile(prepared_model, stage, format=format)

    if model.signatures:
        return compile_signatures(model, {}, {}, quantize_signature)
    return quantize_signature(model)


def run(model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run `model` on ONNX Runtime. Inputs and outputs are in the axis order of `model`."""
    from opt_tool.checking.data import validate_inputs
    from opt_tool.checking.runners import open_runner

    _require_model(model)
    ports = signature.get_inputs(signature.get_main_function(model.module))
    inputs = validate_inputs(inputs, ports, is_permuted=True)
    with collect_diagnostics(), open_runner(model.module) as runner:
        return runner.run_inference(inputs)


def check(
    model: Model,
    inputs: Mapping[str, Any] | None = None,
    *,
    format: str = "onnx",
    tolerance: float | None = None,
) -> list[str]:
    """Raise a CheckError unless `model`, written as `format`, matches the model as loaded.

    `inputs`, in the original axis order, replace random inputs. `tolerance` replaces the derived
    relative tolerance. Returns notes on the outputs that were only partly compared.
    """
    from opt_tool.checking.checker import check_model

    _require_model(model)
    model = compile(model, [], format=format)
    notes = []
    modified_file = next((file for file in model.input_files if file.is_modified()), None)
    if modified_file and model.source is not None:
        model = replace(model, source=None)
        notes.append(
            f"'{modified_file.path}' was modified after loading, so the reference is the loaded IR"
        )
    format = formats.resolve_output_format(None, format)
    with _add_source_operators_to_errors(model):
        if QUANTIZATION_ATTRIBUTE in model.module.attributes:
            from opt_tool.quantization.checking import check_quantized_model

            return notes + check_quantized_model(model, inputs, format, tolerance)
        return notes + check_model(model, inputs, format, tolerance=tolerance)


def save(
    model: Model,
    path: str | PathLike[str],
    *,
    format: str | None = None,
    generic: bool = False,
    elide_weights: bool = False,
) -> list[Diagnostic]:
    """Write `model` to `path` in `format`, which defaults to the extension of `path`.

    Returns the writer's warnings, after the diagnostics of `layout-nhwc` if `format` implies it.
    See `to_text` for `generic` and `elide_weights`.
    """
    _require_model(model)
    _require_type("path", path, str | PathLike, "a str or a PathLike")
    path = Path(path)
    format = formats.resolve_output_format(path, format)
    diagnostic_count = len(_filter_diagnostics(model, format).diagnostics)
    model = compile(model, [], format=format)
    # Overwriting `model.source` replaces the ONNX file together with its external data.
    is_replacing_source = isinstance(model.source, Path) and is_same_file(path, model.source)
    input_paths = [] if is_replacing_source else [file.path for file in model.input_files]
    with (
        collect_diagnostics() as diagnostics,
        protect_files(input_paths),
        _add_source_operators_to_errors(model),
    ):
        options = WriteOptions(generic, elide_weights, model.diagnostics)
        formats.get_target(format).write_module(model.module, path, options)
    return [*model.diagnostics[diagnostic_count:], *diagnostics]


def to_text(model: Model, *, generic: bool = False, elide_weights: bool = False) -> str:
    """Return `model` as MLIR text.

    `generic` selects MLIR's generic syntax. `elide_weights` omits the data of the weights.
    """
    _require_model(model)
    return mlir_target.format_module(model.module, generic, elide_weights)


def to_onnx(model: Model) -> ModelProto:
    """Export `model` to standard ONNX."""
    from opt_tool.targets.onnx import export_model

    _require_model(model)
    with collect_diagnostics():
        return export_model(model.module)


def report(model: Model) -> dict[str, Any]:
    """Return the report of `model`, as written by `--report FILE.json`."""
    from opt_tool.reporting.summary import build_report

    _require_model(model)
    return build_report(model)


def report_html(model: Model, title: str = "model") -> str:
    """Return the HTML report of `model`, titled `title`, as written by `--report FILE.html`."""
    from opt_tool.reporting.page import render_page

    _require_model(model)
    return render_page(model, title)


def remarks(model: Model) -> list[Diagnostic]:
    """Return the diagnostics that `--remarks` prints for `model`.

    Each remark describes a remaining transpose or, with the GPU profile, an undelegated operator.
    """
    from opt_tool.reporting.summary import get_delegation_remarks, get_explanations

    _require_model(model)
    return [
        Diagnostic("remark", str(explanation), explanation.op)
        for explanation in get_explanations(model)
    ] + get_delegation_remarks(model)
