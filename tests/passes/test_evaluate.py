"""`evaluate` with weights, a baseline and groups."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import pyfmrt
from pyfmrt import limits
from pyfmrt.passes.metrics import Metrics
from support.commands import succeeds

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "ad": RNG.integers(0, 9, 400),
        "country": RNG.choice(["de", "fr", None], 400, p=[0.6, 0.3, 0.1]),
        "w": RNG.integers(1, 4, 400),
    }
).assign(click=lambda frame: (RNG.random(400) < frame["ad"] / 10).astype(int))
MODEL = pyfmrt.FM(["ad"])
MODEL.fit(FRAME[["ad", "click"]], "click")


def expected(frame):
    scores, clicks, weights = MODEL.score_many(frame[["ad"]]), frame["click"], frame["w"]
    rate, mean = np.average(clicks, weights=weights), np.average(scores, weights=weights)
    return pytest.approx(
        {
            "rows": len(frame),
            "logloss": log_loss(clicks, scores, sample_weight=weights),
            "baseline": log_loss(clicks, np.full(len(frame), rate), sample_weight=weights),
            "auc": roc_auc_score(clicks, scores, sample_weight=weights),
            "calibration": mean / rate,
            "mean_score": mean,
            "mean_label": rate,
        }
    )


def saved(path, write):
    write(path)
    return pyfmrt.read(path), "click", "w", "country"


FORMS = {
    "table": lambda path: (FRAME, "click", "w", "country"),
    "rows": lambda path: (FRAME.to_dict("records"), "click", "w", "country"),
    "arrays": lambda path: (FRAME[["ad"]], FRAME["click"], FRAME["w"].to_numpy(), FRAME["country"]),
    "csv": lambda path: saved(path, FRAME.to_csv),
    "parquet": lambda path: saved(path, FRAME.to_parquet),
    "jsonl": lambda path: saved(path, lambda path: FRAME.to_json(path, orient="records", lines=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_group_has_the_metrics_of_its_rows(form, tmp_path):
    metrics = pyfmrt.evaluate(MODEL, *FORMS[form](tmp_path / "log"))
    groups = metrics.pop("groups")
    assert metrics == expected(FRAME)
    assert list(groups) == ["de", "fr", None]
    for country, group in groups.items():
        assert group == expected(FRAME[FRAME["country"].fillna("") == (country or "")])


def test_a_field_can_be_grouped_by_and_still_counts():
    metrics = pyfmrt.evaluate(MODEL, FRAME[["ad", "click"]], "click", by="ad")
    assert metrics["groups"][3]["mean_score"] == pytest.approx(MODEL.score({"ad": 3}))


def test_a_regressions_baseline_is_the_deviation_of_its_labels():
    labels = 1e9 + RNG.normal(size=100)
    metrics = pyfmrt.evaluate(pyfmrt.FM(task="regression"), [{}] * 100, labels)
    assert (metrics["baseline"], metrics["mean_label"]) == pytest.approx((labels.std(), labels.mean()))


def test_a_runtime_and_a_replica(tmp_path):
    rows = FRAME[["ad", "click"]]
    with pyfmrt.Runtime(tmp_path / "state", MODEL) as runtime:
        runtime.publish(tmp_path / "feed")
        with pyfmrt.Replica(tmp_path / "feed") as replica:
            for served in (runtime, replica):
                assert pyfmrt.evaluate(served, rows, "click") == pytest.approx(pyfmrt.evaluate(MODEL, rows, "click"))


def test_bad_groups(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 2)
    for by, cause in (
        ("abc", "no row has"),
        ([1, 2, 3], "more than 2"),
        ([[1]] * 3, "one plain value"),
        ([1], "1 groups"),
    ):
        with pytest.raises(pyfmrt.InputError, match=cause):
            pyfmrt.evaluate(MODEL, [{"ad": 1}] * 3, [1, 0, 1], by=by)


@pytest.mark.slow
def test_the_auc_of_many_rare_clicks_is_found_in_bounded_memory():
    scores = 1 / (1 + np.exp(-RNG.normal(-7, 1, 3_000_000)))
    clicks, metrics = (RNG.random(len(scores)) < scores).astype(float), Metrics(binary=True)
    tracemalloc.start()
    for start in range(0, len(scores), 50_000):
        metrics.add(scores[start : start + 50_000], clicks[start : start + 50_000])
    found, peak = metrics.overall()["auc"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(roc_auc_score(clicks, scores), abs=1e-6)
    assert peak < 10 * len(scores)


@pytest.mark.slow
def test_the_command_prints_and_draws_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("m")
    FRAME.replace({"fr": "$\\frac\x1b[2J$"}).to_csv("log")
    arguments = ["eval", "m", "log", "--weight", "w", "--by", "country"]
    groups = json.loads(succeeds(*arguments, "--json").out)["groups"]
    assert groups[""] == expected(FRAME[FRAME["country"].isna()])
    printed = succeeds(*arguments, "--plot", "plot.svg").out
    assert "(missing)" in printed and "\x1b" not in printed
    assert "Calibration by country" in (tmp_path / "plot.svg").read_text()
