from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.engine._forward cimport Core, Work
from pyfmrt.kernels._types cimport Entry, Step, Term
from pyfmrt.table._table cimport Outcome


cdef struct Training:  # see optimizers.py
    float learning_rate
    float factor_rate
    float network_rate
    float l2
    float factor_l2
    bint adaptive  # AdaGrad rather than SGD
    bint adaptive_l2
    bint is_private
    float init_reach
    int k  # before padding
    uint64_t seed

cdef struct Example:
    const Entry* entries
    int count
    double label
    double weight

cdef struct Lessons:  # a batch with its checked labels
    const Entry* entries
    const int64_t* starts
    const double* labels
    const double* weights  # or NULL
    const int64_t* order  # or NULL


cdef Outcome claim(
    const Core* core, const Training* training, uint64_t key, uint16_t field, uint32_t* slot
) noexcept nogil
cdef double pair_scale_for(const Core* core, int tokens) noexcept nogil
cdef Outcome claim_row(const Core* core, const Training* training, Example example, Work* work) noexcept nogil
cdef void step_linear(
    const Core* core, const Term* terms, int count, Step step, double error, int64_t stamp
) noexcept nogil
cdef Outcome learn_row(
    const Core* core, const Training* training, Example example, Work* work, double* raw
) noexcept nogil
cdef Outcome learn_rows(
    const Core* core, const Training* training, const Lessons* lessons, int64_t start, int64_t stop, double* out,
    Work* work,
) noexcept nogil
cdef int fields_used(const Lessons* lessons, int64_t start, int64_t stop) noexcept nogil
