"""Learning during the overlap: the old model, the new model and the running map take each row in turn.

The running map is a table like a model's, with a row for each arriving feature. Its rows are fitted, by
recursive least squares with a diagonal covariance, to the summed weights of the linked retiring fields.
"""

cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t
from libc.string cimport memset

from pyfmrt.engine._engine cimport borrow, view_of
from pyfmrt.engine._forward cimport ModelView, RowBuffers, Rules, Workspace
from pyfmrt.engine._learning cimport Example, OptimizerParams
from pyfmrt.kernels._types cimport INT16, NO_FIELD, Entry, FeatureState, vector_bytes
from pyfmrt.rows._batch cimport Batch
from pyfmrt.switch._stage cimport Stage, bounded, keep_seen, learn_in, linear_of
from pyfmrt.switch._window cimport Window
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport Store, Table, chunk_of, feature_state_in, is_slot, note_change, state_of, weights_of
from pyfmrt.util._sync cimport Pin, pin, unpin

import numpy as np


cdef struct Role:  # of one field of the stage's schema
    double ridge
    double memory
    int32_t new_number  # -1 for a retiring field
    int32_t group  # of linked fields, or -1

ROLE = np.dtype([("ridge", "f8"), ("memory", "f8"), ("new_number", "i4"), ("group", "i4")])


cdef inline FeatureState* _feature_state(const Store* store, uint32_t slot) noexcept nogil:
    """In the running map, `linear_sum` is the feature's precision."""
    return feature_state_in(store, state_of(store, slot), chunk_of(store, slot).columns)


cdef inline void _add_scaled(float* total, const float* row, float factor, int64_t size) noexcept nogil:
    cdef int64_t i
    for i in range(size):
        total[i] += factor * row[i]


@cython.final
@cython.auto_pickle(False)
cdef class Overlap(Stage):
    """`origins` is as `Spaces.origins` gives it."""

    cdef Table _map
    cdef ModelView _map_view
    cdef Rules _map_rules
    cdef OptimizerParams _no_steps
    cdef Window _window
    cdef int64_t _due_at
    cdef bint _linked
    cdef const Role[::1] _roles
    cdef const int32_t[:, ::1] _origins
    cdef float[::1] _residual
    cdef unsigned char[::1] _done

    def __init__(
        self, settings, schema, int seen_fields, Table old not None, Table new not None, Table running_map not None,
        Window window not None, int64_t due_at, const Role[::1] roles, const int32_t[:, ::1] origins,
    ):
        Stage.__init__(self, settings, schema, seen_fields, old)
        if len(roles) != len(schema) or self.field_aware and len(origins) < seen_fields:
            raise ValueError("each field needs a role and its origins")
        self._new, self.new_view = new, view_of(self, new, origins.shape[1], True)
        self._map, self._map_view = running_map, view_of(self, running_map, origins.shape[1], True)
        self._map_rules = self.rules
        self._map_rules.buckets, self._map_view.rules = 0, &self._map_rules
        self._no_steps.k, self._no_steps.textbook = self.params.k, True
        self._window, self._due_at, self._roles, self._origins = window, due_at, roles, origins
        self._linked = (np.asarray(roles)["group"] >= 0).any()
        self._residual = np.zeros(self._map_view.shape.columns * self._map_view.shape.k + 1, np.float32)
        self._done = np.zeros(len(roles), np.uint8)

    cdef bint is_due(self) noexcept nogil:
        return self._window.seen >= self._due_at

    cdef int step(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        cdef Example part = example
        cdef Entry entry
        cdef double unused
        cdef int i
        self._row.reserve(example.count)
        part.entries = self._row.entries
        part.count = keep_seen(example.entries, example.count, self.seen_fields, self._row.entries)
        self.learn_in_old(part, work, holds_gil, raw)
        if example.weight == 0:
            return 0
        cdef bint has_arriving = part.count < example.count
        part.count = 0
        for i in range(example.count):
            entry = example.entries[i]
            if entry.field != NO_FIELD:
                if self._roles[entry.field].new_number < 0:
                    continue
                entry.field = self._roles[entry.field].new_number
            self._row.entries[part.count] = entry
            part.count += 1
        if not self.params.is_private:
            learn_in(self._new, self.new_view, &self.params, part, work, holds_gil, &unused)
        if has_arriving and part.count < example.count:
            self.key_as_stored(&example)
            self._window.push(example.entries, example.count)
            if self._linked:
                self._teach(example.entries, example.count, work, holds_gil)
        return 0

    cdef inline int _arriving_group(self, const Entry* entry) noexcept nogil:
        return self._roles[entry.field].group if self.seen_fields <= entry.field != NO_FIELD else -1

    cdef int _teach(self, const Entry* entries, int count, RowBuffers* work, bint holds_gil) except -1 nogil:
        cdef Example arriving = Example(entries=NULL, count=0, label=0, weight=1)
        cdef double unused
        cdef int i, group
        self._row.reserve(count)
        for i in range(count):
            if self._arriving_group(&entries[i]) >= 0:
                self._row.entries[arriving.count] = entries[i]
                self._row.entries[arriving.count].field = self._roles[entries[i].field].new_number
                self._done[self._arriving_group(&entries[i])] = False
                arriving.count += 1
        # A step of size zero admits the features, and makes their rows safe to change while a snapshot is open.
        arriving.entries = self._row.entries
        learn_in(self._map, self._map_view, &self._no_steps, arriving, work, holds_gil, &unused)
        cdef Pin old_pin = pin(&self.old_view.store.readers, holds_gil)
        cdef Pin map_pin = pin(&self._map_view.store.readers, holds_gil)
        for i in range(count):
            group = self._arriving_group(&entries[i])
            if group >= 0 and not self._done[group]:
                self._done[group] = True
                self._sum_retiring(entries, count, group)
                self._fit(entries + i, count - i, group)
        note_change(self._map_view.store)
        unpin(&self._map_view.store.readers, map_pin)
        unpin(&self.old_view.store.readers, old_pin)
        return 0

    cdef void _sum_retiring(self, const Entry* entries, int count, int group) noexcept nogil:
        """Sets the residual to the group's summed weights."""
        cdef const Store* store = self.old_view.store
        cdef float* total = &self._residual[0]
        cdef const char* weights
        cdef const float* tail
        cdef int64_t j, column, columns, source, k = store.k, size = self._residual.shape[0] - 1
        cdef uint32_t slot
        cdef int i
        memset(total, 0, (size + 1) * sizeof(float))
        for i in range(count):
            if entries[i].field >= self.seen_fields or self._roles[entries[i].field].group != group:
                continue
            slot = find(&store.index, entries[i].key)
            if not is_slot(store, slot):
                continue
            weights, columns = weights_of(store, slot), chunk_of(store, slot).columns
            tail = <const float*>(weights + vector_bytes(columns * k, store.storage))
            total[size] += entries[i].value * tail[0]
            for column in range(self._origins.shape[1] if self.field_aware else 1):
                source = self._origins[entries[i].field, column] if self.field_aware else 0
                if not 0 <= source < columns:
                    continue
                if store.storage == INT16:
                    for j in range(k):
                        total[column * k + j] += entries[i].value * tail[1] * (<const int16_t*>weights)[source * k + j]
                else:
                    _add_scaled(total + column * k, <const float*>weights + source * k, entries[i].value, k)

    cdef void _fit(self, const Entry* entries, int count, int group) noexcept nogil:
        cdef const Store* store = self._map_view.store
        cdef float* residual = &self._residual[0]
        cdef float* weights
        cdef FeatureState* feature
        cdef int64_t j, size = self._residual.shape[0] - 1
        cdef double value, gain, variance = 1
        cdef uint32_t slot
        cdef int i, updating
        for updating in range(2):
            for i in range(count):
                if self._arriving_group(&entries[i]) != group:
                    continue
                slot = find(&store.index, entries[i].key)
                if not is_slot(store, slot):
                    continue
                weights, feature, value = <float*>weights_of(store, slot), _feature_state(store, slot), entries[i].value
                if not updating:
                    if feature.uses == 1:
                        feature.linear_sum = self._roles[entries[i].field].ridge
                    variance += value * value / feature.linear_sum
                    _add_scaled(residual, weights, -value, size)
                    residual[size] -= value * linear_of(store, slot)[0]
                    continue
                gain = value / feature.linear_sum / variance
                for j in range(size):
                    weights[j] = bounded(weights[j] + gain * residual[j])
                linear_of(store, slot)[0] = bounded(linear_of(store, slot)[0] + gain * residual[size])
                feature.linear_sum = min(feature.linear_sum + value * value, self._roles[entries[i].field].memory)

    def teach_map(self, Batch batch not None) -> None:
        """For the rows that came before the fields were linked."""
        cdef Workspace space = borrow(self)
        cdef int64_t row
        with nogil:
            for row in range(batch.rows):
                self._teach(
                    batch.entries + batch.starts[row], batch.starts[row + 1] - batch.starts[row], &space.work, False
                )
