"""The MLIR target: textual IR, with large tensors in a weights file."""

from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from opt_tool.dialects.core.constants.syntax import ELIDED_LITERAL
from opt_tool.dialects.core.constants.weights_file import FORMAT_VERSION
from opt_tool.dialects.core.diagnostics import Diagnostic, emit_diagnostic
from opt_tool.targets.files import open_atomic
from opt_tool.targets.mlir.printer import ExactPrinter
from opt_tool.targets.mlir.weights_file import WeightsFile
from opt_tool.targets.target import Target, WriteOptions

_HEADER_LINE = f"// opt-tool format {FORMAT_VERSION}\n"


def stream_module_text(
    module: ModuleOp,
    write_text: Callable[[str], object],
    use_generic_syntax: bool = False,
    elide_weights: bool = False,
) -> None:
    """Pass the text of `module` to `write_text` in chunks. No weights file is used."""
    write_text(_HEADER_LINE)
    format_reference = (lambda _: ELIDED_LITERAL) if elide_weights else None
    ExactPrinter(write_text, use_generic_syntax, format_reference).print_module(module)


def format_module(
    module: ModuleOp, use_generic_syntax: bool = False, elide_weights: bool = False
) -> str:
    chunks: list[str] = []
    stream_module_text(module, chunks.append, use_generic_syntax, elide_weights)
    return "".join(chunks)


class MlirTarget(Target):
    def write_module(self, module: ModuleOp, path: Path, options: WriteOptions) -> None:
        """Write `module` to `path`, and its large tensors to an adjacent weights file."""
        use_generic_syntax, elide_weights = options.generic, options.elide_weights
        if elide_weights or (path.exists() and not path.is_file()):
            with open_atomic(path) as file:
                stream_module_text(
                    module,
                    lambda text: file.write(text.encode()),
                    use_generic_syntax,
                    elide_weights,
                )
            return
        with WeightsFile(path.resolve()) as weights_file, open_atomic(path) as file:
            chunks = [_HEADER_LINE]
            printer = ExactPrinter(chunks.append, use_generic_syntax, weights_file.add_tensor)
            printer.print_module(module)
            weights_file.commit_file()
            file.writelines(weights_file.substitute_file_name(chunk).encode() for chunk in chunks)
        if superseded_files := weights_file.find_superseded_files():
            count_suffix = f" and {len(superseded_files) - 1} more" if superseded_files[1:] else ""
            message = f"'{path.name}' no longer uses '{superseded_files[0].name}'{count_suffix}"
            hint = "delete it unless a copy of the .mlir file references it"
            emit_diagnostic(Diagnostic("note", f"{message}; {hint}"))


TARGET = MlirTarget()
