# Preparing candidates. Functions that allocate return 0, or the bytes that they were refused.

cdef enum:
    ROUND_ENTRIES = 8192
    AHEAD = 16  # candidates


cdef void _count_fields(CandidateSet* ads, const int64_t* starts) noexcept nogil:
    cdef const Entry* entry
    cdef int64_t row, i, size
    cdef int field, previous
    cdef bint plain
    for row in range(ads.count):
        previous, plain = -1, True
        for i in range(starts[row], starts[row + 1]):
            entry = &ads.entries[i]
            if entry.field < ads.fields and entry.field != previous:
                ads.field_counts[entry.field] += 1
            plain &= entry.value == 1 or entry.flags == ABSENT
            previous = entry.field
        size = starts[row + 1] - starts[row]
        ads.candidates[row] = Candidate(start=starts[row], size=size if plain else -size, own=0)
        ads.longest = max(ads.longest, size)
    for field in range(ads.fields):
        if ads.field_counts[field]:
            ads.column_of[field], ads.columns[ads.column_count] = ads.column_count, field
            ads.column_count += 1


cdef void _list_features(CandidateSet* ads, int32_t* table, int bits) noexcept nogil:
    """Numbers the distinct features as they first appear. `table` is zeroed, and has room to spare."""
    cdef const Entry* entry
    cdef Entry* known
    cdef uint64_t at
    cdef int64_t i
    for i in range(ads.size):
        entry = &ads.entries[i]
        at = ((entry.key + entry.field) * <uint64_t>0x9E3779B97F4A7C15ULL) >> (64 - bits)
        while table[at]:
            known = &ads.features[table[at] - 1]
            if known.key == entry.key and known.field == entry.field and known.flags == entry.flags:
                break
            at = (at + 1) & ((<uint64_t>1 << bits) - 1)
        if table[at] == 0:
            ads.features[ads.feature_count] = Entry(key=entry.key, value=1, field=entry.field, flags=entry.flags)
            ads.feature_count += 1
            table[at] = ads.feature_count
        ads.feature_of[i] = table[at] - 1


cdef inline int _tier(int32_t uses) noexcept nogil:
    """From 0 for the most used to 31 for those used once."""
    cdef int tier = 31
    while uses > 1:
        uses, tier = uses >> 1, tier - 1
    return tier


cdef int64_t _put_frequent_first(CandidateSet* ads, int32_t* numbers) noexcept nogil:
    """`numbers` has room for one for each feature."""
    cdef Entry* ordered = <Entry*>malloc(ads.feature_count * sizeof(Entry))
    cdef int32_t next_number[33]
    cdef int64_t i
    cdef int tier
    if ordered == NULL:
        return ads.feature_count * sizeof(Entry)
    memset(numbers, 0, ads.feature_count * sizeof(int32_t))
    memset(next_number, 0, sizeof(next_number))
    for i in range(ads.size):
        numbers[ads.feature_of[i]] += 1
    for i in range(ads.feature_count):
        numbers[i] = _tier(numbers[i])
        next_number[numbers[i] + 1] += 1
    for tier in range(32):
        next_number[tier + 1] += next_number[tier]
    for i in range(ads.feature_count):
        tier = numbers[i]
        numbers[i] = next_number[tier]
        next_number[tier] += 1
        ordered[numbers[i]] = ads.features[i]
    for i in range(ads.size):
        ads.feature_of[i] = numbers[ads.feature_of[i]]
    free(ads.features)
    ads.features = ordered
    return 0


cdef int64_t open_candidates(
    CandidateSet* ads, const Entry* entries, const int64_t* starts, int64_t count, int fields, bint named
) noexcept nogil:
    """`ads` is zeroed, and must be closed even if this fails. The entries must outlast it."""
    cdef int64_t refused = 0, size = starts[count]
    cdef int bits = 4
    while (<int64_t>1 << bits) < 2 * size:
        bits += 1
    ads.entries, ads.count, ads.size, ads.fields, ads.named = entries, count, size, fields, named
    ads.candidates = <Candidate*>malloc((count + 1) * sizeof(Candidate))
    ads.field_counts = <int32_t*>calloc(3 * (fields + 1), sizeof(int32_t))
    ads.features = <Entry*>malloc((size + 1) * sizeof(Entry))
    ads.feature_of = <int32_t*>malloc((size + 1) * sizeof(int32_t))
    cdef int32_t* table = <int32_t*>calloc(<int64_t>1 << bits, sizeof(int32_t)) if size < INT32_MAX else NULL
    if not (ads.candidates and ads.field_counts and ads.features and ads.feature_of and table):
        refused = (count + 1) * sizeof(Candidate) + size * (sizeof(Entry) + 4) + (<int64_t>4 << bits)
    else:
        ads.column_of, ads.columns = ads.field_counts + fields + 1, ads.field_counts + 2 * (fields + 1)
        _count_fields(ads, starts)
        _list_features(ads, table, bits)
        if size > ROUND_ENTRIES:
            refused = _put_frequent_first(ads, table)
    free(table)
    return refused


cdef void close_candidates(CandidateSet* ads) noexcept nogil:
    free(ads.candidates)
    free(ads.field_counts)
    free(ads.features)
    free(ads.feature_of)


cdef uint32_t _tag_for(CandidateSet* ads, const Store* store) noexcept nogil:
    """What marks own pairs that hold for the table as it is now. 0, which marks none, if another thread is here."""
    cdef int64_t row, changes = load_ordered(&store.changes)
    if swap_ordered(&ads.tag_in_use, 1):
        return 0
    if ads.tagged_table != store.serial or ads.tagged_changes != changes:
        ads.tagged_table, ads.tagged_changes = store.serial, changes
        ads.tag += 1
        if ads.tag == 0:  # the tags are about to be used again
            ads.tag = 1
            for row in range(ads.count):
                store_u64(&ads.candidates[row].own, 0)
    cdef uint32_t tag = ads.tag
    swap_ordered(&ads.tag_in_use, 0)
    return tag
