"""Export of blocks as GraphProtos. Large weights are collected for the caller to write."""

from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.locations import get_location_names, get_result_names
from opt_tool.dialects.core.tensors import (
    Array,
    get_element_type,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.onnx.ops import ConstantOp, CustomOp, NoValueOp, OnnxOp
from opt_tool.dialects.onnx.protos import (
    MAX_NESTING_DEPTH,
    pb,
    write_attribute,
    write_tensor,
    write_type,
)
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, is_omitted
from opt_tool.targets.names import NameAllocator
from opt_tool.targets.onnx import custom, opsets

_LARGE_TENSOR_BYTES = 1024


class GraphExporter:
    def __init__(self, function: FuncOp):
        self._function = function
        self._inputs, self._outputs = (
            signature.get_inputs(function),
            signature.get_outputs(function),
        )
        self._tensor_name_allocator = NameAllocator(
            port.name for port in (*self._inputs, *self._outputs)
        )
        self._node_name_allocator = NameAllocator()
        self._name_by_value: dict[SSAValue, str] = {}
        self._attribute_cache: dict[tuple[str, str, int], pb.AttributeProto] = {}
        self._nesting_depth = 0
        ops = list(function.body.walk())
        standard_ops = [
            op for op in ops if isinstance(op, OnnxOp) and not isinstance(op, ConstantOp)
        ]
        self.opset = opsets.select_opset(standard_ops, max(_get_auxiliary_node_opsets(ops)))
        self.ir_version = opsets.get_ir_version(self.opset, _get_value_types(function, ops))
        self.domain_versions: dict[str, int] = {}
        self.weights: list[tuple[str, Array]] = []
        """The initializers of at least `_LARGE_TENSOR_BYTES`. All belong to the main graph."""

    def export_main_graph(self, graph: pb.GraphProto) -> None:
        values_by_name: dict[str, SSAValue] = {}
        for port in (*self._inputs, *self._outputs):
            if not port.name or values_by_name.setdefault(port.name, port.value) is not port.value:
                reason = "is empty" if not port.name else "refers to two different tensors"
                raise UnsupportedError(f"the input or output name '{port.name}' {reason}")
            self._name_by_value.setdefault(port.value, port.name)
        self._export_block(self._function.body.block, graph)
        for name, value in values_by_name.items():
            if self._name_by_value[value] != name:
                graph.node.add(
                    op_type="Identity", input=[self._name_by_value[value]], output=[name]
                )
        for value_infos, ports in ((graph.input, self._inputs), (graph.output, self._outputs)):
            for port in ports:
                write_type(value_infos.add(name=port.name).type, port.value.type, port.dim_names)

    def _export_subgraph(self, parent_op: Operation, block: Block, graph: pb.GraphProto) -> None:
        self._nesting_depth += 1
        if self._nesting_depth > MAX_NESTING_DEPTH:
            raise UnsupportedError(
                f"the nesting depth of regions exceeds {MAX_NESTING_DEPTH}", parent_op
            )
        graph.name = self._node_name_allocator.allocate_name("body")
        for index, argument in enumerate(block.args):
            name = self._name_by_value[argument] = self._tensor_name_allocator.allocate_name(
                "argument"
            )
            argument_type, spec = argument.type, get_tensor_spec(argument.type)
            if parent_op.name == "onnx.Loop" and index < 2 and spec and spec.shape is None:
                # ONNX Runtime requires ranked scalars.
                argument_type = make_tensor_type(spec.dtype, ())
            write_type(graph.input.add(name=name).type, argument_type)
        self._export_block(block, graph)
        assert block.last_op is not None
        yielded_values = set()
        for value in block.last_op.operands:
            name, producer_op = self._name_by_value[value], value.owner
            is_computed = isinstance(producer_op, Operation) and not isinstance(
                producer_op, ConstantOp
            )
            if not is_computed or producer_op.parent is not block or value in yielded_values:
                source_name, name = name, self._tensor_name_allocator.allocate_name(name)
                graph.node.add(op_type="Identity", input=[source_name], output=[name])
            yielded_values.add(value)
            write_type(graph.output.add(name=name).type, value.type)
        self._nesting_depth -= 1

    def _export_block(self, block: Block, graph: pb.GraphProto) -> None:
        for op in block.ops:
            if isinstance(op, ConstantOp):
                self._export_constant(op.array, self._allocate_result_names(op)[0], graph)
            elif isinstance(op, OnnxOp):
                self._export_standard_op(op, graph)
            elif isinstance(op, CustomOp):
                self._export_custom_op(op, graph)
            elif isinstance(op, NoValueOp):
                self._name_by_value[op.results[0]] = ""
            elif op is not block.last_op:
                raise UnsupportedError(f"{op.name} has no equivalent ONNX operator", op)

    def _allocate_result_names(self, op: Operation) -> list[str]:
        result_names = []
        for result, name_hint in zip(op.results, get_result_names(op)):
            if is_omitted(result):
                self._name_by_value[result] = ""
            elif result not in self._name_by_value:
                self._name_by_value[result] = self._tensor_name_allocator.allocate_name(
                    name_hint or op.name.removeprefix("onnx.")
                )
            result_names.append(self._name_by_value[result])
        return result_names

    def _add_node(self, op: Operation, op_type: str, graph: pb.GraphProto) -> pb.NodeProto:
        node_name = next(iter(get_location_names(op.location)), "")
        return graph.node.add(
            op_type=op_type,
            name=self._node_name_allocator.allocate_name(node_name) if node_name else None,
            input=[self._name_by_value[operand] for operand in op.operands],
            output=self._allocate_result_names(op),
        )

    def _export_standard_op(self, op: OnnxOp, graph: pb.GraphProto) -> None:
        node = self._add_node(op, op.op_type, graph)
        while len(node.input) > op.schema.min_input_count and not node.input[-1]:
            node.input.pop()
        while len(node.output) > 1 and not node.output[-1]:
            node.output.pop()
        for name, attribute in op.properties.items():
            if opsets.get_attribute_opset(op.op_type, name) <= self.opset:
                cache_key = (name, op.schema.attributes[name].kind, id(attribute))
                if cache_key not in self._attribute_cache:
                    self._attribute_cache[cache_key] = write_attribute(
                        name, cache_key[1], attribute
                    )
                node.attribute.append(self._attribute_cache[cache_key])
        for name, region in zip(op.region_names, op.regions):
            attribute_proto = node.attribute.add(name=name, type=pb.AttributeProto.GRAPH)
            self._export_subgraph(op, region.block, attribute_proto.g)

    def _export_custom_op(self, op: CustomOp, graph: pb.GraphProto) -> None:
        op_type, domain, version = custom.get_operator_id(op)
        if self.domain_versions.setdefault(domain, version) != version:
            versions_text = f"{self.domain_versions[domain]} and {version}"
            raise UnsupportedError(
                f"the model uses two versions of '{domain}': {versions_text}", op
            )
        node = self._add_node(op, op_type, graph)
        node.domain = domain
        for region, subgraph in zip(op.regions, custom.write_attributes(op, node)):
            self._export_subgraph(op, region.block, subgraph)
        for result, name in zip(op.results, node.output):
            if name and result.type != UNKNOWN_TYPE:
                write_type(graph.value_info.add(name=name).type, result.type)

    def _export_constant(self, array: Array, name: str, graph: pb.GraphProto) -> None:
        if array.nbytes >= _LARGE_TENSOR_BYTES and 0 in array.strides:
            compact_array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if (
                array.nbytes - compact_array.nbytes >= _LARGE_TENSOR_BYTES
                and array.dtype.kind != "c"
            ):
                return self._export_broadcast_constant(compact_array, array.shape, name, graph)
        if array.nbytes >= _LARGE_TENSOR_BYTES and array.dtype != object:
            self.weights.append((name, array))
        else:
            write_tensor(graph.initializer.add(name=name), array)

    def _export_broadcast_constant(
        self, compact_array: Array, expanded_shape: tuple[int, ...], name: str, graph: pb.GraphProto
    ) -> None:
        source_name, shape_name = (
            self._tensor_name_allocator.allocate_name(f"{name}/{suffix}")
            for suffix in ("values", "shape")
        )
        write_tensor(graph.initializer.add(name=shape_name), np.array(expanded_shape, np.int64))
        # ONNX Runtime's Expand supports only native NumPy types. float32 represents the other types
        # exactly.
        is_native = compact_array.dtype.isbuiltin == 1
        self._export_constant(
            compact_array if is_native else compact_array.astype(np.float32), source_name, graph
        )
        expanded_name = (
            name if is_native else self._tensor_name_allocator.allocate_name(f"{name}/expanded")
        )
        graph.node.add(op_type="Expand", input=[source_name, shape_name], output=[expanded_name])
        if not is_native:
            cast_node = graph.node.add(op_type="Cast", input=[expanded_name], output=[name])
            cast_node.attribute.add(
                name="to",
                type=pb.AttributeProto.INT,
                i=get_element_type(compact_array.dtype).onnx_code,
            )
            if "float8" in compact_array.dtype.name:
                cast_node.attribute.add(name="saturate", type=pb.AttributeProto.INT, i=0)


def _get_auxiliary_node_opsets(ops: Sequence[Operation]) -> Iterable[int]:
    """Yield the opsets for the Identity of an output and the Cast of a broadcast constant."""
    for op in ops:
        if op.next_op is None:
            yield opsets.get_min_opset_for_types("Identity", "in", op.operand_types, 1)
        elif isinstance(op, ConstantOp) and 0 in op.array.strides:
            yield opsets.get_min_opset_for_types("Cast", "out", op.result_types, 1)


def _get_value_types(function: FuncOp, ops: Sequence[Operation]) -> Iterable[Attribute]:
    values = (*function.body.block.args, *(result for op in ops for result in op.results))
    return {id(value.type): value.type for value in values}.values()
