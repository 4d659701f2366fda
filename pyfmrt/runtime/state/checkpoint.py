"""A State, but for its model, as the pieces of a checkpoint."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyfmrt.errors import short_repr
from pyfmrt.runtime.state import migration
from pyfmrt.runtime.state.join import Cleaner, in_pieces
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.row_files import RowFiles
from pyfmrt.runtime.state.state import State
from pyfmrt.runtime.wire import validation
from pyfmrt.runtime.wire.frames import NewerFormatError
from pyfmrt.scorer import Scorer, describe


def file_names(state: State) -> set[str]:
    """The files of rows that it refers to."""
    return {*state.join.file_names(), *state.late.file_names()}


def pieces_of(state: State) -> list[Any]:
    """Plain data that later changes leave alone, or functions that give it."""
    windows = {"learned": state.downsampler.window, "served": state.served}
    summary = {
        "requires": [],
        "identity": state.identity,
        "options": state.options._asdict(),
        "origins": list(state.origins),
        "has_all_origins": state.has_all_origins,
        "position": state.position,
        "past_position": state.past_position,
        "removed_fields": sorted(state.erasures.removed.items(), key=repr),
        "paused": state.paused,
        "cursors": dict(state.cursors),
        "lost": list(state.lost),
        "last_direct": state.last_direct,
        "log_sizes": dict(state.log.sizes),
        "late_labels": bytes(state.log.late_labels),
        "counts": dict(state.counts),
        "join": state.join.summary(),
        "negatives": state.downsampler.negatives,
        "skipped_negatives": state.downsampler.skipped,
        **{name: [window.count, window.rows().tobytes()] for name, window in windows.items()},
        "private": None if state.batches is None else state.batches.summary(),
    }
    return [
        summary,
        *state.join.pieces(_cleaner(state)),
        *state.late.pieces(),
        *state.erasures.pieces(),
        *state.label_ids.pieces(),
        *in_pieces("batch", [] if state.batches is None else state.batches.waiting),
    ]


def _cleaner(state: State) -> Cleaner | None:
    erasures, schema = state.erasures.copy(), describe(state.model).schema
    return (
        (lambda event, chunk: erasures.cleaned_event(schema, event, chunk)[1])
        if erasures.keys or erasures.removed
        else None
    )


def restored(model: Scorer, pieces: Iterable[Any], files: RowFiles, load_model: Callable[[str], Scorer]) -> State:
    summary, *rest = pieces
    if summary["requires"]:
        raise NewerFormatError(f"the state needs {short_repr(summary['requires'])}, which this pyfmrt lacks: upgrade")
    if "join" not in summary:
        validation.check_first_checkpoint(summary, rest)
        summary, rest = migration.from_version_1(summary, rest)
    validation.check_checkpoint(summary, rest)
    state = State(model, Options(**summary["options"]), summary["identity"], files, load_model)
    state.position, state.paused, state.cursors = summary["position"], summary["paused"], summary["cursors"]
    state.origins, state.has_all_origins = list(summary["origins"]), summary["has_all_origins"]
    state.lost, state.last_direct, state.log.sizes = list(summary["lost"]), summary["last_direct"], summary["log_sizes"]
    state.downsampler.past_position, state.erasures.removed = summary["past_position"], dict(summary["removed_fields"])
    state.counts.update({name: count for name, count in summary["counts"].items() if name in state.counts})
    state.downsampler.negatives, state.downsampler.skipped = summary["negatives"], summary["skipped_negatives"]
    for window, (count, rows) in ((state.downsampler.window, summary["learned"]), (state.served, summary["served"])):
        window.restore(count, np.frombuffer(rows, np.float32).reshape(-1, 3))
    state.log.late_labels = bytearray(summary["late_labels"])
    state.join.restore(summary["join"], rest)
    for name, items in rest:
        if name == "negatives":
            state.late.restore(*items)
        elif name == "erased":
            state.erasures.restore(items)
        elif name == "labels":
            state.label_ids.add(items)
    if state.batches is not None or summary["private"] is not None:
        batch = [example for name, items in rest if name == "batch" for example in items]
        state._private().restore(summary["private"], batch)
    return state
