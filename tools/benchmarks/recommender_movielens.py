"""MovieLens 100K (GroupLens; Harper and Konstan 2015) by the protocol of Kitazawa (2016)."""

import bisect
import gzip
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pyfmrt
from pyfmrt.recommender.evaluation import Standing, figures

FIELDS = {"sex": "numeric", "age": "numeric"}
_AGE_GROUPS = (18, 25, 35, 45, 50, 56)
_TOP, _WINDOW = 10, 3000


class Event(NamedTuple):
    user: str
    item: str
    context: dict[str, Any] | None = None
    features: dict[str, Any] | None = None


class Stream(NamedTuple):
    """The first 20%, the next 10% and the rest."""

    train: list[Event]
    valid: list[Event]
    test: list[Event]

    def ids_only(self) -> "Stream":
        return Stream(*([Event(*event[:2]) for event in part] for part in self))


def _lines(path: Path) -> list[list[str]]:
    return [line.split("|") for line in path.read_text("latin-1").splitlines()]


def five_star_events(folder: Path) -> Stream:
    genres = {line[0]: [at for at, flag in enumerate(line[-18:]) if flag == "1"] for line in _lines(folder / "u.item")}
    people = {
        user: {"sex": int(sex == "F"), "age": bisect.bisect(_AGE_GROUPS, int(age)), "occupation": occupation}
        for user, age, sex, occupation, _ in _lines(folder / "u.user")
    }
    ratings = map(str.split, gzip.decompress((folder / "u.data.gz").read_bytes()).decode().splitlines())
    events: list[Event] = []
    last: dict[str, dict[str, Any]] = {}
    for user, item, _, second in sorted((line for line in ratings if line[2] == "5"), key=lambda line: int(line[3])):
        weekday = time.gmtime(int(second)).tm_wday
        events.append(
            Event(user, item, {**people[user], "weekday": weekday, **last.get(user, {})}, {"genre": genres[item]})
        )
        last[user] = {"last_genre": genres[item], "last_weekday": weekday}
    first, second_cut = len(events) // 5, len(events) * 3 // 10
    return Stream(events[:first], events[first:second_cut], events[second_cut:])


def tested(
    recommender: pyfmrt.Recommender, stream: Stream, epochs: int = 0, learn: bool = True, seed: int = 0
) -> dict[str, Any]:
    """The first part is learned in shuffled `epochs`, or with 0 once in order."""
    random = np.random.default_rng(seed)
    if epochs:
        for event in stream.train:
            recommender.add_item(event.item, event.features)
    else:
        recommender.evaluate(stream.train)
    for _ in range(epochs):
        for at in random.permutation(len(stream.train)):
            recommender.learn(*stream.train[at][:3])
    recommender.evaluate(stream.valid, learn=learn)
    return recommender.evaluate(stream.test, _TOP, _WINDOW, learn=learn)


def popularity(stream: Stream) -> dict[str, Any]:
    """Ranks by the running count of each item's events."""
    counts: Counter[str] = Counter()
    tally = np.zeros(sum(map(len, stream)) + 1, np.int64)  # of the items with each count
    seen: dict[str, list[str]] = defaultdict(list)
    standings: list[Standing] = []
    for user, item, _, _ in stream.train + stream.valid + stream.test:
        own = counts[item]
        tally[own] -= own > 0
        earlier = [counts[other] for other in seen[user] if other != item]
        better = tally[own + 1 : len(standings) + 1].sum() - sum(count > own for count in earlier)
        counts[item] += 1
        standings.append((int(better), int(tally[own]) - earlier.count(own), len(counts) - 1 - len(earlier)))
        tally[own + 1] += 1
        seen[user].append(item)
    return figures(standings[-len(stream.test) :], _TOP, _WINDOW)
