# The pair terms of one row.

cdef float _sum_fields(const Shape* shape, const Term* terms, int count, Scratch* scratch) noexcept nogil:
    """Points scratch.rows at each S[f], and returns the sum of the pairs that lie inside one field."""
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef float* unused = scratch.totals
    cdef const float* so_far
    cdef const Term* term
    cdef vec inside = vec_splat(0)
    cdef int64_t t, column, k = shape.k, columns = shape.columns
    cdef int in_place_from = columns if shape.storage == FLOAT32 else INT32_MAX  # the narrowest row that is S[f] itself
    for column in range(columns):
        rows[column] = zeros
    for t in range(count):
        term = &terms[t]
        column = term.column
        so_far = rows[column]
        if so_far == zeros:
            if is_one(&term.value) and term.columns >= in_place_from:
                rows[column] = <const float*>term.weights
                continue
            _add_term(unused, NULL, shape, term)
        else:
            if column < term.columns:
                inside += _factor(shape, term) * _dot(so_far, term.weights, shape.storage, column * k, column * k + k)
            if scratch.totals <= so_far < unused:
                _add_term(<float*>so_far, so_far, shape, term)
                continue
            _add_term(unused, so_far, shape, term)
        rows[column] = unused
        unused += partner_stride(shape)
    return vec_sum(inside)


cdef inline int _list_present(const Shape* shape, Scratch* scratch) noexcept nogil:
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef int32_t* present = scratch.present
    cdef int column, count = 0
    for column in range(shape.columns):
        present[count] = column
        count += rows[column] != zeros
    return count


cdef inline vec _within_block(const float** rows, int64_t first, int64_t count, int64_t k) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef const float* a
    cdef const float* b
    cdef int64_t f, g, i
    for g in range(1, count):
        for f in range(g):
            a, b = rows[first + f] + (first + g) * k, rows[first + g] + (first + f) * k
            for i in range((k + LANES - 1) // LANES):
                total = vec_fma(vec_load(a + i * LANES, k), vec_load(b + i * LANES, k), total)
    return total


cdef inline float _across_blocks(Scratch* scratch, int64_t columns, int64_t k) noexcept nogil:
    """The sum of S[f][g] . S[g][f] over f < g, for a k that divides BLOCK.

    Fields are taken in blocks of a cache line. One line of row f meets as many floats, joined from the
    rows of the block's fields. The odd fields at the end are listed first, so that every block is whole.
    """
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef PresentField* earlier = scratch.earlier
    cdef const float* mirror[QUADS]
    cdef const float* line
    cdef vec totals[QUADS]
    cdef int64_t i, q, at, first, before, span = BLOCK // k, whole = columns - columns % span, end = 0, listed = 0
    for q in range(BLOCK // LANES):
        totals[q] = vec_splat(0)
    totals[0] = _within_block(rows, whole, columns - whole, k)
    for i in range(whole, columns):
        earlier[listed] = PresentField(row=rows[i], at=i * k)
        listed += rows[i] != zeros
    while end < whole:
        first, end, before = end, end + span, listed
        for i in range(span):
            earlier[listed] = PresentField(row=rows[first + i], at=(first + i) * k)
            listed += rows[first + i] != zeros
        if listed == before:
            continue
        if scratch.upcoming.count:
            prefetch_next(&scratch.upcoming, span)
        for q in range(QUADS):
            mirror[q] = rows[first + q * 4 // k] + q * 4 % k
        for i in range(before):
            line, at = earlier[i].row + first * k, earlier[i].at
            for q in range(BLOCK // LANES):
                totals[q] = vec_fma(
                    vec_load(line + q * LANES, LANES),
                    vec_load(mirror[q * LANES // 4] + at, LANES) if k >= LANES
                    else vec_join_quads(mirror + q * LANES // 4, at),
                    totals[q],
                )
        totals[0] += _within_block(rows, first, span, k)
    for q in range(1, BLOCK // LANES):
        totals[0] += totals[q]
    return vec_sum(totals[0])


cdef float _across_any_k(const Shape* shape, Scratch* scratch) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef int64_t i, j, f, g, k = shape.k
    for j in range(_list_present(shape, scratch)):
        g = scratch.present[j]
        prefetch_next(&scratch.upcoming, 1)
        for i in range(j):
            f = scratch.present[i]
            total += _dot(scratch.rows[f] + g * k, <const char*>(scratch.rows[g] + f * k), FLOAT32, 0, k)
    return vec_sum(total)


cdef float _across_fields(const Shape* shape, Scratch* scratch) noexcept nogil:
    """The pairs of different fields, given each S[f] in scratch.rows, or scratch.zeros for an absent field."""
    if shape.k == 4:  # each gets its own unrolled copy
        return _across_blocks(scratch, shape.columns, 4)
    if shape.k == 8:
        return _across_blocks(scratch, shape.columns, 8)
    if shape.k == 16:
        return _across_blocks(scratch, shape.columns, 16)
    return _across_any_k(shape, scratch)


cdef inline float _fm_pairs(const Term* terms, int count, int k, int storage) noexcept nogil:
    # Each term meets the sum of those before it. The usual (sum^2 - squares) / 2 cancels badly.
    cdef Shape shape = plain_shape(k, 1, storage)
    cdef vec before, scaled, total = vec_splat(0), part
    cdef int64_t t, i = 0
    while i < k:
        before = part = vec_splat(0)
        for t in range(count):
            scaled = _factor(&shape, &terms[t]) * _stored(terms[t].weights, storage, i, k - i)
            part = vec_fma(before, scaled, part)
            before += scaled
        total += part
        i += LANES
    return vec_sum(total)


cdef inline float _sparse_pairs(const Term* terms, int count, int64_t k, Scratch* scratch) noexcept nogil:
    """Pair by pair, for float32 terms in few of the fields. A narrow row has zeros for the columns that it lacks."""
    cdef vec part, total = vec_splat(0)
    cdef const Term* term
    cdef const Term* other
    cdef int64_t t, u
    for t in range(1, count):
        term, part = &terms[t], vec_splat(0)
        prefetch_next(&scratch.upcoming, 1)
        for u in range(t):
            other = &terms[u]
            if other.column < term.columns and term.column < other.columns:
                part = vec_fma(vec_splat(other.value), _dot(
                    <const float*>term.weights + other.column * k, other.weights + term.column * k * sizeof(float),
                    FLOAT32, 0, k,
                ), part)
        total = vec_fma(vec_splat(term.value), part, total)
    return vec_sum(total)


cdef inline float _float_pairs(const Shape* shape, const Term* terms, int count, Scratch* scratch) noexcept nogil:
    if shape.columns == 1:
        if shape.storage == FLOAT32:  # each gets a loop of its own
            return _fm_pairs(terms, count, shape.k, FLOAT32)
        if shape.storage == INT8:
            return _fm_pairs(terms, count, shape.k, INT8)
        return _fm_pairs(terms, count, shape.k, shape.storage)
    if shape.storage == FLOAT32 and _is_sparse(count, shape.columns):
        if shape.k == 4:
            return _sparse_pairs(terms, count, 4, scratch)
        return _sparse_pairs(terms, count, shape.k, scratch)
    cdef float inside = _sum_fields(shape, terms, count, scratch)
    return inside + _across_fields(shape, scratch)


cdef float pair_sum(const Shape* shape, const Term* terms, int count, Scratch* scratch, double* linear) noexcept nogil:
    """The sum of all pair terms. The linear terms are added to `linear`, since their weights lie beside the scales."""
    cdef float pairs
    if shape.columns > 1:
        if shape.storage == INT8 and _int8_pairs(shape, terms, count, False, scratch, &pairs, linear):
            return pairs
        if shape.storage == INT16 and _int16_pairs(shape, terms, count, scratch, &pairs, linear):
            return pairs
    pairs = _float_pairs(shape, terms, count, scratch)
    linear[0] = with_linear_terms(shape, terms, count, linear[0])
    return pairs


cdef float pair_sum_with_vnni(
    const Shape* shape, const Term* terms, int count, Scratch* scratch, double* linear
) noexcept nogil:
    cdef float pairs
    if shape.storage == INT8 and shape.columns > 1 and _int8_pairs(shape, terms, count, True, scratch, &pairs, linear):
        return pairs
    return pair_sum(shape, terms, count, scratch, linear)


cdef inline void _transpose(
    int64_t k, const Shape* shape, const int32_t* wanted, int count, Scratch* scratch
) noexcept nogil:
    """Row i of scratch.partners becomes S[g][wanted[i]] for every field g. Its rows are whole cache lines."""
    cdef const float* mirror[QUADS]
    cdef float* out
    cdef int64_t i, q, own, at = 0, column = 0, lane = 0, stride = partner_stride(shape)
    while at < stride:
        for q in range(QUADS):
            mirror[q] = scratch.rows[column] + lane if column < shape.columns else scratch.zeros
            lane += 4
            if lane == k:
                column, lane = column + 1, 0
        out = scratch.partners + at
        for i in range(count):
            own = wanted[i] * k
            for q in range(BLOCK // LANES):
                vec_store(out + q * LANES, vec_join_quads(mirror + q * LANES // 4, own), LANES)
            out += stride
        at += BLOCK
