"""The part of a Runtime that takes events in, and decides when their windows close."""

import contextlib
import math
from typing import Any

from pyfmrt.errors import Error, InputError, PrivacyBudgetError
from pyfmrt.runtime import background
from pyfmrt.runtime.durable import Durable
from pyfmrt.runtime.events import event
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.state.silence import MAX_RATE, MIN_MISSING, Verdict
from pyfmrt.runtime.watermark import tolerance
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import describe
from pyfmrt.util import checks

_BATCH_ROWS = 4096
_TRAINED_ROWS = 10_000  # that a model has learned elsewhere, so that it knows the rate of outcomes
_MIN_EXPECTED = 4 * MIN_MISSING  # outcomes: the traffic here may differ from that model's
_NO_OUTCOME = "no outcome has ever matched an impression: are they being sent, with the same ids and the right name?"
_SILENCE = "outcomes have stopped while they were due: windows stay open, so that the silence is not learned"
_DISCARDING = "impressions are being discarded, since their outcomes may have been lost"
_SHEDDING = "more than max_waiting impressions are waiting, so only a random share of them is learned"
_WRONG_CLOCK = "events are dated far from the present: check the workers' clocks. They are taken as happening now"


class Intake(Durable):
    """What it decides goes into the journal as records, so a replay needs neither a clock nor these rules."""

    _version: int | None  # the last that was published

    def _start_intake(self) -> None:
        join = self._state.join
        self._last_polled = self._watermark.clock()
        self._outage, self._cleared = False, -math.inf  # impressions in buckets before that one are to be learned
        self._shed = join.counts["dropped_impressions"]
        # Unlike a live source, a caller may or may not give the events of the time in which no runtime ran.
        is_direct = join.waiting >= MIN_MISSING and self._state.last_direct >= join.oldest
        self._was_down = is_direct and self._last_polled > join.newest + join.window
        if is_direct:
            self._watermark.note(join.newest, -math.inf, self._last_polled, join.window)

    def impression(
        self,
        impression_id: str | bytes | int,
        row: Any,
        time: float | None = None,
        *,
        weight: float = 1.0,
        score: float | None = None,
    ) -> None:
        """Holds the row until its window closes. `impression_id` is text, bytes or a whole number.

        `weight` is the row's, such as an inverse propensity. `score` is the one that was bid with.
        """
        try:
            now = self._watermark.clock()
            shown_at = now if time is None else records.checked_event_time(time)
            self._check_columns(row)
            record = event.impression(self.model, impression_id, row, shown_at, weight, score, self._version)
            with self._lock:
                join = self._state.join
                if join.waiting >= join.capacity and join.is_due(
                    due := min(shown_at, now) - self._watermark.outcome_lag
                ):
                    with contextlib.suppress(PrivacyBudgetError):  # `poll` raises it, and a request must not fail
                        self._take_deliveries(due, None)
                        self._close_windows(due, by_clock=False)
                self._take_event(record, now, time is None)
        except (Error, Warning):
            self._refused_calls += 1
            raise

    def outcome(
        self, impression_id: str | bytes | int, name: str, value: float = 1.0, time: float | None = None
    ) -> None:
        """Reports what came of an impression. The first outcome of each `name` stands.

        A regression learns `value`, and a binary model learns 1 unless it is 0.
        """
        try:
            now = self._watermark.clock()
            record = event.outcome(
                impression_id, name, value, now if time is None else records.checked_event_time(time)
            )
            with self._lock:
                self._take_event(record, now, time is None)
        except Error:
            self._refused_calls += 1
            raise

    def click(self, impression_id: str | bytes | int, time: float | None = None) -> None:
        """Short for `outcome(impression_id, "click")`."""
        self.outcome(impression_id, "click", 1.0, time)

    def _take_event(self, record: Record, now: float, clocked: bool) -> None:
        join = self._state.join
        if self._was_down and clocked:  # it goes on with the present, so nothing will come of the time between
            self._change(RecordType.LOSS, join.newest, join.newest)
        self._was_down = False
        self._take_call(*record)
        self._watermark.note(join.last_impression, join.last_outcome, now, join.window)
        if -math.inf < join.last_impression < join.behind:
            self._faults.report("clock_errors", _WRONG_CLOCK)

    def poll(self, time: float | None = None) -> int:
        """Takes in the workers' events, learns the impressions whose windows have closed, and returns how many.

        To replay a log, give `time`, which says that every event up to then has been given.
        """
        clock = self._watermark.clock()  # first, so that every click made before it has had the time to arrive
        now = clock if time is None else records.checked_time(time)
        if self._source is not None and self._refusal is None:
            self._source.connect()
        with background.uninterrupted(), self._lock:
            self._check_open()
            state, join = self._state, self._state.join
            if join.newest > 1e8 and 990 < now / join.newest < 1010:
                raise InputError(f"a time is in seconds, and {now:.0f} looks like milliseconds")
            self._check_clock()
            learned = self._take_deliveries(now, clock if time is None else None)
            now -= self._watermark.lag if time is None else 0
            if join.late:
                self._change(RecordType.CORRECT)
            learned += self._close_windows(now, by_clock=time is None)
            if state.can_expire(now) and not (state.paused or self._outage):
                self._change(RecordType.EXPIRE, now)
            if (present := min(now, max(join.newest, join.newest_outcome))) != join.present:
                self._change(RecordType.PRESENT, present)
            if join.counts["dropped_impressions"] > self._shed:
                self._faults.report("overloads", _SHEDDING)
            self._shed, self._last_polled = join.counts["dropped_impressions"], clock
            if (self._source and self._source.awaits_acknowledgement) or self._checkpointer.has_outgrown_journal():
                self._flush_unasked()
            return learned

    def _check_clock(self) -> None:
        steady, actual = self._watermark.jump()
        if abs(actual - steady) > tolerance(self._state.join.window):
            self._faults.report("clock_errors", f"the system's clock has been set by {actual - steady:+,.0f} seconds")
            if actual > steady:  # the outcomes of the waiting impressions will seem late
                self._change(RecordType.LOSS, self._last_polled, steady)

    def _take_deliveries(self, now: float, clock: float | None) -> int:
        """Returns how many rows it learned to make room. Without `clock`, the workers' clocks are trusted."""
        if self._source is None:
            return 0
        join, learned = self._state.join, 0
        for delivery in self._source.deliveries(self._state.cursors):
            if join.waiting + delivery.size > join.capacity:
                learned += self._close_windows(min(delivery.time, now), by_clock=False)
            self._take_delivery(delivery, clock is not None)
            if delivery.lost is not None:
                first, last = delivery.lost
                self._change(RecordType.LOSS, first, last if last < math.inf else self._latest_time())
        while self._source.gone:
            self._change(RecordType.EVENTS_GONE, self._source.gone.pop())
        return learned

    def _latest_time(self) -> float:
        """The present, unless the events are those of a replay."""
        join = self._state.join
        return max(join.newest, self._watermark.clock() - self._watermark.lag if join.newest > -math.inf else -math.inf)

    def _take_delivery(self, delivery: Delivery, checks_clock: bool) -> None:
        join, now, earliest, latest = self._state.join, self._watermark.clock(), -math.inf, math.inf
        if checks_clock and delivery.clocked:  # they were sent since the last poll, whatever the worker's clock says
            earliest = min(self._last_polled, now) - tolerance(join.window) if delivery.fresh else -math.inf
            latest = now + tolerance(join.window)
        if delivery.size and not earliest <= delivery.time <= latest:
            self._faults.report("clock_errors", _WRONG_CLOCK)
        items = delivery.stream, delivery.end, delivery.dropped, delivery.size, delivery.events
        self._change(RecordType.DELIVERY, *items, earliest, latest, now)
        shown, answered, arrival = join.last_impression, join.last_outcome, self._last_polled
        if delivery.clocked:  # nothing is on its way: the source has all that was sent
            shown, answered, arrival = (
                (now if shown > -math.inf else shown),
                (now if answered > -math.inf else answered),
                now,
            )
        self._watermark.note(shown, answered, arrival, join.window)

    def _close_windows(self, now: float, by_clock: bool) -> int:
        join, learned, verdicts = self._state.join, 0, list[tuple[float, Verdict]]()
        self._outage = self._source is not None and self._source.blocked is not None
        while not (self._state.paused or self._outage) and join.is_due(now):
            bucket = join.bucket(join.oldest)
            if not (verdicts := [verdict for verdict in verdicts if verdict[0] > bucket]):
                verdicts = self._verdicts(bucket, now, by_clock)
            before, verdict = verdicts[0]
            for first, last in self._state.lost:
                if bucket < (first := join.bucket(first - join.window)):
                    before = min(before, first)
                elif bucket <= join.bucket(last):
                    before, verdict = join.bucket(last) + 1, Verdict.DISCARD
                    break
            if verdict is Verdict.WAIT:
                self._outage = True
                self._faults.report("outage_polls", _SILENCE)
                break
            closed = self._change(RecordType.CLOSE, now, before, _BATCH_ROWS, verdict is Verdict.LEARN)
            if verdict is Verdict.LEARN:
                learned += closed
            else:
                self._faults.report("outage_polls", _DISCARDING)
        return learned

    def _verdicts(self, bucket: float, now: float, by_clock: bool) -> list[tuple[float, Verdict]]:
        join = self._state.join
        if bucket == self._cleared:  # so that frequent polls judge each bucket once
            return [(bucket + 1, Verdict.LEARN)]
        if self._lacks_first_outcome():
            self._faults.report("outage_polls", _NO_OUTCOME)
            return [(math.inf, Verdict.DISCARD)]
        verdicts = join.silence.verdicts(join.bucket(now), math.inf if by_clock else join.bucket(join.newest))
        verdicts = [verdict for verdict in verdicts if verdict[0] > bucket] or [(bucket + 1, Verdict.LEARN)]
        if verdicts[0][1] is Verdict.LEARN:
            self._cleared = bucket
        return verdicts

    def _lacks_first_outcome(self) -> bool:
        """Whether none has ever met its impression, where a trained model expects many. The silence would ruin it."""
        state, join, counts = self._state, self._state.join, self._state.join.counts
        missed = len(join.unmatched) + sum(counts[f"{kind}_clicks"] for kind in ("unknown", "late", "repeated"))
        if counts["clicks"] > missed or not join.binary or join.given or join.attribution:
            return False
        if describe(state.model).table.rows - state.downsampler.window.count < _TRAINED_ROWS:
            return False
        return join.impressions * min(state.model.score({}), MAX_RATE) >= _MIN_EXPECTED

    def pause(self) -> None:
        """Keeps every window open until `resume`, also across a restart. Use it for a known outage of the clicks."""
        self._change(RecordType.PAUSE)

    def resume(self, keep_waiting: bool = False) -> None:
        """Ends a pause. It discards the waiting impressions, unless `keep_waiting` says that their clicks have come."""
        keep_waiting = checks.flag("keep_waiting", keep_waiting)
        with self._lock:
            self._check_open()
            if self._state.paused:
                self._take_deliveries(-math.inf, None)
                self._change(RecordType.RESUME, keep_waiting)
                self._watermark.catch_up()
