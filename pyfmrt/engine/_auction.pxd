cimport cython
from libc.stdint cimport int64_t

from pyfmrt.engine._candidate_set cimport CandidateSet
from pyfmrt.engine._forward cimport ModelView, RowBuffers
from pyfmrt.rows._batch cimport Batch


@cython.final
cdef class Candidates:
    cdef readonly Batch batch
    cdef readonly object schema
    cdef CandidateSet _set

    cdef int score(
        self, const ModelView* view, Batch context, const int64_t* select, int64_t count, double* out, RowBuffers* work
    ) except -1 nogil
