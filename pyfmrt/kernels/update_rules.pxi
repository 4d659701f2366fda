# The arithmetic of each optimiser. Nothing else in the kernels knows one from another.
#
# A rule needs a branch in `_step_scalar`, and one in `_step_weights` if it keeps state for each weight, or else in
# `_update_for`.

cdef enum:  # UpdateRule.number in optimizers.py
    SGD
    ADAGRAD
    ADAM

cdef extern from *:
    const float MEAN_RATE "0.1f"  # 1 - beta1 and 1 - beta2 of Adam
    const float SQUARE_RATE "0.001f"
    const float MIN_SQUARE "1e-16f"
    # The bias must find the click rate before the features absorb it, or rows of unseen tokens would score too high.
    const float BIAS_WARM_UP "30.0f"


cdef inline vec _if_partnered(vec partner, vec change) noexcept nogil:
    """L2 alone would erase the vectors kept for rare fields, and drive idle ones into denormals."""
    return vec_where_above(partner * partner, vec_splat(1e-24), change)


cdef inline Update _update_for(const Term* term, float squares, const Step* step) noexcept nogil:
    """The step of a feature whose vectors share one rate, from the sum of its partners' squares."""
    cdef float rate = step.rate
    cdef float* total = <float*>term.state
    cdef double grad = max(-1e30, min(1e30, step.grad * term.value))
    cdef double mean_square = grad * grad * squares * step.share, most = <double>step.limit * step.limit
    if not mean_square <= most:
        if not squares < 3e38:
            return Update(scale=0, decay=-1)
        grad, mean_square = grad * sqrt(most / mean_square), most
    if step.rule.number == ADAGRAD:
        total[0] += <float>mean_square
        rate /= sqrtf(total[0])
    return Update(scale=<float>max(-1e30, min(1e30, rate * grad)), decay=min(rate * step.l2, <float>1))


cdef inline void _adagrad_lanes(
    float* weights, float* sums, const float* partners, int left, vec grad, const Step* step
) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    cdef vec gradient = _if_partnered(partner, vec_clamp(
        vec_fma(grad, partner, vec_splat(step.l2) * weight), vec_splat(-step.limit), vec_splat(step.limit)
    ))
    cdef vec total = vec_fma(gradient, gradient, vec_load(sums, left))
    vec_store(sums, total, left)
    vec_store(weights, vec_fma(vec_splat(-step.rate), gradient * vec_rsqrt(total), weight), left)


cdef inline void _adagrad_row(
    float* weights, float* sums, const float* partners, int64_t size, vec grad, const Step* step, const float* upcoming
) noexcept nogil:
    cdef int64_t q, at, i = 0
    while i + BLOCK <= size:
        prefetch(upcoming + i)
        for q in range(BLOCK // LANES):
            at = i + q * LANES
            _adagrad_lanes(weights + at, sums + at, partners + at, LANES, grad, step)
        i += BLOCK
    while i < size:
        _adagrad_lanes(weights + i, sums + i, partners + i, size - i, grad, step)
        i += LANES


cdef void _adam_step(
    float* weights, float* means, float* squares, const float* partners, int64_t size, vec grad, const Step* step
) noexcept nogil:
    """Adam's step. A weight that the row does not bear on keeps its moments, which would sink into denormals."""
    cdef vec partner, weight, gradient, mean, square
    cdef vec l2 = vec_splat(step.l2), limit = vec_splat(step.limit), rate = vec_splat(step.rate)
    cdef int64_t i = 0
    while i < size:
        partner, weight = vec_load(partners + i, size - i), vec_load(weights + i, size - i)
        mean, square = vec_load(means + i, size - i), vec_load(squares + i, size - i)
        gradient = vec_clamp(vec_fma(grad, partner, l2 * weight), -limit, limit)
        mean += _if_partnered(partner, vec_splat(MEAN_RATE) * (gradient - mean))
        square += _if_partnered(partner, vec_splat(SQUARE_RATE) * (gradient * gradient - square))
        vec_store(means + i, mean, size - i)
        vec_store(squares + i, square, size - i)
        weight -= _if_partnered(partner, rate * mean * vec_rsqrt(square + vec_splat(MIN_SQUARE)))
        vec_store(weights + i, weight, size - i)
        i += LANES


cdef inline void _step_weights(
    float* weights, float* state, int64_t stride, const float* partners, int64_t size, double grad, const Step* step,
    const float* upcoming,
) noexcept nogil:
    """Steps weights that each have state, in arrays `stride` apart. Their gradients are `grad` times `partners`."""
    cdef vec factor = vec_splat(<float>max(-1e30, min(1e30, grad)))
    if step.rule.number == ADAM:
        _adam_step(weights, state, state + stride, partners, size, factor, step)
    elif step.rule.number == ACCUMULATE:
        _add_scaled(state, state, <const char*>partners, FLOAT32, factor, size)
    else:
        _adagrad_row(weights, state, partners, size, factor, step, upcoming)


cdef inline void _step_scalar(float* weight, float* state, double grad, const Step* step) noexcept nogil:
    """A linear weight or the bias. `state` is its two moments, or its sum."""
    cdef float gradient = <float>max(-step.limit, min(grad + step.l2 * weight[0], step.limit))
    if step.rule.number == ADAM:
        state[0] += MEAN_RATE * (gradient - state[0])
        state[1] += SQUARE_RATE * (gradient * gradient - state[1])
        weight[0] -= step.rate * state[0] / sqrtf(state[1] + MIN_SQUARE)
        return
    if step.rule.number == ADAGRAD:
        state[0] += gradient * gradient
        gradient /= sqrtf(state[0])
    weight[0] -= step.rate * gradient


cdef void step_bias(float* bias, float* state, Step step, bint warms_up) noexcept nogil:
    if warms_up and step.rule.number == ADAGRAD:
        step.rate *= 1 + BIAS_WARM_UP / sqrtf(max(state[0], <float>1))
    _step_scalar(bias, state, step.grad, &step)


cdef float rate_scale(Rule rule, int64_t steps) noexcept nogil:
    """Adam's correction for moments that started at zero. Past 20,000 steps it rounds to 1."""
    if rule.number != ADAM or steps > 20_000:
        return 1
    return sqrt(1 - pow(1.0 - SQUARE_RATE, steps)) / (1 - pow(1.0 - MEAN_RATE, steps))
