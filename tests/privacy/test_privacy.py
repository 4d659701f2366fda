"""A private model as its user meets it: the ledger, the refusals, what its files show, and what it learns."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, PrivacyBudgetError
from pyfmrt.data.generated import FIELDS as LOG_FIELDS
from pyfmrt.data.generated import AdLog
from pyfmrt.ledger import Ledger
from pyfmrt.model import trainer_for
from pyfmrt.passes.epochs import Observer
from pyfmrt.privacy import accounting, online, randomness
from pyfmrt.privacy._gradient import UNITS
from pyfmrt.scorer import engine_of
from support.helpers import file_of, repeating, run_python
from support.samples import FIELDS, mixed_rows

ROWS, LABELS = mixed_rows(40)


def adam(**options):
    """With every row in every step, a fit needs no search for its noise."""
    return pyfmrt.DPAdam(2, 1e-6, **{"batch_size": 10, "sampling_rate": 1, **options})


def private(make=pyfmrt.FM, **options):
    return make(FIELDS, buckets=64, optimizer=adam(**options))


@pytest.fixture
def steps(monkeypatch):
    """The sum and the noise multiplier of each step that is taken."""
    seen, honest = [], randomness.noised

    def noised(sums, deviation):
        seen.append((sums.copy(), deviation / UNITS))
        return honest(sums, deviation)

    monkeypatch.setattr(randomness, "noised", noised)
    return seen


def test_online_weights_move_only_when_a_batch_fills(make):
    model = private(make)
    empty = file_of(model)
    assert {model.learn(row, 1) for row in ROWS[:9]} == {0.5}
    assert (file_of(model), model.privacy_spent(), model.stats()["rows"]) == (empty, (0, 0), 0)
    assert model.learn(ROWS[9], 1, weight=0) == 0.5
    assert (model.privacy_spent(), model.stats()["rows"]) == ((2, 1e-6), 10)
    scores = model.score_many(ROWS)
    assert np.all(scores != 0.5)
    assert np.array_equal(model.learn_many(ROWS[:15], LABELS[:15]) == scores[:15], np.arange(15) < 10)


def test_fit_and_online_share_the_budget(make, steps):
    model = private(make, online_share=0.25)
    history = model.fit(ROWS, LABELS, epochs=4)
    assert [(epoch["rows"], epoch["train_loss"]) for epoch in history] == [(None, None)] * 4
    assert model.privacy_spent() == pytest.approx((1.5, 0.75e-6))
    model.learn_many(ROWS, LABELS)
    assert model.privacy_spent() == (2, 1e-6)
    fit, later = 2 * accounting.noise_for_one_release(1.5, 0.75e-6), accounting.noise_for_one_release(0.5, 0.25e-6)
    assert [noise for _, noise in steps] == pytest.approx([fit] * 4 + [later] * 4)


@pytest.mark.parametrize("calls", [("fit", "fit"), ("fit", "learn_many"), ("learn_many", "fit")])
def test_the_budget_is_never_overspent(calls, tmp_path):
    model = private()
    getattr(model, calls[0])(ROWS, LABELS)
    model.save(tmp_path / "m.fmrt")
    for same in (model, pyfmrt.load(tmp_path / "m.fmrt"), copy.deepcopy(model)):
        with pytest.raises(PrivacyBudgetError):
            getattr(same, calls[1])(ROWS, LABELS)
        assert file_of(same) == file_of(model)
    assert model.freeze("int8").privacy_spent() == (2, 1e-6)


def test_bad_input_spends_nothing():
    model = private()
    for rows, labels in [([], []), (ROWS, [*LABELS[1:], 7])]:
        with pytest.raises(InputError):
            model.fit(rows, labels)
    assert file_of(model) == file_of(private())


def test_an_interrupted_fit_stays_charged():
    class Interrupter(Observer):
        def progress(self, *_):
            raise KeyboardInterrupt

    model = private()
    with pytest.raises(KeyboardInterrupt):
        trainer_for(engine_of(model), 1).fit(ROWS, LABELS, None, None, None, Interrupter())
    assert model.privacy_spent() == (2, 1e-6)


@pytest.mark.parametrize(("owner", "name", "taken"), [(online.OnlineBatcher, "charge", 2), (randomness, "noised", 1)])
def test_an_interrupted_step_uses_no_row_twice(monkeypatch, steps, owner, name, taken):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = private()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.learn_many(ROWS[:10], LABELS[:10])
    model.learn_many(ROWS[:10], LABELS[:10], [0] * 10)
    assert [sums.any() for sums, _ in steps] == [True, False][-taken:]


def test_stopping_early_gives_no_budget_back():
    model = private(public=["valid"], online_share=0.5, learning_rate=0.01, batch_size=1000)
    history = model.fit([{}] * 3000, [1] * 3000, valid=([{}], [0]), epochs=9)
    assert [epoch["kept"] for epoch in history] == [True, False, False]
    assert model.privacy_spent() == (1, 0.5e-6)
    with pytest.raises(PrivacyBudgetError):
        model.fit(ROWS, LABELS)


def test_a_fit_samples_as_it_was_accounted_and_noises_empty_steps(monkeypatch, steps):
    asked = []
    monkeypatch.setattr(accounting, "noise_for_sampled_steps", lambda *budget: asked.append(budget) or 1.25)
    private(sampling_rate=0.01).fit([{}], [1], epochs=3)
    assert asked == [(2, 1e-6, 0.01, 300)]
    assert [noise for _, noise in steps] == [1.25] * 300
    assert sum(sums.any() for sums, _ in steps) < 20


def test_the_ledger_outlasts_reading_saving_and_a_switch():
    broken, unbroken = (pyfmrt.FM(["old"], buckets=8, optimizer=adam(public=["overlap"])) for _ in range(2))
    unbroken.learn_many([{"old": 1}] * 200, [1] * 200)
    broken.learn_many([{"old": 1}] * 100, [1] * 100)
    assert broken.privacy_spent() == broken.privacy_spent()
    switch = pyfmrt.SpaceSwitch(pickle.loads(pickle.dumps(broken)), ["old"], ["new"])
    for _ in range(100):
        switch.learn({"old": 1, "new": 2}, 1)
    assert switch.privacy_spent() == unbroken.privacy_spent()


@pytest.mark.parametrize("stored", [{"steps": 3}, {"fit_share": 0.5}, {"online_share": 0.5}, {"fit_share": 1.0}])
def test_a_ledger_that_cannot_be_is_refused(stored):
    with pytest.raises(InputError, match="ledger"):
        Ledger.from_map({**Ledger()._asdict(), **stored}, adam())


def test_threads_put_each_row_in_one_step(steps):
    model = private(pyfmrt.FFM, learning_rate=0, factor_rate=0)
    with repeating(lambda: file_of(model), lambda: model.score(ROWS[0])), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda count: model.learn_many([{}] * count, [0] * count), [1, 7, 12] * 10))
    assert model.stats()["rows"] == 200
    assert len(steps) == 20
    assert len({sums.sum() for sums, _ in steps}) == 1


@pytest.mark.real_noise
def test_copies_draw_their_own_noise():
    model = private()
    model.learn_many(ROWS, LABELS)
    copies = [pickle.loads(pickle.dumps(model)) for _ in range(2)]
    for each in copies:
        each.learn_many(ROWS, LABELS)
    assert file_of(copies[0]) != file_of(copies[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_draw_their_own_noise_and_leave_the_waiting_rows():
    lines = run_python("""
        import os, pyfmrt
        model = pyfmrt.FM(["a"], buckets=8, optimizer=pyfmrt.DPSGD(1, 1e-6, batch_size=4))
        model.learn_many([{"a": 1}] * 7, [1] * 7)
        for _ in range(3):
            if child := os.fork():
                os.waitpid(child, 0)
                continue
            model.learn_many([{"a": 1}] * 5, [1] * 5)
            print(model.stats()["rows"], model.score_many([{"a": a} for a in range(9)]).tolist(), flush=True)
            os._exit(0)
    """).splitlines()
    assert len(set(lines)) == 3
    assert all(line.startswith("8 ") for line in lines)


@pytest.mark.parametrize("call", ["fit", "learn_many"])
@pytest.mark.parametrize("ids", [{"buckets": 64}, {"vocabulary": {"user": ["u", "only-once"], "ad": [1]}}])
def test_files_differ_in_nothing_but_noised_numbers(monkeypatch, make, call, ids):
    """So if the noised sums are made the same, the files are."""
    monkeypatch.setattr(randomness, "noised", lambda sums, _: np.arange(len(sums), dtype=np.float32) * 1e3)
    odd = {"user": ["only-once", *map(str, range(50))], "ad": 1, "stray": 1}
    neighbours = [[{"user": "u"}] * 25, [odd] + [{"user": "u"}] * (25 if call == "fit" else 24)]
    files = []
    for rows in neighbours:
        model = make(["user", "ad"], optimizer=adam(), on_unknown_field="ignore", **ids)
        getattr(model, call)(rows, [row is odd for row in rows])
        files.append((pickle.dumps(model), file_of(model.freeze("int8")), repr(model), model.stats()["bytes"]))
    assert files[0] == files[1]
    assert msgpack.unpackb(file_of(model))["header"]["totals"]["ledger"]["steps"] == (5 if call == "fit" else 2)


@pytest.mark.parametrize("public", [[], ["ids"]])
def test_fields_and_tokens_come_and_go_while_rows_wait(make, public):
    model = make(FIELDS, buckets=None if public else 64, optimizer=adam(public=public))
    model.learn_many(ROWS[:15], LABELS[:15])
    assert model.forget("ad", ROWS[0]["ad"])
    model.remove_field("site")
    model.add_field("hour")
    later = [{"hour": 1, "ad": "a1"}] * 5
    model.learn_many(later, [1] * 5)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.score(later[0]) == model.score(later[0])
    assert loaded.n_features == model.n_features == (model.n_features if public else 64)
    assert loaded.privacy_spent() == (2, 1e-6)


def test_a_vocabulary_is_all_that_a_model_holds():
    fields = {"site": "categorical", "bid": "numeric", "price": pyfmrt.Binned([1, 5])}
    model = pyfmrt.FFM(fields, vocabulary={"site": ["a", "b"]}, optimizer=adam())
    model.learn_many([{"site": "c", "bid": 2, "price": 3}] * 10, [1] * 10)
    assert model.n_features == 6
    assert model.explain({"site": "c", "bid": 2, "price": 0})["unseen"] == ["site"]
    with pytest.raises(InputError, match="vocabulary is fixed"):
        model.add_field("ad")


@pytest.mark.parametrize(
    ("options", "cause", "public"),
    [
        ({}, "buckets or a vocabulary", ["ids"]),
        ({"buckets": 8, "min_count": 2}, "how often ids occur", ["ids"]),
        ({"buckets": 8, "max_features": 4}, "how often ids occur", ["ids"]),
        ({"buckets": 8, "fields": None}, "must be declared", None),
        ({"buckets": 8, "on_unknown_field": "add"}, "must be declared", None),
        ({"buckets": 8, "vocabulary": {"a": [1]}}, "has no buckets", None),
        ({"vocabulary": ["a"]}, "must map", None),
        ({"vocabulary": {}}, "must list", None),
        ({"vocabulary": {"a": "text"}}, "must list", None),
        ({"vocabulary": {"a": [1], "b": [1]}}, "no field", None),
    ],
)
def test_models_that_would_leak_are_refused(options, cause, public):
    options = {"fields": ["a"], **options}
    with pytest.raises(InputError, match=cause):
        pyfmrt.FM(optimizer=adam(), **options)
    if public:
        model = pyfmrt.FM(optimizer=adam(public=public), **options)
        model.learn_many([{"a": 1}] * 10, [1] * 10)
        assert model.n_features == 1


def test_calls_that_would_leak_are_refused():
    model = private()
    for cause, call in {
        '"valid"': lambda: model.fit(ROWS, LABELS, valid=(ROWS, LABELS)),
        "overlap": lambda: pyfmrt.SpaceSwitch(model, ["site"], ["domain"]),
        "private": lambda: pyfmrt.merge([model, private()]),
        "limit is": lambda: private(sampling_rate=1e-6).fit(ROWS, LABELS),
        "not private": pyfmrt.FM().privacy_spent,
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert file_of(model) == file_of(private())


@pytest.mark.parametrize(
    "bad",
    [
        *({name: value} for name in ("epsilon", "delta", "clip", "sampling_rate") for value in (0, np.nan, np.inf)),
        *({"online_share": share} for share in (1, 1e-9)),
        *({"public": public} for public in ("ids", ["rows"], 3)),
        {"batch_size": 0},
        {"shrinkage": -1},
    ],
    ids=str,
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        pyfmrt.DPAdam(**{"epsilon": 1, "delta": 1e-6, **bad})


def test_only_fit_needs_the_extra():
    printed = run_python("""
        import sys
        sys.modules["dp_accounting"] = sys.modules["scipy"] = sys.modules["ssl"] = None
        import pyfmrt
        model = pyfmrt.FM(["a"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6, batch_size=1))
        try:
            model.fit([{"a": 1}], [1])
        except pyfmrt.Error as error:
            print(error)
        model.learn({"a": 1}, 1)
        print(model.privacy_spent())
    """)
    assert "[privacy]" in printed
    assert printed.endswith("(1.0, 1e-06)")


@pytest.mark.parametrize("optimizer", [pyfmrt.DPAdam, pyfmrt.DPSGD])
@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, pyfmrt.DeepFM])
def test_the_defaults_learn_an_xor(kind, optimizer):
    """A linear model's loss is 0.69, and the best is 0.20."""
    a, b, flipped = np.random.default_rng(0).random((3, 20_000)) < [[0.5], [0.5], [0.05]]
    rows, labels = [{"a": int(i), "b": int(j)} for i, j in zip(a, b, strict=True)], a ^ b ^ flipped
    model = kind(["a", "b"], buckets=256, optimizer=optimizer(3, 1e-6))
    model.fit(rows, labels)
    assert pyfmrt.evaluate(model, rows, labels)["logloss"] < 0.35


def test_the_defaults_learn_online():
    (rows, labels), (later, clicks) = AdLog().rows(100_000), AdLog().rows(10_000, 100_000)
    model = pyfmrt.FM(LOG_FIELDS, buckets=4096, optimizer=pyfmrt.DPAdam(8, 1e-6))
    model.learn_many(rows, labels)
    result = pyfmrt.evaluate(model, later, clicks)
    assert result["auc"] > 0.57
    assert result["calibration"] == pytest.approx(1, abs=0.25)


@pytest.mark.slow
def test_the_target_on_criteo(shared):
    """The mean of three runs varies by about 0.0012 in AUC and 0.0007 in loss. The allowances are for that."""
    train, test = (
        pyfmrt.read(shared / "data" / "criteo" / f"{split}.*", format="criteo").load() for split in ("train", "test")
    )
    results = []
    for _ in range(3):
        model = pyfmrt.DeepFM(train.fields, k=8, hidden=(64, 32), buckets=2**15, optimizer=pyfmrt.DPAdam(3, 1e-6))
        model.fit(train, epochs=5)
        results.append(pyfmrt.evaluate(model, test))
    assert np.mean([result["auc"] for result in results]) >= 0.730 - 0.005
    assert np.mean([result["logloss"] for result in results]) <= 0.483 + 0.001
