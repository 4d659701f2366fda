"""A request that means other fields than the model would read is refused, and not scored by the bias."""

import pytest

import pyfmrt

pytestmark = pytest.mark.filterwarnings("ignore:the model has no field")
CALLS = {
    "score": lambda model, row: model.score(row),
    "score_many": lambda model, row: model.score_many([row, row])[0],
    "explain": lambda model, row: model.explain(row)["raw"],
    "context": lambda model, row: model.score_candidates(row, [{}])[0],
}


def trained(*fields, **options):
    model = pyfmrt.FFM(*fields, **options)
    model.learn({"Site": "espn", "Ad ID": "nike"}, 1)
    return model


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_names_that_match_nothing_or_are_misspelt_are_refused(call):
    switch = pyfmrt.SpaceSwitch(trained(["Site", "Ad ID"]), ["Site"], ["domain"])
    for model in (trained(["Site", "Ad ID"]), switch):
        for _ in range(2):
            with pytest.raises(pyfmrt.InputError, match="'ad_id': it is spelled 'Ad ID'"):
                call(model, {"Site": "espn", "ad_id": "nike"})
            with pytest.raises(pyfmrt.InputError, match="nor any of the others"):
                call(model, {"publisher": "espn"})
        assert call(model, {"Site": None, "publisher": "espn"}) == call(model, {})
        assert call(model, {"Site": "espn", "site": 1}) == call(model, {"Site": "espn"})
    ignoring = trained(["Site", "Ad ID"], on_unknown_field="ignore")
    assert call(ignoring, {"site": "espn"}) == call(ignoring, {})


def test_misspelt_candidates_are_refused():
    with pytest.raises(pyfmrt.InputError, match="it is spelled 'Ad ID'"):
        trained(["Site", "Ad ID"]).score_candidates({"Site": "espn"}, [{"ad_id": "nike"}])


def test_a_model_that_adds_fields_scores_new_names_but_not_its_own_in_another_spelling():
    assert trained().score({"site": "espn", "word": 1}) == trained().score({})
    with pytest.raises(pyfmrt.InputError, match="it is spelled"):
        trained().score({"site": "espn", "ad_id": "nike"})


@pytest.mark.parametrize("row", [{"Site": "espn", "ad": "a"}, {"publisher": "espn"}])
def test_learning_refuses_the_same_rows_and_changes_nothing(row, tmp_path):
    model, switch = pyfmrt.FM(["site", "ad"]), pyfmrt.SpaceSwitch(pyfmrt.FM(["site", "ad"]), ["ad"], ["creative"])
    with pyfmrt.Runtime(tmp_path, model) as runtime:
        calls = [lambda own=own: own.learn(row, 1) for own in (model, switch, runtime)]
        calls += [
            lambda call=call: call([row] * 3, [1, 0, 0]) for call in (model.learn_many, model.fit, switch.learn_many)
        ]
        for call in calls:
            with pytest.raises(pyfmrt.InputError, match="the model has no field"):
                call()
        assert [own.stats()["rows"] for own in (model, switch, runtime)] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:the model has no field")
def test_a_journal_replays_a_misnamed_row_that_was_once_taken(tmp_path):
    with pyfmrt.Runtime(tmp_path, pyfmrt.FM(["site", "ad"])) as runtime:
        runtime.learn({"site": "espn", "Site": "espn"}, 1)  # warned about, and not checked again
        runtime.checkpoint()
        runtime.learn({"Site": "espn", "ad": "a"}, 1)
    with pyfmrt.Runtime(tmp_path) as runtime:
        assert runtime.stats()["rows"] == 2
