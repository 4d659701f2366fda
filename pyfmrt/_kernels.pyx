"""The arithmetic of the pair terms. setup.py builds this file once for each instruction set.

With x a term's value and V[g] its vector for field g, S[f] is the sum of x * V over the terms of
field f. Two different fields then contribute S[f][g] . S[g][f], whatever number of tokens they hold.
Kernels allocate nothing and cannot fail.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport sqrt, sqrtf
from libc.stdint cimport INT32_MAX, int8_t, int32_t, int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt._platform cimport prefetch
from pyfmrt._types cimport (
    BLOCK, FLOAT16, FLOAT32, INT8, Earlier, Kernels, Move, Part, Rows, Scratch, Shape, Step, Term, fetch_coming,
    is_one, partner_stride, tail_of, vector_bytes,
)


cdef extern from "_simd.h" nogil:
    enum: LANES
    ctypedef float vec  # declared as a float so that Cython passes the operators through to C
    vec vec_splat(float x)
    vec vec_load(const float* p, int left)
    void vec_store(float* p, vec v, int left)
    vec vec_load_half(const uint16_t* p, int left)
    vec vec_load_int8(const int8_t* p, int left)
    vec vec_join_quads(const float** quads, int64_t at)
    vec vec_fma(vec a, vec b, vec c)
    vec vec_clamp(vec v, vec low, vec high)
    vec vec_where_above(vec test, vec floor, vec v)
    vec vec_rsqrt(vec v)
    float vec_sum(vec v)

cdef enum:
    QUADS = 4  # groups of four floats in a BLOCK
    ROWS_AHEAD = 3
    FLOATS_AHEAD = 1024  # of a scan


cdef inline vec _stored(const char* weights, int storage, int64_t at, int left) noexcept nogil:
    if storage == FLOAT32:
        return vec_load(<const float*>weights + at, left)
    if storage == FLOAT16:
        return vec_load_half(<const uint16_t*>weights + at, left)
    return vec_load_int8(<const int8_t*>weights + at, left)


cdef inline float _row_scale(const Shape* shape, const Term* term) noexcept nogil:
    return <float>1 if shape.storage == FLOAT32 else tail_of(shape, term)[1]


cdef inline vec _factor(const Shape* shape, const Term* term) noexcept nogil:
    """What turns the term's stored numbers into x * V."""
    return vec_splat(term.value * _row_scale(shape, term))


cdef inline int _width(const Shape* shape, const Term* term) noexcept nogil:
    return min(<int>term.columns, shape.columns) * shape.k


cdef inline void _add_scaled(
    float* out, const float* base, const char* weights, int storage, vec factor, int size
) noexcept nogil:
    """out = base + factor * weights, where a NULL base is zero."""
    cdef int64_t i = 0
    cdef vec scaled
    while i + LANES <= size:
        scaled = factor * _stored(weights, storage, i, LANES)
        vec_store(out + i, scaled if base == NULL else vec_load(base + i, LANES) + scaled, LANES)
        i += LANES
    if i < size:
        scaled = factor * _stored(weights, storage, i, size - i)
        vec_store(out + i, scaled if base == NULL else vec_load(base + i, size - i) + scaled, size - i)


cdef inline void _add_term(float* out, const float* base, const Shape* shape, const Term* term) noexcept nogil:
    cdef int i, size = _width(shape, term)
    cdef vec factor = _factor(shape, term)
    if shape.storage == FLOAT32:  # spelled out so that each storage gets a loop of its own
        _add_scaled(out, base, term.weights, FLOAT32, factor, size)
    elif shape.storage == FLOAT16:
        _add_scaled(out, base, term.weights, FLOAT16, factor, size)
    else:
        _add_scaled(out, base, term.weights, INT8, factor, size)
    for i in range(size, shape.columns * shape.k):
        out[i] = <float>0 if base == NULL else base[i]


cdef inline void _copy(float* out, const float* source, int64_t size) noexcept nogil:
    cdef int64_t i = 0
    while i < size:
        vec_store(out + i, vec_load(source + i, 4), 4)
        i += 4


cdef inline vec _dot(const float* a, const char* weights, int storage, int start, int end) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef int i = start
    while i < end:
        total = vec_fma(vec_load(a + i, end - i), _stored(weights, storage, i, end - i), total)
        i += LANES
    return total


cdef float _sum_fields(const Shape* shape, const Term* terms, int count, Scratch* scratch) noexcept nogil:
    """Points scratch.rows at each S[f], and returns the sum of the pairs that lie inside one field."""
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef float* unused = scratch.totals
    cdef const float* so_far
    cdef const Term* term
    cdef vec inside = vec_splat(0)
    cdef int64_t t, column, k = shape.k, columns = shape.columns
    cdef int in_place_from = columns if shape.storage == FLOAT32 else INT32_MAX  # the narrowest row that is S[f] itself
    for column in range(columns):
        rows[column] = zeros
    for t in range(count):
        term = &terms[t]
        column = term.column
        so_far = rows[column]
        if so_far == zeros:
            if is_one(&term.value) and term.columns >= in_place_from:
                rows[column] = <const float*>term.weights
                continue
            _add_term(unused, NULL, shape, term)
        else:
            if column < term.columns:
                inside += _factor(shape, term) * _dot(so_far, term.weights, shape.storage, column * k, column * k + k)
            if scratch.totals <= so_far < unused:
                _add_term(<float*>so_far, so_far, shape, term)
                continue
            _add_term(unused, so_far, shape, term)
        rows[column] = unused
        unused += partner_stride(shape)
    return vec_sum(inside)


cdef inline int _list_present(const Shape* shape, Scratch* scratch) noexcept nogil:
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef int32_t* present = scratch.present
    cdef int column, count = 0
    for column in range(shape.columns):
        present[count] = column
        count += rows[column] != zeros
    return count


cdef inline vec _within_block(const float** rows, int64_t first, int64_t count, int64_t k) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef const float* a
    cdef const float* b
    cdef int64_t f, g, i
    for g in range(1, count):
        for f in range(g):
            a, b = rows[first + f] + (first + g) * k, rows[first + g] + (first + f) * k
            for i in range((k + LANES - 1) // LANES):
                total = vec_fma(vec_load(a + i * LANES, k), vec_load(b + i * LANES, k), total)
    return total


cdef inline float _across_blocks(Scratch* scratch, int64_t columns, int64_t k) noexcept nogil:
    """The sum of S[f][g] . S[g][f] over f < g, for a k that divides BLOCK.

    Fields are taken in blocks of a cache line. One line of row f meets as many floats, joined from the
    rows of the block's fields. The odd fields at the end are listed first, so that every block is whole.
    """
    cdef const float** rows = scratch.rows
    cdef const float* zeros = scratch.zeros
    cdef Earlier* earlier = scratch.earlier
    cdef const float* mirror[QUADS]
    cdef const float* line
    cdef vec totals[QUADS]
    cdef int64_t i, q, at, first, before, span = BLOCK // k, whole = columns - columns % span, end = 0, listed = 0
    for q in range(BLOCK // LANES):
        totals[q] = vec_splat(0)
    totals[0] = _within_block(rows, whole, columns - whole, k)
    for i in range(whole, columns):
        earlier[listed] = Earlier(row=rows[i], at=i * k)
        listed += rows[i] != zeros
    while end < whole:
        first, end, before = end, end + span, listed
        for i in range(span):
            earlier[listed] = Earlier(row=rows[first + i], at=(first + i) * k)
            listed += rows[first + i] != zeros
        if listed == before:
            continue
        if scratch.coming.count:
            fetch_coming(&scratch.coming, span)
        for q in range(QUADS):
            mirror[q] = rows[first + q * 4 // k] + q * 4 % k
        for i in range(before):
            line, at = earlier[i].row + first * k, earlier[i].at
            for q in range(BLOCK // LANES):
                totals[q] = vec_fma(
                    vec_load(line + q * LANES, LANES),
                    vec_load(mirror[q * LANES // 4] + at, LANES) if k >= LANES
                    else vec_join_quads(mirror + q * LANES // 4, at),
                    totals[q],
                )
        totals[0] += _within_block(rows, first, span, k)
    for q in range(1, BLOCK // LANES):
        totals[0] += totals[q]
    return vec_sum(totals[0])


cdef float _across_any_k(const Shape* shape, Scratch* scratch) noexcept nogil:
    cdef vec total = vec_splat(0)
    cdef int64_t i, j, f, g, k = shape.k
    for j in range(_list_present(shape, scratch)):
        g = scratch.present[j]
        fetch_coming(&scratch.coming, 1)
        for i in range(j):
            f = scratch.present[i]
            total += _dot(scratch.rows[f] + g * k, <const char*>(scratch.rows[g] + f * k), FLOAT32, 0, k)
    return vec_sum(total)


cdef float across_fields(const Shape* shape, Scratch* scratch) noexcept nogil:
    """The pairs of different fields, given each S[f] in scratch.rows, or scratch.zeros for an absent field."""
    if shape.k == 4:  # each gets its own unrolled copy
        return _across_blocks(scratch, shape.columns, 4)
    if shape.k == 8:
        return _across_blocks(scratch, shape.columns, 8)
    if shape.k == 16:
        return _across_blocks(scratch, shape.columns, 16)
    return _across_any_k(shape, scratch)


cdef inline float _fm_pairs(const Term* terms, int count, int k, int storage) noexcept nogil:
    # Each term meets the sum of those before it. The usual (sum^2 - squares) / 2 cancels badly.
    cdef Shape shape = Shape(k=k, columns=1, storage=storage)
    cdef vec before, scaled, total = vec_splat(0), part
    cdef int64_t t, i = 0
    while i < k:
        before = part = vec_splat(0)
        for t in range(count):
            scaled = _factor(&shape, &terms[t]) * _stored(terms[t].weights, storage, i, k - i)
            part = vec_fma(before, scaled, part)
            before += scaled
        total += part
        i += LANES
    return vec_sum(total)


cdef float pair_sum(const Shape* shape, const Term* terms, int count, Scratch* scratch) noexcept nogil:
    """The sum of all pair terms."""
    if shape.columns == 1:
        if shape.storage == FLOAT32:
            return _fm_pairs(terms, count, shape.k, FLOAT32)
        return _fm_pairs(terms, count, shape.k, shape.storage)
    cdef float inside = _sum_fields(shape, terms, count, scratch)
    return inside + across_fields(shape, scratch)


cdef inline void _transpose(
    int64_t k, const Shape* shape, const int32_t* wanted, int count, Scratch* scratch
) noexcept nogil:
    """Row i of scratch.partners becomes S[g][wanted[i]] for every field g. Its rows are whole cache lines."""
    cdef const float* mirror[QUADS]
    cdef float* out
    cdef int64_t i, q, own, at = 0, column = 0, lane = 0, stride = partner_stride(shape)
    while at < stride:
        for q in range(QUADS):
            mirror[q] = scratch.rows[column] + lane if column < shape.columns else scratch.zeros
            lane += 4
            if lane == k:
                column, lane = column + 1, 0
        out = scratch.partners + at
        for i in range(count):
            own = wanted[i] * k
            for q in range(BLOCK // LANES):
                vec_store(out + q * LANES, vec_join_quads(mirror + q * LANES // 4, own), LANES)
            out += stride
        at += BLOCK


cdef inline float _long_dot(const float* a, const char* weights, int storage, int64_t size) noexcept nogil:
    cdef vec even = vec_splat(0), odd = vec_splat(0)
    cdef int64_t i = 0
    while i + 2 * LANES <= size:
        even = vec_fma(vec_load(a + i, LANES), _stored(weights, storage, i, LANES), even)
        odd = vec_fma(vec_load(a + i + LANES, LANES), _stored(weights, storage, i + LANES, LANES), odd)
        i += 2 * LANES
    return vec_sum(even + odd + _dot(a, weights, storage, i, size))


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
    return Move(pull=<float>(rate * slope), decay=min(rate * step.l2, <float>1))


cdef inline void _move_lanes(float* weights, const float* partners, int left, vec pull, vec decay) noexcept nogil:
    cdef vec partner = vec_load(partners, left), weight = vec_load(weights, left)
    vec_store(weights, weight - _if_partnered(partner, vec_fma(pull, partner, decay * weight)), left)


cdef inline void _move_row(float* weights, const float* partners, int64_t size, Move move) noexcept nogil:
    cdef vec pull = vec_splat(move.pull), decay = vec_splat(move.decay)
    cdef int64_t q, i = 0
    if move.decay < 0:  # the partners overflowed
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
            _adapt_row(&terms[t], peers + t * k, k, step, &terms[t])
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
            _adapt_row(term, partners, size, step, &terms[min(t + ROWS_AHEAD, count - 1)])
        else:
            _move_row(<float*>term.weights, partners, size, _move_for(term, _squares(partners, size), step))


cdef void descend(const Shape* shape, const Term* terms, int count, Step own_step, Scratch* scratch) noexcept nogil:
    """One step on every pair weight, with all partners taken first. Rows are float32 and full width."""
    cdef const Step* step = &own_step  # a copy, which the compiler knows that no store can change
    if shape.k == 0:
        return
    if shape.columns > 1:
        if shape.k == 4:  # the usual sizes get unrolled copies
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


cdef float sum_terms(int64_t k, const Term* terms, int count, float* total) noexcept nogil:
    """Sets `total` to the sum of x * V over float32 FM terms, and returns the sum of their pairs."""
    cdef vec before, scaled, pairs = vec_splat(0)
    cdef int64_t t, i = 0
    while i < k:
        before = vec_splat(0)
        for t in range(count):
            scaled = vec_splat(terms[t].value) * _stored(terms[t].weights, FLOAT32, i, k - i)
            pairs = vec_fma(before, scaled, pairs)
            before += scaled
        vec_store(total + i, before, k - i)
        i += LANES
    return vec_sum(pairs)


cdef void descend_facing(
    int64_t k, const Term* terms, int count, const float* outside, bint each_other, Step step, Scratch* scratch
) noexcept nogil:
    """One step of FM terms on their pairs with the vector `outside`, and, if asked, with each other."""
    cdef int64_t t
    if each_other:
        _find_peers(k, terms, count, outside, scratch.peers)
    else:
        for t in range(count):
            _copy(scratch.peers + t * k, outside, k)
    _follow_peers(k, terms, count, &step, scratch.peers, scratch.moves)


cdef inline float _join_parts(
    int64_t k, Rows rows, const Part* parts, int64_t count, const float* start, float* total
) noexcept nogil:
    cdef vec before, scaled, pairs = vec_splat(0)
    cdef float linear = 0
    cdef int64_t t, i = 0
    while i < k:
        before = vec_load(start + i, k - i)
        for t in range(count):
            scaled = vec_splat(parts[t].value) * vec_load(rows.vectors + parts[t].row * k + i, k - i)
            pairs = vec_fma(before, scaled, pairs)
            before += scaled
            if i == 0:
                linear += parts[t].value * rows.linear[parts[t].row]
        vec_store(total + i, before, k - i)
        i += LANES
    return linear + vec_sum(pairs)


cdef float join_parts(
    int64_t k, Rows rows, const Part* parts, int64_t count, const float* start, float* total
) noexcept nogil:
    """Sets `total` to `start` plus the parts' x * V. Returns what they add to the score of a row that sums to `start`.

    k is above 0.
    """
    if k == 32:
        return _join_parts(32, rows, parts, count, start, total)
    return _join_parts(k, rows, parts, count, start, total)


cdef inline void _scan(
    int64_t k, Rows rows, const int32_t* picks, int64_t count, Rows others, const int32_t* meets, float* scores
) noexcept nogil:
    cdef int64_t i, row, other, at
    for i in range(count):
        row, other = i if picks == NULL else picks[i], meets[i]
        if picks == NULL:
            for at in range((k + BLOCK - 1) // BLOCK):
                prefetch(rows.vectors + row * k + at * BLOCK + FLOATS_AHEAD)
        scores[i] = rows.linear[row] + others.linear[other] + vec_sum(
            _dot(others.vectors + other * k, <const char*>(rows.vectors + row * k), FLOAT32, 0, k)
        )


cdef void scan(
    int64_t k, Rows rows, const int32_t* picks, int64_t count, Rows others, const int32_t* meets, float* scores
) noexcept nogil:
    """scores[i] is the FM of two features: rows[picks[i]], or rows[i] without picks, and others[meets[i]]."""
    if k == 32 and picks == NULL:
        _scan(32, rows, NULL, count, others, meets, scores)
    else:
        _scan(k, rows, picks, count, others, meets, scores)


cdef void face(
    const Shape* shape, const Term* terms, int count, const int32_t* wanted, int wanted_count, Scratch* scratch
) noexcept nogil:
    """Row i of scratch.partners becomes what these terms offer to a feature of column wanted[i]."""
    _sum_fields(shape, terms, count, scratch)
    _transpose(shape.k, shape, wanted, wanted_count, scratch)


cdef inline float _cross(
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


cdef float cross(
    const Shape* shape, const Term* term, const float* partners, const int32_t* wanted, int wanted_count, float* kept
) noexcept nogil:
    """A feature's pairs with the terms given to `face`, for a value of 1. Copies its wanted columns to `kept`."""
    if shape.storage == FLOAT32 and shape.k == 4:
        return _cross(Shape(k=4, columns=shape.columns, storage=FLOAT32), term, partners, wanted, wanted_count, kept)
    if shape.storage == INT8:
        return _cross(Shape(k=shape.k, columns=shape.columns, storage=INT8), term, partners, wanted, wanted_count, kept)
    return _cross(shape[0], term, partners, wanted, wanted_count, kept)


cdef void randomize(float* weights, int columns, int k, int padded_k, uint64_t seed, float reach) noexcept nogil:
    """Starting vectors, uniform within `reach` of zero: the same bits on every instruction set."""
    cdef uint32_t bits, low = <uint32_t>seed, high = <uint32_t>(seed >> 32)
    cdef float unit = reach / <float>2147483648.0
    cdef int i, column
    for i in range(columns * padded_k):
        bits = low + <uint32_t>i * <uint32_t>0x9E3779B9U
        bits = (bits ^ (bits >> 16)) * <uint32_t>0x85EBCA6BU + high
        bits = (bits ^ (bits >> 13)) * <uint32_t>0xC2B2AE35U
        weights[i] = <float><int32_t>(bits ^ (bits >> 16)) * unit
    for i in range(k, padded_k):
        for column in range(columns):
            weights[column * padded_k + i] = 0


cdef Kernels kernels
kernels.pair_sum = pair_sum
kernels.across_fields = across_fields
kernels.descend = descend
kernels.face = face
kernels.cross = cross
kernels.randomize = randomize
kernels.l2_slopes = l2_slopes
kernels.descend_by_factor = descend_by_factor
kernels.sum_terms = sum_terms
kernels.descend_facing = descend_facing
kernels.join_parts = join_parts
kernels.scan = scan
capsule = PyCapsule_New(&kernels, "pyfmrt.kernels", NULL)
