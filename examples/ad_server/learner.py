"""The one process that learns: it takes in the workers' events, and publishes what they teach."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import pyfmrt

FIELDS = {"site": "categorical", "user": "categorical", "device": "categorical", "ad": "categorical"}
ROUND_SECONDS = 0.25  # short, to be watched; a real learner would publish about once a minute


def open_runtime(folder: Path, click_window: float) -> pyfmrt.Runtime:
    initial = pyfmrt.FFM(FIELDS, max_features=1_000_000, min_count=2, on_unknown_field="error")
    return pyfmrt.Runtime(folder / "state", initial, click_window=click_window, events=folder / "events")


def learn_until(stopped: Callable[[], bool], runtime: pyfmrt.Runtime, feed: Path) -> None:
    unpublished = 0
    while not stopped():
        time.sleep(ROUND_SECONDS)
        with contextlib.suppress(pyfmrt.ModelFileError):  # a full disk is logged, and the next round tries again
            unpublished += runtime.poll()
            runtime.flush()
            if unpublished:
                runtime.publish(feed)
                unpublished = 0
