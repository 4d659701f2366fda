"""The part of a Runtime that writes feeds: publishing, its guard, and the way back."""

import contextlib
import os
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.passes import metrics
from pyfmrt.runtime import background
from pyfmrt.runtime.durable import Durable
from pyfmrt.runtime.feed import listing
from pyfmrt.runtime.feed.guard import Guard, is_calibrated
from pyfmrt.runtime.feed.ownership import learner_id
from pyfmrt.runtime.feed.publisher import Draft, Publisher
from pyfmrt.runtime.feed.rollback import learner_of
from pyfmrt.runtime.wire.records import pack
from pyfmrt.scorer import Scorer, describe, snapshot_of
from pyfmrt.switch._arrays import table_keys
from pyfmrt.table import layout
from pyfmrt.util import checks, files

_KEEP_ALL = 10**9
_HELD = (
    "{}: versions are held back, as the model scores the same rows over {:g} times higher or lower than the last "
    "hour's versions did. Call rollback(), or publish with max_shift=None if that is right"
)


class Publishing(Durable):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._publishing = threading.RLock()
        self._publishers: dict[str, Publisher] = {}
        self._version: int | None = None
        super().__init__(*arguments, **keywords)

    def _publisher(self, feed: files.PathArgument) -> Publisher:
        folder, state = os.path.realpath(files.path_text(feed)), os.path.realpath(self._checkpointer.folder.path)
        if folder in (state, self._state.options.events, self._state.options.outcomes):
            raise InputError("the feed needs a folder of its own, apart from the state, the events and the outcomes")
        if folder not in self._publishers:
            self._publishers[folder] = Publisher(folder, learner_id(state), self._faults)
        return self._publishers[folder]

    @contextlib.contextmanager
    def _publishing_to(self, feed: files.PathArgument) -> Iterator[Publisher]:
        self._check_open()  # a forked child must not wait for the lock
        with background.uninterrupted(), self._publishing:
            try:
                publisher = self._publisher(feed)
                publisher.claim(describe(self._state.model))
                yield publisher
            except ModelFileError as error:
                self._faults.report("write_errors", error)
                raise

    def publish(
        self,
        feed: files.PathArgument,
        dtype: str = "float32",
        snapshot: bool = False,
        keep: int = 3,
        *,
        max_shift: float | None = 3.0,
    ) -> int:
        """Writes the model, flushed or not, to the folder `feed`, and returns the new version.

        That is a delta where one will do, unless `snapshot` is set. `dtype` is as for `freeze`. The last `keep`
        snapshots stay, with their deltas. If scores have moved by more than the factor `max_shift`, the guard holds the
        version back and the last one is returned. None publishes regardless.
        """
        dtype, snapshot = checks.choice("dtype", dtype, layout.STORAGE_TYPES), checks.flag("snapshot", snapshot)
        keep = checks.whole_number("keep", keep, 1, _KEEP_ALL)
        max_shift = None if max_shift is None else checks.number("max_shift", max_shift, 1, 1e300)
        with self._publishing_to(feed) as publisher:
            self._version = version = self._publish(publisher, dtype, snapshot, keep, max_shift)
            return version

    def _facts(self) -> dict[str, Any]:
        """For a version's header. `origin` changes with the model, and `structure` with what may move its scores."""
        state, parts = self._state, describe(self._state.model)
        facts = {
            "time": self._watermark.clock(),
            "rows": parts.table.rows,
            "origin": zlib.crc32(pack([len(state.origins), state.origins[-1]])),
            "structure": zlib.crc32(pack([sorted(state.erasures.removed.values()), parts.settings.negative_rate])),
        }
        if self._batches is None:  # or they would tell of the rows
            facts |= {"erasures": state.join.next_chunk, "window": state.downsampler.window.count}
        return facts

    def _publish(
        self, publisher: Publisher, dtype: str, whole: bool, keep: int, max_shift: float | None, **extra: Any
    ) -> int:
        state, last = self._state, publisher.facts
        with contextlib.ExitStack() as stack:
            with self._lock:
                self._check_open()
                self._repeat_erasures()
                model, facts, window = state.model, self._facts() | extra, state.downsampler.window.rows()
                taken = stack.enter_context(snapshot_of(model, scoring_only=True))
                draft, binary = Draft(taken, state.structure_version, dtype, facts), state.downsampler.binary
                is_holding = publisher.guard is not None and publisher.guard.is_holding
                goes_on = last.get("origin") == facts["origin"] and (
                    is_holding or last.get("structure") == facts["structure"]
                )
                was_guarded = goes_on and last.get("guarded", False)
                if "window" in facts:  # the guard is armed by the rows that this model has scored, and no earlier one
                    scored = facts["window"]
                    facts["window"] = last.get("window", 0) if goes_on else scored if last else 0
                    own = window[max(len(window) - (scored - facts["window"]), 0) :]
                    facts.setdefault("guarded", was_guarded or is_calibrated(own, binary))
                rows = self._recent_rows()[0] if facts.get("guarded") else []
            guard = publisher.guard = (was_guarded and max_shift and publisher.guard) or Guard()
            is_checked = was_guarded and facts["rows"] != last.get("rows")
            guard.is_holding = bool(
                is_checked and max_shift and guard.shift(model, rows, max_shift, publisher.last_model) > max_shift
            )
            if guard.is_holding:
                self._faults.report("held_versions", _HELD.format(files.printable(publisher.folder), max_shift))
                return self._publish_erasures(publisher, guard)
            scores, labels, weights = window.astype(np.float64).T
            quality = metrics.summary(scores, labels, weights, binary)
            facts["metrics"] = {name: value for name, value in quality.items() if name != "rows"}
            version = publisher.publish(draft, whole or self._batches is not None, keep)  # a private step moves all
        guard.note(model, rows, facts["time"])
        return version

    def _publish_erasures(self, publisher: Publisher, guard: Guard) -> int:
        with self._lock:
            since, chunk = publisher.facts["erasures"], self._state.join.next_chunk
            keys = [key for key, (_, erased_at, _) in self._state.erasures.keys.items() if erased_at > since]
        if not keys or (last := publisher.last_version()) is None:
            return publisher.last_number
        before: Scorer = last.model()
        erased = np.unique(np.array(table_keys(keys, describe(before).settings.buckets or 0), np.uint64))
        facts = {"time": self._watermark.clock(), "erasures": chunk, "note": "erasures only"}
        version = publisher.publish_erasure(last, erased, facts)
        guard.rebase(before, publisher.last_model() or before)
        return version

    def rollback(self, feed: files.PathArgument, version: int) -> int:
        """Goes on from the weights and settings of `version`, and publishes them as a new version, which it returns.

        Forgotten tokens and removed fields stay out. Added fields, waiting impressions, step sizes and privacy spending
        stay as they are. A version from within a switch is refused.
        """
        version = checks.whole_number("version", version, 1, listing.MAX_VERSION)
        with self._publishing_to(feed) as publisher:
            try:
                found, facts = publisher.version(version)
            except ModelFileError as error:
                raise InputError(str(error)) from None
            if found.scorer.switch is not None:
                raise InputError(f"version {version} is from the middle of a switch: go back to one before or after it")
            parts = describe(found.model())
            with self._lock:
                self._check_open()
                present = describe(self._state.plain_model())
                model = learner_of(parts, present, list(zip(*self._recent_rows(), strict=True)))
                for name in (model.fields.keys() & self._state.erasures.removed.keys()) - present.schema.numbers.keys():
                    model.remove_field(name)
                self._state.check_model(model)
                self._install(model)
                self._state.recent.clear()  # they may be what went wrong
            self.flush()
            for other in self._publishers.values():
                other.guard = None
            extra = {"note": f"rollback to {version}", "guarded": facts.get("guarded", False)}
            self._version = new = self._publish(
                publisher, layout.DTYPES[parts.table.storage], True, _KEEP_ALL, None, **extra
            )
            return new

    def _close(self, *arguments: Any, **keywords: Any) -> None:
        try:
            super()._close(*arguments, **keywords)
        finally:
            for publisher in list(self._publishers.values()):
                publisher.close()
