# Scoring candidates for an FM or an FFM, in rounds whose working memory stays in cache.
#
# A merged row's pairs lie within the context, within the candidate, or across the two. The first are summed once.
# The second are kept from one auction to the next, until the model changes. The third are one dot product for each
# feature, computed once a round however many candidates share that feature.

cdef struct Round:
    Entry* features
    int64_t count
    Term* terms  # for each feature. One that takes part in no pair has no columns
    FeatureSums* sums
    int32_t* feature_of  # for each of the candidates' entries in turn
    int32_t* places  # for each of the set's first `shared` features, its place in `features` plus 1, or 0
    int64_t shared
    int64_t capacity
    float* partners


cdef inline int64_t _round_capacity(const CandidateSet* ads, int64_t count) noexcept nogil:
    return max(min(count * ads.longest, ROUND_ENTRIES), ads.longest)


cdef inline int _partner_rows(const ModelView* view, const CandidateSet* ads) noexcept nogil:
    return max(ads.column_count, 1) if view.field_aware else 1


cdef inline int64_t _round_bytes(const ModelView* view, const CandidateSet* ads, int64_t capacity) noexcept nogil:
    return (
        (capacity + 1) * (sizeof(Term) + sizeof(Entry) + sizeof(FeatureSums) + 8) + 64
        + _partner_rows(view, ads) * partner_stride(&view.shape) * sizeof(float)
    )


cdef void _open_round(Round* memory, char* area, int64_t capacity, int64_t shared) noexcept nogil:
    memory.capacity, memory.shared, memory.count, memory.terms = capacity, shared, 0, <Term*>area
    memory.features = <Entry*>(memory.terms + capacity + 1)
    memory.sums = <FeatureSums*>(memory.features + capacity + 1)
    memory.feature_of = <int32_t*>(memory.sums + capacity + 1)
    memory.places = memory.feature_of + capacity + 1
    memory.partners = <float*>((<uint64_t>(memory.places + shared + 1) + 63) & ~<uint64_t>63)


cdef int64_t _gather(const CandidateSet* ads, const Auction* auction, int64_t first, Round* round) noexcept nogil:
    """Lists the features of as many candidates as fit, from `first` on, and returns where it stopped.

    A feature beyond the frequent ones is listed each time that it occurs, which is seldom twice.
    """
    cdef const Candidate* candidate
    cdef int32_t* feature_of = round.feature_of
    cdef int32_t* places = round.places
    cdef int32_t* numbers = <int32_t*>round.sums  # not yet in use
    cdef int64_t i, stop = first, used = 0, count = 0, shared = round.shared
    cdef int32_t number, place, is_new
    for i in range(first, min(first + 3 * AHEAD, auction.count)):
        prefetch(&ads.candidates[row_at(auction, i)])
    while stop < auction.count:
        if stop + 3 * AHEAD < auction.count:
            prefetch(&ads.candidates[row_at(auction, stop + 3 * AHEAD)])
        if stop + AHEAD < auction.count:
            candidate = &ads.candidates[row_at(auction, stop + AHEAD)]
            prefetch(ads.feature_of + candidate.start)
            prefetch(ads.feature_of + candidate.start + size_of(candidate))
        candidate = &ads.candidates[row_at(auction, stop)]
        if used + size_of(candidate) > round.capacity:
            break
        memcpy(feature_of + used, ads.feature_of + candidate.start, size_of(candidate) * sizeof(int32_t))
        used, stop = used + size_of(candidate), stop + 1
    memset(places, 0, (shared + 1) * sizeof(int32_t))
    for i in range(used):  # without a branch, as none could be predicted
        number = feature_of[i]
        place = places[min(number, shared)] & -<int32_t>(number < shared)
        is_new = place == 0
        numbers[count] = number
        count += is_new
        place |= count & -is_new
        places[min(number, shared)], feature_of[i] = place, place - 1
    for i in range(count):
        prefetch(ads.features + numbers[min(i + 4 * AHEAD, count - 1)])
        round.features[i] = ads.features[numbers[i]]
    round.count = count
    return stop


cdef void _sum_features(const ModelView* view, const Offers* offers, Round* round, RowBuffers* work) noexcept nogil:
    cdef const Entry* feature
    cdef Term* term
    cdef FeatureSums* sums
    cdef int64_t i
    cdef bint held, stray
    look_up(view, round.features, round.count, work)
    for i in range(round.count):
        feature, term, sums = &round.features[i], &round.terms[i], &round.sums[i]
        held, stray = is_slot(view.store, work.slots[i]) and not feature.flags & ABSENT, feature.field == NO_FIELD
        sums.linear, sums.square = 0, held or (feature.flags & RAW_ID) != 0
        if held and (not stray or view.rules.keep_strays):
            fill_term(view, feature, work.slots[i], term)
            if not (stray and view.field_aware):
                continue
            sums.linear = tail_of(&view.shape, term)[0]
        term.weights, term.value, term.column, term.columns = <char*>work.scratch.zeros, 0, 0, 0
    view.kernels.cross_terms(&view.shape, round.terms, round.count, offers, round.sums)


cdef inline Sums _add_features(
    const Round* round, const Entry* entries, const int32_t* features, int count, bint plain, Sums sums
) noexcept nogil:
    cdef const FeatureSums* part
    cdef float linear = 0, cross = 0, squares = 0
    cdef double value
    cdef int64_t i
    if plain:
        for i in range(count):
            part = &round.sums[features[i]]
            linear, cross, squares = linear + part.linear, cross + part.cross, squares + part.square
        return Sums(linear=sums.linear + linear, pairs=sums.pairs + cross, squares=sums.squares + squares, network=0)
    for i in range(count):
        part, value = &round.sums[features[i]], entries[i].value
        sums.linear += value * part.linear
        sums.pairs += value * part.cross
        sums.squares += value * value * part.square
    return sums


cdef inline float _own_pairs(
    const ModelView* view, const Round* round, const Entry* entries, const int32_t* features, Candidate* candidate,
    uint32_t tag, RowBuffers* work,
) noexcept nogil:
    cdef uint64_t own = load_u64(&candidate.own)
    cdef uint32_t bits = <uint32_t>own
    cdef Term* term = work.terms
    cdef float pairs
    cdef double unused = 0
    cdef int64_t i
    if tag and own >> 32 == tag:
        memcpy(&pairs, &bits, 4)
        return pairs
    for i in range(size_of(candidate)):
        term[0] = round.terms[features[i]]
        if candidate.size < 0:
            term.value *= entries[i].value
        term += term.columns != 0
    pairs = view.kernels.pair_sum(&view.shape, work.terms, term - work.terms, &work.scratch, &unused)
    memcpy(&bits, &pairs, 4)
    store_u64(&candidate.own, <uint64_t>tag << 32 | bits)
    return pairs


cdef Offers _offers_of(
    const ModelView* view, const CandidateSet* ads, int rows, float* partners, RowBuffers* work
) noexcept nogil:
    """What the context, whose terms are in `work`, offers to the candidates' features."""
    cdef Offers offers = Offers(partners=partners, row_of=NULL, first=view.shape.columns, end=0)
    cdef const int32_t* columns = ads.columns
    cdef int32_t only_column = 0
    cdef int64_t t
    if view.field_aware:
        offers.row_of = ads.column_of
    else:
        columns = &only_column
    for t in range(work.term_count):
        offers.first, offers.end = min(offers.first, work.terms[t].column), max(offers.end, work.terms[t].column + 1)
    view.kernels.context_partners(&view.shape, work.terms, work.term_count, columns, rows, &work.scratch)
    memcpy(partners, work.scratch.partners, rows * partner_stride(&view.shape) * sizeof(float))
    return offers


cdef void _score_in_rounds(
    const ModelView* view, CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil:
    cdef bint whole = auction.select == NULL and ads.feature_count <= ROUND_ENTRIES  # then the set is its own round
    cdef int64_t capacity = ads.feature_count if whole else _round_capacity(ads, auction.count)
    cdef int rows = _partner_rows(view, ads)
    cdef Round round
    _open_round(&round, work.auction_area, capacity, min(capacity, ads.feature_count))
    cdef uint32_t tag = _tag_for(ads, view.store)
    cdef Sums sums, shared = sums_of(view, auction.context, auction.context_size, work)
    cdef Offers offers = _offers_of(view, ads, rows, round.partners, work)
    cdef Candidate* candidate
    cdef const Entry* entries
    cdef const int32_t* features
    cdef int64_t i, first, stop = 0
    while stop < auction.count:
        first = stop
        if whole:
            round.features, round.count, round.feature_of = ads.features, ads.feature_count, ads.feature_of
        stop = auction.count if whole else _gather(ads, auction, first, &round)
        _sum_features(view, &offers, &round, work)
        features = round.feature_of
        for i in range(first, stop):
            prefetch(&ads.candidates[row_at(auction, min(i + AHEAD, stop - 1))])  # the weights have pushed it out
            candidate = &ads.candidates[row_at(auction, i)]
            entries = ads.entries + candidate.start
            sums = _add_features(&round, entries, features, size_of(candidate), candidate.size >= 0, shared)
            sums.pairs += _own_pairs(view, &round, entries, features, candidate, tag, work)
            auction.scores[i] = raw_score(view, sums)
            features += size_of(candidate)
    for i in range(auction.count):
        auction.scores[i] = output(view.rules, auction.scores[i], False)
