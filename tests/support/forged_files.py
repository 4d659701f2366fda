"""Files whose checksums are right and whose contents are wrong."""

import copy
import io
import os

import msgpack
import numpy as np

import pyfmrt
from pyfmrt.storage import container

# With PYFMRT_FUZZ=N the tests try N times as much, with other seeds.
EFFORT = int(os.environ.get("PYFMRT_FUZZ", "1"))
_GONE, _TWICE = object(), object()
_VALUES = [
    *(_GONE, _TWICE, None, True, -1, 0, 1, 2, 7, 2**31, 2**61, 2**64 - 1, 1e-300, 1e-29, 0.5, 1e15, -3e38, 1e300),
    *(float("nan"), float("inf"), "", "ad", "numeric", "id", "cut_over", b"x", [], ["ad"], [[]], {}, {"ad": 1}),
]
_NUMBERS = [
    *(np.float32(number) for number in (0, -1, 1e-44, 1e-29, 1e15, 3e38, -3e38, "inf", "nan")),
    *(np.float64(number) for number in (1e-300, 1e99, -1e99, "nan")),
    *(np.int64(number) for number in (-1, 0, 1, 2**32, 2**63 - 1)),
    *(np.uint16(number) for number in (0, 1, 2, 3, 4, 5, 6, 900, 0xFFFF)),
]


def opened(data):
    """A file's header, and the bytes of each array."""
    whole = msgpack.unpackb(data)
    return whole["header"], {name: b"".join(part for _, part in chunks) for name, chunks in whole["data"].items()}


def sealed(header, arrays):
    """The reverse of `opened`. An array's count of rows follows its bytes."""
    sizes = {name: {**size, "rows": len(arrays[name]) // size["row_bytes"]} for name, size in header["arrays"].items()}
    pieces = {name: (container.Extent(**sizes[name]), [np.frombuffer(arrays[name], np.uint8)]) for name in arrays}
    container.write(file := io.BytesIO(), header, pieces)
    return file.getvalue()


def rewritten(data, change):
    """A file with wrong contents and right checksums."""
    header, arrays = opened(data)
    arrays = {name: np.frombuffer(content, np.uint8).copy() for name, content in arrays.items()}
    change(header, arrays)
    return sealed(header, arrays)


def _paths(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from _paths(item, (*path, key))


def _changed(header, path, value):
    parent = header = copy.deepcopy(header)
    for key in path[:-1]:
        parent = parent[key]
    if value is _GONE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value if value is not _TWICE else 2 * (parent[path[-1]] or 1)
    return header


def check_each(forgeries, path, use):
    """Each file must be refused, or load as something that `use` can work with. One in five is mapped."""
    used = 0
    for number, (change, data) in enumerate(forgeries):
        path.unlink(missing_ok=True)  # an earlier one may still be mapped
        path.write_bytes(data)
        try:
            try:
                loaded = pyfmrt.load(path, mmap=number % 5 == 0)
            except pyfmrt.ModelFileError:
                continue
            use(loaded)
        except Exception as error:
            raise AssertionError(f"after the change {change}") from error
        used += 1
    assert 0 < used <= number


def with_wrong_headers(data, tries):
    """(what was changed, the file), for `tries` wrong values in each place of the header."""
    (header, arrays), random = opened(data), np.random.default_rng(EFFORT)
    for path in _paths({**header, "arrays": None}):
        for choice in random.permutation(len(_VALUES))[: 0 if path == ("arrays",) else tries * EFFORT]:
            try:
                changed = _changed(header, path, _VALUES[choice])
                yield (path, _VALUES[choice]), sealed(changed, arrays)
            except (TypeError, OverflowError):  # it cannot be doubled
                continue


def with_wrong_arrays(data, tries):
    """(what was changed, the file), for `tries` changes to each array: to one row, to every row, or to their order."""
    (header, arrays), random = opened(data), np.random.default_rng(EFFORT)
    for name, content in arrays.items():
        width = header["arrays"][name]["row_bytes"]
        for _ in range(tries * EFFORT if content else 0):
            rows = np.frombuffer(content, np.uint8).reshape(-1, width).copy()
            number, (row, other) = _NUMBERS[random.integers(len(_NUMBERS))], random.integers(len(rows), size=2)
            piece = np.frombuffer(number.tobytes()[:width] if width > 1 else random.bytes(1), np.uint8)
            at, how = (
                random.integers(width // len(piece)) * len(piece),
                random.choice(["one", "all", "swap", "copy", "cut"], p=[0.4, 0.3, 0.1, 0.1, 0.1]),
            )
            if how in ("one", "all"):
                rows[row if how == "one" else slice(None), at : at + len(piece)] = piece
            elif how == "cut":
                rows = rows[:row]
            else:
                rows[[row, other]] = rows[[other, row if how == "swap" else other]]
            yield (name, how, row, at, number), sealed(header, {**arrays, name: rows.tobytes()})
