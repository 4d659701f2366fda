"""Scores for many rows, and for the candidates of an auction."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block, Floats, Labels, Source
from pyfmrt.data.sources import InMemory, in_memory
from pyfmrt.engine import requests
from pyfmrt.engine._auction import Candidates
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.schema import Schema
from pyfmrt.util.parallel import ahead, run_slices

_KEPT_ENCODINGS = 3  # for models with different fields that take turns, as in an A/B test


def score_block(engine: Engine, schema: Schema, block: Block, threads: int, raw: bool = False) -> Floats:
    scores = np.empty(block.batch.rows)
    work = partial(engine.score_slice, block.batch, len(schema), scores, raw)
    run_slices(work, 0, len(scores), block.slice_rows, threads)
    return scores


def check_names(engine: Engine, source: Source, schema: Schema, block: Block) -> None:
    """Names that were warned about have been checked."""
    batch, warns = block.batch, engine.settings.on_unknown_field == "warn"
    if batch.unknown and (batch.size == 0 or (warns and not engine.warned.issuperset(batch.unknown))):
        if isinstance(source, InMemory) and source.rows == batch.rows:
            batch = source.encode(schema, 0, source.rows, marks_absent=True)
        requests.check_names(engine, batch)


def scored_blocks(
    engine: Engine, source: Source, threads: int, labels: Labels = Labels.UNUSED, raw: bool = False
) -> Iterator[tuple[Block, Floats]]:
    schema = engine.schema
    for block in ahead(source.blocks(schema, labels), threads):
        check_names(engine, source, schema, block)
        engine.apply_unknown_policy(block.batch.unknown, block.batch.unknown_count, False)
        yield block, score_block(engine, schema, block, threads, raw)


class Prepared:
    """Candidates encoded once, for `score_candidates`. Made by `Model.prepare`; any model can use them."""

    def __init__(self, engine: Engine, candidates: Any, keep: bool) -> None:
        self._source = in_memory(candidates)
        self._encodings = [self._encode(engine, engine.schema)]
        if keep:
            self._source.detach()

    def __len__(self) -> int:
        return self._source.rows

    def __repr__(self) -> str:
        return f"<{len(self):,} prepared candidates>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_encodings": []}

    def _encode(self, engine: Engine, schema: Schema) -> Candidates:
        batch = self._source.encode(schema, 0, len(self), marks_absent=True)
        requests.check_names(engine, batch, is_whole=False)
        engine.apply_unknown_policy(batch.unknown, batch.unknown_count, False)
        return Candidates(batch, schema)

    def _encoded_for(self, engine: Engine) -> Candidates:
        """Encoded again from the rows as they were given, if the fields are not among those it was encoded for."""
        schema = engine.schema
        for encoded in self._encodings:
            if encoded.schema is schema or encoded.schema.signature == schema.signature:
                return encoded
        encoded = self._encode(engine, schema)
        self._encodings = [encoded, *self._encodings][:_KEPT_ENCODINGS]
        return encoded


def encoded_for(prepared: Prepared, engine: Engine) -> Candidates:
    return prepared._encoded_for(engine)


def checked_indices(select: Any, count: int) -> NDArray[np.int64]:
    try:
        given = np.asarray(select)
    except ValueError:
        given = np.asarray(None)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise InputError(f"select must be a sequence of whole numbers, not {short_repr(select)}")
    indices = given.astype(np.int64)  # always a copy, which no other thread can change once checked
    if indices.size and indices.view(np.uint64).max() >= count:
        outside = given[indices.view(np.uint64) >= count][0]
        raise InputError(f"select holds {outside}, but the {count:,} candidates are numbered from 0")
    return indices


def score_candidates(engine: Engine, context: Any, candidates: Any, select: Any) -> Floats:
    prepared = candidates if isinstance(candidates, Prepared) else Prepared(engine, candidates, keep=False)
    indices = None if select is None else checked_indices(select, len(prepared))
    return engine.score_auction(context, encoded_for(prepared, engine), indices)
