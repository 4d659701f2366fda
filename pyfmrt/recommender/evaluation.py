"""The figures of a test-then-learn run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Standing = tuple[int, int, int]  # of the other candidates, how many were better, equal, and there in all


def figures(standings: Sequence[Standing], n: int, window: int) -> dict[str, Any]:
    """An item that ties counts as it would on average if ties were broken at random."""
    better, equal, others = np.array(standings, np.float64).reshape(-1, 3).T
    hits = np.clip((n - better) / (equal + 1), 0, 1)
    so_far = np.cumsum(hits)
    in_window = so_far - np.concatenate([np.zeros(min(window, len(hits))), so_far[:-window]])
    curve = in_window / np.minimum(np.arange(1, len(hits) + 1), window)
    percentiles = 100 * (better + equal / 2)[others > 0] / others[others > 0]
    return {
        "events": len(hits),
        "recall": float(curve.mean()) if len(curve) else None,
        "recall_curve": curve,
        "mean_percentile_rank": float(percentiles.mean()) if len(percentiles) else None,
    }
