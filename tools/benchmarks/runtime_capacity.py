"""A learner with default settings under 20,000 generated impressions a second, on a simulated clock."""

import itertools
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import numpy as np

import pyfmrt
from benchmarks.report import Report
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.runtime.events import folder_sink
from pyfmrt.runtime.wire import frames
from pyfmrt.runtime.wire.records import pack

_ID_PLACE, _TIME_PLACE = 4, 13  # in a packed event whose id has 8 bytes


class _Traffic:
    """One second's events, as a worker writes them. Only their ids and times change, so that making them is cheap."""

    def __init__(self, rate: int) -> None:
        rows, labels = AdLog().rows(rate)
        events = [pack([1, bytes(8), 0.5, pack(row), 1, 0.1, 1]) for row in rows]
        events += [pack([2, bytes(8), 0.5])] * sum(labels)
        self._rate, self._numbers = rate, np.concatenate([np.arange(rate), np.flatnonzero(labels)])
        self._starts = np.cumsum([0, *map(len, events)])
        self._bytes = np.frombuffer(bytearray(b"".join(events)), np.uint8)

    def write(self, folder: Path, second: int) -> None:
        ids, times = self._numbers + second * self._rate, second + self._numbers / self._rate
        for place, values in ((_ID_PLACE, ids.astype(">u8")), (_TIME_PLACE, times.astype(">f8"))):
            self._bytes[self._starts[:-1, None] + place + np.arange(8)] = values.view(np.uint8).reshape(-1, 8)
        ends = [*self._starts[:-1:400], self._starts[-1]]  # a block for every 20 ms
        with open(folder / folder_sink.new_name(), "wb") as file:
            for start, end in itertools.pairwise(ends):
                file.write(frames.framed(pack([0, self._bytes[start:end].tobytes(), None, True]), 0))


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _measure(folder: Path, rate: int, seconds: int) -> list[str]:
    traffic, now, spent = _Traffic(rate), [0], 0.0
    with pyfmrt.Runtime(
        folder / "state", pyfmrt.FFM(FIELDS), events=folder / "events", clock=lambda: now[0]
    ) as runtime:
        before = _peak_megabytes()
        for second in range(seconds):
            start = time.thread_time()
            traffic.write(folder / "events", second)
            spent += time.thread_time() - start
            now[0] = second + 1
            if now[0] % 10 == 0:
                runtime.poll()
        runtime.checkpoint()
        stats = runtime.stats()
    disk = sum(path.stat().st_size for path in (folder / "state").iterdir())
    counts = [stats[name] for name in ("impressions", "waiting", "rows", "dropped_impressions")]
    cores = (time.process_time() - spent) / seconds
    return [
        *(f"{count:,}" for count in counts),
        f"{_peak_megabytes() - before:,.0f}",
        f"{disk / 1e6:,.0f}",
        f"{cores:.1%}",
    ]


def run(report: Report) -> None:
    rate, seconds = report.size(20_000, 20), report.size(1300, 700)
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that the peak is its own
        result = pool.apply(_measure, (report.folder, rate, seconds))
    report.table(
        f"{rate:,} impressions a second for {seconds:,} s, with a window of 600 s",
        ["impressions", "waiting", "learned", "dropped", "peak memory, MB", "state folder, MB", "of one core"],
        [result],
    )
