"""What a value means, and which are refused."""

import collections
import datetime
import decimal
import itertools
import math
import types

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt.rows._batch import Batch
from pyfmrt.scorer import describe
from support.helpers import bytes_of, file_of, run_python
from support.portable import PortableModel, feature_of, key_of
from support.samples import FIELDS, KINDS, mixed_rows, trained

seeded = settings(derandomize=True, database=None, deadline=None)
CODEC = describe(pyfmrt.FM(FIELDS)).schema.codec


def features(row):
    batch = Batch()
    CODEC.encode([row], batch)
    return [(key, value) for _, key, value, _ in batch.row(0)]


def test_keys_are_xxh64_at_every_length():
    for length in range(1, 100):
        token = "".join(chr(97 + at * 7 % 26) for at in range(length))
        assert features({"site": token}) == [
            (xxhash.xxh64_intdigest(token.encode(), xxhash.xxh64_intdigest(b"site")), 1)
        ]


@seeded
@given(st.text(min_size=1) | st.text("-+.01e \r\n", min_size=1, max_size=12))
def test_any_text_is_a_token(text):
    assert features({"site": text}) == [one for one in [feature_of({"name": "site", "kind": "token"}, text)] if one[1]]


@pytest.mark.parametrize("length", range(6, 19))
def test_one_odd_character_anywhere_in_an_id_is_seen(length):
    for digit, at, odd in itertools.product("1a", range(length), " \t\r\n.-+,/0Eeé"):
        text = digit * at + odd + digit * (length - at - 1)
        assert features({"site": text}) == [feature_of({"name": "site", "kind": "token"}, text)]


@seeded
@given(st.integers(-50, 20_000) | st.floats(-1e15, 1e15))
def test_numbers_and_their_text_agree_with_the_documented_rules(number):
    for field in ({"name": "age", "kind": "log-bins"}, {"name": "price", "kind": "bins", "edges": [1, 5, 20]}):
        assert (
            features({field["name"]: number}) == features({field["name"]: repr(number)}) == [feature_of(field, number)]
        )
    expected = [(key_of("bid", ""), np.float32(number))] if np.float32(number) else []
    assert features({"bid": number}) == features({"bid": repr(number)}) == expected


@pytest.mark.parametrize(
    ("token", "spellings"),
    [
        ("14", [14, 14.0, "14", "14.0", "14.000", b"14", np.int8(14), np.uint64(14), np.float32(14), np.str_("14")]),
        ("14", [decimal.Decimal("14.0"), bytearray(b"14"), np.array(14), [14], (14,), {14}, {14: 1}, np.array([14])]),
        ("-3", [-3, "-3.00"]),
        ("True", [True, np.True_, "true", "TRUE"]),
        ("0", [0, "-0.0", decimal.Decimal("0E-18")]),
        ("#4591870180066957722", [0.1, "0.10", "1.0E-1", np.float32(0.1), "0.10000000149011612"]),
        ("@1709251200000000", [datetime.date(2024, 3, 1), np.datetime64("2024-03-01", "ns"), "2024-03-01T01:00+01"]),
        ("a\nb", ["a\r\nb", " a\rb\t"]),
        (str(2**70), [2**70]),
        *((text, [text]) for text in ("007", "61e10608", "inf", "nan", "14.", ".0", "01.50", "1.2.0", "NA", "Łódź")),
    ],
)
def test_spellings_of_one_token(token, spellings):
    for spelling in spellings:
        assert features({"site": spelling}) == [(key_of("site", token), 1)]


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("value", [None, "", b"", math.nan, np.float32("nan"), np.datetime64("NaT", "s")], ids=repr)
def test_missing_values(field, value):
    assert features({field: value}) == []


@pytest.mark.parametrize("count", [0, 3, 200, 2000])
@pytest.mark.parametrize("odd", [[], [None, ""], ["Łódź"], [0.5, b"x"]], ids=repr)
def test_a_list_is_its_tokens_in_order_of_key_whatever_its_length_and_types(count, odd):
    tokens = [*range(count), *odd]
    expected = sorted(feature for token in tokens for feature in features({"tags": token}))
    for cell in (tokens, tuple(tokens), set(tokens)):
        assert features({"bid": 2, "tags": cell, "site": "a"}) == [
            *features({"site": "a"}), *expected, *features({"bid": 2}),
        ]  # fmt: skip


def test_any_mapping_in_any_order_is_the_same_row():
    class Request:
        def __init__(self):
            self.site, self.ad, self.bid = "s1", "a2", 0.5

    row = {"site": "s1", "ad": "a2", "bid": 0.5}
    with_gap = {"gone": 1, **row}
    del with_gap["gone"]
    once_general = {1: 1, **row}
    del once_general[1]
    fresh_names = {"".join(name): value for name, value in row.items()}
    others = [dict(reversed(row.items())), collections.OrderedDict(row), types.MappingProxyType(row), fresh_names]
    for other in [*others, vars(Request()), with_gap, once_general, {np.str_(name): row[name] for name in row}]:
        assert features(other) == features(row)


def test_a_value_that_empties_its_own_row_does_no_harm():
    class Meddler(dict):
        def __iter__(self):
            row.clear()
            return iter(["t1"])

    row = {"tags": Meddler(t1=1), "site": "".join(["s", "1"]), "ad": "".join(["a", "1"])}
    assert features(row) == features({"tags": "t1", "site": "s1", "ad": "a1"})


BAD_ROWS = [
    ({"bid": 3e19}, "field 'bid'.*beyond"),
    ({"bid": math.inf}, "infinite"),
    ({"age": "-inf"}, "infinite"),
    ({"site": math.inf}, "infinite"),
    ({"bid": "abc"}, "'abc' is not a number"),
    ({"bid": [1, 2]}, "cannot take the list"),
    ({"bid": 10**400}, "beyond"),
    ({"site": 2.0**60}, "lost digits"),
    ({"site": "\ud800"}, "UTF-8"),
    ({"site": object()}, "cannot take the object"),
    ({"site": 1j}, "cannot take the complex"),
    ({"tags": [["nested"]]}, "cannot be a token"),
    ({"tags": {"a": "heavy"}}, "must be a number"),
    ({"tags": {"a": math.inf}}, "infinite"),
    ({"item": -1}, "not an id"),
    ({"item": 2**64}, "not an id"),
    ({"item": 2.5}, "not an id"),
    ({3: "a"}, "field names"),
    ("site=a", "a row is a mapping"),
    (None, "a row is a mapping"),
    ([(0, 1, 1, 1)], "numbered row holds"),
    ([(-1, 1, 1)], "not a field number"),
    ([(0, -1, 1)], "not an id"),
    ([(0, 2**64, 1)], "not an id"),
    ([(0, 2.5, 1)], "not an id"),
    ([(0, 1, math.inf)], "infinite"),
    ([(0, 1, "x")], "must be a number"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_ROWS, ids=[cause for _, cause in BAD_ROWS])
def test_a_bad_row_is_refused_with_its_cause_and_changes_nothing(row, cause):
    model = trained(KINDS["ffm"], on_unknown_field="add")
    before, good = bytes_of(model), {"site": "new", "brand new field": "x"}
    row = {"ad": "new too", **row} if isinstance(row, dict) else row
    for call in (
        model.score,
        model.explain,
        lambda row: model.learn(row, 1),
        lambda row: model.score_candidates(row, []),
    ):
        with pytest.raises(pyfmrt.InputError, match=cause):
            call(row)
    for call in (
        model.score_many,
        model.prepare,
        *(lambda rows, f=f: f(rows, [1, 1]) for f in (model.learn_many, model.fit)),
    ):
        with pytest.raises(pyfmrt.InputError, match=f"row 1: .*{cause}"):
            call([good, row])
    assert bytes_of(model) == before


@pytest.mark.parametrize(
    ("label", "weight"),
    [
        (math.nan, 1),
        (math.inf, 1),
        (2, 1),
        (1.5, 1),
        ("1", 1),
        (None, 1),
        (1, math.nan),
        (1, math.inf),
        (1, -1),
        (1, "2"),
    ],
)
def test_a_bad_label_or_weight_changes_nothing(make, label, weight):
    model = make()
    with pytest.raises(pyfmrt.InputError, match=r"label|weight"):
        model.learn({"site": "a"}, label, weight)
    with pytest.raises(pyfmrt.InputError, match=r"row 1: .*(label|weight)"):
        model.learn_many([{"site": "a"}] * 2, [1, label], [1, weight])
    assert bytes_of(model) == bytes_of(make())


@pytest.mark.parametrize("labels", [[1], [1, 0, 1], None, "click", [[1, 0], [0, 1]]], ids=repr)
def test_labels_that_do_not_match_the_rows_change_nothing(make, labels):
    model = make()
    with pytest.raises(pyfmrt.InputError, match=r"labels|click"):
        model.learn_many([{"site": "a"}] * 2, labels)
    assert model.stats()["rows"] == 0


def all_finite(model):
    stored = PortableModel(file_of(model))
    return (
        np.isfinite(stored.vectors).all() and np.isfinite(stored.linear).all() and math.isfinite(stored.totals["bias"])
    )


@pytest.mark.parametrize("optimizer", [pyfmrt.AdaGrad(), pyfmrt.AdaGrad(per_weight=True), pyfmrt.SGD()], ids=repr)
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_unscaled_numbers_leave_the_model_finite(make, optimizer, task):
    model = make({"impressions": "numeric", "spend": "numeric"}, optimizer=optimizer, task=task)
    scores = model.learn_many([{"impressions": 48000, "spend": 7300}] * 200, [0, 1] * 100)
    assert np.isfinite(scores).all() and all_finite(model)


EXTREMES = st.sampled_from([1e15, -1e15, 1e9, 1, -1, 1e-9, 1e-38, 1e-45])
WILD = {"learning_rate": 1000, "factor_rate": 1000, "l2": 1000, "factor_l2": 1000}


@seeded
@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from(
        [pyfmrt.AdaGrad(**WILD), pyfmrt.AdaGrad(**WILD, per_weight=True), pyfmrt.SGD(**WILD), pyfmrt.SGD()]
    ),
    st.booleans(),
    st.lists(st.tuples(*[EXTREMES] * 5), min_size=1, max_size=8),
)
def test_no_accepted_input_leaves_a_number_that_is_not_finite(kind, optimizer, normalize, examples):
    model = KINDS[kind](["a", "b"], optimizer=optimizer, normalize=normalize, task="regression")
    for x, y, z, label, weight in examples * 10:
        assert math.isfinite(model.learn({"a": {"x": x}, "b": {"y": y, "z": z}}, label, abs(weight)))
    assert all_finite(model)
    model.__reduce__()[0](file_of(model))  # loading checks the optimiser's state too


def test_the_model_still_learns_after_a_huge_value(make):
    model = make()
    model.learn({"bid": 1e15, "site": "a"}, 0)
    model.learn_many([{"site": "a"}] * 500, [1] * 500)
    assert model.score({"site": "a"}) > 0.8


def test_ids_take_memory_by_their_count():
    model = pyfmrt.FM()
    model.learn([(key, 1.0) for key in (0, 1, 2**31, 2**32 + 1, 2**64 - 1)], 1)
    assert model.n_features == 5 and model.stats()["bytes"] < 1e6


def test_unknown_ids_and_field_numbers_are_skipped_but_count_in_the_norm():
    plain, normalized = (pyfmrt.FFM(dict.fromkeys("abc", "id"), normalize=flag) for flag in (False, True))
    for model in (plain, normalized):
        model.learn([(0, 2, 1), (1, 900, 1)], 1)
    assert plain.score([(0, 2, 1)]) == plain.score([(0, 2, 1), (1, 450, 1)]) == plain.score([(0, 2, 1), (3, 900, 1)])
    bias, linear = normalized.score([], raw=True), normalized.explain([(0, 2, 1)])["features"]["a"]
    assert normalized.score([(0, 2, 3), (3, 450, 4)], raw=True) == pytest.approx(bias + linear * 3 / 5)
    assert plain.score({"a": 2, "b": "900"}) == plain.score([(0, 2, 1), (1, 900, 1)])


def test_numbered_rows_in_any_array_type():
    model, row = pyfmrt.FFM(), [[0, 5, 1], [1, 8, 2]]
    model.learn(row, 1)
    read_only = np.array(row)
    read_only.flags.writeable = False
    forms = [np.array(row, dtype) for dtype in (np.int32, np.int64, np.float64)]
    forms += [read_only, np.repeat(row, 2, axis=1)[:, ::2], tuple(map(tuple, row))]
    assert {model.score(form) for form in forms} == {model.score(row)} != {model.score([])}
    with pytest.raises(pyfmrt.InputError, match="needs each id's field"):
        model.score([(5, 1.0)])


@pytest.mark.parametrize(
    "options",
    [
        {"k": -1}, {"k": 2.5}, {"k": 10**6}, {"task": "ranking"}, {"optimizer": "sgd"}, {"normalize": "yes"},
        {"seed": -1}, {"negative_rate": 0}, {"negative_rate": 0.5, "task": "regression"}, {"on_unknown_field": "x"},
        {"fields": "site"}, {"fields": ["a", "a"]}, {"fields": {"a": "text"}}, {"fields": [1]}, {"max_features": 0},
    ],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused(options):
    with pytest.raises(pyfmrt.InputError, match=next(iter(options)).rstrip("s")):
        pyfmrt.FFM(**options)


def test_a_model_that_outgrows_memory_says_what_it_needs_and_goes_on_scoring():
    printed = run_python("""
        import pyfmrt
        from support import helpers
        model = pyfmrt.FFM({str(number): "id" for number in range(64)}, k=64)
        helpers.cap_memory(64 << 20)
        try:
            for key in range(0, 2**20, 2):
                before = model.score([(0, 0, 1)]), model.n_features
                model.learn([(0, key, 1), (1, key + 1, 1)], 1)
        except pyfmrt.Error as error:
            print(error, before == (model.score([(0, 0, 1)]), model.n_features))
    """)
    assert "out of memory" in printed and printed.endswith("bytes more True")


def test_metrics_are_finite_or_undefined():
    model = pyfmrt.FM(["x"], k=0, optimizer=pyfmrt.SGD(learning_rate=1000))
    model.learn({"x": 1}, 1)
    high, low = {"x": {1: 1e6}}, {"x": {1: -1e6}}
    assert model.score(high, raw=True) > 800 < -model.score(low, raw=True)
    assert math.isfinite(pyfmrt.evaluate(model, [high, low] * 2, [0, 0, 1, 1])["logloss"])
    unclicked = pyfmrt.evaluate(model, [{"x": 1}] * 20, [0] * 20)
    assert unclicked["auc"] is unclicked["calibration"] is pyfmrt.evaluate(model, [], [])["logloss"] is None


def test_metrics_follow_their_definitions():
    model, (rows, labels) = trained(KINDS["ffm"]), mixed_rows(100, seed=2)
    rows, labels = rows + rows[:10], np.array(labels + [1] * 10)  # with ties
    scores = model.score_many(rows)
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    assert pyfmrt.evaluate(model, rows, labels) == pytest.approx(
        {
            "rows": 110,
            "logloss": -np.log(np.where(labels, scores, 1 - scores)).mean(),
            "baseline": -np.log(np.where(labels, labels.mean(), 1 - labels.mean())).mean(),
            "auc": ((gaps > 0) + (gaps == 0) / 2).mean(),
            "calibration": scores.mean() / labels.mean(),
            "mean_score": scores.mean(),
            "mean_label": labels.mean(),
        }
    )
