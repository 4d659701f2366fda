cimport cython
from libc.stdint cimport int64_t

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._tokens cimport Field


cdef enum Role:  # in the order of ROLES in _lists.pyx
    PLAIN
    SUM
    MEAN
    LENGTH
    NUMBERS
    CONTINUED
    CLOCK

cdef struct Listing:  # how one field's items become features
    Role role
    int length_field  # of SUM and MEAN, or -1 where index 0 is padding
    int size  # of NUMBERS, or 0 for any
    int width  # how many of those lie in one field


@cython.final
cdef class Lists:
    cdef Listing* listings
    cdef int _count
    cdef tuple _names

    cdef int resolve(self, const Field* fields, Batch batch, int64_t first) except -1 nogil
