"""One learning step in plain NumPy and float64, from the formulas in docs/reference.md. The oracle of the kernels."""

import math

import numpy as np
from portable import PortableModel, spread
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
        if self.optimizer.get("adaptive_l2"):
            self._read_previous(*self.split(usage, np.dtype("<f4")))
            self.factor_sums, self.linear_sums = np.ones((2, len(usage)))
            return
        self.factor_sums, self.linear_sums = usage[:, :8].copy().view("<f4").astype(np.float64).T

    def _read_previous(self, vectors, usage):
        """All weights as they were before the last row."""
        moved = usage[:, :4].copy().view("<u4")[:, 0] == self.totals["rows"]
        self.previous_vectors = np.where(moved[:, None, None], vectors, self.vectors)
        self.previous_linear = np.where(moved, usage[:, 4:8].copy().view("<f4")[:, 0], self.linear)

    def _tune_l2(self, terms, partners, error, scales, limit):
        """The strengths for the bias, the linear weights and the factors, after their step."""
        l2, linear_slope, factor_slopes = self.totals["penalties"], 0, np.zeros(self.k)
        for (_, at, x), partner in zip(terms, partners, strict=True):
            linear_slope += error * scales[0] * x * self.previous_linear[at]
            factor_slopes += error * scales[1] * x * partner[0] * self.previous_vectors[at, 0]
        for name, slope in [
            ("bias", error * l2["previous_bias"]),
            ("linear", linear_slope),
            ("factors", factor_slopes),
        ]:
            rate = self.optimizer["factor_rate" if name == "factors" else "learning_rate"]
            l2[name] = np.clip(l2[name] + rate**2 * np.clip(slope, -limit, limit), 0, min(1000, 1 / rate))
        l2["previous_bias"] = self.totals["bias"]
        self.previous_vectors, self.previous_linear = self.vectors.copy(), self.linear.copy()
        return l2["bias"], l2["linear"], l2["factors"]

    def _step(self, gradient, total, rate, limit):
        """The change of a weight with an AdaGrad sum of its own, and that sum afterwards."""
        gradient = np.clip(gradient, -limit, limit)
        if self.optimizer["name"] == "sgd":
            return rate * gradient, total
        return rate * gradient / np.sqrt(total + gradient**2), total + gradient**2

    def _step_vectors(self, at, partners, slope, limit, l2):
        rate, partnered = self.optimizer["factor_rate"], np.abs(partners) > 1e-12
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
        self.vectors[at] -= partnered * (rate * gradient + np.minimum(rate * l2, 1) * self.vectors[at])

    def learn(self, row, label, weight=1.0):
        terms, norm = self.terms(row)
        linear_scale, pair_scale = self.scales(norm)
        raw = self.raw(row) - math.log(self.settings["negative_rate"])
        error = weight * (
            ((1 + math.tanh(raw / 2)) / 2 if self.settings["rules"]["link"] == "logistic" else raw) - label
        )
        limit, rate = 100 * max(weight, 1) * max(abs(label), 1), self.optimizer["learning_rate"]
        stored, most = self.totals["pair_scale"], 2 * (1 if self.field_aware else 0.3) / max(len(terms), 1)
        if most < stored < 1 and not self.settings["rules"]["pair_norm_power"]:
            pair_scale *= most / stored
        partners = np.zeros((len(terms), self.columns, self.k))
        for i, (f, _, _) in enumerate(terms):
            for j, (g, b, y) in enumerate(terms):
                partners[i, g] += (i != j) * y * self.vectors[b, f]
        bias_l2, l2, factor_l2 = 0, self.optimizer["l2"], self.optimizer["factor_l2"]
        if self.optimizer.get("adaptive_l2"):
            bias_l2, l2, factor_l2 = self._tune_l2(terms, partners, error, (linear_scale, pair_scale), limit)
        elif self.vector_sums is None and self.optimizer["factor_rate"] * factor_l2 < 1e-4:
            factor_l2 *= 16 * (spread(self.totals["rows"] + 1) >> 60 == 0)
        eager = self.optimizer["name"] == "adagrad" and self.settings["rules"]["link"] != "identity"
        bias_rate = rate * (1 + eager * 30 / math.sqrt(self.totals["bias_sum"]))
        gradient = error + bias_l2 * self.totals["bias"]
        change, self.totals["bias_sum"] = self._step(gradient, self.totals["bias_sum"], bias_rate, limit)
        self.totals["bias"] -= change
        for i, (_, at, x) in enumerate(terms):
            if self.k:
                self._step_vectors(at, partners[i], error * pair_scale * x, limit, factor_l2)
            gradient = error * linear_scale * x + l2 * self.linear[at]
            change, self.linear_sums[at] = self._step(gradient, self.linear_sums[at], rate, limit)
            self.linear[at] -= change
