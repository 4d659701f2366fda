"""A recommender's file: a model file's frame around its FM, its items and its history."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import msgpack
import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.errors import InputError
from pyfmrt.model import from_parts
from pyfmrt.recommender import fields
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.recommender.methods import METHODS, checked_negatives, settings_for
from pyfmrt.recommender.state import State
from pyfmrt.schema import Field, Schema, named_field
from pyfmrt.scorer import describe, model_snapshot
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import RECOMMENDER, Header, check_requirements, field_from_map, field_to_map
from pyfmrt.table.layout import ENTRY, Bytes
from pyfmrt.util import checks

_ARRAYS: dict[str, np.dtype[Any]] = {
    "items/names": np.dtype("u1"),
    "items/lengths": np.dtype("<i8"),
    "items/features": ENTRY,
    "seen/users": np.dtype("<u8"),
    "seen/lengths": np.dtype("<i8"),
    "seen/items": np.dtype("<u8"),
    "removed": np.dtype("<u8"),
}
_MODEL = "model/"


def _extent(name: str, rows: int) -> Extent:
    return Extent(rows, _ARRAYS[name].itemsize, chunk_rows(_ARRAYS[name].itemsize))


class RecommenderSnapshot:
    """Made while nothing changes the recommender. After that, learning may go on until it is written."""

    def __init__(self, state: State) -> None:
        self._summary = {
            "method": state.method,
            "negatives": state.negatives or None,
            "kinds": [field_to_map(Field(*declared)) for declared in state.kinds.items()],
        }
        self._names, self._features = state.catalog.names.copy(), state.catalog.side_features()
        self._seen = {user: tuple(items) for user, items in state.seen.items()}
        self._removed = tuple(filter(state.ignores, state.removed))
        self._model = model_snapshot(state.model)

    def close(self) -> None:
        self._model.close()

    def _arrays(self) -> dict[str, NDArray[Any]]:
        users = sorted(self._seen)
        seen = itertools.chain.from_iterable(sorted(self._seen[user]) for user in users)
        return {
            "items/names": np.frombuffer(msgpack.packb(self._names), np.uint8),
            "items/lengths": self._features[0],
            "items/features": self._features[1].view(ENTRY),
            "seen/users": np.array(users, np.uint64),
            "seen/lengths": np.array([len(self._seen[user]) for user in users], np.int64),
            "seen/items": np.fromiter(seen, np.uint64),
            "removed": np.array(sorted(self._removed), np.uint64),
        }

    def write(self, file: BinaryIO) -> None:
        header = self._model.header()
        pieces = self._model.arrays(header)
        arrays: dict[str, tuple[Extent, Iterable[Bytes]]] = {
            _MODEL + name: (extent, pieces[name]) for name, extent in modelfile.extents_of(header).items()
        }
        arrays |= {name: (_extent(name, len(rows)), [rows.view(np.uint8)]) for name, rows in self._arrays().items()}
        container.write(file, {"requires": [RECOMMENDER], RECOMMENDER: self._summary, "model": header.to_map()}, arrays)


def _check_model(header: Header, method: str) -> None:
    settings, others = header.settings, header.schema.fields[len(fields.ID_FIELDS) :]
    fields.checked_kinds(others)
    if (
        settings != settings_for(method, settings.k, settings.optimizer, settings.seed)
        or (header.dtype, header.totals["pair_scale"]) != ("float32", 1)
        or header.schema.fields[: len(fields.ID_FIELDS)] != fields.ID_FIELDS
        or not all(str(name).startswith((fields.CONTEXT_PREFIX, fields.ITEM_PREFIX)) for name, _ in others)
    ):
        raise InputError("its model is not one that a recommender can have")


def _check_lengths(lengths: NDArray[np.int64], total: int, what: str) -> None:
    if ((lengths < 0) | (lengths > total)).any() or sum(lengths.tolist()) != total:
        raise InputError(f"the lengths of {what} do not add up")


def _fill(catalog: Catalog, schema: Schema, arrays: Mapping[str, NDArray[Any]]) -> None:
    names, lengths, features = msgpack.unpackb(arrays["items/names"]), arrays["items/lengths"], arrays["items/features"]
    if not isinstance(names, list) or len(names) != len(lengths):
        raise InputError("it does not have one name for each item")
    keys = fields.item_keys(names)
    if None in keys or len(set(keys)) != len(keys) or not set(keys).isdisjoint(arrays["removed"].tolist()):
        raise InputError("it has an item that is nameless, listed twice or removed")
    _check_lengths(lengths, len(features), "its items' features")
    item_fields = [number for name, number in schema.numbers.items() if name.startswith(fields.ITEM_PREFIX)]
    if (
        (lengths > limits.MAX_TOKENS).any()
        or not np.isin(features["field"], item_fields).all()
        or not (np.abs(features["value"]) <= 2 * limits.MAX_MAGNITUDE).all()
        or features["flags"].any()
    ):
        raise InputError("it has side features that no item can have")
    catalog.put_all(keys, names, lengths, features.view(np.uint8))


def _seen(arrays: Mapping[str, NDArray[Any]]) -> dict[int, set[int]]:
    users, lengths, items = (arrays[f"seen/{name}"] for name in ("users", "lengths", "items"))
    _check_lengths(lengths, len(items), "its users' histories")
    if len(users) != len(lengths) or (users[1:] <= users[:-1]).any():
        raise InputError("it does not have one history for each user, in rising order")
    remaining = iter(items.tolist())
    return {
        user: set(itertools.islice(remaining, length))
        for user, length in zip(users.tolist(), lengths.tolist(), strict=True)
    }


def read(file: BinaryIO, mapped: bool = False, verify: bool = True) -> State:
    reader = Reader(file)
    with modelfile.as_file_error("a recommender"):
        check_requirements(reader.header["requires"], {RECOMMENDER})
        summary, header = reader.header[RECOMMENDER], Header.from_map(reader.header["model"])
        method = checks.choice("method", summary["method"], METHODS)
        negatives = checked_negatives(method, summary["negatives"])
        kinds = fields.checked_kinds(named_field(*field_from_map(stored)) for stored in summary["kinds"])
        _check_model(header, method)
        extents = {_MODEL + name: extent for name, extent in modelfile.extents_of(header).items()}
        for name in _ARRAYS:
            rows = checks.whole_number(f"the rows of {name}", reader.header["arrays"][name]["rows"], 0, 2**36)
            extents[name] = _extent(name, rows)
    reader.expect(extents)
    if verify:
        reader.verify()
    parts = modelfile.read_parts(reader.section(_MODEL), header, mapped, verify)
    arrays = {name: reader.rows(name, 0, extents[name].rows).reshape(-1).view(row) for name, row in _ARRAYS.items()}
    catalog = Catalog(parts.table)
    with modelfile.as_file_error("a recommender"):
        _fill(catalog, parts.schema, arrays)
        seen = _seen(arrays)
    return State(method, negatives, kinds, from_parts(parts), catalog, seen, set(arrays["removed"].tolist()))


def facts(file: BinaryIO) -> Iterator[tuple[str, object]]:
    """What `pyfmrt inspect` shows."""
    state = read(file, mapped=True)
    model = state.model
    yield "format version", Reader(file).version
    yield "bytes", f"{Reader(file).size:,}"
    yield "model", f"Recommender, {state.method}, k = {describe(model).settings.k}"
    yield "optimizer", describe(model).settings.optimizer
    yield "negatives", state.negatives
    yield "items", f"{len(state.catalog):,}"
    yield "users", f"{len(state.seen):,}"
    yield "features", f"{model.n_features:,}"
    yield "events learned", f"{model.stats()['rows']:,}"
    yield from ((f"metadata {name}", value) for name, value in model.metadata.items())
    yield "fields", len(model.fields)
    yield from ((f"  {name}", kind) for name, kind in model.fields.items())
