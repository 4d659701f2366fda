# XXH64, from its specification. The tests compare it with the xxhash library.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from pyfmrt.util._platform cimport unlikely


cdef extern from *:
    const uint64_t PRIME_1 "0x9E3779B185EBCA87ULL"
    const uint64_t PRIME_2 "0xC2B2AE3D27D4EB4FULL"
    const uint64_t PRIME_3 "0x165667B19E3779F9ULL"
    const uint64_t PRIME_4 "0x85EBCA77C2B2AE63ULL"
    const uint64_t PRIME_5 "0x27D4EB2F165667C5ULL"


cdef inline uint64_t _rotate(uint64_t x, int bits) noexcept nogil:
    return (x << bits) | (x >> (64 - bits))


cdef inline uint64_t _round(uint64_t total, uint64_t word) noexcept nogil:
    return _rotate(total + word * PRIME_2, 31) * PRIME_1


cdef inline uint64_t _word(const char* text) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, text, 8)
    return word


cdef inline uint64_t _stripes(const char* text, Py_ssize_t count, uint64_t seed) noexcept nogil:
    cdef uint64_t lanes[4]
    cdef Py_ssize_t stripe, i
    lanes[0], lanes[1], lanes[2], lanes[3] = seed + PRIME_1 + PRIME_2, seed + PRIME_2, seed, seed - PRIME_1
    for stripe in range(count):
        for i in range(4):
            lanes[i] = _round(lanes[i], _word(text + 32 * stripe + 8 * i))
    cdef uint64_t h = _rotate(lanes[0], 1) + _rotate(lanes[1], 7) + _rotate(lanes[2], 12) + _rotate(lanes[3], 18)
    for i in range(4):
        h = (h ^ _round(0, lanes[i])) * PRIME_1 + PRIME_4
    return h


cdef inline uint64_t _with_word(uint64_t h, const char* text) noexcept nogil:
    return _rotate(h ^ _round(0, _word(text)), 27) * PRIME_1 + PRIME_4


cdef inline uint64_t xxh64(const char* text, Py_ssize_t size, uint64_t seed) noexcept nogil:
    cdef uint64_t h = seed + PRIME_5
    cdef const char* end = text + size
    cdef uint32_t half
    if unlikely(size >= 32):
        h, text = _stripes(text, size >> 5, seed), text + (size & ~31)
    h += <uint64_t>size
    if size & 16:
        h, text = _with_word(_with_word(h, text), text + 8), text + 16
    if size & 8:
        h, text = _with_word(h, text), text + 8
    if size & 7:
        if size & 4:
            memcpy(&half, text, 4)
            h, text = _rotate(h ^ (half * PRIME_1), 23) * PRIME_2 + PRIME_3, text + 4
        while text < end:
            h, text = _rotate(h ^ (<unsigned char>text[0] * PRIME_5), 11) * PRIME_1, text + 1
    h = (h ^ (h >> 33)) * PRIME_2
    h = (h ^ (h >> 29)) * PRIME_3
    return h ^ (h >> 32)
