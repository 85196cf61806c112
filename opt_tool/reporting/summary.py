"""The report as JSON-compatible data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import Diagnostic, OptToolError, collect_diagnostics
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.model import Model, count_layers, is_transpose
from opt_tool.quantization.summary import get_summary
from opt_tool.transforms.target_profile import get_profile
from opt_tool.version import __version__

if TYPE_CHECKING:
    from opt_tool.reporting.explanations import ConflictSide, Explanation
    from opt_tool.targets.litert.gpu.delegation import Delegation

type Report = dict[str, Any]


def get_explanations(model: Model) -> list[Explanation]:
    """Explain each transpose of `model`. The analysis is imported only if a transpose exists."""
    if model.signatures:
        return [
            explanation
            for signature_model in model.signatures.values()
            for explanation in get_explanations(signature_model)
        ]
    if not any(map(is_transpose, model.module.walk())):
        return []
    from opt_tool.reporting.explanations import explain_transposes

    return explain_transposes(model)


def build_report(model: Model, explanations: Sequence[Explanation] | None = None) -> Report:
    if model.signatures:
        reports_by_signature = {
            signature_name: build_report(signature_model)
            for signature_name, signature_model in model.signatures.items()
        }
        return next(iter(reports_by_signature.values())) | {"signatures": reports_by_signature}
    function = signature.get_main_function(model.module)
    transposes = list(map(_describe_transpose, explanations or get_explanations(model)))
    return {
        "version": __version__,
        "inputs": {port.name: _describe_port(port) for port in signature.get_inputs(function)},
        "outputs": {port.name: _describe_port(port) for port in signature.get_outputs(function)},
        "layers": {
            "before": dict(model.original_layer_counts),
            "after": count_layers(model.module),
        },
        "transposes": transposes,
        "transposed_bytes": sum(transpose["bytes"] or 0 for transpose in transposes),
        "optimal": signature.has_optimal_layout(function),
        "warnings": [
            _describe_warning(diagnostic)
            for diagnostic in model.diagnostics
            if diagnostic.severity == "warning"
        ],
        **(
            {"quantization": quantization_summary}
            if (quantization_summary := get_summary(model.module))
            else {}
        ),
        **(
            {"gpu": _describe_delegation(delegation)}
            if (delegation := predict_delegation(model))
            else {}
        ),
    }


def predict_delegation(model: Model) -> Delegation | None:
    """Predict the GPU delegation; None if `model` lacks the GPU profile or cannot be written."""
    if get_profile(model.module).name != "gpu":
        return None
    from opt_tool.targets.litert import TARGET

    try:
        with collect_diagnostics():
            return TARGET.predict_gpu_delegation(model.module)
    except OptToolError:  # the writer reports this error
        return None


def get_delegation_remarks(model: Model) -> list[Diagnostic]:
    delegations = map(predict_delegation, (model.signatures or {"": model}).values())
    return [
        Diagnostic("remark", str(operator), operator.source_op)
        for delegation in filter(None, delegations)
        for operator in delegation.cpu_operators
    ]


def _describe_delegation(delegation: Delegation) -> Report:
    return {
        "operators": delegation.operator_count,
        "delegated": delegation.operator_count - len(delegation.cpu_operators),
        "not_delegated": [
            {
                "operator": operator_name,
                "node": None if op is None else get_node_name(op) or None,
                "reason": reason,
            }
            for operator_name, reason, op in delegation.cpu_operators
        ],
    }


def _describe_port(port: signature.Port) -> Report:
    spec = get_tensor_spec(port.value.type)
    shape = None
    if port.shape is not None:
        shape = [
            port.dim_names.get(axis) if size is None else size
            for axis, size in enumerate(port.shape)
        ]
    return {
        "perm": list(port.total_perm),
        "shape": None if shape is None else [shape[axis] for axis in port.perm],
        "original_shape": None if shape is None else list(port.permute_to_original_order(shape)),
        "type": str(port.value.type) if spec is None else spec.dtype.name.replace("object", "str"),
    }


def _describe_transpose(explanation: Explanation) -> Report:
    def describe_side(conflict_side: ConflictSide | None) -> Report | None:
        return conflict_side and {
            "node": conflict_side.name,
            "kind": conflict_side.node_type,
            "demand": conflict_side.description,
        }

    suggestion_text, option, is_certain = explanation.suggestion
    spec = get_tensor_spec(explanation.op.results[0].type)
    return {
        "node": get_node_name(explanation.op),
        "shape": None if spec is None or spec.shape is None else list(spec.shape),
        "bytes": explanation.byte_count,
        "before": describe_side(explanation.upstream),
        "after": describe_side(explanation.downstream),
        "remedy": {"text": suggestion_text, "option": option, "certain": is_certain},
        "message": str(explanation),
    }


def _describe_warning(warning: Diagnostic) -> Report:
    node_name = None if warning.op is None else get_node_name(warning.op)
    return {"node": node_name or None, "message": str(warning)}
