"""The setting in which private models are measured."""

import numpy as np

import pyfmrt
from pyfmrt.optimizers import Private

EPSILON, DELTA, BUCKETS, EPOCHS, RUNS = 3.0, 1e-6, 2**15, 5, 3
SETTING = f"δ = {DELTA:g}, {BUCKETS:,} buckets, {EPOCHS} epochs"


def mean_result(
    kind: type[pyfmrt.Model], optimizer: Private, train: pyfmrt.Dataset, test: pyfmrt.Dataset, runs: int = RUNS
) -> dict[str, float]:
    """The noise differs from run to run, whatever the seed."""
    results = []
    for _ in range(runs):
        model = kind(train.fields, buckets=BUCKETS, optimizer=optimizer)
        model.fit(train, epochs=EPOCHS)
        results.append(pyfmrt.evaluate(model, test))
    return {name: float(np.mean([result[name] for result in results])) for name in ("logloss", "auc")}
