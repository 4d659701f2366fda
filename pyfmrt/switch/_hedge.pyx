"""The weights of the old and the new model: FESL-c and FESL-s of Hou, Zhang and Zhou (2017).

With a horizon, the rate and the share are the paper's. Without one, the rate follows from the losses
so far as in AdaHedge (de Rooij, van Erven, Grünwald and Koolen, 2014), whatever their scale.
"""

cimport cython
from libc.math cimport M_LN2, exp, fabs, log, log1p, sqrt
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.table._index cimport mix64

cdef double NEGLIGIBLE = 1e-9  # a model with less weight is not scored
cdef double SELECT_EAGERNESS = 4 * M_LN2  # the rate times the gap; a change over has to outweigh the share
cdef double MAX_FACTOR = 1e100  # of a rate or a difference in loss, so that their products stay finite


cdef inline double _log_sum(double a, double b) noexcept nogil:
    return max(a, b) + log1p(exp(-fabs(a - b)))


cdef double _complexity(bint selects, double rounds) noexcept nogil:
    """The log of how many ways there are to use the two models: one of them throughout, or one change over."""
    if not selects:
        return M_LN2
    cdef double share = 1 / (rounds - 1)
    return 2 * M_LN2 - log(share) - (1 - share) / share * log1p(-share)


@cython.final
@cython.auto_pickle(False)
cdef class Hedge:
    def __cinit__(
        self, bint selects, int64_t horizon, uint64_t seed, int64_t rounds=0, double lead=0, double rate=0, double gap=0
    ):
        self.selects, self.horizon, self._seed = selects, horizon, seed
        self.rounds, self.lead, self.gap = rounds, lead, gap
        self.rate = sqrt(8 * _complexity(selects, horizon) / horizon) if horizon else rate
        self._settle()

    cdef void _settle(self) noexcept nogil:
        """The draw depends on the seed and the round alone, so a replay makes the same one."""
        cdef double weight = 1 / (1 + exp(-self.rate * self.lead))
        self.weight = weight
        if self.selects:
            self.share = (mix64(mix64(self.rounds + 1) + self._seed) >> 11) < weight * 2.0**53
        else:
            self.share = 0 if weight < NEGLIGIBLE else 1 if weight > 1 - NEGLIGIBLE else weight

    cdef void observe(self, double old_loss, double new_loss) noexcept nogil:
        cdef double excess = max(-MAX_FACTOR, min(new_loss - old_loss, MAX_FACTOR))
        cdef double odds = self.rate * self.lead, mix_loss = min(excess, 0), rate, share
        self.rounds += 1
        if not self.horizon:  # both losses are taken less the old model's
            if self.rate:
                mix_loss = (_log_sum(odds, 0) - _log_sum(odds, -self.rate * excess)) / self.rate
            self.gap += max(0, min((1 - self.weight) * excess - mix_loss, fabs(excess)))
            if self.gap:
                rate = max(1 / MAX_FACTOR, min((SELECT_EAGERNESS if self.selects else M_LN2) / self.gap, MAX_FACTOR))
                self.rate = min(rate, self.rate) if self.rate else rate
        self.lead += excess
        if self.selects and self.rate:
            share = 1.0 / (self.horizon - 1) if self.horizon else 1 / (self.rounds + 1.0) ** 2
            odds = self.rate * self.lead
            self.lead = (
                log(share / 2 + (1 - share) / (1 + exp(-odds))) - log(share / 2 + (1 - share) / (1 + exp(odds)))
            ) / self.rate
        self._settle()

    def update(self, double old_loss, double new_loss) -> None:
        self.observe(old_loss, new_loss)
