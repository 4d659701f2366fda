from libc.stdint cimport int64_t

from pyfmrt.engine._candidate_set cimport Auction, CandidateSet
from pyfmrt.engine._forward cimport ModelView, RowBuffers


cdef int64_t network_bytes(const ModelView* view, const CandidateSet* ads, int64_t context_size) noexcept nogil
cdef void score_with_network(
    const ModelView* view, const CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil
