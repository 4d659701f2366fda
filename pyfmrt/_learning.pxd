from libc.stdint cimport uint64_t

from pyfmrt._forward cimport Core, Work
from pyfmrt._table cimport Outcome
from pyfmrt._types cimport Entry


cdef struct Training:  # see optimizers.py
    float learning_rate
    float factor_rate
    float l2
    float factor_l2
    bint adaptive
    float init_reach
    int k  # before padding
    uint64_t seed

cdef struct Example:
    const Entry* entries
    int count
    double label
    double weight


cdef Outcome learn_row(
    const Core* core, const Training* training, Example example, Work* work, double* raw
) noexcept nogil
