/* Primitives on int8 and int16 weights, one block per instruction set. An `ivec` is as wide as a `vec`.
 *
 * `left` counts bytes here: a positive multiple of 4 for loads, and of 8 for stores.
 * ints_low32 and its kin interleave the low or the high halves of each 16 bytes of two vectors.
 * ints_join_strips loads a strip from each of two rows, where a vector holds two.
 * dot_int8 and dot_int16 give each 32-bit lane's dot product, as floats. `vnni` must be a constant.
 * int16_product is a * b / 2^15, rounded to nearest. int16_sum saturates, and int16_wrapped_sum does not.
 * int16_where_larger compares sizes. vec_store_int16 takes numbers that fit, and rounds them towards zero.
 */
#ifndef PYFMRT_SIMD_INTS_H
#define PYFMRT_SIMD_INTS_H

#include "_simd.h"

#define BYTES (4 * LANES)
#define STRIP (BYTES < 32 ? BYTES : BYTES / 2) /* the bytes of a row that ints_transpose_strip takes */

#if defined(PYFMRT_AVX512) || defined(PYFMRT_AVX2)

/* VNNI is written as assembly, so that one build serves the CPUs with it and those without. */
#if defined(PYFMRT_AVX512)
#define VPDPBUSD "vpdpbusd %2, %1, %0"
#elif __GNUC__ >= 11 || __clang_major__ >= 12
#define VPDPBUSD "%{vex%} vpdpbusd %2, %1, %0"
#endif

PRIMITIVE __m128i ints_load_part(const char *p, int left) {
    int32_t four;
    if (left >= 16) return _mm_loadu_si128((const __m128i *)p);
    memcpy(&four, p + left - 4, sizeof four);
    if (left == 4) return _mm_cvtsi32_si128(four);
    __m128i eight = _mm_loadl_epi64((const __m128i *)p);
    return left == 8 ? eight : _mm_insert_epi32(eight, four, 2);
}

#endif

#if defined(PYFMRT_AVX512)

typedef __m512i ivec;
#define X86(name) _mm512_##name
#define X86_BITS(name) _mm512_##name##_si512
PRIMITIVE ivec ints_load(const char *p, int left) {
    if (__builtin_constant_p(left) && left >= BYTES) return _mm512_loadu_si512(p);
    if (__builtin_constant_p(left) && left <= 16) return _mm512_zextsi128_si512(ints_load_part(p, left));
    return _mm512_maskz_loadu_epi32(lanes_of(left >> 2), p);
}
PRIMITIVE __m256i ints_load_strip(const char *p, int left) {
    if (__builtin_constant_p(left) && left >= STRIP) return _mm256_loadu_si256((const __m256i *)p);
    return _mm256_maskz_loadu_epi32(lanes_of(left >> 2), p);
}
PRIMITIVE ivec ints_join_strips(const char *a, const char *b, int left) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(ints_load_strip(a, left)), ints_load_strip(b, left), 1);
}
PRIMITIVE void ints_store(char *p, ivec v, int left) { vec_store((float *)p, (vec)v, left >> 2); }
PRIMITIVE ivec int16_where_nonzero(ivec test, ivec v) {
    return _mm512_maskz_mov_epi16(_mm512_test_epi16_mask(test, test), v);
}
PRIMITIVE vec vec_add_neighbours(vec a, vec b) {
    ivec even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    ivec odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return _mm512_permutex2var_ps(a, even, b) + _mm512_permutex2var_ps(a, odd, b);
}
PRIMITIVE int int16_any_negative(ivec v) { return _mm512_movepi16_mask(v) != 0; }
PRIMITIVE vec vec_load_int16(const int16_t *p, int left) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_maskz_loadu_epi16(lanes_of(left), p)));
}
PRIMITIVE void vec_store_int16(int16_t *p, vec v, int left) {
    _mm256_mask_storeu_epi16(p, lanes_of(left), _mm512_cvtepi32_epi16(_mm512_cvttps_epi32(v)));
}

#elif defined(PYFMRT_AVX2)

typedef __m256i ivec;
#define X86(name) _mm256_##name
#define X86_BITS(name) _mm256_##name##_si256
PRIMITIVE ivec ints_load(const char *p, int left) {
    if (left >= BYTES) return _mm256_loadu_si256((const ivec *)p);
    if (__builtin_constant_p(left) && left <= 16) return _mm256_zextsi128_si256(ints_load_part(p, left));
    ivec wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(left), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    return _mm256_maskload_epi32((const int *)p, wanted);
}
PRIMITIVE ivec ints_join_strips(const char *a, const char *b, int left) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(ints_load_part(a, left)), ints_load_part(b, left), 1);
}
PRIMITIVE void ints_store(char *p, ivec v, int left) {
    __m128i low = _mm256_castsi256_si128(v);
    if (left >= BYTES) _mm256_storeu_si256((ivec *)p, v);
    else if (left == 8) _mm_storel_epi64((__m128i *)p, low);
    else _mm_storeu_si128((__m128i *)p, low);
    if (left == 24) _mm_storel_epi64((__m128i *)(p + 16), _mm256_extracti128_si256(v, 1));
}
PRIMITIVE ivec int16_where_nonzero(ivec test, ivec v) {
    return _mm256_andnot_si256(_mm256_cmpeq_epi16(test, _mm256_setzero_si256()), v);
}
PRIMITIVE vec vec_add_neighbours(vec a, vec b) { return (vec)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8); }
PRIMITIVE int int16_any_negative(ivec v) { return (_mm256_movemask_epi8(v) & 0xAAAAAAAA) != 0; }
PRIMITIVE vec vec_load_int16(const int16_t *p, int left) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(ints_load_part((const char *)p, left >= LANES ? 16 : 8)));
}
PRIMITIVE void vec_store_int16(int16_t *p, vec v, int left) {
    ivec whole = _mm256_cvttps_epi32(v);
    __m128i packed = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    ints_store((char *)p, _mm256_castsi128_si256(packed), left >= LANES ? 16 : 8);
}

#endif

#if defined(X86) /* What differs between the two only in its width. */

PRIMITIVE ivec ints_low32(ivec a, ivec b) { return X86(unpacklo_epi32)(a, b); }
PRIMITIVE ivec ints_high32(ivec a, ivec b) { return X86(unpackhi_epi32)(a, b); }
PRIMITIVE ivec ints_low64(ivec a, ivec b) { return X86(unpacklo_epi64)(a, b); }
PRIMITIVE ivec ints_high64(ivec a, ivec b) { return X86(unpackhi_epi64)(a, b); }
PRIMITIVE ivec ints_and(ivec a, ivec b) { return X86_BITS(and)(a, b); }
PRIMITIVE ivec ints_or(ivec a, ivec b) { return X86_BITS(or)(a, b); }
PRIMITIVE vec dot_int8(ivec a, ivec b, int vnni) {
    /* These instructions take `a` as unsigned, so its sign bits are multiplied apart. */
    ivec signs = X86(set1_epi8)(-128);
#ifdef VPDPBUSD
    if (vnni) {
        ivec shifted = X86_BITS(setzero)(), excess = shifted;
        __asm__(VPDPBUSD : "+v"(shifted) : "v"(X86_BITS(xor)(a, signs)), "v"(b));
        __asm__(VPDPBUSD : "+v"(excess) : "v"(signs), "v"(b));
        return X86(cvtepi32_ps)(X86(sub_epi32)(shifted, excess));
    }
#endif
    ivec low = X86(maddubs_epi16)(X86_BITS(andnot)(signs, a), b), high = X86(maddubs_epi16)(X86_BITS(and)(signs, a), b);
    return X86(cvtepi32_ps)(X86(madd_epi16)(X86(subs_epi16)(low, high), X86(set1_epi16)(1)));
}
PRIMITIVE vec dot_int16(ivec a, ivec b) { return X86(cvtepi32_ps)(X86(madd_epi16)(a, b)); }
PRIMITIVE ivec ints_splat(int32_t x) { return X86(set1_epi32)(x); }
PRIMITIVE ivec int16_splat(int16_t x) { return X86(set1_epi16)(x); }
PRIMITIVE ivec int16_sum(ivec a, ivec b) { return X86(adds_epi16)(a, b); }
PRIMITIVE ivec int16_wrapped_sum(ivec a, ivec b) { return X86(add_epi16)(a, b); }
PRIMITIVE ivec int16_product(ivec a, ivec b) { return X86(mulhrs_epi16)(a, b); }
PRIMITIVE ivec int16_wrapped_product(ivec a, ivec b) { return X86(mullo_epi16)(a, b); }
PRIMITIVE ivec int16_where_larger(ivec v, ivec floor) {
    return int16_where_nonzero(X86(subs_epu16)(X86(abs_epi16)(v), floor), v);
}
PRIMITIVE ivec int16_shift(ivec v, int bits) { return X86(sra_epi16)(v, _mm_cvtsi32_si128(bits)); }
PRIMITIVE ivec int16_unsigned_shift(ivec v, int bits) { return X86(srl_epi16)(v, _mm_cvtsi32_si128(bits)); }

#else /* The compiler's own vectors. */

typedef int16_t svec __attribute__((vector_size(16)));
typedef uint16_t usvec __attribute__((vector_size(16)));
typedef uint32_t uvec __attribute__((vector_size(16)));
PRIMITIVE ivec ints_load(const char *p, int left) {
    int32_t words[4] = {0};
    if (left >= BYTES) memcpy(words, p, BYTES);
    else if (left == 12) memcpy(words, p, 12);
    else if (left == 8) memcpy(words, p, 8);
    else memcpy(words, p, 4);
    return (ivec){words[0], words[1], words[2], words[3]};
}
PRIMITIVE void ints_store(char *p, ivec v, int left) {
    if (left >= BYTES) memcpy(p, &v, BYTES);
    else memcpy(p, &v, 8);
}
PRIMITIVE ivec ints_low32(ivec a, ivec b) { return (ivec){a[0], b[0], a[1], b[1]}; }
PRIMITIVE ivec ints_high32(ivec a, ivec b) { return (ivec){a[2], b[2], a[3], b[3]}; }
PRIMITIVE ivec ints_low64(ivec a, ivec b) { return (ivec){a[0], a[1], b[0], b[1]}; }
PRIMITIVE ivec ints_high64(ivec a, ivec b) { return (ivec){a[2], a[3], b[2], b[3]}; }
PRIMITIVE ivec ints_and(ivec a, ivec b) { return a & b; }
PRIMITIVE ivec ints_or(ivec a, ivec b) { return a | b; }
PRIMITIVE svec low_bytes(ivec v) { return (svec)((usvec)v << 8) >> 8; }
PRIMITIVE ivec low_halves(ivec v) { return (ivec)((uvec)v << 16) >> 16; }
PRIMITIVE vec dot_int8(ivec a, ivec b, int vnni) {
    ivec low = (ivec)(low_bytes(a) * low_bytes(b)), high = (ivec)(((svec)a >> 8) * ((svec)b >> 8));
    return __builtin_convertvector(low_halves(low) + (low >> 16) + low_halves(high) + (high >> 16), vec);
}
PRIMITIVE vec dot_int16(ivec a, ivec b) {
    return __builtin_convertvector(low_halves(a), vec) * __builtin_convertvector(low_halves(b), vec)
        + __builtin_convertvector(a >> 16, vec) * __builtin_convertvector(b >> 16, vec);
}
PRIMITIVE ivec ints_splat(int32_t x) { return (ivec){x, x, x, x}; }
PRIMITIVE ivec int16_splat(int16_t x) { return (ivec)(svec){x, x, x, x, x, x, x, x}; }
PRIMITIVE ivec int16_wrapped_sum(ivec a, ivec b) { return (ivec)((usvec)a + (usvec)b); }
PRIMITIVE ivec int16_sum(ivec a, ivec b) {
    ivec sum = int16_wrapped_sum(a, b), overflowed = (ivec)((svec)((a ^ sum) & (b ^ sum)) >> 15);
    return (sum & ~overflowed) | ((ivec)(((svec)a >> 15) ^ INT16_MAX) & overflowed);
}
PRIMITIVE ivec int16_wrapped_product(ivec a, ivec b) { return (ivec)((usvec)a * (usvec)b); }
PRIMITIVE ivec int16_product(ivec a, ivec b) {
    int16_t x[8], y[8], high[8];
    memcpy(x, &a, BYTES);
    memcpy(y, &b, BYTES);
#pragma GCC unroll 1 /* as a loop, it becomes one instruction */
    for (int i = 0; i < 8; i++) high[i] = (int16_t)((x[i] * y[i]) >> 16);
    usvec low = (usvec)int16_wrapped_product(a, b);
    return (ivec)(((usvec)ints_load((const char *)high, BYTES) << 1) + (((low >> 14) + 1) >> 1));
}
PRIMITIVE ivec int16_where_larger(ivec v, ivec floor) {
    return (ivec)(((svec)v > (svec)floor) | ((svec)v < -(svec)floor)) & v;
}
PRIMITIVE ivec int16_shift(ivec v, int bits) { return (ivec)((svec)v >> bits); }
PRIMITIVE ivec int16_unsigned_shift(ivec v, int bits) { return (ivec)((usvec)v >> bits); }
PRIMITIVE ivec int16_where_nonzero(ivec test, ivec v) { return (ivec)((svec)test != 0) & v; }
PRIMITIVE vec vec_add_neighbours(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]} + (vec){a[1], a[3], b[1], b[3]}; }
PRIMITIVE int int16_any_negative(ivec v) { return ((v[0] | v[1] | v[2] | v[3]) & 0x80008000) != 0; }
PRIMITIVE vec vec_load_int16(const int16_t *p, int left) {
    return __builtin_convertvector(((ivec){p[0], p[1], p[2], p[3]}), vec);
}
PRIMITIVE void vec_store_int16(int16_t *p, vec v, int left) {
    ivec whole = __builtin_convertvector(v, ivec);
    for (int i = 0; i < 4; i++) p[i] = (int16_t)whole[i];
}

#endif

#define UNROLLED _Pragma("GCC unroll 16")

/* Whole numbers that fit an int16, each repeated over `size` bytes. */
PRIMITIVE void vec_store_repeated(char *p, vec v, int size) {
    typedef uint32_t words __attribute__((vector_size(BYTES)));
    typedef int32_t signed_words __attribute__((vector_size(BYTES)));
    words whole = (words)__builtin_convertvector(v, signed_words), twice = (whole & 0xFFFF) | whole << 16;
    UNROLLED for (int part = 0; part < size / 4; part++) {
        words spread;
        UNROLLED for (int i = 0; i < LANES; i++) spread[i] = twice[(part * LANES + i) / (size / 4)];
        memcpy(p + part * BYTES, &spread, BYTES);
    }
}

/* Each lane is the sum of `count` floats in a row. */
PRIMITIVE vec vec_load_sums(const float *p, int count) {
    vec parts[4];
    UNROLLED for (int part = 0; part < count; part++) parts[part] = vec_load(p + part * LANES, LANES);
    UNROLLED for (int left = count; left > 1; left /= 2) {
        UNROLLED for (int part = 0; part < left / 2; part++) {
            parts[part] = vec_add_neighbours(parts[2 * part], parts[2 * part + 1]);
        }
    }
    return parts[0];
}

/* Within each 16 bytes, transposes 16 / size vectors of as many pieces of `size` bytes (4, 8 or 16). */
PRIMITIVE void ints_transpose_tiles(ivec *in, int size, ivec *out) {
    if (size == 4) {
        ivec low01 = ints_low32(in[0], in[1]), high01 = ints_high32(in[0], in[1]);
        ivec low23 = ints_low32(in[2], in[3]), high23 = ints_high32(in[2], in[3]);
        in[0] = low01, in[1] = low23, in[2] = high01, in[3] = high23;
    }
    UNROLLED for (int i = 0; i < 16 / size; i++) {
        out[i] = size == 16 ? in[0] : i % 2 ? ints_high64(in[i - 1], in[i]) : ints_low64(in[i], in[i + 1]);
    }
}

/* A square of BYTES / size rows, each with as many pieces from `at`, transposed. */
PRIMITIVE void ints_transpose(const char *const *rows, int64_t at, int left, int size, ivec *out) {
    const int tile = 16 / size;
    ivec in[4], tiles[LANES / 4][4];
    vec square[LANES / 4], turned[LANES / 4];
    UNROLLED for (int group = 0; group < LANES / 4; group++) {
        UNROLLED for (int i = 0; i < tile; i++) in[i] = ints_load(rows[group * tile + i] + at, left);
        ints_transpose_tiles(in, size, tiles[group]);
    }
    UNROLLED for (int i = 0; i < tile; i++) {
        UNROLLED for (int group = 0; group < LANES / 4; group++) square[group] = (vec)tiles[group][i];
        vec_transpose(square, turned);
        UNROLLED for (int group = 0; group < LANES / 4; group++) out[group * tile + i] = (ivec)turned[group];
    }
}

/* The same for STRIP / size pieces of each row. The loads do a part of the work, and fewer straddle cache lines. */
PRIMITIVE void ints_transpose_strip(const char *const *rows, int64_t at, int left, int size, ivec *out) {
    const int tile = 16 / size;
    ivec in[4];
    UNROLLED for (int half = 0; half < STRIP / 16; half++, rows += 2 * tile) {
#if defined(X86)
        UNROLLED for (int i = 0; i < tile; i++) in[i] = ints_join_strips(rows[i] + at, rows[tile + i] + at, left);
#else
        UNROLLED for (int i = 0; i < tile; i++) in[i] = ints_load(rows[i] + at, left);
#endif
        ints_transpose_tiles(in, size, out + half * tile);
    }
#if defined(PYFMRT_AVX512)
    UNROLLED for (int i = 0; i < tile; i++) {
        ivec low = out[i], high = out[tile + i];
        out[i] = _mm512_shuffle_i32x4(low, high, 0x88), out[tile + i] = _mm512_shuffle_i32x4(low, high, 0xDD);
    }
#endif
}

#endif
