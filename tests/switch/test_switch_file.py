"""Saving and loading a switch."""

import io
import pickle

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, ModelFileError
from pyfmrt.scorer import snapshot_of
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import switchfile
from pyfmrt.switch.switch import from_state
from support.forged_files import opened, sealed
from support.helpers import bytes_of, file_of, run_python
from support.switches import KINDS, both_spaces, dense_switch, switch_in

PHASES = ["overlap", "cut_over"]
ROWS, LABELS = both_spaces(100, seed=7)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_features": 60, "min_count": 2, "optimizer": pyfmrt.SGD()}, {"optimizer": pyfmrt.Adam(), "buckets": 200}],
)
@pytest.mark.parametrize("mode", ["combine", "select"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_switch_that_is_saved_at_every_stage_ends_as_one_that_never_stopped(tmp_path, kind, mode, options):
    unbroken, switch = (switch_in("overlap", kind, mode, **options) for _ in range(2))
    for count in (3000, 1500, None, 2):
        switch.save(tmp_path / "switch.fmrt")
        switch = pyfmrt.load(tmp_path / "switch.fmrt")
        for each in (switch, unbroken):
            each.cut_over() if count is None else each.learn_many(*both_spaces(count, seed=count, cookies=90))
        assert bytes_of(switch) == bytes_of(unbroken)
    assert bytes_of(switch.finish()) == bytes_of(unbroken.finish())


def test_a_dense_map_is_saved_with_what_it_has_learned():
    rows, switch = [{"new0": at, "new1": at + 1.0} for at in range(0, 20, 2)], dense_switch()
    switch.learn_many(rows, LABELS[:10])
    loaded = pickle.loads(bytes_of(switch))
    assert loaded.learn_many(rows, LABELS[:10]).tolist() == switch.learn_many(rows, LABELS[:10]).tolist()
    assert bytes_of(loaded) == bytes_of(switch)


def test_another_process_replays_to_the_same_bytes(tmp_path):
    switch = switch_in("overlap", mode="select")
    switch.save(tmp_path / "switch.fmrt")
    script = """
        import sys, pyfmrt
        from support.switches import both_spaces

        switch = pyfmrt.load(sys.argv[1])
        switch.learn_many(*both_spaces(4000))
        switch.cut_over()
        switch.learn_many(*both_spaces(5))
        switch.save(sys.argv[1])
    """
    run_python(script, tmp_path / "switch.fmrt", env={"PYTHONHASHSEED": "5", "OPENBLAS_NUM_THREADS": "2"})
    switch.learn_many(*both_spaces(4000))
    switch.cut_over()
    switch.learn_many(*both_spaces(5))
    assert bytes_of(pyfmrt.load(tmp_path / "switch.fmrt")) == bytes_of(switch)


@pytest.mark.parametrize("phase", PHASES)
def test_a_snapshot_stays_as_it_was_while_the_switch_goes_on(phase):
    switch = dense_switch() if phase == "cut_over" else switch_in(phase, overlap=4200)
    rows = [{"new0": 1.0}] * 100 if phase == "cut_over" else ROWS
    before, file = bytes_of(switch), io.BytesIO()
    with snapshot_of(switch) as snapshot:
        switch.learn_many(rows, LABELS)
        switch.finish() if phase == "cut_over" else switch.cut_over()
        snapshot.write(file)
    assert file.getvalue() in before


@pytest.mark.parametrize("mode", ["combine", "select"])
@pytest.mark.parametrize("phase", PHASES)
def test_mapped_and_frozen_switches_score_and_do_nothing_else(tmp_path, phase, mode):
    switch = switch_in(phase, mode=mode)
    switch.metadata["owner"] = "ads"
    switch.save(tmp_path / "full.fmrt")
    switch.freeze("int8").save(tmp_path / "small.fmrt")
    with snapshot_of(switch) as snapshot:
        snapshot.write(direct := io.BytesIO(), "int8")
        models = {
            role: ModelParts(part.settings, part.schema, part.frozen_table("float32"), {})
            for role, part in snapshot.scoring.items()
        }
    assert direct.getvalue() == (tmp_path / "small.fmrt").read_bytes()
    for copy, tolerance in (
        (pyfmrt.load(tmp_path / "full.fmrt", mmap=True), 0),
        (from_state(switchfile.scoring_state(snapshot.summary, models)), 0),
        (pyfmrt.load(tmp_path / "small.fmrt"), 0.01),
        (pickle.loads(bytes_of(pyfmrt.load(tmp_path / "small.fmrt", mmap=True, verify=False))), 0.01),
    ):
        assert np.abs(copy.score_many(ROWS) - switch.score_many(ROWS)).max() <= tolerance
        assert (copy.phase, copy.weights, copy.fields) == (phase, switch.weights, switch.fields)
        assert copy.metadata == {"owner": "ads"}
        for call in (copy.cut_over, copy.finish, copy.abandon):
            with pytest.raises(InputError, match="only scores"):
                call()
        with pytest.raises(InputError, match="only scores"):
            copy.learn(ROWS[0], 1)


def test_the_file_is_plain_msgpack_and_readers_of_models_say_what_it_is(tmp_path):
    switch_in("overlap").save(tmp_path / "switch.fmrt")
    stored = msgpack.unpackb((tmp_path / "switch.fmrt").read_bytes())
    assert stored["header"]["requires"] == ["switch"]
    assert {name.split("/")[0] for name in stored["data"]} == {"old", "new", "map", "window", "dense_map"}
    with pytest.raises(ModelFileError, match="holds a SpaceSwitch"):
        pyfmrt.loading.load_model(tmp_path / "switch.fmrt")


def test_a_file_that_is_cut_or_flipped_anywhere_is_refused():
    data = file_of(dense_switch())
    for place in range(0, len(data), 3):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :]):
            with pytest.raises(ModelFileError):
                switchfile.read(io.BytesIO(damaged))


@pytest.mark.parametrize(
    ("array", "at", "value", "cause"),
    [
        ("window/entries", 12, np.uint16(900), "window"),
        ("window/entries", 8, np.float32("nan"), "window"),
        ("window/lengths", 0, np.int64(-1), "window"),
        ("dense_map", 0, np.float64("inf"), "dense map"),
    ],
)
def test_impossible_arrays_are_refused(array, at, value, cause):
    header, arrays = opened(file_of(dense_switch()))
    arrays[array] = arrays[array][:at] + value.tobytes() + arrays[array][at + value.itemsize :]
    with pytest.raises(ModelFileError, match=cause):
        switchfile.read(io.BytesIO(sealed(header, arrays)))
