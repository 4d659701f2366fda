"""What every source of rows hands to the model: encoded rows, with their labels and weights."""

import collections
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.rows._batch import Batch
from pyfmrt.rows.kinds import MEASURED_VECTOR, VectorLength
from pyfmrt.schema import Schema

Floats = NDArray[np.float64]
_SLICE_ENTRIES = 1 << 15
_ENTRIES_A_SKIP = 64  # its reason, which has the path in it, may take as much memory


class Labels(enum.IntEnum):
    """What the caller needs of the labels. The numbers are those of the enum in _text.pxd."""

    UNUSED = 0
    IF_PRESENT = 1  # NaN where there is none
    REAL = 2
    BINARY = 3  # from 0 to 1, or -1, as written


class Skip(NamedTuple):
    """A bad row that was left out."""

    before_row: int
    reason: str


class Block(NamedTuple):
    batch: Batch
    labels: Floats | None = None
    weights: Floats | None = None
    skipped: Sequence[Skip] = ()
    progress: float = 1.0  # the share of the source that has been read
    groups: Sequence[Any] | None = None  # each row's value in the column `by`

    @property
    def slice_rows(self) -> int:
        """Enough rows for a call to be cheap, and few enough for threads to share evenly and Ctrl-C to be quick."""
        return max(1, _SLICE_ENTRIES * self.batch.rows // max(self.batch.size, self.batch.rows, 1))


class Source(Protocol):
    """Rows that can be passed over many times."""

    @property
    def lazy(self) -> bool:
        """Whether the rows may be too many to hold in memory."""

    def adapt(self, schema: Schema) -> Schema:
        """The schema with the splitters that these rows need, and new fields of inferred kinds."""

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]: ...


def schema_for(source: Source, schema: Schema) -> Schema:
    """The schema to learn the source with. A vector without a length takes that of its first value."""
    schema = source.adapt(schema)
    while schema.unsized:
        measuring = schema.with_kinds({str(schema.fields[number].name): MEASURED_VECTOR for number in schema.unsized})
        try:
            collections.deque(source.blocks(measuring, Labels.UNUSED), maxlen=0)
            break
        except VectorLength as found:
            name, length = found.args
            schema = schema.with_kinds({name: f"vector of {min(length, limits.MAX_TOKENS - 1)}"})
    return schema


def forget_unknown(batch: Batch, names: Iterable[str]) -> None:
    """For columns that are left out on purpose, so that the model neither adds them nor warns of them."""
    for name in names:
        if batch.unknown.pop(name, None) is not None:
            batch.unknown_count = max(batch.unknown_count - batch.rows, len(batch.unknown))


def joined(blocks: Iterable[Block], most_entries: float = np.inf) -> Iterator[Block]:
    """Joins blocks until they reach a size. Each is let go once copied."""
    batch = Batch()
    parts: list[Block] = []
    counts: list[int] = []
    skipped: list[Skip] = []

    def full() -> Block:
        labels = [part.labels for part in parts if part.labels is not None]
        weighted = any(part.weights is not None for part in parts)
        weights = [
            np.ones(rows) if part.weights is None else part.weights
            for part, rows in zip(parts, counts, strict=True)
            if weighted
        ]
        return Block(
            batch,
            np.concatenate(labels) if labels else None,
            np.concatenate(weights) if weights else None,
            skipped,
            parts[-1].progress,
        )

    for block in blocks:
        skipped += [Skip(batch.rows + row, reason) for row, reason in block.skipped]
        batch.extend(block.batch)
        counts.append(block.batch.rows)
        parts.append(block._replace(batch=batch))
        if batch.size + batch.rows + _ENTRIES_A_SKIP * len(skipped) >= most_entries:
            yield full()
            batch, parts, counts, skipped = Batch(), [], [], []
    if parts:
        yield full()
