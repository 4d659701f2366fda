"""Passes over many rows: `learn_many` and `fit`.

Every row is read and checked before the first is learned, so bad input leaves the model as it was.
A file too large to hold is therefore read twice, except by an empty model, which is easy to put back.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block, Floats, Labels, Source, joined
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, shown
from pyfmrt.passes import metrics
from pyfmrt.passes.scoring import score_block
from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.storage.snapshot import Image, Parts
from pyfmrt.table._table import Table
from pyfmrt.util import checks
from pyfmrt.util.parallel import ahead, checked_threads, run_slices

BUFFER_ENTRIES = 1 << 21  # what a lazy Dataset is shuffled through: 32 MB
EPOCHS_WITH_VALID = 50
PATIENCE = 2  # epochs without a better validation loss

Epoch = dict[str, Any]


class Observer:
    """Told how `fit` is going."""

    def progress(self, epoch: int, share: float, rows: int) -> None: ...

    def epoch_done(self, epoch: Epoch) -> None: ...


def label_need(settings: Settings) -> Labels:
    return Labels.BINARY if settings.binary else Labels.REAL


def _evenly_spread(order: NDArray[np.int64], clicked: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The order with its clicks at even intervals. A chance run of them would leave the model miscalibrated."""
    rows, clicks = len(order), int(clicked.sum())
    places = np.zeros(rows, bool)
    places[(2 * np.arange(clicks) + 1) * rows // max(2 * clicks, 1)] = True
    spread = np.empty_like(order)
    spread[places], spread[~places] = order[clicked], order[~clicked]
    return spread


class Passes:
    """A source's rows in large blocks. If they all fit one, it is kept."""

    def __init__(self, source: Source, schema: Schema, need: Labels, threads: int) -> None:
        self.schema = schema
        self._source, self._need, self._threads = source, need, threads
        self._kept: Block | None = None

    def _read(self) -> Iterator[Block]:
        blocks = self._source.blocks(self.schema, self._need)
        if self._source.lazy:
            return ahead(joined(blocks, BUFFER_ENTRIES), self._threads)
        first = list(itertools.islice(blocks, 2))  # a loaded Dataset is one block already, and is not copied
        return iter(first) if len(first) < 2 else joined(itertools.chain(first, blocks))

    def __iter__(self) -> Iterator[Block]:
        if self._kept is not None:
            yield self._kept
            return
        only = None
        for count, block in enumerate(self._read()):
            only = block if count == 0 else None
            yield block
            del block  # or it would live on while the next is read
        self._kept = only

    def check(self) -> dict[str | int, int]:
        """Reads every row. Returns the unknown fields, each with the first row that has it."""
        unknown: dict[str | int, int] = {}
        rows = 0
        for block in self:
            for name, first in block.batch.unknown.items():
                unknown.setdefault(name, rows + first)
            rows += block.batch.rows
        return unknown


class Kept:
    """The model as it was after its best epoch."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._copy: Image | Table | None = None

    def take(self) -> None:
        self._copy = image = Image(Parts(self._settings, self._engine._schema, self._engine._table, {}))
        if self._settings.max_features is not None:  # an open image would keep every evicted slot from reuse
            with image:
                self._copy = image.live_table()

    def table(self) -> Table:
        assert self._copy is not None
        return self._copy.live_table() if isinstance(self._copy, Image) else self._copy

    def drop(self) -> None:
        if isinstance(self._copy, Image):
            self._copy.close()
        self._copy = None


class Trainer:
    def __init__(self, engine: Engine, settings: Settings, threads: int) -> None:
        engine._check_writable()
        self._engine, self._settings, self._threads = engine, settings, checked_threads(threads)
        self._need = label_need(settings)
        self._fields = len(engine._schema)  # as of the last row learned

    def _is_new(self, table: Table) -> bool:
        return table.count == 0 and table.totals == self._settings.new_table().totals

    def _restore(self, kept: Kept) -> None:
        self._engine._replace_table(kept.table())

    def _targets(self, block: Block) -> Floats:
        assert block.labels is not None
        return (block.labels > 0).astype(np.float64) if self._settings.binary else block.labels

    @contextlib.contextmanager
    def _admitted(self, source: Source, valid: Source | None) -> Iterator[tuple[Passes, Passes | None, dict[int, int]]]:
        """Checks the rows and adds their new fields. Also gives the number of fields from each row on."""
        engine, table = self._engine, self._engine._table
        adds = self._settings.on_unknown_field == "add"
        unchecked = source.lazy and not (adds or self._settings.private) and self._is_new(table)
        while True:
            before = schema = engine._schema
            self._fields = len(before)
            train, field_counts = Passes(source, schema, self._need, self._threads), {0: len(schema)}
            unknown = {} if unchecked else train.check()
            if unknown and adds:
                schema, field_counts = schema.grown(unknown, source.kinds())
                train = Passes(source, schema, self._need, self._threads)
                unknown = train.check()
            engine._meet_unknown(unknown, 0, True)
            held_out = None if valid is None else Passes(valid, schema, self._need, self._threads)
            if held_out is not None:
                engine._meet_unknown(held_out.check(), 0, False)
                if not any(block.batch.rows for block in held_out):
                    raise InputError("valid has no rows")
            if schema is before or engine._replace_schema(before, schema):
                break
        try:
            yield train, held_out, field_counts
        except Exception as error:
            if unchecked and not isinstance(error, MemoryError):
                engine._replace_table(self._settings.new_table())
            raise

    def _learn(self, block: Block, field_counts: dict[int, int], order: Any = None) -> Floats:
        """`field_counts` makes a batch that adds fields learn as its rows would one by one."""
        batch = block.batch
        self._engine._meet_unknown(batch.unknown, batch.unknown_count, True)
        labels, scores = self._targets(block), np.empty(batch.rows)
        starts = [min(max(start, 0), batch.rows) for start in field_counts]
        for start, stop, fields in zip(starts, [*starts[1:], batch.rows], field_counts.values(), strict=True):
            adds = start < stop and fields > self._fields and order is None
            before = self._engine._score_without(batch, start, self._fields) if adds else None
            work = partial(self._engine._learn_slice, batch, fields, labels, block.weights, order, scores)
            run_slices(work, start, stop, block.slice_rows, self._threads)
            if before is not None:  # a new field's tokens may have weights already: a bucket's, or a known id's
                scores[start], self._fields = before, fields
        return scores

    def learn_many(self, rows: Any, labels: Any, weights: Any) -> Floats:
        scores, done = [np.empty(0)], 0
        with self._admitted(open_source(rows, labels, weights, self._need, learning=True), None) as (
            train,
            _,
            field_counts,
        ):
            for block in train:
                scores.append(self._learn(block, {start - done: count for start, count in field_counts.items()}))
                done += block.batch.rows
        return np.concatenate(scores)

    def _loss(self, block: Block, scores: Floats) -> Floats:
        """The block's summed loss and weight. Logs are down-sampled alike, so `negative_rate` is taken back out."""
        assert block.labels is not None
        if self._settings.binary:
            kept = self._settings.negative_rate
            losses = metrics.log_losses(scores / (scores + (1 - scores) * kept), block.labels)
        else:
            losses = metrics.squared_errors(scores, block.labels)
        weights = np.ones(len(scores)) if block.weights is None else block.weights
        return np.array([(losses * weights).sum(), weights.sum()])

    def _mean(self, total: Floats) -> float | None:
        if total[1] == 0:
            return None
        return float(total[0] / total[1] if self._settings.binary else math.sqrt(total[0] / total[1]))

    def _train_epoch(self, number: int, train: Passes, observer: Observer) -> Epoch:
        shuffler = np.random.default_rng([self._settings.seed, self._engine._table.rows])
        total, rows = np.zeros(2), 0
        for block in train:
            assert block.labels is not None
            order = shuffler.permutation(block.batch.rows)
            if self._settings.binary:
                order = _evenly_spread(order, block.labels[order] > 0)
            total += self._loss(block, self._learn(block, {0: len(train.schema)}, order))
            rows += block.batch.rows
            observer.progress(number, block.progress, rows)
            del block
        if rows == 0:
            raise InputError("there are no rows to learn from")
        return {"epoch": number, "rows": rows, "train_loss": self._mean(total)}

    def _epoch(self, number: int, train: Passes, held_out: Passes | None, observer: Observer) -> Epoch:
        epoch = self._train_epoch(number, train, observer)
        if held_out is not None:
            total = np.zeros(2)
            for block in held_out:
                total += self._loss(block, score_block(self._engine, held_out.schema, block, self._threads))
            epoch["valid_loss"] = self._mean(total)
        return epoch

    def fit(
        self, rows: Any, labels: Any, weights: Any, valid: Any, epochs: int | None, observer: Observer
    ) -> list[Epoch]:
        if epochs is None:
            epochs = 1 if valid is None else EPOCHS_WITH_VALID
        epochs = checks.whole_number("epochs", epochs, 1, 10**9)
        source = open_source(rows, labels, weights, self._need, learning=True)
        history: list[Epoch] = []
        best, kept = 0, Kept(self._engine, self._settings)
        with self._admitted(source, self._open_valid(valid, labels, weights)) as (train, held_out, _):
            try:
                while len(history) < epochs and len(history) <= best + PATIENCE:
                    history.append(self._epoch(len(history) + 1, train, held_out, observer))
                    observer.epoch_done(history[-1])
                    loss = history[-1].get("valid_loss")
                    if loss is None or len(history) == 1 or loss < history[best]["valid_loss"]:
                        best = len(history) - 1
                        kept.drop()
                        if loss is not None and len(history) < epochs:
                            kept.take()
                if best < len(history) - 1:
                    self._restore(kept)
            finally:
                kept.drop()
        return [{**epoch, "kept": number == best} for number, epoch in enumerate(history)]

    def _open_valid(self, valid: Any, labels: Any, weights: Any) -> Source | None:
        if valid is None:
            return None
        if isinstance(valid, tuple) and len(valid) in (2, 3):
            return open_source(*valid, need=self._need)  # type: ignore[misc]
        if isinstance(valid, Dataset) or isinstance(labels, str):
            label = labels if isinstance(labels, str) else None
            valid = list(valid) if isinstance(valid, Iterator) else valid
            if isinstance(weights, str):
                with contextlib.suppress(InputError):  # it need not have the column of weights
                    return open_source(valid, label, weights, self._need)
            return open_source(valid, label, need=self._need)
        raise InputError(f"valid must be a Dataset or (rows, labels), not {shown(valid)}")
