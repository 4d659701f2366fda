"""The Criteo, libffm, libsvm, JSON Lines and Parquet formats."""

import datetime
import gzip
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import pyfmrt
from support import logs
from support.helpers import bytes_of

save = logs.save
NAMES = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
CELLS = ["5", "", "-1", *map(str, range(100, 110)), "61e10608", "00000007", *["68fd1e64"] * 23, ""]
CRITEO_ROW = {name: cell if name[0] == "C" else float(cell) for name, cell in zip(NAMES, CELLS, strict=True) if cell}
CRITEO_LINE = "\t".join(CELLS)
SAMPLES = {
    "criteo": (f"1\t{CRITEO_LINE}\n0\t{CRITEO_LINE}\n", [CRITEO_ROW] * 2),
    "csv": ("label,a,b\n1,x,007\n0,,y\n", [{"a": "x", "b": "007"}, {"b": "y"}]),
    "libffm": ("1 0:7:1 2:18446744073709551615:0.5\n0 1:0:-2e1\n", [[(0, 7, 1), (2, 2**64 - 1, 0.5)], [(1, 0, -20)]]),
    "libsvm": ("1 7:1 9:0.5\n0\n", [[(7, 1), (9, 0.5)], []]),
    "jsonl": ('{"label": 1, "a": ["x", 2]}\n{"b": {"y": 0.5}, "label": 0}\n', [{"a": ["x", 2]}, {"b": {"y": 0.5}}]),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("given", [True, False], ids=["given", "detected"])
@pytest.mark.parametrize("format", SAMPLES)
def test_each_format_gives_its_rows_and_learns_as_they_do(save, format, given, pack):
    text, rows = SAMPLES[format]
    data = pyfmrt.read(save(pack(text.encode())), format if given else None)
    assert list(data) == [(rows[0], 1), (rows[1], 0)]
    assert data.labels.tolist() == [1, 0]
    from_file, from_rows = pyfmrt.FM(data.fields), pyfmrt.FM(data.fields)
    assert_array_equal(from_file.learn_many(data), from_rows.learn_many(rows, [1, 0]))
    assert bytes_of(from_file) == bytes_of(from_rows)


def test_each_formats_fields(save):
    fields = {format: pyfmrt.read(save(text)).fields for format, (text, _) in SAMPLES.items()}
    assert fields["criteo"] == {name: "binned" if name[0] == "I" else "categorical" for name in NAMES}
    assert fields["csv"] == fields["jsonl"] == {"a": "categorical", "b": "categorical"}
    assert fields["libffm"] == {"0": "id", "1": "id", "2": "id"}
    assert fields["libsvm"] == {"0": "id"}


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (f"{CRITEO_LINE}\n", None),
        (f"+1\t{CRITEO_LINE}\t\r\n\r\n", 1),
        (f"true\t{CRITEO_LINE}".replace("5\t\t", "5.0\tNULL\t"), 1),
    ],
    ids=["unlabelled", "windows", "words"],
)
def test_criteo_as_saved(save, text, label):
    assert list(pyfmrt.read(save(text))) == [(CRITEO_ROW, label)]


@pytest.mark.parametrize(
    "text",
    [
        "1 {} {} \n",
        "1\t{}\t{}\n",
        "1 {} {}\r\n",
        "1 {} {}",
        "\ufeff+1  {}  {}\n\n",
        "# top\n1.0 qid:3 {} {} # id 7:1\n",
    ],
)
def test_spacing_comments_and_qid_change_no_row(save, text):
    assert list(pyfmrt.read(save(text.format("0:7:1", "1:8:.5")))) == [([(0, 7, 1), (1, 8, 0.5)], 1)]
    assert list(pyfmrt.read(save(text.format("7:1", "8:.5")))) == [([(7, 1), (8, 0.5)], 1)]


def test_a_line_of_30000_features_is_read_whole(save):
    row = [(id % 3, 10**15 + id, 0.015625) for id in range(30_000)]
    line = "1 " + " ".join(":".join(map(str, entry)) for entry in row) + "\n"
    data = pyfmrt.read(save(line * 3))
    assert list(data) == [(row, 1)] * 3
    model = pyfmrt.FM(data.fields)
    model.learn_many(data)
    assert model.n_features == 30_000


@pytest.mark.parametrize(
    ("line", "token"),
    [
        ("1 0:7", "0:7"),
        ("1 0:7:abc", "0:7:abc"),
        ("1 0:-7:1", "0:-7:1"),
        ("label field:id:value", "label"),
        ("1 0:18446744073709551616:1", "0:18446744073709551616:1"),
        ("1 0:7:inf", "0:7:inf"),
        ("2 0:7:1", "2"),
    ],
)
def test_a_bad_line_is_named_with_its_token_and_nothing_is_learned(save, line, token):
    path = save(f"1 0:1:1\n0 0:2:1\n{line}\n1 0:3:1\n")
    fresh, used = pyfmrt.FFM({"0": "id"}), pyfmrt.FFM({"0": "id"})
    used.learn([(0, 1, 1.0)], 1)
    for model in (fresh, used):
        before = bytes_of(model)
        with pytest.raises(pyfmrt.InputError, match=f"log, line 3: .*'{token}'"):
            model.fit(pyfmrt.read(path))
        assert bytes_of(model) == before


@pytest.mark.parametrize("format", SAMPLES)
def test_the_line_is_right_far_into_a_gzipped_file(save, format):
    lines = SAMPLES[format][0].splitlines()
    count = 1_200_000 // (len(lines[-1]) + 1)
    for bad in ("?", "\0"):
        path = save(gzip.compress("\r\n".join([lines[0], *[lines[-1]] * count, bad, lines[-1]]).encode(), 1), "log.gz")
        with pytest.raises(pyfmrt.InputError, match=f"log.gz, line {count + 2}: "):
            _ = pyfmrt.read(path, format).labels


def test_numbered_rows_without_labels_can_be_scored_but_not_learned(save):
    data = pyfmrt.read(save("0:7:1 1:8:1\n"))
    assert list(data) == [([(0, 7, 1), (1, 8, 1)], None)]
    assert pyfmrt.FFM(data.fields).score_many(data).tolist() == [0.5]
    with pytest.raises(pyfmrt.InputError, match="line 1: the label is missing"):
        pyfmrt.FFM(data.fields).fit(data)


def test_a_numbered_file_that_does_not_suit_the_model(save):
    with pytest.raises(pyfmrt.InputError, match="this model needs each id's field"):
        pyfmrt.FFM({"0": "id"}).score_many(pyfmrt.read(save("1 7:1\n")))
    with pytest.raises(pyfmrt.InputError, match="this format has none"):
        pyfmrt.read(save("1 7:1\n"), label="click")
    grown = pyfmrt.FM()
    grown.learn({"site": "a"}, 1)
    with pytest.raises(pyfmrt.InputError, match="none of the model's columns"):
        grown.score_many(pyfmrt.read(save("1 7:1\n")))


@pytest.fixture
def parquet(tmp_path):
    def written(**columns):
        pq.write_table(pa.table(columns), tmp_path / "log.parquet")
        return tmp_path / "log.parquet"

    return written


def test_parquet_with_lists_dictionaries_and_columns_that_are_not_read(parquet):
    tags, site = [["a", "b"], None, []], pa.array(["x", None, "y"]).dictionary_encode()
    path = parquet(click=[True, False, True], tags=tags, site=site, w=[1, 2, 3], at=[datetime.datetime(2024, 1, 1)] * 3)
    data = pyfmrt.read(path, weight="w", ignore=["at"])
    from_file, from_rows = pyfmrt.FFM(data.fields), pyfmrt.FFM(data.fields)
    from_file.learn_many(data)
    from_rows.learn_many([{"tags": ["a", "b"], "site": "x"}, {}, {"site": "y"}], [1, 0, 1], [1, 2, 3])
    assert bytes_of(from_file) == bytes_of(from_rows)


def test_a_bad_parquet_row_is_named_or_skipped(parquet):
    bids = np.where(np.arange(20_000) == 17_000, np.inf, 1)
    path, model = parquet(click=np.ones(20_000), bid=bids), pyfmrt.FM({"bid": "numeric"})
    with pytest.raises(pyfmrt.InputError, match="row 17001: field 'bid': inf is infinite"):
        model.score_many(pyfmrt.read(path))
    with pytest.warns(UserWarning, match="skipped 1 bad row of 20,000"):
        assert len(model.score_many(pyfmrt.read(path, skip_bad_rows=True))) == 19_999


def test_a_damaged_parquet_file(parquet, save):
    data = parquet(click=[1, 0], site=["a", "b"]).read_bytes()
    for damaged in (data[:-20], data[:5] + bytes(60) + data[65:]):
        with pytest.raises(pyfmrt.InputError, match=r"damaged\.bin: "):
            list(pyfmrt.read(save(damaged, "damaged.bin")))


def test_without_pyarrow_the_message_says_how_to_install_it(parquet, monkeypatch):
    path = parquet(click=[1])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(pyfmrt.InputError, match=r'pip install "\.\[parquet\]"'):
        pyfmrt.read(path)


@pytest.mark.parametrize(
    ("name", "rows", "fields"),
    [
        ("criteo/valid.tsv.gz", 5000, 39),
        ("avazu/valid.csv.gz", 3000, 22),
        ("phishing/valid.ffm.gz", 1000, 30),
        ("adult/test.svm.gz", 16_281, 1),
    ],
)
def test_real_logs_are_detected(shared, name, rows, fields):
    data = pyfmrt.read(shared / "data" / name)
    assert (len(data.labels), len(data.fields)) == (rows, fields)


def test_a_parquet_page_that_fails_its_checksum_is_refused(save, tmp_path):
    table = pa.table({"click": [1], "site": ["espn"]})
    pq.write_table(table, tmp_path / "a", compression="none", write_page_checksum=True)
    with pytest.raises(pyfmrt.InputError, match="the Parquet file cannot be read"):
        list(pyfmrt.read(save((tmp_path / "a").read_bytes().replace(b"espn", b"espm"))))


@pytest.mark.parametrize("label", ["1_0", "\N{ARABIC-INDIC DIGIT ONE}"])
def test_a_label_in_json_text_is_read_as_in_csv(save, label):
    for text in (f'{{"y": "{label}", "a": 1}}\n', f"y,a\n{label},x\n"):
        with pytest.raises(pyfmrt.InputError, match="label"):
            list(pyfmrt.read(save(text)))
