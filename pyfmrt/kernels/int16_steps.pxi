# The step of an FFM whose vectors are int16. A row that is not of the usual kind finds its changes as floats.

cdef void _step_through_floats(
    const Shape* shape, const Term* terms, int count, const Step* step, Scratch* scratch, uint64_t* draw
) noexcept nogil:
    cdef const Term* term
    cdef float* partners
    cdef float* changes = scratch.totals
    cdef Update update
    cdef vec partner, weight, scale, floor
    cdef int64_t i, t, own, k = shape.k, size = shape.columns * k, stride = partner_stride(shape)
    _sum_fields(shape, terms, count, scratch)
    cdef int present = _list_present(shape, scratch)
    _transpose(k, shape, scratch.present, present, scratch)
    for t in range(count):  # in its own field, a term's partner is the sum of the other tokens
        term, own = &terms[t], terms[t].column * k
        _add_scaled(
            scratch.peers + t * k, scratch.rows[term.column] + own, term.weights + 2 * own, INT16,
            -_factor(shape, term), k,
        )
    for t in range(present):
        scratch.rows[scratch.present[t]] = scratch.partners + t * stride
    for t in range(count):
        term, partners, i = &terms[t], <float*>scratch.rows[terms[t].column], 0
        scale = vec_splat(_row_scale(shape, term))
        prefetch_next(&scratch.upcoming, 1)
        _copy(partners + term.column * k, scratch.peers + t * k, k)
        if step.rule.state_per_weight:
            _add_scaled(changes, NULL, term.weights, INT16, scale, size)
            _step_weights(
                changes, <float*>term.state, term.columns * k, partners, size, term.value, _unit_of(term, step), step,
                <const float*>terms[min(t + ROWS_AHEAD, count - 1)].state,
            )
            _add_scaled(changes, changes, term.weights, INT16, -scale, size)
        else:
            update = _update_for(term, _squares(partners, size), step)
            if update.decay < 0:
                continue
            floor = vec_splat(step.l2_floor * _unit_of(term, step))
            while i < size:
                partner, weight = vec_load(partners + i, LANES), scale * _stored(term.weights, INT16, i, size - i)
                weight = vec_splat(update.decay) * _penalized(weight, floor)
                weight = vec_fma(vec_splat(update.scale), partner, weight)
                vec_store(changes + i, -_if_partnered(partner, weight), LANES)
                i += LANES
        _add_floats(term, k, changes, size, draw)


cdef void step_int16(const Shape* shape, const Term* terms, int count, Step own_step, Scratch* scratch) noexcept nogil:
    """As `step_vectors`."""
    cdef const Step* step = &own_step
    cdef uint64_t draw = step.draw
    if not step.rule.state_per_weight and not _is_sparse(count, shape.columns):
        if shape.k == 4 and _step_in_int16(shape.columns, terms, count, 8, step, scratch, &draw):
            return
        if shape.k == 8 and _step_in_int16(shape.columns, terms, count, 16, step, scratch, &draw):
            return
    _step_through_floats(shape, terms, count, step, scratch, &draw)
