"""The learner: a model that goes on learning for months, and loses nothing that was flushed."""

import contextlib
import os
import time as system_time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyfmrt import schema
from pyfmrt.errors import Error, InputError, PrivacyBudgetError
from pyfmrt.passes import metrics
from pyfmrt.runtime import served
from pyfmrt.runtime.events.event import Event
from pyfmrt.runtime.publishing import Publishing
from pyfmrt.runtime.state.state import Options
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.scorer import Scorer, describe
from pyfmrt.switch.switch import check_overlap, checked_sides
from pyfmrt.switch.switchfile import MODES, checked_horizon
from pyfmrt.util import checks, files


def _real_path(path: files.PathArgument) -> str:
    return os.path.realpath(files.path_text(path))


class Runtime(Publishing):
    """Owns a model and the folder `state`. A copy of `initial` is the model only while that folder is empty.

    An impression waits `click_window` seconds for its click, among at most `max_waiting`. `events` is the
    folder through which replicas send theirs. `clock` gives the time wherever a call is given none.

    It keeps the share of negatives that the model's `negative_rate` names. Turn `downsample` off if the
    source has done that already.

    With a private model, no row is ever in two noised steps: docs/deployment.md says what a crash then costs.

    Any number of threads may use it. Scoring takes no lock, and changes take turns.
    """

    def __init__(
        self,
        state: files.PathArgument,
        initial: Scorer | None = None,
        *,
        click_window: float = 600,
        events: files.PathArgument | None = None,
        max_waiting: int = 1_000_000,
        downsample: bool = True,
        clock: Callable[[], float] = system_time.time,
    ) -> None:
        options = Options(
            checks.number("click_window", click_window, 0, records.MAX_SECONDS),
            checks.whole_number("max_waiting", max_waiting, 1, records.MAX_WAITING),
            checks.flag("downsample", downsample),
        )
        initial = None if initial is None else served.learnable("initial", initial)
        self._clock = records.checked_clock(clock)
        if events is not None and _real_path(events) == _real_path(state):
            raise InputError("the events need a folder of their own, apart from the state")
        super().__init__(state, initial, options, events)

    def _time(self, time: float | None) -> float:
        return records.checked_time(self._clock() if time is None else time)

    def impression(self, impression_id: str | bytes | int, row: Any, time: float | None = None) -> None:
        """The row is learned by the first `poll` after its window has closed: as 1 if it was clicked, else as 0."""
        try:
            key, packed = records.checked_id(impression_id), records.packed_impression(self.model, row)
            shown_at = self._time(time)
            with self._lock:
                join = self._state.join
                if len(join) >= join.capacity and join.is_due(now := min(shown_at, self._time(None))):
                    with contextlib.suppress(PrivacyBudgetError):  # `poll` raises it, and a request must not fail
                        self._take_events(now)
                        self._close_windows(now)
                self._take_call(*Event(RecordType.IMPRESSION, key, shown_at, packed).record())
        except (Error, Warning):
            self._refused_calls += 1
            raise

    def click(self, impression_id: str | bytes | int, time: float | None = None) -> None:
        """Marks an impression as clicked, even one that has yet to arrive."""
        try:
            self._take_call(*Event(RecordType.CLICK, records.checked_id(impression_id), self._time(time)).record())
        except Error:
            self._refused_calls += 1
            raise

    def poll(self, time: float | None = None) -> int:
        """Takes in the workers' events, learns the impressions whose windows have closed, and returns how many."""
        now = self._time(time)  # first, so that every click made before it has had the time to arrive
        with self._lock:
            self._check_open()
            closed = self._take_events(now) + self._close_windows(now)
            if self._state.join.can_expire(now) and not self._state.paused:
                self._change(RecordType.EXPIRE, now)
            if (
                self._source is not None and self._source.awaits_acknowledgement
            ) or self._checkpointer.has_outgrown_journal():
                self._flush_unasked()
            return closed

    def _take_events(self, now: float) -> int:
        """Returns how many windows it closed to make room."""
        if self._source is None:
            return 0
        join, closed = self._state.join, 0
        for delivery in self._source.deliveries(self._state.cursors):
            if len(join) + len(delivery.events) > join.capacity:
                closed += self._close_windows(min(delivery.time, now))
            events = [event.record() for event in delivery.events]
            self._change(RecordType.EVENTS, delivery.stream, delivery.end, delivery.dropped, events)
        while self._source.gone:
            self._change(RecordType.EVENTS_GONE, self._source.gone.pop())
        return closed

    def _close_windows(self, now: float) -> int:
        closed = 0
        while not self._state.paused and self._state.join.is_due(now):
            self._change(RecordType.CLOSE_WINDOW)
            closed += 1
        return closed

    def pause(self) -> None:
        """For an outage of the click feed: no window closes until `resume`, so silence is not learned as "no click"."""
        self._change(RecordType.PAUSE)

    def resume(self, keep_waiting: bool = False) -> None:
        """Ends a pause, and discards the waiting impressions, whose clicks may be lost.

        With `keep_waiting` they stay: for when the delayed clicks have all been given, with their own times.
        """
        keep_waiting = checks.flag("keep_waiting", keep_waiting)
        with self._lock:
            self._check_open()
            if self._state.paused:
                self._take_events(self._time(None))
                self._change(RecordType.RESUME, keep_waiting)

    def add_field(self, name: str, kind: schema.FieldKind = "categorical") -> None:
        """`Model.add_field`, journalled."""
        self._change(RecordType.ADD_FIELD, *records.plain_field(schema.named_field(name, kind)))

    def remove_field(self, name: str) -> None:
        """`Model.remove_field`, journalled. The field is also taken out of the waiting impressions."""
        self._change(RecordType.REMOVE_FIELD, schema.named_field(name, "categorical").name)

    def forget(self, field: str, token: Any) -> bool:
        """`Model.forget`, journalled."""
        known = describe(self.model).schema
        name, kind = known.fields[known.number_of(field)]
        known.keys_of(field, token)
        plain = None if kind == "numeric" else records.portable_value(token)
        return bool(self._change(RecordType.FORGET, name, plain))

    def replace_model(self, model: Scorer) -> None:
        """Goes on with a copy of this model, whose fields may differ. Waiting impressions are learned by it.

        It is refused during a switch, which would otherwise be lost without a word.
        """
        served.learnable("the new model", model)
        with self._lock:
            self._check_open()
            self._state.plain_model()
            self._state.check_model(model)
            self._take_steps()  # rows that are spent already were charged to the old model
            self._make_room()  # now, so that the record goes to the journal file that the model's file is named for
            name = self._checkpointer.folder.save_replacement(model, self._journal.number)
            self._apply((RecordType.REPLACE_MODEL, name))
            self._serve_own_model()
            self._checkpointer.folder.lacks_spare = True

    def begin_switch(
        self,
        retiring: Iterable[str],
        arriving: schema.FieldsArgument,
        mode: str = "combine",
        *,
        horizon: int | None = None,
    ) -> None:
        """Starts a `SpaceSwitch` on the model, journalled. Until it ends, `model` is that switch."""
        mode, horizon = checks.choice("mode", mode, MODES), checked_horizon(horizon) or None
        with self._lock:
            self._check_open()
            names, fields = checked_sides(describe(self._state.plain_model()).schema, retiring, arriving)
            self._change_phase(RecordType.BEGIN_SWITCH, names, list(map(records.plain_field, fields)), mode, horizon)

    def cut_over(self) -> None:
        """`SpaceSwitch.cut_over`, journalled. Impressions that are still waiting are learned in the new space."""
        with self._lock:
            self._check_open()
            check_overlap(self._state.model)
            if self._batches is not None:  # a replay would lack the overlap's rows, and cut over to an empty map
                self.flush()
            self._change_phase(RecordType.CUT_OVER)

    def finish_switch(self) -> None:
        """Goes on with the plain model of `SpaceSwitch.finish`. The retired fields leave the waiting impressions."""
        self._change_phase(RecordType.FINISH_SWITCH)

    def abandon_switch(self) -> None:
        """Before cut-over, goes on with the old model. The arriving fields leave the waiting impressions."""
        self._change_phase(RecordType.ABANDON_SWITCH)

    def _change_phase(self, *record: Any) -> None:
        """A model that was taken over and a switch that has ended both go on scoring, so there is no gap."""
        with self._lock:
            self._change(*record)
            self._serve_own_model()

    def stats(self) -> dict[str, Any]:
        """The model's counters, test-then-learn metrics of the latest rows, and the state of the join and the disk.

        It takes no lock, so it answers while the disk does not.
        """
        model, state = self.model, self._state
        scores, labels, weights = state.downsampler.outcomes().astype(np.float64).T
        quality = metrics.summary(scores, labels, weights, state.downsampler.binary)
        return {
            **served.stats(model),
            "window_rows": quality.pop("rows"),
            **quality,
            "skipped_negatives": state.downsampler.skipped,
            **state.join.stats(),
            **state.counts,
            **({} if state.batches is None else state.batches.stats()),
            "paused": state.paused,
            "rows_past_position": state.past_position,
            "version": self._version,
            "journal_bytes": self._journal.size,
            "unwritten_bytes": self._journal.backlog_bytes + self._journal.pending.size,
            "checkpoints": self._checkpointer.checkpoints,
            "checkpointing": self._checkpointer.checkpointing,
            **self._faults.stats(),
        }

    def __repr__(self) -> str:
        return f"<Runtime on {self._checkpointer.folder.path!r}>"
