"""The arithmetic of a row. setup.py builds this file, with the parts that it includes, once for each
instruction set.

With x a term's value and V[g] its vector for field g, S[f] is the sum of x * V over the terms of
field f. Two different fields then contribute S[f][g] . S[g][f], whatever number of tokens they hold.
Kernels allocate nothing and cannot fail.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, fabs, fabsf, pow, sqrt, sqrtf
from libc.stdint cimport INT32_MAX, int8_t, int16_t, int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from pyfmrt.kernels._types cimport (
    ACCUMULATE, BLOCK, FIELD_BLOCKS, FLOAT16, FLOAT32, INT16, INT8, MAX_INPUTS, FeatureRows, FeatureState, FeatureSums,
    Kernels, Layer, Network, NetworkBuffers, NoisedStep, Offers, Part, PresentField, Rule, Scratch, Shape, Step, Term,
    Update, WeightBlock, is_one, partner_stride, plain_shape, prefetch_next, tail_bytes, tail_of, vector_bytes,
    with_linear_terms,
)
from pyfmrt.util._platform cimport load_ordered, prefetch, unlikely


cdef extern from "kernels/_simd.h" nogil:
    enum: LANES
    ctypedef float vec  # declared as a float so that Cython passes the operators through to C
    vec vec_splat(float x)
    vec vec_load(const float* p, int left)
    void vec_store(float* p, vec v, int left)
    vec vec_load_half(const uint16_t* p, int left)
    vec vec_load_int8(const int8_t* p, int left)
    vec vec_join_quads(const float** quads, int64_t at)
    void vec_transpose(const vec* square, vec* out)
    vec vec_fma(vec a, vec b, vec c)
    vec vec_clamp(vec v, vec low, vec high)
    vec vec_where_above(vec test, vec floor, vec v)
    vec vec_rsqrt(vec v)
    float vec_sum(vec v)
    float vec_max(vec v)
    void vec_add_fixed_point(int32_t* p, vec v, int left)
    float dithered(double number, uint32_t dither)

cdef extern from "kernels/_simd_ints.h" nogil:
    enum: BYTES
    enum: STRIP
    ctypedef struct ivec:
        pass
    ivec ints_load(const char* p, int left)
    void ints_store(char* p, ivec v, int left)
    void ints_transpose(const char** rows, int64_t at, int left, int size, ivec* out)
    void ints_transpose_strip(const char** rows, int64_t at, int left, int size, ivec* out)
    ivec ints_splat(int32_t x)
    ivec ints_and(ivec a, ivec b)
    ivec ints_or(ivec a, ivec b)
    vec dot_int8(ivec a, ivec b, bint vnni)
    vec dot_int16(ivec a, ivec b)
    ivec int16_splat(int16_t x)
    ivec int16_sum(ivec a, ivec b)
    ivec int16_wrapped_sum(ivec a, ivec b)
    ivec int16_product(ivec a, ivec b)
    ivec int16_wrapped_product(ivec a, ivec b)
    ivec int16_where_larger(ivec v, ivec floor)
    ivec int16_shift(ivec v, int bits)
    ivec int16_unsigned_shift(ivec v, int bits)
    ivec int16_where_nonzero(ivec test, ivec v)
    bint int16_any_negative(ivec v)
    vec vec_load_int16(const int16_t* p, int left)
    void vec_store_int16(int16_t* p, vec v, int left)
    void vec_store_repeated(char* p, vec v, int size)
    vec vec_load_sums(const float* p, int count)

cdef enum:
    QUADS = 4  # groups of four floats in a BLOCK
    ROWS_AHEAD = 3
    FLOATS_AHEAD = 1024  # of a scan
    TILE = 8  # vectors of a layer's outputs that are summed at once

cdef float ONE = 1


cdef inline vec _stored(const char* weights, int storage, int64_t at, int left) noexcept nogil:
    if storage == FLOAT32:
        return vec_load(<const float*>weights + at, left)
    if storage == FLOAT16:
        return vec_load_half(<const uint16_t*>weights + at, left)
    if storage == INT16:
        return vec_load_int16(<const int16_t*>weights + at, left)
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
    if shape.storage == FLOAT32:  # spelled out so that each usual storage gets a loop of its own
        _add_scaled(out, base, term.weights, FLOAT32, factor, size)
    elif shape.storage == INT8:
        _add_scaled(out, base, term.weights, INT8, factor, size)
    else:
        _add_scaled(out, base, term.weights, shape.storage, factor, size)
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


cdef inline float _long_dot(const float* a, const char* weights, int storage, int64_t size) noexcept nogil:
    cdef vec even = vec_splat(0), odd = vec_splat(0)
    cdef int64_t i = 0
    while i + 2 * LANES <= size:
        even = vec_fma(vec_load(a + i, LANES), _stored(weights, storage, i, LANES), even)
        odd = vec_fma(vec_load(a + i + LANES, LANES), _stored(weights, storage, i + LANES, LANES), odd)
        i += 2 * LANES
    return vec_sum(even + odd + _dot(a, weights, storage, i, size))


cdef inline float _drawn(uint64_t seed, uint32_t place) noexcept nogil:
    """Uniform within 2^31 of zero."""
    cdef uint32_t bits = <uint32_t>seed + place * <uint32_t>0x9E3779B9U
    bits = (bits ^ (bits >> 16)) * <uint32_t>0x85EBCA6BU + <uint32_t>(seed >> 32)
    bits = (bits ^ (bits >> 13)) * <uint32_t>0xC2B2AE35U
    return <float><int32_t>(bits ^ (bits >> 16))


cdef void randomize(float* weights, int columns, int k, int padded_k, uint64_t seed, float reach) noexcept nogil:
    """Starting vectors, uniform within `reach` of zero: the same bits on every instruction set."""
    cdef float unit = reach / <float>2147483648.0
    cdef int i, column
    if k == padded_k:
        for i in range(columns * k):
            weights[i] = _drawn(seed, i) * unit
        return
    for column in range(columns):  # padding is never anything but zero, as a save may be reading it
        for i in range(padded_k):
            weights[column * padded_k + i] = _drawn(seed, column * padded_k + i) * unit if i < k else <float>0


include "kernels/integer_pairs.pxi"
include "kernels/pairs.pxi"
include "kernels/update_rules.pxi"
include "kernels/steps.pxi"
include "kernels/in_place.pxi"
include "kernels/int16_rounding.pxi"
include "kernels/int16_in_place.pxi"
include "kernels/int16_steps.pxi"
include "kernels/auction.pxi"
include "kernels/ranking.pxi"
include "kernels/network.pxi"
include "kernels/private.pxi"


cdef void list_kernels(Kernels* kernels, bint vnni) noexcept nogil:
    kernels.pair_sum = pair_sum
    if vnni:
        kernels.pair_sum = pair_sum_with_vnni
    kernels.step_vectors = step_vectors
    kernels.step_int16 = step_int16
    kernels.step_linear = step_linear
    kernels.bias_change = bias_change
    kernels.rate_scale = rate_scale
    kernels.context_partners = context_partners
    kernels.cross_terms = cross_terms
    kernels.randomize = randomize
    kernels.randomize_int16 = randomize_int16
    kernels.l2_grads = l2_grads
    kernels.step_by_factor = step_by_factor
    kernels.sum_terms = sum_terms
    kernels.step_against = step_against
    kernels.join_parts = join_parts
    kernels.scan = scan
    kernels.project = project
    kernels.pair_fields = pair_fields
    kernels.run_layers = run_layers
    kernels.backpropagate = backpropagate
    kernels.step_embeddings = step_embeddings
    kernels.step_network = step_network
    kernels.squares_of = squares_of
    kernels.network_squares = network_squares
    kernels.add_fixed_point = add_fixed_point
    kernels.add_network = add_network
    kernels.noised_step = noised_step


capsule = PyCapsule_New(<void*>list_kernels, "pyfmrt.kernels", NULL)
