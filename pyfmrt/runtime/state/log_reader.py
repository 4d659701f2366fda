"""Reads the outcome log back, for the guards and for a retrained model."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.errors import ModelFileError
from pyfmrt.runtime.state._lines import OWN_COLUMNS
from pyfmrt.runtime.state.outcome_log import OutcomeLog, hours_of, log_files
from pyfmrt.util import files

_LATEST_BYTES = 2 << 20
_BATCH_BYTES = 1 << 18

Place = tuple[str, int]  # a file, and where a line starts in it


class Line(NamedTuple):
    row: dict[str, Any]
    label: float
    weight: float
    time: float


def _parsed(path: str, text: bytes) -> Line:
    try:
        row = json.loads(text)
        return Line(row, *map(float, [row.pop(name) for name in OWN_COLUMNS][:3]))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelFileError(f"{files.printable(path)}: this is not an outcome log: {error!r}") from None


def latest_rows(folder: str, count: int) -> tuple[list[Any], Floats, Floats]:
    """Rows, labels and weights."""
    texts: list[bytes] = []
    with files.reporting(folder, ModelFileError):
        for _, _, path in reversed(list(log_files(folder))):
            with open(path, "rb") as file:
                start = file.seek(max(os.path.getsize(path) - _LATEST_BYTES, 0))
                texts[:0] = file.read().split(b"\n")[start > 0 : -1]
            if start or len(texts) >= count:
                break
    lines = [_parsed(folder, text) for text in texts[-count:]]
    return (
        [line.row for line in lines],
        np.array([line.label for line in lines]),
        np.array([line.weight for line in lines]),
    )


class LogReader:
    """Gives the rows from a time on. Each pass goes on where the last one ended."""

    def __init__(self, log: OutcomeLog, since: float) -> None:
        self._log, self._folder, self._since = log, log.folder or "", since
        self._offsets: dict[str, int] = {}

    def lines(self) -> Iterator[tuple[Place, Line]]:
        with files.reporting(self._folder, ModelFileError):
            for hour, _, path in log_files(self._folder):
                while hour >= hours_of(self._since) and (texts := self._whole_lines(path, self._offsets.get(path, 0))):
                    for text in texts:
                        start = self._offsets.get(path, 0)
                        self._offsets[path] = start + len(text)
                        if (line := _parsed(path, text)).time >= self._since:
                            yield (path, start), line

    def line_at(self, place: Place) -> Line | None:
        """None if its file has been taken away or edited."""
        with contextlib.suppress(OSError, IndexError, ModelFileError):
            return _parsed(place[0], self._whole_lines(*place, size=1)[0])
        return None

    def _whole_lines(self, path: str, start: int, size: int = _BATCH_BYTES) -> list[bytes]:
        with self._log.scrubbing, open(path, "rb") as file:
            file.seek(start)
            return [text for text in file.readlines(size) if text.endswith(b"\n")]  # the last may be being written
