cimport cython
from libc.stdint cimport int64_t, uint64_t


@cython.final
cdef class Hedge:
    cdef readonly bint selects
    cdef readonly int64_t horizon  # 0 if it is not known
    cdef readonly int64_t rounds
    cdef readonly double lead  # the log odds of the old model's weight, over the rate
    cdef readonly double rate  # 0 until the two losses first differ
    cdef readonly double gap  # how far the weighted loss has lain above the mix loss, in all
    cdef readonly double weight  # of the old model
    cdef readonly double share  # of the old model in a score: its weight, or 0 or 1 as drawn
    cdef uint64_t _seed

    cdef void _settle(self) noexcept nogil
    cdef void observe(self, double old_loss, double new_loss) noexcept nogil
