"""pyfmrt's own files and live models, to contents and back."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from pyfmrt.convert.contents import Contents, state_record, weight_record
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import Source, scratch_file
from pyfmrt.errors import ModelFileError
from pyfmrt.model import Model, from_parts
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.modelfile import ModelParts, index_buckets
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table._snapshot import fill_index
from pyfmrt.table.layout import Records
from pyfmrt.util import files


def recognises(source: Source) -> bool:
    return container.is_container(source.start)


def read(source: Source, options: Options) -> Contents:
    options.refuse_all_but_fields()
    with source.blamed():
        reader, header = modelfile.read_header(source.file, verify=True)
        keys, fields = modelfile.read_features(reader, header)
        counters = header.settings.sighting_count if header.has_state else 0
        sightings = reader.rows("sightings", 0, counters).view(np.uint32)[:, 0] if counters else None

    def records(array: str, record: np.dtype[np.void], piece: slice) -> Records:
        with source.blamed():
            return modelfile.check_numbers(reader.rows(array, piece.start, piece.stop - piece.start).view(record)[:, 0])

    return Contents(
        header,
        lambda piece: (keys[piece], fields[piece]),
        lambda piece: records("weights", weight_record(header), piece),
        lambda piece: records("state", state_record(header), piece),
        "pyfmrt",
        sightings=sightings,
    )


def _index(contents: Contents) -> Iterator[layout.Bytes]:
    index = layout.page_memory(index_buckets(contents.header.features) * layout.BUCKET.itemsize)
    for piece in contents.pieces():
        fill_index(*contents.features(piece), index, piece.start)
    yield index


def write(file: BinaryIO, contents: Contents) -> list[str]:
    pieces: dict[str, Iterable[layout.Bytes]] = {
        "index": _index(contents),
        "weights": (layout.as_bytes(contents.weights(piece)) for piece in contents.pieces()),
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
