"""Passes over many rows: `learn_many` and `fit`.

Every row is read and checked before the first is learned, so bad input leaves the model as it was.
A file too large to hold is therefore read twice, except by an empty model, which is easy to put back.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.data.blocks import Block, Floats, Labels, Source, schema_for
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.passes import diagnostics, new_fields
from pyfmrt.passes.block_cache import BlockCache
from pyfmrt.passes.epochs import Epoch, Observer, checked_epochs, run_epochs
from pyfmrt.passes.erasures import ErasureLog
from pyfmrt.passes.metrics import MeanLoss
from pyfmrt.passes.schedule import Schedule
from pyfmrt.passes.scoring import check_names, score_block
from pyfmrt.passes.shuffling import ShuffleFile, shuffled
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table._table import Table
from pyfmrt.util.parallel import checked_threads, run_slices

_MIN_SLICES = 64  # of a block in `fit`, as the rates change only between slices
_SHORT_FILE_BLOCKS = 8  # up to which a file that repeats is worth its room on disk, even if no order shows


def label_need(settings: Settings) -> Labels:
    return Labels.BINARY if settings.binary else Labels.REAL


def _weight_unit(block: Block, binary: bool) -> float:
    """What one click weighs, or one row of a regression. 0 if no row has a weight."""
    assert block.labels is not None and block.weights is not None
    clicks = block.weights * block.labels
    if binary and clicks.max(initial=0) > 0:
        are_rates = ((block.labels > 0) & (block.labels < 1)).any()  # then most rows hold several clicks
        return float(np.quantile(clicks[clicks > 0], 0.1 if are_rates else 0.5, method="lower"))
    return float(np.median(block.weights[block.weights > 0])) if block.weights.any() else 0.0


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
        self._weight_unit = 0.0
        self._shuffle_file: ShuffleFile | None = None
        self._schedule = Schedule(engine.settings.optimizer.factor_l2)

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
            schema = schema_for(source, before)
            self._fields = len(before)
            train, field_counts = BlockCache(source, schema, self._need), {0: len(schema)}
            unknown = {} if unchecked else train.check()
            names, pending = new_fields.admitted(engine, unknown, train.seen_once) if unknown and adds else ({}, None)
            if names:
                schema, field_counts = schema.grown(names)
                train = BlockCache(source, schema, self._need)
                unknown = train.check()
            for block in train if unknown and not (adds or source.lazy) else ():  # a file's header is matched instead
                check_names(engine, source, schema, block)
            engine.apply_unknown_policy(unknown, 0, True)
            held_out = None if valid is None else BlockCache(valid, schema, self._need)
            if held_out is not None:
                engine.apply_unknown_policy(held_out.check(), 0, False)
                if not any(block.batch.rows for block in held_out):
                    raise InputError("valid has no rows")
            if schema is before or engine.replace_schema(before, schema):
                break
        if pending is not None:
            table.pending_fields = pending
        try:
            yield train, held_out, field_counts
        except Exception as error:
            if unchecked and not isinstance(error, MemoryError):
                engine.replace_table(self._settings.new_table())
                engine.replace_schema(schema, before)
            raise

    def _learn(self, block: Block, field_counts: dict[int, int]) -> Floats:
        """`field_counts` makes a batch that adds fields learn as its rows would one by one."""
        batch = block.batch
        self._engine.apply_unknown_policy(batch.unknown, batch.unknown_count, True)
        labels, scores = self._targets(block), np.empty(batch.rows)
        starts = [min(max(start, 0), batch.rows) for start in field_counts]
        for start, stop, fields in zip(starts, [*starts[1:], batch.rows], field_counts.values(), strict=True):
            adds = start < stop and fields > self._fields
            before = self._engine.score_without(batch, start, self._fields) if adds else None
            work = partial(self._engine.learn_slice, batch, fields, labels, block.weights, None, scores)
            run_slices(work, start, stop, block.slice_rows, self._threads)
            if before is not None:  # a new field's tokens may have weights already: a bucket's, or a known id's
                scores[start], self._fields = before, fields
        return scores

    def learned_blocks(self, source: Source) -> Iterator[tuple[Block, Floats]]:
        """Learns the rows in order, and gives each block with its scores from before each update."""
        with self._admitted(source, None) as (train, _, field_counts):
            done = 0
            for block in train:
                yield block, self._learn(block, {start - done: count for start, count in field_counts.items()})
                done += block.batch.rows

    def learn_many(self, rows: Any, labels: Any, weights: Any) -> Floats:
        blocks = self.learned_blocks(open_source(rows, labels, weights, self._need, learning=True))
        return np.concatenate([np.empty(0), *(scores for _, scores in blocks)])

    def _in_weight_units(self, block: Block) -> Block:
        if block.weights is None:
            return block
        self._weight_unit = self._weight_unit or _weight_unit(block, self._settings.binary)
        with np.errstate(over="ignore"):
            return block._replace(weights=np.minimum(block.weights / (self._weight_unit or 1), limits.MAX_MAGNITUDE))

    def _learn_shuffled(self, train: BlockCache, block: Block, order: NDArray[np.int64], done: int) -> Floats:
        """`done` rows of the epoch came before. While its length is not known, any block may be the last."""
        batch, labels, scores = block.batch, self._targets(block), np.empty(block.batch.rows)
        fields, (before, total) = len(train.schema), (done, train.rows) if train.rows else (0, batch.rows)
        self._engine.apply_unknown_policy(batch.unknown, batch.unknown_count, True)

        def work(start: int, stop: int) -> None:
            adjustment = self._schedule.at((before + (start + stop) / 2) / total, batch.size / batch.rows)
            self._engine.learn_slice(batch, fields, labels, block.weights, order, scores, start, stop, *adjustment)

        run_slices(work, 0, batch.rows, min(block.slice_rows, batch.rows // _MIN_SLICES + 1), self._threads)
        return scores

    def _counted(self, train: BlockCache) -> Iterator[Block]:
        for block in train:
            self._engine.apply_unknown_policy(block.batch.unknown, block.batch.unknown_count, True)
            yield block
            del block

    def _shuffle_on_disk(self, train: BlockCache, random: np.random.Generator) -> None:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(contextlib.closing(ShuffleFile()))
            file.write(self._counted(train), self._settings.binary, random)
            on_failure.pop_all()
        self._shuffle_file = file

    def _train_epoch(self, number: int, train: BlockCache, observer: Observer) -> Epoch:
        """A file that is longer than a block is learned as it is read, unless its order shows or it repeats."""
        binary, random = self._settings.binary, np.random.default_rng([self._settings.seed, self._engine.table.rows])
        if train.order.is_ordered and self._shuffle_file is None:
            self._shuffle_on_disk(train, random)
        elif number == 2 and self._shuffle_file is None and 1 < train.block_count <= _SHORT_FILE_BLOCKS:
            with contextlib.suppress(InputError):  # without room, shuffling each block will do
                self._shuffle_on_disk(train, random)
        loss, clicks, rows = MeanLoss(self._settings), diagnostics.ClickCount(), 0
        for block in train if self._shuffle_file is None else self._shuffle_file.blocks(random):
            if train.order.is_ordered and self._shuffle_file is None:  # only a new model starts on unchecked rows
                self._engine.replace_table(self._settings.new_table())
                self._weight_unit = 0.0
                break
            order = shuffled(block, binary, random)
            if number == 1 and binary:
                clicks.add(block)
                if not rows:
                    diagnostics.warn_of_leaks(train.schema, block, order)
            loss.add(block, self._learn_shuffled(train, self._in_weight_units(block), order, rows))
            rows += block.batch.rows
            observer.progress(number, block.progress, rows)
            del block
        else:
            if rows == 0:
                raise InputError("there are no rows to learn from")
            clicks.warn_if_none("training rows", "the model will score every row near 0")
            return {"rows": rows, "train_loss": loss.as_sampled()}
        return self._train_epoch(number, train, observer)

    def _epoch(self, train: BlockCache, held_out: BlockCache | None, observer: Observer, number: int) -> Epoch:
        epoch = self._train_epoch(number, train, observer)
        if held_out is None:
            return epoch
        loss, clicks = MeanLoss(self._settings), diagnostics.ClickCount()
        for block in held_out:
            loss.add(block, score_block(self._engine, held_out.schema, block, self._threads))
            if number == 1 and self._settings.binary:
                clicks.add(block)
        clicks.warn_if_none("validation rows", "they cannot tell a good model from a bad one")
        epoch |= loss.of_validation()
        self._schedule.follow(epoch["train_loss"], epoch["criterion"])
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
            try:
                return run_epochs(partial(self._epoch, train, held_out, observer), epochs, best, observer)
            finally:
                if self._shuffle_file is not None:
                    self._shuffle_file.close()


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
