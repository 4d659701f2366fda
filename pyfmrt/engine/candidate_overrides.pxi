# The meaning of `{**context, **candidate}` where both name a field. Candidates that hide the same fields of the
# context form a group, which is scored against what is left of it.

cdef struct Member:
    uint64_t hidden  # a hash of the fields that the candidate hides; 0 for none
    int64_t place  # in the auction


cdef void _score_group(
    const ModelView* view, CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil:
    if view.shape.units:
        score_with_network(view, ads, auction, work)
    else:
        _score_in_rounds(view, ads, auction, work)


cdef inline int64_t _grouping_bytes(int64_t count, int64_t context_size) noexcept nogil:
    return (count * (sizeof(Member) + 16) + context_size * (sizeof(Entry) + 4) + 15) & -16


cdef int64_t make_auction_room(
    const ModelView* view, const CandidateSet* ads, int64_t count, int64_t context_size, bint grouped, RowBuffers* work
) noexcept nogil:
    """Returns 0, or the bytes that it was refused. A group's memory starts the area, and the grouping's ends it."""
    cdef int64_t size, terms = _round_capacity(ads, count)
    if view.shape.units:
        size, terms = network_bytes(view, ads, context_size), context_size + ads.longest
    else:
        size, terms = _round_bytes(view, ads, terms), max(terms, context_size, _partner_rows(view, ads))
    size = (size + 15 & -16) + (_grouping_bytes(count, context_size) if grouped else 0)
    if size > work.auction_bytes:
        free(work.auction_area)
        work.auction_area = <char*>malloc(size)
        work.auction_bytes = 0 if work.auction_area == NULL else size
    return size if work.auction_area == NULL else make_room(work, &view.shape, terms)


cdef int _by_hidden(const void* a, const void* b) noexcept nogil:
    cdef const Member* first = <const Member*>a
    cdef const Member* second = <const Member*>b
    if first.hidden != second.hidden:
        return -1 if first.hidden < second.hidden else 1
    return -1 if first.place < second.place else first.place > second.place


cdef inline bint _skip_to(const Entry** entry, const Entry* end, int field) noexcept nogil:
    """Whether these entries, which are in order of field, have this one."""
    while entry[0] < end and entry[0].field < field:
        entry[0] += 1
    return entry[0] < end and entry[0].field == field


cdef void _sort_members(
    const CandidateSet* ads, const Auction* auction, const int32_t* contested, int64_t fields, Member* members
) noexcept nogil:
    """Puts those that hide the same ones of the `contested` fields side by side."""
    cdef const Candidate* candidate
    cdef const Entry* entry
    cdef int64_t i, j, front = 0, back = auction.count
    cdef uint64_t hidden
    for i in range(auction.count):
        candidate, hidden = &ads.candidates[row_at(auction, i)], 0
        entry = ads.entries + candidate.start
        for j in range(fields):
            if _skip_to(&entry, ads.entries + candidate.start + size_of(candidate), contested[j]):
                hidden = mix64(hidden + contested[j] + 1)
        if hidden:
            back -= 1
            members[back] = Member(hidden=hidden, place=i)
        else:
            members[front] = Member(hidden=0, place=i)
            front += 1
    qsort(members + back, auction.count - back, sizeof(Member), _by_hidden)


cdef int64_t _not_hidden(const CandidateSet* ads, const Auction* auction, int64_t row, Entry* kept) noexcept nogil:
    """The context's entries whose fields this candidate does not name."""
    cdef const Entry* entry = ads.entries + ads.candidates[row].start
    cdef const Entry* end = entry + size_of(&ads.candidates[row])
    cdef int64_t i, size = 0
    for i in range(auction.context_size):
        kept[size] = auction.context[i]
        size += not _skip_to(&entry, end, kept[size].field)
    return size


cdef int64_t score_auction(
    const ModelView* view, CandidateSet* ads, const Auction* auction, RowBuffers* work
) noexcept nogil:
    """Needs at least one candidate. The caller is a reader of the table."""
    cdef int64_t i, field, first, stop = 0, fields = 0, count = auction.count
    cdef bint overlaps = False
    for i in range(auction.context_size if auction.named and ads.named else 0):
        overlaps |= ads.field_counts[auction.context[i].field] != 0
    cdef int64_t refused = make_auction_room(view, ads, count, auction.context_size, overlaps, work)
    if refused:
        return refused
    if not overlaps:
        _score_group(view, ads, auction, work)
        return 0
    cdef char* end = work.auction_area + work.auction_bytes
    cdef Member* members = <Member*>(end - _grouping_bytes(count, auction.context_size))
    cdef int64_t* select = <int64_t*>(members + count)
    cdef double* scores = <double*>(select + count)
    cdef Entry* kept = <Entry*>(scores + count)
    cdef int32_t* contested = <int32_t*>(kept + auction.context_size)  # named by some candidates, and not by all
    cdef Auction group = Auction(context=kept, context_size=0, named=True, select=select, count=0, scores=scores)
    for i in range(auction.context_size):
        field = auction.context[i].field
        if 0 < ads.field_counts[field] < ads.count and (fields == 0 or contested[fields - 1] != field):
            contested[fields] = field
            fields += 1
    _sort_members(ads, auction, contested, fields, members)
    while stop < count:
        first = stop
        while stop < count and members[stop].hidden == members[first].hidden:
            select[stop - first] = row_at(auction, members[stop].place)
            stop += 1
        group.count, group.context_size = stop - first, _not_hidden(ads, auction, select[0], kept)
        _score_group(view, ads, &group, work)
        for i in range(group.count):
            auction.scores[members[first + i].place] = scores[i]
    return 0
