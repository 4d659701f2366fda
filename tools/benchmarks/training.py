"""Epochs, and a text file to a model, beside xLearn and libffm."""

import sys
from functools import partial
from pathlib import Path

import pyfmrt
from benchmarks import timing
from benchmarks.programs import launch, launch_peer, peer_commands
from benchmarks.report import Report
from benchmarks.workloads import criteo


def _epochs(report: Report, path: Path, rows: int) -> None:
    data, table = pyfmrt.read(path, "libffm").load(), []
    for kind, k in ((pyfmrt.FFM, 4), (pyfmrt.FM, 16)):
        dtypes, title = ["int16"] * (kind is pyfmrt.FFM) + ["float32"], f"{kind.__name__}, k = {k}"
        ours = {f"pyfmrt, {dtype}": partial(kind(data.fields, k=k, dtype=dtype).fit, data) for dtype in dtypes}
        peers = peer_commands(kind.__name__.lower(), k, 2, path, report.folder / "model")
        turns = [
            timing.fastest(ours, 1)
            | {name: launch_peer(command, path).last_epoch_seconds for name, command in peers.items()}
            for _ in range(report.size(3, 1))
        ]
        seconds = {name: min(turn[name] for turn in turns) for name in turns[0]}
        for name, time in seconds.items():
            table.append([title, name, f"{time / rows * 1e6:.2f}", f"{time / seconds[next(iter(ours))]:.1f}"])
    report.table(f"The second of two epochs, of {rows:,} rows", ["model", "system", "µs a row", "times ours"], table)


def _text_to_model(report: Report, path: Path, rows: int) -> None:
    output = report.folder / "model"
    train = [sys.executable, "-m", "pyfmrt", "train", str(path), "-o", str(output)]
    runs = {
        "pyfmrt, int16": launch([*train, "--dtype", "int16"]),
        "pyfmrt, int16, `--threads 2`": launch([*train, "--dtype", "int16", "--threads", "2"]),
        "pyfmrt, float32": launch(train),
    }
    runs |= {name: launch_peer(command, path) for name, command in peer_commands("ffm", 4, 1, path, output).items()}
    ours = runs["pyfmrt, int16"]
    report.table(
        f"A libffm text file of {rows:,} rows to a saved FFM, one epoch",
        ["system", "seconds", "times ours", "peak MB", "times ours"],
        [
            [name, f"{time:.1f}", f"{time / ours.seconds:.1f}", f"{peak / 1e6:.0f}", f"{peak / ours.peak_bytes:.1f}"]
            for name, (time, peak, _) in runs.items()
        ],
    )


def run(report: Report) -> None:
    workload = criteo(report)
    report.note(f"On {workload.title}, several times over.")
    for measure, times in ((_epochs, 5), (_text_to_model, 20)):
        measure(report, workload.write_libffm(report.folder / "rows.ffm", times), times * len(workload.rows))
