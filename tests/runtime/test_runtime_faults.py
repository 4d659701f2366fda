"""Damaged files, a disk that is full, and a second writer."""

import errno
import os
import resource
import shutil
import signal
import struct
import time
import zlib

import pytest

import pyfmrt
from pyfmrt import ModelFileError, Runtime
from pyfmrt.runtime.state import checkpointer
from pyfmrt.runtime.wire import frames, records
from support.helpers import bytes_of
from support.runtimes import (
    ROWS,
    checkpoint_at,
    crashed_copy,
    fail_with,
    flip_byte,
    full_disk,
    in_child,
    new_model,
    start_child,
    state_of,
    status_of,
    teach,
    wait_until,
)


@pytest.fixture
def folder(tmp_path):
    """Checkpoints at 100 and 200 rows, and the journal up to 300."""
    with Runtime(tmp_path / "state", new_model()) as runtime:
        checkpoint_at(teach(runtime, 0, 100), 100)
        checkpoint_at(teach(runtime, 100, 200), 200)
        teach(runtime, 200, 300).flush(position=300)
    return tmp_path / "state"


def assert_holds(runtime, rows):
    assert runtime.position == rows
    assert bytes_of(runtime.model) == bytes_of(teach(new_model(), 0, rows))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_rows_since_the_last_flush_are_dropped_so_that_the_position_matches(folder):
    with Runtime(folder) as runtime:
        teach(runtime, 300, 2000)
        assert runtime.stats()["journal_bytes"] > 100_000
        with Runtime(crashed_copy(folder)) as again:
            assert_holds(again, 300)
            assert again.stats()["last_error"] is None


def test_an_exception_leaves_the_state_at_its_position(folder):
    with pytest.raises(ConnectionError), Runtime(folder) as runtime:
        teach(runtime, 300, 350)
        raise ConnectionError
    assert_holds(Runtime(folder), 300)


@pytest.mark.parametrize(
    "give",
    [
        lambda runtime: teach(runtime, 300, 301),
        lambda runtime: runtime.impression("id", {"site": "s"}),
        lambda runtime: runtime.click("id"),
    ],
)
def test_closing_past_the_position_goes_back_to_it_so_that_nothing_is_given_twice(folder, caplog, give):
    with Runtime(folder) as runtime:
        before = state_of(runtime)
        give(runtime)
        assert runtime.stats()["rows_past_position"] == 1
    assert "past the position" in caplog.text
    with Runtime(folder) as runtime:
        assert (runtime.position, state_of(runtime)) == (300, before)


def test_closing_keeps_what_the_source_will_not_give_again(folder, tmp_path, caplog):
    with Runtime(folder, events=tmp_path / "events") as runtime:
        runtime.publish(tmp_path / "feed")
        with pyfmrt.Replica(tmp_path / "feed", events=tmp_path / "events") as replica:
            replica.impression("id", {"site": "s"}, time=0)
        runtime.poll(time=1000)
        runtime.add_field("extra")
        with pytest.raises(pyfmrt.InputError):
            runtime.learn({"site": object()}, 1)
    with Runtime(folder) as runtime:
        assert (runtime.position, runtime.stats()["rows"], "extra" in runtime.fields) == (300, 301, True)
    assert not caplog.text


@pytest.mark.parametrize("save", [Runtime.flush, Runtime.checkpoint])
def test_a_flush_without_a_position_keeps_the_rows_and_says_how_many_to_skip(folder, caplog, save):
    with Runtime(folder) as runtime:
        save(teach(runtime, 300, 320))
        assert "20 rows past" in caplog.text
        with Runtime(crashed_copy(folder)) as again:
            assert (again.position, again.stats()["rows_past_position"]) == (300, 20)
            teach(again, 320, 330).flush(position=330)
            assert_holds(again, 330)
            assert again.stats()["rows_past_position"] == 0
        teach(runtime, 320, 325)
    with Runtime(folder) as runtime:
        assert (runtime.position, runtime.stats()["rows_past_position"], runtime.stats()["rows"]) == (300, 25, 325)


def test_a_replacement_that_was_never_flushed_leaves_no_file(folder):
    with Runtime(folder) as runtime:
        runtime.replace_model(teach(new_model(), 0, 310))
    kept = list(folder.glob("model-*"))
    with pytest.raises(ConnectionError), Runtime(folder) as runtime:
        runtime.replace_model(new_model())
        raise ConnectionError
    with Runtime(folder) as runtime:
        assert len(kept) == 1 and list(folder.glob("model-*")) == kept and runtime.stats()["rows"] == 310


def test_a_journal_cut_or_changed_at_any_byte_gives_the_last_whole_flush_or_is_refused_untouched(tmp_path, no_syncing):
    with Runtime(tmp_path, pyfmrt.FM(["ad"])) as runtime:
        ends, states = [0], [state_of(runtime)]
        for number in range(1, 4):
            runtime.learn({"ad": number}, 1)
            runtime.flush(position=number)
            ends.append(runtime.stats()["journal_bytes"])
            states.append(state_of(runtime))
    journal = max(tmp_path.glob("journal-*"))
    whole = journal.read_bytes()
    for at in range(len(whole)):
        flushes = sum(end <= at for end in ends[1:])
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]):
            journal.write_bytes(content)
            if len(content) == len(whole) and flushes < 2:  # a flush follows the damage
                before = contents(tmp_path)
                with pytest.raises(ModelFileError, match=f"damaged after byte {ends[flushes]}, and flushed records"):
                    Runtime(tmp_path)
                assert contents(tmp_path) == before
                continue
            with Runtime(tmp_path) as runtime:
                assert (runtime.position or 0, state_of(runtime)) == (flushes, states[flushes])
                assert runtime.stats()["torn_journals"] == (len(content) > ends[flushes])


@pytest.mark.parametrize("tail", [bytes(4096), b"FMRB" * 99], ids=["zeros", "rubbish"])
def test_learning_goes_on_after_a_torn_tail(folder, tail, caplog):
    with max(folder.glob("journal-*")).open("ab") as journal:
        journal.write(tail)
    with Runtime(folder) as runtime:
        assert f"last {len(tail):,} bytes are torn" in runtime.stats()["last_error"] in caplog.text
        teach(runtime, 300, 400).flush(position=400)
    assert_holds(Runtime(folder), 400)


@pytest.mark.parametrize("suffix", ["fmrt", "state"])
@pytest.mark.parametrize("harm", [flip_byte, lambda path: os.truncate(path, 99), lambda path: os.truncate(path, 0)])
def test_a_damaged_newest_checkpoint_loses_nothing_and_is_replaced(folder, suffix, harm):
    for rows in (300, 400):
        damaged = max(folder.glob(f"checkpoint-*.{suffix}"))
        harm(damaged)
        with Runtime(folder) as runtime:
            assert_holds(runtime, rows)
            assert runtime.stats()["damaged_checkpoints"] == 1 and damaged.name in runtime.stats()["last_error"]
            teach(runtime, rows, rows + 100).flush(position=rows + 100)
    with Runtime(folder) as runtime:
        assert_holds(runtime, 500)
        assert runtime.stats()["damaged_checkpoints"] == 0


def test_even_the_first_checkpoint_has_a_spare(tmp_path):
    with Runtime(tmp_path, new_model()) as runtime:
        teach(runtime, 0, 50).flush(position=50)
    max(tmp_path.glob("*.fmrt")).unlink()
    assert_holds(Runtime(tmp_path), 50)


@pytest.mark.parametrize("harm", [flip_byte, os.unlink])
def test_with_no_sound_checkpoint_it_refuses_rather_than_start_afresh(folder, harm):
    for path in folder.glob("*.state"):
        harm(path)
    before = contents(folder)
    with pytest.raises(ModelFileError, match="no checkpoint can be read"):
        Runtime(folder, new_model())
    assert contents(folder) == before


def _append_block(folder, payload, version=1):
    path = max(folder.glob("journal-*"))
    head = struct.pack("<4sHHQQ", b"FMRB", version, 1, list(frames.read_frames(path))[-1].serial + 1, len(payload))
    path.write_bytes(path.read_bytes() + struct.pack("<I", zlib.crc32(head + payload)) + head + payload)


def _require_more(folder):
    path = max(folder.glob("*.state"))
    (block,) = frames.read_frames(path)
    summary = {**records.unpack(block.payload), "requires": ["teleport"]}
    path.write_bytes(frames.framed(records.pack(summary), block.serial, commits=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: _append_block(folder, b"", version=3),
        lambda folder: _append_block(folder, records.pack([99])),
        _require_more,
    ],
    ids=["block", "record", "checkpoint"],
)
def test_a_later_format_is_refused_and_left_alone(folder, change):
    change(folder)
    before = contents(folder)
    with pytest.raises(ModelFileError, match="upgrade"):
        Runtime(folder)
    assert contents(folder) == before


def test_old_files_are_removed_and_other_peoples_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "max_journal_bytes", lambda _: 2000)
    (tmp_path / "notes.txt").write_text("mine")
    with Runtime(tmp_path, new_model()) as runtime:
        runtime.replace_model(new_model())
        for start in range(0, 500, 50):
            teach(runtime, start, start + 50).flush(position=start + 50)
            wait_until(lambda: not runtime.stats()["checkpointing"])
        assert runtime.stats()["checkpoints"] == 10
    kinds = sorted(path.name.split("-")[0] for path in tmp_path.iterdir())
    assert kinds in (["checkpoint"] * 4 + ["journal"] * count + ["notes.txt"] for count in (1, 2))


def test_a_raw_row_leaves_the_disk_after_two_checkpoints_however_often_it_is_restarted(tmp_path):
    with Runtime(tmp_path, new_model()) as runtime:
        runtime.learn({"user": "a-private-cookie"}, 1)
    for _ in range(2):
        assert any(b"a-private-cookie" in content for content in contents(tmp_path).values())
        os.utime(max(tmp_path.glob("*.state")), (0, time.time() - 3601))
        with Runtime(tmp_path) as runtime:
            runtime.flush()
    assert not any(b"a-private-cookie" in content for content in contents(tmp_path).values())


def test_a_caller_that_never_flushes_gets_checkpoints_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "max_journal_bytes", lambda _: 1)
    with Runtime(tmp_path / "state", new_model()) as runtime:
        teach(runtime, 0, 1000)
        wait_until(lambda: not runtime.stats()["checkpointing"])
        again = Runtime(crashed_copy(tmp_path / "state"))
        rows = again.stats()["rows"]
        assert rows > 0 and bytes_of(again.model) == bytes_of(teach(new_model(), 0, rows))


def test_a_full_disk_is_reported_and_a_later_flush_loses_nothing(folder):
    with Runtime(folder) as runtime:
        with full_disk():
            teach(runtime, 300, 1500)
            for call in (runtime.checkpoint, lambda: runtime.flush(position=1500)):
                with pytest.raises(ModelFileError, match="No space left"):
                    call()
        stats = runtime.stats()
        assert runtime.position == 300 and stats["write_errors"] > 2 and stats["unwritten_bytes"] > 100_000
        assert_holds(Runtime(crashed_copy(folder)), 300)
        teach(runtime, 1500, 1600).flush(position=1600)
        assert_holds(Runtime(crashed_copy(folder, "later")), 1600)


def test_while_the_disk_stays_full_memory_is_bounded_and_scoring_goes_on(folder, monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_BACKLOG_BYTES", 100_000)
    with Runtime(folder) as runtime:
        with full_disk():
            with pytest.raises(ModelFileError, match="changes are refused"):
                teach(runtime, 300, 4000)
            rows = runtime.stats()["rows"]
            with pytest.raises(ModelFileError, match="changes are refused"):
                runtime.click("a")
            assert 0 < runtime.score(ROWS[0]) < 1 and runtime.stats()["unwritten_bytes"] < 200_000
        teach(runtime, rows, 2000).flush(position=2000)
    assert_holds(Runtime(folder), 2000)


def test_files_that_the_system_cuts_short_leave_nothing_behind(folder):
    def work():
        runtime = Runtime(folder)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
        for call in (
            lambda: checkpoint_at(teach(runtime, 300, 310), 310),
            lambda: runtime.replace_model(teach(new_model(), 0, 1000)),
            lambda: runtime.publish(folder.with_name("feed")),
            lambda: teach(runtime, 310, 1000).flush(position=1000),
        ):
            with pytest.raises(ModelFileError, match="too large"):
                call()
        assert not list(folder.glob(".*")) and not os.listdir(folder.with_name("feed"))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        runtime.flush(position=1000)

    in_child(work)
    assert_holds(Runtime(folder), 1000)


def test_a_failed_sync_is_not_trusted_when_the_next_one_succeeds(folder):
    with Runtime(folder) as runtime:
        journal = max(folder.glob("journal-*"))
        size = journal.stat().st_size
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelFileError, match="Input/output"):
            patch.setattr(os, "fsync", fail_with(errno.EIO))
            teach(runtime, 300, 400).flush(position=400)
        runtime.flush(position=400)
    os.truncate(journal, size)  # the pages that the system dropped
    assert_holds(Runtime(folder), 400)


def test_an_interrupt_inside_a_change_commits_nothing_more(folder, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with Runtime(folder) as runtime:
        monkeypatch.setattr("pyfmrt.runtime.state.join.Join.mark", interrupted)
        with pytest.raises(KeyboardInterrupt):
            runtime.remove_field("site")
        with pytest.raises(pyfmrt.Error, match="open it again"):
            runtime.flush(position=301)
    assert_holds(Runtime(folder), 300)


def test_a_second_writer_is_refused_until_the_first_is_gone(folder, tmp_path):
    def refused():
        with pytest.raises(ModelFileError, match="another Runtime"):
            Runtime(tmp_path / "link")

    (tmp_path / "link").symlink_to(folder)
    first = Runtime(folder)
    refused()
    in_child(refused)
    del first
    assert_holds(Runtime(folder), 300)


def test_a_worker_forked_from_a_killed_learner_does_not_keep_its_lock(folder):
    (started, start), (released, release) = os.pipe(), os.pipe()

    def worker():
        os.close(release)
        os.write(start, b"!")
        os.read(released, 1)

    def learner():
        with Runtime(folder):
            start_child(worker)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert status_of(start_child(learner)) == -signal.SIGKILL
        os.read(started, 1)
        assert_holds(Runtime(folder), 300)
    finally:
        for descriptor in (started, start, released, release):
            os.close(descriptor)


def test_a_flush_into_a_deleted_folder_does_not_claim_success(folder):
    runtime = Runtime(folder)
    teach(runtime, 300, 310).flush(position=310)
    shutil.rmtree(folder)
    with pytest.raises(ModelFileError, match="No such file"):
        teach(runtime, 310, 320).flush(position=320)
    assert runtime.position == 310
