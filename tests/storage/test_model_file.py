"""The model file: the documented format, and what becomes of a damaged one."""

import io
import json
import os
import zlib

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt.optimizers import rule_of
from pyfmrt.storage import container
from pyfmrt.table import layout
from support.forged_files import rewritten
from support.helpers import ROOT, bytes_of, file_of, run_python
from support.portable import PortableModel
from support.samples import KINDS, mixed_rows, trained

ROWS, LABELS = mixed_rows(50, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fmrt"


def tiny():
    model = pyfmrt.FFM(["site", "ad"])
    model.learn_many([{"site": "s1", "ad": "a1"}, {"site": "s2"}], [1, 0])
    return model


@pytest.mark.parametrize("dtype", [None, "float32", "float16", "int8"])
@pytest.mark.parametrize("options", [{}, {"normalize": True, "negative_rate": 0.25}, {"task": "regression"}], ids=str)
def test_a_saved_file_is_scored_with_msgpack_numpy_and_xxhash_alone(make, dtype, options, path):
    model = trained(make, **options)
    model = model.freeze(dtype) if dtype else model
    model.save(path)
    portable = PortableModel(path.read_bytes())
    np.testing.assert_allclose([portable.score(row) for row in ROWS], model.score_many(ROWS), atol=1e-6)
    for mmap, verify in ((False, True), (True, True), (True, False)):
        assert pyfmrt.load(path, mmap, verify).score_many(ROWS).tolist() == model.score_many(ROWS).tolist()


@pytest.mark.parametrize(
    "case", json.loads((ROOT / "models" / "vectors.json").read_text()), ids=lambda case: case["model"]
)
def test_the_test_vectors(case):
    stored = ROOT / "models" / case["model"]
    model, portable = pyfmrt.load(stored), PortableModel(stored.read_bytes())
    assert len(case["vectors"]) > 5
    for vector in case["vectors"]:
        assert sorted(key for _, key, _ in portable.entries(vector["row"])) == sorted(map(int, vector["keys"]))
        assert model.score(vector["row"]) == pytest.approx(vector["score"], abs=1e-6) == portable.score(vector["row"])


def test_arrays_are_aligned_for_mapping():
    data = file_of(trained(KINDS["ffm"]))
    assert {data.index(parts[0][1]) % 64 for parts in msgpack.unpackb(data)["data"].values()} == {0}


def test_arrays_of_several_chunks(monkeypatch, path):
    monkeypatch.setattr("pyfmrt.storage.container._CHUNK_ROWS", 16)
    model = trained(KINDS["ffm"])
    model.save(path)
    assert len(msgpack.unpackb(path.read_bytes())["data"]["weights"]) > 4
    for same in (pyfmrt.load(path), pyfmrt.load(path, mmap=True), model.freeze()):
        assert same.score_many(ROWS).tolist() == model.score_many(ROWS).tolist()


def test_metadata_is_saved_and_must_be_plain(path):
    model = tiny()
    model.metadata.update({"owner": "Łódź", "auc": np.float32(0.5), "days": (1, 2), "blob": b"\0"})
    model.save(path)
    assert pyfmrt.load(path).metadata == {"owner": "Łódź", "auc": 0.5, "days": [1, 2], "blob": b"\0"}
    before = path.read_bytes()
    for bad in (print, model.metadata, {1: 2}):
        model.metadata["bad"] = bad
        with pytest.raises(pyfmrt.InputError, match="metadata"):
            model.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_mapped_model_outlives_the_replacement_of_its_file(path):
    model = trained(KINDS["ffm"])
    model.save(path)
    mapped = pyfmrt.load(path, mmap=True)
    tiny().save(path)
    assert mapped.score_many(ROWS).tolist() == model.score_many(ROWS).tolist()
    assert bytes_of(mapped) == bytes_of(model.freeze())
    with pytest.raises(pyfmrt.InputError, match="only scores"):
        mapped.learn(ROWS[0], 1)


def test_mapping_a_shared_copy_without_verifying_reads_no_array(path, monkeypatch):
    model = pyfmrt.FM(["a"])
    model.learn_many([{"a": number} for number in range(50_000)], [0] * 50_000)
    model.save(path)
    first, sizes = pyfmrt.load(path, mmap=True), []

    class Counting(io.FileIO):
        def read(self, size=-1):
            sizes.append(size)
            return super().read(size)

        def readinto(self, target):
            sizes.append(len(target))
            return super().readinto(target)

    monkeypatch.setattr("pyfmrt.storage.modelfile.open", lambda name, _: Counting(name), raising=False)
    monkeypatch.setattr("pyfmrt.storage.mapping.io.FileIO", Counting)
    assert pyfmrt.load(path, mmap=True, verify=False).n_features == first.n_features == 50_000
    assert 0 < sum(sizes) < path.stat().st_size / 100


@pytest.mark.parametrize("mmap", [False, True])
def test_every_cut_and_every_flipped_byte_is_refused(path, mmap):
    data = file_of(tiny())
    flipped = [data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*(data[:size] for size in range(len(data))), data + b"\0", *flipped]:
        path.write_bytes(damaged)
        with pytest.raises(pyfmrt.ModelFileError, match=r"model\.fmrt: "):
            pyfmrt.load(path, mmap)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("kind", ["fm", "ffm"])
def test_garbage_in_an_unverified_file_cannot_crash_or_hang(dtype, kind, path):
    data, random = file_of(trained(KINDS[kind]).freeze(dtype)), np.random.default_rng(0)

    def spoil(_, arrays):
        arrays["weights"][:] = random.integers(256, size=len(arrays["weights"]))
        marks = arrays["index"].view("<u4")[2::4]
        marks[:] = random.choice([1, len(marks), 2**19, 2**22, 2**31, 2**32 - 2, 2**32 - 1, 5], len(marks))

    path.write_bytes(rewritten(data, spoil))
    model = pyfmrt.load(path, mmap=True, verify=False)
    for scores in (model.score_many(ROWS), model.score_candidates(ROWS[0], ROWS)):
        assert ((scores >= 0) & (scores <= 1)).all()
    with pytest.raises(pyfmrt.ModelFileError, match="index"):
        pyfmrt.load(path, mmap=True)


def set_float(array, at, value):
    def change(_, arrays):
        arrays[array].view("<f4")[at] = value

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, _: header["requires"].append("quantum"), "quantum.*upgrade"),
        (lambda header, _: header.update(features=2**26), "do not fit"),
        (lambda header, _: header["settings"].update(k=400), "do not fit"),
        (lambda header, _: header["settings"].update(k="4"), "k must be"),
        (lambda header, _: header["totals"].update(bias=float("nan")), "bias"),
        (lambda header, _: header["fields"][1].update(name="site"), "already a field"),
        (lambda header, _: header.pop("fields"), "not a model's"),
        (lambda _, arrays: arrays["index"].fill(0), "index"),
        (set_float("weights", 0, np.inf), "vectors"),
        (set_float("state", 0, 0), "factor sum"),
        (set_float("state", 1, -1), "linear sum"),
    ],
)
def test_wrong_contents_under_right_checksums_are_refused(change, cause, path):
    path.write_bytes(rewritten(file_of(tiny()), change))
    with pytest.raises(pyfmrt.ModelFileError, match=cause):
        pyfmrt.load(path)


@pytest.mark.parametrize("place", ["vectors", "vector_means", "weights", "state"])
def test_numbers_in_the_padding_are_refused(place, path):
    def fill(header, arrays):
        if place == "vectors":
            arrays["weights"].view(layout.weight_record(1, 4))[place] = 1
        elif place == "vector_means":
            arrays["state"].view(layout.state_record(1, 4, rule_of(pyfmrt.Adam())))[place] = 1
        else:
            network = header["totals"]["network"]
            network[place] = np.ones(len(network[place]) // 4, np.float32).tobytes()

    path.write_bytes(rewritten(file_of(trained(KINDS["deepfm"], k=3, optimizer=pyfmrt.Adam())), fill))
    with pytest.raises(pyfmrt.ModelFileError, match="padding"):
        pyfmrt.load(path)


def test_a_later_format_is_refused_by_its_version(path):
    whole = {**msgpack.unpackb(file_of(tiny())), "version": 99, "more": 1}
    path.write_bytes(msgpack.packb(whole))
    with pytest.raises(pyfmrt.ModelFileError, match=r"format version is 99.*upgrade"):
        pyfmrt.load(path)


def test_a_version_that_claims_to_be_nested_lists_takes_no_memory(path):
    data = file_of(tiny())
    start = data[: data.index(b"version") + len("version")]
    path.write_bytes(start + (b"\xdd" + (1 << 20).to_bytes(4, "big")) * 500 + bytes(1 << 20))
    code = """
        import sys, pyfmrt
        from support import helpers
        helpers.cap_memory(20 << 20)
        try:
            pyfmrt.load(sys.argv[1])
        except pyfmrt.ModelFileError as error:
            print(error)
    """
    assert "header is damaged" in run_python(code, path)


def test_arrays_larger_than_the_file_are_refused_before_they_are_laid_out():
    extent = container.Extent(2**35, 2**20, 1)
    start = b"\x86" + b"".join(map(msgpack.packb, ["format", "pyfmrt", "version", 2, "header"]))
    start += msgpack.packb({"arrays": {"weights": extent._asdict()}}) + msgpack.packb("header_crc32")
    reader = container.Reader(io.BytesIO(start + b"\xce" + zlib.crc32(start).to_bytes(4, "big")))
    with pytest.raises(pyfmrt.ModelFileError, match=r"cut short: \d+ bytes, where its header describes 36,030,996,"):
        reader.expect({"weights": extent})


def test_what_the_file_raises_reaches_the_caller():
    class Failing(io.BytesIO):
        def readinto(self, _):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        container.Reader(Failing(file_of(tiny())))


def test_the_header_checksum_is_the_documented_one():
    data = file_of(tiny())
    end = data.index(b"header_crc32") + len("header_crc32")
    assert msgpack.unpackb(data)["header_crc32"] == zlib.crc32(data[:end])


def test_bad_paths_are_named(tmp_path):
    for call in (pyfmrt.load, tiny().save):
        for bad in (tmp_path / "no folder" / "model.fmrt", tmp_path):
            with pytest.raises(pyfmrt.ModelFileError, match=bad.name):
                call(bad)
        with pytest.raises(pyfmrt.InputError, match="not a path"):
            call(3)
