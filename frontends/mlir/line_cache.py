"""A parser cache for lines that differ from an earlier line only in value and location names."""

import re

from xdsl.ir import Block, Operation

from opt_tool.dialects.core.locations import make_location
from opt_tool.frontends.mlir.lexer import SUFFIX_ID_PATTERN, WHITESPACE_PATTERN
from opt_tool.frontends.mlir.parser import ExactParser

# Matches a line with a single-result op. The next line must start with a result name; any other
# line may be a continuation of the op.
_OP_LINE_PATTERN = re.compile(
    rf"%({SUFFIX_ID_PATTERN}) = ([^\r\n]{{1,2000}}+)\r?\n{WHITESPACE_PATTERN}(?=%)"
)
_LOCATION_NAMES_PATTERN = re.compile(r' loc\("([^"\\\v\f]*+)"(?:\("([^"\\\v\f]*+)"\))?\)')
_UNCACHEABLE_PATTERN = re.compile(r"\bloc\b|onnx_node_name|//")
_VALUE_NAME_PATTERN = re.compile(f"%({SUFFIX_ID_PATTERN})")


class LineCachingParser(ExactParser):
    def __init__(self, text: str, file_name: str, first_line: int):
        super().__init__(text, file_name, first_line)
        self._template_by_key: dict[tuple[str, ...], Operation] = {}
        """Parsed ops, keyed by the text between their operands."""

    def _parse_block_body(self, block: Block) -> None:
        offset = self.pos
        while True:
            line_match = _OP_LINE_PATTERN.match(self._text, offset)
            cache_key: tuple[str, ...] = ()
            if line_match is not None:
                cache_key, operand_names, location_names = _split_op_text(line_match[2])
                if op := self._try_instantiate_template(cache_key, operand_names, line_match[1]):
                    op.location = make_location(
                        *location_names, source_location=self._make_source_location(offset)
                    )
                    block.add_op(op)
                    offset = line_match.end()
                    continue
            if offset != self.pos:
                self._resume_from(offset)
            op = self.parse_optional_operation()
            if op is None:
                return
            block.add_op(op)
            offset = self.pos
            if (
                line_match is not None
                and offset == line_match.end()
                and self._is_cacheable(op, cache_key, operand_names)
            ):
                self._template_by_key[cache_key] = op

    def _is_cacheable(
        self, op: Operation, cache_key: tuple[str, ...], operand_names: list[str]
    ) -> bool:
        """Whether `op` can be a template: its line names only its result and operands, in order."""
        key_text, operand_definitions = (
            "".join(cache_key),
            [self.ssa_values.get(name) for name in operand_names],
        )
        return (
            not op.regions
            and operand_definitions == [(operand,) for operand in op._operands]
            and (key_text.startswith('"') or len(set(operand_names)) == len(operand_names))
            and not _UNCACHEABLE_PATTERN.search(key_text)
        )

    def _try_instantiate_template(
        self, cache_key: tuple[str, ...], operand_names: list[str], result_name: str
    ) -> Operation | None:
        template = self._template_by_key.get(cache_key)
        if template is None or result_name in self.ssa_values:
            return None
        operands = []
        for name, template_operand in zip(operand_names, template._operands):
            defined_values = self.ssa_values.get(name)
            if not defined_values or defined_values[0]._type is not template_operand._type:
                return None
            operands.append(defined_values[0])
        op = template.create(
            operands=operands,
            result_types=template.result_types,
            properties=template.properties,
            attributes=template.attributes,
        )
        self._define_values(result_name, op.results)
        return op


def _split_op_text(op_text: str) -> tuple[tuple[str, ...], list[str], tuple[str, ...]]:
    """Return the text between the operands, the operand names, and the location names."""
    location_names: tuple[str, ...] = ("",)
    if location_match := _LOCATION_NAMES_PATTERN.fullmatch(op_text, max(op_text.rfind(" loc("), 0)):
        location_names = (
            (location_match[1],) if location_match[2] is None else location_match.groups()
        )
        op_text = op_text[: location_match.start()]
    segments = _VALUE_NAME_PATTERN.split(op_text)
    return tuple(segments[::2]), segments[1::2], location_names
