"""Another tool's model, with a row for every id from 0 up, as the contents of one of ours."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.convert.blocks import Floats, padded
from pyfmrt.convert.contents import Contents, Features, new_state, slices, weight_record
from pyfmrt.convert.options import RATES, Options
from pyfmrt.convert.source import Source
from pyfmrt.optimizers import AdaGrad
from pyfmrt.schema import Field, Schema
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage.header import Header
from pyfmrt.storage.migration import inherited_statistics
from pyfmrt.table import layout
from pyfmrt.table.layout import Records
from pyfmrt.util import checks

METADATA_KEY = "pyfmrt.converted"
# libffm's and xLearn's own defaults, which suit rows of unit length.
_NORMALIZED_RATES = AdaGrad(learning_rate=0.2, factor_rate=0.2, l2=2e-5, factor_l2=2e-5)
# Without the norm a step moves the score many times as far, and those rates would undo what the model knows.
_PLAIN_RATES = AdaGrad(learning_rate=0.05, factor_rate=0.01, l2=2e-5, factor_l2=2e-5)
# A DeepFM starts from fresh sums, and at the plain rate it scores worse for its first thousands of rows.
_NETWORK_RATES = replace(_PLAIN_RATES, learning_rate=0.01)


@dataclass(frozen=True)
class Foreign:
    """What a reader found. Slots are as in blocks.py, and only the first two are used."""

    origin: str
    kind: str
    ids: int
    columns: int
    k: int
    rules: Rules
    linear: Callable[[slice], Floats] | None  # [id][slot]
    vectors: Callable[[slice], Floats] | None  # [id][column][slot][factor], padded or not
    has_sums: bool = False
    bias: float = 0.0
    bias_sum: float = 1.0
    assumed: list[str] = field(default_factory=list)


def check_shape(source: Source, ids: int, columns: int, k: int) -> None:
    with source.blamed():
        checks.whole_number("its number of ids", ids, 0, limits.MAX_IDS)
        checks.whole_number("its number of fields", columns, 1, limits.MAX_WEIGHTED_FIELDS)
        checks.whole_number("its k", k, 0, limits.MAX_K)


def _uses_padding(model: Foreign) -> bool:
    """The tools score the padding too, and xLearn's FTRL moves it off zero."""
    if model.vectors is None or model.k % 4 == 0:
        return False
    pieces = slices(model.ids, model.columns * padded(model.k) * 8)
    return any(model.vectors(piece)[:, :, 0, model.k :].any() for piece in pieces)


def optimizer_for(
    rules: Rules, options: Options, has_vectors: bool, has_sums: bool = False, has_network: bool = False
) -> tuple[AdaGrad, list[str]]:
    """What learning goes on with, and what was assumed for it."""
    defaults = _NETWORK_RATES if has_network else _NORMALIZED_RATES if rules.pair_norm_power else _PLAIN_RATES
    applies = {"factor_rate": has_vectors, "factor_l2": has_vectors, "network_rate": has_network}
    left_open = [
        f"--{name.replace('_', '-')} {rate:g}"
        for name, rate in asdict(defaults).items()
        if name in RATES and name not in options.rates and applies.get(name, rules.linear_terms)
    ]
    sums = "the file's sums" if has_sums else "fresh sums, as the file has none"
    assumed = [f"learning goes on by AdaGrad with {' '.join(left_open)}, from {sums}"] if left_open else []
    per_weight = options.per_weight or (has_sums and has_vectors)
    return replace(defaults, **options.rates, per_weight=per_weight), assumed


def checked_header(
    settings: Settings, schema: Schema, totals: dict[str, Any], features: int, origin: str, assumed: list[str]
) -> Header:
    metadata = {METADATA_KEY: {"from": origin, "assumed": assumed}}
    unchecked = Header(
        settings,
        schema,
        settings.new_table().totals | {"running": inherited_statistics()} | totals,
        "float32",
        True,
        features,
        metadata,
    )
    header = Header.from_map(unchecked.to_map())
    # As a live model holds them, so that the command and `import_model` lead to the same bytes.
    table = settings.new_table()
    table.totals = header.totals
    return header._replace(totals=table.totals)


def fresh_state(header: Header, piece: slice) -> Records:
    state = new_state(header, piece.stop - piece.start)
    state["uses"] = 1  # every id counts as learned
    return state


class _Rows:
    def __init__(self, source: Source, model: Foreign, header: Header) -> None:
        self._source, self._model, self._header = source, model, header

    def _checked(self, numbers: Floats, piece: slice, what: str, lowest: float) -> Floats:
        if numbers.size and not (numbers.min() >= lowest and numbers.max() < np.inf):
            place = tuple(np.argwhere(~((numbers >= lowest) & (numbers < np.inf)))[0])
            raise self._source.refusal(
                f"id {piece.start + place[0]} has the {what} {numbers[place]:g}: "
                "the file is damaged, or the training diverged"
            )
        return numbers

    def _fill(self, vectors: Floats | None, linear: Floats, piece: slice, slot: int) -> None:
        model, k = self._model, self._header.settings.k
        what, lowest = ("AdaGrad sum", 1.0) if slot else ("weight", float(np.finfo(np.float32).min))
        if vectors is not None and model.vectors is not None and k:
            vectors[:, :, :k] = self._checked(model.vectors(piece)[:, :, slot, :k], piece, what, lowest)
        if model.linear is not None:
            linear[:] = self._checked(model.linear(piece)[:, slot], piece, what, lowest)

    def features(self, piece: slice) -> Features:
        keys = np.arange(piece.start, piece.stop, dtype=np.uint64)
        return keys, np.full(len(keys), layout.NO_FIELD, np.uint16)

    def weights(self, piece: slice) -> Records:
        weights = np.zeros(piece.stop - piece.start, weight_record(self._header))
        self._fill(weights["vectors"], weights["linear"], piece, slot=0)
        return weights

    def state(self, piece: slice) -> Records:
        state = fresh_state(self._header, piece)
        if self._model.has_sums:
            per_weight = self._header.settings.update_rule.per_weight
            self._fill(state["vector_sums"] if per_weight else None, state["linear_sum"], piece, slot=1)
        return state


def contents_of(source: Source, model: Foreign, options: Options) -> Contents:
    check_shape(source, model.ids, model.columns, model.k)
    optimizer, assumed_rates = optimizer_for(model.rules, options, model.k > 0, model.has_sums)
    assumed = [*model.assumed, *assumed_rates]
    k = padded(model.k) if _uses_padding(model) else model.k
    with source.blamed():
        settings = Settings(kind=model.kind, k=k, rules=model.rules, optimizer=optimizer, on_unknown_field="add")
        schema = settings.new_schema(Field(str(number), "id") for number in range(model.columns))
        totals = {"bias": model.bias, "bias_sum": model.bias_sum, "pair_scale": 1.0}
        header = checked_header(settings, schema, totals, model.ids, model.origin, assumed)
    rows = _Rows(source, model, header)
    return Contents(header, rows.features, rows.weights, rows.state, model.origin, tuple(assumed))
