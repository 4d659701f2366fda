from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.engine._forward cimport ModelView, RowBuffers
from pyfmrt.kernels._types cimport Entry
from pyfmrt.table._table cimport Status


cdef struct OptimizerParams:  # see optimizers.py
    float learning_rate
    float factor_rate
    float network_rate
    float l2
    float factor_l2
    bint adaptive_l2
    bint is_private
    bint textbook  # for methods with a loss of their own: the optimiser's step, with no scales, bounds or centring
    float init_reach
    int k  # before padding
    uint64_t seed

cdef struct Example:
    const Entry* entries
    int count
    double label
    double weight

cdef struct LabelledBatch:  # a batch with its checked labels
    const Entry* entries
    const int64_t* starts
    const double* labels
    const double* weights  # or NULL
    const int64_t* order  # or NULL


cdef Status claim(
    const ModelView* view, const OptimizerParams* params, uint64_t key, uint16_t field, uint32_t* slot
) noexcept nogil
cdef double pair_scale_for(const ModelView* view, int tokens) noexcept nogil
cdef Status claim_row(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work
) noexcept nogil
cdef Status learn_row(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work, double* raw
) noexcept nogil
cdef Status learn_rows(
    const ModelView* view, const OptimizerParams* params, const LabelledBatch* labelled, int64_t start, int64_t stop,
    double* out, RowBuffers* work,
) noexcept nogil
cdef int fields_used(const LabelledBatch* labelled, int64_t start, int64_t stop) noexcept nogil
