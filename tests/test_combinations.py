"""Each pair of features works, or is refused with the reason that docs/reference/combinations.md gives."""

import itertools

import numpy as np
import pytest

import pyfmrt
from support.helpers import ROOT

FIELDS = dict.fromkeys("ab", "id")
IDS = np.random.default_rng(0).integers(6, size=(200, 2)).tolist()
ROWS, LABELS = [{"a": a, "b": 10 + b} for a, b in IDS], [int(a < 2) for a, _ in IDS]
OPTIONS = {
    "capped": {"max_features": 10},
    "private": {"optimizer": pyfmrt.DPAdam(8, 1e-6, batch_size=50), "buckets": 64},
    "DeepFM": {"kind": pyfmrt.DeepFM},
    "int16": {"dtype": "int16"},
}


def made(kind=pyfmrt.FFM, **options):
    model = kind(FIELDS, **options)
    model.learn_many(ROWS, LABELS)
    return model


def frozen(model, _):
    return model.freeze()


def mapped(model, folder):
    model.save(folder / "mapped.fmrt")
    return pyfmrt.load(folder / "mapped.fmrt", mmap=True)


def converted(model, folder):
    pyfmrt.convert.export_model(model, folder / "peer.model", "xlearn")
    return pyfmrt.convert.import_model(folder / "peer.model", fields=list(FIELDS), normalize=False)


def switching(model, _):
    switch = pyfmrt.SpaceSwitch(model, ["b"], {"c": "categorical"})
    switch.learn({**ROWS[0], "c": "new"}, 1, weight=0)
    return switch


def published(model, folder):
    with pyfmrt.Runtime(folder / "state", initial=model) as runtime:
        runtime.publish(folder / "feed")
    with pyfmrt.Replica(folder / "feed") as replica:
        return replica.model


def merged(model, _):
    return pyfmrt.merge([model, model], base=model)


ACTIONS = {action.__name__: action for action in (frozen, mapped, converted, switching, published, merged)}
PAIRS = [*itertools.product([*ACTIONS, *OPTIONS], ACTIONS), *itertools.combinations(OPTIONS, 2)]
REFUSED = {
    **dict.fromkeys(
        itertools.product(["frozen", "mapped", "published"], ["switching", "published", "merged"]), "only scores"
    ),
    **{("switching", then): "finish or abandon the switch first" for then in ("converted", "switching", "merged")},
    **{(first, "converted"): "cannot express this model" for first in ("private", "DeepFM")},
    ("capped", "private"): "how often ids occur",
    ("private", "switching"): "the overlap's rows",
    ("private", "merged"): "no ledger shows whether a row went into several models",
    ("private", "int16"): "learns in float32",
    ("DeepFM", "int16"): "is for an FFM",
}


def combined(first, second, folder):
    """A model with both features, and the scores that it should give."""
    if second in OPTIONS:
        model = made(**OPTIONS[first], **OPTIONS[second])
        return mapped(model, folder), model.score_many(ROWS)
    (folder / "first").mkdir()
    model = made(**OPTIONS[first]) if first in OPTIONS else ACTIONS[first](made(), folder / "first")
    scores = model.score_many(ROWS)
    return ACTIONS[second](model, folder), scores


def test_the_manual_gives_each_reason():
    texts = ((ROOT / "docs" / page).read_text() for page in ("reference/combinations.md", "background/privacy.md"))
    pages = " ".join(" ".join(texts).split())
    assert [reason for reason in REFUSED.values() if reason not in pages] == []


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_pair(first, second, tmp_path):
    if (first, second) in REFUSED:
        with pytest.raises(pyfmrt.Error, match=REFUSED[first, second]):
            combined(first, second, tmp_path)
    else:
        model, scores = combined(first, second, tmp_path)
        assert np.ptp(scores) > 0
        np.testing.assert_allclose(model.score_many(ROWS), scores, atol=1e-6)
