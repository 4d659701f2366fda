from libc.stdint cimport int32_t, int64_t

from pyfmrt.engine._forward cimport Core, Work
from pyfmrt.rows._batch cimport Batch


cdef int score_with_network(
    const Core* core, Batch context, Batch candidates, const int32_t* namers, const int64_t* select, int64_t count,
    double* out, Work* work,
) except -1 nogil
