# The usual step of an FFM with k = 4: one token a field, a shared rate, and no L2.
#
# Gathering the partners would overflow the nearest cache. Here two squares of fields that mirror each other
# are loaded, and each steps by the other's transpose.

cdef enum:
    SEEN_WORDS = 32


cdef inline bint _place_terms(
    int64_t columns, const Term* terms, int count, float* values, Scratch* scratch
) noexcept nogil:
    """Fills scratch.rows, and `values` four times a field. False if a field or a feature comes twice."""
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef uint64_t seen[SEEN_WORDS]
    cdef uint64_t mixed, bit
    cdef int64_t t, earlier, column
    for t in range(SEEN_WORDS):
        seen[t] = 0
    for column in range(columns):
        rows[column] = zeros
        vec_store(values + 4 * column, vec_splat(0), 4)
    for t in range(count):
        column, mixed = terms[t].column, <uint64_t>terms[t].weights * <uint64_t>0x9E3779B97F4A7C15ULL
        bit = <uint64_t>1 << (mixed >> 53 & 63)
        if rows[column] != zeros or fabs(terms[t].value) > 1000:
            return False
        if seen[mixed >> 59] & bit:
            for earlier in range(t):
                if terms[earlier].weights == terms[t].weights:
                    return False
        seen[mixed >> 59] |= bit
        rows[column] = <const float*>terms[t].weights
        vec_store(values + 4 * column, vec_splat(terms[t].value), 4)
    return True


cdef inline void _square_columns(
    const Term* terms, int count, int64_t at, int vectors, int left, float* squares
) noexcept nogil:
    cdef vec totals[4]
    cdef vec scaled
    cdef int64_t t, q
    for q in range(vectors):
        totals[q] = vec_splat(0)
    for t in range(count):
        for q in range(vectors):
            scaled = vec_splat(terms[t].value) * _stored(terms[t].weights, FLOAT32, at + q * LANES, left)
            totals[q] = vec_fma(scaled, scaled, totals[q])
    for q in range(vectors):
        vec_store(squares + at + q * LANES, totals[q], left)


cdef inline bint _measure_partners(
    int64_t size, const Term* terms, int count, float* squares, Update* updates
) noexcept nogil:
    """Leaves the sum of each term's partners' squares in `scale`. False if one overflows, or would lose its digits."""
    cdef vec own, whole
    cdef int64_t t, at = 0
    cdef bint exact = True
    while at < size and size >= 4 * LANES:  # the last four overlap those before, as one alone is no quicker
        _square_columns(terms, count, min(at, size - 4 * LANES), 4, LANES, squares)
        at += 4 * LANES
    while at < size:
        _square_columns(terms, count, at, 1, size - at, squares)
        at += LANES
    for t in range(count):
        at = 4 * terms[t].column
        own, whole = vec_splat(terms[t].value) * _stored(terms[t].weights, FLOAT32, at, 4), vec_load(squares + at, 4)
        updates[t].scale = vec_sum(whole - own * own)
        exact &= vec_sum(whole) < min(64 * updates[t].scale, <float>1e30)
    return exact


cdef inline void _step_pair(
    float** rows, int64_t f, int64_t g, const float* values, const float* scales
) noexcept nogil:
    cdef vec of_f = vec_splat(values[4 * f]) * vec_load(rows[f] + 4 * g, 4)
    _axpy_lanes(rows[f] + 4 * g, vec_splat(values[4 * g]) * vec_load(rows[g] + 4 * f, 4), 4, vec_splat(scales[f]))
    _axpy_lanes(rows[g] + 4 * f, of_f, 4, vec_splat(scales[g]))


cdef inline void _step_squares(
    float** rows, int64_t first, const int32_t* earlier, int64_t count, const float* values, const float* scales
) noexcept nogil:
    """The fields from `first` on that fill a vector, against each such group that starts at one of `earlier`."""
    cdef float* own_rows[QUADS]
    cdef float* mirror_rows[QUADS]
    cdef vec own[QUADS]
    cdef vec mirror[QUADS]
    cdef vec turned[QUADS]
    cdef vec own_scales[QUADS]
    cdef vec other_values, own_values = vec_load(values + 4 * first, LANES)
    cdef int64_t i, q, other
    for q in range(LANES // 4):
        own_rows[q], own_scales[q] = rows[first + q], vec_splat(scales[first + q])
    for i in range(count):
        other = earlier[i]
        other_values = vec_load(values + 4 * other, LANES)
        for q in range(LANES // 4):
            mirror_rows[q] = rows[other + q] + 4 * first
            own[q], mirror[q] = vec_load(own_rows[q] + 4 * other, LANES), vec_load(mirror_rows[q], LANES)
        vec_transpose(mirror, turned)
        for q in range(LANES // 4):
            vec_store(own_rows[q] + 4 * other, vec_fma(own_scales[q], other_values * turned[q], own[q]), LANES)
        vec_transpose(own, turned)
        for q in range(LANES // 4):
            vec_store(mirror_rows[q], vec_fma(vec_splat(scales[other + q]), own_values * turned[q], mirror[q]), LANES)


cdef inline bint _step_in_place(
    const Shape* shape, const Term* terms, int count, const Step* step, Scratch* scratch
) noexcept nogil:
    """False, with nothing changed, if the row is not of the usual kind. An absent field steps zeros by zero."""
    cdef float** rows = <float**>scratch.rows
    cdef float* values = scratch.totals
    cdef float* scales = scratch.partners  # negated
    cdef int32_t* groups = scratch.present
    cdef int64_t t, f, g, first = 0, listed = 0, columns = shape.columns, span = LANES // 4
    cdef bint present
    if not (
        fabs(step.grad) <= 1000 and _place_terms(columns, terms, count, values, scratch)
        and _measure_partners(4 * columns, terms, count, values + partner_stride(shape), scratch.updates)
    ):
        return False
    for f in range(columns):
        scales[f] = 0
    for t in range(count):
        scales[terms[t].column] = -_update_for(&terms[t], scratch.updates[t].scale, step).scale
    while first + span <= columns:
        present = False
        for f in range(span):
            present |= rows[first + f] != scratch.zeros
        if present:
            prefetch_next(&scratch.upcoming, span)
            _step_squares(rows, first, groups, listed, values, scales)
            for f in range(span):
                for g in range(f):
                    _step_pair(rows, first + f, first + g, values, scales)
            groups[listed] = first
            listed += 1
        first += span
    for f in range(first, columns):
        if rows[f] != scratch.zeros:
            for g in range(f):
                _step_pair(rows, f, g, values, scales)
    return True
