"""A private model's rows, on their way to the one noised step that each may be in.

Noise cannot be drawn again, so a step cannot be replayed: a second one from the same rows would spend their
privacy twice. Rows therefore wait here, and reach the model only once the journal on disk says that they are spent.
"""

from collections.abc import Callable
from typing import Any

from pyfmrt.errors import InputError
from pyfmrt.optimizers import Private
from pyfmrt.runtime.state import outcome_log
from pyfmrt.runtime.state.options import Options
from pyfmrt.scorer import Scorer, describe
from pyfmrt.settings import Settings

Example = tuple[float, float, bytes]  # label, weight, packed row


def check_model(model: Scorer, private: bool, options: Options) -> None:
    """`private` is whether the state folder is."""
    if describe(model).settings.private != private:
        held, given = ("private", "is not") if private else ("not private", "is")
        raise InputError(f"the model in this state folder is {held}, and the one given {given}: use a new folder")
    if options.given == options.label:
        raise InputError(f"given={options.given!r} is the label itself: name the later outcome as `label`")
    if options.outcomes is not None:
        outcome_log.check_fields(describe(model).schema.numbers)
    if private and options.attribution_window:
        raise InputError("a private model takes no attribution_window, which would put a row in a second noised step")
    check_sampling(describe(model).settings, options)


def check_sampling(settings: Settings, options: Options) -> None:
    if settings.private and options.downsample and settings.negative_rate < 1:
        raise InputError(
            "a private model cannot be down-sampled here, since one label would decide the batches of all later rows: "
            "leave negative_rate at 1, or pass downsample=False if your source has dropped the negatives"
        )


def _optimizer(model: Scorer) -> Private:
    optimizer = describe(model).settings.optimizer
    assert isinstance(optimizer, Private)
    return optimizer


def check_budget(model: Scorer) -> None:
    describe(model).table.ledger.share_online(_optimizer(model))


def _charge(model: Scorer) -> None:
    table = describe(model).table
    table.ledger = table.ledger._replace(online_share=table.ledger.share_online(_optimizer(model)))


class Batches:
    def __init__(self) -> None:
        self.waiting: list[Example] = []
        self.spent: list[Example] = []  # marked in the journal, and not yet given to the model
        self.unsaved = 0  # rows spent since the model was loaded, whose steps a replay cannot bring back
        self.calls_ahead = 0  # of the caller's source, which gives them again
        self.counts = {"dropped_rows": 0, "skipped_calls": 0}

    def due(self, model: Scorer) -> int:
        """How many rows the next step takes, once there are enough."""
        size = _optimizer(model).batch_size
        return size if len(self.waiting) >= size else 0

    def add(self, model: Scorer, example: Example) -> None:
        check_budget(model)
        self.waiting.append(example)

    def spend(self, model: Scorer, count: int) -> None:
        """The charge is made here and not by the step, so that a replay makes it too."""
        if count != self.due(model):
            raise InputError(f"a step of {count:,} rows is not due")
        _charge(model)
        self.spent, self.waiting = self.waiting[:count], self.waiting[count:]
        self.unsaved += count

    def change_rows(self, change: Callable[[bytes], bytes]) -> None:
        for examples in (self.waiting, self.spent):
            examples[:] = [(label, weight, change(row)) for label, weight, row in examples]

    def skip_call(self) -> None:
        if not self.calls_ahead:
            raise InputError("there is no call to skip")
        self.calls_ahead -= 1
        self.counts["skipped_calls"] += 1

    def restart(self, past_position: int) -> None:
        self.counts["dropped_rows"] += self.unsaved
        self.spent, self.unsaved = [], 0
        self.calls_ahead += past_position

    def summary(self) -> dict[str, int]:
        """For a checkpoint, whose model has every step but that of `spent`."""
        return {**self.counts, "unsaved_rows": len(self.spent), "calls_ahead": self.calls_ahead}

    def restore(self, summary: dict[str, int], waiting: list[Any]) -> None:
        self.counts = {name: summary[name] for name in self.counts}
        self.waiting, self.unsaved, self.calls_ahead = waiting, summary["unsaved_rows"], summary["calls_ahead"]

    def stats(self) -> dict[str, int]:
        return {"waiting_rows": len(self.waiting), **self.counts}
