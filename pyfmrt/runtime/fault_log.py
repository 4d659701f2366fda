"""Faults that were survived. They are counted and logged, since raising would stop a server that can go on."""

import logging
import time
from typing import Any

from pyfmrt.util import files

_QUIET_SECONDS = 60


class FaultLog:
    def __init__(self, *kinds: str) -> None:
        self._counts = dict.fromkeys(kinds, 0)
        self._last: str | None = None
        self._logged: set[str] = set()
        self._quiet_until = 0.0

    def report(self, kind: str, cause: object) -> None:
        """A fault that persists is counted each time, and logged once a minute."""
        self._last = message = files.printable(str(cause) or type(cause).__name__)
        self._counts[kind] += 1
        if (now := time.monotonic()) > self._quiet_until:
            self._logged, self._quiet_until = set(), now + _QUIET_SECONDS
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger("pyfmrt").warning("%s", message)

    def stats(self) -> dict[str, Any]:
        return {**self._counts, "last_error": self._last}
