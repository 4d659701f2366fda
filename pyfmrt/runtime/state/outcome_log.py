"""The joined rows, as hourly files of JSON Lines.

Each row is there once because the state holds each file's size. The files are synced before the journal's commit, and a
start cuts them back to the sizes as of the last commit. A late outcome changes its row's label in place, and
`forget` its values.
"""

import contextlib
import datetime
import json
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import InputError, ModelFileError, short_repr
from pyfmrt.rows.kinds import is_id
from pyfmrt.runtime import system
from pyfmrt.runtime.state._lines import LABEL_WIDTH, OWN_COLUMNS, render
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.state.scrubbing import OWN_PART, Scrub, scrub_file
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.schema import Schema
from pyfmrt.util import files

_NAME = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2})-([0-9a-f]{8})\.jsonl")
_EPOCH = datetime.datetime(1970, 1, 1)
_HOURS = (-969 * 8760, 8000 * 8760)  # whose years have four digits
_BUFFER_BYTES = 1 << 20
_LABEL_START = len(b'{"label":')
_MAX_LATE_LABELS = 1_000_000
LATE_LABEL = np.dtype([("time", "<f8"), ("hour", "<i8"), ("start", "<i8")])  # when it came, and where its line is


def check_fields(names: Container[Any]) -> None:
    if taken := [name for name in OWN_COLUMNS if name in names]:
        raise InputError(f"the outcome log has a column {short_repr(taken[0])} of its own: give the field another name")


def hours_of(times: Any) -> Any:
    return np.minimum(np.maximum(np.floor(times / 3600), _HOURS[0]), _HOURS[1]).astype(np.int64)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items() if not isinstance(key, tuple)}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else None


def _named(row: Any, schema: Schema) -> dict[str, Any]:
    """A numbered row becomes its ids' weights, by field."""
    if isinstance(row, dict):
        return {name: value for name, value in row.items() if name not in OWN_COLUMNS}
    names, named = [name for name, kind in schema.fields if is_id(kind)], dict[str, Any]()
    for *field, key, value in row:
        position = int(field[0]) if field else 0
        tokens = named.setdefault((names[position] if position < len(names) else None) or str(position), {})
        tokens[str(key)] = tokens.get(str(key), 0) + (value or 0)
    return named


def _line(event: bytes, label: float, padded: bool, schema: Schema) -> bytes:
    """For what `render` leaves."""
    record = records.unpack(event)
    if record[0] == RecordType.LABEL:
        (_, time, _, weight, row), key, score, version = record[:5], (*record, None)[5], None, None
    else:
        _, key, time, row, weight, score, version = (*record, 1, None, None)[:7]
    own = dict(zip(OWN_COLUMNS[1:], (weight, time, key, score, version), strict=True))
    rest = json.dumps(_plain(own | _named(records.unpack(row), schema)), separators=(",", ":"))
    return b'{"label":' + _label_text(label).ljust(LABEL_WIDTH * padded) + b"," + rest[1:].encode() + b"\n"


def _label_text(label: float) -> bytes:
    return b"%d" % label if label in (0, 1) else repr(float(label)).encode()


class OutcomeLog:
    """Until `open`, it only counts: a replay gives rows that are on disk already."""

    def __init__(self, tag: str) -> None:
        self.sizes: dict[int, int] = {}  # by hour
        self.folder: str | None = None
        self.unwritten_bytes = 0
        self._tag = tag
        self._unwritten: dict[int, bytearray] = {}
        self._corrections: list[tuple[int, int, bytes, bytes]] = []  # hour, start, the line's own part, its new label
        self._unsynced: set[str] = set()
        self._lock: system.Handle | None = None
        self._scrubs: list[Scrub] = []
        self.scrubbing = threading.RLock()
        self.late_labels, self.dropped_labels = bytearray(), 0  # the latest, for a retrained model, and the others

    @property
    def is_due(self) -> bool:
        return self.unwritten_bytes >= _BUFFER_BYTES

    def path_of(self, hour: int) -> str:
        start = (_EPOCH + datetime.timedelta(hours=hour)).isoformat(timespec="hours")
        return os.path.join(self.folder or "", f"{start}-{self._tag}.jsonl")

    def open(self, folder: str) -> dict[int, int]:
        """Cuts off what was never flushed. Returns the files' sizes, which are smaller if some were taken away."""
        self._lock, self.folder = system.locked_folder(folder, "another Runtime writes its outcomes here"), folder
        sizes = {}
        with files.reporting(folder, ModelFileError):
            for hour, tag, path in log_files(folder):
                if tag == self._tag and hour not in self.sizes:
                    system.remove(path)
                elif tag == self._tag:
                    sizes[hour] = min(os.path.getsize(path), self.sizes[hour])
                    if os.path.getsize(path) > sizes[hour]:
                        os.truncate(path, sizes[hour])
        return sizes

    def close(self) -> None:
        if self._lock is not None:
            self._lock.unlock()

    def add(self, rows: Rows, labels: NDArray[np.float64], padded: bool, schema: Schema) -> NDArray[np.int64]:
        """Returns where each row's line starts in its file."""
        starts, hours = np.empty(len(rows), np.int64), hours_of(rows.times)
        ends = [*((hours[1:] != hours[:-1]).nonzero()[0] + 1), len(rows)] if len(rows) else []
        for first, stop in zip([0, *ends], ends, strict=False):
            hour, at = int(hours[first]), first
            lines = bytearray() if self.folder is None else self._unwritten.setdefault(hour, bytearray())
            before = len(lines)
            while (at := render(rows.events, rows.places, labels, padded, at, stop, lines, starts)) < stop:
                starts[at] = len(lines)
                lines += _line(rows.event(at), labels[at], padded, schema)
                at += 1
            size = self.sizes.get(hour, 0)
            starts[first:stop] += size - before
            self.sizes[hour] = size + len(lines) - before
            self.unwritten_bytes += 0 if self.folder is None else len(lines) - before
        return starts

    def correct(self, event: bytes, start: int, label: float, padded: bool, schema: Schema, time: float) -> None:
        rows, line = Rows.of([event]), bytearray()
        hour = int(hours_of(rows.times[0]))
        self.late_labels += np.array((time, hour, start), LATE_LABEL).tobytes()
        if len(self.late_labels) > _MAX_LATE_LABELS * LATE_LABEL.itemsize:
            del self.late_labels[: LATE_LABEL.itemsize]
            self.dropped_labels += 1
        if self.folder is not None:
            if not render(rows.events, rows.places, np.zeros(1), padded, 0, 1, line, np.zeros(1, np.int64)):
                line += _line(event, 0, padded, schema)
            own = OWN_PART.match(line)
            assert own is not None
            self._corrections.append((hour, start, bytes(own[0]), _label_text(label)))

    def erase(self, schema: Schema, field: str, token: Any) -> None:
        """From the lines so far, by the next `scrubber`."""
        last = next(iter(self._scrubs[-1:]), None)
        if last is None or last.has_begun or last.schema is not schema or last.sizes != self.sizes:
            self._scrubs.append(last := Scrub(schema, dict(self.sizes)))
        last.add(field, _plain(token))

    def scrubber(self) -> Callable[[], None]:
        """For what has been written. The result reads every file, so it can be called without the runtime's lock."""
        for scrub in (wanted := set(self._scrubs)):
            scrub.has_begun = True
        return partial(self._scrub, wanted)

    def _scrub(self, wanted: set[Scrub]) -> None:
        if not wanted:
            return
        with self.scrubbing, files.reporting(self.folder or "", ModelFileError):
            scrubs = [scrub for scrub in list(self._scrubs) if scrub in wanted]  # another thread may have done some
            for hour, tag, path in (
                log_files(self.folder) if scrubs and self.folder and os.path.isdir(self.folder) else ()
            ):
                with contextlib.suppress(FileNotFoundError):
                    scrub_file(
                        path, [(one, one.sizes.get(hour, 0) if tag == self._tag else sys.maxsize) for one in scrubs]
                    )
            del self._scrubs[: len(scrubs)]

    def write(self) -> None:
        """After an error, a later call writes what is left."""
        with files.reporting(self.folder or "", ModelFileError):
            for hour, lines in list(self._unwritten.items()):
                with system.Handle(self.path_of(hour), os.O_WRONLY | os.O_CREAT) as file:
                    self._unsynced.add(self.path_of(hour))
                    size = os.fstat(file.descriptor).st_size  # which is less if the file was taken away
                    file.write_at(lines, min(self.sizes[hour] - len(lines), size))
                self.unwritten_bytes -= len(self._unwritten.pop(hour))
            for correction in self._corrections:
                self._write_label(*correction)
            self._corrections = []

    def _write_label(self, hour: int, start: int, line: bytes, label: bytes) -> None:
        """Unless the file has been taken away or edited."""
        path, end = self.path_of(hour), line.index(b",")
        if os.path.isfile(path) and len(label) <= end - _LABEL_START:
            with system.Handle(path, os.O_RDWR) as file:
                if os.pread(file.descriptor, len(line), start)[end:] == line[end:]:
                    file.write_at(label.ljust(end - _LABEL_START), start + _LABEL_START)
                    self._unsynced.add(path)

    def sync(self) -> None:
        self.write()
        if self._unsynced and self.folder is not None:
            with files.reporting(self.folder, ModelFileError):
                for path in filter(os.path.isfile, self._unsynced):
                    with system.Handle(path, os.O_RDONLY) as file:
                        os.fsync(file.descriptor)
                files.sync_folder(self.folder)
            self._unsynced = set()


def log_files(folder: str) -> Iterator[tuple[int, str, str]]:
    """The hour, tag and path of each, in order of time."""
    for name, _ in system.regular_files(folder, _NAME):
        start, tag = name.removesuffix(".jsonl").rsplit("-", 1)
        hour = (datetime.datetime.fromisoformat(start) - _EPOCH) // datetime.timedelta(hours=1)
        yield hour, tag, os.path.join(folder, name)
