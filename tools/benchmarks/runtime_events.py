"""What an impression costs the learner, from a worker's event file to the weights."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyfmrt
from benchmarks.report import Report
from benchmarks.timing import stream
from benchmarks.workloads import Workload, criteo
from pyfmrt.data.generated import FIELDS, AdLog

_WINDOW_ROUNDS = 2


class _Bidder:
    """A worker and a learner on a clock of their own, which moves on with each round."""

    def __init__(self, report: Report, name: str, model: pyfmrt.Model, workload: Workload, logs: bool) -> None:
        folder, self._workload, self._round = report.folder / name, workload, 0
        options: dict[str, Any] = {"events": folder / "events", "clock": lambda: time.time() + 1000 * self._round}
        outcomes = folder / "outcomes" if logs else None
        self.runtime = pyfmrt.Runtime(
            folder / "state", model, click_window=1000 * _WINDOW_ROUNDS - 500, outcomes=outcomes, **options
        )
        self.runtime.publish(folder / "feed")
        self._replica = partial(pyfmrt.Replica, folder / "feed", refresh_every=None, **options)

    def send(self) -> None:
        self._round += 1
        with self._replica() as replica:
            for number, (row, label) in enumerate(zip(self._workload.rows, self._workload.labels, strict=True)):
                replica.impression(f"{self._round}-{number}", row, score=replica.score(row))
                if label:
                    replica.click(f"{self._round}-{number}")

    def learn(self) -> None:
        self.runtime.poll()
        self.runtime.flush()


def _cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def _costs(report: Report, workload: Workload, kind: type[pyfmrt.Model]) -> list[str]:
    name, model = f"{kind.__name__}, {len(workload.fields)} fields, {workload.title}", workload.trained(kind)
    bidders = [_Bidder(report, f"{name} {logs}", model, workload, logs) for logs in (False, True)]
    plain, rounds = copy.deepcopy(model), []
    for _ in range(2 * _WINDOW_ROUNDS + report.size(5, 1)):
        seconds = [_cpu_seconds(partial(stream, plain.learn, workload.rows, workload.labels))]
        for bidder in bidders:
            bidder.send()
            seconds.append(_cpu_seconds(bidder.learn))
        rounds.append(seconds)
    for bidder in bidders:
        bidder.runtime.close()
    own, joined, logged = (statistics.median(column) for column in zip(*rounds[2 * _WINDOW_ROUNDS :], strict=True))
    return [name, f"{own / len(workload.rows) * 1e6:.2f}", f"{joined / own:.2f}", f"{logged / joined:.2f}"]


def run(report: Report) -> None:
    count, real = report.size(20_000, 200), criteo(report)
    workloads = [
        Workload(real.title, real.fields, real.rows[:count], real.labels[:count]),
        Workload("generated ad log", FIELDS, *AdLog().rows(count)),
    ]
    report.table(
        f"CPU time of `poll` and `flush` for each impression, with {count:,} in a round",
        ["model", "`Model.learn`, µs", "an impression, as a multiple", "with the outcome log, as a multiple of that"],
        [_costs(report, workload, kind) for workload in workloads for kind in (pyfmrt.FFM, pyfmrt.FM)],
    )
