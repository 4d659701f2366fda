"""Keeps a State on disk: decides when the journal is written and when a checkpoint is taken."""

import os
import threading
import time
from typing import Any

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import background, system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.state import checkpoint
from pyfmrt.runtime.state.batches import check_model
from pyfmrt.runtime.state.folder import StateFolder
from pyfmrt.runtime.state.journal import BLOCK_BYTES, Journal
from pyfmrt.runtime.state.migration import FIRST_MAX_WAITING
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.origin import check_initial
from pyfmrt.runtime.state.state import State
from pyfmrt.scorer import Scorer, describe, snapshot_of
from pyfmrt.util import files

MAX_BACKLOG_BYTES = 64 << 20
_CHECKPOINT_SECONDS = 3600


def max_journal_bytes(state: State) -> int:
    """At least a checkpoint's size, so that checkpoints never write more than the journal does."""
    return max(64 << 20, state.model.stats()["bytes"] + 4 * (state.join.checkpoint_bytes + state.late.checkpoint_bytes))


class Checkpoint:
    """Writes one checkpoint while learning goes on. If it fails, the journal still holds everything."""

    def __init__(self, folder: StateFolder, faults: FaultLog, state: State, journal: Journal) -> None:
        self.failure: str | None = None
        self.is_running = True
        self._folder, self._faults, self._done = folder, faults, threading.Event()
        with files.reporting(folder.path, ModelFileError):
            rows = checkpoint.file_names(state), folder.row_files.names()
        pieces, self._scrub = checkpoint.pieces_of(state), state.log.scrubber()
        self._contents = [(journal.begin_next_file(), snapshot_of(state.model), pieces, *rows)]
        self._work: object = None
        self._thread = threading.Thread(target=self._run, name="pyfmrt-checkpoint", daemon=True)
        self._has_started = False

    def start(self) -> None:
        self._work = background.begin_work()
        try:
            self._thread.start()
        except RuntimeError:  # no thread is to be had
            self._run()
        self._has_started = True

    def _run(self) -> None:
        try:
            place, snapshot, pieces, rows, older = self._contents.pop()
        except IndexError:  # another thread has them
            return
        try:
            with snapshot:
                self._scrub()  # first, since only the journal has the tokens
                self._folder.write_checkpoint(place, snapshot, pieces, rows, older)
        except Exception as error:
            self.failure = f"a checkpoint could not be written: {error}"
            self._faults.report("write_errors", self.failure)
        finally:
            while pieces:  # a piece at a time, since freeing holds the GIL
                pieces.pop()
            self.is_running = False
            self._done.set()
            background.end_work(self._work)

    def wait(self) -> None:
        if not self._has_started:  # after Ctrl-C in `start`, the thread may or may not run
            self._run()
        self._done.wait()  # a `join` that Ctrl-C interrupts takes the thread for ended
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)

    def finish(self) -> None:
        self.wait()
        if self.failure is not None:
            raise ModelFileError(self.failure)


class Checkpointer:
    """The caller lets one thread at a time change it."""

    def __init__(
        self, path: files.PathArgument, initial: Scorer | None, given: dict[str, Any], faults: FaultLog
    ) -> None:
        """`given` are the caller's options. `options` then has those that are to hold."""
        home = system.real_path(path)
        new = Options(**given).changed(given, home)
        if initial is not None and not os.path.exists(home):
            check_model(initial, describe(initial).settings.private, new)
        self.folder = StateFolder(path, faults)
        try:
            self.state, place = self.folder.recover(initial, new)
            stored, private = self.state.options, self.state.batches is not None
            if self.state.identity is None and stored.max_waiting == FIRST_MAX_WAITING:
                stored = stored._replace(max_waiting=Options().max_waiting)
            self.options = stored.changed(given, home)
            check_model(self.state.model, private, self.options)
            if initial is not None:
                check_model(initial, private, self.options)
                check_initial(initial, self.state.model, self.state.origins, self.state.has_all_origins)
        except BaseException:
            self.folder.close()
            raise
        self.journal = Journal(self.folder.path, place)
        self.flushed_position, self.flushed_past_position = self.state.position, self.state.past_position
        self.checkpoints = 0
        self._steps = self._steps_at_checkpoint = 0  # private ones, in this process
        self._faults = faults
        self._checkpoint: Checkpoint | None = None
        self._checkpointed_at = time.monotonic()

    @property
    def checkpointing(self) -> bool:
        return self._checkpoint is not None and self._checkpoint.is_running

    def has_outgrown_journal(self) -> bool:
        """Whether this process has written enough, or run long enough, for a checkpoint."""
        aged = time.monotonic() - self._checkpointed_at >= _CHECKPOINT_SECONDS
        return (aged or self.journal.size >= max_journal_bytes(self.state)) and not self.checkpointing

    def checkpoint_is_due(self) -> bool:
        # By the file's age too, or a learner that is restarted often would keep its rows for ever.
        aged = time.time() - self.folder.checkpointed_at >= _CHECKPOINT_SECONDS
        return ((aged or self.folder.lacks_spare) and not self.checkpointing) or self.has_outgrown_journal()

    def spill(self) -> None:
        """Empties the pending records. Raises only once too many have found no room on disk."""
        journal = self.journal
        try:
            journal.write()
            if self.state.log.is_due:
                self.state.log.write()
        except ModelFileError as error:
            self._faults.report("write_errors", error)
            if max(journal.backlog_bytes, self.state.log.unwritten_bytes) >= MAX_BACKLOG_BYTES:
                journal.pending.limit = 0  # so that every change tries the disk first
                raise ModelFileError(f"{error}; changes are refused until the journal can be written") from None
        journal.pending.limit = BLOCK_BYTES

    def commit(self) -> None:
        try:
            self.state.log.sync()  # first, so that it has every row that the journal counts
            self.journal.commit()
        except ModelFileError as error:
            self._faults.report("write_errors", error)
            raise
        if self.journal.in_doubt:
            self.start_checkpoint().finish()
            self.journal.in_doubt = False
        self.flushed_position, self.flushed_past_position = self.state.position, self.state.past_position

    def take_step(self) -> None:
        """After a STEP record. No score can show the step before the disk knows of it."""
        self.commit()
        try:
            self.folder.note_step(self.journal.serial)
        except ModelFileError as error:
            self._faults.report("write_errors", error)
            raise
        self._steps += 1
        self.state.take_step()

    def checkpoint_of_steps(self) -> Checkpoint | None:
        """Right after a commit: one that holds every private step so far, since the journal holds none."""
        if not self._steps:
            return None
        last = self._checkpoint
        if last is None or last.failure is not None or self._steps_at_checkpoint < self._steps:
            return self.start_checkpoint()
        return last

    def start_checkpoint(self) -> Checkpoint:
        """Right after a commit, so that a checkpoint always matches its position."""
        self.await_checkpoint()
        started = Checkpoint(self.folder, self._faults, self.state, self.journal)
        self._checkpointed_at, self.folder.checkpointed_at = time.monotonic(), time.time()
        self.folder.lacks_spare = False
        self.checkpoints, self._steps_at_checkpoint = self.checkpoints + 1, self._steps
        self._checkpoint = started  # first, so that `close` waits for it after Ctrl-C too
        started.start()
        return started

    def await_checkpoint(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.wait()

    def close(self) -> None:
        self.await_checkpoint()
        self.journal.close()
        self.state.log.close()
        self.folder.close()
