# FM sums and steps for the recommender.

cdef float sum_terms(int64_t k, const Term* terms, int count, float* total) noexcept nogil:
    """Sets `total` to the sum of x * V over float32 FM terms, and returns the sum of their pairs."""
    cdef vec before, scaled, pairs = vec_splat(0)
    cdef int64_t t, i = 0
    while i < k:
        before = vec_splat(0)
        for t in range(count):
            scaled = vec_splat(terms[t].value) * _stored(terms[t].weights, FLOAT32, i, k - i)
            pairs = vec_fma(before, scaled, pairs)
            before += scaled
        vec_store(total + i, before, k - i)
        i += LANES
    return vec_sum(pairs)


cdef void step_against(
    int64_t k, const Term* terms, int count, const float* outside, bint each_other, Step step, Scratch* scratch
) noexcept nogil:
    """One step of FM terms on their pairs with the vector `outside`, and, if asked, with each other."""
    cdef int64_t t
    if each_other:
        _find_peers(k, terms, count, outside, scratch.peers)
    else:
        for t in range(count):
            _copy(scratch.peers + t * k, outside, k)
    _fm_step(k, terms, count, &step, scratch.peers, scratch.updates)


cdef inline float _join_parts(
    int64_t k, FeatureRows rows, const Part* parts, int64_t count, const float* start, float* total
) noexcept nogil:
    cdef vec before, scaled, pairs = vec_splat(0)
    cdef float linear = 0
    cdef int64_t t, i = 0
    while i < k:
        before = vec_load(start + i, k - i)
        for t in range(count):
            scaled = vec_splat(parts[t].value) * vec_load(rows.vectors + parts[t].row * k + i, k - i)
            pairs = vec_fma(before, scaled, pairs)
            before += scaled
            if i == 0:
                linear += parts[t].value * rows.linear[parts[t].row]
        vec_store(total + i, before, k - i)
        i += LANES
    return linear + vec_sum(pairs)


cdef float join_parts(
    int64_t k, FeatureRows rows, const Part* parts, int64_t count, const float* start, float* total
) noexcept nogil:
    """Sets `total` to `start` plus the parts' x * V. Returns what they add to the score of a row that sums to `start`.

    k is above 0.
    """
    if k == 32:
        return _join_parts(32, rows, parts, count, start, total)
    return _join_parts(k, rows, parts, count, start, total)


cdef inline void _scan(
    int64_t k, FeatureRows rows, const int32_t* picks, int64_t count, FeatureRows others, const int32_t* meets,
    float* scores,
) noexcept nogil:
    cdef int64_t i, row, other, at
    for i in range(count):
        row, other = i if picks == NULL else picks[i], meets[i]
        if picks == NULL:
            for at in range((k + BLOCK - 1) // BLOCK):
                prefetch(rows.vectors + row * k + at * BLOCK + FLOATS_AHEAD)
        scores[i] = rows.linear[row] + others.linear[other] + vec_sum(
            _dot(others.vectors + other * k, <const char*>(rows.vectors + row * k), FLOAT32, 0, k)
        )


cdef void scan(
    int64_t k, FeatureRows rows, const int32_t* picks, int64_t count, FeatureRows others, const int32_t* meets,
    float* scores,
) noexcept nogil:
    """scores[i] is the FM of two features: rows[picks[i]], or rows[i] without picks, and others[meets[i]]."""
    if k == 32 and picks == NULL:
        _scan(32, rows, NULL, count, others, meets, scores)
    else:
        _scan(k, rows, picks, count, others, meets, scores)
