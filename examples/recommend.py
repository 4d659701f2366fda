"""Recommends films from a generated stream, in which each user likes one genre and comedy rules at the weekend."""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyfmrt

GENRES = ["action", "comedy", "crime", "drama", "fantasy", "horror", "romance", "western"]
FILMS = {genre: [f"{genre}-{number}" for number in range(50)] for genre in GENRES}


def viewings(count: int) -> Iterator[tuple[str, str, dict[str, str]]]:
    chance = random.Random(0)
    for _ in range(count):
        user, day = chance.randrange(1000), chance.choice(["weekday", "weekend"])
        genre = "comedy" if day == "weekend" and chance.random() < 0.7 else GENRES[user % len(GENRES)]
        yield f"u{user}", FILMS[genre][int(50 * chance.random() ** 2)], {"day": day}


def stocked(method: str) -> pyfmrt.Recommender:
    recommender = pyfmrt.Recommender(method=method)
    for genre, films in FILMS.items():
        for film in films:
            recommender.add_item(film, {"genre": genre})
    return recommender


for method in ("ifm", "pairwise"):
    recommender = stocked(method)
    result = recommender.evaluate(viewings(15_000))
    print(f"{method}: recall@10 {result['recall']:.3f}, mean percentile rank {result['mean_percentile_rank']:.1f}")

recommender.remove_item("drama-0")
with tempfile.TemporaryDirectory() as folder:
    recommender.save(Path(folder, "films.fmrt"))
    print(pyfmrt.load(Path(folder, "films.fmrt")))
for day in ("weekday", "weekend"):
    print(f"a drama fan, {day}:", [film for film, _ in recommender.recommend("u3", {"day": day}, n=3)])
print("of two on offer:", recommender.recommend("u3", exclude_seen=False, candidates=["horror-1", "drama-7"]))
