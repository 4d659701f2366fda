"""What users stored with a release opens whole in every later one. The files under models/ are never regenerated."""

import re
import shutil

import pandas as pd
import pytest

import pyfmrt
from support.helpers import ROOT
from support.reference import Reference
from support.stored import FIRST, RELEASES, SECOND, assert_scores

STORED, EXPECTED, opened = FIRST.folder, FIRST.expected, FIRST.opened
FILES = sorted((ROOT / "models").glob("*.fmrt")) + sorted(STORED.glob("*.fmrt"))


def exactly(scores):
    """But for the order of a float32 sum, which the instruction set decides."""
    return pytest.approx(scores, abs=1e-7)


@pytest.mark.parametrize("stored", RELEASES, ids=str)
def test_every_stored_file_has_its_expected_results(stored):
    assert {path.name for path in stored.folder.iterdir()} == {*stored.expected, "expected.json"}


@pytest.mark.parametrize("name", [name for name, cases in EXPECTED.items() if "after_a_click" in cases[0]])
def test_models_and_switches_score_and_learn_on(name):
    if name.endswith(".fmrt"):
        assert_scores(pyfmrt.load(STORED / name, mmap=True).score, EXPECTED[name])
    scorer, case = opened(name), EXPECTED[name][0]
    assert_scores(scorer.score, EXPECTED[name])
    reference = Reference(scorer) if isinstance(scorer, pyfmrt.Model) else None
    assert scorer.learn(case["row"], 1) == exactly(case["score"])
    # It learns by today's rule, from the stored state: so about as far as the release that stored it went.
    assert 0.5 < (scorer.score(case["row"]) - case["score"]) / (case["after_a_click"] - case["score"]) < 2
    if reference is not None and name != "capped.fmrt":  # which lacks some of the row's ids
        reference.learn(case["row"], 1)
        assert scorer.score(case["row"]) == pytest.approx(reference.score(case["row"]), abs=1e-5)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")  # scikit-learn's own version may have moved on
def test_a_pickled_scikit_learn_estimator():
    pytest.importorskip("numpy._core", reason="NumPy before 1.26 cannot unpickle the arrays of NumPy 2")
    estimator, cases = opened("sklearn.pickle"), EXPECTED["sklearn.pickle"]
    rows = pd.DataFrame([case["row"] for case in cases])
    assert estimator.predict_proba(rows)[:, 1].tolist() == exactly([case["score"] for case in cases])
    assert estimator.optimizer == pyfmrt.AdaGrad(0.1)
    assert estimator.partial_fit(rows, [0, 1, 0, 1]).model_.stats()["rows"] == 904


def test_a_pickled_river_estimator():
    estimator, cases = opened("river.pickle"), EXPECTED["river.pickle"]
    scores = [estimator.predict_proba_one(case["row"])[True] for case in cases]
    assert scores == exactly([case["score"] for case in cases])
    estimator.learn_one({**cases[0]["row"], "new": "field"}, True)
    assert estimator.model.stats()["rows"] == 301


@pytest.mark.parametrize("stored", RELEASES, ids=str)
def test_pickled_settings_and_errors(stored):
    *values, error = stored.opened("settings.pickle")
    for value, case in zip(values, stored.expected["settings.pickle"], strict=True):
        assert value == getattr(pyfmrt, case["class"])(**case["values"])
    assert (type(error), str(error)) == (pyfmrt.InputError, "a cause")


@pytest.mark.parametrize("stored", RELEASES, ids=str)
def test_a_switch_goes_on_to_its_end(stored):
    switch, row = stored.opened("switch-overlap.fmrt"), stored.expected["switch-cut-over.fmrt"][0]["row"]
    switch.cut_over()
    assert switch.finish().explain(row)["features"]["region"] != 0


def test_the_json_form():
    assert_scores(opened("model.json").score, EXPECTED["model.json"])


@pytest.mark.parametrize("path", [ROOT / "models" / "deepfm-private.fmrt", SECOND.folder / "fm-private.fmrt"])
def test_a_private_model_keeps_its_ledger(path):
    model = pyfmrt.load(path)
    assert model.privacy_spent() == pytest.approx((2.25, 0.75e-6))
    with pytest.raises(pyfmrt.PrivacyBudgetError):
        model.fit([{}], [1])


@pytest.mark.parametrize(
    ("stored", "name"), [(one, name) for one in RELEASES for name in one.expected if "recommender" in name], ids=str
)
def test_recommenders(stored, name):
    recommender = stored.opened(name)
    for case in stored.expected[name]:
        best = dict(recommender.recommend(case["user"], n=3, exclude_seen=False))
        assert len(best) == 3 and best == pytest.approx(dict(case["best"]), abs=1e-6)


def test_a_state_folder_and_its_events(tmp_path):
    folder = shutil.copytree(STORED / "runtime", tmp_path / "runtime")
    with pyfmrt.Runtime(folder / "state", events=folder / "events", clock=lambda: 1000.0) as runtime:
        for case in EXPECTED["runtime"]:  # the journal's 30 rows are learned again, by today's rule
            assert runtime.score(case["row"]) == pytest.approx(case["score"], abs=0.01)
        assert (runtime.position, runtime.stats()["rows"]) == (1234, 130)
        runtime.poll()
        runtime.poll(time=2000.0)
        assert (runtime.stats()["rows"], runtime.stats()["clicks"]) == (131, 1)


def test_a_feed(tmp_path):
    with pyfmrt.Replica(shutil.copytree(STORED / "feed", tmp_path / "feed")) as replica:
        assert_scores(replica.score, EXPECTED["feed"])
        assert replica.refresh(version=replica.version - 1) and "region" not in replica.fields


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_newer_format_is_refused_by_its_version(path, tmp_path):
    (tmp_path / "newer.fmrt").write_bytes(re.sub(b"\xa7version.", b"\xa7version\x7f", path.read_bytes(), count=1))
    with pytest.raises(pyfmrt.ModelFileError, match="version is 127"):
        pyfmrt.load(tmp_path / "newer.fmrt")
