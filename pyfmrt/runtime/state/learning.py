"""Teaches the model its joined rows, in batches, and passes them on to the metrics and the outcome log."""

import contextlib
import math
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.data.blocks import Floats
from pyfmrt.errors import InputError
from pyfmrt.model import Model
from pyfmrt.rows._batch import Batch
from pyfmrt.runtime._live import Downsampler
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.state.erasures import Erasures
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.scorer import describe, engine_of

IGNORED, NOT_PLAIN = -1, -2  # as in _rows.pyx
_MAX_CORRECTION = 1000  # times the row's weight


def _row_of(event: bytes) -> Any:
    record = records.unpack(event)
    return records.unpack(record[4 if record[0] == RecordType.LABEL else 3])


class Learner:
    def __init__(self, downsampler: Downsampler, erasures: Erasures) -> None:
        self._downsampler, self._erasures, self._batch = downsampler, erasures, Batch()
        self.reserved: Collection[str] = ()  # names that must not become fields

    def cleaned(self, event: bytes, chunk: int) -> tuple[Any, bytes]:
        """Its row to learn, and the event to keep, without what was erased since."""
        schema = engine_of(self._downsampler.model).schema
        row, event = self._erasures.cleaned_event(schema, event, chunk)
        if self.reserved and schema.grows and isinstance(row, dict):
            row = {name: value for name, value in row.items() if name not in self.reserved}
        return row, event

    def learn(self, rows: Rows, labels: Floats, chunks: NDArray[np.int64]) -> tuple[Rows, Floats]:
        """Returns the rows as they were learned, and each one's score from just before, or NaN if it was refused."""
        scores, changed, at = np.full(len(rows), math.nan), {}, 0
        oldest = int(chunks.min()) if self._erasures.removed or self._erasures.keys else 0
        while (at := self._learn_plain(rows, labels, oldest, scores, at)) < len(rows):
            row, cleaned = self.cleaned(event := rows.event(at), int(chunks[at]))
            if cleaned is not event:
                changed[at] = cleaned
            with contextlib.suppress(InputError, Warning):  # the fields have changed since the row was checked
                if row is not None:
                    scores[at] = self._downsampler.learn(row, labels[at], rows.weights[at])
            at += 1
        return Rows.of([changed.get(at) or rows.event(at) for at in range(len(rows))]) if changed else rows, scores

    def _learn_plain(self, rows: Rows, labels: Floats, chunk: int, scores: Floats, start: int) -> int:
        """Up to the first row that has to be unpacked, which it returns."""
        model, erasures, batch = self._downsampler.model, self._erasures, self._batch
        if not isinstance(model, Model) or start == len(rows):
            return start
        engine = engine_of(model)
        schema, policy, unknown = engine.schema, engine.settings.on_unknown_field, dict[str | int, int]()
        hidden = [f"{field}." for field in erasures.hidden_since(schema, chunk)]

        def number_of(encoded: bytes) -> int:
            name = encoded.decode(errors="replace")
            if any(field.startswith(f"{name}.") for field in hidden):  # it, or one of its members
                return NOT_PLAIN
            if name in schema.numbers:
                return schema.numbers[name]
            if name in erasures.removed:
                return IGNORED
            unknown[name] = 0
            return IGNORED if policy in ("ignore", "warn") and name not in schema.codec.records else NOT_PLAIN

        batch.clear()
        stop = rows.encode(
            start, schema.codec, number_of, erasures.sieve if erasures.keys else None, erasures.keys, batch
        )
        if stop > start:
            part = slice(start, stop)
            weights = self._downsampler.thinned(labels[part], rows.weights[part])
            engine.learn_slice(batch, len(schema), labels[part], weights, None, scores[part], 0, stop - start)
            self._downsampler.note_many(scores[part], labels[part], rows.weights[part])
            if batch.unknown_count:
                with contextlib.suppress(Warning):
                    engine.apply_unknown_policy(unknown if policy == "warn" else {}, batch.unknown_count, True)
        return stop

    def correct(self, row: Any, label: float, weight: float) -> None:
        """One more step, by the difference between this label's gradient and that of the 0 that the row was given.

        At the logit that is -1. With down-sampling, only a share of the rows took the first step.
        """
        model = self._downsampler.model
        settings, score = describe(model).settings, model.score(row)
        if not settings.binary:
            model.learn(row, max(-limits.MAX_MAGNITUDE, min(score + label, limits.MAX_MAGNITUDE)), weight)
            return
        rate = settings.negative_rate
        learned = score / (score + (1 - score) * rate)
        gradient = 1 - learned * (1 - rate if self._downsampler.downsamples else 0)
        model.learn(row, 1, min(weight * gradient / max(1 - learned, 1 / _MAX_CORRECTION), limits.MAX_MAGNITUDE))


class RecentRows:
    """The latest labelled rows, by which a guard compares two models. They are kept in memory only."""

    SIZE = 2000

    def __init__(self) -> None:
        self.direct: deque[tuple[bytes, float, float]] = deque(maxlen=self.SIZE)  # packed rows that `learn` sampled
        self._batches: deque[tuple[Rows, Floats]] = deque()
        self._joined = 0

    def add(self, rows: Rows, labels: Floats) -> None:
        self._batches.append((rows, labels))
        self._joined += len(rows)
        while self._joined - len(self._batches[0][0]) >= self.SIZE:
            self._joined -= len(self._batches.popleft()[0])
        for _ in range(min(len(rows), len(self.direct))):
            self.direct.popleft()

    def clear(self) -> None:
        self.direct.clear()
        self._batches, self._joined = deque(), 0

    def rows(self) -> tuple[list[Any], Floats, Floats]:
        """Rows, labels and weights."""
        joined = [(rows, at, labels[at]) for rows, labels in self._batches for at in range(len(rows))]
        kept = joined[max(len(joined) + len(self.direct) - self.SIZE, 0) :]
        examples = [(_row_of(rows.event(at)), label, rows.weights[at]) for rows, at, label in kept]
        examples += [(records.unpack(row), label, weight) for row, label, weight in self.direct]
        numbers = np.array([example[1:] for example in examples], np.float64).reshape(-1, 2)
        return [example[0] for example in examples], numbers[:, 0], numbers[:, 1]
