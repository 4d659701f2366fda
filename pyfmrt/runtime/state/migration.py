"""Turns a checkpoint of version 1, which held each waiting impression as a Python object, into today's."""

import math
from typing import Any

import numpy as np

from pyfmrt.runtime.state._join import SLOT, key_of
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.silence import Silence
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import pack, unpack

_CHUNK_ROWS = 4096
_HAS_LABEL = 4  # as in _ids.pxd
FIRST_MAX_WAITING = 1_000_000  # its default


def _chunk(number: int, rows: list[tuple[float, bytes, bytes]], marks: bytes) -> tuple[str, Any]:
    slots = np.array([(time, key_of(key), 0, len(event)) for time, key, event in rows], SLOT)
    slots["start"] = np.cumsum(slots["size"]) - slots["size"]
    events = b"".join(event for _, _, event in rows)
    return "chunk", (number, slots.tobytes(), marks, events, len(events), 0)


def from_version_1(summary: dict[str, Any], pieces: list[Any]) -> tuple[Any, list[Any]]:
    items: dict[str, list[Any]] = {name: [] for name in ("waiting", "clicked", "unmatched", "closed", "batch")}
    for name, piece in pieces:
        items[name] += piece
    options, clicked = Options(*summary["options"]), set(items["clicked"])
    waiting = [
        (time, key, pack([RecordType.IMPRESSION, key, time, row])) for time, _, key, row in sorted(items["waiting"])
    ]
    closed = zip(items["closed"][1::2], items["closed"][::2], strict=True)
    chunks = [_chunk(0, sorted((time - options.click_window, key, b"") for time, key in closed), b"")]
    for start in range(0, len(waiting), _CHUNK_ROWS):
        rows = waiting[start : start + _CHUNK_ROWS]
        chunks.append(_chunk(len(chunks), rows, bytes(key in clicked for _, key, _ in rows)))
    unmatched = zip(items["unmatched"][::2], items["unmatched"][1::2], strict=True)
    early = tuple((key_of(key), _HAS_LABEL, time, 1.0, time) for key, time in unmatched)
    newest = waiting[-1][0] if waiting else -math.inf
    upgraded = {
        **summary,
        "options": options._asdict(),
        "identity": None,
        "origins": [],
        "has_all_origins": False,
        "removed_fields": [(field, 0) for field in summary["departed_fields"]],
        "join": {
            "counts": summary["join_counts"],
            "times": [newest, *[-math.inf] * 4],
            "next_chunk": len(chunks),
            "silence": Silence().stored(),
        },
        "learned": [len(summary["outcomes"]) // 12, summary["outcomes"]],
        "served": [0, b""],
        "lost": [],
        "log_sizes": {},
        "late_labels": b"",
        "last_direct": -math.inf,
    }
    return unpack(pack(upgraded)), [*chunks, ("early", early), ("batch", tuple(items["batch"]))]
