"""Damaged model files give our error, or a model that scores, learns and saves like any other.

After a failure, the file that caused it is still in the test's folder.
"""

import copy
import io
import json
import pickle
import random
import zipfile

import numpy as np
import pytest

import pyfmrt
from pyfmrt.convert import export_model, import_model
from pyfmrt.scorer import describe
from support.helpers import file_of
from support.mutation import ROUNDS, in_capped_process, mutated, with_odd_value
from support.peer_deepctr import COLUMNS, generated_deep
from support.peer_files import generated, import_told, rows_within

ROWS = rows_within(ids=3, count=4)
PEER = generated_deep(COLUMNS[:6], COLUMNS[4:], dnn_use_bn=True, dnn_activation="prelu")


def _tried(cases, use):
    """How many cases `use` accepted and refused."""
    counts = [0, 0]
    for case in cases:
        try:
            use(case)
        except pyfmrt.Error as error:
            assert "\n" not in str(error) and "out of memory" not in str(error), error
            counts[1] += 1
        else:
            counts[0] += 1
    return counts


def _check_usable(model, rows):
    """It was accepted, so a refusal from here on is a failure."""
    rows = rows if "id" in model.fields.values() or isinstance(rows[0], dict) else [{}]
    try:
        scores = model.score_many(rows)
        assert not np.isnan(scores).any()
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).score_many(rows), scores)
        if not describe(model).table.read_only and describe(model).settings.on_unknown_field != "error":
            model.learn_many(rows, [1] * len(rows))
            assert not np.isnan(pickle.loads(pickle.dumps(model)).score_many(rows)).any()
    except pyfmrt.Error as error:
        raise AssertionError from error


def _fuzz(samples, count, folder, rows, damage=mutated):
    def use(data):
        (folder / "model").write_bytes(data)
        _check_usable(import_told(folder / "model"), rows)

    chances = {name: random.Random(name) for name in samples}
    return {
        name: _tried((damage(data, chances[name]) for _ in range(count * ROUNDS)), use)
        for name, data in samples.items()
    }


def fuzz_peers(folder):
    samples = {
        "libffm": generated("libffm", 3, ids=3).libffm_binary(),
        "libffm without SSE": generated("libffm", 4, ids=3).libffm_binary(sse=False),
        "libffm text": generated("libffm", 2, ids=3).libffm_text(),
        "libfm": generated("libfm", 2, ids=3).libfm_text(),
        "libfm without factors": generated("libfm", 0, ids=9).libfm_text(),
    }
    for function in ("linear", "fm", "ffm"):
        samples[f"xlearn {function}"] = generated(function, 3, ids=9).xlearn_binary(3)
        samples[f"xlearn {function} text"] = generated(function, 2, ids=3).xlearn_text()
    return _fuzz(samples, 100, folder, ROWS)


def _own_models():
    fields = dict.fromkeys("012", "id") | {"price": pyfmrt.Binned([1, 2])}
    models = {
        "ffm": pyfmrt.FFM(fields, k=1, optimizer=pyfmrt.AdaGrad(per_weight=True), max_features=9),
        "fm": pyfmrt.FM(fields, k=2, optimizer=pyfmrt.SGD(adaptive_l2=True), normalize=True),
        "deepfm": pyfmrt.DeepFM(fields, k=1, hidden=(2, 2), optimizer=pyfmrt.Adam()),
        "private": pyfmrt.FM(fields, k=1, buckets=3, optimizer=pyfmrt.DPSGD(epsilon=3, delta=1e-6, batch_size=2)),
    }
    for model in models.values():
        model.learn_many(ROWS, [0, 1, 0, 1])
        model.metadata["raw"] = [b"\0", float("inf")]
    return models | {"int8": models["ffm"].freeze("int8")}


def _json_forms(folder):
    forms = {}
    for name, model in _own_models().items():
        export_model(model, folder / "form.json")
        forms[name] = json.loads((folder / "form.json").read_text())
    return forms


def fuzz_json_text(folder):
    return _fuzz({name: json.dumps(form).encode() for name, form in _json_forms(folder).items()}, 100, folder, ROWS)


def fuzz_json_values(folder):
    def edited(form, chance):
        return json.dumps(with_odd_value(copy.deepcopy(form), chance)).encode()

    return _fuzz(_json_forms(folder), 100, folder, ROWS, edited)


def _zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def _members():
    with zipfile.ZipFile(io.BytesIO(PEER.npz())) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def fuzz_deepctr(folder):
    def use(case):
        (folder / "model").write_bytes(case[0])
        (folder / "config").write_bytes(case[1])
        model = import_model(folder / "model", config=folder / "config")
        _check_usable(model, [{"site": 1, "ad": 2}])
        return file_of(model)

    def whole_or_refused(case):
        assert use(case) == expected

    def inside():  # the checksums are then right
        name = chance.choice(sorted(members))
        return _zipped(members | {name: mutated(members[name], chance)})

    members, config, chance = _members(), json.dumps(PEER.config).encode(), random.Random(0)
    stored, deflated = _zipped(members), _zipped(members, zipfile.ZIP_DEFLATED)
    expected, cases = use((stored, config)), range(100 * ROUNDS)
    edited = (json.dumps(with_odd_value(json.loads(config), chance)).encode() for _ in cases)
    return {
        "stored": _tried(((mutated(stored, chance), config) for _ in cases), whole_or_refused),
        "deflated": _tried(((mutated(deflated, chance), config) for _ in cases), whole_or_refused),
        "arrays": _tried(((inside(), config) for _ in cases), use),
        "config's text": _tried(((stored, mutated(config, chance)) for _ in cases), use),
        "config's values": _tried(((stored, text) for text in edited), use),
    }


def bombs(folder):
    def claim(shape):
        np.lib.format.write_array_header_1_0(
            file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        return file.getvalue()

    zeros = claim((5 << 20,)) + bytes(20 << 20)
    archives = {
        "a huge shape": _zipped({"a.npy": claim((10**6, 10**6))}),
        "a negative shape": _zipped({"a.npy": claim((-1, -1)) + bytes(4)}),
        "a huge header": _zipped({"a.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}),
        "zeros": _zipped({"a.npy": zeros}, zipfile.ZIP_DEFLATED),
        "bzip2": _zipped({"a.npy": claim((0,))}, zipfile.ZIP_BZIP2),
    }
    said = {}
    for name, data in archives.items():
        (folder / "model").write_bytes(data)
        with pytest.raises(pyfmrt.ModelFileError) as caught:
            import_model(folder / "model", config=PEER.config)
        said[name] = str(caught.value)
    return said


def test_an_archive_that_claims_too_much_is_refused_without_allocating(tmp_path):
    said = in_capped_process(bombs, tmp_path)
    causes = ["its header describes", "damaged", "damaged", "would unpack to 20,971,648", "compressed in a way"]
    assert all(cause in message for cause, message in zip(causes, said.values(), strict=True)), said


@pytest.mark.parametrize("fuzz", [fuzz_peers, fuzz_json_text, fuzz_json_values, fuzz_deepctr])
@pytest.mark.slow
def test_a_damaged_model_is_refused_or_usable(tmp_path, fuzz):
    for name, (accepted, refused) in in_capped_process(fuzz, tmp_path).items():
        assert accepted >= 1 and refused >= 20, name


def test_a_damaged_file_of_ours_is_refused_or_whole(tmp_path):
    for name, model in _own_models().items():
        whole, chance = file_of(model), random.Random(name)

        def use(data, whole=whole):
            (tmp_path / "model").write_bytes(data)
            assert file_of(import_model(tmp_path / "model")) == whole

        assert _tried((mutated(whole, chance) for _ in range(50 * ROUNDS)), use)[1] >= 25
