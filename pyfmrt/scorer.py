"""What a model and a switch both offer, and the only way into either for the rest of the package.

A scorer's own entry points start with an underscore, which keeps them out of the public names. The functions here call
them, as `len` calls `__len__`.
"""

from collections.abc import Mapping
from typing import Any, BinaryIO, Protocol

from pyfmrt.data.blocks import Floats
from pyfmrt.engine._engine import Engine
from pyfmrt.passes.scoring import Prepared
from pyfmrt.schema import FieldKind
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.util import files


class Snapshot(Protocol):
    """A scorer at one instant. Learning may go on while it is open."""

    @property
    def scoring(self) -> Mapping[str, ModelSnapshot]:
        """The models that it scores with, by role."""

    @property
    def summary(self) -> dict[str, Any] | None:
        """How a switch joins them, as plain data."""

    def write(self, file: BinaryIO, dtype: str | None = None, **extra: Any) -> None: ...
    def __enter__(self) -> "Snapshot": ...
    def __exit__(self, *_: object) -> None: ...


class Scorer(Protocol):
    """`loading.restore` makes one from the parts of a snapshot."""

    metadata: dict[str, Any]

    def score(self, row: Any, raw: bool = False) -> float: ...
    def score_many(self, rows: Any, threads: int = 1) -> Floats: ...
    def score_candidates(self, context: Any, candidates: Any, select: Any = None) -> Floats: ...
    def prepare(self, candidates: Any) -> Prepared: ...
    def explain(self, row: Any) -> dict[str, Any]: ...
    def learn(self, row: Any, label: Any, weight: float = 1.0) -> float: ...
    def add_field(self, name: str, kind: FieldKind = "categorical") -> None: ...
    def remove_field(self, name: str) -> None: ...
    def forget(self, field: str, token: Any) -> bool: ...
    def save(self, path: files.PathArgument) -> None: ...
    def stats(self) -> dict[str, int]: ...
    @property
    def fields(self) -> dict[str, FieldKind]: ...
    @property
    def n_features(self) -> int: ...
    @property
    def _engine(self) -> Engine: ...
    def _snapshot(self, scoring_only: bool = False) -> Snapshot: ...
    def _check_writable(self) -> None: ...
    def _erase(self, field: str, keys: list[int]) -> bool: ...


def engine_of(scorer: Scorer) -> Engine:
    """What scores for it now. A switch has another in each phase."""
    return scorer._engine


def describe(scorer: Scorer) -> ModelParts:
    """Its parts as they are now, for reading. A switch gives the schema that it reads rows with, and the old table."""
    engine = scorer._engine
    return ModelParts(engine.settings, engine.schema, engine.table, scorer.metadata)


def snapshot_of(scorer: Scorer, scoring_only: bool = False) -> Snapshot:
    return scorer._snapshot(scoring_only)


def model_snapshot(model: Scorer) -> ModelSnapshot:
    """Of a plain model."""
    (snapshot,) = model._snapshot().scoring.values()
    return snapshot


def erase_keys(scorer: Scorer, field: str, keys: list[int]) -> bool:
    """`forget`, for tokens that are known only by their keys."""
    return scorer._erase(field, keys)


def check_writable(scorer: Scorer) -> None:
    """Raises if it only scores, and says why."""
    scorer._check_writable()
