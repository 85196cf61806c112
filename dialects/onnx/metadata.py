"""The names of attributes that the IR preserves only for ONNX export.

An `onnx.Custom` op stores its ONNX attributes as attributes, and `RESERVED_NAMES` as properties.
"""

FUNCTION_NAME = "function_name"
DOMAIN_NAME = "domain_name"
DOMAIN_VERSION = "domain_version"
REGION_NAMES = "region_names"
"""The graph attribute name of each region."""
ATTRIBUTE_KINDS = "attribute_kinds"
"""The ONNX type of each attribute whose value is ambiguous, such as an empty list."""
UNSUPPORTED_REASON = "unsupported_reason"
"""The reason that `expand-contrib` did not expand the op."""
RESERVED_NAMES = (
    FUNCTION_NAME,
    DOMAIN_NAME,
    DOMAIN_VERSION,
    REGION_NAMES,
    ATTRIBUTE_KINDS,
    UNSUPPORTED_REASON,
    "onnx_node_name",
)

# Attributes of the module.
GRAPH_NAME = "onnx.graph_name"
METADATA_PROPS = "onnx.metadata_props"
MODEL_FIELD_BY_ATTRIBUTE_NAME = {
    "onnx.doc_string": "doc_string",
    "onnx.domain": "domain",
    "onnx.model_version": "model_version",
}
