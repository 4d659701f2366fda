"""The calls made once for each row, where a Python frame would cost as much as the model does."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.runtime.wire._packing cimport Pending
from pyfmrt.table._index cimport mix64
from pyfmrt.util._sync cimport ForkAware, fork_count

import numpy as np

from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import Error
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import pack, portable_row
from pyfmrt.scorer import describe

cdef object ZERO = 0.0, ONE = 1.0


@cython.final
@cython.auto_pickle(False)
cdef class Downsampler:
    """Keeps the model's share of negatives, unless the source has, and the latest outcomes for monitoring."""

    cdef readonly object model
    cdef readonly bint binary
    cdef public bint downsamples
    cdef public uint64_t negatives
    cdef public int64_t skipped
    cdef public int64_t past_position  # the caller's own rows, impressions and clicks since it last gave one
    cdef object _score, _learn
    cdef double _negative_rate
    cdef float[:, ::1] _outcomes
    cdef int64_t _next, _held

    def use(self, model) -> None:
        self.model, self._score, self._learn = model, model.score, model.learn
        settings = describe(model).settings
        self.binary, self._negative_rate = settings.binary, settings.negative_rate

    def watch(self, Py_ssize_t window, latest) -> None:
        """Keeps `window` outcomes from here on, starting with the end of `latest`."""
        kept = latest[max(len(latest) - window, 0):]
        ring = np.zeros((window, 3), np.float32)
        ring[:len(kept)] = kept
        self._outcomes, self._held, self._next = ring, len(kept), len(kept) % window

    def outcomes(self):
        """Rows of score, label and weight, oldest first."""
        ring = np.asarray(self._outcomes)
        return np.concatenate([ring[self._next:self._held], ring[:self._next]])

    cpdef object learn(self, row, double label, double weight):
        cdef bint thinned = self._negative_rate < 1 and label == 0
        cdef bint sampled = thinned and self.downsamples
        # The draw depends on a count alone, so that a replay makes the same one.
        cdef bint skip = sampled and (mix64(mix64(self.negatives + 1)) >> 11) >= self._negative_rate * 2.0**53
        if skip:
            score = self._score(row)
        elif weight == 1:
            score = self._learn(row, ZERO if label == 0 else ONE if label == 1 else <object>label)
        else:
            score = self._learn(row, label, weight)
        self.negatives += sampled
        self.skipped += skip
        if thinned and not sampled:
            weight /= self._negative_rate  # in the metrics it stands for those that the source left out
        cdef float* outcome = &self._outcomes[self._next, 0]
        outcome[0], outcome[1], outcome[2] = max(-1e38, min(<double>score, 1e38)), label, weight
        self._next += 1
        self._held = max(self._held, self._next)
        if self._next == self._outcomes.shape[0]:
            self._next = 0
        return score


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

    A subclass supplies `_make_room`, `_note_failure` and `_learn_privately`.
    """

    cdef public str _refusal
    cdef bint _private
    cdef Downsampler _downsampler
    cdef Pending _pending
    cdef object _acquire, _release

    def _connect(self, Downsampler downsampler not None, Pending pending not None, lock, bint private) -> None:
        self._downsampler, self._pending, self._private = downsampler, pending, private
        self._acquire, self._release = lock.acquire, lock.release

    def learn(self, row, label, weight=ONE):
        """Learns from a row whose label is known, and returns what `score(row)` was just before."""
        cdef double target, importance
        cdef Py_ssize_t before
        if self._forks != fork_count():
            self._check_fork()
        if self._refusal is not None or self._downsampler is None:  # before the lock, which a fork may have left held
            raise Error(self._refusal or "this Runtime was never opened")
        if self._private:
            return self._learn_privately(row, label, weight)
        self._acquire()
        try:
            if self._pending.size >= self._pending.limit:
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
            return score
        finally:
            self._release()
