"""The recommender's public calls."""

import contextlib
import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import from_parts
from pyfmrt.optimizers import Optimizer
from pyfmrt.recommender import evaluation, methods, recommenderfile
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.recommender._ranking import Ranker
from pyfmrt.recommender._steps import EventStepper
from pyfmrt.recommender.fields import (
    Features,
    Name,
    checked_kinds,
    encoded,
    grown,
    identified,
    item_keys,
    item_row,
    query_row,
    user_key,
)
from pyfmrt.recommender.state import State
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import FieldsArgument, Schema, parse_fields
from pyfmrt.scorer import describe, engine_of
from pyfmrt.util import checks, files, forks
from pyfmrt.util._sync import ForkAware

_MAX_COUNT = 2**62


class _Event(NamedTuple):
    user: int | None
    item: int
    name: Name
    query: dict[str, Any]
    features: dict[str, Any] | None


def _event(user: object, item: object, context: Features = None, features: Features = None) -> _Event:
    side = None if features is None else item_row(features)
    return _Event(user_key(user), *identified(item), query_row(user, context), side)


def _unpacked(given: Any) -> _Event:
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= 4:
        raise InputError(
            f"an event is (user, item), and then perhaps a context and item features, not {short_repr(given)}"
        )
    return _event(*given)


@contextlib.contextmanager
def _at_event(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"event {number}: {error}") from None


class Recommender(ForkAware):
    """Learns which items users choose, one event at a time, with an FM over ids, side features and context.

    The `method` "pairwise" contrasts each event's item with `negatives` random ones, 8 by default. "ifm" is the
    incremental FM of Kitazawa (2016). `optimizer` is an AdaGrad or an SGD, and `k` and `seed` are as for a model.

    Users, items and fields may be new at any time, and the user None is anonymous. A field is categorical unless
    `fields` gives its kind. Threads may share a recommender, and take turns.
    """

    def __init__(
        self,
        k: int = 32,
        method: str = "pairwise",
        *,
        fields: FieldsArgument = None,
        optimizer: Optimizer | None = None,
        negatives: int | None = None,
        seed: int = 0,
    ) -> None:
        if hasattr(self, "_state"):
            raise InputError("a recommender cannot be initialised twice")
        method = checks.choice("method", method, methods.METHODS)
        negatives, kinds = methods.checked_negatives(method, negatives), checked_kinds(parse_fields(fields))
        parts = methods.new_model(methods.settings_for(method, k, optimizer, seed))
        self._open(State(method, negatives, kinds, from_parts(parts), Catalog(parts.table)))

    def _open(self, state: State) -> None:
        self._after_fork()
        self._ranker = Ranker(engine_of(state.model), state.catalog, state.method == "ifm")
        self._stepper = EventStepper(
            engine_of(state.model), state.catalog, state.negatives, methods.METHODS[state.method].deviation
        )
        self._state = state

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        forks.register(self, self._lock)

    def _check_outside(self) -> None:
        """Only `save` can use a call's half-finished work: anything else would change it."""
        self._check_fork()
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise InputError(
                "a signal handler or a finalizer can only save a recommender whose call it has interrupted"
            )

    def _check_learns(self) -> None:
        self._check_outside()
        if describe(self._state.model).table.read_only:
            raise InputError("this recommender is mapped, so it only recommends: load the full file, without mmap")

    def _encoded(self, *rows: dict[str, Any]) -> list[Batch]:
        """Adds the rows' new fields, unless one of their values is refused."""
        engine = engine_of(self._state.model)
        while True:
            schema = earlier = engine.schema
            for row in rows:
                schema = grown(schema, row, self._state.kinds)
            batches = [encoded(schema, row) for row in rows]
            if schema is earlier or engine.replace_schema(earlier, schema):
                return batches

    def add_item(self, item: Any, features: Features = None) -> None:
        """Adds an item that can be recommended. `features`, if given, replace those that it had."""
        self._check_learns()
        (key, name), state = identified(item), self._state
        (side,) = self._encoded(item_row(features))
        with self._lock:
            if features is not None or key not in state.catalog:
                state.catalog.put(key, name, side)
            state.removed.discard(key)

    def remove_item(self, item: Any) -> bool:
        """Erases an item, and ignores its events until `add_item`. Returns False if it was not there."""
        self._check_learns()
        key, state = identified(item)[0], self._state
        with self._lock:
            state.removed.add(key)
            held = state.catalog.remove(key)
            engine_of(state.model).erase(key)
        return held

    def forget_user(self, user: Any) -> bool:
        """Erases a user's weights and history. Returns False if there were none."""
        self._check_learns()
        if (key := user_key(user)) is None:
            return False
        with self._lock:
            engine_of(self._state.model).erase(key)
            return self._state.seen.pop(key, None) is not None

    def learn(self, user: Any, item: Any, context: Features = None) -> None:
        """Learns that the user chose the item. A new item is added, without side features."""
        self._check_learns()
        event = _event(user, item, context)
        (query,) = self._encoded(event.query)
        with self._lock:
            if not self._state.ignores(event.item):
                self._learn(event, query)

    def _learn(self, event: _Event, query: Batch) -> None:
        state = self._state
        is_new = event.item not in state.catalog
        if is_new:
            state.catalog.put(event.item, event.name, Batch())
        try:
            self._stepper.learn(query, event.item, state.seen_by(event.user))
        except (InputError, MemoryError):
            if is_new:
                state.catalog.remove(event.item)
            raise
        state.note_seen(event.user, event.item)

    def recommend(
        self,
        user: Any,
        context: Features = None,
        n: int = 10,
        exclude_seen: bool = True,
        candidates: Iterable[Any] | None = None,
    ) -> list[tuple[Any, float]]:
        """Returns the best `n` items as (item, score). A score orders one call's items, and is not a probability.

        `exclude_seen` leaves out the items of the user's events. With `candidates`, only those are ranked.
        """
        self._check_outside()
        n, key = checks.whole_number("n", n, 0, _MAX_COUNT), user_key(user)
        excluding = checks.flag("exclude_seen", exclude_seen)
        query = encoded(engine_of(self._state.model).schema, query_row(user, context))
        keys = None if candidates is None else item_keys(candidates)
        with self._lock:
            return self._ranker.top(query, n, self._state.seen_by(key if excluding else None), keys)

    def evaluate(
        self,
        events: Iterable[Sequence[Any]],
        n: int = 10,
        window: int = 3000,
        exclude_seen: bool = True,
        learn: bool = True,
    ) -> dict[str, Any]:
        """Ranks each event's item among all items, and then learns the event, unless `learn` is off.

        An event is (user, item), which a context and the item's features may follow. The result has "recall_curve", the
        share of the last `window` items that were in the top `n`; "recall", that curve's mean; "mean_percentile_rank",
        where 0 is best and 50 is chance; and "events". Ties count as if broken at random.
        """
        self._check_learns()
        n, window = checks.whole_number("n", n, 1, _MAX_COUNT), checks.whole_number("window", window, 1, _MAX_COUNT)
        excluding, learning = checks.flag("exclude_seen", exclude_seen), checks.flag("learn", learn)
        if isinstance(events, str | bytes) or not isinstance(events, Iterable):
            raise InputError(f"events must be a list of (user, item, ...), not {short_repr(events)}")
        if isinstance(events, Sequence):
            self._check_all(events)
        standings, tested = [], self if learning else self._with_own_catalog()
        for number, given in enumerate(events):
            with _at_event(number):
                standings += tested._test(_unpacked(given), excluding, learning)
        return evaluation.figures(standings, n, window)

    def _with_own_catalog(self) -> "Recommender":
        """A copy that shares the weights, and so must not learn."""
        with self._lock:
            state, parts = self._state, describe(self._state.model)
            catalog, names = Catalog(parts.table), state.catalog.names
            catalog.put_all(item_keys(names), names, *state.catalog.side_features())
            seen, removed = {user: set(items) for user, items in state.seen.items()}, set(state.removed)
        return from_state(replace(state, model=from_parts(parts), catalog=catalog, seen=seen, removed=removed))

    def _check_all(self, events: Sequence[Any]) -> None:
        schema: Schema = engine_of(self._state.model).schema
        for number, given in enumerate(events):
            with _at_event(number):
                event = _unpacked(given)
                for row in (event.query, event.features or {}):
                    schema = grown(schema, row, self._state.kinds)
                    encoded(schema, row)

    def _test(self, event: _Event, excluding: bool, learning: bool) -> list[evaluation.Standing]:
        """Nothing for a removed item."""
        (query, side), state = self._encoded(event.query, event.features or {}), self._state
        with self._lock:
            if state.ignores(event.item):
                return []
            if event.features is not None or event.item not in state.catalog:
                state.catalog.put(event.item, event.name, side)
            standing = self._ranker.standing(query, event.item, state.seen_by(event.user if excluding else None))
            if learning:
                self._learn(event, query)
            else:
                state.note_seen(event.user, event.item)
        return [standing]

    def _write(self, file: BinaryIO) -> None:
        self._check_fork()
        with self._lock:
            snapshot = recommenderfile.RecommenderSnapshot(self._state)
        with contextlib.closing(snapshot):
            snapshot.write(file)

    def save(self, path: files.PathArgument) -> None:
        """Writes the recommender, for `load`."""
        with files.replacing(path) as file:
            self._write(file)

    @property
    def metadata(self) -> dict[str, Any]:
        """Your own dict, saved with the recommender."""
        return self._state.model.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._state.model.metadata = metadata

    def stats(self) -> dict[str, int]:
        """Counts the "events" learned, "users", "items" and "features"."""
        state = self._state
        events, features = state.model.stats()["rows"], state.model.n_features
        return {"events": events, "users": len(state.seen), "items": len(state.catalog), "features": features}

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        self._write(file)
        return _from_bytes, (file.getvalue(),)

    def __repr__(self) -> str:
        if not hasattr(self, "_state"):
            return super().__repr__()
        counts = ", ".join(f"{self.stats()[name]:,} {name}" for name in ("users", "items", "events"))
        return f"<Recommender {self._state.method}, k={describe(self._state.model).settings.k}, {counts}>"


def from_state(state: State) -> Recommender:
    recommender = Recommender.__new__(Recommender)
    recommender._open(state)
    return recommender


def _from_bytes(data: bytes) -> Recommender:  # pickles name this function
    return from_state(recommenderfile.read(io.BytesIO(data)))
