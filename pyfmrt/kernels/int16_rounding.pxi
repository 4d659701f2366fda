# Adding to int16 vectors. Rounding is stochastic, so that no step is lost on average, however small it is.
#
# A row's numbers stay below INT16_LIMIT, which leaves room for one step. A row that reaches it gets a larger scale.

cdef enum:
    INT16_LIMIT = 1 << 14  # as in table/layout.py
    MAX_SHIFT = 14

cdef extern from *:
    """
    static const int16_t ODD_NUMBERS[32] = {
        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57,
        59, 61, 63,
    };
    """
    const int16_t* ODD_NUMBERS
    bint replace_if "__sync_bool_compare_and_swap"(uint32_t* word, uint32_t expected, uint32_t new) nogil


cdef inline uint32_t _next_draw(uint64_t* draw) noexcept nogil:
    draw[0] = draw[0] * <uint64_t>0xD1342543DE82EF95ULL + 1
    return draw[0] >> 32


cdef inline float _chance(uint64_t* draw) noexcept nogil:
    """Uniform from 0 to 1."""
    return <float><int32_t>(_next_draw(draw) >> 8) * <float>5.9604644775390625e-8


cdef inline ivec _int16_dither(uint64_t* draw) noexcept nogil:
    """Each lane is uniform."""
    cdef uint32_t bits = _next_draw(draw)
    return int16_wrapped_sum(
        int16_splat(<int16_t>(bits >> 16)),
        int16_wrapped_product(int16_splat(<int16_t>bits), ints_load(<const char*>ODD_NUMBERS, BYTES)),
    )


cdef inline vec _nearest(vec number) noexcept nogil:
    """Beside 1.5 * 2^23, a float has no room for a fraction."""
    return (number + vec_splat(12582912)) - vec_splat(12582912)


cdef inline vec _float_dither(uint64_t* draw) noexcept nogil:
    """A start for `_next_dither`."""
    return vec_fma(vec_load(LANE_NUMBERS, LANES), vec_splat(_chance(draw)), vec_splat(_chance(draw)))


cdef inline vec _next_dither(vec dither) noexcept nogil:
    """Each lane is uniform within a half of zero."""
    dither += vec_splat(0.618034)
    return dither - _nearest(dither)


cdef inline vec _larger(vec peak, vec number) noexcept nogil:
    """The peak, or the number's size. A NaN gives infinity."""
    return vec_clamp(-number, vec_clamp(number, peak, vec_splat(INFINITY)), vec_splat(INFINITY))


cdef inline float* _scale_of(const Term* term, int64_t k) noexcept nogil:
    return <float*>(term.weights + 2 * term.columns * k) + 1


cdef void _enlarge_scale(const Term* term, int64_t k, float scale, float peak, uint64_t* draw) noexcept nogil:
    """Makes room for a weight as large as `peak`. Of learners that find this `scale` too small at once, one acts."""
    cdef float larger = scale
    cdef int64_t i, size = 2 * term.columns * k
    cdef int shift = 0
    while peak >= larger * (3 * INT16_LIMIT // 4):
        larger, shift = 2 * larger, shift + 1
    if not replace_if(<uint32_t*>_scale_of(term, k), (<uint32_t*>&scale)[0], (<uint32_t*>&larger)[0]):
        return
    cdef ivec dither = int16_unsigned_shift(_int16_dither(draw), 16 - min(shift, MAX_SHIFT + 1)), numbers
    i = 0
    while i < size:
        numbers = int16_shift(int16_sum(ints_load(term.weights + i, size - i), dither), min(shift, MAX_SHIFT + 1))
        ints_store(term.weights + i, numbers if shift <= MAX_SHIFT + 1 else int16_splat(0), size - i)
        i += BYTES


cdef void _add_floats(const Term* term, int64_t k, const float* changes, int64_t size, uint64_t* draw) noexcept nogil:
    """Adds `changes`, which may be NULL, to the first `size` weights. Takes no step that overflows."""
    cdef int16_t* weights = <int16_t*>term.weights
    cdef float scale = max(_scale_of(term, k)[0], <float>1e-35)
    cdef vec number, dither, peaks = vec_splat(0), limit = vec_splat(2 * INT16_LIMIT - 1)
    cdef int64_t i = 0
    while i < size:
        number = vec_splat(scale) * vec_load_int16(weights + i, size - i)
        peaks = _larger(peaks, number if changes == NULL else number + vec_load(changes + i, size - i))
        i += LANES
    cdef float peak = vec_max(peaks)
    if peak >= scale * INT16_LIMIT:
        if not peak < 1e37:
            return
        if _scale_of(term, k)[0] < scale:  # a file may hold any scale, and one of 0 could never grow
            _scale_of(term, k)[0] = scale
        _enlarge_scale(term, k, scale, peak, draw)
    if changes == NULL:
        return
    cdef vec inverse = vec_splat(1 / max(_scale_of(term, k)[0], scale))
    dither, i = _float_dither(draw), 0
    while i < size:
        dither = _next_dither(dither)
        number = _nearest(vec_fma(vec_load(changes + i, size - i), inverse, dither))
        vec_store_int16(weights + i, vec_clamp(vec_load_int16(weights + i, size - i) + number, -limit, limit), size - i)
        i += LANES


cdef float randomize_int16(
    int16_t* weights, int columns, int k, int padded_k, uint64_t seed, float reach
) noexcept nogil:
    """The numbers of `randomize`. Returns their scale, a power of two at which they can grow at least fourfold."""
    cdef uint32_t bits = (<uint32_t*>&reach)[0] & 0x7F800000
    cdef float scale = max((<float*>&bits)[0] * (<float>8 / INT16_LIMIT), <float>1e-35)
    cdef float unit = reach / scale / <float>2147483648.0
    cdef int i, column
    if k == padded_k:
        for i in range(columns * k):
            weights[i] = <int16_t><int32_t>(_drawn(seed, i) * unit)
        return scale
    for column in range(columns):
        for i in range(padded_k):
            weights[column * padded_k + i] = <int16_t>(_drawn(seed, column * padded_k + i) * unit) if i < k else 0
    return scale
