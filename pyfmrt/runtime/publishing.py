"""The part of a Runtime that writes feeds."""

import os
import threading
from typing import Any

from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.runtime import background
from pyfmrt.runtime.durable import Durable
from pyfmrt.runtime.feed.ownership import learner_id
from pyfmrt.runtime.feed.publisher import Draft, Publisher
from pyfmrt.scorer import snapshot_of
from pyfmrt.table import layout
from pyfmrt.util import checks, files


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

    def publish(self, feed: files.PathArgument, dtype: str = "float32", snapshot: bool = False, keep: int = 3) -> int:
        """Writes the model as it is now to the folder `feed`, for replicas, and returns the new version.

        That is a delta where one will do, unless `snapshot` is set. `dtype` may also be "float16" or "int8".
        The last `keep` snapshots stay, with their deltas. Other threads go on scoring and learning meanwhile.
        """
        dtype, snapshot = checks.choice("dtype", dtype, layout.STORAGE_TYPES), checks.flag("snapshot", snapshot)
        snapshot |= self._batches is not None  # a private step moves every weight
        keep = checks.whole_number("keep", keep, 1, 10**9)
        self._check_open()  # a forked child must not wait for the lock
        with background.uninterrupted(), self._publishing:
            with self._lock:
                self._check_open()
                self._repeat_erasures()
                taken = snapshot_of(self._state.model, scoring_only=True)
                draft = Draft(taken, self._state.structure_version, dtype, {"time": self._watermark.clock()})
            try:
                with taken:
                    self._version = version = self._publisher(feed).publish(draft, snapshot, keep)
            except ModelFileError as error:
                self._faults.report("write_errors", error)
                raise
            return version

    def _close(self, *arguments: Any, **keywords: Any) -> None:
        try:
            super()._close(*arguments, **keywords)
        finally:
            for publisher in list(self._publishers.values()):
                publisher.close()
