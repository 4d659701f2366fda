"""Resident memory while ever-new ids stream through a model with `max_features`."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import pyfmrt
from benchmarks.report import Report

_FIELDS = ("user", "page", "ad", "site")
_BLOCK = 10_000
_STATM = "/proc/self/statm"


def _resident_bytes() -> int:
    with open(_STATM) as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _stream(rows: int, cap: int) -> list[str]:
    """Each generated row has a user never seen before, a page that lasts ten rows, and a skewed ad and site."""
    model, random, sizes = pyfmrt.FFM(_FIELDS, max_features=cap), np.random.default_rng(0), []
    for first in range(0, rows, _BLOCK):
        users = np.arange(first, first + _BLOCK)
        columns = [users, users // 10, *(1000 ** random.random((2, _BLOCK))).astype(int)]
        tokens = zip(*(column.tolist() for column in columns), strict=True)
        for row, click in zip(tokens, itertools.cycle([0, 0, 1])):
            model.learn(dict(zip(_FIELDS, row, strict=True)), click)
        if model.n_features == cap:
            sizes.append(_resident_bytes())
    megabytes = (f"{size / 1e6:.1f}" for size in (sizes[0], max(sizes), sizes[-1]))
    return [f"{cap:,}", f"{model.stats()['evictions']:,}", *megabytes, f"{max(sizes) / min(sizes) - 1:.1%}"]


def run(report: Report) -> None:
    if not os.path.exists(_STATM):
        report.note("This section reads /proc, which this system lacks.")
        return
    rows = report.size(20_000_000, 100_000)
    # A new process, so that memory from other sections does not make the growth look small.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(_stream, rows, rows // 20).result()
    report.table(
        f"Resident memory over {rows:,} rows, read every {_BLOCK:,} once the cap is reached",
        ["`max_features`", "evictions", "at the cap, MB", "highest, MB", "at the end, MB", "highest over lowest"],
        [result],
    )
