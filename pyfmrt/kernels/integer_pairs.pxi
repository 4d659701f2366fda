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


cdef inline vec _integer_dot(ivec a, ivec b, int storage, bint vnni) noexcept nogil:
    return dot_int8(a, b, vnni) if storage == INT8 else dot_int16(a, b)


cdef inline void _mirror(const char** rows, int64_t column, int size, ivec* out) noexcept nogil:
    """out[i] becomes the vectors that a register's worth of rows keep for column + i, for each i below 16 / size."""
    cdef ivec parts[4]
    cdef ivec low, high
    cdef int i
    for i in range(16 // size):
        parts[i] = ints_join(rows + i, 16 // size, column * size)
    if size == 16:
        out[0] = parts[0]
    elif size == 8:
        out[0], out[1] = ints_low64(parts[0], parts[1]), ints_high64(parts[0], parts[1])
    else:
        low, high = ints_low32(parts[0], parts[1]), ints_low32(parts[2], parts[3])
        out[0], out[1] = ints_low64(low, high), ints_high64(low, high)
        low, high = ints_high32(parts[0], parts[1]), ints_high32(parts[2], parts[3])
        out[2], out[3] = ints_low64(low, high), ints_high64(low, high)


cdef inline vec _against_earlier(
    const char** rows, const float* factors, int64_t first, int64_t end, int left, int size, int storage, bint vnni
) noexcept nogil:
    """The fields from `first` to `end`, which fit one register, each against every field before it."""
    cdef ivec mirror[4]
    cdef vec totals[4]
    cdef vec factor, lanes = vec_load(LANE_NUMBERS, LANES)
    cdef int64_t i, f = 0, words = size // 4, tile = 16 // size
    for i in range(tile):
        totals[i] = vec_splat(0)
    while f + tile <= first:
        _mirror(rows + first, f, size, mirror)
        for i in range(tile):
            totals[i] = vec_fma(
                _integer_dot(ints_load(rows[f + i] + first * size, left), mirror[i], storage, vnni),
                vec_splat(factors[(f + i) * words]), totals[i],
            )
        f += tile
    lanes += vec_splat((first - f) * words)
    while f + 1 < end:  # on the diagonal, where a field meets only the lanes after its own
        _mirror(rows + first, f, size, mirror)
        for i in range(tile):
            factor = vec_where_above(lanes, vec_splat((i + 1) * words - 1), vec_splat(factors[(f + i) * words]))
            totals[i] = vec_fma(
                _integer_dot(ints_load(rows[f + i] + first * size, left), mirror[i], storage, vnni), factor, totals[i]
            )
        lanes -= vec_splat(4)
        f += tile
    for i in range(1, tile):
        totals[0] += totals[i]
    return vec_where_above(
        vec_splat((end - first) * words), vec_load(LANE_NUMBERS, LANES),
        totals[0] * vec_load(factors + first * words, LANES),
    )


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


cdef inline bint _integer_pairs(
    int64_t columns, const Term* terms, int count, int size, int storage, bint vnni, Scratch* scratch, float* pairs
) noexcept nogil:
    """False if the row has too many tokens beyond the first of each field."""
    cdef const char** rows = <const char**>scratch.rows
    cdef const char* zeros = <const char*>scratch.zeros
    cdef float* factors = scratch.totals  # each field's value times its scale, for each 4 bytes of a vector
    cdef char* widened = <char*>scratch.partners
    cdef int32_t loose[MAX_LOOSE]
    cdef vec total = vec_splat(0)
    cdef const Term* term
    cdef int64_t i, t, first, start, loose_count = 0, words = size // 4, span = BYTES // size
    if _is_sparse(count, columns):
        return _one_by_one(columns, terms, count, size, storage, vnni, scratch, pairs)
    for i in range(max(columns + 4, span)):
        rows[i] = zeros
    for i in range((columns * words + LANES - 1) // LANES):
        vec_store(factors + i * LANES, vec_splat(0), LANES)
    for t in range(count):
        term = &terms[t]
        if rows[term.column] != zeros:
            if loose_count == MAX_LOOSE:
                return False
            loose[loose_count] = t
            loose_count += 1
            continue
        for i in range(words):
            factors[term.column * words + i] = _integer_factor(term, size)
        rows[term.column] = term.weights
        if term.columns < columns:  # made before a field was added
            rows[term.column] = <char*>memcpy(widened, term.weights, term.columns * size)
            memset(widened + term.columns * size, 0, (columns - term.columns) * size)
            widened += columns * size
    first = columns % span  # the odd fields come first, where they have the fewest to meet
    if first > 1:
        total = _against_earlier(rows, factors, 0, first, min(columns * size, BYTES), size, storage, vnni)
    while first < columns:
        if scratch.upcoming.count:
            prefetch_next(&scratch.upcoming, span)
        total += _against_earlier(rows, factors, first, first + span, BYTES, size, storage, vnni)
        first += span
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
