"""Whether the overlap has taught the map enough for a cut-over, from which there is no way back.

The expected loss is what the retiring fields add to the old model's scores, on the share of rows whose arriving ids the
map has not met. That share is the Good-Turing estimate: the share of the overlap's ids that occurred only once.
"""

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.errors import InputError
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import tables
from pyfmrt.switch.sample import Sample
from pyfmrt.switch.spaces import Spaces, renumbering
from pyfmrt.table.layout import ENTRY, NO_FIELD

_TOLERATED_LOSS = 0.05  # of the log loss, or of a regression's variance
_LONG_OVERLAP = 1000  # rows, after which only rare ids are still missing
_TOLERATED_SHARES = 0.15, 0.5  # of what the retiring fields know, in a short and in a long overlap
_YOUNG_ROWS = 500  # a model with fewer learns it all again sooner than an overlap would teach the map
_MIN_SAMPLE = 64
_DRAWN_ROWS = 1024


def _unmet(spaces: Spaces, old: ModelParts, running: ModelParts, sample: Sample) -> Floats:
    """For each row, the share of its arriving ids that no other row had.

    It is 0 if other rows had all its retiring ids: a longer overlap would not make a field of one-off ids any better.
    """
    arriving, retiring = (
        sample.design([field for field in side if not spaces.all_numeric([field])])
        for side in (spaces.arriving, spaces.retiring)
    )
    once = np.maximum(arriving.per_feature(), tables.uses(running, arriving.keys)) <= 1
    ids, unmet = (np.bincount(arriving.rows, amounts, sample.height) for amounts in (None, once[arriving.columns]))
    is_new = np.bincount(retiring.rows, retiring.per_feature()[retiring.columns] == 1, sample.height) > 0
    shares = np.asarray(is_new * unmet / np.maximum(ids, 1))
    if shares.any() and (known := np.isin(tables.features(old)[1], spaces.retiring).sum()):
        missing = 1 - max(running.table.count, len(arriving.keys)) / known  # a backfill gives each id once
        shares *= np.clip(missing / shares.mean(), 0, 1)
    return shares


def drawn_rows(old: ModelParts) -> Sample:
    """Rows with one token in each field, drawn by how often the model has learned it."""
    (keys, fields), generator = tables.features(old), np.random.default_rng(0)
    present, uses = np.unique(fields[fields != NO_FIELD]), tables.uses(old, keys) + 1e-9
    entries = np.zeros((_DRAWN_ROWS, len(present)), ENTRY)
    for column, field in enumerate(present):
        own = fields == field
        entries["key"][:, column] = generator.choice(keys[own], _DRAWN_ROWS, p=uses[own] / uses[own].sum())
    entries["field"], entries["value"] = present, 1
    return Sample(entries.reshape(-1), np.repeat(np.arange(_DRAWN_ROWS), len(present)), _DRAWN_ROWS)


def _worth(spaces: Spaces, old: ModelParts, sample: Sample) -> Floats:
    """How much each row's loss would rise without the retiring fields, over the mean loss."""
    bare = sample.where(~np.isin(sample.entries["field"], spaces.retiring))
    scores, without = (rows.raw_scores(old) for rows in (sample, bare))
    if not old.settings.binary:
        return np.asarray((scores - without) ** 2 / max(float(np.mean(scores**2)), 1e-100))
    chances = 1 / (1 + np.exp(-scores))
    least, losses = (np.logaddexp(0, logits) - chances * logits for logits in (scores, without))
    return np.asarray((losses - least) / max(float(least.mean()), 1e-100))


def check_overlap(spaces: Spaces, old: ModelParts, running: ModelParts, sample: Sample, seen: int) -> None:
    if old.table.rows < _YOUNG_ROWS:
        return
    unmet = _unmet(spaces, old, running, sample)
    if sample.height < _MIN_SAMPLE and (drawn := drawn_rows(old)).places.keys() & set(spaces.retiring):
        worth = _worth(spaces, old, drawn).mean()
        loss = worth * (unmet.mean() if sample.height else 1)
    elif sample.height:
        by_row = _worth(spaces, old, sample.renumbered(renumbering(spaces.both, spaces.old)))
        worth, loss = by_row.mean(), (by_row * unmet).mean()
    else:  # buckets and imported ids have no field, so nothing tells what would be lost
        worth = loss = 1.0
    if loss > _TOLERATED_LOSS and loss > _TOLERATED_SHARES[seen >= _LONG_OVERLAP] * worth:
        raise InputError(
            f"too little overlap: after {seen:,} rows with both spaces, a cut-over would lose about {loss / worth:.0%} "
            "of what the retiring fields know. Learn more such rows, or abandon the switch and use add_field and "
            "remove_field"
        )
