"""A fixed table, which all ids share."""

import numpy as np
import pytest

import pyfmrt
from support.samples import mixed_rows, trained

ROWS, LABELS = mixed_rows(100, seed=1)


def test_any_number_of_ids_fits(make):
    model = make(buckets=64)
    model.learn_many([{"site": number, "item": number} for number in range(5000)], np.arange(5000) % 2)
    assert model.n_features == 64 and model.stats()["evictions"] == 0


def test_every_way_of_scoring_finds_the_same_bucket(make, tmp_path):
    model = trained(make, buckets=16)
    scores = [model.score(row) for row in ROWS]
    model.save(tmp_path / "model.fmrt")
    for kept in (model, model.freeze(), pyfmrt.load(tmp_path / "model.fmrt", mmap=True)):
        assert kept.score_many(ROWS).tolist() == scores
        np.testing.assert_allclose(kept.score_candidates({}, ROWS), scores, atol=1e-6)
        assert kept.explain(ROWS[0])["raw"] == pytest.approx(model.score(ROWS[0], raw=True), abs=1e-6)


def test_forgetting_a_token_empties_its_bucket(make):
    model = trained(make, buckets=1000)
    assert model.score({"site": "s1"}) != model.score({})
    assert model.forget("site", "s1") and model.score({"site": "s1"}) == model.score({})


def test_removing_a_field_keeps_the_buckets_that_others_share(make):
    model = trained(make, buckets=8, on_unknown_field="ignore")
    without = model.score_many([{**row, "site": None} for row in ROWS])
    model.remove_field("site")
    np.testing.assert_allclose(model.freeze().score_many(ROWS), without, atol=1e-7)
