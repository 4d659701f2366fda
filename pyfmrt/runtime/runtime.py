"""The learner: a model that goes on learning for months, and loses nothing that was flushed."""

import logging
import os
import threading
import time as system_time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyfmrt import checks, files, layout, metrics, schema
from pyfmrt.errors import Error, InputError, ModelFileError
from pyfmrt.runtime import records, sender, served, system
from pyfmrt.runtime._live import Intake
from pyfmrt.runtime.inbox import Inbox
from pyfmrt.runtime.kinds import Kind
from pyfmrt.runtime.problems import Problems
from pyfmrt.runtime.publisher import Publisher
from pyfmrt.runtime.records import Record
from pyfmrt.runtime.served import Served
from pyfmrt.runtime.serving import Serving
from pyfmrt.runtime.state import Options
from pyfmrt.runtime.store import Store
from pyfmrt.switch.switch import SpaceSwitch, checked_sides
from pyfmrt.switch.switchfile import MODES, checked_horizon

_FORKED = "a Runtime cannot be used after a fork: give the worker processes a Replica"
_INTERRUPTED = "a change to this Runtime was interrupted part-way: open it again to go on from the last flush"
_log = logging.getLogger("pyfmrt")


def _real_path(path: files.PathArgument) -> str:
    return os.path.realpath(files.path_text(path))


class Runtime(Serving, Intake):
    """Owns a model and the folder `state`. A copy of `initial` is the model only while that folder is empty.

    An impression waits `click_window` seconds for its click, among at most `max_waiting`. `events` is the
    folder through which replicas send theirs. `clock` gives the time wherever a call is given none.
    `stats()` rates the last `metrics_window` rows. A checkpoint follows the first flush after
    `checkpoint_seconds`, or after `checkpoint_bytes` of journal: by default the model's size, and 64 MB at least.

    It keeps the share of negatives that the model's `negative_rate` names. Turn `downsample` off if the
    source has done that already.

    Any number of threads may use it. Scoring takes no lock, and changes take turns.
    """

    def __init__(
        self,
        state: files.PathArgument,
        initial: Served | None = None,
        *,
        click_window: float = 600,
        events: files.PathArgument | None = None,
        max_waiting: int = 1_000_000,
        metrics_window: int = 50_000,
        downsample: bool = True,
        checkpoint_bytes: int | None = None,
        checkpoint_seconds: float = 3600,
        clock: Callable[[], float] = system_time.time,
    ) -> None:
        options = Options(
            checks.number("click_window", click_window, 0, records.MAX_SECONDS),
            checks.whole_number("max_waiting", max_waiting, 1, 10**9),
            checks.whole_number("metrics_window", metrics_window, 1, 10**7),
            checks.flag("downsample", downsample),
        )
        if checkpoint_bytes is not None:
            checkpoint_bytes = checks.whole_number("checkpoint_bytes", checkpoint_bytes, 1, 2**62)
        checkpoint_seconds = checks.number("checkpoint_seconds", checkpoint_seconds, 0, float("inf"))
        initial = None if initial is None else served.learnable("initial", initial)
        self._clock = records.checked_clock(clock)
        self._problems = Problems("write_errors", "damaged_checkpoints", "torn_journals", "event_errors")
        if events is not None and _real_path(events) == _real_path(state):
            raise InputError("the events need a folder of their own, apart from the state")
        self._store = Store(state, initial, options, checkpoint_bytes, checkpoint_seconds, self._problems)
        try:
            self._inbox = None if events is None else Inbox(system.made_folder(events), self._problems)
        except BaseException:
            self._store.close()
            raise
        self._state, self._journal = self._store.state, self._store.journal
        self._lock, self._publishing = threading.RLock(), threading.RLock()
        self._publishers: dict[str, Publisher] = {}
        self._version: int | None = None
        self._serve_own_model()
        self._connect(self._state.learner, self._journal.pending, self._lock)
        system.notify_after_fork(self)
        if self._state.options != options:
            self._apply((Kind.OPTIONS, *options))

    def _serve_own_model(self) -> None:
        model = self._state.model
        if isinstance(model, SpaceSwitch):
            model._under_runtime = True
        self._serve(model)

    def _after_fork(self) -> None:
        self._lock, self._publishing = threading.RLock(), threading.RLock()
        self._refusal = _FORKED
        self._withhold(_FORKED)

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise Error(self._refusal)

    def _time(self, time: float | None) -> float:
        return records.checked_time(self._clock() if time is None else time)

    def _apply(self, record: Record) -> Any:
        """With the lock held: changes the state and the journal, or neither."""
        packed = records.pack(record)
        try:
            result = self._state.apply(record)
            self._journal.pending.add(packed)
        except BaseException as error:
            self._note_failure(error)
            raise
        return result

    def _note_failure(self, error: BaseException) -> None:
        """After a KeyboardInterrupt, say, the state and the journal may differ, so no more is committed."""
        if not isinstance(error, Error | Warning):
            self._refusal = _INTERRUPTED

    def _change(self, *record: Any) -> Any:
        with self._lock:
            self._check_open()
            if self._journal.pending.size >= self._journal.pending.limit:
                self._make_room()
            return self._apply(record)

    def _make_room(self) -> None:
        self._check_open()
        self._store.spill()
        if self._store.has_outgrown_journal():
            self._flush_unasked()

    def _flush_unasked(self) -> None:
        """Keeps the files bounded for a caller that never flushes. Once there is a position, only the caller may."""
        if self._state.position is None and not self._journal.backlog_bytes:
            try:  # noqa: SIM105
                self.flush()
            except ModelFileError:  # reported already, and nobody was promised anything
                pass

    def impression(self, impression_id: str | bytes | int, row: Any, time: float | None = None) -> None:
        """The row is learned by the first `poll` after its window has closed: as 1 if it was clicked, else as 0."""
        key, packed = records.checked_id(impression_id), records.packed_impression(self.model, row)
        shown_at = self._time(time)
        with self._lock:
            join = self._state.join
            if len(join) >= join.capacity and join.is_due(now := min(shown_at, self._time(None))):
                self._take_events(now)
                self._close_windows(now)
            self._change(Kind.IMPRESSION, key, shown_at, packed)

    def click(self, impression_id: str | bytes | int, time: float | None = None) -> None:
        """Marks an impression as clicked, even one that has yet to arrive."""
        self._change(Kind.CLICK, records.checked_id(impression_id), self._time(time))

    def poll(self, time: float | None = None) -> int:
        """Takes in the workers' events, learns the impressions whose windows have closed, and returns how many."""
        now = self._time(time)  # first, so that every click made before it has had the time to arrive
        with self._lock:
            self._check_open()
            closed = self._take_events(now) + self._close_windows(now)
            if self._state.join.can_expire(now) and not self._state.paused:
                self._change(Kind.EXPIRE, now)
            if (self._inbox is not None and self._inbox.spent) or self._store.has_outgrown_journal():
                self._flush_unasked()
            return closed

    def _take_events(self, now: float) -> int:
        """Returns how many windows it closed to make room."""
        if self._inbox is None:
            return 0
        join, closed = self._state.join, 0
        sender.drain_local(self._inbox.folder)
        for delivery in self._inbox.deliveries(self._state.cursors):
            if len(join) + len(delivery.events) > join.capacity:
                closed += self._close_windows(min(delivery.time, now))
            self._change(Kind.EVENTS, delivery.name, delivery.end, delivery.dropped, delivery.events)
        while self._inbox.gone:
            self._change(Kind.EVENTS_GONE, self._inbox.gone.pop())
        return closed

    def _close_windows(self, now: float) -> int:
        closed = 0
        while not self._state.paused and self._state.join.is_due(now):
            self._change(Kind.CLOSE_WINDOW)
            closed += 1
        return closed

    def pause(self) -> None:
        """For an outage of the click feed: no window closes until `resume`, so silence is not learned as "no click"."""
        self._change(Kind.PAUSE)

    def resume(self, keep_waiting: bool = False) -> None:
        """Ends a pause, and discards the waiting impressions, whose clicks may be lost.

        With `keep_waiting` they stay: for when the delayed clicks have all been given, with their own times.
        """
        keep_waiting = checks.flag("keep_waiting", keep_waiting)
        with self._lock:
            self._check_open()
            if self._state.paused:
                self._take_events(self._time(None))
                self._change(Kind.RESUME, keep_waiting)

    def add_field(self, name: str, kind: schema.Kind = "categorical") -> None:
        """`Model.add_field`, journalled."""
        self._change(Kind.ADD_FIELD, *records.plain_field(schema.named_field(name, kind)))

    def remove_field(self, name: str) -> None:
        """`Model.remove_field`, journalled. The field is also taken out of the waiting impressions."""
        self._change(Kind.REMOVE_FIELD, schema.named_field(name, "categorical").name)

    def forget(self, field: str, token: Any) -> bool:
        """`Model.forget`, journalled."""
        known = self.model._schema
        name, kind = known.fields[known.number_of(field)]
        plain = None if kind == "numeric" else records.portable_row(self.model, {name: token})[name]
        return bool(self._change(Kind.FORGET, name, plain))

    def replace_model(self, model: Served) -> None:
        """Goes on with a copy of this model, whose fields may differ. Waiting impressions are learned by it.

        It is refused during a switch, which would otherwise be lost without a word.
        """
        served.learnable("the new model", model)
        with self._lock:
            self._check_open()
            self._state.plain_model()
            self._make_room()  # now, so that the record goes to the journal file that the model's file is named for
            name = self._store.folder.save_replacement(model, self._journal.number)
            self._apply((Kind.REPLACE_MODEL, name))
            self._serve_own_model()
            self._store.folder.lacks_spare = True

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
            names, fields = checked_sides(self._state.plain_model()._schema, retiring, arriving)
            self._change_phase(Kind.BEGIN_SWITCH, names, list(map(records.plain_field, fields)), mode, horizon)

    def cut_over(self) -> None:
        """`SpaceSwitch.cut_over`, journalled. Impressions that are still waiting are learned in the new space."""
        self._change_phase(Kind.CUT_OVER)

    def finish_switch(self) -> None:
        """Goes on with the plain model of `SpaceSwitch.finish`. The retired fields leave the waiting impressions."""
        self._change_phase(Kind.FINISH_SWITCH)

    def abandon_switch(self) -> None:
        """Before cut-over, goes on with the old model. The arriving fields leave the waiting impressions."""
        self._change_phase(Kind.ABANDON_SWITCH)

    def _change_phase(self, *record: Any) -> None:
        """A model that was taken over and a switch that has ended both go on scoring, so there is no gap."""
        with self._lock:
            self._change(*record)
            self._serve_own_model()

    def flush(self, position: Any = None) -> None:
        """On return everything so far survives a crash, together with `position`, if one is given.

        After a crash the state is that of the last flush. A full disk raises, and a later flush loses nothing.
        Without a position the last one stays, and `stats()["rows_past_position"]` says how far the state is ahead.
        """
        with self._lock:
            self._commit(position)
            if self._store.checkpoint_is_due():
                try:
                    self._store.start_checkpoint()
                except ModelFileError as error:  # the flush itself is done
                    self._problems.report("write_errors", error)

    def _commit(self, position: Any) -> None:
        self._check_open()
        was_level = not self._store.flushed_past_position
        if position is not None:
            self._apply((Kind.POSITION, records.packed_position(position)))
        try:
            self._store.commit()
        except BaseException as error:
            self._note_failure(error)
            raise
        if self._inbox is not None:
            self._inbox.remove_spent()
        if was_level and self._state.past_position:
            _log.warning(
                "a flush without a position has stored %d rows past the last one: skip them when you go back to it",
                self._state.past_position,
            )

    @property
    def position(self) -> Any:
        """The last position that was flushed, or None."""
        if self._refusal == _FORKED:
            raise Error(_FORKED)
        return records.unpack_position(self._store.flushed_position)

    def checkpoint(self, position: Any = None) -> None:
        """Flushes, and then writes a checkpoint, so that the next start has no journal to replay.

        Other threads go on scoring and learning meanwhile.
        """
        self._store.await_checkpoint()  # before the lock, which learners need
        with self._lock:
            self._commit(position)
            checkpoint = self._store.start_checkpoint()
        checkpoint.finish()

    def publish(self, feed: files.PathArgument, dtype: str = "float32", snapshot: bool = False, keep: int = 3) -> int:
        """Writes the model as it is now to the folder `feed`, for replicas, and returns the new version.

        That is a delta where one will do, unless `snapshot` is set. `dtype` may also be "float16" or "int8".
        The last `keep` snapshots stay, with their deltas. Other threads go on scoring and learning meanwhile.
        """
        folder = _real_path(feed)
        dtype, snapshot = checks.choice("dtype", dtype, layout.DTYPES), checks.flag("snapshot", snapshot)
        keep = checks.whole_number("keep", keep, 1, 10**9)
        if folder == _real_path(self._store.folder.path) or (self._inbox and folder == _real_path(self._inbox.folder)):
            raise InputError("the feed needs a folder of its own, apart from the state and the events")
        with self._publishing:
            with self._lock:
                self._check_open()
                image, upheavals = served.scoring_image(self._state.model), self._state.upheavals
            try:
                with image:
                    publisher = self._publishers.setdefault(folder, Publisher(folder, self._problems))
                    self._version = version = publisher.publish(image, upheavals, dtype, snapshot, keep)
            except ModelFileError as error:
                self._problems.report("write_errors", error)
                raise
            return version

    def stats(self) -> dict[str, Any]:
        """The model's counters, test-then-learn metrics of the latest rows, and the state of the join and the disk.

        It takes no lock, so it answers while the disk does not.
        """
        model, state = self.model, self._state
        scores, labels, weights = state.learner.outcomes().astype(np.float64).T
        quality = metrics.summary(scores, labels, weights, state.learner.binary)
        return {
            **served.stats(model),
            "window_rows": quality.pop("rows"),
            **quality,
            "skipped_negatives": state.learner.skipped,
            **state.join.stats(),
            **state.counts,
            "paused": state.paused,
            "rows_past_position": state.past_position,
            "version": self._version,
            "journal_bytes": self._journal.size,
            "unwritten_bytes": self._journal.backlog_bytes + self._journal.pending.size,
            "checkpoints": self._store.checkpoints,
            "checkpointing": self._store.checkpointing,
            **self._problems.stats(),
        }

    def close(self) -> None:
        """Flushes, waits for a checkpoint under way, and lets go of the folder. Scoring goes on working.

        If rows were given since a position was flushed, it does not flush: they will come again from that position.
        """
        self._close(flush=True)

    def _close(self, flush: bool) -> None:
        with self._lock:
            if self._refusal == _FORKED:
                return
            try:
                if flush and self._refusal is None:
                    self._commit_unless_past_position()
            finally:
                self._refusal = "this Runtime is closed"
                self._store.close()
                if self._inbox is not None:
                    self._inbox.close()

    def _commit_unless_past_position(self) -> None:
        if self._state.past_position and not self._store.flushed_past_position:
            _log.warning(
                "closed %d rows past the position, so the state is that of the last flush", self._state.past_position
            )
        else:
            self._commit(None)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an exception the caller will go back to its position, and give the rows since then again.
        self._close(flush=error_type is None or self._state.position is None)

    def __repr__(self) -> str:
        return f"<Runtime on {self._store.folder.path!r}>"
