# Gradient steps on the vectors.

cdef inline vec _if_partnered(vec partner, vec change) noexcept nogil:
    """L2 alone would erase the vectors kept for rare fields, and drive idle ones into denormals."""
    return vec_where_above(partner * partner, vec_splat(1e-24), change)


cdef inline float _squares(const float* numbers, int64_t size) noexcept nogil:
    return _long_dot(numbers, <const char*>numbers, FLOAT32, size)


cdef inline Move _move_for(const Term* term, float squares, const Step* step) noexcept nogil:
    """The step of a feature whose vectors share one rate, from the sum of its partners' squares."""
    cdef float rate = step.rate
    cdef float* total = <float*>term.state
    cdef double slope = max(-1e30, min(1e30, step.slope * term.value))
    cdef double mean_square = slope * slope * squares * step.share, most = <double>step.limit * step.limit
    if not mean_square <= most:
        if not squares < 3e38:
            return Move(pull=0, decay=-1)
        slope, mean_square = slope * sqrt(most / mean_square), most
    if step.adaptive:
        total[0] += <float>mean_square
        rate /= sqrtf(total[0])
    return Move(pull=<float>max(-1e30, min(1e30, rate * slope)), decay=min(rate * step.l2, <float>1))


cdef inline void _move_lanes(float* weights, const float* partners, int left, vec pull, vec decay) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    vec_store(weights, weight - _if_partnered(partner, vec_fma(pull, partner, decay * weight)), left)


cdef inline void _pull_lanes(float* weights, vec partner, int left, vec minus_pull) noexcept nogil:
    vec_store(weights, vec_fma(minus_pull, partner, vec_load(weights, left)), left)


cdef inline void _pull_row(float* weights, const float* partners, int64_t size, vec minus_pull) noexcept nogil:
    cdef int64_t q, i = 0
    while i + BLOCK <= size:
        for q in range(BLOCK // LANES):
            _pull_lanes(weights + i + q * LANES, vec_load(partners + i + q * LANES, LANES), LANES, minus_pull)
        i += BLOCK
    while i < size:
        _pull_lanes(weights + i, vec_load(partners + i, size - i), size - i, minus_pull)
        i += LANES


cdef inline void _move_row(float* weights, const float* partners, int64_t size, Move move) noexcept nogil:
    cdef vec pull = vec_splat(move.pull), decay = vec_splat(move.decay)
    cdef int64_t q, i = 0
    if move.decay <= 0:
        if move.decay == 0:  # below that, the partners overflowed
            _pull_row(weights, partners, size, vec_splat(-move.pull))
        return
    while i + BLOCK <= size:
        for q in range(BLOCK // LANES):
            _move_lanes(weights + i + q * LANES, partners + i + q * LANES, LANES, pull, decay)
        i += BLOCK
    while i < size:
        _move_lanes(weights + i, partners + i, size - i, pull, decay)
        i += LANES


cdef inline void _adapt_lanes(
    float* weights, float* sums, const float* partners, int left, vec slope, const Step* step
) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    cdef vec gradient = _if_partnered(partner, vec_clamp(
        vec_fma(slope, partner, vec_splat(step.l2) * weight), vec_splat(-step.limit), vec_splat(step.limit)
    ))
    cdef vec total = vec_fma(gradient, gradient, vec_load(sums, left))
    vec_store(sums, total, left)
    vec_store(weights, vec_fma(vec_splat(-step.rate), gradient * vec_rsqrt(total), weight), left)


cdef inline void _adapt_row(
    const Term* term, const float* partners, int64_t size, const Step* step, const Term* later
) noexcept nogil:
    """The step of a feature with an AdaGrad sum for each weight. The sums of `later` are fetched meanwhile."""
    cdef float* weights = <float*>term.weights
    cdef float* sums = <float*>term.state
    cdef const float* coming = <const float*>later.state
    cdef vec slope = vec_splat(<float>max(-1e30, min(1e30, step.slope * term.value)))
    cdef int64_t q, at, i = 0
    while i + BLOCK <= size:
        prefetch(coming + i)
        for q in range(BLOCK // LANES):
            at = i + q * LANES
            _adapt_lanes(weights + at, sums + at, partners + at, LANES, slope, step)
        i += BLOCK
    while i < size:
        _adapt_lanes(weights + i, sums + i, partners + i, size - i, slope, step)
        i += LANES


cdef void _follow_moments(
    float* weights, float* means, float* squares, const float* partners, int64_t size, double slope, const Step* step
) noexcept nogil:
    """Adam's step. A weight that the row does not bear on keeps its moments, which would sink into denormals."""
    cdef vec partner, weight, gradient, mean, square, pull = vec_splat(<float>max(-1e30, min(1e30, slope)))
    cdef vec l2 = vec_splat(step.l2), limit = vec_splat(step.limit), rate = vec_splat(step.rate)
    cdef int64_t i = 0
    while i < size:
        partner, weight = vec_load(partners + i, size - i), vec_load(weights + i, size - i)
        mean, square = vec_load(means + i, size - i), vec_load(squares + i, size - i)
        gradient = vec_clamp(vec_fma(pull, partner, l2 * weight), -limit, limit)
        mean += _if_partnered(partner, vec_splat(MEAN_RATE) * (gradient - mean))
        square += _if_partnered(partner, vec_splat(SQUARE_RATE) * (gradient * gradient - square))
        vec_store(means + i, mean, size - i)
        vec_store(squares + i, square, size - i)
        weight -= _if_partnered(partner, rate * mean * vec_rsqrt(square + vec_splat(LEAST_SQUARE)))
        vec_store(weights + i, weight, size - i)
        i += LANES


cdef inline void _step_each_weight(
    const Term* term, int64_t k, const float* partners, int64_t size, const Step* step, const Term* later
) noexcept nogil:
    cdef float* state = <float*>term.state
    cdef double slope = step.slope * term.value
    if step.per_weight == MOMENTS:
        _follow_moments(<float*>term.weights, state, state + term.columns * k, partners, size, slope, step)
    elif step.per_weight == GRADIENTS:
        _add_scaled(state, state, <const char*>partners, FLOAT32, vec_splat(<float>max(-1e30, min(1e30, slope))), size)
    else:
        _adapt_row(term, partners, size, step, later)


cdef inline void _find_peers(
    int64_t k, const Term* terms, int count, const float* outside, float* peers
) noexcept nogil:
    """Row t of `peers` becomes the sum of x * V over an FM's other terms, plus `outside` unless that is NULL."""
    cdef vec total, scaled
    cdef float* own
    cdef int64_t t, i = 0
    while i < k:
        total = vec_splat(0) if outside == NULL else vec_load(outside + i, k - i)
        for t in range(count):
            scaled = vec_splat(terms[t].value) * _stored(terms[t].weights, FLOAT32, i, k - i)
            vec_store(peers + t * k + i, scaled, k - i)
            total += scaled
        for t in range(count):
            own = peers + t * k + i
            vec_store(own, total - vec_load(own, k - i), k - i)
        i += LANES


cdef inline void _follow_peers(
    int64_t k, const Term* terms, int count, const Step* step, const float* peers, Move* moves
) noexcept nogil:
    cdef int64_t t
    if step.per_weight:
        for t in range(count):
            _step_each_weight(&terms[t], k, peers + t * k, k, step, &terms[t])
        return
    for t in range(count):  # in short loops of their own, the long chains of one term overlap those of the next
        moves[t].pull = _squares(peers + t * k, k)
    for t in range(count):
        moves[t] = _move_for(&terms[t], moves[t].pull, step)
    for t in range(count):
        _move_row(<float*>terms[t].weights, peers + t * k, k, moves[t])


cdef inline void _descend_fm(
    int64_t k, const Term* terms, int count, const Step* step, Scratch* scratch
) noexcept nogil:
    cdef float* peers = scratch.peers
    cdef Move* moves = scratch.moves
    _find_peers(k, terms, count, NULL, peers)
    _follow_peers(k, terms, count, step, peers, moves)


cdef inline void _descend_ffm(
    int64_t k, const Shape* shape, const Term* terms, int count, const Step* step, Scratch* scratch
) noexcept nogil:
    cdef const Term* term
    cdef float* partners
    cdef const float** rows = scratch.rows
    cdef float* peers = scratch.peers
    cdef Move* moves = scratch.moves
    cdef int64_t t, own, size = shape.columns * k, stride = partner_stride(shape)
    _sum_fields(shape, terms, count, scratch)
    cdef int present = _list_present(shape, scratch)
    cdef bint alone = present == count  # no field has two tokens
    _transpose(k, shape, scratch.present, present, scratch)
    if not alone:
        for t in range(count):  # in its own field, a term's partner is the sum of the other tokens
            term, own = &terms[t], terms[t].column * k
            _add_scaled(
                peers + t * k, rows[term.column] + own, term.weights + own * sizeof(float), FLOAT32,
                vec_splat(-term.value), k,
            )
    for t in range(present):
        partners = scratch.partners + t * stride
        rows[scratch.present[t]] = partners
        _copy(partners + scratch.present[t] * k, scratch.zeros, k)
    if alone and not step.per_weight:
        for t in range(count):
            moves[t].pull = _squares(rows[terms[t].column], size)
        for t in range(count):
            moves[t] = _move_for(&terms[t], moves[t].pull, step)
        for t in reversed(range(count)):  # the last partners are still in the nearest cache
            fetch_coming(&scratch.coming, 1)
            _move_row(<float*>terms[t].weights, rows[terms[t].column], size, moves[t])
        return
    for t in range(count):
        term, partners = &terms[t], <float*>rows[terms[t].column]
        fetch_coming(&scratch.coming, 1)
        if not alone:
            _copy(partners + term.column * k, peers + t * k, k)
        if step.per_weight:
            _step_each_weight(term, k, partners, size, step, &terms[min(t + ROWS_AHEAD, count - 1)])
        else:
            _move_row(<float*>term.weights, partners, size, _move_for(term, _squares(partners, size), step))


cdef void descend(const Shape* shape, const Term* terms, int count, Step own_step, Scratch* scratch) noexcept nogil:
    """One step on every pair weight, with all partners taken first. Rows are float32 and full width."""
    cdef const Step* step = &own_step  # a copy, which the compiler knows that no store can change
    if shape.k == 0:
        return
    if shape.columns > 1:
        if shape.k == 4:  # the usual sizes get unrolled copies
            if step.l2 or step.per_weight or not _descend_in_place(shape, terms, count, step, scratch):
                _descend_ffm(4, shape, terms, count, step, scratch)
        else:
            _descend_ffm(shape.k, shape, terms, count, step, scratch)
    elif shape.k == 8:
        _descend_fm(8, terms, count, step, scratch)
    elif shape.k == 16:
        _descend_fm(16, terms, count, step, scratch)
    else:
        _descend_fm(shape.k, terms, count, step, scratch)


cdef void l2_slopes(int64_t k, const Term* terms, int count, float* slopes, Scratch* scratch) noexcept nogil:
    """For each factor of an FM, the sum of x * peer * V', where V' starts each term's state. Leaves the peers."""
    cdef vec total, weighted
    cdef int64_t t, i = 0
    _find_peers(k, terms, count, NULL, scratch.peers)
    while i < k:
        total = vec_splat(0)
        for t in range(count):
            weighted = vec_splat(terms[t].value) * vec_load(scratch.peers + t * k + i, k - i)
            total = vec_fma(weighted, vec_load(<const float*>terms[t].state + i, k - i), total)
        vec_store(slopes + i, total, k - i)
        i += LANES


cdef void descend_by_factor(
    int64_t k, const Term* terms, int count, Step step, const float* decays, Scratch* scratch
) noexcept nogil:
    """An SGD step from the peers that `l2_slopes` left, in which each factor decays by a share of its own."""
    cdef float* weights
    cdef const float* peers
    cdef Move move
    cdef int64_t t, i
    for t in range(count):
        weights, peers, i = <float*>terms[t].weights, scratch.peers + t * k, 0
        move = _move_for(&terms[t], _squares(peers, k), &step)
        while i < k and move.decay >= 0:
            _move_lanes(weights + i, peers + i, k - i, vec_splat(move.pull), vec_load(decays + i, k - i))
            i += LANES
