# Clipped gradients as whole numbers, and the step on their noised sum.

cdef double squares_of(const float* numbers, int64_t size) noexcept nogil:
    return _squares(numbers, size)


cdef double network_squares(const NetworkBuffers* buffers) noexcept nogil:
    """The squared norm of the gradient in buffers.blocks. Infinite where float32 could have lost a part of it."""
    cdef double inputs, grads = 0, total = 0
    cdef int64_t b
    for b in range(buffers.block_count):
        inputs = _input_squares(&buffers.blocks[b])
        if b == 0 or b >= buffers.present:  # the fields' blocks share their slopes
            grads = _squares(buffers.blocks[b].grads, buffers.blocks[b].width)
        total += inputs * grads if inputs < 1e30 and grads < 1e30 else INFINITY
    return total


cdef void add_fixed_point(int32_t* sums, const float* numbers, int64_t size, float factor) noexcept nogil:
    """Rounds each product towards zero, which cannot lengthen a clipped gradient."""
    cdef int64_t i = 0
    while i < size:
        vec_add_fixed_point(sums + i, vec_splat(factor) * vec_load(numbers + i, size - i), size - i)
        i += LANES


cdef inline void _add_tile(int64_t vectors, int32_t* sums, WeightBlock block, int64_t at, float factor) noexcept nogil:
    cdef vec grads[TILE]
    cdef vec value
    cdef int32_t* row = sums + block.at + at
    cdef int64_t i, q
    for q in range(vectors):
        grads[q] = vec_load(block.grads + at + q * LANES, LANES)
    for i in range(block.rows):
        value = vec_splat(factor * block.inputs[i])
        for q in range(vectors):
            vec_add_fixed_point(row + q * LANES, value * grads[q], LANES)
        row += block.width


cdef void add_network(int32_t* sums, const NetworkBuffers* buffers, float factor) noexcept nogil:
    cdef int64_t b, at
    for b in range(buffers.block_count):
        at = 0
        while at + TILE * LANES <= buffers.blocks[b].width:
            _add_tile(TILE, sums, buffers.blocks[b], at, factor)
            at += TILE * LANES
        while at < buffers.blocks[b].width:
            _add_tile(BLOCK // LANES, sums, buffers.blocks[b], at, factor)
            at += BLOCK


cdef void noised_step(
    float* weights, float* means, float* squares, const float* sums, const float* real, int64_t size,
    const NoisedStep* step,
) noexcept nogil:
    """Adam's step on every weight, or SGD's if `means` is NULL. `real` is 0 for padding, which must stay zero."""
    cdef vec gradient, mean, square
    cdef int64_t i = 0
    while i < size:
        gradient = vec_splat(step.unit) * vec_load(sums + i, size - i) * vec_load(real + i, size - i)
        if means != NULL:
            mean, square = vec_load(means + i, size - i), vec_load(squares + i, size - i)
            mean = vec_fma(vec_splat(MEAN_RATE), gradient - mean, mean)
            square = vec_fma(vec_splat(SQUARE_RATE), gradient * gradient - square, square)
            vec_store(means + i, mean, size - i)
            vec_store(squares + i, square, size - i)
            gradient = mean * vec_rsqrt(
                vec_clamp(square - vec_splat(step.noise_square), vec_splat(step.min_square), vec_splat(3e38))
            )
        vec_store(
            weights + i,
            vec_fma(vec_splat(-step.rate), gradient, vec_splat(1 - step.decay) * vec_load(weights + i, size - i)),
            size - i,
        )
        i += LANES
