"""The rows of the graph diagram: one for each layer that processes data, in execution order."""

from dataclasses import dataclass, field
from typing import Literal

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import ActivatedLayer
from opt_tool.dialects.barracuda.slots import C, H
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.tensors import get_dtype, get_shape, get_static_shape
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.dialects.signature import Port
from opt_tool.model import is_transpose
from opt_tool.reporting.conflicts import describe_port_order
from opt_tool.reporting.constraints import ConstraintAnalysis, is_view
from opt_tool.reporting.descriptions import Layout
from opt_tool.reporting.explanations import get_op_type_name

type Color = Layout | Literal["transpose", "any"]

_COLORS_BY_PORT_ORDER: dict[str, Color] = {
    "in ONNX order": "onnx",
    "channels-last": "channels-last",
}


@dataclass(eq=False)
class Row:
    node: Operation | Port
    node_type: str
    name: str
    value: SSAValue | None
    color: Color
    source_indices: list[int] = field(default_factory=list)
    depth: int = 0
    """The number of enclosing branch and loop bodies."""


def build_rows(function: FuncOp) -> list[Row]:
    builder = _RowBuilder(function)
    builder.add_block_rows(function.body.block, 0)
    for port in signature.get_outputs(function):
        builder.add_port_row(port, "output", builder.get_source_indices([port.value]))
    builder.get_source_indices(list(builder.unused_inputs_by_value))
    _propagate_colors(builder.rows)
    return builder.rows


class _RowBuilder:
    def __init__(self, function: FuncOp):
        self.constraint_analysis = ConstraintAnalysis(function)
        self.unused_inputs_by_value = {port.value: port for port in signature.get_inputs(function)}
        self.rows: list[Row] = []
        self.row_index_by_value: dict[SSAValue, int] = {}

    def add_row(self, row: Row) -> int:
        self.rows.append(row)
        return len(self.rows) - 1

    def add_port_row(self, port: Port, node_type: str, source_indices: list[int]) -> int:
        color = _COLORS_BY_PORT_ORDER.get(describe_port_order(port), "any")
        return self.add_row(Row(port, node_type, port.name, port.value, color, source_indices))

    def get_source_indices(self, values: list[SSAValue]) -> list[int]:
        """Return the row indices of `values`, adding the row of an input port on its first use."""
        for value in values:
            if port := self.unused_inputs_by_value.pop(value, None):
                self.row_index_by_value[value] = self.add_port_row(port, "input", [])
        return list(
            dict.fromkeys(
                self.row_index_by_value[value]
                for value in values
                if value in self.row_index_by_value
            )
        )

    def add_block_rows(self, block: Block, depth: int) -> None:
        for op in block.ops:
            if op is block.last_op or has_trait(op, ReadsShapeOnly):
                continue
            if any(is_weight(result) or is_omitted(result) for result in op.results):
                continue
            source_indices = self.get_source_indices(
                list(op.operands[:1] if is_view(op) else op.operands)
            )
            if is_view(op):
                self.row_index_by_value.update(zip(op.results, source_indices))
            elif source_indices or op.regions or not all(map(_is_shape_value, op.results)):
                self.row_index_by_value.update(
                    dict.fromkeys(op.results, self._add_op_rows(op, source_indices, depth))
                )

    def _add_op_rows(self, op: Operation, source_indices: list[int], depth: int) -> int:
        node_type, node_name, result = (
            get_op_type_name(op),
            get_node_name(op),
            next(iter(op.results), None),
        )
        if isinstance(op, ActivatedLayer) and op.activation != "none":
            node_type += f" + {op.activation}"
        color = self._get_color(op)
        if op.regions and not depth:  # add the input rows before the rows of the body
            self.get_source_indices(
                [value for nested_op in op.walk() for value in nested_op.operands]
            )
        row_index = self.add_row(
            Row(
                op,
                node_type,
                node_name,
                None if op.regions else result,
                color,
                source_indices,
                depth,
            )
        )
        yielded_row_indices = []
        for region_index, region in enumerate(op.regions):
            if region_index:
                row_index = self.add_row(
                    Row(op, "else", node_name, None, color, [row_index], depth)
                )
            self.row_index_by_value.update(dict.fromkeys(region.block.args, row_index))
            self.add_block_rows(region.block, depth + 1)
            terminator = region.block.last_op
            yielded_row_indices += self.get_source_indices(
                list(terminator.operands) if terminator else []
            )
        if op.regions:
            return self.add_row(
                Row(
                    op,
                    f"end {node_type}",
                    node_name,
                    result,
                    color,
                    [row_index, *yielded_row_indices],
                    depth,
                )
            )
        return row_index

    def _get_color(self, op: Operation) -> Color:
        if is_transpose(op):
            return "transpose"
        value = next(iter((*op.results, *op.operands)), None)
        constraint = value and self.constraint_analysis.get_constraint(op, value)
        return (constraint and constraint.layout) or "any"


def _is_shape_value(value: SSAValue) -> bool:
    return get_static_shape(value) is not None and get_dtype(value).name == "int64"


def _propagate_colors(rows: list[Row]) -> None:
    """Assign each unconstrained row of `rows` the color of its producers, or else its users."""
    for row in rows:
        for source_row in (rows[index] for index in row.source_indices):
            if _inherits_color(row, source_row):
                row.color = source_row.color
    for row in reversed(rows):
        for source_row in (rows[index] for index in row.source_indices):
            if source_row.color == "any" and row.color != "transpose":
                source_row.color = row.color


def _inherits_color(row: Row, source_row: Row) -> bool:
    if row.color == "features-last" and source_row.color == "channels-last":
        # A dense layer that keeps the spatial dimensions produces a feature map.
        source_shape, row_shape = (
            (node_row.value and get_shape(node_row.value)) or () for node_row in (source_row, row)
        )
        return source_shape[:-1] == row_shape[:-1] and source_shape[H:C] != (1, 1)
    return row.color == "any" and source_row.color not in ("transpose", "onnx")
