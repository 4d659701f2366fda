"""Rows that are parsed once, for many models."""

import itertools
import threading
from collections.abc import Iterator

from pyfmrt.data.blocks import Block, Labels, Source, joined
from pyfmrt.schema import Schema

MAX_ENTRIES = 1 << 27  # 2 GiB. A longer lazy source is read again on each pass


class ParsedOnce:
    """A source that keeps its blocks. A model learns from it exactly what it would from the source itself."""

    def __init__(self, source: Source) -> None:
        self._source, self.lazy = source, source.lazy
        self._kept: dict[object, list[Block]] = {}  # a model that adds fields reads the rows under two schemas
        self._lock = threading.Lock()
        self.fits = True

    def adapt(self, schema: Schema) -> Schema:
        with self._lock:
            return self._source.adapt(schema)

    def _parse(self, schema: Schema, labels: Labels) -> list[Block]:
        blocks, kept, entries = self._source.blocks(schema, labels), [], 0
        if not self.lazy:
            first = list(itertools.islice(blocks, 2))  # a loaded Dataset is one block already, and is not copied
            return first if len(first) < 2 else list(joined(itertools.chain(first, blocks)))
        for block in blocks:
            kept.append(block)
            entries += block.batch.size + block.batch.rows
            if entries > MAX_ENTRIES:
                self.fits = False
                return []
        return kept

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        key = tuple(schema.fields), labels
        with self._lock:
            if self.fits and key not in self._kept:
                self._kept[key] = self._parse(schema, labels)
        return iter(self._kept[key]) if self.fits else self._source.blocks(schema, labels)
