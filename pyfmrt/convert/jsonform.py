"""A model as JSON: its file's header, any network, and a line for each feature. It reads back to the same bytes."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyfmrt.convert import jsonnetwork
from pyfmrt.convert.contents import Contents, new_state, weight_record
from pyfmrt.convert.jsonarrays import assign, assign_named, shortest
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import Source
from pyfmrt.errors import InputError, short_repr
from pyfmrt.settings import Settings
from pyfmrt.storage import migration, modelfile
from pyfmrt.storage._reader import Checker
from pyfmrt.storage.header import CAPABILITIES, Header, check_requirements
from pyfmrt.table import layout
from pyfmrt.table.layout import Records
from pyfmrt.util import checks

_FORMAT = "pyfmrt-json"
_HEAD, _ARRAYS = ("format", "version", "header"), ("network", "features", "sightings")
_START = re.compile(rf'\{{\s*"({"|".join(_HEAD + _ARRAYS)})"')
_KEY = re.compile(r"[0-9]{1,20}")
_FEATURE = np.dtype([("key", "u8"), ("field", "u2")])


def recognises(source: Source) -> bool:
    return _START.match(source.first_text) is not None


def _tagged(value: Any) -> Any:
    """Metadata in JSON's types. What JSON lacks gets a tag, and a key that looks like a tag gets a second $."""
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: _tagged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_untagged, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$bytes"}:
        return bytes.fromhex(value["$bytes"])
    if value.keys() == {"$float"}:
        return float(value["$float"])
    return {key[1:] if key.startswith("$$") else key: _untagged(item) for key, item in value.items()}


def _arrays(header: Header, tables: list[Records]) -> dict[str, NDArray[Any]]:
    """Views of the numbers that a feature's line holds, by name, without the padding."""
    arrays = {name: table[name] for table in tables for name in table.dtype.names or ()}
    arrays = {name: array[..., : header.settings.k] if array.ndim > 1 else array for name, array in arrays.items()}
    return {name: array for name, array in arrays.items() if array.size}


def _feature_lines(contents: Contents) -> Iterator[str]:
    header = contents.header
    names = {number: name for name, number in header.schema.numbers.items()}
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for piece in contents.pieces():
        keys, fields = contents.features(piece)
        tables = [contents.weights(piece), *([contents.state(piece)] if header.has_state else [])]
        # Keys are text because most JSON parsers round an integer above 2^53.
        columns = {"key": map(str, keys.tolist()), "field": map(names.get, fields.tolist())}
        columns |= {name: shortest(array) for name, array in _arrays(header, tables).items()}
        yield from (encode(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


def _write_array(file: BinaryIO, name: str, lines: Iterator[str]) -> None:
    file.write(f',\n  "{name}": ['.encode())
    file.writelines(f"{',' if number else ''}\n    {line}".encode() for number, line in enumerate(lines))
    file.write(b"\n  ]")


def write(file: BinaryIO, contents: Contents) -> list[str]:
    header = contents.header._replace(metadata=_tagged(contents.header.metadata)).to_map()
    if network := contents.header.totals.get("network"):
        header["totals"]["network"] = jsonnetwork.outline(header["totals"]["network"])
    start = json.dumps(
        {"format": _FORMAT, "version": migration.VERSION, "header": header}, indent=2, ensure_ascii=False
    ).removesuffix("\n}")
    file.write(start.encode())
    if network:
        _write_array(file, "network", jsonnetwork.lines(network, contents.header.has_state))
    _write_array(file, "features", _feature_lines(contents))
    if (sightings := contents.sightings) is not None:
        _write_array(file, "sightings", (f"[{place}, {sightings[place]}]" for place in np.flatnonzero(sightings)))
    file.write(b"\n}\n")
    return []


def _document(source: Source) -> dict[str, Any]:
    with source.blamed():
        source.file.seek(0)
        try:
            document = json.load(source.file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is cut short or not valid JSON ({error})") from None
    if (
        not isinstance(document, dict)
        or document.get("format") != _FORMAT
        or not isinstance(document.get("header"), dict)
    ):
        raise source.refusal("this is not the JSON form of a pyfmrt model")
    with source.blamed():
        migration.upgrade_json(document)
    for name, value in document.items():
        if name not in _HEAD + _ARRAYS:
            raise source.refusal(f"it has the unknown member {short_repr(name)}")
        if name in _ARRAYS and not isinstance(value, list):
            raise source.refusal(f"its {name} must be an array, not {short_repr(value)}")
    return document


def _header(document: dict[str, Any]) -> Header:
    stored = document["header"]
    try:
        stored["metadata"] = _untagged(stored.get("metadata"))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InputError("its metadata is nested too deep, or has a bad $bytes or $float") from None
    with modelfile.as_file_error("a model"):
        check_requirements(stored["requires"], CAPABILITIES)
        if (plan := Settings.from_map(stored["settings"]).network_plan) is not None:
            network = jsonnetwork.Filling(plan, stored["totals"]["network"])
            for item in document.get("network", ()):
                network.take(item)
            stored["totals"]["network"] = network.stored()
    return Header.from_map(stored)


def _sightings(header: Header, items: list[Any]) -> NDArray[np.uint32] | None:
    sightings = np.zeros(header.settings.sighting_count if header.has_state else 0, np.uint32)
    for item in items:
        if not isinstance(item, list) or len(item) != 2:
            raise InputError(f"a sighting is a place and a counter, unlike {short_repr(item)}")
        place = checks.whole_number("a sighting's place", item[0], 0, len(sightings) - 1)
        sightings[place] = checks.whole_number("a sighting's counter", item[1], 0, 2**32 - 1)
    return sightings if sightings.size else None


def _identity(header: Header, item: Any, members: set[str]) -> tuple[int, int]:
    if not isinstance(item, dict) or item.keys() != members:
        raise InputError(f"a feature has the members {', '.join(sorted(members))}, unlike {short_repr(item)}")
    key, field = item["key"], item["field"]
    if not isinstance(key, str) or not _KEY.fullmatch(key) or int(key) >> 64:
        raise InputError(f"a key is a whole number below 2^64, in quotes, unlike {short_repr(key)}")
    return int(key), layout.NO_FIELD if field is None else header.schema.number_of(field)


def _parsed(header: Header, items: list[Any]) -> list[Records]:
    """The features' keys and fields, their weights, and their state if they have any."""
    tables = [np.zeros(len(items), weight_record(header))]
    if header.has_state:
        tables.append(new_state(header, len(items)))
    arrays = _arrays(header, tables)
    members = {"key", "field", *arrays}
    features = np.array([_identity(header, item, members) for item in items], _FEATURE)
    for name, array in arrays.items():
        if not assign(array, [item[name] for item in items]):
            for row, item in enumerate(items):
                assign_named(f"key {item['key']}: {name}", array[row, ...], item[name])
    checker = Checker(header)
    return [features, checker.weights(tables[0]), *map(checker.state, tables[1:])]


def read(source: Source, options: Options) -> Contents:
    options.refuse_all_but_fields()
    document = _document(source)
    with source.blamed():
        header, items = _header(document), document.get("features", [])
        if len(items) != header.features:
            raise InputError(f"it has {len(items):,} features, where its header describes {header.features:,}")
        if header.features * header.settings.columns(header.schema) * header.settings.k > source.size:
            raise InputError("its features are shorter than its header describes")
        features, *tables = _parsed(header, items)
        for earlier, key in itertools.pairwise(features["key"].tolist()):
            if key <= earlier:
                raise InputError(f"the keys must rise, and {key} follows {earlier}")
        sightings = _sightings(header, document.get("sightings", []))
    return Contents(
        header,
        lambda piece: (features["key"][piece].copy(), features["field"][piece].copy()),
        lambda piece: tables[0][piece],
        lambda piece: tables[1][piece],
        "JSON",
        sightings=sightings,
    )
