"""The library's scores are Python's, and it refuses the rows that Python refuses."""

import json
import random
from ctypes import byref, c_double, c_size_t, c_void_p

import pytest

import pyfmrt
from pyfmrt.rows.kinds import Kind, stored_bins
from pyfmrt.scorer import engine_of
from pyfmrt.storage import container
from pyfmrt.table.layout import STORAGE_TYPES
from support import peer_files, switches
from support.helpers import ROOT
from support.library import BAD_ARGUMENT, BAD_VALUE, CModel, RefusedError, Value, array, call, lib
from support.samples import KINDS

MODELS = ROOT / "models"
WORDS = ["espn", "naïve", "東京", "🙂", " espn ", "a\r\nb", "a\nb", "a\0b", "x" * 70, "TRUE", "True", "\\N", "", None]
WORDS += ["14", 14, "14.0", 14.0, "0.50", 0.5, 0.1, "1e-05", 1e-05, -2.75, "007", "(0.0, 30.0]", "2024-03-01T09:30Z"]
NUMBERS = [0, 1, 2, 2.0001, 3, "27", 5000, "9999", "10000", 0.32, "0.32", "-1.5", " 7 ", "1E2", "NA", "", None, "true"]
SMALL = [0, 1, -1.5, 0.32, "0.32", "2", "-.5", "1e-2", "null", "", None, float("nan"), 3.5]
EDGES = [0.7, "0.7", 0.699999988079071, 0.6999, 1, "1.0", 5, 4.999999, "20", 21, -3, None]
TIMES = ["2024-03-01 09:30:00", "2024/03/02", 1709285400, "1709285400000", "20240301093000", "NaT", None]
TIMES += ["03/Mar/2024:09:30:00 +0100", "4.3.2024 9:30", "Tue, 5 March 2024 9:30 PM GMT"]
FIELDS = {  # a kind, its values, and how several may be given
    "token": ("categorical", WORDS, (list, dict)),
    "größe": (Kind("categorical"), WORDS, (list, dict)),
    "bins": ("binned", NUMBERS, (list, dict)),
    "first bins": (Kind("binned"), NUMBERS, (list,)),
    "number": ("numeric", SMALL, ()),
    "edges": (pyfmrt.Binned([0.7, 1, 5, 20]), EDGES, (list,)),
    "first edges": (stored_bins("edges", [0.7, 1, 5, 20]), EDGES, (list,)),
    "id": ("id", [0, 7, "7", "7.0", 2**40, str(2**64 - 1), "", None], (list, dict)),
    "time": ("time", TIMES, (list,)),
    "split": ("token split |", ["a|b", "b| a |a", '["a", "é", null]', "[]", "", "|", "1.0|true", 3, None], ()),
    "split bins": ("log-bins split ;", ["1;30", "[2, 3]", "", 4], ()),
    "split edges": (stored_bins("bins split ,", [0.7, 5]), ["1,30", "[0.7, 3]", "", 4], ()),
    "split ids": ("id split |", ["1|30", "[2, 3]", "7| 8", "", 4], ()),
    "vector": ("vector of 3", ["1|0|-2", "[0.5, 1, 2]", "1 2 3", [0.5, None, 2], [0, 0, 0], "1||2", "", None], ()),
    "any vector": ("vector", ["1", "0.5|2", [1, -1, 0.5, 2], None], ()),
    "mean": ("mean", [[1, 2, 0], [0, 0], [3], None], ()),
    "sum": ("sum", [[1, 2, 0], [3], None], ()),
    "dense": ("vector:2/1", [[0.5, 1], [0, 2], None], ()),
    "dense 2": ("continued", [None], ()),
}
SETTINGS = [{}, {"normalize": True, "k": 5}, {"task": "regression"}, {"buckets": 61, "negative_rate": 0.1, "k": 16}]


def random_row(chance):
    row = {}
    for name in chance.sample(list(FIELDS), chance.randrange(len(FIELDS) + 1)):
        _, values, forms = FIELDS[name]
        form, several = chance.choice([None, None, *forms]), chance.choices(values, k=chance.randrange(4))
        weighted = {value: chance.choice([0, 0.25, 1, -2]) for value in several} if form is dict else None
        row[name] = several if form is list else weighted if form is dict else chance.choice(values)
    return row


def opened(model, path):
    model.save(path)
    return CModel(path)


def check_agreement(ours, theirs, rows):
    assert [ours.score(row) for row in rows] == pytest.approx([theirs.score(row) for row in rows], abs=1e-6)
    prepared = ours.prepare(rows)
    for context, select in zip(rows, [None, [3, 0, 3], None, []], strict=False):
        expected = theirs.score_candidates(context, rows, select=select).tolist()
        assert ours.score_candidates(context, prepared, select) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("number", range(len(SETTINGS)))
@pytest.mark.parametrize("kind", KINDS)
def test_random_rows_of_every_kind(kind, number, tmp_path):
    chance, settings = random.Random(f"{kind} {number}"), dict(SETTINGS[number])
    if kind == "linear":
        settings.pop("k", None)
    model = KINDS[kind]({name: kind for name, (kind, *_) in FIELDS.items()}, **settings)
    for _ in range(300):
        model.learn(random_row(chance), chance.randrange(2))
        schema = engine_of(model).schema  # as in a private model, whose vectors keep any length
        engine_of(model).replace_schema(schema, schema.with_kinds({"any vector": "vector"}))
    for dtype in (None, *STORAGE_TYPES):
        stored, rows = model.freeze(dtype) if dtype else model, [random_row(chance) for _ in range(60)]
        assert len({stored.score(row) for row in rows}) > 40
        check_agreement(opened(stored, tmp_path / "model"), stored, rows)


@pytest.mark.parametrize("simd", pyfmrt.kernels._dispatch.available())
def test_the_test_vectors_on_each_instruction_set(simd, monkeypatch):
    monkeypatch.setenv("PYFMRT_SIMD", simd)
    for entry in json.loads((MODELS / "vectors.json").read_text()):
        model, vectors = CModel(MODELS / entry["model"]), entry["vectors"]
        scores = [model.score(vector["row"]) for vector in vectors]
        assert scores == pytest.approx([vector["score"] for vector in vectors], abs=1e-6)


def test_the_first_releases_files():
    expected = json.loads((MODELS / "stored" / "expected.json").read_text())
    names = [name for name in expected if name.endswith(".fmrt") and "recommender" not in name]
    assert len(names) >= 7
    for name in [*names, "feed"]:
        model = CModel(MODELS / "stored" / name)
        for case in expected[name]:
            assert model.score(case["row"]) == pytest.approx(case["score"], abs=1e-6), name


@pytest.mark.parametrize("mode", ["combine", "select"])
@pytest.mark.parametrize("phase", ["overlap", "cut_over"])
@pytest.mark.parametrize("kind", ["ffm", "deepfm"])
def test_switches(kind, phase, mode, tmp_path):
    switch = switches.switch_in(phase, kind, mode, on_unknown_field="error")
    check_agreement(opened(switch, tmp_path / "switch"), switch, switches.both_spaces(20, seed=9)[0])


def test_a_private_model_compresses_large_values(tmp_path):
    model = pyfmrt.FM({"spend": "numeric", "tag": "categorical"}, buckets=16, optimizer=pyfmrt.DPAdam(8, 1e-5))
    rows = [{"spend": spend, "tag": {"a": -spend}} for spend in (0.5, 3, 1e4, -80)]
    model.fit(rows * 100, [0, 1, 1, 0] * 100)
    check_agreement(opened(model, tmp_path / "model"), model, rows)


def test_the_first_releases_lists_are_split_as_its_metadata_says(tmp_path, monkeypatch):
    model, path = pyfmrt.FM({"Tags": Kind("categorical")}), tmp_path / "model"
    model.learn_many([{"Tags": ["a", "b"]}] * 20, [1] * 20)
    model.metadata["pyfmrt.columns"] = {"multi": {"tags": ";"}}
    monkeypatch.setattr(container, "VERSION", 1)
    ours = opened(model.freeze(), path)
    assert ours.score({"Tags": "a;b"}) == pytest.approx(model.score({"Tags": ["a", "b"]}), abs=1e-6)
    assert ours.score({"Tags": "a;b"}) != ours.score({})


def test_a_list_with_its_length(tmp_path):
    model = pyfmrt.DeepFM({"seen": "mean:count", "count": "length", "ad": "categorical"})
    rows = [{"seen": [0, 4, 2], "count": count, "ad": count % 2} for count in range(5)]
    model.learn_many(rows * 20, [0, 1] * 50)
    check_agreement(ours := opened(model, tmp_path / "model"), model, rows)
    with pytest.raises(RefusedError, match="must be given together"):
        ours.score({"seen": [1]})


@pytest.mark.parametrize("function", ["libffm", "libfm", "linear", "fm", "ffm"])
def test_an_imported_model_scores_numbered_rows_as_its_tool_does(function, tmp_path):
    peer, rows = peer_files.generated(function), peer_files.ODD_ROWS + peer_files.rows_within()
    written = {"libffm": peer.libffm_binary, "libfm": peer.libfm_text}.get(function, peer.xlearn_binary)()
    (tmp_path / "theirs").write_bytes(written.encode() if isinstance(written, str) else written)
    model = peer_files.import_told(tmp_path / "theirs")
    ours = opened(model, tmp_path / "model")
    assert [ours.score(row) for row in rows] == pytest.approx(peer.scores(rows), abs=2e-6)
    joined = peer.scores([rows[-1] + row for row in rows])
    assert ours.score_candidates(rows[-1], ours.prepare(rows)) == pytest.approx(joined, abs=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_numbered_rows_count_the_id_fields(kind, tmp_path):
    chance, model = random.Random(kind), KINDS[kind]({"site": "categorical", "a": "id", "gone": "id", "b": "id"})
    ids, values = [0, 1, 2, 3, 2**64 - 1], [0, 1, 1, -0.5, 3]
    rows = [[(chance.randrange(4), chance.choice(ids), chance.choice(values)) for _ in range(4)] for _ in range(60)]
    model.learn_many([[item for item in row if item[0] < 3] for row in rows], [0, 1] * 30)
    model.remove_field("gone")
    check_agreement(ours := opened(model, tmp_path / "model"), model, rows)
    context = {"site": "espn", "a": 1}
    expected = model.score_candidates(context, rows).tolist()
    assert ours.score_candidates(context, ours.prepare(rows)) == pytest.approx(expected, abs=1e-6)


def test_bad_numbered_rows(tmp_path):
    ours = opened(pyfmrt.FM({"a": "id"}), tmp_path / "model")
    for row, cause in [([(0, -1, 1)], "number 0: -1 is not an id"), ([(7, 1, float("inf"))], "number 7: inf is inf")]:
        with pytest.raises(RefusedError, match=cause):
            ours.score(row)
    with pytest.raises(RefusedError, match="this model has none"):
        CModel(MODELS / "stored" / "adam.fmrt").score([(0, 1, 1)])
    mixed = ours.values([(0, 1, 1)]) + ours.values({"a": 1})
    for values in (mixed, mixed[::-1]):
        with pytest.raises(RefusedError, match="or every one by PYFMRT_NUMBERED"):
            call(lib.pyfmrt_score, ours.handle, array(Value, values), 2, byref(c_double()))
    with pytest.raises(RefusedError, match="or every one by PYFMRT_NUMBERED"):
        ours.prepare([{"a": 1}, [(0, 1, 1)]])


def test_a_row_longer_than_the_memory_made_ahead(tmp_path):
    model, tags = pyfmrt.FFM({"tags": "token split |", "ad": "categorical"}), [f"t{tag}" for tag in range(3000)]
    rows = [{"tags": "|".join(tags[:count]), "ad": tags[count:]} for count in (0, 1, 700, 2999)]
    model.learn_many(rows, [0, 1, 0, 1])
    check_agreement(opened(model, tmp_path / "model"), model, rows)


@pytest.mark.filterwarnings("ignore:the model has no field")
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"number": "cheap"}, 'field "number": "cheap" is not a number'),
        ({"number": 1e16}, "is beyond 1e.15"),
        ({"bins": float("inf")}, "is infinite"),
        ({"token": 1e17}, "lost digits"),
        ({"token": {"a": float("inf")}}, "is infinite"),
        ({"id": "-1"}, "not an id"),
        ({"time": "noon"}, "not a time"),
        ({"time": {"2024-03-01": 2}}, "no weights"),
        ({"vector": [1, 2]}, "takes 3 numbers, not 2"),
        ({"dense 2": 1}, "continues the vector"),
        ({"other": "a"}, "nor any of the others"),
        ({"First_Bins": 1, "id": 1}, 'spelled "first bins"'),
    ],
)
def test_bad_rows_are_refused_as_in_python(row, cause, tmp_path):
    model = pyfmrt.FM({name: kind for name, (kind, *_) in FIELDS.items()})
    ours = opened(model, tmp_path / "model")
    with pytest.raises(pyfmrt.InputError):
        model.score(row)
    with pytest.raises(RefusedError, match=cause) as caught:
        ours.score(row)
    assert caught.value.code == BAD_VALUE
    assert ours.score({"id": 1, "other": "a"}) == pytest.approx(model.score({"id": 1}))


def test_bad_arguments():
    model, other = CModel(MODELS / "ffm.fmrt"), CModel(MODELS / "ffm.fmrt")
    ads, score, out = model.prepare([{"ad": "ad-3"}])[0], byref(c_double()), byref(c_void_p())
    ad = lib.pyfmrt_field(model.handle, b"ad")
    for function, *arguments in [
        (lib.pyfmrt_open, None, out),
        (lib.pyfmrt_open, b"model", None),
        (lib.pyfmrt_refresh, None, None),
        (lib.pyfmrt_score, None, None, 0, score),
        (lib.pyfmrt_score, model.handle, None, 1, score),
        (lib.pyfmrt_score, model.handle, None, 0, None),
        *((lib.pyfmrt_score, model.handle, Value(field, 1, b"a", 1), 1, score) for field in (-1, 999, 2**31 - 1)),
        (lib.pyfmrt_score, model.handle, Value(ad, 1, b"a", 2**64 - 1), 1, score),
        (lib.pyfmrt_prepare, model.handle, None, None, 1, out),
        (lib.pyfmrt_prepare, model.handle, None, array(c_size_t, [0, 1]), 1, out),
        (lib.pyfmrt_prepare, model.handle, Value(ad, 1), array(c_size_t, [1, 0]), 1, out),
        (lib.pyfmrt_score_candidates, model.handle, None, 0, None, None, 0, score),
        (lib.pyfmrt_score_candidates, model.handle, None, 0, ads, None, 0, None),
        (lib.pyfmrt_score_candidates, model.handle, None, 0, ads, array(c_size_t, [1]), 1, score),
        (lib.pyfmrt_score_candidates, other.handle, None, 0, ads, None, 0, score),
    ]:
        with pytest.raises(RefusedError, match=r"\w") as caught:
            call(function, *arguments)
        assert caught.value.code == function(*arguments, None) == BAD_ARGUMENT
    assert {lib.pyfmrt_field(model.handle, name) for name in (None, b"")} == {-1}
