"""What a DeepFM has beyond the contract of every model."""

import pickle

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt.scorer import describe
from support.forged_files import rewritten
from support.helpers import file_of
from support.samples import FIELDS, mixed_rows, trained

ROWS, LABELS = mixed_rows(100, seed=1)
OPTIMIZERS = [pyfmrt.AdaGrad(), pyfmrt.SGD(), pyfmrt.Adam()]


def parity(count):
    """Labels that no sum of pairs can follow."""
    bits = np.random.default_rng(0).integers(2, size=(count, 4))
    return [dict(zip("abcd", row, strict=True)) for row in bits.tolist()], bits[:, :3].sum(axis=1) % 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_the_network_learns_what_pairs_cannot(optimizer):
    rows, labels = parity(6000)
    losses = [
        kind(list("abcd"), optimizer=optimizer).fit(rows, labels, epochs=3)[-1]["train_loss"]
        for kind in (pyfmrt.FM, pyfmrt.DeepFM)
    ]
    assert losses[0] > 0.68 and losses[1] < 0.05


def test_a_late_field_reaches_the_network():
    rows, labels = parity(6000)
    model = pyfmrt.DeepFM(list("abd"), on_unknown_field="ignore")
    assert model.fit(rows, labels)[-1]["train_loss"] > 0.68
    model.add_field("c")
    assert model.fit(rows, labels, epochs=3)[-1]["train_loss"] < 0.05
    parts = model.explain(rows[0])
    assert abs(parts["network"]) > abs(parts["raw"] - parts["network"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_removed_field_leaves_nothing_in_the_network_of_a_file(optimizer):
    model = trained(pyfmrt.DeepFM, fields=FIELDS, optimizer=optimizer)
    model.remove_field("ad")
    weights = describe(pickle.loads(pickle.dumps(model))).table.totals["network"]
    assert [bool(matrix.any()) for matrix in weights.layers().fields] == [name != "ad" for name in FIELDS]
    if weights.plan.has_moments:
        for plane in np.split(np.frombuffer(weights.state, np.float32), 2):
            assert plane.any() and not weights.plan.views(plane).fields[1].any()


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, pyfmrt.SGD(1000, 1000, network_rate=1000)], ids=repr)
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_no_accepted_row_makes_a_weight_infinite(optimizer, task):
    model = pyfmrt.DeepFM(FIELDS, optimizer=optimizer, task=task)
    for number, size in enumerate([1, 1e15, 1e-30, -1e15, 1e7, 1] * 20):
        label = size if task == "regression" else number % 2
        model.learn({"bid": size, "tags": {"a": -size, "b": 1e15}, "site": "s"}, label, weight=abs(size))
    assert np.isfinite(pickle.loads(pickle.dumps(model)).score_many(ROWS)).all()


def test_ids_without_fields_are_taken_only_where_there_is_one_field():
    assert pyfmrt.DeepFM().learn([(1, 1.0), (2, 1.0)], 1) == 0.5
    with pytest.raises(pyfmrt.InputError, match="needs each id's field"):
        pyfmrt.DeepFM(dict.fromkeys("ab", "id")).score([(1, 1.0), (2, 1.0)])


def test_freezing_drops_the_state_of_the_network():
    model = trained(pyfmrt.DeepFM, fields=FIELDS, optimizer=pyfmrt.Adam())
    full, frozen = (msgpack.unpackb(file_of(kept))["header"]["totals"]["network"] for kept in (model, model.freeze()))
    assert len(full["state"]) == 2 * len(full["weights"]) and frozen == {**full, "state": b""}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": ()}, "1 to 8 layers"),
        ({"hidden": [4] * 9}, "1 to 8 layers"),
        ({"hidden": 64}, "a sequence of numbers"),
        ({"hidden": np.array(4)}, "a sequence of numbers"),
        ({"hidden": "64"}, "a sequence of numbers"),
        ({"hidden": [0]}, "from 1 to 4,096"),
        ({"hidden": [4096, 4096]}, "4,000,000 weights"),
        ({"hidden": [4096], "k": 256}, "can have 3 fields"),
        ({"k": 0}, "k must be a whole number from 1"),
        ({"buckets": 0}, "buckets must be"),
        ({"optimizer": pyfmrt.SGD(adaptive_l2=True)}, "is for an FM"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(pyfmrt.InputError, match=cause):
        pyfmrt.DeepFM(FIELDS, **options)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_only_a_deepfm_has_layers(kind):
    with pytest.raises(pyfmrt.InputError, match="no other kind of model"):
        kind(FIELDS, hidden=(8,))


def test_a_file_with_a_number_in_its_padding_is_refused(tmp_path):
    def spoil(_, arrays):
        arrays["weights"].view("<f4")[3] = 1

    (tmp_path / "model.fmrt").write_bytes(rewritten(file_of(trained(pyfmrt.DeepFM, fields=FIELDS, k=3)), spoil))
    with pytest.raises(pyfmrt.ModelFileError, match="padding is not zero"):
        pyfmrt.load(tmp_path / "model.fmrt")
