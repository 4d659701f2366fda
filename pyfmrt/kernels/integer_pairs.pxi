# The pair terms of an FFM whose vectors are int8 or int16. The numbers are multiplied as they are stored, and the
# two rows' scales and values are applied to the product. `size` is the bytes of one vector.

cdef enum:
    MAX_LOOSE = 16  # tokens beyond the first of their field. With more, summing each field as floats is quicker

cdef extern from *:
    """
    static const float LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    """
    const float* LANE_NUMBERS
    bint unlikely(bint condition) nogil  # Cython defines it


cdef inline bint _is_sparse(int64_t count, int64_t columns) noexcept nogil:
    """Whether a row's terms are so few that taking them pair by pair beats taking the fields in blocks."""
    return 3 * count <= columns


cdef inline float _integer_factor(const Term* term, int size) noexcept nogil:
    return term.value * (<const float*>(term.weights + term.columns * size))[1]


cdef inline vec _integer_dot(ivec a, ivec b, int storage, bint vnni) noexcept nogil:
    return dot_int8(a, b, vnni) if storage == INT8 else dot_int16(a, b)


cdef inline vec _four_fields(
    const char** rows, const float* factors, const ivec* mirror, int64_t at, int left, int first, bint diagonal,
    int size, int storage, bint vnni, vec total,
) noexcept nogil:
    cdef vec factor, part = vec_splat(0)
    cdef int i
    for i in range(first, min(first + 4, BYTES // size)):
        factor = vec_splat(factors[i * size // 4])
        if diagonal:  # a field meets only the lanes after its own
            factor = vec_where_above(vec_load(LANE_NUMBERS, LANES), vec_splat((i + 1) * size // 4 - 1), factor)
        part = vec_fma(_integer_dot(ints_load(rows[i] + at, left), mirror[i], storage, vnni), factor, part)
    return total + part


cdef inline vec _against_group(
    const char** rows, int64_t own, int64_t other, const float* factors, int skipped, int left, bint diagonal, int size,
    int storage, bint vnni,
) noexcept nogil:
    """Each lane's pairs, without its own factor, for two groups of fields that each fit a register.

    `factors` are the other group's, of which the first `skipped` are 0.
    """
    cdef ivec mirror[16]
    cdef vec total = vec_splat(0)
    ints_transpose(rows + own, other * size, left, size, mirror)
    rows += other
    if skipped < 4:  # spelled out, so that `mirror` stays in registers
        total = _four_fields(rows, factors, mirror, own * size, left, 0, diagonal, size, storage, vnni, total)
    if BYTES > 4 * size and left > 4 * size and skipped < 8:
        total = _four_fields(rows, factors, mirror, own * size, left, 4, diagonal, size, storage, vnni, total)
    if BYTES > 8 * size and left > 8 * size and skipped < 12:
        total = _four_fields(rows, factors, mirror, own * size, left, 8, diagonal, size, storage, vnni, total)
    if BYTES > 12 * size and left > 12 * size:
        total = _four_fields(rows, factors, mirror, own * size, left, 12, diagonal, size, storage, vnni, total)
    return total


cdef inline vec _across_groups(
    int64_t columns, const float* factors, int size, int storage, bint vnni, Scratch* scratch
) noexcept nogil:
    """The last group ends with the last field, so that no load leaves a row. Its overlap gets factors of 0."""
    cdef const char** rows = <const char**>scratch.rows
    cdef const float* others
    cdef float last_factors[LANES]
    cdef vec part, total = vec_splat(0)
    cdef int64_t own = 0, other, span = BYTES // size, last = columns - span, overlap = -columns & (span - 1)
    cdef int skipped
    if last < 0:
        part = _against_group(rows, 0, 0, factors, 0, columns * size, True, size, storage, vnni)
        return part * vec_load(factors, LANES)
    vec_store(last_factors, vec_where_above(
        vec_load(LANE_NUMBERS, LANES), vec_splat(overlap * size // 4 - 1), vec_load(factors + last * size // 4, LANES)
    ), LANES)
    while own < columns:
        if scratch.upcoming.count:
            prefetch_next(&scratch.upcoming, span)
        part, other = vec_splat(0), own + span
        while other < columns:
            others = factors + other * size // 4 if other < last else &last_factors[0]
            skipped = 0 if other < last else overlap
            part += _against_group(rows, own, min(other, last), others, skipped, BYTES, False, size, storage, vnni)
            other += span
        others = factors + own * size // 4 if own < last else &last_factors[0]
        skipped = 0 if own < last else overlap
        part += _against_group(rows, min(own, last), min(own, last), others, skipped, BYTES, True, size, storage, vnni)
        total = vec_fma(part, vec_load(others, LANES), total)
        own += span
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
    int64_t columns, const Term* terms, int count, int size, int storage, bint vnni, Scratch* scratch, float* pairs
) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef int64_t t
    if count > columns + MAX_LOOSE:
        return False
    for t in range(1, count):
        prefetch_next(&scratch.upcoming, 1)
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
    int64_t columns, const Term* terms, int count, int size, int storage, bint vnni, Scratch* scratch, float* pairs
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
    cdef int64_t i, t, first, start, column, loose_count = 0, words = size // 4
    if _is_sparse(count, columns):
        return _one_by_one(columns, terms, count, size, storage, vnni, scratch, pairs)
    _clear_rows(columns, scratch)
    for i in range((columns * words + LANES - 1) // LANES):
        vec_store(factors + i * LANES, vec_splat(0), LANES)
    for t in range(count):
        term = &terms[t]
        column, weights, factor = term.column, term.weights, _integer_factor(term, size)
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
    pairs[0] = vec_sum(total)
    return True


cdef inline bint _int8_pairs(
    const Shape* shape, const Term* terms, int count, bint vnni, Scratch* scratch, float* pairs
) noexcept nogil:
    if shape.k == 4:  # each gets its own unrolled copy
        return _integer_pairs(shape.columns, terms, count, 4, INT8, vnni, scratch, pairs)
    if shape.k == 8:
        return _integer_pairs(shape.columns, terms, count, 8, INT8, vnni, scratch, pairs)
    if shape.k == 16:
        return _integer_pairs(shape.columns, terms, count, 16, INT8, vnni, scratch, pairs)
    return _one_by_one(shape.columns, terms, count, shape.k, INT8, vnni, scratch, pairs)


cdef bint _int16_pairs(const Shape* shape, const Term* terms, int count, Scratch* scratch, float* pairs) noexcept nogil:
    if shape.k == 4:
        return _integer_pairs(shape.columns, terms, count, 8, INT16, False, scratch, pairs)
    if shape.k == 8:
        return _integer_pairs(shape.columns, terms, count, 16, INT16, False, scratch, pairs)
    return _one_by_one(shape.columns, terms, count, 2 * shape.k, INT16, False, scratch, pairs)
