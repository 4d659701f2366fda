"""A switch on a private model: the ledger comes through whole, and private rows reach nothing but noised steps."""

import copy
import pickle

import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, SpaceSwitch
from pyfmrt.privacy import randomness
from pyfmrt.scorer import describe
from support.helpers import bytes_of
from support.switches import ARRIVING, KINDS, RETIRING, both_spaces, without

VOCABULARY = {"cookie": range(30), "ad": range(6), "tags": range(5), "visits": range(16)}
IDS = {"buckets": {"buckets": 4096}, "vocabulary": {"vocabulary": VOCABULARY}, "public": {}}


def private(kind="fm", ids="buckets", optimizer=pyfmrt.DPAdam, public=("overlap",), **options):
    public = [*public, *["ids"] * (ids == "public")]
    return KINDS[kind](optimizer=optimizer(3, 1e-6, batch_size=50, public=public, **options), **IDS[ids])


def old_rows(count, seed):
    rows, labels = both_spaces(count, seed)
    return without(rows, ARRIVING), labels


def test_without_a_public_overlap_it_is_refused_and_the_model_stays_free():
    model = private(public=())
    model.learn_many(*old_rows(70, 1))
    before = bytes_of(model)
    with pytest.raises(InputError, match=r'public=\["overlap"\].*add_field and remove_field'):
        SpaceSwitch(model, RETIRING, ARRIVING)
    assert bytes_of(model) == before
    model.learn_many(*old_rows(30, 2))
    assert describe(model).table.ledger.steps == 2


def test_a_model_with_no_budget_left_is_refused():
    model = private()
    describe(model).table.ledger = describe(model).table.ledger._replace(fit_share=1.0, fit_noise=1.0)
    with pytest.raises(pyfmrt.PrivacyBudgetError, match="online_share"):
        SpaceSwitch(model, RETIRING, ARRIVING)
    model.add_field("login")


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("optimizer", [pyfmrt.DPAdam, pyfmrt.DPSGD])
def test_the_ledger_is_that_of_an_unbroken_run(tmp_path, optimizer, ids):
    unbroken, model = (private("fm", ids, optimizer, online_share=0.25) for _ in range(2))
    for each in (unbroken, model):
        describe(each).table.ledger = describe(each).table.ledger._replace(
            fit_share=0.75, fit_noise=1.0
        )  # as a fit leaves it
    unbroken.learn_many(*old_rows(1000, 1))
    model.learn_many(*old_rows(500, 1))
    assert model.privacy_spent() == model.privacy_spent() == (3, 1e-6)
    switch = SpaceSwitch(pickle.loads(bytes_of(model)), RETIRING, ARRIVING)
    for change in (SpaceSwitch.cut_over, SpaceSwitch.finish):
        switch.learn_many(*both_spaces(200, 2))
        switch.save(tmp_path / "switch.fmrt")
        switch = pyfmrt.load(tmp_path / "switch.fmrt")
        assert switch.privacy_spent() == switch.freeze().privacy_spent() == unbroken.privacy_spent()
        model = change(switch)
    rows, labels = both_spaces(100, 3)
    model.learn_many(without(rows, RETIRING), labels)
    assert describe(model).table.ledger == describe(unbroken).table.ledger
    assert describe(model).settings == describe(unbroken).settings
    with pytest.raises(pyfmrt.PrivacyBudgetError):
        model.fit(without(rows, RETIRING), labels)


@pytest.mark.parametrize("ids", ["buckets", "vocabulary"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_the_noised_sums_held_fixed_private_rows_change_no_byte(monkeypatch, kind, ids):
    def files(seed):
        noise = np.random.default_rng(0)
        monkeypatch.setattr(randomness, "noised", lambda sums, size: noise.normal(0, size, len(sums)).astype("f4"))
        rows, labels = both_spaces(130, seed, cookies=40 * seed)
        model = private(kind, ids)
        model.learn_many(without(rows, ARRIVING), labels)
        switch = SpaceSwitch(model, RETIRING, ARRIVING, "select")
        switch.learn_many(*both_spaces(250, seed=9))  # the public rows
        for number, space in enumerate((RETIRING, ARRIVING), 1):
            rows, labels = both_spaces(130, seed + 10 * number, cookies=40 * seed)
            switch.learn_many(without(rows, space), labels, weights=np.arange(130) % (1 + seed))
        yield bytes_of(switch)
        switch.cut_over()
        switch.learn_many(rows, labels)
        yield bytes_of(switch), switch.stats(), switch.weights
        yield bytes_of(switch.finish())

    assert list(files(1)) == list(files(2))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_recovers_the_retired_fields_and_learns_on_by_batches(kind, ids):
    model = private(kind, ids)
    model.learn_many(*old_rows(2000, 1))
    switch, (rows, labels) = SpaceSwitch(model, RETIRING, ARRIVING), both_spaces(50, 3)
    switch.learn_many(*both_spaces(400, 2))
    before = switch.score_many(rows)
    switch.cut_over()
    after = switch.score_many(rows)
    assert (
        np.abs(after - before).mean()
        < 0.2 * np.abs(model.score_many(without(rows, [*RETIRING, *ARRIVING])) - before).mean()
    )
    assert switch.learn_many(rows[:49], labels[:49]).tolist() == after[:49].tolist()
    finished = switch.finish()
    finished.learn(without(rows, RETIRING)[49], labels[49])
    assert finished.score_many(without(rows, RETIRING)).tolist() != after.tolist()


def test_waiting_rows_stay_through_the_overlap_and_an_abandoned_switch():
    model = private()
    model.learn_many(*old_rows(20, 1))
    switch = SpaceSwitch(model, RETIRING, ARRIVING)
    switch.learn_many(*both_spaces(20))
    switch.add_field("weather")
    switch.learn_many(*both_spaces(9))
    assert copy.deepcopy(switch).privacy_spent() == (0, 0)
    switch.abandon().learn({}, 1)
    assert model.privacy_spent() == (3, 1e-6)


def test_a_fixed_vocabulary_takes_no_other_field():
    with pytest.raises(InputError, match="vocabulary is fixed"):
        SpaceSwitch(private(ids="vocabulary"), RETIRING, ARRIVING).add_field("weather")


def test_a_switch_that_is_not_private_claims_no_bound():
    with pytest.raises(InputError, match="not private"):
        SpaceSwitch(KINDS["fm"](), RETIRING, ARRIVING).privacy_spent()
