cimport cython
from libc.stdint cimport int64_t

from pyfmrt.kernels._types cimport Entry


cdef enum:
    WINDOW_ROWS = 4096
    WINDOW_ENTRIES = 1 << 20

cdef struct WindowRow:
    Entry* entries
    int64_t count


@cython.final
cdef class Window:
    cdef WindowRow _rows[WINDOW_ROWS]
    cdef int64_t _first
    cdef readonly int64_t rows
    cdef readonly int64_t size
    cdef public int64_t seen  # rows, the dropped ones included

    cdef void push(self, const Entry* entries, int64_t count) noexcept nogil
