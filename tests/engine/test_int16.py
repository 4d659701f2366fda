"""An FFM that learns on 16-bit vectors, through everything that a model can go through."""

import copy
import pickle

import numpy as np
import pytest

import pyfmrt
from support.helpers import bytes_of, repeating
from support.samples import FIELDS, mixed_rows

ROWS, LABELS = mixed_rows(600, seed=1)


def trained(dtype="int16", stop=400, **options):
    model = pyfmrt.FFM(FIELDS, dtype=dtype, **options)
    model.learn_many(ROWS[:stop], LABELS[:stop])
    return model


def assert_alike(first, second, tolerance=2e-3):
    np.testing.assert_allclose(first.score_many(ROWS), second.score_many(ROWS), atol=tolerance)


def test_it_learns_what_float32_does_row_by_row_or_in_a_batch():
    model = pyfmrt.FFM(FIELDS, dtype="int16")
    for row, label in zip(ROWS[:400], LABELS[:400], strict=True):
        model.learn(row, label)
    assert bytes_of(model) == bytes_of(trained())
    assert_alike(model, trained("float32"))
    assert (model.dtype, trained("float32").dtype, model.freeze("int8").dtype) == ("int16", "float32", "int8")
    assert model.explain(ROWS[0])["raw"] == pytest.approx(model.score(ROWS[0], raw=True), abs=1e-6)


def test_it_takes_at_most_60_percent_of_the_memory_of_a_wide_model():
    names = [f"f{number}" for number in range(39)]
    rows, sizes = [dict.fromkeys(names, number) for number in range(1000)], []
    for dtype in ("int16", "float32"):
        (model := pyfmrt.FFM(names, dtype=dtype)).learn_many(rows, [0, 1] * 500)
        sizes.append(model.stats()["bytes"])
    assert sizes[0] <= 0.6 * sizes[1]


@pytest.mark.parametrize("form", ["file", "pickle", "json"])
def test_it_resumes_to_the_bit(tmp_path, form):
    model, path = trained(), tmp_path / "model"
    if form == "json":
        pyfmrt.convert.export_model(model, path, "json")
        resumed = pyfmrt.convert.import_model(path)
    else:
        model.save(path)
        resumed = pyfmrt.load(path) if form == "file" else pickle.loads(pickle.dumps(model))
    resumed.learn_many(ROWS[400:], LABELS[400:])
    assert resumed.dtype == "int16" and bytes_of(resumed) == bytes_of(trained(stop=600))


@pytest.mark.parametrize(("dtype", "tolerance"), [("int16", 0), ("float32", 1e-6), ("float16", 1e-4), ("int8", 2e-3)])
def test_it_freezes(dtype, tolerance):
    assert_alike(trained().freeze(dtype), trained(), tolerance)


def test_fit_keeps_its_best_epoch():
    model, valid = pyfmrt.FFM(FIELDS, dtype="int16"), (ROWS[400:], LABELS[400:])
    history = model.fit(ROWS[:400], LABELS[:400], valid=valid)
    assert model.dtype == "int16"
    assert pyfmrt.evaluate(model, *valid)["logloss"] == pytest.approx(min(epoch["valid_loss"] for epoch in history))


def test_it_merges_as_float32_does():
    merged = []
    for dtype in ("int16", "float32"):
        base = trained(dtype, 200)
        branches = [copy.deepcopy(base), copy.deepcopy(base)]
        for branch, part in zip(branches, (slice(200, 400), slice(400, 600)), strict=True):
            branch.learn_many(ROWS[part], LABELS[part])
        merged.append(pyfmrt.merge(branches, base=base))
        assert merged[-1].dtype == dtype
        assert_alike(pyfmrt.merge([base, base], base=base), base, 1e-5)
        merged[-1].learn_many(ROWS, LABELS)
    assert_alike(*merged)


def test_it_switches_as_float32_does():
    rows, labels = mixed_rows(3000, seed=2)
    overlap, finished = [{**row, "domain": f"new {row.get('site')}"} for row in rows], []
    for dtype in ("int16", "float32"):
        switch = pyfmrt.SpaceSwitch(trained(dtype), ["site"], {"domain": "categorical"})
        switch.learn_many(overlap[:2000], labels[:2000])
        switch = pickle.loads(pickle.dumps(switch))
        switch.cut_over()
        later = [{name: value for name, value in row.items() if name != "site"} for row in overlap[2000:]]
        switch.learn_many(later, labels[2000:])
        model = switch.finish()
        assert model.dtype == dtype
        finished.append(model.score_many(later))
    np.testing.assert_allclose(*finished, atol=0.01)


def test_a_runtime_restarts_to_the_bit_and_feeds_a_replica(tmp_path):
    with pyfmrt.Runtime(tmp_path / "state", pyfmrt.FFM(FIELDS, dtype="int16")) as runtime:
        for number, (row, label) in enumerate(zip(ROWS[:400], LABELS[:400], strict=True)):
            runtime.learn(row, label)
            if number % 200 == 199:
                runtime.publish(tmp_path / "feed", dtype="int8")
    with pyfmrt.Runtime(tmp_path / "state") as runtime, pyfmrt.Replica(tmp_path / "feed") as replica:
        assert bytes_of(runtime.model) == bytes_of(trained())
        assert_alike(replica, trained().freeze("int8"), 0)


@pytest.mark.slow
def test_threads_that_learn_at_once_agree_on_a_growing_scale():
    rows = [{"a": a, "b": b} for a in "xy" for b in "xy"] * 2000
    labels = [row["a"] == row["b"] for row in rows]
    model = pyfmrt.FFM(["a", "b"], optimizer=pyfmrt.AdaGrad(factor_rate=2, factor_l2=0), dtype="int16")
    with repeating(lambda: model.score_many(rows), lambda: model.learn_many(rows, labels)):
        model.learn_many(rows, labels, threads=2)
    assert model.score_many(rows[:4]) == pytest.approx([1, 0, 0, 1], abs=0.01)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pyfmrt.FM(dtype="int16"), "is for an FFM"),
        (lambda: pyfmrt.DeepFM(dtype="int16"), "is for an FFM"),
        (lambda: pyfmrt.FFM(k=0, dtype="int16"), "with k above 0"),
        (lambda: pyfmrt.FFM(["a"], optimizer=pyfmrt.DPAdam(1, 1e-6), buckets=8, dtype="int16"), "learns in float32"),
        (lambda: pyfmrt.FFM(dtype="int8"), "too coarse to learn in"),
        (lambda: pyfmrt.FFM(dtype="double"), "dtype must be"),
    ],
)
def test_what_it_does_not_go_with_is_refused(make, reason):
    with pytest.raises(pyfmrt.InputError, match=reason):
        make()
