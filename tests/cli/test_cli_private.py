"""`pyfmrt train --epsilon`."""

import json

import pytest

import pyfmrt
from pyfmrt.scorer import describe
from pyfmrt.storage import container
from support import logs
from support.commands import inspected, refusal, succeeds
from support.logs import as_csv, table

save = logs.save
BUDGET = ["--epsilon", 2, "--delta", 1e-5]
SMALL = [*BUDGET, "--model", "fm", "--buckets", 64, "--epochs", 1]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    save(as_csv(table()), "log.csv")
    save('{"click": 1, "site": "a"}\n{"click": 0, "site": "b", "rare": "c"}\n', "log.jsonl")
    save("1 0:1:1\n0 0:2:1 7:3:1\n", "log.ffm")
    logs.trained().save("plain")


def save_empty(path, **options):
    pyfmrt.FM(["site"], buckets=8, optimizer=pyfmrt.DPAdam(2, 1e-5, **options)).save(path)


def test_a_budget_is_all_that_it_takes(save):
    save("click,site\n" + "1,a\n0,b\n" * 2000, "big.csv")
    said = succeeds("train", "big.csv", "-o", "out", *BUDGET, "--epochs", 1).err
    assert said.endswith("spent epsilon 2, delta 1e-05\n") and "32,768 buckets" in said
    assert "rows" not in said and "loss" not in said
    assert json.loads(succeeds("eval", "out", "big.csv", "--json").out)["auc"] == 1
    assert {"privacy spent epsilon 2, delta 1e-05", "buckets 32768", "declared public nothing"} <= inspected("out")


@pytest.mark.parametrize("kind", ["fm", "deepfm"])
def test_apart_from_noised_numbers_the_header_does_not_depend_on_the_rows(save, kind):
    headers = []
    for rows in (table(), table()[:2]):
        succeeds("train", save(as_csv(rows)), "-o", "out", *SMALL, "--model", kind, "--ignore", "size")
        with open("out", "rb") as file:
            header = container.Reader(file).header
        totals = {name: value for name, value in header["totals"].items() if name not in ("bias", "running")}
        if kind == "deepfm":
            totals["network"] = totals["network"]["fields"]
        headers.append([totals, *(header[name] for name in ("settings", "fields", "features", "metadata"))])
    assert headers[0] == headers[1]


def test_what_is_declared_public_may_be_used():
    flags = [*BUDGET, "--optimizer", "dp-sgd", "--epochs", 1, "--public", "valid,ids", "--min-count", 2]
    assert "valid log loss" in succeeds("train", "log.csv", "-o", "out", "--valid", "log.csv", *flags).err
    assert {"declared public ids, valid", "buckets None"} <= inspected("out")
    assert isinstance(describe(pyfmrt.load("out")).settings.optimizer, pyfmrt.DPSGD)


def test_no_row_decides_the_decimal_mark(save):
    flags = ["train", save("click;bid\n1;0,5\n0;1,250\n"), "-o", "out", "--numeric", "bid"]
    succeeds(*flags)
    assert "line 2" in refusal(*flags, *SMALL)
    succeeds(*flags, *SMALL, "--decimal", ",")


def test_resume_fits_a_model_that_has_spent_nothing_and_then_goes_online(save):
    save_empty("out", online_share=0.25, batch_size=25)
    succeeds("train", "log.jsonl", "-o", "out", "--resume", "out", "--epochs", 1, *BUDGET)
    assert list(pyfmrt.load("out").fields) == ["site"]
    assert {"privacy budget epsilon 2, delta 1e-05", "privacy spent epsilon 1.5, delta 7.5e-06"} <= inspected("out")
    steps = describe(pyfmrt.load("out")).table.ledger.steps
    resume = ["train", save("click,site\n" + "1,a\n" * 60), "-o", "out", "--resume", "out"]
    assert "each new row once" in refusal(*resume, "--epochs", 2)
    assert "learned 50 rows online, and dropped the last 10" in succeeds(*resume).err
    assert {"online epsilon 0.5, delta 2.5e-06", f"noised steps {steps + 2}"} <= inspected("out")
    assert "batches of 25 rows, and got 1" in refusal("train", save("click,site\n1,a\n"), *resume[2:])


def test_resume_never_overspends():
    succeeds("train", "log.csv", "-o", "out", *SMALL)
    assert "spent the whole budget" in refusal("train", "log.csv", "-o", "again", "--resume", "out", *SMALL)
    succeeds("train", "log.csv", "-o", "out", *SMALL, "--online-share", 0.5)
    assert pyfmrt.load("out").privacy_spent() == (1, 5e-6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("log.csv --epsilon 1", "both --epsilon and --delta"),
        ("log.csv --optimizer dp-adam", "both --epsilon and --delta"),
        ("log.csv --public valid", "both --epsilon and --delta"),
        ("log.csv --epsilon 0 --delta 1e-6", "epsilon must be"),
        ("log.csv BUDGET --optimizer adam", "adam is not private"),
        ("log.csv BUDGET --valid log.csv", "--public valid"),
        ("log.csv BUDGET --public all", "a public input must be"),
        ("log.csv BUDGET --min-count 2", "how often ids occur"),
        ("log.csv BUDGET --ray local", "private"),
        ("log.csv log.jsonl BUDGET", "log.jsonl: in this format the rows decide"),
        ("log.ffm BUDGET", "the rows decide"),
        ("log.csv BUDGET --resume plain", "it is not private"),
        ("log.csv --resume empty --epsilon 9", "its epsilon is 2.0, not 9.0"),
        ("log.csv --resume empty --valid log.csv --public valid", "its public is ()"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, arguments, cause):
    if "--ray" in arguments:
        pytest.importorskip("ray")  # `make lowest` has a part without it
    save_empty("empty")
    assert cause in refusal("train", "-o", "out", *arguments.replace("BUDGET", "--epsilon 2 --delta 1e-5").split())
    assert not (tmp_path / "out").exists()
