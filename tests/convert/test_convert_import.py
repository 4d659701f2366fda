"""Other tools' models score and go on learning here."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyfmrt
from pyfmrt.convert import export_model
from support import logs, peer_files
from support.commands import refusal, succeeds
from support.helpers import ROOT, bytes_of, run
from support.peer_files import ODD_ROWS, generated, import_told, rows_within, told

ROWS = rows_within() + ODD_ROWS
save = logs.save


def assert_scores_as(model, peer):
    assert_allclose(model.score_many(ROWS), peer.scores(ROWS), rtol=0, atol=2e-6)


def features_of(model, tmp_path):
    export_model(model, tmp_path / "form.json")
    return json.loads((tmp_path / "form.json").read_text())["features"]


@pytest.mark.parametrize(("tool", "count"), [("libffm", 4), ("xlearn", 11), ("libfm", 2)])
def test_every_golden_case_matches_the_peers_own_predictions(shared, tmp_path, tool, count):
    folder = shared / "golden" / tool
    cases = json.loads((folder / "cases.json").read_text())
    assert len(cases) >= count
    for case in cases:
        flags = [*told(folder / case["model"]), *["--no-norm"] * (case.get("normalise") is False)]
        flags += ["--link", "probit"] * ("probit" in case["output"])
        succeeds("convert", folder / case["model"], tmp_path / "m.fmrt", *flags)
        scores = succeeds("score", tmp_path / "m.fmrt", folder / case["input"]).scores
        assert_allclose(scores, np.loadtxt(folder / case["predictions"]), rtol=0, atol=1e-5, err_msg=case["model"])


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("k", [1, 3, 4, 8, 13])
def test_libffm_in_each_layout(save, k, normalized):
    peer = generated("libffm", k, normalized=normalized)
    for data in (peer.libffm_binary(), peer.libffm_binary(sse=False), peer.libffm_text()):
        assert_scores_as(import_told(save(data)), peer)


@pytest.mark.parametrize(("normalized", "link"), [(True, "logistic"), (False, "logistic"), (True, "identity")])
@pytest.mark.parametrize(("function", "k"), [("linear", 4), ("fm", 1), ("fm", 8), ("ffm", 4), ("ffm", 7)])
def test_xlearn_from_each_optimizer_and_as_text(save, function, k, normalized, link):
    peer = generated(function, k, normalized=normalized, link=link)
    for slots in (1, 2, 3):
        assert_scores_as(import_told(save(peer.xlearn_binary(slots)), normalize=normalized), peer)
    assert_scores_as(import_told(save(peer.xlearn_text()), normalize=normalized, link=link), peer)


@pytest.mark.parametrize("function", ["fm", "ffm"])
def test_the_padding_that_ftrl_moved_counts(save, function):
    peer = generated(function, 8)
    assert_scores_as(import_told(save(peer.xlearn_binary(3, claimed_k=5))), peer)


@pytest.mark.parametrize("link", ["logistic", "probit", "identity"])
@pytest.mark.parametrize("terms", [{}, {"bias": 0}, {"linear": np.zeros(12)}, {"bias": 0, "linear": np.zeros(12)}])
def test_libfm_with_and_without_each_term(save, terms, link):
    for k in (0, 1, 5):
        peer = generated("libfm", k, link=link, **terms)
        assert_scores_as(import_told(save(peer.libfm_text()), link=link), peer)


def test_libfm_regression_is_clipped_to_the_given_range(save):
    peer = generated("libfm", link="identity")
    model = import_told(save(peer.libfm_text()), link="identity", clip=(-0.5, 0.1))
    assert_allclose(model.score_many(ROWS), peer.scores(ROWS).clip(-0.5, 0.1), atol=2e-6)


def test_models_of_many_pieces(save):
    peer = generated("ffm", 5, ids=30_000)
    rows = rows_within(ids=30_000, count=300)
    for data in (peer.xlearn_binary(), peer.xlearn_text()):
        assert_allclose(import_told(save(data)).score_many(rows), peer.scores(rows), atol=2e-6)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    ],
    ids=["crlf", "mark", "utf-16", "blank lines"],
)
def test_text_models_that_went_through_an_editor(save, resave):
    for function, form in (("libffm", "libffm_text"), ("ffm", "xlearn_text"), ("libfm", "libfm_text")):
        peer = generated(function)
        assert_scores_as(import_told(save(resave(getattr(peer, form)().decode()))), peer)


@pytest.mark.parametrize(
    ("function", "write"),
    [
        ("libffm", peer_files.Peer.libffm_binary),
        ("libffm", lambda peer: peer.libffm_binary(sse=False)),
        ("ffm", peer_files.Peer.xlearn_binary),
        ("fm", lambda peer: peer.xlearn_binary(3)),
    ],
)
def test_adagrad_sums_are_kept(save, tmp_path, function, write):
    peer = generated(function, 6)
    features = features_of(import_told(save(write(peer))), tmp_path)
    assert_allclose([feature["vector_sums"] for feature in features], peer.sums, rtol=1e-6)
    if function != "libffm":
        assert_allclose([feature["linear_sum"] for feature in features], peer.sums[:, 0, 0], rtol=1e-6)


def test_the_next_step_is_the_one_libffm_would_take(save, tmp_path):
    peer, row = generated("libffm"), [(0, 1, 1.0), (1, 2, 1.0)]
    model = import_told(save(peer.libffm_binary()))
    model.learn(row, 1)
    gradient = (peer.scores([row])[0] - 1) / 2 * peer.vectors[2, 0] + 2e-5 * peer.vectors[1, 1]
    expected = peer.vectors[1, 1] - 0.2 * gradient / np.sqrt(peer.sums[1, 1] + gradient**2)
    assert_allclose(features_of(model, tmp_path)[1]["vectors"][1], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("function", "form"), [("libffm", "libffm_text"), ("fm", "xlearn_binary"), ("libfm", "libfm_text")]
)
def test_it_goes_on_learning_and_takes_new_ids(save, function, form):
    model = import_told(save(getattr(generated(function), form)()))
    liked, disliked = [(0, 1, 1.0), (1, 2**40, 1.0)], [(0, 1, 1.0), (1, 2**41, 1.0)]
    assert model.score(liked) == model.score(disliked)
    model.learn_many([liked, disliked] * 100, [1, 0] * 100)
    assert model.n_features == 14
    assert model.score(liked) > model.score(disliked) + 0.1


@pytest.mark.parametrize(("function", "form"), [("libffm", "libffm_binary"), ("fm", "xlearn_binary")])
def test_with_names_it_takes_named_rows_files_and_new_fields(save, tmp_path, function, form):
    peer = generated(function)
    succeeds("convert", save(getattr(peer, form)()), tmp_path / "m.fmrt", "--norm", "--fields", "site, ad,user")
    model, row = pyfmrt.load(tmp_path / "m.fmrt"), {"site": 1, "ad": "5", "user": 7}
    expected = pytest.approx(peer.scores([[(0, 1, 1), (1, 5, 1), (2, 7, 1)]])[0], abs=1e-6)
    assert model.score(row) == expected
    (tmp_path / "log.csv").write_text("User,site,ad\n7,1,5.0\n")
    assert succeeds("score", tmp_path / "m.fmrt", tmp_path / "log.csv").scores[0] == expected
    model.add_field("topic")
    assert model.score({**row, "topic": "golf"}) == expected
    model.learn_many([{**row, "topic": "golf", "os": "x"}, {**row, "topic": "chess", "os": "x"}] * 100, [1, 0] * 100)
    assert model.score({**row, "topic": "golf"}) > model.score({**row, "topic": "chess"}) + 0.1
    assert model.fields == {"site": "id", "ad": "id", "user": "id", "topic": "categorical", "os": "categorical"}


def test_what_decides_the_scores_is_never_assumed(save, tmp_path):
    out, fm = tmp_path / "m.fmrt", generated("fm")
    for data, flags, lacking in (
        (generated("libfm").libfm_text(), [], "its link"),
        (fm.xlearn_text(), ["--norm"], "its link"),
        (fm.xlearn_text(), ["--link", "identity"], "whether rows are normalised"),
        (fm.xlearn_binary(), [], "whether rows are normalised"),
    ):
        assert f"does not record {lacking}" in refusal("convert", save(data), out, *flags) and not out.exists()
    succeeds("convert", save(generated("linear").xlearn_binary()), out)


def test_what_was_assumed_is_printed_and_stored(save, tmp_path):
    source, out = save(generated("fm", 5).xlearn_text()), tmp_path / "m.fmrt"
    said = succeeds("convert", source, out, *told(source)).err
    assert "ftrl" in said and len(pyfmrt.load(out).metadata["pyfmrt.converted"]["assumed"]) == said.count("assumed:")


def test_the_command_the_tool_and_the_call_give_the_same_bytes(save, tmp_path):
    source = save(generated("ffm").xlearn_text())
    succeeds("convert", source, tmp_path / "command", "--no-norm", "--link=logistic")
    assert (
        run(
            ROOT / "tools" / "convert", "-", tmp_path / "tool", "--no-norm", "--link=logistic", stdin=source.read_text()
        ).returncode
        == 0
    )
    import_told(source, "xlearn", normalize=False).save(tmp_path / "call")
    assert len({(tmp_path / name).read_bytes() for name in ("command", "tool", "call")}) == 1


def test_the_rates_to_go_on_with_can_be_given(save, tmp_path):
    source = save(generated("ffm").xlearn_binary())
    rates = {"learning_rate": 0, "factor_rate": 0, "l2": 0, "factor_l2": 0}
    succeeds("convert", source, tmp_path / "m", "--norm", *(f"--{name.replace('_', '-')}=0" for name in rates))
    model = import_told(source, optimizer=pyfmrt.AdaGrad(**rates))
    assert bytes_of(model) == bytes_of(pyfmrt.load(tmp_path / "m"))
    before = model.score_many(rows_within())
    model.learn_many(rows_within(), [1] * 40)
    assert_array_equal(model.score_many(rows_within()), before)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-norm"], "normalize = True"),
        (["--link", "probit"], "link = logistic"),
        (["--from", "xlearn"], "its format is libffm"),
        (["--fields", "a,b"], "3 numbered fields, and --fields names 2"),
        (["--fields", "a,b,a"], "already a field 'a'"),
        (["--fields", "a,,b"], "not empty"),
        (["--clip", "0", "1"], "clip is for regression"),
        (["--factor-rate", "-1"], "factor_rate"),
        (["--to", "libffm", "--dtype", "int8"], "dtype is for pyfmrt and json"),
        (["--to", "vw"], "invalid choice"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(save, tmp_path, flags, cause):
    assert cause in refusal("convert", save(generated("libffm").libffm_binary()), tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [{"fields": "abc"}, {"normalize": 0}, {"link": "log"}, {"optimizer": pyfmrt.SGD()}, {"format": "vw"}, {"clip": 3}],
)
def test_bad_arguments_from_python(save, options):
    with pytest.raises(pyfmrt.InputError, match=next(iter(options))):
        import_told(save(generated("libfm").libfm_text()), **options)


def test_train_resumes_a_converted_model(save, tmp_path):
    model, log = tmp_path / "m.fmrt", save("1 0:1:1 1:500:1\n0 0:2:1 3:501:1\n", "today.ffm")
    succeeds("convert", save(generated("libffm").libffm_binary()), model)
    before = succeeds("score", model, log).scores
    succeeds("train", log, "--resume", model, "-o", model, "--epochs", 30)
    after = succeeds("score", model, log).scores
    assert after[0] > before[0] and after[1] < before[1]
    assert (pyfmrt.load(model).n_features, len(pyfmrt.load(model).fields)) == (14, 4)
