"""Formats whose values have types of their own: JSON Lines and Parquet."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.data._text import label_in
from pyfmrt.data.blocks import Block, Labels, Skip
from pyfmrt.data.columns import Options, Roles
from pyfmrt.data.jsonline import json_record
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import Reader
from pyfmrt.data.streams import chunks
from pyfmrt.data.tables import Frame
from pyfmrt.data.targets import checked_labels, checked_weights
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema
from pyfmrt.util import extras

_PARQUET_ROWS = 16_384


def _number(value: Any) -> Any:
    """A label or weight that was written as text, as a number. Anything else is left for the checks to judge."""
    return label_in(value) if isinstance(value, str) else value


def _label(value: Any, need: Labels) -> float:
    label = _number(value)
    if label is None or label != label:
        if need == Labels.IF_PRESENT:
            return np.nan
        raise InputError("the label is missing")
    checked_label(label, need == Labels.BINARY)
    return float(label)


class _Records(Reader):
    roles: Roles

    def _block(
        self, records: Iterable[tuple[str, Any]], schema: Schema, need: Labels, kept: Any, progress: float
    ) -> Block:
        """Encodes (place, record) one at a time. A record is a dict, or the error that reading it gave."""
        roles, batch = self.roles, Batch()
        label, weight = (roles.label, roles.weight) if need else (None, None)
        matched = roles.match(schema)
        renamed = {column: name for column, name in matched.items() if column != name}
        left_out = [column for column in roles.header if column not in matched]
        labels, weights, skipped = [], [], []
        for place, row in records:
            try:
                if isinstance(row, InputError):
                    raise row
                row_label = 0 if label is None else _label(row.get(label), need)
                row_weight = 1 if weight is None else checked_weight(_number(row.get(weight)))
                for column in left_out:
                    row.pop(column, None)
                for column, splitter in roles.multi.items():
                    if isinstance(row.get(column), str):
                        row[column] = [token.strip(" ") for token in row[column].split(splitter)]
                if renamed:
                    row = {renamed.get(column, column): value for column, value in row.items()}
                schema.codec.encode((row,), batch)
            except InputError as error:
                reason = f"{self.origin.name}, {place}: {error}"
                if not self.options.skip_bad_rows:
                    raise InputError(reason) from None
                skipped.append(Skip(batch.rows, reason))
                continue
            labels.append(row_label)
            weights.append(row_weight)
            if kept is not None:
                kept.append(row)
        return Block(
            batch,
            None if label is None else np.array(labels, np.float64),
            None if weight is None else np.array(weights, np.float64),
            skipped,
            progress,
        )


class JsonlReader(_Records):
    """One object a line. Any line may bring a new key, so the whole file is read once to find the columns."""

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        header: dict[str, Any] = {}
        place = None
        for records, _ in self._chunks():
            for place, record in records:
                if isinstance(record, dict):
                    header.update(dict.fromkeys(record))
                elif not options.skip_bad_rows:
                    raise InputError(f"{origin.name}, {place}: {record}")
                if len(header) > limits.MAX_FIELDS:
                    raise InputError(
                        f"{origin.name}, {place}: there are more than {limits.MAX_FIELDS:,} different keys"
                    )
        if place is None:
            raise InputError(f"{origin.name}: the file is empty")
        self.roles = Roles(list(header), options, origin.name)

    def _chunks(self) -> Iterator[tuple[Iterator[tuple[str, Any]], float]]:
        first = 1
        for text, progress in chunks(self.origin, self.options.encoding, self.options.skip_bad_rows):
            lines = text.decode().split("\n")
            filled = ((at, line) for at, line in enumerate(lines, first) if line.lstrip()[:1] not in ("", "#"))
            yield ((f"line {at}", json_record(line)) for at, line in filled), progress
            first += len(lines) - 1

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        for records, progress in self._chunks():
            yield self._block(records, schema, need, kept, progress)


class ParquetReader(_Records):
    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        with self._opened() as file:
            self.roles = Roles(file.schema_arrow.names, options, origin.name)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"{self.origin.name}: {extras.missing('parquet', 'Parquet')}") from None
        with self.origin.open() as file:
            try:
                yield pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            except InputError:
                raise
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{self.origin.name}: the Parquet file cannot be read: {short_repr(str(error))}"
                ) from None

    def _whole_columns(self, table: Any, schema: Schema, need: Labels) -> Block:
        frame, batch, roles = Frame(table), Batch(), self.roles
        frame.encode(schema, roles.match(schema).items(), 0, frame.rows, batch)
        return Block(
            batch,
            checked_labels(frame.series(roles.label), need) if need and roles.label else None,
            checked_weights(frame.series(roles.weight)) if need and roles.weight else None,
        )

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        with self._opened() as file:
            done, total = 0, file.metadata.num_rows
            roles = self.roles
            used = [*roles.match(schema), *(name for name in (roles.label, roles.weight) if name and need)]
            columns = list(dict.fromkeys(used)) or None
            for table in file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                first, done = done + 1, done + len(table)
                block = None
                if kept is None and not self.roles.multi:
                    # Labels as words, and bad rows, are left to the row-by-row reading, which names the row.
                    with contextlib.suppress(InputError):
                        block = self._whole_columns(table, schema, need)._replace(progress=done / total)
                if block is None:
                    rows = enumerate(Frame(table).dicts(), first)
                    block = self._block(((f"row {at}", row) for at, row in rows), schema, need, kept, done / total)
                yield block
