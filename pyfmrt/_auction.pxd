cimport cython
from libc.stdint cimport int32_t, int64_t

from pyfmrt._batch cimport Batch
from pyfmrt._forward cimport Core, Work


@cython.final
cdef class Candidates:
    cdef readonly Batch batch
    cdef readonly object schema
    cdef int32_t* _namers  # for each field, how many candidates name it
    cdef int32_t* _seats  # for each field, its place in `_columns`
    cdef int32_t* _columns  # the fields that candidates use
    cdef int _column_count
    cdef int64_t _longest

    cdef Candidates settle(self, Batch context, const int64_t* select, int64_t count)
    cdef int score(
        self, const Core* core, Batch context, const int64_t* select, int64_t count, double* out, Work* work
    ) except -1 nogil
