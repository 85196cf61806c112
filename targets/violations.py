"""The error that lists a model's legality violations, in at most `_MAX_GROUP_COUNT` groups."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.onnx.ops import get_operator_name
from opt_tool.targets.check_failure import CheckFailure

_MAX_GROUP_COUNT = 10
_MAX_SUBJECT_COUNT = 2
_MAX_NAME_LENGTH = 48
_MAX_SUMMARY_OPERATOR_COUNT = 20
_INSTANCE_DETAILS_PATTERN = re.compile(r"node '[^']*'|\[[^]]*\]|(?<!\w)[\d?][\d?x,.]*")
"""Matches the node names, lists, shapes and numbers in a reason, which grouping ignores."""


class Violation(NamedTuple):
    subject: Operation | str
    """The op that cannot be encoded, or a description such as `input 'x'`."""
    failure: CheckFailure


class _ViolationGroup(NamedTuple):
    operator_name: str
    failure: CheckFailure
    description_by_subject: dict[object, str]
    """The description of each distinct node, input or output."""


class IllegalModelError(UnsupportedError):
    def __init__(self, runtime: str, violations: Sequence[Violation], hint: str):
        self.runtime, self.violations, self.hint = runtime, violations, hint
        super().__init__(self._format_message({}))

    def set_source_operators(self, operators_by_node: Mapping[str, str]) -> None:
        """Rebuild the message with the source operator names in `operators_by_node`."""
        self.message = self._format_message(operators_by_node)
        self.args = (self.message,)

    def _format_message(self, operators_by_node: Mapping[str, str]) -> str:
        groups = _group_violations(self.violations, operators_by_node)
        lines = [
            f"{self.runtime} cannot run this model:",
            *_format_groups(groups[:_MAX_GROUP_COUNT]),
        ]
        if groups[_MAX_GROUP_COUNT:]:
            lines.append(_summarize_groups(groups[_MAX_GROUP_COUNT:]))
        return "\n  ".join([*lines, self.hint] if self.hint else lines)


def _describe_operator(op: Operation, operators_by_node: Mapping[str, str]) -> str:
    """Return the source operator name of `op`, and its current name if the two differ."""
    current_name = get_operator_name(op)
    source_name = operators_by_node.get(get_node_name(op), current_name)
    has_same_name = (
        source_name.lower() == current_name.removeprefix("barracuda.").replace("_", "").lower()
    )
    return (
        source_name
        if has_same_name or source_name == current_name
        else f"{source_name}, compiled to {current_name}"
    )


def _group_violations(
    violations: Iterable[Violation], operators_by_node: Mapping[str, str]
) -> list[_ViolationGroup]:
    """Group `violations` by operator and reason, ignoring sizes.

    The result lists the first group of each operator, followed by all remaining groups.
    """
    group_by_key: dict[tuple[str, str], _ViolationGroup] = {}
    for subject, failure in violations:
        operator_name, description = "", subject
        if not isinstance(subject, str):
            operator_name = _describe_operator(subject, operators_by_node)
            if len(node_name := get_node_name(subject)) > _MAX_NAME_LENGTH:
                node_name = f"...{node_name[-_MAX_NAME_LENGTH:]}"
            description = f"node '{node_name}'" if node_name else "an unnamed node"
        key = operator_name, _INSTANCE_DETAILS_PATTERN.sub("", failure.format_message())
        group = group_by_key.setdefault(key, _ViolationGroup(operator_name, failure, {}))
        group.description_by_subject[subject] = str(description)
    first_group_by_operator = {
        group.operator_name: group for group in reversed(group_by_key.values())
    }
    return sorted(
        group_by_key.values(),
        key=lambda group: first_group_by_operator[group.operator_name] is not group,
    )


def _format_groups(groups: Sequence[_ViolationGroup]) -> list[str]:
    """Format one line per group. A hint shared by several `groups` is printed once, at the end."""
    groups_by_hint: dict[str, list[_ViolationGroup]] = {}
    for group in groups:
        if group.operator_name and (hint := group.failure.format_hints()):
            groups_by_hint.setdefault(hint, []).append(group)
    shared_hints = [hint for hint in groups_by_hint if len(groups_by_hint[hint]) > 1]
    lines = [_format_group(group, shared_hints) for group in groups]
    for hint in shared_hints:
        operator_names = dict.fromkeys(
            group.operator_name.partition(",")[0] for group in groups_by_hint[hint]
        )
        lines.append(f"for {', '.join(operator_names)}: {hint}")
    return lines


def _format_group(group: _ViolationGroup, omitted_hints: Sequence[str]) -> str:
    descriptions, failure = list(group.description_by_subject.values()), group.failure
    subjects_text = ", ".join(descriptions[:_MAX_SUBJECT_COUNT])
    if len(descriptions) > _MAX_SUBJECT_COUNT:
        subjects_text += f" and {len(descriptions) - _MAX_SUBJECT_COUNT:,} more"
    if group.operator_name:
        subjects_text += f" ({group.operator_name})"
    is_hint_omitted = failure.format_hints() in omitted_hints
    return f"{subjects_text}: {failure.reason if is_hint_omitted else failure.format_message()}"


def _summarize_groups(groups: Iterable[_ViolationGroup]) -> str:
    subject_count_by_operator = Counter[str]()
    for group in groups:
        source_name = group.operator_name.partition(",")[0]
        subject_count_by_operator[source_name or "input or output"] += len(
            group.description_by_subject
        )
    summary_items = [
        f"{name} ({subject_count:,})"
        for name, subject_count in subject_count_by_operator.most_common()
    ]
    if omitted_items := summary_items[_MAX_SUMMARY_OPERATOR_COUNT:]:
        summary_items[_MAX_SUMMARY_OPERATOR_COUNT:] = [f"{len(omitted_items):,} other operators"]
    return f"also unsupported: {', '.join(summary_items)}"
