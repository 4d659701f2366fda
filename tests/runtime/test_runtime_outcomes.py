"""Served metrics, named and late outcomes, several learners, the outcome log, and a retrain that catches up."""

import contextlib
import errno
import json
import math
import random
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt import GuardError, InputError, Replica, Runtime
from pyfmrt.runtime.events import consumers, open_sink
from pyfmrt.runtime.events.json_event import record_of
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.retraining import CatchUp
from pyfmrt.runtime.state import label_ids, late, outcome_log
from pyfmrt.runtime.state._lines import render
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.wire.records import pack
from support.helpers import bytes_of, run
from support.runtimes import CLICKS, ROWS, Clock, crashed_copy, fail_with, full_disk, logged, new_model, state_of, teach

pytestmark = pytest.mark.usefixtures("no_syncing")


def serve(target, numbers, seconds=1):
    for number in numbers:
        target.impression(
            number, ROWS[number], number * seconds, weight=1 + number % 2, score=target.score(ROWS[number])
        )
        if CLICKS[number]:
            target.click(number, number * seconds)


def test_the_served_metrics_are_those_of_the_outcome_log(tmp_path):
    folders = {"events": tmp_path / "events", "outcomes": tmp_path / "log"}
    with Runtime(tmp_path / "state", new_model(), click_window=10, **folders) as runtime:
        assert runtime.stats()["served_logloss"] is None
        for version in range(3):
            runtime.publish(tmp_path / "feed")
            with Replica(tmp_path / "feed", events=tmp_path / "events") as replica:
                serve(replica, range(200 * version, 200 * version + 200), seconds=20)
            runtime.poll(4000 * (version + 1))
        runtime.impression("without a score", ROWS[0], 12_000)
        runtime.poll(12_010)
    rows, stats, expected = logged(tmp_path / "log"), runtime.stats(), new_model()
    assert [row["_version"] for row in rows] == [1] * 200 + [2] * 200 + [3] * 201 and rows.pop()["_score"] is None
    assert rows[7].items() >= {**ROWS[7], "label": CLICKS[7], "weight": 2, "_time": 140, "_id": "7"}.items()
    score, label, weight = (np.array([row[name] for row in rows]) for name in ("_score", "label", "weight"))
    assert stats["served_logloss"] == pytest.approx(-np.average(np.log(abs(1 - label - score)), weights=weight))
    assert stats["served_calibration"] == pytest.approx(score @ weight / (label @ weight))
    assert stats["served_logloss"] > stats["logloss"] and 0 < stats["served_auc"] < 1
    assert len(list((tmp_path / "log").iterdir())) == 4
    expected.learn_many(pyfmrt.read(tmp_path / "log"))
    assert bytes_of(expected) == bytes_of(runtime.model)


@pytest.mark.slow
def test_the_commands_take_the_outcome_log_as_it_is(tmp_path):
    with Runtime(tmp_path / "state", new_model(), outcomes=tmp_path / "log") as runtime:
        serve(runtime, range(300), seconds=20)
        runtime.poll(10_000)
    assert run("-m", "pyfmrt", "train", tmp_path / "log", "-o", tmp_path / "new.fmrt").returncode == 0
    assert set(pyfmrt.load(tmp_path / "new.fmrt").fields) <= set(runtime.fields)
    by_hour = run("-m", "pyfmrt", "eval", tmp_path / "new.fmrt", tmp_path / "log", "--by", "_version")
    assert by_hour.returncode == 0, by_hour.stderr


@pytest.mark.parametrize("bad", [{"weight": -1}, {"score": 1.5}, {"score": math.nan}, {"score": "high"}])
def test_a_bad_weight_or_score_is_refused(tmp_path, bad):
    with Runtime(tmp_path, new_model()) as runtime, pytest.raises(InputError, match=next(iter(bad))):
        runtime.impression("a", ROWS[0], **bad)


def test_three_learners_take_their_own_labels_from_one_source(tmp_path):
    def learner(name, task="binary", **options):
        folders = {"events": tmp_path / "events", "outcomes": tmp_path / f"{name} log"}
        return Runtime(tmp_path / name, new_model(task=task), click_window=10, **folders, **options)

    with (
        learner("clicks") as clicks,
        learner("sales", label="sale", given="click") as sales,
        learner("revenue", "regression", label="sale") as revenue,
    ):
        clicks.publish(tmp_path / "feed")
        with Replica(tmp_path / "feed", events=tmp_path / "events") as replica:
            replica.outcome("bought", "sale", 19.5, time=3)
            for key in ("ignored", "clicked", "bought"):
                replica.impression(key, ROWS[0], 0)
            (
                replica.click("clicked", 1),
                replica.outcome("bought", "click", time=2),
                replica.outcome("ignored", "view", time=1),
            )
        for runtime in (clicks, sales, revenue):
            assert list(tmp_path.glob("events/**/*.log"))
            runtime.poll(10)
        assert not list(tmp_path.glob("events/**/*.log"))
    labels = [[row["label"] for row in logged(tmp_path / f"{name} log")] for name in ("clicks", "sales", "revenue")]
    assert labels == [[0, 1, 1], [0, 1], [0, 0, 19.5]]


@pytest.mark.parametrize("days", [0.9, 1.1])
def test_a_learner_that_stalls_stops_nobody_and_after_a_day_is_dropped_and_told(tmp_path, days, caplog):
    clock = Clock()
    options = {"events": tmp_path / "events", "clock": clock}
    with Runtime(tmp_path / "running", new_model(), **options) as running:
        running.publish(tmp_path / "feed")
        with Runtime(tmp_path / "stalled", new_model(), **options) as stalled:
            with Replica(tmp_path / "feed", **options) as replica:
                replica.impression("first", ROWS[0])
            stalled.poll()
        for turn in range(10):
            with Replica(tmp_path / "feed", max_event_bytes=30_000, **options) as replica:
                replica.click("first")
                for number in range(100):
                    replica.impression(f"{turn}-{number}", ROWS[number])
            running.poll()
        clock.now += days * consumers.GONE_SECONDS
        assert (running.poll(), running.stats()["dropped_events"]) == (1001, 0)
        assert bool(list(tmp_path.glob("events/**/*.log"))) == (days < 1)
    with Runtime(tmp_path / "stalled", clock=clock) as stalled:
        assert stalled.poll() == (1001 if days < 1 else 0) and ("missed events" in caplog.text) == (days > 1)
    with Runtime(tmp_path / "stalled", clock=clock) as stalled:
        assert (stalled.poll(), stalled.stats()["last_error"], stalled.stats()["waiting"]) == (0, None, 0)


@pytest.mark.parametrize("memory", [0, 1 << 20], ids=["on disk", "in memory"])
@pytest.mark.parametrize(("task", "label"), [("binary", 1), ("regression", 19.25)])
def test_a_late_outcome_corrects_its_row_once_across_restarts(tmp_path, monkeypatch, memory, task, label):
    monkeypatch.setattr(late, "MEMORY_BYTES", memory)
    options = {"click_window": 10, "attribution_window": 1000, "label": "sale", "outcomes": tmp_path / "log"}
    with Runtime(tmp_path / "state", new_model(task=task), **options) as runtime:
        for number in range(5):
            runtime.impression(number, ROWS[number], 0, score=0.25)
        runtime.outcome(4, "sale", 19.25, time=1)
        runtime.poll(10)
        runtime.outcome(0, "sale", 19.25, time=15)
        runtime.poll(100)
        runtime.checkpoint()
        before = runtime.score(ROWS[1])
    for number, time in ((1, 500), (1, 501), (0, 502), (4, 503), (2, 1011), ("unknown", 1011)):
        with Runtime(tmp_path / "state") as runtime:
            runtime.outcome(number, "sale", 19.25, time)
            runtime.poll(time)
    assert [row["label"] for row in logged(tmp_path / "log")] == [label, label, 0, 0, label]
    stats = runtime.stats()
    assert [stats[name] for name in ("late_outcomes", "repeated_clicks", "late_clicks", "waiting_clicks")] == [
        2,
        3,
        1,
        1,
    ]
    assert runtime.score(ROWS[1]) > before and stats["mean_label"] == pytest.approx(0.6 * label)
    assert task != "binary" or stats["served_calibration"] == pytest.approx(0.25 / 0.6)
    with Runtime(tmp_path / "state") as runtime:
        runtime.poll(3000)
        runtime.checkpoint(), runtime.checkpoint()
    assert not any(ROWS[3]["site"].encode() in path.read_bytes() for path in (tmp_path / "state").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1, 0.25])
def test_with_late_outcomes_the_scores_are_true_probabilities(tmp_path, rate):
    model, scores = pyfmrt.FM(["ad"], k=0, negative_rate=rate), []
    with Runtime(tmp_path, model, click_window=10, attribution_window=1000) as runtime:
        for number in range(12_000):
            runtime.impression(number, {"ad": "a"}, number)
            if number % 5 == 0 and number >= 300:
                runtime.click(number - 300, number)
            if number % 20 == 0:
                runtime.poll(number)
                scores.append(runtime.score({"ad": "a"}))
    assert np.mean(scores[300:]) == pytest.approx(0.2, rel=0.05)


def test_the_log_has_each_row_once_after_a_crash_a_full_disk_and_a_removed_file(tmp_path):
    with Runtime(tmp_path / "state", new_model(), click_window=0, outcomes=tmp_path / "log") as runtime:
        serve(runtime, range(100), seconds=60)
        runtime.poll(6000)
        with full_disk(), pytest.raises(pyfmrt.ModelFileError):
            runtime.flush()
        runtime.flush(position=100)
        serve(runtime, range(100, 200), seconds=60)
        runtime.poll(12_000)
        runtime._state.log.write()  # as when its buffer is full
    assert len(logged(tmp_path / "log")) == 200
    with Runtime(tmp_path / "state") as runtime:
        assert [row["_id"] for row in logged(tmp_path / "log")] == list(map(str, range(100)))
        max((tmp_path / "log").iterdir()).unlink()
        serve(runtime, range(100, 200), seconds=60)
        runtime.poll(12_000)
        runtime.flush(position=200)
    assert [int(row["_id"]) for row in logged(tmp_path / "log")] == [*range(60), *range(100, 200)]


_tokens = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(-1e12, 1e12) | st.text(max_size=8)
_KINDS = {
    "site": "categorical",
    "bid": "numeric",
    "count": "binned",
    "user": "id",
    "seen": "time",
    "a.b": "categorical",
}
_rows = st.dictionaries(
    st.sampled_from([*_KINDS, "a", "other", "label"]),
    _tokens | st.lists(_tokens, max_size=3) | st.dictionaries(st.sampled_from(["b", "x"]), st.integers(0, 3)),
)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(st.lists(_rows, min_size=8, max_size=20))
def test_a_row_teaches_the_same_as_a_request_as_an_event_and_from_the_log(tmp_path_factory, rows):
    folder, (direct, retrained) = (
        tmp_path_factory.mktemp("rows"),
        (pyfmrt.FM(_KINDS, on_unknown_field="ignore") for _ in "ab"),
    )
    with Runtime(folder / "state", direct, click_window=0, outcomes=folder / "log") as runtime:
        for number, row in enumerate(rows):
            with contextlib.suppress(InputError):
                direct.learn(row, 0)
                runtime.impression(number, row, 0)
        runtime.poll(0)
        assert bytes_of(runtime.model) == bytes_of(direct)
        runtime.replace_model(retrained, since=0)
        assert bytes_of(runtime.model) == bytes_of(direct)


def test_the_log_prints_numbers_that_read_back_exactly():
    dice = random.Random(1)
    numbers = [dice.choice([-1, 1]) * 10 ** dice.uniform(-8, 17) for _ in range(3000)]
    numbers += [round(number, dice.randrange(8)) for number in numbers] + [2.0**power for power in range(-20, 60)]
    numbers += [math.nextafter(10.0**power, to) for power in range(-6, 17) for to in (0, math.inf)]
    numbers += [struct.unpack("d", struct.pack("Q", dice.randrange(0x7FF << 52)))[0] for _ in range(100)]
    rows, lines = Rows.of([pack([1, b"a", 0.0, pack({"x": numbers})])]), bytearray()
    assert render(rows.events, rows.places, np.zeros(1), False, 0, 1, lines, np.zeros(1, np.int64)) == 1
    assert json.loads(lines)["x"] == numbers


def test_numbered_rows_bytes_and_labelled_rows_are_logged(tmp_path):
    with Runtime(
        tmp_path / "state", pyfmrt.FFM({"u": "id", "i": "id"}), outcomes=tmp_path / "log", clock=Clock()
    ) as rt:
        assert rt.learn([(0, 7, 1.0), (1, 9, 0.5)], 1, 2) == 0.5
        rt.impression(b"\xff", {"u": 7}, Clock.now)
        rt.poll(Clock.now + 600)
        before = bytes_of(rt.model)
        rt.replace_model(pyfmrt.FFM({"u": "id", "i": "id"}), since=0)
        assert bytes_of(rt.model) == before
    assert [(row["_id"], row["weight"]) for row in logged(tmp_path / "log")] == [(None, 2), ("\\xff", 1)]


def test_a_field_with_the_name_of_one_of_the_logs_columns_is_refused(tmp_path):
    with pytest.raises(InputError, match="column 'weight'"):
        Runtime(tmp_path / "state", pyfmrt.FM(["weight"]), outcomes=tmp_path / "log")
    with Runtime(tmp_path / "state", pyfmrt.FM(), outcomes=tmp_path / "log") as runtime:
        for call in (lambda: runtime.add_field("label"), lambda: runtime.learn({"weight": 3}, 1)):
            with pytest.raises(InputError, match="of its own"):
                call()


def test_a_retrained_model_catches_up_from_a_time_on(tmp_path):
    nightly = teach(new_model(), 0, 200)
    with Runtime(tmp_path / "state", new_model(), click_window=0, outcomes=tmp_path / "log") as runtime:
        serve(runtime, range(400), seconds=30)
        runtime.poll(12_000)
        runtime.replace_model(nightly, since=200 * 30)
        runtime.flush()
        assert state_of(Runtime(crashed_copy(tmp_path / "state"))) == state_of(runtime)
    nightly.learn_many(ROWS[200:400], CLICKS[200:400], [1, 2] * 100)
    assert bytes_of(runtime.model) == bytes_of(nightly)
    with Runtime(tmp_path / "other", new_model()) as runtime, pytest.raises(InputError, match="`outcomes`"):
        runtime.replace_model(nightly, since=0)


@pytest.mark.parametrize("rows_by", ["learn", "impression", "log"])
def test_a_broken_model_is_refused_unless_forced(tmp_path, rows_by):
    inverted, options = new_model(), {"outcomes": tmp_path / "log"} if rows_by == "log" else {}
    inverted.learn_many(ROWS[:1000], [1 - click for click in CLICKS[:1000]])
    runtime = Runtime(tmp_path / "state", new_model(), click_window=0, **options)
    teach(runtime, 0, 1200) if rows_by == "learn" else serve(runtime, range(1200))
    runtime.poll(1200)
    if rows_by == "log":
        runtime.checkpoint(), runtime.close()
        runtime = Runtime(tmp_path / "state")
    with runtime:
        before = state_of(runtime)
        for broken in (inverted, new_model(), pyfmrt.FM({"site": "numeric"})):
            with pytest.raises(GuardError, match="force=True"):
                runtime.replace_model(broken)
        assert state_of(runtime) == before
        runtime.replace_model(teach(new_model(), 2000, 2500))
        runtime.replace_model(inverted, force=True)
        assert bytes_of(runtime.model) == bytes_of(inverted)


def test_a_label_with_an_id_is_learned_once_also_across_a_restart(tmp_path, monkeypatch):
    def send(*ids):
        sink = open_sink(tmp_path / "events", 1 << 20, FaultLog("write_errors"))
        for key in ids:
            sink.send(*record_of({"type": "label", "id": key, "row": ROWS[0], "label": 1}, new_model(), 0))
        sink.close()

    monkeypatch.setattr(label_ids, "REMEMBERED", 2)
    with Runtime(tmp_path / "state", new_model(), events=tmp_path / "events", outcomes=tmp_path / "log") as runtime:
        send("a", None, "a", b"\xff", None, "c")
        runtime.poll(), runtime.checkpoint()
    with Runtime(tmp_path / "state") as runtime:
        send("c", "a", "d", "a")
        runtime.poll()
        assert (runtime.stats()["rows"], runtime.stats()["repeated_labels"]) == (7, 3)
    assert [row["_id"] for row in logged(tmp_path / "log")] == ["a", None, "\\xff", None, "c", "d", "a"]


@pytest.mark.parametrize(
    ("token", "values"),
    [
        ("u-17", ["u-17", ["u-2", "u-17"], {"u-17": 2}]),
        (1700, [1700, "1700", 1700.0]),
        (7, [7]),
        ('田"中', ['田"中', '田"中'.encode()]),
        (True, [True, "true"]),
    ],
)
def test_forget_takes_a_token_out_of_the_log_and_leaves_the_rest(tmp_path, token, values):
    model = pyfmrt.FM(["user", "ad", "app.user"])
    options = {"click_window": 0, "attribution_window": 9000, "outcomes": tmp_path / "log"}
    with Runtime(tmp_path / "state", model, **options) as runtime:
        for number, value in enumerate([*values, "other"]):
            runtime.impression(number, {"user": value, "ad": token, "app": {"user": value}}, 2000 * number)
        runtime.poll(6000), runtime.flush()
        before = logged(tmp_path / "log")
        runtime.forget("user", token), runtime.forget("app.user", token)
        runtime.learn({"user": token, "ad": 1}, 0)
        runtime.flush()
        runtime.click(0, 6001), runtime.poll(6001)
    *erased, other, later = logged(tmp_path / "log")
    assert (other, later["user"]) == (before[-1], token)
    for number, (row, old) in enumerate(zip(erased, before, strict=False)):
        left = {list: ["u-2"], dict: {}}.get(type(old["user"]))
        assert (row.pop("user", None), row.pop("app").get("user"), row.pop("label")) == (left, left, number == 0)
        assert row.items() <= old.items() and len(row) == len(old) - 3
    assert (
        pyfmrt.evaluate(pyfmrt.FM(["ad"], on_unknown_field="ignore"), pyfmrt.read(tmp_path / "log"))["rows"]
        == len(values) + 2
    )


@pytest.mark.parametrize("then", [Runtime.flush, Runtime.checkpoint, Runtime.close])
def test_a_crash_does_not_keep_a_forgotten_token_in_the_log(tmp_path, monkeypatch, then):
    with Runtime(tmp_path / "state", pyfmrt.FM(["user"]), outcomes=tmp_path / "log") as runtime:
        runtime.learn({"user": "u-17"}, 0), runtime.forget("user", "u-17")
        with monkeypatch.context() as patch, pytest.raises(pyfmrt.ModelFileError):
            patch.setattr(outcome_log, "scrub_file", fail_with(errno.EIO))
            runtime.close()
    with Runtime(tmp_path / "state") as runtime:
        assert logged(tmp_path / "log")[0]["user"] == "u-17"
        then(runtime)
        assert logged(tmp_path / "log")[0]["user"] is None


def test_a_retrained_model_gets_each_late_outcome_that_it_has_missed_once(tmp_path, monkeypatch):
    def show(runtime, *names, time):
        for name in names:
            runtime.impression(name, {"ad": name}, time)
        runtime.poll(time)

    def click(runtime, name, time):
        runtime.click(name, time), runtime.poll(time)

    def run_and_click(catch_up):
        count = run(catch_up)
        if not runtime._lock._is_owned():
            click(runtime, "meanwhile", 500)
        return count

    nightly, run = pyfmrt.FM(["ad"]), CatchUp.run
    options = {"click_window": 0, "attribution_window": 1000, "outcomes": tmp_path / "log"}
    with Runtime(tmp_path / "state", nightly, **options) as runtime:
        show(runtime, "seen", "missed", "never", time=0)
        click(runtime, "seen", 50), runtime.flush()
        nightly.learn_many(pyfmrt.read(tmp_path / "log"))
        show(runtime, "newer", "meanwhile", time=200)
        click(runtime, "missed", 300), click(runtime, "newer", 400), runtime.checkpoint()
    monkeypatch.setattr(CatchUp, "run", run_and_click)
    with Runtime(tmp_path / "state") as runtime:
        runtime.replace_model(nightly, since=100)
        uses = {ad: runtime.model.feature("ad", ad)["uses"] for ad in ("seen", "missed", "never", "newer", "meanwhile")}
    assert uses == {"seen": 1, "missed": 2, "never": 1, "newer": 1, "meanwhile": 2}
    assert runtime.score({"ad": "missed"}) > runtime.score({"ad": "never"})


def test_a_worker_cannot_give_a_growing_model_a_field_that_the_log_has(tmp_path):
    with Runtime(tmp_path / "state", pyfmrt.FM(), events=tmp_path / "events", outcomes=tmp_path / "log") as runtime:
        runtime.publish(tmp_path / "feed")
        with Replica(tmp_path / "feed", events=tmp_path / "events") as replica:
            replica.impression("a", {"ad": "a", "weight": 3}, 0)
        assert runtime.poll(600) == 1
    with Runtime(tmp_path / "state") as runtime:
        assert list(runtime.fields) == ["ad"]
