# A context's pairs with the features of many candidates.

cdef void context_partners(
    const Shape* shape, const Term* terms, int count, const int32_t* wanted, int wanted_count, Scratch* scratch
) noexcept nogil:
    """Row i of scratch.partners becomes what these terms offer to a feature of column wanted[i]."""
    _sum_fields(shape, terms, count, scratch)
    _transpose(shape.k, shape, wanted, wanted_count, scratch)


cdef inline float _cross_term(
    Shape shape, const Term* term, const float* partners, const int32_t* wanted, int wanted_count, float* kept
) noexcept nogil:
    cdef float scale = _row_scale(&shape, term)
    cdef const char* weights = term.weights
    cdef int64_t i, lane, k = shape.k, columns = term.columns
    for i in range(wanted_count):
        if wanted[i] < columns:
            _add_scaled(
                kept + i * k, NULL, weights + vector_bytes(wanted[i] * k, shape.storage), shape.storage,
                vec_splat(scale), k,
            )
        else:
            for lane in range(k):
                kept[i * k + lane] = 0
    return scale * _long_dot(partners, weights, shape.storage, _width(&shape, term))


cdef float cross_term(
    const Shape* shape, const Term* term, const float* partners, const int32_t* wanted, int wanted_count, float* kept
) noexcept nogil:
    """A feature's pairs with the context, for a value of 1. Copies its wanted columns to `kept`."""
    if shape.storage == FLOAT32 and shape.k == 4:
        return _cross_term(plain_shape(4, shape.columns, FLOAT32), term, partners, wanted, wanted_count, kept)
    if shape.storage == INT8:
        return _cross_term(plain_shape(shape.k, shape.columns, INT8), term, partners, wanted, wanted_count, kept)
    return _cross_term(shape[0], term, partners, wanted, wanted_count, kept)
