"""Learning after cut-over: each model steps on its own loss, and the hedge is told both losses."""

cimport cython
from libc.math cimport M_LN2, exp, fabs, log, log1p

from pyfmrt.engine._forward cimport IDENTITY, LOGISTIC, RowBuffers, Rules, linked
from pyfmrt.engine._learning cimport Example
from pyfmrt.switch._hedge cimport Hedge
from pyfmrt.switch._stage cimport Stage, keep_seen, learn_in
from pyfmrt.switch._window cimport Window
from pyfmrt.table._table cimport Table

cdef double MAX_SCORE = 1e50  # as far as a loss is concerned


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
cdef class Pair(Stage):
    cdef Window _window

    def __init__(
        self, settings, schema, int seen_fields, Table old not None, Table new not None, Hedge hedge not None,
        Window window not None,
    ):
        Stage.__init__(self, settings, schema, seen_fields, old, new, hedge)
        self._window = window

    cdef int step(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil:
        cdef double old_raw, new_raw, share = self._hedge.share
        self._row.reserve(example.count)
        example.count = keep_seen(example.entries, example.count, self.seen_fields, self._row.entries)
        example.entries = self._row.entries
        if self.params.is_private:  # nothing but the noised step may see the row
            return self.learn_in_old(example, work, holds_gil, raw)
        self.learn_in_old(example, work, holds_gil, &old_raw)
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
