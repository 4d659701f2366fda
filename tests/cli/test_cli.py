"""The commands train, score, eval and inspect."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyfmrt
from support import logs
from support.commands import command, inspected, refusal, succeeds
from support.helpers import ROOT, bytes_of, run_cli
from support.logs import FIELDS, KINDS, LABELS, ROWS, as_csv, table

save = logs.save
MODEL = logs.trained()
KIND_FLAGS = ["--numeric", "bid", "--binned", "age"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    save(as_csv(table()), "log.csv")
    MODEL.save("m.fmrt")


def started(*arguments, **streams):
    command_line = [sys.executable, "-m", "pyfmrt", *arguments]
    return subprocess.Popen(command_line, env={**os.environ, "PYTHONPATH": str(ROOT)}, **streams)


@pytest.mark.parametrize(
    ("flags", "make"),
    [
        ("", lambda: pyfmrt.FFM(FIELDS)),
        ("--model fm -k 3 --normalize --seed 5", lambda: pyfmrt.FM(FIELDS, k=3, normalize=True, seed=5)),
        ("--task regression --min-count 2", lambda: pyfmrt.FFM(FIELDS, task="regression", min_count=2)),
        ("--negative-rate 0.1 --max-features 15", lambda: pyfmrt.FFM(FIELDS, negative_rate=0.1, max_features=15)),
        ("--model deepfm", lambda: pyfmrt.DeepFM(FIELDS)),
        (
            "--model deepfm --hidden 8,4,2 --buckets 50 --optimizer adam --network-rate 0.01",
            lambda: pyfmrt.DeepFM(FIELDS, hidden=(8, 4, 2), buckets=50, optimizer=pyfmrt.Adam(network_rate=0.01)),
        ),
        ("--optimizer sgd --l2 0.5", lambda: pyfmrt.FFM(FIELDS, optimizer=pyfmrt.SGD(l2=0.5))),
    ],
)
def test_train_writes_the_model_that_fit_gives(flags, make):
    result = succeeds("train", "log.csv", "-o", "out", "--epochs", 2, *KIND_FLAGS, *flags.split())
    model = make()
    model.fit(pyfmrt.read("log.csv", **KINDS), epochs=2)
    assert bytes_of(pyfmrt.load("out")) == bytes_of(model)
    assert result.out == ""
    said = [line.split(":")[0] for line in result.err.splitlines()]
    assert said == ["categorical", "numeric", "binned", "epoch 1", "epoch 2", "wrote out"]


def test_train_stops_early_and_keeps_the_best_epoch(save):
    save("y,a\n" + "1,x\n0,z\n" * 20, "train")
    save("y,a\n0,x\n1,z\n", "valid")
    said = succeeds("train", "train", "--valid", "valid", "-o", "out").err
    assert said.count("valid log loss") == 3
    assert "wrote out: epoch 1," in said
    assert pyfmrt.load("out").stats()["rows"] == 40


def test_libsvm_gets_an_fm(save):
    succeeds("train", save("1 3:1 5:1\n0 3:1 6:1\n"), "-o", "out", "--threads", 2)
    assert isinstance(pyfmrt.load("out"), pyfmrt.FM)


@pytest.mark.parametrize("flags", ["-k 2", "--model deepfm --hidden 4,2 --buckets 64 --optimizer adam"])
def test_resuming_is_as_never_stopping(flags):
    train = ["train", "log.csv", *KIND_FLAGS, *flags.split()]
    succeeds(*train, "-o", "whole", "--epochs", 2)
    succeeds(*train, "-o", "halves")
    succeeds(*train, "-o", "halves", "--resume", "halves")
    assert bytes_of(pyfmrt.load("halves")) == bytes_of(pyfmrt.load("whole"))


def test_the_column_options_are_kept_in_the_model(save):
    save("won,id,tags,w\n1,r1,a;b,3\n0,r2,c,1\n", "train")
    save("won,tags\n1,a;b\n", "valid")
    flags = ["--label", "won", "--ignore", "id", "--weight", "w", "--multi", "tags", "--multi-separator", ";"]
    succeeds("train", "train", "--valid", "valid", "--epochs", 1, "-o", "out", *flags)
    expected = pyfmrt.load("out").score_many([{"tags": ["a", "b"]}, {"tags": "c"}])
    for path in ("train", save("tags,id\nb;a,r1\nc,r2\n")):
        result = succeeds("score", "out", path)
        assert_allclose(result.scores, expected, rtol=1e-8)
        assert result.err == ""
    assert json.loads(succeeds("eval", "out", "train", "--json").out)["mean_label"] == 0.75


def test_a_file_without_a_header_is_refused_whatever_the_options(save):
    save("won,a\n1,5\n0,6\n", "train")
    save("1,5\n0,6\n", "bare")
    assert "bare, line 1: this holds only numbers" in refusal("train", "train", "--label=won", "--valid=bare", "-oout")
    succeeds("train", "train", "--label", "won", "-o", "out")
    assert "bare, line 1: this holds only numbers" in refusal("score", "out", "bare")


def test_score_prints_a_line_for_each_row_with_or_without_labels(save):
    expected = MODEL.score_many(ROWS)
    unlabelled = save(as_csv(table(labelled=False)))
    result = succeeds("score", "m.fmrt", "log.csv", unlabelled, "--threads", 2)
    assert_allclose(result.scores, np.tile(expected, 2), rtol=1e-8)
    assert result.err == ""
    raw = succeeds("score", "m.fmrt", "log.csv", "--raw").scores
    assert_allclose(raw, [MODEL.score(row, raw=True) for row in ROWS], rtol=1e-8)


@pytest.mark.slow
def test_standard_input_in_a_process_of_its_own():
    result = run_cli("score", "m.fmrt", "-", stdin=as_csv(table()), env={"PYTHONUTF8": "1"})
    assert (result.returncode, result.stdout, result.stderr) == (0, command("score", "m.fmrt", "log.csv").out, "")
    failed = run_cli("score", "m.fmrt", "-", stdin="site,ad id,size,bid,age\na,1,1,x,1\n")
    assert (failed.returncode, failed.stderr) == (
        1,
        "pyfmrt: standard input, line 2: field 'bid': 'x' is not a number\n",
    )


def test_a_skipped_row_keeps_its_line_among_the_scores(save):
    lines = table()
    path = save(as_csv([lines[0], ["bad"], lines[1], ["bad"], lines[2], ["bad"]]))
    result = succeeds("score", "m.fmrt", path, "--skip-bad-rows")
    assert_array_equal(np.isnan(result.scores), [True, False, True, False, True])
    assert_allclose(result.scores[1::2], MODEL.score_many(ROWS[:2]), rtol=1e-8)
    assert result.err.startswith("warning: skipped 3 bad rows of 5: ")
    assert succeeds("train", path, "-o", "out", "--epochs", 3, "--skip-bad-rows").err.count("skipped 3") == 1


def test_warnings_about_columns_are_one_line_each(save):
    said = succeeds("score", "m.fmrt", save("site,bid,age,size\nespn,1,1,0.5\n", "few")).err
    assert said == f"warning: {os.path.abspath('few')}: it lacks the model's columns 'ad id'\n"
    lines = table()
    for line in lines[1:]:
        line[3] = f"{line[3]} in"
    said = succeeds("eval", "m.fmrt", save(as_csv(lines))).err
    assert said.count("\n") == 1
    assert "the model knows none of the first values of 'size':" in said


def test_eval_prints_what_evaluate_gives(save):
    expected = pyfmrt.evaluate(MODEL, ROWS, LABELS)
    assert json.loads(succeeds("eval", "m.fmrt", "log.csv", "--json").out) == expected
    printed = dict(line.split() for line in succeeds("eval", "m.fmrt", "log.csv").out.splitlines())
    assert {name: float(value) for name, value in printed.items()} == pytest.approx(expected, abs=1e-6)
    one_row = save(as_csv(table()[:2]))
    assert ["auc", "undefined"] in map(str.split, succeeds("eval", "m.fmrt", one_row).out.splitlines())
    pyfmrt.FM(FIELDS, task="regression").save("regression")
    rmse = json.loads(succeeds("eval", "regression", "log.csv", "--json").out)["rmse"]
    assert rmse == pytest.approx(np.mean(LABELS) ** 0.5)


def test_inspect_shows_the_file_and_keeps_names_as_text():
    model = pyfmrt.FFM({"site": "categorical", "a\n\x1b[2J": "numeric"}, k=3)
    model.learn_many([{"site": "a"}, {"site": "b"}], [1, 0])
    model.metadata["owner"] = "ads"
    model.freeze("int8").save("out")
    assert {
        "model FFM, k = 3, binary",
        "weights int8, frozen",
        "features 2",
        "rows learned 2",
        "metadata owner ads",
        "site categorical, 2 ids",
        "a\\n\\x1b[2J numeric, 0 ids",
    } <= inspected("out")


def test_inspect_shows_a_network_and_buckets():
    succeeds("train", "log.csv", "-o", "out", "--model", "deepfm", "-k", 2, "--hidden", "3,2", "--buckets", 7)
    weights = len(FIELDS) * 2 * 3 + 3 + 3 * 2 + 2 + 2
    expected = {
        "model DeepFM, k = 2, binary",
        f"network hidden 3, 2; {weights} weights",
        "buckets 7",
        "site categorical",
    }
    assert expected <= inspected("out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required"),
        ("train log.csv", "required: -o"),
        ("train log.csv -o out --epoch 2", "unrecognized"),
        ("train none.csv -o out", "none.csv: No such file"),
        ("train bad.csv -o out", "bad.csv, line 3: the label 'x'"),
        ("train log.csv -o out --valid bad.csv", "bad.csv: it has none of the model's columns"),
        ("train header.csv -o out", "no rows to learn from"),
        ("train labels.csv -o out", "no features to learn from"),
        ("train m.fmrt -o out", "not a text file"),
        ("train log.csv -o out --label won", "label names 'won'"),
        ("train log.csv -o out --numeric site", "log.csv, line 2: field 'site'"),
        ("train log.csv -o out --format libffm", "log.csv, line 1: "),
        ("train log.csv -o out -k -1", "k must be"),
        ("train log.csv -o out --hidden 8", "--hidden needs --model deepfm"),
        ("train log.csv -o out --model deepfm --hidden 8x4", "not whole numbers"),
        ("train log.csv -o out --model deepfm --hidden ,", "1 to 8 layers"),
        ("train log.csv -o out --buckets 0", "buckets must be"),
        ("train log.csv -o out --resume m.fmrt --hidden 8", "its hidden is None"),
        ("train log.csv -o out --epochs 0", "epochs must be"),
        ("train log.csv -o out --threads 0", "threads must be"),
        ("train log.csv -o out --learning-rate nan", "learning_rate must be"),
        ("train log.csv -o log.csv", "would overwrite the input"),
        ("train log.csv -o none/out", "folder does not exist"),
        ("train log.csv -o .", "not a regular file"),
        ("train log.csv -o out --resume m.fmrt -k 9", "its k is 2, not 9"),
        ("train log.csv -o out --resume m.fmrt --numeric AGE", "'age' is binned, not numeric"),
        ("train log.csv -o out --resume frozen.fmrt", "only scores"),
        ("score none.fmrt log.csv", "none.fmrt: No such file"),
        ("score log.csv m.fmrt", "log.csv: this is not a pyfmrt model"),
        ("score m.fmrt bad.csv", "none of the model's columns"),
        ("score m.fmrt log.csv --threads 0", "threads must be"),
        ("eval m.fmrt unlabelled.csv", "there is no label column"),
        ("eval cut.fmrt log.csv", "cut.fmrt: it is cut short"),
        ("inspect cut.fmrt", "cut.fmrt: it is cut short"),
        ("inspect .", "is no feed"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(save, tmp_path, arguments, cause):
    texts = {"bad": "y,a\n1,x\nx,x\n", "header": "y,a\n", "labels": "y\n1\n", "unlabelled": as_csv(table(False))}
    for name, text in texts.items():
        save(text, f"{name}.csv")
    save((tmp_path / "m.fmrt").read_bytes()[:-9], "cut.fmrt")
    MODEL.freeze().save("frozen.fmrt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in refusal(*arguments.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["train", "score", "eval", "inspect", "convert"])
def test_help(name):
    assert succeeds(name, "--help").out.startswith(f"usage: pyfmrt {name}")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["train log.csv -o out", "score m.fmrt log.csv", "eval m.fmrt log.csv"])
def test_the_progress_bar_is_drawn_on_a_terminal_only(arguments):
    reader, terminal = pytest.importorskip("pty").openpty()
    with started(*arguments.split(), stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while part := os.read(reader, 4096):
                shown += part
        os.close(reader)
        printed = process.stdout.read().decode()
    assert b"#] 100%  60 rows" in shown
    piped = succeeds(*arguments.split())
    assert printed == piped.out
    assert not {"\r", "#"} & set(piped.err)


def test_a_closed_pipe_ends_score_quietly(save):
    lines = table()
    path = save(as_csv([lines[0], *lines[1:] * 500]))
    with started("score", "m.fmrt", path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_one_line():
    with (
        open("/dev/full", "w") as full,
        started("score", "m.fmrt", "log.csv", stdout=full, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr.read() == b"pyfmrt: [Errno 28] No space left on device\n"
    assert process.returncode == 1


def test_convert_does_not_overwrite_a_log(tmp_path):
    MODEL.save(tmp_path / "model.fmrt")
    (tmp_path / "log.csv").write_text("label,site\n1,a\n")
    assert "is no model" in refusal("convert", tmp_path / "model.fmrt", tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text() == "label,site\n1,a\n"


@pytest.mark.parametrize("name", ["day-1.csv", "day-1.txt", "part-00000"])
def test_train_does_not_overwrite_a_log(tmp_path, name):
    for log in (name, "day-2.csv"):
        (tmp_path / log).write_text("label,site\n1,a\n0,b\n")
    (tmp_path / "link.fmrt").hardlink_to(tmp_path / name)
    assert "is no model" in refusal("train", "-o", tmp_path / name, tmp_path / "day-2.csv")
    assert "would overwrite the input" in refusal("train", tmp_path / name, "-o", tmp_path / "link.fmrt")
    assert (tmp_path / name).read_text() == "label,site\n1,a\n0,b\n"


def test_an_outcome_log_serves_a_model_whose_first_log_named_its_label_and_weight_otherwise(save):
    save("won,cost,ad\n1,2,nike\n0,1,puma\n", "first.csv")
    succeeds("train", "first.csv", "--label", "won", "--weight", "cost", "-o", "first.fmrt")
    rows, labels, weights = [{"ad": "nike"}, {"ad": "puma"}], [1, 0], [3, 1]
    with pyfmrt.Runtime("state", pyfmrt.load("first.fmrt"), outcomes="outcomes") as runtime:
        for row, label, weight in zip(rows, labels, weights, strict=True):
            runtime.learn(row, label, weight)
    assert json.loads(succeeds("eval", "first.fmrt", "outcomes", "--json").out)["mean_label"] == 0.75
    succeeds("train", "outcomes", "--resume", "first.fmrt", "-o", "new.fmrt")
    expected = pyfmrt.load("first.fmrt")
    expected.fit(rows, labels, weights)
    assert_allclose(pyfmrt.load("new.fmrt").score_many(rows), expected.score_many(rows), atol=1e-3)


def test_a_wide_logs_last_column_is_offered_as_its_label(save):
    save(",".join([*(f"c{number}" for number in range(39)), "won"]) + "\n" + ",".join("1" * 40) + "\n", "wide.csv")
    assert "'c38', 'won'" in refusal("train", "wide.csv", "-o", "new.fmrt")
