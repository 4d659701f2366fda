"""Which arriving ids took their weights from which retiring tokens, so that erasing a token also erases its copies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.switch.sample import Sample
from pyfmrt.switch.spaces import Group
from pyfmrt.table._table import Table

Pairs = NDArray[np.uint64]  # an arriving key and a retiring one in each row
_MAX_SOURCES = 8  # an arriving id with more, such as a topic, holds a mean and nobody's weights
_MAX_COPIES = 64  # a retiring token with more, such as a browser, is no person's
_MAX_ROW_PAIRS = 64
_MANY = 0  # stands for more than _MAX_SOURCES sources


def pairs_in(sample: Sample, groups: list[Group]) -> Pairs:
    """The tokens that came together in a row."""
    found, keys = [np.empty((0, 2), np.uint64)], sample.entries["key"]
    for group in groups:
        arriving, retiring = (np.flatnonzero(np.isin(sample.entries["field"], side)) for side in group[::-1])
        sources, ids = (np.bincount(sample.rows[side], minlength=sample.height) for side in (retiring, arriving))
        counts = np.where(sources * ids <= _MAX_ROW_PAIRS, sources, 0)[sample.rows[arriving]]
        firsts = (np.cumsum(sources) - sources)[sample.rows[arriving]]
        places = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        found.append(np.column_stack([np.repeat(keys[arriving], counts), keys[retiring[places]]]))
    return _distinct(np.concatenate(found))


def _distinct(pairs: Pairs) -> Pairs:
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    pairs = pairs[np.append(True, (pairs[1:] != pairs[:-1]).any(axis=1))[: len(pairs)]]
    ids, places, counts = np.unique(pairs[:, 0], return_inverse=True, return_counts=True)
    many = (counts > _MAX_SOURCES) | np.isin(ids, pairs[pairs[:, 1] == _MANY, 0])
    return np.concatenate([pairs[~many[places]], np.column_stack([ids[many], np.full_like(ids[many], _MANY)])])


class Provenance(NamedTuple):
    """Pairs may repeat, until there are twice as many as after the last compaction."""

    chunks: tuple[Pairs, ...] = ()
    compacted: int = 0

    def pairs(self) -> Pairs:
        return np.concatenate([np.empty((0, 2), np.uint64), *self.chunks])

    def plus(self, pairs: Pairs, running_map: Table) -> "Provenance":
        """Ids that the map has evicted go at a compaction."""
        grown = self._replace(chunks=(*self.chunks, pairs))
        if sum(map(len, grown.chunks)) <= 2 * self.compacted:
            return grown
        pairs = _distinct(grown.pairs())
        pairs = pairs[running_map.holds(pairs[:, 0].copy())]
        return Provenance((pairs,), len(pairs))

    def without(self, keys: NDArray[np.uint64]) -> tuple["Provenance", list[int]]:
        """Also the arriving ids that hold copies of those tokens' weights."""
        pairs = self.pairs()
        ids = pairs[np.isin(pairs[:, 1], keys), 0]
        related = _distinct(pairs[np.isin(pairs[:, 0], ids)])
        copies = np.unique(related[np.isin(related[:, 1], keys), 0])
        rest = self._replace(chunks=(pairs[~np.isin(pairs, keys).any(axis=1)],))
        return rest, copies.tolist() if len(copies) <= _MAX_COPIES * len(keys) else []
