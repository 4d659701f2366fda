# The arithmetic of each optimiser. Nothing else in the kernels knows one from another.
#
# A rule needs a branch in `_scalar_change`, and one in `_step_weights` if it keeps state for each weight, or else in
# `_update_for`.
#
# Sums and second moments grow by the square of Step.deviation, which engine/_loss.pxd chooses.

cdef enum:  # UpdateRule.number in optimizers.py
    SGD
    ADAGRAD
    ADAM

cdef extern from *:
    const float MEAN_RATE "0.1f"  # 1 - beta1 and 1 - beta2 of Adam
    const float SQUARE_RATE "0.001f"
    const float MIN_SQUARE "1e-16f"
    const float DRIFT_WINDOW "200.0f"  # in the units of a sum: about that many clicks
    const float DRIFT_ALARM "40.0f"  # four standard deviations of the gradients' sum over the window


cdef inline vec _if_partnered(vec partner, vec change) noexcept nogil:
    """L2 alone would erase the vectors kept for rare fields, and drive idle ones into denormals."""
    return vec_where_above(partner * partner, vec_splat(1e-24), change)


cdef inline vec _penalized(vec weight, vec floor) noexcept nogil:
    """What L2 acts on. Vectors that had decayed to zero could never learn again, as each is the other's gradient."""
    return vec_where_above(weight * weight, floor * floor, weight)


cdef inline float _unit_of(const Term* term, const Step* step) noexcept nogil:
    return 1 if step.units == NULL else step.units[term - step.terms]


cdef inline double _bounded(double number, double limit) noexcept nogil:
    return max(-limit, min(number, limit))


cdef inline Update _update_for(const Term* term, float squares, const Step* step) noexcept nogil:
    """The step of a feature whose vectors share one rate, from the sum of its partners' squares."""
    cdef float rate = step.rate, unit = _unit_of(term, step)
    cdef float* total = <float*>term.state
    cdef double value = term.value * unit, grad = _bounded(step.grad * value, 1e30)
    cdef double partners = <double>squares * step.share, most = <double>step.limit * step.limit
    if not grad * grad * partners <= most:
        if not squares < 3e38:
            return Update(scale=0, decay=-1)
        grad *= sqrt(most / (grad * grad * partners))
    if step.rule.number == ADAGRAD:
        value = _bounded(step.deviation * value, 1e30)
        total[0] = min(total[0], step.max_sum) + <float>min(value * value * partners, most)
        rate /= sqrtf(total[0])
    return Update(scale=<float>_bounded(rate * grad * unit, 1e30), decay=min(rate * step.l2, <float>1))


cdef struct LaneStep:  # for the weights of one feature that each have state
    vec grad
    vec deviation
    vec rate
    vec l2
    vec floor
    vec limit


cdef inline vec _gradient(vec partner, vec weight, const LaneStep* step) noexcept nogil:
    return vec_clamp(vec_fma(step.grad, partner, step.l2 * _penalized(weight, step.floor)), -step.limit, step.limit)


cdef inline vec _expected_square(vec partner, const LaneStep* step) noexcept nogil:
    cdef vec deviation = vec_clamp(step.deviation * partner, -step.limit, step.limit)
    return deviation * deviation


cdef inline void _adagrad_lanes(
    float* weights, float* sums, const float* partners, int left, const LaneStep* step, vec max_sum
) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    cdef vec total = vec_clamp(vec_load(sums, left), vec_splat(0), max_sum) + _expected_square(partner, step)
    vec_store(sums, total, left)
    weight -= _if_partnered(partner, step.rate * _gradient(partner, weight, step) * vec_rsqrt(total))
    vec_store(weights, weight, left)


cdef inline void _adagrad_row(
    float* weights, float* sums, const float* partners, int64_t size, const LaneStep* step, vec max_sum,
    const float* upcoming,
) noexcept nogil:
    cdef int64_t q, at, i = 0
    while i + BLOCK <= size:
        prefetch(upcoming + i)
        for q in range(BLOCK // LANES):
            at = i + q * LANES
            _adagrad_lanes(weights + at, sums + at, partners + at, LANES, step, max_sum)
        i += BLOCK
    while i < size:
        _adagrad_lanes(weights + i, sums + i, partners + i, size - i, step, max_sum)
        i += LANES


cdef void _adam_step(
    float* weights, float* means, float* squares, const float* partners, int64_t size, LaneStep step
) noexcept nogil:
    """A weight that the row does not bear on keeps its moments, which would sink into denormals."""
    cdef vec partner, weight, mean, square
    cdef int64_t i = 0
    while i < size:
        partner, weight = vec_load(partners + i, size - i), vec_load(weights + i, size - i)
        mean, square = vec_load(means + i, size - i), vec_load(squares + i, size - i)
        mean += _if_partnered(partner, vec_splat(MEAN_RATE) * (_gradient(partner, weight, &step) - mean))
        square += _if_partnered(partner, vec_splat(SQUARE_RATE) * (_expected_square(partner, &step) - square))
        vec_store(means + i, mean, size - i)
        vec_store(squares + i, square, size - i)
        square = vec_fma(vec_splat(SQUARE_RATE) * mean, mean, square)  # bounds a step that is mostly L2's
        weight -= _if_partnered(partner, step.rate * mean * vec_rsqrt(square + vec_splat(MIN_SQUARE)))
        vec_store(weights + i, weight, size - i)
        i += LANES


cdef inline void _step_weights(
    float* weights, float* state, int64_t stride, const float* partners, int64_t size, float value, float unit,
    const Step* step, const float* upcoming,
) noexcept nogil:
    """Steps weights that each have state, in arrays `stride` apart. Their gradients are in proportion to `partners`."""
    cdef LaneStep lanes
    lanes.grad = vec_splat(<float>_bounded(step.grad * value * unit, 1e30))
    lanes.deviation = vec_splat(<float>_bounded(step.deviation * value * unit, 1e30))
    lanes.rate, lanes.l2 = vec_splat(step.rate * unit), vec_splat(step.l2 / unit)
    lanes.floor, lanes.limit = vec_splat(step.l2_floor * unit), vec_splat(step.limit)
    if step.rule.number == ADAM:
        _adam_step(weights, state, state + stride, partners, size, lanes)
    elif step.rule.number == ACCUMULATE:
        _add_scaled(state, state, <const char*>partners, FLOAT32, lanes.grad, size)
    else:
        _adagrad_row(weights, state, partners, size, &lanes, vec_splat(step.max_sum), upcoming)


cdef inline float _scalar_change(
    int rule, float* state, float* drift, float* factor_sum, float gradient, float square, const Step* step
) noexcept nogil:
    """What a linear weight or the bias falls by. `state` is its two moments or its sum, and `square` is expected."""
    if rule == ADAM:
        state[0] += MEAN_RATE * (gradient - state[0])
        state[1] += SQUARE_RATE * (square - state[1])
        return step.rate * state[0] / sqrtf(state[1] + SQUARE_RATE * state[0] * state[0] + MIN_SQUARE)
    if rule == SGD:
        return step.rate * gradient
    cdef float total = min(state[0], step.max_sum)
    cdef float recent = drift[0] * max(1 - square * (<float>1 / DRIFT_WINDOW), <float>0) + gradient
    if fabsf(recent) > DRIFT_ALARM and step.max_sum < 1e30:  # the weight is off, and so gets a younger one's rate
        factor_sum[0] = max(factor_sum[0] * min(DRIFT_WINDOW / total, <float>1), <float>1)
        total, recent = min(total, DRIFT_WINDOW), 0
    state[0], drift[0] = total + square, recent
    return step.rate * gradient / sqrtf(total + square)


cdef double bias_change(float* state, float* drift, Step step) noexcept nogil:
    cdef float unused = 1, deviation = <float>_bounded(step.deviation, step.limit)
    return step.output_scale * _scalar_change(
        step.rule.number, state, drift, &unused, <float>_bounded(step.grad, step.limit), deviation * deviation, &step
    )


cdef float rate_scale(Rule rule, int64_t steps, double gain) noexcept nogil:
    """What multiplies a row's rates. At the full rates, its steps would take away `gain` times its error."""
    if rule.number == SGD:  # above 2 it would diverge. The other rules slow down by themselves
        return 1 / max(gain, 1)
    if rule.number != ADAM or steps > 20_000:
        return 1
    return sqrt(1 - pow(1.0 - SQUARE_RATE, steps)) / (1 - pow(1.0 - MEAN_RATE, steps))  # the moments started at 0
