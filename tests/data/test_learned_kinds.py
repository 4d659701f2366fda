"""What a model needs to read its rows is stored as it learns them, by whatever call."""

import datetime
import json

import pandas as pd
import pytest

import pyfmrt
from pyfmrt import InputError, Replica, Runtime
from support import logs
from support.commands import refusal, succeeds
from support.helpers import bytes_of, file_of
from support.portable import PortableModel
from support.runtimes import crashed_copy

save = logs.save
VECTOR = {"site": "categorical", "taste": "vector"}
GIVEN = {"site": "a", "taste": [0.5, 1, 0]}


def reloaded(model, folder):
    model.save(folder / "saved")
    return pyfmrt.load(folder / "saved")


def switch_to(arriving, fields=("old",), **settings):
    return pyfmrt.SpaceSwitch(pyfmrt.FM(fields, **settings), ["old"], arriving)


@pytest.mark.parametrize("kind", ["categorical", "binned", "id", pyfmrt.Binned([2, 10])], ids=str)
@pytest.mark.parametrize("mark", "|,")
def test_multi_is_stored_for_every_kind_that_takes_a_list(save, tmp_path, kind, mark):
    path = save("click;sizes\n" + f"1;1{mark}30\n0;5\n" * 20)
    model = pyfmrt.FM({"sizes": kind})
    model.learn_many(pyfmrt.read(path, multi={"sizes": mark}))
    model, row = reloaded(model, tmp_path), {"sizes": f"1{mark}30"}
    expected = model.score({"sizes": [1, 30]})
    assert model.score(row) == model.score_many(pd.DataFrame([row]))[0] == expected != model.score({"sizes": 30})
    assert model.score_many(pyfmrt.read(path))[0] == expected
    assert PortableModel(file_of(model)).score(row) == pytest.approx(expected)
    assert model.fields == {"sizes": kind}
    pyfmrt.FM(model.fields).learn(row, 1)
    with Runtime(tmp_path / "state", pyfmrt.FM(["site"])) as runtime:
        runtime.add_field("sizes", model.fields["sizes"])
        runtime.learn(row, 1), runtime.flush()
        with Runtime(crashed_copy(tmp_path / "state", "copy")) as again:
            assert again.score(row) == runtime.score({"sizes": [1, 30]})


@pytest.mark.parametrize("kind", ["categorical", "binned"])
def test_a_list_has_the_files_decimal_mark_with_or_without_the_option(save, kind):
    path, model = save("click;sizes\n1;0,5|30\n0;2,5|7\n"), pyfmrt.FM({"sizes": kind})
    model.learn_many(pyfmrt.read(path, multi=["sizes"]))
    for options in ({}, {"multi": ["sizes"]}):
        assert model.score_many(pyfmrt.read(path, **options))[0] == model.score({"sizes": [0.5, 30]})
    assert model.explain({"sizes": [0.5, 30]})["unseen"] == []


def test_ids_that_are_split_are_still_addressed_by_number(save):
    model = pyfmrt.FFM({"a": "id", "b": "id"})
    model.learn_many(pyfmrt.read(save("click,a,b\n1,1|2,3\n"), multi=["a"]))
    assert model.score([(0, 1, 1), (0, 2, 1), (1, 3, 1)]) == pytest.approx(model.score({"a": "1|2", "b": 3}))


LATE = [{"site": "a"}] * 10_001 + [GIVEN]
TEACHERS = {
    "learn": lambda model, save: [model.learn(row, 1) for row in ({"site": "a"}, GIVEN)],
    "learn, from text": lambda model, save: model.learn({"taste": "0.5|1|0"}, 1),
    "a list": lambda model, save: model.learn_many(LATE, [1] * len(LATE)),
    "a table": lambda model, save: model.learn_many(pd.DataFrame(LATE), [1] * len(LATE)),
    "csv": lambda model, save: model.learn_many(
        pyfmrt.read(save("y,site,taste\n" + "1,a,\n" * 10_001 + "1,a,1|2|0\n"))
    ),
    "jsonl": lambda model, save: model.learn_many(pyfmrt.read(save(json.dumps({"y": 1, **GIVEN}))).load()),
}


@pytest.mark.filterwarnings("ignore:.*lacks the model's columns")
@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("make", [lambda: pyfmrt.FM(VECTOR), lambda: switch_to(VECTOR)], ids=["model", "switch"])
def test_the_first_vector_learned_settles_the_length(save, tmp_path, make, teacher):
    TEACHERS[teacher](model := make(), save)
    for one in (model, reloaded(model, tmp_path)):
        one.learn(GIVEN, 0)
        for call in (one.score, lambda row, one=one: one.learn(row, 1)):
            with pytest.raises(InputError, match="takes 3 numbers, not 2"):
                call({"taste": [0.5, 1]})


def test_vectors_of_two_lengths_in_one_call_change_nothing():
    before = bytes_of(model := pyfmrt.FM(VECTOR))
    with pytest.raises(InputError, match=r"row 1: .* takes 3 numbers, not 2"):
        model.learn_many([GIVEN, {"taste": [1, 2]}], [1, 0])
    assert bytes_of(model) == before


def test_a_private_model_takes_no_length_from_its_rows():
    model = pyfmrt.FM(VECTOR, buckets=64, optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=100))
    model.learn(GIVEN, 1), model.learn_many([{"taste": [1, 2]}], [0])
    assert model.fields["taste"].stored == "vector"


def test_the_length_reaches_replicas_and_survives_a_restart_and_a_rollback(tmp_path):
    with Runtime(tmp_path / "state", pyfmrt.FM(VECTOR)) as runtime:
        first = runtime.publish(feed := tmp_path / "feed")
        replica = Replica(feed)
        runtime.learn(GIVEN, 1), runtime.publish(feed), runtime.flush()
        assert replica.refresh() and replica.score(GIVEN) == runtime.score(GIVEN) != 0.5
        with Runtime(crashed_copy(tmp_path / "state", "copy")) as again:
            for one in (replica, again):
                with pytest.raises(InputError, match="takes 3 numbers"):
                    one.score({"taste": [1, 2]})
        runtime.rollback(feed, first)
        assert replica.refresh() and replica.score(GIVEN) == 0.5


def test_models_merge_whether_or_not_they_have_met_a_vector():
    base, met, other, unmet = (pyfmrt.FM(VECTOR) for _ in range(4))
    met.learn(GIVEN, 1), other.learn({"taste": [1, 2]}, 1), unmet.learn({"site": "b"}, 0)
    for models in ([met, unmet], [unmet, met]):
        assert {pyfmrt.merge(models, start).fields["taste"].stored for start in (base, None)} == {"vector of 3"}
    with pytest.raises(InputError, match="vector of 3 and also vector of 2"):
        pyfmrt.merge([met, other], base)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_switch_infers_kinds_as_a_model_does(save, tmp_path, as_file):
    rows = range(60)
    table = pd.DataFrame({"old": "a", "new": "b|c", "bid": [1 + n / 7 for n in rows], "at": "2024-03-01 09:30"})
    table = table.assign(click=[n % 2 for n in rows], request=[f"r{n}" for n in rows])
    switch = switch_to(["new"], on_unknown_field="add")
    switch.learn_many(pyfmrt.read(save(table.to_csv(index=False)), multi=["new"]) if as_file else table, "click")
    switch = reloaded(switch, tmp_path)
    assert switch.fields == {"old": "categorical", "new": "categorical", "bid": "numeric", "at": "time"}
    switch._cut_over()
    model = switch.finish()
    assert (model.score({"new": "b|c"}) == model.score({"new": ["b", "c"]})) == as_file


SPELLINGS = [
    "%d/%b/%Y:%H:%M:%S %z", "%a, %d %b %Y %H:%M:%S %z", "%A, %B %-d, %Y %-I:%M %p GMT%z", "%-d-%b-%Y %H:%M%z",
    "%d.%m.%Y %H:%M", "%-d.%-m.%Y, %-H:%M:%S", "%Y/%-m/%-d %-H:%M", "%Y.%m.%d %H:%M", "%Y-%m-%d %I:%M:%S.%f %p",
    "%a %b %e %H:%M:%S %Y", "%a %b %d %H:%M:%S UTC %Y", "%Y%m%dT%H%M%SZ", "%Y-%m-%d %H:%M:%S GMT",
]  # fmt: skip
MOMENTS = [
    datetime.datetime(2024, 1, 1, 0, 7, tzinfo=datetime.timezone.utc) + datetime.timedelta(hours=125 * n)
    for n in range(72)
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_times_in_other_spellings(save, spelling):
    zone = datetime.timezone(datetime.timedelta(hours=-5.5 if "%z" in spelling else 0))
    cells = [[n % 3 // 2, moment.astimezone(zone).strftime(spelling)] for n, moment in enumerate(MOMENTS)]
    data = pyfmrt.read(save(logs.as_csv([["click", "seen"], *cells])))
    assert data.fields == {"seen": "time"}
    (model := pyfmrt.FM(data.fields)).fit(data)
    assert model.score_many(data).tolist() == [model.score({"seen": moment}) for moment in MOMENTS]


@pytest.mark.parametrize(
    "text", ["2024.1.3", "1.2.3", "Mar 2024", "31.02.2024", "1 Mar 2024 13:00 PM", "1 Mar 2024 9:30 PST", "9:30"]
)
def test_what_is_no_time(text):
    with pytest.raises(InputError, match="is not a time"):
        pyfmrt.FM({"seen": "time"}).score({"seen": text})


@pytest.mark.parametrize("text", ["03/01/2024", "3/1/24 9:30 AM", "13-01-2024 09:30", "1-Mar-24"])
def test_the_order_of_day_and_month_is_never_guessed(save, tmp_path, text):
    path = save(f"click,seen\n1,{text}\n0,{text}\n")
    with pytest.warns(UserWarning, match="'seen' is not read as times.*like 2024-03-01"):
        assert pyfmrt.read(path).fields == {"seen": "categorical"}
    assert pyfmrt.read(path, categorical=["seen"]).fields == {"seen": "categorical"}
    for rows in (pyfmrt.read(path), pd.read_csv(path)):
        pyfmrt.FM(["seen"], on_unknown_field="add").fit(rows, "click")  # declared, so there is no warning
        with pytest.warns(UserWarning, match="'seen' is not read as times"):
            pyfmrt.FM().fit(rows, "click")
    assert "in different orders" in refusal("train", path, "--time", "seen", "-o", tmp_path / "model")


def test_score_prints_tags_as_text(save, tmp_path):
    path = save("1 'a\x1b |u x\n-1 |u y\n1 2 3 4 bad|u y\n1 2 last|u x\n", "log.vw")
    succeeds("train", path, "--skip-bad-rows", "-o", model := tmp_path / "model")
    plain, tagged = (succeeds("score", model, path, "--skip-bad-rows", *more).out for more in ([], ["--tag", "_tag"]))
    assert tagged.splitlines() == list(map("\t".join, zip(plain.split(), ["a\\x1b", "", "", "last"], strict=True)))
