"""The features that a private model starts with. Which of them its rows hold must not show."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.privacy._ids import admit, fill_buckets
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Binned, FieldKind
from pyfmrt.settings import Settings

Vocabulary = Mapping[str, Iterable[Any]]


def _known_values(kind: FieldKind) -> list[Any] | None:
    """One value for each token, where the field's kind fixes them."""
    if isinstance(kind, Binned):
        return [math.nextafter(kind.edges[0], -math.inf), *kind.edges]
    return [1] if kind == "numeric" else None


def _add_values(engine: Engine, name: str, values: Iterable[Any]) -> None:
    batch = Batch()
    engine.schema.codec.encode(({name: value} for value in values), batch)
    admit(engine, batch, np.ones(batch.rows), False)


def start_features(engine: Engine, settings: Settings, vocabulary: Vocabulary | None) -> None:
    """For a new model."""
    if vocabulary is None:
        if settings.fixed_ids and settings.buckets is None:
            raise InputError(
                "which ids a private model holds must not depend on its rows: give it buckets or a vocabulary, "
                'or declare them public with the optimiser\'s public=["ids"]'
            )
        if settings.fixed_ids:
            fill_buckets(engine)
        return
    if not settings.fixed_ids or settings.buckets is not None:
        raise InputError("vocabulary is for a private model that has no buckets, and whose ids are not public")
    if not isinstance(vocabulary, Mapping):
        raise InputError(f"vocabulary must map field names to their tokens, not {short_repr(vocabulary)}")
    for name in vocabulary:
        engine.schema.number_of(name)
    for name, kind in engine.schema.kinds().items():
        values = _known_values(kind) or vocabulary.get(name)
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise InputError(f"vocabulary must list the tokens of field {short_repr(name)}, not {short_repr(values)}")
        _add_values(engine, name, values)


def check_new_field(settings: Settings) -> None:
    if settings.fixed_ids and settings.buckets is None:
        raise InputError("this private model's vocabulary is fixed, so a new field could have no tokens: use buckets")
