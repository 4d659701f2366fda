"""Writes a model's versions to a feed: a snapshot, then deltas for as long as they are the better deal."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import delta, listing
from pyfmrt.runtime.feed.follower import Follower, Version
from pyfmrt.runtime.feed.guard import Guard
from pyfmrt.runtime.feed.listing import FeedFile
from pyfmrt.runtime.feed.ownership import check_owner
from pyfmrt.schema import Field
from pyfmrt.scorer import Scorer, Snapshot
from pyfmrt.storage.header import Header
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.table import layout
from pyfmrt.util import files

MAX_DELTAS = 100  # bounds what a new replica must read, and how long one waits after a gap
_MAX_CHANGED_SHARE = 0.25  # changed rows are each replica's own memory, where the snapshot is shared
_SMALL_OVERLAY_BYTES = 8 << 20


class Draft(NamedTuple):
    """What is to become a version."""

    snapshot: Snapshot
    structure_version: int
    dtype: str
    facts: dict[str, Any]  # for its header


class _Published(NamedTuple):
    """One model, as replicas have it."""

    snapshot_position: tuple[int, ...]
    position: tuple[int, ...]
    overlay: int  # at least the number of ids that have changed since the snapshot
    fields: tuple[Field, ...]


class _Chain(NamedTuple):
    """A snapshot and its deltas, and the models as of the last of them."""

    entries: list[FeedFile]
    checksum: int
    dtype: str
    structure_version: int
    models: dict[str, _Published]  # by role

    def can_grow(self, entries: list[FeedFile], draft: Draft) -> bool:
        return (
            (self.structure_version, self.dtype) == (draft.structure_version, draft.dtype)
            and len(self.entries) <= MAX_DELTAS
            and entries[-len(self.entries) :] == self.entries  # or a file was lost or altered, or another's was added
        )


class Publisher:
    """Holds the feed's lock from its first version until `close`, which keeps out a copy of the same learner."""

    def __init__(self, folder: str, learner: str, faults: FaultLog) -> None:
        self.folder, self._learner, self._faults = folder, learner, faults
        self.guard: Guard | None = None
        self._chain: _Chain | None = None
        self._lock: system.Handle | None = None
        self._last: Version | None = None  # kept only while versions are held back
        self._entries: list[FeedFile] = []
        self.facts: dict[str, Any] = {}  # of the last version

    def close(self) -> None:
        if self._lock is not None:
            self._lock.unlock()
            self._lock = None

    def claim(self, model: ModelParts) -> None:
        """Comes before each of the other calls. Raises if the feed is another learner's."""
        with files.reporting(self.folder, ModelFileError):
            self._entries = entries = listing.entries(self.folder)
            if self._lock is None or self._chain is None or entries[-1:] != self._chain.entries[-1:]:
                self.close()  # the folder may have been made anew
                self.facts = check_owner(self.folder, entries, self._learner, model)
                self._lock = system.locked_folder(system.made_folder(self.folder), "another Runtime is using this feed")
                system.remove_unfinished(self.folder)

    @property
    def last_number(self) -> int:
        return self._entries[-1].version if self._entries else 0

    def last_version(self) -> Version | None:
        """As a replica has it. None if it cannot be read."""
        self._last = Follower(FaultLog("feed_errors", "write_errors")).newest(self._entries, self._last)
        return self._last if self._last is not None and self._last.number == self.last_number else None

    def last_model(self) -> Scorer | None:
        return None if (last := self.last_version()) is None else last.model()

    def version(self, number: int) -> tuple[Version, dict[str, Any]]:
        """And its facts."""
        found = Follower(FaultLog("feed_errors", "write_errors")).exactly(number, self._entries, None)
        with listing.header_of(found.entry) as stored:
            return found, dict(stored.get("feed", {}))

    def publish_erasure(self, last: Version, keys: delta.Keys, facts: dict[str, Any]) -> int:
        """The last version again, without these keys. Returns its own number if it has none of them."""
        selections = {}
        for role, (settings, schema, table, metadata) in last.scorer.models.items():
            erased, dtype = keys[table.holds(keys)], layout.DTYPES[table.storage]
            header = Header(settings, schema, table.totals, dtype, False, table.count - len(erased), metadata)
            selections[role] = delta.Selection(header, erased)
        if not any(len(selection.erased) for selection in selections.values()):
            return last.number
        with listing.header_of(last.entry) as stored:
            switch, lineage = stored.get("switch"), (last.number + 1, last.checksum)
        write = partial(delta.write, selections=selections, switch=switch, lineage=lineage)
        with files.reporting(self.folder, ModelFileError):
            entry, checksum = self._write(self._next_version(self._entries), False, write, {**self.facts, **facts})
        if (chain := self._chain) is not None:
            self._chain = chain._replace(entries=[*chain.entries, entry], checksum=checksum)
        self._entries.append(entry)
        return entry.version

    def publish(self, draft: Draft, whole: bool, keep: int) -> int:
        """The new version. After an error, replicas have either all of it or nothing."""
        entries, chain, self._last = self._entries, self._chain, None
        version = self._next_version(entries)
        grows = not whole and chain is not None and chain.can_grow(entries, draft)
        with files.reporting(self.folder, ModelFileError):
            self._chain = (chain and grows and self._write_delta(draft, version, chain)) or self._write_snapshot(
                draft, version
            )
        self._clean(entries + self._chain.entries[-1:], keep)
        return version

    def _next_version(self, entries: list[FeedFile]) -> int:
        known = entries + (self._chain.entries if self._chain else [])
        if (last := max((entry.version for entry in known), default=0)) >= listing.MAX_VERSION:
            raise ModelFileError(f"{files.printable(self.folder)}: a file has the last version number there is")
        return last + 1

    def _write_snapshot(self, draft: Draft, version: int) -> _Chain:
        entry, checksum = self._write(version, True, partial(draft.snapshot.write, dtype=draft.dtype), draft.facts)
        models = {
            role: _Published(model.position, model.position, 0, model.schema.fields)
            for role, model in draft.snapshot.scoring.items()
        }
        return _Chain([entry], checksum, draft.dtype, draft.structure_version, models)

    def _write_delta(self, draft: Draft, version: int, chain: _Chain) -> _Chain | None:
        """None if a snapshot is the better deal."""
        selections, models = {}, {}
        for role, model in draft.snapshot.scoring.items():
            start, last, overlay, fields = chain.models[role]
            # A delta can add fields, and cannot change one, as learning a vector's length does.
            if model.schema.fields[: len(fields)] != fields or (erased := model.erased_since(last)) is None:
                return None
            changed = model.changed_since(last)
            overlay += len(changed.keys)
            features, row_bytes = changed.header().features, model.weight_record(chain.dtype).itemsize
            limit = max(_SMALL_OVERLAY_BYTES / row_bytes, _MAX_CHANGED_SHARE * features)
            if overlay > limit and (overlay := len(model.changed_since(start).keys)) > limit:
                return None
            selections[role] = delta.Selection(changed.header(chain.dtype), erased, changed)
            models[role] = _Published(start, model.position, overlay, model.schema.fields)
        switch, lineage = draft.snapshot.summary, (version, chain.checksum)
        write = partial(delta.write, selections=selections, switch=switch, lineage=lineage)
        entry, checksum = self._write(version, False, write, draft.facts)
        return chain._replace(entries=[*chain.entries, entry], checksum=checksum, models=models)

    def _write(
        self, version: int, is_snapshot: bool, write: Callable[..., None], facts: dict[str, Any]
    ) -> tuple[FeedFile, int]:
        path = listing.path_of(self.folder, version, is_snapshot)
        with files.replacing(path) as file:
            write(file, feed={"learner": self._learner, **facts})
        self.facts = facts
        with open(path, "rb") as written:
            return listing.entry_at(self.folder, version, is_snapshot), listing.checksum_of(written)

    def _clean(self, entries: list[FeedFile], keep: int) -> None:
        """A replica that has mapped a removed snapshot goes on serving it."""
        oldest_kept = [entry.version for entry in entries if entry.is_snapshot][-keep:][0]
        try:
            for entry in entries:
                if entry.version < oldest_kept:
                    system.remove(entry.path)
        except OSError as error:  # the new version is out all the same
            self._faults.report("write_errors", error)
