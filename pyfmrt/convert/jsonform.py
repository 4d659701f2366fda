"""A model as JSON: its file's header, any network, and a line for each feature. It reads back to the same bytes."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyfmrt.convert import jsonnetwork, jsonstream
from pyfmrt.convert.contents import Contents, state_record, weight_record
from pyfmrt.convert.jsonarrays import assign, assign_named, shortest
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import Source
from pyfmrt.errors import InputError, shown
from pyfmrt.settings import Settings
from pyfmrt.storage import modelfile
from pyfmrt.storage.header import CAPABILITIES, Header, check_requirements
from pyfmrt.table import layout
from pyfmrt.table.layout import Records
from pyfmrt.util import checks

_SIGNATURE = {"format": "pyfmrt-json", "version": 1}
_HEAD, _ARRAYS = (*_SIGNATURE, "header"), ("network", "features", "sightings")
_START = re.compile(rf'\{{\s*"({"|".join(_HEAD + _ARRAYS)})"')
_KEY = re.compile(r"[0-9]{1,20}")
_FEATURE = np.dtype([("key", "u8"), ("field", "u2")])
_SHORTEST_FEATURE = len('{"key":"0","field":"a","linear":0}')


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
    start = json.dumps({**_SIGNATURE, "header": header}, indent=2, ensure_ascii=False).removesuffix("\n}")
    file.write(start.encode())
    if network:
        _write_array(file, "network", jsonnetwork.lines(network, contents.header.has_state))
    _write_array(file, "features", _feature_lines(contents))
    if (sightings := contents.sightings) is not None:
        _write_array(file, "sightings", (f"[{place}, {sightings[place]}]" for place in np.flatnonzero(sightings)))
    file.write(b"\n}\n")
    return []


def _with_network(source: Source, header: dict[str, Any]) -> dict[str, Any]:
    with source.blamed(), modelfile.blaming_the_file("a model"):
        check_requirements(header["requires"], CAPABILITIES)
        if (plan := Settings.from_map(header["settings"]).network_plan) is None:
            return header
        network = jsonnetwork.Filling(plan, header["totals"]["network"])
    members = itertools.dropwhile(lambda member: member[0] != "network", jsonstream.members(source, _ARRAYS))
    for _, item in itertools.takewhile(lambda member: member[0] == "network", members):
        with source.blamed():
            network.take(item)
    with source.blamed():
        return {**header, "totals": {**header["totals"], "network": network.stored()}}


def _read_header(source: Source) -> Header:
    """Wherever it stands: a tool that sorts keys puts it after the features."""
    found = {}
    for name, value in jsonstream.members(source, _ARRAYS):
        if name in _HEAD:
            found[name] = value
        if len(found) == len(_HEAD):
            break
    if found.get("format") != _SIGNATURE["format"] or not isinstance(found.get("header"), dict):
        raise source.refusal("this is not the JSON form of a pyfmrt model")
    if found.get("version") != _SIGNATURE["version"]:
        raise source.refusal(f"its version is {shown(found.get('version'))}, and this pyfmrt reads 1: upgrade")
    try:
        metadata = _untagged(found["header"].get("metadata"))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise source.refusal("its metadata is nested too deep, or has a bad $bytes or $float") from None
    stored = _with_network(source, {**found["header"], "metadata": metadata})
    with source.blamed():
        return Header.from_map(stored)


def _features(source: Source, sightings: NDArray[np.uint32]) -> Iterator[Any]:
    """Fills in `sightings` on the way."""
    for name, value in jsonstream.members(source, _ARRAYS):
        if name not in _HEAD + _ARRAYS:
            raise source.refusal(f"it has the unknown member {shown(name)}")
        if name == "features":
            yield value
        elif name == "sightings":
            if not isinstance(value, list) or len(value) != 2:
                raise source.refusal(f"a sighting is a place and a counter, unlike {shown(value)}")
            with source.blamed():
                place = checks.whole_number("a sighting's place", value[0], 0, len(sightings) - 1)
                sightings[place] = checks.whole_number("a sighting's counter", value[1], 0, 2**32 - 1)


def _identity(header: Header, item: Any, members: set[str]) -> tuple[int, int]:
    if not isinstance(item, dict) or item.keys() != members:
        raise InputError(f"a feature has the members {', '.join(sorted(members))}, unlike {shown(item)}")
    key, field = item["key"], item["field"]
    if not isinstance(key, str) or not _KEY.fullmatch(key) or int(key) >> 64:
        raise InputError(f"a key is a whole number below 2^64, in quotes, unlike {shown(key)}")
    return int(key), layout.NO_FIELD if field is None else header.schema.number_of(field)


def _parsed(header: Header, items: list[Any]) -> list[Records]:
    """The features' keys and fields, their weights, and their state if they have any."""
    tables = [np.zeros(len(items), weight_record(header))]
    if header.has_state:
        tables.append(np.zeros(len(items), state_record(header)))
        tables[1]["vector_sums"] = 1
    arrays = _arrays(header, tables)
    members = {"key", "field", *arrays}
    features = np.array([_identity(header, item, members) for item in items], _FEATURE)
    for name, array in arrays.items():
        if not assign(array, [item[name] for item in items]):
            for row, item in enumerate(items):
                assign_named(f"key {item['key']}: {name}", array[row, ...], item[name])
    return [features, *map(modelfile.check_numbers, tables)]


def read(source: Source, options: Options) -> Contents:
    options.refuse_all_but_fields()
    header = _read_header(source)
    if not source.last_text.rstrip().endswith(b"}") or header.features * _SHORTEST_FEATURE > source.size:
        raise source.refusal(f"it is cut short or padded: its header describes {header.features:,} features")
    spools = [source.spool(record) for record in (_FEATURE, weight_record(header), state_record(header))]
    sightings = np.zeros(header.settings.sighting_count if header.has_state else 0, np.uint32)
    items, count, last_key = _features(source, sightings), 0, -1
    step = max(1, (1 << 18) // state_record(header).itemsize)
    while batch := list(itertools.islice(items, step)):
        with source.blamed():
            tables = _parsed(header, batch)
        for key in tables[0]["key"].tolist():
            if key <= last_key:
                raise source.refusal(f"the keys must rise, and {key} follows {last_key}")
            last_key = key
        for spool, table in zip(spools, tables, strict=False):
            spool.add(layout.as_bytes(table).tobytes())
        count += len(batch)
    if count != header.features:
        raise source.refusal(f"it has {count:,} features, where its header describes {header.features:,}")
    features, weights, state = (spool.rows.read for spool in spools)
    return Contents(
        header,
        lambda piece: (features(piece)["key"].copy(), features(piece)["field"].copy()),
        weights,
        state,
        "JSON",
        sightings=sightings if sightings.size else None,
    )
