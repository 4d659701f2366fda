"""Publishing, and following a feed."""

import fcntl
import gc
import io
import os
import shutil
import tempfile
import threading
import time

import numpy as np
import pytest

import pyfmrt
from pyfmrt import ModelFileError, Replica, Runtime
from pyfmrt.runtime.feed import publisher
from support import forged_files
from support.helpers import SANITIZED, bytes_of, run_python
from support.runtimes import (
    ROWS,
    flip_byte,
    full_disk,
    in_child,
    needs_linux,
    new_model,
    scores,
    teach,
    wait_until,
)


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """Where the host's copies of snapshots go."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"pyfmrt-{os.geteuid()}"


@pytest.fixture
def feed(tmp_path):
    return tmp_path / "feed"


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path / "state", new_model()) as opened:
        yield opened


def advance(runtime, feed, **options):
    """Learns a little and publishes. Returns the scores of the new version."""
    rows = runtime.stats()["rows"]
    teach(runtime, rows, rows + 40).publish(feed, **options)
    return scores(runtime)


def file_of(feed, version):
    (path,) = feed.glob(f"*-{version:012}.*")
    return path


def kinds(feed):
    return "".join(path.name[0] for path in sorted(feed.iterdir(), key=lambda path: path.name.split("-")[1]))


def wide_runtime(folder, ids, k):
    model = pyfmrt.FM(["id"], k=k)
    model.learn_many([{"id": list(range(first, first + 10))} for first in range(0, ids, 10)], [1] * (ids // 10))
    return Runtime(folder, model)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_after_every_delta_a_replica_is_the_frozen_learner(tmp_path, feed, kind, dtype):
    with Runtime(tmp_path / "state", kind(max_features=120, normalize=True, negative_rate=0.7)) as runtime:
        replica = Replica(feed)
        for version in range(1, 12):
            runtime.learn({f"new field {version // 3}": 1, **ROWS[0]}, 1)
            runtime.forget("site", ROWS[version]["site"])
            expected = advance(runtime, feed, dtype=dtype)
            assert (replica.refresh(), replica.refresh(), replica.version) == (True, False, version)
            frozen = runtime.model.freeze(dtype)
            assert bytes_of(replica.model) == bytes_of(frozen) and replica.n_features == runtime.n_features
            assert scores(replica) == scores(frozen) == scores(Replica(feed))
            assert scores(replica) == (expected if dtype == "float32" else pytest.approx(expected, abs=2e-3))
        assert kinds(feed) == "s" + "d" * 10 and runtime.stats()["evictions"] > 100


def test_a_delta_for_one_id_in_a_hundred_is_under_a_fiftieth_of_the_snapshot(tmp_path, feed):
    with wide_runtime(tmp_path / "state", 100_000, k=8) as runtime:
        runtime.publish(feed)
        replica, rows = Replica(feed), [{"id": number} for number in range(0, 100_000, 50)]
        for row in rows[::2]:
            runtime.learn(row, 0)
        runtime.publish(feed)
        assert file_of(feed, 2).stat().st_size < 0.02 * file_of(feed, 1).stat().st_size
        assert replica.refresh() and scores(replica, rows) == scores(runtime, rows)


def test_a_delta_holds_only_what_changed_since_the_last_version(tmp_path, feed):
    with Runtime(tmp_path / "state", pyfmrt.FM({"id": "id"})) as runtime:
        runtime.learn({"id": [1, 2, 3, 4]}, 1)
        runtime.publish(feed)
        runtime.learn({"id": [2, 5, 6]}, 1)
        runtime.forget("id", [3, 6])
        runtime.publish(feed)
        runtime.publish(feed)
    for version, expected in ((2, ([2, 5], [3])), (3, ([], []))):
        arrays = forged_files.opened(file_of(feed, version).read_bytes())[1]
        assert tuple(np.frombuffer(arrays[name], np.uint64).tolist() for name in ("keys", "erased")) == expected
    assert Replica(feed).n_features == 4


def test_prepared_candidates_stay_right_through_every_kind_of_version(runtime, feed):
    advance(runtime, feed)
    replica, ads = Replica(feed), [{"ad": row["ad"], "format": row["format"]} for row in ROWS[:100]]
    prepared, context = replica.prepare(ads), {"site": ROWS[0]["site"]}
    for change in (
        lambda: teach(runtime, 40, 200),
        lambda: runtime.add_field("extra"),
        lambda: runtime.remove_field("user"),
        lambda: runtime.replace_model(teach(pyfmrt.FM(), 0, 99)),
    ):
        change()
        runtime.publish(feed)
        assert replica.refresh() and replica.fields == runtime.fields
        expected = scores(runtime, [{**context, **ad} for ad in ads])
        assert replica.score_candidates(context, prepared) == pytest.approx(expected, abs=1e-6)
    assert kinds(feed) == "sddss"


def test_a_snapshot_is_an_ordinary_model_file(runtime, feed):
    assert advance(runtime, feed) == scores(pyfmrt.load(file_of(feed, 1)))


def test_a_replica_may_start_before_the_learner(runtime, feed):
    replica = Replica(feed)
    assert (replica.version, replica.refresh(), replica.stats()["age_seconds"]) == (None, False, None)
    with pytest.raises(pyfmrt.Error, match="no version has been read"):
        replica.score(ROWS[0])
    expected = advance(runtime, feed)
    assert replica.refresh() and scores(replica) == expected


def test_versions_go_on_after_a_restart_and_old_files_go(tmp_path, feed, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_DELTAS", 2)
    replica = Replica(feed)
    for publishes in (2, 7):
        with Runtime(tmp_path / "state", new_model()) as runtime:
            for _ in range(publishes):
                expected = advance(runtime, feed, keep=2)
        assert replica.refresh() and scores(replica) == expected
    assert (kinds(feed), replica.version, runtime.stats()["version"]) == ("sdds", 9, 9)


def test_a_snapshot_follows_once_much_of_the_model_has_changed(runtime, feed, monkeypatch):
    monkeypatch.setattr(publisher, "_SMALL_OVERLAY_BYTES", 0)
    teach(runtime, 0, 2000).publish(feed)
    teach(runtime, 0, 5).publish(feed)
    teach(runtime, 0, 2000).publish(feed)
    runtime.publish(feed, dtype="int8")
    assert kinds(feed) == "sdss"


def test_after_a_gap_it_serves_on_and_catches_up_from_a_snapshot(runtime, feed):
    first = advance(runtime, feed)
    replica = Replica(feed)
    advance(runtime, feed), advance(runtime, feed)
    file_of(feed, 2).unlink()
    os.utime(file_of(feed, 3), (0, time.time() - 500))
    assert not replica.refresh() and scores(replica) == first
    stats = replica.stats()
    assert "version 2 is missing" in stats["last_error"] and stats["lag_versions"] == 2 and stats["lag_seconds"] >= 500
    expected = advance(runtime, feed)
    assert replica.refresh() and scores(replica) == expected and kinds(feed) == "sds"
    assert (replica.stats()["lag_versions"], replica.stats()["lag_seconds"]) == (0, 0)


def test_files_may_arrive_in_any_order(runtime, feed, tmp_path):
    expected = {version: advance(runtime, feed, snapshot=version == 4) for version in range(1, 6)}
    (far := tmp_path / "far").mkdir()
    replica = Replica(far)
    for arrives, served in ((3, None), (1, 1), (5, 1), (2, 3), (4, 5)):
        shutil.copy(file_of(feed, arrives), far)
        replica.refresh()
        assert replica.version == served and (served is None or scores(replica) == expected[served])


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_file_cut_or_changed_at_any_byte_leaves_the_old_model_serving(tmp_path, feed, snapshot, no_syncing):
    with Runtime(tmp_path / "state", pyfmrt.FM(["ad"], k=1)) as runtime:
        runtime.publish(feed)
        replica = Replica(feed, refresh_every=None)
        runtime.learn({"ad": 1}, 1)
        runtime.publish(feed, snapshot=snapshot)
    path = file_of(feed, 2)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            path.write_bytes(content)
            assert not replica.refresh() and replica.score({"ad": 1}) == 0.5
    assert replica.stats()["feed_errors"] == 2 * len(whole) and path.name in replica.stats()["last_error"]
    path.write_bytes(whole)
    assert replica.refresh() and replica.score({"ad": 1}) == runtime.score({"ad": 1})


def test_faults_that_persist_are_counted_each_time_and_logged_once(runtime, feed, caplog):
    advance(runtime, feed), advance(runtime, feed), advance(runtime, feed, snapshot=True)
    flip_byte(file_of(feed, 2)), flip_byte(file_of(feed, 3))
    replica = Replica(feed)
    assert not replica.refresh() and (replica.stats()["feed_errors"], len(caplog.records)) == (4, 2)


def test_a_new_replica_falls_back_from_a_damaged_snapshot(runtime, feed):
    advance(runtime, feed)
    expected = advance(runtime, feed)
    advance(runtime, feed, snapshot=True), advance(runtime, feed)
    flip_byte(file_of(feed, 3))
    replica = Replica(feed)
    assert (replica.version, scores(replica), replica.stats()["lag_versions"]) == (2, expected, 2)


def test_a_delta_of_another_model_is_refused(runtime, feed, tmp_path):
    expected = advance(runtime, feed)
    with Runtime(tmp_path / "other", new_model()) as other:
        other.publish(tmp_path / "other feed")
        advance(other, tmp_path / "other feed")
    shutil.copy(file_of(tmp_path / "other feed", 2), feed)
    replica = Replica(feed)
    assert scores(replica) == expected and "does not follow" in replica.stats()["last_error"]


def test_copying_over_the_files_in_use_neither_kills_nor_moves_a_replica(runtime, feed):
    expected = [advance(runtime, feed, snapshot=snapshot) for snapshot in (True, False, True, False)][-1]

    def serve():
        replica = Replica(feed)
        for path in map(file_of, [feed] * 4, range(1, 5)):
            whole = path.read_bytes()
            for content in (b"", whole[: len(whole) // 2], whole):
                path.write_bytes(content)
                assert scores(replica) == expected and not replica.refresh()
        shutil.rmtree(feed)
        assert not replica.refresh() and scores(replica) == expected

    in_child(serve)


@pytest.mark.parametrize("versions", [1, 3, 5])
@pytest.mark.parametrize("seed", [0, 1], ids=["same snapshot", "other snapshot"])
def test_a_feed_that_is_begun_afresh_is_followed(runtime, feed, tmp_path, versions, seed):
    for _ in range(3):
        advance(runtime, feed)
    os.utime(file_of(feed, 3), (0, time.time() - 10))
    replica = Replica(feed)
    shutil.rmtree(feed)
    with Runtime(tmp_path / "other", new_model(seed=seed)) as other:
        for _ in range(versions):
            expected = advance(other, feed)
            other.learn(ROWS[0], 1)
    assert replica.refresh() and (replica.version, scores(replica)) == (versions, expected)
    assert not replica.refresh()


def test_it_can_go_to_any_kept_version_and_stays_put_if_it_cannot(runtime, feed):
    expected = {version: advance(runtime, feed, snapshot=version == 4) for version in range(1, 7)}
    replica = Replica(feed)
    assert replica.refresh(version=2)
    assert (replica.version, replica.refresh(version=2)) == (2, False)
    for version in (3, 1, 6, 5, 4, 2, 5):
        assert replica.refresh(version=version) and (replica.version, scores(replica)) == (version, expected[version])
    flip_byte(file_of(feed, 2))
    for version, error in ((3, ModelFileError), (7, ModelFileError), (0, pyfmrt.InputError), ("2", pyfmrt.InputError)):
        with pytest.raises(error, match="version"):
            replica.refresh(version=version)
    assert (replica.version, scores(replica)) == (5, expected[5])


def test_it_refreshes_in_the_background_unless_held(runtime, feed):
    advance(runtime, feed)
    with Replica(feed, refresh_every=0.002) as held, Replica(feed, refresh_every=0.002) as free:
        held.refresh(version=1)
        for _ in range(3):
            advance(runtime, feed)
            wait_until(lambda: free.version == runtime.stats()["version"])
        assert (held.version, held.stats()["held"], held.stats()["lag_versions"]) == (1, True, 3)
        assert held.refresh()
        expected = advance(runtime, feed)
        wait_until(lambda: held.version == 5)
    assert scores(held) == expected


@pytest.mark.slow
def test_it_follows_its_feed_unless_told_not_to(runtime, feed):
    advance(runtime, feed)
    with Replica(feed) as following, Replica(feed, refresh_every=None) as still:
        expected = advance(runtime, feed)
        wait_until(lambda: following.version == 2)
        assert (scores(following), still.version) == (expected, 1)
        assert following.refresh() and not following.refresh()


def test_a_dropped_replica_leaves_no_thread_and_no_copy(runtime, feed, copies):
    advance(runtime, feed)
    before = set(threading.enumerate())
    first, second = Replica(feed, refresh_every=0.002), Replica(feed)
    assert len(os.listdir(copies)) == 1
    advance(runtime, feed, snapshot=True)
    wait_until(lambda: first.version == 2)
    assert len(os.listdir(copies)) == 2 and second.refresh()
    wait_until(lambda: len(os.listdir(copies)) == 1)  # the first one's thread may still be letting go of the old copy
    first = second = None
    wait_until(lambda: set(threading.enumerate()) <= before and not os.listdir(copies))


@pytest.mark.parametrize(("module", "step"), [(io, "FileIO"), (fcntl, "flock")])
def test_a_copy_that_its_last_user_removes_meanwhile_is_made_again(runtime, feed, copies, monkeypatch, module, step):
    advance(runtime, feed)
    leaving, real = [Replica(feed, refresh_every=None)], getattr(module, step)

    def after_the_other_has_left(*arguments):
        if arguments[1:] in ((), (fcntl.LOCK_SH,)) and leaving:
            leaving.clear()
            gc.collect()
            assert not os.listdir(copies)
        return real(*arguments)

    monkeypatch.setattr(module, step, after_the_other_has_left)
    replica = Replica(feed, refresh_every=None)
    assert replica.version == 1 and not leaving and len(os.listdir(copies)) == 1


def test_the_copy_that_a_killed_worker_left_is_swept_away(runtime, feed, copies):
    advance(runtime, feed)
    in_child(lambda: (Replica(feed), os._exit(0)))
    (left,) = os.listdir(copies)
    advance(runtime, feed, snapshot=True)
    replica = Replica(feed)
    assert replica.version == 2 and left not in os.listdir(copies)


def test_without_room_or_a_safe_place_for_a_copy_it_serves_and_says_so(runtime, feed, copies):
    expected = advance(runtime, feed)
    with full_disk():
        cramped = Replica(feed)
    copies.chmod(0o777)
    for replica, cause in ((cramped, "No space left"), (Replica(feed), "others can write")):
        assert scores(replica) == expected and cause in replica.stats()["last_error"]
    assert not os.listdir(copies)


def test_a_publish_that_fails_leaves_no_gap(runtime, feed):
    advance(runtime, feed)
    with full_disk(), pytest.raises(ModelFileError, match="No space left"):
        advance(runtime, feed)
    expected = advance(runtime, feed)
    assert (kinds(feed), scores(Replica(feed)), runtime.stats()["write_errors"]) == ("sd", expected, 1)


def _memory():
    with open("/proc/self/smaps_rollup") as file:
        return {name: int(size) << 10 for name, size, _ in map(str.split, file.readlines()[1:])}


@needs_linux
@pytest.mark.skipif(SANITIZED, reason="it counts private memory, which AddressSanitizer adds to")
def test_replicas_share_the_snapshots_memory_also_after_deltas(tmp_path, feed):
    rows = [{"id": number} for number in range(0, 20_000, 2)]
    with wide_runtime(tmp_path / "state", 20_000, k=512) as runtime:
        runtime.publish(feed)
        for first in range(3):
            for row in rows[first::100]:
                runtime.learn(row, 0)
            runtime.publish(feed)
    size, expected = file_of(feed, 1).stat().st_size, runtime.score_many(rows)
    neighbour = Replica(feed)
    neighbour.score_many(rows)

    def second_worker():
        gc.disable()
        before = _memory()
        replica = Replica(feed)
        assert replica.version == 4 and np.array_equal(replica.score_many(rows), expected)
        grown = {name: now - before[name] for name, now in _memory().items()}
        assert grown["Shared_Clean:"] + grown["Shared_Dirty:"] > 0.5 * size and grown["Anonymous:"] < 0.25 * size

    in_child(second_worker)


def test_no_refresh_is_under_way_after_close_or_at_exit(runtime, feed):
    advance(runtime, feed)
    script = """
        import atexit, sys, threading
        atexit.register(lambda: print(threading.active_count()))  # runs after pyfmrt's own
        import pyfmrt
        closed, left = (pyfmrt.Replica(sys.argv[1], refresh_every=0.001) for _ in range(2))
        closed.close()
        print(threading.active_count())
    """
    assert run_python(script, feed).split() == ["2", "1"]


def test_a_mistyped_folder_does_not_pass_in_silence(runtime, feed, caplog):
    Replica(feed).close()
    assert "no such feed yet" in caplog.text
    advance(runtime, feed)
    names = os.listdir(feed)
    with pytest.raises(pyfmrt.InputError, match="this is a feed"):
        Runtime(feed, new_model())
    assert os.listdir(feed) == names
