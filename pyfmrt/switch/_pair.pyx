"""Learning after cut-over: each model steps on its own loss, and the hedge is told both losses."""

cimport cython
from libc.math cimport M_LN2, exp, fabs, log, log1p, sqrt
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.engine._forward cimport IDENTITY, LOGISTIC, RowBuffers, Rules, linear_scale, linked
from pyfmrt.engine._learning cimport Example, OptimizerParams
from pyfmrt.kernels._types cimport NO_FIELD, Entry
from pyfmrt.switch._hedge cimport Hedge
from pyfmrt.switch._stage cimport Stage, bounded, keep_seen, learn_in, linear_of
from pyfmrt.switch._window cimport Window
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport Store, Table, is_slot
from pyfmrt.util._sync cimport Pin, pin, unpin

import numpy as np

cdef double MAX_SCORE = 1e50  # as far as a loss is concerned
cdef double GRADIENT_LIMIT = 100, MAX_SUM = 3e4  # as in a model's own step
cdef double MAX_RECOVERED = 3  # times a retired feature's scale
cdef int64_t NEW_MAP_ROWS = 100


cdef double _loss(const Rules* rules, double raw, double label) noexcept nogil:
    """As in the paper: the squared error, or the log loss in bits."""
    raw = max(-MAX_SCORE, min(raw, MAX_SCORE))
    if rules.link == IDENTITY:
        return (linked(rules, raw) - label) ** 2
    if rules.link == LOGISTIC:
        return (max(raw, 0) - label * raw + log1p(exp(-fabs(raw)))) / M_LN2
    return -(label * log(max(linked(rules, raw), 1e-300)) + (1 - label) * log(max(linked(rules, -raw), 1e-300))) / M_LN2


@cython.final
@cython.auto_pickle(False)
cdef class DenseMap:
    """The paper's explicit map between two sets of numeric fields, which the old model's linear weights learn through.

    `numbers` has a row for each arriving field, then the retired linear weights, then their AdaGrad sums. The retired
    features are in units of their scales.
    """

    cdef double[:, ::1] _numbers
    cdef const uint64_t[::1] _keys
    cdef const uint16_t[::1] _fields
    cdef int32_t[::1] _row_of  # each field's row, or -1
    cdef double[::1] _values
    cdef double[::1] _before
    cdef double[::1] _steps
    cdef bint _is_adagrad

    def __cinit__(
        self, double[:, ::1] numbers, const uint64_t[::1] keys, const uint16_t[::1] fields, int field_count,
        bint is_adagrad,
    ):
        if not len(numbers) - 2 == len(keys) == len(fields):
            raise ValueError("the map needs a row for each field")
        row_of = np.full(field_count, -1, np.int32)
        row_of[np.asarray(fields)] = np.arange(len(fields))
        self._numbers, self._keys, self._fields, self._row_of = numbers, keys, fields, row_of
        self._is_adagrad = is_adagrad
        self._values, self._before, self._steps = np.zeros(len(keys)), np.zeros(len(keys)), np.zeros(numbers.shape[1])

    cdef int note(self, const Store* store, Entry* entries, int count) noexcept nogil:
        """Notes the row's values and the weights. Absent fields are appended as zeros, since their weights move too."""
        cdef int64_t i
        cdef uint32_t slot
        self._values[:] = 0
        for i in range(count):
            if entries[i].field != NO_FIELD and self._row_of[entries[i].field] >= 0:
                self._values[self._row_of[entries[i].field]] = entries[i].value
        for i in range(self._keys.shape[0]):
            slot = find(&store.index, self._keys[i])
            self._before[i] = linear_of(store, slot)[0] if is_slot(store, slot) else 0
            if self._values[i] == 0 and is_slot(store, slot):
                entries[count] = Entry(key=self._keys[i], value=0, field=self._fields[i], flags=0)
                count += 1
        return count

    cdef void _shrink(self, int64_t column, double factor) noexcept nogil:
        cdef int64_t i, arriving = self._keys.shape[0]
        for i in range(arriving):
            self._before[i] += (factor - 1) * self._numbers[i, column] * self._numbers[arriving, column]
            self._numbers[i, column] *= factor
        self._steps[column] *= factor

    cdef void step(self, const Store* store, const OptimizerParams* params, double slope, bint is_new) noexcept nogil:
        """Steps the retired weights on the recovered features, and maps that onto the noted weights.

        A short overlap can give a nearly singular map. So a new map shrinks where it recovers an outlying value.
        """
        cdef int64_t i, j, arriving = self._keys.shape[0], retired = self._steps.shape[0]
        cdef double* steps = &self._steps[0]
        cdef double* weights = &self._numbers[arriving, 0]
        cdef double* sums = &self._numbers[arriving + 1, 0]
        cdef double gradient, change, rate = params.learning_rate, squares = 0
        cdef double scale = sqrt(store.totals.running.labels.mean_square) or 1
        cdef uint32_t slot
        self._steps[:] = 0
        for i in range(arriving):
            for j in range(retired):
                steps[j] += self._values[i] * self._numbers[i, j]
        for j in range(retired):
            if is_new and fabs(steps[j]) > MAX_RECOVERED:
                self._shrink(j, MAX_RECOVERED / fabs(steps[j]))
            squares += steps[j] * steps[j]
        if not self._is_adagrad:  # a longer step would overshoot the label
            rate /= max(rate * squares, 1)
        for j in range(retired):
            gradient = (slope * steps[j] + params.l2 * weights[j]) / scale if steps[j] else 0
            gradient = max(-GRADIENT_LIMIT, min(gradient, GRADIENT_LIMIT))
            if self._is_adagrad:
                sums[j] = min(sums[j], MAX_SUM) + gradient * gradient
                gradient /= sqrt(sums[j])
            steps[j] = -rate * gradient * scale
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

    cdef int step(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        cdef double old_raw, new_raw, share = self._hedge.share
        self._row.reserve(example.count + self.seen_fields)
        example.count = keep_seen(example.entries, example.count, self.seen_fields, self._row.entries)
        example.entries = self._row.entries
        if self.params.is_private:  # nothing but the noised step may see the row
            return self.learn_in_old(example, work, holds_gil, raw)
        if self._dense is None or example.weight == 0:
            self.learn_in_old(example, work, holds_gil, &old_raw)
        else:
            self._learn_through_map(example, work, holds_gil, &old_raw)
        learn_in(self._new, self.new_view, &self.params, example, work, holds_gil, &new_raw)
        raw[0] = share * old_raw + (1 - share) * new_raw
        if example.weight:
            self.key_as_stored(&example)
            self._window.push(example.entries, example.count)
            self._hedge.observe(
                example.weight * _loss(&self.rules, old_raw, example.label),
                example.weight * _loss(&self.rules, new_raw, example.label),
            )
        return 0

    cdef int _learn_through_map(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        cdef Store* store = self.old_view.store
        cdef double error, squares = 0
        cdef int i
        for i in range(example.count):
            squares += <double>example.entries[i].value * example.entries[i].value
        cdef Pin pinned = pin(&store.readers, holds_gil)
        try:
            example.count = self._dense.note(store, self._row.entries, example.count)
            self.learn_in_old(example, work, holds_gil, raw)
            error = max(-MAX_SCORE, min(linked(&self.rules, raw[0]) - example.label, MAX_SCORE))
            error *= example.weight / store.totals.running.dispersion * linear_scale(&self.old_view, squares)
            self._dense.step(store, &self.params, error, self._hedge.rounds < NEW_MAP_ROWS)
        finally:
            unpin(&store.readers, pinned)
        return 0
