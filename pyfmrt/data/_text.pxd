from libc.stdint cimport int64_t

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec


cdef enum:  # Labels in blocks.py
    UNUSED
    IF_PRESENT
    REAL
    BINARY

cdef struct Text:
    const char* start
    Py_ssize_t size


cdef class Parser:
    cdef Codec codec
    cdef Batch batch
    cdef list kept
    cdef int need
    cdef double* labels
    cdef double* weights
    cdef const char* at
    cdef const char* end
    cdef const char* next_record
    cdef int64_t record_lines
    cdef readonly int64_t line
    cdef readonly bint full
    cdef bint last_chunk
    cdef str _where
    cdef bint _skips

    cdef int read_record(self) except -1 nogil
    cdef int _read_all(self) except -1 nogil
    cdef int take_label(self, Text text, char decimal_mark) except -1 nogil
    cdef int take_weight(self, Text text, char decimal_mark) except -1 nogil


cdef bint is_label(Text text) noexcept nogil
cdef str decoded(Text text)
cdef int refuse(const char* before, Text text, const char* after) except -1 nogil


cdef inline bint is_gap(char c) noexcept nogil:
    return c == c' ' or c == c'\t'
