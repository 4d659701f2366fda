"""Parquet files, in batches whose size does not depend on the file's."""

import contextlib
import importlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from pyfmrt import limits
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import starts_of
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.pages import VALUE_BYTES, largest_row
from pyfmrt.data.records import RecordReader, Records
from pyfmrt.data.tables import Frame
from pyfmrt.data.targets import checked_labels, checked_weights
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema
from pyfmrt.util import extras

_BATCH_ROWS, _BATCH_BYTES = 16_384, 8 << 20
_BUFFER_BYTES = 1 << 16  # for each column
_DICT_BYTES = 1 << 20  # of rows at a time, where they become dicts


def _coded_columns(metadata: Any) -> list[str]:
    """Those of text that are best left as dictionaries, in which a long value that repeats takes its room once."""
    texts = [at for at in range(metadata.num_columns) if metadata.schema.column(at).physical_type == "BYTE_ARRAY"]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = {at: group.column(at) for at in texts}
        texts = [
            at
            for at, chunk in chunks.items()
            if chunk.has_dictionary_page
            and chunk.total_uncompressed_size < limits.MAX_LINE_BYTES + 4 * chunk.num_values
        ]
    return [metadata.schema.column(at).path for at in texts]


def _repeated_bytes(array: Any) -> int:
    """What its dictionaries' values come to, with each counted as often as it is used."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        is_text = types.is_string(array.type.value_type) or types.is_binary(array.type.value_type)
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0 if is_text else 0
    if types.is_struct(array.type):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if hasattr(array, "values") else 0


def _has_objects(kind: Any) -> bool:
    """Whether it is a map or a list of structs, or a struct with one inside."""
    from pyarrow import types

    if types.is_struct(kind):
        return any(_has_objects(field.type) for field in kind)
    return bool(types.is_map(kind) or (hasattr(kind, "value_field") and types.is_struct(kind.value_type)))


class _Opened(NamedTuple):
    parquet: Any
    stream: BinaryIO
    coded: list[str]


def _batch_rows(file: _Opened, number: int, columns: list[str] | None) -> int:
    """How many rows of a row group to unpack at once, or 0 if one is too large."""
    group, wanted, coded = file.parquet.metadata.row_group(number), set(columns or ()), set(file.coded)
    chunks = {
        at: chunk
        for at, chunk in enumerate(map(group.column, range(group.num_columns)))
        if columns is None or not wanted.isdisjoint([chunk.path_in_schema, *starts_of(chunk.path_in_schema)])
    }
    sizes = {at: chunk.total_uncompressed_size + VALUE_BYTES * chunk.num_values for at, chunk in chunks.items()}
    size, largest = sum(sizes.values()), 0
    # The footer gives the average row. Only where that leaves room for too large a batch are the pages looked at.
    for at, chunk in chunks.items():
        expands = (
            chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and chunk.path_in_schema not in coded
        )
        if expands or sizes[at] * len(sizes) > limits.MAX_BATCH_BYTES // 2:
            largest += largest_row(file.stream, chunk, file.parquet.schema.column(at), expands)
    if max(largest, size // group.num_rows) > limits.MAX_BATCH_BYTES:
        return 0
    by_average, by_largest = (
        _BATCH_BYTES * group.num_rows // max(size, 1),
        limits.MAX_BATCH_BYTES // 4 // max(largest, 1),
    )
    return int(max(min(by_average, by_largest, _BATCH_ROWS), 1))


class ParquetReader(RecordReader):
    _unit = "row"

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        with self._opened() as file:
            schema = file.parquet.schema_arrow
            # Only the rows can show which keys these have.
            self._sampled = {field.name for field in schema if _has_objects(field.type) and not options.private}
            header = Frame(schema.empty_table()).flatten(self._is_record)
            if self._sampled and (first := next(self._batches(file, None), None)) is not None:
                header = Frame(first).flatten(self._is_record)
        self.roles = self.roles_of(header)

    def _is_record(self, name: str, objects: Sequence[Any] | None) -> bool:
        """`objects` is None for a struct."""
        return (
            self.is_record(name, [{"": ""}])
            if objects is None
            else bool(self._sampled) and self.is_record(name, objects)
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[_Opened]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"{self.origin.name}: {extras.missing('parquet', 'Parquet')}") from None
        with self.origin.unpacked() as (file, _):
            try:
                metadata = pyarrow.parquet.read_metadata(file)
                if re.search(rb"(interval|period)\[", (metadata.metadata or {}).get(b"pandas", b"")):
                    with contextlib.suppress(ImportError):  # which tells pyarrow what those types are
                        importlib.import_module("pandas.core.arrays.arrow.extension_types")
                coded = _coded_columns(metadata)
                parquet = pyarrow.parquet.ParquetFile(
                    file,
                    metadata=metadata,
                    read_dictionary=coded,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                yield _Opened(parquet, file, coded)
            except InputError:
                raise
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{self.origin.name}: the Parquet file cannot be read: {short_repr(str(error))}"
                ) from None

    def _too_large(self, first_row: int) -> InputError:
        return InputError(
            f"{self.origin.name}, from row {first_row}: a batch of rows expands to more than "
            f"{limits.MAX_BATCH_BYTES >> 20} MiB, or a text is longer than {limits.MAX_LINE_BYTES >> 20} MiB; "
            "leave the largest columns out with the option ignore (--ignore)"
        )

    def _batches(self, file: _Opened, columns: list[str] | None) -> Iterator[Any]:
        import pyarrow as pa

        done = 0
        for group in range(file.parquet.metadata.num_row_groups):
            if not file.parquet.metadata.row_group(group).num_rows:
                continue
            if not (count := _batch_rows(file, group, columns)):
                raise self._too_large(done + 1)
            for batch in file.parquet.iter_batches(count, [group], columns, use_threads=False):
                repeated = sum(map(_repeated_bytes, batch.columns))
                if batch.get_total_buffer_size() + repeated > limits.MAX_BATCH_BYTES:
                    raise self._too_large(done + 1)
                table, done = pa.Table.from_batches([batch]), done + len(batch)
                for name, value in self.origin.partitions.items():
                    if name in self.added:
                        table = table.append_column(name, pa.repeat(value, len(batch)))
                step = max(_BATCH_BYTES * len(table) // max(repeated, _BATCH_BYTES), 1)
                yield from (table.slice(start, step) for start in range(0, len(table), step))

    def sample(self, rows: int) -> dict[str, list[Any]]:
        sample: dict[str, list[Any]] = {}
        with contextlib.suppress(InputError), self._opened() as file:
            for table, _ in zip(self._batches(file, self._holding(file, self.roles.spellings)), range(8), strict=False):
                frame, rows = Frame(table.slice(0, rows)), rows - len(table)
                for name in frame.flatten(self._is_record):
                    sample.setdefault(name, []).extend(frame.values(name))
                if rows <= 0:
                    break
        return sample

    def _holding(self, file: _Opened, names: Any) -> list[str] | None:
        """The file's own columns that hold these. None stands for all, as some must be read to count the rows."""
        wanted = {start for name in names if name for start in (name, *starts_of(name))}
        return [name for name in file.parquet.schema_arrow.names if name in wanted] or None

    def _whole_columns(self, table: Any, schema: Schema, matched: dict[str, str], need: Labels) -> Block:
        frame, batch, roles = Frame(table), Batch(), self.roles
        if not matched.keys() <= set(frame.flatten(self._is_record)):
            raise InputError("the columns are not the first batch's")
        frame.encode(schema, matched.items(), 0, frame.rows, batch)
        return Block(
            batch,
            checked_labels(frame.series(roles.label), need) if need and roles.label else None,
            checked_weights(frame.series(roles.weight)) if need and roles.weight else None,
            groups=None if roles.by is None else frame.values(roles.by),
        )

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        roles, parser = self.roles, self._parser(schema, need)
        matched = roles.match(schema)
        unknown = [name for name in matched.values() if name not in schema.numbers]
        has_objects = any(
            name in schema.codec.records or not schema.numbers.keys().isdisjoint(starts_of(name)) for name in unknown
        )
        has_objects |= any(not self._sampled.isdisjoint([name, *starts_of(name)]) for name in matched)
        by_row = kept is not None or has_objects or roles.codec(schema) is not schema.codec
        with self._opened() as file:
            done, total = 0, file.parquet.metadata.num_rows
            columns = self._holding(file, [*matched, roles.by, *([roles.label, roles.weight] if need else [])])
            for table in self._batches(file, columns):
                first, done = done + 1, done + len(table)
                # Labels as words, and bad rows, are left to the row-by-row reading, which names the row.
                with contextlib.suppress(InputError):
                    if not by_row:
                        yield self._whole_columns(table, schema, matched, need)._replace(progress=done / total)
                        continue
                step = max(_DICT_BYTES * len(table) // max(table.nbytes, 1), 1)
                for start in range(0, len(table), step):
                    records = Records(
                        Frame(table.slice(start, step)).dicts(), range(first + start, done + 1), done / total
                    )
                    yield self._block(parser, records, kept)
