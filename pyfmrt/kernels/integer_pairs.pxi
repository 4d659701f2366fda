# The pair terms of an FFM whose vectors are int8 or int16. The numbers are multiplied as they are stored, and the
# two rows' scales and values are applied to the product. `size` is the bytes of one vector.

cdef enum:
    MAX_LOOSE = 16  # tokens beyond the first of their field. With more, summing each field as floats is quicker

cdef extern from *:
    """
    static const float LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    """
    const float* LANE_NUMBERS


cdef inline bint _is_sparse(int64_t count, int64_t columns) noexcept nogil:
    """Whether a row's terms are so few that taking them pair by pair beats taking the fields in blocks."""
    return 3 * count <= columns


cdef inline float _integer_factor(const Term* term, int size) noexcept nogil:
    return term.value * (<const float*>(term.weights + term.columns * size))[1]


cdef inline double _linear_term(const Term* term, int size) noexcept nogil:
    return <double>term.value * (<const float*>(term.weights + term.columns * size))[0]


cdef inline vec _integer_dot(ivec a, ivec b, int storage, bint vnni) noexcept nogil:
    return dot_int8(a, b, vnni) if storage == INT8 else dot_int16(a, b)


cdef inline vec _against_strip(
    const char** rows, int64_t own, int64_t other, const float* factors, int64_t end, bint diagonal, int size,
    int storage, bint vnni,
) noexcept nogil:
    """The pairs of a register's fields from `own` with a strip's from `other`, without the former's factors.

    `factors` are the strip's. `end` is the bytes of a row's vectors if they do not fill a register, and else 0.
    """
    cdef ivec mirror[8]
    cdef vec factor, part = vec_splat(0), lead = vec_splat((other - own) * size // 4) - vec_load(LANE_NUMBERS, LANES)
    cdef int i
    ints_transpose_strip(rows + own, other * size, end - other * size if end else STRIP, size, mirror)
    for i in range(STRIP // size):
        factor = vec_splat(factors[i * size // 4])
        if diagonal:  # a field meets only the lanes before its own
            factor = vec_where_above(lead, vec_splat(-i * size // 4), factor)
        part = vec_fma(_integer_dot(
            ints_load(rows[other + i] + own * size, end if end else BYTES), mirror[i], storage, vnni
        ), factor, part)
    return part


cdef inline const float* _last_factors(
    const float* factors, int64_t columns, int span, int size, float* room
) noexcept nogil:
    """Those of the last `span` fields, with 0 for the fields that a whole span before them has taken."""
    cdef int64_t overlap = -columns & (span - 1)
    vec_store(room, vec_where_above(
        vec_load(LANE_NUMBERS, LANES), vec_splat(overlap * size // 4 - 1),
        vec_load(factors + (columns - span) * size // 4, span * size // 4),
    ), LANES)
    return room


cdef inline vec _across_groups(
    int64_t columns, const float* factors, int size, int storage, bint vnni, Scratch* scratch
) noexcept nogil:
    """The last register and the last strip end with the last field, so that no load leaves a row."""
    cdef const char** rows = <const char**>scratch.rows
    cdef const float* others
    cdef float room[2][LANES]
    cdef vec part, total = vec_splat(0)
    cdef int64_t own, other = 0, start = 0, span = BYTES // size, step = STRIP // size
    if columns < span:
        while other < columns:
            others = factors + other * size // 4
            total += _against_strip(rows, 0, other, others, columns * size, True, size, storage, vnni)
            other += step
        return total * vec_load(factors, LANES)
    cdef const float* last_group = _last_factors(factors, columns, span, size, room[0])
    cdef const float* last_strip = _last_factors(factors, columns, step, size, room[1])
    while start < columns:
        if scratch.upcoming.count:
            prefetch_next(&scratch.upcoming, span)
        part, own, other = vec_splat(0), min(start, columns - span), start
        while other < columns:
            others = factors + other * size // 4 if other + step <= columns else last_strip
            if other < start + span:  # else the fields that a last strip shares with the register have 0
                part += _against_strip(rows, own, min(other, columns - step), others, 0, True, size, storage, vnni)
            else:
                part += _against_strip(rows, own, min(other, columns - step), others, 0, False, size, storage, vnni)
            other += step
        total = vec_fma(part, vec_load(factors + own * size // 4 if own == start else last_group, LANES), total)
        start += span
    return total


cdef inline void _clear_rows(int64_t columns, Scratch* scratch) noexcept nogil:
    """Points every field at zeros, up to a whole BLOCK of fields."""
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef int64_t block, i
    for block in range((columns + BLOCK - 1) // BLOCK):
        for i in range(BLOCK):
            rows[block * BLOCK + i] = zeros


cdef inline vec _loose_pairs(
    const Term* term, const Term* others, int64_t count, int size, int storage, bint vnni
) noexcept nogil:
    """One term against each of the others. A narrow row has zeros for the columns that it lacks."""
    cdef vec dot, total = vec_splat(0)
    cdef const Term* other
    cdef const char* own
    cdef const char* theirs
    cdef int64_t t, at
    for t in range(count):
        other = &others[t]
        if other.column >= term.columns or term.column >= other.columns:
            continue
        own, theirs = term.weights + other.column * size, other.weights + term.column * size
        dot, at = _integer_dot(ints_load(own, size), ints_load(theirs, size), storage, vnni), BYTES
        while at < size:
            dot += _integer_dot(ints_load(own + at, size - at), ints_load(theirs + at, size - at), storage, vnni)
            at += BYTES
        total = vec_fma(dot, vec_splat(_integer_factor(other, size)), total)
    return total * vec_splat(_integer_factor(term, size))


cdef inline bint _one_by_one(
    int64_t columns, const Term* terms, int count, int size, int storage, bint vnni, Scratch* scratch, float* pairs,
    double* linear,
) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef int64_t t
    if count > columns + MAX_LOOSE:
        return False
    for t in range(count):
        prefetch_next(&scratch.upcoming, 1)
        linear[0] += _linear_term(&terms[t], size)
        total += _loose_pairs(&terms[t], terms, t, size, storage, vnni)
    pairs[0] = vec_sum(total)
    return True


cdef inline char* _widened(const Term* term, int64_t columns, int size, char** spare) noexcept nogil:
    cdef int32_t* row = <int32_t*>spare[0]
    cdef int64_t i
    for i in range(columns * size // 4):
        row[i] = (<const int32_t*>term.weights)[i] if i < term.columns * size // 4 else 0
    spare[0] += columns * size
    return <char*>row


cdef inline bint _integer_pairs(
    int64_t columns, const Term* terms, int count, int size, int storage, bint vnni, Scratch* scratch, float* pairs,
    double* linear,
) noexcept nogil:
    """False if the row has too many tokens beyond the first of each field."""
    cdef const char** rows = <const char**>scratch.rows
    cdef const char* zeros = <const char*>scratch.zeros
    cdef float* factors = scratch.totals  # each field's value times its scale, for each 4 bytes of a vector
    cdef char* widened = <char*>scratch.partners
    cdef int32_t loose[MAX_LOOSE]
    cdef const Term* term
    cdef char* weights
    cdef float factor
    cdef double linear_sum = linear[0]
    cdef int64_t i, t, first, start, column, loose_count = 0, words = size // 4
    if _is_sparse(count, columns):
        return _one_by_one(columns, terms, count, size, storage, vnni, scratch, pairs, linear)
    _clear_rows(columns, scratch)
    for i in range((columns * words + LANES - 1) // LANES):
        vec_store(factors + i * LANES, vec_splat(0), LANES)
    for t in range(count):
        term = &terms[t]
        column, weights, factor = term.column, term.weights, _integer_factor(term, size)
        linear_sum += _linear_term(term, size)
        if unlikely(rows[column] != zeros):
            if loose_count == MAX_LOOSE:
                return False
            loose[loose_count] = t
            loose_count += 1
            continue
        if unlikely(term.columns < columns):  # made before a field was added
            weights = _widened(term, columns, size, &widened)
        rows[column] = weights
        for i in range(words):
            factors[column * words + i] = factor
    cdef vec total = _across_groups(columns, factors, size, storage, vnni, scratch)
    for i in range(loose_count):  # each meets all the terms but itself and the loose ones after it
        start = 0
        for t in range(i, loose_count + 1):
            first = count if t == loose_count else loose[t]
            total += _loose_pairs(&terms[loose[i]], terms + start, first - start, size, storage, vnni)
            start = first + 1
    pairs[0], linear[0] = vec_sum(total), linear_sum
    return True


cdef inline bint _int8_pairs(
    const Shape* shape, const Term* terms, int count, bint vnni, Scratch* scratch, float* pairs, double* linear
) noexcept nogil:
    if shape.k == 4:  # each gets its own unrolled copy
        return _integer_pairs(shape.columns, terms, count, 4, INT8, vnni, scratch, pairs, linear)
    if shape.k == 8:
        return _integer_pairs(shape.columns, terms, count, 8, INT8, vnni, scratch, pairs, linear)
    if shape.k == 16:
        return _integer_pairs(shape.columns, terms, count, 16, INT8, vnni, scratch, pairs, linear)
    return _one_by_one(shape.columns, terms, count, shape.k, INT8, vnni, scratch, pairs, linear)


cdef bint _int16_pairs(
    const Shape* shape, const Term* terms, int count, Scratch* scratch, float* pairs, double* linear
) noexcept nogil:
    if shape.k == 4:
        return _integer_pairs(shape.columns, terms, count, 8, INT16, False, scratch, pairs, linear)
    if shape.k == 8:
        return _integer_pairs(shape.columns, terms, count, 16, INT16, False, scratch, pairs, linear)
    return _one_by_one(shape.columns, terms, count, 2 * shape.k, INT16, False, scratch, pairs, linear)
