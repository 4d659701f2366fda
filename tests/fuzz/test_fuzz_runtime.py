"""The runtime's files with right checksums and wrong contents. PYFMRT_FUZZ=50 makes a run 50 times as long."""

import contextlib
import functools
import math
import os
import random
import shutil
import struct
import tracemalloc
import zlib

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt import ModelFileError, Replica, Runtime
from pyfmrt.runtime.wire import frames, records
from pyfmrt.runtime.wire._packing import pack_plain
from pyfmrt.storage import container
from support.runtimes import crashed_copy, state_of

SCALE = int(os.environ.get("PYFMRT_FUZZ", "1"))
FIELDS = {"site": "categorical", "ad": "categorical", "bid": "numeric"}
ROWS = [{"site": f"s{n % 3}", "ad": ["a", n], "bid": n / 4, "topic": n % 2} for n in range(8)]
EVENT_FILE = f"events-{'0' * 32}.log"
ODD = [
    *(None, True, False, 0, 1, -1, 2, 15, 2**31, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63)),
    *(0.5, -0.0, 1e15, 1e39, -1e308, math.inf, math.nan, "", "site", "\0", "../x", "x" * 300, b"", b"a", b"\xc1"),
    *([], [[]], [None] * 3, ["site", "numeric"], [[0, 1, 1.0]], {}, {"site": {}}, {1: 2}, {"rows": "many"}),
    *(msgpack.ExtType(5, b"x"), msgpack.Timestamp(1), msgpack.packb([[[1]]]), msgpack.packb({"bid": "high"})),
]


pytestmark = pytest.mark.usefixtures("no_syncing")


def places(value, path=()):
    yield path
    if type(value) in (dict, list, tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_bytes_changed(data, dice):
    data, at = bytearray(data), dice.randrange(len(data) + 1)
    data[at : at + dice.choice([0, 1, 1, 4])] = dice.choice([b"", b"\xff" * 4, b"\xdd", dice.randbytes(1)])
    return bytes(data)


def mutated(value, dice, path=None):
    """A copy with one part replaced, dropped or doubled."""
    path = dice.choice(list(places(value))) if path is None else path
    if not path:
        if isinstance(value, bytes) and dice.random() < 0.5:
            return with_bytes_changed(value, dice)
        return value + dice.choice([-1, 1]) if type(value) is int and dice.random() < 0.3 else dice.choice(ODD)
    copy, key, luck = dict(value) if isinstance(value, dict) else list(value), path[0], dice.random()
    if len(path) == 1 and luck < 0.15:
        del copy[key]
    elif len(path) == 1 and luck < 0.3 and isinstance(copy, list):
        copy.insert(dice.randrange(len(copy)), copy[key])
    else:
        copy[key] = mutated(copy[key], dice, path[1:])
    return copy


def with_a_block_changed(path, dice):
    parts = list(frames.read_frames(path))
    at, luck = dice.randrange(len(parts)), dice.random()
    if luck < 0.03:
        parts[at] = parts[at]._replace(serial=dice.choice([0, 2**64 - 1]), commits=dice.random() < 0.5)
    elif luck < 0.2:
        parts[at] = parts[at]._replace(payload=with_bytes_changed(parts[at].payload, dice))
    else:
        objects = list(records.unpack_all(parts[at].payload))
        objects = mutated(objects, dice, dice.choice(list(places(objects))[1:]))
        parts[at] = parts[at]._replace(payload=b"".join(map(msgpack.packb, objects)))
    path.write_bytes(b"".join(frames.framed(part.payload, part.serial, part.commits) for part in parts))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def new_model(kind=pyfmrt.FFM, **options):
    return kind(FIELDS, on_unknown_field="ignore", **options)


def give_traffic(runtime, first):
    for number, row in enumerate(ROWS[:3], first):
        runtime.learn(row, number % 2, 1 + number % 2)
        runtime.impression(number, row, time=number)
        runtime.click(2 * number - first, time=number)
    runtime.poll(time=first + 10)


def send_events(folder):
    folder.mkdir(exist_ok=True)
    events = [[1, b"e", 1.0, msgpack.packb(ROWS[0])], [2, b"e", 2.0], [1, b"f", 3.0, msgpack.packb([[0, 1, 1.0]])]]
    (folder / EVENT_FILE).write_bytes(frames.framed(msgpack.packb([1, events]), 0) * 2)
    return folder / EVENT_FILE


def make_state(folder):
    """A checkpoint with every kind of piece, and then a journal with every kind of record."""
    with Runtime(folder / "state", new_model(negative_rate=0.5), click_window=10, events=folder / "events") as runtime:
        give_traffic(runtime, 0)
        runtime.remove_field("ad")
        runtime.flush(position={"offset": [1]})
        runtime.checkpoint()
    with Runtime(folder / "state", click_window=9, events=folder / "events") as runtime:
        send_events(folder / "events")
        runtime.pause()
        runtime.resume(keep_waiting=True)
        runtime.add_field("price", pyfmrt.Binned([1, 2]))
        runtime.forget("site", "s0")
        runtime.replace_model(new_model())
        runtime._checkpointer.folder.lacks_spare = False  # or a checkpoint would take the journal's place
        runtime.begin_switch(["ad"], ["other"], "select", horizon=10)
        runtime.abandon_switch()
        runtime.begin_switch(["site"], ["topic"])
        runtime.learn(ROWS[0], 1)
        runtime.cut_over()
        runtime.finish_switch()
        runtime.flush(position=2)
        give_traffic(runtime, 100)
        runtime.remove_field("bid")
        runtime.flush(position=3)
    return folder / "state"


def make_private_state(folder):
    """A checkpoint with a waiting batch, and then a journal with every kind of private record."""
    model = new_model(pyfmrt.FM, buckets=4, optimizer=pyfmrt.DPSGD(1, 1e-6, batch_size=5))
    with Runtime(folder / "live", model, click_window=9) as runtime:
        runtime.flush(position=0)
        give_traffic(runtime, 0)
        runtime.learn(ROWS[0], 1)
    with Runtime(folder / "live", click_window=9) as runtime:
        give_traffic(runtime, 0)
        runtime.learn(ROWS[0], 1)
        with pytest.raises(pyfmrt.InputError):
            runtime.learn(ROWS[0], 2)
        give_traffic(runtime, 100)
        return crashed_copy(folder / "live", "state")


def check_that_it_works(runtime):
    """What was let in must not fail later, nor be written where it cannot be read."""
    stats = runtime.stats()
    assert all(math.isfinite(value) for value in stats.values() if isinstance(value, float))
    runtime.resume()
    runtime.click("last", time=0)
    runtime.impression("last", {}, time=0)
    runtime.remove_field(next(iter(runtime.fields)))
    runtime.poll(time=1e15)
    assert 0 <= runtime.learn({}, 1) <= 1
    runtime.flush(position=[runtime.position])
    runtime.checkpoint()


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_state, make_private_state])
@pytest.mark.parametrize("pattern", ["journal-*", "*.state"])
def test_a_wrong_journal_or_checkpoint_is_refused_untouched_or_gives_a_runtime_that_works(tmp_path, pattern, make):
    sound, dice, outcomes = make(tmp_path), random.Random(1), set()
    for _ in range(60 * SCALE):
        folder = crashed_copy(sound)
        with_a_block_changed(max(folder.glob(pattern)), dice)
        before = contents(folder)
        try:
            runtime = Runtime(folder, click_window=9, events=tmp_path / "events")
        except pyfmrt.Error as error:
            assert str(folder) in str(error) and contents(folder) == before
            outcomes.add("noticed")
        else:
            with runtime:
                outcomes.add("noticed" if runtime.stats()["last_error"] else "opened")
                check_that_it_works(runtime)
        shutil.rmtree(folder)
    assert outcomes == {"noticed", "opened"}


def test_wrong_events_are_counted_and_what_was_taken_can_be_replayed(tmp_path):
    dice, errors = random.Random(2), 0
    for _ in range(5 * SCALE):
        with Runtime(tmp_path / "state", new_model(), click_window=0, events=tmp_path / "events") as runtime:
            for turn in range(40):
                with_a_block_changed(send_events(tmp_path / "events"), dice)
                runtime.poll(time=10 + turn)
                runtime.flush()
                runtime.poll(time=1e15)
                assert not list(tmp_path.glob("events/*.log"))
            errors, before = errors + runtime.stats()["event_errors"], runtime.stats()
        with Runtime(tmp_path / "state", click_window=0) as runtime:
            assert all(runtime.stats()[name] == before[name] for name in ("events", "dropped_events", "rows"))
            check_that_it_works(runtime)
        shutil.rmtree(tmp_path / "state")
    assert 0 < errors < 200 * SCALE


def rewrite(path, change):
    """`change` gets the header and the arrays' bytes. Lengths and checksums are made to fit what it returns."""
    stored = msgpack.unpackb(path.read_bytes())
    extents = stored["header"].pop("arrays")
    arrays = {name: b"".join(data for _, data in chunks) for name, chunks in stored["data"].items()}
    header, written = change(stored["header"], arrays), {}
    for name, data in arrays.items():
        extent = container.Extent(**extents[name])
        written[name] = extent._replace(rows=len(data) // extent.row_bytes), [np.frombuffer(data, np.uint8)]
    with path.open("wb") as file:
        container.write(file, header, written)


def make_feed(folder, model, dtype="float32", switching=False):
    """A snapshot and two deltas."""
    with Runtime(folder / "state", model) as runtime:
        if switching:
            runtime.begin_switch(["site"], ["topic"])
            runtime.learn(ROWS[0], 1)
            runtime.cut_over()
        for version in range(3):
            for row in ROWS[2 * version : 2 * version + 3]:
                runtime.learn(row, version % 2)
            runtime.forget("ad", version)
            runtime.add_field(f"added {version}")
            runtime.publish(folder / "feed", dtype)
    return folder / "feed"


@pytest.mark.parametrize(
    ("kind", "dtype", "switching"),
    [
        (pyfmrt.FFM, "float32", False),
        (functools.partial(pyfmrt.FM, buckets=16), "int8", False),
        (functools.partial(pyfmrt.DeepFM, hidden=(3,)), "float32", False),
        (pyfmrt.FFM, "float16", True),
    ],
)
def test_a_wrong_delta_is_reported_or_gives_a_replica_that_scores(tmp_path, kind, dtype, switching):
    def change(header, arrays):
        if dice.random() < 0.7:
            return mutated(header, dice, dice.choice(list(places(header))[1:]))
        name = dice.choice([name for name in arrays if arrays[name]])
        data, word = bytearray(arrays[name]), dice.choice([b"\xff\xff", b"\0\0", b"\x7f\x7f", dice.randbytes(2)])
        at = 2 * dice.randrange(len(data) // 2)
        arrays[name] = bytes(data[:at] + word + data[at + 2 :])
        return header

    feed, dice, versions = make_feed(tmp_path, new_model(kind), dtype, switching), random.Random(3), set()
    path, replica = max(feed.glob("delta-*")), Replica(feed, refresh_every=None)
    sound = path.read_bytes()
    for _ in range(120 * SCALE):
        replica.refresh(version=2)
        path.write_bytes(sound)
        rewrite(path, change)
        errors = replica.stats()["feed_errors"]
        assert replica.refresh() != (replica.stats()["feed_errors"] > errors)
        versions.add(replica.version)
        with contextlib.suppress(pyfmrt.InputError):  # an added field may have taken a name that the rows use
            assert all(0 <= score <= 1 for score in [*replica.score_many(ROWS), replica.score(ROWS[5])])
            replica.explain(ROWS[5])
    assert versions == {2, 3}


def plant(path, dice, sound):
    makers = [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path), lambda path: path.symlink_to("nowhere")]
    makers += [lambda path: path.write_bytes(b""), lambda path: path.write_bytes(dice.choice(sound))]
    if os.path.lexists(path):
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)
    dice.choice(makers)(path)


def test_whatever_has_the_name_of_a_feed_file_the_replica_serves_and_follows(tmp_path):
    sound, dice = make_feed(tmp_path, new_model()), random.Random(4)
    files, followed, reader = list(contents(sound).values()), 0, Replica(sound)
    published = set()
    for version in range(reader.version):
        reader.refresh(version + 1)
        published.add(reader.score(ROWS[0]))
    with Runtime(tmp_path / "state") as runtime:
        for turn in range(40 * SCALE):
            feed = crashed_copy(sound, f"feed {turn}")
            replica = Replica(feed)
            for _ in range(dice.randint(1, 3)):
                name = dice.choice(["snapshot-{:012}.fmrt", "delta-{:012}.delta"])
                plant(feed / name.format(dice.choice([0, 1, 2, 3, 4, 5, 10**12 - 1])), dice, files)
                replica.refresh()
                newest = max(int(path.stem[-12:]) for path in feed.iterdir() if path.is_file())
                assert replica.stats()["lag_versions"] == max(newest - replica.version, 0)
                assert replica.score(ROWS[0]) in published
            runtime.learn(ROWS[0], 1)
            with contextlib.suppress(ModelFileError):
                version = runtime.publish(feed)
                assert (Replica(feed).version, Replica(feed).score(ROWS[0])) == (version, runtime.score(ROWS[0]))
                followed += 1
            shutil.rmtree(feed)
    assert followed > 20 * SCALE


def test_whatever_has_the_name_of_a_state_or_event_file_nothing_waits_for_it(tmp_path):
    sound, dice, opened = make_state(tmp_path), random.Random(5), 0
    files = contents(sound)
    later = ["journal-000000000003.log", "checkpoint-000000000003.state", "checkpoint-999999999999.fmrt"]
    for _ in range(40 * SCALE):
        folder = crashed_copy(sound)
        plant(folder / dice.choice([*sorted(files), *later]), dice, [files[name] for name in sorted(files)])
        plant(tmp_path / "events" / EVENT_FILE, dice, [b"rubbish"])
        with contextlib.suppress(ModelFileError), Runtime(folder, events=tmp_path / "events") as runtime:
            check_that_it_works(runtime)
            opened += 1
        shutil.rmtree(folder)
    assert opened > 10 * SCALE


FALSE_LENGTHS = (b"\xdd" + struct.pack(">I", 50_000)) * 500 + bytes(50_000)  # 200 MB, if they are believed


@pytest.mark.parametrize("pattern", ["state/journal-*", "state/*.state", "events/*.log"])
@pytest.mark.parametrize("payload", [FALSE_LENGTHS, msgpack.packb([0, [[1, b"e", 0, FALSE_LENGTHS]]])], ids=["", "row"])
def test_false_lengths_claim_no_memory(tmp_path, pattern, payload):
    make_state(tmp_path), send_events(tmp_path / "events").rename(tmp_path / "events" / EVENT_FILE.replace("0", "1"))
    path = max(tmp_path.glob(pattern))
    path.write_bytes(frames.framed(payload, next(frames.read_frames(path)).serial, commits=True))
    tracemalloc.start()
    try:
        with contextlib.suppress(ModelFileError), Runtime(tmp_path / "state", events=tmp_path / "events") as runtime:
            runtime.poll()
            assert path.name in runtime.stats()["last_error"]
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def random_value(dice, depth):
    size = dice.choice([0, 1, 7, 8, 9, 15, 16, 31, 32, dice.randrange(600 if depth < 2 else 20_000)])
    luck = dice.random()
    if depth == 0 or (depth < 3 and luck < 0.15):
        keys = [random_value(dice, 3) if depth else f"name {n}" for n in range(size if depth < 2 else 2)]
        return tuple(keys) if depth and luck < 0.08 else {key: random_value(dice, depth + 1) for key in keys}
    if luck < 0.6:
        return dice.choice("xxxxxx\0é😀") * (size if dice.random() < 0.02 else size % 40)
    return dice.choice([None, True, False, dice.random(), dice.choice([-1, 1]) * 2 ** dice.randrange(64) - 1])


def test_the_fast_packer_declines_a_row_or_packs_it_exactly():
    dice, declined = random.Random(6), []
    for _ in range(150 * SCALE):
        row = random_value(dice, 0)
        declined.append((packed := pack_plain(row)) is None)
        assert packed is None or repr(records.unpack(packed)) == repr(row)
    assert any(declined) and not all(declined)


def test_any_run_of_rows_comes_back_from_the_journal(tmp_path):
    dice = random.Random(7)
    with Runtime(tmp_path / "state", pyfmrt.FM(["name 0", "name 1"], on_unknown_field="ignore")) as runtime:
        for _ in range(150 * SCALE):
            row = {f"name {n}": random_value(dice, 2) for n in range(dice.choice([2, 2, 2, 16, 513]))}
            with contextlib.suppress(pyfmrt.InputError):
                runtime.learn(row, 1, dice.choice([1, 0.5]))
    with Runtime(tmp_path / "state") as again:
        assert again.stats()["rows"] > 50 and state_of(again) == state_of(runtime)


def as_later_blocks(path):
    data = bytearray(path.read_bytes())
    end = next(frames.read_frames(path)).end
    data[8] = frames.VERSION + 1
    data[:4] = struct.pack("<I", zlib.crc32(data[4:end]))
    path.write_bytes(data)


def as_later_model(path):
    data = path.read_bytes().replace(b"\xa7version\x02", b"\xa7version\x63", 1)
    end = data.index(b"header_crc32") + len(b"header_crc32")
    data = data[: end + 1] + struct.pack(">I", zlib.crc32(data[:end])) + data[end + 5 : -5]
    path.write_bytes(data + b"\xce" + struct.pack(">I", zlib.crc32(data)))


def as_later_delta(path):
    rewrite(path, lambda header, _: {**header, "delta_version": 99})


@pytest.mark.parametrize("pattern", ["journal-*", "*.state", "checkpoint-*.fmrt", "model-*", "last-step"])
def test_a_later_version_of_a_state_file_is_refused_by_its_version_and_left_alone(tmp_path, pattern):
    folder = (make_private_state if pattern == "last-step" else make_state)(tmp_path)
    path = max(folder.glob(pattern))
    (as_later_model if path.suffix == ".fmrt" else as_later_blocks)(path)
    before = contents(folder)
    with pytest.raises(ModelFileError, match=f"{path.name}: its format version is (3|99), .*: upgrade"):
        Runtime(folder)
    assert contents(folder) == before


def test_a_later_version_of_an_event_file_is_reported_by_its_version_and_left_alone(tmp_path):
    as_later_blocks(send_events(tmp_path / "events"))
    with Runtime(tmp_path / "state", new_model(), events=tmp_path / "events") as runtime:
        runtime.poll()
    assert "format version is 3" in runtime.stats()["last_error"] and runtime.stats()["events"] == 0
    assert (tmp_path / "events" / EVENT_FILE).exists()


@pytest.mark.parametrize(
    ("pattern", "harm", "served"),
    [("snapshot-*", as_later_model, None), ("delta-*", as_later_model, 2), ("delta-*", as_later_delta, 2)],
)
def test_a_later_version_of_a_feed_file_is_reported_by_its_version(tmp_path, pattern, harm, served):
    feed = make_feed(tmp_path, new_model())
    harm(max(feed.glob(pattern)))
    replica = Replica(feed)
    assert replica.version == served and "version is 99, and this pyfmrt reads" in replica.stats()["last_error"]
