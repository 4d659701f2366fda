"""Writes a model's versions to a feed: a snapshot, then deltas for as long as they are the better deal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import delta, listing
from pyfmrt.scorer import Snapshot
from pyfmrt.util import files

MAX_DELTAS = 100  # bounds what a new replica must read, and how long one waits after a gap
_MAX_CHANGED_SHARE = 0.25  # changed rows are each replica's own memory, where the snapshot is shared
_SMALL_OVERLAY_BYTES = 8 << 20


class _Published(NamedTuple):
    """One model, as replicas have it."""

    snapshot_position: tuple[int, ...]
    position: tuple[int, ...]
    overlay: int  # at least the number of ids that have changed since the snapshot


class _Chain(NamedTuple):
    """A snapshot and its deltas, and the models as of the last of them."""

    entries: list[listing.FeedFile]
    checksum: int
    dtype: str
    structure_version: int
    models: dict[str, _Published]  # by role

    def can_grow(self, entries: list[listing.FeedFile], structure_version: int, dtype: str) -> bool:
        return (
            (self.structure_version, self.dtype) == (structure_version, dtype)
            and len(self.entries) <= MAX_DELTAS
            and entries[-len(self.entries) :] == self.entries  # or a file was lost or altered, or another's was added
        )


class Publisher:
    def __init__(self, folder: str, faults: FaultLog) -> None:
        self._folder, self._faults = folder, faults
        self._chain: _Chain | None = None

    def publish(self, snapshot: Snapshot, structure_version: int, dtype: str, whole: bool, keep: int) -> int:
        """The new version. After an error the feed is as it was."""
        with (
            system.locked_folder(system.made_folder(self._folder), "another Runtime is using this folder"),
            files.reporting(self._folder, ModelFileError),
        ):
            system.remove_unfinished(self._folder)
            entries = listing.entries(self._folder)
            known = entries + (self._chain.entries if self._chain else [])
            version = max((entry.version for entry in known), default=0) + 1
            if version > listing.MAX_VERSION:
                raise ModelFileError(f"{files.printable(self._folder)}: a file has the last version number there is")
            chain = self._chain
            if whole or chain is None or not chain.can_grow(entries, structure_version, dtype):
                chain = None
            self._chain = (chain and self._write_delta(snapshot, version, chain)) or self._write_snapshot(
                snapshot, version, structure_version, dtype
            )
            self._clean(entries + self._chain.entries[-1:], keep)
        return version

    def _write_snapshot(self, snapshot: Snapshot, version: int, structure_version: int, dtype: str) -> _Chain:
        entry, checksum = self._write(version, True, partial(snapshot.write, dtype=dtype))
        models = {role: _Published(model.position, model.position, 0) for role, model in snapshot.scoring.items()}
        return _Chain([entry], checksum, dtype, structure_version, models)

    def _write_delta(self, snapshot: Snapshot, version: int, chain: _Chain) -> _Chain | None:
        """None if a snapshot is the better deal."""
        selections, models = {}, {}
        for role, model in snapshot.scoring.items():
            start, last, overlay = chain.models[role]
            if (erased := model.erased_since(last)) is None:
                return None
            changed = model.changed_since(last)
            overlay += len(changed.keys)
            features, row_bytes = changed.header().features, model.weight_record(chain.dtype).itemsize
            limit = max(_SMALL_OVERLAY_BYTES / row_bytes, _MAX_CHANGED_SHARE * features)
            if overlay > limit and (overlay := len(model.changed_since(start).keys)) > limit:
                return None
            selections[role], models[role] = (
                delta.Selection(changed, erased),
                _Published(start, model.position, overlay),
            )
        lineage = version, chain.checksum
        write = partial(delta.write, selections=selections, switch=snapshot.summary, dtype=chain.dtype, lineage=lineage)
        entry, checksum = self._write(version, False, write)
        return chain._replace(entries=[*chain.entries, entry], checksum=checksum, models=models)

    def _write(self, version: int, is_snapshot: bool, write: Callable[..., None]) -> tuple[listing.FeedFile, int]:
        path = listing.path_of(self._folder, version, is_snapshot)
        with files.replacing(path) as file:
            write(file)
        with open(path, "rb") as written:
            return listing.entry_at(self._folder, version, is_snapshot), listing.checksum_of(written)

    def _clean(self, entries: list[listing.FeedFile], keep: int) -> None:
        """A replica that has mapped a removed snapshot goes on serving it."""
        oldest_kept = [entry.version for entry in entries if entry.is_snapshot][-keep:][0]
        try:
            for entry in entries:
                if entry.version < oldest_kept:
                    system.remove(entry.path)
        except OSError as error:  # the new version is out all the same
            self._faults.report("write_errors", error)
