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
from pyfmrt.storage._reader import Checker, flat_table, index_buckets
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import Header
from pyfmrt.storage.mapping import Mappable
from pyfmrt.table import layout
from pyfmrt.table._table import Table
from pyfmrt.table.layout import piece_rows
from pyfmrt.util import files


class ModelParts(NamedTuple):
    """All that a model is made of."""

    settings: Settings
    schema: Schema
    table: Table
    metadata: dict[str, Any]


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
    return Checker(header).features(_in_memory(reader, "index"), header.features)


def _in_memory(reader: Reader, name: str) -> layout.Bytes:
    return reader.read_into(name, layout.page_memory(reader.arrays[name]["rows"] * reader.arrays[name]["row_bytes"]))


def _checked_pieces(reader: Reader, header: Header, names: list[str]) -> Iterator[tuple[slice, list[layout.Bytes]]]:
    records, checker = _records(header), Checker(header)
    step = piece_rows(records["weights"].itemsize)
    for first in range(0, header.features, step):
        arrays = [reader.rows(name, first, step) for name in names]
        for name, rows in zip(names, arrays, strict=True):
            (checker.weights if name == "weights" else checker.state)(rows.view(records[name])[:, 0])
        yield slice(first, first + step), arrays


def _live_table(reader: Reader, header: Header) -> Table:
    keys, fields = read_features(reader, header)
    table = header.settings.new_table()
    for piece, (weights, state) in _checked_pieces(reader, header, ["weights", "state"]):
        table.adopt(keys[piece], fields[piece], header.settings.columns(header.schema), weights, state)
    if table.sightings is not None:
        reader.read_into("sightings", table.sightings.view(np.uint8))
    return table


def _flat_table(reader: Reader, header: Header, verify: bool) -> Table:
    names, stored, settings = ("index", "weights"), reader.arrays["weights"], header.settings
    if isinstance(reader.file, Mappable):
        whole, chunk_step = np.frombuffer(reader.file.map(), np.uint8), stored["chunk_step"]
        index, weights = (whole[reader.arrays[name]["start"] : reader.arrays[name]["end"]] for name in names)
    else:
        (index, weights), chunk_step = (_in_memory(reader, name) for name in names), 0
    if verify:
        Checker(header).features(index, header.features)
        for _ in _checked_pieces(reader, header, ["weights"]):
            pass
    shape = settings.padded_k, settings.columns(header.schema), layout.STORAGE_TYPES[header.dtype].number
    return flat_table(*shape, index, weights, header.features, stored["chunk_rows"], chunk_step)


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
