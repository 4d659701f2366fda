"""`tune`."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from pyfmrt import limits
from pyfmrt.data.dataset import Dataset
from pyfmrt.model import CLASSES, Model
from pyfmrt.optimizers import AdaGrad
from pyfmrt.schema import FieldsArgument, parse_fields
from pyfmrt.tuning.search import Search
from pyfmrt.tuning.space import Choice


def _has_fields(rows: Any) -> bool:
    """False for libsvm's rows, a sparse matrix and (id, value) pairs."""
    if isinstance(rows, Dataset):
        return rows._readers[0].has_fields
    if isinstance(rows, list | tuple):
        items = (item for row in rows[:100] if isinstance(row, Sequence) for item in row)
        return not any(isinstance(item, Sequence) and len(item) == 2 for item in items)
    return not hasattr(rows, "tocsr")


def tune(
    rows: Any,
    labels: Any = None,
    weights: Any = None,
    *,
    valid: Any,
    fields: FieldsArgument = None,
    task: str = "binary",
    trials: int = 30,
    seed: int = 0,
    threads: int = 1,
) -> Model:
    """Searches over the kind of model, k, the rates and L2, and returns the best fitted model.

    `rows`, `labels`, `weights` and `valid` are as for `fit`, and `fields` and `task` as for a model. Of the `trials`,
    `threads` run at once, and the same arguments and `seed` give the same model. Each trial has a dict in the model's
    `metadata["pyfmrt.tuning"]`. Ctrl-C returns the best model so far.
    """
    rows, fields = (list(given) if isinstance(given, Iterator) else given for given in (rows, fields))
    has_fields = _has_fields(rows)
    default = "ffm" if has_fields and len(parse_fields(fields)) <= limits.MAX_WEIGHTED_FIELDS else "fm"

    def build(choice: Choice) -> Model:
        rates = {name: value for name, value in choice.items() if name not in ("model", "k")}
        kind = CLASSES[choice.get("model", default)]
        return kind(fields, k=choice.get("k"), task=task, optimizer=AdaGrad(**rates), seed=seed)

    search = Search(build, () if has_fields else ("model",), trials, threads)
    return search.run(rows, labels, weights, valid, None, lambda line: print(line, file=sys.stderr, flush=True))
