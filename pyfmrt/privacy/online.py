"""Private learning from a stream, in disjoint batches. Each row is in one step, so all steps cost as much as one."""

import math
import threading
from collections.abc import Collection

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.engine._engine import Engine
from pyfmrt.optimizers import Private
from pyfmrt.privacy import accounting
from pyfmrt.privacy._ids import admit, copy_rows
from pyfmrt.privacy.repeats import Repeats
from pyfmrt.privacy.steps import LabelledRows, Schedule, Stepper
from pyfmrt.rows._batch import Batch
from pyfmrt.settings import Settings
from pyfmrt.util._sync import ForkAware

_FULL_RATE_STEPS = 50  # later ones shrink, so that their noise averages out
_MIN_RATE_SCALE = 0.2  # but the model never stops following drift


class OnlineBatcher(ForkAware):
    """All of a private model that is never saved. A forked child starts anew, so that no row is in two steps."""

    def __init__(self, settings: Settings) -> None:
        assert isinstance(settings.optimizer, Private)
        self.optimizer: Private = settings.optimizer
        self._settings, self.repeats = settings, Repeats()
        self._after_fork()

    def _after_fork(self) -> None:
        self._lock, self.stepper = threading.RLock(), Stepper(self._settings, self.optimizer)
        self._waiting = Batch()
        self._labels, self._weights = np.empty((2, self.optimizer.batch_size))

    def reconfigure(self, settings: Settings) -> None:
        """For settings of the same budget and batch size. The waiting rows go on waiting."""
        assert isinstance(settings.optimizer, Private)
        with self.lock:
            self._settings, self.optimizer = settings, settings.optimizer
            self.stepper = Stepper(settings, self.optimizer)

    @property
    def lock(self) -> "threading.RLock":
        self._check_fork()
        return self._lock

    @property
    def waiting(self) -> int:
        self._check_fork()
        return self._waiting.rows

    def learn(self, engine: Engine, rows: LabelledRows, fields: int) -> Floats:
        """Returns each row's score by the last noised weights before it. `fields` is what it was encoded for."""
        scores, start = np.empty(rows.batch.rows), 0
        while start < len(scores):
            with self.lock:
                engine.table.ledger.share_online(self.optimizer)
                self._step_if_full(engine)  # as Ctrl-C may have left it
                at = self.waiting
                stop = min(len(scores), start + self.optimizer.batch_size - at)
                engine.score_slice(rows.batch, fields, scores, False, start, stop)
                self._labels[at : at + stop - start] = rows.labels[start:stop]
                self._weights[at : at + stop - start] = rows.weights[start:stop]
                copy_rows(rows.batch, start, stop, self._waiting)
                self._step_if_full(engine)
            start = stop
        return scores

    def learn_row(self, engine: Engine, batch: Batch, fields: int, label: float, weight: float) -> float:
        return float(self.learn(engine, LabelledRows(batch, np.array([label]), np.array([weight])), fields)[0])

    def blank(self, keys: Collection[int]) -> None:
        """Waiting rows with these keys keep their places, and teach nothing."""
        with self.lock:
            for row in range(self.waiting):
                self._weights[row] *= not any(entry[1] in keys for entry in self._waiting.row(row))

    def charge(self, engine: Engine) -> float:
        """Charges the online share, unless that has been done, and returns it."""
        with self.lock:
            ledger = engine.table.ledger
            share: float = ledger.share_online(self.optimizer)
            engine.table.ledger = ledger._replace(online_share=share)
        return share

    def _step_if_full(self, engine: Engine) -> None:
        """The rows leave the waiting batch first: whatever goes wrong, they are never used again."""
        if self.waiting < self.optimizer.batch_size:
            return
        optimizer, share = self.optimizer, self.charge(engine)
        rows, self._waiting = LabelledRows(self._waiting, self._labels.copy(), self._weights.copy()), Batch()
        noise = accounting.noise_for_one_release(share * optimizer.epsilon, share * optimizer.delta)
        count = optimizer.batch_size
        if "ids" in optimizer.public:
            admit(engine, rows.batch, rows.weights, True)
            count = 0
        ledger = engine.table.ledger
        long_fit_scale = max(_MIN_RATE_SCALE, math.sqrt(_FULL_RATE_STEPS / max(ledger.steps, _FULL_RATE_STEPS)))
        if ledger.fit_share:  # what a quiet fit has learned must outlast loud steps
            long_fit_scale *= min(ledger.fit_noise / noise, 1)
        self.stepper.step(
            engine, rows, np.arange(optimizer.batch_size), Schedule(noise, long_fit_scale, long_fit_scale), count
        )
