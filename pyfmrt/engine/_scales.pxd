# Running scales of values and labels, so that numbers need no scaling (after Ross, Mineiro and Langford 2013).
#
# Weights stay in the units of the raw numbers, so scoring knows nothing of this. Only steps are taken as if a feature's
# values had a root mean square of 1.

from libc.math cimport fabs, sqrtf
from libc.stdint cimport int64_t

from pyfmrt.kernels._types cimport Scale


cdef enum:
    FEW_VALUES = 16  # too few to show that small values stay small
    SETTLED = 100


cdef inline float size_of(const Scale* scale) noexcept nogil:
    return sqrtf(scale.mean_square) if scale.count >= FEW_VALUES or scale.mean_square > 1 else 1


cdef inline float observe(Scale* scale, double value, double window) noexcept nogil:
    """Takes one more value, and returns the new size. But for the first few, one value can change it little."""
    cdef double square = max(1e-30, min(value * value, 1e31)), mean = scale.mean_square
    if scale.count == 0 or scale.count == 1 and square < 1e-12 * mean:
        mean = square
    else:
        mean = min(
            mean + (square - mean) * max(3 / (scale.count + 3.0), 1 / window),
            mean * (16 if scale.count < FEW_VALUES else 2),
        )
    scale.mean_square, scale.count = max(mean, 1e-30), min(scale.count + 1, 3 * window)
    return size_of(scale)


cdef inline float follow_values(Scale* scale, float size, double window) noexcept nogil:
    """What multiplies a feature's weights: at first they follow its scale, and later only a leap, as of a new unit."""
    cdef float before = scale.reference
    if before == 0:
        scale.reference = size if scale.count >= SETTLED else 0
    elif scale.count <= FEW_VALUES or size > 4 * before:
        scale.reference = size
        return before / size
    else:
        scale.reference = min(size, before + (size - before) / window)
    return 1


cdef inline float follow_labels(Scale* scale, double spread, int64_t rows, double window) noexcept nogil:
    """Takes a label's distance from the bias, and returns what multiplies the pair terms."""
    cdef float size, before = scale.reference
    cdef double most = 1e31
    spread = max(-2e15, min(spread, 2e15))  # as two labels can differ. More is a bias that has diverged
    if scale.count:
        most = 4 * scale.mean_square
        observe(scale, spread, window)
    elif fabs(spread) < 1e-15:  # all labels so far are alike
        return 1
    else:
        scale.count = min(max(rows - 1, 1), window) if before else 1
        scale.mean_square = max(spread * spread / scale.count, 1e-30)
    scale.mean_square = max(scale.mean_square, min(spread * spread / 9, most))  # so rare, large labels act as clicks do
    size = sqrtf(scale.mean_square)
    if before == 0 or scale.count > FEW_VALUES and before / 4 < size < 4 * before:
        return 1
    scale.reference = size
    return size / before
