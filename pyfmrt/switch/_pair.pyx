"""Learning after cut-over: each model steps on its own loss, and the hedge is told both losses."""

cimport cython
from libc.math cimport M_LN2, exp, fabs, log, log1p, sqrt
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.engine._forward cimport IDENTITY, LOGISTIC, Rules, Work, linear_scale, linked
from pyfmrt.engine._learning cimport Example, Training
from pyfmrt.kernels._types cimport NO_FIELD, Entry
from pyfmrt.switch._hedge cimport Hedge
from pyfmrt.switch._stage cimport Stage, bounded, keep_seen, learn_in, linear_of
from pyfmrt.switch._window cimport Window
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport Store, Table, is_slot
from pyfmrt.util._sync cimport Ticket, enter, leave

import numpy as np

cdef double LARGEST_SCORE = 1e50  # as far as a loss is concerned
cdef double GRADIENT_LIMIT = 100  # times the row's weight and label, as in a model's own step


cdef double _loss(const Rules* rules, double raw, double label) noexcept nogil:
    """As in the paper: the squared error, or the log loss in bits."""
    raw = max(-LARGEST_SCORE, min(raw, LARGEST_SCORE))
    if rules.link == IDENTITY:
        return (linked(rules, raw) - label) ** 2
    cdef double margin = raw if label else -raw
    if rules.link == LOGISTIC:
        return (max(-margin, 0) + log1p(exp(-fabs(margin)))) / M_LN2
    return -log(max(linked(rules, margin), 1e-300)) / M_LN2


@cython.final
@cython.auto_pickle(False)
cdef class DenseMap:
    """The paper's explicit map between two sets of numeric fields, which the old model's linear weights learn through.

    `numbers` has a row for each arriving field, then the retired linear weights, then their AdaGrad sums.
    """

    cdef double[:, ::1] _numbers
    cdef const uint64_t[::1] _keys
    cdef const uint16_t[::1] _fields
    cdef int32_t[::1] _seats  # each field's row, or -1
    cdef double[::1] _values
    cdef double[::1] _before
    cdef double[::1] _steps

    def __cinit__(self, double[:, ::1] numbers, const uint64_t[::1] keys, const uint16_t[::1] fields, int field_count):
        if not len(numbers) - 2 == len(keys) == len(fields):
            raise ValueError("the map needs a row for each field")
        seats = np.full(field_count, -1, np.int32)
        seats[np.asarray(fields)] = np.arange(len(fields))
        self._numbers, self._keys, self._fields, self._seats = numbers, keys, fields, seats
        self._values, self._before, self._steps = np.zeros(len(keys)), np.zeros(len(keys)), np.zeros(numbers.shape[1])

    cdef int note(self, const Store* store, Entry* entries, int count) noexcept nogil:
        """Notes the row's values and the weights. Absent fields are appended as zeros, since their weights move too."""
        cdef int64_t i
        cdef uint32_t slot
        self._values[:] = 0
        for i in range(count):
            if entries[i].field != NO_FIELD and self._seats[entries[i].field] >= 0:
                self._values[self._seats[entries[i].field]] = entries[i].value
        for i in range(self._keys.shape[0]):
            slot = find(&store.index, self._keys[i])
            self._before[i] = linear_of(store, slot)[0] if is_slot(store, slot) else 0
            if self._values[i] == 0 and is_slot(store, slot):
                entries[count] = Entry(key=self._keys[i], value=0, field=self._fields[i], flags=0)
                count += 1
        return count

    cdef void step(self, const Store* store, const Training* training, double slope, double limit) noexcept nogil:
        """Steps the retired weights on the recovered features, and maps that onto the noted weights."""
        cdef int64_t i, j, arriving = self._keys.shape[0], retired = self._steps.shape[0]
        cdef double* steps = &self._steps[0]
        cdef double* weights = &self._numbers[arriving, 0]
        cdef double* sums = &self._numbers[arriving + 1, 0]
        cdef double gradient, change
        cdef uint32_t slot
        self._steps[:] = 0
        for i in range(arriving):
            for j in range(retired):
                steps[j] += self._values[i] * self._numbers[i, j]
        for j in range(retired):
            gradient = max(-limit, min(slope * steps[j] + training.l2 * weights[j], limit)) if steps[j] else 0
            if training.adaptive:
                sums[j] += gradient * gradient
                gradient /= sqrt(sums[j])
            steps[j] = -training.learning_rate * gradient
            weights[j] += steps[j]
        for i in range(arriving):
            change, slot = 0, find(&store.index, self._keys[i])
            for j in range(retired):
                change += self._numbers[i, j] * steps[j]
            if is_slot(store, slot):
                linear_of(store, slot)[0] = bounded(self._before[i] + change)


@cython.final
@cython.auto_pickle(False)
cdef class Pair(Stage):
    cdef Window _window
    cdef DenseMap _dense

    def __init__(
        self, settings, schema, int seen_fields, Table old not None, Table new not None, Hedge hedge not None,
        Window window not None, DenseMap dense,
    ):
        Stage.__init__(self, settings, schema, seen_fields, old, new, hedge)
        self._window, self._dense = window, dense

    cdef int step(self, Example example, Work* work, bint holds_gil, double* raw) except -1 nogil:
        cdef double old_raw, new_raw, share = self._hedge.share
        self._row.reserve(example.count + self._seen_fields)
        example.count = keep_seen(example.entries, example.count, self._seen_fields, self._row.entries)
        example.entries = self._row.entries
        if self._training.is_private:  # nothing but the noised step may see the row
            return self.learn_in_old(example, work, holds_gil, raw)
        if self._dense is None or example.weight == 0:
            self.learn_in_old(example, work, holds_gil, &old_raw)
        else:
            self._learn_through_map(example, work, holds_gil, &old_raw)
        learn_in(self._new, self._new_core, &self._training, example, work, holds_gil, &new_raw)
        raw[0] = share * old_raw + (1 - share) * new_raw
        if example.weight:
            self.key_as_stored(&example)
            self._window.push(example.entries, example.count)
            self._hedge.observe(
                example.weight * _loss(&self._rules_struct, old_raw, example.label),
                example.weight * _loss(&self._rules_struct, new_raw, example.label),
            )
        return 0

    cdef int _learn_through_map(self, Example example, Work* work, bint holds_gil, double* raw) except -1 nogil:
        cdef Store* store = self._old_core.store
        cdef double error, limit, squares = 0
        cdef int i
        for i in range(example.count):
            squares += <double>example.entries[i].value * example.entries[i].value
        cdef Ticket ticket = enter(&store.readers, holds_gil)
        try:
            example.count = self._dense.note(store, self._row.entries, example.count)
            self.learn_in_old(example, work, holds_gil, raw)
            error = max(-LARGEST_SCORE, min(linked(&self._rules_struct, raw[0]) - example.label, LARGEST_SCORE))
            limit = GRADIENT_LIMIT * max(example.weight, 1) * max(fabs(example.label), 1)
            error *= example.weight * linear_scale(&self._old_core, squares)
            self._dense.step(store, &self._training, error, limit)
        finally:
            leave(&store.readers, ticket)
        return 0
