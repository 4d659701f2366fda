"""A switch at one instant, and its file. docs/reference/file-formats.md has what scoring needs.

The header's `learning` is nil if the switch is frozen. Otherwise it has `rows_before`, `links` (by field: `group`,
`ridge`, `memory`, `strengths`), `next_linking`, `window_seen`, `window_rows`, `window_entries`, `dense_columns`,
`pairs` and `compacted_pairs`. These arrays are for learning:

- Those of `map` are a model's, whose `linear_sum` is a feature's precision. A DeepFM's map is an FM, and a private
    model's `new` is empty.
- `window/lengths` has an int64 for each kept row, oldest first.
- `window/entries` has, for each token, a uint64 key, float32 value, uint16 field and uint16 flags. Fields are numbered
    as in `old`, and during the overlap the arriving ones follow. With buckets, a key here and in `map` is the bucket's.
- `pairs`, unless there are none, has two uint64 each: an arriving key, and a retiring key that came with it or 0 for
    many.
- `dense_map` has float64 rows of `dense_columns`: one for each arriving field, the retired linear weights, and their
    AdaGrad sums.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from pyfmrt import limits
from pyfmrt.data.blocks import Floats
from pyfmrt.errors import InputError
from pyfmrt.optimizers import Private
from pyfmrt.privacy.online import OnlineBatcher
from pyfmrt.schema import named_field
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Extent, Reader, chunk_rows
from pyfmrt.storage.header import SWITCH, Header, check_requirements, field_from_map, field_to_map, plain_metadata
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.switch._hedge import Hedge
from pyfmrt.switch._window import MAX_ENTRIES, MAX_ROWS, Window
from pyfmrt.switch.eligibility import check_settings
from pyfmrt.switch.provenance import Provenance
from pyfmrt.switch.recovery import MAX_DENSE_NUMBERS, takes_dense_map
from pyfmrt.switch.spaces import Link
from pyfmrt.switch.state import State, map_settings
from pyfmrt.table import layout
from pyfmrt.table.layout import ENTRY, Bytes
from pyfmrt.util import checks

MODES = ("combine", "select")
PHASES = ("overlap", "cut_over")
MAX_ROUNDS = 2**62
_MAX_NUMBER = 1e300
_KIND_NAMES = {"fm": "an FM", "ffm": "an FFM", "deepfm": "a DeepFM"}


def checked_horizon(horizon: object) -> int:
    """0 stands for None."""
    return 0 if horizon is None else checks.whole_number("horizon", horizon, 3, MAX_ROUNDS)


def _scoring_roles(is_cut: bool) -> list[str]:
    return ["old", "new"] if is_cut else ["old"]


def _extent(rows: int, row_bytes: int) -> Extent:
    return Extent(rows, row_bytes, max(rows, 1))


def _learning_extents(learning: Mapping[str, Any], arriving: int) -> dict[str, Extent]:
    rows = checks.whole_number("window_rows", learning["window_rows"], 0, MAX_ROWS)
    entries = checks.whole_number("window_entries", learning["window_entries"], 0, MAX_ENTRIES)
    columns = checks.whole_number("dense_columns", learning["dense_columns"], 0, MAX_DENSE_NUMBERS // max(arriving, 1))
    extents = {
        "window/lengths": _extent(rows, 8),
        "window/entries": _extent(entries, ENTRY.itemsize),
        "dense_map": _extent((arriving + 2) * columns, 8),
    }
    if pairs := checks.whole_number("pairs", learning["pairs"], 0, MAX_ROUNDS):
        extents["pairs"] = Extent(pairs, 16, chunk_rows(16))
    return extents


class SwitchSnapshot:
    """Made while no row is being learned. After that, learning may go on until it is closed.

    `summary` is plain data, and with the models in `scoring` it is all that scoring needs.
    """

    def __init__(self, state: State, scoring_only: bool = False) -> None:
        hedge = state.hedge
        self.summary: dict[str, Any] = {
            "phase": PHASES[state.is_cut],
            "retiring": list(state.retiring),
            "arriving": [field_to_map(field) for field in state.arriving],
            "mode": MODES[hedge.selects],
            "horizon": hedge.horizon or None,
            "rows": state.phase_rows,
            "hedge": {"rounds": hedge.rounds, "lead": hedge.lead, "rate": hedge.rate, "gap": hedge.gap},
            "metadata": plain_metadata(state.metadata),
        }
        self._learning: dict[str, Any] | None = None
        if state.window is not None and not scoring_only:
            entries, lengths = state.window.contents()
            dense = np.empty((0, 0)) if state.dense_map is None else state.dense_map.copy()
            self._arrays = {"window/lengths": lengths, "window/entries": entries, "dense_map": dense}
            self._arrays["pairs"] = state.provenance.pairs()
            self._learning = {
                "pairs": len(self._arrays["pairs"]),
                "compacted_pairs": state.provenance.compacted,
                "rows_before": state.rows_before,
                "links": {name: link._asdict() for name, link in state.links.items()},
                "next_linking": state.next_linking,
                "window_seen": state.window.seen,
                "window_rows": len(lengths),
                "window_entries": len(entries),
                "dense_columns": dense.shape[1],
            }
        roles = _scoring_roles(state.is_cut) if scoring_only else list(state.models)
        with contextlib.ExitStack() as opened:
            self.models = {
                role: opened.enter_context(ModelSnapshot(state.models[role], scoring_only)) for role in roles
            }
            self._opened = opened.pop_all()
        self.scoring = {role: self.models[role] for role in _scoring_roles(state.is_cut)}

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> "SwitchSnapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, file: BinaryIO, dtype: str | None = None, **extra: Any) -> None:
        """With a `dtype`, writes what freezing and then saving would, without the copy."""
        learning = self._learning if dtype is None else None
        headers = {}
        arrays: dict[str, tuple[Extent, Iterable[Bytes]]] = {}
        for role, snapshot in (self.scoring if learning is None else self.models).items():
            header = snapshot.header(dtype)
            headers[role], pieces = header.to_map(), snapshot.arrays(header)
            arrays |= {f"{role}/{name}": (size, pieces[name]) for name, size in modelfile.extents_of(header).items()}
        if learning is not None:
            for name, size in _learning_extents(learning, len(self.summary["arriving"])).items():
                arrays[name] = size, [self._arrays[name].reshape(-1).view(np.uint8)]
        stored = {"requires": [SWITCH], "switch": self.summary, "learning": learning, "models": headers}
        container.write(file, stored | extra, arrays)


def _hedge(summary: Any, seed: int) -> Hedge:
    stored = summary["hedge"]
    return Hedge(
        checks.choice("mode", summary["mode"], MODES) == "select",
        checked_horizon(summary["horizon"]),
        seed,
        checks.whole_number("rounds", stored["rounds"], 0, MAX_ROUNDS),
        checks.number("lead", stored["lead"], -1e150, 1e150),
        checks.number("rate", stored["rate"], 1e-101, 1e100) if stored["rate"] != 0 else 0,
        checks.number("gap", stored["gap"], 0, _MAX_NUMBER),
    )


def scoring_state(summary: Any, models: Mapping[str, ModelParts]) -> State:
    """A state that only scores, from a snapshot's summary and its scoring models. Raises ModelFileError."""
    with modelfile.as_file_error("a switch"):
        is_cut = checks.choice("phase", summary["phase"], PHASES) == "cut_over"
        models = {role: models[role] for role in _scoring_roles(is_cut)}
        old = models["old"]
        check_settings(old.settings)
        retiring = tuple(str(named_field(name, "categorical").name) for name in summary["retiring"])
        arriving = tuple(named_field(*field_from_map(stored)) for stored in summary["arriving"])
        metadata = plain_metadata(summary["metadata"])
        hedge, rows = _hedge(summary, old.settings.seed), checks.whole_number("rows", summary["rows"], 0, MAX_ROUNDS)
        state = State(retiring, arriving, is_cut, models, hedge, metadata, rows_when_frozen=rows)
        names, kinds = [*retiring, *(name for name, _ in arriving)], dict(state.schema.fields)
        if (
            len(set(names)) != len(names)
            or not kinds.keys() >= set(retiring)
            or any(kinds.get(name) != kind for name, kind in arriving)
            or any(
                (model.settings, model.schema.fields) != (old.settings, old.schema.fields) for model in models.values()
            )
        ):
            raise InputError("its fields or settings do not fit its models")
        return state


def _link(stored: Any, old_fields: int) -> Link:
    strengths = tuple(checks.number("a strength", strength, 0, _MAX_NUMBER) for strength in stored["strengths"])
    return Link(
        checks.whole_number("a group", stored["group"], 0, limits.MAX_FIELDS),
        checks.number("ridge", stored["ridge"], 1e-29, 1e36),
        checks.number("memory", stored["memory"], 1e-29, 1e36),
        strengths[:old_fields],
    )


def _check_overlap(state: State) -> None:
    old, new, running = (state.models[role] for role in ("old", "new", "map"))
    carried = {name: kind for name, kind in state.schema.kinds().items() if name not in state.retiring}
    if (
        (new.settings, running.settings) != (old.settings, map_settings(old.settings))
        or new.schema.fields != running.schema.fields
        or new.schema.kinds() != carried
        or not state.links.keys() <= {*state.retiring, *(name for name, _ in state.arriving)}
    ):
        raise InputError("its fields or settings do not fit its models")


def _checked_dense_map(state: State, numbers: Floats) -> Floats | None:
    if not len(numbers):
        return None
    dense = numbers.reshape(len(state.arriving) + 2, -1)
    if not (
        state.is_cut
        and takes_dense_map(state.settings)
        and {kind for _, kind in state.arriving} == {"numeric"}
        and (np.abs(dense) <= 1e100).all()
        and (dense[-1] > 0).all()
    ):
        raise InputError("it holds a dense map that no switch can have")
    return dense


def _learning_state(state: State, models: dict[str, ModelParts], learning: Any, reader: Reader) -> State:
    extents = _learning_extents(learning, len(state.arriving))
    lengths = reader.rows("window/lengths", 0, extents["window/lengths"].rows).reshape(-1).view(np.int64)
    entries = reader.rows("window/entries", 0, extents["window/entries"].rows).reshape(-1).view(ENTRY)
    fields = (models["old"].schema if state.is_cut else state.schema).numbers.values()
    if (
        ((lengths < 1) | (lengths > MAX_ENTRIES)).any()
        or lengths.sum() != len(entries)
        or not np.isin(entries["field"], [*fields, layout.NO_FIELD]).all()
        or not (np.abs(entries["value"]) <= 2 * limits.MAX_MAGNITUDE).all()
    ):
        raise InputError("its window holds rows that no switch can have")
    dense = reader.rows("dense_map", 0, extents["dense_map"].rows).reshape(-1).view(np.float64)
    pairs = [reader.rows("pairs", 0, learning["pairs"]).view(np.uint64)] if learning["pairs"] else []
    compacted = checks.whole_number("compacted_pairs", learning["compacted_pairs"], 0, MAX_ROUNDS)
    window = Window()
    window.extend(entries.view(np.uint8), lengths)
    window.seen = checks.whole_number("window_seen", learning["window_seen"], 0, MAX_ROUNDS // 2)
    state = replace(
        state,
        models=models,
        window=window,
        dense_map=_checked_dense_map(state, dense),
        provenance=Provenance(tuple(pairs), compacted),
        rows_before=checks.whole_number("rows_before", learning["rows_before"], 0, MAX_ROUNDS),
        links={name: _link(link, len(models["old"].schema)) for name, link in learning["links"].items()},
        next_linking=checks.whole_number("next_linking", learning["next_linking"], 0, MAX_ROUNDS),
        batcher=OnlineBatcher(state.settings) if state.settings.private else None,
    )
    if not state.is_cut:
        _check_overlap(state)
    return state


def read_headers(file: BinaryIO) -> tuple[Reader, dict[str, Header]]:
    """Each model's header, by role, once the file is known to have the size that they describe."""
    reader = Reader(file)
    with modelfile.as_file_error("a switch"):
        stored = reader.header
        check_requirements(stored["requires"], {SWITCH})
        summary, learning = stored["switch"], stored["learning"]
        scoring = _scoring_roles(summary["phase"] == "cut_over")
        roles = scoring if learning is None or len(scoring) == 2 else ["old", "new", "map"]
        headers = {role: Header.from_map(stored["models"][role]) for role in roles}
        if any(header.has_state != (learning is not None) for header in headers.values()):
            raise InputError("only a part of it can learn")
        extents = {
            f"{role}/{name}": extent
            for role, header in headers.items()
            for name, extent in modelfile.extents_of(header).items()
        }
        if learning is not None:
            extents |= _learning_extents(learning, len(summary["arriving"]))
    reader.expect(extents)
    return reader, headers


def read(file: BinaryIO, mapped: bool = False, verify: bool = True) -> State:
    reader, headers = read_headers(file)
    summary, learning = reader.header["switch"], reader.header["learning"]
    if verify:
        reader.verify()
    models = {
        role: modelfile.read_parts(reader.section(f"{role}/"), headers[role], mapped, verify)
        for role in (_scoring_roles(summary["phase"] == "cut_over") if mapped else headers)
    }
    state = scoring_state(summary, models)
    if mapped or learning is None:
        return state
    with modelfile.as_file_error("a switch"):
        return _learning_state(state, models, learning, reader)


def facts(file: BinaryIO) -> Iterator[tuple[str, object]]:
    """What `pyfmrt inspect` shows."""
    state, reader = read(file, mapped=True), Reader(file)
    old, hedge = state.models["old"], state.hedge
    yield "format version", reader.version
    yield "bytes", f"{reader.size:,}"
    yield "model", f"SpaceSwitch of {_KIND_NAMES[old.settings.kind]}, k = {old.settings.k}, {old.settings.task}"
    yield "weights", layout.DTYPES[old.table.storage] + (", with state" if reader.header["learning"] else ", frozen")
    yield "phase", PHASES[state.is_cut]
    yield "mode", MODES[hedge.selects]
    yield "retiring", ", ".join(state.retiring)
    yield "arriving", ", ".join(str(name) for name, _ in state.arriving)
    yield "rows learned", f"{old.table.rows:,}"
    if isinstance(budget := old.settings.optimizer, Private):
        yield "privacy spent", "epsilon {:g}, delta {:g}".format(*old.table.ledger.spent(budget))
    if state.is_cut:
        yield "rows since cut-over", f"{hedge.rounds:,}"
        yield "old model's weight", f"{hedge.weight:.6g}"
    for role, model in state.models.items():
        yield f"{role} model's features", f"{model.table.count:,}"
    for name, value in state.metadata.items():
        yield f"metadata {name}", value
