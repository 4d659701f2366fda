from libc.stdint cimport uint64_t

from pyfmrt.table._table cimport Store


cdef bint seen_enough(Store* store, uint64_t key) noexcept nogil
cdef bint evict_for(Store* store, uint64_t key, uint64_t now, bint holds_gil) noexcept nogil
