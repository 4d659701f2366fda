"""`pyfmrt eval --plot`."""

import json
import pickle
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

import pyfmrt
from pyfmrt.cli import main, plot
from pyfmrt.data.generated import FIELDS, AdLog
from support.helpers import bytes_of, run_python

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("test.csv", "w") as file:
        AdLog().write_csv(file, 3000, 5000)
    model = pyfmrt.FFM(FIELDS)
    model.learn_many(*AdLog().rows(5000))
    model.save("ctr.fmrt")
    return tmp_path


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")])
def test_the_name_sets_the_format_and_the_metrics_are_still_printed(folder, capsys, name, start):
    assert main(["eval", "ctr.fmrt", "test.csv", "--json", "--plot", name]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 3000
    assert (folder / name).read_bytes().startswith(start)


@pytest.mark.parametrize(("task", "loss"), [("binary", "logloss"), ("regression", "rmse")])
@pytest.mark.parametrize("kind", [pyfmrt.FM, partial(pyfmrt.DeepFM, buckets=999, optimizer=pyfmrt.Adam())])
def test_the_curves_end_at_the_losses_and_the_model_is_left_alone(kind, task, loss):
    model, data = kind(FIELDS, task=task), pyfmrt.read("test.csv")
    model.learn_many(*AdLog().rows(5000))
    before = bytes_of(model)
    saved, learning = (line.get_xydata()[-1] for line in plot.chart("m", model, data).axes[1].lines)
    scores, labels = kind(FIELDS, task=task).learn_many(data), data.labels
    assert saved == pytest.approx([3000, pyfmrt.evaluate(model, data)[loss]])
    if task == "binary":
        assert learning[1] == pytest.approx(-np.log(np.where(labels, scores, 1 - scores)).mean())
    else:
        assert learning[1] == pytest.approx(np.sqrt(np.square(scores - labels).mean()))
    assert bytes_of(model) == before


def test_calibration_is_the_weighted_click_rate_of_each_bin(folder):
    (folder / "rows.csv").write_text("click,site,w\n" + "-1,a,3\n1,a,1\n1,b,1\n-1,b,1\n1,c,0\n" * 100)
    data, model = pyfmrt.read("rows.csv", weight="w"), pyfmrt.FM(["site"])
    model.fit(data)
    points = plot.chart("m", model, data).axes[0].lines[0].get_xydata()
    assert points == pytest.approx(np.array([[model.score({"site": "a"}), 0.25], [model.score({"site": "b"}), 0.5]]))


def test_many_blocks_take_bounded_memory_and_give_what_all_the_rows_would():
    random, calibration, running = np.random.default_rng(0), plot._Calibration(), plot._RunningLoss(False)
    scores = 1e6 + np.sort(random.random(200_000))  # in order, so that early blocks say little of later ones
    labels, weights = scores + random.normal(size=len(scores)), random.random(len(scores))
    for part in np.split(np.stack([scores, labels, weights]), 40, axis=1):
        calibration.add(*part), running.add(*part)
    assert len(pickle.dumps([calibration, running])) < 300_000
    s, y, w = (column.reshape(20, -1) for column in (scores - 1e6, labels - 1e6, weights))
    means = np.average(y, 1, w)
    predicted, observed, errors = calibration.bins()
    assert predicted - 1e6 == pytest.approx(np.average(s, 1, w), abs=1e-3)
    assert observed - 1e6 == pytest.approx(means, abs=3e-3)
    assert errors == pytest.approx(np.linalg.norm(w * (y - means[:, None]), axis=1) / w.sum(axis=1), rel=0.01)
    rows, losses = running.curve()
    exact = np.sqrt(np.cumsum(weights * np.square(scores - labels)) / np.cumsum(weights))
    assert len(rows) > 150 and losses == pytest.approx(exact[rows.astype(int) - 1])


def test_a_switch_and_a_single_row_can_be_drawn(folder):
    pyfmrt.SpaceSwitch(pyfmrt.load("ctr.fmrt"), retiring=["user"], arriving=["topic"]).save("switch.fmrt")
    header, row, *_ = (folder / "test.csv").read_text().splitlines()
    (folder / "one.csv").write_text(f"{header},topic\n{row},golf\n")
    assert main(["eval", "switch.fmrt", "one.csv", "--plot", "a.png"]) == 0
    assert (folder / "a.png").stat().st_size > 10_000


def test_a_private_model_has_only_its_own_curve():
    model = pyfmrt.FM(FIELDS, buckets=64, optimizer=pyfmrt.DPAdam(3, 1e-6))
    (curve,) = plot.chart("m", model, pyfmrt.read("test.csv")).axes[1].lines
    assert (curve.get_label(), model.privacy_spent()) == ("this model, as saved", (0, 0))


def test_the_models_name_stays_text(folder):
    name = "$\\nosuch{$ <b>&--\x1b.fmrt"
    (folder / "ctr.fmrt").rename(name)
    assert main(["eval", name, "test.csv", "--plot", "a.svg"]) == 0
    assert "b" not in {element.tag.rpartition("}")[2] for element in ElementTree.parse("a.svg").iter()}
    title = plot.chart(name, pyfmrt.load(name), pyfmrt.read("test.csv")).texts[0].get_text()
    assert title == "$\\nosuch{$ <b>&--\\x1b.fmrt on 3,000 rows"


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [("test.csv", "a.csv", "ends in .png"), ("test.csv", "no/a.png", "folder"), ("empty.csv", "a.png", "no rows")],
)
def test_what_cannot_be_drawn_is_refused(folder, capsys, data, name, message):
    (folder / "empty.csv").write_text(",".join(["click", *FIELDS]) + "\n")
    assert main(["eval", "ctr.fmrt", data, "--plot", name]) == 1
    assert message in capsys.readouterr().err
    assert not (folder / name).exists()


def test_without_matplotlib_the_line_that_installs_it_comes_first():
    code = """
        import sys
        sys.modules["matplotlib"], sys.stderr = None, sys.stdout
        from pyfmrt.cli import main
        print(main(["eval", "ctr.fmrt", "test.csv", "--plot", "a.png"]))
    """
    message, status = run_python(code).splitlines()
    assert message.endswith('pip install ".[plot]"') and status == "1"
