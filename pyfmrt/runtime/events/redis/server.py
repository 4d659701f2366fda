"""What the server says of itself and of a stream, from which a learner tells whether entries are missing."""

import re
from typing import Any, NamedTuple

from pyfmrt.runtime.events.redis.client import Client, Command, pairs
from pyfmrt.runtime.events.redis.members import EntryId, entry_id
from pyfmrt.runtime.events.redis.url import Url

_SYNCS_ALL = {b"appendfsync": b"always", b"no-appendfsync-on-rewrite": b"no"}


class Server(NamedTuple):
    run: str  # another after each restart
    now: float
    has_own_log: bool  # whether it came back from its own append-only file
    kept_none: bool


class Stream(NamedTuple):
    added: int = 0  # entries, ever
    length: int = 0
    first: EntryId | None = None
    last: EntryId = (0, 0)  # the newest id that was ever given
    deleted: EntryId = (0, 0)  # the newest id that XDEL took

    def next_after(self, entry: EntryId) -> int | None:
        """How many entries came before the next one, if that can be known."""
        return self.added - self.length if self.first is None or self.first > entry else None


def server_of(client: Client, url: Url) -> Server:
    sections = client.run(("INFO", "server"), ("INFO", "persistence"), ("INFO", "replication"))
    info = dict(re.findall(r"^(\w+):(\S*)", b"".join(sections).decode(errors="replace"), re.MULTILINE))
    if "rdb_last_load_keys_loaded" not in info:
        raise OSError(f"{url}: a stream of events needs Redis 7 or later, or Valkey")
    now, was_replica = int(info["server_time_usec"]) / 1e6, bool(info.get("master_replid2", "").strip("0"))
    has_log = info["aof_enabled"] == "1"
    return Server(
        info["run_id"],
        now,
        has_log and not was_replica,
        not has_log and not was_replica and info["rdb_last_load_keys_loaded"] == "0",
    )


def kept_all(client: Client, server: Server) -> bool:
    """Through its restart. With any other settings it answers before an entry is on disk."""
    try:
        (reply,) = client.run(("CONFIG", "GET", *_SYNCS_ALL))
    except OSError:  # a managed server may refuse to say
        return False
    return server.has_own_log and pairs(reply) == _SYNCS_ALL


def stream_after(client: Client, url: Url, *commands: Command) -> tuple[Stream, list[Any]]:
    """The stream as it is after these commands, and their replies."""
    try:
        *replies, reply = client.run(*commands, ("XINFO", "STREAM", url.stream, "FULL", "COUNT", 1))
    except OSError as error:
        if not str(error).endswith("no such key"):
            raise
        return Stream(), [[] for _ in commands]
    info = pairs(reply)
    first = entry_id(info[b"entries"][0][0]) if info[b"entries"] else None
    last, deleted = entry_id(info[b"last-generated-id"]), entry_id(info[b"max-deleted-entry-id"])
    return Stream(info[b"entries-added"], info[b"length"], first, last, deleted), replies
