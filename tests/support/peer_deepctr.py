"""Generated DeepCTR-Torch models, and that tool's scoring rules in float64."""

import io
from typing import NamedTuple

import numpy as np


def sparse(name, size=5, k=3, **more):
    return {"type": "sparse", "name": name, "vocabulary_size": size, "embedding_dim": k, **more}


def varlen(name, combiner, length=None, **more):
    return sparse(name, type="varlen", maxlen=3, combiner=combiner, length_name=length, **more)


def dense(name, dimension):
    return {"type": "dense", "name": name, "dimension": dimension}


COLUMNS = [
    dense("bid", 1),
    varlen("seen", "mean", embedding_name="ads"),
    sparse("site", 4),
    varlen("tags", "sum"),
    dense("place", 7),
    varlen("recent", "mean", "n", embedding_name="ads"),
    varlen("dwell", "sum", "n"),
    sparse("ad", embedding_name="ads"),
]


def _table(column):
    return f"embedding_dict.{column.get('embedding_name', column['name'])}.weight"


def _of(kind, columns):
    return [column for column in columns if column["type"] == kind]


class DeepPeer(NamedTuple):
    config: dict
    tensors: dict

    def _inputs(self, prefix, columns, row):
        """The pooled vectors, and the dense values."""
        vectors = [self.tensors[prefix + _table(column)][row[column["name"]]] for column in _of("sparse", columns)]
        for column in _of("varlen", columns):
            indices, length = np.array(row[column["name"]]), column["length_name"]
            mask = np.arange(len(indices)) < row[length] if length else indices != 0
            total = mask.astype(float) @ self.tensors[prefix + _table(column)][indices]
            count = row[length] if length else mask.sum()
            vectors.append(total / (count + 1e-8) if column["combiner"] == "mean" else total)
        values = np.hstack([[], *(row[column["name"]] for column in _of("dense", columns))])
        return [vector.astype(float) for vector in vectors], values

    def raw(self, row):
        config, tensors = self
        weights, values = self._inputs("linear_model.", config["linear_feature_columns"], row)
        total = np.sum(weights) + tensors["out.bias"][0]
        total += values @ tensors["linear_model.weight"][:, 0] if len(values) else 0
        vectors, values = self._inputs("", config["dnn_feature_columns"], row)
        if config["use_fm"]:
            total += sum(first @ second for at, first in enumerate(vectors) for second in vectors[:at])
        if "dnn_linear.weight" not in tensors:
            return total
        units = np.hstack([*vectors, values])
        for layer in range(len(config["dnn_hidden_units"])):
            units = tensors[f"dnn.linears.{layer}.weight"] @ units + tensors[f"dnn.linears.{layer}.bias"]
            if config["dnn_use_bn"]:
                norm = f"dnn.bn.{layer}."
                units = (units - tensors[norm + "running_mean"]) / np.sqrt(tensors[norm + "running_var"] + 1e-5)
                units = units * tensors[norm + "weight"] + tensors[norm + "bias"]
            slope = tensors.get(f"dnn.activation_layers.{layer}.weight", config["dnn_activation"] == "linear")
            units = np.where(units > 0, units, slope * units)
        return total + tensors["dnn_linear.weight"][0] @ units

    def scores(self, rows):
        raw = np.array([self.raw(row) for row in rows])
        return 1 / (1 + np.exp(-raw)) if self.config["task"] == "binary" else raw

    def rows(self, count=30):
        random, rows = np.random.default_rng(1), [{} for _ in range(count)]
        for column in self.config["linear_feature_columns"] + self.config["dnn_feature_columns"]:
            for row in rows:
                if column["type"] == "dense":
                    row[column["name"]] = (random.integers(-2, 3, column["dimension"]) / 4).tolist()
                else:
                    row[column["name"]] = np.array(
                        random.integers(column["vocabulary_size"], size=column.get("maxlen"))
                    ).tolist()
                if column.get("length_name"):
                    row[column["length_name"]] = int(random.integers(5))
        return rows

    def npz(self, save=np.savez):
        save(file := io.BytesIO(), **self.tensors)
        return file.getvalue()


def generated_deep(linear=COLUMNS, dnn=COLUMNS, **changes):
    config = {"task": "binary", "use_fm": True, "dnn_activation": "relu", "dnn_use_bn": False}
    config |= {"dnn_hidden_units": [5, 3], "linear_feature_columns": linear, "dnn_feature_columns": dnn, **changes}
    shapes = {_table(c): (c["vocabulary_size"], c["embedding_dim"]) for c in dnn if c["type"] != "dense"}
    shapes |= {"linear_model." + _table(c): (c["vocabulary_size"], 1) for c in linear if c["type"] != "dense"}
    shapes["out.bias"] = (1,)
    if width := sum(column["dimension"] for column in _of("dense", linear)):
        shapes["linear_model.weight"] = (width, 1)
    inputs = sum(column.get("dimension") or column["embedding_dim"] for column in dnn)
    for layer, units in enumerate(config["dnn_hidden_units"] if dnn else []):
        shapes |= {f"dnn.linears.{layer}.weight": (units, inputs), f"dnn.linears.{layer}.bias": (units,)}
        for name in ("weight", "bias", "running_mean", "running_var") * config["dnn_use_bn"]:
            shapes[f"dnn.bn.{layer}.{name}"] = (units,)
        if config["dnn_activation"] == "prelu":
            shapes[f"dnn.activation_layers.{layer}.weight"] = (1,)
        shapes["dnn_linear.weight"], inputs = (1, units), units
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    for name in [name for name in tensors if name.endswith("running_var")]:
        tensors[name], tensors[name.replace("running_var", "num_batches_tracked")] = abs(tensors[name]), np.array(7)
    return DeepPeer(config, tensors)
