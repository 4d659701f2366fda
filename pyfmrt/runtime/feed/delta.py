"""A delta: the features that one version changed, added or erased. docs/runtime-formats.md gives the layout."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import Header
from pyfmrt.storage.migration import check_version
from pyfmrt.storage.snapshot import SOLE, ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table.layout import Bytes, Records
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


class Delta(NamedTuple):
    version: int
    parent_checksum: int
    headers: dict[str, Header]  # of each whole model at this version, by role
    changes: dict[str, Changes]
    switch: Any  # a switch's summary, unchecked, or None


class Selection(NamedTuple):
    """What a delta is to hold of one model."""

    header: Header
    erased: Keys
    changed: ModelSnapshot | None = None  # a view of the features that changed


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


def write(
    file: BinaryIO, selections: Mapping[str, Selection], switch: Any, lineage: tuple[int, int], **extra: Any
) -> None:
    """`lineage` is the version and its predecessor's checksum. All of a switch's models go in the one file."""
    arrays: dict[str, tuple[Extent, Iterable[Bytes]]] = {}
    arrays["lineage"] = _LINEAGE, [np.array(lineage, np.uint64).view(np.uint8)]
    models: dict[str, dict[str, Any]] = {}
    for role, (header, erased, changed) in selections.items():
        count = 0 if changed is None else len(changed.keys)
        models[role] = {"model": header.to_map(), "changed": count, "erased": len(erased)}
        pieces: dict[str, Iterable[Bytes]] = {"erased": [erased.view(np.uint8)]}
        if changed is not None:
            pieces |= {"keys": [changed.keys.view(np.uint8)], "fields": [changed.fields.view(np.uint8)]}
            pieces["weights"] = changed.arrays(header)["weights"]
        for name, extent in _extents(header, count, len(erased)).items():
            arrays[_prefix(role) + name] = extent, pieces.get(name, ())
    contents = models[SOLE] if switch is None else {"switch": switch, "models": models}
    container.write(file, {"delta_version": VERSION, **contents, **extra}, arrays)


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

    weights = modelfile.check_numbers(array("weights", _weight_record(header)))
    changes = Changes(array("keys", np.uint64), array("fields", np.uint16), weights, array("erased", np.uint64))
    if any((keys[1:] <= keys[:-1]).any() for keys in (changes.keys, changes.erased)):
        raise ModelFileError("its keys are not in rising order")
    if np.isin(changes.keys, changes.erased, assume_unique=True).any():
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
