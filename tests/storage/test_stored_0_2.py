"""What users stored with 0.2.0 opens whole in every later release. tests/test_stored.py has what all share."""

import json
import shutil

import pandas as pd
import pytest

import pyfmrt
from support.stored import SECOND, assert_scores

STORED, EXPECTED, opened = SECOND.folder, SECOND.expected, SECOND.opened
SCORERS = [name for name in EXPECTED if name.startswith(("ffm", "fm", "deepfm", "model", "switch"))]


@pytest.mark.parametrize("name", SCORERS)
def test_models_and_switches_score(name):
    assert_scores(opened(name).score, EXPECTED[name])
    if name.endswith(".fmrt"):
        assert_scores(pyfmrt.load(STORED / name, mmap=True).score, EXPECTED[name])


@pytest.mark.parametrize("name", [name for name in SCORERS if "frozen" not in name and "private" not in name])
def test_models_and_switches_learn_on(name):
    scorer, case = opened(name), EXPECTED[name][0]
    scorer.learn(case["row"], 1)
    assert 0 < scorer.score(case["row"]) - case["score"] < 0.1


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("ffm", "float32"), ("ffm-int16", "int16"), *((f"ffm-frozen-{one}", one) for one in ("float16", "int16", "int8"))],
)
def test_a_model_keeps_its_storage_type_and_its_kinds(name, dtype):
    model = opened(f"{name}.fmrt")
    assert (model.dtype, model.metadata) == (dtype, {"about": "Trained on a generated ad log."})
    assert model.fields == {
        **{"device": "categorical", "tags": "categorical", "bid": "numeric", "visits": "binned"},
        **{"price": model.fields["price"], "item": "id", "seen": "time", "taste": "vector"},
    }
    assert model.fields["price"].edges == (0.7, 2)
    with pytest.raises(pyfmrt.InputError, match="taste"):
        model.score({"taste": [1, 2, 3]})
    spelled = {"device": "true", "tags": "a|b", "seen": "2024-03-01 09:30"}
    assert model.score(spelled) == model.score({"device": True, "tags": ["a", "b"], "seen": 1709285400})
    assert all(model.score({field: value}) != model.score({}) for field, value in spelled.items())


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")  # scikit-learn's own version may have moved on
def test_a_pickled_scikit_learn_estimator():
    pytest.importorskip("numpy._core", reason="NumPy before 1.26 cannot unpickle the arrays of NumPy 2")
    estimator = opened("sklearn.pickle")
    assert_scores(lambda row: estimator.predict_proba(pd.DataFrame([row]))[0, 1], EXPECTED["sklearn.pickle"])


def test_a_pickled_river_estimator():
    estimator = opened("river.pickle")
    assert_scores(lambda row: estimator.predict_proba_one(row)[True], EXPECTED["river.pickle"])


def test_a_killed_bidder_goes_on_as_if_it_had_lived(tmp_path):
    """Its journal, waiting rows, late rows and unread events are learned here, so their rounding may differ."""
    folder, (at_the_kill, at_the_end) = shutil.copytree(STORED / "bidder", tmp_path / "bidder"), EXPECTED["bidder"]
    places = {"events": folder / "events", "outcomes": folder / "outcomes"}

    def assert_state(expected):
        assert runtime.stats().items() >= expected["stats"].items()
        assert_scores(runtime.score, expected["scores"], within=1e-5)

    with pyfmrt.Runtime(folder / "state", clock=lambda: 1200.0, **places) as runtime:
        assert (runtime.position, runtime.model.min_count) == (1234, 2)
        assert_state(at_the_kill)
        runtime.impression("early", {"device": "device-0"})
        runtime.poll()
        runtime.poll(time=1300.0)
        runtime.flush(position=1235)
        assert_state(at_the_end)
    lines = [
        json.loads(line) for path in (folder / "outcomes").glob("*.jsonl") for line in path.read_text().splitlines()
    ]
    clicked = {line["_id"] for line in lines if line["label"]}
    assert len(lines) == 15 + at_the_end["stats"]["impressions"]  # 15 rows were given to `learn`
    assert clicked >= {"closed-in-a-file-0", "closed-0", "waiting-in-a-file-0", "waiting-0", "journaled-0", "early"}


def test_an_outcome_log_is_read_for_retraining():
    log, at_the_kill = pyfmrt.read(STORED / "bidder" / "outcomes"), EXPECTED["bidder"][0]
    model = pyfmrt.FM(log.fields)
    assert set(model.fields) == {"device", "format", "country", "region"}
    assert len(model.learn_many(log)) == at_the_kill["stats"]["rows"]


def test_a_private_state_folder_keeps_its_batch(tmp_path):
    with pyfmrt.Runtime(shutil.copytree(STORED / "private-state", tmp_path / "state")) as runtime:
        cases = EXPECTED["private-state"]
        assert_scores(runtime.score, cases)
        assert runtime.position == 30 and runtime.model.privacy_spent() == pytest.approx((3, 1e-6))
        for rows in [20] * 9 + [40]:
            runtime.learn(cases[0]["row"], 1)
            assert runtime.stats()["rows"] == rows
        runtime.flush(position=40)


@pytest.mark.parametrize("name", ["feed", "feed-of-a-switch"])
def test_a_feed(name, tmp_path):
    with pyfmrt.Replica(shutil.copytree(STORED / name, tmp_path / "feed"), refresh_every=None) as replica:
        assert replica.version == 2
        assert_scores(replica.score, EXPECTED[name])
        row = EXPECTED[name][0]["row"]
        assert replica.refresh(version=1)
        assert (
            replica.score({field: row[field] for field in row if field in replica.fields}) != EXPECTED[name][0]["score"]
        )
