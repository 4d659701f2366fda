"""No row is in two steps at the price of one, and none stands in a private model."""

import pytest

import pyfmrt
from support.commands import refusal, succeeds

ROWS = [{"site": number % 61, "ad": number % 67} for number in range(128)]
LABELS = [number % 2 for number in range(128)]


def private():
    return pyfmrt.FM(["site", "ad"], buckets=64, optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=32))


def log(path, rows):
    path.write_text("click,site,ad\n" + "".join(f"1,{row['site']},{row['ad']}\n" for row in rows))
    return path


def test_a_batch_is_taken_once_in_any_order_unless_its_rows_could_recur():
    model = private()
    model.learn_many(ROWS, LABELS)
    with pytest.raises(pyfmrt.PrivacyBudgetError, match="learned these rows already"):
        model.learn_many(ROWS[::-1], LABELS[::-1])
    for _ in range(2):
        model.learn_many(ROWS[:4] * 8, [1] * 32)
    assert model.stats()["rows"] == 192


def test_a_file_is_taken_once(tmp_path):
    first, second, model = log(tmp_path / "1.csv", ROWS[:64]), log(tmp_path / "2.csv", ROWS[64:]), private()
    for call in (model.fit, model.learn_many):
        with pytest.raises(pyfmrt.InputError, match="given twice"):
            call(pyfmrt.read([tmp_path / "*.csv", first]))
    model.learn_many(pyfmrt.read(first))
    with pytest.raises(pyfmrt.PrivacyBudgetError):
        model.learn_many(pyfmrt.read([second, first]))
    model.save(path := tmp_path / "model.fmrt")
    succeeds("train", second, "--resume", path, "-o", path)
    assert "learned it already" in refusal("train", second, "--resume", path, "-o", path)
    assert pyfmrt.load(path).stats()["rows"] == 128


def test_an_erasure_reaches_the_waiting_rows():
    model = pyfmrt.FM(["user"], optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=3, public=["ids"]))
    model.learn({"user": "alice"}, 1), model.learn({"user": "bob"}, 1)
    model.forget("user", "alice")
    model.learn({"user": "carol"}, 1)
    assert (model.n_features, model.explain({"user": "alice"})["unseen"]) == (2, ["user"])


def test_a_first_row_does_not_become_the_names_of_the_fields(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "".join(f"{'yn'[number > 0]},p{number},c{number}\n" for number in range(50))
    )
    assert "is a row of data" in refusal("train", path, "--epsilon", 1, "--delta", 1e-6, "-o", tmp_path / "m.fmrt")
