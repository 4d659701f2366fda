"""One learning step in plain NumPy and float64, from the formulas in docs/reference.md. The oracle of the kernels."""

import math

import numpy as np
from portable import PortableModel
from support import file_of


class Reference(PortableModel):
    """A copy of a model that holds all the ids of the rows that it will learn."""

    def __init__(self, model):
        super().__init__(file_of(model))
        self.optimizer = self.settings["optimizer"]
        if not self.header["has_state"]:
            return
        self.vector_sums, usage = None, self.rows("state")
        if self.optimizer.get("per_weight"):
            self.vector_sums, usage = self.split(usage, np.dtype("<f4"))
        self.factor_sums, self.linear_sums = usage[:, :8].copy().view("<f4").astype(np.float64).T

    def _step(self, gradient, total, rate, limit):
        """The change of a weight with an AdaGrad sum of its own, and that sum afterwards."""
        gradient = np.clip(gradient, -limit, limit)
        if self.optimizer["name"] == "sgd":
            return rate * gradient, total
        return rate * gradient / np.sqrt(total + gradient**2), total + gradient**2

    def _step_vectors(self, at, partners, slope, limit):
        rate, l2, partnered = self.optimizer["factor_rate"], self.optimizer["factor_l2"], np.abs(partners) > 1e-12
        if self.vector_sums is not None:
            gradient = partnered * (slope * partners + l2 * self.vectors[at])
            change, self.vector_sums[at] = self._step(gradient, self.vector_sums[at], rate, limit)
            self.vectors[at] -= change
            return
        gradient = slope * partners
        gradient *= limit / max(math.sqrt(np.mean(gradient**2)), limit)
        if self.optimizer["name"] == "adagrad":
            self.factor_sums[at] += np.mean(gradient**2)
            rate /= math.sqrt(self.factor_sums[at])
        self.vectors[at] -= partnered * (rate * gradient + min(rate * l2, 1) * self.vectors[at])

    def learn(self, row, label, weight=1.0):
        terms, norm = self.terms(row)
        linear_scale, pair_scale = self.scales(norm)
        raw = self.raw(row) - math.log(self.settings["negative_rate"])
        error = weight * ((1 / (1 + math.exp(-raw)) if self.settings["rules"]["link"] == "logistic" else raw) - label)
        limit, rate = 100 * max(weight, 1) * max(abs(label), 1), self.optimizer["learning_rate"]
        partners = np.zeros((len(terms), self.columns, self.k))
        for i, (f, _, _) in enumerate(terms):
            for j, (g, b, y) in enumerate(terms):
                partners[i, g] += (i != j) * y * self.vectors[b, f]
        eager = self.optimizer["name"] == "adagrad" and self.settings["rules"]["link"] != "identity"
        bias_rate = rate * (1 + eager * 30 / math.sqrt(self.totals["bias_sum"]))
        change, self.totals["bias_sum"] = self._step(error, self.totals["bias_sum"], bias_rate, limit)
        self.totals["bias"] -= change
        for i, (_, at, x) in enumerate(terms):
            if self.k:
                self._step_vectors(at, partners[i], error * pair_scale * x, limit)
            gradient = error * linear_scale * x + self.optimizer["l2"] * self.linear[at]
            change, self.linear_sums[at] = self._step(gradient, self.linear_sums[at], rate, limit)
            self.linear[at] -= change
