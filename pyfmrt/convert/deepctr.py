"""DeepCTR-Torch's DeepFM: the tensors of its `state_dict`, and a config that says what they mean."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.convert import deepctr_config, imported, tensors
from pyfmrt.convert.blocks import Floats
from pyfmrt.convert.contents import Contents, Features, weight_record
from pyfmrt.convert.deepctr_config import Column, Config
from pyfmrt.convert.options import Options, recorded, recorded_link
from pyfmrt.convert.source import Source
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._lists import index_keys
from pyfmrt.schema import Field, named_field
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage.header import Header
from pyfmrt.table.layout import Records
from pyfmrt.table.network import Architecture, Layers

recognises = tensors.recognises

_ORIGIN = "DeepCTR-Torch DeepFM"
_BATCH_NORM_EPSILON = 1e-5
_K_WITHOUT_TABLES = 4


class _State:
    """Tensors that are crossed off as they are taken, so that one of another model cannot pass unused."""

    def __init__(self, held: dict[str, Floats]) -> None:
        self._held, self._taken = held, {name for name in held if name.endswith(".num_batches_tracked")}

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def take(self, name: str, *shape: int | None) -> Floats:
        """A size of None is any above 0."""
        if name not in self._held:
            raise InputError(f"it lacks the tensor {short_repr(name)}, which its config calls for")
        found = self._held[name].shape
        if len(found) != len(shape) or 0 in found or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise InputError(f"{short_repr(name)} has the shape {found}, where its config calls for ({wanted})")
        self._taken.add(name)
        return self._held[name]

    def check_all_taken(self) -> None:
        if left := [name for name in self._held if name not in self._taken]:
            raise InputError(f"it has the tensor {short_repr(left[0])}, which a DeepFM with this config does not")


class _Part(NamedTuple):
    """One of our fields. Its features are the indices of `column` from `first` on, with a row each in both arrays."""

    field: Field
    column: str = ""
    first: int = 0
    vectors: Floats = np.zeros((0, 0), np.float32)  # without columns if the field does not feed the network
    linear: Floats = np.zeros(0, np.float32)
    paired: bool = False


def _indexed(column: Column, vectors: Floats | None, linear: Floats | None) -> _Part:
    sizes = {len(array) for array in (vectors, linear) if array is not None}
    if len(sizes) > 1:
        raise InputError(f"the two tables of the column {short_repr(column.name)} differ in length")
    size, first = sizes.pop(), int(column.type == "varlen" and column.length_name is None)  # padding is no feature
    return _Part(
        named_field(column.name, column.kind),
        column.name,
        first,
        (np.zeros((size, 0), np.float32) if vectors is None else vectors)[first:],
        (np.zeros(size, np.float32) if linear is None else linear)[first:],
        paired=vectors is not None,
    )


def _dense(column: Column, k: int, linear: Floats | None) -> list[_Part]:
    """Each number has a unit vector, and so reaches the network as it is. A field has room for k; 0 feeds it none."""
    size, parts = column.dimension, []
    weights = np.zeros(size, np.float32) if linear is None else linear
    for first in range(0, size, k or size):
        count = min(k or size, size - first)
        field = named_field(column.name, column.kind + f"/{k}" * (count < size))
        if first:
            field = named_field(f"{column.name}[{first}:]", "continued")
        units = np.eye(count, count if k else 0, dtype=np.float32)
        parts.append(_Part(field, column.name, first, units, weights[first : first + count]))
    return parts


def _linear_weights(state: _State, columns: list[Column]) -> dict[str, Floats]:
    weights = {
        column.name: state.take(f"linear_model.embedding_dict.{column.table}.weight", column.shape[0], 1)[:, 0]
        for column in columns
        if column.table
    }
    if dense := [column for column in columns if column.dimension]:
        ends = list(itertools.accumulate(column.dimension for column in dense))
        pieces = np.split(state.take("linear_model.weight", ends[-1], 1)[:, 0], ends[:-1])
        weights |= {column.name: piece for column, piece in zip(dense, pieces, strict=True)}
    return weights


def _parts(state: _State, config: Config) -> tuple[list[_Part], int]:
    """Those that feed the network come first, in its order. Also k."""
    tables = {
        column.name: state.take(f"embedding_dict.{column.table}.weight", *column.shape)
        for column in config.dnn
        if column.table
    }
    widths = {table.shape[1] for table in tables.values()}
    if config.use_fm and len(widths) > 1:
        raise InputError("its tables differ in embedding_dim, so use_fm cannot be true")
    k, linear = max(widths, default=_K_WITHOUT_TABLES), _linear_weights(state, config.linear)
    if k > limits.MAX_K:
        raise InputError(f"its embedding_dim is {k:,}, and k can be {limits.MAX_K:,}")
    deep, parts = {column.name: column for column in config.dnn}, []
    columns = [*config.dnn, *(column for column in config.linear if column.name not in deep)]
    for column in columns:
        if column.table:
            parts.append(_indexed(column, tables.get(column.name), linear.get(column.name)))
        else:
            parts += _dense(column, k if column.name in deep else 0, linear.get(column.name))
        if len(parts) > limits.MAX_WEIGHTED_FIELDS:
            raise InputError(
                f"its columns need more than the {limits.MAX_WEIGHTED_FIELDS:,} fields that a DeepFM can have"
            )
    lengths = dict.fromkeys(column.length_name for column in columns if column.length_name)
    return [*parts, *(_Part(named_field(name, "length")) for name in lengths)], k


def _folded(state: _State, number: int, inputs: int, use_bn: bool) -> tuple[Floats, Floats]:
    """A layer's matrix, with a row for each input, and its biases. Batch norm is an affine map once it is trained."""
    matrix = state.take(f"dnn.linears.{number}.weight", None, inputs).T
    biases = state.take(f"dnn.linears.{number}.bias", matrix.shape[1])
    if not use_bn:
        return matrix, biases
    scale, shift, mean, variance = (
        state.take(f"dnn.bn.{number}.{name}", len(biases)).astype(np.float64)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    with np.errstate(all="ignore"):  # the header's check refuses what is not finite
        scale /= np.sqrt(variance + _BATCH_NORM_EPSILON)
        return (matrix * scale).astype(np.float32), ((biases - mean) * scale + shift).astype(np.float32)


def _layers(state: _State, config: Config, inputs: int) -> tuple[list[tuple[Floats, Floats]], list[float], Floats]:
    """The layers, their leaks and the output's weights."""
    use_bn = "dnn.bn.0.weight" in state if config.use_bn is None else config.use_bn
    layers: list[tuple[Floats, Floats]] = []
    leaks = []
    while f"dnn.linears.{len(layers)}.weight" in state:
        if config.activation == "prelu":
            leaks.append(float(state.take(f"dnn.activation_layers.{len(layers)}.weight", 1)[0]))
        else:
            leaks.append(float(config.activation == "linear"))
        layers.append(_folded(state, len(layers), inputs, use_bn))
        inputs = len(layers[-1][1])
    hidden = [len(biases) for _, biases in layers]
    if config.dnn and config.hidden not in (None, hidden):
        raise InputError(f"its hidden layers are {short_repr(hidden)}, and its config says {short_repr(config.hidden)}")
    if not layers:  # one unit that is never active stands for no network
        return [(np.zeros((inputs, 1), np.float32), np.zeros(1, np.float32))], [0.0], np.zeros(1, np.float32)
    return layers, leaks, state.take("dnn_linear.weight", 1, inputs)[0]


def _by_field(matrix: Floats, parts: list[_Part], k: int) -> Floats:
    blocks, row = np.zeros((len(parts), k, matrix.shape[1]), np.float32), 0
    for block, part in zip(blocks, parts, strict=True):
        width = part.vectors.shape[1]
        block[:width] = matrix[row : row + width]
        row += width
    return blocks


class _Rows:
    """The parts' rows in the order of their keys. A shared table is copied only a piece at a time."""

    def __init__(self, parts: list[_Part], header: Header) -> None:
        self._parts, self._header = parts, header
        self._starts = np.cumsum([0, *(len(part.linear) for part in parts)])
        keys = np.concatenate([index_keys(part.column, part.first, len(part.linear)) for part in parts])
        self._order = np.argsort(keys)
        self._keys = keys[self._order]
        if (self._keys[1:] == self._keys[:-1]).any():
            raise InputError("two of its indices have the same 64-bit key: rename a column in the config")

    def _fields(self, piece: slice) -> NDArray[np.intp]:
        return np.searchsorted(self._starts, self._order[piece], "right") - 1

    def features(self, piece: slice) -> Features:
        return self._keys[piece], self._fields(piece).astype(np.uint16)

    def weights(self, piece: slice) -> Records:
        fields = self._fields(piece)
        weights = np.zeros(len(fields), weight_record(self._header))
        for number in np.unique(fields):
            part, here = self._parts[number], fields == number
            rows = self._order[piece][here] - self._starts[number]
            weights["vectors"][here, 0, : part.vectors.shape[1]] = part.vectors[rows]
            weights["linear"][here] = part.linear[rows]
        return weights


def read(source: Source, options: Options) -> Contents:
    if options.config is None:
        raise source.refusal("tensors do not say what their columns are: for DeepCTR-Torch's DeepFM, give --config")
    config = deepctr_config.read(options.config)
    recorded("normalize", False, options.normalize)
    rules = Rules(recorded_link(config.link, options), clip=options.clip)
    optimizer, assumed_rates = imported.optimizer_for(rules, options, has_vectors=True, has_network=True)
    state = _State(tensors.read(source))
    with source.blamed():
        parts, k = _parts(state, config)
        layers, leaks, output = _layers(state, config, sum(part.vectors.shape[1] for part in parts))
        bias = float(state.take("out.bias", 1)[0])
        state.check_all_taken()
        (first, *later), biases = zip(*layers, strict=True)
        unpaired = tuple(number for number, part in enumerate(parts) if not (part.paired and config.use_fm))
        network = Architecture(tuple(map(len, biases)), tuple(leaks), pooled=True, unpaired=unpaired)
        settings = Settings(kind="deepfm", k=k, rules=rules, optimizer=optimizer, network=network)
        schema = settings.new_schema(part.field for part in parts)
        assert settings.network_plan is not None
        weights = settings.network_plan.packed(Layers(_by_field(first, parts, k), later, biases, output))
        totals = {"bias": bias, "pair_scale": 1.0, "network": weights}
        count, assumed = sum(len(part.linear) for part in parts), [*config.assumed, *assumed_rates]
        header = imported.checked_header(settings, schema, totals, count, _ORIGIN, assumed)
        rows = _Rows(parts, header)
    return Contents(header, rows.features, rows.weights, partial(imported.fresh_state, header), _ORIGIN, tuple(assumed))
