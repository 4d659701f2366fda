"""Keeps a State on disk: decides when the journal is written and when a checkpoint is taken."""

import threading
import time
from typing import Any

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.state.batches import check_model
from pyfmrt.runtime.state.folder import StateFolder
from pyfmrt.runtime.state.journal import BLOCK_BYTES, Journal, Place
from pyfmrt.runtime.state.state import Options
from pyfmrt.scorer import Scorer, Snapshot, describe, snapshot_of
from pyfmrt.util import files

MAX_BACKLOG_BYTES = 64 << 20
_CHECKPOINT_SECONDS = 3600


def max_journal_bytes(model: Scorer) -> int:
    """At least the model's size, so that checkpoints never write more than the journal does."""
    return max(64 << 20, model.stats()["bytes"])


class Checkpoint(threading.Thread):
    """Writes one checkpoint while learning goes on. If it fails, the journal still holds everything."""

    def __init__(
        self, folder: StateFolder, faults: FaultLog, place: Place, snapshot: Snapshot, pieces: list[Any]
    ) -> None:
        super().__init__(name="pyfmrt-checkpoint", daemon=False)
        self.failure: str | None = None
        self._folder, self._faults, self._contents = folder, faults, (place, snapshot, pieces)

    def run(self) -> None:
        place, snapshot, pieces = self._contents
        del self._contents
        try:
            self._folder.write_checkpoint(place, snapshot, pieces)
        except Exception as error:
            self.failure = f"a checkpoint could not be written: {error}"
            self._faults.report("write_errors", self.failure)
        while pieces:  # a piece at a time, since freeing holds the GIL
            pieces.pop()

    def finish(self) -> None:
        if self.is_alive():
            self.join()
        if self.failure is not None:
            raise ModelFileError(self.failure)


class Checkpointer:
    """The caller lets one thread at a time change it."""

    def __init__(self, path: files.PathArgument, initial: Scorer | None, options: Options, faults: FaultLog) -> None:
        if initial is not None:
            check_model(initial, describe(initial).settings.private, options.downsample)
        self.folder = StateFolder(path, faults)
        try:
            self.state, place = self.folder.recover(initial, options)
            private = self.state.batches is not None
            check_model(self.state.model, private, options.downsample)
            if initial is not None and describe(initial).settings.private:  # or the caller would believe in a guarantee
                check_model(initial, private, options.downsample)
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
        return self._checkpoint is not None and self._checkpoint.is_alive()

    def has_outgrown_journal(self) -> bool:
        """Whether this process has written enough, or run long enough, for a checkpoint."""
        aged = time.monotonic() - self._checkpointed_at >= _CHECKPOINT_SECONDS
        return (aged or self.journal.size >= max_journal_bytes(self.state.model)) and not self.checkpointing

    def checkpoint_is_due(self) -> bool:
        # By the file's age too, or a learner that is restarted often would keep its rows for ever.
        aged = time.time() - self.folder.checkpointed_at >= _CHECKPOINT_SECONDS
        return ((aged or self.folder.lacks_spare) and not self.checkpointing) or self.has_outgrown_journal()

    def spill(self) -> None:
        """Empties the pending records. Raises only once too many have found no room on disk."""
        journal = self.journal
        try:
            journal.write()
        except ModelFileError as error:
            self._faults.report("write_errors", error)
            if journal.backlog_bytes >= MAX_BACKLOG_BYTES:
                journal.pending.limit = 0  # so that every change tries the disk first
                raise ModelFileError(f"{error}; changes are refused until the journal can be written") from None
        journal.pending.limit = BLOCK_BYTES

    def commit(self) -> None:
        try:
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
        pieces = self.state.pieces()
        place = self.journal.begin_next_file()
        self._checkpoint = Checkpoint(self.folder, self._faults, place, snapshot_of(self.state.model), pieces)
        self._checkpointed_at, self.folder.checkpointed_at = time.monotonic(), time.time()
        self.folder.lacks_spare = False
        self.checkpoints, self._steps_at_checkpoint = self.checkpoints + 1, self._steps
        try:
            self._checkpoint.start()
        except RuntimeError:  # no thread is to be had
            self._checkpoint.run()
        return self._checkpoint

    def await_checkpoint(self) -> None:
        if self._checkpoint is not None and self._checkpoint.is_alive():
            self._checkpoint.join()

    def close(self) -> None:
        self.await_checkpoint()
        self.journal.close()
        self.folder.close()
