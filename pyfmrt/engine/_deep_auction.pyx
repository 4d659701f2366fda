"""Many candidates against one context, for a DeepFM."""

from libc.stdint cimport int64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from pyfmrt.engine._candidate_set cimport Auction, Candidate, CandidateSet, row_at, size_of
from pyfmrt.engine._forward cimport (
    ModelView, RowBuffers, Sums, advance_row, linear_scale, look_up_next, output, raw_score,
)
from pyfmrt.kernels._types cimport ABSENT, NO_FIELD, Entry, Network, NetworkBuffers, Term, with_linear_terms

include "candidate_network.pxi"
