"""Scoring during a switch.

A stage is one phase with one set of fields. A change of either makes a new stage, so a call under
way keeps the one it began with. Its schema ends with the fields that are read but not scored: the
arriving ones during the overlap, and the retired ones after it. A row is encoded once for both models.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from pyfmrt.engine._auction cimport Candidates
from pyfmrt.engine._engine cimport LONG_AUCTION, Engine, borrow, checked_label, checked_weight, give_back, view_of
from pyfmrt.engine._forward cimport (
    IDENTITY, ModelView, RowBuffers, Rules, Workspace, bucket_key, output, raw_score, reserve, sums_of,
)
from pyfmrt.engine._learning cimport Example, OptimizerParams, learn_row
from pyfmrt.kernels._types cimport NO_FIELD, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.switch._hedge cimport Hedge
from pyfmrt.table._table cimport DONE, Status, Table
from pyfmrt.util._sync cimport ForkAware, Pin, fork_count, pin, unpin

import numpy as np

from pyfmrt.errors import InputError

MAX_WEIGHT = 1e12  # that the map gives a feature: times a value, it still fits a float32
WEIGHT_LIMIT = MAX_WEIGHT


cdef int learn_in(
    Table table, ModelView view, const OptimizerParams* params, Example example, RowBuffers* work, bint holds_gil,
    double* raw,
) except -1 nogil:
    view.holds_gil = holds_gil
    reserve(work, &view.shape, example.count)
    cdef Pin pinned = pin(&view.store.readers, holds_gil)
    cdef Status status = learn_row(&view, params, example, work, raw)
    unpin(&view.store.readers, pinned)
    if status != DONE:
        with gil:
            table.raise_for(status)
    return 0


cdef inline double _raw_in(
    ModelView view, const Entry* entries, int count, RowBuffers* work, bint holds_gil
) noexcept nogil:
    view.holds_gil = holds_gil
    cdef Pin pinned = pin(&view.store.readers, holds_gil)
    cdef double raw = raw_score(&view, sums_of(&view, entries, count, work))
    unpin(&view.store.readers, pinned)
    return raw


cdef int _auction_in(
    ModelView view, Candidates candidates, Batch context, const int64_t* select, double[::1] out, Workspace space
) except -1:
    """The candidates' raw scores."""
    cdef Rules unlinked = view.rules[0]
    unlinked.link, unlinked.offset, unlinked.low, unlinked.high = IDENTITY, 0, -INFINITY, INFINITY
    view.rules, view.holds_gil = &unlinked, out.shape[0] < LONG_AUCTION
    cdef Pin pinned = pin(&view.store.readers, True)
    try:
        if view.holds_gil:
            candidates.score(&view, context, select, out.shape[0], &out[0], &space.work)
        else:
            with nogil:
                candidates.score(&view, context, select, out.shape[0], &out[0], &space.work)
    finally:
        unpin(&view.store.readers, pinned)
    return 0


cdef Candidates _seen_candidates(Candidates candidates, int seen_fields):
    cdef Batch batch = candidates.batch, seen
    cdef int64_t i, row
    cdef bint hidden = False
    for i in range(batch.size):
        hidden |= (batch.entries[i].field >= seen_fields) & (batch.entries[i].field != NO_FIELD)
    if not hidden:
        return candidates
    seen = Batch()
    seen.has_named_rows = batch.has_named_rows
    seen.reserve(batch.size)
    for row in range(batch.rows):
        seen.size += keep_seen(
            batch.entries + batch.starts[row], batch.starts[row + 1] - batch.starts[row], seen_fields,
            seen.entries + seen.size,
        )
        seen.end_row()
    return Candidates(seen, candidates.schema)


@cython.auto_pickle(False)
cdef class Stage(Engine):
    """Scores with `old`, joined to `new` by the hedge if there is one. Subclasses learn."""

    def __init__(self, settings, schema, int seen_fields, Table old not None, Table new=None, Hedge hedge=None):
        Engine.__init__(self, settings, schema, old)
        self._new, self.seen_fields, self._row, self._keyed = new, seen_fields, Batch(), Batch()
        self.old_view = view_of(self, old, seen_fields, True)
        if new is not None:
            self.new_view, self._hedge = view_of(self, new, seen_fields, True), hedge

    cdef double joint_score(self, const Entry* entries, int count, RowBuffers* work, bint holds_gil) except? -1 nogil:
        cdef double share = 1 if self._hedge is None else self._hedge.share, raw = 0
        reserve(work, &self.old_view.shape, count)
        if share > 0:
            raw = share * _raw_in(self.old_view, entries, count, work, holds_gil)
        if share < 1:
            raw += (1 - share) * _raw_in(self.new_view, entries, count, work, holds_gil)
        return raw

    cdef int learn_in_old(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        if not self.params.is_private:
            return learn_in(self.table, self.old_view, &self.params, example, work, holds_gil, raw)
        reserve(work, &self.old_view.shape, example.count)
        raw[0] = _raw_in(self.old_view, example.entries, example.count, work, holds_gil)
        with gil:
            return self._learn_with_noise(example)

    cdef int _learn_with_noise(self, Example example) except -1:
        cdef Batch batch = Batch()
        batch.reserve(example.count + 1)
        if example.count:
            memcpy(batch.entries, example.entries, example.count * sizeof(Entry))
        batch.size = example.count
        batch.end_row()
        self.batcher.learn_row(self.private_engine, batch, self.seen_fields, example.label, example.weight)
        return 0

    cdef int key_as_stored(self, Example* example) except -1 nogil:
        """The window and the map know a token by its bucket, if there are buckets."""
        cdef int i
        if self.rules.buckets:
            self._keyed.reserve(example.count)
            for i in range(example.count):
                self._keyed.entries[i] = example.entries[i]
                self._keyed.entries[i].key = bucket_key(example.entries[i].key, self.rules.buckets)
            example.entries = self._keyed.entries
        return 0

    cdef bint is_due(self) noexcept nogil:
        """Whether the switch has work to do before the next row is learned."""
        return False

    cdef int step(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        with gil:
            raise InputError("this switch only scores")

    def score_slice(
        self, Batch batch not None, int fields, double[::1] out, bint raw, int64_t start, int64_t stop
    ) -> None:
        cdef Workspace space = borrow(self)
        cdef Batch seen = space.batch
        cdef int64_t row, count
        if not 0 <= start < stop <= min(batch.rows, out.shape[0]):
            raise IndexError(stop)
        with nogil:
            for row in range(start, stop):
                count = batch.starts[row + 1] - batch.starts[row]
                seen.reserve(count)
                count = keep_seen(batch.entries + batch.starts[row], count, self.seen_fields, seen.entries)
                out[row] = output(&self.rules, self.joint_score(seen.entries, count, &space.work, False), raw)
        give_back(self, space)

    def learn_until_due(
        self, Batch batch not None, const double[::1] labels, const double[::1] weights, double[::1] out,
        int64_t start, int64_t stop,
    ) -> int:
        """Learns checked rows from `start` on, and returns the first that it has left. `weights` may be None."""
        cdef Workspace space = borrow(self)
        cdef bint weighted = weights is not None
        cdef int64_t row = start
        cdef Example example
        if not 0 <= start < stop <= batch.rows == len(labels) == len(out) or weighted and len(weights) != batch.rows:
            raise IndexError(stop)
        with nogil:
            while row < stop and not self.is_due():
                example = Example(
                    entries=batch.entries + batch.starts[row], count=batch.starts[row + 1] - batch.starts[row],
                    label=labels[row], weight=weights[row] if weighted else 1,
                )
                self.step(example, &space.work, False, &out[row])
                out[row] = output(&self.rules, out[row], False)
                row += 1
        give_back(self, space)
        return row

    def views_of(self, Candidates candidates not None, bint lasting) -> tuple:
        """The candidates for the old and for the new model. Those that last keep sums of one model's weights."""
        cdef Candidates seen = _seen_candidates(candidates, self.seen_fields)
        return seen, Candidates(seen.batch, seen.schema) if lasting and self._hedge is not None else seen

    def score_views(
        self, context, Candidates for_old not None, Candidates for_new not None, const int64_t[::1] select
    ):
        """`select` is None, or holds checked indices that no other thread can change."""
        cdef Workspace space = borrow(self)
        cdef Batch batch = space.batch
        cdef int64_t i, count = for_old.batch.rows if select is None else select.shape[0]
        scores = np.zeros(count)
        cdef double[::1] out = scores, new
        self.codec.add_row(context, batch)
        if batch.unknown_count:
            self.meet_request(context, batch, for_old.batch.size == 0 < count)
        if count == 0:
            return scores
        batch.size = keep_seen(batch.entries, batch.size, self.seen_fields, batch.entries)
        batch.starts[1] = batch.size
        cdef const int64_t* chosen = NULL if select is None else <int64_t*>&select[0]
        cdef double share = 1 if self._hedge is None else self._hedge.share
        if share == 0:
            _auction_in(self.new_view, for_new, batch, chosen, out, space)
        else:
            _auction_in(self.old_view, for_old, batch, chosen, out, space)
        if 0 < share < 1:
            new = np.empty(count)
            _auction_in(self.new_view, for_new, batch, chosen, new, space)
            for i in range(count):
                out[i] = share * out[i] + (1 - share) * new[i]
        for i in range(count):
            out[i] = output(&self.rules, out[i], False)
        give_back(self, space)
        return scores


@cython.auto_pickle(False)
cdef class SwitchBase(ForkAware):
    """The single-row calls of SpaceSwitch, which supplies `_check_changeable`, `_catch_up` and `learn_many`."""

    cdef public Stage _stage
    cdef public object _step_lock
    cdef public bint _learns

    @cython.final
    cdef inline Stage _current(self):
        if self._stage is None:
            raise InputError("this switch was never initialised")
        if self._forks != fork_count():
            self._check_fork()
        return self._stage

    @property
    def _engine(self) -> Stage:
        return self._current()

    def score(self, row, bint raw=False) -> float:
        """The row's click probability, or its regression value. `raw` gives the logit. Changes nothing."""
        cdef Stage stage = self._current()
        cdef Workspace space = borrow(stage)
        cdef Batch batch = space.batch
        stage.codec.add_row(row, batch)
        if batch.unknown_count:
            stage.meet_request(row, batch, True)
        cdef int count = keep_seen(batch.entries, batch.size, stage.seen_fields, batch.entries)
        cdef double result = stage.joint_score(batch.entries, count, &space.work, True)
        give_back(stage, space)
        return output(&stage.rules, result, raw)

    def learn(self, row, label, weight=1.0) -> float:
        """Learns from one row, and returns what `score(row)` was just before."""
        cdef Stage stage = self._current(), current
        cdef Workspace space = borrow(stage)
        cdef Batch batch = space.batch
        cdef Example example
        cdef double result
        stage.check_owner()
        if not self._learns or self._step_lock._is_owned():
            self._check_changeable()
        example.label = checked_label(label, stage.rules.link != IDENTITY)
        example.weight = checked_weight(weight)
        stage.codec.add_row(row, batch)  # outside the lock: it may run the caller's code
        if batch.unknown_count and stage.policy == "add" or (
            stage.codec._lists is not None and stage.schema.unsized and stage.schema.meets_unsized(batch)
        ):
            return float(self.learn_many([row], [example.label], [example.weight])[0])
        if batch.unknown_count:
            stage.meet_request(row, batch, True, True)
        example.entries, example.count = batch.entries, batch.size
        with self._step_lock:
            if self._stage.is_due():
                self._catch_up()
            current = self._stage
            if current.codec is stage.codec:
                current.step(example, &space.work, True, &result)
        if current.codec is not stage.codec:  # another thread changed the fields or the phase
            return self.learn(row, label, weight)
        give_back(stage, space)
        return output(&stage.rules, result, False)
