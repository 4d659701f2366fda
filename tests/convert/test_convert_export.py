"""Our models in other tools' files, in JSON, and in other storage."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pyfmrt
from pyfmrt.convert import export_model, import_model
from support.commands import refusal, succeeds
from support.helpers import bytes_of, file_of
from support.peer_files import ODD_ROWS, from_libffm, from_libfm, from_xlearn, generated, import_told, rows_within, told

# Ids have gaps between them, and some in the rows were never learned.
LEARNED = [[(field, 3 * id + 1, x) for field, id, x in row] for row in rows_within()]
ROWS = LEARNED + [row for row in ODD_ROWS if all(field < 3 for field, _, _ in row)]


def trained(kind, **options):
    model = kind(dict.fromkeys("012", "id"), **options)
    model.fit(LEARNED, [row[0][1] % 2 for row in LEARNED], epochs=5)
    return model


def named(kind=pyfmrt.FFM, **options):
    fields = {"site": "categorical", "gone": "categorical", 'bid "€"\n': "numeric", "age": pyfmrt.Binned([1, 2.5])}
    model = kind(fields, k=3, **options)
    rows = [{"site": f"s{n % 7}", "gone": n % 2, 'bid "€"\n': n / 9, "age": n % 4} for n in range(60)]
    model.learn_many([*rows, {"site": "once"}], [n % 3 == 0 for n in range(61)])
    model.remove_field("gone")
    model.metadata.update({"raw": b"\0\xff", "$bytes": {"$float": "x"}, "limit": float("inf"), "big": [2**64 - 1]})
    return model


def imported(tmp_path, data, **options):
    (tmp_path / "peer").write_bytes(data)
    return import_told(tmp_path / "peer", **options)


def private(kind, optimizer, **options):
    model = kind(["site"], k=2, buckets=8, optimizer=optimizer(epsilon=3, delta=1e-6, batch_size=4), **options)
    model.learn_many([{"site": n} for n in range(9)], [n % 2 for n in range(9)])
    assert model.privacy_spent() == (3, 1e-6)
    return model


TOOLS = ("libffm", "xlearn", "libfm")
OWN = {
    "ffm": named,
    "capped": lambda: named(min_count=2, max_features=50, optimizer=pyfmrt.SGD()),
    "sums": lambda: named(optimizer=pyfmrt.AdaGrad(per_weight=True)),
    "adam": lambda: named(optimizer=pyfmrt.Adam()),
    "buckets": lambda: named(buckets=16),
    "deepfm": lambda: named(pyfmrt.DeepFM, hidden=(5, 3)),
    "deepfm with adam": lambda: named(pyfmrt.DeepFM, hidden=(17,), optimizer=pyfmrt.Adam()),
    "deepfm with sgd": lambda: named(pyfmrt.DeepFM, hidden=(2, 2, 2), optimizer=pyfmrt.SGD()),
    "new deepfm": lambda: pyfmrt.DeepFM(["site"]),
    "private deepfm": lambda: private(pyfmrt.DeepFM, pyfmrt.DPAdam, hidden=(3,)),
    "private fm": lambda: private(pyfmrt.FM, pyfmrt.DPSGD),
    "linear": lambda: trained(pyfmrt.FM, k=0),
    "largest id": lambda: with_id(2**64 - 1),
    "empty": pyfmrt.FFM,
}
OPTIONS = [
    {},
    {"optimizer": pyfmrt.AdaGrad(per_weight=True)},
    {"k": 0},
    {"k": 1},
    {"k": 6, "optimizer": pyfmrt.SGD()},
    {"negative_rate": 0.1},
    {"task": "regression"},
]


@pytest.mark.parametrize("options", [*OPTIONS, {"normalize": True}, {"normalize": True, "k": 0}], ids=str)
@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_xlearn_would_give_our_scores(tmp_path, kind, options):
    model = trained(kind, **options)
    notes = export_model(model, tmp_path / "out", "xlearn")
    peer = from_xlearn((tmp_path / "out").read_bytes(), normalized="--no-norm" not in notes[0])
    assert_allclose(peer.scores(ROWS), model.score_many(ROWS), atol=2e-6)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_libfm_would_give_our_scores(tmp_path, options):
    model = trained(pyfmrt.FM, **options)
    notes = export_model(model, tmp_path / "out", "libfm")
    peer = from_libfm((tmp_path / "out").read_bytes(), "identity" if "-task r" in notes[0] else "logistic")
    assert_allclose(peer.scores(ROWS), model.score_many(ROWS), atol=2e-6)
    assert peer.vectors.shape[2] != 1  # which libFM cannot load
    assert notes[0].endswith(f"-dim 1,1,{peer.vectors.shape[2]}")


def test_a_libffm_model_goes_back_after_learning_new_ids(tmp_path):
    model = imported(tmp_path, generated("libffm", 5).libffm_text())
    model.learn_many(LEARNED, [1, 0] * 20)
    for source in (model, model.freeze("int8")):
        export_model(source, tmp_path / "out", "libffm")
        peer = from_libffm((tmp_path / "out").read_bytes())
        assert_allclose(peer.scores(ROWS + ODD_ROWS), source.score_many(ROWS + ODD_ROWS), atol=2e-6)
        assert peer.sums.min() >= 1


@pytest.mark.parametrize(
    ("function", "tool"), [("libffm", "libffm"), ("ffm", "xlearn"), ("fm", "xlearn"), ("libfm", "libfm")]
)
def test_there_and_back_gives_the_peers_file(tmp_path, function, tool):
    peer = generated(function, 6)
    data = {"libffm": peer.libffm_binary, "xlearn": peer.xlearn_binary, "libfm": peer.libfm_text}[tool]()
    (tmp_path / "peer").write_bytes(data)
    succeeds("convert", tmp_path / "peer", tmp_path / "ours", *told(tmp_path / "peer"))
    succeeds("convert", tmp_path / "ours", tmp_path / "back", "--to", tool)
    back = (tmp_path / "back").read_bytes()
    if tool == "libfm":
        assert_allclose(from_libfm(back, "logistic").vectors, peer.vectors, rtol=1e-7)
    else:
        assert back == data


def test_a_shared_adagrad_sum_is_written_for_each_weight(tmp_path):
    model = imported(tmp_path, generated("libffm").libffm_text())
    model.learn_many(rows_within(), [1, 0] * 20)
    export_model(model, tmp_path / "form.json")
    shared = np.array(
        [feature["factor_sum"] for feature in json.loads((tmp_path / "form.json").read_text())["features"]]
    )
    export_model(model, tmp_path / "out", "libffm")
    assert shared.min() > 1
    assert (from_libffm((tmp_path / "out").read_bytes()).sums == np.float32(shared)[:, None, None]).all()


def test_an_empty_model_is_written_too(tmp_path):
    export_model(pyfmrt.FFM(dict.fromkeys("012", "id")), tmp_path / "out", "libffm")
    assert set(from_libffm((tmp_path / "out").read_bytes()).scores(ROWS)) == {0.5}


def with_id(id):
    model = trained(pyfmrt.FM)
    model.learn([(id, 1.0)], 1)
    return model


def without_a_field():
    model = trained(pyfmrt.FFM)
    model.remove_field("1")
    return model


@pytest.mark.parametrize(
    ("make", "tool", "reason"),
    [
        (lambda _: named(), "xlearn", "'site' has hashed keys"),
        (lambda _: trained(pyfmrt.FFM), "libffm", "bias or linear weights"),
        (lambda _: trained(pyfmrt.FFM, task="regression"), "libffm", "link is identity"),
        (lambda _: trained(pyfmrt.FFM), "libfm", "a vector for each field"),
        (lambda _: trained(pyfmrt.FM, normalize=True), "libfm", "normalises rows"),
        *((lambda _: trained(pyfmrt.DeepFM), tool, "network would be lost") for tool in TOOLS),
        *((lambda _: trained(pyfmrt.FM, buckets=64), tool, "into buckets") for tool in TOOLS),
        (lambda _: without_a_field(), "xlearn", "was removed"),
        (lambda _: with_id(2**40), "libfm", "ids there must be below"),
        (lambda _: with_id(10**8), "xlearn", "the gaps would take"),
        (lambda folder: imported(folder, generated("libfm").libfm_text(), link="probit"), "xlearn", "probit"),
        (
            lambda folder: imported(folder, generated("fm").xlearn_text(), link="identity", clip=(0, 1)),
            "xlearn",
            "clip",
        ),
    ],
)
def test_what_a_tool_cannot_express_is_refused_and_the_old_file_stays(tmp_path, make, tool, reason):
    model, folder = make(tmp_path), tmp_path / "folder"
    folder.mkdir()
    (folder / "out").write_text("old")
    with pytest.raises(pyfmrt.InputError, match=f"cannot express this model: .*{reason}"):
        export_model(model, folder / "out", tool)
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("name", OWN)
def test_dtype_gives_what_freezing_does(tmp_path, name, dtype):
    model = OWN[name]()
    model.save(tmp_path / "live")
    model.freeze(dtype).save(tmp_path / "frozen")
    assert f"frozen to {dtype}" in succeeds("convert", tmp_path / "live", tmp_path / "out", "--dtype", dtype).err
    assert (tmp_path / "out").read_bytes() == (tmp_path / "frozen").read_bytes()
    export_model(model, tmp_path / "form.json", dtype=dtype)
    assert file_of(import_model(tmp_path / "form.json")) == (tmp_path / "frozen").read_bytes()


@pytest.mark.parametrize("name", OWN)
def test_json_reads_back_to_the_same_bytes(tmp_path, name):
    model, path = OWN[name](), tmp_path / "form.json"
    export_model(model, path)
    assert bytes_of(import_model(path)) == bytes_of(model)
    form = json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)
    assert len(form["features"]) == model.n_features
    path.write_text(json.dumps(dict(sorted(form.items())), indent=1), "utf-16")
    assert bytes_of(import_model(path)) == bytes_of(model)


def test_json_is_printed_and_can_be_edited(tmp_path):
    model = trained(pyfmrt.FM, k=0)
    model.save(tmp_path / "m")
    form = json.loads(succeeds("convert", tmp_path / "m", "-").out)
    form["features"][0]["linear"] += 2
    (tmp_path / "edited").write_text(json.dumps(form))
    row = [(int(form["features"][0]["key"]), 1.0)]
    assert import_model(tmp_path / "edited").score(row, raw=True) == pytest.approx(model.score(row, raw=True) + 2)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda form: form.update(version=99), "upgrade"),
        (lambda form: form.update(extra=1), "unknown member 'extra'"),
        (lambda form: form["features"].pop(), "where its header describes"),
        (lambda form: form["features"].reverse(), "keys must rise"),
        (lambda form: form["header"].update(features=10**8), "describes 100,000,000"),
        (lambda form: form["features"][0].update(key=5), "in quotes"),
        (lambda form: form["features"][0].update(field="nope"), "no field 'nope'"),
        (lambda form: form["features"][0].update(linear=np.nan), "linear must be"),
        (lambda form: form["features"][0].update(linear=1e60), "linear must be"),
        (lambda form: form["features"][0].update(vectors=[[1]]), "vectors must be 4 by 3"),
        (lambda form: form["features"][0].update(linear_sum=0), "no model can have"),
        (lambda form: form["features"][0].update(factor_sum=-5), "no model can have"),
        (lambda form: form["features"][0].pop("uses"), "has the members"),
    ],
)
def test_a_bad_edit_of_the_json_is_refused(tmp_path, edit, cause):
    assert_edit_is_refused(named(), tmp_path / "form.json", edit, cause)


def assert_edit_is_refused(model, path, edit, cause):
    export_model(model, path)
    form = json.loads(path.read_text("utf-8"))
    edit(form)
    path.write_text(json.dumps(form))
    with pytest.raises(pyfmrt.ModelFileError, match=cause):
        import_model(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda form: form.pop("network"), "lacks 'field 0'"),
        (lambda form: form["network"].pop(), "lacks 'sums'"),
        (lambda form: form["network"].append(form["network"][0]), "has it twice"),
        (lambda form: form["network"][0]["numbers"].pop(), "field 0 must be 3 by 5"),
        (lambda form: form["network"][-1]["numbers"].__setitem__(0, -1), "no model can have"),
        (lambda form: form["header"]["totals"]["network"].update(fields=10**9), "its network's fields"),
    ],
)
def test_a_bad_edit_of_the_network_is_refused(tmp_path, edit, cause):
    assert_edit_is_refused(OWN["deepfm"](), tmp_path / "form.json", edit, cause)


def test_the_network_is_plain_numbers_that_can_be_edited(tmp_path):
    model, row = OWN["deepfm"](), {"site": "s1", "age": 2}
    export_model(model, path := tmp_path / "form.json")
    form = json.loads(path.read_text("utf-8"))
    arrays = {item["name"]: item for item in form["network"]}
    shapes = {name: np.shape(item["numbers"]) for name, item in arrays.items() if name != "sums"}
    fields = {f"field {number}": (3, 5) for number in range(4)}
    assert shapes == fields | {"matrix 1": (5, 3), "biases 0": (5,), "biases 1": (3,), "output": (3,)}
    arrays["output"]["numbers"] = [2 * number for number in arrays["output"]["numbers"]]
    path.write_text(json.dumps(form))
    assert import_model(path).explain(row)["network"] == pytest.approx(2 * model.explain(row)["network"]) != 0


def test_outputs_that_would_lose_something_are_refused(tmp_path):
    named().save(path := tmp_path / "m")
    assert "would overwrite the input" in refusal("convert", path, path, "--dtype", "int8")
    assert "folder does not exist" in refusal("convert", path, tmp_path / "none" / "out")
    assert "only JSON goes to standard output" in refusal("convert", path, "-", "--to", "xlearn")
    assert "leave those options out" in refusal("convert", path, tmp_path / "out", "--no-norm")
    with pytest.raises(pyfmrt.InputError, match="must be a model"):
        export_model(path, named())
    with pytest.raises(pyfmrt.InputError, match="finish or abandon the switch first"):
        export_model(pyfmrt.SpaceSwitch(pyfmrt.FM(["a"]), ["a"], ["b"]), tmp_path / "out")
