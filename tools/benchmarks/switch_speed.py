"""What a SpaceSwitch costs in time and memory. docs/performance.md has the results."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import pyfmrt
from benchmarks import switch_cases as cases
from benchmarks.report import Report
from benchmarks.switch_cases import Row, Stream
from benchmarks.timing import medians, seconds
from pyfmrt.model import from_parts

_ROWS = 4000
_CANDIDATES = 500


def _score_each(score: Callable[[Row], float], rows: list[Row]) -> None:
    for row in rows:
        score(row)


def _learn_each(learn: Callable[[Row, int], float], rows: list[Row], labels: list[int]) -> None:
    for row, label in zip(rows, labels, strict=True):
        learn(row, label)


def _auctions(scorer: Any, contexts: list[Row], prepared: Any) -> None:
    for context in contexts:
        scorer.score_candidates(context, prepared)


def _ratios(stream: Stream, names: list[str], kind: type[pyfmrt.Model], k: int, rounds: int) -> Iterator[list[str]]:
    """The rows of every phase are built alike, so that they lie alike in memory."""
    change, model, labels = cases.rekeyed(stream, names), kind(stream.fields, k=k), stream.labels[-_ROWS:]
    model.learn_many(stream.rows, stream.labels)
    old = [dict(row.items()) for row in stream.rows[-_ROWS:]]
    arriving = dict(zip(names, (f"new_{name}" for name in names), strict=True))
    both = [row | {arriving[name]: row.get(name) for name in names} for row in old]
    new = [{name: value for name, value in row.items() if name not in names} for row in both]
    overlap = pyfmrt.SpaceSwitch(copy.deepcopy(model), change.retiring, change.arriving)
    overlap.learn_many(both + both, labels + labels)
    pair = copy.deepcopy(overlap)
    pair.cut_over()  # it learns nothing while scoring is timed, so both of its models are scored
    finished = copy.deepcopy(pair).finish()
    phases: dict[str, Any] = {"plain": (model, old), "overlap": (overlap, both), "pair": (pair, new)}
    phases["finished"] = finished, new
    offered = [name for name in stream.fields if name not in names][-3:]
    jobs: dict[str, dict[str, Callable[[], object]]] = {}
    for phase, (scorer, rows) in phases.items():
        prepared = scorer.prepare([{name: row.get(name) for name in offered} for row in rows[:_CANDIDATES]])
        for call, job in (
            ("score", partial(_score_each, scorer.score, rows)),
            ("score_many", partial(scorer.score_many, rows)),
            ("score_candidates", partial(_auctions, scorer, rows[:100], prepared)),
            ("learn", partial(_learn_each, scorer.learn, rows, labels)),
        ):
            jobs.setdefault(call, {})[phase] = job
    for call, by_phase in jobs.items():
        plain, *others = medians(by_phase, rounds).values()
        yield [f"`{call}`", *(f"{other / plain:.2f}" for other in others)]


def _pauses(stream: Stream, names: list[str]) -> list[str]:
    change, model = cases.rekeyed(stream, names), pyfmrt.FFM(stream.fields)
    model.learn_many(stream.rows, stream.labels)
    rows = [(row | change.values(row, 0), label) for row, label in zip(stream.rows[:5000], stream.labels, strict=False)]
    start = time.perf_counter()
    switch = pyfmrt.SpaceSwitch(model, change.retiring, change.arriving)
    times = [time.perf_counter() - start, max(seconds(partial(switch.learn, *row)) for row in rows)]
    times += [seconds(switch.cut_over), seconds(switch.finish)]
    return [f"{model.n_features:,}", *(f"{each:.2f}" for each in times)]


def _many_ids(report: Report) -> None:
    """Every cookie has its own click rate, and is seen twice before the switch and once in each round."""
    count, random = report.size(1_000_000, 20_000), np.random.default_rng(0)
    rates = random.beta(1, 3, count)

    def blocks(*names: str) -> Iterator[tuple[list[Row], Any]]:
        for ids in np.array_split(random.permutation(count), 20):
            rows = [{"slot": cookie % 7, **dict.fromkeys(names, cookie)} for cookie in ids.tolist()]
            yield rows, random.random(len(ids)) < rates[ids]

    model = pyfmrt.FFM(["slot", "cookie"])
    for _ in range(2):
        for block in blocks("cookie"):
            model.learn_many(*block)
    rows = [["the model alone", f"{model.stats()['bytes'] / 1e6:.0f}"]]
    switch = pyfmrt.SpaceSwitch(model, ["cookie"], ["login"])
    for done in (1, 2):
        for block in blocks("cookie", "login"):
            switch.learn_many(*block)
        rows.append([f"after {done * count:,} overlap rows", f"{switch.stats()['bytes'] / 1e6:.0f}"])
    before = switch.score_many([{"slot": cookie % 7, "cookie": cookie} for cookie in range(0, count, 10)], 1)
    pause = seconds(switch.cut_over)
    recovered = from_parts(switch._state.models["old"])
    after = recovered.score_many([{"slot": cookie % 7, "login": cookie} for cookie in range(0, count, 10)], 1)
    rows.append(["after cut-over", f"{switch.stats()['bytes'] / 1e6:.0f}"])
    report.table(f"An FFM with {count:,} generated ids", ["when", "MB"], rows)
    report.note(
        f"cut_over() took {pause:.1f} s. Old and recovered scores correlate at {np.corrcoef(before, after)[0, 1]:.3f}."
    )


def run(report: Report) -> None:
    log = cases.pair_stream(report.size(60_000, 5_000))
    settings: list[tuple[str, Stream, list[str], type[pyfmrt.Model], int]] = [
        ("generated, FFM", log, cases.PAIRED, pyfmrt.FFM, 4),
        ("generated, linear", log, cases.PAIRED, pyfmrt.FM, 0),
    ]
    if report.data is not None and not report.quick:
        settings.insert(
            0, ("criteo, FFM", cases.real_stream(report.data, "criteo"), cases.CRITEO_COUNTS, pyfmrt.FFM, 4)
        )
    rows = [[setting[0], *row] for setting in settings for row in _ratios(*setting[1:], report.size(9, 1))]
    report.table(
        "Time, as a multiple of the plain model's", ["model", "call", "overlap", "after cut-over", "finished"], rows
    )
    report.table(
        "Seconds that learning waits",
        ["model", "ids", "begin", "slowest `learn`", "`cut_over`", "`finish` at equal weights"],
        [[title, *_pauses(stream, names)] for title, stream, names, kind, _ in settings if kind is pyfmrt.FFM],
    )
    _many_ids(report)
