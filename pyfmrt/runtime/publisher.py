"""Writes a model's versions to a feed: a snapshot, then deltas for as long as they are the better deal."""

from typing import NamedTuple

import numpy as np

from pyfmrt import files, modelfile
from pyfmrt.errors import ModelFileError
from pyfmrt.image import Image
from pyfmrt.runtime import delta, feed, system
from pyfmrt.runtime.problems import Problems

MOST_DELTAS = 100  # bounds what a new replica must read, and how long one waits after a gap
_MOST_CHANGED_SHARE = 0.25  # changed rows are each replica's own memory, where the snapshot is shared
_SMALL_OVERLAY_BYTES = 8 << 20


class _Chain(NamedTuple):
    """A snapshot and its deltas, and the model as of the last of them."""

    entries: list[feed.Entry]
    checksum: int
    dtype: str
    upheavals: int
    snapshot_rows: int
    rows: int
    keys: delta.Keys


class Publisher:
    def __init__(self, folder: str, problems: Problems) -> None:
        self._folder, self._problems = folder, problems
        self._chain: _Chain | None = None

    def publish(self, image: Image, upheavals: int, dtype: str, snapshot: bool, keep: int) -> int:
        """The new version. After an error the feed is as it was."""
        with (
            system.locked_folder(system.made_folder(self._folder), "another Runtime is using this folder"),
            files.reporting(self._folder, ModelFileError),
        ):
            system.remove_unfinished(self._folder)
            entries = feed.entries(self._folder)
            known = entries + (self._chain.entries if self._chain else [])
            version = max((entry.version for entry in known), default=0) + 1
            chain = None if snapshot else self._chain_to_extend(entries, image, upheavals, dtype)
            self._chain = self._write(image, version, chain, upheavals, dtype)
            self._clean(entries + self._chain.entries[-1:], keep)
        return version

    def _chain_to_extend(self, entries: list[feed.Entry], image: Image, upheavals: int, dtype: str) -> _Chain | None:
        chain = self._chain
        if chain is None or (chain.upheavals, chain.dtype) != (upheavals, dtype) or len(chain.entries) > MOST_DELTAS:
            return None
        if entries[-len(chain.entries) :] != chain.entries:  # a file was lost or altered, or another's was added
            return None
        changed = np.count_nonzero(image.stamps > chain.snapshot_rows)
        large = changed * image.weight_record(dtype).itemsize > _SMALL_OVERLAY_BYTES
        return None if large and changed > _MOST_CHANGED_SHARE * len(image.keys) else chain

    def _write(self, image: Image, version: int, chain: _Chain | None, upheavals: int, dtype: str) -> _Chain:
        path = feed.path_of(self._folder, version, is_snapshot=chain is None)
        with files.replacing(path) as file:
            if chain is None:
                modelfile.write(file, image, dtype)
            else:
                changed = np.flatnonzero(image.stamps > chain.rows)
                erased = chain.keys[~delta.among(chain.keys, image.keys)]
                delta.write(file, image, dtype, (version, chain.checksum), changed, erased)
        with open(path, "rb") as written:
            checksum = feed.checksum_of(written)
        entry, rows = feed.entry_at(self._folder, version, chain is None), image.totals["rows"]
        if chain is None:
            return _Chain([entry], checksum, dtype, upheavals, rows, rows, image.keys)
        return chain._replace(entries=[*chain.entries, entry], checksum=checksum, rows=rows, keys=image.keys)

    def _clean(self, entries: list[feed.Entry], keep: int) -> None:
        """A replica that has mapped a removed snapshot goes on serving it."""
        oldest_kept = [entry.version for entry in entries if entry.is_snapshot][-keep:][0]
        try:
            for entry in entries:
                if entry.version < oldest_kept:
                    system.remove(entry.path)
        except OSError as error:  # the new version is out all the same
            self._problems.report("write_errors", error)
