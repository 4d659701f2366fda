"""Many candidates against one context. The included files do the work, and touch no Python object."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, qsort
from libc.string cimport memcpy, memset

from pyfmrt.engine._candidate_set cimport Auction, Candidate, CandidateSet, row_at, size_of
from pyfmrt.engine._deep_auction cimport network_bytes, score_with_network
from pyfmrt.engine._forward cimport (
    ModelView, RowBuffers, Sums, fill_term, look_up, make_room, output, raw_score, sums_of,
)
from pyfmrt.kernels._types cimport ABSENT, NO_FIELD, RAW_ID, Entry, FeatureSums, Offers, Term, partner_stride, tail_of
from pyfmrt.rows._batch cimport Batch, no_memory
from pyfmrt.table._index cimport mix64
from pyfmrt.table._table cimport Store, is_slot
from pyfmrt.util._platform cimport load_ordered, load_u64, prefetch, store_u64, swap_ordered

include "candidate_set.pxi"
include "candidate_rounds.pxi"
include "candidate_overrides.pxi"


@cython.final
@cython.auto_pickle(False)
cdef class Candidates:
    """Candidates encoded for one schema."""

    def __cinit__(self, Batch batch not None, object schema):
        self.batch, self.schema = batch, schema
        cdef int64_t refused = open_candidates(
            &self._set, batch.entries, batch.starts, batch.rows, len(schema), batch.has_named_rows
        )
        if refused:
            no_memory("these candidates", refused)

    def __dealloc__(self):
        close_candidates(&self._set)

    cdef int score(
        self, const ModelView* view, Batch context, const int64_t* select, int64_t count, double* out, RowBuffers* work
    ) except -1 nogil:
        cdef Auction auction = Auction(
            context=context.entries, context_size=context.size, named=context.has_named_rows, select=select,
            count=count, scores=out,
        )
        cdef int64_t refused = score_auction(view, &self._set, &auction, work)
        return no_memory("these candidates", refused) if refused else 0
