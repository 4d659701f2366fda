from libc.stdint cimport int64_t, uint32_t

from pyfmrt.engine._engine cimport Engine
from pyfmrt.engine._forward cimport ModelView, RowBuffers
from pyfmrt.engine._learning cimport Example, OptimizerParams
from pyfmrt.kernels._types cimport NO_FIELD, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.switch._hedge cimport Hedge
from pyfmrt.table._table cimport Store, Table, chunk_of, weights_of


cdef class Stage(Engine):
    cdef Table _new
    cdef Hedge _hedge
    cdef int seen_fields
    cdef ModelView old_view
    cdef ModelView new_view
    cdef Batch _row  # for the one learner that the switch lets in
    cdef Batch _keyed
    cdef public Engine private_engine  # of the old model alone, for a private step; or None

    cdef double joint_score(self, const Entry* entries, int count, RowBuffers* work, bint holds_gil) except? -1 nogil
    cdef int learn_in_old(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil
    cdef int _learn_with_noise(self, Example example) except -1
    cdef int key_as_stored(self, Example* example) except -1 nogil
    cdef bint is_due(self) noexcept nogil
    cdef int step(self, Example example, RowBuffers* work, bint holds_gil, double* raw) except -1 nogil


cdef double MAX_WEIGHT
cdef int learn_in(
    Table table, ModelView view, const OptimizerParams* params, Example example, RowBuffers* work, bint holds_gil,
    double* raw,
) except -1 nogil


cdef inline int keep_seen(const Entry* entries, int64_t count, int seen_fields, Entry* kept) noexcept nogil:
    """Leaves out the fields that the serving models lack. `kept` may be `entries`."""
    cdef int64_t i, size = 0
    for i in range(count):
        kept[size] = entries[i]
        size += kept[size].field < seen_fields or kept[size].field == NO_FIELD
    return size


cdef inline float bounded(double weight) noexcept nogil:
    """NaN gives 0."""
    return <float>max(-MAX_WEIGHT, min(weight, MAX_WEIGHT)) if weight == weight else <float>0


cdef inline float* linear_of(const Store* store, uint32_t slot) noexcept nogil:
    return <float*>weights_of(store, slot) + chunk_of(store, slot).columns * store.k
