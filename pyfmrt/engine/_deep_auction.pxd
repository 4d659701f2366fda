from libc.stdint cimport int32_t, int64_t

from pyfmrt.engine._forward cimport ModelView, RowBuffers
from pyfmrt.rows._batch cimport Batch


cdef int score_with_network(
    const ModelView* view, Batch context, Batch candidates, const int32_t* field_counts, const int64_t* select,
    int64_t count, double* out, RowBuffers* work,
) except -1 nogil
