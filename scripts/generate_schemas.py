"""Write the table of ONNX operators that the `onnx` dialect is built from.

Run it after upgrading `onnx`:  python scripts/generate_schemas.py
"""

import json
from pathlib import Path
from typing import Any

from onnx import AttributeProto, defs, helper

TABLE_PATH = Path(__file__).parents[1] / "dialects" / "onnx" / "schemas.txt"
OPTION_SUFFIXES = {"Single": "", "Optional": "?", "Variadic": "*"}


def get_default(attribute: Any) -> object:
    if attribute.default_value.type == AttributeProto.UNDEFINED:
        return None
    value = helper.get_attribute_value(attribute.default_value)
    if isinstance(value, list):
        return [element.decode() if isinstance(element, bytes) else element for element in value]
    return value.decode() if isinstance(value, bytes) else value


def make_row(schema: Any, type_sets: list[str]) -> list[object]:
    def intern_type_set(allowed_types: list[str]) -> int:
        type_set = " ".join(sorted(allowed_types))
        if type_set not in type_sets:
            type_sets.append(type_set)
        return type_sets.index(type_set)

    constraints = {
        constraint.type_param_str: constraint.allowed_type_strs
        for constraint in schema.type_constraints
    }

    def encode_parameters(parameters: Any) -> list[object]:
        return [
            [
                parameter.name,
                OPTION_SUFFIXES[parameter.option.name],
                parameter.type_str if parameter.is_homogeneous else "",
                intern_type_set(constraints.get(parameter.type_str, [parameter.type_str])),
            ]
            for parameter in parameters
        ]

    attributes = {
        name: [attribute.type.name.lower(), attribute.required, get_default(attribute)]
        for name, attribute in sorted(schema.attributes.items())
    }
    return [
        schema.name,
        schema.min_input,
        encode_parameters(schema.inputs),
        encode_parameters(schema.outputs),
        attributes,
    ]


def format_table() -> str:
    schemas = [
        schema for schema in defs.get_all_schemas() if schema.domain == "" and not schema.deprecated
    ]
    type_sets: list[str] = []
    rows = [
        make_row(schema, type_sets) for schema in sorted(schemas, key=lambda schema: schema.name)
    ]
    header = {"opset": defs.onnx_opset_version(), "type_sets": type_sets}
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [header, *rows])


if __name__ == "__main__":
    TABLE_PATH.write_text(format_table(), encoding="utf-8")
