"""The weights of the old and the new model: FESL-c and FESL-s of Hou, Zhang and Zhou (2017).

With a horizon, the rate and the share are the paper's. Without one, the rate follows from the losses
so far as in AdaHedge (de Rooij, van Erven, Grünwald and Koolen, 2014), whatever their scale.
"""

cimport cython
from libc.math cimport M_LN2, exp, fabs, log, log1p, sqrt
from libc.stdint cimport int64_t, uint64_t

from pyfmrt.table._index cimport mix64

include "shares.pxi"

cdef double SELECT_EAGERNESS = 4 * M_LN2  # the rate times the gap; a change over has to outweigh the share
cdef double MAX_FACTOR = 1e100  # of a rate or a difference in loss, so that their products stay finite


cdef inline double _log_sum(double a, double b) noexcept nogil:
    return max(a, b) + log1p(exp(-fabs(a - b)))


@cython.final
@cython.auto_pickle(False)
cdef class Hedge:
    def __cinit__(
        self, bint selects, int64_t horizon, uint64_t seed, int64_t rounds=0, double lead=0, double rate=0, double gap=0
    ):
        self.selects, self.horizon, self._seed = selects, horizon, seed
        self.rounds, self.lead, self.gap = rounds, lead, gap
        self.rate = hedge_rate(selects, horizon, rate)
        self._settle()

    cdef void _settle(self) noexcept nogil:
        self.weight = old_weight(self.rate, self.lead)
        self.share = old_share(self.selects, self.weight, self.rounds, self._seed)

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
