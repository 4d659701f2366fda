"""A scorer written from docs/reference/file-formats.md alone. It does not import pyfmrt."""

import datetime
import math
import re
import struct
import zlib

import msgpack
import numpy as np
import xxhash

MASK = 2**64 - 1


def key_of(field, token):
    return xxhash.xxh64_intdigest(token.encode(), xxhash.xxh64_intdigest(field.encode(), 0))


def mix64(key):
    mixed = key * 0x9E3779B97F4A7C15 & MASK
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & MASK


def as_written(number):
    """A float32 stands for the shortest decimal that rounds to it."""
    if number % 1 and abs(number) < 2**24 and float(np.float32(number)) == number:
        rounded = (round(number * 10.0**places) / 10.0**places for places in range(1, 23))
        return next((short for short in rounded if np.float32(short) == np.float32(number)), number)
    return number


def moment_of(text):
    """Microseconds since 1970, or None."""
    clock, zone = r"[T ](\d\d):(\d\d)(?::(\d\d)(?:[.,](\d*))?)?", r" ?(?:Z|UTC|([-+])(\d\d)(?::?(\d\d))?)?"
    if not (found := re.fullmatch(rf"(\d{{4}})([-/])(\d\d)\2(\d\d)(?:{clock}{zone})?", text, re.ASCII)):
        return None
    year, _, month, day, hour, minute, second, fraction, sign, hours, minutes = found.groups("0")
    try:
        moment = datetime.datetime(*map(int, (year, month, day, hour, minute)), tzinfo=datetime.timezone.utc)
    except ValueError:
        return None
    seconds = int(moment.timestamp()) + int(second) - int(f"{sign}1") * (int(hours) * 60 + int(minutes)) * 60
    return seconds * 10**6 + int(fraction.ljust(6, "0")[:6])


def token_of(value):
    """Under the kind "token". Empty if the value is missing."""
    if isinstance(value, float):
        return f"#{struct.unpack('<Q', struct.pack('<d', as_written(value)))[0]}" if value % 1 else str(int(value))
    text = str(value).strip(" \t")
    if text == "\\N":
        return ""
    if text.lower() in ("true", "false") and text.isascii():
        return text.capitalize()
    decimal = re.fullmatch(r"-?(0|[1-9]\d*)(?:\.(\d+|(?=[eE]))(?:[eE][-+]?\d+)?|[eE][-+]\d+)", text, re.ASCII)
    if decimal and len("".join(decimal.groups("")).strip("0")) <= 17 and abs(float(text)) < 2**53:
        return token_of(float(text))
    if (moment := moment_of(text)) is not None:
        return f"@{moment}"
    if re.fullmatch(r"[(\[].*[)\]]", text, re.DOTALL):
        text = re.sub(r"\.0(?=,|.\Z)", "", text)
    if re.match(r"[-0-9]", text) and not re.search("\r", text):
        text = re.sub(r"(..:..:..)\.([0-9]+)\Z", lambda found: f"{found[1]}.{found[2].rstrip('0')}".rstrip("."), text)
        text = re.sub(r" days \+?00:00:00\Z", " days", text)
    return re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", re.sub(r"\r\n?", "\n", text))


def log_bin(number):
    size, sign = abs(number), "-" * (number < 0)
    if 0 < size < 1:
        fraction, exponent = math.frexp(size)
        return f"{sign}f{(fraction < 0.7071067811865476) - 2 * exponent}"
    return sign + (f"b{math.floor(math.log(size) ** 2)}" if size > 2 else str(math.floor(size)))


def feature_of(field, value):
    """The key and the value of one item of a cell. The value is 0 if it is missing."""
    name, kind = field["name"], field["kind"].split(" split ")[0]
    if kind == "id":
        return int(value), 1.0
    if kind == "numeric":
        return key_of(name, ""), float(np.float32(value))
    if kind in ("edges", "bins"):
        number = as_written(float(value)) if kind == "bins" else float(value)
        return key_of(name, f"e{sum(edge <= number for edge in field['edges'])}"), 1.0
    if kind == "binned":
        count = float(value)
        return key_of(name, f"b{math.floor(math.log(count) ** 2)}" if count > 2 else str(math.floor(count))), 1.0
    if kind == "log-bins":
        return key_of(name, log_bin(float(value))), 1.0
    if kind == "token":
        return key_of(name, token_of(value)), float(token_of(value) != "")
    return key_of(name, re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", str(value))), 1.0


def features_of(field, cell):
    """The keys and values of a whole cell. Lists in brackets are left out, and so are times as digits of a date."""
    name, (kind, _, splitter) = field["name"], field["kind"].partition(" split ")
    if cell is None or (isinstance(cell, str) and not cell):
        return []
    if kind == "time":
        if not isinstance(cell, str):
            cell = cell * (10**6 if cell < 1e11 else 10**3 if cell < 1e14 else 1 if cell < 1e17 else 1e-3)
        hours = (moment_of(cell) if isinstance(cell, str) else int(cell)) // 3_600_000_000
        return [(key_of(name, f"h{hours % 24}"), 1.0), (key_of(name, f"d{(hours // 24 + 3) % 7}"), 1.0)]
    if kind == "vector" or kind.startswith("vector of "):
        return [(key_of(name, str(place)), float(np.float32(number or 0))) for place, number in enumerate(cell)]
    if splitter and isinstance(cell, str):
        cell = [item.strip() for item in cell.split(splitter)]
    if not isinstance(cell, dict | list | tuple | np.ndarray):
        cell = [cell]
    several = cell.items() if isinstance(cell, dict) else [(item, 1) for item in cell]
    weighted = [(feature_of(field, item), weight) for item, weight in several if item is not None and item != ""]
    return [(key, value * float(np.float32(weight))) for (key, value), weight in weighted]


class PortableModel:
    def __init__(self, data):
        whole = msgpack.unpackb(data)
        assert whole["format"] == "pyfmrt" and whole["version"] in (1, 2)
        assert whole["crc32"] == zlib.crc32(data[:-5])
        self.header, self._data = whole["header"], whole["data"]
        self.settings, self.fields, self.totals = (self.header[name] for name in ("settings", "fields", "totals"))
        self.k, self.field_aware = self.settings["k"], self.settings["kind"] == "ffm" and self.settings["k"] > 0
        self.columns = max(len(self.fields), 1) if self.field_aware else 1
        self.buckets = self.rows("index").view([("key", "<u8"), ("mark", "<u4"), ("field", "<u4")])[:, 0]
        dtype = np.dtype(self.header["dtype"])
        self.vectors, tail = self.split(self.rows("weights"), dtype)
        self.linear = tail[:, :4].copy().view("<f4")[:, 0].astype(np.float64)
        if dtype != np.float32:
            self.vectors *= tail[:, 4:8].copy().view("<f4")[:, :, None]
        self.network = self.settings["network"]
        if self.network:
            self.weights = np.frombuffer(self.totals["network"]["weights"], "<f4").astype(np.float64)

    def blocks(self, numbers):
        """Views of a network's numbers without their padding, by the blocks' numbers."""
        hidden, blocks, at = self.network["hidden"], {}, 0

        def take(rows, padded_rows, units):
            nonlocal at
            start, width = at, -(-units // 16) * 16
            at += padded_rows * width
            return numbers[start:at].reshape(padded_rows, width)[:rows, :units]

        for layer, units in enumerate(hidden):
            blocks[2 * layer + 1] = take(1, 1, units)
            if layer:
                blocks[2 * layer] = take(hidden[layer - 1], -(-hidden[layer - 1] // 16) * 16, units)
        blocks[0] = take(1, 1, hidden[-1])
        for field in range(self.totals["network"]["fields"]):
            blocks[16 + field] = take(self.k, -(-self.k // 4) * 4, hidden[0])
        return blocks

    def layers(self, terms, scale):
        """Each layer's sums, before their activation, and the network's output."""
        blocks, sums, active = self.blocks(self.weights), [], None
        inputs = sum(scale * x * self.vectors[at, 0] @ blocks[16 + f] for f, at, x in terms if 16 + f in blocks)
        for layer, leak in enumerate(self.network["leaks"]):
            sums.append(blocks[2 * layer + 1][0] + (active @ blocks[2 * layer] if layer else inputs))
            active = np.where(sums[-1] > 0, sums[-1], leak * sums[-1])
        return sums, active @ blocks[0][0]

    def column(self, field):
        return field if self.field_aware else 0

    def are_paired(self, f, g):
        return not (self.network and self.network["pooled"] and (f == g or {f, g} & set(self.network["unpaired"])))

    def rows(self, name):
        data = b"".join(chunk for _padding, chunk in self._data[name])
        return np.frombuffer(data, np.uint8).reshape(-1, self.header["arrays"][name]["row_bytes"])

    def split(self, rows, dtype):
        """The vectors at the start of each row, and the bytes after them."""
        padded = -(-self.k // 4) * 4
        size = self.columns * padded * dtype.itemsize
        numbers = np.frombuffer(rows[:, :size].tobytes(), dtype).reshape(len(rows), self.columns, padded)
        return numbers[:, :, : self.k].astype(np.float64), rows[:, size:]

    def find(self, key):
        if self.settings["buckets"]:
            key = (mix64(key) >> 32) * self.settings["buckets"] >> 32
        at = (mix64(key) >> 32) * len(self.buckets) >> 32
        while self.buckets[at]["mark"]:
            if int(self.buckets[at]["key"]) == key:
                return int(self.buckets[at]["mark"]) - 1
            at = (at + 1) % len(self.buckets)
        return None

    def entries(self, row):
        """(field number, key, value) for each token."""
        if not isinstance(row, dict):
            numbers = [number for number, field in enumerate(self.fields) if field["kind"] == "id"]
            return [(numbers[field], key, float(np.float32(value))) for field, key, value in row]
        return [
            (number, key, value)
            for number, field in enumerate(self.fields)
            for key, value in features_of(field, row.get(field["name"]))
            if value != 0
        ]

    def terms(self, row):
        """(field number, row number, value) for each token that the model holds, and the row's squared norm."""
        terms, norm = [], 0.0
        for field, key, value in self.entries(row):
            at = self.find(key)
            if self.settings["rules"].get("compress_values") and abs(value) > 1:
                value = math.copysign(1 + math.log(abs(value)) / 4, value)
            norm += value**2 * (at is not None or self.fields[field]["kind"] == "id")
            terms += [(field, at, value)] * (at is not None)
        return terms, norm or 1.0

    def scales(self, norm):
        rules = self.settings["rules"]
        return norm**-0.5 if rules["normalize_linear"] else 1, self.totals["pair_scale"] / norm ** rules[
            "pair_norm_power"
        ]

    def raw(self, row):
        terms, norm = self.terms(row)
        linear = sum(self.linear[at] * value for _, at, value in terms)
        pairs = sum(
            self.vectors[a, self.column(g)] @ self.vectors[b, self.column(f)] * x * y
            for i, (f, a, x) in enumerate(terms)
            for g, b, y in terms[:i]
            if self.are_paired(f, g)
        )
        linear_scale, pair_scale = self.scales(norm)
        network = self.layers(terms, linear_scale)[1] if self.network else 0
        offset = math.log(self.settings["negative_rate"])
        return self.totals["bias"] + linear_scale * linear + pair_scale * pairs + network + offset

    def score(self, row):
        raw = self.raw(row)
        return 1 / (1 + math.exp(-raw)) if self.settings["rules"]["link"] == "logistic" else raw
