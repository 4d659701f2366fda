"""What a state folder remembers, refuses and keeps to itself."""

import copy
import os
import shutil
import stat
import tempfile

import pytest

import pyfmrt
from pyfmrt import InputError, Replica, Runtime
from pyfmrt.runtime.state import join
from support.helpers import bytes_of
from support.runtimes import CLICKS, ROWS, Clock, crashed_copy, flip_byte, in_child, logged, new_model, state_of, teach

ALICE = {"user": "alice@example.com", "ad": "a"}
pytestmark = pytest.mark.usefixtures("no_syncing")


def test_the_options_are_remembered_until_others_are_given(tmp_path):
    options = {"click_window": 10, "label": "sale", "events": tmp_path / "events", "outcomes": tmp_path / "log"}
    with Runtime(tmp_path / "state", new_model(), **options) as runtime:
        runtime.publish(tmp_path / "feed")
    with Replica(tmp_path / "feed", events=tmp_path / "events") as replica:
        replica.impression("a", ROWS[0], 0)
        replica.outcome("a", "sale", time=1)
    with Runtime(crashed_copy(tmp_path / "state")) as a_copy:
        assert a_copy.poll(10) == 0
    with Runtime(tmp_path / "state") as runtime:
        assert runtime.poll(10) == 1
    assert [row["label"] for row in logged(tmp_path / "log")] == [1]
    with Runtime(tmp_path / "state", click_window=20), Runtime(crashed_copy(tmp_path / "state", "killed")) as killed:
        killed.impression("b", ROWS[0], 20)
        assert (killed.poll(30), killed.poll(40)) == (0, 1)
    with pytest.raises(InputError, match="learns with label='sale'"):
        Runtime(tmp_path / "state", label="click")


@pytest.mark.parametrize(
    "other",
    [pyfmrt.FM, lambda: pyfmrt.FFM(["shop"]), lambda: new_model(task="regression"), lambda: teach(new_model(), 5, 120)],
)
def test_an_unrelated_initial_is_refused_and_the_folders_own_are_not(tmp_path, other):
    nightly = teach(new_model(), 0, 130)
    with Runtime(tmp_path, teach(new_model(), 0, 110)) as runtime:
        runtime.replace_model(nightly)
        runtime.add_field("extra")
        before = state_of(teach(runtime, 30, 40))
    with pytest.raises(InputError, match="replace_model"):
        Runtime(tmp_path, other())
    for own in (teach(new_model(), 0, 110), nightly, runtime.model, new_model()):
        with Runtime(tmp_path, own) as again:
            assert state_of(again) == before


CHANGES = {
    "learn": lambda model: model.learn(ROWS[0], 1),
    "learn_many": lambda model: model.learn_many(ROWS[:3], [1] * 3),
    "forget": lambda model: model.forget("ad", ROWS[0]["ad"]),
    "add_field": lambda model: model.add_field("extra"),
    "remove_field": lambda model: model.remove_field("ad"),
}


@pytest.mark.parametrize("switching", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_through_the_runtimes_model_is_refused(tmp_path, change, switching):
    with Runtime(tmp_path, teach(new_model(), 0, 10)) as runtime:
        if switching:
            runtime.begin_switch(["site"], ["domain"])
        before = bytes_of(runtime.model)
        with pytest.raises(InputError, match="belongs to a Runtime"):
            CHANGES[change](runtime.model)
        assert bytes_of(runtime.model) == before
        CHANGES[change](copy.deepcopy(runtime.model))
    CHANGES[change](runtime.model)


def test_reconfigure_is_journalled_and_published(tmp_path):
    changes, model = {"optimizer": pyfmrt.Adam(), "negative_rate": 0.5, "max_features": 40}, teach(new_model(), 0, 50)
    with Runtime(tmp_path / "state", model) as runtime:
        runtime.publish(tmp_path / "feed")
        for learner in (runtime, model):
            learner.reconfigure(**changes)
        with pytest.raises(InputError, match="negative_rate"):
            runtime.reconfigure(negative_rate=2)
        with pytest.raises(InputError, match="belongs to a Runtime"):
            runtime.model.reconfigure(min_count=2)
        assert bytes_of(runtime.model) == bytes_of(model)
        teach(runtime, 50, 100).flush()
        runtime.publish(tmp_path / "feed")
        assert runtime.stats()["skipped_negatives"] and Replica(tmp_path / "feed").score(ROWS[0]) == runtime.score(
            ROWS[0]
        )
        assert state_of(Runtime(crashed_copy(tmp_path / "state"))) == state_of(runtime)


def test_metadata_is_flushed(tmp_path):
    with Runtime(tmp_path / "state", new_model()) as runtime:
        runtime.model.metadata["tags"] = ["a"]
        runtime.flush()
        assert Runtime(crashed_copy(tmp_path / "state")).model.metadata == {"tags": ["a"]}


def knows_alice(runtime):
    return "user" not in runtime.explain(ALICE)["unseen"]


def on_disk(folder):
    return any(b"alice@" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("value", [ALICE["user"], ["bob", ALICE["user"]], {"bob": 1, ALICE["user"]: 2}])
@pytest.mark.parametrize("spilled", [False, True])
def test_an_erasure_reaches_the_rows_that_wait(tmp_path, monkeypatch, value, spilled):
    monkeypatch.setattr(join, "MEMORY_BYTES", 0 if spilled else 1 << 20)
    options = {"events": tmp_path / "events", "outcomes": tmp_path / "log", "clock": Clock()}
    with Runtime(tmp_path / "state", pyfmrt.FM(["user", "ad"]), **options) as runtime:
        runtime.publish(tmp_path / "feed")
        runtime.impression("own", {**ALICE, "user": value})
        with Replica(tmp_path / "feed", events=tmp_path / "events", clock=Clock()) as replica:
            replica.impression("a worker's", {**ALICE, "user": value})
        runtime.forget("user", ALICE["user"])
        runtime.checkpoint(), runtime.checkpoint()
        assert on_disk(tmp_path) == spilled
    with Runtime(tmp_path / "state") as runtime:
        assert runtime.poll(Clock.now + 600) == 2 and not knows_alice(runtime)
        assert runtime.n_features == 1 + (not isinstance(value, str))
        runtime.checkpoint(), runtime.checkpoint()
        assert not on_disk(tmp_path)
        runtime.impression("she is back", ALICE, Clock.now + 600)
        assert runtime.poll(Clock.now + 1200) == 1 and knows_alice(runtime)


def test_an_erasure_reaches_a_nested_row_and_a_late_outcome(tmp_path):
    row = {"user": {"id": "alice", "age": 30}}
    with Runtime(tmp_path, pyfmrt.FM(["user.id", "user.age"]), click_window=1, attribution_window=100) as runtime:
        runtime.impression("a", row, 0)
        runtime.poll(1)
        runtime.forget("user.id", "alice")
        runtime.click("a", 50)
        runtime.poll(50)
        assert (runtime.stats()["late_outcomes"], runtime.explain(row)["unseen"]) == (1, ["user.id"])


@pytest.mark.parametrize("as_a_switch", [False, True])
def test_an_erasure_reaches_a_model_that_was_trained_before_it(tmp_path, as_a_switch):
    nightly = pyfmrt.FM(["user", "ad"])
    nightly.learn(ALICE, 1)
    with Runtime(tmp_path, pyfmrt.FM(["user", "ad"])) as runtime:
        runtime.forget("user", ALICE["user"])
        runtime.checkpoint()
    with Runtime(tmp_path) as runtime:
        runtime.replace_model(given := pyfmrt.SpaceSwitch(nightly, ["ad"], ["item"]) if as_a_switch else nightly)
        assert not knows_alice(runtime) and knows_alice(given)


def test_an_erasure_outlasts_going_back_to_a_position_and_the_rows_that_come_again(tmp_path):
    with Runtime(tmp_path, pyfmrt.FM(["user", "ad"])) as runtime:
        runtime.flush(position=0)
        runtime.learn(ALICE, 1)
        runtime.flush(position=1)
        runtime.learn(ALICE, 1), runtime.learn(ALICE, 1)
        runtime.forget("user", ALICE["user"])
    with Runtime(tmp_path) as runtime:
        assert runtime.position == 1 and not knows_alice(runtime)
        for position in (2, 3):
            runtime.learn(ALICE, 1)
            runtime.flush(position=position)
            assert not knows_alice(runtime)
        runtime.learn(ALICE, 1)
        runtime.flush(position=4)
        assert knows_alice(runtime) and not (tmp_path / "erasures").exists()


def test_waiting_rows_on_disk_survive_restarts_and_are_removed_in_the_end(tmp_path, monkeypatch):
    def show(runtime, numbers):
        for number in numbers:
            runtime.impression(number, ROWS[number], number * 37 % 400)
            if CLICKS[number]:
                runtime.click(number, 0)
            if number % 50 == 0:
                runtime.forget("user", "nobody")  # which starts a new chunk

    monkeypatch.setattr(join, "MEMORY_BYTES", 0)
    with Runtime(tmp_path / "state", new_model()) as runtime:
        show(runtime, range(200))
        runtime.checkpoint()
        show(runtime, range(200, 400))
        runtime.poll(700)
        runtime.checkpoint()
    flip_byte(max(crashed_copy(tmp_path / "state", "older").glob("*.state")))
    flip_byte(min(crashed_copy(tmp_path / "state", "damaged").glob("*.rows"), key=lambda path: -path.stat().st_size))
    expected, order = new_model(), sorted(range(400), key=lambda number: number * 37 % 400)
    expected.learn_many([ROWS[number] for number in order], [CLICKS[number] for number in order])
    for name in ("state", "older", "damaged"):
        with Runtime(tmp_path / name) as runtime:
            runtime.poll(2000)
            assert (bytes_of(runtime.model) == bytes_of(expected)) == (name != "damaged")
            assert runtime.stats()["rows"] + runtime.stats()["refused_impressions"] == 400
            runtime.checkpoint(), runtime.checkpoint()
        assert not list((tmp_path / name).glob("*.rows"))


def test_a_missing_journal_before_flushed_records_is_refused(tmp_path):
    with Runtime(tmp_path, new_model()) as runtime:
        teach(runtime, 0, 10).checkpoint()
        teach(runtime, 10, 20)
    flip_byte(max(tmp_path.glob("*.state")))
    min(tmp_path.glob("journal-*")).unlink()
    with pytest.raises(pyfmrt.ModelFileError, match="flushed records follow"):
        Runtime(tmp_path)


@pytest.mark.parametrize(("mode", "shared"), [(None, False), (0o755, False), (0o775, False), (0o2770, True)])
def test_raw_rows_are_for_their_owner_unless_the_events_folder_is_a_groups(tmp_path, mode, shared, monkeypatch):
    monkeypatch.setattr(join, "MEMORY_BYTES", 0)
    folders = {name: tmp_path / name for name in ("state", "events", "outcomes")}
    for folder in folders.values() if mode else ():
        folder.mkdir()
        folder.chmod(mode)
    with Runtime(initial=pyfmrt.FM(["user", "ad"]), **folders) as runtime:
        runtime.publish(tmp_path / "feed")
        with Replica(tmp_path / "feed", events=folders["events"]) as replica:
            replica.impression("a", ALICE)
            replica.impression("b", ALICE, 0)
            runtime.poll(1000)
            runtime.checkpoint()
            holders = [path for path in tmp_path.rglob("*") if path.is_file() and b"alice@" in path.read_bytes()]
            modes = {(path.parent.name, stat.S_IMODE(path.stat().st_mode)) for path in holders}
    assert modes == {("state", 0o600), ("outcomes", 0o600), ("events", 0o660 if shared else 0o600)}


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes two users")
def test_a_worker_of_another_user_sends_events_through_a_groups_folder():
    def as_user(user, job):
        def run():
            os.setgroups([4000]), os.setgid(user), os.setuid(user)
            os.environ["TMPDIR"] = tempfile.tempdir = top
            job()

        in_child(run)

    def start():
        with Runtime(f"{top}/state", pyfmrt.FM(["user", "ad"]), events=f"{top}/events") as runtime:
            runtime.publish(f"{top}/feed")

    def send():
        with Replica(f"{top}/feed", events=f"{top}/events") as replica:
            replica.impression("a", ALICE, 0)

    def learn():
        with Runtime(f"{top}/state") as runtime:
            assert (runtime.poll(1000), runtime.stats()["last_error"]) == (1, None)

    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o1777)
        os.mkdir(f"{top}/events")
        shutil.chown(f"{top}/events", 4001, 4000)
        os.chmod(f"{top}/events", 0o2770)
        as_user(4001, start), as_user(4002, send), as_user(4001, learn)
        assert os.listdir(f"{top}/events") == [".consumers"]


def test_a_private_learner_takes_a_replayed_log_once(tmp_path):
    model = pyfmrt.FM(["ad"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6, batch_size=10))
    for _ in range(2):
        with Runtime(tmp_path, model, click_window=1) as runtime:
            for number in range(40):
                runtime.impression(number, {"ad": number}, number)
                runtime.poll(number + 1)
    assert (runtime.stats()["rows"], runtime.stats()["repeated_impressions"]) == (40, 40)
    with pytest.raises(InputError, match="second noised step"):
        Runtime(tmp_path, attribution_window=100)
    with Runtime(tmp_path, outcomes=tmp_path / "log") as runtime, pytest.raises(InputError, match="second noised"):
        runtime.replace_model(model, since=0)
