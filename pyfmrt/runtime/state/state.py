"""All that must survive a crash. It changes only by records, so replaying the journal rebuilds it exactly."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.engine import requests
from pyfmrt.errors import InputError, PrivacyBudgetError
from pyfmrt.model import Model
from pyfmrt.runtime._live import Downsampler, MetricsWindow
from pyfmrt.runtime.state import late, outcome_log
from pyfmrt.runtime.state._lines import OWN_COLUMNS
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.state.batches import Batches, check_budget, check_model, check_sampling
from pyfmrt.runtime.state.erasures import Erasures, Name, lacking
from pyfmrt.runtime.state.join import Closed, Join
from pyfmrt.runtime.state.label_ids import LabelIds
from pyfmrt.runtime.state.learning import Learner, RecentRows
from pyfmrt.runtime.state.options import Options, checked
from pyfmrt.runtime.state.origin import MAX_ORIGINS, origin_of
from pyfmrt.runtime.state.row_files import RowFiles
from pyfmrt.runtime.watermark import tolerance
from pyfmrt.runtime.wire import validation
from pyfmrt.runtime.wire.record_types import EVENT_TYPES, RecordType
from pyfmrt.runtime.wire.records import Record, field_kind, pack, unpack, unpack_position
from pyfmrt.schema import Schema
from pyfmrt.scorer import Scorer, describe, engine_of
from pyfmrt.settings import Settings
from pyfmrt.switch.switch import SpaceSwitch, begun_by_runtime

METRICS_WINDOW = 50_000
COUNTERS = ("refused_impressions", "repeated_labels", "late_outcomes", "events", "dropped_events")


def _fields_of(schema: Schema) -> list[Name]:
    return [*schema.numbers, *range(schema.id_count)]


class State:
    """`identity` is None until a folder of version 1 is upgraded. `load_model` reads a REPLACE_MODEL record's model."""

    def __init__(
        self,
        model: Scorer,
        options: Options,
        identity: str | None,
        files: RowFiles,
        load_model: Callable[[str], Scorer],
    ) -> None:
        self.downsampler = Downsampler()
        self.downsampler.window, self.served = MetricsWindow(METRICS_WINDOW), MetricsWindow(METRICS_WINDOW)
        self.join, self.late = Join(files), late.LateRows(files)
        self.erasures, self.recent = Erasures(has_sieve=True), RecentRows()
        self.learner, self.label_ids = Learner(self.downsampler, self.erasures), LabelIds()
        self.batches = Batches() if describe(model).settings.private else None
        self.position: bytes | None = None
        self.paused = False
        self.cursors: dict[str, int] = {}  # how far each event file has been read
        self.lost: list[tuple[float, float]] = []  # spans of time in which outcomes may have been lost
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.last_direct = -math.inf  # the time of the newest impression that the caller gave, or a worker dated
        self.origins, self.has_all_origins = [origin_of(model)], True
        self.structure_version = 0  # changes that a delta cannot carry
        self.identity: str | None = None
        self.log = outcome_log.OutcomeLog("")
        self._load_model = load_model
        self._use(model)
        self._configure(options._asdict(), identity)

    @property
    def model(self) -> Scorer:
        return self.downsampler.model

    @property
    def past_position(self) -> int:
        """How many of the caller's rows, impressions and outcomes came after its position."""
        return 0 if self.position is None else self.downsampler.past_position

    def plain_model(self) -> Model:
        if not isinstance(self.model, Model):
            raise InputError("a switch is under way: end it first, with finish_switch() or abandon_switch()")
        return self.model

    def check_model(self, model: Scorer) -> None:
        check_model(model, self.batches is not None, self.options)

    def _switch(self) -> SpaceSwitch:
        if not isinstance(self.model, SpaceSwitch):
            raise InputError("no switch is under way: begin_switch() starts one")
        return self.model

    def _use(self, model: Scorer) -> None:
        self.downsampler.use(model)
        self.join.binary = self.downsampler.binary
        self.structure_version += 1

    def apply(self, record: Record, packed: bytes | None = None) -> Any:
        """A pyfmrt.Error means that nothing has changed."""
        with requests.unchecked():  # a row that was taken once is taken in every replay
            if record[0] in EVENT_TYPES:
                return self._take_call(record, packed or pack(record))
            return _HANDLERS[record[0]](self, *record[1:])

    def _learn(self, label: float, weight: float, row: Any) -> None:
        if self.batches is not None:
            raise InputError("this record is not for a private model")
        self.downsampler.learn(row, label, weight)
        self.downsampler.past_position += 1
        self.recent.direct.append((pack(row), label, weight))

    def _take_call(self, record: Record, event: bytes) -> float | None:
        if record[0] == RecordType.LABEL and self.batches is not None:
            check_budget(self.model)
        scores = self._take_events(event)
        if record[0] == RecordType.IMPRESSION:
            self.last_direct = max(self.last_direct, record[2])
        self.downsampler.past_position += 1
        return None if scores is None else float(scores[0])

    def _take_events(self, events: bytes, *clock: float) -> Floats | None:
        """Returns the scores of the labelled rows among them."""
        labelled = self.join.add(events, *clock)
        new = list(filter(self.label_ids.is_new, labelled))
        self.counts["repeated_labels"] += len(labelled) - len(new)
        if not new:
            return None
        rows = Rows.of(new)
        return self._learn_rows(rows, rows.values, np.full(len(rows), self.join.next_chunk))[1]

    def _take_delivery(self, stream: str, end: int, dropped: int, size: int, events: bytes, *clock: float) -> None:
        self._take_events(events, *clock)
        if clock and clock[1] == math.inf:  # no clock bounds these times, so they may lag as a caller's do
            self.last_direct = max(self.last_direct, self.join.last_impression)
        self.cursors[stream] = end
        self.counts["events"] += size
        self.counts["dropped_events"] = min(self.counts["dropped_events"] + dropped, validation.MAX_COUNT)

    def _take_first_delivery(self, stream: str, end: int, dropped: int, events: Sequence[Record]) -> None:
        self._take_delivery(stream, end, dropped, len(events), b"".join(map(pack, events)))

    def _close(self, now: float, before: float, most: int, learned: bool) -> int:
        """Returns how many rows it took out of the join."""
        if learned and self.batches is not None:
            check_budget(self.model)
        closed = self.join.close(now, before, most, learned)
        if closed.rows is not None and len(closed.rows):
            self._learn_closed(closed, closed.rows)
        oldest = self.join.oldest if self.join.waiting else now - self.join.window
        self.lost = [span for span in self.lost if self.join.bucket(span[1]) >= self.join.bucket(oldest)]
        return len(closed.slots)

    def _learn_closed(self, closed: Closed, rows: Rows) -> None:
        unanswered, first_learned, first_served = (
            np.isnan(closed.labels),
            self.downsampler.window.count,
            self.served.count,
        )
        rows, scores, lines = self._learn_rows(rows, np.where(unanswered, 0, closed.labels), closed.chunks)
        if not self.options.attribution_window:
            return
        taken = ~np.isnan(scores)
        has_score = taken & ~np.isnan(rows.scores)
        entries = np.empty(len(rows), late.ENTRY)
        entries["key"], entries["time"], entries["chunk"] = closed.slots["key"], closed.slots["time"], closed.chunks
        entries["line"], entries["start"], entries["size"] = lines, rows.places[:-1], rows.places[1:] - rows.places[:-1]
        entries["learned"] = first_learned + taken.cumsum() - 1
        entries["served"] = np.where(has_score, first_served + has_score.cumsum() - 1, -1)
        entries["size"] *= unanswered
        self.late.add(entries.compress(taken), rows.events)

    def _learn_rows(self, rows: Rows, labels: Floats, chunks: Any) -> tuple[Rows, Floats, Any]:
        """Returns the rows as they were learned, their scores, and where the outcome log has them."""
        try:
            rows, scores = (
                self.learner.learn(rows, labels, chunks) if self.batches is None else self._batch(rows, labels, chunks)
            )
        except MemoryError as error:  # no longer a pyfmrt.Error: some of the rows were learned
            raise MemoryError(str(error)) from error
        taken, kept, lines = ~np.isnan(scores), rows, np.full(len(rows), -1)
        if not taken.all():
            self.counts["refused_impressions"] += len(rows) - int(taken.sum())
            kept, labels = Rows.of([rows.event(at) for at in np.flatnonzero(taken).tolist()]), labels[taken]
        if self.batches is None:
            self.served.add_many(kept.scores, labels, kept.weights)
            self.recent.add(kept, labels)
        if self.options.outcomes is not None:
            lines[taken] = self.log.add(kept, labels, self._pads_labels, engine_of(self.model).schema)
        return rows, scores, lines

    @property
    def _pads_labels(self) -> bool:
        return not self.downsampler.binary and bool(self.options.attribution_window)

    def _batch(self, rows: Rows, labels: Floats, chunks: Any) -> tuple[Rows, Floats]:
        cleaned, scores = [self.learner.cleaned(rows.event(at), chunks[at]) for at in range(len(rows))], []
        for (row, _), label, weight in zip(cleaned, labels.tolist(), rows.weights.tolist(), strict=True):
            try:
                if row is not None:
                    self._private().add(self.model, (label, weight, pack(row)))
            except PrivacyBudgetError:  # a worker's labelled row, which nobody can be told of
                row = None
            scores.append(math.nan if row is None else 0)
        return Rows.of([event for _, event in cleaned]), np.array(scores, np.float64)

    def _correct(self) -> None:
        """Applies the outcomes that have come for rows whose windows were closed."""
        outcomes, self.join.late = self.join.late, []
        found, join = self.late.find({key for key, *_ in outcomes}), self.join
        for key, time, value, was_closed in outcomes:
            if key not in found:
                join.counts["late_clicks"] += was_closed
                continue
            entry, event = found[key]
            join.withdraw_outcome(key)
            if not event:
                join.counts["repeated_clicks"] += 1
            elif time > entry["time"] + join.window + join.attribution:
                join.counts["late_clicks"] += 1
            else:
                self._correct_row(entry, event, value, max(time, join.present))
                found[key] = entry, b""

    def _correct_row(self, entry: np.void, event: bytes, label: float, time: float) -> None:
        row, _ = self.learner.cleaned(event, int(entry["chunk"]))
        try:
            self.learner.correct(row, label, Rows.of([event]).weights[0])
        except (InputError, Warning):
            self.counts["refused_impressions"] += 1
        self.downsampler.window.relabel(entry["learned"], label)
        self.served.relabel(entry["served"], label)
        if entry["line"] >= 0:
            self.log.correct(event, int(entry["line"]), label, self._pads_labels, engine_of(self.model).schema, time)
        answered = np.array([entry], late.ENTRY)
        answered["start"] = answered["size"] = 0
        self.late.add(answered, b"")
        self.counts["late_outcomes"] += 1

    def can_expire(self, now: float) -> bool:
        return self.join.can_expire(now) or self.late.can_expire(self._attributed_from(now))

    def _attributed_from(self, now: float) -> float:
        """With a second window for outcomes that are on their way."""
        return now - 2 * self.join.window - self.join.attribution

    def _expire(self, now: float) -> None:
        self.join.expire(now)
        self.late.expire(self._attributed_from(now))

    def _note_present(self, present: float) -> None:
        self.join.present, self.join.behind = present, present - tolerance(self.join.window)

    def _note_loss(self, first: float, last: float) -> None:
        self.lost.append((first, last))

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
                self.model.learn(self._cleaned(row, self.join.next_chunk), label, weight)
            except (InputError, Warning):
                self.model.learn({}, 0, 0)  # keeps its place, or what one row holds would move all later batches
                batches.counts["dropped_rows"] += 1

    def _drop_cursor(self, name: str) -> None:
        del self.cursors[name]

    def _set_position(self, position: bytes) -> None:
        self.position, self.downsampler.past_position = position, 0

    def _configure(self, options: dict[str, Any], identity: str | None) -> None:
        self.options, join = Options(**checked(**options)), self.join
        join.set_window(self.options.click_window)
        join.capacity, join.attribution = self.options.max_waiting, self.options.attribution_window or 0
        join.label, join.given = self.options.label.encode(), (self.options.given or "").encode()
        join.sheds = identity is not None  # version 1 dropped the newest impressions instead
        join.takes_once = join.sheds and self.batches is not None
        self.learner.reserved = () if self.options.outcomes is None else OWN_COLUMNS
        self.downsampler.downsamples = self.options.downsample
        if identity is not None and self.identity is None:
            self.identity, self.log = identity, outcome_log.OutcomeLog(identity[:8])

    def _set_log_sizes(self, sizes: dict[int, int]) -> None:
        self.log.sizes = dict(sizes)

    def _set_metadata(self, metadata: bytes) -> None:
        self.model.metadata = unpack_position(metadata)

    def _reconfigure(self, stored: dict[str, Any]) -> None:
        """`stored` has some of the keys of a model file's settings."""
        model = self.plain_model()
        settings = Settings.from_map(describe(model).settings.to_map() | stored)
        check_sampling(settings, self.options)
        model.reconfigure(**{name: getattr(settings, name) for name in stored})
        self._use(model)

    def _add_field(self, name: str, kind: Any) -> None:
        if self.options.outcomes is not None:
            outcome_log.check_fields([name])
        self.model.add_field(name, field_kind(kind))

    def _remove_field(self, name: str) -> None:
        self.model.remove_field(name)
        self._strip_waiting({name})
        self.structure_version += 1

    def _strip_waiting(self, fields: set[Name]) -> None:
        """Otherwise a waiting row would bring a removed field back, or be refused for it."""
        self.erasures.removed |= dict.fromkeys(fields, chunk := self.join.mark())
        self._clean_batch(chunk - 1)

    def _clean_batch(self, chunk: int) -> None:
        if self.batches is not None:
            self.batches.change_rows(lambda row: pack(self._cleaned(row, chunk)))

    def _cleaned(self, row: bytes, chunk: int) -> Any:
        return self.erasures.cleaned(engine_of(self.model).schema, unpack(row), chunk, math.inf)

    def _erase(self, field: str, token: Any, time: float) -> bool:
        had_weights = self.model.forget(field, token)
        self.erasures.add(describe(self.model).schema, field, token, chunk := self.join.mark(), time)
        self._clean_batch(chunk - 1)
        if self.options.outcomes is not None:
            self.log.erase(describe(self.model).schema, field, token)
        return had_weights

    def _replace_model(self, name: str) -> None:
        model = self._load_model(name)
        self.check_model(model)
        if describe(model).settings.binary != self.downsampler.binary:
            self.downsampler.window.clear()
            self.served.clear()
            self.recent.clear()
            self.join.values = {}
        self._use(model)

    def _note_origin(self, *origin: Any) -> None:
        self.origins = [*self.origins[:1], *self.origins[1:][-MAX_ORIGINS:], list(origin)]

    def _begin_switch(self, retiring: Iterable[str], arriving: Iterable[Any], mode: str, horizon: int | None) -> None:
        kinds = {name: field_kind(kind) for name, kind in arriving}
        if self.options.outcomes is not None:
            outcome_log.check_fields(kinds)
        before = describe(self.model).schema
        self._use(begun_by_runtime(self.plain_model(), retiring, kinds, mode, horizon))
        if self.batches is not None:  # the map has no noise, and rows from before the overlap were not declared public
            self._strip_waiting(lacking(before, _fields_of(describe(self.model).schema)))

    def _cut_over(self) -> None:
        self._switch()._cut_over()
        self.structure_version += 1

    def _end_switch(self, end: Callable[[SpaceSwitch], Model]) -> None:
        switch = self._switch()
        fields = _fields_of(describe(switch).schema)
        self._use(end(switch))
        self._strip_waiting(lacking(describe(self.model).schema, fields))

    def _pause(self) -> None:
        self.paused = True

    def _resume(self, keep_waiting: bool) -> None:
        self.paused = False
        while not keep_waiting and self.join.waiting:
            self._close(math.inf, math.inf, 1 << 16, learned=False)
        self.join.forget_rates()


_HANDLERS: dict[int, Callable[..., Any]] = {
    RecordType.LEARN: State._learn,
    RecordType.DELIVERY: State._take_delivery,
    RecordType.CLOSE: State._close,
    RecordType.CORRECT: State._correct,
    RecordType.EXPIRE: State._expire,
    RecordType.PRESENT: State._note_present,
    RecordType.LOSS: State._note_loss,
    RecordType.EVENTS_GONE: State._drop_cursor,
    RecordType.POSITION: State._set_position,
    RecordType.CONFIGURE: State._configure,
    RecordType.LOG_SIZES: State._set_log_sizes,
    RecordType.METADATA: State._set_metadata,
    RecordType.RECONFIGURE: State._reconfigure,
    RecordType.ADD_FIELD: State._add_field,
    RecordType.REMOVE_FIELD: State._remove_field,
    RecordType.ERASE: State._erase,
    RecordType.REPLACE_MODEL: State._replace_model,
    RecordType.ORIGIN: State._note_origin,
    RecordType.PAUSE: State._pause,
    RecordType.RESUME: State._resume,
    RecordType.BEGIN_SWITCH: State._begin_switch,
    RecordType.CUT_OVER: State._cut_over,
    RecordType.FINISH_SWITCH: lambda state: state._end_switch(SpaceSwitch._finish),
    RecordType.ABANDON_SWITCH: lambda state: state._end_switch(SpaceSwitch._abandon),
    RecordType.STEP: lambda state, count: state._private().spend(state.model, count),
    RecordType.SKIP_CALL: State._skip_call,
    RecordType.REFUSED_CALLS: State._count_refused_calls,
    RecordType.RESTART: State._restart,
    # Only version 1 wrote these.
    RecordType.ADD_TO_BATCH: State._add_to_batch,
    RecordType.EVENTS: State._take_first_delivery,
    RecordType.OPTIONS: lambda state, *options: state._configure(Options(*options)._asdict(), None),
    RecordType.FORGET: lambda state, field, token: state.model.forget(field, token),
}
