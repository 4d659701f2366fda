"""Turns the header of any format version into today's, as a file is opened. Nothing after this knows of versions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pyfmrt.errors import ModelFileError, short_repr
from pyfmrt.storage import _reader
from pyfmrt.table.layout import RUNNING_STATE

VERSION = _reader.VERSION  # of model files and deltas, and of the JSON form. It is set in frame.pxi

_LEARNED = 1000.0
_ADDED_STATE = 16  # bytes that version 2 added to the end of a state row. They read as zero
_RATES = ("learning_rate", "factor_rate", "l2", "factor_l2", "network_rate")
_PRIVATE_1: dict[str, Any] = {
    "clip": None,
    "sampling_rate": 0.05,
    "batch_size": 2048,
    "online_share": 0,
    "shrinkage": 0.15,
    "public": [],
}
_OPTIMIZERS_1: dict[str, tuple[tuple[float, ...], dict[str, Any]]] = {
    "adagrad": ((0.035, 0.7, 0, 3e-5, 0.05), {"per_weight": False}),
    "sgd": ((0.01, 0.2, 0, 2e-5, 0.005), {"adaptive_l2": False}),
    "adam": ((0.001, 0.002, 0, 0, 0.0001), {}),
    "dp-adam": ((0.02, 0.07, 0, 0.2, 0.002), {**_PRIVATE_1, "correct_noise": False}),
    "dp-sgd": ((5, 20, 0, 3e-4, 0.2), _PRIVATE_1),
}


def _fill(stored: dict[str, Any], **defaults: Any) -> None:
    for name, value in defaults.items():
        stored.setdefault(name, value)


def inherited_statistics(information: float = _LEARNED) -> dict[str, Any]:
    """For weights that were learned elsewhere: the bias is taken as known, and the labels' scale is not."""
    labels = {"mean_square": 0.0, "reference": 0.0, "count": 0.0}
    shared = {"information": min(max(information, 1), 1e15), "carried_error": 0.0, "dispersion": 1.0, "variance": 0.25}
    return {**shared, "labels": labels, "bias_drift": 0.0}


def _from_version_1(model: dict[str, Any]) -> None:
    """A setting could be left out, and then had its default. No scales or running statistics were kept."""
    totals = model["totals"]
    is_new = not model["features"] and not totals["rows"]
    _fill(totals, running=inherited_statistics(1 if is_new else max(totals["bias_sum"], _LEARNED)))
    totals["running"]["labels"]["reference"] = float(is_new)
    settings = model["settings"]
    _fill(settings, seed=0, on_unknown_field="warn", negative_rate=1, max_features=None, min_count=1)
    _fill(settings, buckets=None, network=None, dtype="float32")
    _fill(settings["rules"], link="logistic", normalize_linear=False, pair_norm_power=0, linear_terms=True)
    _fill(settings["rules"], keep_strays=False, clip=None, compress_values=False)
    if settings["network"] is not None:
        _fill(settings["network"], leaks=[], pooled=False, unpaired=[])
    rates, others = _OPTIMIZERS_1[settings["optimizer"]["name"]]
    _fill(settings["optimizer"], **dict(zip(_RATES, rates, strict=True)), **others)
    _store_splitters(model)


def _store_splitters(model: dict[str, Any]) -> None:
    """`train --multi` was noted in the metadata, where only the commands looked. Now it is part of a field's kind."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        splitters = {name.casefold(): mark for name, mark in model["metadata"]["pyfmrt.columns"]["multi"].items()}
        for field in model["fields"]:
            mark = splitters.get((field["name"] or "").casefold(), "")
            if field["kind"] in ("categorical", "binned") and len(mark) == 1 and "\t" <= mark <= "~" and mark != "\n":
                field["kind"] += f" split {mark}"


_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_version_1}  # by the last version that needs each


def check_version(version: object, newest: int = VERSION) -> int:
    if type(version) is not int or not 1 <= version <= newest:
        raise ModelFileError(f"its format version is {short_repr(version)}, and this pyfmrt reads {newest}: upgrade")
    return version


def _models_in(header: Any) -> Iterator[Any]:
    """A model's own header, or those inside a switch's, a recommender's or a delta's."""
    if "settings" in header:
        yield header
    for part in (header.get("model"), *header.get("models", {}).values()):
        if part is not None:
            yield from _models_in(part)


def upgrade(header: Any, version: int) -> None:
    """In place. A header that is not well formed is left for its reader to refuse, with the cause."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, RecursionError):
        if version == 1 and header.get("learning"):  # a switch did not yet note which tokens came together
            _fill(header["learning"], pairs=0, compacted_pairs=0)
        for model in _models_in(header):
            for last_version, step in _STEPS.items():
                if version <= last_version:
                    step(model)


def stored_width(version: int, array: str, stored: Any, expected: int) -> int:
    """The bytes that a file has of each row, which are the first of today's `expected`."""
    grew = version == 1 and array.rpartition("/")[2] == "state" and type(stored) is int
    return int(stored) if grew and expected - _ADDED_STATE - 64 < stored <= expected and stored > 0 else expected


def upgrade_json(document: dict[str, Any]) -> None:
    version = check_version(document.get("version"))
    upgrade(document["header"], version)
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for feature in document["features"] if version == 1 and document["header"]["has_state"] else ():
            _fill(feature, **dict.fromkeys(RUNNING_STATE, 0))
