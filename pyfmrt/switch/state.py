"""All that a switch is made of, and the changes from one state to the next.

A change returns a new State and leaves the old one usable, so one that fails has changed nothing.
Learning changes the tables, the window and the hedge in place.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import CapacityError, InputError
from pyfmrt.optimizers import SGD, AdaGrad, Adam, DPAdam
from pyfmrt.privacy.online import OnlineBatcher
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import Field, FieldKind, Schema
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import finishing, readiness, tables
from pyfmrt.switch._hedge import Hedge
from pyfmrt.switch._overlap import ROLE, Overlap
from pyfmrt.switch._pair import DenseMap, Pair
from pyfmrt.switch._stage import Stage
from pyfmrt.switch._window import MAX_ROWS, Window
from pyfmrt.switch.linking import find_links
from pyfmrt.switch.provenance import Provenance, pairs_in
from pyfmrt.switch.recovery import Recovery
from pyfmrt.switch.sample import Sample
from pyfmrt.switch.spaces import Links, Reading, Spaces, renumbering, successor
from pyfmrt.util.caching import cached_property

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_CERTAIN = 1e100  # a lead that gives the old model all the weight


def _quietly(fit: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The host's NumPy may be set to raise on underflow. What is fitted is bounded before it is stored."""

    @wraps(fit)
    def quiet(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            with np.errstate(all="ignore"):
                return fit(*arguments, **keywords)
        except MemoryError as error:  # as a pyfmrt.Error, which tells a Runtime that it can go on
            raise CapacityError("out of memory in a step of the switch, which has changed nothing") from error

    return quiet


def map_settings(settings: Settings) -> Settings:
    """The running map is stored as a model that takes no steps of its own."""
    kind = "fm" if settings.network else settings.kind
    return replace(
        settings, kind=kind, network=None, buckets=None, optimizer=SGD(0, 0, 0, 0), min_count=1, dtype="float32"
    )


def plain(model: ModelParts) -> ModelParts:
    """The same table, for fitting: it is addressed by the keys that it stores, as the window is, and is not private."""
    optimizer = model.settings.optimizer
    if model.settings.private:
        optimizer = Adam() if isinstance(optimizer, DPAdam) else SGD()
    return model._replace(settings=replace(model.settings, buckets=None, optimizer=optimizer))


@dataclass(frozen=True)
class State:
    """`models` has "old", "new" and "map" in the overlap, and "old" and "new" after it, when both have the new fields.

    A state that only scores has no window, and only the models that it scores with.

    Under privacy only "old" learns, by its own noised steps. "new" stays empty and has no weight, the hedge sees no
    loss, and the window and the map take only the overlap's rows that have both spaces, which are public.
    """

    retiring: tuple[str, ...]
    arriving: tuple[Field, ...]
    is_cut: bool
    models: Mapping[str, ModelParts]
    hedge: Hedge
    metadata: dict[str, Any]
    window: Window | None = None
    rows_before: int = 0  # that the model had learned when the switch began
    links: Links = field(default_factory=dict)
    next_linking: int = MAX_ROWS  # in rows that the window has seen
    dense_map: Floats | None = None
    rows_when_frozen: int = 0
    provenance: Provenance = field(default_factory=Provenance)
    batcher: OnlineBatcher | None = None  # of a private model that learns; never saved

    @property
    def phase_rows(self) -> int:
        """The rows that have taught the map, or those since cut-over."""
        if self.is_cut:
            return self.hedge.rounds
        return self.rows_when_frozen if self.window is None else self.window.seen

    @property
    def settings(self) -> Settings:
        return self.models["old"].settings

    @cached_property
    def spaces(self) -> Spaces:
        return Spaces(self.settings, self.models["old"].schema, self.models["new"].schema, self.retiring, self.arriving)

    @cached_property
    def schema(self) -> Schema:
        """What rows are encoded with. Retired fields are read as tokens, and thrown away."""
        unscored = [Field(name, "categorical") for name in self.retiring] if self.is_cut else self.arriving
        return Reading(self.settings, self.models["old"].schema, unscored)

    def _sample(self) -> Sample:
        assert self.window is not None
        return Sample.of(self.window)

    def stage(self, schema: Schema | None = None) -> Stage:
        """`schema` may be that of an earlier stage with the same fields, so that encoded rows stay usable."""
        stage = self._stage(schema)
        if self.window is not None and self.settings.private:
            stage.private_engine, stage.batcher = Engine(*self.models["old"][:3]), self.batcher
        return stage

    def _stage(self, schema: Schema | None) -> Stage:
        old = self.models["old"]
        common = self.settings, schema or self.schema, len(old.schema), old.table
        if self.window is None:
            return Stage(*common, self.models["new"].table, self.hedge) if self.is_cut else Stage(*common)
        if self.is_cut:
            return Pair(*common, self.models["new"].table, self.hedge, self.window, self._dense())
        spaces = self.spaces
        roles = np.zeros(len(spaces.both), ROLE)
        roles["new_number"], roles["group"] = spaces.new_numbers[: len(roles)], -1
        for number, group in enumerate(spaces.groups(self.links)):
            for member in group.retiring + group.arriving:
                link = self.links[spaces.name(member)]
                roles[member] = link.ridge, link.memory, spaces.new_numbers[member], number
        others = self.models["new"].table, self.models["map"].table
        return Overlap(*common, *others, self.window, self.next_linking, roles, spaces.origins(self.links))

    def _dense(self) -> DenseMap | None:
        if self.dense_map is None:
            return None
        schema, names = self.models["old"].schema, [str(name) for name, _ in self.arriving]
        keys = np.array([schema.keys_of(name, 1)[0] for name in names], np.uint64)
        fields = np.array([schema.numbers[name] for name in names], np.uint16)
        return DenseMap(self.dense_map, keys, fields, len(schema), isinstance(self.settings.optimizer, AdaGrad))

    @_quietly
    def linked(self) -> "State":
        """With links for the fields in the window. The first links start the running map. Notes the window's pairs."""
        assert self.window is not None
        sample = self._sample()
        links = find_links(self.spaces, plain(self.models["old"]), sample, self.links)
        state = replace(self, links=links, next_linking=self.window.seen + MAX_ROWS)
        if links and not self.links:
            running = self.models["map"]
            state = replace(state, models={**self.models, "map": running._replace(table=running.settings.new_table())})
            stage = state.stage()
            assert isinstance(stage, Overlap)
            stage.teach_map(sample.batch())
        pairs = pairs_in(sample, self.spaces.groups(links))
        return replace(state, provenance=self.provenance.plus(pairs, state.models["map"].table))

    @_quietly
    def check_overlap(self) -> None:
        """Raises if a cut-over now would lose much of what the retiring fields know."""
        old, running = plain(self.models["old"]), self.models["map"]
        readiness.check_overlap(self.spaces, old, running, self._sample(), self.phase_rows)

    @_quietly
    def cut_over(self) -> "State":
        old, new, sample = plain(self.models["old"]), plain(self.models["new"]), self._sample()
        links = find_links(self.spaces, old, sample, self.links)
        overlap_rows = old.table.rows - self.rows_before
        recovery = Recovery(self.spaces, links, old, new, self.models["map"], sample, overlap_rows)
        models = {"old": recovery.model()._replace(settings=self.settings), "new": self.models["new"]}
        provenance = self.provenance.plus(pairs_in(sample, self.spaces.groups(links)), models["old"].table)
        state = replace(self, is_cut=True, models=models, links={}, provenance=provenance)
        if self.settings.private:  # the waiting rows are numbered for the old fields, so they go
            hedge = Hedge(self.hedge.selects, self.hedge.horizon, self.settings.seed, lead=_CERTAIN, rate=1)
            return replace(state, window=Window(), hedge=hedge, batcher=OnlineBatcher(self.settings))
        window = sample.renumbered(self.spaces.new_numbers).window(0)
        return replace(state, window=window, dense_map=recovery.dense_map())

    @_quietly
    def finished(self) -> ModelParts:
        old, new = plain(self.models["old"]), plain(self.models["new"])
        arriving = [new.schema.number_of(name) for name, _ in self.arriving]
        model = (
            old if self.settings.private else finishing.merged(old, new, self.hedge.weight, arriving, self._sample())
        )
        return model._replace(settings=self.settings, metadata=self.metadata)

    def _with_schemas(self, schemas: Mapping[str, Schema]) -> "State":
        assert self.window is not None
        state = replace(self, models={role: self.models[role]._replace(schema=schemas[role]) for role in schemas})
        window = self._sample().renumbered(renumbering(self.schema, state.schema)).window(self.window.seen)
        return replace(state, window=window)

    def with_kinds(self, kinds: Mapping[str, FieldKind]) -> "State":
        """See `Schema.with_kinds`."""
        models = {role: model._replace(schema=model.schema.with_kinds(kinds)) for role, model in self.models.items()}
        arriving = tuple(Field(name, kinds.get(str(name), kind)) for name, kind in self.arriving)
        return replace(self, models=models, arriving=arriving)

    def plus(self, fields: Sequence[Field]) -> "State":
        """With more fields that carry on."""
        if not self.is_cut and all(any(is_id(kind) for _, kind in side) for side in (fields, self.arriving)):
            raise InputError("id fields are arriving, so another would change their positions: add it after cut_over()")
        return self._with_schemas({role: model.schema.plus(fields) for role, model in self.models.items()})

    def without(self, name: str) -> "State":
        """With a field taken out of the schemas. The caller erases its features."""
        schemas = {role: model.schema.without(model.schema.number_of(name)) for role, model in self.models.items()}
        state, arriving = self._with_schemas(schemas), tuple(kept for kept in self.arriving if kept.name != name)
        return state if arriving == self.arriving else replace(state, arriving=arriving, dense_map=None)

    def forgetting(self, keys: Sequence[int]) -> tuple["State", list[int]]:
        """Without a trace of these keys in the window, and the arriving ids that were given their weights.

        The caller erases the features of both.
        """
        assert self.window is not None
        sample, erased, provenance = self._sample(), np.array(keys, np.uint64), self.provenance
        if self.links:  # or the map has learned nothing yet
            latest = pairs_in(sample, self.spaces.groups(self.links))
            provenance = provenance._replace(chunks=(*provenance.chunks, latest))
        provenance, copies = provenance.without(erased)
        state = replace(self, provenance=provenance)
        if (gone := np.isin(sample.entries["key"], erased)).any():
            window = sample.where(~np.isin(sample.rows, sample.rows[gone])).window(self.window.seen)
            state = replace(state, window=window)
        return state, copies


@_quietly
def begun(
    old: ModelParts, retiring: Sequence[str], arriving: Sequence[Field], hedge: Hedge, batcher: OnlineBatcher | None
) -> State:
    """The new model starts as the old one without the retiring fields."""
    settings = old.settings
    spaces = Spaces(settings, old.schema, successor(settings, old.schema, retiring, arriving), retiring, arriving)
    if settings.private:
        new = ModelParts(settings, spaces.new, settings.new_table(), {})
    else:
        new = tables.emptied(old, spaces.new)
        tables.carry_over(old, *tables.carried_features(old, spaces.new), new, spaces.origins({}))
    running = ModelParts(map_settings(settings), spaces.new, map_settings(settings).new_table(), {})
    models = {"old": old._replace(metadata={}), "new": new, "map": running}
    sides = tuple(retiring), tuple(arriving)
    return State(*sides, False, models, hedge, old.metadata, Window(), old.table.rows, batcher=batcher)
