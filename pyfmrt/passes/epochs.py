"""The loop of epochs with early stopping, whatever runs an epoch."""

from collections.abc import Callable
from typing import Any, Protocol

from pyfmrt.util import checks

EPOCHS_WITH_VALID = 50
PATIENCE = 2  # epochs without a better validation loss

Epoch = dict[str, Any]


class Observer:
    """Told how `fit` is going."""

    def progress(self, epoch: int, share: float, rows: int) -> None: ...

    def epoch_done(self, epoch: Epoch) -> None: ...


class Checkpoint(Protocol):
    """Holds the model as it was after one epoch."""

    def take(self) -> None: ...

    def restore(self) -> None: ...


def checked_epochs(epochs: int | None, has_valid: bool) -> int:
    default = EPOCHS_WITH_VALID if has_valid else 1
    return checks.whole_number("epochs", default if epochs is None else epochs, 1, 10**9)


def run_epochs(run_epoch: Callable[[int], Epoch], epochs: int, best: Checkpoint, observer: Observer) -> list[Epoch]:
    """Leaves the model as it was after the epoch with the least "criterion", or without one after the last."""
    history: list[Epoch] = []
    kept, least = 0, 0.0
    while len(history) < epochs and len(history) <= kept + PATIENCE:
        history.append({"epoch": len(history) + 1, **run_epoch(len(history) + 1)})
        loss = history[-1].pop("criterion", None)
        observer.epoch_done(history[-1])
        if loss is None or len(history) == 1 or loss < least:
            kept, least = len(history) - 1, loss or 0.0
            if loss is not None and len(history) < epochs:
                best.take()
    if kept < len(history) - 1:
        best.restore()
    return [{**epoch, "kept": number == kept} for number, epoch in enumerate(history)]
