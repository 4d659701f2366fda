"""What the supervisor tells its children."""

import os
from typing import Any, NamedTuple

DRAIN_SECONDS = 5  # for which a worker that is stopping finishes its requests
VARIABLE = "PYFMRT_CHILD"  # of the environment, in which a child gets its Config


class Config(NamedTuple):
    folder: str  # of this run, for the processes' own use
    feed: str
    workers: int
    events: str | None = None
    state: str | None = None  # None without a learner
    initial: str | None = None
    options: dict[str, Any] | None = None  # of the Runtime
    publish_every: float = 10.0
    max_shift: float | None = 3.0

    @property
    def learner_address(self) -> str:
        return os.path.join(self.folder, "learner")
