"""Builds a feed's versions as models. Each is immutable: a mapped snapshot, and the changes since on top."""

import os
import time
from functools import partial
from typing import NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.loading import ScorerParts, check_header, read_parts, restore
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import delta, listing
from pyfmrt.runtime.feed.listing import FeedFile
from pyfmrt.scorer import Scorer
from pyfmrt.storage import mapping, modelfile
from pyfmrt.storage._reader import DeltaRows
from pyfmrt.storage.header import Header
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import switchfile
from pyfmrt.table import layout

_COSTLY_BYTES = 16 << 20  # a damaged snapshot this large is not read again at every refresh
_RETRY_SECONDS = 30


class MappedSnapshot(NamedTuple):
    entry: FeedFile
    checksum: int
    scorer: ScorerParts


class Version(NamedTuple):
    entry: FeedFile
    checksum: int
    snapshot: MappedSnapshot
    scorer: ScorerParts

    @property
    def number(self) -> int:
        return self.entry.version

    @property
    def patched_ids(self) -> int:
        return sum(model.table.patched_ids for model in self.scorer.models.values())

    def model(self) -> Scorer:
        return restore(self.scorer)


def _first_version(snapshot: MappedSnapshot) -> Version:
    return Version(snapshot.entry, snapshot.checksum, snapshot, snapshot.scorer)


def _updated(model: ModelParts, header: Header, changes: DeltaRows) -> ModelParts:
    fits = header.settings == model.settings and header.dtype == layout.DTYPES[model.table.storage]
    if not fits or header.schema.fields[: len(model.schema)] != model.schema.fields:
        raise ModelFileError("its settings or fields do not fit its snapshot")
    table = changes.laid_over(model.table)
    table.totals = header.totals
    return ModelParts(model.settings, header.schema, table, header.metadata)


def _read_delta(entry: FeedFile, parent: Version) -> Version:
    with modelfile.opened(entry.path) as file:
        number, parent_checksum, headers, changes, summary = delta.read(file)
        if (number, parent_checksum) != (entry.version, parent.checksum):
            raise ModelFileError(f"it does not follow from the version {parent.number} that this replica has")
        if headers.keys() != parent.scorer.models.keys():
            raise ModelFileError("its models are not those of its snapshot")
        models = {role: _updated(model, headers[role], changes[role]) for role, model in parent.scorer.models.items()}
        switch = None if summary is None else switchfile.scoring_state(summary, models)
        if switch is not None and switch.models.keys() != models.keys():
            raise ModelFileError("its phase is not that of its snapshot")
        return Version(entry, listing.checksum_of(file), parent.snapshot, ScorerParts(models, switch))


def _checksum_at(path: str) -> int | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return listing.checksum_of(file)
    except OSError:
        return None


def _supersedes(entry: FeedFile, current: Version) -> bool:
    """A lower number in a later file, with the current one gone, means that the feed was begun afresh."""
    if entry.version >= current.number:
        return True
    return entry.modified > current.entry.modified and _checksum_at(current.entry.path) is None


class Follower:
    """Reports each file that could not be used."""

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self._refused: dict[FeedFile, tuple[str, float]] = {}  # the cause, and when to try again

    def newest(self, entries: list[FeedFile], current: Version | None) -> Version | None:
        """The latest version that can be built, which may be `current`."""
        if current is None:
            return self._built(entries, 0, None)
        if _checksum_at(current.entry.path) == current.checksum:
            return self._built(entries, current.number, None) or self._extended(current, entries)
        # The current version's file was cleaned away, is being copied again, or has given way to another model's.
        if not any(_supersedes(entry, current) for entry in entries):
            return current
        found = self._built(entries, 0, current.snapshot)
        if found is not None and found.number > current.number:
            return found
        following = self._extended(current, entries)
        if following is current and found and found.checksum != current.checksum and _supersedes(found.entry, current):
            return found
        return following

    def exactly(self, number: int, entries: list[FeedFile], current: Version | None) -> Version:
        if current is not None and current.number == number:
            return current
        entries = [entry for entry in entries if entry.version <= number]
        if current is not None and current.number < number:
            found = self.newest(entries, current)
        else:
            found = self._built(entries, 0, None if current is None else current.snapshot)
        if found is None or found.number != number:
            raise ModelFileError(f"version {number} is not in the feed, or a file that it needs is missing or damaged")
        return found

    def _built(self, entries: list[FeedFile], above: int, mapped: MappedSnapshot | None) -> Version | None:
        """From the newest sound snapshot with a version above this one."""
        for entry in reversed(entries):
            if not entry.is_snapshot or entry.version <= above:
                continue
            if mapped and (entry.version, _checksum_at(entry.path)) == (mapped.entry.version, mapped.checksum):
                return self._extended(_first_version(mapped), entries)
            if snapshot := self._try_snapshot(entry):
                return self._extended(_first_version(snapshot), entries)
        return None

    def _extended(self, version: Version, entries: list[FeedFile]) -> Version:
        for entry in entries:
            if entry.is_snapshot or entry.version <= version.number:
                continue
            if entry.version > version.number + 1:
                if not any(other.version == version.number + 1 for other in entries):
                    self._report(f"version {version.number + 1} is missing from the feed: waiting for it or a snapshot")
                break
            try:
                version = _read_delta(entry, version)
            except ModelFileError as error:
                self._report(error)
                break
        return version

    def _report(self, cause: object) -> None:
        self._faults.report("feed_errors", cause)

    def _try_snapshot(self, entry: FeedFile) -> MappedSnapshot | None:
        now = time.monotonic()
        self._refused = {refused: why for refused, why in self._refused.items() if why[1] > now}
        if entry in self._refused:
            self._report(self._refused[entry][0])
            return None
        try:
            with modelfile.opened(entry.path) as file:
                check_header(file)  # a file that is still arriving is not worth copying
                with mapping.shared(file, partial(self._faults.report, "write_errors")) as copy:
                    return MappedSnapshot(entry, listing.checksum_of(copy), read_parts(copy, mapped=True))
        except ModelFileError as error:
            if entry.size > _COSTLY_BYTES:
                self._refused[entry] = (str(error), now + _RETRY_SECONDS)
            self._report(error)
            return None
