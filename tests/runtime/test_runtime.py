"""What a Runtime does while nothing fails."""

import contextlib
import itertools
import math
import shutil
import types
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt import InputError, Runtime
from pyfmrt.runtime.state import state
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire._packing import pack_plain
from support.helpers import bytes_of, run_python
from support.runtimes import CLICKS, ROWS, crashed_copy, new_model, scores, state_of, teach


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path / "state", new_model(), click_window=10) as opened:
        yield opened


def replayed(runtime, tmp_path, **options):
    runtime.flush()
    with Runtime(crashed_copy(tmp_path / "state"), **options) as again:
        return again


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
@pytest.mark.parametrize("options", [{}, {"optimizer": pyfmrt.SGD()}, {"max_features": 50, "min_count": 2}])
def test_it_learns_as_the_model_would_across_restarts(tmp_path, kind, options):
    model = kind(**options)
    for start in range(0, 300, 100):
        with Runtime(tmp_path, kind(**options)) as runtime:
            for number in range(start, start + 100):
                example = ROWS[number], CLICKS[number], 1 + number % 2
                assert runtime.learn(*example) == model.learn(*example)
                if number == 150:
                    runtime.checkpoint()
    assert bytes_of(runtime.model) == bytes_of(model)


def test_initial_is_copied_and_only_used_once(tmp_path):
    initial = teach(new_model(), 0, 10)
    initial.metadata["owner"] = "ads"
    with Runtime(tmp_path, initial) as runtime:
        teach(runtime, 10, 30)
    assert initial.stats()["rows"] == 10
    with Runtime(tmp_path, initial) as runtime:
        assert (runtime.stats()["rows"], runtime.model.metadata) == (30, {"owner": "ads"})


def test_every_scoring_call_is_offered(runtime, tmp_path):
    teach(runtime, 0, 200).publish(tmp_path / "feed")
    model, ads = runtime.model, [{"ad": row["ad"]} for row in ROWS[:5]]
    for scorer in (runtime, pyfmrt.Replica(tmp_path / "feed")):
        assert scorer.score(ROWS[0], raw=True) == model.score(ROWS[0], raw=True)
        assert list(scorer.score_many(ROWS[:9], threads=2)) == list(model.score_many(ROWS[:9]))
        chosen = scorer.score_candidates(ROWS[0], scorer.prepare(ads), select=[3, 1])
        assert list(chosen) == list(model.score_candidates(ROWS[0], ads, [3, 1]))
        assert scorer.explain(ROWS[0]) == model.explain(ROWS[0])
        assert (scorer.fields, scorer.n_features) == (model.fields, model.n_features)


ODD_ROWS = [
    {},
    {"site": np.str_("Łódź"), "user": np.int64(14), "bid": np.float32(0.1), "visits": np.uint8(200)},
    {"site": b"\xff\x00", "user": 2**64 - 1, "ad": -(2**70), "bid": Decimal("0.25"), "device": np.bool_(True)},
    {"site": {"a", "b", "c"}, "user": {"x": np.float32(0.3), 7: 2, "none": None}, "ad": np.array([1, 2])},
    {"site": float("nan"), "user": None, "ad": "", "hour": 2.5, "format": ("a", 1.5, True), "bid": "1e-3"},
    {"site": "x" * 20_000, "user": list(range(70_000, 76_000)), "ignored": object(), "nested": [[[1]]]},
    types.MappingProxyType({"site": bytearray(b"espn"), "user": np.datetime64("NaT", "s")}),
]


@pytest.mark.parametrize("row", ODD_ROWS, ids=range(len(ODD_ROWS)))
def test_any_row_that_a_model_takes_means_the_same_from_the_journal(tmp_path, row):
    model = new_model(on_unknown_field="ignore")
    with Runtime(tmp_path / "state", model, click_window=0) as runtime:
        runtime.learn(row, np.True_, np.float32(0.5))
        runtime.impression("a", row, time=0)
        runtime.poll()
        model.learn(row, 1, 0.5)
        model.learn(row, 0)
        assert bytes_of(runtime.model) == bytes_of(model) == bytes_of(replayed(runtime, tmp_path).model)


@pytest.mark.parametrize("row", [[(0, 2**64 - 1, 0.5), (3, 7, 1)], np.array([[0, 5, 1], [1, 6, 2]])])
def test_numbered_rows_and_regression(tmp_path, row):
    model = pyfmrt.FFM(task="regression")
    with Runtime(tmp_path / "state", model) as runtime:
        assert [runtime.learn(row, -2.5) for _ in range(3)] == [model.learn(row, -2.5) for _ in range(3)]
        assert bytes_of(replayed(runtime, tmp_path).model) == bytes_of(model)
        assert 0 < runtime.stats()["rmse"] <= 2.5


_tokens = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()
_values = _tokens | st.lists(_tokens, max_size=20).map(tuple) | st.dictionaries(_tokens, _tokens)


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(st.dictionaries(st.text(), _values, max_size=20))
def test_the_fast_packer_agrees_with_msgpack(row):
    assert repr(records.unpack(pack_plain(row))) == repr(row)


def test_rows_that_share_their_names_in_the_journal_are_told_apart(tmp_path):
    rows = [
        {"site": "a", "ad": "b"},
        {"".join(["si", "te"]): "c", "ad": ["d", "e"]},
        {"ad": "a", "site": "b"},
        {"ad": "a", "user": "b"},
        {"ad": "a", "bid": "refused"},
        {"ad": "a", "bid": 2},
        {"site": "x" * 20_000, "user": "long"},
        {"ad": "f", "bid": np.float32(3)},
        {},
    ]
    with Runtime(tmp_path / "state", new_model()) as runtime:
        for first, second in itertools.product(rows, repeat=2):
            for row in (first, second, first):
                with contextlib.suppress(InputError):
                    runtime.learn(row, 1)
                runtime.click("between")
        assert runtime.stats()["rows"] == 216 and state_of(replayed(runtime, tmp_path)) == state_of(runtime)


def test_the_fast_packer_stops_at_the_end_of_its_buffer():
    rows = [{"a": "x" * size, "b": [2**40, 1.5]} for size in range(16_340, 16_400)]
    packed = [pack_plain(row) for row in rows]
    assert packed[0] and packed[-1] is None
    assert all(records.unpack(one)["a"] == row["a"] for one, row in zip(packed, rows, strict=True) if one)


REFUSED = {
    "label": lambda runtime: runtime.learn(ROWS[0], 2),
    "weight": lambda runtime: runtime.learn(ROWS[0], 1, -1),
    "infinite": lambda runtime: runtime.learn({"site": "new", "bid": math.inf}, 1),
    "UTF-8": lambda runtime: runtime.learn({"site": "\ud800"}, 1),
    "a row is": lambda runtime: runtime.learn("site", 1),
    "not a number": lambda runtime: runtime.impression("a", {"bid": "high"}),
    "may take": lambda runtime: runtime.impression("a", {"site": "x" * 2**21}),
    "id is text": lambda runtime: runtime.impression(None, ROWS[0]),
    "256 bytes": lambda runtime: runtime.click("x" * 257),
    "a time": lambda runtime: runtime.click("a", time=math.nan),
    "in seconds": lambda runtime: runtime.poll(time="now"),
    "position": lambda runtime: runtime.flush(position=object()),
    "already": lambda runtime: runtime.add_field("site"),
    "kind": lambda runtime: runtime.add_field("x", "text"),
    "no field 'x'": lambda runtime: runtime.remove_field("x"),
    "no field 'y'": lambda runtime: runtime.forget("y", "a"),
    "must be a model": lambda runtime: runtime.replace_model("model.fmrt"),
    "only scores": lambda runtime: runtime.replace_model(new_model().freeze()),
    "dtype": lambda runtime: runtime.publish("feed", dtype="int4"),
    "not a path": lambda runtime: runtime.publish(None),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_call_changes_nothing_now_or_in_the_journal(runtime, tmp_path, cause):
    before = state_of(teach(runtime, 0, 20))
    with pytest.raises(InputError, match=cause):
        REFUSED[cause](runtime)
    assert state_of(runtime) == before == state_of(replayed(runtime, tmp_path))


@pytest.mark.parametrize(
    "option",
    [
        {"click_window": -1},
        {"max_waiting": 0},
        {"downsample": "no"},
        {"clock": 5},
        {"initial": None},
    ],
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        Runtime(tmp_path, **{"initial": new_model(), **option})
    Runtime(tmp_path, new_model()).close()


def test_each_folder_has_one_job(tmp_path):
    with pytest.raises(InputError, match="of their own"):
        Runtime(tmp_path / "state", new_model(), events=tmp_path / "state")
    with Runtime(tmp_path / "state", new_model(), events=tmp_path / "events") as runtime:
        for name in ("state", "events"):
            with pytest.raises(InputError, match="of its own"):
                runtime.publish(tmp_path / name)
    (tmp_path / "file").write_text("")
    with pytest.raises(pyfmrt.ModelFileError, match="file"):
        Runtime(tmp_path / "file", new_model())


@pytest.mark.parametrize("position", [0, 2**64 - 1, "1700-0", b"\x00", [3, 4], {"clicks": {0: 12, 1: 9}}, np.int64(7)])
def test_a_position_comes_back_as_it_was_given(runtime, tmp_path, position):
    assert runtime.position is None
    runtime.flush(position=position)
    assert runtime.position == replayed(runtime, tmp_path).position == position


def test_schema_changes_are_journalled(runtime, tmp_path):
    model = new_model()
    for learner in (runtime, model):
        teach(learner, 0, 100)
        learner.add_field("price", pyfmrt.Binned([1, 2.5]))
        learner.learn({**ROWS[0], "price": 2}, 1)
        assert learner.forget("user", np.str_(ROWS[0]["user"])) and learner.forget("bid", None)
        assert not learner.forget("user", "nobody")
        learner.remove_field("site")
    assert bytes_of(runtime.model) == bytes_of(model) == bytes_of(replayed(runtime, tmp_path).model)


def test_a_waiting_row_does_not_bring_a_removed_field_back(tmp_path):
    with Runtime(tmp_path, pyfmrt.FM(), click_window=1) as runtime:
        runtime.learn({"cookie": "a", "ad": "b"}, 1)
        runtime.impression(1, {"cookie": "a", "ad": "b"}, time=0)
        runtime.remove_field("cookie")
        assert runtime.poll(time=1) == 1
        assert list(runtime.fields) == ["ad"]


def test_a_replacement_takes_over_the_waiting_impressions(runtime, tmp_path):
    nightly = pyfmrt.FM({"site": "categorical", "ad": "numeric"}, on_unknown_field="ignore")
    nightly.learn({"site": "a", "ad": 2}, 1)
    runtime.impression("fits", {"site": "a", "user": "b"}, time=0)
    runtime.impression("does not", {"ad": "nike"}, time=0)
    runtime.replace_model(nightly)
    assert runtime.model is not nightly and runtime.score({"site": "a"}) == nightly.score({"site": "a"})
    runtime.poll(time=10)
    nightly.learn({"site": "a"}, 0)
    assert bytes_of(runtime.model) == bytes_of(nightly) and runtime.stats()["refused_impressions"] == 1
    runtime.checkpoint()
    assert state_of(replayed(runtime, tmp_path)) == state_of(runtime)


@pytest.mark.slow
@pytest.mark.parametrize("by_the_source", [False, True])
def test_down_sampled_scores_are_true_probabilities(tmp_path, by_the_source):
    random = np.random.default_rng(0)
    rates = {"a": 0.02, "b": 0.1}
    initial = pyfmrt.FM(["ad"], k=0, negative_rate=0.2)
    with Runtime(tmp_path / "state", initial, downsample=not by_the_source) as runtime:
        for ad, luck, keep in zip("ab" * 40_000, *random.random((2, 80_000)).tolist(), strict=True):
            if luck < rates[ad] or keep < 0.2 or not by_the_source:
                runtime.learn({"ad": ad}, luck < rates[ad])
        stats = runtime.stats()
        assert {ad: runtime.score({"ad": ad}) for ad in rates} == pytest.approx(rates, rel=0.15)
        assert stats["rows"] == pytest.approx(80_000 * (0.06 + 0.94 * 0.2), rel=0.03)
        assert stats["skipped_negatives"] == (0 if by_the_source else 80_000 - stats["rows"])
        assert (stats["calibration"], stats["mean_label"]) == pytest.approx((1, 0.06), rel=0.08)
        assert state_of(replayed(runtime, tmp_path)) == state_of(runtime)


def test_the_metrics_are_those_of_the_latest_scores_from_before_learning(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "METRICS_WINDOW", 300)
    with Runtime(tmp_path, new_model()) as runtime:
        assert [runtime.stats()[name] for name in ("logloss", "auc", "calibration")] == [None] * 3
        before = np.array([runtime.learn(ROWS[number], CLICKS[number]) for number in range(1000)])[-300:]
        clicked, stats = np.array(CLICKS[700:1000], bool), runtime.stats()
    assert (stats["rows"], stats["window_rows"], stats["features"]) == (1000, 300, runtime.n_features)
    assert stats["logloss"] == pytest.approx(-np.log(np.where(clicked, before, 1 - before)).mean())
    assert stats["auc"] == pytest.approx((before[clicked][:, None] > before[~clicked]).mean())
    assert stats["calibration"] == pytest.approx(before.sum() / clicked.sum())
    monkeypatch.setattr(state, "METRICS_WINDOW", 100)
    with Runtime(tmp_path) as runtime:
        assert runtime.stats()["mean_score"] == pytest.approx(before[-100:].mean())


def test_a_closed_runtime_scores_and_refuses_changes(runtime):
    before = scores(teach(runtime, 0, 50))
    runtime.close()
    for change in (lambda: runtime.learn({}, 1), lambda: runtime.click(1), runtime.poll, runtime.flush):
        with pytest.raises(pyfmrt.Error, match="closed"):
            change()
    assert scores(runtime) == before


def test_the_working_directory_may_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Runtime("state", new_model()) as runtime:
        monkeypatch.chdir(tmp_path.parent)
        teach(runtime, 0, 5).checkpoint()
    assert Runtime(tmp_path / "state").stats()["rows"] == 5


def test_importing_starts_no_thread_and_needs_no_extra():
    code = "import sys, threading, pyfmrt; print(threading.active_count(), 'prometheus_client' in sys.modules)"
    assert run_python(code) == "1 False"


def test_a_token_of_a_padded_list_is_forgotten_for_good(tmp_path):
    row = {"seen": [1, 2], "count": 2}
    with Runtime(tmp_path / "state", pyfmrt.FM({"seen": "sum:count", "count": "length"})) as runtime:
        runtime.learn(row, 1)
        assert runtime.forget("seen", 1)
        runtime.flush()
        with Runtime(shutil.copytree(tmp_path / "state", tmp_path / "crashed")) as replayed:
            assert replayed.n_features == runtime.n_features == 1
