"""A private Runtime: no row is in two noised steps, and nothing without noise leaves it."""

import collections
import errno
import itertools
import os
import random
import signal
import time

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, ModelFileError, PrivacyBudgetError, Replica, Runtime
from pyfmrt.privacy import online
from pyfmrt.runtime.state import checkpointer
from pyfmrt.scorer import model_snapshot
from support.helpers import bytes_of
from support.runtimes import (
    crashed_copy,
    die_at_call,
    fail_with,
    flip_byte,
    full_disk,
    scores,
    start_child,
    status_of,
)

BATCH, BUDGET = 8, (2.0, 1e-6)
PROBES = [{"row": number, "site": "a"} for number in range(5)]


def private_model(kind=pyfmrt.FM, batch_size=BATCH, public=(), **options):
    optimizer = pyfmrt.DPAdam(*BUDGET, batch_size=batch_size, public=public)
    return kind({"row": "id", "site": "categorical"}, k=2, buckets=32, optimizer=optimizer, **options)


def give(learner, start, stop):
    for number in range(start, stop):
        learner.learn({"row": number}, number % 2)
    return learner


def watch_steps(patch, tell):
    """`tell` gets the numbers of a step's rows as the step begins. A blank is left out."""
    step = online.OnlineBatcher._step_if_full

    def watched(self, *arguments):
        if self.waiting == self.optimizer.batch_size:
            tell([key for row in range(self.waiting) for field, key, *_ in self._waiting.row(row) if field == 0])
        step(self, *arguments)

    patch.setattr(online.OnlineBatcher, "_step_if_full", watched)


@pytest.fixture
def stepped(monkeypatch, no_syncing):
    numbers = []
    watch_steps(monkeypatch, numbers.extend)
    return numbers


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


def counts(runtime):
    return [runtime.stats()[name] for name in ("rows", "waiting_rows", "dropped_rows", "skipped_calls")]


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, pyfmrt.DeepFM])
@pytest.mark.parametrize("save", [Runtime.flush, Runtime.checkpoint, Runtime.close])
def test_what_was_flushed_survives_with_its_noise_and_its_waiting_batch(folder, stepped, kind, save):
    with Runtime(folder, private_model(kind)) as runtime:
        before = scores(runtime, PROBES)
        assert [runtime.learn({"row": n, "site": "a"}, 1) for n in range(5)] == before == scores(runtime, PROBES)
        save(give(runtime, 5, 19))
        with Runtime(crashed_copy(folder)) as again:
            assert bytes_of(again.model) == bytes_of(runtime.model) and scores(again, PROBES) != before
            assert counts(again) == [16, 3, 0, 0]
            give(again, 19, 24)
    assert stepped == list(range(24))


def test_a_crash_drops_the_rows_of_lost_steps_and_keeps_the_charge(folder, stepped, caplog):
    with Runtime(folder, private_model()) as runtime:
        before = scores(runtime, PROBES)
        assert give(runtime, 0, 7).model.privacy_spent() == (0, 0)
        give(runtime, 7, 19)
        crashed = crashed_copy(folder)
    for turn in range(3):
        with Runtime(crashed) as again:
            assert counts(again) == [0, 0, 16, 0] and scores(again, PROBES) == before
            assert again.model.privacy_spent() == BUDGET
            if turn == 1:
                again.checkpoint()
    assert caplog.text.count("16 rows are dropped") == 1 and stepped == list(range(16))


def test_the_disk_knows_of_a_step_before_it_is_taken(folder, monkeypatch):
    happened = []

    def look(_):
        assert happened == [True], "the journal was not synced"
        with Runtime(crashed_copy(folder)) as again:
            happened.append((again.model.privacy_spent(), again.stats()["dropped_rows"]))

    with Runtime(folder, private_model()) as runtime:
        give(runtime, 0, 1).flush()
        journal = max(folder.glob("journal-*")).stat()
        watch_steps(monkeypatch, look)
        monkeypatch.setattr(os, "fsync", lambda file: happened.append(os.path.samestat(os.fstat(file), journal)))
        give(runtime, 1, BATCH)
    assert (BUDGET, BATCH) in happened


def test_calls_that_come_again_from_the_position_are_skipped_through_further_crashes(folder, stepped):
    with Runtime(folder, private_model()) as runtime:
        give(runtime, 0, 3).flush(position=3)
        give(runtime, 3, 26)
        first = crashed_copy(folder, "first")
    with Runtime(first) as runtime:
        assert (runtime.position, runtime.stats()["rows_past_position"]) == (3, 0)
        runtime.flush(position=3)
        give(runtime, 3, 10).flush(position=10)
        give(runtime, 10, 12).checkpoint()
        give(runtime, 12, 15)
        second = crashed_copy(first, "second")
    with Runtime(second) as runtime:
        give(runtime, runtime.position, 35)
    with Runtime(second) as runtime:
        assert counts(give(runtime, runtime.position, 40))[:3] == [16, 0, 24]
    assert stepped == list(range(40))


def test_a_refused_row_that_is_taken_when_it_comes_again_lets_no_spent_row_through(folder, stepped):
    with Runtime(folder, private_model(on_unknown_field="error")) as runtime:
        runtime.flush(position=0)
        with pytest.raises(InputError, match="no field"):
            runtime.learn({"row": 0, "new": 1}, 1)
        runtime.add_field("new")
        give(runtime, 1, 9)
        crashed = crashed_copy(folder)
    with Runtime(crashed) as runtime:
        runtime.learn({"row": 0, "new": 1}, 1)
        give(runtime, 1, 17)
    assert stepped == list(range(1, 17))


def test_a_row_that_no_longer_fits_keeps_its_place_in_the_batch(folder, stepped):
    with Runtime(folder, private_model(batch_size=100)) as runtime:
        runtime.learn({"row": 0, "site": "a"}, 1)
        optimizer = pyfmrt.DPSGD(*BUDGET, batch_size=4)
        give(runtime, 1, 9).replace_model(pyfmrt.FM({"row": "id", "site": "numeric"}, buckets=8, optimizer=optimizer))
        assert counts(give(runtime, 9, 10)) == [8, 2, 1, 0] and stepped == list(range(1, 8))
        with Runtime(crashed_copy(folder)) as again:
            assert (again.model.privacy_spent(), again.fields["site"]) == (BUDGET, "numeric")


def test_steps_wait_for_a_full_disk_in_bounded_memory(folder, stepped, monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_BACKLOG_BYTES", 3000)
    with Runtime(folder, private_model()) as runtime:
        before = scores(runtime, PROBES)
        with full_disk(), pytest.raises(ModelFileError, match="changes are refused"):
            give(runtime, 0, 1000)
        taken = BATCH + runtime.stats()["waiting_rows"]
        assert scores(runtime, PROBES) == before and not stepped and taken > 2 * BATCH
        give(runtime, taken, 200).flush()
        assert counts(Runtime(crashed_copy(folder))) == [200, 0, 0, 0] and stepped == list(range(200))


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_flush_after_a_failed_one_keeps_the_steps(folder, stepped, call):
    with Runtime(folder, private_model()) as runtime:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelFileError, match="Input/output"):
            patch.setattr(os, call, fail_with(errno.EIO))
            give(runtime, 0, 10).flush()
        assert len(stepped) == (0 if call == "fsync" else BATCH)
        runtime.flush()
        assert counts(Runtime(crashed_copy(folder))) == [8, 2, 0, 0]


def test_a_damaged_checkpoint_costs_its_steps_and_a_damaged_step_is_refused(folder, stepped):
    with Runtime(folder, private_model()) as runtime:
        give(runtime, 0, 10).flush()
        give(runtime, 10, 20).flush()
        give(runtime, 20, 24)
        crashed = crashed_copy(folder)
    copy = crashed_copy(crashed, "copy")
    flip_byte(max(copy.glob("*.fmrt")))
    assert counts(Runtime(copy)) == [8, 0, 16, 0]
    flip_byte(max(crashed.glob("journal-*")))
    with pytest.raises(ModelFileError, match="lost the record of a private step"):
        Runtime(crashed)
    assert stepped == list(range(24))


def test_without_a_budget_it_scores_and_publishes_until_the_model_is_replaced(folder, tmp_path, stepped):
    pytest.importorskip("dp_accounting")
    fitted = private_model()
    fitted.fit(PROBES * 4, [0, 1] * 10, epochs=1)
    with Runtime(folder, fitted, click_window=1, max_waiting=BATCH) as runtime:
        for number in range(BATCH + 1):
            runtime.impression(number, {"row": number}, time=number)
        for call in (lambda: give(runtime, 0, 1), lambda: runtime.poll(time=100)):
            with pytest.raises(PrivacyBudgetError, match="online_share"):
                call()
        runtime.publish(tmp_path / "feed")
        assert scores(runtime, PROBES) == scores(fitted, PROBES) == scores(Replica(tmp_path / "feed"), PROBES)
    with Runtime(folder, click_window=1) as runtime:
        runtime.replace_model(private_model())
        assert runtime.poll(time=100) == BATCH == len(set(stepped)) and stepped == sorted(stepped)


def all_but_the_weights(path):
    stored = msgpack.unpackb(path.read_bytes())
    stored["header"].get("feed", {}).pop("learner", None)  # a random id
    for name in ("bias", "bias_moments", "network"):
        stored["header"]["totals"].pop(name, None)
    stored["header"]["totals"].get("running", {}).pop("information", None)  # a noised sum
    return stored["header"], stored["data"]["index"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("kind", [pyfmrt.FFM, pyfmrt.DeepFM])
def test_two_streams_publish_and_save_the_same_but_for_noised_weights(tmp_path, stepped, kind, dtype):
    seen = []
    for name, row, label, waiting in (("one", {"row": 1}, 0, 1), ("other", {"row": 2, "site": "only-once"}, 1, 5)):
        feed = tmp_path / name / "feed"
        with Runtime(tmp_path / name / "state", private_model(kind), clock=lambda: 0) as runtime:
            for count in (0, waiting, BATCH, BATCH):
                for _ in range(count):
                    runtime.learn(row, label)
                runtime.publish(feed, dtype, keep=4)
                assert scores(Replica(feed), PROBES) == scores(runtime.model.freeze(dtype), PROBES)
            stats = runtime.stats()
        versions = sorted(feed.iterdir())
        assert versions[0].read_bytes() == versions[1].read_bytes() != versions[2].read_bytes()
        assert (stats["window_rows"], stats["logloss"], stats["auc"], stats["mean_label"]) == (0, None, None, None)
        with model_snapshot(runtime.model) as snapshot:
            usage = [snapshot.state(slice(None))[name].tolist() for name in ("uses", "stamp")]
        saved = max((tmp_path / name / "state").glob("*.fmrt"))
        seen.append([usage, *map(all_but_the_weights, [*versions, saved])])
    assert seen[0] == seen[1]


@pytest.mark.real_noise
def test_two_starts_from_one_folder_draw_other_noise(folder, stepped):
    Runtime(folder, private_model()).close()
    first, second = (scores(give(Runtime(crashed_copy(folder, name)), 0, BATCH), PROBES) for name in "ab")
    assert not np.array_equal(first, second)


def test_a_state_folder_is_private_or_not_for_good(tmp_path):
    with Runtime(tmp_path / "plain", pyfmrt.FM()) as plain, Runtime(tmp_path / "private", private_model()) as private:
        for runtime, other in ((plain, private), (private, plain)):
            with pytest.raises(InputError, match="use a new folder"):
                runtime.replace_model(other.model)
    with pytest.raises(InputError, match="use a new folder"):
        Runtime(tmp_path / "plain", private_model())
    assert not list(tmp_path.glob("*/model-*")) and "waiting_rows" not in Runtime(tmp_path / "plain").stats()


def test_down_sampling_is_left_to_the_source(folder, tmp_path, stepped):
    thinned = private_model(negative_rate=0.5)
    with Runtime(folder, thinned, downsample=False) as runtime:
        assert counts(give(runtime, 0, BATCH))[0] == BATCH
    with Runtime(tmp_path / "other", private_model()) as other:
        for call in (
            lambda: Runtime(tmp_path / "new", thinned),
            lambda: Runtime(folder, downsample=True),
            lambda: other.replace_model(thinned),
        ):
            with pytest.raises(InputError, match="downsample=False"):
                call()
    assert not (tmp_path / "new").exists()


def give_both_spaces(runtime, start, stop):
    for number in range(start, stop):
        runtime.learn({"row": number, "site": number % 3, "domain": number % 3}, number % 2)


def test_a_switch_follows_the_same_rule_in_every_phase(folder, tmp_path, stepped):
    calls = [lambda runtime: runtime.begin_switch(["site"], ["domain"]), Runtime.cut_over, Runtime.finish_switch]
    model, feed = private_model(public=["overlap"], on_unknown_field="ignore"), tmp_path / "feed"
    with Runtime(folder, model) as runtime:
        runtime.flush(position=0)
    for number, call in enumerate(calls):
        with Runtime(folder) as runtime:
            call(runtime)
            give_both_spaces(runtime, runtime.position, 20 * number + 19)
            folder = crashed_copy(folder, f"crash {number}")
        with Runtime(folder) as runtime:
            assert runtime.model.privacy_spent() == BUDGET
            assert runtime.stats()["switch_phase"] == ["overlap", "cut_over", None][number]
            give_both_spaces(runtime, runtime.position, 20 * number + 20)
            runtime.flush(position=20 * number + 20)
            runtime.publish(feed)
            assert scores(Replica(feed), PROBES) == scores(runtime, PROBES)
    assert stepped == list(range(56)) and counts(runtime)[:3] == [8, 4, 48] and not list(feed.glob("delta-*"))


def test_only_rows_of_the_overlap_teach_the_map_and_a_replayed_cut_over_has_them(folder, stepped):
    with Runtime(folder, private_model(public=["overlap"], on_unknown_field="ignore"), click_window=0) as runtime:
        give_both_spaces(runtime, 0, 5)
        runtime.impression("early", {"row": 5, "site": 1, "domain": 1}, time=0)
        runtime.begin_switch(["site"], ["domain"])
        runtime.poll()
        give_both_spaces(runtime, 6, 16)
        assert runtime.stats()["switch_rows"] == 10
        runtime.cut_over()
        expected = scores(runtime, [{"domain": 1}])
        give_both_spaces(runtime, 16, 24)
        with Runtime(crashed_copy(folder)) as again:
            assert scores(again, [{"domain": 1}]) == expected and again.stats()["dropped_rows"] == BATCH


class Source:
    """Step n gives row 3n to `learn`, and row 3n + 1 as an impression. Workers have sent the rows 3n + 2."""

    def __init__(self, folder, sent):
        self.folder, self.sent = folder, sent
        with self.opened() as runtime:
            runtime.flush(position=0)
            runtime.publish(folder / "feed")
        for first in range(0, sent, 10):
            with Replica(folder / "feed", events=folder / "events") as replica:
                for step in range(first, min(first + 10, sent)):
                    replica.impression(f"worker {step}", {"row": 3 * step + 2}, time=step)

    def opened(self):
        return Runtime(self.folder / "state", private_model(), click_window=4, events=self.folder / "events")

    def run(self, stop, tell=lambda: None):
        """Each row that a step begins to use is appended to a file, which outlives a kill."""
        with (
            pytest.MonkeyPatch.context() as patch,
            open(self.folder / "used", "ab", 0) as used,
            self.opened() as runtime,
        ):
            watch_steps(patch, lambda numbers: used.write(b"".join(b"%7d " % number for number in numbers)))
            tell()
            for step in range(runtime.position, stop):
                runtime.learn({"row": 3 * step}, step % 2)
                runtime.impression(step, {"row": 3 * step + 1}, time=step)
                runtime.click(step - 2, time=step)
                runtime.poll(time=step)
                if step % 7 == 6:
                    runtime.flush(position=step + 1)
                if step % 11 == 10:
                    runtime.publish(self.folder / "feed")
        return runtime

    def finish(self, steps):
        """Every row must be in one step that the model has, or dropped, or still waiting. Returns the dropped."""
        stats = self.run(steps).stats()
        used = collections.Counter((self.folder / "used").read_bytes().split())
        assert max(used.values()) == 1, "a row was in two steps"
        assert stats["rows"] <= len(used) <= stats["rows"] + stats["dropped_rows"]
        assert sum(stats[name] for name in ("rows", "dropped_rows", "waiting_rows", "waiting")) == 2 * steps + self.sent
        assert (stats["impressions"], stats["clicks"]) == (steps + self.sent, steps)
        return stats["dropped_rows"]

    def check_the_charge(self):
        """Returns a step that the learner has not passed."""
        with Runtime(crashed_copy(self.folder / "state", f"at {time.time_ns()}")) as runtime:
            if (self.folder / "used").exists() and (self.folder / "used").stat().st_size:
                assert runtime.model.privacy_spent() == BUDGET
            return runtime.position + runtime._batches.calls_ahead


@pytest.mark.slow
def test_kills_at_random_instants_put_no_row_in_two_steps(tmp_path):
    source, dice = Source(tmp_path, sent=200), random.Random(1)
    for _ in range(int(os.environ.get("PYFMRT_KILLS", "15"))):
        reading, writing = os.pipe()
        child = start_child(source.run, 10**9, lambda pipe=writing: os.write(pipe, b"!"))
        os.close(writing)
        with open(reading, "rb", 0) as pipe:
            pipe.read(1)
        time.sleep(dice.uniform(0, 0.05))
        os.kill(child, signal.SIGKILL)
        assert status_of(child) == -signal.SIGKILL
        reached = source.check_the_charge()
    source.finish(max(reached, 200))


@pytest.mark.slow
def test_a_kill_at_every_file_operation_puts_no_row_in_two_steps(tmp_path, no_syncing):
    dropped = set()
    for number in itertools.count():
        source = Source(tmp_path / str(number), sent=12)
        status = status_of(start_child(source.run, 12, lambda number=number: die_at_call(number)))
        source.check_the_charge()
        dropped.add(source.finish(20))
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert dropped >= {0, BATCH, 2 * BATCH}
