"""Joins clicks to impressions. Until a window is closed, only the events' own times count, not their order."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Set
from typing import Any

from pyfmrt.runtime.events.event import Event
from pyfmrt.runtime.wire.records import pack, unpack

COUNTERS = (
    "impressions",
    "clicks",
    "repeated_impressions",
    "dropped_impressions",
    "discarded_impressions",
    "repeated_clicks",
    "late_clicks",
    "early_clicks",
    "unknown_clicks",
)
_PIECE = 1000  # items copied or packed in one call, during which no other thread can score

Waiting = tuple[float, int, bytes, bytes]  # time, serial number, id, packed row
Piece = tuple[str, list[Any]]


def in_pieces(name: str, items: Iterable[Any]) -> Iterator[Piece]:
    rest = iter(items)
    while piece := list(itertools.islice(rest, _PIECE)):
        yield name, piece


def _position(item: Any) -> int | None:
    return item[0] if isinstance(item, tuple) and len(item) == 3 and isinstance(item[0], int) else None


def without(row: Any, fields: Set[str | int]) -> Any:
    """`fields` holds names, and positions for numbered rows. A row that has none of them is returned itself."""
    if isinstance(row, dict) and not fields.isdisjoint(row):
        return {name: value for name, value in row.items() if name not in fields}
    if isinstance(row, tuple) and not fields.isdisjoint(map(_position, row)):
        return tuple(item for item in row if _position(item) not in fields)
    return row


def packed_without(packed: bytes, fields: Set[str | int]) -> bytes:
    row = unpack(packed)
    stripped = without(row, fields)
    return packed if stripped is row else pack(stripped)


class ClickJoin:
    """Holds at most `capacity` each of waiting impressions, clicks without an impression, and closed ids."""

    def __init__(self, window: float, capacity: int) -> None:
        self.window, self.capacity = window, capacity
        self.counts = dict.fromkeys(COUNTERS, 0)
        self._queue: list[Waiting] = []  # a heap
        self._shown_at: dict[bytes, float] = {}
        self._clicked: set[bytes] = set()
        self._unmatched: OrderedDict[bytes, float] = OrderedDict()
        self._closed: OrderedDict[bytes, float] = OrderedDict()  # tells a late click from an unknown one

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, event: Event) -> None:
        if event.is_click:
            self._click(event.id, event.time)
        else:
            self._impression(event.id, event.time, event.row)

    def _impression(self, key: bytes, time: float, row: bytes) -> None:
        self.counts["impressions"] += 1
        if key in self._shown_at or key in self._closed:
            self.counts["repeated_impressions"] += 1
        elif len(self._queue) >= self.capacity:
            # Closing the oldest window early would turn slow clicks into negatives. This biases nothing.
            self.counts["dropped_impressions"] += 1
        else:
            heapq.heappush(self._queue, (time, self.counts["impressions"], key, row))
            self._shown_at[key] = time
            if key in self._unmatched:
                self._match_early(key, self._unmatched.pop(key), time)

    def _match_early(self, key: bytes, clicked_at: float, shown_at: float) -> None:
        if clicked_at > shown_at + self.window:
            self.counts["late_clicks"] += 1
        else:
            self.counts["early_clicks"] += 1
            self._clicked.add(key)

    def _click(self, key: bytes, time: float) -> None:
        self.counts["clicks"] += 1
        shown_at = self._shown_at.get(key)
        if key in self._clicked:
            self.counts["repeated_clicks"] += 1
        elif key in self._unmatched:
            self.counts["repeated_clicks"] += 1
            self._unmatched[key] = min(time, self._unmatched[key])
        elif key in self._closed or (shown_at is not None and time > shown_at + self.window):
            self.counts["late_clicks"] += 1
        elif shown_at is not None:
            self._clicked.add(key)
        else:
            self._unmatched[key] = time
            while len(self._unmatched) > self.capacity:
                self._give_up_click()

    def _give_up_click(self) -> None:
        self._unmatched.popitem(last=False)
        self.counts["unknown_clicks"] += 1

    def is_due(self, now: float) -> bool:
        return bool(self._queue) and self._queue[0][0] + self.window <= now

    def oldest(self) -> tuple[bytes, bool]:
        """The packed row whose window closes first, and whether it was clicked."""
        _, _, key, row = self._queue[0]
        return row, key in self._clicked

    def close_oldest(self) -> None:
        time, _, key, _ = heapq.heappop(self._queue)
        del self._shown_at[key]
        self._clicked.discard(key)
        self._closed[key] = time + self.window
        while len(self._closed) > self.capacity:
            self._closed.popitem(last=False)

    def discard_all(self) -> None:
        self.counts["discarded_impressions"] += len(self._queue)
        while self._queue:
            self.close_oldest()

    def _is_stale(self, times: OrderedDict[bytes, float], now: float) -> bool:
        return bool(times) and next(iter(times.values())) + self.window < now

    def can_expire(self, now: float) -> bool:
        return self._is_stale(self._unmatched, now) or self._is_stale(self._closed, now)

    def expire(self, now: float) -> None:
        while self._is_stale(self._unmatched, now):
            self._give_up_click()
        while self._is_stale(self._closed, now):
            self._closed.popitem(last=False)

    def strip_fields(self, fields: Set[str | int]) -> None:
        """Otherwise a waiting row would bring a removed field back, or be refused for it."""
        for at, (time, serial, key, packed) in enumerate(self._queue):
            self._queue[at] = (time, serial, key, packed_without(packed, fields))

    def pieces(self) -> Iterator[Piece]:
        """The contents, sharing nothing that can change. `restore` takes them back."""
        yield from in_pieces("waiting", self._queue)
        yield from in_pieces("clicked", self._clicked)
        for name, times in (("unmatched", self._unmatched), ("closed", self._closed)):
            yield from in_pieces(name, itertools.chain.from_iterable(times.items()))

    def restore(self, pieces: Iterable[Piece]) -> None:
        for name, items in pieces:
            if name == "waiting":
                self._queue += items
            elif name == "clicked":
                self._clicked.update(items)
            else:
                times = {"unmatched": self._unmatched, "closed": self._closed}[name]
                times.update(zip(items[::2], items[1::2], strict=True))
        heapq.heapify(self._queue)
        self._shown_at = {key: time for time, _, key, _ in self._queue}
        if len(self._shown_at) != len(self._queue):
            raise ValueError("an impression waits twice")

    def stats(self) -> dict[str, int]:
        return {"waiting": len(self._queue), "waiting_clicks": len(self._unmatched), **self.counts}
