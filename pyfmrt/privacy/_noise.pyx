"""Gaussian noise from random bits, by Marsaglia and Tsang's ziggurat.

It is rounded to whole numbers before it meets a sum, so the low bits of the result cannot give the sum away.
"""

from libc.math cimport M_PI, copysign, erfc, exp, fabs, llrint, log, sqrt
from libc.stdint cimport int64_t, uint64_t


cdef enum:
    LAYERS = 256
    SPARE_WORDS = 64  # a draw starts only with this many in hand, so that running out favours no value

cdef double TAIL = 3.6541528853610088  # where the lowest layer's rectangle ends
cdef double _edges[LAYERS + 1]
cdef double _heights[LAYERS + 1]


cdef void _stack_layers() noexcept:
    cdef double area = TAIL * exp(-TAIL * TAIL / 2) + sqrt(M_PI / 2) * erfc(TAIL / sqrt(2))
    cdef int i
    _edges[1], _heights[1] = TAIL, exp(-TAIL * TAIL / 2)
    _edges[0] = area / _heights[1]
    for i in range(2, LAYERS):
        _heights[i] = _heights[i - 1] + area / _edges[i - 1]
        _edges[i] = sqrt(-2 * log(_heights[i]))
    _edges[LAYERS], _heights[LAYERS] = 0, 1


_stack_layers()


cdef inline double _uniform(uint64_t word) noexcept nogil:
    """Above 0, up to 1."""
    return (<double>word + 1) / 18446744073709551616.0


cdef bint _settle(double* draw, int layer, const uint64_t** at, const uint64_t* end) noexcept nogil:
    """For the one draw in 70 that lies outside its layer's rectangle. False if it is rejected."""
    cdef double beyond, height
    if layer:
        height = _heights[layer] + _uniform(at[0][0]) * (_heights[layer + 1] - _heights[layer])
        at[0] += 1
        return height < exp(-draw[0] * draw[0] / 2)
    while at[0] + 2 <= end:
        beyond, height = -log(_uniform(at[0][0])) / TAIL, -log(_uniform(at[0][1]))
        at[0] += 2
        if 2 * height > beyond * beyond:
            draw[0] = copysign(TAIL + beyond, draw[0])
            return True
    return False


def add_noise(const int64_t[::1] sums, double deviation, const uint64_t[::1] words, float[::1] out) -> int:
    """Fills `out` from its start with sums plus noise, until the random words run low. Returns how far it came."""
    cdef int64_t done = 0, count = min(sums.shape[0], out.shape[0])
    cdef int layer
    cdef double draw
    if words.shape[0] <= SPARE_WORDS or not 0 < deviation < 1e16:
        raise ValueError("the noise needs more random words, and a deviation that whole numbers can hold")
    cdef const uint64_t* at = &words[0]
    cdef const uint64_t* end = at + words.shape[0]
    with nogil:
        while done < count and at + SPARE_WORDS < end:
            layer = at[0] & (LAYERS - 1)
            draw = (<double>(<int64_t>at[0] >> 8) + 0.5) / 36028797018963968.0 * _edges[layer]  # 2^55
            at += 1
            if fabs(draw) < _edges[layer + 1] or _settle(&draw, layer, &at, end):
                out[done] = <float>(sums[done] + llrint(draw * deviation))
                done += 1
    return done
