"""The arithmetic of a merge: iterative parameter mixing (Juan, Lefortier and Chapelle 2017), by key.

A weight is the mean over the models that changed it, by how many rows each had with that feature. A model that never
met an id has no say in it. An AdaGrad sum is the start's plus what each model added: a plain sum of the models' would
count the start once for each, and multiply it by their number in every round. Adam's moments are means, as the
weights are.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.merging.features import Features, Keys, Places, blended, find
from pyfmrt.merging.networks import NetworkMixture
from pyfmrt.settings import Settings
from pyfmrt.table.layout import RUNNING_STATE, piece_rows


class Mixture:
    """Takes the models one at a time, so that they need not all be in memory. `keys` holds every key to come."""

    def __init__(self, start: Features, keys: Keys, settings: Settings, columns: int) -> None:
        self._settings, self._start_totals = settings, start.totals
        self._mixed = mixed = Features.blank(keys, settings, columns)._replace(totals=dict(start.totals))
        places = np.searchsorted(keys, start.keys)
        mixed.fields[places] = start.fields
        for ours, theirs in ((mixed.weights, start.weights), (mixed.state, start.state)):
            for name in theirs.dtype.names or ():
                (ours[name][:, : start.columns] if ours[name].ndim > 1 else ours[name])[places] = theirs[name]
        self._start_state = mixed.state.copy()
        self._held = find(keys, start.keys)[1]
        self._votes = np.zeros((len(keys), 1 + columns), np.float32)  # for the linear weight, and each vector
        self._recency = np.zeros(len(keys))  # how far through its model's rows a feature was last used
        self._network = NetworkMixture(start.totals["network"]) if settings.network else None

    def add(self, changes: Features, numbers: Places | None = None) -> None:
        """`changes` has the rows that one model changed. `numbers` has ours for each of its fields, or -1."""
        totals = changes.totals
        self._add_totals(totals)
        if self._network is not None:
            self._network.add(totals["network"], numbers, self._rows_of(totals), self._stretch(totals["pair_scale"]))
        targets = np.arange(changes.columns)
        if self._settings.field_aware and numbers is not None and len(numbers):
            targets = numbers
        step = piece_rows(changes.weights.itemsize)
        for first in range(0, len(changes.keys), step):
            piece = Features._make([*(array[first : first + step] for array in changes[:4]), changes.totals])
            self._add_piece(piece, targets)

    def _rows_of(self, totals: dict[str, Any]) -> int:
        return int(totals["rows"] - self._start_totals["rows"])

    def _add_totals(self, theirs: dict[str, Any]) -> None:
        ours, start = self._mixed.totals, self._start_totals
        for name in ("rows", "evictions", "bias_sum"):
            ours[name] += max(theirs[name] - start[name], 0)
        share = self._rows_of(theirs) / self._rows_of(ours) if self._rows_of(ours) else 1
        ours["bias"] = blended(ours["bias"], theirs["bias"], share)
        if "bias_moments" in ours:
            ours["bias_moments"] = blended(np.array(ours["bias_moments"]), np.array(theirs["bias_moments"]), share)
        gained = max(theirs["running"]["information"] - start["running"]["information"], 0)
        if share >= 0.5 or not ours["pair_scale"]:
            labels = theirs["running"]["labels"]
            if ours["pair_scale"] and theirs["pair_scale"] and labels["reference"]:  # it goes with the pair scale
                labels = {**labels, "reference": labels["reference"] * ours["pair_scale"] / theirs["pair_scale"]}
            ours["running"] = {**theirs["running"], "information": ours["running"]["information"], "labels": labels}
        ours["running"] = {**ours["running"], "information": ours["running"]["information"] + gained}
        ours["pair_scale"] = ours["pair_scale"] or theirs["pair_scale"]

    def _add_piece(self, piece: Features, targets: Places) -> None:
        weights, state, start = self._mixed.weights, self._mixed.state, self._start_state
        rows = np.searchsorted(self._mixed.keys, piece.keys)
        sources: Any = np.flatnonzero(targets >= 0)
        cells: Any = rows[:, None], targets[sources]
        if np.array_equal(targets, np.arange(self._mixed.columns)):  # as usual, and much the faster to index
            sources, cells = slice(None), rows
        # An id that was evicted and came back has fewer uses, and smaller sums, than it had at the start.
        uses = np.maximum(piece.state["uses"], start["uses"][rows]) - start["uses"][rows]
        votes = np.maximum(uses, 1).astype(np.float32)
        linear_votes, vector_votes = self._votes[:, 0], self._votes[:, 1:]
        linear_votes[rows] += votes
        vector_votes[cells] += votes[:, None]
        linear_shares = votes / linear_votes[rows]
        weights["linear"][rows] = blended(weights["linear"][rows], piece.weights["linear"], linear_shares)
        vectors = piece.weights["vectors"][:, sources] * self._stretch(piece.totals["pair_scale"])
        shares = (votes[:, None] / vector_votes[cells])[..., None]
        weights["vectors"][cells] = blended(weights["vectors"][cells], vectors, shares)

        for name in set(state.dtype.names or ()) - {"uses", "stamp"}:
            by_column = state[name].ndim > 1
            place, share = (cells, shares) if by_column else (rows, linear_shares)
            theirs = piece.state[name][:, sources] if by_column else piece.state[name]
            if self._settings.update_rule.has_moments or name in RUNNING_STATE:
                state[name][place] = blended(state[name][place], theirs, share)
            else:
                state[name][place] += np.maximum(theirs.astype(np.float64) - start[name][place], 0)
        state["uses"][rows] += uses
        used = (piece.state["stamp"].astype(np.float64) - self._start_totals["rows"]) / max(
            self._rows_of(piece.totals), 1
        )
        self._recency[rows] = np.maximum(self._recency[rows], used)
        self._mixed.fields[rows], self._held[rows] = piece.fields, True

    def _stretch(self, pair_scale: float) -> float:
        """A model's first row fixes its scale of the pair terms. Times this, its vectors score the same under ours."""
        return math.sqrt(pair_scale / self._mixed.totals["pair_scale"]) if pair_scale else 1.0

    def result(self, erased: Keys | None = None, forgotten: Keys | None = None) -> Features:
        """`erased` has the start's keys that some model no longer holds, and `forgotten` those that none evicted."""
        mixed, kept, changed = self._mixed, self._held, self._votes[:, 0] > 0
        stamps = self._start_totals["rows"] + np.rint(self._recency[changed] * self._rows_of(mixed.totals))
        mixed.state["stamp"][changed] = stamps
        if erased is not None:
            places = np.searchsorted(mixed.keys, erased)
            kept[places] = changed[places]  # the model may only have lacked room
        if forgotten is not None:
            kept[np.searchsorted(mixed.keys, forgotten)] = False
        # As a table holds them, so that a round is the same with or without one.
        for name in mixed.totals.keys() & {"bias_sum", "bias_moments"}:
            mixed.totals[name] = np.array(mixed.totals[name], np.float32).tolist()
        if self._network is not None:
            mixed.totals["network"] = self._network.result()
        self._evict(kept)
        return mixed.where(kept)

    def _evict(self, kept: NDArray[np.bool_]) -> None:
        """Down to `max_features`. As in a model, those go that have the fewest uses for the rows since their last."""
        held, state, totals = np.flatnonzero(kept), self._mixed.state, self._mixed.totals
        if (excess := len(held) - (self._settings.max_features or len(held))) > 0:
            uses, age = state["uses"][held], totals["rows"] + 1.0 - state["stamp"][held]
            kept[held[np.lexsort((uses / np.maximum(age, 1), uses > 1))[:excess]]] = False
            totals["evictions"] += excess
