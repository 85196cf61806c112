"""One invocation of the command. Outputs are written only after compiling and checking succeed."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool import api, formats
from opt_tool.cli.messages import Message, find_expectation_errors, make_message
from opt_tool.cli.progress import Progress
from opt_tool.dialects.core.diagnostics import Diagnostic, OptToolError, UsageError
from opt_tool.frontends import mlir as mlir_frontend
from opt_tool.model import Model
from opt_tool.pipeline_syntax import PassClasses, describe_passes, parse_pipeline
from opt_tool.targets import mlir as mlir_target
from opt_tool.targets.files import is_same_file, open_atomic, protect_files, require_not_input

_STDIN_PATH = Path("/dev/stdin")
_CHUNK_SEPARATOR = "// -----\n"
_CHUNK_SEPARATOR_LINE = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)


def _print_to_stderr(message: object) -> None:
    print(message, file=sys.stderr)


class Command:
    def __init__(self, arguments: Namespace):
        self.arguments = arguments
        self.input_name = str(arguments.input or "<stdin>")
        self.is_onnx_input = arguments.input is not None and formats.is_onnx(arguments.input)
        self.print_options = (arguments.print_op_generic, arguments.elide_weights)
        self.progress = Progress()
        self.passes: list[ModulePass] = []
        self.format = "mlir"

    def execute_command(self) -> int:
        try:
            with self._load_pass_files() as loaded_passes:
                if self.arguments.list_passes:
                    print("\n".join(describe_passes(loaded_passes)))
                    return 0
                return self._compile_input(loaded_passes)
        except UsageError as error:
            _print_to_stderr(f"opt-tool: error: {error}")
            return 2
        except OptToolError as error:
            _print_to_stderr(make_message(error, self.input_name))
            return 1

    @contextmanager
    def _load_pass_files(self) -> Iterator[PassClasses]:
        """Yield the `--load-pass` classes, and report their exceptions at their source lines."""
        if not (pass_file_paths := self.arguments.load_pass):
            yield {}
            return
        from opt_tool.pass_files import load_pass_files, locate_pass_errors

        with locate_pass_errors(pass_file_paths):
            yield load_pass_files(pass_file_paths)

    def _compile_input(self, loaded_passes: PassClasses) -> int:
        arguments = self.arguments
        self.passes = [
            module_pass
            for pipeline_text in arguments.passes
            for module_pass in parse_pipeline(pipeline_text, loaded_passes)
        ]
        self.format = formats.resolve_output_format(arguments.output, arguments.target)
        self._validate_arguments()
        chunk_results = [
            self._compile_chunk(chunk, first_line) for chunk, first_line in self._read_chunks()
        ]
        if not all(is_success for _, is_success in chunk_results):
            return 1
        models = [model for model, _ in chunk_results if model is not None]
        input_paths = [input_file.path for model in models for input_file in model.input_files]
        with protect_files([*self._get_input_paths(), *input_paths]):
            self._write_outputs(models)
        for model in models if arguments.quantize is not None else ():
            self._print_quantization_summary(model)
        if arguments.time_passes:
            _print_to_stderr(self.progress.format_timings())
        return 0

    def _get_input_paths(self) -> list[Path]:
        """Return the input paths in the arguments, except an MLIR input that may be overwritten."""
        arguments = self.arguments
        is_mlir_to_mlir = (
            not self.is_onnx_input and self.format == "mlir" and not arguments.elide_weights
        )
        model_paths = [] if is_mlir_to_mlir else [arguments.input or _STDIN_PATH]
        return [
            *model_paths,
            *arguments.load_pass,
            *filter(None, (arguments.check_inputs, arguments.calibration)),
        ]

    def _validate_arguments(self) -> None:
        arguments = self.arguments
        input_path, output_path, report_path = arguments.input, arguments.output, arguments.report
        if output_path:
            require_not_input(output_path, self._get_input_paths())
        if report_path:
            require_not_input(report_path, [input_path or _STDIN_PATH, *self._get_input_paths()])
        if output_path and report_path and is_same_file(output_path, report_path):
            raise UsageError(f"--output and --report cannot be the same file: '{output_path}'")
        if report_path:
            from opt_tool.reporting.renderers import get_renderer

            get_renderer(report_path)
        if arguments.quantize is not None:
            from opt_tool.quantization.options import QuantizationOptions

            QuantizationOptions(
                arguments.quantize,
                has_signatures=bool(arguments.signature),
                **self._get_quantization_options(),
            )
        if arguments.split_input_file and (
            self.is_onnx_input or self.format != "mlir" or report_path
        ):
            raise UsageError("--split-input-file requires MLIR input and output, and no --report")
        if input_path is None and sys.stdin.isatty():
            raise UsageError("no input: specify a file or pipe MLIR to standard input (see --help)")
        if output_path is None and self.format != "mlir" and sys.stdout.isatty():
            raise UsageError(f"-t {self.format} writes a binary file; specify its path with -o")

    def _read_chunks(self) -> Iterator[tuple[str, int]]:
        """Yield the text and the first line number of each chunk of the input."""
        input_path = self.arguments.input
        if input_path is None:
            input_text = mlir_frontend.decode_text(sys.stdin.buffer.read())
        elif not self.is_onnx_input:
            input_text = mlir_frontend.read_text(input_path)
        else:  # an ONNX input is read as text only for its expected-diagnostic comments
            has_comments = (
                self.arguments.verify_diagnostics and formats.get_extension(input_path) != "onnx"
            )
            input_text = mlir_frontend.read_text(input_path) if has_comments else ""
        line_number = 1
        chunks = (
            _CHUNK_SEPARATOR_LINE.split(input_text)
            if self.arguments.split_input_file
            else [input_text]
        )
        for chunk in chunks:
            if len(chunks) == 1 or not mlir_frontend.is_blank_text(chunk) or "expected-" in chunk:
                yield chunk, line_number
            line_number += chunk.count("\n")

    def _compile_chunk(self, chunk_text: str, first_line: int) -> tuple[Model | None, bool]:
        """Return the compiled model, or None on failure, and whether no error was reported."""
        arguments = self.arguments
        model, messages = None, []
        try:
            with self.progress.track_step("read"):
                if self.is_onnx_input:
                    model = api.load(arguments.input, mmap=True)
                else:
                    model = api.parse(
                        chunk_text, name=self.input_name, first_line=first_line, mmap=True
                    )
            model = api.compile(
                model,
                self.passes,
                input_shapes=arguments.input_shape,
                dims=arguments.dim,
                signatures=arguments.signature,
                format=self.format,
                profile=arguments.profile,
                fast_math=arguments.fast_math,
                observe=self._observe_stage,
                in_place=not arguments.check,
            )
            if arguments.quantize is not None:
                model = self._quantize_model(model)
            messages = [
                make_message(diagnostic, self.input_name) for diagnostic in model.diagnostics
            ]
            if arguments.remarks:
                messages += [make_message(remark, self.input_name) for remark in api.remarks(model)]
            if arguments.check:
                messages += self._check_model(model)
        except OptToolError as error:
            if isinstance(error, UsageError) and not arguments.verify_diagnostics:
                raise
            diagnostics = (*(model.diagnostics if model else ()), *error.diagnostics)
            model, messages = (
                None,
                [make_message(diagnostic, self.input_name) for diagnostic in diagnostics],
            )
            messages.append(make_message(error, self.input_name))
        if arguments.verify_diagnostics:
            messages = find_expectation_errors(messages, chunk_text, self.input_name, first_line)
        for message in messages:
            _print_to_stderr(message)
        return model, all(message.severity != "error" for message in messages)

    def _get_quantization_options(self) -> dict[str, Any]:
        option_names = ("calibration", "min_snr", "int8_io")
        return {name: getattr(self.arguments, name) for name in option_names} | {
            "format": self.format
        }

    def _quantize_model(self, model: Model) -> Model:
        mode, options = self.arguments.quantize, self._get_quantization_options()
        with self.progress.track_step("quantize", has_status_line=False):
            return api.quantize(model, mode, **options, progress=sys.stderr.isatty())

    def _print_quantization_summary(self, model: Model) -> None:
        from opt_tool.quantization.summary import format_summary, get_summary

        output_path = self.arguments.output
        is_model_file = output_path is not None and self.format != "mlir" and output_path.is_file()
        file_size = output_path.stat().st_size if is_model_file else None
        summary_text = format_summary(
            get_summary(model.module) or {}, file_size, has_signatures=bool(model.signatures)
        )
        _print_to_stderr(Message(self.input_name, "note", summary_text))

    @contextmanager
    def _observe_stage(self, stage: ModulePass, module: ModuleOp) -> Iterator[None]:
        with ExitStack() as exit_stack:
            if self.arguments.debug_rules:
                from opt_tool.cli.rule_trace import print_match_failures

                exit_stack.enter_context(print_match_failures(stage.name, self.input_name))
            exit_stack.enter_context(self.progress.track_step(stage.name))
            yield
        if self.arguments.print_between_passes:
            _print_to_stderr(f"// IR after {stage.name}")
            mlir_target.stream_module_text(module, sys.stderr.write, *self.print_options)

    def _check_model(self, model: Model) -> list[Message]:
        from opt_tool.checking.data import read_npz

        inputs_path = self.arguments.check_inputs
        with self.progress.track_step("check"):
            inputs = None if inputs_path is None else read_npz(inputs_path)
            tolerance = self.arguments.check_tolerance
            notes = api.check(model, inputs, format=self.format, tolerance=tolerance)
        return [Message(self.input_name, "note", note) for note in notes]

    def _write_outputs(self, models: list[Model]) -> None:
        output_path, report_path = self.arguments.output, self.arguments.report
        if not models:
            return
        if self.arguments.list_tensors:
            from opt_tool.cli.tensor_list import format_tensor_table

            print(
                _CHUNK_SEPARATOR.join(format_tensor_table(model.module) for model in models), end=""
            )
            return
        with ExitStack() as exit_stack:
            # Write the report first, so that a report error leaves the output file unchanged.
            if report_path:
                report_file = exit_stack.enter_context(open_atomic(report_path))
                report_file.write(self._render_report(models[0], report_path))
                report_file.flush()
            if len(models) == 1 and output_path is not None:
                warnings = self._save_model(models[0], output_path)
            elif self.format == "mlir":
                warnings = []
                self._print_mlir_text(models)
            else:
                warnings = self._print_binary_model(models[0])
            for warning in warnings:
                _print_to_stderr(make_message(warning, self.input_name))
            if report_path and warnings and report_file.seekable():
                model = replace(models[0], diagnostics=(*models[0].diagnostics, *warnings))
                report_file.seek(0)
                report_file.write(self._render_report(model, report_path))

    def _render_report(self, model: Model, report_path: Path) -> bytes:
        from opt_tool.reporting.renderers import get_renderer

        with self.progress.track_step("report"):
            return get_renderer(report_path)(model, Path(self.input_name).name).encode(
                errors="replace"
            )

    def _save_model(self, model: Model, output_path: Path) -> list[Diagnostic]:
        use_generic_syntax, elide_weights = self.print_options
        with self.progress.track_step("write"):
            return api.save(
                model,
                output_path,
                format=self.format,
                generic=use_generic_syntax,
                elide_weights=elide_weights,
            )

    def _print_mlir_text(self, models: list[Model]) -> None:
        output_path = self.arguments.output
        with ExitStack() as exit_stack:
            if output_path is not None or not sys.stdout.isatty():
                exit_stack.enter_context(self.progress.track_step("write"))
            output_file = (
                None if output_path is None else exit_stack.enter_context(open_atomic(output_path))
            )
            write_text = (
                sys.stdout.write
                if output_file is None
                else lambda text: output_file.write(text.encode())
            )
            for index, model in enumerate(models):
                if index:
                    write_text(_CHUNK_SEPARATOR)
                mlir_target.stream_module_text(model.module, write_text, *self.print_options)
            sys.stdout.flush()

    def _print_binary_model(self, model: Model) -> list[Diagnostic]:
        import shutil
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as temporary_directory:
            model_path = Path(temporary_directory, f"model.{self.format}")
            warnings = self._save_model(model, model_path)
            if len(list(model_path.parent.iterdir())) > 1:
                raise OptToolError(
                    f"the {self.format} output consists of several files; specify its path with -o"
                )
            with model_path.open("rb") as model_file:
                shutil.copyfileobj(model_file, sys.stdout.buffer)
            sys.stdout.flush()
        return warnings
