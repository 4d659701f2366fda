"""One learning step in plain NumPy and float64, from docs/background/learning.md. The oracle of the kernels."""

import math

import numpy as np

from support.helpers import file_of
from support.portable import PortableModel, mix64

LIMIT = 100


def _size(square, count):
    return math.sqrt(square) if count >= 16 or square > 1 else 1


def _observed(square, count, value, window):
    """The mean square and the count of a scale, after one more value."""
    own = max(value**2, 1e-30)
    if count == 0 or (count == 1 and own < 1e-12 * square):
        return own, count + 1
    return min(
        square + (own - square) * max(3 / (count + 3), 1 / window), square * (16 if count < 16 else 2)
    ), count + 1


class Reference(PortableModel):
    """A copy of a model that holds all the ids of the rows that it will learn, and is too young for bounds."""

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
            previous, usage = self.split(usage, np.dtype("<f4"))
            self._read_previous(previous, usage)
        sums = np.ones((len(usage), 2)) if self.optimizer.get("adaptive_l2") else usage[:, :8].copy().view("<f4")
        self.factor_sums, self.linear_sums = sums.astype(np.float64).T
        self.uses = usage[:, 8:16].copy().view("<u8")[:, 0]
        self.value_scales = usage[:, 24:36].copy().view("<f4").astype(np.float64)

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
        stored = self.totals["pair_scale"] / (self.totals["running"]["labels"]["reference"] or 1)
        most = 2 * (1 if self.field_aware else 0.3) / max(len(terms), 1)
        damped = most < stored < 1 and not self.settings["rules"]["pair_norm_power"]
        return most / stored if damped and "epsilon" not in self.optimizer else 1

    def _change(self, gradient, deviation, state, rate):
        """The change of weights that each have a sum or two moments in `state`, which is moved. NaN is no gradient."""
        used = ~np.isnan(gradient)
        gradient, square = np.clip(np.nan_to_num(gradient), -LIMIT, LIMIT), np.minimum(deviation**2, LIMIT**2)
        if self.has_moments:
            state[0] += used * 0.1 * (gradient - state[0])
            state[1] += used * 0.001 * (square - state[1])
            return used * rate * state[0] / np.sqrt(state[1] + 0.001 * state[0] ** 2 + 1e-16)
        if self.optimizer["name"] == "adagrad":
            state[0] += square
            return rate * gradient / np.sqrt(state[0])
        return rate * gradient

    def _step_network(self, by_block, error, deviation, label_scale, rate):
        blocks = self.blocks(self.weights)
        for number, slopes in by_block.items():
            unit = label_scale if number == 0 else 1
            slopes = slopes * unit
            if self.has_moments:
                moments = [self.blocks(plane)[number] for plane in np.split(self.network_state, 2)]
                gradient = np.where(slopes == 0, np.nan, error * slopes)
                blocks[number] -= unit * self._change(gradient, deviation * slopes, moments, rate)
                continue
            gradient = error * slopes * LIMIT / max(np.linalg.norm(error * slopes), LIMIT)
            square = min(np.sum((deviation * slopes) ** 2), LIMIT**2)
            self.network_state[number] += (self.optimizer["name"] == "adagrad") * square
            blocks[number] -= unit * rate * gradient / math.sqrt(self.network_state[number])

    def _read_previous(self, vectors, usage):
        """All weights as they were before the last row."""
        self.moved = moved = usage[:, :4].copy().view("<u4")[:, 0] == self.totals["rows"]
        self.previous_vectors = np.where(moved[:, None, None], vectors, self.vectors)
        self.previous_linear = np.where(moved, usage[:, 4:8].copy().view("<f4")[:, 0], self.linear)

    def _tune_l2(self, terms, partners, bias_error, error, linear_scale, slowed):
        """The strengths for the bias, the linear weights and the factors, after their step."""
        l2, linear_slope, factor_slopes = self.totals["penalties"], 0, np.zeros(self.k)
        for (_, at, x), partner in zip(terms, partners, strict=True):
            linear_slope += error * linear_scale * x * self.previous_linear[at]
            factor_slopes += error * x * partner[0] * self.previous_vectors[at, 0]
        for name, slope in [
            ("bias", bias_error * l2["previous_bias"]),
            ("linear", linear_slope),
            ("factors", factor_slopes),
        ]:
            rate = slowed * self.optimizer["factor_rate" if name == "factors" else "learning_rate"]
            l2[name] = np.clip(l2[name] + rate**2 * np.clip(slope, -LIMIT, LIMIT), 0, min(1000, 1 / rate))
        l2["previous_bias"] = self.totals["bias"]
        self.previous_vectors, self.previous_linear = self.vectors.copy(), self.linear.copy()
        self.moved = np.isin(np.arange(len(self.moved)), [at for _, at, _ in terms])
        return l2["bias"], l2["linear"], l2["factors"]

    def _step_vectors(self, at, partners, slope, deviation, unit, rate, l2):
        """`slope` and `deviation` are for the value in units of its scale."""
        partnered, vectors = np.abs(partners) > 1e-12, self.vectors[at]
        penalized = vectors * (np.abs(vectors) > (0 if np.ndim(l2) else 0.02 * unit))
        if self.has_moments or self.vector_sums is not None:
            state = self.vector_moments[at] if self.has_moments else self.vector_sums[at][None]
            gradient = np.where(partnered, slope * partners + l2 * penalized / unit, np.nan)
            vectors -= unit * self._change(gradient, deviation * partners, state, rate)
            return
        gradient = slope * partners
        gradient *= LIMIT / max(math.sqrt(np.mean(gradient**2)), LIMIT)
        if self.optimizer["name"] == "adagrad":
            self.factor_sums[at] += min(np.mean((deviation * partners) ** 2), LIMIT**2)
            rate /= math.sqrt(self.factor_sums[at])
        vectors -= partnered * (rate * gradient * unit + np.minimum(rate * l2, 1) * penalized)

    def _follow_scales(self, terms):
        """Each term's unit, and the share of its weight that the row keeps."""
        units, largest, repeats = [], 8, 0
        for i, (_, at, x) in enumerate(terms):
            square, reference, count = self.value_scales[at]
            repeats = repeats + 1 if i and at == terms[i - 1][1] else 1
            largest = max(largest, 2 * repeats)
            if x == 1 and count == 0:
                units.append(1)
                continue
            if count == 0 and reference:
                square, count = 1, int(self.uses[at])
            largest = max(largest, abs(x) / _size(square, count) if count else 0)
            square, count = _observed(square, count, x, 1e4)
            size = _size(square, count)
            if reference and (count <= 16 or size > 4 * reference):
                self.vectors[at] *= reference / size
                self.linear[at] *= reference / size
                if self.optimizer.get("adaptive_l2") and not self.moved[at]:
                    self.previous_vectors[at], self.previous_linear[at] = self.vectors[at], self.linear[at]
                reference = size
            self.value_scales[at] = square, reference, count
            units.append(1 / size)
        return units, (8 / largest) ** 2

    def _weighted(self, weight, error, variance):
        running = self.totals["running"]
        window, dispersion = self._window(), running["dispersion"]
        limit = min(4 * math.sqrt(window), 30)
        own = min(weight / dispersion, limit / max(abs(error), 1e-300), limit**2 / max(variance, 1e-300))
        excess = own * (own * error**2 - variance) if weight > 1 else -weight * variance * (1 - 1 / dispersion)
        running["dispersion"] = max(1, dispersion * (1 + np.clip(excess / window, -0.5, max(16 / window**2, 0.25))))
        return own

    def _window(self):
        return max(1, min(self.totals["running"]["information"] / 4, 2000))

    def _loss(self, raw, label, weight):
        """The gradient, its centred form, its deviation, the curvature, and the labels' scale. Moves the bias."""
        totals, running, rows = self.totals, self.totals["running"], self.totals["rows"] + 1
        known, scale, moves = running["information"], 1, self.optimizer["learning_rate"] > 0
        if self.settings["rules"]["link"] == "logistic":
            score = (1 + math.tanh(raw / 2)) / 2
            error, variance = score - label, score * (1 - score)
            weight = self._weighted(weight, error, variance)
            curvature, share = weight * variance, min(10 * running["variance"], 1) ** 2
            expected = curvature * min(weight, 1)
            odds = (known + 2 * weight * label * (1 - score)) / (known + 2 * weight * score * (1 - label))
            totals["bias"] += moves * math.log(odds)
            gained = weight * label * (1 - label) + min(weight, 2) * error**2
            running["variance"] += (variance - running["variance"]) * max(3 / (rows + 2), 1e-4)
        else:
            labels = running["labels"]
            square, count = _observed(labels["mean_square"], labels["count"], label - totals["bias"], 1e5)
            square = max(square, min((label - totals["bias"]) ** 2 / 9, 4 * labels["mean_square"]))
            scale, reference = math.sqrt(square), labels["reference"]
            labels.update(mean_square=square, count=count)
            if reference and (count <= 16 or not reference / 4 < scale < 4 * reference):
                totals["pair_scale"] *= scale / reference
                labels["reference"] = scale
            error = np.clip((raw - label) / scale, -6, 6)
            running["variance"] += min(weight, 1) * (error**2 - running["variance"]) * 3 / (rows + 2)
            gained = curvature = weight = self._weighted(weight, error, running["variance"])
            share, expected = 0, weight * min(weight, 1) * running["variance"]
            totals["bias"] -= moves * error * scale * min(2 * weight / (known + weight), 1)
        if expected < 0.125:
            expected = 0.125 * (self.has_moments or (mix64(mix64(rows)) >> 11) * 0.125 < expected * 2**53)
        square = share * (weight * error) ** 2 + (1 - share) * (expected + max((weight * error) ** 2 - 9, 0))
        returned = running["carried_error"] * min(curvature / self._window(), 1)
        running["carried_error"] += weight * error - returned
        running["information"] += gained
        return weight * error, weight * error - returned, math.sqrt(square), curvature, scale

    def _rate_scale(self, gain):
        steps = self.totals["rows"] + 1
        if self.has_moments:
            return math.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        return 1 / max(gain, 1) if self.optimizer["name"] == "sgd" else 1

    def learn(self, row, label, weight=1.0):
        options, totals, (terms, norm) = self.optimizer, self.totals, self.terms(row)
        linear_scale, damping = self.scales(norm)[0], self._damping(terms)
        raw = self.raw(row) - math.log(self.settings["negative_rate"])
        units, share = self._follow_scales(terms)
        error, centred, deviation, curvature, scale = self._loss(raw, label, weight * share)
        self._damping = lambda _: damping  # as it was before the labels' scale moved
        partners, by_block = self.gradient(row)
        del self._damping
        slowed = self._rate_scale(curvature * options["learning_rate"] * (1 + len(terms) * linear_scale**2))
        rate, factor_rate = slowed * options["learning_rate"], slowed * options["factor_rate"]
        if self.network:
            self._step_network(by_block, centred / scale, deviation / scale, scale, slowed * options["network_rate"])
        binary = self.settings["rules"]["link"] != "identity"
        l2_scale = math.sqrt(min(10 * totals["running"]["variance"], 1)) if binary else 1
        bias_l2, l2, factor_l2 = 0, options["l2"] * l2_scale, options["factor_l2"] * l2_scale
        if options.get("adaptive_l2"):
            bias_l2, l2, factor_l2 = self._tune_l2(
                terms, partners, error / scale, centred / scale, linear_scale, slowed
            )
        elif self.vector_sums is None and not self.has_moments and options["factor_rate"] * options["factor_l2"] < 1e-4:
            factor_l2 *= 16 * (mix64(totals["rows"] + 1) >> 60 == 0)
        state = totals["bias_moments"] if self.has_moments else [totals["bias_sum"]]
        totals["bias"] -= scale * self._change(error + bias_l2 * totals["bias"] / scale, deviation, state, rate)
        for (_, at, x), partner, unit in zip(terms, partners, units, strict=True):
            if self.k:
                by_value = x * unit / scale
                self._step_vectors(at, partner, centred * by_value, deviation * by_value, unit, factor_rate, factor_l2)
            gradient = centred * linear_scale * x * unit + l2 * self.linear[at] / (unit * scale)
            state = [self.factor_sums[at], self.linear_sums[at]] if self.has_moments else [self.linear_sums[at]]
            self.linear[at] -= unit * scale * self._change(gradient, deviation * linear_scale * x * unit, state, rate)
            self.linear_sums[at] = state[-1]
            if self.has_moments:
                self.factor_sums[at] = state[0]
            self.uses[at] += 1
        totals["rows"] += 1
