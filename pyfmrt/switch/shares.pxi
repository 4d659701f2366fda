# From a hedge's stored numbers to the old model's share in a score.

cdef double _complexity(bint selects, double rounds) noexcept nogil:
    """The log of how many ways there are to use the two models: one of them throughout, or one change over."""
    if not selects:
        return M_LN2
    cdef double share = 1 / (rounds - 1)
    return 2 * M_LN2 - log(share) - (1 - share) / share * log1p(-share)


cdef inline double hedge_rate(bint selects, int64_t horizon, double adapted) noexcept nogil:
    return sqrt(8 * _complexity(selects, horizon) / horizon) if horizon else adapted


cdef inline double old_weight(double rate, double lead) noexcept nogil:
    return 1 / (1 + exp(-rate * lead))


cdef inline double old_share(bint selects, double weight, int64_t rounds, uint64_t seed) noexcept nogil:
    """The draw depends on the seed and the round alone, so a replay makes the same one."""
    cdef double negligible = 1e-9  # a model with less weight is not scored
    if selects:
        return (mix64(mix64(rounds + 1) + seed) >> 11) < weight * 2.0**53
    return 0 if weight < negligible else 1 if weight > 1 - negligible else weight
