"""`learn_many` and `fit` for a private model."""

import itertools
import math
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Block, Floats, joined
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError
from pyfmrt.optimizers import Private
from pyfmrt.passes.block_cache import BlockCache
from pyfmrt.passes.epochs import Epoch, Observer
from pyfmrt.passes.training import Trainer
from pyfmrt.privacy import accounting, randomness, repeats
from pyfmrt.privacy._ids import admit
from pyfmrt.privacy.online import OnlineBatcher
from pyfmrt.privacy.steps import LabelledRows, Schedule
from pyfmrt.rows._batch import Batch
from pyfmrt.util import checks

EPOCHS = 5
_MIN_TOP_WEIGHT = 0.1
_MAX_STEPS = 10**6
_FULL_RATE_STEPS = 100  # a fit of more takes smaller ones, or their noise would add up


class PrivateTrainer(Trainer):
    def __init__(self, engine: Engine, threads: int) -> None:
        super().__init__(engine, threads)
        self._batcher: OnlineBatcher = engine.batcher
        self._optimizer: Private = self._batcher.optimizer
        self._rows: LabelledRows | None = None
        self._steps, self._noise = 0, 0.0
        self._files: list[bytes] = []

    def _checked(self, block: Block) -> LabelledRows:
        self._engine.apply_unknown_policy(block.batch.unknown, block.batch.unknown_count, True)
        weights = np.ones(block.batch.rows) if block.weights is None else block.weights
        return LabelledRows(block.batch, self._targets(block), weights)

    def _learn(self, block: Block, field_counts: dict[int, int]) -> Floats:
        rows, files, self._files = self._checked(block), self._files, []
        self._engine.table.ledger.share_online(self._optimizer)
        self._batcher.repeats.note(files + repeats.batch_marks(rows.batch, rows.labels))
        return self._batcher.learn(self._engine, rows, max(field_counts.values()))

    def learn_many(self, rows: Any, labels: Any, weights: Any) -> Floats:
        self._files = repeats.file_marks(rows)
        return super().learn_many(rows, labels, weights)

    def fit(
        self, rows: Any, labels: Any, weights: Any, valid: Any, epochs: int | None, observer: Observer
    ) -> list[Epoch]:
        optimizer = self._optimizer
        if valid is not None and "valid" not in optimizer.public:
            raise InputError(
                "stopping early would show something of valid's rows in the model: leave valid out, "
                'or declare it public with the optimiser\'s public=["valid"]'
            )
        epochs = checks.whole_number("epochs", EPOCHS if epochs is None else epochs, 1, _MAX_STEPS)
        self._steps = self._steps_until(epochs)
        if self._steps > _MAX_STEPS:
            raise InputError(f"epochs over sampling_rate is {self._steps:,} steps, and the limit is {_MAX_STEPS:,}")
        self._engine.table.ledger.share_for_fit(optimizer)
        repeats.file_marks(rows)
        accounting.accountant()
        return super().fit(rows, labels, weights, valid, epochs, observer)

    def _steps_until(self, epoch: int) -> int:
        return round(epoch / self._optimizer.sampling_rate)

    def _begin(self, train: BlockCache) -> LabelledRows:
        """Reads all rows, as any may be in any step, and charges for all the steps before the first."""
        optimizer, table = self._optimizer, self._engine.table
        blocks = iter(train)
        first = list(itertools.islice(blocks, 2))
        block = first[0] if len(first) == 1 else next(joined(itertools.chain(first, blocks)), Block(Batch()))
        if block.batch.rows == 0:
            raise InputError("there are no rows to learn from")
        rows, share = self._checked(block), table.ledger.share_for_fit(optimizer)
        if 0 < rows.weights.max() < _MIN_TOP_WEIGHT:
            raise InputError(
                "a private fit cannot take the weights' unit from the rows, and these are so small that the noise "
                "would drown them: multiply them by a public number, so that an ordinary row weighs about 1"
            )
        self._noise = accounting.noise_for_sampled_steps(
            share * optimizer.epsilon, share * optimizer.delta, optimizer.sampling_rate, self._steps
        )
        with self._batcher.lock:
            table.ledger = table.ledger._replace(fit_share=table.ledger.share_for_fit(optimizer), fit_noise=self._noise)
            if "ids" in optimizer.public:  # all at once: step by step, they would show which rows were sampled
                admit(self._engine, rows.batch, rows.weights, True)
        return rows

    def _train_epoch(self, number: int, train: BlockCache, observer: Observer) -> Epoch:
        """Nothing is told of the rows: not their loss, nor how many there are."""
        rows = self._rows = self._rows or self._begin(train)
        optimizer, first, last = self._optimizer, self._steps_until(number - 1), self._steps_until(number)
        long_fit_scale = min(1.0, math.sqrt(_FULL_RATE_STEPS / self._steps))
        for step in range(first, last):
            chosen = randomness.poisson_sample(rows.batch.rows, optimizer.sampling_rate)
            rate_scale = long_fit_scale * min(
                1.0, 2 * (1 - step / self._steps)
            )  # the later steps average out the noise
            schedule = Schedule(self._noise, rate_scale, long_fit_scale)
            with self._batcher.lock:
                self._batcher.stepper.step(self._engine, rows, chosen, schedule, optimizer.batch_size)
            observer.progress(number, (step + 1 - first) / (last - first), (step + 1 - first) * optimizer.batch_size)
        return {"rows": None, "train_loss": None}
