"""All that must survive a crash. It changes only by records, so replaying the journal rebuilds it exactly."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.errors import InputError, shown
from pyfmrt.model import Model
from pyfmrt.runtime._live import Learner
from pyfmrt.runtime.blocks import NewerFormatError
from pyfmrt.runtime.join import ClickJoin
from pyfmrt.runtime.kinds import Kind
from pyfmrt.runtime.records import Record
from pyfmrt.schema import Binned

_NO_OUTCOMES = np.empty((0, 3), np.float32)


class Options(NamedTuple):
    """Journalled, since a replay must use those that held at the time."""

    click_window: float
    max_waiting: int
    metrics_window: int
    downsample: bool


class State:
    """`load_model` gives the model that a REPLACE_MODEL record names."""

    def __init__(self, model: Model, options: Options, load_model: Callable[[str], Model]) -> None:
        self.options = options
        self.learner = Learner()
        self.learner.use(model)
        self.learner.watch(options.metrics_window, _NO_OUTCOMES)
        self.learner.downsamples = options.downsample
        self.join = ClickJoin(options.click_window, options.max_waiting)
        self.position: bytes | None = None
        self.paused = False
        self.cursors: dict[str, int] = {}  # how far each event file has been read
        self.counts = {"refused_impressions": 0, "events": 0, "dropped_events": 0}
        self.upheavals = 0  # changes that a delta cannot carry
        self._load_model = load_model

    @property
    def model(self) -> Model:
        return self.learner.model

    def apply(self, record: Record) -> Any:
        """A pyfmrt.Error means that nothing has changed."""
        return _HANDLERS[record[0]](self, *record[1:])

    def _learn(self, label: float, weight: float, row: Any) -> None:
        self.learner.learn(row, label, weight)

    def _close_window(self) -> None:
        try:
            self.learner.learn(*self.join.oldest(), 1.0)
        except InputError:  # the fields have changed since the row was checked
            self.counts["refused_impressions"] += 1
        self.join.close_oldest()

    def _take_events(self, name: str, end: int, dropped: int, events: list[Record]) -> None:
        for event in events:
            self.apply(event)
        self.cursors[name] = end
        self.counts["events"] += len(events)
        self.counts["dropped_events"] += dropped

    def _drop_cursor(self, name: str) -> None:
        del self.cursors[name]

    def _set_position(self, position: bytes) -> None:
        self.position = position

    def _set_options(self, *options: Any) -> None:
        self.options = Options(*options)
        self.join.window, self.join.capacity = self.options.click_window, self.options.max_waiting
        self.learner.watch(self.options.metrics_window, self.learner.outcomes())
        self.learner.downsamples = self.options.downsample

    def _add_field(self, name: str, kind: Any) -> None:
        self.model.add_field(name, kind if isinstance(kind, str) else Binned(kind))

    def _remove_field(self, name: str) -> None:
        self.model.remove_field(name)
        self.join.strip_field(name)
        self.upheavals += 1

    def _forget(self, field: str, token: Any) -> bool:
        return self.model.forget(field, token)

    def _replace_model(self, name: str) -> None:
        model = self._load_model(name)
        if model._settings.binary != self.learner.binary:
            self.learner.watch(self.options.metrics_window, _NO_OUTCOMES)
        self.learner.use(model)
        self.upheavals += 1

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
            "paused": self.paused,
            "cursors": dict(self.cursors),
            "counts": dict(self.counts),
            "join_counts": dict(self.join.counts),
            "negatives": self.learner.negatives,
            "skipped_negatives": self.learner.skipped,
            "outcomes": self.learner.outcomes().tobytes(),
        }
        return [summary, *self.join.pieces()]

    @classmethod
    def restored(cls, model: Model, pieces: Iterable[Any], load_model: Callable[[str], Model]) -> "State":
        summary, *rest = pieces
        if summary["requires"]:
            raise NewerFormatError(f"the state needs {shown(summary['requires'])}, which this pyfmrt lacks: upgrade")
        state = cls(model, Options(*summary["options"]), load_model)
        state.position, state.paused, state.cursors = summary["position"], summary["paused"], summary["cursors"]
        state.counts.update(summary["counts"])
        state.join.counts.update(summary["join_counts"])
        state.learner.negatives, state.learner.skipped = summary["negatives"], summary["skipped_negatives"]
        state.learner.watch(state.options.metrics_window, np.frombuffer(summary["outcomes"], np.float32).reshape(-1, 3))
        for name, items in rest:
            state.join.restore(name, items)
        return state


_HANDLERS: dict[int, Callable[..., Any]] = {
    Kind.LEARN: State._learn,
    Kind.IMPRESSION: lambda state, *items: state.join.impression(*items),
    Kind.CLICK: lambda state, *items: state.join.click(*items),
    Kind.CLOSE_WINDOW: State._close_window,
    Kind.EXPIRE: lambda state, now: state.join.expire(now),
    Kind.EVENTS: State._take_events,
    Kind.EVENTS_GONE: State._drop_cursor,
    Kind.POSITION: State._set_position,
    Kind.OPTIONS: State._set_options,
    Kind.ADD_FIELD: State._add_field,
    Kind.REMOVE_FIELD: State._remove_field,
    Kind.FORGET: State._forget,
    Kind.REPLACE_MODEL: State._replace_model,
    Kind.PAUSE: State._pause,
    Kind.RESUME: State._resume,
}
