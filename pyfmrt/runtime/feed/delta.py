"""A delta: the features that one version changed, added or erased. docs/runtime-formats.md gives the layout."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.scorer import Snapshot
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Extent, Reader
from pyfmrt.storage.header import Header
from pyfmrt.storage.migration import check_version
from pyfmrt.storage.modelfile import chunk_rows
from pyfmrt.storage.snapshot import SOLE, ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table.layout import Bytes, Records, piece_rows
from pyfmrt.util import checks

VERSION = 1
Keys = NDArray[np.uint64]
_LINEAGE = Extent(2, 8, chunk_rows(8))


class Changes(NamedTuple):
    """Keys rise, and none is both changed and erased."""

    keys: Keys
    fields: NDArray[np.uint16]
    weights: Records
    erased: Keys

    def then(self, later: "Changes") -> "Changes":
        """Both as one. The later rows may be wider, after `add_field`."""
        kept = np.flatnonzero(~among(self.keys, later.keys) & ~among(self.keys, later.erased))
        keys = np.concatenate([self.keys[kept], later.keys])
        order = np.argsort(keys, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        weights = _zeroed(len(keys), later.weights.dtype)
        _scatter(weights, places[: len(kept)], self.weights, kept)
        _scatter(weights, places[len(kept) :], later.weights, np.arange(len(later.keys)))
        erased = self.erased[~among(self.erased, later.keys) & ~among(self.erased, later.erased)]
        fields = np.concatenate([self.fields[kept], later.fields])
        return Changes(keys[order], fields[order], weights, np.sort(np.concatenate([erased, later.erased])))


class Delta(NamedTuple):
    version: int
    parent_checksum: int
    headers: dict[str, Header]  # of each whole model at this version, by role
    changes: dict[str, Changes]
    switch: Any  # a switch's summary, unchecked, or None


class Selection(NamedTuple):
    """What a delta is to hold of one model."""

    changed: NDArray[np.intp]  # places in its snapshot's keys
    erased: Keys


def among(keys: Keys, rising: Keys) -> NDArray[np.bool_]:
    if not len(rising):
        return np.zeros(len(keys), bool)
    return np.asarray(rising[np.minimum(np.searchsorted(rising, keys), len(rising) - 1)] == keys)


def _zeroed(count: int, record: np.dtype[np.void]) -> Records:
    """Aligned as a table's rows are, and handed back to the system when a later version takes their place."""
    return layout.page_memory(count * record.itemsize).view(record)


def _scatter(target: Records, places: NDArray[Any], source: Records, rows: NDArray[Any]) -> None:
    """A piece at a time, so that scoring threads get their turn."""
    step, columns = piece_rows(target.itemsize), source["vectors"].shape[1]
    for first in range(0, len(rows), step):
        to, chosen = places[first : first + step], rows[first : first + step]
        for name in target.dtype.names or ():
            part = target[name][:, :columns] if name == "vectors" else target[name]
            part[to] = source[name][chosen]


def _weight_record(header: Header) -> np.dtype[np.void]:
    return layout.weight_record(header.settings.columns(header.schema), header.settings.padded_k, header.dtype)


def _extents(header: Header, changed: int, erased: int) -> dict[str, Extent]:
    shapes = {
        "keys": (changed, 8),
        "fields": (changed, 2),
        "weights": (changed, _weight_record(header).itemsize),
        "erased": (erased, 8),
    }
    return {name: Extent(rows, width, chunk_rows(width)) for name, (rows, width) in shapes.items()}


def _prefix(role: str) -> str:
    return "" if role == SOLE else f"{role}/"


def _pieces(snapshot: ModelSnapshot, dtype: str, changed: NDArray[np.intp], erased: Keys) -> dict[str, Iterable[Bytes]]:
    step = piece_rows(snapshot.weight_record("float32").itemsize)
    return {
        "keys": [snapshot.keys[changed].view(np.uint8)],
        "fields": [snapshot.fields[changed].view(np.uint8)],
        "weights": (
            layout.as_bytes(snapshot.weights(changed[first : first + step], dtype))
            for first in range(0, len(changed), step)
        ),
        "erased": [erased.view(np.uint8)],
    }


def write(
    file: BinaryIO, snapshot: Snapshot, dtype: str, lineage: tuple[int, int], selections: Mapping[str, Selection]
) -> None:
    """`lineage` is the version and its predecessor's checksum. All of a switch's models go in the one file."""
    arrays: dict[str, tuple[Extent, Iterable[Bytes]]] = {}
    arrays["lineage"] = _LINEAGE, [np.array(lineage, np.uint64).view(np.uint8)]
    models: dict[str, dict[str, Any]] = {}
    for role, model in snapshot.scoring.items():
        header, (changed, erased) = model.header(dtype), selections[role]
        models[role] = {"model": header.to_map(), "changed": len(changed), "erased": len(erased)}
        pieces = _pieces(model, dtype, changed, erased)
        for name, extent in _extents(header, len(changed), len(erased)).items():
            arrays[_prefix(role) + name] = extent, pieces[name]
    contents = models[SOLE] if snapshot.summary is None else {"switch": snapshot.summary, "models": models}
    container.write(file, {"delta_version": VERSION, **contents}, arrays)


def _described(stored: Any) -> tuple[Header, dict[str, Extent]]:
    try:
        if not isinstance(stored, dict):
            raise InputError("its header is not a delta's")
        header = Header.from_map(stored.get("model"))
        counts = (checks.whole_number(name, stored.get(name), 0, limits.MAX_IDS) for name in ("changed", "erased"))
        return header, _extents(header, *counts)
    except InputError as error:
        raise ModelFileError(str(error)) from None


def _read_changes(reader: Reader, header: Header, extents: Mapping[str, Extent]) -> Changes:
    def array(name: str, record: Any) -> NDArray[Any]:
        return np.asarray(reader.rows(name, 0, extents[name].rows).reshape(-1).view(record))

    weights = _zeroed(extents["weights"].rows, _weight_record(header))
    layout.as_bytes(weights)[:] = reader.rows("weights", 0, len(weights))
    modelfile.check_numbers(weights)
    changes = Changes(array("keys", np.uint64), array("fields", np.uint16), weights, array("erased", np.uint64))
    if any((keys[1:] <= keys[:-1]).any() for keys in (changes.keys, changes.erased)):
        raise ModelFileError("its keys are not in rising order")
    if among(changes.keys, changes.erased).any():
        raise ModelFileError("it both changes and erases a key")
    if not np.isin(changes.fields, [*header.schema.numbers.values(), layout.NO_FIELD]).all():
        raise ModelFileError("it names a field that it does not have")
    return changes


def read(file: BinaryIO) -> Delta:
    reader = Reader(file)
    stored = reader.header if isinstance(reader.header, dict) else {}
    check_version(stored.get("delta_version"), VERSION)
    switch = stored.get("switch")
    models = {SOLE: stored} if switch is None else stored.get("models")
    if not isinstance(models, dict):
        raise ModelFileError("its header is not a delta's")
    described = {role: _described(model) for role, model in models.items()}
    expected = {"lineage": _LINEAGE}
    for role, (_, extents) in described.items():
        expected |= {_prefix(role) + name: extent for name, extent in extents.items()}
    reader.expect(expected)
    reader.verify()
    headers = {role: header for role, (header, _) in described.items()}
    changes = {role: _read_changes(reader.section(_prefix(role)), *described[role]) for role in described}
    version, parent_checksum = reader.rows("lineage", 0, 2).reshape(-1).view(np.uint64).tolist()
    return Delta(version, parent_checksum, headers, changes, switch)
