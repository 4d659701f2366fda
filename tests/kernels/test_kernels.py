"""Every kernel against the NumPy reference, on every instruction set that this machine has."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pyfmrt
from pyfmrt.kernels._dispatch import available
from pyfmrt.scorer import engine_of
from support.helpers import run
from support.models import deep, imported, rows_of
from support.portable import mix64
from support.reference import Reference

SHAPES = [(pyfmrt.FM, k, 7) for k in (0, 1, 4, 8, 12, 16, 33)]
SHAPES += [(pyfmrt.FFM, 4, fields) for fields in (1, 2, 3, 4, 5, 6, 7, 8, 21)]
SHAPES += [(pyfmrt.FFM, k, fields) for k in (2, 8, 12, 16, 21) for fields in (4, 7)]
SHAPES += [(deep, k, 5) for k in (1, 8, 20)] + [(imported, 8, 5), (imported, 3, 5)]
SHAPES += [(partial(deep, hidden=hidden), 8, 3) for hidden in ([1], [64, 32], [208, 48, 5])]
RATES = {"learning_rate": 0.1, "factor_rate": 0.3, "l2": 0.01, "factor_l2": 0.02, "network_rate": 0.05}
OPTIMIZERS = {
    "adagrad": pyfmrt.AdaGrad(**RATES),
    "per_weight": pyfmrt.AdaGrad(**RATES, per_weight=True),
    "sgd": pyfmrt.SGD(**RATES),
    "adam": pyfmrt.Adam(0.01, 0.02, 0.01, 0.02, network_rate=0.005),
    "no_l2": pyfmrt.AdaGrad(learning_rate=0.1, factor_rate=0.3, factor_l2=0),
}
every_shape = pytest.mark.parametrize(("kind", "k", "fields"), SHAPES)


def warmed(kind, k, fields, **options):
    names = [f"f{number}" for number in range(fields)]
    model, rows = kind(names, k=k, **options), rows_of(names, 12)
    model.learn_many(rows, [0, 1] * 6)
    return model, names, rows


def assert_same_step(model, row, label, weight=1.0):
    before, expected = Reference(model), Reference(model)
    expected.learn(row, label, weight)
    model.learn(row, label, weight)
    after = Reference(model)
    # Sums for each weight go through the CPU's approximate root, which has 12 good bits.
    step_tolerance = 1e-3 if after.vector_sums is not None or after.has_moments else 1e-4
    np.testing.assert_allclose(
        after.vectors - before.vectors, expected.vectors - before.vectors, rtol=step_tolerance, atol=5e-6
    )
    for name in ("linear", "linear_sums", "factor_sums", *["vector_sums"] * (after.vector_sums is not None)):
        np.testing.assert_allclose(getattr(after, name), getattr(expected, name), rtol=1e-4, atol=1e-6)
    if after.network:
        moved, wanted = after.weights - before.weights, expected.weights - before.weights
        np.testing.assert_allclose(moved, wanted, rtol=step_tolerance, atol=5e-6)
        np.testing.assert_allclose(after.network_state, expected.network_state, rtol=1e-4, atol=1e-6)
    assert after.totals["bias"] == pytest.approx(expected.totals["bias"], abs=1e-6)


@every_shape
@pytest.mark.parametrize("dtype", [None, "float32", "float16", "int8"])
def test_scores(kind, k, fields, dtype):
    model, names, _ = warmed(kind, k, fields)
    model = model.freeze(dtype) if dtype else model
    rows, reference = rows_of(names, 9, seed=1), Reference(model)
    np.testing.assert_allclose([model.score(row, raw=True) for row in rows], list(map(reference.raw, rows)), atol=1e-6)
    assert model.score_many(rows).tolist() == [model.score(row) for row in rows]


@every_shape
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_candidates(kind, k, fields, dtype):
    model, names, _ = warmed(kind, k, fields, normalize=dtype == "float16")
    model = model.freeze(dtype)
    candidates, reference = rows_of(names[::2], 9, seed=1), Reference(model)
    prepared = model.prepare(candidates)
    for context in rows_of(names[1::2], 3, seed=2):
        expected = [reference.score({**context, **candidate}) for candidate in candidates]
        np.testing.assert_allclose(model.score_candidates(context, prepared), expected, atol=1e-6)


@every_shape
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps(kind, k, fields, optimizer):
    model, _, rows = warmed(kind, k, fields, optimizer=OPTIMIZERS[optimizer])
    for number, row in enumerate(rows[:3]):
        assert_same_step(model, row, number % 2, weight=1 + number)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, deep])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("options", [{"normalize": True}, {"task": "regression"}, {"negative_rate": 0.1}], ids=str)
def test_steps_under_each_option(kind, optimizer, options):
    model, _, rows = warmed(kind, 4, 5, optimizer=OPTIMIZERS[optimizer], **options)
    for row in rows[:3]:
        assert model.score(row) == pytest.approx(Reference(model).score(row), abs=1e-6)
        assert_same_step(model, row, 2.5 if "task" in options else 1)


@pytest.mark.parametrize("k", [0, 1, 4, 12, 16, 33])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"task": "regression"}], ids=str)
def test_steps_under_adaptive_l2(k, options):
    model, _, rows = warmed(pyfmrt.FM, k, 5, optimizer=pyfmrt.SGD(**RATES, adaptive_l2=True), **options)
    start, expected = Reference(model).totals["penalties"], Reference(model)
    for number, row in enumerate(rows[:6]):  # the reference keeps a whole copy of the previous weights
        expected.learn(row, number % 2, weight=1 + number % 2)
        assert_same_step(model, row, number % 2, weight=1 + number % 2)
    for name in ("bias", "linear", "factors"):
        moved = np.subtract(Reference(model).totals["penalties"][name], start[name])
        np.testing.assert_allclose(moved, expected.totals["penalties"][name] - start[name], rtol=1e-3, atol=1e-8)
        assert name == "bias" or np.all(moved != 0)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
@pytest.mark.parametrize("optimizer", ["adagrad", "per_weight"])
def test_a_row_with_outliers_counts_for_less(kind, optimizer):
    model, _, _ = warmed(kind, 4, 2, optimizer=OPTIMIZERS[optimizer], task="regression")
    before = Reference(model).linear_sums
    assert_same_step(model, {"f0": {"a": 300}, "f1": {"a": 200}}, 0)
    assert (Reference(model).linear_sums - before).max() < 100


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_rows_narrower_than_the_model_read_as_zero_and_widen(optimizer):
    model, names, _ = warmed(pyfmrt.FFM, 4, 3, optimizer=OPTIMIZERS[optimizer])
    for name in ("g", "h"):
        model.add_field(name)
        model.learn({name: ["a", "b", "c", "d"]}, 1)
    rows = rows_of([*names, "g", "h"], 6, seed=3)
    expected = [Reference(model).score({**rows[0], **row}) for row in rows]
    np.testing.assert_allclose(model.score_candidates(rows[0], rows), expected, atol=1e-6)
    for row in rows:
        assert model.score(row) == pytest.approx(Reference(model).score(row), abs=1e-6)
        assert_same_step(model, row, 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_id_that_stands_in_two_fields_is_one_feature(optimizer):
    model = pyfmrt.FFM(dict.fromkeys("012", "id"), optimizer=OPTIMIZERS[optimizer])
    row = [(0, 7, 1.0), (1, 7, 1.0), (2, 9, 1.0), (2, 9, 0.5)]
    model.learn(row, 1)
    assert model.n_features == 2
    assert_same_step(model, row, 0)
    if optimizer == "no_l2":  # with L2, the order of its two steps would show
        assert_same_step(model, row[:3], 0)


def test_weak_l2_is_taken_sixteenfold_on_one_row_in_sixteen():
    model, _, rows = warmed(pyfmrt.FFM, 4, 5, optimizer=pyfmrt.AdaGrad(factor_rate=0.3, factor_l2=3e-4))
    for number in range(40):
        assert_same_step(model, rows[number % 3], number % 2)
    assert sum(mix64(row) >> 60 == 0 for row in range(13, 53)) > 0
    assert sum(mix64(row) >> 60 == 0 for row in range(16_000)) == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize("value", [30, 900, 1e5])
def test_one_large_value_among_ordinary_ones(value):
    model, names, _ = warmed(pyfmrt.FFM, 4, 6, optimizer=OPTIMIZERS["no_l2"])
    assert_same_step(model, {**dict.fromkeys(names, "a"), "f2": {"a": value}}, 0)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, deep, imported])
@pytest.mark.parametrize("normalize", [False, True])
def test_a_step_follows_the_finite_differences_of_the_loss(kind, normalize):
    row = {"f0": "a", "f1": {"a": 0.5, "b": -2}, "f2": "c", "f3": {"b": 1, "c": 0.3}}
    model, _, _ = warmed(kind, 4, 4, optimizer=pyfmrt.SGD(0.1, 0.1, 0, 0, network_rate=0.1), normalize=normalize)
    before = Reference(model)
    engine_of(model).use_textbook_steps()
    model.learn(row, 1)
    after, loss = Reference(model), -np.log(before.score(row))
    for name in ("vectors", "linear", *["weights"] * bool(before.network)):
        numbers = getattr(before, name)
        gradient = (numbers - getattr(after, name)) / 0.1
        assert np.count_nonzero(gradient) >= 6
        for place in np.ndindex(gradient.shape):
            numbers[place] += 1e-7
            assert (-np.log(before.score(row)) - loss) / 1e-7 == pytest.approx(gradient[place], abs=5e-6)
            numbers[place] -= 1e-7


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, deep])
def test_ids_share_their_buckets(kind):
    model, names, rows = warmed(kind, 4, 5, buckets=7, optimizer=OPTIMIZERS["no_l2"])
    assert model.n_features <= 7
    assert model.score_many(rows) == pytest.approx(list(map(Reference(model).score, rows)), abs=1e-6)
    assert_same_step(model, {names[0]: "a", names[1]: "never seen"}, 1)


@pytest.mark.parametrize("kind", [deep, imported])
def test_numbered_candidates_may_share_a_field_with_their_context(kind):
    model = kind(dict.fromkeys("abc", "id"))
    context, candidates = [(2, 1, 1.0), (0, 2, 0.5), (2, 3, 2.0)], [[(1, 4, 1.0), (0, 5, 1.0), (1, 6, -1.0)], []]
    model.learn(context + candidates[0], 1)
    expected = [Reference(model).score(context + candidate) for candidate in candidates]
    assert model.score_candidates(context, candidates) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", [name for name in available() if name != pyfmrt.simd()])
@pytest.mark.slow
def test_the_other_instruction_sets(name):
    assert run("-c", "import pyfmrt; print(pyfmrt.simd())", env={"PYFMRT_SIMD": name}).stdout.strip() == name
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", "not instruction_set"]
    result = run("-m", "pytest", str(Path(__file__).parent), *options, env={"PYFMRT_SIMD": name}, timeout=600)
    assert result.returncode == 0, result.stdout


def test_an_unknown_instruction_set_is_refused_at_import():
    assert "PYFMRT_SIMD is 'neon9'" in run("-c", "import pyfmrt", env={"PYFMRT_SIMD": "neon9"}).stderr
