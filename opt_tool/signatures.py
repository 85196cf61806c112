"""Compiles each signature of a model separately, into one function of a shared module."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import OptToolError, UsageError
from opt_tool.model import Model, count_layers
from opt_tool.pass_manager import run_passes
from opt_tool.transforms.target_profile import SHARED_WEIGHTS_ATTR


@dataclass(frozen=True)
class _ShareWeightLayouts(ModulePass):
    """Set `SHARED_WEIGHTS_ATTR`. Implemented as a pass, so that `--check` replays it."""

    name = "share-weight-layouts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        op.attributes[SHARED_WEIGHTS_ATTR] = UnitAttr()


def split_signatures(model: Model) -> dict[str, Model]:
    """Return a single-function model for each signature of the uncompiled `model`."""
    models_by_signature = {}
    for signature_name, function in signature.get_signatures(model.module).items():
        module = ModuleOp([function.clone()], dict(model.module.attributes))
        models_by_signature[signature_name] = replace(
            model, module=module, original=module, original_layer_counts=count_layers(module)
        )
    return models_by_signature


def compile_signatures(
    model: Model,
    dims: Mapping[str, int],
    dims_by_signature: Mapping[str, Mapping[str, int]],
    compile_function: Callable[[Model, Mapping[str, int]], Model],
) -> Model:
    """Compile each signature of `model`, or create one per key of `dims_by_signature`."""
    if model.signatures and dims_by_signature:
        raise UsageError(f"the model already has signatures: {', '.join(model.signatures)}")
    for signature_name, sizes_by_dim in dims_by_signature.items():
        if not (
            isinstance(signature_name, str)
            and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", signature_name)
        ):
            raise UsageError(f"a signature name must be an identifier, not {signature_name!r}")
        if conflicting_names := [
            dim_name for dim_name, size in sizes_by_dim.items() if dims.get(dim_name, size) != size
        ]:
            dim_name = conflicting_names[0]
            raise UsageError(
                f"signature '{signature_name}' sets dimension '{dim_name}' "
                f"to {sizes_by_dim[dim_name]}, "
                f"which conflicts with the size {dims[dim_name]} in dims"
            )
    if len(dims_by_signature) > 1:
        module = model.module.clone()
        stages = run_passes([_ShareWeightLayouts()], module)
        model = replace(model, module=module, stages=(*model.stages, *stages))
    source_models = model.signatures or dict.fromkeys(dims_by_signature, model)
    compiled_models = map_signatures(
        source_models,
        lambda signature_name, source_model: compile_function(
            source_model, {**dims, **dims_by_signature.get(signature_name, {})}
        ),
    )
    is_unchanged = model.signatures and all(
        compiled_models[signature_name].module is source_models[signature_name].module
        for signature_name in compiled_models
    )
    diagnostics_by_text = {
        str(diagnostic): diagnostic
        for compiled_model in compiled_models.values()
        for diagnostic in compiled_model.diagnostics
    }
    return replace(
        model,
        module=model.module if is_unchanged else _merge_modules(compiled_models),
        diagnostics=tuple(diagnostics_by_text.values()),
        input_files=next(iter(compiled_models.values())).input_files,
        signatures=compiled_models,
    )


def _merge_modules(models_by_signature: Mapping[str, Model]) -> ModuleOp:
    functions = []
    for signature_name, model in models_by_signature.items():
        function = signature.get_main_function(model.module).clone()
        function.sym_name = StringAttr(signature_name)
        function.attributes[signature.SIGNATURE_ATTRIBUTE] = UnitAttr()
        functions.append(function)
    return ModuleOp(functions, dict(next(iter(models_by_signature.values())).module.attributes))


def map_signatures[T, R](
    values_by_signature: Mapping[str, T], function: Callable[[str, T], R]
) -> dict[str, R]:
    """Map `function` over `values_by_signature`, prefixing errors with the signature name."""
    results_by_signature = {}
    for signature_name, value in values_by_signature.items():
        try:
            results_by_signature[signature_name] = function(signature_name, value)
        except OptToolError as error:
            error.message = f"signature '{signature_name}': {error.message}"
            raise
    return results_by_signature
