"""The switch against the paper's formulas, and how much it recovers."""

import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import pyfmrt
from pyfmrt.model import from_parts
from pyfmrt.schema import parse_fields
from pyfmrt.scorer import describe
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import distillation
from pyfmrt.switch._hedge import Hedge
from support.switches import (
    ARRIVING,
    KINDS,
    OLD,
    RETIRING,
    both_spaces,
    cases,
    one_model,
    paper,
    switch_in,
    trained,
    without,
)

MODES = ["combine", "select"]


def dense(old_size, new_size, count=400):
    random = np.random.default_rng(old_size)
    old = random.normal(size=(count, old_size))
    new = old @ random.normal(size=(old_size, new_size)) + 0.1 * random.normal(size=(count, new_size))
    return paper.Ordering(old, new, np.where(old @ random.normal(size=old_size) > 0, 1.0, -1.0))


@pytest.mark.parametrize("optimizer", [pyfmrt.AdaGrad(0.3, l2=0.01), pyfmrt.SGD(0.05)])
@pytest.mark.parametrize("sizes", [(6, 4), (3, 7), (20, 25)], ids=["narrower", "wider", "wider than the overlap"])
def test_the_recovered_score_is_that_of_the_explicit_map(sizes, optimizer):
    rows = dense(*sizes)
    rows.new[rows.cut + 5 :: 7, 0] = 0
    explicit = pyfmrt.FM(paper.numeric("old", sizes[0]), k=0, optimizer=optimizer)
    explicit.learn_many(paper.named("old", rows.old[: rows.cut]), rows.labels[: rows.cut])
    recovered, new = paper.named("old", rows.recovered()), paper.named("new", rows.new[rows.cut :])
    switch = paper.at_cut_over(rows, "combine", optimizer)
    assert one_model(switch, "old").score_many(new) == pytest.approx(explicit.score_many(recovered), abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overlap", [400, 5000])
@pytest.mark.parametrize("options", [{}, {"optimizer": pyfmrt.Adam(0.01, 0.01)}, {"buckets": 10**6}], ids=str)
def test_fields_that_are_only_recoded_are_recovered_with_their_pairs(kind, overlap, options):
    switch = switch_in("overlap", kind, overlap=overlap, **options)
    rows, _ = both_spaces(200, seed=9)
    before = switch.score_many(rows)
    switch.cut_over()
    assert one_model(switch, "old").score_many(without(rows, RETIRING)) == pytest.approx(before, abs=2e-3)
    assert np.abs(one_model(switch, "new").score_many(without(rows, RETIRING)) - before).max() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_ids_that_have_left_the_window_are_recovered(kind):
    model, ids = KINDS[kind](), 12_000
    rows = [{"cookie": cookie, "ad": cookie % 3} for cookie in range(ids)]
    labels = (np.random.default_rng(0).random(ids) < 0.5).tolist()
    model.learn_many(rows * 3, labels * 3)
    switch = pyfmrt.SpaceSwitch(model, ["cookie"], ["login"])
    order = [*range(100), *range(ids)]
    switch.learn_many([{**rows[i], "login": i} for i in order], [labels[i] for i in order])
    before = switch.score_many(rows[:5000])
    switch.cut_over()
    after = one_model(switch, "old").score_many([{"login": row["cookie"], "ad": row["ad"]} for row in rows[:5000]])
    assert np.abs(after - before).mean() < 0.1 * before.std()


def test_a_field_that_starts_late_is_linked_too():
    switch = pyfmrt.SpaceSwitch(trained(), RETIRING, ARRIVING)
    rows, labels = both_spaces(9000, seed=2)
    switch.learn_many(without(rows[:4500], ["login"]) + rows[4500:], labels)
    before = switch.score_many(rows[:200])
    switch.cut_over()
    assert one_model(switch, "old").score_many(without(rows[:200], RETIRING)) == pytest.approx(before, abs=5e-3)


def test_only_rows_with_both_spaces_teach_the_map():
    switch = pyfmrt.SpaceSwitch(trained(), RETIRING, ARRIVING)
    rows, labels = both_spaces(300)
    switch.learn_many(without(rows, RETIRING) + without(rows, ARRIVING), labels * 2)
    switch.learn_many(rows, labels, weights=np.zeros(300))
    assert switch.stats()["switch_rows"] == 0
    switch.learn_many(rows, labels)
    assert switch.stats()["switch_rows"] == 300


def test_memory_stops_growing_however_long_the_overlap_runs():
    switch, sizes = pyfmrt.SpaceSwitch(trained(), RETIRING, ARRIVING), []
    rows, labels = both_spaces(5000)
    for _ in range(8):
        switch.learn_many(rows, labels)
        sizes.append(switch.stats()["bytes"])
    assert len(set(sizes)) == 1


def test_max_features_holds_for_every_table_and_for_the_finished_model():
    switch = switch_in("overlap", max_features=200)
    switch.learn_many(*both_spaces(9000, cookies=5000))
    assert switch.n_features == 200
    switch.cut_over()
    switch.learn_many(*both_spaces(2, cookies=5000))
    assert switch.n_features == 200
    assert switch.finish().n_features == 200


def papers_bound(mode, rounds):
    if mode == "combine":
        return math.sqrt(rounds * math.log(2) / 2)
    share = 1 / (rounds - 1)
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    return math.sqrt(rounds / 2 * (2 * math.log(2) + entropy / share))


def regret(mode, total, old_losses, new_losses):
    """Against the better model, or for "select" against the best change from the old to the new one."""
    if mode == "combine":
        return total - min(sum(old_losses), sum(new_losses))
    return total - (sum(new_losses) + np.append(0, np.cumsum(np.subtract(old_losses, new_losses))).min())


LOSSES = {
    "old is better": lambda step, weight, random: (0.8 * random.random(), random.random()),
    "coin flips": lambda step, weight, random: (random.integers(2), random.integers(2)),
    "new overtakes": lambda step, weight, random: (0, 1) if step < 700 else (1, 0),
    "the leader always loses": lambda step, weight, random: (1, 0) if weight > 0.5 else (0, 1),
}


@pytest.mark.parametrize("losses", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_with_a_horizon_the_papers_bounds_hold_even_against_an_adversary(mode, losses):
    hedge, random, total, seen = Hedge(mode == "select", 2000, 0), np.random.default_rng(0), 0, []
    for step in range(2000):
        seen.append(old_and_new := LOSSES[losses](step, hedge.weight, random))
        total += np.dot((hedge.weight, 1 - hedge.weight), old_and_new)
        hedge.update(*old_and_new)
    assert regret(mode, total, *zip(*seen, strict=True)) <= papers_bound(mode, 2000)


@pytest.mark.parametrize("losses", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_without_a_horizon_the_regret_is_within_twice_the_bound_at_every_length(mode, losses):
    hedge, random, total, seen = Hedge(mode == "select", 0, 0), np.random.default_rng(0), 0, []
    for step in range(1, 2001):
        seen.append(old_and_new := LOSSES[losses](step, hedge.weight, random))
        total += np.dot((hedge.weight, 1 - hedge.weight), old_and_new)
        hedge.update(*old_and_new)
        if step % 50 == 0:
            assert regret(mode, total, *zip(*seen, strict=True)) <= 2 * papers_bound(mode, step)


@pytest.mark.parametrize("horizon", [None, 3000])
@pytest.mark.parametrize("mode", MODES)
def test_a_whole_switch_keeps_the_papers_bounds_for_a_squared_loss_within_0_and_1(mode, horizon):
    """The meaning of the logins turns over in mid-stream, so that the better model changes."""
    rows, _ = both_spaces(6000)
    labels = [0.2 + 0.6 * (row["cookie"] % 2 == (place < 3600)) for place, row in enumerate(rows)]
    model = pyfmrt.FM(["cookie"], k=0, task="regression", on_unknown_field="ignore")
    model.learn_many(rows[:2900], labels[:2900])
    switch = pyfmrt.SpaceSwitch(model, ["cookie"], ["login"], mode, horizon=horizon)
    switch.learn_many(rows[2900:3000], labels[2900:3000])
    switch.cut_over()
    rows, labels = rows[3000:], np.array(labels[3000:])
    old, new = ((one_model(switch, role).learn_many(rows, labels) - labels) ** 2 for role in ("old", "new"))
    total = ((switch.learn_many(rows, labels) - labels) ** 2).sum()
    assert max(old.max(), new.max()) <= 1
    assert regret(mode, total, old, new) <= papers_bound(mode, 3000)


@pytest.mark.parametrize("mode", MODES)
def test_with_a_horizon_the_weights_follow_the_papers_formulas(mode):
    rows, labels = both_spaces(200, seed=4)
    switch = pyfmrt.SpaceSwitch(trained(negative_rate=0.5), RETIRING, ARRIVING, mode, horizon=200)
    switch.learn_many(*both_spaces(300))
    switch.cut_over()
    models, weights = [one_model(switch, role) for role in ("old", "new")], np.array([0.5, 0.5])
    rate, share, draws = 4 * papers_bound(mode, 200) / 200, (mode == "select") / 199, set()
    for row, label in zip(without(rows, RETIRING), labels, strict=True):
        raws = np.array([model.score(row, raw=True) for model in models])
        assert switch.weights == pytest.approx(weights)
        if mode == "combine":
            assert switch.score(row, raw=True) == pytest.approx(weights @ raws)
        else:
            draws.add(raws.tolist().index(switch.score(row, raw=True)))
        weights = weights * np.exp(-rate * np.log2(1 + np.exp((1 - 2 * label) * (raws - math.log(0.5)))))
        weights = share / 2 + (1 - share) * weights / weights.sum()
        for learner in (switch, *models):
            learner.learn(row, label)
    assert draws == ({0, 1} if mode == "select" else set())


def test_draws_follow_the_weights():
    hedges = [Hedge(True, 0, 7, rounds, lead=math.log(3), rate=1) for rounds in range(4000)]
    assert np.mean([hedge.share for hedge in hedges]) == pytest.approx(0.75, abs=0.03)


def test_a_weight_that_has_vanished_comes_back():
    hedge = Hedge(False, 0, 0)
    for losses in [(0, 1)] * 2000:
        hedge.update(*losses)
    assert hedge.share == 1
    for losses in [(1, 0)] * 2100:
        hedge.update(*losses)
    assert hedge.weight < 0.01


def worse_share(trial):
    no_switch, carry_on = trial.no_switch(), trial.carry_on()
    return np.min([cases.recovered_share(no_switch, carry_on, trial.switched(mode)) for mode in MODES])


@pytest.mark.parametrize(("name", "fields"), [("criteo", cases.CRITEO_COUNTS), ("avazu", cases.AVAZU_PLACES)])
@pytest.mark.slow
def test_an_ffm_recovers_85_percent_on_real_logs(shared, name, fields):
    stream = cases.real_stream(shared / "data", name)
    trial = cases.Trial(stream, cases.rekeyed(stream, fields))
    assert worse_share(trial) >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rekeyed", "merged"])
def test_an_ffm_recovers_60_percent_where_the_signal_lies_in_the_pairs(change):
    log = cases.pair_stream(40_000)
    changes = {"rekeyed": cases.rekeyed(log, cases.PAIRED), "merged": cases.merged(["device", "country"])}
    trial, linear = cases.Trial(log, changes[change]), cases.Trial(log, changes[change], pyfmrt.FM, 0)
    assert worse_share(trial) >= 0.6
    assert cases.recovered_share(trial.no_switch(), trial.carry_on(), linear.no_switch()) < 0.6


OTHER_KINDS = {
    "deepfm": pyfmrt.DeepFM,
    "deepfm, adam": partial(pyfmrt.DeepFM, optimizer=pyfmrt.Adam()),
    "ffm, adam": partial(pyfmrt.FFM, optimizer=pyfmrt.Adam(0.003, 0.01)),
    "ffm, crowded buckets": partial(pyfmrt.FFM, buckets=1024),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
@pytest.mark.parametrize("change", ["rekeyed", "merged"])
@pytest.mark.slow
def test_other_kinds_recover_60_percent_too_and_finish_as_good_as_the_pair(change, kind):
    log = cases.pair_stream(40_000)
    changes = {"rekeyed": cases.rekeyed(log, cases.PAIRED), "merged": cases.merged(["device", "country"])}
    trial = cases.Trial(log, changes[change], OTHER_KINDS[kind])
    assert cases.recovered_share(trial.no_switch(), trial.carry_on(), trial.switched()) >= 0.6
    assert np.abs(trial.finishing_costs([100])).max() <= 0.002


def deep(**architecture):
    """A DeepFM whose network does much of the work."""
    settings = describe(pyfmrt.DeepFM(OLD, optimizer=pyfmrt.AdaGrad(network_rate=0.2))).settings
    settings = replace(settings, network=replace(settings.network, **architecture))
    model = from_parts(ModelParts(settings, settings.new_schema(parse_fields(OLD)), settings.new_table(), {}))
    rows, labels = both_spaces(6000, seed=1)
    model.learn_many(without(rows, ARRIVING), labels)
    return model


@pytest.mark.parametrize("architecture", [{}, {"pooled": True, "unpaired": [1, 4]}], ids=["own", "imported"])
@pytest.mark.parametrize("retiring", [["cookie"], ["cookie", "ad"]], ids=str)
def test_the_network_gives_what_it_gave_with_the_retired_fields(monkeypatch, retiring, architecture):
    monkeypatch.setattr(distillation, "distill", lambda *_: None)  # which would hide a fault by fitting the score
    rows, labels = both_spaces(1000, seed=2, cookies=5)
    rows = [{**row, "login": repr([row[name] for name in retiring])} for row in without(rows, ARRIVING)]
    switch = pyfmrt.SpaceSwitch(deep(**architecture), retiring, ["login"])
    switch.learn_many(rows, labels)
    before = np.array([switch.explain(row)["network"] for row in rows[:50]])
    switch.cut_over()
    model = one_model(switch, "old")
    after = np.array([model.explain(row)["network"] for row in without(rows[:50], retiring)])
    # One vector of k numbers cannot hold all that two fields fed to the network.
    assert np.abs(after - before).mean() < (1e-4 if len(retiring) == 1 else 0.2) * before.std()
    pairs = switch.finish().explain(without(rows, retiring)[0])["pairs"]
    assert any("visits" in pair for pair in pairs) != bool(architecture)


def test_a_field_that_feeds_only_the_network_cannot_retire():
    with pytest.raises(pyfmrt.InputError, match="'price' feeds only the network"):
        pyfmrt.SpaceSwitch(deep(pooled=True, unpaired=[1]), RETIRING, ARRIVING)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ids", [5, 50, 10**6])
def test_unrelated_fields_cost_no_more_than_carrying_on(ids, mode):
    trial = cases.Trial(cases.pair_stream(40_000), cases.unrelated(cases.PAIRED, ids))
    assert trial.switched(mode).mean() <= min(trial.carry_on().mean(), trial.carry_on(early=True).mean()) + 0.002


@pytest.mark.parametrize(("kind", "k"), [(pyfmrt.FM, 0), (pyfmrt.FM, 8), (pyfmrt.FFM, 4)])
@pytest.mark.parametrize("change", ["both sides of a pair", "unrelated"])
def test_the_finished_model_is_as_good_as_the_pair(change, kind, k):
    log = cases.pair_stream(40_000)
    changes = {
        "unrelated": cases.unrelated(["site"], 50),
        "both sides of a pair": cases.rekeyed(log, ["site", "advertiser"]),
    }
    costs = cases.Trial(log, changes[change], kind, k, overlap=8000).finishing_costs([0, 20, 100, 2000])
    assert np.abs(costs[2:]).max() <= (0.002 if k else 1e-5)
    # While two very different models still share the weight, k numbers cannot hold both, as the manual says.
    assert np.abs(costs[:2]).max() <= (1e-5 if not k else 0.002 if change == "unrelated" else 0.005)


def test_a_finished_model_can_be_switched_back():
    model = switch_in("cut_over").finish()
    rows, labels = both_spaces(1500, seed=5)
    assert list(model.fields) == ["ad", "tags", "visits", "login", "cents"]
    stays = copy.deepcopy(model).learn_many(without(rows, RETIRING), labels)
    back = pyfmrt.SpaceSwitch(model, ARRIVING, {"cookie": "categorical", "price": "numeric"})
    back.learn_many(rows[:500], labels[:500])
    back.cut_over()
    losses = [
        cases.log_losses(scores, labels[500:]).mean()
        for scores in (back.learn_many(rows[500:], labels[500:]), stays[500:])
    ]
    assert losses[0] <= losses[1] + 0.005
    assert len(describe(back.finish()).schema) == 5  # no columns are left over from either switch


@pytest.mark.parametrize("name", paper.PUBLISHED)
@pytest.mark.slow
def test_both_modes_are_near_the_better_baseline_on_the_papers_sets(shared, name):
    optimizer = pyfmrt.AdaGrad(learning_rate=0.5)
    means = np.mean([paper.accuracies(rows, optimizer) for rows in paper.orderings(shared / "data", name)], axis=0)
    assert means[3:].min() >= means[:2].max() - (0.015 if name == "credit-a" else 0.01)  # its map is nearly singular
