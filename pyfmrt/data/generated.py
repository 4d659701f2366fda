"""A generated ad log. No real person or click is behind it.

Ids are skewed, as in real logs. Clicks follow a hidden model with planted interactions between
fields. New ads and users keep arriving, and with `drift` the hidden weights turn slowly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from pyfmrt.schema import FieldKind

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

CONTEXT = ("site", "user", "device", "country", "hour")
CANDIDATE = ("advertiser", "ad", "format")
FIELDS: dict[str, FieldKind] = {
    **dict.fromkeys(CONTEXT + CANDIDATE, "categorical"),
    "bid": "numeric",
    "visits": "binned",
}

_MAIN_EFFECTS = {"site": 0.35, "user": 0.2, "device": 0.15, "hour": 0.1, "advertiser": 0.3, "ad": 0.35, "format": 0.2}
_INTERACTIONS = {("site", "advertiser"): 0.9, ("device", "format"): 0.5, ("country", "advertiser"): 0.6}
_RANK = 2
_BASE_LOGIT = -2.3
_BLOCK_ROWS = 10_000


def _uniform(ids: Integers, salt: int) -> Floats:
    """A number in (0, 1) that depends on the id and the salt alone, so the hidden model needs no memory."""
    bits = (ids.astype(np.uint64) + np.uint64(salt * 0x632BE59BD9B4E019 % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits >> np.uint64(11)) + 0.5) / 2.0**53


@dataclass(frozen=True)
class AdLog:
    """`scale` multiplies the numbers of sites, users and ads. `drift` is in quarter turns for a million rows.

    `main_effects` and `interactions` multiply the hidden weights of single tokens and of pairs.
    """

    seed: int = 0
    scale: float = 1.0
    drift: float = 1.0
    new_ads: float = 0.002  # for each row
    new_users: float = 0.02
    main_effects: float = 1.0
    interactions: float = 1.0

    def _weight(self, ids: Integers, salt: int, times: Integers) -> Floats:
        """A standard normal for each id, which turns into an unrelated one over time."""
        salt = (self.seed * 1000 + salt) * 2
        angle = 2 * np.pi * _uniform(ids, salt) + times * (self.drift * np.pi / 2e6)
        return np.asarray(np.sqrt(-2 * np.log(_uniform(ids, salt + 1))) * np.cos(angle))

    def _block(self, number: int) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng([self.seed, number])
        times = np.arange(number * _BLOCK_ROWS, (number + 1) * _BLOCK_ROWS)

        def skewed(count: float) -> Integers:
            """Rank r has a share of about 1 / r."""
            return np.asarray(((max(count, 2) + 1) ** random.random(_BLOCK_ROWS)).astype(np.int64) - 1)

        ids = {"site": skewed(300 * self.scale), "device": skewed(4), "country": skewed(20), "format": skewed(5)}
        ids["hour"] = times // 500 % 24
        for name, count, rate in (("ad", 1000, self.new_ads), ("user", 20_000, self.new_users)):
            ids[name] = (count * self.scale + times * rate).astype(np.int64) - skewed(count * self.scale)
        ids["advertiser"] = (41 ** _uniform(ids["ad"], 0)).astype(np.int64) - 1
        bid, visits = np.round(random.lognormal(-1, 0.5, _BLOCK_ROWS), 2), skewed(500)

        logit = _BASE_LOGIT + 0.5 * bid - 0.1 * np.log1p(visits)
        for salt, (name, size) in enumerate(_MAIN_EFFECTS.items(), 1):
            logit += self.main_effects * size * self._weight(ids[name], salt, times)
        for pair, ((first, second), size) in enumerate(_INTERACTIONS.items()):
            for salt in range(100 * (pair + 1), 100 * (pair + 1) + _RANK):
                logit += (
                    self.interactions
                    * size
                    / _RANK**0.5
                    * self._weight(ids[first], salt, times)
                    * self._weight(ids[second], salt + 50, times)
                )
        probability = 1 / (1 + np.exp(-logit))
        tokens = {name: np.char.add(f"{name}-", ids[name].astype(str)) for name in CONTEXT + CANDIDATE}
        click = (random.random(_BLOCK_ROWS) < probability).astype(np.int64)
        return {"click": click, **tokens, "bid": bid, "visits": visits, "probability": probability}

    def columns(self, count: int, start: int = 0) -> Iterator[dict[str, list[Any]]]:
        """`count` rows from `start`, a few thousand at a time: the fields, "click", and its true "probability"."""
        for number in range(start // _BLOCK_ROWS, -(-(start + count) // _BLOCK_ROWS)):
            first = number * _BLOCK_ROWS
            part = slice(max(start - first, 0), start + count - first)
            yield {name: column[part].tolist() for name, column in self._block(number).items()}

    def rows(self, count: int, start: int = 0) -> tuple[list[dict[str, Any]], list[int]]:
        """The rows and their clicks."""
        rows, clicks = [], []
        for block in self.columns(count, start):
            rows += [dict(zip(FIELDS, values, strict=True)) for values in zip(*map(block.get, FIELDS), strict=True)]
            clicks += block["click"]
        return rows, clicks

    def write_csv(self, file: TextIO, count: int, start: int = 0) -> None:
        names = ["click", *FIELDS]
        file.write(",".join(names) + "\n")
        for block in self.columns(count, start):
            file.writelines(
                ",".join(map(str, row)) + "\n" for row in zip(*(block[name] for name in names), strict=True)
            )
