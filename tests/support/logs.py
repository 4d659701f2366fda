"""A small generated log as Python rows, a model of it, and ways to save it."""

import csv
import io
import random

import pytest

import pyfmrt

FIELDS = {"site": "categorical", "ad id": "categorical", "size": "categorical", "bid": "numeric", "age": "binned"}
KINDS = {"numeric": ["bid"], "binned": ["age"]}
_VALUES = {
    "site": ["espn", "Café €", "a, b; c", "007", 'say "hi"', "two\nlines", "tab\there", "NA", None],
    "ad id": [14, 15, -3, 123456789012, None],
    "size": [0.5, 1.25],
    "bid": [0.25, 1234.5, 1.125, 3, -2.5e-05, None],
    "age": [0, 31, 25000, None],
}
_random = random.Random(1)
ROWS = [{name: _random.choice(values) for name, values in _VALUES.items()} for _ in range(60)]
LABELS = [_random.randrange(2) for _ in ROWS]


def trained():
    """With the norm, no score is so near 0 or 1 that it hides a misread cell."""
    model = pyfmrt.FM(FIELDS, normalize=True, k=2)
    model.fit(ROWS, LABELS, epochs=3)
    return model


def table(labelled=True):
    """The header and the rows, as lists."""
    lines = [["click", *FIELDS], *([label, *row.values()] for row, label in zip(ROWS, LABELS, strict=True))]
    return [line[not labelled :] for line in lines]


def as_csv(lines, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, **{"delimiter": separator, "lineterminator": "\n", **options}).writerows(lines)
    return text.getvalue()


@pytest.fixture
def save(tmp_path):
    def saved(content, name="log"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved
