"""All that must survive a crash. It changes only by records, so replaying the journal rebuilds it exactly."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.runtime._live import Downsampler
from pyfmrt.runtime.events.event import Event
from pyfmrt.runtime.state.batches import Batches, check_model
from pyfmrt.runtime.state.join import ClickJoin, in_pieces, without
from pyfmrt.runtime.wire import validation
from pyfmrt.runtime.wire.frames import NewerFormatError
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record, field_kind, unpack
from pyfmrt.schema import Schema
from pyfmrt.scorer import Scorer, describe
from pyfmrt.switch.switch import SpaceSwitch, begun_by_runtime

METRICS_WINDOW = 50_000
_NO_OUTCOMES = np.empty((0, 3), np.float32)


class Options(NamedTuple):
    """Journalled, since a replay must use those that held at the time."""

    click_window: float
    max_waiting: int
    downsample: bool


def _fields_of(schema: Schema) -> list[str | int]:
    return [*schema.numbers, *range(schema.id_count)]


def _lacking(schema: Schema, fields: Iterable[str | int]) -> set[str | int]:
    return {
        field
        for field in fields
        if (field >= schema.id_count if isinstance(field, int) else field not in schema.numbers)
    }


class State:
    """`load_model` gives the model that a REPLACE_MODEL record names."""

    def __init__(self, model: Scorer, options: Options, load_model: Callable[[str], Scorer]) -> None:
        self.options = options
        self.downsampler = Downsampler()
        self.downsampler.watch(METRICS_WINDOW, _NO_OUTCOMES)
        self.downsampler.downsamples = options.downsample
        self.join = ClickJoin(options.click_window, options.max_waiting)
        self.batches = Batches() if describe(model).settings.private else None
        self.position: bytes | None = None
        self.paused = False
        self.cursors: dict[str, int] = {}  # how far each event file has been read
        self.counts = {"refused_impressions": 0, "events": 0, "dropped_events": 0}
        self.departed: set[str | int] = set()  # names and positions of fields that were removed, retired or abandoned
        self.structure_version = 0  # changes that a delta cannot carry
        self._load_model = load_model
        self._use(model)

    @property
    def model(self) -> Scorer:
        return self.downsampler.model

    @property
    def past_position(self) -> int:
        """How many of the caller's rows, impressions and clicks came after its position."""
        return 0 if self.position is None else self.downsampler.past_position

    def plain_model(self) -> Model:
        if not isinstance(self.model, Model):
            raise InputError("a switch is under way: end it first, with finish_switch() or abandon_switch()")
        return self.model

    def check_model(self, model: Scorer) -> None:
        check_model(model, self.batches is not None, self.options.downsample)

    def _switch(self) -> SpaceSwitch:
        if not isinstance(self.model, SpaceSwitch):
            raise InputError("no switch is under way: begin_switch() starts one")
        return self.model

    def _use(self, model: Scorer) -> None:
        self.downsampler.use(model)
        self.structure_version += 1

    def apply(self, record: Record) -> Any:
        """A pyfmrt.Error means that nothing has changed."""
        return _HANDLERS[record[0]](self, *record[1:])

    def _learn(self, label: float, weight: float, row: Any) -> None:
        if self.batches is not None:
            raise InputError("this record is not for a private model")
        self.downsampler.learn(row, label, weight)
        self.downsampler.past_position += 1

    def _take_event(self, event: Event) -> None:
        self.join.add(event)
        self.downsampler.past_position += 1

    def _unpacked(self, packed: bytes) -> Any:
        """Without the departed fields: a worker that is some versions behind still sends them."""
        row = unpack(packed)
        return without(row, _lacking(describe(self.model).schema, self.departed)) if self.departed else row

    def _close_window(self) -> None:
        row, clicked = self.join.oldest()
        if self.batches is not None:
            self.batches.add(self.model, (float(clicked), 1.0, row))
        else:
            try:
                self.downsampler.learn(self._unpacked(row), clicked, 1.0)
            except InputError:  # the fields have changed since the row was checked
                self.counts["refused_impressions"] += 1
        self.join.close_oldest()

    def _private(self) -> Batches:
        if self.batches is None:
            raise InputError("this record is for a private model")
        return self.batches

    def _add_to_batch(self, label: float, weight: float, row: bytes) -> None:
        self._private().add(self.model, (label, weight, row))
        self.downsampler.past_position += 1

    def _skip_call(self) -> None:
        self._private().skip_call()
        self.downsampler.past_position += 1

    def _count_refused_calls(self, count: int) -> None:
        self.downsampler.past_position += count

    def _restart(self) -> None:
        self._private().restart(self.past_position)
        self.downsampler.past_position = 0

    def take_step(self) -> None:
        """The one change that is no record, and so is never replayed. The STEP record must be on disk."""
        batches = self._private()
        examples, batches.spent = batches.spent, []
        for label, weight, row in examples:
            try:
                self.model.learn(self._unpacked(row), label, weight)
            except (InputError, Warning):
                self.model.learn({}, 0, 0)  # keeps its place, or what one row holds would move all later batches
                batches.counts["dropped_rows"] += 1

    def _take_events(self, name: str, end: int, dropped: int, events: Sequence[Record]) -> None:
        for record in events:
            self.join.add(Event(*record))
        self.cursors[name] = end
        self.counts["events"] += len(events)
        self.counts["dropped_events"] = min(self.counts["dropped_events"] + dropped, validation.MAX_COUNT)

    def _drop_cursor(self, name: str) -> None:
        del self.cursors[name]

    def _set_position(self, position: bytes) -> None:
        self.position, self.downsampler.past_position = position, 0

    def _set_options(self, *options: Any) -> None:
        self.options = Options(*options)
        self.join.window, self.join.capacity = self.options.click_window, self.options.max_waiting
        self.downsampler.downsamples = self.options.downsample

    def _add_field(self, name: str, kind: Any) -> None:
        self.model.add_field(name, field_kind(kind))

    def _remove_field(self, name: str) -> None:
        self.model.remove_field(name)
        self._drop_fields({name})
        self.structure_version += 1

    def _drop_fields(self, fields: set[str | int]) -> None:
        self.departed |= fields
        self._strip_waiting(fields)

    def _strip_waiting(self, fields: set[str | int]) -> None:
        self.join.strip_fields(fields)
        if self.batches is not None:
            self.batches.strip_fields(fields)

    def _forget(self, field: str, token: Any) -> bool:
        return self.model.forget(field, token)

    def _replace_model(self, name: str) -> None:
        model = self._load_model(name)
        self.check_model(model)
        if describe(model).settings.binary != self.downsampler.binary:
            self.downsampler.watch(METRICS_WINDOW, _NO_OUTCOMES)
        self._use(model)

    def _begin_switch(self, retiring: Iterable[str], arriving: Iterable[Any], mode: str, horizon: int | None) -> None:
        kinds = {name: field_kind(kind) for name, kind in arriving}
        before = describe(self.model).schema
        self._use(begun_by_runtime(self.plain_model(), retiring, kinds, mode, horizon))
        if self.batches is not None:  # the map has no noise, and rows from before the overlap were not declared public
            self._strip_waiting(_lacking(before, _fields_of(describe(self.model).schema)))

    def _cut_over(self) -> None:
        self._switch()._cut_over()
        self.structure_version += 1

    def _end_switch(self, end: Callable[[SpaceSwitch], Model]) -> None:
        switch = self._switch()
        fields = _fields_of(describe(switch).schema)
        self._use(end(switch))
        self._drop_fields(_lacking(describe(self.model).schema, fields))

    def _pause(self) -> None:
        self.paused = True

    def _resume(self, keep_waiting: bool) -> None:
        self.paused = False
        if not keep_waiting:
            self.join.discard_all()

    def pieces(self) -> list[Any]:
        """All but the model, as plain data that later changes leave alone."""
        summary = {
            "requires": [],
            "options": list(self.options),
            "position": self.position,
            "past_position": self.past_position,
            "departed_fields": sorted(self.departed, key=repr),
            "paused": self.paused,
            "cursors": dict(self.cursors),
            "counts": dict(self.counts),
            "join_counts": dict(self.join.counts),
            "negatives": self.downsampler.negatives,
            "skipped_negatives": self.downsampler.skipped,
            "outcomes": self.downsampler.outcomes().tobytes(),
            "private": None if self.batches is None else self.batches.summary(),
        }
        return [summary, *self.join.pieces(), *in_pieces("batch", () if self.batches is None else self.batches.waiting)]

    @classmethod
    def restored(cls, model: Scorer, pieces: Iterable[Any], load_model: Callable[[str], Scorer]) -> "State":
        summary, *rest = pieces
        if summary["requires"]:
            raise NewerFormatError(
                f"the state needs {short_repr(summary['requires'])}, which this pyfmrt lacks: upgrade"
            )
        validation.check_checkpoint(summary, rest)
        state = cls(model, Options(*summary["options"]), load_model)
        state.position, state.paused, state.cursors = summary["position"], summary["paused"], summary["cursors"]
        state.downsampler.past_position, state.departed = summary["past_position"], set(summary["departed_fields"])
        for counts, stored in ((state.counts, summary["counts"]), (state.join.counts, summary["join_counts"])):
            counts.update({name: stored[name] for name in counts.keys() & stored.keys()})
        state.downsampler.negatives, state.downsampler.skipped = summary["negatives"], summary["skipped_negatives"]
        state.downsampler.watch(METRICS_WINDOW, np.frombuffer(summary["outcomes"], np.float32).reshape(-1, 3))
        state.join.restore(piece for piece in rest if piece[0] != "batch")
        if state.batches is not None or summary["private"] is not None:
            batch = [example for name, items in rest if name == "batch" for example in items]
            state._private().restore(summary["private"], batch)
        return state


_HANDLERS: dict[int, Callable[..., Any]] = {
    RecordType.LEARN: State._learn,
    RecordType.IMPRESSION: lambda state, *items: state._take_event(Event(RecordType.IMPRESSION, *items)),
    RecordType.CLICK: lambda state, *items: state._take_event(Event(RecordType.CLICK, *items)),
    RecordType.CLOSE_WINDOW: State._close_window,
    RecordType.EXPIRE: lambda state, now: state.join.expire(now),
    RecordType.EVENTS: State._take_events,
    RecordType.EVENTS_GONE: State._drop_cursor,
    RecordType.POSITION: State._set_position,
    RecordType.OPTIONS: State._set_options,
    RecordType.ADD_FIELD: State._add_field,
    RecordType.REMOVE_FIELD: State._remove_field,
    RecordType.FORGET: State._forget,
    RecordType.REPLACE_MODEL: State._replace_model,
    RecordType.PAUSE: State._pause,
    RecordType.RESUME: State._resume,
    RecordType.BEGIN_SWITCH: State._begin_switch,
    RecordType.CUT_OVER: State._cut_over,
    RecordType.FINISH_SWITCH: lambda state: state._end_switch(SpaceSwitch._finish),
    RecordType.ABANDON_SWITCH: lambda state: state._end_switch(SpaceSwitch._abandon),
    RecordType.ADD_TO_BATCH: State._add_to_batch,
    RecordType.STEP: lambda state, count: state._private().spend(state.model, count),
    RecordType.SKIP_CALL: State._skip_call,
    RecordType.REFUSED_CALLS: State._count_refused_calls,
    RecordType.RESTART: State._restart,
}
