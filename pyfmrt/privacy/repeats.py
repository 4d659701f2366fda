"""Notices rows that a private model is given again. The reported epsilon is for one step on each row.

Equal rows may be different people's, so only a whole file or a whole batch of varied rows counts as a repeat. What is
remembered depends on the rows, and so stays in memory.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.data.dataset import Dataset
from pyfmrt.errors import InputError, PrivacyBudgetError
from pyfmrt.privacy._ids import row_hashes
from pyfmrt.rows._batch import Batch

_MIN_DISTINCT_ROWS = 32
_MAX_REMEMBERED = 1 << 18
_START_BYTES = 1 << 16  # which tell a log that has grown from another that has taken its inode


def file_marks(rows: Any) -> list[bytes]:
    """One for each file of a Dataset. Raises if one is there twice."""
    marks: set[bytes] = set()
    for origin in (reader.origin for reader in rows._readers) if isinstance(rows, Dataset) else ():
        if origin.is_on_disk:
            with origin.open() as file:
                status, start = os.stat(origin.path), file.read(_START_BYTES)
            mark = hashlib.sha256(repr((status.st_dev, status.st_ino, origin.member)).encode() + start).digest()
            if mark in marks:
                raise InputError(f"{origin.name}: it is given twice, and a private model takes each row once")
            marks.add(mark)
    return list(marks)


def batch_marks(batch: Batch, labels: Floats) -> list[bytes]:
    """One that is the same in any order of the rows, or none if they are so alike that they could recur by chance."""
    hashes = row_hashes(batch) + np.ascontiguousarray(labels, np.float64).view(np.uint64)
    distinct = np.unique(hashes)
    varied = len(distinct) >= max(_MIN_DISTINCT_ROWS, len(hashes) / 2)
    return [hashlib.sha256(np.sort(hashes).tobytes()).digest()] if varied else []


class Repeats:
    def __init__(self) -> None:
        self._marks: dict[bytes, None] = {}

    def note(self, marks: Sequence[bytes]) -> None:
        """Raises if one of them has been noted before."""
        if any(mark in self._marks for mark in marks):
            raise PrivacyBudgetError(
                "this private model has learned these rows already, and a second pass would spend its budget again: "
                "for several epochs, use fit"
            )
        self._marks |= dict.fromkeys(marks)
        if len(self._marks) > _MAX_REMEMBERED:
            self._marks = dict.fromkeys(list(self._marks)[_MAX_REMEMBERED // 2 :])
