"""The half of a Runtime that keeps state and journal in step, and decides when they are flushed."""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pyfmrt.data.blocks import Floats
from pyfmrt.errors import Error, InputError, ModelFileError, PrivacyBudgetError
from pyfmrt.runtime import background, system
from pyfmrt.runtime._live import JournalledLearner
from pyfmrt.runtime.events import event, open_source
from pyfmrt.runtime.events.transport import Source
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.scoring_calls import ScoringCalls
from pyfmrt.runtime.state.checkpointer import Checkpointer
from pyfmrt.runtime.state.learning import RecentRows
from pyfmrt.runtime.state.log_reader import latest_rows
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.outcome_log import check_fields
from pyfmrt.runtime.watermark import Watermark
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import Scorer, engine_of
from pyfmrt.storage.header import plain_metadata
from pyfmrt.util import files

FAULTS = (
    "write_errors",
    "damaged_checkpoints",
    "torn_journals",
    "event_errors",
    "clock_errors",
    "outage_polls",
    "overloads",
    "held_versions",
)
_FORKED = "a Runtime cannot be used after a fork: give the worker processes a Replica"
_INTERRUPTED = "a change to this Runtime was interrupted part-way: open it again to go on from the last flush"
_IN_HANDLER = "a signal handler has interrupted a change to this Runtime, so it can only close it"
_DROPPED = "%s: %d rows are dropped: their private steps were lost, and may have been served. Do not give them again"
_log = logging.getLogger("pyfmrt")
_Self = TypeVar("_Self")


class Durable(ScoringCalls, JournalledLearner):
    """Every change is a record, given to `_change`. Only `JournalledLearner.learn` has a faster way."""

    _source: Source | None

    def __init__(
        self,
        folder: files.PathArgument,
        initial: Scorer | None,
        options: dict[str, Any],
        clock: Callable[[], float],
        events: files.PathArgument | None,
    ) -> None:
        """`events` is as the caller gave it. A URL may hold a password, which the options lack."""
        self._watermark = Watermark(clock)
        self._faults = FaultLog(*FAULTS)
        self._checkpointer = Checkpointer(folder, initial, options, self._faults)
        self._state, self._journal = self._checkpointer.state, self._checkpointer.journal
        self._batches, self._source = self._state.batches, None
        self._writing = False
        self._refused_calls = 0  # since the last that was taken
        self._own_lock = threading.RLock()
        try:
            with self._lock:
                self._start(self._checkpointer.options, events)
        except BaseException:
            self._let_go()
            raise

    def _start(self, options: Options, events: files.PathArgument | None) -> None:
        state, folder = self._state, self._checkpointer.folder
        identity, is_new = state.identity or os.urandom(16).hex(), state.identity is None or state.options != options
        self._erasures = self._inherited = folder.noted_erasures()  # field, token, time, and the calls before it
        if options.events is not None:
            consumer = hashlib.sha256(os.fsencode(f"{identity}{options.home}")).hexdigest()[:32]  # a copy is another
            self._source = open_source(events or options.events, consumer, state, self._watermark.clock, self._faults)
        if is_new:
            self._apply((RecordType.CONFIGURE, options._asdict(), identity))
        if options.outcomes is not None:
            sizes = state.log.open(system.made_folder(options.outcomes, private=True))
            if sizes != state.log.sizes:
                self._apply((RecordType.LOG_SIZES, sizes))
        self._serve_own_model()
        self._metadata = self._packed_metadata()
        as_events = self._batches is not None or options.outcomes is not None
        self._connect(state.downsampler, self._journal.pending, self._lock, state.recent.direct, as_events)
        if self._batches is not None:
            if self._batches.unsaved:
                _log.warning(_DROPPED, files.printable(folder.path), self._batches.unsaved)
            self._apply((RecordType.RESTART,))
        self._repeat_erasures()
        if is_new:
            with contextlib.suppress(ModelFileError):  # reported already
                self._checkpointer.commit()

    def _serve_own_model(self) -> None:
        engine_of(self._state.model).owner_lock = self._own_lock
        self._serve(self._state.model)

    def _install(self, model: Scorer) -> None:
        """With the lock held: goes on with this model, which nobody else has, less what was erased."""
        self._take_steps()  # rows that are spent already were charged to the old model
        self._make_room()  # now, so that the record goes to the journal file that the model's file is named for
        self._state.erasures.apply_to(model)
        name, retired = self._checkpointer.folder.save_replacement(model, self._journal.number), self._state.model
        self._apply((RecordType.REPLACE_MODEL, name))
        self._serve_own_model()
        self._metadata, engine_of(retired).owner_lock = self._packed_metadata(), None
        self._checkpointer.folder.lacks_spare = True

    def _recent_rows(self) -> tuple[list[Any], Floats, Floats]:
        """With the lock held: the latest rows, with their labels and weights."""
        recent = self._state.recent.rows()
        if len(recent[0]) < RecentRows.SIZE // 2 and self._state.log.folder is not None:  # as after a start
            self._state.log.write()
            return max(recent, latest_rows(self._state.log.folder, RecentRows.SIZE), key=lambda found: len(found[0]))
        return recent

    @property
    def _lock(self) -> "threading.RLock":
        self._check_fork()
        return self._own_lock

    def _after_fork(self) -> None:
        self._own_lock = threading.RLock()
        self._refusal = _FORKED
        self._withhold(_FORKED)

    def _check_open(self) -> None:
        self._check_fork()
        if self._refusal is not None:
            raise Error(self._refusal)
        if self._changing and self._own_lock._is_owned():  # type: ignore[attr-defined]
            raise Error(_IN_HANDLER)

    def _apply(self, record: Record) -> Any:
        """With the lock held: changes the state and the journal, or neither."""
        packed = records.pack(record)
        try:
            self._changing = True
            result = self._state.apply(record, packed)
            self._journal.pending.add(packed)
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._changing = False
        return result

    def _note_failure(self, error: BaseException) -> None:
        """After a KeyboardInterrupt, say, the state and the journal may differ, so no more is committed."""
        if not isinstance(error, Error | Warning):
            self._refusal = _INTERRUPTED

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            self._changing = self._writing = True
            yield
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._changing = self._writing = False

    def _change(self, *record: Any) -> Any:
        with self._lock:
            self._check_open()
            if self._journal.pending.size >= self._journal.pending.limit or self._state.log.is_due:
                self._make_room()
            result = self._apply(record)
            if self._batches is not None and (self._batches.spent or self._batches.due(self._state.model)):
                with contextlib.suppress(ModelFileError):  # reported already; the rows wait for the disk
                    self._take_steps()
                with contextlib.suppress(ModelFileError):  # it is the next change that is refused
                    self._make_room()
            return result

    def _take_steps(self) -> None:
        """All that a private model has the rows and the budget for."""
        batches = self._batches
        while batches is not None and (batches.spent or batches.due(self._state.model)):
            if not batches.spent:
                try:
                    self._apply((RecordType.STEP, batches.due(self._state.model)))
                except PrivacyBudgetError:  # the model was replaced after these rows came
                    return
            with self._noting_failure():
                self._checkpointer.take_step()

    def _take_call(self, *record: Any) -> Any:
        """The caller's own row, impression or click, unless a private state has it from before a restart."""
        with self._lock:
            if self._batches is not None:
                if self._batches.calls_ahead:
                    record = (RecordType.SKIP_CALL,)
                elif self._refused_calls:  # if they are taken when they come again, they use up skips
                    self._change(RecordType.REFUSED_CALLS, self._refused_calls)
                self._refused_calls = 0
            return self._change(*record)

    def _check_columns(self, row: Any) -> None:
        """A model that adds fields as they come must not get one that the outcome log cannot hold."""
        if self._state.options.outcomes is not None and isinstance(row, Mapping) and engine_of(self.model).schema.grows:
            check_fields(row)

    def _learn_as_event(self, row: Any, label: Any, weight: Any) -> float:
        """For a private model, and for the outcome log."""
        with self._lock:
            model = self._state.model
            try:
                self._check_columns(row)
                record = event.labelled_row(model, row, label, weight, self._watermark.clock())
                if self._batches is None:
                    return float(self._take_call(*record))
                score = model.score(row)
                self._take_call(*record)
            except (Error, Warning):
                self._refused_calls += 1
                raise
            return score

    def _make_room(self) -> None:
        self._check_open()
        with self._noting_failure():
            self._checkpointer.spill()
        if self._checkpointer.has_outgrown_journal():
            self._flush_unasked()

    def _flush_unasked(self) -> None:
        """Keeps the files bounded for a caller that never flushes. Once there is a position, only the caller may."""
        if self._state.position is None and not self._journal.backlog_bytes:
            with contextlib.suppress(ModelFileError):  # reported already, and nobody was promised anything
                self._commit(None)
                self._checkpoint_if_due()

    def flush(self, position: Any = None) -> None:
        """Makes everything so far survive a crash. On a full disk it raises, and a later flush loses nothing.

        `position` is your place in your own source, stored along with the state: a number, text, bytes, or a list or
        dict of them.
        """
        with background.uninterrupted(), self._lock:
            self._commit(position)
            steps = self._checkpointer.checkpoint_of_steps()
            self._checkpoint_if_due()
            scrub = self._state.log.scrubber()
        try:
            scrub()
        except ModelFileError as error:
            self._faults.report("write_errors", error)
            raise
        if steps is not None:
            steps.finish()

    def _checkpoint_if_due(self) -> None:
        if self._checkpointer.checkpoint_is_due():
            try:
                self._checkpointer.start_checkpoint()
            except ModelFileError as error:  # the flush itself is done
                self._faults.report("write_errors", error)

    def _commit(self, position: Any) -> None:
        self._check_open()
        was_level = not self._checkpointer.flushed_past_position
        packed = None if position is None else records.packed_position(position)
        if (metadata := self._packed_metadata()) != self._metadata:  # the one part of `model` that a caller may change
            self._journal.pending.add(records.pack((RecordType.METADATA, metadata)))
            self._metadata = metadata
        self._repeat_erasures()
        calls = self._state.past_position
        if packed is not None:
            self._apply((RecordType.POSITION, packed))
            self._refused_calls = 0
        self._take_steps()
        with self._noting_failure():
            self._checkpointer.commit()
        if self._erasures:  # what is left counts its calls from the new position, if there is one
            moved = calls - self._state.past_position
            self._inherited = [(*erasure[:3], erasure[3] - moved) for erasure in self._inherited if erasure[3] > calls]
            self._keep_erasures(self._inherited)
        if self._source is not None:
            self._source.acknowledge()
        if was_level and self._state.past_position and self._batches is None:
            _log.warning(
                "a flush without a position has stored %d rows past the last one: skip them when you go back to it",
                self._state.past_position,
            )

    def _packed_metadata(self) -> bytes:
        return records.pack(plain_metadata(self._state.model.metadata))

    def _erase(self, field: str, token: Any, time: float) -> bool:
        """Going back to a position would undo it, and give the rows from before it again, so it is noted apart."""
        with self._lock:
            self._check_open()
            if self._state.position is not None:
                self._keep_erasures([*self._erasures, (field, token, time, self._state.past_position)])
            return bool(self._change(RecordType.ERASE, field, token, time))

    def _keep_erasures(self, erasures: list[Any]) -> None:
        with files.reporting(self._checkpointer.folder.path, ModelFileError):
            self._checkpointer.folder.note_erasures(erasures)
        self._erasures = erasures

    def _repeat_erasures(self) -> None:
        """Those from before this start, until the source has given again all the calls that they followed."""
        for erasure in self._inherited:
            with contextlib.suppress(InputError):  # its field has gone since
                self._apply((RecordType.ERASE, *erasure[:3]))

    @property
    def position(self) -> Any:
        """The last position that was flushed, or None."""
        self._check_fork()
        if self._refusal == _FORKED:
            raise Error(_FORKED)
        return records.unpack_position(self._checkpointer.flushed_position)

    def checkpoint(self) -> None:
        """Flushes and writes a checkpoint, so that the next start has no journal to replay."""
        self._check_open()
        self._checkpointer.await_checkpoint()  # before the lock, which learners need
        with background.uninterrupted(), self._lock:
            self._commit(None)
            checkpoint = self._checkpointer.start_checkpoint()
        checkpoint.finish()

    def close(self) -> None:
        """Flushes, unless rows were given since the last position, and releases the folder. Scoring still works."""
        self._close(flush=True)

    def _close(self, flush: bool) -> None:
        with self._lock:
            if self._refusal == _FORKED:
                return
            try:
                if self._changing:
                    self._commit_whole_records()
                elif self._batches is not None and self._refusal is None:
                    self.flush()  # its steps cannot be undone, and it skips the calls that come again
                elif flush and self._refusal is None:
                    self._commit_unless_past_position()
                if self._refusal is None and not self._changing:
                    self._state.log.scrubber()()
            finally:
                self._refusal = "this Runtime is closed"
                self._let_go()

    def _let_go(self) -> None:
        self._checkpointer.close()
        engine_of(self._state.model).owner_lock = None
        if self._source is not None:
            self._source.close()

    def _commit_whole_records(self) -> None:
        """In a signal handler: the state may be half changed, but the journal has only the changes before that one."""
        if not self._writing and self._refusal is None and not self._state.past_position:
            self._state.log.sync()
            self._journal.commit()

    def _commit_unless_past_position(self) -> None:
        if self._state.past_position and not self._checkpointer.flushed_past_position:
            _log.warning(
                "closed %d rows past the position, so the state is that of the last flush", self._state.past_position
            )
        else:
            self._commit(None)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an exception the caller will go back to its position, and give the rows since then again.
        self._close(flush=error_type is None or self._state.position is None)
