"""Cut, padded and lying model files, and the memory that a conversion takes."""

import gzip
import struct
import sys

import numpy as np
import pytest

import pyfmrt
from pyfmrt.convert import export_model
from support.commands import refusal
from support.helpers import run_python
from support.peer_files import generated, import_told, rows_within

FILES = {
    "libffm": generated("libffm", 3, ids=2).libffm_binary(),
    "libffm without SSE": generated("libffm", 3, ids=2).libffm_binary(sse=False),
    "libffm text": generated("libffm", 2, ids=2).libffm_text(),
    "xlearn linear": generated("linear", ids=3).xlearn_binary(),
    "xlearn ffm": generated("ffm", ids=2).xlearn_binary(),
    "xlearn text": generated("ffm", 2, ids=2).xlearn_text(),
    "libfm": generated("libfm", 2, ids=3).libfm_text(),
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_at_any_length_is_refused(tmp_path, name):
    data, path, accepted = FILES[name], tmp_path / "cut", []
    for size in range(len(data) - data.endswith(b" \n")):  # after a space, the last number is plainly whole
        path.write_bytes(data[:size])
        try:
            accepted.append(import_told(path))
        except pyfmrt.ModelFileError as error:
            assert str(error).startswith(str(path))
    # Cut at the end of a line before its vectors, xLearn's TXT is a whole linear model. The user is told.
    assert len(accepted) == (2 if name == "xlearn text" else 0)
    assert all("cut before its vectors" in str(model.metadata) for model in accepted)


def test_cut_json_is_refused(tmp_path):
    (path := tmp_path / "m").write_bytes(FILES["libfm"])
    export_model(import_told(path), path, "json")
    data = path.read_bytes().rstrip()
    for size in [*range(0, len(data), 7), *(at + 1 for at, byte in enumerate(data[:-1]) if byte in b"}]")]:
        path.write_bytes(data[:size])
        with pytest.raises(pyfmrt.ModelFileError):
            import_told(path)


@pytest.mark.parametrize("name", FILES)
def test_a_padded_file_is_refused_and_leaves_no_output(tmp_path, name):
    data = FILES[name]
    for padding in (b"\0", bytes(48), bytes(4096), b"junk\n", data, data.splitlines(keepends=True)[-1]):
        (tmp_path / "in").write_bytes(data + padding)
        assert str(tmp_path / "in") in refusal("convert", tmp_path / "in", tmp_path / "out")
        assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("name", FILES)
def test_any_changed_byte_gives_our_error_or_finite_scores(tmp_path, name):
    data, path, refused = FILES[name], tmp_path / "changed", 0
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ (0xFF, 0x01, 0x7F)[at % 3]]) + data[at + 1 :])
        try:
            model = import_told(path)
        except pyfmrt.Error:
            refused += 1
        else:
            assert np.isfinite(model.score_many(rows_within(ids=2, count=3))).all()
    assert refused >= 12


@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("form", ["libffm_binary", "libffm_text"])
def test_a_diverged_model_is_refused_by_id_and_the_old_output_stays(tmp_path, form, number):
    peer = generated("libffm")
    peer.vectors[9, 1, 2] = number
    (tmp_path / "in").write_bytes(getattr(peer, form)())
    (tmp_path / "out").write_text("old")
    assert f"id 9 has the weight {number}" in refusal("convert", tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"w7,1 ", b"w7,2 ", "line 27: expected 'w7,1'"),
        (b"w7,1 ", b"w7,10.5 ", "line 27: expected 'w7,1'"),
        (b"w7,1 ", b"w7,1 0.5 ", "line 27: the line has 5 numbers, where 4 belong"),
        (b" \nw7,1 ", b"x \nw7,1 ", "line 26: .*x' is not a number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, old, new, cause):
    (tmp_path / "in").write_bytes(generated("libffm").libffm_text().replace(old, new))
    with pytest.raises(pyfmrt.ModelFileError, match=cause):
        import_told(tmp_path / "in")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (gzip.compress(FILES["libffm"], mtime=0), "unpack"),
        (b"1 0:1:1 1:2:1\n0 0:3:1\n", "not a model"),
    ],
    ids=["empty", "gzip", "data"],
)
def test_what_is_no_model(tmp_path, data, cause):
    (tmp_path / "in").write_bytes(data)
    assert cause in refusal("convert", tmp_path / "in", tmp_path / "out")
    assert "No such file" in refusal("convert", tmp_path / "none", tmp_path / "out")
    assert "directory" in refusal("convert", tmp_path, tmp_path / "out")


CAPPED = """
    import sys
    from support.commands import command
    from support.helpers import cap_memory
    cap_memory(int(sys.argv[1]))
    for arguments in sys.argv[2:]:
        result = command("convert", *arguments.split("\\n"))
        print(result.status, result.err.splitlines()[-1])
"""


@linux_only
def test_a_header_that_claims_too_much_is_refused_without_allocating(tmp_path):
    xlearn = FILES["xlearn ffm"]
    claims = [
        struct.pack("<iiiB", 10**8, 1000, 64, 1) + bytes(64),
        struct.pack("<iiiB", 2**31 - 1, 2**31 - 1, 2**31 - 1, 1),
        xlearn[:32] + struct.pack("<I", 2**32 - 1) + xlearn[36:],
        b"n 100000000\nm 1000\nk 2\nnormalization 1\nw99999999,999 0.5 0.5 \n",
        b"bias: 0\ni_0: 1\nv_99999999_999: 1 1\n",
    ]
    for number, data in enumerate(claims):
        (tmp_path / str(number)).write_bytes(data)
    jobs = [f"{path}\n{tmp_path / 'out'}" for path in tmp_path.iterdir()]
    said = run_python(CAPPED, 32 << 20, *jobs).splitlines()
    assert [line.startswith("1 ") and "cut short" in line for line in said] == [True] * len(claims), said
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@linux_only
def test_a_model_converts_each_way_in_less_memory_than_its_size(tmp_path):
    ids, row = 60_000, np.tile(np.float32([0.25] * 4 + [1] * 4), 40).tobytes()
    with open(tmp_path / "in", "wb") as file:
        file.write(struct.pack("<iiiB", ids, 40, 4, 1))
        file.writelines([row] * ids)
    jobs = [f"{tmp_path}/in\n{tmp_path}/ours", f"{tmp_path}/ours\n{tmp_path}/back\n--to=libffm"]
    said = run_python(CAPPED, ids * len(row) // 2, *jobs).splitlines()
    assert [line[0] for line in said] == ["0", "0"], said
    assert (tmp_path / "back").stat().st_size == (tmp_path / "in").stat().st_size
