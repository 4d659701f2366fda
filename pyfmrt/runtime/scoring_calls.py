"""The scoring calls that Runtime and Replica share."""

from typing import Any

from pyfmrt.data.blocks import Floats
from pyfmrt.passes.scoring import Prepared
from pyfmrt.runtime._live import ScoreForwarder
from pyfmrt.schema import FieldKind


class ScoringCalls(ScoreForwarder):
    """Each call takes the model once, so no result mixes two of them. None takes a lock."""

    def score_many(self, rows: Any, threads: int = 1) -> Floats:
        """See `Model.score_many`."""
        return self.model.score_many(rows, threads)

    def score_candidates(self, context: Any, candidates: Any, select: Any = None) -> Floats:
        """See `Model.score_candidates`."""
        return self.model.score_candidates(context, candidates, select)

    def prepare(self, candidates: Any) -> Prepared:
        """See `Model.prepare`."""
        return self.model.prepare(candidates)

    def explain(self, row: Any) -> dict[str, Any]:
        """See `Model.explain`."""
        return self.model.explain(row)

    @property
    def fields(self) -> dict[str, FieldKind]:
        """See `Model.fields`."""
        return self.model.fields

    @property
    def n_features(self) -> int:
        """See `Model.n_features`."""
        return self.model.n_features
