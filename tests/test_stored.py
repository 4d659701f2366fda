"""What users stored with a release opens whole in every later one. The files under models/ are never regenerated."""

import json
import shutil

import pytest
from support import ROOT

import pyfmrt

STORED = ROOT / "models" / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())
FILES = sorted((ROOT / "models").glob("*.fmrt")) + sorted(STORED.glob("*.fmrt"))


def assert_scores(scorer, name):
    assert len({case["score"] for case in EXPECTED[name]}) > 1
    for case in EXPECTED[name]:
        assert scorer.score(case["row"]) == pytest.approx(case["score"], abs=1e-6)


def test_every_stored_file_has_its_expected_results():
    assert {path.name for path in STORED.iterdir()} == {*EXPECTED, "expected.json"}


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".fmrt") and "recommender" not in name])
def test_models_and_switches_score_and_learn_on(name):
    assert_scores(pyfmrt.load(STORED / name, mmap=True), name)
    scorer, row = pyfmrt.load(STORED / name), EXPECTED[name][0]["row"]
    assert_scores(scorer, name)
    before = scorer.learn(row, 1)
    assert scorer.score(row) != before


def test_a_switch_goes_on_to_its_end():
    switch, row = pyfmrt.load(STORED / "switch-overlap.fmrt"), EXPECTED["switch-cut-over.fmrt"][0]["row"]
    switch.cut_over()
    assert switch.finish().explain(row)["features"]["region"] != 0


def test_the_json_form():
    assert_scores(pyfmrt.convert.import_model(STORED / "model.json"), "model.json")


def test_a_private_model_keeps_its_ledger():
    model = pyfmrt.load(ROOT / "models" / "deepfm-private.fmrt")
    assert model.privacy_spent() == pytest.approx((2.25, 0.75e-6))
    with pytest.raises(pyfmrt.PrivacyBudgetError):
        model.fit([{}], [1])


@pytest.mark.parametrize("name", [name for name in EXPECTED if "recommender" in name])
def test_recommenders(name):
    recommender = pyfmrt.load(STORED / name)
    for case in EXPECTED[name]:
        best = dict(recommender.recommend(case["user"], n=3, exclude_seen=False))
        assert len(best) == 3 and best == pytest.approx(dict(case["best"]), abs=1e-6)


def test_a_state_folder_and_its_events(tmp_path):
    folder = shutil.copytree(STORED / "runtime", tmp_path / "runtime")
    with pyfmrt.Runtime(folder / "state", events=folder / "events", clock=lambda: 1000.0) as runtime:
        assert_scores(runtime, "runtime")
        assert (runtime.position, runtime.stats()["rows"]) == (1234, 130)
        runtime.poll()
        runtime.poll(time=2000.0)
        assert (runtime.stats()["rows"], runtime.stats()["clicks"]) == (131, 1)


def test_a_feed(tmp_path):
    with pyfmrt.Replica(shutil.copytree(STORED / "feed", tmp_path / "feed")) as replica:
        assert_scores(replica, "feed")
        assert replica.refresh(version=replica.version - 1) and "region" not in replica.fields


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_newer_format_is_refused_by_its_version(path, tmp_path):
    (tmp_path / "newer.fmrt").write_bytes(path.read_bytes().replace(b"\xa7version\x01", b"\xa7version\x02", 1))
    with pytest.raises(pyfmrt.ModelFileError, match="version is 2"):
        pyfmrt.load(tmp_path / "newer.fmrt")
