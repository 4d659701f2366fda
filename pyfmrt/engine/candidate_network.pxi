# Scoring candidates for a DeepFM.
#
# The pair terms and the network's first layer are sums over the fields, so each candidate starts from the context's.

cdef Sums _add_entries(
    const ModelView* view, const Entry* entries, int64_t count, Sums sums, float* total, RowBuffers* work
) noexcept nogil:
    """Adds fields to a row whose paired vectors sum to `total`, and whose first layer is in work.scratch.network."""
    cdef const Network* network = view.store.network
    cdef NetworkBuffers* buffers = &work.scratch.network
    look_up_next(view, entries, count, work, False, False)
    sums.squares += advance_row(work).squares
    sums.linear = with_linear_terms(&view.shape, work.terms, work.term_count, sums.linear)
    view.kernels.project(&view.shape, network, work.terms, work.term_count, buffers)
    sums.pairs += view.kernels.pair_fields(view.shape.k, network, buffers, total)
    if not network.pooled and buffers.present < work.term_count:
        sums.pairs += _pairs_within_fields(view, work)
    return sums


cdef int _by_field(const void* a, const void* b) noexcept nogil:
    return <int>(<const Term*>a).column - (<const Term*>b).column


cdef double _pairs_within_fields(const ModelView* view, RowBuffers* work) noexcept nogil:
    cdef Term* terms = work.terms
    cdef int64_t i, first = 0
    cdef double pairs = 0, unused = 0
    for i in range(1, work.term_count):
        if terms[i].column < terms[i - 1].column:  # only in numbered rows
            qsort(terms, work.term_count, sizeof(Term), _by_field)
            break
    for i in range(1, work.term_count + 1):
        if i == work.term_count or terms[i].column != terms[first].column:
            if i - first > 1:
                pairs += view.kernels.pair_sum(&view.shape, terms + first, i - first, &work.scratch, &unused)
            first = i
    return pairs


cdef int64_t network_bytes(const ModelView* view, const CandidateSet* ads, int64_t context_size) noexcept nogil:
    """What `score_with_network` needs of work.auction_area."""
    cdef int64_t floats = view.store.network.layers[0].width + 2 * view.shape.k
    return floats * sizeof(float) + (2 * context_size + ads.longest) * sizeof(Entry)


cdef void score_with_network(
    const ModelView* view, const CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil:
    cdef const Network* network = view.store.network
    cdef const Candidate* candidate
    cdef int64_t i, j, size, field, alone = 0, common = 0, k = view.shape.k, width = network.layers[0].width
    cdef int64_t most = auction.context_size + ads.longest
    cdef float* projection = <float*>memset(work.auction_area, 0, (width + 2 * k) * sizeof(float))
    cdef float* context_total = projection + width
    cdef float* total = context_total + k
    cdef Entry* entries = <Entry*>(total + k)
    cdef NetworkBuffers* buffers = &work.scratch.network
    cdef Sums sums, shared = Sums(linear=0, pairs=0, squares=0, network=0)
    for i in range(auction.context_size):  # numbered rows can share a field, whose tokens go with each candidate's
        field = auction.context[i].field
        if not (auction.named and ads.named) and field != NO_FIELD and ads.field_counts[field]:
            entries[common] = auction.context[i]
            common += 1
        else:
            entries[most + alone] = auction.context[i]
            alone += 1
    memcpy(buffers.projection, projection, width * sizeof(float))
    shared = _add_entries(view, entries + most, alone, shared, context_total, work)
    memcpy(projection, buffers.projection, width * sizeof(float))
    for i in range(auction.count):
        candidate, size = &ads.candidates[row_at(auction, i)], common
        for j in range(candidate.start, candidate.start + size_of(candidate)):
            entries[size] = ads.entries[j]
            size += not ads.entries[j].flags & ABSENT
        memcpy(buffers.projection, projection, width * sizeof(float))
        memcpy(total, context_total, k * sizeof(float))
        sums = _add_entries(view, entries, size, shared, total, work)
        sums.network = view.kernels.run_layers(network, linear_scale(view, sums.squares), buffers)
        auction.scores[i] = output(view.rules, raw_score(view, sums), False)
