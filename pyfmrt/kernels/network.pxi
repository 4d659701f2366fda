# DeepFM's network. Each block of its weights is a matrix with a row for each input.

cdef inline void _multiply_tile(
    int64_t vectors, float* out, const float* weights, const WeightBlock* blocks, int count
) noexcept nogil:
    """As many outputs as fit the registers, over all the blocks."""
    cdef vec totals[TILE]
    cdef vec value
    cdef const float* row
    cdef int64_t b, i, q
    for q in range(vectors):
        totals[q] = vec_load(out + q * LANES, LANES)
    for b in range(count):
        row = weights + blocks[b].at
        for i in range(blocks[b].rows):
            value = vec_splat(blocks[b].inputs[i])
            for q in range(vectors):
                totals[q] = vec_fma(value, vec_load(row + q * LANES, LANES), totals[q])
            row += blocks[b].width
    for q in range(vectors):
        vec_store(out + q * LANES, totals[q], LANES)


cdef void _multiply(
    float* out, int64_t width, const float* weights, const WeightBlock* blocks, int count
) noexcept nogil:
    """Adds each block's inputs times its weights to `out`."""
    cdef int64_t at = 0
    while at + TILE * LANES <= width:
        _multiply_tile(TILE, out + at, weights + at, blocks, count)
        at += TILE * LANES
    if at + TILE // 2 * LANES <= width:
        _multiply_tile(TILE // 2, out + at, weights + at, blocks, count)
        at += TILE // 2 * LANES
    while at < width:
        _multiply_tile(BLOCK // LANES, out + at, weights + at, blocks, count)
        at += BLOCK


cdef inline void _pool(
    int64_t k, int storage, const Shape* shape, const Network* network, const Term* terms, int count,
    NetworkBuffers* buffers,
) noexcept nogil:
    """Gives each field that is present a block, whose inputs are the sum of x * V over its terms."""
    cdef Shape own = plain_shape(k, 1, storage)
    cdef int32_t* places = buffers.places
    cdef WeightBlock* blocks = buffers.blocks
    cdef float* sums = buffers.sums
    cdef float* total
    cdef int64_t t, field, place, present = 0, started = load_ordered(&network.started)
    cdef int64_t width = network.layers[0].width, first = network.fields_at
    for t in range(count):
        field = min(<int>terms[t].column, shape.inputs)
        if places[field]:
            place = places[field] - 1
            total = sums + place * k
            _add_scaled(total, total, terms[t].weights, storage, _factor(&own, &terms[t]), k)
        else:
            place, total = present, sums + present * k
            _add_scaled(total, NULL, terms[t].weights, storage, _factor(&own, &terms[t]), k)
            blocks[place] = WeightBlock(
                at=first + field * k * width, inputs=total, grads=buffers.scaled_grads,
                rows=k if field < started else 0, width=width, number=FIELD_BLOCKS + field,
            )
            present += 1
            places[field] = present
        buffers.place_of[t] = place
    for place in range(present):
        places[blocks[place].number - FIELD_BLOCKS] = 0
    buffers.present = present


cdef void project(
    const Shape* shape, const Network* network, const Term* terms, int count, NetworkBuffers* buffers
) noexcept nogil:
    """Adds what the terms give the first layer to buffers.projection."""
    if shape.storage != FLOAT32:
        _pool(shape.k, shape.storage, shape, network, terms, count, buffers)
    elif shape.k == 8:
        _pool(8, FLOAT32, shape, network, terms, count, buffers)
    else:
        _pool(shape.k, FLOAT32, shape, network, terms, count, buffers)
    _multiply(buffers.projection, network.layers[0].width, network.weights, buffers.blocks, buffers.present)


cdef inline bint _is_paired(const Network* network, const WeightBlock* block) noexcept nogil:
    cdef int64_t field = block.number - FIELD_BLOCKS
    return field >= MAX_INPUTS or not network.unpaired[field]


cdef float pair_fields(int64_t k, const Network* network, const NetworkBuffers* buffers, float* total) noexcept nogil:
    """Adds the projected fields that take part in pairs to `total`. Returns their pairs, with it and each other."""
    cdef vec before, field, pairs = vec_splat(0)
    cdef int64_t place, i = 0
    while i < k:
        before = vec_load(total + i, k - i)
        for place in range(buffers.present):
            if _is_paired(network, &buffers.blocks[place]):
                field = vec_load(buffers.sums + place * k + i, k - i)
                pairs = vec_fma(before, field, pairs)
                before += field
        vec_store(total + i, before, k - i)
        i += LANES
    return vec_sum(pairs)


cdef inline WeightBlock _layer_block(
    const Network* network, int64_t number, const NetworkBuffers* buffers
) noexcept nogil:
    """The weights that lead into a layer after the first."""
    cdef const Layer* layer = &network.layers[number]
    return WeightBlock(
        at=layer.at + layer.width, inputs=buffers.activations + (layer - 1).unit, grads=buffers.grads + layer.unit,
        rows=(layer - 1).width, width=layer.width, number=2 * number,
    )


cdef float run_layers(const Network* network, float scale, NetworkBuffers* buffers) noexcept nogil:
    """The network's output, from buffers.projection times `scale`."""
    cdef const Layer* layer = &network.layers[0]
    cdef const float* biases
    cdef float* out = buffers.activations
    cdef WeightBlock block
    cdef vec total, gate
    cdef int64_t number, i
    for number in range(network.depth):
        layer = &network.layers[number]
        out, biases = buffers.activations + layer.unit, network.weights + layer.at
        if number == 0:
            _add_scaled(out, biases, <const char*>buffers.projection, FLOAT32, vec_splat(scale), layer.width)
        else:
            block = _layer_block(network, number, buffers)
            _copy(out, biases, layer.width)
            _multiply(out, layer.width, network.weights, &block, 1)
        for i in range(layer.width // LANES):
            total = vec_load(out + i * LANES, LANES)
            gate = vec_splat(layer.leak) + vec_where_above(total, vec_splat(0), vec_splat(1 - layer.leak))
            vec_store(buffers.gates + layer.unit + i * LANES, gate, LANES)
            vec_store(out + i * LANES, total * gate, LANES)
    return _long_dot(out, <const char*>(network.weights + network.output_at), FLOAT32, layer.width)


cdef inline void _dot_rows(int64_t width, const float* rows, WeightBlock block, float* out) noexcept nogil:
    cdef vec totals[4]
    cdef vec grads
    cdef int64_t i, j, q
    for i in range(block.rows // 4):
        for q in range(4):
            totals[q] = vec_splat(0)
        for j in range(width // LANES):
            grads = vec_load(block.grads + j * LANES, LANES)
            for q in range(4):
                totals[q] = vec_fma(grads, vec_load(rows + q * width + j * LANES, LANES), totals[q])
        for q in range(4):
            out[4 * i + q] = vec_sum(totals[q])
        rows += 4 * width


cdef void _input_grads(const float* weights, const WeightBlock* block, float* out) noexcept nogil:
    if block.width == 64:  # the usual width gets an unrolled copy
        _dot_rows(64, weights + block.at, block[0], out)
    else:
        _dot_rows(block.width, weights + block.at, block[0], out)


cdef void backpropagate(int64_t k, const Network* network, float scale, NetworkBuffers* buffers) noexcept nogil:
    """After `run_layers`: lists the output's gradient as buffers.blocks, and its slopes by the fields' sums."""
    cdef const Layer* layer = &network.layers[network.depth - 1]
    cdef WeightBlock* block = buffers.blocks + buffers.present
    cdef float* grads
    cdef int64_t number, i
    block[0] = WeightBlock(
        at=network.output_at, inputs=&ONE, grads=buffers.activations + layer.unit, rows=1, width=layer.width, number=0
    )
    _copy(buffers.grads + layer.unit, network.weights + network.output_at, layer.width)
    for number in reversed(range(network.depth)):
        layer = &network.layers[number]
        grads = buffers.grads + layer.unit
        for i in range(layer.width // LANES):
            vec_store(
                grads + i * LANES,
                vec_load(grads + i * LANES, LANES) * vec_load(buffers.gates + layer.unit + i * LANES, LANES), LANES,
            )
        block += 1
        block[0] = WeightBlock(at=layer.at, inputs=&ONE, grads=grads, rows=1, width=layer.width, number=2 * number + 1)
        if number:
            block += 1
            block[0] = _layer_block(network, number, buffers)
            _input_grads(network.weights, block, buffers.grads + (layer - 1).unit)
    buffers.block_count = block + 1 - buffers.blocks
    _add_scaled(buffers.scaled_grads, NULL, <const char*>buffers.grads, FLOAT32, vec_splat(scale), layer.width)
    for i in range(buffers.present):
        if buffers.blocks[i].rows:
            _input_grads(network.weights, &buffers.blocks[i], buffers.field_grads + i * k)
        else:
            memset(buffers.field_grads + i * k, 0, k * sizeof(float))


cdef void step_embeddings(
    int64_t k, const Network* network, const Term* terms, int count, float pair_scale, Step step, Scratch* scratch
) noexcept nogil:
    """After `backpropagate`: one step on the vectors, for the pairs and the network together."""
    cdef const NetworkBuffers* buffers = &scratch.network
    cdef float* peers
    cdef int64_t t, place
    cdef vec share
    if network.pooled:
        _copy(scratch.totals, scratch.zeros, k)
        pair_fields(k, network, buffers, scratch.totals)
    else:
        _find_peers(k, terms, count, NULL, scratch.peers)
    for t in range(count):
        peers, place = scratch.peers + t * k, buffers.place_of[t]
        share = vec_splat(pair_scale if _is_paired(network, &buffers.blocks[place]) else <float>0)
        if network.pooled:
            _add_scaled(peers, scratch.totals, <const char*>(buffers.sums + place * k), FLOAT32, vec_splat(-1), k)
        _add_scaled(peers, buffers.field_grads + place * k, <const char*>peers, FLOAT32, share, k)
    _fm_step(k, terms, count, &step, scratch.peers, scratch.updates)


cdef inline float _input_squares(const WeightBlock* block) noexcept nogil:
    return <float>1 if block.rows == 1 else _squares(block.inputs, block.rows)


cdef inline void _axpy_tile(int64_t vectors, float* weights, WeightBlock block, int64_t at, float scale) noexcept nogil:
    cdef vec grads[TILE]
    cdef vec value
    cdef float* row = weights + block.at + at
    cdef int64_t i, q
    for q in range(vectors):
        grads[q] = vec_load(block.grads + at + q * LANES, LANES)
    for i in range(block.rows):
        value = vec_clamp(vec_splat(-scale * block.inputs[i]), vec_splat(-1e30), vec_splat(1e30))
        for q in range(vectors):
            _axpy_lanes(row + q * LANES, grads[q], LANES, value)
        row += block.width


cdef void step_network(const Network* network, const NetworkBuffers* buffers, Step step) noexcept nogil:
    """After `backpropagate`: one step on each block. Under AdaGrad a block has one sum, of all its squares."""
    cdef const WeightBlock* block
    cdef Term whole
    cdef Update update
    cdef int64_t b, i, at
    cdef float unit
    whole.value, step.share, step.l2, step.terms, step.units = 1, 1, 0, &whole, &unit
    for b in range(buffers.block_count):
        block = &buffers.blocks[b]
        unit = step.output_scale if block.number == 0 else 1
        if step.rule.has_moments:
            for i in range(block.rows):
                at = block.at + i * block.width
                if fabs(block.inputs[i]) > 0:
                    _step_weights(
                        network.weights + at, network.state + at, network.room, block.grads, block.width,
                        block.inputs[i], unit, &step, NULL,
                    )
        elif block.rows:
            whole.state = <char*>(network.state + block.number)
            update = _update_for(&whole, _input_squares(block) * _squares(block.grads, block.width), &step)
            at = 0 if update.decay >= 0 else block.width
            while at + TILE * LANES <= block.width:
                _axpy_tile(TILE, network.weights, block[0], at, update.scale)
                at += TILE * LANES
            while at < block.width:
                _axpy_tile(BLOCK // LANES, network.weights, block[0], at, update.scale)
                at += BLOCK
