"""Test log loss on real data, with default settings."""

import json

import pytest

import pyfmrt
from support.helpers import run_cli

pytestmark = pytest.mark.slow


def splits(shared, name):
    options = {"criteo": {"format": "criteo"}, "avazu": {"ignore": ["id"]}, "kuairand": {"ignore": ["time_ms"]}}
    return [
        pyfmrt.read(shared / "data" / name / f"{split}.*", **options.get(name, {})).load()
        for split in ("train", "valid", "test")
    ]


@pytest.mark.parametrize(("name", "target"), [("criteo", 0.4660), ("avazu", 0.4150)])
def test_one_pass(shared, name, target):
    train, _, test = splits(shared, name)
    model = pyfmrt.FFM(train.fields)
    model.learn_many(train)
    loss = pyfmrt.evaluate(model, test)["logloss"]
    assert loss <= target
    assert pyfmrt.evaluate(model.freeze("int8"), test)["logloss"] == pytest.approx(loss, abs=0.0005)


@pytest.mark.parametrize(
    ("name", "target"),
    [("criteo", 0.4641), ("avazu", 0.4080), ("phishing", 0.0985), ("kuairand", 0.596), ("ml-1m", 0.322)],
)
def test_stopped_early(shared, name, target):
    train, valid, test = splits(shared, name)
    model = pyfmrt.FFM(train.fields)
    model.fit(train, valid=valid)
    assert pyfmrt.evaluate(model, test)["logloss"] <= target


def test_deepfm_stopped_early(shared):
    train, valid, test = splits(shared, "criteo")
    model = pyfmrt.DeepFM(train.fields, k=8, hidden=(64, 32))
    model.fit(train, valid=valid)
    assert pyfmrt.evaluate(model, test)["logloss"] <= 0.4660


def test_from_the_command_line(shared, tmp_path):
    train, valid, test = (shared / "data" / "criteo" / f"{split}.tsv.gz" for split in ("train", "valid", "test"))
    trained = run_cli("train", train, "--format", "criteo", "--valid", valid, "-o", tmp_path / "m.fmrt")
    assert trained.returncode == 0, trained.stderr
    assert json.loads(run_cli("eval", tmp_path / "m.fmrt", test, "--json").stdout)["logloss"] <= 0.4641


@pytest.mark.slow
def test_criteos_counts_need_no_scaling(shared):
    pd = pytest.importorskip("pandas")
    estimators = pytest.importorskip("pyfmrt.integrations.sklearn")
    counts, categories = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
    train, test = (
        pd.read_csv(shared / "data" / "criteo" / f"{split}.tsv.gz", sep="\t", names=["click", *counts, *categories])
        for split in ("train", "test")
    )
    clicks, test_clicks = train.pop("click"), test.pop("click")
    raw = pyfmrt.FFM(dict.fromkeys(counts, "numeric") | dict.fromkeys(categories, "categorical"))
    raw.learn_many(train, clicks)
    adapted = estimators.FFMClassifier().fit(train, clicks).model_
    losses = [pyfmrt.evaluate(model, test, test_clicks)["logloss"] for model in (raw, adapted)]
    assert losses[0] <= 0.480 and losses[1] <= 0.475
