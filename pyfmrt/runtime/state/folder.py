"""The state folder: its lock, its checkpoints, and recovery. docs/reference/runtime-formats.md describes the files.

Checkpoint n is the state before journal file n. Two checkpoints are kept, with the journal from the older
one on, so that either is enough.
"""

import contextlib
import os
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from pyfmrt.errors import InputError, ModelFileError, PrivacyBudgetError, short_repr
from pyfmrt.loading import load_scorer
from pyfmrt.runtime import served, system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import listing
from pyfmrt.runtime.state import checkpoint, journal
from pyfmrt.runtime.state.batches import check_model
from pyfmrt.runtime.state.journal import Place
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.row_files import RowFiles
from pyfmrt.runtime.state.state import State
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire.records import MALFORMED, pack, unpack
from pyfmrt.scorer import Scorer, Snapshot, describe, snapshot_of
from pyfmrt.util import files

_NAME = re.compile(r"(?:checkpoint|journal|model)-([0-9]{12})(?:-[0-9a-f]+)?\.(fmrt|state|log)")


def _is_whole(path: str) -> bool:
    """Whether a model file ends in the checksum of the rest, as one of any version does."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        left, checksum = os.fstat(file.fileno()).st_size - 5, 0
        while left > 0 and (piece := file.read(min(left, 1 << 20))):
            left, checksum = left - len(piece), zlib.crc32(piece, checksum)
        return file.read() == b"\xce" + checksum.to_bytes(4, "big")
    return False


def _load_learnable(path: str) -> Scorer:
    if not os.path.isfile(path):
        raise ModelFileError(f"{files.printable(path)}: it is missing, or not a regular file")
    try:
        return served.learnable("what it holds", load_scorer(path))
    except InputError as error:
        raise ModelFileError(f"{files.printable(path)}: {error}") from None
    except ModelFileError as error:
        if _is_whole(path):
            raise frames.NewerFormatError(str(error)) from None
        raise


def _unpacked(parts: list[frames.Frame]) -> Iterator[Any]:
    """Empties the list as it goes, so that a large checkpoint is not in memory twice."""
    parts.reverse()
    while parts:
        yield unpack(parts.pop().payload)


class StateFolder:
    def __init__(self, path: files.PathArgument, faults: FaultLog) -> None:
        self.path = system.made_folder(path, private=True)
        with files.reporting(self.path, ModelFileError):
            if listing.entries(self.path) and not self._files():
                raise InputError(f"{files.printable(self.path)}: this is a feed. The state needs a folder of its own")
        self.lacks_spare = False  # whether one more damaged file would be one too many
        self._faults = faults
        self.checkpointed_at = time.time()
        self.row_files = RowFiles(self.path, faults)
        self._newest_sound = 0
        self._newest_rows: set[str] = set()  # the files of rows that the newest checkpoint refers to
        self._erasures_path = os.path.join(self.path, "erasures")
        self._last_step_path = os.path.join(self.path, "last-step")
        self._replacements: set[str] = set()  # the paths of those that a record has named
        self._lock = system.locked_folder(self.path, "another Runtime has this state folder open")

    def close(self) -> None:
        self._lock.unlock()

    def _files(self) -> list[tuple[int, str, str]]:
        """The number, suffix and path of each file of ours, oldest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted((int(match[1]), match[2], os.path.join(self.path, match[0])) for match in matches)

    def _checkpoint_path(self, number: int, suffix: str) -> str:
        return os.path.join(self.path, f"checkpoint-{number:012}.{suffix}")

    def write_checkpoint(
        self, place: Place, snapshot: Snapshot, pieces: list[Any], rows: set[str], older: set[str]
    ) -> None:
        """Closes the snapshot. The second file is the one that makes the checkpoint count.

        It refers to the files `rows`. `older` are all the files of rows that there were when it was taken.
        """
        model_path = self._checkpoint_path(place.number, "fmrt")
        with snapshot, files.replacing(model_path) as file:
            os.fchmod(file.fileno(), 0o600)  # a switch's has rows
            snapshot.write(file)
        try:
            self.row_files.sync(rows)
            with files.replacing(self._checkpoint_path(place.number, "state")) as file:
                os.fchmod(file.fileno(), 0o600)
                for number, piece in enumerate(pieces, 1):
                    payload = pack(piece() if callable(piece) else piece)
                    file.write(frames.framed(payload, place.serial, commits=number == len(pieces)))
        except ModelFileError:
            system.remove(self._checkpoint_path(place.number, "state"))
            system.remove(model_path)
            raise
        spare, self._newest_sound = self._newest_sound, place.number
        unused, self._newest_rows = older - rows - self._newest_rows, rows
        with files.reporting(self.path, ModelFileError):
            self.row_files.remove(unused)
            for number, suffix, path in self._files():
                skipped = spare < number < place.number and path == self._checkpoint_path(number, suffix)
                if number < spare or skipped:
                    system.remove(path)

    def _read_checkpoint(self, number: int) -> tuple[State, Place]:
        path = self._checkpoint_path(number, "state")
        with files.reporting(path, ModelFileError):
            parts = list(frames.read_frames(path))
        if not parts or not parts[-1].commits or parts[-1].serial > validation.MAX_COUNT:
            raise ModelFileError(f"{path}: it is damaged or cut short")
        model, serial = _load_learnable(self._checkpoint_path(number, "fmrt")), parts[-1].serial
        try:
            state = checkpoint.restored(model, _unpacked(parts), self.row_files, self.load_replacement)
        except frames.NewerFormatError as error:
            raise frames.NewerFormatError(f"{path}: {error}") from None
        except MALFORMED as error:
            raise ModelFileError(f"{path}: this is not a checkpoint ({error})") from None
        return state, Place(number, 0, serial)

    def save_replacement(self, model: Scorer, number: int) -> str:
        """The name under which a record in journal file `number` can refer to the model."""
        name = f"model-{number:012}-{os.urandom(4).hex()}.fmrt"
        with snapshot_of(model) as snapshot, files.replacing(os.path.join(self.path, name)) as file:
            os.fchmod(file.fileno(), 0o600)
            snapshot.write(file)
        return name

    def load_replacement(self, name: str) -> Scorer:
        if not _NAME.fullmatch(name):
            raise InputError(f"{short_repr(name)} is not a file of a state folder")
        path = os.path.join(self.path, name)
        self._replacements.add(path)
        return _load_learnable(path)

    def recover(self, initial: Scorer | None, options: Options) -> tuple[State, Place]:
        """The state at the last commit, and the place where the journal goes on."""
        with files.reporting(self.path, ModelFileError):
            system.remove_unfinished(self.path)
            if all(number == 0 and suffix == "fmrt" for number, suffix, _ in self._files()):
                self._create(initial, options)
            state, start = self._newest_checkpoint()
            committed, intact = journal.survey(self.path, start)
            self._check_last_step(committed)
            self._check_tail(intact)
            self._newest_rows = checkpoint.file_names(state)
            self._replay(state, start, committed)
            self._cut_after(committed, intact)
            self._remove_unused_replacements(start)
            # Unflushed rows left these. Their names will be used again, and a checkpoint would take them for unused.
            self.row_files.remove_from("waiting", state.join.next_chunk)
            self.row_files.remove_from("closed", state.late.next_segment)
            self._close_to_others()
        return state, committed

    def _create(self, initial: Scorer | None, options: Options) -> None:
        if initial is None:
            raise InputError(f"{files.printable(self.path)} holds no state yet: give the first model as `initial`")
        check_model(initial, describe(initial).settings.private, options)
        system.remove(self._last_step_path)
        system.remove(self._erasures_path)
        state = State(initial, options, os.urandom(16).hex(), self.row_files, self.load_replacement)
        pieces = checkpoint.pieces_of(state)
        self.write_checkpoint(Place(0, 0, 0), snapshot_of(initial), pieces, set(), set())
        system.Handle(journal.journal_path(self.path, 0), os.O_WRONLY | os.O_CREAT).close()
        self.write_checkpoint(Place(1, 0, 0), snapshot_of(initial), pieces, set(), set())

    def _newest_checkpoint(self) -> tuple[State, Place]:
        numbers = [number for number, suffix, _ in self._files() if suffix == "state"]
        self.lacks_spare = len(numbers) < 2
        cause = "there is none"
        for number in reversed(numbers):
            try:
                found = self._read_checkpoint(number)
            except frames.NewerFormatError:
                raise
            except ModelFileError as error:
                cause, self.lacks_spare = str(error), True
                self._faults.report("damaged_checkpoints", f"a checkpoint was passed over: {error}")
            else:
                self._newest_sound = number
                self.checkpointed_at = os.path.getmtime(self._checkpoint_path(number, "state"))
                return found
        raise ModelFileError(f"{files.printable(self.path)}: no checkpoint can be read: {cause}")

    def note_step(self, serial: int) -> None:
        """A second witness that the journal reached this block. A lost step would let its rows be used again."""
        path = self._last_step_path
        with files.reporting(path, ModelFileError), system.Handle(path, os.O_WRONLY | os.O_CREAT) as file:
            file.write_at(frames.framed(b"", serial), 0)

    def _check_last_step(self, committed: Place) -> None:
        path = self._last_step_path
        if os.path.exists(path) and any(block.serial > committed.serial for block in frames.read_frames(path)):
            raise ModelFileError(
                f"{files.printable(self.path)}: its journal has lost the record of a private step, so some rows might "
                "be used twice: start a new state folder from its newest checkpoint's model, with new rows only"
            )

    def _check_tail(self, intact: Place) -> None:
        """What a crash tears is never followed by a commit."""
        for path, size in self._bytes_after(intact):
            if journal.has_commit_after(path, os.path.getsize(path) - size):
                damaged = files.printable(journal.journal_path(self.path, intact.number))
                raise ModelFileError(
                    f"{damaged}: the journal is damaged after byte {intact.offset}, and flushed records follow. "
                    "Restore it from a copy; or, to give them up, truncate it to that size and remove later journals"
                )

    def _close_to_others(self) -> None:
        """Version 1 left that to the umask."""
        for _, _, path in self._files():
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and not os.path.islink(path):
                    os.chmod(path, 0o600)

    def note_erasures(self, erasures: list[Any]) -> None:
        """Those that the journal may not commit yet, since the state is ahead of its position."""
        if not erasures:
            system.remove(self._erasures_path)
            return
        with files.replacing(self._erasures_path) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(frames.framed(pack(erasures), 0))

    def noted_erasures(self) -> list[Any]:
        if not os.path.exists(path := self._erasures_path):
            return []
        with files.reporting(path, ModelFileError), contextlib.suppress(*MALFORMED):
            (block,) = frames.read_frames(path)
            if validation.are_erasures(erasures := unpack(block.payload)):
                return list(erasures)
        raise ModelFileError(
            f"{files.printable(path)}: it is damaged: remove it, and repeat the latest calls to forget()"
        )

    def _replay(self, state: State, start: Place, end: Place) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given when the rows first came
            try:
                for record in journal.records(self.path, start, end):
                    state.apply(record)
            except (*MALFORMED, PrivacyBudgetError) as error:
                raise ModelFileError(f"{files.printable(self.path)}: its journal cannot be replayed: {error}") from None

    def _remove_unused_replacements(self, start: Place) -> None:
        """Their records were never flushed. A learner that keeps dying there would otherwise fill the disk."""
        for number, _, path in self._files():
            is_replacement = os.path.basename(path).startswith("model-")
            if is_replacement and number >= start.number and path not in self._replacements:
                system.remove(path)

    def _bytes_after(self, place: Place) -> Iterator[tuple[str, int]]:
        for number, suffix, path in self._files():
            if suffix == "log" and number >= place.number:
                yield path, os.path.getsize(path) - (place.offset if number == place.number else 0)

    def _cut_after(self, committed: Place, intact: Place) -> None:
        """Drops what was not replayed, so that it can never be taken for the sequel of what comes next."""
        for path, size in self._bytes_after(intact):
            if size:
                self._faults.report("torn_journals", f"{path}: its last {size:,} bytes are torn or damaged: dropped")
        for number, _, path in reversed(self._files()):
            if number > committed.number:
                system.remove(path)
        path = journal.journal_path(self.path, committed.number)
        if os.path.exists(path):
            with system.Handle(path, os.O_WRONLY) as file:
                os.ftruncate(file.descriptor, committed.offset)
                os.fsync(file.descriptor)  # a commit that was replayed may not have reached the disk yet
        files.sync_folder(self.path)
