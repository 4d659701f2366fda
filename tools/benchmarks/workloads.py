"""The rows that the benchmarks stream, in the form that each system takes."""

import gzip
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pyfmrt
from benchmarks.report import Report
from pyfmrt.util.caching import cached_property

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    title: str
    fields: dict[str, Any]
    rows: list[Row]
    labels: list[int]

    def trained(self, kind: type[pyfmrt.Model] = pyfmrt.FFM, **options: Any) -> pyfmrt.Model:
        model = kind(self.fields, **options)
        model.learn_many(self.rows, self.labels)
        return model

    @cached_property
    def tokens(self) -> list[list[tuple[int, str]]]:
        """Each row's (field, token), with the counts already binned: what peers get."""
        fields = list(enumerate(self.fields.items()))
        return [
            [
                (number, f"{name}={_bin(row[name]) if kind == 'binned' else row[name]}")
                for number, (name, kind) in fields
                if row[name]
            ]
            for row in self.rows
        ]

    @cached_property
    def numbered(self) -> list[list[tuple[int, int]]]:
        """The same, with tokens numbered as they first appear."""
        ids: dict[str, int] = {}
        return [[(field, ids.setdefault(token, len(ids))) for field, token in row] for row in self.tokens]

    def write_libffm(self, path: Path, times: int = 1) -> Path:
        lines = [" ".join(f"{field}:{key}:1" for field, key in row) for row in self.numbered]
        text = "".join(f"{label} {line}\n" for label, line in zip(self.labels, lines, strict=True))
        with open(path, "w") as file:
            file.writelines([text] * times)
        return path

    def write_csv(self, path: Path) -> Path:
        with open(path, "w") as file:
            file.write(",".join(["label", *self.fields]) + "\n")
            for row, label in zip(self.rows, self.labels, strict=True):
                cells = (cell if isinstance(cell, str) else "|".join(cell) for cell in row.values())
                file.write(",".join([str(label), *cells]) + "\n")
        return path

    def loaded(self, folder: Path) -> pyfmrt.Dataset:
        """The same rows as a Dataset in memory."""
        binned = [name for name, kind in self.fields.items() if kind == "binned"]
        multi = [name for name, cell in self.rows[0].items() if isinstance(cell, list)]
        return pyfmrt.read(self.write_csv(folder / "rows.csv"), binned=binned, multi=multi).load()


def _bin(text: str) -> str:
    count = float(text)
    return f"b{int(math.log(count) ** 2)}" if count > 2 else str(math.floor(count))


def generated(rows: int, fields: int = 39, spread: float = 40_000, tokens: int = 1) -> Workload:
    """Skewed ids and random labels. Fields have from 3 to `spread` ids; with `tokens`, every fourth has several."""
    random = np.random.default_rng(0)
    names = [f"f{number}" for number in range(fields)]
    columns: list[list[Any]] = []
    for number, ids in enumerate(np.geomspace(3, spread, fields)):
        width = tokens if number % 4 == 0 else 1
        cells = [f"x{key:07x}" for key in (ids ** random.random(rows * width)).astype(np.int64).tolist()]
        columns.append(cells if width == 1 else [cells[at : at + width] for at in range(0, len(cells), width)])
    made = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    labels = (random.random(rows) < 0.25).astype(int).tolist()
    return Workload("generated rows", dict.fromkeys(names, "categorical"), made, labels)


def criteo(report: Report, split: str = "train") -> Workload:
    """Dicts of raw strings. Without the real data, generated rows of the same width stand in."""
    if report.data is None or report.quick:
        return generated(report.size(40_000, 500))
    path = report.data / "criteo" / f"{split}.tsv.gz"
    fields = pyfmrt.read(path, "criteo").fields
    with gzip.open(path, "rt") as file:
        lines = [line.rstrip("\n").split("\t") for line in file]
    rows = [dict(zip(fields, cells[1:], strict=True)) for cells in lines]
    return Workload("Criteo rows", fields, rows, [int(cells[0]) for cells in lines])
