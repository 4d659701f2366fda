"""The calls of a switch, on good and bad input, from one thread and from several."""

import copy
import os
import pickle
import signal
import threading
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt import InputError, SpaceSwitch
from pyfmrt.scorer import describe
from support.helpers import ROOT, bytes_of, run, run_cli
from support.switches import ARRIVING, KINDS, OLD, RETIRING, both_spaces, one_model, switch_in, trained, without

PHASES = ["overlap", "cut_over"]
ROWS, LABELS = both_spaces(100, seed=7)
OPTIONS = [{}, {"normalize": True, "negative_rate": 0.2}, {"task": "regression", "optimizer": pyfmrt.SGD()}]
OPTIONS += [{"optimizer": pyfmrt.Adam(), "buckets": 100}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("mode", ["combine", "select"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("phase", PHASES)
def test_every_way_to_score_agrees_and_changes_nothing(phase, kind, mode, options):
    switch = switch_in(phase, kind, mode, **options)
    before, scores = bytes_of(switch), [switch.score(row) for row in ROWS]
    assert switch.score_many(ROWS, threads=2).tolist() == scores
    assert switch.score_many(pd.DataFrame(ROWS)).tolist() == scores
    candidates = [{"ad": row["ad"], **({"login": row["login"]} if row["ad"] % 2 else {})} for row in ROWS]
    expected = np.array([switch.score({**ROWS[0], **candidate}) for candidate in candidates])
    assert switch.score_candidates(ROWS[0], candidates) == pytest.approx(expected, abs=1e-5)
    assert switch.score_candidates(ROWS[0], switch.prepare(candidates), [5, 2]) == pytest.approx(
        expected[[5, 2]], abs=1e-5
    )
    parts = switch.explain(ROWS[0])
    total = parts["bias"] + sum(parts["features"].values()) + sum(parts["pairs"].values()) + parts["network"]
    assert total == pytest.approx(switch.score(ROWS[0], raw=True), abs=1e-5) == parts["raw"]
    assert parts["ignored"] == (RETIRING if phase == "cut_over" else list(ARRIVING))
    assert bytes_of(switch) == before


@pytest.mark.parametrize("mode", ["combine", "select"])
@pytest.mark.parametrize("phase", PHASES)
def test_learn_returns_the_score_and_a_batch_learns_as_its_rows_do(phase, mode):
    switch = switch_in(phase, mode=mode, overlap=4050)
    twin, weights, scores = copy.deepcopy(switch), np.arange(100) % 3, []
    for row, label, weight in zip(ROWS, LABELS, weights, strict=True):
        scores.append(switch.score(row))
        assert switch.learn(row, label, weight) == scores[-1]
    assert twin.learn_many(ROWS, LABELS, weights).tolist() == scores
    assert bytes_of(twin) == bytes_of(switch)


@pytest.mark.parametrize("mode", ["combine", "select"])
def test_prepared_candidates_stay_right_through_learning_and_every_phase(mode):
    switch = switch_in("overlap", mode=mode)
    candidates = [{name: row[name] for name in ("ad", "tags", "login")} for row in ROWS]
    prepared, rows = switch.prepare(candidates), [ROWS[0] | candidate for candidate in candidates]

    def learn():
        switch.learn_many(ROWS[:2], LABELS[:2])

    for change in (learn, learn, switch.cut_over, learn, learn, switch.finish):
        change()
        for _ in range(2):
            assert switch.score_candidates(ROWS[0], prepared) == pytest.approx(switch.score_many(rows), abs=1e-5)


def test_a_lazy_file_is_learned_as_its_rows_are(tmp_path):
    rows = [{**row, "tags": 1} for row in ROWS]
    pd.DataFrame(rows).assign(click=LABELS).to_csv(tmp_path / "log.csv", index=False)
    switch, twin = switch_in("overlap"), switch_in("overlap")
    switch.learn_many(pyfmrt.read(tmp_path / "log.csv"), threads=2)
    twin.learn_many(rows, LABELS)
    assert bytes_of(switch) == bytes_of(twin)
    assert pyfmrt.evaluate(switch, pyfmrt.read(tmp_path / "log.csv")) == pyfmrt.evaluate(twin, rows, LABELS)


@pytest.mark.parametrize("kind", KINDS)
def test_an_abandoned_model_is_one_that_never_met_the_switch(kind):
    model, twin = trained(kind, normalize=True), trained(kind, normalize=True)
    switch = SpaceSwitch(model, RETIRING, ARRIVING)
    rows, labels = both_spaces(4200)
    assert switch.learn_many(rows, labels).tolist() == twin.learn_many(without(rows, ARRIVING), labels).tolist()
    for each in (switch, twin):
        each.add_field("weather")
        each.metadata = {"owner": "ads"}
    assert bytes_of(copy.deepcopy(switch).abandon()) == bytes_of(twin)
    assert switch.abandon() is model
    assert bytes_of(model) == bytes_of(twin)
    assert model.learn({"weather": "rain"}, 1) == twin.score({})


def test_a_model_that_is_taken_over_only_scores():
    model = trained()
    switch = SpaceSwitch(model, RETIRING, ARRIVING)
    for change in (
        lambda: model.learn({"ad": 1}, 1),
        lambda: model.learn_many([{"ad": 1}], [1]),
        lambda: model.add_field("weather"),
        lambda: model.forget("ad", 1),
        lambda: SpaceSwitch(model, ["ad"], ["creative"]),
    ):
        with pytest.raises(InputError, match="taken this model over"):
            change()
    assert model.score({"ad": 1}) == switch.score({"ad": 1})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"retiring": "cookie"}, "list of field names"),
        ({"retiring": ["cooky"]}, "no field 'cooky'"),
        ({"retiring": [["cookie"]]}, "no field"),
        ({"retiring": []}, "needs a retiring"),
        ({"arriving": None}, "needs a retiring and an arriving"),
        ({"arriving": ["cookie"]}, "new name"),
        ({"arriving": ["login", "login"]}, "already a field"),
        ({"arriving": {"login": "text"}}, "kind"),
        ({"arriving": [f"f{number}" for number in range(1100)]}, "can have 1,024 fields"),
        ({"mode": "both"}, "mode"),
        ({"horizon": 2}, "horizon"),
    ],
)
def test_a_refused_switch_leaves_the_model_free(arguments, cause):
    model = trained()
    before = bytes_of(model)
    with pytest.raises(InputError, match=cause):
        SpaceSwitch(model, **{"retiring": RETIRING, "arriving": ARRIVING, **arguments})
    assert bytes_of(model) == before
    assert 0 < model.learn({"ad": 1}, 1) < 1


def test_only_a_model_that_learns_can_be_switched():
    for model, cause in (
        (trained().freeze(), "frozen"),
        (trained("fm", optimizer=pyfmrt.SGD(adaptive_l2=True)), "adaptive_l2"),
        (switch_in("overlap"), "finish or abandon the switch first"),
        (None, "takes a model"),
    ):
        with pytest.raises(InputError, match=cause):
            SpaceSwitch(model, RETIRING, ARRIVING)
    with pytest.raises(InputError, match="never initialised"):
        SpaceSwitch.__new__(SpaceSwitch).learn({}, 1)


def test_calls_out_of_order_are_refused_and_scoring_goes_on():
    switch = switch_in("overlap")
    with pytest.raises(InputError, match="before finish"):
        switch.finish()
    switch.cut_over()
    for call in (switch.cut_over, switch.abandon):
        with pytest.raises(InputError, match="has cut over"):
            call()
    assert (switch.phase, switch.weights) == ("cut_over", (0.5, 0.5))
    model = switch.finish()
    for call in (
        switch.finish,
        switch.cut_over,
        switch.freeze,
        lambda: switch.learn({}, 1),
        lambda: switch.learn_many([], []),
    ):
        with pytest.raises(InputError, match="is finished"):
            call()
    assert switch.score_many(ROWS).tolist() == model.score_many(without(ROWS, RETIRING)).tolist()


@pytest.mark.parametrize("phase", PHASES)
def test_a_refused_row_changes_nothing(phase):
    switch = switch_in(phase, on_unknown_field="error")
    before = bytes_of(switch)
    for row, label, weight in (
        ({"cents": "dear"}, 1, 1),
        ({"nope": 1}, 1, 1),
        (ROWS[0], 2, 1),
        (ROWS[0], 1, -1),
        (5, 1, 1),
    ):
        with pytest.raises(InputError):
            switch.learn(row, label, weight)
        with pytest.raises(InputError):
            switch.learn_many([ROWS[0]] * 5000 + [row], [1] * 5000 + [label], [1] * 5000 + [weight])
    assert bytes_of(switch) == before


@pytest.mark.parametrize("policy", ["warn", "error", "add"])
def test_retired_fields_are_ignored_under_any_policy_and_erased(policy):
    switch = switch_in("cut_over", on_unknown_field=policy)
    assert switch.score(ROWS[0]) == switch.score(without(ROWS, RETIRING)[0])
    switch.learn(ROWS[0], 1)
    assert list(switch.fields) == ["ad", "tags", "visits", "login", "cents"]
    model = switch.finish()
    assert model.n_features == 6 + 5 + 6 + 30 + 1
    assert b"cookie" not in bytes_of(model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_switch_with_no_overlap_or_no_history_still_works(kind):
    for model in (trained(kind), KINDS[kind]()):
        switch = SpaceSwitch(model, list(OLD), ARRIVING)
        switch.cut_over()
        assert copy.deepcopy(switch).finish().score({"login": 1}) == pytest.approx(switch.score(ROWS[0]))
        switch.learn_many(ROWS, LABELS)
        assert switch.finish().n_features == len({row["login"] for row in ROWS}) + 1


@pytest.mark.parametrize("phase", PHASES)
def test_fields_come_and_go_during_a_switch(phase):
    switch = switch_in(phase, overlap=4200, on_unknown_field="add")
    prepared, before = switch.prepare(ROWS), switch.score_many(ROWS)
    switch.add_field("bid", "numeric")
    assert switch.score_many(ROWS) == pytest.approx(before, abs=1e-6)
    for _ in range(30):
        switch.learn({**ROWS[0], "weather": "rain"}, 1)
    assert switch.score({"weather": "rain"}) > switch.score({})
    switch.remove_field("tags")
    with pytest.raises(InputError, match="being switched"):
        switch.remove_field("cookie")
    twin = copy.deepcopy(switch)
    for each in (switch, twin) if phase == "overlap" else ():
        each.cut_over()
    assert switch.score_candidates({}, prepared) == pytest.approx(switch.score_many(ROWS), abs=1e-5)
    model = switch.finish()
    assert bytes_of(model) == bytes_of(twin.finish())
    assert set(model.fields) == {"ad", "visits", "login", "cents", "bid", "weather"}
    assert model.score({"weather": "rain"}) > model.score({})


@pytest.mark.parametrize("phase", PHASES)
def test_a_forgotten_token_leaves_no_trace_in_the_file(phase):
    switch = switch_in(phase, overlap=4200)
    switch.learn({**ROWS[0], "login": "leaver"}, 1)
    batch = pyfmrt.rows._batch.Batch()
    describe(switch).schema.codec.encode([{"login": "leaver"}], batch)
    key = batch.row(0)[0][1].to_bytes(8, "little")
    assert key in bytes_of(switch)
    assert switch.forget("login", "leaver")
    assert key not in bytes_of(switch)
    assert not switch.forget("login", "leaver")


def test_numbered_rows_keep_their_positions_and_may_reuse_the_retired_ids():
    rows, labels = both_spaces(4000)
    model = pyfmrt.FFM({"0": "id", "1": "id"})
    old = [[(0, row["cookie"], 1), (1, 100 + row["ad"], 1)] for row in rows]
    new = [[(1, 100 + row["ad"], 1), (2, 29 - row["cookie"], 1)] for row in rows]
    model.learn_many(old, labels)
    switch = SpaceSwitch(model, ["0"], {"2": "id"})
    switch.learn_many([first + second[1:] for first, second in zip(old, new, strict=True)], labels)
    with pytest.raises(InputError, match="positions"):
        switch.add_field("3", "id")
    before = switch.score_many(old[:100])
    switch.cut_over()
    assert one_model(switch, "old").score_many(new[:100]) == pytest.approx(before, abs=2e-3)
    expected = switch.score(new[0])
    assert switch.finish().score(new[0]) == pytest.approx(expected, abs=0.03)


def test_lists_and_vectors_switch_with_the_fields_that_they_need():
    fields = {"seen": "mean:count", "count": "length", "image": "vector:4/2", "more": "continued", "ad": "categorical"}
    rows = [{"seen": [n % 5 + 1, 7], "count": 1 + n % 2, "image": [1, n % 3, 2, 0.5], "ad": n % 4} for n in range(60)]
    model = pyfmrt.DeepFM(fields, k=2)
    model.learn_many(rows, [n % 2 for n in range(60)])
    for needed in ("count", "more"):
        with pytest.raises(InputError, match="needs the"):
            SpaceSwitch(model, [needed], ["login"])
    switch = SpaceSwitch(model, ["seen", "count", "image", "more"], {"recent": "sum", "picture": "vector:2"})
    rows = [{**row, "recent": row["seen"][: row["count"]], "picture": row["image"][:2]} for row in rows]
    switch.learn_many(rows, [n % 2 for n in range(60)])
    switch.cut_over()
    expected = copy.deepcopy(switch).score_many(rows)
    assert switch.finish().score_many(without(rows, fields.keys() - {"ad"})) == pytest.approx(expected, abs=0.05)


def test_an_imported_model_can_be_switched(shared):
    folder = shared / "golden" / "libffm"
    model = pyfmrt.convert.import_model(folder / "k3-nosse.model", optimizer=pyfmrt.AdaGrad(per_weight=True))
    rows = [row for row, _ in pyfmrt.read(folder / "criteo.train.ffm")]
    labels, last = pyfmrt.read(folder / "criteo.train.ffm").labels, len(model.fields)
    new = [
        [(last, key + 2**40, value) if field == 1 else (field, key, value) for field, key, value in row] for row in rows
    ]
    switch = SpaceSwitch(model, ["1"], {str(last): "id"})
    switch.learn_many([list({*first, *second}) for first, second in zip(rows, new, strict=True)], labels)
    before = switch.score_many(rows)
    switch.cut_over()
    assert one_model(switch, "old").score_many(new) == pytest.approx(before, abs=2e-3)


EXTREMES = st.sampled_from([None, 0, 1, -3.5, 1e15, -1e15, 1e-30, 1e-44])
WILD_ROW = st.fixed_dictionaries(
    {"price": EXTREMES, "cents": EXTREMES, "ad": st.integers(0, 2)}
    | {name: st.dictionaries(st.sampled_from("ab"), EXTREMES) for name in ("cookie", "login")}
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(WILD_ROW, st.sampled_from([0, 1]), st.sampled_from([0, 1, 1e-30, 1e15])), min_size=1, max_size=6
    ),
    st.sampled_from(list(KINDS)),
    st.sampled_from([*OPTIONS, {"optimizer": pyfmrt.AdaGrad(per_weight=True), "min_count": 2}]),
    st.sampled_from([(RETIRING, ARRIVING), (["price"], {"cents": "numeric"})]),
    st.sampled_from(["combine", "select"]),
    st.sampled_from([1, 300, 4200]),
)
@pytest.mark.slow
def test_extreme_rows_leave_every_number_finite(examples, kind, options, sides, mode, repeats):
    rows, labels, weights = zip(*examples * repeats, strict=True)
    labels = np.array(labels) * (1e15 if "task" in options else 1)
    switch = SpaceSwitch(trained(kind, on_unknown_field="ignore", **options), *sides, mode)
    for step in (SpaceSwitch.cut_over, SpaceSwitch.finish):
        assert np.isfinite(switch.learn_many(rows, labels, weights)).all()
        switch = pickle.loads(bytes_of(switch))  # loading refuses any number that is not finite
        assert 0 <= switch.weights[0] <= 1
        with mock.patch("pyfmrt.switch.readiness.check_overlap"):  # which would refuse some of these overlaps
            result = step(switch)
    assert np.isfinite(pickle.loads(bytes_of(result)).score_many(rows[:6])).all()


def test_threads_score_learn_and_save_through_every_phase():
    switch, done, failures = switch_in("overlap", overlap=3900, on_unknown_field="ignore"), threading.Event(), []

    def repeat(call, may_be_refused):
        while not done.is_set():
            try:
                assert np.isfinite(call()).all()
            except Exception as error:
                if not (may_be_refused and "is finished" in str(error)):
                    failures.append(error)

    calls = [
        (lambda: switch.score(ROWS[0]), False),
        (lambda: switch.score_many(ROWS), False),
        (lambda: switch.score_candidates(ROWS[0], ROWS), False),
        (lambda: switch.learn(ROWS[1], 1), True),
        (lambda: switch.learn_many(ROWS, LABELS), True),
        (lambda: copy.deepcopy(switch).score(ROWS[0]), True),
    ]
    threads = [threading.Thread(target=repeat, args=call) for call in calls]
    for thread in threads:
        thread.start()
    try:
        for change in (
            lambda: switch.add_field("a"),
            switch.cut_over,
            lambda: switch.remove_field("ad"),
            switch.finish,
        ):
            switch.learn_many(ROWS * 3, LABELS * 3)
            change()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert failures == []


def test_a_row_that_cuts_over_while_it_is_read_is_not_misread():
    switch, twin = switch_in("overlap"), switch_in("overlap")

    class Cutting(dict):
        def items(self):
            if switch.phase == "overlap":
                switch.cut_over()
            return super().items()

    twin.cut_over()
    assert switch.learn(Cutting(ROWS[0]), 1) == twin.learn(ROWS[0], 1)
    switch = switch_in("overlap")
    with pytest.raises(InputError, match="was changed"):
        switch.learn_many([Cutting(ROWS[0])], [1])


def test_a_bucket_that_is_forgotten_leaves_the_window_and_the_map():
    switch = switch_in("overlap", "deepfm", overlap=4200, buckets=10**6)
    kept = switch._state.window.rows, switch._state.models["map"].table.count
    assert switch.forget("login", -3)
    assert switch._state.window.rows < kept[0]
    assert switch._state.models["map"].table.count == kept[1] - 1
    switch.cut_over()
    assert switch.explain({"login": -3})["unseen"] == ["login"]


def test_a_signal_handler_that_interrupts_a_step_can_save_and_score_but_not_change():
    switch = switch_in("overlap")
    before = bytes_of(switch)
    with switch._step_lock:  # as when a handler runs at the end of a batch's slice
        assert copy.deepcopy(switch).score(ROWS[0]) == switch.score(ROWS[0])
        for change in (switch.cut_over, lambda: switch.learn(ROWS[0], 1), lambda: switch.learn_many(ROWS, LABELS)):
            with pytest.raises(InputError, match="interrupted"):
                change()
    assert bytes_of(switch) == before


def test_a_child_that_was_forked_during_a_step_can_learn():
    switch = switch_in("cut_over")
    with switch._step_lock:
        child = os.fork()
        if child == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(5)
                os._exit(int(switch.score(ROWS[0]) != switch.learn(ROWS[0], 1)))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_the_example_runs():
    result = run(ROOT / "examples" / "switch.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith("<FFM")


@pytest.mark.slow
def test_the_demo_shows_a_switch_that_beats_carrying_on():
    lines = [line.split() for line in run_cli("demo").stdout.splitlines() if "on the next" in line]
    unchanged, carrying_on, switched = (float(words[2]) for words in lines)
    assert switched - unchanged < (carrying_on - unchanged) / 2


@pytest.mark.parametrize("overlap", [0, 20])
def test_a_cut_over_that_carries_nothing_is_logged(overlap, caplog):
    switch_in("cut_over", overlap=overlap)
    assert ("nothing is carried over" in caplog.text) == (overlap == 0)


def _users(count, seed, *names):
    users = np.random.default_rng(seed).integers(300, size=count).tolist()
    return [{"ad": user % 4, **{name: f"{name}{user}" for name in names}} for user in users], [
        u % 3 == 0 for u in users
    ]


def _switch_of_users():
    model = pyfmrt.FFM(["cookie", "ad"])
    model.learn_many(*_users(15_000, 0, "cookie"))
    return pyfmrt.SpaceSwitch(model, ["cookie"], ["uid"])


def test_a_cut_over_is_refused_until_the_overlap_has_met_most_ids():
    switch = _switch_of_users()
    for seed, count in enumerate((0, 5, 200)):
        switch.learn_many(*_users(count, seed, "cookie", "uid"))
        before = bytes_of(switch)
        with pytest.raises(pyfmrt.InputError, match="too little overlap"):
            switch.cut_over()
        assert bytes_of(switch) == before
    switch.learn_many(*_users(1000, 9, "cookie", "uid"))
    switch.cut_over()
    assert pyfmrt.evaluate(switch, *_users(500, 10, "uid"))["auc"] > 0.99


@pytest.mark.parametrize("later_rows", [0, 9000], ids=["in the window", "out of it"])
@pytest.mark.parametrize("phase", ["overlap", "cut_over"])
def test_an_erased_tokens_weights_do_not_come_back_under_its_new_id(phase, later_rows):
    switch, (rows, labels) = _switch_of_users(), _users(later_rows, 2, "cookie", "uid")
    switch.learn_many(*_users(2000, 1, "cookie", "uid"))
    switch.learn_many(rows, labels, [float(row["uid"] not in ("uid0", "uid12")) for row in rows])
    switch = copy.deepcopy(switch)
    if phase == "cut_over":
        switch.cut_over()
    assert switch.forget("cookie", "cookie0")
    if phase == "overlap":
        switch.cut_over()
    erased, kept, unseen = (one_model(switch, "old").score({"uid": uid, "ad": 0}) for uid in ("uid0", "uid12", "new"))
    assert erased == pytest.approx(unseen, abs=0.02) and kept > unseen + 0.2
