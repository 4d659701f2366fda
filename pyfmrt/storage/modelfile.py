"""Models to files and back."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import InputError, ModelFileError, short_repr
from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.storage import container
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import Header
from pyfmrt.storage.mapping import Mappable
from pyfmrt.table import layout
from pyfmrt.table._table import Table
from pyfmrt.table.layout import Records, piece_rows
from pyfmrt.util import files


class ModelParts(NamedTuple):
    """All that a model is made of."""

    settings: Settings
    schema: Schema
    table: Table
    metadata: dict[str, Any]


def index_buckets(features: int) -> int:
    return features * 3 // 2 + 1


def _records(header: Header) -> dict[str, np.dtype[np.void]]:
    settings = header.settings
    columns = settings.columns(header.schema)
    records = {"weights": layout.weight_record(columns, settings.padded_k, header.dtype)}
    if header.has_state:
        records["state"] = layout.state_record(columns, settings.padded_k, settings.update_rule)
    return records


def extents_of(header: Header) -> dict[str, Extent]:
    buckets = index_buckets(header.features)
    extents = {"index": Extent(buckets, layout.BUCKET.itemsize, buckets)}
    for name, record in _records(header).items():
        extents[name] = Extent(header.features, record.itemsize, chunk_rows(record.itemsize))
    if header.has_state and (counters := header.settings.sighting_count):
        extents["sightings"] = Extent(counters, 4, counters)
    return extents


def write_arrays(file: BinaryIO, header: Header, pieces: Mapping[str, Iterable[layout.Bytes]], **extra: Any) -> None:
    """`pieces` yields the bytes of each array that the header calls for, by name. `extra` joins the header."""
    arrays = {name: (extent, pieces[name]) for name, extent in extents_of(header).items()}
    container.write(file, header.to_map() | extra, arrays)


def read_features(reader: Reader, header: Header) -> tuple[NDArray[np.uint64], NDArray[np.uint16]]:
    """Each row's key and field, from the index."""
    count = header.features
    keys, fields, seen = np.zeros(count, np.uint64), np.zeros(count, np.uint32), np.zeros(count, bool)
    used, step = 0, piece_rows(layout.BUCKET.itemsize)
    for first in range(0, index_buckets(count), step):
        buckets = reader.rows("index", first, step).view(layout.BUCKET)[:, 0]
        buckets = buckets[buckets["mark"] != 0]
        if (buckets["mark"] > count).any():
            raise ModelFileError("its index points outside its weights")
        rows = buckets["mark"] - 1
        keys[rows], fields[rows], seen[rows] = buckets["key"], buckets["field"], True
        used += len(rows)
    by_key = header.dtype != "int8"
    rising = keys if by_key else np.sort(keys)
    if used != count or not seen.all() or (rising[1:] <= rising[:-1]).any():
        raise ModelFileError("its index does not give each row one key" + ", in rising order" * by_key)
    if not np.isin(fields, [*header.schema.numbers.values(), layout.NO_FIELD]).all():
        raise ModelFileError("its index names a field that it does not have")
    return keys, fields.astype(np.uint16)


def check_numbers(records: Records) -> Records:
    """Refuses weights that are not finite, and optimiser state that a step could not divide by."""
    for name in records.dtype.names or ():
        numbers = records[name]
        if numbers.dtype.kind != "f" or numbers.size == 0:
            continue
        low, high = numbers.min(), numbers.max()
        least = (
            1e-30
            if name.endswith(("_sum", "_sums"))
            else 0
            if name.endswith(("_square", "_squares", "_reference", "_count"))
            else low
        )
        if not (np.isfinite(low) and np.isfinite(high)) or low < least:
            raise ModelFileError(f"it holds {name.replace('_', ' ')} from {low} to {high}, which no model can have")
    return records


def _check_padding(records: Records, k: int) -> None:
    """Learning would spread a number there to the padding of other features, and of a network."""
    if any(records[name][..., k:].any() for name in records.dtype.names or () if name in ("vectors", "vector_means")):
        raise ModelFileError("its vectors' padding is not zero")


def _checked_pieces(reader: Reader, header: Header, names: list[str]) -> Iterator[tuple[slice, list[layout.Bytes]]]:
    records = _records(header)
    step = piece_rows(records["weights"].itemsize)
    for first in range(0, header.features, step):
        arrays = [reader.rows(name, first, step) for name in names]
        for name, rows in zip(names, arrays, strict=True):
            _check_padding(check_numbers(rows.view(records[name])[:, 0]), header.settings.k)
        yield slice(first, first + step), arrays


def _live_table(reader: Reader, header: Header) -> Table:
    keys, fields = read_features(reader, header)
    table = header.settings.new_table()
    for piece, (weights, state) in _checked_pieces(reader, header, ["weights", "state"]):
        table.adopt(keys[piece], fields[piece], header.settings.columns(header.schema), weights, state)
    if table.sightings is not None:
        reader.read_into(reader.chunks_of("sightings")[0].start, table.sightings.view(np.uint8))
    return table


def _flat_table(reader: Reader, header: Header, verify: bool) -> Table:
    chunks = reader.chunks_of("index") + reader.chunks_of("weights")
    if isinstance(reader.file, Mappable):
        whole = np.frombuffer(reader.file.map(), np.uint8)
        index, *rows = (whole[chunk.start : chunk.start + chunk.size] for chunk in chunks)
    else:
        index, *rows = (reader.read_into(chunk.start, layout.page_memory(chunk.size)) for chunk in chunks)
    settings = header.settings
    storage, step = layout.STORAGE_TYPES[header.dtype].number, extents_of(header)["weights"].chunk_rows
    table = Table.flat(settings.padded_k, settings.columns(header.schema), storage, index, rows, step)
    if verify:
        if not table.holds_in_order(read_features(reader, header)[0]):
            raise ModelFileError("its index has keys where a search would not find them")
        for _ in _checked_pieces(reader, header, ["weights"]):
            pass
    return table


@contextlib.contextmanager
def as_file_error(expected: str) -> Iterator[None]:
    """For code that takes a file's plain data apart: whatever it trips over is the file's fault."""
    try:
        yield
    except InputError as error:
        raise ModelFileError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, msgpack.UnpackException) as error:
        raise ModelFileError(f"it is not {expected}'s ({type(error).__name__}: {short_repr(str(error))})") from None


def read_header(file: BinaryIO, verify: bool) -> tuple[Reader, Header]:
    reader = Reader(file)
    with as_file_error("a model"):
        header = Header.from_map(reader.header)
    reader.expect(extents_of(header))
    if verify:
        reader.verify()
    return reader, header


def read(file: BinaryIO, mapped: bool = False, verify: bool = True) -> ModelParts:
    return read_parts(*read_header(file, verify), mapped, verify)


def read_parts(reader: Reader, header: Header, mapped: bool, verify: bool) -> ModelParts:
    """With `mapped`, the model only scores. It stays in the file if that is `Mappable`."""
    table = _live_table(reader, header) if header.has_state and not mapped else _flat_table(reader, header, verify)
    table.totals = header.totals
    return ModelParts(header.settings, header.schema, table, header.metadata)


@contextlib.contextmanager
def opened(path: files.PathArgument) -> Iterator[BinaryIO]:
    """The file, with its name put before whatever goes wrong in reading it."""
    name = files.path_text(path)
    with files.reporting(name, ModelFileError), open(name, "rb") as file:
        try:
            before = os.fstat(file.fileno())
            yield file
            after = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                raise ModelFileError("it was overwritten while it was being read")
        except ModelFileError as error:
            raise ModelFileError(f"{files.printable(name)}: {error}") from None
