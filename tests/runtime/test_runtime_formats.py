"""Version 1 of the files, written and read here from docs/reference/runtime-formats.md alone."""

import struct
import zlib

import msgpack
import numpy as np
import pytest

import pyfmrt
from support.helpers import bytes_of
from support.runtimes import crashed_copy


def block(serial, *records, commit=True):
    payload = b"".join(map(msgpack.packb, records))
    rest = struct.pack("<4sHHQQ", b"FMRB", 1, commit, serial, len(payload)) + payload
    return struct.pack("<I", zlib.crc32(rest)) + rest


def test_a_state_folder_and_an_event_file(tmp_path):
    state, events, event_file = tmp_path / "state", tmp_path / "events", f"events-{'0' * 32}.log"
    state.mkdir(), events.mkdir()
    model = pyfmrt.FFM(["site", "ad", "old"])
    pyfmrt.FM().save(state / "checkpoint-000000000004.fmrt")
    model.save(state / "model-000000000004-0a1b2c3d.fmrt")
    taken = block(0, [0, [[2, b"taken already", 0.0]]])
    (events / event_file).write_bytes(
        taken + block(1, [3, [[1, b"d", 4.0, msgpack.packb({"ad": "d"})], [2, b"d", 5.0]]])
    )
    summary = {
        "requires": [],
        "options": [10.0, 100, True],
        "position": msgpack.packb(1),
        "past_position": 0,
        "departed_fields": [],
        "paused": False,
        "cursors": {event_file: len(taken), "gone": 5},
        "counts": {"events": 1},
        "join_counts": {"impressions": 1},
        "private": None,
        "negatives": 0,
        "skipped_negatives": 0,
        "outcomes": struct.pack("<3f", 0.5, 1, 1),
    }
    pieces = [
        summary,
        ["waiting", [[0.0, 1, b"a", msgpack.packb({"ad": "a"})]]],
        ["clicked", [b"a"]],
        ["unmatched", [b"b", 1.0]],
        ["closed", [b"z", 0.0]],
    ]
    checkpoint = b"".join(block(70, piece, commit=piece is pieces[-1]) for piece in pieces)
    (state / "checkpoint-000000000004.state").write_bytes(checkpoint)
    (state / "journal-000000000004.log").write_bytes(
        block(70, [12, "model-000000000004-0a1b2c3d.fmrt"], [9, "price", [1.0, 2.0]], [10, "old"], commit=False)
        + block(71, [0, 1, 1, {"site": "s", "price": 1.5}], [2, b"z", 1.0], [15, 0, 2.0, ["t", 3]], [11, "site", "s"])
    )
    (state / "journal-000000000005.log").write_bytes(
        block(72, [1, b"b", 2.0, msgpack.packb({"ad": "b"})], [13], [14, True], [3], [4, 11.0], [6, "gone"])
        + block(73, [5, "other", 99, 2, [[2, b"b", 3.0]]], [8, 20.0, 100, True], [7, msgpack.packb("offset")])
        + block(74, [0, 1, 1, {"ad": "never flushed"}], commit=False)
    )

    model.add_field("price", pyfmrt.Binned([1, 2]))
    model.remove_field("old")
    model.learn({"site": "s", "price": 1.5}, 1)
    model.learn({"site": "t", "price": 3}, 0, 2)
    model.forget("site", "s")
    for ad in "abd":
        model.learn({"ad": ad}, 1)
    with pyfmrt.Runtime(state, events=events) as runtime:
        assert (runtime.position, runtime.poll(time=1000), bytes_of(runtime.model)) == ("offset", 2, bytes_of(model))
    expected = {"late_clicks": 1, "early_clicks": 1, "repeated_clicks": 1, "events": 4, "dropped_events": 5}
    assert runtime.stats().items() >= {**expected, "window_rows": 6, "last_error": None}.items()


def test_the_records_of_a_switch_and_its_delta(tmp_path):
    pyfmrt.Runtime(tmp_path / "state", pyfmrt.FFM(["site", "ad"])).close()
    row, journal = {"site": "s", "ad": "a", "price": 1.5}, tmp_path / "state" / "journal-000000000001.log"
    begin = [16, ["site"], [["price", [1.0, 2.0]]], "select", 10]
    journal.write_bytes(block(0, [16, ["ad"], [["x", "numeric"]], "combine", None], [19], begin, [0, 1, 1, row], [17]))
    switch = pyfmrt.SpaceSwitch(
        pyfmrt.FFM(["site", "ad"]), ["site"], {"price": pyfmrt.Binned([1, 2])}, "select", horizon=10
    )
    switch.learn(row, 1)
    switch.cut_over()
    with pyfmrt.Runtime(crashed_copy(tmp_path / "state")) as runtime:
        assert bytes_of(runtime.model) == bytes_of(switch)
        runtime.publish(tmp_path / "feed")
        runtime.learn({"ad": "b"}, 1)
        runtime.publish(tmp_path / "feed")
    stored = msgpack.unpackb((tmp_path / "feed" / "delta-000000000002.delta").read_bytes())
    assert stored["header"]["switch"].items() >= {"phase": "cut_over", "retiring": ["site"], "rows": 1}.items()
    assert {role: model["changed"] for role, model in stored["header"]["models"].items()} == {"old": 1, "new": 1}
    names = [f"{role}/{name}" for role in ("old", "new") for name in ("keys", "fields", "weights", "erased")]
    assert list(stored["data"]) == ["lineage", *names]

    journal.write_bytes(journal.read_bytes() + block(1, [18]))
    with pyfmrt.Runtime(tmp_path / "state") as runtime:
        assert bytes_of(runtime.model) == bytes_of(switch.finish())


def test_the_checkpoint_and_the_records_of_a_private_model(tmp_path):
    model = pyfmrt.FM(["ad"], buckets=4, optimizer=pyfmrt.DPAdam(1, 1e-6, batch_size=3))
    pyfmrt.Runtime(tmp_path, model).close()
    checkpoint, row = tmp_path / "checkpoint-000000000001.state", msgpack.packb({"ad": "a"})
    summary = msgpack.unpackb(checkpoint.read_bytes()[28:])
    summary["private"] = {"dropped_rows": 10, "skipped_calls": 20, "calls_ahead": 1, "unsaved_rows": 3}
    checkpoint.write_bytes(block(0, summary, commit=False) + block(0, ["batch", [[1, 1, row], [0, 0.5, row]]]))
    records = [24], [7, msgpack.packb(5)], [22], [23, 2], [20, 1, 1, row], [21, 3], [20, 0, 1, row]
    (tmp_path / "journal-000000000001.log").write_bytes(block(0, *records))
    (tmp_path / "last-step").write_bytes(block(1, commit=False))
    with pyfmrt.Runtime(tmp_path) as runtime:
        for _ in range(6):
            runtime.learn({"ad": "b"}, 1)
    assert runtime.stats().items() >= {"dropped_rows": 16, "skipped_calls": 26, "waiting_rows": 2, "rows": 0}.items()
    assert (runtime.position, runtime.model.privacy_spent()) == (5, (1, 1e-6))


@pytest.fixture
def feed(tmp_path):
    with pyfmrt.Runtime(tmp_path / "state", pyfmrt.FM({"id": "id"}, k=4)) as runtime:
        runtime.learn({"id": [1, 2]}, 1)
        runtime.publish(tmp_path / "feed")
        runtime.learn({"id": 9}, 1)
        runtime.forget("id", 2)
        runtime.publish(tmp_path / "feed")
    return tmp_path / "feed"


def test_any_msgpack_library_reads_a_delta(feed):
    stored = msgpack.unpackb((feed / "delta-000000000002.delta").read_bytes())
    arrays = {name: b"".join(data for _, data in chunks) for name, chunks in stored["data"].items()}
    parent = msgpack.unpackb((feed / "snapshot-000000000001.fmrt").read_bytes())["crc32"]
    assert [stored["header"][name] for name in ("delta_version", "changed", "erased")] == [1, 1, 1]
    assert struct.unpack("<4QH", b"".join(map(arrays.get, ("lineage", "keys", "erased", "fields")))) == (
        2,
        parent,
        9,
        2,
        0,
    )
    linear = pyfmrt.Replica(feed).explain({"id": 9})["features"]["id"]
    assert np.frombuffer(arrays["weights"], "<f4")[4] == linear > 0
