"""The quantization summary, which is stored in a module attribute for the report and `--check`."""

from collections import Counter
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FloatAttr, ModuleOp, f64
from xdsl.ir import Attribute

from opt_tool.dialects.core.attributes import decode_attribute, make_int_attr, make_string_attr
from opt_tool.model import QUANTIZATION_ATTRIBUTE

type Summary = dict[str, Any]
"""JSON-compatible data. See docs/report.md."""


def encode_summary(json_value: Any) -> Attribute:
    """Return `json_value` as an attribute, without the dict entries whose value is None."""
    match json_value:
        case dict():
            return DictionaryAttr(
                {
                    key: encode_summary(value)
                    for key, value in json_value.items()
                    if value is not None
                }
            )
        case list():
            return ArrayAttr(map(encode_summary, json_value))
        case str():
            return make_string_attr(str(json_value))
        case int():
            return make_int_attr(json_value)
    return FloatAttr(round(float(json_value), 3), f64)


def _decode_summary(attribute: Attribute) -> Any:
    if isinstance(attribute, DictionaryAttr):
        return {key: _decode_summary(value) for key, value in attribute.data.items()}
    if isinstance(attribute, ArrayAttr):
        return list(map(_decode_summary, attribute.data))
    return decode_attribute(attribute)


def get_summary(module: ModuleOp) -> Summary | None:
    attribute = module.attributes.get(QUANTIZATION_ATTRIBUTE)
    return _decode_summary(attribute) if isinstance(attribute, DictionaryAttr) else None


def describe_unmeasured_accuracy(*, has_signatures: bool) -> str:
    return "accuracy was not measured: " + (
        "calibration is not supported for a model with signatures"
        if has_signatures
        else "give samples with --calibration"
    )


def format_summary(summary: Summary, file_bytes: int | None, *, has_signatures: bool) -> str:
    """Return one line with the precisions in `summary`, `file_bytes` and the accuracy."""
    layer_counts_by_precision = Counter(
        row["precision"] for row in summary["layers"] if "weight_count" in row
    )
    precision_text = ", ".join(
        f"{layer_count} {precision}"
        for precision, layer_count in layer_counts_by_precision.most_common()
    )
    summary_line = (
        f"quantized to {summary['mode']} (layers with weights: {precision_text or 'none'}); "
    )
    if file_bytes is not None:
        summary_line += f"{file_bytes:,} bytes; "
    if "snr_db" not in summary:
        return summary_line + describe_unmeasured_accuracy(has_signatures=has_signatures)
    summary_line += f"SNR {summary['snr_db']:.1f} dB"
    if "top1_agreement" in summary:
        summary_line += f" and top-1 agreement {summary['top1_agreement']:.0%}"
    if "row_agreement" in summary:
        summary_line += (
            " with the indices that the float model selects, and row agreement"
            f" {summary['row_agreement']:.0%} with the file's own indices,"
        )
    return (
        summary_line + f" on {summary['held_out_count']} held-out samples, on {summary['runtime']}"
    )
