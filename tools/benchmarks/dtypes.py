"""int8 and int16 beside float32, the first release, Vowpal Wabbit, and the time of only moving their bytes."""

import contextlib
import pickle
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.floor import floor_job
from benchmarks.report import Report
from benchmarks.single_rows import vowpal_wabbit
from benchmarks.timing import seconds, stream
from benchmarks.workloads import criteo

JOBS = {"score": "int8", "score_many": "int8", "learn": "int16", "learn_many": "int16"}


@contextlib.contextmanager
def _timer(python: str | Path, folder: Path, *dtypes: str) -> Iterator[Callable[[str, str], float]]:
    """Each release runs in a process of its own, so both have their rows laid out alike."""
    program = Path(__file__).with_name("timed_calls.py")
    command = [python, "-I", program, folder / "rows.pickle", folder / "rows.csv", *dtypes]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def time(job: str, dtype: str) -> float:
            assert process.stdin and process.stdout
            print(job, dtype, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time


def run(report: Report) -> None:
    workload, table = criteo(report), []
    workload.write_csv(report.folder / "rows.csv")
    (report.folder / "rows.pickle").write_bytes(pickle.dumps((dict(workload.fields), workload.rows, workload.labels)))
    peer = vowpal_wabbit(workload) if report.has("Vowpal Wabbit", "vowpalwabbit") else {}
    if report.release is None:
        report.note("The first release is left out: give its Python with --release.")
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(_timer(sys.executable, report.folder, "int8", "int16"))
        first = None if report.release is None else stack.enter_context(_timer(report.release, report.folder))
        for job, dtype in JOBS.items():
            timers: dict[str, Callable[[], float]] = {name: partial(ours, job, name) for name in (dtype, "float32")}
            if first is not None:
                timers["the first release"] = partial(first, job, "float32")
            if job in peer:
                timers["Vowpal Wabbit, linear"] = partial(seconds, partial(stream, *peer[job]))
            if job.endswith("_many"):
                floor = floor_job(workload, report.folder, dtype, writes=job == "learn_many")
                timers[f"only moving the {dtype} weights"] = partial(seconds, floor)
            # Each runs twice in its turn, so that it meets the caches as it leaves them.
            rounds = range(report.size(5, 1))
            turns = [{name: min(time(), time()) for name, time in timers.items()} for _ in rounds]
            for name in timers:  # a ratio within one turn is the least touched by the machine's drift
                best = min(turn[name] for turn in turns) / len(workload.rows) * 1e6
                ratio = statistics.median(turn[name] / turn[dtype] for turn in turns)
                table.append([f"`{job}`", name, f"{best:.2f}", f"{ratio:.2f}"])
    report.table(f"An FFM on {workload.title}", ["call", "system", "µs a row", "times the narrow model"], table)
