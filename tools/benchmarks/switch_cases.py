"""Streams in which fields are replaced, and the ways to get through them. The switch's tests use them too."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pyfmrt
from pyfmrt.data.blocks import Floats
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.passes import metrics

Row = dict[str, Any]
CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
AVAZU_PLACES = ["site_id", "site_domain", "site_category", "app_id", "app_domain", "app_category"]
PAIRED = ["site", "device", "country"]  # one side of each planted interaction


class Stream(NamedTuple):
    fields: Mapping[str, Any]
    rows: list[Row]
    labels: list[int]


@cache
def real_stream(data: Path, name: str) -> Stream:
    """All three splits of "criteo", "avazu" or "phishing"."""
    paths = [next((data / name).glob(f"{split}.*")) for split in ("train", "valid", "test")]
    dataset = pyfmrt.read(paths, ignore=["id"] if name == "avazu" else [])
    pairs = list(dataset)
    labels = [int(label == 1) for _, label in pairs]
    if name == "phishing":
        rows = [{f"f{field}": key for field, key, _ in row} for row, _ in pairs]
        return Stream(dict.fromkeys(rows[0], "categorical"), rows, labels)
    return Stream(dataset.fields, [dict(row) for row, _ in pairs], labels)


@cache
def pair_stream(rows: int, seed: int = 0) -> Stream:
    """A generated log in which no token matters by itself."""
    return Stream(FIELDS, *AdLog(seed=seed, main_effects=0, interactions=2).rows(rows))


class Change(NamedTuple):
    retiring: Sequence[str]
    arriving: Mapping[str, Any]
    values: Callable[[Row, int], Row]  # of the arriving fields, from an old row and its place in the stream


def rekeyed(stream: Stream, names: Sequence[str]) -> Change:
    """Keys are hashed with the field's name, so under a new name the same values are unrelated ids."""
    arriving = {f"new_{name}": stream.fields[name] for name in sorted(names, key=lambda name: name[::-1])}
    return Change(names, arriving, lambda row, _: {f"new_{name}": row.get(name) for name in names})


def _noise(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) * 0x9E3779B1 >> 20


def unrelated(names: Sequence[str], ids: int) -> Change:
    arriving = {f"new_{name}": "categorical" for name in names}
    return Change(names, arriving, lambda _, place: {name: _noise(name, place) % ids for name in arriving})


def merged(names: Sequence[str]) -> Change:
    """One field whose token is those of the old fields joined."""
    return Change(names, {"joined": "categorical"}, lambda row, _: {"joined": repr([row.get(name) for name in names])})


def split(name: str, ids: int) -> Change:
    """Two coarse fields, which together nearly tell the old token."""
    arriving = dict.fromkeys(("left", "right"), "categorical")
    return Change([name], arriving, lambda row, _: {side: _noise(side, row.get(name)) % ids for side in arriving})


def noisy(names: Sequence[str], one_in: int) -> Change:
    """New ids, with some of them replaced by others at random."""

    def values(row: Row, place: int) -> Row:
        return {
            f"new_{name}": row.get(name) if _noise(name, place) % one_in else f"{name}-{_noise(place, name) % 20}"
            for name in names
        }

    return Change(names, {f"new_{name}": "categorical" for name in names}, values)


def log_losses(scores: Floats, labels: Sequence[int]) -> Floats:
    return metrics.log_losses(scores, np.asarray(labels, float))


@dataclass
class Trial:
    """The stream's last `after` rows follow cut-over, and the `overlap` before them have both spaces."""

    stream: Stream
    change: Change
    kind: type[pyfmrt.Model] = pyfmrt.FFM
    k: int = 4
    overlap: int = 2000
    after: int = 5000

    def __post_init__(self) -> None:
        fields, rows, labels = self.stream
        cut = len(rows) - self.after
        start = cut - self.overlap
        self._model = self.kind(fields, k=self.k)
        self._model.learn_many(rows[:start], labels[:start])
        both = [{**rows[place], **self.change.values(rows[place], place)} for place in range(start, len(rows))]
        gone = set(self.change.retiring)
        self.new_rows = [
            {name: value for name, value in row.items() if name not in gone} for row in both[cut - start :]
        ]
        self._both, self._overlap_labels, self.labels = both[: self.overlap], labels[start:cut], labels[cut:]
        self._old_rows = rows[start:]

    def no_switch(self) -> Floats:
        """Each row's log loss after cut-over, as do the next three."""
        scores = copy.deepcopy(self._model).learn_many(self._old_rows, self._overlap_labels + self.labels)
        return log_losses(scores[self.overlap :], self.labels)

    def carry_on(self, early: bool = False) -> Floats:
        """The same model goes on with the new ids. With `early`, it learns them from the start of the overlap."""
        model = copy.deepcopy(self._model)
        if not early:
            model.learn_many(self._old_rows[: self.overlap], self._overlap_labels)
        for name, kind in self.change.arriving.items():
            model.add_field(name, kind)
        if early:
            model.learn_many(self._both, self._overlap_labels)
        return log_losses(model.learn_many(self.new_rows, self.labels), self.labels)

    def switched(self, mode: str = "combine") -> Floats:
        return log_losses(self.at_cut_over(mode).learn_many(self.new_rows, self.labels), self.labels)

    def at_cut_over(self, mode: str = "combine") -> pyfmrt.SpaceSwitch:
        switch = pyfmrt.SpaceSwitch(copy.deepcopy(self._model), self.change.retiring, self.change.arriving, mode)
        switch.learn_many(self._both, self._overlap_labels)
        switch.cut_over()
        return switch

    def finishing_costs(self, points: Sequence[int], mode: str = "combine") -> list[float]:
        """The log loss of `finish()` less that of the pair, on the rows that follow each point, without learning."""
        switch, done, costs = self.at_cut_over(mode), 0, []
        for point in points:
            switch.learn_many(self.new_rows[done:point], self.labels[done:point])
            done, later = point, slice(point, None)
            plain, pair = (
                log_losses(scorer.score_many(self.new_rows[later]), self.labels[later]).mean()
                for scorer in (copy.deepcopy(switch).finish(), switch)
            )
            costs.append(float(plain - pair))
        return costs


def recovered_share(no_switch: Floats, carry_on: Floats, switched: Floats) -> float:
    return float((carry_on.mean() - switched.mean()) / (carry_on.mean() - no_switch.mean()))
