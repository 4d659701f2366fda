"""DeepCTR-Torch's DeepFM scores and goes on learning here."""

import io
import json
import re
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import pyfmrt
from pyfmrt.convert import export_model, import_model
from support import logs
from support.commands import refusal, succeeds
from support.helpers import ROOT, file_of
from support.peer_deepctr import COLUMNS, dense, generated_deep, sparse, varlen

save = logs.save
PEER = generated_deep(dnn_use_bn=True)
ROWS = PEER.rows()
SHAPES = {
    "usual": {},
    "batch norm and prelu": {"dnn_use_bn": True, "dnn_activation": "prelu"},
    "linear activation": {"dnn_activation": "linear"},
    "regression": {"task": "regression"},
    "no FM": {"use_fm": False},
    "no FM, and tables of two widths": {"use_fm": False, "dnn": [sparse("a", k=2), *COLUMNS, sparse("b", k=9)]},
    "no hidden layers": {"dnn_hidden_units": []},
    "lists that differ": {"linear": COLUMNS[:5][::-1], "dnn": COLUMNS[2:]},
    "dense and linear only": {"dnn": COLUMNS[1:4]},
    "no linear columns": {"linear": []},
    "no deep columns": {"dnn": []},
    "dense alone": {"linear": [dense("a", 2)], "dnn": [dense("b", 300), dense("a", 2)]},
    "many pieces": {"linear": [sparse("a", 40_000)], "dnn": [sparse("a", 40_000), varlen("b", "mean", size=30_000)]},
}


@pytest.fixture
def converted(save):
    return lambda peer=PEER, **options: import_model(save(peer.npz()), **{"config": peer.config, **options})


def assert_every_way_gives(model, rows, expected, folder):
    def check(scores):
        assert_allclose(scores, expected, rtol=0, atol=1e-5)

    check([model.score(row) for row in rows])
    check([1 / (1 + np.exp(-model.explain(row)["raw"])) for row in rows])
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for table in (rows, pd.DataFrame(rows), pl.DataFrame(rows), pa.Table.from_pylist(rows)):
        check(model.score_many(table))
        check(model.score_candidates(rows[0], table))
    check(model.score_many(pyfmrt.read(folder / "rows.jsonl")))
    single = [name for name, kind in model.fields.items() if kind == "categorical"][::2]
    parts = [
        ({name: row[name] for name in row if name not in single}, {name: row[name] for name in single}) for row in rows
    ]
    check([model.score_candidates(context, [{}, candidate])[1] for context, candidate in parts])
    check([model.score_candidates(context, model.prepare([candidate]))[0] for candidate, context in parts])
    model.save(folder / "saved")
    check(pyfmrt.load(folder / "saved", mmap=True).score_many(rows))
    result = succeeds("score", folder / "saved", folder / "rows.jsonl")
    check(result.scores)
    assert result.err == ""
    with pyfmrt.Runtime(folder / "state", initial=model) as runtime:
        check([runtime.score(row) for row in rows])
        runtime.publish(folder / "feed")
    replica = pyfmrt.Replica(folder / "feed")
    check(replica.score_many(rows))


@pytest.mark.parametrize("form", ["tensors", "model"], ids=["npz", "pt"])
@pytest.mark.parametrize("number", [0, 1])
def test_every_golden_case_matches_the_peers_own_predictions(shared, tmp_path, number, form):
    if form == "model":
        pytest.importorskip("torch")
    folder = shared / "golden" / "deepctr-torch"
    case = json.loads((folder / "cases.json").read_text())[number]
    rows = [json.loads(line)["x"] for line in (folder / case["input"]).read_text().splitlines()]
    succeeds("convert", folder / case[form], tmp_path / "m.fmrt", "--config", folder / case["config"])
    model = import_model(folder / case[form], config=folder / case["config"])
    assert file_of(model) == (tmp_path / "m.fmrt").read_bytes()
    assert_every_way_gives(model, rows, np.loadtxt(folder / case["predictions"]), tmp_path)


def test_every_way_to_score_gives_the_peers_scores(converted, tmp_path):
    assert_every_way_gives(converted(), ROWS, PEER.scores(ROWS), tmp_path)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_scores_as_the_peer_and_learns_on(converted, shape):
    peer = generated_deep(**SHAPES[shape])
    model, rows = converted(peer), peer.rows()
    assert isinstance(model, pyfmrt.DeepFM)
    assert_allclose(model.score_many(rows), peer.scores(rows), rtol=0, atol=3e-6)
    assert_allclose(model.score_candidates(rows[0], rows), peer.scores(rows), rtol=0, atol=3e-6)
    labels = np.arange(len(rows)) % 2
    model.fit(rows, labels, epochs=20)
    assert np.mean((model.score_many(rows) - labels) ** 2) < 0.9 * np.mean((peer.scores(rows) - labels) ** 2)


def test_it_takes_new_indices_and_fields_and_freezes(converted):
    model = converted()
    model.add_field("topic")
    assert_allclose(model.score_many(ROWS), PEER.scores(ROWS), rtol=0, atol=3e-6)
    liked, other = ({**ROWS[0], "topic": topic, "seen": [99, 0, 0]} for topic in ("golf", "news"))
    assert model.explain(liked)["unseen"] == ["seen", "topic"]
    model.learn_many([liked, other] * 100, [1, 0] * 100)
    assert model.score(liked) > model.score(other) + 0.2
    for dtype, error in (("float32", 1e-6), ("float16", 2e-3), ("int8", 3e-2)):
        assert_allclose(model.freeze(dtype).score_many(ROWS), model.score_many(ROWS), rtol=0, atol=error)
    assert model.forget("recent", 2)
    assert model.explain({"recent": [2], "dwell": [2], "n": 1})["unseen"] == ["recent"]


def test_fields_and_explanations_are_by_column(converted):
    model = converted()
    assert model.fields == {
        **{"site": "categorical", "ad": "categorical", "seen": "mean", "tags": "sum"},
        **{"recent": "mean:n", "dwell": "sum:n", "bid": "vector:1", "place": "vector:7/3"},
        **{"place[3:]": "continued", "place[6:]": "continued", "n": "length"},
    }
    parts = model.explain({**ROWS[0], "seen": [1, 2, 0], "tags": [0, 0, 0], "n": 2, "bid": 1, "place": [1] * 7})
    assert (parts["missing"], parts["ignored"]) == (["tags"], [])
    assert {name for pair in parts["pairs"] for name in pair} == {"site", "ad", "seen", "recent", "dwell"}


def test_what_the_tensors_show_may_be_left_out_and_what_was_assumed_is_said(save, tmp_path):
    columns = [{key: value for key, value in column.items() if key[-4:] not in ("size", "_dim")} for column in COLUMNS]
    config = {"linear_feature_columns": columns, "dnn_feature_columns": columns, "use_fm": True, "seed": 1}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path = save(json.dumps(config).encode(encoding), "config")
        said = succeeds("convert", save(PEER.npz(np.savez_compressed)), tmp_path / "m", "--config", path).err
        assert 'task is "binary"' in said and 'dnn_activation is "relu"' in said and "use_fm" not in said
        assert_allclose(pyfmrt.load(tmp_path / "m").score_many(ROWS), PEER.scores(ROWS), rtol=0, atol=3e-6)


def test_the_example_in_the_docs(save, tmp_path, monkeypatch):
    page = (ROOT / "docs/reference/other-models.md").read_text().partition("## DeepCTR-Torch")[2]
    site, place = sparse("site"), dense("place", 2)
    seen = varlen("seen", "mean", "seen_len", size=30, embedding_name="ad")
    peer, names = generated_deep([site, place], [site, seen, place]), {"pyfmrt": pyfmrt}
    save(peer.npz(), "deepfm.npz")
    save(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1], "deepfm.json")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"^>>> (.*)", page, re.MULTILINE)), names)
    row = {"site": 3, "seen": [20, 5, 0, 0], "seen_len": 2, "place": [0.14, -0.5]}
    assert names["p"] == pytest.approx(peer.scores([row])[0], abs=1e-6)


def _with(column):
    return {"linear_feature_columns": [], "dnn_feature_columns": [column]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (_with(varlen("seen", "max")), "'seen' uses max pooling"),
        ({"dnn_activation": "sigmoid"}, "'sigmoid' cannot be converted"),
        ({"dnn_activation": "Dice"}, "'Dice' cannot be converted"),
        ({"dnn_activation": "prelu"}, "lacks the tensor 'dnn.activation_layers.0.weight'"),
        ({"task": "multiclass"}, "task must be one of"),
        ({"use_FM": False}, "unknown key 'use_FM'"),
        (_with(sparse("site", combiner="sum")), "unknown key 'combiner'"),
        ({"use_fm": "false"}, "must be True or False"),
        ({"dnn_use_bn": False}, "has the tensor 'dnn.bn.0.weight'"),
        ({"dnn_hidden_units": [5]}, r"hidden layers are \[5, 3\], and its config says \[5\]"),
        ({"dnn_feature_columns": COLUMNS[1:]}, r"'dnn.linears.0.weight' has the shape \(5, 26\), where .* \(any, 25\)"),
        ({"linear_feature_columns": COLUMNS[1:]}, "'linear_model.weight' has the shape"),
        ({"linear_feature_columns": [varlen("seen", "sum")]}, "'seen' differs"),
        ({"dnn_feature_columns": COLUMNS * 2}, "two columns of one name"),
        ({"dnn_feature_columns": [], "linear_feature_columns": []}, "no columns"),
        (_with(sparse("site", 10**8)), "has the shape"),
        (_with(dense("wide", 60_000)), "more than the 1,024 fields"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(converted, changes, cause):
    with pytest.raises(pyfmrt.Error, match=cause):
        converted(config=PEER.config | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cin.conv1ds.0.weight": np.ones(3)}, "has the tensor 'cin.conv1ds.0.weight'"),
        ({"out.bias": np.array([np.nan])}, "'out.bias' is not finite"),
        ({"out.bias": np.array([1e300])}, "'out.bias' is not finite"),
        ({"out.bias": np.zeros((1, 1))}, "has the shape"),
        ({"out.bias": np.array([len], object)}, "holds 'object'"),
        ({"dnn.bn.0.running_var": -np.ones(5)}, "numbers that no model can have"),
    ],
)
def test_tensors_that_cannot_be_right_are_refused(converted, changes, cause):
    with pytest.raises(pyfmrt.ModelFileError, match=cause):
        converted(PEER._replace(tensors=PEER.tensors | changes))


def test_the_commands_refusals(save, tmp_path):
    tensors, config, out = save(PEER.npz(), "a.npz"), save(json.dumps(PEER.config), "a.json"), tmp_path / "out"
    assert "give --config" in refusal("convert", tensors, out)
    assert "b.json: it is not valid JSON" in refusal("convert", tensors, out, "--config", save("{'a': 1}", "b.json"))
    assert "No such file" in refusal("convert", tensors, out, "--config", tmp_path / "none")
    assert "would overwrite" in refusal("convert", tensors, config, "--config", config)
    assert "link = logistic" in refusal("convert", tensors, out, "--config", config, "--link", "identity")
    assert "cannot express" in refusal("convert", tensors, out, "--config", config, "--to", "xlearn")
    pyfmrt.FM().save(tmp_path / "ours")
    assert "config is for DeepCTR-Torch" in refusal("convert", tmp_path / "ours", out, "--config", config)
    assert not out.exists()
    with pytest.raises(pyfmrt.InputError, match="format must be one of"):
        export_model(pyfmrt.FM(), out, "deepctr-torch")


def test_without_torch_the_message_gives_both_ways_on(save, monkeypatch):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", b"")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pyfmrt.ModelFileError, match=r"pip install torch, or save an \.npz"):
        import_model(save(file.getvalue()), config=PEER.config)


def test_a_pt_file_gives_tensors_and_nothing_else(converted, tmp_path):
    torch = pytest.importorskip("torch")
    state, path = {name: torch.from_numpy(array) for name, array in PEER.tensors.items()}, tmp_path / "a.pt"
    torch.save(state, path)
    assert file_of(import_model(path, config=PEER.config)) == file_of(converted())
    path.write_bytes(path.read_bytes().replace(PEER.tensors["out.bias"].tobytes(), bytes(4)))
    with pytest.raises(pyfmrt.ModelFileError, match="fails its checksum"):
        import_model(path, config=PEER.config)

    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content, cause in (
        ({"out.bias": Runs()}, "state_dict"),
        (torch.nn.Linear(1, 1), "state_dict"),
        ({"model": state, "epoch": 3}, "state_dict"),
        ({"out.bias": torch.zeros(1).expand(10**12)}, "would unpack"),
    ):
        torch.save(content, path)
        with pytest.raises(pyfmrt.ModelFileError, match=cause):
            import_model(path, config=PEER.config)
    assert not (tmp_path / "ran").exists()
