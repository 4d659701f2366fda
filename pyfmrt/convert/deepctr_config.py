"""What a DeepCTR-Torch model's tensors do not say: the arguments that its DeepFM was made with."""

import json
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from pyfmrt import limits
from pyfmrt.convert.source import Source
from pyfmrt.data.jsonline import json_value
from pyfmrt.errors import InputError, short_repr
from pyfmrt.util import checks, files

_LISTS = ("linear_feature_columns", "dnn_feature_columns")
_DEFAULTS = {"task": "binary", "use_fm": True, "dnn_activation": "relu"}
_SEEN_IN_TENSORS = {"dnn_hidden_units", "dnn_use_bn"}
_FOR_TRAINING = {"l2_reg_linear", "l2_reg_embedding", "l2_reg_dnn", "init_std", "seed", "dnn_dropout", "device", "gpus"}
_SPARSE_KEYS = {"type", "name", "dtype", "vocabulary_size", "embedding_dim", "embedding_name", "use_hash", "group_name"}
_COLUMN_KEYS = {
    "sparse": _SPARSE_KEYS,
    "varlen": _SPARSE_KEYS | {"maxlen", "combiner", "length_name"},
    "dense": {"type", "name", "dtype", "dimension"},
}


class Column(NamedTuple):
    type: str
    name: str
    kind: str  # of its field
    table: str = ""
    shape: tuple[int | None, int | None] = (None, None)  # of the table, as far as it is stated
    length_name: str | None = None
    dimension: int = 0


class Config(NamedTuple):
    linear: list[Column]
    dnn: list[Column]  # in the order of the network's input
    link: str
    use_fm: bool
    activation: str
    hidden: list[int] | None  # None where it is not stated
    use_bn: bool | None
    assumed: list[str]


def _known(what: str, given: Any, keys: Set[str]) -> Mapping[str, Any]:
    """A misspelt key would leave a default in place of what the model was trained with."""
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a JSON object, not {short_repr(given)}")
    if unknown := [key for key in given if key not in keys]:
        raise InputError(f"{what} has the unknown key {short_repr(unknown[0])}; the keys are {', '.join(sorted(keys))}")
    return given


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{what} must be text, not {short_repr(value)}")
    return value


def _listed(what: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{what} must be a list, not {short_repr(value)}")
    return list(value)


def _column(given: Any) -> Column:
    name = _text("a column's name", _known("a column", given, set().union(*_COLUMN_KEYS.values())).get("name"))
    of = f"of the column {short_repr(name)}"
    type = checks.choice(f"the type {of}", given.get("type"), _COLUMN_KEYS)
    _known(f"the {type} column {short_repr(name)}", given, _COLUMN_KEYS[type])
    if type == "dense":
        size = checks.whole_number(f"the dimension {of}", given.get("dimension", 1), 1, limits.MAX_ROW_FLOATS)
        return Column(type, name, f"vector:{size}", dimension=size)
    table = name if given.get("embedding_name") is None else _text(f"embedding_name {of}", given["embedding_name"])
    rows, k = (
        checks.whole_number(f"{key} {of}", given[key], 1, limits.MAX_IDS) if key in given else None
        for key in ("vocabulary_size", "embedding_dim")
    )
    if type == "sparse":
        return Column(type, name, "categorical", table, (rows, k))
    if (combiner := given.get("combiner", "mean")) == "max":
        raise InputError(f"the column {short_repr(name)} uses max pooling, and only mean and sum can be converted")
    kind = checks.choice(f"the combiner {of}", combiner, ("mean", "sum"))
    length = None if given.get("length_name") is None else _text(f"length_name {of}", given["length_name"])
    return Column(type, name, kind if length is None else f"{kind}:{length}", table, (rows, k), length)


def _columns(config: Mapping[str, Any], key: str) -> list[Column]:
    columns = [_column(given) for given in _listed(key, config.get(key))]
    if len({column.name for column in columns}) < len(columns):
        raise InputError(f"{key} has two columns of one name")
    return sorted(columns, key=lambda column: list(_COLUMN_KEYS).index(column.type))


def _activation(given: object) -> str:
    name = _text("dnn_activation", given).lower()
    if name in ("sigmoid", "dice"):
        raise InputError(f"the activation {short_repr(given)} cannot be converted: only relu, prelu and linear can")
    return checks.choice("dnn_activation", name, ("relu", "prelu", "linear"))


def _parsed(given: Any) -> Config:
    stated = _known("the config", given, {*_LISTS, *_DEFAULTS, *_SEEN_IN_TENSORS, *_FOR_TRAINING})
    config = {**_DEFAULTS, **stated}
    linear, dnn = (_columns(config, key) for key in _LISTS)
    kinds = {column.name: column.kind for column in dnn}
    for column in linear:
        if kinds.setdefault(column.name, column.kind) != column.kind:
            raise InputError(
                f"the column {short_repr(column.name)} differs in type, pooling or size between the two lists"
            )
    if not kinds:
        raise InputError("the config has no columns")
    hidden = None
    if "dnn_hidden_units" in config:
        sizes = _listed("dnn_hidden_units", config["dnn_hidden_units"])
        hidden = [checks.whole_number("a hidden layer's size", size, 1, limits.MAX_UNITS) for size in sizes]
    return Config(
        linear,
        dnn,
        "logistic" if checks.choice("task", config["task"], ("binary", "regression")) == "binary" else "identity",
        checks.flag("use_fm", config["use_fm"]),
        _activation(config["dnn_activation"]),
        hidden,
        checks.flag("dnn_use_bn", config["dnn_use_bn"]) if "dnn_use_bn" in config else None,
        [f"{key} is {json.dumps(_DEFAULTS[key])}, as the config lacks it" for key in _DEFAULTS if key not in stated],
    )


def read(config: files.PathArgument | Mapping[str, Any]) -> Config:
    if isinstance(config, Mapping):
        return _parsed(config)
    with Source(config) as source, source.blamed():
        if source.size > limits.MAX_LINE_BYTES:
            raise InputError(f"a config may take {limits.MAX_LINE_BYTES >> 20} MiB")
        source.file.seek(0)
        try:
            return _parsed(json_value(source.file.read().decode(source.encoding).removeprefix("\ufeff")))
        except UnicodeError:
            raise InputError("it is not Unicode text: save it as UTF-8") from None
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON ({error})") from None
