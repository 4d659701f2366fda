# A context's pairs with the features of many candidates.

cdef enum:
    FEATURES_AHEAD = 12


cdef void context_partners(
    const Shape* shape, const Term* terms, int count, const int32_t* wanted, int wanted_count, Scratch* scratch
) noexcept nogil:
    """Row i of scratch.partners becomes what these terms offer to a feature of column wanted[i]."""
    _sum_fields(shape, terms, count, scratch)
    _transpose(shape.k, shape, wanted, wanted_count, scratch)


cdef inline void _cross_terms(
    Shape shape, const Term* terms, int64_t count, Offers offers, FeatureSums* sums
) noexcept nogil:
    cdef const Term* term
    cdef const float* partners
    cdef int64_t t, at, size, first = offers.first * shape.k & -BLOCK, stride = partner_stride(&shape)
    cdef int64_t row_bytes = vector_bytes(shape.columns * shape.k, shape.storage) + tail_bytes(shape.storage)
    cdef int64_t end_byte = vector_bytes(offers.end * shape.k, shape.storage)
    for t in range(-FEATURES_AHEAD, count):
        if t + FEATURES_AHEAD < count:
            term, at = &terms[t + FEATURES_AHEAD], vector_bytes(first, shape.storage)
            while at < end_byte:
                prefetch(term.weights + at)
                at += 64
            prefetch(term.weights + end_byte - 1)
            prefetch(term.weights + row_bytes - 1)
        if t < 0:
            continue
        term = &terms[t]
        size = max(min(<int>term.columns, offers.end) * shape.k - first, 0)
        partners = offers.partners + (0 if offers.row_of == NULL else offers.row_of[term.column] * stride)
        sums[t].linear += term.value * tail_of(&shape, term)[0]
        sums[t].cross = term.value * _row_scale(&shape, term) * _long_dot(
            partners + first, term.weights + vector_bytes(first, shape.storage), shape.storage, size
        )


cdef void cross_terms(
    const Shape* shape, const Term* terms, int64_t count, const Offers* offers, FeatureSums* sums
) noexcept nogil:
    """Sets each feature's pairs with the context, and adds its linear term."""
    if shape.storage == FLOAT32:  # each gets a loop of its own
        _cross_terms(plain_shape(shape.k, shape.columns, FLOAT32), terms, count, offers[0], sums)
    elif shape.storage == INT8:
        _cross_terms(plain_shape(shape.k, shape.columns, INT8), terms, count, offers[0], sums)
    else:
        _cross_terms(shape[0], terms, count, offers[0], sums)
