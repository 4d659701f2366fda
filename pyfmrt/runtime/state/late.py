"""Rows that were learned without an outcome, and wait for a late one.

They gather in memory, and then become a file that never changes: an index in order of id, and then their events.
A row that has had its outcome gets a second entry, without an event, and the newest entry of an id decides.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.runtime.state import row_files
from pyfmrt.runtime.state._join import checksum, checksums
from pyfmrt.runtime.wire.records import MAX_IMPRESSION_BYTES

MEMORY_BYTES = 32 << 20
ENTRY = np.dtype(
    [
        ("key", "<u8"),
        ("time", "<f8"),
        ("chunk", "<i8"),  # of the join, which tells the erasures that came after it
        ("line", "<i8"),  # where it starts in its file of the outcome log, or -1
        ("learned", "<i8"),  # its serial number among the rows of each window of metrics, or -1
        ("served", "<i8"),
        ("start", "<u8"),
        ("size", "<u4"),
        ("checksum", "<u4"),
    ]
)
Entries = NDArray[np.void]


class _Segment(NamedTuple):
    number: int
    entries: int
    newest: float

    @property
    def name(self) -> str:
        return row_files.name_of("closed", self.number)


class LateRows:
    def __init__(self, files: row_files.RowFiles) -> None:
        self._files = files
        self._segments: list[_Segment] = []
        self._entries, self._events, self._newest = bytearray(), bytearray(), -math.inf
        self.next_segment = 0

    @property
    def checkpoint_bytes(self) -> int:
        return len(self._entries) + len(self._events)

    def add(self, entries: Entries, events: bytes | bytearray) -> None:
        """`entries` says where each one's event lies in `events`."""
        entries["checksum"] = checksums(events, entries["start"].astype(np.int64), entries["size"].astype(np.int64))
        entries["start"] += len(self._events)
        self._entries += entries.data
        self._events += events
        self._newest = float(entries["time"].max(initial=self._newest))
        if self.checkpoint_bytes >= MEMORY_BYTES:
            self._seal()

    def _seal(self) -> None:
        entries = np.frombuffer(bytes(self._entries), ENTRY)
        entries = entries.take(np.argsort(entries["key"], kind="stable"))
        segment = _Segment(self.next_segment, len(entries), self._newest)
        if self._files.write(segment.name, b"".join((entries["key"].tobytes(), entries.data, self._events))):
            self._segments.append(segment)
            self._entries, self._events, self._newest = bytearray(), bytearray(), -math.inf
            self.next_segment += 1

    def find(self, keys: set[int]) -> dict[int, tuple[np.void, bytes]]:
        """The entry and the event of each id that it has. The event is empty if the id has had its outcome."""
        found: dict[int, tuple[np.void, bytes]] = {}
        entries = np.frombuffer(self._entries, ENTRY)
        for entry in entries[np.isin(entries["key"], np.array(list(keys), np.uint64))]:
            start = int(entry["start"])
            found[int(entry["key"])] = entry, bytes(self._events[start : start + int(entry["size"])])
        del entries  # which keeps the buffer from growing
        for segment in reversed(self._segments):
            if not (wanted := keys - found.keys()):
                break
            found |= self._find_in(segment, np.array(sorted(wanted), np.uint64))
        return found

    def _find_in(self, segment: _Segment, wanted: NDArray[np.uint64]) -> dict[int, tuple[np.void, bytes]]:
        found, path, count = {}, self._files.path(segment.name), segment.entries
        with contextlib.suppress(FileNotFoundError, ValueError):
            keys = np.memmap(path, np.uint64, "r", shape=(count,))
            places = np.searchsorted(keys, wanted, "right") - 1
            for place in places[keys[places] == wanted].tolist():
                (entry,) = np.frombuffer(
                    self._files.read(segment.name, ENTRY.itemsize, 8 * count + place * ENTRY.itemsize), ENTRY
                )
                start = (8 + ENTRY.itemsize) * count + int(entry["start"]) % 2**48
                event = self._files.read(segment.name, min(int(entry["size"]), 2 * MAX_IMPRESSION_BYTES), start)
                if checksum(event) & 0xFFFFFFFF != entry["checksum"]:
                    raise ValueError
                found[int(entry["key"])] = entry, event
            return found
        self._files.faults.report("event_errors", f"{path}: it is damaged: its rows cannot get a late outcome")
        return found

    def can_expire(self, before: float) -> bool:
        return self._segments[0].newest < before if self._segments else -math.inf < self._newest < before

    def expire(self, before: float) -> None:
        """Oldest first, since a later segment may say that a row has had its outcome."""
        while self._segments and self._segments[0].newest < before:
            del self._segments[0]
        if self.can_expire(before):
            self._entries, self._events, self._newest = bytearray(), bytearray(), -math.inf

    def file_names(self) -> list[str]:
        return [segment.name for segment in self._segments]

    def pieces(self) -> Iterator[tuple[str, Any]]:
        if self.next_segment or self._entries:
            yield "negatives", [self.next_segment, list(self._segments), bytes(self._entries), bytes(self._events)]

    def restore(self, next_segment: int, segments: Any, entries: bytes, events: bytes) -> None:
        self.next_segment, self._segments = next_segment, [_Segment(*segment) for segment in segments]
        self._entries, self._events = bytearray(entries), bytearray(events)
        self._newest = float(np.frombuffer(entries, ENTRY)["time"].max(initial=-math.inf))
