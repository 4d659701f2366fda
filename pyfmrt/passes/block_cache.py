"""A source's rows in large blocks, for pass after pass."""

import itertools
from collections.abc import Iterator

import numpy as np

from pyfmrt.data.blocks import Block, Labels, Source, joined
from pyfmrt.passes.shuffling import OrderTest
from pyfmrt.schema import Schema
from pyfmrt.util.parallel import ahead

BUFFER_ENTRIES = 1 << 21  # of a lazy Dataset that are in memory at once: 32 MB


class BlockCache:
    """If the rows all fit one block, it is kept."""

    def __init__(self, source: Source, schema: Schema, need: Labels) -> None:
        self.schema = schema
        self._source, self._need = source, need
        self._kept: Block | None = None
        self.order = OrderTest()
        self.rows: int | None = None  # known after one pass, as is `block_count`
        self.block_count = 0
        self.seen_once: set[str] = set()  # the unknown fields that only one row has, as of `check`

    def _read(self) -> Iterator[Block]:
        blocks = self._source.blocks(self.schema, self._need)
        if self._source.lazy:
            return ahead(joined(blocks, BUFFER_ENTRIES), threads=2)  # parsing overlaps learning, and changes no result
        first = list(itertools.islice(blocks, 2))  # a loaded Dataset is one block already, and is not copied
        return iter(first) if len(first) < 2 else joined(itertools.chain(first, blocks))

    def __iter__(self) -> Iterator[Block]:
        if self._kept is not None:
            yield self._kept
            return
        only, rows, count = None, 0, 0
        for count, block in enumerate(self._read(), 1):
            only = block if count == 1 else None
            rows += block.batch.rows
            if self.rows is None and block.labels is not None:
                self.order.add(np.maximum(block.labels, 0) if self._need == Labels.BINARY else block.labels)
            yield block
            del block  # or it would live on while the next is read
        self._kept, self.rows, self.block_count = only, rows, count

    def check(self) -> dict[str | int, int]:
        """Reads every row. Returns the unknown fields, each with the first row that has it."""
        unknown: dict[str | int, int] = {}
        rows = 0
        for block in self:
            self.seen_once = self.seen_once.difference(block.batch.unknown) | block.batch.seen_once.difference(unknown)
            for name, first in block.batch.unknown.items():
                unknown.setdefault(name, rows + first)
            rows += block.batch.rows
        return unknown
