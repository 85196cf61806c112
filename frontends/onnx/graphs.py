"""Graph import: one traversal that inlines functions, upgrades nodes and infers types."""

from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.dialects.builtin import DictionaryAttr, NoneType
from xdsl.ir import Attribute, Block, Region, SSAValue

from opt_tool.dialects.core.attributes import make_int_attr, make_string_attr, make_strings_attr
from opt_tool.dialects.core.diagnostics import (
    InputError,
    OptToolError,
    UnsupportedError,
    format_unknown_name,
)
from opt_tool.dialects.core.locations import make_location
from opt_tool.dialects.core.tensors import (
    Array,
    get_static_shape,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.core.verification_cache import VerificationCache
from opt_tool.dialects.onnx import metadata
from opt_tool.dialects.onnx.ops import OPS, CustomOp, YieldOp
from opt_tool.dialects.onnx.protos import (
    ATTRIBUTE_KINDS,
    pb,
    read_sparse_tensor,
    read_tensor,
    read_type,
)
from opt_tool.dialects.onnx.schemas import NEWEST_OPSET
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, OptType, SeqType
from opt_tool.frontends.onnx.attributes import read_attribute
from opt_tool.frontends.onnx.functions import FunctionTable
from opt_tool.frontends.onnx.loops import build_loop
from opt_tool.frontends.onnx.node_builder import NodeBuilder, append_constant, append_op
from opt_tool.frontends.onnx.nodes import (
    Node,
    add_error_location,
    check_nesting_depth,
    decode_name,
    get_initializer_names,
    get_subgraphs,
    get_used_names,
    make_located_error,
    read_nodes,
    sort_nodes_topologically,
)
from opt_tool.frontends.onnx.scopes import InsertionBlock, Scope, read_opsets
from opt_tool.frontends.onnx.storage import TensorStorage
from opt_tool.frontends.onnx.upgrades import UPGRADES, upgrade_and_build_node
from opt_tool.frontends.onnx.value_info import DeclaredTypes

OLDEST_OPSET = 7
_INFERABLE_ATTRIBUTE_KINDS = {"int", "float", "string", "tensor", "graph"}


def get_runtime_inputs(graph: pb.GraphProto) -> list[pb.ValueInfoProto]:
    """Return the inputs of `graph` that have no initializer.

    Older exporters also list the weights as inputs.
    """
    initializer_names = get_initializer_names(graph)
    return [value_info for value_info in graph.input if value_info.name not in initializer_names]


class GraphImporter:
    def __init__(self, model: pb.ModelProto, storage: TensorStorage):
        self._model = model
        self._opsets = read_opsets(model.opset_import)
        self._locate_data = storage.locate_data
        self._functions = FunctionTable(model)
        self._facts = ShapeAnalysis()
        self._declared_types = DeclaredTypes(self._facts)
        self._verification_cache = VerificationCache()

    def import_main_graph(self) -> tuple[Block, list[SSAValue]]:
        """Return the main graph's block, without a terminator, and its output values."""
        graph, block = self._model.graph, Block()
        scope = self._make_scope(graph, InsertionBlock(block), self._opsets)
        for value_info in get_runtime_inputs(graph):
            self._add_input(value_info.name, read_type(value_info.type), scope)
        self._declared_types.use_declared_dims = all(
            get_static_shape(argument) is not None for argument in block.args
        )
        return block, self._import_graph(graph, scope)

    def _make_scope(
        self, graph: pb.GraphProto, insertion_block: InsertionBlock, opsets: dict[str, int]
    ) -> Scope:
        output_names = [value_info.name for value_info in graph.output]
        return Scope(
            insertion_block,
            opsets,
            read_nodes(graph.node),
            output_names,
            (graph.value_info, graph.output),
        )

    def _add_input(self, name: str, type: Attribute, scope: Scope) -> None:
        if not name or name in scope.values:
            raise InputError(f"the input name '{decode_name(name)}' is empty or defined twice")
        block = scope.insertion_block.block
        scope.values[name] = argument = block.insert_arg(type, len(block.args))
        self._facts.declare_value(argument)

    def _import_graph(self, graph: pb.GraphProto, scope: Scope) -> list[SSAValue]:
        initializers: list[tuple[str, pb.TensorProto | pb.SparseTensorProto]] = []
        initializers += ((tensor.name, tensor) for tensor in graph.initializer)
        initializers += ((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        for name, tensor in initializers:
            try:
                if not name or name in scope.values:
                    raise InputError("the name is empty or defined twice")
                if isinstance(tensor, pb.TensorProto):
                    array = read_tensor(tensor, self._locate_data)
                else:
                    array = read_sparse_tensor(tensor, self._locate_data)
            except OptToolError as error:
                raise make_located_error(error, f"initializer '{decode_name(name)}'") from None
            scope.values[name] = append_constant(array, "", name, scope)
        self._import_nodes(scope)
        with add_error_location("graph output"):
            return list(map(scope.get_output_value, scope.outputs))

    def _import_nodes(self, scope: Scope) -> None:
        value_by_name = scope.values
        if scope.caller is not None or scope.name_prefix:
            self._functions.record_inlining(len(scope.nodes), scope.depth)
        for node in sort_nodes_topologically(scope.nodes, value_by_name.__contains__):
            try:
                for name, value in zip(node.outputs, self._import_node(node, scope)):
                    if name:
                        value_by_name[name] = value
                        self._declared_types.refine_type(name, value, scope)
            except OptToolError as error:
                if error.message.startswith("node '"):  # keep the innermost node's location
                    raise
                call_suffix = (
                    f" in the call '{scope.name_prefix[:-1]}'" if scope.name_prefix else ""
                )
                raise make_located_error(error, f"{node}{call_suffix}") from None

    def _import_node(self, node: Node, scope: Scope) -> Sequence[SSAValue]:
        inputs = list(map(scope.get_value, node.inputs))
        if self._functions and (function := self._functions.get_callee(node.proto)) is not None:
            return self._inline_call(function, node, inputs, scope)
        opset = scope.opsets.get(node.domain)
        if opset is None:
            raise InputError(f"no opset is imported for its domain '{decode_name(node.domain)}'")
        node_name = (
            scope.name_prefix + decode_name(proto_name) if (proto_name := node.proto.name) else ""
        )
        if node.domain:
            return self._import_custom_node(node, node_name, opset, inputs, scope)
        if not OLDEST_OPSET <= opset <= NEWEST_OPSET and not _has_supported_schema(
            node.op_type, opset
        ):
            range_text = f"the supported range is {OLDEST_OPSET} to {NEWEST_OPSET}"
            raise UnsupportedError(f"opset {opset} is not supported; {range_text}")
        if node.op_type not in OPS and node.op_type not in UPGRADES:
            raise InputError(format_unknown_name("operator", decode_name(node.op_type), OPS))
        if not any(node.outputs):
            if not node.outputs:
                raise InputError("has no output")
            return ()
        if node.op_type == "Constant" and (array := self._try_read_constant(node)) is not None:
            return [append_constant(array, node_name, node.outputs[0], scope)]

        builder = NodeBuilder(
            node.op_type,
            opset,
            node_name,
            inputs,
            node.outputs,
            {},
            [],
            scope,
            self._facts,
            self._verification_cache,
        )
        subgraphs_by_attribute = {}
        for attribute_name, attribute_kind, proto, defining_scope in self._resolve_attributes(
            node, scope
        ):
            if attribute_kind == "graph":
                subgraphs_by_attribute[attribute_name] = (proto.g, defining_scope)
            elif not attribute_name.startswith("__"):  # by convention, private to the exporter
                builder.properties[attribute_name] = self._read_attribute(
                    attribute_name, attribute_kind, proto
                )
        if len(subgraphs_by_attribute) > 1:
            _check_shadowing(node)
        for attribute_name in OPS[node.op_type].region_names if node.op_type in OPS else ():
            if attribute_name not in subgraphs_by_attribute:
                raise InputError(f"requires the graph attribute '{attribute_name}'")
            builder.regions.append(
                self._import_region(node, *subgraphs_by_attribute.pop(attribute_name), scope)
            )
        if subgraphs_by_attribute:
            raise InputError(f"attribute '{next(iter(subgraphs_by_attribute))}' cannot be a graph")
        if node.op_type == "Loop":
            return build_loop(builder, get_subgraphs(node.proto)[0])
        return upgrade_and_build_node(builder)

    def _try_read_constant(self, node: Node) -> Array | None:
        """Return attribute `value` of the Constant `node`, or None if `node` has another form.

        This is a fast path, because Constant nodes are frequent.
        """
        attributes = node.proto.attribute
        if node.inputs or len(node.outputs) != 1 or len(attributes) != 1:
            return None
        proto = attributes[0]
        has_tensor = proto.name == "value" and proto.HasField("t")
        return read_tensor(proto.t, self._locate_data) if has_tensor else None

    def _resolve_attributes(
        self, node: Node, scope: Scope
    ) -> Iterator[tuple[str, str, pb.AttributeProto, Scope]]:
        """Yield (name, kind, proto, defining scope) per attribute, with references resolved."""
        seen_names = set()
        for proto in node.proto.attribute:
            name, defining_scope = decode_name(proto.name), scope
            if not name or name in seen_names:
                raise InputError(f"the attribute name '{name}' is empty or duplicated")
            seen_names.add(name)
            if referenced_name := proto.ref_attr_name:
                if not scope.name_prefix:
                    raise InputError(
                        f"attribute '{name}' references the function attribute "
                        f"'{decode_name(referenced_name)}' outside a function"
                    )
                if referenced_name not in scope.call_attributes:
                    continue
                proto, defining_scope = scope.call_attributes[referenced_name]
            yield name, ATTRIBUTE_KINDS[proto.type], proto, defining_scope

    def _read_attribute(
        self, name: str, attribute_kind: str, proto: pb.AttributeProto
    ) -> Attribute:
        try:
            return read_attribute(proto, attribute_kind, self._locate_data)
        except OptToolError as error:
            raise make_located_error(error, f"attribute '{name}'") from None

    def _import_region(
        self, node: Node, graph: pb.GraphProto, defining_scope: Scope, parent_scope: Scope
    ) -> Region:
        insertion_block = InsertionBlock(Block(), parent_scope.insertion_block.nesting_depth + 1)
        check_nesting_depth(insertion_block.nesting_depth)
        scope = self._make_scope(graph, insertion_block, defining_scope.opsets)
        scope.outer_scope, scope.depth = defining_scope, parent_scope.depth + 1
        scope.name_prefix, scope.call_attributes = (
            defining_scope.name_prefix,
            defining_scope.call_attributes,
        )
        for index, value_info in enumerate(get_runtime_inputs(graph)):
            with add_error_location(f"input '{decode_name(value_info.name)}'"):
                argument_type = _get_argument_type(
                    node, index, read_type(value_info.type), parent_scope
                )
            self._add_input(value_info.name, argument_type, scope)
        insertion_block.block.add_op(YieldOp(operands=self._import_graph(graph, scope)))
        return Region(insertion_block.block)

    def _inline_call(
        self, function: pb.FunctionProto, node: Node, inputs: list[SSAValue], caller: Scope
    ) -> list[SSAValue]:
        if len(inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise InputError(
                f"has {len(inputs)} inputs and {len(node.outputs)} outputs, but the function "
                f"declares {len(function.input)} and {len(function.output)}"
            )
        call_name = decode_name(node.proto.name or next(filter(None, node.outputs), node.op_type))
        scope = Scope(
            caller.insertion_block,
            self._opsets | read_opsets(function.opset_import),
            read_nodes(function.node),
            [
                formal_name
                for formal_name, actual_name in zip(function.output, node.outputs)
                if actual_name
            ],
            [function.value_info],
            depth=caller.depth + 1,
            name_prefix=f"{caller.name_prefix}{call_name}/",
            caller=caller,
            result_names={
                formal_name: actual_name
                for formal_name, actual_name in zip(function.output, node.outputs)
                if actual_name
            },
        )
        for index, formal_name in enumerate(function.input):
            scope.values[formal_name] = (
                inputs[index] if index < len(inputs) else scope.get_value("")
            )
        scope.values.pop("", None)
        for proto in function.attribute_proto:
            scope.call_attributes[proto.name] = (proto, scope)
        for attribute_name, _, proto, defining_scope in self._resolve_attributes(node, caller):
            scope.call_attributes[attribute_name] = (proto, defining_scope)
        self._import_nodes(scope)
        return [
            scope.get_value(formal_name if actual_name else "")
            for formal_name, actual_name in zip(function.output, node.outputs)
        ]

    def _import_custom_node(
        self, node: Node, node_name: str, domain_version: int, inputs: list[SSAValue], scope: Scope
    ) -> Sequence[SSAValue]:
        if not (node.op_type and isinstance(node.op_type, str) and isinstance(node.domain, str)):
            raise InputError(
                f"op_type ({node.op_type!r}) or domain ({node.domain!r}) is empty or not UTF-8"
            )
        attributes, ambiguous_kind_by_name, regions, region_names = {}, {}, [], []
        for attribute_name, attribute_kind, proto, defining_scope in self._resolve_attributes(
            node, scope
        ):
            if attribute_kind in ("graph", "graphs"):
                for graph in [proto.g] if attribute_kind == "graph" else proto.graphs:
                    regions.append(self._import_region(node, graph, defining_scope, scope))
                    region_names.append(attribute_name)
            else:
                attributes[attribute_name] = self._read_attribute(
                    attribute_name, attribute_kind, proto
                )
            if attribute_kind not in _INFERABLE_ATTRIBUTE_KINDS and not (
                proto.ints or proto.floats or proto.strings
            ):
                ambiguous_kind_by_name[attribute_name] = make_string_attr(attribute_kind)
        properties = {
            metadata.FUNCTION_NAME: make_string_attr(node.op_type),
            metadata.DOMAIN_NAME: make_string_attr(node.domain),
            metadata.DOMAIN_VERSION: make_int_attr(domain_version),
        }
        if regions:
            properties[metadata.REGION_NAMES] = make_strings_attr(region_names)
        if ambiguous_kind_by_name:
            properties[metadata.ATTRIBUTE_KINDS] = DictionaryAttr(ambiguous_kind_by_name)
        op = CustomOp(
            operands=inputs,
            result_types=[
                self._declared_types.get_custom_result_type(output_name, scope)
                for output_name in node.outputs
            ],
            properties=properties,
            attributes=attributes,
            regions=regions,
        )
        op.location = make_location(node_name, *map(scope.get_ir_name, node.outputs))
        append_op(op, scope, self._facts)
        return op.results


def _check_shadowing(node: Node) -> None:
    """Reject an initializer that shadows a captured value, which runtimes resolve differently."""
    captured_names = set(get_used_names(node)[len(node.inputs) :])
    for graph in get_subgraphs(node.proto):
        if shadowed_names := captured_names & get_initializer_names(graph):
            raise UnsupportedError(
                f"the initializer '{decode_name(min(shadowed_names))}' of one branch "
                "shadows an outer tensor "
                "that the other branch reads, and runtimes resolve the name differently; "
                "rename the initializer"
            )


def _has_supported_schema(op_type: str, opset: int) -> bool:
    """Whether `op_type` has the same schema at the older `opset` as at `OLDEST_OPSET`."""
    if not (0 < opset < OLDEST_OPSET and op_type in OPS):
        return False
    from onnx import defs

    return (
        defs.has(op_type, opset) and defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset
    )


def _get_argument_type(
    node: Node, argument_index: int, declared_type: Attribute, scope: Scope
) -> Attribute:
    """Return the type of body argument `argument_index`, with its shapes erased.

    The shapes may vary per iteration.
    """
    if node.domain:
        return declared_type
    if node.op_type == "Loop" and argument_index < 2:
        spec = get_tensor_spec(declared_type)
        return make_tensor_type(
            (np.int64, np.bool_)[argument_index], (1,) if spec and spec.shape else ()
        )
    if (
        declared_type == UNKNOWN_TYPE
        and node.op_type in ("Loop", "Scan")
        and argument_index < len(node.inputs)
    ):
        input_type = scope.get_value(node.inputs[argument_index]).type
        declared_type = UNKNOWN_TYPE if isinstance(input_type, NoneType) else input_type
    return _erase_shapes(declared_type)


def _erase_shapes(type: Attribute) -> Attribute:
    if spec := get_tensor_spec(type):
        return make_tensor_type(spec.dtype, None)
    if isinstance(type, SeqType | OptType):
        return type.__class__(_erase_shapes(type.element))
    return type
