cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from pyfmrt.engine._forward cimport ModelView, RowBuffers
from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._batch cimport Batch


cdef struct FeatureTerms:  # what one feature adds to any candidate that has it, for a value of 1
    float linear
    float cross
    int32_t column  # -1 if it takes part in no pair
    bint in_norm

cdef struct Memo:
    Entry* features  # the round's distinct ones
    FeatureTerms* terms
    float* kept
    float* partners
    int32_t* feature_of  # for each of the round's entries
    int32_t* table
    int bits
    int32_t count
    int64_t capacity


@cython.final
cdef class Candidates:
    cdef readonly Batch batch
    cdef readonly object schema
    cdef int32_t* _field_counts  # for each field, how many candidates name it
    cdef int32_t* _column_of  # for each field, its place in `_columns`
    cdef int32_t* _columns  # the fields that candidates use
    cdef int _column_count
    cdef uint8_t* _plain  # for each candidate: whether its values are all 1, and its fields differ
    cdef float* _own  # each candidate's own pairs, as of this table and its count of changes
    cdef int64_t _own_table
    cdef int64_t _own_changes
    cdef int64_t _own_in_use
    cdef Memo _all  # the features of all the candidates, if they fit one round

    cdef Candidates resolve_overrides(self, Batch context, const int64_t* select, int64_t count)
    cdef int64_t _remember_round(self, Memo* memo, const int64_t* select, int64_t first, int64_t count) noexcept nogil
    cdef int score(
        self, const ModelView* view, Batch context, const int64_t* select, int64_t count, double* out, RowBuffers* work
    ) except -1 nogil
