"""Faults that were survived. They are counted and logged, since raising would stop a server that can go on."""

import logging
from typing import Any

from pyfmrt import files


class Problems:
    def __init__(self, *kinds: str) -> None:
        self._counts = dict.fromkeys(kinds, 0)
        self._latest: dict[str, str] = {}
        self._last: str | None = None

    def report(self, kind: str, cause: object) -> None:
        """A fault that persists is counted each time, and logged once."""
        message = files.printable(str(cause) or type(cause).__name__)
        self._counts[kind] += 1
        self._last = message
        if self._latest.get(kind) != message:
            self._latest[kind] = message
            logging.getLogger("pyfmrt").warning("%s", message)

    def stats(self) -> dict[str, Any]:
        return {**self._counts, "last_error": self._last}
