"""The base class of the builders that convert a function into a new block."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from xdsl.ir import Block, Operation

from opt_tool.transforms.rewriting.scopes import ScopedCache


class BlockBuilder:
    """Appends ops to `block`. `cache` holds only values that dominate the insertion point."""

    def __init__(self, block: Block):
        self.block = block
        self.cache: ScopedCache[Hashable, Any] = ScopedCache()

    @contextmanager
    def enter_block(self, block: Block) -> Iterator[None]:
        """Append to the nested `block`. Cache entries added in `block` are discarded on exit."""
        outer_block, self.block = self.block, block
        with self.cache.enter_scope():
            yield
        self.block = outer_block

    def append_op[OpT: Operation](self, op: OpT) -> OpT:
        self.block.add_op(op)
        return op
