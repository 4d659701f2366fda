"""The recommender: how well it ranks on MovieLens, and how fast beside NumPy."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import pyfmrt
from benchmarks.recommender_movielens import FIELDS, Stream, five_star_events, popularity, tested
from benchmarks.report import Report
from benchmarks.timing import medians, stream

_K, _TOP, _USERS = 32, 10, 1000
_NO_LINEAR_TERMS = pyfmrt.SGD(learning_rate=0, factor_rate=0.004, factor_l2=0.01)  # the paper's MF


def _systems(events: Stream) -> dict[str, Callable[[int], dict[str, Any]]]:
    def system(data: Stream, epochs: int = 0, learn: bool = True, **options: Any) -> Callable[[int], dict[str, Any]]:
        return lambda seed: tested(pyfmrt.Recommender(fields=FIELDS, seed=seed, **options), data, epochs, learn, seed)

    ids = events.ids_only()
    genres = Stream(*([event._replace(context=None) for event in part] for part in events))
    return {
        '`"pairwise"`, all features': system(events),
        '`"pairwise"`, ids and genres': system(genres),
        '`"pairwise"`, ids only': system(ids),
        '`"pairwise"`, all features, 3 shuffled epochs first': system(events, 3),
        "popularity": lambda _: popularity(events),
        '`"ifm"`': system(events, 3, k=40, method="ifm"),
        "static FM": system(events, 3, learn=False, k=40, method="ifm"),
        "incremental MF (ids only)": system(ids, 30, k=40, method="ifm", optimizer=_NO_LINEAR_TERMS),
    }


def _quality(report: Report) -> None:
    if report.data is None or not (report.data / "ml-100k").is_dir():
        report.note("MovieLens 100K is not there, so ranking quality is not measured.")
        return
    events = five_star_events(report.data / "ml-100k")
    if report.quick:
        events = Stream(*(part[:100] for part in events))
    table, seeds = [], range(report.size(3, 1))
    for title, system in _systems(events).items():
        runs = np.array([(result["recall"], result["mean_percentile_rank"]) for result in map(system, seeds)])
        (recall, rank), (recall_spread, rank_spread) = runs.mean(axis=0), runs.std(axis=0)
        table.append([title, f"{recall:.4f} ± {recall_spread:.4f}", f"{rank:.2f} ± {rank_spread:.2f}"])
    report.table(
        f"MovieLens 100K, five-star events, tested then learned; seeds: {len(seeds)}",
        ["system", "recall@10", "mean percentile rank"],
        table,
    )


def _numpy_top(vectors: Any, query: Any) -> Any:
    return np.argpartition(vectors @ query, -_TOP)[-_TOP:]


def _learn_and_recommend(recommender: pyfmrt.Recommender, turns: "itertools.count[int]") -> object:
    turn = next(turns)
    recommender.learn(turn % _USERS, turn % 500)
    return recommender.recommend(turn % _USERS, n=_TOP)


def _speed(report: Report) -> None:
    items, random = report.size(100_000, 1000), np.random.default_rng(0)
    genres, brands = random.integers(18, size=(items, 2)).tolist(), random.integers(5000, size=items).tolist()
    catalogs: dict[str, Callable[[int], dict[str, Any] | None]] = {
        "none": lambda _: None,
        "2 of 18 genres": lambda item: {"genre": genres[item]},
        "those, and 1 of 5,000 brands": lambda item: {"genre": genres[item], "brand": brands[item]},
    }
    users, chosen = (random.integers(most, size=items // 5).tolist() for most in (_USERS, items))
    vectors, table = random.standard_normal((items, _K), np.float32), []
    for title, features in catalogs.items():
        recommender = pyfmrt.Recommender(_K)
        stream(recommender.add_item, range(items), map(features, range(items)))
        (learning,) = medians({"learn": partial(stream, recommender.learn, users, chosen)}, 1).values()
        jobs = {
            "numpy": partial(_numpy_top, vectors, vectors[0].copy()),
            "ours": partial(recommender.recommend, 0, n=_TOP),
        }
        numpy, ours = medians(jobs, report.size(100, 3)).values()
        jobs["ours"] = partial(_learn_and_recommend, recommender, itertools.count())
        numpy_again, between = medians(jobs, report.size(100, 3)).values()
        ratios = f"{ours / numpy:.2f}", f"{between / numpy_again:.2f}"
        table.append([title, f"{numpy * 1e6:.0f}", f"{ours * 1e6:.0f}", *ratios, f"{learning / len(users) * 1e6:.1f}"])
    report.table(
        f"The top {_TOP} of {items:,} generated items, k = {_K}, in µs",
        ["side features", "NumPy", "`recommend`", "ratio", "ratio with a `learn` before each", "`learn`"],
        table,
    )


def run(report: Report) -> None:
    _quality(report)
    _speed(report)
