"""SGD(adaptive_l2=True) with the rest of the product. Its arithmetic is in test_kernels.py."""

import copy
import json
import threading

import numpy as np
import pytest

import pyfmrt
from support.helpers import bytes_of, file_of, run_cli
from support.reference import Reference

FIELDS = ["a", "b", "c"]


def adaptive(**options):
    return pyfmrt.FM(FIELDS, k=6, optimizer=pyfmrt.SGD(0.1, 0.5, 0.01, 0.01, adaptive_l2=True), **options)


def log(count, seed=0, tokens=6):
    random = np.random.default_rng(seed)
    ids = random.integers(tokens, size=(count, 3))
    return [dict(zip(FIELDS, row, strict=True)) for row in ids.tolist()], random.random(count) < 0.2 + ids[:, 0] % 2 / 2


def trained(**options):
    model = adaptive(**options)
    model.learn_many(*log(200))
    return model


def strengths(model):
    penalties = Reference(model).totals["penalties"]
    return np.array([penalties["bias"], penalties["linear"], *penalties["factors"]])


def test_the_strengths_step_down_the_slope_of_the_next_rows_loss():
    """The public code of the method climbs it."""
    first, second, start = {"a": 1, "b": 1, "c": {2: 2}}, {"a": 1, "b": 1, "c": {2: -1}}, Reference(trained())
    start.totals["penalties"] |= {"bias": 0.5, "linear": 0.5, "factors": [0.5] * 6}
    start.totals["running"] |= {"information": 1e5, "carried_error": 0}  # so that centring changes no gradient

    def after_first(name="bias", nudge=0):
        model = copy.deepcopy(start)
        model.totals["penalties"][name] = np.add(model.totals["penalties"][name], nudge)
        model.learn(first, 1)
        return model

    stepped = after_first()
    before = dict(stepped.totals["penalties"])
    stepped.learn(second, 1)
    for name, rate, nudge in [("bias", 0.1, 1e-6), ("linear", 0.1, 1e-6), ("factors", 0.5, np.eye(6)[2] * 1e-6)]:
        slope = np.log(after_first().score(second) / after_first(name, nudge).score(second)) / 1e-6
        moved = np.sum((stepped.totals["penalties"][name] - before[name]) * nudge) / 1e-6
        assert abs(slope) > 1e-7
        assert moved == pytest.approx(-rate * slope, rel=1e-3)


def test_it_recovers_from_a_strength_that_is_far_too_high():
    rows, labels = log(20_000)
    losses = {}
    for tuned in (False, True):
        model = pyfmrt.FM(FIELDS, k=0, optimizer=pyfmrt.SGD(0.02, l2=1, adaptive_l2=tuned))
        model.learn_many(rows, labels)
        losses[tuned] = pyfmrt.evaluate(model, *log(3000, seed=1))["logloss"]
    assert losses[True] < losses[False] - 0.01


@pytest.mark.parametrize("options", [{}, {"max_features": 12}, {"min_count": 2}], ids=str)
def test_resuming_gives_the_bytes_of_an_unbroken_run(tmp_path, options):
    whole, later = trained(**options), log(100, seed=1, tokens=9)
    whole.save(tmp_path / "model.fmrt")
    resumed = pyfmrt.load(tmp_path / "model.fmrt")
    whole.learn_many(*later)
    for row, label in zip(*later, strict=True):
        resumed.learn(row, label)
    assert bytes_of(resumed) == bytes_of(whole)


def test_early_stopping_keeps_the_strengths_of_the_best_epoch():
    stopped, plain = adaptive(), adaptive()
    history = stopped.fit(*log(100, tokens=40), valid=log(300, seed=1, tokens=40))
    best = next(epoch["epoch"] for epoch in history if epoch["kept"])
    plain.fit(*log(100, tokens=40), epochs=best)
    assert best < len(history)
    assert bytes_of(stopped) == bytes_of(plain)


def test_json_reads_back_to_the_same_bytes(tmp_path):
    model = trained()
    pyfmrt.convert.export_model(model, tmp_path / "model.json")
    stored = json.loads((tmp_path / "model.json").read_text())
    assert stored["header"]["totals"]["penalties"]["factors"] == strengths(model)[2:].tolist()
    assert file_of(pyfmrt.convert.import_model(tmp_path / "model.json")) == file_of(model)


@pytest.mark.parametrize("factors", [[0.1], [-1] * 6, [1e9] * 6, ["x"] * 6, None], ids=str)
def test_strengths_that_no_model_can_have_are_refused(tmp_path, factors):
    path = tmp_path / "model.json"
    pyfmrt.convert.export_model(trained(), path)
    stored = json.loads(path.read_text())
    stored["header"]["totals"]["penalties"]["factors"] = factors
    path.write_text(json.dumps(stored))
    with pytest.raises(pyfmrt.Error, match="strength"):
        pyfmrt.convert.import_model(path)


def test_frozen_mapped_and_inspected(tmp_path):
    model, (rows, _), path = trained(), log(20), tmp_path / "model.fmrt"
    model.freeze().save(path)
    assert pyfmrt.load(path, mmap=True).score_many(rows).tolist() == model.score_many(rows).tolist()
    assert f"{strengths(model)[2]:.6g}" in run_cli("inspect", path).stdout


def test_a_runtime_recovers_it_and_replicas_follow(tmp_path):
    alone, (rows, labels) = trained(), log(60, seed=1)
    alone.learn_many(rows, labels)
    for part in (slice(30), slice(30, 60)):
        with pyfmrt.Runtime(tmp_path / "state", initial=trained()) as runtime:
            runtime.publish(tmp_path / "feed")
            for row, label in zip(rows[part], labels[part], strict=True):
                runtime.learn(row, label)
            runtime.publish(tmp_path / "feed")
            recovered = bytes_of(runtime.model)
    assert recovered == bytes_of(alone)
    assert pyfmrt.Replica(tmp_path / "feed").score_many(rows).tolist() == alone.score_many(rows).tolist()


def test_threads_learn_while_another_saves():
    model, (rows, labels) = adaptive(), log(30_000, tokens=50)
    learner = threading.Thread(target=model.learn_many, args=(rows, labels), kwargs={"threads": 3})
    learner.start()
    while learner.is_alive():
        assert (strengths(copy.deepcopy(model)) >= 0).all()
    assert model.stats()["rows"] == 30_000
    assert pyfmrt.evaluate(model, *log(3000, seed=1, tokens=50))["auc"] > 0.7


@pytest.mark.parametrize("rate", [0, 1e-30, 0.1, 1000])
def test_extreme_rows_leave_everything_finite(rate):
    model = pyfmrt.FM(FIELDS, task="regression", optimizer=pyfmrt.SGD(rate, rate, 1000, 1000, adaptive_l2=True))
    for number in range(300):
        size = (-1) ** number * 10.0 ** (number % 16)
        model.learn({"a": {"x": size}, "b": {"x": 1e15, "y": -size}, "c": number % 3}, -size, abs(size))
    assert np.isfinite(copy.deepcopy(model).score({"a": "x", "b": "y"}))  # loading checks every number


def test_an_ffm_and_a_switch_refuse_it_with_the_reason():
    with pytest.raises(pyfmrt.InputError, match="adaptive_l2 is for an FM"):
        pyfmrt.FFM(FIELDS, optimizer=pyfmrt.SGD(adaptive_l2=True))
    with pytest.raises(pyfmrt.InputError, match="True or False"):
        pyfmrt.SGD(adaptive_l2="yes")
    model = trained()
    with pytest.raises(pyfmrt.InputError, match=r"adaptive_l2.*cannot be switched"):
        pyfmrt.SpaceSwitch(model, ["a"], ["d"])
    model.learn({"a": 1}, 1)
    assert model.stats()["rows"] == 201


def test_a_file_without_the_option_holds_no_penalties():
    assert b"penalties" not in file_of(pyfmrt.FM(FIELDS, optimizer=pyfmrt.SGD()))
