"""Construction of an `onnx.Loop` with a given trip count, and inlining of a loop body."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from xdsl.ir import Attribute, Block, Region, SSAValue

from opt_tool.dialects.core.tensors import make_tensor_type
from opt_tool.dialects.onnx.ops import OPS, ConstantOp, OnnxOp, YieldOp
from opt_tool.transforms.rewriting.driver import Rewriter

type BodyBuilder = Callable[[SSAValue, list[SSAValue]], Sequence[SSAValue]]
"""Maps the iteration index and carried values to the next carried values and the scan elements."""


def emit_counted_loop(
    rewriter: Rewriter,
    trip_count: SSAValue,
    initial_values: Sequence[SSAValue],
    carried_types: Sequence[Attribute],
    scan_types: Sequence[Attribute],
    build_body: BodyBuilder,
) -> OnnxOp:
    """Emit a Loop of `trip_count` iterations. `build_body` emits the body through `rewriter`."""
    condition = rewriter.insert_op(ConstantOp.create_from_array(np.array(True))).result
    body = Block(arg_types=[make_tensor_type("int64", ()), condition.type, *carried_types])
    loop = OPS["Loop"].create(
        operands=[trip_count, condition, *initial_values],
        result_types=[*carried_types, *scan_types],
        regions=[Region(body)],
    )
    rewriter.insert_derived_op(loop)
    terminator = YieldOp.create(location=rewriter.op.location)
    body.add_op(terminator)
    with insert_into_block(rewriter, body):
        terminator.set_operands([body.args[1], *build_body(body.args[0], list(body.args[2:]))])
    return loop


@contextmanager
def insert_into_block(rewriter: Rewriter, block: Block) -> Iterator[None]:
    """Make `rewriter` insert before the terminator of `block`."""
    assert block.last_op is not None
    rewritten_op, rewriter.op = rewriter.op, block.last_op
    try:
        yield
    finally:
        rewriter.op = rewritten_op


def inline_block(rewriter: Rewriter, block: Block, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """Insert copies of the ops of `block`, reading `arguments`, and return the yielded values."""
    value_mapping: dict[SSAValue, SSAValue] = dict(zip(block.args, arguments, strict=True))
    *ops, terminator = block.ops
    for op in ops:
        rewriter.insert_op(op.clone(value_mapping))
    return [value_mapping.get(value, value) for value in terminator.operands]
