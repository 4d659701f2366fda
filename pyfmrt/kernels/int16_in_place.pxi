# The usual step of an FFM on int16 vectors: one token a field, a shared rate, and k of 4 or 8.
#
# Field f's vector for g moves by multiple[f] * share[g] * (g's vector for f). Both factors become 15-bit fractions,
# the multiples with one shift for the whole row, and the bits that are shifted out are dithered. As in in_place.pxi,
# two squares of fields that mirror each other each step by the other's transpose. `size` is the bytes of one vector.

cdef enum:
    FAINT = 256  # of 2^15. A smaller fraction would round most products to 0, so it is taken by chance, as this one
    SELDOM = 16  # a small growth of AdaGrad's sums is taken this many times over, on one row in as many

cdef extern from *:
    """
    #define ONES -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1
    static const int32_t ALL_BUT_ONE[2][36] = {{ONES, 0, 0, ONES}, {ONES, 0, 0, 0, 0, ONES}};
    """
    const int32_t ALL_BUT_ONE[2][36]

cdef struct ByField:  # arrays that are padded to a whole BLOCK of fields
    float* values
    float* scales
    float* units  # as in Step
    float* sums  # AdaGrad's
    float* factors  # values times scales
    float* squares  # of the partners
    float* multiples
    float* decays
    char* shares  # each as often as a vector has numbers
    char* steps  # the multiples, likewise
    int64_t count

cdef struct Rounding:
    ivec dither
    ivec crowded  # has a negative lane once a weight has reached the limit
    int shift


cdef inline ivec _without_field(ivec numbers, int i, int size) noexcept nogil:
    """With zeros in place of the i-th vector."""
    return ints_and(numbers, ints_load(<const char*>&ALL_BUT_ONE[size // 16][16] - i * size, BYTES))


cdef inline bint _list_fields(
    int64_t columns, const Term* terms, int count, int size, const Step* step, Scratch* scratch, ByField* fields
) noexcept nogil:
    """False if a field has two tokens."""
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef float* area = scratch.partners
    cdef int64_t i, t, column, padded = (columns + BLOCK - 1) & -BLOCK
    fields[0] = ByField(
        values=area, scales=area + padded, units=area + 2 * padded, sums=area + 3 * padded, factors=area + 4 * padded,
        squares=area + 5 * padded, multiples=area + 6 * padded, decays=area + 7 * padded,
        shares=<char*>(area + 8 * padded), steps=<char*>(area + 12 * padded), count=padded,
    )
    _clear_rows(columns, scratch)
    for i in range(padded // LANES):
        vec_store(fields.values + i * LANES, vec_splat(0), LANES)
        vec_store(fields.scales + i * LANES, vec_splat(1), LANES)
        vec_store(fields.units + i * LANES, vec_splat(1), LANES)
        vec_store(fields.sums + i * LANES, vec_splat(1), LANES)
    for t in range(count):
        column = terms[t].column
        if unlikely(rows[column] != zeros):
            return False
        rows[column], fields.values[column] = <const float*>terms[t].weights, terms[t].value
        fields.scales[column], fields.sums[column] = _scale_of(&terms[t], size // 2)[0], (<float*>terms[t].state)[0]
    for t in range(0 if step.units == NULL else count):
        fields.units[terms[t].column] = _unit_of(&terms[t], step)
    return True


cdef inline float _as_fractions(
    const ByField* fields, const float* numbers, float factor, int size, char* out, uint64_t* draw
) noexcept nogil:
    """Rounds numbers times `factor`, which are within 2^15. Returns how many are not faint."""
    cdef vec number, coarse, is_fine, fine = vec_splat(0), dither = _float_dither(draw), most = vec_splat(32767)
    cdef int64_t i
    for i in range(fields.count // LANES):
        number, dither = vec_load(numbers + i * LANES, LANES) * vec_splat(factor), _next_dither(dither)
        is_fine = vec_where_above(number * number, vec_splat(FAINT * FAINT), vec_splat(1))
        coarse = vec_splat(FAINT) * _nearest(vec_fma(number, vec_splat(1.0 / FAINT), dither))
        number, fine = vec_fma(is_fine, _nearest(number + dither) - coarse, coarse), fine + is_fine
        vec_store_repeated(out + i * LANES * size, vec_clamp(number, -most, most), size)
    return vec_sum(fine)


cdef inline vec _group_squares(
    const char** rows, const float* weights, int64_t at, int left, int size, bint diagonal
) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef ivec numbers
    cdef int i
    for i in range(BYTES // size):
        numbers = ints_load(rows[i] + at, left)
        total = vec_fma(
            dot_int16(numbers, _without_field(numbers, i, size) if diagonal else numbers), vec_splat(weights[i]), total
        )
    return total


cdef inline vec _column_squares(
    const char** rows, const float* weights, int64_t columns, int64_t own, int left, int size
) noexcept nogil:
    cdef vec total = _group_squares(rows + own, weights + own, own * size, left, size, True)
    cdef int64_t other = 0
    while other < columns:
        if other != own:
            total += _group_squares(rows + other, weights + other, own * size, left, size, False)
        other += BYTES // size
    return total


cdef inline void _measure_int16(int64_t columns, int size, const ByField* fields, Scratch* scratch) noexcept nogil:
    """Sets `squares` to the sum of each field's partners' squares."""
    cdef const char** rows = <const char**>scratch.rows
    cdef float* weights = fields.multiples  # these two are not yet in use
    cdef float* by_word = <float*>fields.steps
    cdef float* squares = fields.squares
    cdef vec total
    cdef int64_t i, own = 0, words = size // 4
    for i in range(fields.count // LANES):
        total = vec_load(fields.factors + i * LANES, LANES)
        vec_store(weights + i * LANES, total * total, LANES)
    while own < fields.count:
        if own + BYTES // size <= columns:
            total = _column_squares(rows, weights, columns, own, BYTES, size)
        elif own < columns:
            total = _column_squares(rows, weights, columns, own, (columns - own) * size, size)
        else:
            total = vec_splat(0)
        vec_store(by_word + own * words, total, LANES)
        own += BYTES // size
    for i in range(fields.count // LANES):
        vec_store(squares + i * LANES, vec_load_sums(by_word + i * LANES * words, words), LANES)


cdef inline float _times_measured(float largest, const Step* step, uint64_t* draw) noexcept nogil:
    """How many times over to count the partners' squares, which are slow to find. `largest` bounds every product."""
    cdef double growth = step.deviation * largest if step.rule.number == ADAGRAD else 0
    if 2 * fabs(step.grad) * largest > step.limit or SELDOM * growth * growth > 0.25:
        return 1
    return SELDOM if growth and SELDOM * _chance(draw) < 1 else 0


cdef inline float _find_multiples(const ByField* fields, float unit, float times, const Step* step) noexcept nogil:
    """`_update_for`, for all the fields at once. Returns the largest multiple, or 1 if a gradient must be clipped."""
    cdef vec own_unit, value, partners, grad, rate, total, multiple, zero = vec_splat(0), peak = zero, steepest = zero
    cdef vec most = vec_splat(step.limit * step.limit)
    cdef int64_t i = 0
    while i < fields.count:
        own_unit, rate = vec_load(fields.units + i, LANES), vec_splat(step.rate)
        value = vec_load(fields.values + i, LANES) * own_unit
        partners = vec_load(fields.squares + i, LANES) * vec_splat(step.share) if times else zero
        grad = vec_splat(step.grad) * value
        steepest = _larger(steepest, grad * grad * partners)
        if step.rule.number == ADAGRAD:
            value *= vec_splat(step.deviation)
            total = vec_clamp(vec_load(fields.sums + i, LANES), zero, vec_splat(step.max_sum))
            total += vec_clamp(value * value * partners, zero, most) * vec_splat(times)
            vec_store(fields.sums + i, total, LANES)
            rate *= vec_rsqrt(total)
        multiple = -rate * grad * own_unit * (vec_splat(unit) / vec_load(fields.scales + i, LANES))
        peak = _larger(peak, multiple)
        vec_store(fields.multiples + i, multiple, LANES)
        vec_store(fields.decays + i, rate * vec_splat(step.l2), LANES)
        i += LANES
    return vec_max(peak) if vec_max(steepest) <= step.limit * step.limit else 1


cdef inline bint _start_rounding(float peak, Rounding* rounding, float* factor, uint64_t* draw) noexcept nogil:
    """For multiples up to `peak`, which is below 1. False if they are so small that chance leaves them out."""
    cdef float smallest = <float>1 / (2 << MAX_SHIFT)
    rounding.shift, rounding.crowded = 126 - <int>((<uint32_t*>&peak)[0] >> 23), int16_splat(0)
    if rounding.shift <= MAX_SHIFT:
        factor[0] = 32768 << rounding.shift
    elif _chance(draw) * smallest < peak and peak > 1e-30:
        rounding.shift, factor[0] = MAX_SHIFT, 16384 / peak
    else:
        return False
    rounding.dither = int16_splat(0)
    if rounding.shift:
        rounding.dither = int16_unsigned_shift(_int16_dither(draw), 16 - rounding.shift)
    return True


cdef inline void _add_product(char* weights, int left, ivec numbers, ivec fraction, Rounding* rounding) noexcept nogil:
    cdef ivec change = int16_shift(int16_sum(int16_product(numbers, fraction), rounding.dither), rounding.shift)
    cdef ivec total = int16_sum(ints_load(weights, left), change)
    ints_store(weights, total, left)
    rounding.crowded = ints_or(rounding.crowded, int16_wrapped_sum(total, int16_splat(INT16_LIMIT)))


cdef inline void _step_four(
    char** rows, const char* steps, const ivec* mirror, ivec shares, int64_t at, int left, int first, int size,
    bint diagonal, Rounding* rounding,
) noexcept nogil:
    cdef ivec partners
    cdef int i
    for i in range(first, min(first + 4, BYTES // size)):
        partners = int16_product(mirror[i], _without_field(shares, i, size) if diagonal else shares)
        _add_product(rows[i] + at, left, partners, ints_splat((<const int32_t*>(steps + i * size))[0]), rounding)


cdef inline void _step_group(
    char** rows, const ByField* fields, int64_t own, int64_t other, const ivec* mirror, int left, int size,
    bint diagonal, Rounding* rounding,
) noexcept nogil:
    """`rows` are those of the fields from `own` on."""
    cdef ivec shares = ints_load(fields.shares + other * size, BYTES)
    cdef const char* steps = fields.steps + own * size
    _step_four(rows, steps, mirror, shares, other * size, left, 0, size, diagonal, rounding)
    if BYTES > 4 * size:  # spelled out, so that `mirror` stays in registers
        _step_four(rows, steps, mirror, shares, other * size, left, 4, size, diagonal, rounding)


cdef inline void _step_groups(
    char** rows, const ByField* fields, int64_t own, int left, int size, Scratch* scratch, Rounding* rounding
) noexcept nogil:
    """One group against itself and each earlier one. `left` is the bytes of a row from this group on."""
    cdef ivec of_own[8]
    cdef ivec of_other[8]
    cdef char* own_rows[8]  # copies, which the stores cannot change
    cdef char* other_rows[8]
    cdef int64_t i, other = 0
    prefetch_next(&scratch.upcoming, BYTES // size)
    for i in range(BYTES // size):
        own_rows[i] = rows[own + i]
    while other < own:
        for i in range(BYTES // size):
            other_rows[i] = rows[other + i]
        ints_transpose(<const char**>own_rows, other * size, BYTES, size, of_own)
        ints_transpose(<const char**>other_rows, own * size, left, size, of_other)
        _step_group(own_rows, fields, own, other, of_other, BYTES, size, False, rounding)
        _step_group(other_rows, fields, other, own, of_own, left, size, False, rounding)
        other += BYTES // size
    ints_transpose(<const char**>own_rows, own * size, left, size, of_own)
    _step_group(own_rows, fields, own, own, of_own, left, size, True, rounding)


cdef void _decay_int16(
    int64_t columns, const Term* terms, int count, int size, ByField fields, const Step* step, uint64_t* draw
) noexcept nogil:
    """L2, on the weights that have a partner."""
    cdef const Term* term
    cdef Rounding rounding
    cdef ivec least, fraction, weights
    cdef uint64_t own[2]
    cdef uint64_t* own_shares
    cdef float decay, factor = 0
    cdef int64_t t, i, end = columns * size
    for t in range(count):
        term, decay, i = &terms[t], min(fields.decays[terms[t].column], <float>0.9999), 0
        if not _start_rounding(decay, &rounding, &factor, draw):
            continue
        fraction, own_shares = int16_splat(-<int16_t>(decay * factor)), <uint64_t*>(fields.shares + term.column * size)
        least = int16_splat(<int16_t>max(0, min(
            step.l2_floor * fields.units[term.column] / fields.scales[term.column], <float>32767
        )))
        own[0], own[1] = own_shares[0], own_shares[size // 16]
        own_shares[0] = own_shares[size // 16] = 0
        while i < end:
            weights = int16_where_larger(ints_load(term.weights + i, end - i), least)
            weights = int16_where_nonzero(ints_load(fields.shares + i, BYTES), weights)
            _add_product(term.weights + i, end - i, weights, fraction, &rounding)
            i += BYTES
        own_shares[0], own_shares[size // 16] = own[0], own[1]


cdef inline bint _step_in_int16(
    int64_t columns, const Term* terms, int count, int size, const Step* step, Scratch* scratch, uint64_t* draw
) noexcept nogil:
    """False, with nothing changed, if the row is not of the usual kind. An absent field steps zeros by zero."""
    cdef ByField fields
    cdef Rounding rounding
    cdef vec values, factors, peaks = vec_splat(0), value_peaks = vec_splat(0)
    cdef float factor = 0
    cdef int64_t t, own = 0, span = BYTES // size
    if not (fabs(step.grad) < 1e15 and step.deviation < 1e15):
        return False
    if not _list_fields(columns, terms, count, size, step, scratch, &fields):
        return False
    for t in range(fields.count // LANES):
        values = vec_load(fields.values + t * LANES, LANES)
        factors = values * vec_load(fields.scales + t * LANES, LANES)
        vec_store(fields.factors + t * LANES, factors, LANES)
        peaks = _larger(peaks, factors)
        value_peaks = _larger(value_peaks, values * vec_load(fields.units + t * LANES, LANES))
    cdef float unit = vec_max(peaks)  # of the partners
    if not 1e-12 < unit < 1e6 or 2 * _as_fractions(
        &fields, fields.factors, 32767 / unit, size, fields.shares, draw
    ) <= count:
        return False
    cdef float times = _times_measured(vec_max(value_peaks) * unit * INT16_LIMIT, step, draw)
    if times:
        _measure_int16(columns, size, &fields, scratch)
    cdef float peak = _find_multiples(&fields, unit, times, step)
    if not peak < 1:
        return False
    for t in range(count if times and step.rule.number == ADAGRAD else 0):
        (<float*>terms[t].state)[0] = fields.sums[terms[t].column]
    if _start_rounding(peak, &rounding, &factor, draw):
        _as_fractions(&fields, fields.multiples, factor, size, fields.steps, draw)
        while own + span <= columns:
            _step_groups(<char**>scratch.rows, &fields, own, BYTES, size, scratch, &rounding)
            own += span
        if own < columns:
            _step_groups(<char**>scratch.rows, &fields, own, (columns - own) * size, size, scratch, &rounding)
    if step.l2:
        _decay_int16(columns, terms, count, size, fields, step, draw)
    if unlikely(int16_any_negative(rounding.crowded)):
        for t in range(count):
            _add_floats(&terms[t], size // 2, NULL, columns * size // 2, draw)
    return True
