"""The half of a Runtime that keeps state and journal in step, and decides when they are flushed."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import Error, ModelFileError, PrivacyBudgetError
from pyfmrt.runtime._live import JournalledLearner
from pyfmrt.runtime.events import open_source
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.scoring_calls import ScoringCalls
from pyfmrt.runtime.state.checkpointer import Checkpointer
from pyfmrt.runtime.state.state import Options
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import Scorer
from pyfmrt.switch.switch import under_runtime
from pyfmrt.util import files

_FORKED = "a Runtime cannot be used after a fork: give the worker processes a Replica"
_INTERRUPTED = "a change to this Runtime was interrupted part-way: open it again to go on from the last flush"
_DROPPED = "%s: %d rows are dropped: their private steps were lost, and may have been served. Do not give them again"
_log = logging.getLogger("pyfmrt")
_Self = TypeVar("_Self")


class Durable(ScoringCalls, JournalledLearner):
    """Every change is a record, given to `_change`. Only `JournalledLearner.learn` has a faster way."""

    def __init__(
        self, folder: files.PathArgument, initial: Scorer | None, options: Options, events: files.PathArgument | None
    ) -> None:
        self._faults = FaultLog("write_errors", "damaged_checkpoints", "torn_journals", "event_errors")
        self._checkpointer = Checkpointer(folder, initial, options, self._faults)
        try:
            self._source = None if events is None else open_source(events, self._faults)
        except BaseException:
            self._checkpointer.close()
            raise
        self._state, self._journal = self._checkpointer.state, self._checkpointer.journal
        self._batches = self._state.batches
        self._refused_calls = 0  # since the last that was taken
        self._own_lock = threading.RLock()
        self._serve_own_model()
        self._connect(self._state.downsampler, self._journal.pending, self._lock, self._batches is not None)
        if self._state.options != options:
            self._apply((RecordType.OPTIONS, *options))
        if self._batches is not None:
            if self._batches.unsaved:
                _log.warning(_DROPPED, files.printable(self._checkpointer.folder.path), self._batches.unsaved)
            self._apply((RecordType.RESTART,))

    def _serve_own_model(self) -> None:
        under_runtime.add(self._state.model)
        self._serve(self._state.model)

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

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._note_failure(error)
            raise

    def _change(self, *record: Any) -> Any:
        with self._lock:
            self._check_open()
            if self._journal.pending.size >= self._journal.pending.limit:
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

    def _take_call(self, *record: Any) -> None:
        """The caller's own row, impression or click, unless a private state has it from before a restart."""
        with self._lock:
            if self._batches is not None:
                if self._batches.calls_ahead:
                    record = (RecordType.SKIP_CALL,)
                elif self._refused_calls:  # if they are taken when they come again, they use up skips
                    self._change(RecordType.REFUSED_CALLS, self._refused_calls)
                self._refused_calls = 0
            self._change(*record)

    def _learn_privately(self, row: Any, label: Any, weight: Any) -> float:
        with self._lock:
            model = self._state.model
            try:
                label, weight = checked_label(label, self._state.downsampler.binary), checked_weight(weight)
                packed, score = records.packed_row(model, row), model.score(row)
                self._take_call(RecordType.ADD_TO_BATCH, label, weight, packed)
            except (Error, Warning):
                self._refused_calls += 1
                raise
            return score

    def _make_room(self) -> None:
        self._check_open()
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
        """On return everything so far survives a crash, together with `position`, if one is given.

        After a crash the state is that of the last flush. A full disk raises, and a later flush loses nothing.
        Without a position the last one stays, and `stats()["rows_past_position"]` says how far the state is ahead.
        """
        with self._lock:
            self._commit(position)
            steps = self._checkpointer.checkpoint_of_steps()
            self._checkpoint_if_due()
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
        if position is not None:
            self._apply((RecordType.POSITION, records.packed_position(position)))
            self._refused_calls = 0
        with self._noting_failure():
            self._take_steps()
            self._checkpointer.commit()
        if self._source is not None:
            self._source.acknowledge()
        if was_level and self._state.past_position and self._batches is None:
            _log.warning(
                "a flush without a position has stored %d rows past the last one: skip them when you go back to it",
                self._state.past_position,
            )

    @property
    def position(self) -> Any:
        """The last position that was flushed, or None."""
        self._check_fork()
        if self._refusal == _FORKED:
            raise Error(_FORKED)
        return records.unpack_position(self._checkpointer.flushed_position)

    def checkpoint(self) -> None:
        """Flushes, and then writes a checkpoint, so that the next start has no journal to replay.

        Other threads go on scoring and learning meanwhile.
        """
        self._check_open()
        self._checkpointer.await_checkpoint()  # before the lock, which learners need
        with self._lock:
            self._commit(None)
            checkpoint = self._checkpointer.start_checkpoint()
        checkpoint.finish()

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
                if self._batches is not None and self._refusal is None:
                    self.flush()  # its steps cannot be undone, and it skips the calls that come again
                elif flush and self._refusal is None:
                    self._commit_unless_past_position()
            finally:
                self._refusal = "this Runtime is closed"
                self._checkpointer.close()
                if self._source is not None:
                    self._source.close()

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
