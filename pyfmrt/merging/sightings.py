"""Adds up the counters of ids that are on their way to `min_count`. _admission.pyx sets their layout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counters = NDArray[np.uint32]
_WAYS, _COUNT_BITS, _FINGERPRINT_BITS = 8, 12, 20
_MAX_COUNT = (1 << _COUNT_BITS) - 1


def joined_sightings(start: Counters | None, models: Sequence[Counters]) -> Counters:
    """The start's count plus each model's gain. Where more ids share a set than it has room for, the rarest go."""
    signed = [(counters, 1) for counters in models] + ([] if start is None else [(start, 1 - len(models))])
    names, counts = [], []
    for counters, sign in signed:
        used = np.flatnonzero(counters)
        names.append(used // _WAYS << _FINGERPRINT_BITS | counters[used] >> _COUNT_BITS)
        counts.append((counters[used] & _MAX_COUNT).astype(np.int64) * sign)
    ids, inverse = np.unique(np.concatenate(names), return_inverse=True)
    totals = np.minimum(np.bincount(inverse, np.concatenate(counts)), _MAX_COUNT).astype(np.int64)
    order = np.lexsort((-totals, ids >> _FINGERPRINT_BITS))
    ids, totals = ids[order], totals[order]
    sets = ids >> _FINGERPRINT_BITS
    ways = np.arange(len(ids)) - np.searchsorted(sets, sets)
    kept = (ways < _WAYS) & (totals > 0)
    joined = np.zeros_like(models[0])
    joined[(sets * _WAYS + ways)[kept]] = (ids % (1 << _FINGERPRINT_BITS) << _COUNT_BITS | totals)[kept]
    return joined
