"""Write the table of the features that each opset after OLDEST_OPSET added.

Run it after upgrading `onnx`:  python scripts/generate_opsets.py
"""

import json
from pathlib import Path
from typing import Any

from onnx import defs, helper

TABLE_PATH = Path(__file__).parents[1] / "targets" / "onnx" / "opsets.txt"
OLDEST_OPSET = 21


def get_features(schema: Any) -> set[str]:
    """Return the operator ("") of `schema`, its attributes, and its input and output types."""
    features = {"", *schema.attributes}
    for role, formal_parameters in (("in", schema.inputs), ("out", schema.outputs)):
        features |= {
            f"{role}{index} {type}"
            for index, parameter in enumerate(formal_parameters)
            for type in parameter.types
        }
    return features


def format_table() -> str:
    newest_opset = defs.onnx_opset_version()
    features_by_op_type: dict[str, dict[str, int]] = {}
    previous_features: dict[str, set[str]] = {}
    schemas = [schema for schema in defs.get_all_schemas_with_history() if schema.domain == ""]
    for schema in sorted(schemas, key=lambda schema: (schema.name, schema.since_version)):
        if schema.since_version > OLDEST_OPSET:
            added_features = get_features(schema) - previous_features.get(schema.name, set())
            feature_opsets = features_by_op_type.setdefault(schema.name, {})
            feature_opsets.update(
                dict.fromkeys(
                    [""] if "" in added_features else sorted(added_features), schema.since_version
                )
            )
        previous_features[schema.name] = get_features(schema)
    ir_versions = [
        helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        for opset in range(OLDEST_OPSET, newest_opset + 1)
    ]
    lines = [
        {"oldest": OLDEST_OPSET, "ir_versions": ir_versions},
        *(row for row in features_by_op_type.items() if row[1]),
    ]
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


if __name__ == "__main__":
    TABLE_PATH.write_text(format_table(), encoding="utf-8")
