"""Joins rows, table and kernels.

Single-row calls keep the GIL and acquire no memoryview. Calls on a slice of a batch release it.
Each call takes the schema and the table as they are when it starts, and holds them until it ends.
"""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.engine._auction cimport Candidates
from pyfmrt.engine._forward cimport (
    IDENTITY, ModelView, Workspace, bucket_key, output, raw_score, reserve, score_rows, sums_of,
)
from pyfmrt.engine._learning cimport Example, LabelledBatch, OptimizerParams, fields_used, learn_row, learn_rows
from pyfmrt.kernels._dispatch cimport chosen_kernels
from pyfmrt.kernels._types cimport NO_FIELD, RAW_ID, Entry, FeatureState
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec, real_number
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport (
    DONE, Status, Store, Table, chunk_of, copy_weights, erase, feature_state_in, is_slot, patched_slot, state_of,
    weight_stride, weights_of,
)
from pyfmrt.util._sync cimport Pin, pin, unpin

import contextlib
import warnings

import numpy as np

from pyfmrt import limits
from pyfmrt.engine import requests
from pyfmrt.errors import InputError, short_repr
from pyfmrt.util.gate import Gate


cdef enum:
    MAX_WARNINGS = 1000  # names come from requests, so the set of those warned about is bounded

cdef double MAX_MAGNITUDE = limits.MAX_MAGNITUDE


cpdef double checked_label(object label, bint binary) except? -1:
    cdef double number = real_number(label, "a label")
    if binary:
        if not 0 <= number <= 1 and number != -1:
            raise InputError(f"a binary label is 0 or 1, a rate between, -1 or a boolean, not {short_repr(label)}")
        return max(number, 0)
    if not fabs(number) <= MAX_MAGNITUDE:
        raise InputError(f"a label must be finite and within {MAX_MAGNITUDE:g} in size, not {short_repr(label)}")
    return number


cpdef double checked_weight(object weight) except? -1:
    cdef double number = real_number(weight, "a weight")
    if not 0 <= number <= MAX_MAGNITUDE:
        raise InputError(f"a weight must be from 0 to {MAX_MAGNITUDE:g}, not {short_repr(weight)}")
    return number


@cython.auto_pickle(False)
cdef class Engine:
    """A model's settings, schema and table, and the calls on them that the rest of the package uses."""

    def __init__(self, settings, schema, Table table not None):
        self.rules, self.params = settings.rules_struct(), settings.params_struct()
        self.field_aware, self.policy = settings.field_aware, settings.on_unknown_field
        self.kernels, self.warned = chosen_kernels(), set()
        self.settings, self.codec, self.schema, self.table = settings, schema.codec, schema, table

    def replace_schema(self, expected, schema) -> bool:
        """False if another thread has changed the schema since `expected` was read."""
        cdef Codec codec = schema.codec
        if self.schema is not expected:
            return False
        self.codec, self.schema = codec, schema
        return True

    def replace_table(self, Table table not None) -> None:
        self.table = table

    def hand_over(self) -> None:
        """Gives the table to a switch. Until `take_back`, this model only scores."""
        self.check_writable()
        self._taken = True

    def take_back(self) -> None:
        self._taken = False

    def take_counts_from(self, Engine earlier not None) -> None:
        """For an engine that takes another's place: its owner, and the unknown fields that it has met."""
        self.warned, self.unknown_count, self.owner_lock = earlier.warned, earlier.unknown_count, earlier.owner_lock

    def use_textbook_steps(self) -> None:
        self.params.textbook = True

    def between_steps(self):
        """A private step works on all the features at once, so others wait for it."""
        return contextlib.nullcontext() if self.batcher is None else self.batcher.lock

    cpdef int apply_unknown_policy(self, dict unknown, int64_t count, bint learning) except -1:
        """Applies `on_unknown_field` to names and field numbers that are not going to be added."""
        for name in unknown:
            if self.policy == "ignore" or self.policy == "add" or not learning and isinstance(name, int):
                continue
            if self.policy == "error":
                raise InputError(f"the model has no field {short_repr(name)}")
            if name not in self.warned and len(self.warned) < MAX_WARNINGS:
                self.warned.add(name)
                warnings.warn(f"the model has no field {short_repr(name)}, so it is ignored", stacklevel=1)
        self.unknown_count += count
        return 0

    def meet_request(self, row, Batch batch not None, bint is_whole, bint learning=False) -> None:
        """For a row that has unknown names. Those that were warned about have been checked."""
        if batch.size == 0 or self.policy == "warn" and not self.warned.issuperset(batch.unknown):
            requests.check_rows(self, (row,), is_whole)
        self.apply_unknown_policy(batch.unknown, batch.unknown_count, learning)

    cpdef int check_owner(self) except -1:
        if self.owner_lock is not None and not self.owner_lock._is_owned():
            raise InputError(
                "this model belongs to a Runtime, which would lose the change in a restart: "
                "make it through the Runtime, or in a copy"
            )
        return 0

    cpdef int check_writable(self) except -1:
        self.check_owner()
        return self.check_learnable()

    cpdef int check_learnable(self) except -1:
        if self._taken:
            raise InputError("a SpaceSwitch has taken this model over: use the switch, or the model that it gives back")
        if self.table.store.read_only:
            raise InputError("this model is frozen or mapped, so it only scores: load the full model, without mmap")
        return 0

    def score_without(self, Batch batch not None, int64_t row, int fields) -> float:
        """A row's score as it was when the model had only its first `fields` fields."""
        cdef Batch alone = Batch()
        cdef Entry entry
        cdef int64_t i
        if not 0 <= row < batch.rows:
            raise IndexError(row)
        alone.reserve(batch.longest)
        for i in range(batch.starts[row], batch.starts[row + 1]):
            entry = batch.entries[i]
            if entry.field >= fields:
                entry.field = NO_FIELD
            alone.entries[alone.size] = entry
            alone.size += entry.field != NO_FIELD or entry.flags & RAW_ID and not batch.has_named_rows
        alone.end_row()
        score = np.empty(1)
        self.score_slice(alone, fields, score, False, 0, 1)
        return float(score[0])

    def score_slice(
        self, Batch batch not None, int fields, double[::1] out, bint raw, int64_t start, int64_t stop
    ) -> None:
        """Scores rows start to stop, of a batch encoded for `fields` fields, into the same places of `out`."""
        cdef Workspace space = borrow(self)
        cdef Table table = self.table
        cdef ModelView view = view_of(self, table, fields, False)
        cdef Pin pinned
        if not 0 <= start < stop <= min(batch.rows, out.shape[0]):
            raise IndexError(stop)
        with nogil:
            pinned = pin(&table.store.readers, False)
            try:
                score_rows(&view, batch, start, stop, raw, &out[0], &space.work)
            finally:
                unpin(&table.store.readers, pinned)
        give_back(self, space)

    def learn_slice(
        self,
        Batch batch not None,
        int fields,
        const double[::1] labels,
        const double[::1] weights,
        const int64_t[::1] order,
        double[::1] out,
        int64_t start,
        int64_t stop,
        float rate_scale=1,
        float min_factor_l2=0,
    ) -> None:
        """Learns rows order[start:stop], whose labels and weights are checked. `weights` and `order` may be None."""
        cdef OptimizerParams params = self.params
        cdef Workspace space = borrow(self)
        cdef Table table = self.table
        cdef Status status
        cdef LabelledBatch labelled
        self.check_writable()
        if self.params.is_private:
            raise InputError("a private model cannot take steps without noise")
        if not 0 <= start < stop <= batch.rows == labels.shape[0] == out.shape[0]:
            raise IndexError(stop)
        if weights is not None and len(weights) != batch.rows or order is not None and len(order) != batch.rows:
            raise IndexError(stop)
        labelled.entries, labelled.starts, labelled.labels = batch.entries, batch.starts, &labels[0]
        labelled.weights = NULL if weights is None else <double*>&weights[0]
        labelled.order = NULL if order is None else <int64_t*>&order[0]
        if fields < self.codec.count:  # the batch adds fields, and its rows may have shifted since they were counted
            fields = max(fields, fields_used(&labelled, start, stop))
        cdef ModelView view = view_of(self, table, fields, False)
        reserve(&space.work, &view.shape, batch.longest)
        params.learning_rate *= rate_scale
        params.factor_rate *= rate_scale
        params.network_rate *= rate_scale
        params.factor_l2 = max(params.factor_l2, min_factor_l2)
        with nogil:
            status = learn_rows(&view, &params, &labelled, start, stop, &out[0], &space.work)
        table.raise_for(status)
        give_back(self, space)

    def score_auction(self, context, Candidates candidates not None, const int64_t[::1] select):
        """`select` is None, or holds checked indices that no other thread can change."""
        cdef Workspace space = borrow(self)
        cdef Batch batch = space.batch
        cdef Codec codec = candidates.schema.codec
        cdef int64_t count = candidates.batch.rows if select is None else select.shape[0]
        scores = np.empty(count)
        cdef double[::1] out = scores
        codec.add_row(context, batch)
        if batch.unknown_count:
            self.meet_request(context, batch, candidates.batch.size == 0 < count)
        if count == 0:
            return scores
        cdef const int64_t* chosen = NULL if select is None else <int64_t*>&select[0]
        cdef Table table = self.table
        cdef ModelView view = view_of(self, table, codec.count, count < LONG_AUCTION)
        cdef Pin pinned = pin(&table.store.readers, True)
        try:
            if view.holds_gil:
                candidates.score(&view, batch, chosen, count, &out[0], &space.work)
            else:
                with nogil:
                    candidates.score(&view, batch, chosen, count, &out[0], &space.work)
        finally:
            unpin(&table.store.readers, pinned)
        give_back(self, space)
        return scores

    def weights_of(self, uint64_t key, int columns):
        """The feature's stored row as bytes, at this width, or None."""
        cdef Table table = self.table
        cdef Store* store = &table.store
        cdef unsigned char[::1] row = np.zeros(weight_stride(columns * store.k, store.storage), np.uint8)
        cdef Pin pinned = pin(&store.readers, True)
        key = bucket_key(key, self.rules.buckets)
        slot = patched_slot(store, key, find(&store.index, key))
        cdef bint held = is_slot(store, slot)
        if held:
            copy_weights(store, weights_of(store, slot), chunk_of(store, slot).columns, <char*>&row[0], columns)
        unpin(&store.readers, pinned)
        return np.asarray(row) if held else None

    def uses_of(self, uint64_t key):
        """How many rows the feature was learned from. None without state, and for one that is as it was imported."""
        cdef Table table = self.table
        cdef Store* store = &table.store
        cdef FeatureState state
        if store.read_only:
            return None
        state.stamp = state.uses = 0
        cdef Pin pinned = pin(&store.readers, True)
        slot = find(&store.index, bucket_key(key, self.rules.buckets))
        if is_slot(store, slot):
            state = feature_state_in(store, state_of(store, slot), chunk_of(store, slot).columns)[0]
        unpin(&store.readers, pinned)
        return state.uses if state.stamp else None

    def erase(self, uint64_t key) -> bool:
        cdef Table table = self.table
        self.check_writable()
        return erase(&table.store, bucket_key(key, self.rules.buckets), True)


@cython.auto_pickle(False)
cdef class ModelBase:
    """The single-row calls of Model, which supplies `learn_many`."""

    cdef Engine _own_engine
    cdef readonly object _gate  # shared by what changes the model; held alone to replace its engine

    def __cinit__(self):
        self._gate = Gate()

    def _replace_engine(self, Engine engine not None) -> None:
        self._own_engine = engine

    def _open(self, Engine engine not None) -> None:
        if self._own_engine is not None:
            raise InputError("a model cannot be initialised twice")
        self._own_engine = engine

    @cython.final
    cdef inline Engine _open_engine(self):
        if self._own_engine is None:
            raise InputError("this model was never initialised")
        return self._own_engine

    @property
    def _engine(self) -> Engine:
        return self._open_engine()

    def score(self, row, bint raw=False) -> float:
        """The row's click probability, or its regression value. `raw` gives the logit. Changes nothing."""
        cdef Engine engine = self._open_engine()
        cdef Workspace space = borrow(engine)
        cdef Batch batch = space.batch
        cdef Codec codec = engine.codec
        codec.add_row(row, batch)
        if batch.unknown_count:
            engine.meet_request(row, batch, True)
        cdef Table table = engine.table
        cdef ModelView view = view_of(engine, table, codec.count, True)
        reserve(&space.work, &view.shape, batch.size)
        cdef Pin pinned = pin(&table.store.readers, True)
        cdef double result = raw_score(&view, sums_of(&view, batch.entries, batch.size, &space.work))
        unpin(&table.store.readers, pinned)
        give_back(engine, space)
        return output(view.rules, result, raw)

    def learn(self, row, label, weight=1.0) -> float:
        """Learns from one row, and returns what `score(row)` was just before."""
        cdef Engine engine = self._open_engine()
        cdef Workspace space = borrow(engine)
        cdef Batch batch = space.batch
        cdef Codec codec = engine.codec
        cdef Example example
        cdef double result
        engine.check_writable()
        example.label = checked_label(label, engine.rules.link != IDENTITY)
        example.weight = checked_weight(weight)
        codec.add_row(row, batch)
        if batch.unknown_count and engine.policy == "add" or (
            codec._lists is not None and engine.schema.unsized and engine.schema.meets_unsized(batch)
        ):
            return float(self.learn_many([row], [example.label], [example.weight])[0])
        if batch.unknown_count:
            engine.meet_request(row, batch, True, True)
        if engine.params.is_private:
            with self._gate.shared():
                result = engine.batcher.learn_row(self._own_engine, batch, codec.count, example.label, example.weight)
            give_back(engine, space)
            return result
        while self._gate.is_closed:
            self._gate.wait()
        engine = self._own_engine
        example.entries, example.count = batch.entries, batch.size
        cdef Table table = engine.table
        cdef ModelView view = view_of(engine, table, codec.count, True)
        reserve(&space.work, &view.shape, batch.size)
        cdef Pin pinned = pin(&table.store.readers, True)
        cdef Status status = learn_row(&view, &engine.params, example, &space.work, &result)
        unpin(&table.store.readers, pinned)
        if status != DONE:
            table.raise_for(status)
        give_back(engine, space)
        return output(view.rules, result, False)
