"""SpaceSwitch: checks what callers give it, and lets one change in at a time."""

import contextlib
import io
import logging
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Block, Floats, Source, schema_for
from pyfmrt.data.sources import open_source
from pyfmrt.engine._auction import Candidates
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model, from_parts
from pyfmrt.passes import explanation, scoring
from pyfmrt.passes.scoring import Prepared, check_names
from pyfmrt.passes.training import label_need
from pyfmrt.privacy import repeats
from pyfmrt.privacy.vocabulary import check_new_field
from pyfmrt.schema import Field, FieldKind, FieldsArgument, Schema, named_field, parse_fields
from pyfmrt.scorer import Scorer, describe, engine_of
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import switchfile
from pyfmrt.switch._arrays import table_keys
from pyfmrt.switch._hedge import Hedge
from pyfmrt.switch._stage import Stage, SwitchBase
from pyfmrt.switch.eligibility import check_model
from pyfmrt.switch.state import State, begun, plain
from pyfmrt.switch.switchfile import MODES, PHASES, SwitchSnapshot
from pyfmrt.table import layout
from pyfmrt.util import checks, files
from pyfmrt.util.parallel import ahead, checked_threads


def checked_sides(schema: Schema, retiring: Any, arriving: FieldsArgument) -> tuple[list[str], list[Field]]:
    if isinstance(retiring, str | bytes) or not isinstance(retiring, Iterable):
        raise InputError(f"retiring must be a list of field names, not {short_repr(retiring)}")
    numbers, fields = sorted(set(map(schema.number_of, retiring))), parse_fields(arriving, schema.private)
    if not numbers or not fields:
        raise InputError(
            "a switch needs a retiring and an arriving field: for one alone, use add_field or remove_field"
        )
    for name, _ in fields:
        if name in schema.numbers:
            raise InputError(f"the model already has a field {short_repr(name)}: an arriving field needs a new name")
    Schema(fields)  # refuses a name that is given twice
    return [str(schema.fields[number].name) for number in numbers], fields


class SpaceSwitch(SwitchBase):
    """Carries what `model` has learned about its `retiring` fields over to the `arriving` ones.

    `arriving` is given as a model's fields are. The switch takes the model over, and `model` itself then only scores.
    After cut-over, the `mode` "combine" weighs the old and the new model's scores, and "select" draws one of them at
    each `learn`. `horizon`, the number of rows from cut-over to finish, selects the paper's fixed rate.
    docs/background/switching.md has the method.
    """

    def __init__(
        self,
        model: Model,
        retiring: Iterable[str],
        arriving: FieldsArgument,
        mode: str = "combine",
        *,
        horizon: int | None = None,
    ) -> None:
        if hasattr(self, "_state"):
            raise InputError("a switch cannot be initialised twice")
        if isinstance(model, SpaceSwitch):
            raise InputError("a switch takes a model, and this is a SpaceSwitch: finish or abandon the switch first")
        if not isinstance(model, Model):
            raise InputError(f"a switch takes a model first, not {short_repr(model)}")
        if engine_of(model).owner_lock is not None:
            raise InputError("this model belongs to a Runtime: call the Runtime's begin_switch(), or switch a copy")
        self._begin(model, retiring, arriving, mode, horizon)

    def _begin(
        self, model: Model, retiring: Iterable[str], arriving: FieldsArgument, mode: str, horizon: int | None
    ) -> None:
        selects = checks.choice("mode", mode, MODES) == "select"
        engine = engine_of(model)
        engine.hand_over()
        try:
            old = describe(model)
            hedge = Hedge(selects, switchfile.checked_horizon(horizon), old.settings.seed)
            names, fields = checked_sides(old.schema, retiring, arriving)
            check_model(old, names)
            with engine.between_steps():
                self._open(begun(old, names, fields, hedge, engine.batcher), model)
        except BaseException:
            engine.take_back()
            raise
        self._stage.take_counts_from(engine)

    def _open(self, state: State, model: Model | None) -> None:
        self._after_fork()
        self._model, self._ended = model, ""
        self._views: weakref.WeakKeyDictionary[Prepared, tuple[Schema, tuple[Candidates, Candidates]]]
        self._views = weakref.WeakKeyDictionary()
        self._stage, self._state, self._learns = state.stage(), state, state.window is not None

    def _after_fork(self) -> None:
        # The batch lock is taken first. A batch holds it throughout, so that its fields stay as they are.
        self._batch_lock, self._step_lock = threading.RLock(), threading.RLock()

    def _enter(self, state: State, stage: Stage | None = None) -> None:
        """With the step lock held."""
        earlier = self._stage
        if stage is None:
            stage = state.stage(earlier.schema if state.schema.signature == earlier.schema.signature else None)
        stage.take_counts_from(earlier)
        self._stage, self._state = stage, state

    def _check_initialised(self) -> None:
        engine_of(self)

    def _check_writable(self) -> None:
        self._check_initialised()
        if self._ended:
            raise InputError(f"this switch is {self._ended}: use the model that it gave")
        if not self._learns:
            raise InputError("this switch is frozen or mapped, so it only scores: load the full file, without mmap")

    def _check_changeable(self) -> None:
        self._check_writable()
        self._stage.check_owner()
        if self._step_lock._is_owned():  # type: ignore[attr-defined]
            raise InputError("a signal handler or a finalizer cannot change a switch whose step it has interrupted")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[State]:
        self._check_changeable()
        with self._batch_lock, self._step_lock:
            self._check_writable()
            yield self._state

    def _check_free(self, call: str) -> None:
        self._check_initialised()
        if self._stage.owner_lock is not None:
            raise InputError(f"this switch belongs to a Runtime: call the Runtime's {call}()")

    def _catch_up(self) -> None:
        self._enter(self._state.linked())

    def cut_over(self) -> None:
        """Ends the overlap, after which the retiring fields are ignored. It is refused while too few rows had both."""
        self._check_free("cut_over")
        self._check_overlap()
        self._cut_over()

    def _check_overlap(self) -> None:
        with self._changing() as state:
            if not state.is_cut:
                state.check_overlap()

    def _cut_over(self) -> None:
        with self._changing() as state:
            if state.is_cut:
                raise InputError("this switch has cut over already")
            if state.phase_rows == 0:
                logging.getLogger("pyfmrt").warning("no row of the overlap had both spaces, so nothing is carried over")
            self._enter(state.cut_over())
            self._model = None

    def _end(self, how: str, result: ModelParts, model: Model) -> None:
        """Scoring goes on, with the result, so that no request fails while the caller swaps the two."""
        models = dict.fromkeys(self._state.models.keys() - {"map"}, result)
        state = replace(self._state, models=models, window=None, links={}, dense_map=None)
        self._enter(state, Stage(result.settings, state.schema, len(result.schema), result.table))
        self._ended, self._learns, self._model = how, False, None
        engine_of(model).take_counts_from(self._stage)
        engine_of(model).batcher = state.batcher

    def finish(self) -> Model:
        """Returns one plain model that scores as the pair does, without the retired fields."""
        self._check_free("finish_switch")
        return self._finish()

    def _finish(self) -> Model:
        with self._changing() as state:
            if not state.is_cut:
                raise InputError("call cut_over() before finishing, or abandon the switch to get the old model back")
            result = state.finished()
            model = from_parts(result)
            self._end("finished", result, model)
            return model

    def abandon(self) -> Model:
        """Before cut-over, gives the model back. It has learned the overlap as if there had been no switch."""
        self._check_free("abandon_switch")
        return self._abandon()

    def _abandon(self) -> Model:
        with self._changing() as state:
            if state.is_cut:
                raise InputError("this switch has cut over, so the retiring fields are gone: finish it instead")
            old = state.models["old"]
            model = from_parts(old) if self._model is None else self._model
            self._end("abandoned", old, model)
            engine = engine_of(model)
            engine.replace_schema(engine.schema, old.schema)
            model.metadata = state.metadata
            engine.take_back()
            return model

    def _admit(self, source: Source, threads: int) -> tuple[Schema, Iterable[Block]]:
        """Checks every row and adds new fields, and gives the rows to learn. Only a lazy source is read again."""
        need, before = label_need(self._state.settings), self._stage.schema
        schema, has_grown = schema_for(source, before), False
        while True:
            added = schema.fields[len(before) :]
            kinds = {
                str(now.name): now.kind for now, then in zip(schema.fields, before.fields, strict=False) if now != then
            }
            reading = before if schema is before else self._state.with_kinds(kinds).plus(added).schema
            kept: list[Block] = []
            unknown: dict[str | int, int] = {}
            for block in ahead(source.blocks(reading, need), threads):
                unknown |= dict.fromkeys(block.batch.unknown, 0)
                kept += [] if source.lazy else [block]
            if not unknown or not schema.grows or has_grown:
                break
            schema, has_grown = schema.grown(unknown)[0], True
        for block in () if schema.grows else kept:
            check_names(self._stage, source, reading, block)
        self._stage.apply_unknown_policy(unknown, 0, True)
        if reading.signature != before.signature:
            with self._changing() as state:
                self._enter(state.with_kinds(kinds).plus(added))
        return reading, ahead(source.blocks(reading, need), threads) if source.lazy else kept

    def learn_many(self, rows: Any, labels: Any = None, weights: Any = None, threads: int = 1) -> Floats:
        """See `Model.learn_many`. Only one thread learns at a time."""
        self._check_changeable()
        source = open_source(rows, labels, weights, label_need(self._state.settings), learning=True)
        with self._batch_lock:
            self._check_writable()
            schema, blocks = self._admit(source, checked_threads(threads))
            if (batcher := self._state.batcher) is not None:
                batcher.repeats.note(repeats.file_marks(rows))
            return np.concatenate([np.empty(0), *(self._learn_block(block, schema) for block in blocks)])

    def _learn_block(self, block: Block, schema: Schema) -> Floats:
        assert block.labels is not None
        batch, scores, done = block.batch, np.empty(block.batch.rows), 0
        labels = np.maximum(block.labels, 0) if self._state.settings.binary else block.labels
        self._stage.apply_unknown_policy(batch.unknown, batch.unknown_count, True)
        if (batcher := self._state.batcher) is not None:
            batcher.repeats.note(repeats.batch_marks(batch, labels))
        while done < batch.rows:
            stop = min(done + block.slice_rows, batch.rows)
            with self._step_lock:
                if self._ended or self._stage.schema.signature != schema.signature:  # by code that reading a row ran
                    raise InputError("the switch was changed while it was learning these rows")
                done = self._stage.learn_until_due(batch, labels, block.weights, scores, done, stop)
                if done < stop:
                    self._catch_up()
        return scores

    def score_many(self, rows: Any, threads: int = 1) -> Floats:
        """See `Model.score_many`."""
        blocks = scoring.scored_blocks(self._engine, open_source(rows), checked_threads(threads))
        return np.concatenate([np.empty(0), *(scores for _, scores in blocks)])

    def score_candidates(self, context: Any, candidates: Any, select: Any = None) -> Floats:
        """See `Model.score_candidates`."""
        stage = self._engine
        prepared = candidates if isinstance(candidates, Prepared) else Prepared(stage, candidates, keep=False)
        indices = None if select is None else scoring.checked_indices(select, len(prepared))
        schema, views = self._views.get(prepared, (None, None))
        if views is None or schema is not stage.schema:
            views = stage.views_of(scoring.encoded_for(prepared, stage), prepared is candidates)
            self._views[prepared] = stage.schema, views
        return stage.score_views(context, *views, indices)

    def prepare(self, candidates: Any) -> Prepared:
        """See `Model.prepare`."""
        return candidates if isinstance(candidates, Prepared) else Prepared(self._engine, candidates, keep=True)

    def explain(self, row: Any) -> dict[str, Any]:
        """See `Model.explain`. Each part is weighted as the score is."""
        state = self._state
        share = state.hedge.share if state.is_cut else 1.0
        unscored = state.schema.numbers.keys() - state.models["old"].schema.numbers.keys()
        ignored = [name for name in row if name in unscored] if isinstance(row, Mapping) else []
        if ignored:
            row = {name: value for name, value in row.items() if name not in unscored}
        whole: dict[str, Any] = {}
        for role, weight in (("old", share), ("new", 1 - share)):
            if weight:
                engine = Engine(*state.models[role][:3])
                engine.warned = self._stage.warned
                whole = _add_explanation(whole, explanation.explain(engine, row), weight)
        return {**whole, "ignored": whole["ignored"] + ignored}

    def add_field(self, name: str, kind: FieldKind = "categorical") -> None:
        """See `Model.add_field`."""
        field = named_field(name, kind)
        with self._changing() as state:
            check_new_field(state.settings)
            self._enter(state.plus([field]))

    def remove_field(self, name: str) -> None:
        """See `Model.remove_field`. Before cut-over, it refuses retiring and arriving fields."""
        with self._changing() as state:
            state.schema.number_of(name)
            if not all(name in model.schema.numbers for model in state.models.values()):
                raise InputError(f"the field {short_repr(name)} is being switched, so it cannot be removed")
            self._enter(state.without(name))
            for model in state.models.values():
                model.table.erase_field(model.schema.numbers[name])

    def forget(self, field: str, token: Any) -> bool:
        """See `Model.forget`. It also erases the switch's copies of the token."""
        self._check_changeable()
        with self._batch_lock:
            keys = self._state.schema.keys_of(field, token)
            if self._state.is_cut and field in self._state.retiring:  # its kind is no longer known
                with contextlib.suppress(InputError):
                    keys += Schema([Field(field, "id")]).keys_of(field, token)
            return self._erase(field, keys)

    def _erase(self, field: str, keys: list[int]) -> bool:
        with self._batch_lock:
            keys = table_keys(keys, self._state.settings.buckets or 0)
            with self._changing() as state:
                changed, copies = state.forgetting(keys)
                self._enter(changed)
                doomed = [(model, keys) for model in state.models.values() if field in model.schema.numbers]
                doomed.append((state.models["old" if state.is_cut else "map"], copies))
                return any([Engine(*plain(model)[:3]).erase(key) for model, own in doomed for key in own])  # noqa: C419

    def _snapshot(self, scoring_only: bool = False) -> SwitchSnapshot:
        self._check_initialised()
        with self._step_lock:
            if self._ended:
                self._check_writable()
            return SwitchSnapshot(self._state, scoring_only)

    def freeze(self, dtype: str = "float32") -> "SpaceSwitch":
        """See `Model.freeze`."""
        dtype = checks.choice("dtype", dtype, layout.STORAGE_TYPES)
        with self._snapshot() as whole:
            models = {
                role: ModelParts(snapshot.settings, snapshot.schema, snapshot.frozen_table(dtype), {})
                for role, snapshot in whole.scoring.items()
            }
        return from_state(switchfile.scoring_state(whole.summary, models))

    def save(self, path: files.PathArgument) -> None:
        """See `Model.save`."""
        with self._snapshot() as snapshot, files.replacing(path) as file:
            snapshot.write(file)

    def privacy_spent(self) -> tuple[float, float]:
        """See `Model.privacy_spent`."""
        return from_parts(self._state.models["old"]).privacy_spent()

    @property
    def phase(self) -> str:
        """One of "overlap", "cut_over", "finished" and "abandoned"."""
        return self._ended or PHASES[self._state.is_cut]

    @property
    def weights(self) -> tuple[float, float]:
        """The weights of the old and the new model, which sum to 1."""
        state = self._state
        weight = state.hedge.weight if state.is_cut else 1.0
        return weight, 1 - weight

    @property
    def metadata(self) -> dict[str, Any]:
        """See `Model.metadata`."""
        return self._state.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._check_fork()
        with self._step_lock:
            self._state = replace(self._state, metadata=metadata)

    @property
    def fields(self) -> dict[str, FieldKind]:
        """See `Model.fields`. The overlap has both sets."""
        state = self._state
        return (state.models["old"].schema if state.is_cut else state.schema).kinds()

    @property
    def n_features(self) -> int:
        """How many ids the larger of the two models holds."""
        return max(model.table.count for model in self._state.models.values())

    def stats(self) -> dict[str, int]:
        """See `Model.stats`. "switch_rows" counts the overlap's rows with both sets of fields, or those since."""
        state = self._state
        totals, window = state.models["old"].table.totals, state.window
        window_bytes = 0 if window is None else 16 * window.size
        return {
            "rows": totals["rows"],
            "features": self.n_features,
            "fields": len(self.fields),
            "unknown_fields": self._stage.unknown_count,
            "evictions": totals["evictions"],
            "bytes": sum(model.table.bytes for model in state.models.values()) + window_bytes,
            "switch_rows": state.phase_rows,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        with self._snapshot() as snapshot:
            snapshot.write(file)
        return _from_bytes, (file.getvalue(),)

    def __repr__(self) -> str:
        if not hasattr(self, "_state"):
            return super().__repr__()
        state = self._state
        arriving = [name for name, _ in state.arriving]
        return (
            f"<SpaceSwitch from {short_repr(list(state.retiring))} to {short_repr(arriving)}, "
            f"{MODES[state.hedge.selects]}, {self.phase}, weights {self.weights[0]:.3f} and {self.weights[1]:.3f}>"
        )


def _add_explanation(whole: dict[str, Any], part: dict[str, Any], weight: float) -> dict[str, Any]:
    total = {}
    for name, value in part.items():
        if isinstance(value, dict):
            earlier = whole.get(name, {})
            total[name] = earlier | {key: earlier.get(key, 0) + weight * amount for key, amount in value.items()}
        elif isinstance(value, list):  # a token is unseen only if neither model holds it
            total[name] = [item for item in value if item in whole.get(name, value)]
        else:
            total[name] = whole.get(name, 0) + weight * value
    return total


def begun_by_runtime(
    model: Model, retiring: Iterable[str], arriving: FieldsArgument, mode: str, horizon: int | None
) -> SpaceSwitch:
    switch = SpaceSwitch.__new__(SpaceSwitch)
    switch._begin(model, retiring, arriving, mode, horizon)
    return switch


def check_overlap(scorer: Scorer) -> None:
    """For a Runtime, whose journal replays a cut-over without this check."""
    if isinstance(scorer, SpaceSwitch):
        scorer._check_overlap()


def from_state(state: State) -> SpaceSwitch:
    switch = SpaceSwitch.__new__(SpaceSwitch)
    switch._open(state, None)
    return switch


def _from_bytes(data: bytes) -> SpaceSwitch:  # pickles name this function
    return from_state(switchfile.read(io.BytesIO(data)))
