# The rule `compress_values`.

cdef inline float _compressed(float value) noexcept nogil:
    return value if fabs(value) <= 1 else copysign(1 + log(fabs(value)) / 4, value)
