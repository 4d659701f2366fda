"""`pyfmrt.merge` on DeepFMs, under Adam, with buckets, and on private models."""

import copy

import numpy as np
import pytest

import pyfmrt
from pyfmrt.data.generated import FIELDS as LOG_FIELDS
from pyfmrt.data.generated import AdLog
from pyfmrt.scorer import describe
from support.helpers import bytes_of
from support.models import branch, by_key
from support.samples import FIELDS, mixed_rows

SHARES = ((1, 10), (2, 25), (3, 60))  # each model's seed and rows
OPTIMIZERS = [pyfmrt.AdaGrad(), pyfmrt.SGD(), pyfmrt.Adam()]


def network(model, part="numbers"):
    return np.frombuffer(getattr(describe(model).table.totals["network"], part), np.float32)


def test_adams_moments_are_means_by_use(make):
    base = branch(make(optimizer=pyfmrt.Adam()), *mixed_rows(12))
    models = [branch(base, *mixed_rows(count, seed)) for seed, count in SHARES]
    merged = copy.deepcopy(pyfmrt.merge(models, base))
    start, parts = by_key(base), [by_key(model) for model in models]
    for key, (_, state) in by_key(merged).items():
        holders = [part[key][1] for part in parts if key in part]
        uses = [int(theirs["uses"]) - (int(start[key][1]["uses"]) if key in start else 0) for theirs in holders]
        for name in (
            "linear_mean",
            "linear_square",
            *["vector_means", "vector_squares"] * bool(describe(base).settings.k),
        ):
            expected = np.average([theirs[name] for theirs in holders], axis=0, weights=uses if any(uses) else None)
            np.testing.assert_allclose(state[name], expected, rtol=1e-4, atol=1e-8)
    moments = [describe(model).table.totals["bias_moments"] for model in (*models, merged)]
    assert moments[-1] == pytest.approx(np.average(moments[:-1], axis=0, weights=[10, 25, 60]), rel=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_networks_are_means_by_rows_and_their_sums_count_the_start_once(optimizer):
    base = branch(pyfmrt.DeepFM(FIELDS, hidden=(9, 5), optimizer=optimizer), *mixed_rows(40))
    models = [branch(base, *mixed_rows(count, seed)) for seed, count in SHARES]
    merged = copy.deepcopy(pyfmrt.merge([*models, copy.deepcopy(base)], base))
    mean = np.average([network(model) for model in models], axis=0, weights=[10, 25, 60])
    np.testing.assert_allclose(network(merged), mean, atol=1e-6)
    states = [network(model, "state") for model in models]
    expected = sum(states) - 2 * network(base, "state")
    if isinstance(optimizer, pyfmrt.Adam):
        expected = np.average(states, axis=0, weights=[10, 25, 60])
    np.testing.assert_allclose(network(merged, "state"), expected, rtol=1e-4, atol=1e-8)
    assert bytes_of(pyfmrt.merge(models[:1], base)) == bytes_of(models[0])


def test_fields_that_were_added_apart_keep_their_weights_in_the_network():
    base = branch(pyfmrt.DeepFM(), [{"site": "a"}] * 9, [1] * 9)
    models = [branch(base, [{"site": "a", name: "x"}] * 9, [0] * 9) for name in ("ad", "city")]
    ours, *theirs = (
        describe(one).table.totals["network"].layers().fields for one in (pyfmrt.merge(models, base), *models)
    )
    assert ours[1:].tolist() == [fields[1].tolist() for fields in theirs]


@pytest.mark.parametrize("options", [{}, {"optimizer": pyfmrt.Adam()}, {"buckets": 4096}], ids=str)
@pytest.mark.parametrize("learned", [0, 3000])
def test_merged_deepfms_beat_their_parts(learned, options):
    log = AdLog()
    base = branch(pyfmrt.DeepFM(LOG_FIELDS, **options), *log.rows(learned))
    models = [branch(base, *log.rows(3000, start)) for start in (3000, 6000)]
    test = log.rows(5000, 9000)
    merged, *parts = (pyfmrt.evaluate(one, *test)["logloss"] for one in (pyfmrt.merge(models, base), *models))
    assert merged < np.mean(parts)


def test_buckets_are_mixed_as_ids_are(make):
    base = branch(make(buckets=64), *mixed_rows(12))
    models = [branch(base, *mixed_rows(count, seed)) for seed, count in SHARES]
    merged, start, parts = copy.deepcopy(pyfmrt.merge(models, base)), by_key(base), [by_key(one) for one in models]
    assert set(by_key(merged)) == set().union(*parts)
    for key, (weights, _) in by_key(merged).items():
        holders = [part[key] for part in parts if key in part]
        uses = [int(state["uses"]) - (int(start[key][1]["uses"]) if key in start else 0) for _, state in holders]
        expected = np.average([theirs["linear"] for theirs, _ in holders], weights=uses if any(uses) else None)
        assert weights["linear"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("models", "base", "message"),
    [
        (lambda: [pyfmrt.DeepFM(), pyfmrt.DeepFM()], lambda: None, "needs the base"),
        (
            lambda: [branch(pyfmrt.DeepFM(), rows, [1]) for rows in ([{"a": 1, "b": 1}], [{"b": 1}])],
            pyfmrt.DeepFM,
            "'b' in different places",
        ),
        (lambda: [pyfmrt.DeepFM(hidden=[3])], pyfmrt.DeepFM, "network is"),
        (lambda: [pyfmrt.FM(buckets=8), pyfmrt.FM(buckets=9)], lambda: None, "buckets is 8"),
        (lambda: [pyfmrt.FM(["a"], buckets=8, optimizer=pyfmrt.DPAdam(3, 1e-6))], lambda: None, "is private"),
        (lambda: [pyfmrt.FM(["a"], buckets=8, optimizer=pyfmrt.DPSGD(3, 1e-6))], lambda: None, "is private"),
    ],
)
def test_refusals_name_the_cause(models, base, message):
    with pytest.raises(pyfmrt.InputError, match=message):
        pyfmrt.merge(models(), base())
