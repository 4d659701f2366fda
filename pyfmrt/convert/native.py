"""pyfmrt's own files and live models, to contents and back."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyfmrt.convert.contents import Contents, state_record, weight_record
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import FileArray, Source, scratch_file
from pyfmrt.errors import ModelFileError
from pyfmrt.model import Model, from_parts
from pyfmrt.storage import modelfile
from pyfmrt.storage._reader import Checker, index_buckets, is_container
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table._snapshot import fill_index
from pyfmrt.table.layout import Records
from pyfmrt.util import files


def recognises(source: Source) -> bool:
    return is_container(source.start)


def _runs(rows: NDArray[np.intp]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each stretch of consecutive rows: its first, and its places in `rows`. Our own order gives a few long ones."""
    order = np.argsort(rows)
    for places in np.split(order, np.flatnonzero(np.diff(rows[order]) != 1) + 1) if len(rows) else ():
        yield int(rows[places[0]]), places


def read(source: Source, options: Options) -> Contents:
    options.refuse_all_but_fields()
    with source.blamed():
        reader, header = modelfile.read_header(source.file, verify=True)
        keys, fields = modelfile.read_features(reader, header)
        counters = header.settings.sighting_count if header.has_state else 0
        sightings = reader.rows("sightings", 0, counters).view(np.uint32)[:, 0] if counters else None

    checker = Checker(header)
    order = np.argsort(keys) if (keys[1:] < keys[:-1]).any() else None

    def stored(array: str, record: np.dtype[np.void], piece: slice) -> layout.Bytes:
        if order is None:
            return reader.rows(array, piece.start, piece.stop - piece.start)
        gathered = np.empty((len(order[piece]), record.itemsize), np.uint8)
        for first, places in _runs(order[piece]):
            gathered[places] = reader.rows(array, first, len(places))
        return gathered

    def records(array: str, record: np.dtype[np.void], piece: slice) -> Records:
        check = checker.weights if array == "weights" else checker.state
        with source.blamed():
            return check(stored(array, record, piece).view(record)[:, 0])

    if order is not None:
        keys, fields = keys[order], fields[order]
    return Contents(
        header,
        lambda piece: (keys[piece], fields[piece]),
        lambda piece: records("weights", weight_record(header), piece),
        lambda piece: records("state", state_record(header), piece),
        "pyfmrt",
        sightings=sightings,
    )


def _index(contents: Contents, order: NDArray[np.intp] | None) -> Iterator[layout.Bytes]:
    count = contents.header.features
    index = layout.page_memory(index_buckets(count) * layout.BUCKET.itemsize)
    if order is None:
        for piece in contents.pieces():
            fill_index(*contents.features(piece), index, piece.start)
    else:
        keys, fields = contents.features(slice(0, count))
        fill_index(keys[order], fields[order], index)
    yield index


def _weights(contents: Contents, order: NDArray[np.intp] | None) -> Iterator[layout.Bytes]:
    if order is None:
        yield from (layout.as_bytes(contents.weights(piece)) for piece in contents.pieces())
        return
    size, rows = weight_record(contents.header).itemsize, np.argsort(order)
    with scratch_file() as file:  # they are put in order there, as they need not fit in memory
        for piece in contents.pieces():
            weights = layout.as_bytes(contents.weights(piece))
            with files.reporting(tempfile.gettempdir(), ModelFileError):
                for first, places in _runs(rows[piece]):
                    file.seek(first * size)
                    file.write(weights[places].data)
        yield from map(FileArray(tempfile.gettempdir(), file, 0, np.dtype((np.uint8, size))).read, contents.pieces())


def write(file: BinaryIO, contents: Contents) -> list[str]:
    order = None
    if contents.header.dtype == "int8" and contents.header.features:
        order = layout.frequent_first(np.concatenate([layout.tiers_of(contents.weights(p)) for p in contents.pieces()]))
    pieces: dict[str, Iterable[layout.Bytes]] = {
        "index": _index(contents, order),
        "weights": _weights(contents, order),
        "state": (layout.as_bytes(contents.state(piece)) for piece in contents.pieces()),
        "sightings": [] if contents.sightings is None else [contents.sightings.view(np.uint8)],
    }
    modelfile.write_arrays(file, contents.header, pieces)
    return []


def contents_of(snapshot: ModelSnapshot) -> Contents:
    return Contents(
        snapshot.header(),
        lambda piece: (snapshot.keys[piece], snapshot.fields[piece]),
        lambda piece: snapshot.weights(piece, snapshot.dtype),
        snapshot.state,
        "pyfmrt",
        sightings=snapshot.sightings,
    )


def model_of(contents: Contents) -> Model:
    header = contents.header
    if not header.has_state:  # a frozen table is a file's arrays as they stand
        with scratch_file() as file, files.reporting(tempfile.gettempdir(), ModelFileError):
            write(file, contents)
            return from_parts(modelfile.read(file, verify=False))
    table, columns = header.settings.new_table(), header.settings.columns(header.schema)
    for piece in contents.pieces():
        weights, state = layout.as_bytes(contents.weights(piece)), layout.as_bytes(contents.state(piece))
        table.adopt(*contents.features(piece), columns, weights, state)
    if table.sightings is not None and contents.sightings is not None:
        table.sightings[:] = contents.sightings
    table.totals = header.totals
    return from_parts(ModelParts(header.settings, header.schema, table, header.metadata))
