"""Writes a model's versions to a feed: a snapshot, then deltas for as long as they are the better deal."""

from typing import NamedTuple

import numpy as np

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import delta, listing
from pyfmrt.scorer import Snapshot
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.util import files

MAX_DELTAS = 100  # bounds what a new replica must read, and how long one waits after a gap
_MAX_CHANGED_SHARE = 0.25  # changed rows are each replica's own memory, where the snapshot is shared
_SMALL_OVERLAY_BYTES = 8 << 20


class _Published(NamedTuple):
    """One model, as replicas have it."""

    snapshot_rows: int
    rows: int
    keys: delta.Keys

    def selection(self, snapshot: ModelSnapshot) -> delta.Selection:
        return delta.Selection(
            np.flatnonzero(snapshot.stamps > self.rows), self.keys[~delta.among(self.keys, snapshot.keys)]
        )


class _Chain(NamedTuple):
    """A snapshot and its deltas, and the models as of the last of them."""

    entries: list[listing.FeedFile]
    checksum: int
    dtype: str
    structure_version: int
    models: dict[str, _Published]  # by role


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
            chain = None if whole else self._chain_to_extend(entries, snapshot, structure_version, dtype)
            self._chain = self._write(snapshot, version, chain, structure_version, dtype)
            self._clean(entries + self._chain.entries[-1:], keep)
        return version

    def _chain_to_extend(
        self, entries: list[listing.FeedFile], snapshot: Snapshot, structure_version: int, dtype: str
    ) -> _Chain | None:
        chain = self._chain
        if (
            chain is None
            or (chain.structure_version, chain.dtype) != (structure_version, dtype)
            or len(chain.entries) > MAX_DELTAS
        ):
            return None
        if entries[-len(chain.entries) :] != chain.entries:  # a file was lost or altered, or another's was added
            return None
        changed = changed_bytes = held = 0
        for role, model in snapshot.scoring.items():
            count = int(np.count_nonzero(model.stamps > chain.models[role].snapshot_rows))
            changed, held = changed + count, held + len(model.keys)
            changed_bytes += count * model.weight_record(dtype).itemsize
        return None if changed_bytes > _SMALL_OVERLAY_BYTES and changed > _MAX_CHANGED_SHARE * held else chain

    def _write(
        self, snapshot: Snapshot, version: int, chain: _Chain | None, structure_version: int, dtype: str
    ) -> _Chain:
        path, snapshots = listing.path_of(self._folder, version, is_snapshot=chain is None), snapshot.scoring
        with files.replacing(path) as file:
            if chain is None:
                snapshot.write(file, dtype)
            else:
                selections = {role: chain.models[role].selection(model) for role, model in snapshots.items()}
                delta.write(file, snapshot, dtype, (version, chain.checksum), selections)
        with open(path, "rb") as written:
            checksum = listing.checksum_of(written)
        entries = [*(chain.entries if chain else ()), listing.entry_at(self._folder, version, chain is None)]
        models = {}
        for role, model in snapshots.items():
            rows = model.totals["rows"]
            models[role] = _Published(chain.models[role].snapshot_rows if chain else rows, rows, model.keys)
        return _Chain(entries, checksum, dtype, structure_version, models)

    def _clean(self, entries: list[listing.FeedFile], keep: int) -> None:
        """A replica that has mapped a removed snapshot goes on serving it."""
        oldest_kept = [entry.version for entry in entries if entry.is_snapshot][-keep:][0]
        try:
            for entry in entries:
                if entry.version < oldest_kept:
                    system.remove(entry.path)
        except OSError as error:  # the new version is out all the same
            self._faults.report("write_errors", error)
