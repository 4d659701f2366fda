"""Warnings about rows that would teach a model nothing, or something too good to be true."""

import warnings

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block, Floats
from pyfmrt.errors import short_repr
from pyfmrt.passes._batches import arrays_of
from pyfmrt.schema import Schema
from pyfmrt.table.layout import ENTRY

_MIN_ROWS = 50  # fewer are a trial
_MIN_OF_EACH, _MAX_OF_EACH = 30, 1000  # clicks, and rows without one
_MAX_TOKENS = 8
_MAX_MISTAKES = 0.005  # the mean of the two classes' shares


class ClickCount:
    """Of a binary model's rows, over a whole pass."""

    def __init__(self) -> None:
        self._rows, self._has_click = 0, False

    def add(self, block: Block) -> None:
        assert block.labels is not None
        self._rows += len(block.labels)
        self._has_click |= bool((block.labels * (1 if block.weights is None else block.weights) > 0).any())

    def warn_if_none(self, rows: str, harm: str) -> None:
        if self._rows >= _MIN_ROWS and not self._has_click:
            warnings.warn(f"none of the {self._rows:,} {rows} is a click, so {harm}: check the label", stacklevel=1)


def _mistakes(values: NDArray[np.generic], signed: Floats, ordered: bool) -> float:
    """Of the best rule on each row's value. `signed` sums to 1 over the clicks, and to -1 over the others."""
    distinct, groups = np.unique(values, return_inverse=True)
    sums = np.bincount(groups, signed)
    by_group = np.abs(sums).sum() / 2 if len(distinct) <= _MAX_TOKENS else 0
    return float(1 - max(by_group, np.abs(np.cumsum(sums)).max() * ordered)) / 2


def warn_of_leaks(schema: Schema, block: Block, order: NDArray[np.int64]) -> None:
    """Names the fields that tell the label by a few tokens, by a threshold, or by being there at all."""
    assert block.labels is not None
    clicks, others = (order[side][:_MAX_OF_EACH] for side in (block.labels[order] >= 1, block.labels[order] <= 0))
    if len(order) < 4 * _MIN_ROWS or min(len(clicks), len(others)) < _MIN_OF_EACH or len(schema.numbers) < 2:
        return
    data, lengths = arrays_of(block.batch, np.concatenate([clicks, others]))
    entries, rows = data.view(ENTRY), np.repeat(np.arange(len(lengths)), lengths)
    signed = np.repeat([1 / len(clicks), -1 / len(others)], [len(clicks), len(others)])
    by_field = np.argsort(entries["field"], kind="stable")
    fields, firsts = np.unique(entries["field"][by_field], return_index=True)
    for field, places in zip(fields.tolist(), np.split(by_field, firsts)[1:], strict=True):
        if field >= len(schema) or len(places) < min(len(clicks), len(others)) * (1 - 2 * _MAX_MISTAKES):
            continue
        keys, values = np.zeros(len(signed), np.uint64), np.zeros(len(signed))
        keys[rows[places]], values[rows[places]] = entries["key"][places] | np.uint64(1), entries["value"][places]
        if min(_mistakes(keys, signed, False), _mistakes(values, signed, True)) <= _MAX_MISTAKES:
            warnings.warn(
                f"the field {short_repr(schema.fields[field].name)} gives the label away, so the model will learn "
                "little else. Unless it is known before the click, leave it out (--ignore)",
                stacklevel=1,
            )
