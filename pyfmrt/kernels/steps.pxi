# Gradient steps on the features of one row.

cdef inline float _squares(const float* numbers, int64_t size) noexcept nogil:
    return _long_dot(numbers, <const char*>numbers, FLOAT32, size)


cdef inline void _update_lanes(
    float* weights, const float* partners, int left, vec scale, vec decay, vec floor
) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    vec_store(
        weights, weight - _if_partnered(partner, vec_fma(scale, partner, decay * _penalized(weight, floor))), left
    )


cdef inline void _axpy_lanes(float* weights, vec partner, int left, vec alpha) noexcept nogil:
    vec_store(weights, vec_fma(alpha, partner, vec_load(weights, left)), left)


cdef inline void _axpy_row(float* weights, const float* partners, int64_t size, vec alpha) noexcept nogil:
    cdef int64_t q, i = 0
    while i + BLOCK <= size:
        for q in range(BLOCK // LANES):
            _axpy_lanes(weights + i + q * LANES, vec_load(partners + i + q * LANES, LANES), LANES, alpha)
        i += BLOCK
    while i < size:
        _axpy_lanes(weights + i, vec_load(partners + i, size - i), size - i, alpha)
        i += LANES


cdef inline void _update_row(
    const Term* term, const float* partners, int64_t size, Update update, const Step* step
) noexcept nogil:
    cdef float* weights = <float*>term.weights
    cdef vec floor, scale = vec_splat(update.scale), decay = vec_splat(update.decay)
    cdef int64_t q, i = 0
    if update.decay <= 0:
        if update.decay == 0:  # below that, the partners overflowed
            _axpy_row(weights, partners, size, vec_splat(-update.scale))
        return
    floor = vec_splat(step.l2_floor * _unit_of(term, step))
    while i + BLOCK <= size:
        for q in range(BLOCK // LANES):
            _update_lanes(weights + i + q * LANES, partners + i + q * LANES, LANES, scale, decay, floor)
        i += BLOCK
    while i < size:
        _update_lanes(weights + i, partners + i, size - i, scale, decay, floor)
        i += LANES


cdef inline void _step_each_weight(
    const Term* term, int64_t k, const float* partners, int64_t size, const Step* step, const Term* later
) noexcept nogil:
    _step_weights(
        <float*>term.weights, <float*>term.state, term.columns * k, partners, size, term.value, _unit_of(term, step),
        step, <const float*>later.state,
    )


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


cdef inline void _fm_step(
    int64_t k, const Term* terms, int count, const Step* step, const float* peers, Update* updates
) noexcept nogil:
    cdef int64_t t
    if step.rule.state_per_weight:
        for t in range(count):
            _step_each_weight(&terms[t], k, peers + t * k, k, step, &terms[t])
        return
    for t in range(count):  # in short loops of their own, the long chains of one term overlap those of the next
        updates[t].scale = _squares(peers + t * k, k)
    for t in range(count):
        updates[t] = _update_for(&terms[t], updates[t].scale, step)
    for t in range(count):
        _update_row(&terms[t], peers + t * k, k, updates[t], step)


cdef inline void _step_fm(
    int64_t k, const Term* terms, int count, const Step* step, Scratch* scratch
) noexcept nogil:
    cdef float* peers = scratch.peers
    cdef Update* updates = scratch.updates
    _find_peers(k, terms, count, NULL, peers)
    _fm_step(k, terms, count, step, peers, updates)


cdef inline void _step_ffm(
    int64_t k, const Shape* shape, const Term* terms, int count, const Step* step, Scratch* scratch
) noexcept nogil:
    cdef const Term* term
    cdef float* partners
    cdef const float** rows = scratch.rows
    cdef float* peers = scratch.peers
    cdef Update* updates = scratch.updates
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
    if alone and not step.rule.state_per_weight:
        for t in range(count):
            updates[t].scale = _squares(rows[terms[t].column], size)
        for t in range(count):
            updates[t] = _update_for(&terms[t], updates[t].scale, step)
        for t in reversed(range(count)):  # the last partners are still in the nearest cache
            prefetch_next(&scratch.upcoming, 1)
            _update_row(&terms[t], rows[terms[t].column], size, updates[t], step)
        return
    for t in range(count):
        term, partners = &terms[t], <float*>rows[terms[t].column]
        prefetch_next(&scratch.upcoming, 1)
        if not alone:
            _copy(partners + term.column * k, peers + t * k, k)
        if step.rule.state_per_weight:
            _step_each_weight(term, k, partners, size, step, &terms[min(t + ROWS_AHEAD, count - 1)])
        else:
            _update_row(term, partners, size, _update_for(term, _squares(partners, size), step), step)


cdef void step_vectors(
    const Shape* shape, const Term* terms, int count, Step own_step, Scratch* scratch
) noexcept nogil:
    """One step on every pair weight, with all partners taken first. Rows are float32 and full width."""
    cdef const Step* step = &own_step  # a copy, which the compiler knows that no store can change
    if shape.k == 0:
        return
    if shape.columns > 1:
        if shape.k == 4:  # the usual sizes get unrolled copies
            if step.l2 or step.rule.state_per_weight or not _step_in_place(shape, terms, count, step, scratch):
                _step_ffm(4, shape, terms, count, step, scratch)
        else:
            _step_ffm(shape.k, shape, terms, count, step, scratch)
    elif shape.k == 8:
        _step_fm(8, terms, count, step, scratch)
    elif shape.k == 16:
        _step_fm(16, terms, count, step, scratch)
    else:
        _step_fm(shape.k, terms, count, step, scratch)


cdef inline void _step_linear_weight(
    int rule, float* weight, FeatureState* feature, float grad, float size, float unit, const Step* step
) noexcept nogil:
    cdef float gradient = max(-step.limit, min(grad + step.l2 * weight[0] / unit, step.limit))
    cdef float deviation = min(fabsf(size), step.limit), change = _scalar_change(
        rule, &feature.factor_sum if step.rule.has_moments else &feature.linear_sum, &feature.drift,
        &feature.factor_sum, gradient, deviation * deviation, step,
    )
    weight[0] = dithered(<double>weight[0] - change * unit, step.dither)


cdef inline void _step_linear(
    int rule, bint plain, int64_t k, const Term* terms, int count, Step step, int64_t stamp
) noexcept nogil:
    """`step` is a copy, which the stores cannot change. If `plain`, it is AdaGrad's, with shared sums, on ones."""
    cdef int64_t i, column_floats = vector_bytes(k, step.storage) // 4
    cdef int64_t before = 0 if plain else k * step.rule.state_per_weight
    cdef float grad = <float>_bounded(step.grad, 1e15), size = <float>min(step.deviation, 1e15), value, unit
    cdef FeatureState* feature
    cdef float* weight
    step.rule.has_moments &= not plain
    for i in range(count):
        feature = <FeatureState*>(<float*>terms[i].state + terms[i].columns * before)
        weight, value = <float*>terms[i].weights + terms[i].columns * column_floats, terms[i].value
        if plain:
            _step_linear_weight(rule, weight, feature, grad, size, 1, &step)
        elif step.rate >= 0:
            unit = _unit_of(&terms[i], &step)
            value *= unit
            _step_linear_weight(rule, weight, feature, grad * value, size * value, unit * step.output_scale, &step)
        feature.uses += 1
        feature.stamp = stamp


cdef void step_linear(int64_t k, const Term* terms, int count, Step step, int64_t stamp) noexcept nogil:
    """Also counts the use. With a negative rate it only counts, for a model that has no linear terms."""
    cdef bint scaled = not step.ones or step.output_scale != 1
    if step.rule.number == ADAGRAD and not (scaled or step.rule.state_per_weight or step.rate < 0):  # the usual case
        _step_linear(ADAGRAD, True, k, terms, count, step, stamp)
    else:
        _step_linear(step.rule.number, False, k, terms, count, step, stamp)


cdef void l2_grads(int64_t k, const Term* terms, int count, float* grads, Scratch* scratch) noexcept nogil:
    """For each factor of an FM, the sum of x * peer * V', where V' starts each term's state. Leaves the peers."""
    cdef vec total, weighted
    cdef int64_t t, i = 0
    _find_peers(k, terms, count, NULL, scratch.peers)
    while i < k:
        total = vec_splat(0)
        for t in range(count):
            weighted = vec_splat(terms[t].value) * vec_load(scratch.peers + t * k + i, k - i)
            total = vec_fma(weighted, vec_load(<const float*>terms[t].state + i, k - i), total)
        vec_store(grads + i, total, k - i)
        i += LANES


cdef void step_by_factor(
    int64_t k, const Term* terms, int count, Step step, const float* decays, Scratch* scratch
) noexcept nogil:
    """An SGD step from the peers that `l2_grads` left, in which each factor decays by a share of its own."""
    cdef float* weights
    cdef const float* peers
    cdef Update update
    cdef int64_t t, i
    for t in range(count):
        weights, peers, i = <float*>terms[t].weights, scratch.peers + t * k, 0
        update = _update_for(&terms[t], _squares(peers, k), &step)
        while i < k and update.decay >= 0:
            _update_lanes(
                weights + i, peers + i, k - i, vec_splat(update.scale), vec_load(decays + i, k - i), vec_splat(0)
            )
            i += LANES
