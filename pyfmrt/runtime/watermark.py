"""Up to what time the events have arrived. A window may close only once that time has passed its end."""

import math
import time as system_time
from collections.abc import Callable

from pyfmrt.runtime.wire import records

_MIN_TOLERANCE = 1.0  # seconds


def tolerance(window: float) -> float:
    """By how much two clocks may differ and still count as one."""
    return max(window / 20, _MIN_TOLERANCE)


class _Lag:
    """How long after its own time the newest event of one kind arrived."""

    def __init__(self) -> None:
        self.seconds, self.newest = 0.0, -math.inf

    def note(self, time: float, arrival: float) -> None:
        if time > -math.inf and (time >= self.newest or self.newest > arrival):
            self.seconds, self.newest = max(arrival - time, 0.0), time


class Watermark:
    """The clock, less the lag of the impressions or of the outcomes, whichever is greater.

    So it follows the events' own times through a backlog, and runs on with the clock when they cease.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = records.checked_clock(clock)
        self._impressions, self._outcomes = _Lag(), _Lag()
        self._has_outcomes = False
        self._last_read = system_time.time(), system_time.monotonic()

    def clock(self) -> float:
        return records.checked_event_time(self._clock())

    def note(self, impression: float, outcome: float, arrival: float, window: float) -> None:
        """The times of the newest events that have just arrived, or -inf."""
        self._impressions.note(impression, arrival)
        self._outcomes.note(outcome, arrival)
        self._has_outcomes |= outcome > -math.inf
        if not self._has_outcomes and impression > -math.inf:  # a backlog's outcomes may be read after its impressions
            lag = self._impressions.seconds
            self._outcomes.seconds = max(lag, self._outcomes.seconds) if lag > tolerance(window) else 0.0

    @property
    def lag(self) -> float:
        return max(self._impressions.seconds, self._outcomes.seconds)

    @property
    def outcome_lag(self) -> float:
        """How far the outcomes are behind the impressions."""
        return self.lag - self._impressions.seconds if self._has_outcomes else 0.0

    def catch_up(self) -> None:
        """The caller says that no event is on its way."""
        self._impressions.seconds = self._outcomes.seconds = 0.0

    def jump(self) -> tuple[float, float]:
        """What the system's clock would read had it not been set since the last call, and what it reads.

        Both are 0 for any other clock, which may skip time as it likes.
        """
        if self._clock is not system_time.time:
            return 0.0, 0.0
        (wall, steady), self._last_read = self._last_read, (system_time.time(), system_time.monotonic())
        return wall + self._last_read[1] - steady, self._last_read[0]
