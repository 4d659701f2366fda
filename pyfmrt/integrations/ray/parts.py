"""The rows, as parts that a worker can open: files, or blocks of a Ray dataset."""

from typing import Any, NamedTuple

import ray

from pyfmrt.data.dataset import Dataset
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.errors import InputError, short_repr


class File(NamedTuple):
    origin: Any  # or a reference to it, if it holds its bytes: standard input, or a loaded Dataset
    format: str | None
    options: Options


def opened(files: list[File]) -> Dataset:
    origins = [file.origin if isinstance(file.origin, Origin) else ray.get(file.origin) for file in files]
    return Dataset(origins, files[0].format, files[0].options)


def files_of(dataset: Dataset) -> list[tuple[File, int]]:
    """Each with its size. Every task sees a file as it is now, even if rows are appended to it."""
    files = []
    for origin in (reader.origin for reader in dataset._readers):
        sent = origin.pinned() if origin.is_on_disk else ray.put(origin)
        files.append((File(sent, dataset._format, dataset._options), origin.size()))
    return files


def check_rows(rows: object) -> None:
    if not isinstance(rows, Dataset | ray.data.Dataset):
        raise InputError(f"on Ray, rows must be what pyfmrt.read gives, or a Ray dataset, not {short_repr(rows)}")


class Shard(NamedTuple):
    """What one task learns in each round."""

    parts: list[Any]  # files, or references to Arrow tables
    label: str | None = None
    weight: str | None = None

    def pieces(self) -> Any:
        """Yields the first three arguments of `fit`. Tables come one at a time, so a shard need not fit in memory."""
        if isinstance(self.parts[0], File):
            yield opened(self.parts), self.label, self.weight
        else:
            yield from ((ray.get(table), self.label, self.weight) for table in self.parts)


def _blocks_of(dataset: ray.data.Dataset, least: int) -> list[tuple[Any, int]]:
    """Held in the object store, so that every round and every retry sees the same rows."""
    held = dataset.materialize()
    if (held.num_blocks() or 0) < least <= held.count():
        held = held.repartition(least).materialize()
    sizes = [about.num_rows or 0 for bundle in held.iter_internal_ref_bundles() for about in bundle.metadata]
    # A block that a filter has emptied may have lost its columns too.
    return [(table, size) for table, size in zip(held.to_arrow_refs(), sizes, strict=True) if size]


def shards_of(rows: Any, label: Any, weight: Any, most: int) -> list[Shard]:
    """Of about equal size: each part, from the largest down, goes to the shard that has least."""
    check_rows(rows)
    for option, name in (("labels", label), ("weights", weight)):
        if not isinstance(name, str | None):
            raise InputError(f"on Ray, {option} is the name of a column, not {short_repr(name)}")
    if label is None and not isinstance(rows, Dataset):
        raise InputError("labels are needed: give the name of a column")
    parts = files_of(rows) if isinstance(rows, Dataset) else _blocks_of(rows, most)
    count = min(most, len(parts))
    members: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for number in sorted(range(len(parts)), key=lambda number: -parts[number][1]):
        lightest = loads.index(min(loads))
        members[lightest].append(number)
        loads[lightest] += parts[number][1]
    groups = sorted(sorted(group) for group in members if group)
    return [Shard([parts[number][0] for number in group], label, weight) for group in groups]
