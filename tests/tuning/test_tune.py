"""`pyfmrt.tune`, `pyfmrt tune`, and the settings that `train --resume` changes."""

import csv
import shlex
import sys

import numpy as np
import pytest
import scipy.sparse

import pyfmrt
from pyfmrt import SGD, AdaGrad, Adam, InputError
from pyfmrt.data import parsed
from pyfmrt.passes import block_cache
from pyfmrt.tuning import search
from support.commands import command, refusal, succeeds
from support.helpers import file_of

pytest.importorskip("optuna")
KEY = "pyfmrt.tuning"
TUNE = ["tune", "train.csv", "--valid", "valid.csv", "-o", "out.fmrt"]


def log(count, seed, rank=2):
    """Generated clicks that only pairs explain."""
    users, ads = np.random.default_rng(0).normal(size=(2, 20, rank))
    random = np.random.default_rng(seed)
    pairs = random.integers(0, 20, (count, 2))
    logits = 2 * (users[pairs[:, 0]] * ads[pairs[:, 1]]).sum(axis=1)
    labels = (random.logistic(size=count) < logits).astype(int)
    return [{"user": f"u{user}", "the ad": f"a{ad}"} for user, ad in pairs], labels


TRAIN, VALID = log(600, 1), log(300, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (rows, labels) in (("train.csv", TRAIN), ("valid.csv", VALID)):
        with open(name, "w", newline="") as file:
            lines = [[label, *row.values()] for row, label in zip(rows, labels, strict=True)]
            csv.writer(file).writerows([["click", *rows[0]], *lines])


def loss_of(model, valid=VALID):
    return pyfmrt.evaluate(model, *valid)["logloss"]


def weights_of(path):
    model = pyfmrt.load(path)
    model.metadata.pop(KEY, None)
    return file_of(model)


@pytest.mark.slow
def test_the_search_starts_from_the_defaults_and_returns_its_best(capsys):
    train, valid = log(3000, 1, rank=16), log(1000, 2, rank=16)  # beyond the default k
    model, default = pyfmrt.tune(*train, valid=valid, trials=14), pyfmrt.FFM()
    default.fit(*train, valid=valid)
    trials = model.metadata[KEY]
    (best,) = (trial for trial in trials if trial["best"])
    assert trials[0]["valid_loss"] == pytest.approx(loss_of(default, valid))
    assert loss_of(model, valid) == pytest.approx(min(trial["valid_loss"] for trial in trials))
    assert loss_of(model, valid) < loss_of(default, valid) and (best["k"], best["l2"]) == (model.k, model.optimizer.l2)
    assert {trial["model"] for trial in trials} == {"fm", "ffm", "deepfm"}
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    assert len(trials) == capsys.readouterr().err.count("\n") == 14


def test_a_trial_that_is_ahead_by_chance_does_not_win(capsys):
    def noise(seed):
        return log(100, seed)[0], np.random.default_rng(seed).integers(0, 2, 100)

    trials = pyfmrt.tune(*noise(1), valid=noise(2), trials=6).metadata[KEY]
    assert trials[0]["best"] and min(trial["valid_loss"] for trial in trials) < trials[0]["valid_loss"]
    assert "within chance" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_a_seed_repeats_the_search(threads):
    first, again, other = (
        pyfmrt.tune(*log(100, 1), valid=VALID, trials=12, seed=seed, threads=threads) for seed in (5, 5, 6)
    )
    assert file_of(first) == file_of(again)
    assert first.metadata[KEY][-1]["learning_rate"] != other.metadata[KEY][-1]["learning_rate"]


@pytest.mark.parametrize(("most", "is_once"), [(parsed.MAX_ENTRIES, True), (10, False)])
def test_files_are_parsed_once_if_they_fit(monkeypatch, most, is_once):
    passes, read = [], pyfmrt.Dataset._read
    monkeypatch.setattr(parsed, "MAX_ENTRIES", most)
    monkeypatch.setattr(pyfmrt.Dataset, "_read", lambda *given: passes.append(1) or read(*given))
    data = pyfmrt.read("train.csv")
    model = pyfmrt.tune(data, valid=pyfmrt.read("valid.csv"), fields=data.fields, trials=3)
    assert len(model.metadata[KEY]) == 3 and (len(passes) == 2) == is_once


def test_rows_without_fields_a_regression_and_named_columns():
    matrix = scipy.sparse.random(200, 30, 0.2, format="csr", random_state=0)
    targets, pairs = matrix @ np.arange(30.0), [[(i % 7, 1.0), (7 + i % 3, 1.0)] for i in range(200)]
    for rows in (matrix, pairs):
        model = pyfmrt.tune(rows, targets, valid=(rows, targets), task="regression", trials=3)
        assert [(trial["model"], trial["state"] != "failed") for trial in model.metadata[KEY]] == [("fm", True)] * 3
    rows = [{**row, "y": label, "w": 2} for row, label in zip(*VALID, strict=True)]
    assert list(pyfmrt.tune(iter(rows), "y", "w", valid=iter(rows), trials=2).fields) == ["user", "the ad"]


@pytest.mark.parametrize(
    "bad",
    [{"trials": 0}, {"trials": 2.5}, {"seed": -1}, {"threads": 0}, {"task": "x"}, {"fields": "a"}, {"valid": None}],
)
def test_bad_options_are_refused_before_any_trial(monkeypatch, bad):
    monkeypatch.delattr(search, "run_trial")
    with pytest.raises(InputError):
        pyfmrt.tune(*TRAIN, **{"valid": VALID, **bad})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trials 0", "trials"),
        ("--epochs 0", "epochs"),
        ("--factor-l2 -1", "factor_l2"),
        ("--hidden 4", "deepfm"),
        ("--epsilon 1 --delta 1e-6", "spend privacy"),
        ("--optimizer dp-sgd", "spend privacy"),
        ("--resume private.fmrt", "spend privacy"),
        ("--ray local", "one machine"),
        ("-o valid.csv", "overwrite"),
    ],
)
def test_the_command_refuses_before_any_trial(monkeypatch, flags, cause):
    pyfmrt.FM(["user"], optimizer=pyfmrt.DPAdam(1, 1e-6), buckets=8).save("private.fmrt")
    monkeypatch.delattr(search, "run_trial")
    assert cause in refusal(*TUNE, *flags.split())


def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert refusal(*TUNE).endswith('pip install ".[tune]"\n')


@pytest.mark.parametrize(
    "flags",
    [
        ["--ignore", "the ad", "--seed", "3", "--threads=2"],
        ["--model", "fm", "--l2", "0.001", "--optimizer", "adam"],
        ["--dtype", "int16", "--negative-rate", "0.5"],
        ["--resume", "start.fmrt"],
    ],
)
def test_the_printed_command_makes_the_winner(monkeypatch, flags):
    monkeypatch.setattr(block_cache, "BUFFER_ENTRIES", 100)
    pyfmrt.FM(["user", "the ad"], k=2).save("start.fmrt")
    words = shlex.split(succeeds(*TUNE, "--trials", 5, "--epochs", 4, *flags).out)
    trials, tuned = pyfmrt.load("out.fmrt").metadata[KEY], weights_of("out.fmrt")
    assert len(trials) == 5 and "failed" not in {trial["state"] for trial in trials}
    if "--l2" in flags:
        assert {(trial["model"], trial["l2"]) for trial in trials} == {("fm", 0.001)}
    assert words[:2] == ["pyfmrt", "train"]
    succeeds(*words[1:])
    assert KEY not in pyfmrt.load("out.fmrt").metadata and weights_of("out.fmrt") == tuned


def test_a_search_ends_when_nothing_is_left_to_try():
    succeeds(*TUNE, "--model", "fm", "-k", 0, "--learning-rate", 0.1, "--l2", 0)
    assert len(pyfmrt.load("out.fmrt").metadata[KEY]) == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_keeps_the_best_so_far(monkeypatch, threads):
    calls, run_trial = [], search.run_trial

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) > 3:
            raise KeyboardInterrupt
        return run_trial(*arguments)

    monkeypatch.setattr(search, "run_trial", interrupted)
    result = command(*TUNE, "--threads", threads, "--epochs", 3)
    model = pyfmrt.load("out.fmrt")
    assert result.status == 130 and result.out.startswith("pyfmrt train")
    assert loss_of(model) == pytest.approx(next(trial["valid_loss"] for trial in model.metadata[KEY] if trial["best"]))
    with pytest.raises(KeyboardInterrupt):  # there is nothing to keep
        pyfmrt.tune(*TRAIN, valid=VALID)
    calls.clear()
    assert len(pyfmrt.tune(*TRAIN, valid=VALID).metadata[KEY]) == 3


def test_resume_applies_the_settings_that_can_change():
    train, again = ["train", "train.csv", "-o", "m.fmrt"], ["--resume", "m.fmrt"]
    succeeds(*train, "--l2", 0.01)
    succeeds(*train, *again, "--factor-rate", 0.1, "--max-features", 9, "--min-count", 2, "--negative-rate", 0.5)
    model = pyfmrt.load("m.fmrt")
    assert (model.optimizer, model.n_features) == (AdaGrad(factor_rate=0.1, l2=0.01), 9)
    assert (model.min_count, model.negative_rate, model.stats()["rows"]) == (2, 0.5, 1200)
    for flags, optimizer in (("--optimizer adam", Adam()), ("--optimizer sgd --l2 0.1", SGD(l2=0.1))):
        succeeds(*train, *again, *flags.split())
        assert pyfmrt.load("m.fmrt").optimizer == optimizer
    assert "not private" in refusal(*train, *again, "--optimizer", "dp-adam")


def test_resume_keeps_a_private_budget():
    options = {"batch_size": 100, "online_share": 0.5}
    pyfmrt.FM(["user", "the ad"], optimizer=pyfmrt.DPAdam(1, 1e-6, **options), buckets=8).save("m.fmrt")
    train = ["train", "train.csv", "-o", "m.fmrt", "--resume", "m.fmrt", "--epochs", 1]
    assert "its epsilon is 1.0, not 2.0" in refusal(*train, "--epsilon", 2)
    assert "not private" in refusal(*train, "--optimizer", "sgd")
    model = pyfmrt.load("m.fmrt")
    model.learn_many(*VALID)
    model.save("m.fmrt")
    succeeds(*train, "--optimizer", "dp-sgd")
    assert pyfmrt.load("m.fmrt").optimizer == pyfmrt.DPSGD(1, 1e-6, **options)
