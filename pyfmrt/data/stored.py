"""The options of `read` that `pyfmrt train` notes in a model's metadata, so that they need not be repeated."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from pyfmrt.data.dataset import Dataset
from pyfmrt.data.options import Options, checked_options
from pyfmrt.errors import InputError

METADATA_KEY = "pyfmrt.columns"


def to_metadata(options: Options) -> dict[str, Any]:
    noted = {
        "label": options.label,
        "weight": options.weight,
        "ignore": list(options.ignore),
        "multi": dict(options.multi),
    }
    columns = options.columns or options.usual_columns
    return noted | {"columns": list(columns)} if columns else noted


def with_stored(options: Options, metadata: Mapping[str, Any]) -> Options:
    """What is given stands. Metadata is the user's to edit, so anything unusable in it is passed over."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        stored = checked_options(**metadata[METADATA_KEY])
        return dataclasses.replace(
            options,
            label=options.label or stored.label,
            weight=options.weight or stored.weight,
            ignore=tuple(dict.fromkeys([*stored.ignore, *options.ignore])),
            multi={**stored.multi, **options.multi},
            usual_columns=stored.columns or (),
            may_lack=options.may_lack | {name for _, name in stored.named()} - {name for _, name in options.named()},
        )
    return options


def as_trained(rows: Any, metadata: Mapping[str, Any]) -> Any:
    """A Dataset with the model's options applied. Other rows stay as they are."""
    if not isinstance(rows, Dataset) or METADATA_KEY not in metadata:
        return rows
    changed = rows._with(**vars(with_stored(rows._options, metadata)))
    if changed is not rows:
        changed.warned, changed._stands_for = rows.warned, rows
    return changed
