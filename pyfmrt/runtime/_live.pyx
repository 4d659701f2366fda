"""The calls made once for each row, where a Python frame would cost as much as the model does."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.runtime.wire._packing cimport Pending
from pyfmrt.table._index cimport mix64
from pyfmrt.util._sync cimport ForkAware, fork_count

import numpy as np

from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import Error
from pyfmrt.runtime.wire._packing import pack_plain
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import pack, portable_row
from pyfmrt.scorer import describe


cdef enum:
    SAMPLED_ROWS = 2000  # the first are all sampled
    SAMPLE_INTERVAL = 16

cdef object ZERO = 0.0, ONE = 1.0


@cython.final
@cython.auto_pickle(False)
cdef class MetricsWindow:
    """The score, label and weight of the latest rows. `count` is the serial number of the next."""

    cdef readonly int64_t count
    cdef float[:, ::1] _ring
    cdef int64_t _next, _held

    def __cinit__(self, Py_ssize_t size):
        self._ring = np.zeros((size, 3), np.float32)

    cdef inline void add(self, double score, double label, double weight) noexcept:
        cdef float* row = &self._ring[self._next, 0]
        row[0], row[1], row[2] = max(-1e38, min(score, 1e38)), label, min(weight, 1e38)
        self.count += 1
        self._held = min(self._held + 1, self._ring.shape[0])
        self._next = 0 if self._next + 1 == self._ring.shape[0] else self._next + 1

    def add_many(self, const double[::1] scores, const double[::1] labels, const double[::1] weights) -> None:
        """But for those whose score is NaN."""
        cdef Py_ssize_t i
        for i in range(len(scores)):
            if scores[i] == scores[i]:
                self.add(scores[i], labels[i], weights[i])

    def relabel(self, int64_t serial, double label) -> None:
        if max(self.count - self._held, 0) <= serial < self.count:
            self._ring[(self._next + self._ring.shape[0] - (self.count - serial)) % self._ring.shape[0], 1] = label

    def clear(self) -> None:
        self._held = 0

    def rows(self):
        """Oldest first."""
        ring = np.roll(np.asarray(self._ring), -self._next, 0)
        return ring[len(ring) - self._held:]

    def restore(self, int64_t count, const float[:, ::1] rows) -> None:
        cdef Py_ssize_t i
        for i in range(rows.shape[0]):
            self.add(rows[i, 0], rows[i, 1], rows[i, 2])
        self.count = count


@cython.final
@cython.auto_pickle(False)
cdef class Downsampler:
    """Keeps the model's share of negatives, unless the source has, and notes each row in `window`."""

    cdef readonly object model
    cdef readonly bint binary
    cdef public MetricsWindow window
    cdef public bint downsamples
    cdef public uint64_t negatives
    cdef public int64_t skipped
    cdef public int64_t past_position  # the caller's own rows, impressions and outcomes since it last gave one
    cdef object _score, _learn
    cdef double _negative_rate

    def use(self, model) -> None:
        self.model, self._score, self._learn = model, model.score, model.learn
        settings = describe(model).settings
        self.binary, self._negative_rate = settings.binary, settings.negative_rate

    cdef inline bint _samples(self, double label) noexcept:
        return self._negative_rate < 1 and label == 0 and self.downsamples

    cdef inline bint _skips_next(self) noexcept:
        """The draw depends on a count alone, so that a replay makes the same one."""
        return (mix64(mix64(self.negatives + 1)) >> 11) >= self._negative_rate * 2.0**53

    cdef inline void _note(self, double score, double label, double weight) noexcept:
        if label == 0 and not self.downsamples:
            weight /= self._negative_rate  # in the metrics it stands for those that the source left out
        self.window.add(score, label, weight)

    cpdef object learn(self, row, double label, double weight):
        cdef bint skip = self._samples(label) and self._skips_next()
        if skip:
            score = self._score(row)
        elif weight == 1:
            score = self._learn(row, ZERO if label == 0 else ONE if label == 1 else <object>label)
        else:
            score = self._learn(row, label, weight)
        self.negatives += self._samples(label)
        self.skipped += skip
        self._note(score, label, weight)
        return score

    def thinned(self, const double[::1] labels, weights):
        """The weights of a batch, with 0 for the negatives that are skipped."""
        if not self._samples(0):
            return weights
        kept = weights.copy()
        cdef double[::1] out = kept
        cdef Py_ssize_t i
        for i in range(len(labels)):
            if self._samples(labels[i]):
                if self._skips_next():
                    out[i] = 0
                    self.skipped += 1
                self.negatives += 1
        return kept

    def note_many(self, const double[::1] scores, const double[::1] labels, const double[::1] weights) -> None:
        cdef Py_ssize_t i
        for i in range(len(scores)):
            self._note(scores[i], labels[i], weights[i])


@cython.auto_pickle(False)
cdef class ScoreForwarder(ForkAware):
    """Passes `score` on to whichever model is being served."""

    cdef object _served, _score
    cdef str _absence

    def _serve(self, model) -> None:
        retired = self._served  # freed only once both names are set
        self._served, self._score = model, model.score
        del retired

    def _withhold(self, str reason) -> None:
        self._score, self._absence = None, reason

    @property
    def model(self):
        """The model being served, for reading. During a switch it is the SpaceSwitch."""
        self._check_fork()
        if self._score is None:
            raise Error(self._absence)
        return self._served

    def score(self, row, raw=False):
        """The row's click probability, or its regression value. `raw` gives the logit. Changes nothing."""
        if self._forks != fork_count():
            self._check_fork()
        score = self._score
        if score is None:
            raise Error(self._absence)
        return score(row) if raw is False else score(row, raw)


@cython.auto_pickle(False)
cdef class JournalledLearner(ScoreForwarder):
    """Learns a row and journals it, as one step.

    A subclass supplies `_make_room`, `_note_failure` and `_learn_as_event`.
    """

    cdef public str _refusal
    cdef public bint _changing  # seen only by a signal handler that has interrupted the change
    cdef bint _as_events
    cdef int64_t _rows
    cdef object _sample
    cdef Downsampler _downsampler
    cdef Pending _pending
    cdef object _acquire, _release

    def _connect(self, Downsampler downsampler not None, Pending pending not None, lock, sample, bint as_events):
        """`sample` is a deque, for some of the rows."""
        self._downsampler, self._pending, self._sample, self._as_events = downsampler, pending, sample, as_events
        self._acquire, self._release = lock.acquire, lock.release

    def learn(self, row, label, weight=ONE):
        """Learns from a row whose label is known, and returns what `score(row)` was just before."""
        cdef double target, importance
        cdef Py_ssize_t before
        if self._forks != fork_count():
            self._check_fork()
        if self._refusal is not None or self._downsampler is None:  # before the lock, which a fork may have left held
            raise Error(self._refusal or "this Runtime was never opened")
        if self._as_events:
            return self._learn_as_event(row, label, weight)
        self._acquire()
        try:
            if self._pending.size >= self._pending.limit or self._changing:
                self._make_room()
            if self._refusal is not None:
                raise Error(self._refusal)
            if type(label) is int and (label == 0 or label == 1):
                target = label
            else:
                target = checked_label(label, self._downsampler.binary)
            importance = 1 if weight is ONE else checked_weight(weight)
            before = self._pending.size
            if not self._pending.add_example(row, target, importance):
                row = portable_row(self._downsampler.model, row)
                if not self._pending.add_example(row, target, importance):
                    self._pending.add(pack([RecordType.LEARN, target, importance, row]))
            try:
                score = self._downsampler.learn(row, target, importance)
            except BaseException as error:
                self._pending.take_back(before)
                self._note_failure(error)
                raise
            self._downsampler.past_position += 1
            self._rows += 1
            if self._rows < SAMPLED_ROWS or self._rows % SAMPLE_INTERVAL == 0:
                if (packed := pack_plain(row)) is not None:
                    self._sample.append((packed, target, importance))
            return score
        finally:
            self._release()
