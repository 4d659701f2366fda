"""What every kind of model promises."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

import pyfmrt
from pyfmrt.model import from_parts
from pyfmrt.passes import metrics
from pyfmrt.schema import parse_fields
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage.modelfile import ModelParts
from support.helpers import bytes_of, run_python
from support.samples import FIELDS, mixed_rows, trained

ROWS, LABELS = mixed_rows(200, seed=1)
OPTIMIZERS = [pyfmrt.AdaGrad(), pyfmrt.AdaGrad(per_weight=True), pyfmrt.SGD(), pyfmrt.Adam()]


class Campaign(pyfmrt.FFM):
    pass


def test_learning_lowers_the_loss(make):
    model = make()
    rows, labels = mixed_rows(3000, seed=2)
    assert pyfmrt.evaluate(model, rows, labels)["logloss"] == pytest.approx(math.log(2))
    model.fit(*mixed_rows(5000))
    rate = np.mean(labels)
    assert pyfmrt.evaluate(model, rows, labels)["logloss"] < -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_pairs_learn_what_a_linear_model_cannot(kind):
    rows = [{"a": a, "b": b} for a in "xy" for b in "xy"] * 100
    labels = [row["a"] == row["b"] for row in rows]
    losses = []
    for k in (0, 4):
        model = kind(["a", "b"], k=k)
        model.fit(rows, labels, epochs=3)
        losses.append(pyfmrt.evaluate(model, rows, labels)["logloss"])
    assert losses[0] > 0.69 and losses[1] < 0.05


@pytest.mark.parametrize("normalize", [False, True])
def test_learn_returns_the_score_from_before(make, normalize):
    model = make(normalize=normalize, negative_rate=0.5)
    for row, label in zip(ROWS, LABELS, strict=True):
        assert model.score(row) == model.learn(row, label)


@pytest.mark.parametrize(
    "options", [{}, {"fields": None}, {"max_features": 30}, {"min_count": 2}, {"buckets": 40}], ids=str
)
def test_a_batch_learns_as_its_rows_would_one_by_one(make, options):
    weights = np.arange(len(ROWS)) % 3
    batched, single = make(**options), make(**options)
    scores = batched.learn_many(ROWS, LABELS, weights)
    assert scores.tolist() == [single.learn(*example) for example in zip(ROWS, LABELS, weights, strict=True)]
    assert bytes_of(batched) == bytes_of(single)


def test_scoring_changes_nothing(make):
    model = trained(make)
    before = bytes_of(model)
    unseen = [{"site": f"new{number}", "ad": "a1"} for number in range(1000)]
    assert set(model.score_many(unseen)) == {model.score(unseen[0])} == {model.score({"ad": "a1"})}
    model.explain(unseen[0])
    model.score_candidates({"bid": 1}, unseen)
    assert bytes_of(model) == before


def test_an_empty_row_scores_the_bias_wherever_it_stands(make):
    model = trained(make, normalize=True)
    parts = model.explain({})
    assert model.score({}, raw=True) == model.score([], raw=True) == pytest.approx(parts["bias"] + parts["network"])
    assert parts["bias"] != 0
    scores = model.score_many([{}, ROWS[0], {"bid": 0}, []])
    assert scores[0] == scores[2] == scores[3] == model.score({})
    assert np.isfinite(model.learn_many([{}, ROWS[0], {"bid": 0}], [1, 0, 1])).all()
    assert model.score_many([]).shape == model.learn_many([], []).shape == (0,)


def test_rows_that_are_all_empty_teach_the_bias(make):
    model = make()
    model.fit([{}] * 100, [1] * 100)
    assert model.score_candidates({}, [[]] * 100, select=range(100)).min() > 0.9


def test_raw_is_the_logit(make):
    model = trained(make)
    assert model.score(ROWS[0]) == pytest.approx(1 / (1 + math.exp(-model.score(ROWS[0], raw=True))))


def test_regression(make):
    model = make(task="regression")
    rows = [{"bid": bid, "site": site} for bid in (-1, 0.5, 2) for site in "ab"] * 200
    labels = [3 * row["bid"] + (row["site"] == "a") for row in rows]
    history = model.fit(rows, labels, epochs=20)
    assert pyfmrt.evaluate(model, rows, labels)["rmse"] < 0.1 < history[0]["train_loss"]
    assert model.score(rows[0]) == model.score(rows[0], raw=True) < 0


def test_negative_rate_corrects_a_down_sampled_log(make):
    model = make(negative_rate=0.1)
    model.fit([{"site": "a"}] * 2000, [0, 1] * 1000, epochs=3)  # of 1 click to 10 others
    assert model.score({"site": "a"}) == pytest.approx(1 / 11, abs=0.01)


def test_weights_count_as_repeats_and_zero_is_no_row(make):
    model = make()
    model.fit([{"site": "a"}] * 2000, [0, 1] * 1000, [1, 3] * 1000, epochs=3)
    assert model.score({"site": "a"}) == pytest.approx(0.75, abs=0.02)
    before = bytes_of(model)
    model.learn({"site": "new"}, 1, weight=0)
    assert bytes_of(model) == before


def test_labels_and_weights_may_name_a_column(make):
    named, given = make(), make()
    named.learn_many([{**row, "y": label, "w": 2} for row, label in zip(ROWS, LABELS, strict=True)], "y", "w")
    given.learn_many(ROWS, [2 * label - 1 for label in LABELS], [2] * len(ROWS))
    assert bytes_of(named) == bytes_of(given)


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"negative_rate": 0.2}], ids=str)
def test_explanations_sum_to_the_raw_score(make, options):
    model = trained(make, on_unknown_field="ignore", **options)
    for row in ROWS[:20]:
        parts = model.explain(row)
        total = parts["bias"] + sum(parts["features"].values()) + sum(parts["pairs"].values()) + parts["network"]
        assert total == pytest.approx(parts["raw"]) == pytest.approx(model.score(row, raw=True), abs=1e-6)
    parts = model.explain({"site": "s1", "ad": "never", "tags": None, "bid": 2, "age": 3, "price": 1, "other": 1})
    assert (parts["unseen"], parts["missing"], parts["ignored"]) == (["ad"], ["tags", "item"], ["other"])
    assert list(parts["features"]) == ["site", "bid", "age", "price"]


def test_adding_a_field_changes_no_score_until_it_is_learned(make):
    model = trained(make)
    before = model.score_many(ROWS)
    model.add_field("weather")
    rainy = [{**row, "weather": "rain"} for row in ROWS]
    np.testing.assert_allclose(model.score_many(rainy), before, atol=1e-7)
    model.learn_many(rainy, [1] * len(rainy))
    assert model.explain(rainy[0])["features"]["weather"] > 0
    assert model.fields == {**FIELDS, "weather": "categorical"}
    with pytest.raises(pyfmrt.InputError, match="already a field 'weather'"):
        model.add_field("weather")


def test_growing_the_table_changes_no_score(make):
    model = trained(make, optimizer=pyfmrt.AdaGrad(0, 0, network_rate=0))
    before, count = model.score_many(ROWS), model.n_features
    model.learn_many([{"site": number} for number in range(20_000)], [0] * 20_000)
    assert model.n_features == count + 20_000
    assert model.score_many(ROWS).tolist() == before.tolist()


def test_a_removed_field_is_erased_and_can_come_back_clean(make):
    model = trained(make, on_unknown_field="ignore")
    count = model.n_features
    without = model.score_many([{**row, "site": None} for row in ROWS])
    model.remove_field("site")
    assert model.n_features == count - 6 and "site" not in model.fields
    model.add_field("site")
    for kept in (model, pickle.loads(bytes_of(model))):
        np.testing.assert_allclose(kept.score_many(ROWS), without, atol=1e-7)


def test_a_forgotten_token_is_as_one_never_seen(make):
    model = trained(make)
    count = model.n_features
    assert model.forget("site", "s1") and not model.forget("site", "s1")
    for kept in (model, pickle.loads(bytes_of(model))):
        assert kept.score({"site": "s1", "ad": "a1"}) == kept.score({"ad": "a1"})
        assert kept.n_features == count - 1


def test_fields_are_added_as_learn_meets_them_if_none_were_declared(make):
    model = make(None)
    assert model.score({"site": "a"}) == 0.5 and model.fields == {}
    model.learn({"site": "a"}, 1)
    model.learn({"ad": "b", "site": "a"}, 1)
    assert model.fields == {"site": "categorical", "ad": "categorical"}


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"buckets": 1}, [{"a": "x"}, {"a": "x", "b": "y"}, {"b": "y", "c": "z"}]),
        ({"normalize": True}, [[(0, 1, 1), (0, 2, 1)], [(0, 1, 1), (1, 2, 1)], [(1, 1, 1), (3, 2, 1)]]),
    ],
)
def test_the_row_that_adds_a_field_returns_its_score_from_before(make, options, rows):
    model = make(None, **options)
    scores = [(model.score(row), model.learn(row, 1)) for row in rows]
    assert all(before == returned for before, returned in scores)
    assert make(None, **options).learn_many(rows, [1] * 3).tolist() == [before for before, _ in scores]


def test_each_policy_for_unknown_fields(make):
    model = trained(make)
    with pytest.warns(UserWarning, match="no field 'typo'") as caught:
        assert model.score({"typo": 1, "ad": "a1"}) == model.learn({"typo": 2, "ad": "a1"}, 1)
    assert len(caught) == 1 and model.stats()["unknown_fields"] == 2
    assert make(on_unknown_field="ignore").score({"typo": 1}) == 0.5
    strict = make(on_unknown_field="error")
    for call in (strict.score, lambda row: strict.learn(row, 1), lambda row: strict.learn_many([{}, row], [1, 1])):
        with pytest.raises(pyfmrt.InputError, match="no field 'typo'"):
            call({"typo": 1})
    assert strict.stats()["rows"] == 0


def test_stats(make):
    model = trained(make)
    stats = model.stats()
    assert (stats["rows"], stats["features"], stats["fields"]) == (300, model.n_features, len(FIELDS))
    assert stats["bytes"] > model.freeze("int8").stats()["bytes"] > 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_saving_loading_and_learning_on_is_as_never_stopping(make, optimizer, tmp_path):
    def learn_on(model):
        model.add_field("late")
        model.learn_many([{**row, "late": row.get("ad")} for row in ROWS[20:]], LABELS[20:])
        model.fit(ROWS, LABELS, epochs=2)
        return bytes_of(model)

    unbroken = make(optimizer=optimizer, seed=3)
    unbroken.learn_many(ROWS[:20], LABELS[:20])
    unbroken.save(tmp_path / "half.fmrt")
    assert learn_on(pyfmrt.load(tmp_path / "half.fmrt")) == learn_on(unbroken)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_score_alike_and_learn_apart(make, duplicate):
    assert duplicate(make()).score(ROWS[0]) == 0.5
    model = trained(make)
    twin, before = duplicate(model), model.score(ROWS[0])
    assert type(twin) is type(model) and twin.learn(ROWS[0], 1) == before
    assert twin.score(ROWS[0]) > model.score(ROWS[0]) == before


@pytest.mark.slow
def test_one_seed_gives_one_model_whatever_else_the_process_does(tmp_path):
    script = """
        import sys, pyfmrt
        from support import samples
        models = [pyfmrt.FFM(samples.FIELDS, seed=seed) for seed in (7, 7, 8)]
        for row, label in zip(*samples.mixed_rows(100)):
            for model in models:
                model.learn({**row, "tags": {"Łódź", "b", "c"}}, label)
        for number, model in enumerate(models):
            model.save(f"{sys.argv[1]}-{number}")
    """
    for name in "12":
        run_python(script, tmp_path / name, env={"PYTHONHASHSEED": name})
    assert len({(tmp_path / name).read_bytes() for name in ("1-0", "1-1", "2-0", "2-1")}) == 1
    assert pyfmrt.load(tmp_path / "1-2").score(ROWS[0]) != pyfmrt.load(tmp_path / "1-0").score(ROWS[0])


def test_fit_stops_early_and_keeps_the_best_epoch(make):
    random = np.random.default_rng(0)
    rows = [{"site": number % 100, "ad": number % 7} for number in range(300)]
    valid = (rows, random.integers(2, size=300))  # labels are noise, so every epoch overfits further
    model, labels = make(), random.integers(2, size=300)
    history = model.fit(rows, labels, valid=valid)
    best = min(history, key=lambda epoch: epoch["valid_loss"])
    assert [epoch for epoch in history if epoch["kept"]] == [best] and len(history) == best["epoch"] + 2
    same = make()
    same.fit(rows, labels, epochs=best["epoch"])
    assert bytes_of(model) == bytes_of(same)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0), ("float16", 1e-4), ("int8", 2e-3)])
def test_a_frozen_copy_scores_closely_and_refuses_to_change(make, dtype, tolerance, tmp_path):
    model = trained(make)
    frozen, scores = model.freeze(dtype), model.score_many(ROWS)
    model.learn_many(ROWS, LABELS)
    np.testing.assert_allclose(frozen.score_many(ROWS), scores, atol=tolerance, rtol=0)
    frozen.save(tmp_path / "frozen.fmrt")
    for mmap in (False, True):
        assert pyfmrt.load(tmp_path / "frozen.fmrt", mmap).score_many(ROWS).tolist() == frozen.score_many(ROWS).tolist()
    for name, *arguments in (
        ("learn", ROWS[0], 1), ("learn_many", ROWS, LABELS), ("fit", ROWS, LABELS),
        ("add_field", "new"), ("remove_field", "site"), ("forget", "site", "s1"),
    ):  # fmt: skip
        with pytest.raises(pyfmrt.InputError, match="only scores"):
            getattr(frozen, name)(*arguments)


def test_importing_needs_only_numpy_and_msgpack():
    loaded = run_python("""
        import sys, msgpack, numpy
        before = set(sys.modules)
        import pyfmrt
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))
    """)
    unlisted = {"_missing_stdlib_info"}  # Python 3.15 has it, but not in stdlib_module_names
    assert {name for name in loaded.split() if "cython" not in name} <= {"pyfmrt", "numpy", "msgpack", *unlisted}


def test_no_call_imports_a_module(tmp_path):
    """A child that is forked during an import waits for it for ever."""
    script = """
        import pickle, sys, pyfmrt
        from support import samples
        rows, labels = samples.mixed_rows(50)
        before = set(sys.modules)
        open(f"{sys.argv[1]}/log.csv", "w").write("label,site\\n1,a\\n")
        model = pyfmrt.DeepFM(samples.FIELDS)
        model.fit(rows, labels, valid=(rows, labels))
        pyfmrt.evaluate(pyfmrt.FM(), pyfmrt.read(f"{sys.argv[1]}/log.csv"))
        pyfmrt.merge([pickle.loads(pickle.dumps(model))] * 2, model).explain(rows[0])
        pyfmrt.FM(["a"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6, batch_size=1)).learn({}, 1)
        with pyfmrt.Runtime(f"{sys.argv[1]}/state", model) as runtime:
            for row in rows[:2]:
                runtime.learn(row, 1)
                runtime.publish(f"{sys.argv[1]}/feed")
        pyfmrt.Replica(f"{sys.argv[1]}/feed").close()
        switch = pyfmrt.SpaceSwitch(model, ["site"], ["topic"])
        switch.learn_many([{**row, "topic": 1} for row in rows], labels)
        switch.cut_over()
        print(*set(sys.modules) - before)
    """
    assert run_python(script, tmp_path) == ""


def test_a_subclass_survives_copying():
    model = Campaign(["site"])
    model.owner = "video"
    twin = copy.deepcopy(model)
    assert (type(twin), twin.owner, twin.fields) == (Campaign, "video", model.fields)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
@pytest.mark.parametrize("start", ["short row", "min_count"])
def test_how_learning_began_does_not_ruin_wide_rows(kind, start):
    random = np.random.default_rng(0)
    ids = (2000 ** random.random((6000, 40))).astype(int)
    rows = [{"tags": [f"{place}-{key}" for place, key in enumerate(row)]} for row in ids.tolist()]
    labels = random.random(6000) < np.where(ids[:, 0] < 10, 0.5, 0.1)
    usual, odd = kind(["tags"]), kind(["tags"], min_count=3 if start == "min_count" else 1)
    if start == "short row":
        odd.learn({"tags": "first"}, 0)
    losses = [metrics.log_losses(model.learn_many(rows, labels), labels).mean() for model in (usual, odd)]
    assert losses[1] < losses[0] + 0.02


def test_valid_may_have_the_column_of_weights_or_lack_it(make):
    rows = [{**row, "y": label, "w": 1 + 9 * label} for row, label in zip(ROWS, LABELS, strict=True)]
    plain = [{**row, "y": label} for row, label in zip(ROWS, LABELS, strict=True)]
    weighted, unweighted, given = (
        make(on_unknown_field="error").fit(rows, "y", "w", valid, epochs=1)[0]["valid_loss"]
        for valid in (rows, plain, (ROWS, LABELS, [row["w"] for row in rows]))
    )
    assert weighted == given != unweighted


@pytest.mark.filterwarnings("ignore:.*lacks the model's columns 'b'")  # which the first row shows as an object
def test_a_batch_whose_skipped_rows_shift_its_new_fields(tmp_path):
    wide = {"label": 0, "a": "x", **{f"f{number}": "v" for number in range(40)}}
    rows = [{"label": 1, "a": "x", "b": {"geo": {"lat": 1}}}, {"label": 1, "a": "x", "b": "y"}, wide]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = pyfmrt.FFM()
    with pytest.warns(UserWarning, match="skipped 1 bad row"):
        model.learn_many(pyfmrt.read(tmp_path / "rows.jsonl", skip_bad_rows=True))
    assert (model.stats()["rows"], model.n_features) == (2, 42)


def test_a_loaded_dataset_can_be_pickled(tmp_path):
    (tmp_path / "rows.csv").write_text("click,site\n1,s1\n0,s2\n")
    data, model = pyfmrt.read(tmp_path / "rows.csv").load(), pyfmrt.FM(["site"])
    (tmp_path / "rows.csv").unlink()
    model.fit(data)
    assert model.score_many(pickle.loads(pickle.dumps(data))).tolist() == model.score_many(data).tolist()


def test_a_batch_learns_strays_as_its_rows_would():
    settings = Settings(
        kind="ffm", k=4, rules=Rules(keep_strays=True), optimizer=pyfmrt.AdaGrad(), on_unknown_field="ignore"
    )
    schema = settings.new_schema(parse_fields(dict.fromkeys("ab", "id")))
    batched, single = (from_parts(ModelParts(settings, schema, settings.new_table(), {})) for _ in range(2))
    rows = [[(0, 1, 1), (1, 2, 1)], [(7, 1, 1), (1, 2, 1)]] * 3
    assert batched.learn_many(rows, [1] * 6).tolist() == [single.learn(row, 1) for row in rows]
