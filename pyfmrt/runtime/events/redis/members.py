"""The hash beside a stream, in which workers say that they are alive, and learners how far they have flushed."""

import contextlib
import re
from typing import NamedTuple

from pyfmrt.runtime.events.consumers import GONE_SECONDS
from pyfmrt.runtime.events.redis.client import Client, Command, pairs
from pyfmrt.runtime.events.redis.url import Url

HEARTBEAT_SECONDS = 0.25
GRACE_SECONDS = 5.0  # in which a writer that lost its connection comes back with its outcomes
_OVERDUE_SECONDS = 1.0
_MAX_SILENT_SECONDS = 300.0
LOST = b"lost"  # the field of an entry which says that outcomes before it are lost

# These are scripts so that they run at `maxmemory` too, when only they lead to the trimming that frees memory.
_SET = "#!lua flags=allow-oom\nredis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"
_BEAT = """#!lua flags=allow-oom
local now = redis.call('TIME')
redis.call('HSET', KEYS[1], ARGV[1], string.format('%s.%06d %s', now[1], now[2], ARGV[2]))"""
_RETIRE = """#!lua flags=allow-oom
if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then
    if ARGV[3] ~= '' then redis.call('XADD', KEYS[2], '*', ARGV[3], ARGV[1]) end
    redis.call('HDEL', KEYS[1], ARGV[1])
end"""

EntryId = tuple[int, int]  # milliseconds, and a sequence number


class Position(NamedTuple):
    """How far a learner has read."""

    id: EntryId
    entries: int  # that were added to the stream up to there
    run: str  # the server's `run_id` when it was last known that nothing is missing

    def __str__(self) -> str:
        return f"{id_text(self.id)} {self.entries} {self.run}"


def entry_id(text: bytes) -> EntryId:
    milliseconds, sequence = text.split(b"-")
    return int(milliseconds), int(sequence)


def id_text(entry: EntryId) -> str:
    return f"{entry[0]}-{entry[1]}"


def position_of(text: bytes) -> Position | None:
    found = re.fullmatch(rb"(\d{1,20}-\d{1,20}) (\d{1,20}) (\w+)", text)
    return found and Position(entry_id(found[1]), int(found[2]), found[3].decode())


def _key(url: Url) -> str:
    return f"{url.stream}:members"


def heartbeat(url: Url, worker: str, holds_outcomes: bool) -> Command:
    return "EVAL", _BEAT, 1, _key(url), f"worker {worker}", int(holds_outcomes)


def sign_off(url: Url, worker: str) -> Command:
    return "HDEL", _key(url), f"worker {worker}"


class Members:
    """As one learner sees them."""

    def __init__(self, client: Client, url: Url, learner: str) -> None:
        self._client, self._url, self._own = client, url, f"learner {learner}".encode()
        self._fields: dict[bytes, bytes] = {}
        self._cut_off: set[tuple[bytes, bytes]] = set()  # workers that were silent for long while still connected

    def read(self) -> None:
        self._fields = pairs(self._client.run(("HGETALL", _key(self._url)))[0])

    def _learners(self) -> dict[bytes, tuple[float, Position]]:
        learners = {}
        for name, value in self._fields.items():
            seen, _, text = value.partition(b" ")
            with contextlib.suppress(ValueError):
                if name.startswith(b"learner ") and (position := position_of(text)):
                    learners[name] = float(seen), position
        return learners

    @property
    def own_position(self) -> Position | None:
        return self._learners().get(self._own, (0, None))[1]

    def note_position(self, position: Position, now: float) -> None:
        self._client.run(("EVAL", _SET, 1, _key(self._url), self._own, f"{now} {position}"))

    def trim(self, now: float) -> int:
        """Deletes the entries that every learner has flushed. Returns how many learners it dropped as gone."""
        self.read()
        learners = self._learners()
        gone = [name for name, (seen, _) in learners.items() if now - seen >= GONE_SECONDS]
        commands: list[Command] = [("HDEL", _key(self._url), name) for name in gone]
        if self._own in learners:
            milliseconds, sequence = min(position.id for name, (_, position) in learners.items() if name not in gone)
            after = (milliseconds, sequence + 1) if sequence < 2**64 - 1 else (milliseconds, sequence)
            self._client.run(*commands, ("XTRIM", self._url.stream, "MINID", id_text(after)))
        return len(gone)

    def workers_are_behind(self, now: float, outage_end: float) -> bool:
        """Whether some worker may have outcomes that are not in the stream. Times are the server's.

        One that stays silent is removed. If it may have had outcomes, an entry in the stream tells every learner.
        A worker that was killed had none, and is known by its connection closing while all was well.
        """
        is_behind, silent = False, []
        for name, value in self._fields.items():
            if name.startswith(b"worker ") and (found := re.fullmatch(rb"(\d+\.\d+) ([01])", value)):
                seen = float(found[1])
                may_hold = found[2] == b"1" or seen < outage_end
                is_behind |= may_hold or abs(now - seen) > _OVERDUE_SECONDS
                if (silence := abs(now - max(seen, outage_end))) > GRACE_SECONDS:
                    silent.append((name, value, silence, may_hold))
        clients = self._client.run(("CLIENT", "LIST", "TYPE", "normal"))[0] if silent else b""
        cut_off = set()
        for name, value, silence, had_outcomes in silent:
            if b" name=%s " % name.removeprefix(b"worker ") in clients:
                cut_off.add((name, value))
                if silence < _MAX_SILENT_SECONDS:
                    continue
            is_lost = had_outcomes or (name, value) in cut_off | self._cut_off
            keys = _key(self._url), self._url.stream
            self._client.run(("EVAL", _RETIRE, 2, *keys, name, value, LOST if is_lost else b""))
        self._cut_off = cut_off
        return is_behind
