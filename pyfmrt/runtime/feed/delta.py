"""A delta: the features that one version changed, added or erased. See docs/reference/runtime-formats.md."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.storage import container
from pyfmrt.storage._reader import DeltaRows
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import Header
from pyfmrt.storage.migration import check_version
from pyfmrt.storage.snapshot import SOLE, ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table.layout import Bytes
from pyfmrt.util import checks

VERSION = 1
Keys = NDArray[np.uint64]


class Delta(NamedTuple):
    version: int
    parent_checksum: int
    headers: dict[str, Header]  # of each whole model at this version, by role
    changes: dict[str, DeltaRows]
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
    arrays["lineage"] = Extent(2, 8, chunk_rows(8)), [np.array(lineage, np.uint64).view(np.uint8)]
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


def _described(stored: Any) -> tuple[Header, int, int]:
    try:
        if not isinstance(stored, dict):
            raise InputError("its header is not a delta's")
        header = Header.from_map(stored.get("model"))
        changed, erased = (checks.whole_number(n, stored.get(n), 0, limits.MAX_IDS) for n in ("changed", "erased"))
        return header, changed, erased
    except InputError as error:
        raise ModelFileError(str(error)) from None


def read(file: BinaryIO) -> Delta:
    reader = Reader(file)
    stored = reader.header if isinstance(reader.header, dict) else {}
    check_version(stored.get("delta_version"), VERSION)
    switch = stored.get("switch")
    models = {SOLE: stored} if switch is None else stored.get("models")
    if not isinstance(models, dict):
        raise ModelFileError("its header is not a delta's")
    described = {role: _described(model) for role, model in models.items()}
    reader.frame.check_layout(1 + 4 * len(described))  # the lineage, and each model's four
    reader.verify()
    headers = {role: header for role, (header, _, _) in described.items()}
    changes = {role: reader.frame.changes(_prefix(role), *described[role]) for role in described}
    return Delta(*reader.frame.lineage(), headers, changes, switch)
