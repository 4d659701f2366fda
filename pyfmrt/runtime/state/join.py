"""Joins outcomes to impressions. Until a window is closed, only the events' own times count, not their order.

Impressions lie in chunks, as the bytes that they came in. Each chunk has a slot for each of them, in order of time, and
closing windows merges the chunks. Beyond `MEMORY_BYTES`, a chunk keeps only its slots in memory.
"""

import bisect
import dataclasses
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.runtime.state import row_files
from pyfmrt.runtime.state._join import SLOT, JoinBase, checksum, gather
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.state.silence import Silence, bucket_seconds

COUNTERS = (
    "clicks",
    "repeated_impressions",
    "dropped_impressions",
    "discarded_impressions",
    "repeated_clicks",
    "late_clicks",
    "early_clicks",
    "unknown_clicks",
)
MEMORY_BYTES = 32 << 20
_MAX_CLOSED = 10_000_000
_MAX_UNMATCHED = 500_000
_SHED_SHARE = 16  # one part in so many goes at a time
_CACHED_CHUNKS = 8
_PIECE = 1000  # items packed in one call, during which no other thread can score

Slots = NDArray[np.void]
Piece = tuple[str, Any] | Callable[[], tuple[str, Any]]  # a function is called by the thread that writes the checkpoint
Cleaner = Callable[[bytes, int], bytes]  # takes an event and its chunk's number


def in_pieces(name: str, items: list[Any]) -> Iterator[Piece]:
    for start in range(0, len(items), _PIECE):
        yield name, items[start : start + _PIECE]


@dataclasses.dataclass(slots=True)
class _Chunk:
    number: int
    slots: Slots  # never changed in place, so that a checkpoint can share it
    events: bytes | None  # None once they are in a file
    size: int
    checksum: int = 0
    closed: int = 0  # the slots before this one are closed
    expired: int = 0  # and those before this one forgotten

    def time(self, slot: int) -> float:
        return float(self.slots["time"][slot])


class Closed(NamedTuple):
    rows: Rows | None  # None if they were discarded
    slots: Slots
    chunks: NDArray[np.int64]
    labels: NDArray[np.float64]  # NaN without an outcome


def _places(slots: Slots) -> NDArray[np.int64]:
    places = np.zeros(len(slots) + 1, np.int64)
    np.add.accumulate(slots["size"], dtype=np.int64, out=places[1:])
    return places


def _first(holds: Callable[[float], bool], times: NDArray[np.float64], start: int, stop: int) -> int:
    """Where it starts to hold, or `stop`."""
    return start if start >= stop or holds(times[start]) else bisect.bisect_left(times, True, start, stop, key=holds)


class Join(JoinBase):
    def __init__(self, files: row_files.RowFiles) -> None:
        self.counts, self.values, self.late = dict.fromkeys(COUNTERS, 0), {}, []
        self.unmatched = OrderedDict()
        self.open_events, self.open_slots, self.oldest_open = bytearray(), bytearray(), math.inf
        self.newest = self.newest_outcome = self.behind = self.present = self.forgotten = -math.inf
        self.silence, self.next_chunk = Silence(), 0
        self._files = files
        self._chunks: dict[int, _Chunk] = {}
        self._to_close: list[tuple[float, int]] = []  # heaps of each chunk's next time, and its number
        self._to_expire: list[tuple[float, int]] = []
        self._cache: dict[int, bytes] = {}
        self._bytes_in_memory = 0

    def set_window(self, window: float) -> None:
        if bucket_seconds(window) != self.bucket_seconds:
            self.bucket_seconds = bucket_seconds(window)
            self.forget_rates()
        self.window = window

    def forget_rates(self) -> None:
        self.silence = Silence()

    def bucket(self, time: float) -> float:
        return time if math.isinf(time) else float(math.floor(time / self.bucket_seconds))

    @property
    def oldest(self) -> float:
        """The time of the impression whose window closes first."""
        return min(self._to_close[0][0], self.oldest_open) if self._to_close else self.oldest_open

    @property
    def checkpoint_bytes(self) -> int:
        return (self.waiting + self.closed) * SLOT.itemsize + self._bytes_in_memory

    def is_due(self, now: float) -> bool:
        return self.oldest + self.window <= now

    def mark(self) -> int:
        """The chunks of the impressions so far have lower numbers, and no later one has."""
        self._seal()
        self.next_chunk += 1
        return self.next_chunk

    def _seal(self) -> None:
        if not self.open_slots:
            return
        slots, events = np.frombuffer(bytes(self.open_slots), SLOT), bytes(self.open_events)
        if (slots["time"][1:] < slots["time"][:-1]).any():
            slots = slots.take(np.argsort(slots["time"], kind="stable"))
        chunk = _Chunk(self.next_chunk, slots, events, len(events))
        name = row_files.name_of("waiting", chunk.number)
        if self._bytes_in_memory + chunk.size > MEMORY_BYTES and self._files.write(name, events):
            chunk.events, chunk.checksum = None, checksum(events)
        self._enter(chunk)
        self.open_events, self.open_slots, self.oldest_open = bytearray(), bytearray(), math.inf
        self.next_chunk += 1

    def _enter(self, chunk: _Chunk) -> None:
        if chunk.expired < len(chunk.slots):
            self._chunks[chunk.number] = chunk
        if chunk.closed < len(chunk.slots):
            heapq.heappush(self._to_close, (chunk.time(chunk.closed), chunk.number))
            self._bytes_in_memory += len(chunk.events or b"")
        if chunk.expired < chunk.closed:
            heapq.heappush(self._to_expire, (chunk.time(chunk.expired), chunk.number))

    def _shed(self) -> None:
        """Drops the ids with the highest hashes, so that each hour, ad and label keeps the same share."""
        self._seal()
        chunks = list(self._chunks.values())
        keys = np.concatenate([chunk.slots["key"][chunk.closed :] for chunk in chunks])
        kept = self.capacity - self.capacity // _SHED_SHARE
        keys.partition(kept)
        self.counts["dropped_impressions"] += len(keys) - kept
        self._chunks, self._to_close, self._to_expire, self._bytes_in_memory = {}, [], [], 0
        for chunk in chunks:
            dropped = chunk.slots["key"] >= keys[kept]
            dropped[: chunk.closed] = False
            if dropped.any():
                self.remove_ids(chunk.slots.compress(dropped))
                chunk.slots = chunk.slots.compress(~dropped)
            self._enter(chunk)

    def _bound_unmatched(self) -> None:
        while len(self.unmatched) > min(self.capacity, _MAX_UNMATCHED):
            self._give_up_outcome()

    def _give_up_outcome(self) -> None:
        key, outcomes = self.unmatched.popitem(last=False)
        self.remove_id(key)
        self.counts["unknown_clicks"] += len(outcomes)

    def withdraw_outcome(self, key: int) -> None:
        """One that was kept in case its impression was yet to come."""
        if self.unmatched.pop(key, None) is not None:
            self.remove_id(key)

    def _candidates(self, now: float, before: float, most: int) -> list[tuple[_Chunk, Slots]]:
        """Takes chunks off the heap, with slots that are due. The `most` oldest that are due are among them."""
        found, count, latest = [], 0, -math.inf

        def is_left(time: float) -> bool:
            return time + self.window > now or self.bucket(time) >= before

        while (oldest := self.oldest) < math.inf and not is_left(oldest) and (count < most or oldest < latest):
            if oldest == self.oldest_open:
                self._seal()
            chunk = self._chunks[heapq.heappop(self._to_close)[1]]
            times, stop = chunk.slots["time"], min(chunk.closed + most, len(chunk.slots))
            stop = _first(is_left, times, chunk.closed + 1, stop)
            found.append((chunk, chunk.slots[chunk.closed : stop]))
            if count < most:
                count, latest = count + stop - chunk.closed, max(latest, times[stop - 1])
        return sorted(found, key=lambda candidate: candidate[0].number)

    def _take_due(self, now: float, before: float, most: int) -> tuple[Slots, NDArray[np.int64], list[_Chunk]]:
        """The slots in order of time and then of arrival, the number of each one's chunk, and those chunks."""
        found = self._candidates(now, before, most)
        if len(found) == 1:  # as when a poll follows each event
            ((chunk, slots),) = found
            self._advance(chunk, len(slots))
            return slots, np.array([chunk.number]).repeat(len(slots)), [chunk]
        slots = np.frombuffer(b"".join([part.data for _, part in found]), SLOT)
        places = np.arange(len(found)).repeat([len(part) for _, part in found])
        order = np.argsort(slots["time"], kind="stable")[:most]
        slots, places = slots.take(order), places[order]
        for (chunk, _), count in zip(found, np.bincount(places, minlength=len(found)).tolist(), strict=True):
            self._advance(chunk, count)
        chunks = [chunk for chunk, _ in found]
        return slots, np.array([chunk.number for chunk in chunks], np.int64)[places], chunks

    def _advance(self, chunk: _Chunk, count: int) -> None:
        if count and chunk.closed == chunk.expired:
            heapq.heappush(self._to_expire, (chunk.time(chunk.closed), chunk.number))
        chunk.closed += count
        if chunk.closed < len(chunk.slots):
            heapq.heappush(self._to_close, (chunk.time(chunk.closed), chunk.number))

    def close(self, now: float, before: float, most: int, learned: bool) -> Closed:
        """Up to `most` windows that have ended by `now`, of impressions in buckets before `before`, oldest first."""
        slots, chunks, taken = self._take_due(now, before, most)
        labels, given = np.full(len(slots), math.nan), np.empty(len(slots), np.bool_)
        self.close_ids(slots, labels, given.view(np.uint8))
        if self.given:
            slots, chunks, labels = slots[given], chunks[given], labels[given]
        rows = self._rows(slots, chunks, taken) if learned else None
        self.counts["discarded_impressions"] += 0 if learned else len(given)
        for chunk in taken:
            if chunk.closed == len(chunk.slots) and chunk.events is not None:
                self._bytes_in_memory -= len(chunk.events)
                chunk.events = b""
        self.silence.note_closed(self.bucket(self.oldest), learned)
        while self.closed > (most_closed := min(self.capacity, _MAX_CLOSED)):
            self._expire_next(math.inf, self.closed - most_closed)
        return Closed(rows, slots, chunks, labels)

    def _rows(self, slots: Slots, chunks: NDArray[np.int64], taken: list[_Chunk]) -> Rows:
        """Those of a damaged file are left as zeros, which are no event."""
        places = _places(slots)
        events = bytearray(int(places[-1]))
        for chunk in taken:
            if held := self._events_of(chunk):
                gather(slots, chunks, chunk.number, held, places, events)
        return Rows(events, places)

    def _events_of(self, chunk: _Chunk) -> bytes:
        if chunk.events is not None:
            return chunk.events
        if chunk.number not in self._cache:
            name = row_files.name_of("waiting", chunk.number)
            events = self._files.read(name, chunk.size)
            if checksum(events) != chunk.checksum:
                self._files.faults.report("event_errors", f"{self._files.path(name)}: it is damaged: its rows are lost")
                events = b""
            if len(self._cache) >= _CACHED_CHUNKS:
                del self._cache[next(iter(self._cache))]
            self._cache[chunk.number] = events
        return self._cache[chunk.number]

    def _has_stale_outcome(self, now: float) -> bool:
        return bool(self.unmatched) and (
            min(since for _, _, since in next(iter(self.unmatched.values())).values()) + self.window < now
        )

    def _has_stale_id(self, now: float) -> bool:
        return bool(self._to_expire) and self._to_expire[0][0] + self.window + self.window < now

    def can_expire(self, now: float) -> bool:
        return self._has_stale_outcome(now) or self._has_stale_id(now)

    def expire(self, now: float) -> None:
        while self._has_stale_outcome(now):
            self._give_up_outcome()
        while self._has_stale_id(now):
            self._expire_next(now, self.closed)

    def _expire_next(self, now: float, most: int) -> None:
        chunk = self._chunks[heapq.heappop(self._to_expire)[1]]
        start, stop = chunk.expired, min(chunk.closed, chunk.expired + most)
        stop = _first(lambda time: time + self.window + self.window >= now, chunk.slots["time"], start + 1, stop)
        self.remove_ids(chunk.slots[start:stop])
        chunk.expired, self.forgotten = stop, max(self.forgotten, chunk.time(stop - 1))
        if stop < chunk.closed:
            heapq.heappush(self._to_expire, (chunk.time(stop), chunk.number))
        elif stop == len(chunk.slots):
            del self._chunks[chunk.number]

    def file_names(self) -> list[str]:
        spilled = (chunk for chunk in self._chunks.values() if chunk.events is None and chunk.closed < len(chunk.slots))
        return [row_files.name_of("waiting", chunk.number) for chunk in spilled]

    def summary(self) -> dict[str, Any]:
        return {
            "counts": {**self.counts, "impressions": self.impressions},
            "times": [self.newest, self.newest_outcome, self.behind, self.present, self.forgotten],
            "next_chunk": self.next_chunk,
            "silence": self.silence.stored(),
        }

    def pieces(self, clean: Cleaner | None) -> Iterator[Piece]:
        """The contents, sharing nothing that can change. `restore` takes them back."""
        slots, events = np.frombuffer(bytes(self.open_slots), SLOT), bytes(self.open_events)
        for chunk in [*self._chunks.values(), _Chunk(self.next_chunk, slots, events, len(events))]:
            if len(chunk.slots):
                yield partial(_stored, dataclasses.replace(chunk), self.marks(chunk.slots[chunk.closed :]), clean)
        yield from in_pieces("values", list(self.values.items()))
        early = [(key, flag, *outcome) for key, known in self.unmatched.items() for flag, outcome in known.items()]
        yield from in_pieces("early", early)
        yield from in_pieces("late", self.late)

    def restore(self, summary: dict[str, Any], pieces: list[tuple[str, Any]]) -> None:
        self.counts.update({name: count for name, count in summary["counts"].items() if name in COUNTERS})
        self.impressions, self.next_chunk = summary["counts"].get("impressions", 0), summary["next_chunk"]
        self.newest, self.newest_outcome, self.behind, self.present, self.forgotten = summary["times"]
        self.silence.restore(*summary["silence"])
        for name, items in pieces:
            if name == "chunk":
                self._restore_chunk(*items)
            elif name == "values":
                self.values.update(items)
            elif name == "late":
                self.late += items
            elif name == "early":
                for key, flag, *outcome in items:
                    if key not in self.unmatched:
                        self.restore_ids(np.array([(0, key, 0, 0)], SLOT), 0)
                    self.unmatched.setdefault(key, {})[flag] = tuple(outcome)

    def _restore_chunk(
        self, number: int, stored: bytes, marks: bytes, events: bytes | None, size: int, checksum: int
    ) -> None:
        slots = np.frombuffer(stored, SLOT)
        chunk = _Chunk(
            number, slots, events, size if events is None else len(events), checksum, len(slots) - len(marks)
        )
        waiting, is_open = slots[chunk.closed :], number == self.next_chunk
        if (
            not 0 <= number <= self.next_chunk
            or number in self._chunks
            or chunk.closed < 0
            or not (np.abs(slots["time"]) <= 2e15).all()
            or (waiting["start"].astype(np.int64) + waiting["size"] > chunk.size).any()
            or ((chunk.closed or not events or self.open_slots) if is_open else (np.diff(slots["time"]) < 0).any())
        ):
            raise ValueError("this is not a chunk of impressions")
        self.restore_ids(slots[: chunk.closed], 2)
        self.restore_ids(waiting, 1)
        self.restore_marks(waiting, marks)
        if is_open:
            self.open_events, self.open_slots = bytearray(events or b""), bytearray(stored)
            self.oldest_open = float(slots["time"].min())
        else:
            self._enter(chunk)

    def stats(self) -> dict[str, int]:
        return {
            "waiting": self.waiting,
            "waiting_clicks": len(self.unmatched),
            "impressions": self.impressions,
            **self.counts,
        }


def _stored(chunk: _Chunk, marks: bytes, clean: Cleaner | None) -> tuple[str, Any]:
    """Rows that were learned, and tokens that were erased, are left out of what is in memory."""
    slots, events = chunk.slots[chunk.expired :].copy(), chunk.events
    waiting = slots[chunk.closed - chunk.expired :]
    if events is not None and (chunk.closed or clean):
        kept = [events[start : start + size] for _, _, start, size in waiting.tolist()]
        kept = [clean(event, chunk.number) for event in kept] if clean else kept
        waiting["size"] = list(map(len, kept))
        waiting["start"], events = _places(waiting)[:-1], b"".join(kept)
    return "chunk", [chunk.number, slots.tobytes(), marks, events, chunk.size, chunk.checksum]
