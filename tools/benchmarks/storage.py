"""File sizes beside libffm's, and one mapped model under several workers."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pyfmrt
from benchmarks.programs import launch_peer, peer_commands
from benchmarks.report import Report
from benchmarks.timing import fastest
from benchmarks.workloads import criteo

_WORKERS = 4
_WORKER = """
import csv, sys, pyfmrt
if len(sys.argv) > 1:
    model = pyfmrt.load(sys.argv[1], mmap=True)
    with open(sys.argv[2]) as file:
        for row in csv.DictReader(file):
            del row["label"]
            model.score(row)
print(flush=True)
sys.stdin.read()
"""


def _workers_memory(*arguments: Path) -> int:
    """Their proportional set sizes together, in which a shared page counts once."""
    command = [sys.executable, "-c", _WORKER, *map(str, arguments)]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(_WORKERS)]
    for worker in workers:
        if not (worker.stdout and worker.stdout.readline()):
            raise RuntimeError("a worker failed")
    rollups = [Path(f"/proc/{worker.pid}/smaps_rollup").read_text().split() for worker in workers]
    for worker in workers:
        worker.communicate()
    return sum(1024 * int(words[words.index("Pss:") + 1]) for words in rollups)


def run(report: Report) -> None:
    workload, test = criteo(report), criteo(report, "test")
    model, text, theirs = workload.trained(), workload.write_libffm(report.folder / "rows.ffm"), report.folder / "peer"
    if command := peer_commands("ffm", 4, 1, text, theirs).get("libffm"):
        launch_peer(command, text)
    # Without the program: its file is a 13-byte header, then a float32 weight and sum for each parameter.
    libffm_size = theirs.stat().st_size if command else 13 + model.n_features * len(model.fields) * 4 * 8
    table = []
    for name in ("learning", "float32", "float16", "int8"):
        stored, path = model if name == "learning" else model.freeze(name), report.folder / name
        stored.save(path)
        size, loss = path.stat().st_size, pyfmrt.evaluate(stored, test.rows, test.labels)["logloss"]
        opening = fastest({str(full): partial(pyfmrt.load, path, not full, full) for full in (True, False)}, 3)
        times = (f"{time * 1000:.1f}" for time in opening.values())
        table.append([name, f"{size / 1e6:.1f}", f"{libffm_size / size:.1f}", f"{loss:.5f}", *times])
    report.table(
        f"An FFM of {model.n_features:,} ids, from {workload.title}",
        ["weights", "MB", "libffm's size over ours", "test log loss", "ms to load", "ms to map, unverified"],
        table,
    )
    if sys.platform == "linux":
        workload.write_csv(rows := report.folder / "rows.csv")
        size = (path := report.folder / "float32").stat().st_size
        extra = _workers_memory(path, rows) - _workers_memory()
        report.note(
            f"{_WORKERS} workers that have each scored every id of the mapped float32 file hold {extra / 1e6:.0f} MB "
            f"together beyond bare interpreters (PSS): {extra / size:.2f} times the file."
        )
