"""The schema of each ONNX operator in the newest opset.

scripts/generate_schemas.py generates schemas.txt, because importing `onnx` would double the
start-up time.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from opt_tool.dialects.core.lazy_table import LazyTable


class FormalParameter(NamedTuple):
    """A formal input or output of an operator."""

    name: str
    arity_marker: str  # "?" if optional, "*" if variadic
    type_variable: str  # such as "T"; empty if unconstrained
    type_set_index: int

    @property
    def allowed_types(self) -> frozenset[str]:
        """The types in ONNX notation, such as `tensor(float)`."""
        return _TYPE_SETS[self.type_set_index]


class AttributeSchema(NamedTuple):
    kind: str  # int, ints, float, floats, string, strings, tensor, graph, ...
    is_required: bool
    default: Any


class Schema(NamedTuple):
    min_input_count: int
    inputs: tuple[FormalParameter, ...]
    outputs: tuple[FormalParameter, ...]
    attributes: dict[str, AttributeSchema]
    input_indices: dict[str, int]


def get_formal_parameter(
    formal_parameters: tuple[FormalParameter, ...], index: int
) -> FormalParameter | None:
    if index < len(formal_parameters):
        return formal_parameters[index]
    return (
        formal_parameters[-1]
        if formal_parameters and formal_parameters[-1].arity_marker == "*"
        else None
    )


def _parse_schema(op_type: str) -> Schema:
    _, min_input_count, inputs, outputs, attributes = json.loads(_LINE_BY_OP_TYPE[op_type])
    return Schema(
        min_input_count,
        tuple(map(FormalParameter._make, inputs)),
        tuple(map(FormalParameter._make, outputs)),
        {
            name: AttributeSchema(
                attribute_kind,
                is_required,
                tuple(default) if isinstance(default, list) else default,
            )
            for name, (attribute_kind, is_required, default) in attributes.items()
        },
        {formal_parameter[0]: index for index, formal_parameter in enumerate(inputs)},
    )


_header_line, *_schema_lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
_header = json.loads(_header_line)
_LINE_BY_OP_TYPE = {line.split('"', 2)[1]: line for line in _schema_lines}
_TYPE_SETS = [frozenset(type_names.split(" ")) for type_names in _header["type_sets"]]

NEWEST_OPSET: int = _header["opset"]
SCHEMAS = LazyTable(_LINE_BY_OP_TYPE, _parse_schema)
