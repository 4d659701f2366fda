"""Passes over many rows: `learn_many` and `fit`.

Every row is read and checked before the first is learned, so bad input leaves the model as it was.
A file too large to hold is therefore read twice, except by an empty model, which is easy to put back.
"""

import contextlib
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block, Floats, Labels, Source, joined
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.passes.epochs import Epoch, Observer, checked_epochs, run_epochs
from pyfmrt.passes.erasures import ErasureLog
from pyfmrt.passes.metrics import MeanLoss
from pyfmrt.passes.scoring import score_block
from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table._table import Table
from pyfmrt.util.parallel import ahead, checked_threads, run_slices

BUFFER_ENTRIES = 1 << 21  # what a lazy Dataset is shuffled through: 32 MB


def label_need(settings: Settings) -> Labels:
    return Labels.BINARY if settings.binary else Labels.REAL


def _stratified(order: NDArray[np.int64], clicked: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The order with its clicks at even intervals. A chance run of them would leave the model miscalibrated."""
    rows, clicks = len(order), int(clicked.sum())
    places = np.zeros(rows, bool)
    places[(2 * np.arange(clicks) + 1) * rows // max(2 * clicks, 1)] = True
    stratified = np.empty_like(order)
    stratified[places], stratified[~places] = order[clicked], order[~clicked]
    return stratified


class BlockCache:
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


class BestEpoch:
    """The model as it was after its best epoch, less what has been erased since."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._copy: ModelSnapshot | Table | None = None
        self._erasures: ErasureLog | None = None

    def take(self) -> None:
        self.close()
        engine, self._erasures = self._engine, ErasureLog(self._engine)
        self._copy = snapshot = ModelSnapshot(ModelParts(engine.settings, engine.schema, engine.table, {}))
        if engine.settings.max_features is not None:  # an open snapshot would keep every evicted slot from reuse
            with snapshot:
                self._copy = snapshot.live_table()

    def restore(self) -> None:
        assert self._copy is not None and self._erasures is not None
        with self._engine.between_steps():
            table = self._copy.live_table() if isinstance(self._copy, ModelSnapshot) else self._copy
            if table.ledger is not None:  # only the weights go back: what was spent stays spent
                table.ledger = self._engine.table.ledger._replace(steps=table.ledger.steps)
            self._erasures.replace_table(table)

    def close(self) -> None:
        if isinstance(self._copy, ModelSnapshot):
            self._copy.close()
        if self._erasures is not None:
            self._erasures.close()
        self._copy = None


class Trainer:
    def __init__(self, engine: Engine, threads: int) -> None:
        engine.check_writable()
        self._engine, self._settings, self._threads = engine, engine.settings, checked_threads(threads)
        self._need = label_need(engine.settings)
        self._fields = len(engine.schema)  # as of the last row learned

    def _is_new(self, table: Table) -> bool:
        return table.count == 0 and table.totals == self._settings.new_table().totals

    def _targets(self, block: Block) -> Floats:
        assert block.labels is not None
        return np.maximum(block.labels, 0) if self._settings.binary else block.labels

    @contextlib.contextmanager
    def _admitted(
        self, source: Source, valid: Source | None
    ) -> Iterator[tuple[BlockCache, BlockCache | None, dict[int, int]]]:
        """Checks the rows and adds their new fields. Also gives the number of fields from each row on."""
        engine, table = self._engine, self._engine.table
        adds = self._settings.on_unknown_field == "add"
        unchecked = source.lazy and not (adds or self._settings.private) and self._is_new(table)
        while True:
            before = engine.schema
            schema = source.adapt(before)
            self._fields = len(before)
            train, field_counts = BlockCache(source, schema, self._need, self._threads), {0: len(schema)}
            unknown = {} if unchecked else train.check()
            if unknown and adds:
                schema, field_counts = schema.grown(unknown, source.kinds())
                train = BlockCache(source, schema, self._need, self._threads)
                unknown = train.check()
            engine.apply_unknown_policy(unknown, 0, True)
            held_out = None if valid is None else BlockCache(valid, schema, self._need, self._threads)
            if held_out is not None:
                engine.apply_unknown_policy(held_out.check(), 0, False)
                if not any(block.batch.rows for block in held_out):
                    raise InputError("valid has no rows")
            if schema is before or engine.replace_schema(before, schema):
                break
        try:
            yield train, held_out, field_counts
        except Exception as error:
            if unchecked and not isinstance(error, MemoryError):
                engine.replace_table(self._settings.new_table())
                engine.replace_schema(schema, before)
            raise

    def _learn(self, block: Block, field_counts: dict[int, int], order: Any = None) -> Floats:
        """`field_counts` makes a batch that adds fields learn as its rows would one by one."""
        batch = block.batch
        self._engine.apply_unknown_policy(batch.unknown, batch.unknown_count, True)
        labels, scores = self._targets(block), np.empty(batch.rows)
        starts = [min(max(start, 0), batch.rows) for start in field_counts]
        for start, stop, fields in zip(starts, [*starts[1:], batch.rows], field_counts.values(), strict=True):
            adds = start < stop and fields > self._fields and order is None
            before = self._engine.score_without(batch, start, self._fields) if adds else None
            work = partial(self._engine.learn_slice, batch, fields, labels, block.weights, order, scores)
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

    def _train_epoch(self, number: int, train: BlockCache, observer: Observer) -> Epoch:
        shuffler = np.random.default_rng([self._settings.seed, self._engine.table.rows])
        loss, rows = MeanLoss(self._settings), 0
        for block in train:
            assert block.labels is not None
            order = shuffler.permutation(block.batch.rows)
            if self._settings.binary:
                order = _stratified(order, block.labels[order] > 0)
            loss.add(block, self._learn(block, {0: len(train.schema)}, order))
            rows += block.batch.rows
            observer.progress(number, block.progress, rows)
            del block
        if rows == 0:
            raise InputError("there are no rows to learn from")
        return {"rows": rows, "train_loss": loss.value()}

    def _epoch(self, train: BlockCache, held_out: BlockCache | None, observer: Observer, number: int) -> Epoch:
        epoch = self._train_epoch(number, train, observer)
        if held_out is not None:
            loss = MeanLoss(self._settings)
            for block in held_out:
                loss.add(block, score_block(self._engine, held_out.schema, block, self._threads))
            epoch["valid_loss"] = loss.value()
        return epoch

    def fit(
        self, rows: Any, labels: Any, weights: Any, valid: Any, epochs: int | None, observer: Observer
    ) -> list[Epoch]:
        epochs = checked_epochs(epochs, valid is not None)
        source = open_source(rows, labels, weights, self._need, learning=True, in_order=False)
        with (
            self._admitted(source, open_valid(valid, labels, weights, self._need)) as (train, held_out, _),
            contextlib.closing(BestEpoch(self._engine)) as best,
        ):
            return run_epochs(partial(self._epoch, train, held_out, observer), epochs, best, observer)


def open_valid(valid: Any, labels: Any, weights: Any, need: Labels) -> Source | None:
    if valid is None:
        return None
    if isinstance(valid, tuple) and len(valid) in (2, 3):
        return open_source(*valid, need=need)  # type: ignore[misc]
    if isinstance(valid, Dataset) or isinstance(labels, str):
        label = labels if isinstance(labels, str) else None
        valid = list(valid) if isinstance(valid, Iterator) else valid
        if isinstance(weights, str):
            with contextlib.suppress(InputError):  # it need not have the column of weights
                return open_source(valid, label, weights, need)
        return open_source(valid, label, need=need)
    raise InputError(f"valid must be a Dataset or (rows, labels), not {short_repr(valid)}")
