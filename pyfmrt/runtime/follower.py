"""Builds a feed's versions as models. Each is immutable: a mapped snapshot, and the changes since on top."""

import time
from typing import BinaryIO, NamedTuple

from pyfmrt import layout, modelfile
from pyfmrt.errors import ModelFileError
from pyfmrt.image import Parts, patched_table
from pyfmrt.model import Model, assembled
from pyfmrt.runtime import delta, feed
from pyfmrt.runtime.feed import Entry
from pyfmrt.runtime.hostcopy import HostCopy
from pyfmrt.runtime.problems import Problems

_COSTLY_BYTES = 16 << 20  # a damaged snapshot this large is not read again at every refresh
_RETRY_SECONDS = 30


class Snapshot(NamedTuple):
    entry: Entry
    checksum: int
    parts: Parts
    copy: HostCopy | None


class Version(NamedTuple):
    entry: Entry
    checksum: int
    snapshot: Snapshot
    changes: delta.Changes | None
    parts: Parts  # its table is the snapshot's, without the changes
    totals: dict[str, float]

    @property
    def number(self) -> int:
        return self.entry.version

    def model(self) -> Model:
        if self.changes is None:
            return assembled(self.parts)
        return assembled(self.parts._replace(table=patched_table(self.parts.table, *self.changes, self.totals)))


def _first_version(snapshot: Snapshot) -> Version:
    return Version(snapshot.entry, snapshot.checksum, snapshot, None, snapshot.parts, snapshot.parts.table.totals)


def _read_delta(entry: Entry, parent: Version) -> Version:
    with modelfile.opened(entry.path) as file:
        number, parent_checksum, header, changes = delta.read(file)
        settings, schema, table, _ = parent.parts
        if (number, parent_checksum) != (entry.version, parent.checksum):
            raise ModelFileError(f"it does not follow from the version {parent.number} that this replica has")
        fits = header.settings == settings and header.dtype == layout.DTYPES[table.storage]
        if not fits or header.schema.fields[: len(schema)] != schema.fields:
            raise ModelFileError("its settings or fields do not fit its snapshot")
        changes = changes if parent.changes is None else parent.changes.then(changes)
        parts = Parts(settings, header.schema, table, header.metadata)
        return Version(entry, feed.checksum_of(file), parent.snapshot, changes, parts, header.totals)


def _checksum_at(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return feed.checksum_of(file)
    except OSError:
        return None


def _supersedes(entry: Entry, current: Version) -> bool:
    """A lower number in a later file, with the current one gone, means that the feed was begun afresh."""
    if entry.version >= current.number:
        return True
    return entry.modified > current.entry.modified and _checksum_at(current.entry.path) is None


class Follower:
    """Reports each file that could not be used."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._refused: dict[Entry, tuple[str, float]] = {}  # the cause, and when to try again

    def newest(self, entries: list[Entry], current: Version | None) -> Version | None:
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

    def exactly(self, number: int, entries: list[Entry], current: Version | None) -> Version:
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

    def _built(self, entries: list[Entry], above: int, mapped: Snapshot | None) -> Version | None:
        """From the newest sound snapshot with a version above this one."""
        for entry in reversed(entries):
            if not entry.is_snapshot or entry.version <= above:
                continue
            if mapped and (entry.version, _checksum_at(entry.path)) == (mapped.entry.version, mapped.checksum):
                return self._extended(_first_version(mapped), entries)
            if snapshot := self._try_snapshot(entry):
                return self._extended(_first_version(snapshot), entries)
        return None

    def _extended(self, version: Version, entries: list[Entry]) -> Version:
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
        self._problems.report("feed_errors", cause)

    def _try_snapshot(self, entry: Entry) -> Snapshot | None:
        now = time.monotonic()
        self._refused = {refused: why for refused, why in self._refused.items() if why[1] > now}
        if entry in self._refused:
            self._report(self._refused[entry][0])
            return None
        try:
            with modelfile.opened(entry.path) as file:
                modelfile.read_header(file, verify=False)  # a file that is still arriving is not worth copying
                return self._mapped(entry, file)
        except ModelFileError as error:
            if entry.size > _COSTLY_BYTES:
                self._refused[entry] = (str(error), now + _RETRY_SECONDS)
            self._report(error)
            return None

    def _mapped(self, entry: Entry, source: BinaryIO) -> Snapshot:
        try:
            copy = HostCopy(source, entry.version)
        except ModelFileError as error:
            self._problems.report("write_errors", f"the feed's own snapshot is mapped, for want of a copy: {error}")
            return Snapshot(entry, feed.checksum_of(source), modelfile.read(source, mapped=True), None)
        try:
            with open(copy.path, "rb") as file:
                return Snapshot(entry, feed.checksum_of(file), modelfile.read(file, mapped=True), copy)
        except BaseException:
            copy.release()
            raise
