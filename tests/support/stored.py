"""The files that each release stored, and the results that it got from them."""

import json
import pickle

import pytest

import pyfmrt
from support.helpers import ROOT


class Stored:
    def __init__(self, folder):
        self.folder = ROOT / "models" / folder
        self.expected = json.loads((self.folder / "expected.json").read_text())

    def __str__(self):
        return self.folder.name

    def opened(self, name):
        path = self.folder / name
        if name.endswith(".json"):
            return pyfmrt.convert.import_model(path)
        return pickle.loads(path.read_bytes()) if name.endswith(".pickle") else pyfmrt.load(path)


FIRST, SECOND = RELEASES = Stored("stored"), Stored("stored-0.2")


def assert_scores(score, cases, within=1e-7):
    """By default exactly, but for the order of a float32 sum, which the instruction set decides."""
    scores = [case["score"] for case in cases]
    assert len(set(scores)) > 1
    assert [score(case["row"]) for case in cases] == pytest.approx(scores, abs=within)
