"""`read`, and the Dataset that it gives."""

import codecs
import contextlib
import copy
import dataclasses
import glob
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.data import advice
from pyfmrt.data.blocks import Block, Floats, Labels, joined
from pyfmrt.data.columns import SPLITTER, Options, check_covers
from pyfmrt.data.formats import READERS, open_reader
from pyfmrt.data.origins import Origin
from pyfmrt.data.targets import labels_fit
from pyfmrt.errors import InputError, short_repr
from pyfmrt.schema import FieldKind, Schema, parse_fields
from pyfmrt.util import checks, files

Paths = files.PathArgument | Iterable[files.PathArgument]
_SKIPS_SHOWN = 5


class _Parsed(NamedTuple):
    fields: object  # of the schema that it was parsed for
    need: Labels
    block: Block

    def serves(self, schema: Schema, need: Labels) -> bool:
        if self.fields != schema.fields:
            return False
        if need == self.need or (need == Labels.UNUSED and not self.block.skipped):
            return True
        return (
            self.block.labels is not None
            and need >= Labels.REAL > self.need
            and labels_fit(self.block.labels, need).all()
        )


class Dataset:
    """Rows in files, read anew on each pass and in bounded memory. Made by `read`.

    Iterating gives (row, label). A model's own field kinds decide how the cells are read for it.
    """

    def __init__(self, origins: list[Origin], format: str | None, options: Options) -> None:
        self._format, self._options = format, options
        self._readers = [open_reader(origin, format, options) for origin in origins]
        self._named_kinds: dict[str, FieldKind] = {}
        for roles in (reader.roles for reader in self._readers if reader.roles is not None):
            roles.spell_as(self._named_kinds)
            for column, name in roles.spellings.items():
                self._named_kinds.setdefault(name, roles.kinds[column])
        self._loaded = False
        self._parsed: _Parsed | None = None
        self.warned: set[object] = set()
        self.skipped = 0
        """How many bad rows the last whole pass left out, with `skip_bad_rows`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parsed": None}

    def __repr__(self) -> str:
        names = ", ".join(reader.origin.name for reader in self._readers[:3]) + ", ..." * (len(self._readers) > 3)
        return f"<Dataset of {names}{', loaded' * self._loaded}>"

    @property
    def fields(self) -> dict[str, FieldKind]:
        """Each field's kind, as a model's first argument takes it. For libffm files this reads them once."""
        numbered = (reader.kinds() for reader in self._readers if reader.roles is None)
        return {name: kind for kinds in (*numbered, self._named_kinds) for name, kind in kinds.items()}

    @property
    def labels(self) -> Floats:
        """The labels as they are written, with true and yes as 1, and false and no as 0."""
        blocks = self._blocks(self._own_schema(), Labels.REAL)
        return np.concatenate([np.empty(0), *(block.labels for block in blocks if block.labels is not None)])

    def __iter__(self) -> Iterator[tuple[Any, float | None]]:
        rows: list[Any] = []
        for block in self._read(self._own_schema(), Labels.IF_PRESENT, rows):
            labels = [math.nan] * len(rows) if block.labels is None else block.labels.tolist()
            yield from zip(rows, (None if math.isnan(label) else label for label in labels), strict=True)
            rows.clear()

    def load(self) -> "Dataset":
        """The same rows, parsed into memory once. The files are not read again."""
        if self._loaded:
            return self
        loaded = copy.copy(self)
        loaded._loaded, loaded._readers = True, [copy.copy(reader) for reader in self._readers]
        for reader in loaded._readers:
            reader.origin = reader.origin.held()  # kept for iteration, and for a model with other kinds
        for _ in loaded._blocks(loaded._own_schema(), Labels.IF_PRESENT):
            pass
        return loaded

    def _own_schema(self) -> Schema:
        return Schema(parse_fields(self.fields))

    def _with(self, **changes: str) -> "Dataset":
        if all(getattr(self._options, option) == name for option, name in changes.items()):
            return self
        options = dataclasses.replace(self._options, **changes)  # type: ignore[arg-type]
        changed = Dataset([reader.origin for reader in self._readers], self._format, options)
        changed._loaded = self._loaded
        return changed

    def _first_time(self, occasion: object) -> bool:
        known = occasion in self.warned
        self.warned.add(occasion)
        return not known

    def _read(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        for reader in self._readers:
            reader.check_labels(need)
        rows = skipped = 0
        reasons: list[str] = []
        for number, reader in enumerate(self._readers):
            for block in reader.blocks(schema, need, kept):
                rows, skipped = rows + block.batch.rows, skipped + len(block.skipped)
                reasons += [skip.reason for skip in block.skipped[: max(_SKIPS_SHOWN - len(reasons), 0)]]
                yield block._replace(progress=(number + block.progress) / len(self._readers))
        self.skipped = skipped
        if skipped and not rows:
            raise InputError(f"every row is bad, starting with {reasons[0]}")
        if skipped and self._first_time(skipped):
            report = f"skipped {skipped:,} bad row{'s' * (skipped > 1)} of {rows + skipped:,}: {'; '.join(reasons)}"
            warnings.warn(report + "; ..." * (skipped > len(reasons)), stacklevel=1)

    def _blocks(self, schema: Schema, need: Labels) -> Iterator[Block]:
        if not self._loaded:
            yield from self._read(schema, need)
            return
        parsed = self._parsed
        if parsed is None or not parsed.serves(schema, need):
            whole = list(joined(self._read(schema, need)))
            if not whole:
                return
            parsed = self._parsed = _Parsed(schema.fields, need, whole[0])
        yield parsed.block

    def _sample(self, schema: Schema, kind: str) -> tuple[str, list[str], list[dict[str, Any]]]:
        """The first file's name, the model's fields of a kind in it, and the first rows of those."""
        reader, kinds = self._readers[0], {**(self._named_kinds if schema.grows else {}), **schema.kinds()}
        names = [] if reader.roles is None else reader.roles.match(schema).values()
        chosen = [name for name in names if kinds.get(name) == kind]
        rows: list[Any] = []
        if chosen:
            with contextlib.suppress(InputError):  # the pass itself reports bad rows
                next(reader.blocks(Schema(parse_fields(chosen)), Labels.UNUSED, rows), None)
        rows = [{name: row[name] for name in chosen if name in row} for row in rows[: advice.SAMPLE_ROWS]]
        return reader.origin.name, chosen, rows


class DatasetSource:
    """A Dataset as a model sees it."""

    def __init__(self, dataset: Dataset, label: str | None, weight: str | None, learning: bool) -> None:
        self._dataset = dataset._with(
            **{option: name for option, name in (("label", label), ("weight", weight)) if name}
        )
        self._given, self._learning = dataset, learning
        self.lazy = not dataset._loaded

    def kinds(self) -> Mapping[str, FieldKind]:
        return self._dataset._named_kinds

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        dataset = self._dataset
        occasion = (schema.signature, self._learning, labels >= Labels.REAL)
        if occasion not in dataset.warned:
            for reader in dataset._readers:
                reader.check_serves(schema, labels, self._learning)
                if reader.roles is None:
                    numbered = [name for name, kind in schema.kinds().items() if kind == "id"]
                    check_covers(reader.origin.name, [], numbered, schema, self._learning)
            if self._learning and dataset._first_time("advice"):
                advice.warn_about(*dataset._sample(schema, "categorical"))
                advice.warn_if_large(*dataset._sample(schema, "numeric"))
            dataset.warned.add(occasion)
        yield from dataset._blocks(schema, labels)
        self._given.skipped = dataset.skipped


def _expanded(paths: Paths) -> list[str]:
    expanded = []
    for path in map(
        files.path_text, paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    ):
        is_pattern = glob.escape(path) != path and not os.path.exists(path)
        matches = sorted(glob.glob(path, recursive=True)) if is_pattern else [path]
        if not matches:
            raise InputError(f"{files.printable(path)}: no file matches")
        expanded += matches
    if not expanded:
        raise InputError("paths is empty")
    return expanded


def _names(option: str, names: Any) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"{option} takes the names of columns, not {short_repr(names)}")
    return given


def _encoding(name: Any) -> str:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"encoding must name a text encoding, such as cp1252, not {short_repr(name)}") from None
    return codecs.lookup(name).name


def checked_options(
    label: Any,
    weight: Any,
    ignore: Any,
    numeric: Any,
    binned: Any,
    multi: Any,
    decimal: Any,
    skip_bad_rows: Any,
    encoding: Any = None,
) -> Options:
    splitters = dict(multi) if isinstance(multi, Mapping) else dict.fromkeys(_names("multi", multi), SPLITTER)
    for splitter in splitters.values():
        if not (isinstance(splitter, str) and len(splitter) == 1 and "\t" <= splitter <= "~" and splitter != "\n"):
            raise InputError(
                f"the tokens of a multi-valued cell are split at one ASCII character, not {short_repr(splitter)}"
            )
    return Options(
        label=None if label is None else _names("label", [label])[0],
        weight=None if weight is None else _names("weight", [weight])[0],
        ignore=_names("ignore", ignore),
        numeric=_names("numeric", numeric),
        binned=_names("binned", binned),
        multi={name: splitters[name] for name in _names("multi", splitters)},
        decimal=None if decimal is None else checks.choice("decimal", decimal, (".", ",")),
        encoding=None if encoding is None else _encoding(encoding),
        skip_bad_rows=checks.flag("skip_bad_rows", skip_bad_rows),
    )


def open_dataset(paths: Paths, format: str | None, options: Options) -> Dataset:
    format = None if format is None else checks.choice("format", format, READERS)
    return Dataset([Origin(path) for path in _expanded(paths)], format, options)


def read(
    paths: Paths,
    format: str | None = None,
    label: str | None = None,
    weight: str | None = None,
    ignore: Iterable[str] = (),
    numeric: Iterable[str] = (),
    binned: Iterable[str] = (),
    *,
    multi: Iterable[str] | Mapping[str, str] = (),
    decimal: str | None = None,
    skip_bad_rows: bool = False,
    encoding: str | None = None,
) -> Dataset:
    """A lazy view of a path, a glob or a list of them. "-" is standard input.

    `format` is "csv", "criteo", "libffm", "libsvm", "jsonl" or "parquet", and is detected if not given. Text
    may be gzipped. The label is the column `label`, or the one called label, click, clicked, is_click, target
    or y. Columns are categorical unless named in `numeric` or `binned`. `multi` names the columns whose
    cells hold several tokens between "|", or maps each to its own separator. `decimal` is "." or ",", for
    files that leave it open. `skip_bad_rows` leaves bad rows out with a warning, where they would be an error.
    """
    return open_dataset(
        paths, format, checked_options(label, weight, ignore, numeric, binned, multi, decimal, skip_bad_rows, encoding)
    )
