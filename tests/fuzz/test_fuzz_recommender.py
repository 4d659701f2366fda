"""A recommender's file, whatever it holds, is refused or gives a recommender that works."""

import copy

import numpy as np
import pytest

import pyfmrt
from pyfmrt.scorer import describe
from support.forged_files import check_each, with_wrong_arrays, with_wrong_headers
from support.helpers import file_of


def small_file(method):
    recommender = pyfmrt.Recommender(2, method, fields={"price": pyfmrt.Binned([1, 2]), "age": "numeric"})
    for event in range(9):
        recommender.add_item(event % 5, {"genre": [event % 3, "any"], "price": event})
        recommender.learn(f"u{event % 3}", event * event % 7, {"age": event})
    recommender.remove_item(3)
    return file_of(recommender)


def use(recommender):
    if not describe(recommender._state.model).table.read_only:
        recommender.learn("u0", 1, {"age": 3})
        recommender.evaluate([("u1", "new", {"day": 1}, {"genre": 1}), (None, 4)])
        recommender.remove_item(0)
        recommender.forget_user("u2")
    assert f"{recommender.stats()['items']} items" in repr(recommender)
    for ranked in (recommender.recommend("u1", {"age": 2}), recommender.recommend(None, candidates=[4, 1, 3])):
        assert np.isfinite([score for _, score in ranked]).all()
    assert copy.deepcopy(recommender).recommend("u1") == recommender.recommend("u1")


@pytest.mark.parametrize(("forge", "tries"), [(with_wrong_headers, 3), (with_wrong_arrays, 20)])
@pytest.mark.parametrize("method", ["pairwise", "ifm"])
def test_a_forged_file_is_refused_or_works(tmp_path, method, forge, tries):
    check_each(forge(small_file(method), tries), tmp_path / "forged.fmrt", use)
