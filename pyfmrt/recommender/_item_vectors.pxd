cimport cython
from libc.stdint cimport int64_t

from pyfmrt.kernels._types cimport Entry, FeatureRows
from pyfmrt.table._table cimport Store


@cython.final
cdef class Buffer:
    cdef void* data
    cdef int64_t _size
    cdef void* _area

    cdef int reserve(self, int64_t size) except -1


@cython.final
cdef class VectorCache:
    cdef int64_t k
    cdef int64_t count
    cdef dict row_of  # by key
    cdef Buffer _features
    cdef Buffer _vectors
    cdef Buffer _linear

    cdef FeatureRows rows(self) noexcept nogil
    cdef Entry* feature(self, int64_t row) noexcept nogil
    cdef int64_t admit(self, const Store* store, Entry feature) except -1
    cdef int drop(self, int64_t row) except -1
    cdef void refresh(self, const Store* store, int64_t row) noexcept nogil
