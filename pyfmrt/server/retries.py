"""Gives ids to labelled rows that have none, so that a request may be sent again after a failure.

Two equal requests are two requests, unless the first was never answered with 200: the second then gets the first's ids.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator

from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record, pack
from pyfmrt.server.board import Board

Events = list[tuple[Record, bool]]
_FAILED = -1  # in place of a worker's pid


def _lacks_id(record: Record) -> bool:
    return record[0] == RecordType.LABEL and len(record) == 5


@contextlib.contextmanager
def identified(events: Events, board: Board) -> Iterator[Events]:
    """The request has failed if the block raises, or if this process dies in it."""
    if not (labelled := [record[2:] for record, _ in events if _lacks_id(record)]):
        yield events
        return
    digest = int.from_bytes(hashlib.sha256(pack(labelled)).digest()[:8], "little")
    place, prefix = digest % len(board.unanswered), os.urandom(8).hex().encode()
    earlier, its_prefix, worker = board.unanswered[place].item()
    is_retry = earlier == digest and worker not in board.workers["pid"]
    if is_retry or not earlier:
        prefix = its_prefix if is_retry else prefix
        board.unanswered[place] = digest, prefix, os.getpid()
    numbers = iter(range(len(labelled)))
    try:
        yield [
            ((*record, b"%s-%d" % (prefix, next(numbers))) if _lacks_id(record) else record, clocked)
            for record, clocked in events
        ]
    except BaseException:
        board.unanswered[place] = digest, prefix, _FAILED
        raise
    if board.unanswered[place]["prefix"] == prefix:
        board.unanswered[place] = 0, b"", 0
