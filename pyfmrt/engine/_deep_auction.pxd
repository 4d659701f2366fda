from libc.stdint cimport int64_t

from pyfmrt.engine._candidate_set cimport Auction, CandidateSet
from pyfmrt.engine._forward cimport ModelView, RowBuffers


cdef int64_t score_with_network(
    const ModelView* view, const CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil
