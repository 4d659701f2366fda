"""Batch scoring. The model goes to the object store once, without its optimiser state."""

import functools
import warnings
from typing import Any

import numpy as np
import ray

from pyfmrt.data.blocks import Floats
from pyfmrt.data.columns import Roles, check_covers
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.options import Options
from pyfmrt.errors import InputError, short_repr
from pyfmrt.integrations.ray.connection import on_cluster
from pyfmrt.integrations.ray.parts import File, check_rows, files_of, opened
from pyfmrt.integrations.ray.tasks import Results
from pyfmrt.merging.eligibility import check_known
from pyfmrt.model import Model
from pyfmrt.schema import Schema
from pyfmrt.scorer import describe


@functools.lru_cache(maxsize=1)
def _loaded(reference: Any) -> Model:
    """A worker loads the model once for all its tasks."""
    model: Model = ray.get(reference)
    return model


# The reference comes inside a list, or Ray would load the model for each call.
def score_file(held: list[Any], file: File) -> Floats:
    return _loaded(*held).score_many(opened([file]))


def score_table(table: Any, held: list[Any], column: str) -> Any:
    model = _loaded(*held)
    features = table.select(list(_fields_of(table.column_names, describe(model).schema)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver has said what the columns lack
        scores = model.score_many(features) if len(table) else np.empty(0)
    return table.append_column(column, [scores])


def _fields_of(names: list[str], schema: Schema) -> dict[str, str]:
    """For the columns that are a field, or hold some."""
    matched = Roles(names, Options(), "the Ray dataset", finds_label=False).match(schema)
    return {column: name for column, name in matched.items() if name in schema.numbers or name in schema.codec.records}


def score(model: Model, rows: Any, column: str = "score") -> Any:
    """Returns an array of scores for a Dataset of files, or a Ray dataset with the scores added as `column`."""
    check_known(model, "the model", "scoring on Ray")
    check_rows(rows)
    with on_cluster():
        held = [ray.put(model if describe(model).table.read_only else model.freeze())]
        if isinstance(rows, Dataset):
            return np.concatenate(list(Results(score_file, ((held, file) for file, _ in files_of(rows)), set())))
        if (names := rows.columns()) is None:  # it has no rows
            return rows
        if not isinstance(column, str) or not column or column in names:
            raise InputError(f"column must be a name that the dataset does not have yet, not {short_repr(column)}")
        check_covers(
            "the Ray dataset",
            names,
            _fields_of(names, describe(model).schema).values(),
            describe(model).schema,
            learning=False,
        )
        return rows.map_batches(score_table, fn_args=(held, column), batch_format="pyarrow")
