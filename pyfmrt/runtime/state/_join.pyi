from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer, disjoint_base

from pyfmrt.runtime.state.silence import Silence

SLOT: np.dtype[np.void]

def key_of(impression_id: bytes) -> int: ...
def checksum(data: Buffer) -> int: ...
def checksums(data: Buffer, starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.uint32]: ...
def survey(events: bytes) -> tuple[int, float] | None: ...
def gather(
    slots: NDArray[np.void],
    chunks: NDArray[np.int64],
    chunk: int,
    events: bytes,
    places: NDArray[np.int64],
    out: bytearray,
) -> None: ...

@disjoint_base
class JoinBase:
    window: float
    attribution: float
    bucket_seconds: float
    behind: float
    present: float
    newest: float
    newest_outcome: float
    oldest_open: float
    last_impression: float
    last_outcome: float
    forgotten: float
    capacity: int
    waiting: int
    closed: int
    impressions: int
    sheds: bool
    binary: bool
    takes_once: bool
    label: bytes
    given: bytes
    open_events: bytearray
    open_slots: bytearray
    counts: dict[str, int]
    values: dict[int, float]
    unmatched: OrderedDict[int, dict[int, Any]]
    silence: Silence
    late: list[tuple[int, float, float, bool]]
    def add(self, events: bytes, earliest: float = ..., latest: float = ..., now: float = 0.0) -> list[bytes]: ...
    def close_ids(self, slots: NDArray[np.void], labels: NDArray[np.float64], given: NDArray[np.uint8]) -> None: ...
    def remove_ids(self, slots: NDArray[np.void]) -> None: ...
    def remove_id(self, key: int) -> None: ...
    def restore_ids(self, slots: NDArray[np.void], flags: int) -> None: ...
    def marks(self, slots: NDArray[np.void]) -> bytes: ...
    def restore_marks(self, slots: NDArray[np.void], marks: bytes) -> None: ...
