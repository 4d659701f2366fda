# Prepared candidates. They keep the caller's values, and the first auction after a change of fields encodes them again.

cdef struct Encoded:  # candidates for one schema
    uint64_t signature
    Entry* entries
    int64_t* starts
    CandidateSet sets[2]  # each keeps sums of one scorer's weights
    Encoded* next_retired

cdef struct Prepared:
    int64_t model  # its serial
    int64_t count
    bint is_numbered
    int64_t* starts
    pyfmrt_value* values
    char* texts
    void* encoded
    void* retired  # those that were replaced, and that an auction may still be reading
    int64_t auctions  # under way


cdef void _free_encoded(Encoded* encoded) noexcept nogil:
    """With all that are linked to it."""
    cdef Encoded* rest
    while encoded != NULL:
        rest = encoded.next_retired
        close_candidates(&encoded.sets[0])
        close_candidates(&encoded.sets[1])
        free(encoded.entries)
        free(encoded.starts)
        free(encoded)
        encoded = rest


cdef inline uint64_t _signature_of(const Version* version) noexcept nogil:
    cdef const Schema* schema = schema_of(version)
    return schema.signatures[schema.count] + version.count + 2 * schema.id_count


cdef int _fill_encoded(Encoded* encoded, const Prepared* prepared, Encoder* encoder) noexcept nogil:
    cdef Fault* fault = encoder.fault
    cdef Fault cause
    cdef void* grown
    cdef int64_t row, role, refused, size = 0, capacity = prepared.starts[prepared.count]
    encoded.signature = _signature_of(encoder.version)
    encoded.starts = <int64_t*>zeroed(prepared.count, sizeof(int64_t), fault)
    encoded.entries = <Entry*>zeroed(capacity, sizeof(Entry), fault)
    for row in range(0 if fault.code else prepared.count):
        if encode(
            encoder, prepared.values + prepared.starts[row], prepared.starts[row + 1] - prepared.starts[row], CANDIDATE
        ):
            cause, fault.code = fault[0], 0
            return fail(fault, cause.code, "candidate %lld: %s", <long long>row, cause.message)
        if size + encoder.size > capacity:
            capacity = 2 * (size + encoder.size)
            grown = realloc(encoded.entries, capacity * sizeof(Entry))
            if grown == NULL:
                return out_of_memory(fault, capacity * sizeof(Entry))
            encoded.entries = <Entry*>grown
        memcpy(encoded.entries + size, encoder.space.entries, encoder.size * sizeof(Entry))
        size += encoder.size
        encoded.starts[row + 1] = size
    for role in range(0 if fault.code else encoder.version.count):
        refused = open_candidates(
            &encoded.sets[role], encoded.entries, encoded.starts, prepared.count, schema_of(encoder.version).count,
            not prepared.is_numbered,
        )
        if refused:
            return out_of_memory(fault, refused)
    return fault.code


cdef void _retire_encoded(Prepared* prepared, Encoded* first) noexcept nogil:
    cdef Encoded* last = first
    if first == NULL:
        return
    while last.next_retired != NULL:
        last = last.next_retired
    while True:
        last.next_retired = <Encoded*>load_pointer(&prepared.retired)
        if replace_pointer(&prepared.retired, last.next_retired, first):
            return


cdef Encoded* _encoded_for(Prepared* prepared, Encoder* encoder) noexcept nogil:
    """NULL after a fault. It lasts until `_end_auction`."""
    cdef Encoded* encoded = <Encoded*>load_pointer(&prepared.encoded)
    if encoded != NULL and encoded.signature == _signature_of(encoder.version):
        return encoded
    encoded = <Encoded*>zeroed(0, sizeof(Encoded), encoder.fault)
    if encoded == NULL or _fill_encoded(encoded, prepared, encoder):
        _free_encoded(encoded)
        return NULL
    _retire_encoded(prepared, <Encoded*>swap_pointer(&prepared.encoded, encoded))
    return encoded


cdef void _end_auction(Prepared* prepared) noexcept nogil:
    """What was retired before the last auction ended can be seen by no later one."""
    cdef Encoded* retired = NULL
    if load_pointer(&prepared.retired) != NULL:
        retired = <Encoded*>swap_pointer(&prepared.retired, NULL)
    if add_ordered(&prepared.auctions, -1) == 0:
        _free_encoded(retired)
    else:
        _retire_encoded(prepared, retired)


cdef int _copy_values(
    Prepared* prepared, const pyfmrt_value* values, const size_t* starts, Fault* fault
) noexcept nogil:
    cdef int64_t i, size = 0, count = prepared.count
    for i in range(count):
        if starts[i] > starts[i + 1] or starts[i + 1] > <size_t>INT32_MAX:
            return fail(fault, PYFMRT_BAD_ARGUMENT, "starts must not fall, and must stay below 2^31")
    cdef int64_t first = starts[0] if count else 0, total = starts[count] - first if count else 0
    if values == NULL and total:
        return fail(fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_prepare needs the values")
    prepared.is_numbered = total and values[first].field <= PYFMRT_NUMBERED(0)
    for i in range(first, first + total):
        if prepared.is_numbered != (values[i].field <= PYFMRT_NUMBERED(0)):
            return refuse_mixed(fault)
        if values[i].text != NULL and values[i].size >> 31:
            return fail(fault, PYFMRT_BAD_ARGUMENT, "a value's size is %zu bytes", values[i].size)
        size += 0 if values[i].text == NULL else values[i].size
    prepared.starts = <int64_t*>zeroed(count, sizeof(int64_t), fault)
    prepared.values = <pyfmrt_value*>zeroed(total, sizeof(pyfmrt_value), fault)
    prepared.texts = <char*>zeroed(size, 1, fault)
    if fault.code:
        return fault.code
    for i in range(count):
        prepared.starts[i + 1] = starts[i + 1] - first
    cdef char* text = prepared.texts
    for i in range(total):
        prepared.values[i] = values[first + i]
        if prepared.values[i].text != NULL:
            prepared.values[i].text = <char*>memcpy(text, prepared.values[i].text, prepared.values[i].size)
            text += prepared.values[i].size
    return 0


cdef int _make_room_ahead(const Encoder* encoder, uint32_t own, const CandidateSet* ads) noexcept nogil:
    """So that auctions allocate nothing. A slot that is busy now gets its room when an auction first has it."""
    cdef const Version* version = encoder.version
    cdef int64_t refused, count = min(ads.count, <int64_t>ROUND_ENTRIES)
    cdef ThreadSpace* space
    cdef uint32_t slot
    for slot in range(encoder.model.homes):
        if slot != own and not claim(encoder.model, version, slot):
            continue
        space = &version.spaces.of_slot[slot]
        refused = make_auction_room(&version.scorers[0].view, ads, count, ORDINARY_ROW, True, &space.work)
        reserve_entries(space, ORDINARY_ROW + count, encoder.fault)
        if slot != own:
            leave(encoder.model, slot)
        if refused:
            return out_of_memory(encoder.fault, refused)
    return encoder.fault.code


cdef public int prepare "pyfmrt_prepare"(
    pyfmrt_model* opened, const pyfmrt_value* values, const size_t* starts, size_t count,
    pyfmrt_candidates** candidates, pyfmrt_error* error,
) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef Version* version
    cdef Encoded* encoded
    cdef Encoder encoder
    cdef uint32_t slot
    cdef Fault fault
    fault.code = 0
    if candidates != NULL:
        candidates[0] = NULL
    if model == NULL or candidates == NULL or starts == NULL and count or count >> 31:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_prepare needs a model, under 2^31 starts, and a place for the result")
        return report(&fault, error)
    cdef Prepared* prepared = <Prepared*>zeroed(0, sizeof(Prepared), &fault)
    if prepared == NULL:
        return report(&fault, error)
    prepared.model, prepared.count = model.serial, count
    if not _copy_values(prepared, values, starts, &fault):
        version = enter(model, &slot)
        encoder = encoder_in(model, version, slot, &fault)
        encoded = _encoded_for(prepared, &encoder)
        if encoded != NULL:
            _make_room_ahead(&encoder, slot, &encoded.sets[0])
        leave(model, slot)
    if fault.code:
        free_candidates(<pyfmrt_candidates*>prepared)
    else:
        candidates[0] = <pyfmrt_candidates*>prepared
    return report(&fault, error)


cdef int64_t _score_with_both(
    const Version* version, Encoded* encoded, Auction auction, double* raw, RowBuffers* work
) noexcept nogil:
    """After a switch's cut-over: the link is applied to the weighted sum of two raw scores."""
    cdef double* scores = auction.scores
    cdef Rules unlinked = version.scorers[0].rules
    cdef ModelView view
    cdef int64_t i, role, refused = 0
    unlinked.link, unlinked.offset, unlinked.low, unlinked.high = IDENTITY, 0, -INFINITY, INFINITY
    for role in range(2):
        view, auction.scores = version.scorers[role].view, raw + role * auction.count
        view.rules = &unlinked
        refused = refused or score_auction(&view, &encoded.sets[role], &auction, work)
    for i in range(0 if refused else auction.count):
        scores[i] = output(
            &version.scorers[0].rules, version.share * raw[i] + (1 - version.share) * raw[auction.count + i], False
        )
    return refused


cdef int _run_auction(
    Prepared* prepared, Encoder* encoder, const pyfmrt_value* context, size_t count, Auction auction
) noexcept nogil:
    cdef const Version* version = encoder.version
    cdef Encoded* encoded = _encoded_for(prepared, encoder)
    cdef ThreadSpace* space = encoder.space
    cdef int role = version.share == 0
    cdef int64_t refused
    if encoded == NULL:
        return encoder.fault.code
    cdef RowRole given = WHOLE_ROW if encoded.sets[0].size == 0 and auction.count else CONTEXT
    if encode(encoder, context, count, given) or auction.count == 0:
        return encoder.fault.code
    cdef bint uses_both = 0 < version.share < 1  # then two raw scores for each candidate follow the context's entries
    if uses_both and reserve_entries(space, encoder.size + auction.count, encoder.fault):
        return encoder.fault.code
    auction.context, auction.context_size, auction.named = space.entries, encoder.size, not encoder.is_numbered
    if uses_both:
        refused = _score_with_both(version, encoded, auction, <double*>(space.entries + encoder.size), &space.work)
    else:
        refused = score_auction(&version.scorers[role].view, &encoded.sets[role], &auction, &space.work)
    return out_of_memory(encoder.fault, refused) if refused else 0


cdef int _check_selection(const Prepared* prepared, const size_t* select, size_t count, Fault* fault) noexcept nogil:
    cdef size_t i
    if count >> 31:
        return fail(fault, PYFMRT_BAD_ARGUMENT, "an auction must have fewer than 2^31 candidates")
    for i in range(count):
        if select[i] >= <size_t>prepared.count:
            return fail(
                fault, PYFMRT_BAD_ARGUMENT, "select holds %zu, and there are %lld candidates", select[i],
                <long long>prepared.count,
            )
    return 0


cdef public int score_candidates "pyfmrt_score_candidates"(
    pyfmrt_model* opened, const pyfmrt_value* context, size_t count, pyfmrt_candidates* candidates,
    const size_t* select, size_t selected, double* scores, pyfmrt_error* error,
) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef Prepared* prepared = <Prepared*>candidates
    cdef uint32_t slot
    cdef Fault fault
    fault.code = 0
    if model == NULL or prepared == NULL or context == NULL and count:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_score_candidates needs a model, a context and candidates")
    elif prepared.model != model.serial:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "these candidates were prepared for another model")
    elif select == NULL:
        selected = prepared.count
    else:
        _check_selection(prepared, select, selected, &fault)
    if scores == NULL and selected:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_score_candidates needs a place for the scores")
    if fault.code:
        return report(&fault, error)
    cdef Auction auction = Auction(
        context=NULL, context_size=0, named=True, select=<const int64_t*>select, count=selected, scores=scores
    )
    cdef Version* version = enter(model, &slot)
    cdef Encoder encoder = encoder_in(model, version, slot, &fault)
    add_ordered(&prepared.auctions, 1)
    _run_auction(prepared, &encoder, context, count, auction)
    _end_auction(prepared)
    leave(model, slot)
    return report(&fault, error)


cdef public void free_candidates "pyfmrt_free_candidates"(pyfmrt_candidates* candidates) noexcept nogil:
    cdef Prepared* prepared = <Prepared*>candidates
    if prepared == NULL:
        return
    _free_encoded(<Encoded*>prepared.encoded)
    _free_encoded(<Encoded*>prepared.retired)
    free(prepared.starts)
    free(prepared.values)
    free(prepared.texts)
    free(prepared)
