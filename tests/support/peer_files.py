"""Generated models in the layouts of libffm, xLearn and libFM, and those tools' scoring rules in float64."""

import itertools
import math
import struct
from dataclasses import dataclass, replace

import numpy as np

import pyfmrt


def _up_to_four(k):
    return (k + 3) // 4 * 4


def _lanes(array, fill):
    return np.pad(array, [(0, 0), (0, 0), (0, -array.shape[2] % 4)], constant_values=fill)


def _blocked(slots):
    ids, fields, lanes = slots[0].shape
    return np.stack([slot.reshape(ids, fields, lanes // 4, 4) for slot in slots], axis=3)


def _floats(array):
    return np.asarray(array, "<f4").tobytes()


def _printed(numbers):
    return " ".join(f"{number:g}" for number in numbers)


@dataclass(frozen=True)
class Peer:
    """`function` is libffm, libfm, or xLearn's linear, fm or ffm. `vectors` and `sums` are [id][field][factor]."""

    function: str
    bias: float
    linear: np.ndarray
    vectors: np.ndarray
    sums: np.ndarray
    normalized: bool = True
    link: str = "logistic"

    def raw(self, row):
        ids, fields, _ = self.vectors.shape
        r = 1 / (sum(x * x for _, _, x in row) or 1) if self.normalized else 1
        known = [(field, id, x) for field, id, x in row if id < ids]
        linear = sum(self.linear[id] * x for _, id, x in known)
        if self.function.endswith("ffm"):
            known = [entry for entry in known if entry[0] < fields]
        else:
            known = [(0, id, x) for _, id, x in known]
        pairs = sum(
            self.vectors[j, g] @ self.vectors[k, f] * x * y for (f, j, x), (g, k, y) in itertools.combinations(known, 2)
        )
        return {
            "libffm": r * pairs,
            "libfm": self.bias + linear + pairs,
            "linear": self.bias + linear,
            "fm": self.bias + r**0.5 * linear + r * r * pairs,
            "ffm": self.bias + r**0.5 * linear + r * pairs,
        }[self.function]

    def scores(self, rows):
        links = {"logistic": lambda t: 1 / (1 + math.exp(-t)), "probit": lambda t: math.erfc(-t / 2**0.5) / 2}
        return np.array([links.get(self.link, float)(self.raw(row)) for row in rows])

    def libffm_binary(self, sse=True):
        header = struct.pack("<iiiB", *self.vectors.shape, self.normalized)
        if sse:
            return header + _floats(_blocked([_lanes(self.vectors, 0), _lanes(self.sums, 1)]))
        return header + _floats(np.stack([self.vectors, self.sums], axis=3))

    def libffm_text(self):
        ids, fields, k = self.vectors.shape
        lines = [f"w{id},{field} {_printed(self.vectors[id, field])} \n" for id, field in np.ndindex(ids, fields)]
        return f"n {ids}\nm {fields}\nk {k}\nnormalization {self.normalized:d}\n{''.join(lines)}".encode()

    def xlearn_binary(self, slots=2, claimed_k=None):
        ids, fields, k = self.vectors.shape
        names = [self.function, "squared" if self.link == "identity" else "cross-entropy"]
        start = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in names)
        start += struct.pack("<5I", ids, fields * (self.function == "ffm"), claimed_k or k, slots, ids * slots)
        linear = np.stack([self.linear, self.sums[:, 0, 0], -self.linear], axis=1)[:, :slots]
        weights = _floats(linear) + _floats([self.bias, 7, -3][:slots])
        if self.function == "linear":
            return start + weights
        parts = [_lanes(self.vectors, 0), _lanes(self.sums, 1), _lanes(-self.sums, 1)][:slots]
        vectors = _blocked(parts) if self.function == "ffm" else np.stack(parts, axis=2)
        return start + struct.pack("<I", vectors.size) + weights + _floats(vectors)

    def xlearn_text(self):
        lines = [f"bias: {self.bias:g}", *(f"i_{id}: {weight:g}" for id, weight in enumerate(self.linear))]
        for id, field in np.ndindex(self.vectors.shape[:2]) if self.function != "linear" else ():
            label = f"v_{id}_{field}" if self.function == "ffm" else f"v_{id}"
            lines.append(f"{label}: {_printed(self.vectors[id, field])}")
        return "\n".join([*lines, ""]).encode()

    def libfm_text(self):
        lines = ["#global bias W0", f"{self.bias:g}"] if self.bias else []
        lines += ["#unary interactions Wj", *(f"{weight:g}" for weight in self.linear)] if self.linear.any() else []
        return "\n".join([*lines, "#pairwise interactions Vj,f", *map(_printed, self.vectors[:, 0]), ""]).encode()


def generated(function, k=4, ids=12, **changes):
    """Its numbers have three decimals, so that text holds them exactly."""
    random = np.random.default_rng(k)
    shape = (ids, 3 if function.endswith("ffm") else 1, k)
    linear, vectors = random.normal(0, 0.3, ids).round(3), random.normal(0, 0.3, shape).round(3)
    return replace(Peer(function, -0.25, linear, vectors, random.uniform(1, 9, shape).round(3)), **changes)


def from_libffm(data):
    ids, fields, k, normalized = struct.unpack_from("<iiiB", data)
    blocks = np.frombuffer(data, "<f4", offset=13).reshape(ids, fields, _up_to_four(k) // 4, 2, 4).astype(float)
    vectors, sums = (blocks[:, :, :, slot].reshape(ids, fields, -1) for slot in (0, 1))
    return Peer("libffm", 0, np.zeros(ids), vectors, sums, bool(normalized))


def from_xlearn(data, normalized):
    names = []
    for _ in range(2):
        names.append(data[8 : 8 + data[0]].decode())
        data = data[8 + data[0] :]
    ids, fields, k, slots = struct.unpack_from("<4I", data)
    numbers = np.frombuffer(data, "<f4", offset=20 if names[0] == "linear" else 24).astype(float)
    linear, rest = numbers[: (ids + 1) * slots : slots], numbers[(ids + 1) * slots :]
    if names[0] == "ffm":
        vectors = rest.reshape(ids, fields, _up_to_four(k) // 4, slots, 4)[:, :, :, 0].reshape(ids, fields, -1)
    else:
        vectors = rest.reshape(ids, 1, slots, _up_to_four(k) * (names[0] == "fm"))[:, :, 0]
    link = {"squared": "identity", "cross-entropy": "logistic"}[names[1]]
    return Peer(names[0], linear[-1], linear[:-1], vectors, np.ones(vectors.shape), normalized, link)


def from_libfm(data, link):
    _, bias, linear, vectors = (part.split("\n")[1:-1] for part in data.decode().split("#"))
    vectors = np.array([line.split(" ") if line else [] for line in vectors], float)[:, None]
    return Peer("libfm", float(bias[0]), np.array(linear, float), vectors, np.ones(vectors.shape), False, link)


def rows_within(fields=3, ids=12, count=40):
    random = np.random.default_rng(1)
    return [
        [(field, int(random.integers(ids)), float(random.choice([1, 1, 0.5, -2]))) for field in range(fields)]
        for _ in range(count)
    ]


ODD_ROWS = [
    [],
    [(0, 1, 1.0)],
    [(2, 3, 1.0), (1, 2, 1.0), (0, 1, 1.0)],
    [(0, 1, 1.0), (0, 2, 0.5), (1, 3, 1.0)],
    [(0, 1, 1.0), (0, 1, 1.0), (1, 1, 2.0)],
    [(0, 1, 1.0), (1, 2, 1.0), (2, 9000, 3.0)],
    [(0, 1, 1.0), (1, 2, 1.0), (40, 3, 3.0)],
    [(0, 9000, 1.0), (1, 9001, 1.0)],
    [(0, 1, 1.0), (1, 2, 0.0), (2, 3, 1.0)],
]


def unrecorded(data):
    """What the importer must be told of a generated file, as a user of the tool's defaults would give it."""
    start = data[:200].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \n")
    if start.startswith((b"#", b"bias")):
        return {"link": "logistic"} | ({} if start.startswith(b"#") else {"normalize": True})
    return {"normalize": True} if start.startswith((b"\x02fm", b"\x03ffm")) else {}


def told(path):
    """`unrecorded`, as the command's flags."""
    return [
        "--norm" if name == "normalize" else f"--{name}={value}"
        for name, value in unrecorded(path.read_bytes()).items()
    ]


def import_told(path, *format, **options):
    return pyfmrt.convert.import_model(path, *format, **unrecorded(path.read_bytes()) | options)
