"""Notices when outcomes stop, so that the silence is not learned as "no click".

Time is cut into buckets of a 64th of the window. The impressions in each, the rate of outcomes and their usual delays
say how many outcomes each later bucket should get. A stretch that got none, where many were due, is an outage.
"""

import enum
import math
from collections import Counter
from typing import Any

import numpy as np

_BUCKETS = 64
_MIN_BUCKET_SECONDS = 0.25
_MANY_OUTCOMES = 30  # from which on their rate counts as known
MIN_MISSING = 25  # outcomes; by chance, once in 70 billion. So few wrong labels are put up with
MAX_RATE = 0.1  # counted towards that: at high rates, one user can skip a long run of ads
_MARGIN = 2  # buckets on each side of an outcome, which are not silent
_MAX_LOST_SHARE = 0.05  # of an impression's chance of an outcome, beyond which it is discarded
_MEMORY = 2000  # outcomes
_MAX_JUDGED = 4096  # buckets at a time


class Verdict(enum.Enum):
    LEARN = enum.auto()
    DISCARD = enum.auto()
    WAIT = enum.auto()  # the outage goes on, and its outcomes may yet be delivered


def bucket_seconds(window: float) -> float:
    return max(window / _BUCKETS, _MIN_BUCKET_SECONDS)


def _least_missing(seen: float) -> float:
    """A rate that rests on few outcomes may be far too high. The chance of a silence is (1 + due / seen) ** -seen."""
    return MIN_MISSING if seen >= _MANY_OUTCOMES else seen * math.expm1(MIN_MISSING / max(seen, 1))


class Silence:
    def __init__(self) -> None:
        self._shown: Counter[float] = Counter()  # by the bucket of the waiting impressions
        self._answered: Counter[float] = Counter()  # the same, for those that have an outcome
        self._heard: set[float] = set()  # the buckets in which outcomes are dated
        self._delays = [0.0] * (_BUCKETS + 2)
        self._past_shown = self._past_answered = 0.0  # of those that were learned, up to the last outcome
        self._unanswered = 0.0  # closed since then
        self._oldest = math.inf

    def note_shown(self, bucket: float, count: int) -> None:
        self._shown[bucket] += count
        self._oldest = min(self._oldest, bucket)

    def note_outcomes(self, shown: float, heard: float, count: int) -> None:
        self._answered[shown] += count
        self._heard.add(heard)
        self._delays[min(int(heard - shown), _BUCKETS + 1)] += count

    def note_closed(self, before: float, learned: bool) -> None:
        """No impression waits in a bucket before this one."""
        if before <= self._oldest:
            return
        closed = sorted(bucket for bucket in self._shown if bucket < before)
        for bucket in closed:
            shown, answered = self._shown.pop(bucket), self._answered.pop(bucket, 0)
            if not answered:
                self._unanswered += shown if learned else 0
                continue
            if learned:
                self._past_shown += self._unanswered + shown
                self._past_answered += answered
            else:  # expect fewer, or a rate that has really fallen would be taken for outages for ever
                self._past_shown *= 1.05
            self._unanswered = 0
        if self._past_answered > _MEMORY:
            share = _MEMORY / self._past_answered
            self._past_shown, self._past_answered = self._past_shown * share, _MEMORY
        if (outcomes := sum(self._delays)) > 2 * _MEMORY:
            self._delays = [count * _MEMORY / outcomes for count in self._delays]
        self._oldest = min(self._shown, default=math.inf)
        if closed and (earlier := [bucket for bucket in self._heard if bucket < closed[-1]]):
            self._heard -= set(earlier) - {max(earlier)}

    def verdicts(self, now: float, newest: float) -> list[tuple[float, Verdict]]:
        """For the waiting impressions before each bucket, in turn. Outcomes were due up to the bucket `now`.

        After `newest`, only impressions without any outcome count as missing theirs: a replayed log may simply end.
        """
        everything = [(math.inf, Verdict.LEARN)]
        if not self._heard:
            return everything
        if (self._shown.total() + self._unanswered) * MAX_RATE < MIN_MISSING:
            return everything
        order = sorted(self._shown)[: 2 * _MAX_JUDGED]
        buckets, heard = np.array(order), np.array([-math.inf, *sorted(self._heard), math.inf])
        shown, answered = (np.array([counts[bucket] for bucket in order]) for counts in (self._shown, self._answered))
        delays = np.flatnonzero(self._delays)
        shares = np.array(self._delays)[delays] / sum(self._delays)
        due = buckets[:, None] + delays  # where each bucket's outcomes should fall
        stretch = np.searchsorted(heard, due)  # which lies between heard[stretch - 1] and heard[stretch]
        silent = (due - heard[stretch - 1] > _MARGIN) & (heard[stretch] - due > _MARGIN)
        silent &= (due < now) & ((due <= newest) | (answered == 0)[:, None])
        if not silent.any():
            return everything
        missed = silent @ shares
        exposed = self._past_shown + shown @ (((due <= min(now, heard[-2])) & ~silent) @ shares)
        rate = (self._past_answered + answered.sum()) / max(exposed, 1)
        # Outcomes that only came at another delay than usual are not missing.
        silent &= (answered < rate * shown * (1 - missed / 2))[:, None]
        missing = np.bincount(stretch.ravel(), (silent * shares * shown[:, None]).ravel(), len(heard) + 1)
        missing[np.searchsorted(heard, buckets[0])] += self._unanswered
        outages = missing * min(rate, MAX_RATE) >= _least_missing(sum(self._delays))
        in_outage = outages[stretch] | outages[np.searchsorted(heard, due, "right")]
        spoiled = in_outage @ shares > _MAX_LOST_SHARE
        ongoing = spoiled & outages[len(heard) - 1] & (due[:, -1] >= heard[-2])
        kinds = [Verdict.LEARN, Verdict.DISCARD, Verdict.WAIT]
        codes = (spoiled.astype(int) + ongoing)[:_MAX_JUDGED]
        ends = [*np.flatnonzero(np.diff(codes)), len(codes) - 1]
        return [(order[end] + 1, kinds[codes[end]]) for end in ends]

    def stored(self) -> list[Any]:
        counts = [[bucket, self._shown[bucket], self._answered[bucket]] for bucket in sorted(self._shown)]
        totals = [self._past_shown, self._past_answered, self._unanswered]
        return [counts, sorted(self._heard), list(self._delays), totals]

    def restore(self, counts: Any, heard: Any, delays: Any, totals: Any) -> None:
        for bucket, shown, answered in counts:
            self.note_shown(bucket, shown)
            self._answered[bucket] = answered
        if len(delays) != len(self._delays):
            raise ValueError("these are not the delays of outcomes")
        self._heard, self._delays = set(heard), list(delays)
        self._past_shown, self._past_answered, self._unanswered = totals
