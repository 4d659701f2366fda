"""One learning step in plain NumPy and float64, from the formulas in docs/reference.md. The oracle of the kernels."""

import math

import numpy as np

from support.helpers import file_of
from support.portable import PortableModel, mix64


class Reference(PortableModel):
    """A copy of a model that holds all the ids of the rows that it will learn."""

    def __init__(self, model):
        super().__init__(file_of(model))
        self.optimizer = self.settings["optimizer"]
        if not self.header["has_state"]:
            return
        self.vector_sums, usage = None, self.rows("state")
        self.has_moments = self.optimizer["name"] in ("adam", "dp-adam")
        if self.network:
            self.network_state = np.frombuffer(self.totals["network"]["state"], "<f4").astype(np.float64)
        if self.has_moments:
            means, usage = self.split(usage, np.dtype("<f4"))
            squares, usage = self.split(usage, np.dtype("<f4"))
            self.vector_moments = np.stack([means, squares], axis=1)
        if self.optimizer.get("per_weight"):
            self.vector_sums, usage = self.split(usage, np.dtype("<f4"))
        if self.optimizer.get("adaptive_l2"):
            self._read_previous(*self.split(usage, np.dtype("<f4")))
            self.factor_sums, self.linear_sums = np.ones((2, len(usage)))
            return
        self.factor_sums, self.linear_sums = usage[:, :8].copy().view("<f4").astype(np.float64).T

    def gradient(self, row):
        """The slopes of the raw score: by each term's vectors, and by each block of the network's weights."""
        terms, norm = self.terms(row)
        linear_scale, pair_scale = self.scales(norm)
        slopes, by_block = self._partners(terms) * pair_scale * self._damping(terms), {}
        if not self.network:
            return slopes, by_block
        blocks, sums = self.blocks(self.weights), self.layers(terms, linear_scale)[0]
        gates = [np.where(total > 0, 1, leak) for total, leak in zip(sums, self.network["leaks"], strict=True)]
        by_block[0], slope = (sums[-1] * gates[-1])[None], blocks[0][0]
        for layer in reversed(range(len(sums))):
            slope = slope * gates[layer]
            by_block[2 * layer + 1] = slope[None]
            if layer:
                by_block[2 * layer] = np.outer(sums[layer - 1] * gates[layer - 1], slope)
                slope = blocks[2 * layer] @ slope
        for i, (f, at, x) in enumerate(terms):
            by_block[16 + f] = by_block.get(16 + f, 0) + np.outer(linear_scale * x * self.vectors[at, 0], slope)
            slopes[i, 0] += linear_scale * blocks[16 + f] @ slope
        return slopes, by_block

    def _partners(self, terms):
        partners = np.zeros((len(terms), self.columns, self.k))
        for i, (f, _, _) in enumerate(terms):
            for j, (g, b, y) in enumerate(terms):
                partners[i, self.column(g)] += (i != j and self.are_paired(f, g)) * y * self.vectors[b, self.column(f)]
        return partners

    def _damping(self, terms):
        stored, most = self.totals["pair_scale"], 2 * (1 if self.field_aware else 0.3) / max(len(terms), 1)
        damped = most < stored < 1 and not self.settings["rules"]["pair_norm_power"]
        return most / stored if damped and "epsilon" not in self.optimizer else 1

    def _adam(self, gradient, moments, rate, limit):
        """The change of weights whose means and squares are `moments`, which are moved. NaN means no gradient."""
        steps, used = self.totals["rows"] + 1, ~np.isnan(gradient)
        gradient = np.clip(np.nan_to_num(gradient), -limit, limit)
        moments[0] += used * 0.1 * (gradient - moments[0])
        moments[1] += used * 0.001 * (gradient**2 - moments[1])
        rate *= math.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        return used * rate * moments[0] / np.sqrt(moments[1] + 1e-16)

    def _step_network(self, by_block, error, limit):
        blocks, rate = self.blocks(self.weights), self.optimizer["network_rate"]
        for number, slopes in by_block.items():
            if self.has_moments:
                moments = [self.blocks(plane)[number] for plane in np.split(self.network_state, 2)]
                blocks[number] -= self._adam(np.where(slopes == 0, np.nan, error * slopes), moments, rate, limit)
                continue
            gradient = error * slopes * limit / max(np.linalg.norm(error * slopes), limit)
            self.network_state[number] += (self.optimizer["name"] == "adagrad") * np.sum(gradient**2)
            blocks[number] -= rate * gradient / math.sqrt(self.network_state[number])

    def _read_previous(self, vectors, usage):
        """All weights as they were before the last row."""
        moved = usage[:, :4].copy().view("<u4")[:, 0] == self.totals["rows"]
        self.previous_vectors = np.where(moved[:, None, None], vectors, self.vectors)
        self.previous_linear = np.where(moved, usage[:, 4:8].copy().view("<f4")[:, 0], self.linear)

    def _tune_l2(self, terms, partners, error, linear_scale, limit):
        """The strengths for the bias, the linear weights and the factors, after their step."""
        l2, linear_slope, factor_slopes = self.totals["penalties"], 0, np.zeros(self.k)
        for (_, at, x), partner in zip(terms, partners, strict=True):
            linear_slope += error * linear_scale * x * self.previous_linear[at]
            factor_slopes += error * x * partner[0] * self.previous_vectors[at, 0]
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
        if self.has_moments:
            gradient = np.where(partnered, slope * partners + l2 * self.vectors[at], np.nan)
            self.vectors[at] -= self._adam(gradient, self.vector_moments[at], rate, limit)
            return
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
        linear_scale = self.scales(norm)[0]
        raw = self.raw(row) - math.log(self.settings["negative_rate"])
        error = weight * (
            ((1 + math.tanh(raw / 2)) / 2 if self.settings["rules"]["link"] == "logistic" else raw) - label
        )
        limit, rate = 100 * max(weight, 1) * max(abs(label), 1), self.optimizer["learning_rate"]
        partners, by_block = self.gradient(row)
        if self.network:
            self._step_network(by_block, error, limit)
        bias_l2, l2, factor_l2 = 0, self.optimizer["l2"], self.optimizer["factor_l2"]
        if self.optimizer.get("adaptive_l2"):
            bias_l2, l2, factor_l2 = self._tune_l2(terms, partners, error, linear_scale, limit)
        elif self.vector_sums is None and not self.has_moments and self.optimizer["factor_rate"] * factor_l2 < 1e-4:
            factor_l2 *= 16 * (mix64(self.totals["rows"] + 1) >> 60 == 0)
        eager = self.optimizer["name"] == "adagrad" and self.settings["rules"]["link"] != "identity"
        bias_rate = rate * (1 + eager * 30 / math.sqrt(self.totals["bias_sum"]))
        gradient = error + bias_l2 * self.totals["bias"]
        if self.has_moments:
            change = self._adam(gradient, self.totals["bias_moments"], rate, limit)
        else:
            change, self.totals["bias_sum"] = self._step(gradient, self.totals["bias_sum"], bias_rate, limit)
        self.totals["bias"] -= change
        for i, (_, at, x) in enumerate(terms):
            if self.k:
                self._step_vectors(at, partners[i], error * x, limit, factor_l2)
            gradient = error * linear_scale * x + l2 * self.linear[at]
            if self.has_moments:
                moments = [self.factor_sums[at], self.linear_sums[at]]
                change = self._adam(gradient, moments, rate, limit)
                self.factor_sums[at], self.linear_sums[at] = moments
            else:
                change, self.linear_sums[at] = self._step(gradient, self.linear_sums[at], rate, limit)
            self.linear[at] -= change
