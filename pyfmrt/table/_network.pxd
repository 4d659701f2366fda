cimport cython
from libc.stdint cimport int64_t

from pyfmrt.kernels._types cimport Kernels, Network


@cython.final
cdef class NetworkMemory:
    cdef Network network
    cdef readonly object plan
    cdef int64_t _mapped_bytes


cdef void start_fields(Network* network, const Kernels* kernels, int64_t fields, bint holds_gil) noexcept nogil
