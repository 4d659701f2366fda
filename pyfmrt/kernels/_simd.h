/* Vector primitives, one block per instruction set. `vec` takes C's arithmetic operators.
 *
 * Loads and stores take `left`, the number of floats from the pointer to the end of the data: a
 * positive multiple of 4. They touch nothing past that end, and the lanes beyond it load as zero.
 * vec_transpose takes LANES / 4 vectors as a square of groups of four floats.
 * vec_add_fixed_point rounds towards zero, and adds to int32s.
 * vec_clamp turns a NaN into a bound, and vec_where_above treats it as not above. vec_max takes no NaN.
 */
#ifndef PYFMRT_SIMD_H
#define PYFMRT_SIMD_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define PRIMITIVE static inline __attribute__((always_inline))

/* Rounds up or down by 29 random bits, so that a step too small for float32 is not lost on average.
 * The bits are changed in a vector, as moving them to an integer register and back is slow. */
PRIMITIVE float dithered(double number, uint32_t dither) {
    typedef double doubles __attribute__((vector_size(16)));
    typedef uint64_t words __attribute__((vector_size(16)));
    return (float)((doubles)(((words)(doubles){number, number} + dither) >> 29 << 29))[0];
}

#if defined(PYFMRT_AVX512)

#include <immintrin.h>
#define LANES 16
typedef __m512 vec;
PRIMITIVE __mmask16 lanes_of(int left) { return left >= LANES ? 0xffff : (1u << left) - 1; }
PRIMITIVE vec vec_splat(float x) { return _mm512_set1_ps(x); }
PRIMITIVE vec vec_load(const float *p, int left) {
    if (__builtin_constant_p(left) && left >= LANES) return _mm512_loadu_ps(p);
    if (__builtin_constant_p(left) && left == 4) return _mm512_zextps128_ps512(_mm_loadu_ps(p));
    return _mm512_maskz_loadu_ps(lanes_of(left), p);
}
PRIMITIVE void vec_store(float *p, vec v, int left) {
    if (__builtin_constant_p(left) && left >= LANES) _mm512_storeu_ps(p, v);
    else if (__builtin_constant_p(left) && left == 4) _mm_storeu_ps(p, _mm512_castps512_ps128(v));
    else _mm512_mask_storeu_ps(p, lanes_of(left), v);
}
PRIMITIVE vec vec_load_half(const uint16_t *p, int left) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(lanes_of(left), p));
}
PRIMITIVE vec vec_load_int8(const int8_t *p, int left) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(lanes_of(left), p)));
}
PRIMITIVE vec vec_join_quads(const float *const *quads, int64_t at) {
    vec v = _mm512_castps128_ps512(_mm_loadu_ps(quads[0] + at));
    v = _mm512_insertf32x4(v, _mm_loadu_ps(quads[1] + at), 1);
    v = _mm512_insertf32x4(v, _mm_loadu_ps(quads[2] + at), 2);
    return _mm512_insertf32x4(v, _mm_loadu_ps(quads[3] + at), 3);
}
PRIMITIVE void vec_transpose(const vec *in, vec *out) {
    vec low01 = _mm512_shuffle_f32x4(in[0], in[1], 0x44), high01 = _mm512_shuffle_f32x4(in[0], in[1], 0xEE);
    vec low23 = _mm512_shuffle_f32x4(in[2], in[3], 0x44), high23 = _mm512_shuffle_f32x4(in[2], in[3], 0xEE);
    out[0] = _mm512_shuffle_f32x4(low01, low23, 0x88);
    out[1] = _mm512_shuffle_f32x4(low01, low23, 0xDD);
    out[2] = _mm512_shuffle_f32x4(high01, high23, 0x88);
    out[3] = _mm512_shuffle_f32x4(high01, high23, 0xDD);
}
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
PRIMITIVE vec vec_clamp(vec v, vec low, vec high) { return _mm512_max_ps(_mm512_min_ps(v, high), low); }
PRIMITIVE vec vec_where_above(vec test, vec floor, vec v) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test, floor, _CMP_GT_OQ), v);
}
PRIMITIVE vec vec_rsqrt(vec v) { return _mm512_rsqrt14_ps(v); }
PRIMITIVE float vec_sum(vec v) { return _mm512_reduce_add_ps(v); }
PRIMITIVE float vec_max(vec v) { return _mm512_reduce_max_ps(v); }
PRIMITIVE void vec_add_fixed_point(int32_t *p, vec v, int left) {
    __m512i sums = _mm512_add_epi32(_mm512_castps_si512(vec_load((float *)p, left)), _mm512_cvttps_epi32(v));
    vec_store((float *)p, _mm512_castsi512_ps(sums), left);
}

#elif defined(PYFMRT_AVX2)

#include <immintrin.h>
#define LANES 8
typedef __m256 vec;
PRIMITIVE vec vec_splat(float x) { return _mm256_set1_ps(x); }
PRIMITIVE vec vec_load(const float *p, int left) {
    if (left >= LANES) return _mm256_loadu_ps(p);
    return _mm256_zextps128_ps256(_mm_loadu_ps(p));
}
PRIMITIVE void vec_store(float *p, vec v, int left) {
    if (left >= LANES) _mm256_storeu_ps(p, v);
    else _mm_storeu_ps(p, _mm256_castps256_ps128(v));
}
PRIMITIVE vec vec_load_half(const uint16_t *p, int left) {
    const __m128i *halves = (const __m128i *)p;
    return _mm256_cvtph_ps(left >= LANES ? _mm_loadu_si128(halves) : _mm_loadl_epi64(halves));
}
PRIMITIVE vec vec_load_int8(const int8_t *p, int left) {
    int32_t four;
    memcpy(&four, p, sizeof four);
    __m128i bytes = left >= LANES ? _mm_loadl_epi64((const __m128i *)p) : _mm_cvtsi32_si128(four);
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}
PRIMITIVE vec vec_join_quads(const float *const *quads, int64_t at) {
    vec low = _mm256_castps128_ps256(_mm_loadu_ps(quads[0] + at));
    return _mm256_insertf128_ps(low, _mm_loadu_ps(quads[1] + at), 1);
}
PRIMITIVE void vec_transpose(const vec *in, vec *out) {
    out[0] = _mm256_permute2f128_ps(in[0], in[1], 0x20);
    out[1] = _mm256_permute2f128_ps(in[0], in[1], 0x31);
}
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
PRIMITIVE vec vec_clamp(vec v, vec low, vec high) { return _mm256_max_ps(_mm256_min_ps(v, high), low); }
PRIMITIVE vec vec_where_above(vec test, vec floor, vec v) {
    return _mm256_and_ps(_mm256_cmp_ps(test, floor, _CMP_GT_OQ), v);
}
PRIMITIVE vec vec_rsqrt(vec v) { return _mm256_rsqrt_ps(v); }
PRIMITIVE float vec_sum(vec v) {
    __m128 s = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    s = _mm_add_ps(s, _mm_movehl_ps(s, s));
    return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}
PRIMITIVE float vec_max(vec v) {
    __m128 s = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    s = _mm_max_ps(s, _mm_movehl_ps(s, s));
    return _mm_cvtss_f32(_mm_max_ss(s, _mm_movehdup_ps(s)));
}
PRIMITIVE void vec_add_fixed_point(int32_t *p, vec v, int left) {
    __m256i sums = _mm256_add_epi32(_mm256_castps_si256(vec_load((float *)p, left)), _mm256_cvttps_epi32(v));
    vec_store((float *)p, _mm256_castsi256_ps(sums), left);
}

#else /* The compiler's own vectors: SSE2 on x86-64, NEON on ARM. */

#define LANES 4
typedef float vec __attribute__((vector_size(16)));
typedef int32_t ivec __attribute__((vector_size(16)));
PRIMITIVE vec vec_splat(float x) { return (vec){x, x, x, x}; }
PRIMITIVE vec vec_load(const float *p, int left) { vec v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE void vec_store(float *p, vec v, int left) { memcpy(p, &v, sizeof v); }
PRIMITIVE vec vec_load_half(const uint16_t *p, int left) {
    /* A finite half, shifted into a float's place, is that float times 2^-112. */
    ivec half = {p[0], p[1], p[2], p[3]};
    ivec sign = (half > 0x7fff) & INT32_MIN;
    return (vec)(((half & 0x7fff) << 13) | sign) * 0x1p112f;
}
PRIMITIVE vec vec_load_int8(const int8_t *p, int left) {
    return __builtin_convertvector(((ivec){p[0], p[1], p[2], p[3]}), vec);
}
PRIMITIVE vec vec_join_quads(const float *const *quads, int64_t at) { return vec_load(quads[0] + at, 4); }
PRIMITIVE void vec_transpose(const vec *in, vec *out) { out[0] = in[0]; }
PRIMITIVE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
PRIMITIVE vec vec_pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
PRIMITIVE vec vec_clamp(vec v, vec low, vec high) {
    v = vec_pick(v < high, v, high);
    return vec_pick(v > low, v, low);
}
PRIMITIVE vec vec_where_above(vec test, vec floor, vec v) { return (vec)((test > floor) & (ivec)v); }
PRIMITIVE vec vec_rsqrt(vec v) { return 1.0f / (vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
PRIMITIVE float vec_sum(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
PRIMITIVE float vec_max(vec v) {
    float low = v[0] > v[1] ? v[0] : v[1], high = v[2] > v[3] ? v[2] : v[3];
    return low > high ? low : high;
}
PRIMITIVE void vec_add_fixed_point(int32_t *p, vec v, int left) {
    vec_store((float *)p, (vec)((ivec)vec_load((float *)p, left) + __builtin_convertvector(v, ivec)), left);
}

#endif
#endif
