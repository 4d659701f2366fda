"""The loop of trials."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pyfmrt.data.blocks import Source
from pyfmrt.data.parsed import ParsedOnce
from pyfmrt.data.sources import open_source
from pyfmrt.errors import InputError
from pyfmrt.model import Model
from pyfmrt.passes.training import label_need, open_valid
from pyfmrt.scorer import describe
from pyfmrt.tuning.sampler import Sampler, import_optuna
from pyfmrt.tuning.space import Choice, Space, choice_of
from pyfmrt.tuning.trial import Data, Outcome, beats, row_losses, run_trial
from pyfmrt.util import checks
from pyfmrt.util.parallel import checked_threads

METADATA_KEY = "pyfmrt.tuning"
PRIVATE = (
    "a private model cannot be tuned: each trial, and the choice among them, would spend privacy that its ledger "
    "does not see. Tune on public data, and train privately with the settings that it finds"
)
_MAX_TRIALS = 100_000
_MAX_REPEATS = 20  # proposals in a row that have been tried, after which the space counts as exhausted


class Search:
    """`build` makes a new model from a choice, and the defaults from an empty one. `fixed` names what it has fixed.

    Making a search checks its options, and reads no rows.
    """

    def __init__(self, build: Callable[[Choice], Model], fixed: Collection[str], trials: int, threads: int) -> None:
        self._build, self._fixed = build, fixed
        self._trials, self._threads = checks.whole_number("trials", trials, 1, _MAX_TRIALS), checked_threads(threads)
        self._settings = describe(build({})).settings
        if self._settings.private:
            raise InputError(PRIVATE)
        import_optuna()
        self._stop = threading.Event()
        self._records: list[dict[str, Any]] = []
        self._best: tuple[float, int, Model] | None = None  # one value, which Ctrl-C cannot leave half set
        self.interrupted = False

    def _attempt(self, choice: Choice, data: Data, best: float) -> tuple[Choice, Outcome]:
        """The defaults have passed, so an error is this choice's own, as that of a k too large for the fields."""
        try:
            model = self._build(choice)
            return choice_of(model), run_trial(model, data, best, self._stop)
        except (InputError, MemoryError) as error:
            return {**choice, "error": str(error) or "out of memory"}, Outcome("failed", None, 0)

    def _wins(self, model: Model, loss: float, valid: Source) -> bool:
        if self._best is None:
            self._default_losses = row_losses(model, valid)
            return True
        return loss < self._best[0] and beats(row_losses(model, valid)[0], *self._default_losses)

    def _record(self, choice: Choice, outcome: Outcome, data: Data, report: Callable[[str], None]) -> None:
        state, loss, epochs, model = outcome
        number = len(self._records) + 1
        self._records.append({"trial": number, **choice, "state": state, "valid_loss": loss, "epochs": epochs})
        if model is not None and loss is not None and self._wins(model, loss, data.valid):
            self._best = loss, number, model
        assert self._best is not None
        settings = ", ".join(f"{name} {value}" for name, value in choice.items())
        metric = "log loss" if self._settings.binary else "rmse"
        result = "" if loss is None else f" at epoch {epochs}, valid {metric} {loss:.5f}"
        if model is not None and loss is not None and loss < self._best[0]:
            result += " (within chance of the defaults)"
        report(f"trial {number} of {self._trials}: {settings}: {state}{result}, best {self._best[0]:.5f}")

    def _try_defaults(self, data: Data, report: Callable[[str], None]) -> Space:
        model = self._build({})
        outcome = run_trial(model, data, math.inf, self._stop)
        if outcome.valid_loss == math.inf:
            raise InputError("no row of valid has a weight above 0, so it cannot tell one model from another")
        self._record(choice_of(model), outcome, data, report)
        return Space(model, self._build, self._fixed)

    def _try_others(self, space: Space, data: Data, threads: int, report: Callable[[str], None]) -> None:
        """Results are taken in the order of asking, whichever ends first, so that threads do not change a rerun."""
        sampler, repeats = Sampler(space, self._settings.seed), 0
        running = deque[tuple[Any, str, Callable[[], tuple[Choice, Outcome]]]]()
        losses: dict[str, float | None] = {repr(space.choice(space.default())): self._records[0]["valid_loss"]}
        with ThreadPoolExecutor(threads, "pyfmrt-tune") as pool, contextlib.ExitStack() as stack:
            stack.callback(self._stop.set)
            while True:
                assert self._best is not None
                if len(running) < threads and len(losses) < self._trials and repeats < _MAX_REPEATS:
                    asked, point = sampler.ask()
                    if (key := repr(choice := space.choice(point))) in losses:
                        sampler.tell(asked, losses[key])
                        repeats += 1
                        continue
                    work, losses[key], repeats = partial(self._attempt, choice, data, self._best[0]), None, 0
                    running.append((asked, key, work if threads == 1 else pool.submit(work).result))
                elif running:
                    asked, key, result = running.popleft()
                    self._record(*result(), data, report)
                    del result  # with a beaten model
                    losses[key] = self._records[-1]["valid_loss"]
                    sampler.tell(asked, losses[key])
                else:
                    return

    def run(
        self, rows: Any, labels: Any, weights: Any, valid: Any, epochs: int | None, report: Callable[[str], None]
    ) -> Model:
        """The best model, also after Ctrl-C if a trial has ended. `report` gets a line for each trial."""
        need = label_need(self._settings)
        if (held_out := open_valid(valid, labels, weights, need)) is None:
            raise InputError("tune chooses by validation data: give valid, a Dataset or (rows, labels)")
        sources = ParsedOnce(open_source(rows, labels, weights, need, True, in_order=False)), ParsedOnce(held_out)
        try:
            space = self._try_defaults(data := Data(*sources, epochs), report)
            self._try_others(space, data, self._threads if all(source.fits for source in sources) else 1, report)
        except KeyboardInterrupt:
            if self._best is None:
                raise
            self.interrupted = True
            report(f"interrupted: keeping trial {self._best[1]}, the best so far")
        assert self._best is not None
        _, number, model = self._best
        model.metadata[METADATA_KEY] = [{**record, "best": record["trial"] == number} for record in self._records]
        return model
