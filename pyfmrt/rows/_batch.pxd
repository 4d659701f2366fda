cimport cython
from libc.stdint cimport int64_t

from pyfmrt.kernels._types cimport Entry


@cython.final
cdef class Batch:
    cdef Entry* entries
    cdef int64_t* starts  # of each row, and of the row being written
    cdef readonly int64_t size
    cdef readonly int64_t rows
    cdef int64_t longest  # row
    cdef int64_t capacity
    cdef int64_t _row_capacity
    cdef readonly bint marks_absent
    cdef public bint has_named_rows
    cdef readonly dict unknown
    cdef readonly set seen_once  # the unknown names that only one row has
    cdef public int64_t unknown_count
    cdef int64_t _highest_stray

    cpdef void clear(self)
    cdef int reserve(self, int64_t more) except -1 nogil
    cdef int end_row(self) except -1 nogil
    cdef void sort_row(self, int64_t first) noexcept nogil
    cdef int mark_absent(self, int field) except -1 nogil
    cdef void drop_row(self) noexcept nogil
    cdef int note_unknown(self, object name) except -1
    cdef int note_stray(self, int64_t field_number) except -1 nogil


cdef int no_memory(const char* user, int64_t size) except -1 nogil
