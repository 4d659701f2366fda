"""The kernels on int8 and int16 vectors. test_kernels.py runs this file on the other instruction sets too."""

import numpy as np
import pytest

import pyfmrt
from support.helpers import bytes_of, run
from support.models import rows_of
from support.reference import Reference

RATES = {"learning_rate": 0.1, "factor_rate": 0.3, "factor_l2": 0.02}
OPTIMIZERS = {
    "adagrad": pyfmrt.AdaGrad(**RATES),
    "no_l2": pyfmrt.AdaGrad(factor_l2=0),
    "per_weight": pyfmrt.AdaGrad(**RATES, per_weight=True),
    "sgd": pyfmrt.SGD(**RATES),
    "adam": pyfmrt.Adam(0.01, 0.02, 0.01, 0.02),
}
# Widths on either side of a register's worth of fields, for each size of vector.
SHAPES = [(4, fields) for fields in (1, 2, 7, 8, 9, 15, 16, 17, 33, 39)]
SHAPES += [(2, 5), (8, 3), (8, 8), (8, 13), (12, 5), (16, 4), (16, 9), (40, 3)]


def warmed(k, fields, **options):
    names = [f"f{number}" for number in range(fields)]
    model, rows = pyfmrt.FFM(names, k=k, **options), rows_of(names, 6)
    model.learn_many(rows, [0, 1] * 3)
    return model, names, rows


def assert_same_step(model, row, label, weight=1.0):
    """Each number ends within a rounding or two of the reference's, in the scale of its row."""
    before, expected = Reference(model), Reference(model)
    expected.learn(row, label, weight)
    assert model.score(row) == model.learn(row, label, weight)
    after, wanted = Reference(model), expected.vectors - before.vectors
    scales = after.rows("weights")[:, 2 * after.columns * -(-after.k // 4) * 4 + 4 :][:, :4].copy().view("<f4")
    excess = np.abs(after.vectors - expected.vectors) - 3 * scales[:, :, None] - 0.01 * np.abs(wanted).max()
    assert np.mean(excess[wanted != 0] > 0) <= 0.03 if wanted.any() else np.all(excess <= 0)
    assert np.all(excess <= 0.01 * np.abs(before.vectors))  # L2 may differ for a partner that is 0, or is faint
    for name in ("linear", "linear_sums"):
        np.testing.assert_allclose(getattr(after, name), getattr(expected, name), rtol=1e-3, atol=1e-6)
    sums = [before.factor_sums + times * (expected.factor_sums - before.factor_sums) for times in (1, 0, 16)]
    assert any(np.allclose(after.factor_sums, each, rtol=1e-3, atol=1e-6) for each in sums)  # a small growth is sampled


@pytest.mark.parametrize(("k", "fields"), SHAPES)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_scores_of_full_sparse_and_long_rows(k, fields, dtype):
    model, names, rows = warmed(k, fields)
    frozen, full = model.freeze(dtype), dict.fromkeys(names, "a")
    rows += [full, {**full, names[0]: ["a", "b", "c"]}, dict.fromkeys(names[::4], "b")]
    expected = list(map(Reference(frozen).raw, rows))
    np.testing.assert_allclose([frozen.score(row, raw=True) for row in rows], expected, atol=1e-6)
    assert frozen.score_many(rows).tolist() == [frozen.score(row) for row in rows]


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("values", [(1e-12, 1e12), (1e15, 1), (1e-20, 1e-20), (-1e8, 1e8)], ids=str)
def test_large_and_tiny_values_keep_their_digits(dtype, values):
    model, names, _ = warmed(4, 20)
    frozen, row = model.freeze(dtype), dict.fromkeys(names, "a") | {"f3": {"a": values[0]}, "f18": {"a": values[1]}}
    assert frozen.score(row, raw=True) == pytest.approx(Reference(frozen).raw(row), rel=1e-5, abs=1e-6)


@pytest.mark.slow
def test_vnni_changes_no_score(tmp_path):
    model, _, rows = warmed(4, 39)
    (frozen := model.freeze("int8")).save(tmp_path / "model.fmrt")
    program = f"import pyfmrt; print(pyfmrt.load({str(tmp_path / 'model.fmrt')!r}).score_many({rows}).tolist())"
    program += "; assert not pyfmrt.kernels._dispatch.uses_vnni()"
    result = run("-c", program, env={"PYFMRT_VNNI": "0"})
    assert (result.returncode, result.stdout.strip()) == (0, str(frozen.score_many(rows).tolist()))


@pytest.mark.parametrize(("k", "fields"), SHAPES)
@pytest.mark.parametrize("optimizer", ["adagrad", "no_l2"])
def test_steps(k, fields, optimizer):
    model, _, rows = warmed(k, fields, optimizer=OPTIMIZERS[optimizer], dtype="int16")
    for number, row in enumerate(rows[:3]):
        assert_same_step(model, row, number % 2, weight=1 + number)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"task": "regression"}], ids=str)
def test_steps_under_each_optimiser_and_after_a_new_field(optimizer, options):
    model, _, rows = warmed(4, 5, optimizer=OPTIMIZERS[optimizer], dtype="int16", **options)
    model.add_field("g")
    model.learn_many([{**row, "g": "a"} for row in rows[:3]], [1, 0, 1])
    for number, row in enumerate(rows[:3]):
        assert_same_step(model, {**row, "g": "a"}, number % 2)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-5, 3e-4], ids=["below any shift", "shifted out"])
@pytest.mark.parametrize("k", [4, 12], ids=["in int16", "through floats"])
def test_steps_far_below_one_rounding_add_up(k, rate):
    """The steps are under a hundredth of the vectors' unit, so rounding to nearest would lose all."""
    names, moved = list("abcdefgh"), []
    row = dict.fromkeys(names, "x")
    for dtype in ("float32", "int16"):
        model = pyfmrt.FFM(names, k=k, optimizer=pyfmrt.SGD(0, 2 * rate, 0, 0), dtype=dtype)
        model.learn(row, 1)
        start = Reference(model).vectors
        model.learn_many([row] * (rows := int(1.5 / rate)), [1] * rows)
        moved.append((Reference(model).vectors - start).ravel())
    exact, rounded = moved
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.25)  # chance spreads it by up to 0.06
    assert np.corrcoef(exact, rounded)[0, 1] > 0.9


@pytest.mark.parametrize("fields", [8, 39])
def test_adagrads_sums_grow_as_in_float32(fields):
    names, grown = [f"f{number}" for number in range(fields)], []
    rows = [dict.fromkeys(names, number % 3) for number in range(20_000)]
    for dtype in ("float32", "int16"):
        model = pyfmrt.FFM(names, optimizer=pyfmrt.AdaGrad(factor_rate=1e-3), dtype=dtype)
        model.learn_many(rows, [0, 1] * 10_000)
        grown.append(np.mean(Reference(model).factor_sums - 1))
    assert grown[1] == pytest.approx(grown[0], rel=0.1)


@pytest.mark.parametrize("k", [4, 12])
def test_a_row_that_outgrows_its_scale_gets_a_larger_one(k):
    rows, models = [{"a": a, "b": b} for a in "xy" for b in "xy"] * 500, []
    for dtype in ("float32", "int16"):
        models.append(pyfmrt.FFM(["a", "b"], k=k, optimizer=pyfmrt.SGD(0, 2, 0, 0), dtype=dtype))
        models[-1].learn_many(rows, [row["a"] == row["b"] for row in rows], [100] * len(rows))
    exact, rounded = (Reference(model).vectors for model in models)
    assert np.abs(exact).max() > 4
    np.testing.assert_allclose(rounded, exact, atol=0.02 * np.abs(exact).max())


def test_rounding_follows_from_the_seed():
    assert bytes_of(warmed(4, 9, dtype="int16", seed=3)[0]) == bytes_of(warmed(4, 9, dtype="int16", seed=3)[0])


@pytest.mark.parametrize("private", [False, True])
def test_an_int8_file_has_its_frequent_ids_first_unless_that_is_private(private):
    options = {"optimizer": pyfmrt.DPAdam(8, 1e-6, batch_size=50, public=["ids"])} if private else {}
    model = pyfmrt.FFM({"a": "id"}, **options)
    model.learn_many([{"a": key} for key in [1, 2, 3, *[5] * 10, *[9] * 87]], [1] * 100)
    stored = Reference(model.freeze("int8")).rows("index").copy().view([("key", "u8"), ("mark", "u4"), ("field", "u4")])
    used = np.sort(stored[stored["mark"] > 0], order="mark")
    assert used["key"].tolist() == ([1, 2, 3, 5, 9] if private else [9, 5, 1, 2, 3])
