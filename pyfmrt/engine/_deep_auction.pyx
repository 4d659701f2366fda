"""Many candidates against one context, for a DeepFM.

The pair terms and the network's first layer are sums over the fields, so each candidate starts from the context's.
"""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free, qsort
from libc.string cimport memcpy

from pyfmrt.engine._forward cimport (
    Core, Sums, Work, gather, linear_scale, output, raw_score, reserve, take_turn, with_linear_terms,
)
from pyfmrt.kernels._types cimport ABSENT, NO_FIELD, Entry, Network, Pass, Term
from pyfmrt.rows._batch cimport Batch, no_memory


cdef Sums _add_entries(
    const Core* core, const Entry* entries, int64_t count, Sums sums, float* total, Work* work
) noexcept nogil:
    """Adds fields to a row whose paired vectors sum to `total`, and whose first layer is in work.scratch.run."""
    cdef const Network* network = core.store.network
    cdef Pass* run = &work.scratch.run
    gather(core, entries, count, work, False, False)
    sums.squares += take_turn(work).squares
    sums.linear = with_linear_terms(core, work, sums.linear)
    core.kernels.project(&core.shape, network, work.terms, work.term_count, run)
    sums.pairs += core.kernels.pair_fields(core.shape.k, network, run, total)
    if not network.pooled and run.present < work.term_count:
        sums.pairs += _pairs_within_fields(core, work)
    return sums


cdef int _by_field(const void* a, const void* b) noexcept nogil:
    return <int>(<const Term*>a).column - (<const Term*>b).column


cdef double _pairs_within_fields(const Core* core, Work* work) noexcept nogil:
    cdef Term* terms = work.terms
    cdef int64_t i, first = 0
    cdef double pairs = 0
    for i in range(1, work.term_count):
        if terms[i].column < terms[i - 1].column:  # only in numbered rows
            qsort(terms, work.term_count, sizeof(Term), _by_field)
            break
    for i in range(1, work.term_count + 1):
        if i == work.term_count or terms[i].column != terms[first].column:
            if i - first > 1:
                pairs += core.kernels.pair_sum(&core.shape, terms + first, i - first, &work.scratch)
            first = i
    return pairs


cdef int score_with_network(
    const Core* core, Batch context, Batch candidates, const int32_t* namers, const int64_t* select, int64_t count,
    double* out, Work* work,
) except -1 nogil:
    """`namers` says which fields the candidates use."""
    cdef const Network* network = core.store.network
    cdef int64_t i, j, row, size, field, alone = 0, common = 0, k = core.shape.k, width = network.layers[0].width
    cdef int64_t most = context.size + candidates.longest, floats = width + 2 * k
    cdef int64_t needed = floats * sizeof(float) + (most + context.size) * sizeof(Entry)
    reserve(work, &core.shape, most)
    cdef float* projection = <float*>calloc(needed, 1)
    if projection == NULL:
        no_memory("these candidates", needed)
    cdef float* context_total = projection + width
    cdef float* total = context_total + k
    cdef Entry* entries = <Entry*>(total + k)
    cdef Pass* run = &work.scratch.run
    cdef Sums sums, shared = Sums(linear=0, pairs=0, squares=0, network=0)
    for i in range(context.size):  # numbered rows can share a field, whose tokens then go with each candidate's
        field = context.entries[i].field
        if field != NO_FIELD and namers[field]:
            entries[common] = context.entries[i]
            common += 1
        else:
            entries[most + alone] = context.entries[i]
            alone += 1
    memcpy(run.projection, projection, width * sizeof(float))
    shared = _add_entries(core, entries + most, alone, shared, context_total, work)
    memcpy(projection, run.projection, width * sizeof(float))
    for i in range(count):
        row, size = i if select == NULL else select[i], common
        for j in range(candidates.starts[row], candidates.starts[row + 1]):
            entries[size] = candidates.entries[j]
            size += not candidates.entries[j].flags & ABSENT
        memcpy(run.projection, projection, width * sizeof(float))
        memcpy(total, context_total, k * sizeof(float))
        sums = _add_entries(core, entries, size, shared, total, work)
        sums.network = core.kernels.run_layers(network, linear_scale(core, sums.squares), run)
        out[i] = output(core.rules, raw_score(core, sums), False)
    free(projection)
    return 0
