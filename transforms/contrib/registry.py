"""Matching of ONNX Runtime's contrib operators, which the IR stores as `onnx.Custom` ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import NoneType
from xdsl.ir import SSAValue

from opt_tool.dialects.core.attributes import decode_attribute, make_string_attr
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx import metadata
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import CustomOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match, require_value
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

type Expansion = Callable[[ContribOp, OnnxRewriter], Replacement]


class _ContribDefinition(NamedTuple):
    expansion: Expansion
    input_names: Sequence[str]
    output_names: Sequence[str]
    attribute_defaults: Mapping[str, Any]


CONTRIB_DEFINITIONS: dict[str, _ContribDefinition] = {}
"""The definition of each contrib operator, keyed by operator name."""


class ContribOp:
    """An `onnx.Custom` op with the named operands and attribute defaults of its definition."""

    def __init__(self, op: CustomOp, definition: _ContribDefinition):
        self.op, self.op_type, self.operands = op, op.function_name, op.operands
        self._operands_by_name = {
            name: value
            for name, value in zip(definition.input_names, op.operands)
            if not isinstance(value.type, NoneType)
        }
        self._results_by_name = dict(zip(definition.output_names, op.results))
        self._attributes_by_name = dict(definition.attribute_defaults)
        for name, attribute in op.get_onnx_attributes().items():
            require_match(name in self._attributes_by_name, f"attribute '{name}' is not supported")
            value, default = decode_attribute(attribute), self._attributes_by_name[name]
            require_match(
                default is None or type(value) is type(default),
                f"attribute '{name}' must have type {type(default).__name__},"
                f" got {type(value).__name__}",
            )
            self._attributes_by_name[name] = value

    def get_operand(self, name: str) -> SSAValue:
        return require_value(self._operands_by_name.get(name), f"input '{name}' is missing")

    def get_optional_operand(self, name: str) -> SSAValue | None:
        return self._operands_by_name.get(name)

    def get_attribute(self, name: str) -> Any:
        return self._attributes_by_name[name]

    def has_result(self, name: str) -> bool:
        result = self._results_by_name.get(name)
        return result is not None and not isinstance(result.type, NoneType)

    def is_result_used(self, name: str) -> bool:
        return name in self._results_by_name and self._results_by_name[name].first_use is not None

    def require_absent_operands(self, *operand_names: str) -> None:
        for name in operand_names:
            require_match(name not in self._operands_by_name, f"input '{name}' is not supported")


def register_expansion(
    *op_types: str,
    inputs: str,
    outputs: str = "Y",
    attributes: Mapping[str, Any] | None = None,
) -> Callable[[Expansion], Expansion]:
    """Register `expansion(op, rewriter)`, which returns one value, or None, for each output.

    `inputs` and `outputs` are space-separated names; a final `...` allows more inputs.
    `attributes` has the default of each supported attribute; None accepts any type. An op with
    an unlisted input or attribute, or a used output that has no value, is not expanded.
    """

    def add_definition(expansion: Expansion) -> Expansion:
        definition = _ContribDefinition(
            expansion, inputs.split(), outputs.split(), attributes or {}
        )
        CONTRIB_DEFINITIONS.update(dict.fromkeys(op_types, definition))
        return expansion

    return add_definition


@RULES("Custom")
def expand_contrib_op(op: CustomOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op`, or record the failure reason in its properties for diagnostics."""
    definition = CONTRIB_DEFINITIONS.get(op.function_name)
    if definition is None or op.domain_name != "com.microsoft" or op.regions:
        return None
    try:
        return _apply_expansion(op, definition, rewriter)
    except (NotApplicable, InputError) as error:
        reason = error.message if isinstance(error, InputError) else str(error)
        reason = reason or "the rank or element type of an input is unknown"
        op.properties[metadata.UNSUPPORTED_REASON] = make_string_attr(reason)
        error_type = type(error) if isinstance(error, NotApplicable) else NotApplicable
        raise error_type(reason) from None


def _apply_expansion(
    op: CustomOp, definition: _ContribDefinition, rewriter: OnnxRewriter
) -> Replacement:
    if "..." not in definition.input_names:
        for index in range(len(definition.input_names), len(op.operands)):
            require_match(
                isinstance(op.operands[index].type, NoneType), f"input {index} is not supported"
            )
    replacement = definition.expansion(ContribOp(op, definition), rewriter)
    if replacement is None:
        return None
    replacement_values = [replacement] if isinstance(replacement, SSAValue) else list(replacement)
    replacement_values += [None] * (len(op.results) - len(replacement_values))
    for result, value in zip(op.results, replacement_values):
        output_name = dict(enumerate(definition.output_names)).get(result.index, result.index)
        require_match(
            value is not None or result.first_use is None,
            f"output {output_name!r} is not supported",
        )
    while replacement_values and replacement_values[-1] is None:
        replacement_values.pop()
    return replacement_values[: len(op.results)]
