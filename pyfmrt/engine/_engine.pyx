"""Joins rows, table and kernels into the calls that Model inherits.

Single-row calls keep the GIL and acquire no memoryview. Calls on a slice of a batch release it.
Each call takes the schema and the table as they are when it starts, and holds them until it ends.
"""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.engine._auction cimport Candidates
from pyfmrt.engine._forward cimport (
    IDENTITY, Core, Rules, Workspace, bucket_key, output, raw_score, reserve, score_rows, sums_of,
)
from pyfmrt.engine._learning cimport Example, Lessons, Training, fields_used, learn_row, learn_rows
from pyfmrt.kernels._dispatch cimport chosen_kernels
from pyfmrt.kernels._types cimport NO_FIELD, RAW_ID, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec, real_number
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport (
    DONE, Outcome, Store, Table, chunk_of, copy_weights, erase, is_slot, patched_slot, weight_stride, weights_of,
)
from pyfmrt.util._sync cimport Ticket, enter, leave

import warnings

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import InputError, shown


cdef enum:
    MOST_WARNINGS = 1000  # names come from requests, so the set of those warned about is bounded

cdef double MAX_MAGNITUDE = limits.MAX_MAGNITUDE


cpdef double checked_label(object label, bint binary) except? -1:
    cdef double number = real_number(label, "a label")
    if binary:
        if number != 0 and number != 1 and number != -1:
            raise InputError(f"a binary label is 0 or 1, -1 or +1, or a boolean, not {shown(label)}")
        return number > 0
    if not fabs(number) <= MAX_MAGNITUDE:
        raise InputError(f"a label must be finite and within {MAX_MAGNITUDE:g} in size, not {shown(label)}")
    return number


cpdef double checked_weight(object weight) except? -1:
    cdef double number = real_number(weight, "a weight")
    if not 0 <= number <= MAX_MAGNITUDE:
        raise InputError(f"a weight must be from 0 to {MAX_MAGNITUDE:g}, not {shown(weight)}")
    return number


@cython.auto_pickle(False)
cdef class Engine:
    def _configure(self, Rules rules, Training training, bint field_aware, str policy, schema, Table table not None):
        if self._table is not None:
            raise InputError("a model cannot be initialised twice")
        self._rules_struct, self._training, self._field_aware, self._policy = rules, training, field_aware, policy
        self._kernels, self._warned = chosen_kernels(), set()
        self._codec, self._schema, self._table = schema.codec, schema, table

    def _replace_schema(self, expected, schema) -> bool:
        """False if another thread has changed the schema since `expected` was read."""
        cdef Codec codec = schema.codec
        if self._schema is not expected:
            return False
        self._codec, self._schema = codec, schema
        return True

    def _replace_table(self, Table table not None) -> None:
        self._table = table

    def _hand_over(self) -> None:
        """Gives the table to a switch. Until `_take_back`, this model only scores."""
        self._check_writable()
        self._taken = True

    def _take_back(self) -> None:
        self._taken = False

    cdef Workspace _new_workspace(self):
        if self._table is None:
            raise InputError("this model was never initialised")
        return Workspace()

    cpdef int _meet_unknown(self, dict unknown, int64_t count, bint learning) except -1:
        """Applies `on_unknown_field` to names and field numbers that are not going to be added."""
        for name in unknown:
            if self._policy == "ignore" or self._policy == "add" or not learning and isinstance(name, int):
                continue
            if self._policy == "error":
                raise InputError(f"the model has no field {shown(name)}")
            if name not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(name)
                warnings.warn(f"the model has no field {shown(name)}, so it is ignored", stacklevel=1)
        self._unknown_count += count
        return 0

    cpdef int _check_writable(self) except -1:
        if self._table is None:
            raise InputError("this model was never initialised")
        if self._taken:
            raise InputError("a SpaceSwitch has taken this model over: use the switch, or the model that it gives back")
        if self._table.store.read_only:
            raise InputError("this model is frozen or mapped, so it only scores: load the full model, without mmap")
        return 0

    def score(self, row, bint raw=False) -> float:
        """The row's click probability, or its regression value. `raw` gives the logit. Changes nothing."""
        cdef Workspace space = borrow(self)
        cdef Batch batch = space.batch
        cdef Codec codec = self._codec
        codec.add_row(row, batch)
        if batch.unknown_count:
            self._meet_unknown(batch.unknown, batch.unknown_count, False)
        cdef Table table = self._table
        cdef Core core = core_of(self, table, codec.count, True)
        reserve(&space.work, &core.shape, batch.size)
        cdef Ticket ticket = enter(&table.store.readers, True)
        cdef double result = raw_score(&core, sums_of(&core, batch.entries, batch.size, &space.work))
        leave(&table.store.readers, ticket)
        give_back(self, space)
        return output(core.rules, result, raw)

    def learn(self, row, label, weight=1.0) -> float:
        """Learns from one row, and returns what `score(row)` was just before."""
        cdef Workspace space = borrow(self)
        cdef Batch batch = space.batch
        cdef Codec codec = self._codec
        cdef Example example
        cdef double result
        self._check_writable()
        example.label = checked_label(label, self._rules_struct.link != IDENTITY)
        example.weight = checked_weight(weight)
        codec.add_row(row, batch)
        if batch.unknown_count:
            if self._policy == "add":
                return float(self.learn_many([row], [example.label], [example.weight])[0])
            self._meet_unknown(batch.unknown, batch.unknown_count, True)
        if self._training.is_private:
            result = self._learn_privately(batch, codec.count, example.label, example.weight)
            give_back(self, space)
            return result
        example.entries, example.count = batch.entries, batch.size
        cdef Table table = self._table
        cdef Core core = core_of(self, table, codec.count, True)
        reserve(&space.work, &core.shape, batch.size)
        cdef Ticket ticket = enter(&table.store.readers, True)
        cdef Outcome outcome = learn_row(&core, &self._training, example, &space.work, &result)
        leave(&table.store.readers, ticket)
        if outcome != DONE:
            table.raise_for(outcome)
        give_back(self, space)
        return output(core.rules, result, False)

    def _score_without(self, Batch batch not None, int64_t row, int fields) -> float:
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
        self._score_slice(alone, fields, score, False, 0, 1)
        return float(score[0])

    def _score_slice(
        self, Batch batch not None, int fields, double[::1] out, bint raw, int64_t start, int64_t stop
    ) -> None:
        """Scores rows start to stop, of a batch encoded for `fields` fields, into the same places of `out`."""
        cdef Workspace space = borrow(self)
        cdef Table table = self._table
        cdef Core core = core_of(self, table, fields, False)
        cdef Ticket ticket
        if not 0 <= start < stop <= min(batch.rows, out.shape[0]):
            raise IndexError(stop)
        with nogil:
            ticket = enter(&table.store.readers, False)
            try:
                score_rows(&core, batch, start, stop, raw, &out[0], &space.work)
            finally:
                leave(&table.store.readers, ticket)
        give_back(self, space)

    def _learn_slice(
        self,
        Batch batch not None,
        int fields,
        const double[::1] labels,
        const double[::1] weights,
        const int64_t[::1] order,
        double[::1] out,
        int64_t start,
        int64_t stop,
    ) -> None:
        """Learns rows order[start:stop], whose labels and weights are checked. `weights` and `order` may be None."""
        cdef Workspace space = borrow(self)
        cdef Table table = self._table
        cdef Outcome outcome
        cdef Lessons lessons
        self._check_writable()
        if self._training.is_private:
            raise InputError("a private model cannot take steps without noise")
        if not 0 <= start < stop <= batch.rows == labels.shape[0] == out.shape[0]:
            raise IndexError(stop)
        if weights is not None and len(weights) != batch.rows or order is not None and len(order) != batch.rows:
            raise IndexError(stop)
        lessons.entries, lessons.starts, lessons.labels = batch.entries, batch.starts, &labels[0]
        lessons.weights = NULL if weights is None else <double*>&weights[0]
        lessons.order = NULL if order is None else <int64_t*>&order[0]
        if fields < self._codec.count:  # the batch adds fields, and its rows may have shifted since they were counted
            fields = max(fields, fields_used(&lessons, start, stop))
        cdef Core core = core_of(self, table, fields, False)
        reserve(&space.work, &core.shape, batch.longest)
        with nogil:
            outcome = learn_rows(&core, &self._training, &lessons, start, stop, &out[0], &space.work)
        table.raise_for(outcome)
        give_back(self, space)

    def _score_auction(self, context, Candidates candidates not None, const int64_t[::1] select):
        """`select` is None, or holds checked indices that no other thread can change."""
        cdef Workspace space = borrow(self)
        cdef Batch batch = space.batch
        cdef Codec codec = candidates.schema.codec
        cdef int64_t count = candidates.batch.rows if select is None else select.shape[0]
        scores = np.empty(count)
        cdef double[::1] out = scores
        codec.add_row(context, batch)
        self._meet_unknown(batch.unknown, batch.unknown_count, False)
        if count == 0:
            return scores
        cdef const int64_t* chosen = NULL if select is None else <int64_t*>&select[0]
        settled = candidates.settle(batch, chosen, count)
        if settled is not None:
            candidates, chosen = settled, NULL
        cdef Table table = self._table
        cdef Core core = core_of(self, table, codec.count, count < LONG_AUCTION)
        cdef Ticket ticket = enter(&table.store.readers, True)
        try:
            if core.holds_gil:
                candidates.score(&core, batch, chosen, count, &out[0], &space.work)
            else:
                with nogil:
                    candidates.score(&core, batch, chosen, count, &out[0], &space.work)
        finally:
            leave(&table.store.readers, ticket)
        give_back(self, space)
        return scores

    def _weights_of(self, uint64_t key, int columns):
        """The feature's stored row as bytes, at this width, or None."""
        cdef Table table = self._table
        cdef Store* store = &table.store
        cdef unsigned char[::1] row = np.zeros(weight_stride(columns * store.k, store.storage), np.uint8)
        cdef Ticket ticket = enter(&store.readers, True)
        key = bucket_key(key, self._rules_struct.buckets)
        slot = patched_slot(store, key, find(&store.index, key))
        cdef bint held = is_slot(store, slot)
        if held:
            copy_weights(store, weights_of(store, slot), chunk_of(store, slot).columns, <char*>&row[0], columns)
        leave(&store.readers, ticket)
        return np.asarray(row) if held else None

    def _erase(self, uint64_t key) -> bool:
        cdef Table table = self._table
        self._check_writable()
        return erase(&table.store, bucket_key(key, self._rules_struct.buckets), True)
